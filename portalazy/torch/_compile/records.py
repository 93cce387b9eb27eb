"""A record lists the calls that made a lazy tensor, so that they can be made again on other tensors.

It holds no tensor and no number that may change: those are its leaves. An argument is described by a tagged tuple:

    ("leaf", position)                    ("constant", value, its repr)
    ("made", statement, pick, attributes) a lazy tensor among those that an earlier statement took or gave
    ("object", type, attributes)          a pattern, a lazy tensor from outside the record, or a part of one
    ("items", type, items)                a sequence, a slice or a dict
"""

import operator
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from portalazy._frontend.linalg.products import LazyProduct
from portalazy._frontend.symbolic import Symbolic

Description = tuple[Any, ...]
_SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Statement(NamedTuple):
    call: Description  # Of the function, its options and its arguments.
    has_grad: bool
    dual_level: int


Record = tuple[Statement, ...]


class Effect(NamedTuple):
    """What a statement did. It worked on copies of its operands, so that an edit in place changes no earlier one."""

    result: Any
    operands: list[Symbolic]
    edited: list[int]

    @property
    def lazies(self) -> list[Symbolic]:
        return [*self.operands, *(part for part in parts(self.result) if isinstance(part, Symbolic))]


RECORDS: dict[str, Record] = {}
_KEYS: dict[Record, str] = {}


def key_of(record: Record) -> str:
    """No other process has the same key, so no cached graph can mistake it."""
    key = _KEYS.setdefault(record, uuid.uuid4().hex)
    RECORDS[key] = record
    return key


def parts(result: Any) -> Iterator[Any]:
    if isinstance(result, LazyProduct):
        yield from parts((result._factors, result._batch))
    elif isinstance(result, tuple | list):
        for item in result:
            yield from parts(item)
    else:
        yield result


def _assembled(kind: Any, items: list[Any]) -> Any:
    return kind(*items) if kind is slice or hasattr(kind, "_fields") else kind(items)


def rewritten(description: Description, change: Callable[[Description], Description]) -> Description:
    """With `change` applied to each part, innermost first and from left to right."""
    tag, *rest = description
    if tag == "items":
        rest[-1] = tuple(rewritten(item, change) for item in rest[-1])
    elif tag not in ("leaf", "constant"):
        rest[-1] = rewritten(rest[-1], change)
    return change((tag, *rest))


def leaves_within(record: Record, kind: type) -> set[int]:
    """The positions of the leaves that belong to an object of this class."""
    positions = set()

    def note_leaf(part: Description) -> Description:
        if part[0] == "leaf":
            positions.add(part[1])
        return part

    def note_object(part: Description) -> Description:
        return rewritten(part, note_leaf) if part[0] == "object" and issubclass(part[1], kind) else part

    for statement in record:
        rewritten(statement.call, note_object)
    return positions


def replay(record: Record, leaves: Sequence[Any]) -> Effect:
    effects: dict[int, Effect] = {}
    for number, statement in enumerate(record):
        effects[number] = execute(statement, leaves, effects)
    return effects[len(effects) - 1]


def execute(statement: Statement, leaves: Sequence[Any], earlier: Mapping[int, Effect]) -> Effect:
    has_symbols = any(isinstance(leaf, _SYMBOLIC_NUMBERS) for leaf in leaves)
    with _as_recorded(statement):
        if has_symbols and not _is_power(statement.call):
            # Numbers that shape a formula, such as an axis or the order of a norm, fail here and need a value.
            with suppress(TypeError, ValueError):
                return _execute(statement.call, leaves, earlier, False)
        return _execute(statement.call, leaves, earlier, has_symbols)


@contextmanager
def _as_recorded(statement: Statement) -> Iterator[None]:
    # Dynamo's graphs enter forward mode without telling Python, and tangents would be dropped.
    level = forward_ad._current_level
    forward_ad._current_level = max(level, statement.dual_level)
    try:
        # A compiled graph runs with `__torch_function__` off, since Dynamo takes it to have been traced away.
        with torch.set_grad_enabled(statement.has_grad), torch._C._EnableTorchFunction():
            yield
    finally:
        forward_ad._current_level = level


def _is_power(call: Description) -> bool:
    """An exponent that may change would work, but `x ** 2` would be many times slower."""
    names = []

    def note(part: Description) -> Description:
        if part[0] == "constant":
            names.append(part[1] if isinstance(part[1], str) else getattr(part[1], "__name__", ""))
        return part

    rewritten(call, note)
    return any(name.strip("_") in ("pow", "power", "ipow") for name in names)


def _execute(call: Description, leaves: Sequence[Any], earlier: Mapping[int, Effect], fixes_numbers: bool) -> Effect:
    builder = _Builder(leaves, earlier, fixes_numbers, [])
    function, options, *arguments = builder.built(call)
    operands = builder.operands
    before = [vars(operand).get("_formula") for operand in operands]
    result = function(*arguments, **options)
    return Effect(result, operands, [k for k, operand in enumerate(operands) if operand._formula is not before[k]])


class _Builder(NamedTuple):
    """Makes arguments from their descriptions. A recursive closure would leave its tensors in a reference cycle."""

    leaves: Sequence[Any]
    earlier: Mapping[int, Effect]
    fixes_numbers: bool
    operands: list[Symbolic]  # The lazy tensors that it has made.

    def built(self, description: Description) -> Any:
        match description:
            case ("leaf", position):
                return _fixed(self.leaves[position]) if self.fixes_numbers else self.leaves[position]
            case ("constant", value, _):
                return value
            case ("items", kind, items):
                return _assembled(kind, [self.built(item) for item in items])
            case ("made", statement, pick, attributes):
                source = self.earlier[statement].lazies[pick]
                kind, state = type(source), vars(source) | self.built(attributes)
            case _:
                kind, state = description[1], self.built(description[2])
        made = object.__new__(kind)
        for name, value in state.items():
            setattr(made, name, value)
        if isinstance(made, Symbolic):
            self.operands.append(made)
        return made


def _fixed(leaf: Any) -> Any:
    """Reading a symbolic number makes the graph hold for that value alone."""
    if isinstance(leaf, torch.SymInt):
        return operator.index(leaf)
    return float(leaf) if isinstance(leaf, torch.SymFloat) else bool(leaf) if isinstance(leaf, torch.SymBool) else leaf
