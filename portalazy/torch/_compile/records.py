"""A record is the list of calls that made a lazy tensor, in a form that can be replayed on other tensors.

A record holds no tensor and no number that may change. Those are its leaves, and are given to each replay. Each
argument of a call is described by a tagged tuple:

    ("leaf", position)                      one of the leaves
    ("constant", value, its repr)           a value that is fixed in the graph
    ("made", statement, index, attributes)  one of the lazy tensors that an earlier statement took or returned
    ("object", type, attributes)            a pattern, a lazy tensor from outside the record, or a part of either
    ("items", type, items)                  a sequence, a slice or a dict
"""

import operator
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from portalazy._frontend.linalg.lazy_operators import LazyOperator
from portalazy._frontend.symbolic import Symbolic
from portalazy.torch._internals import at_least_dual_level, torch_function_enabled

Description = tuple[Any, ...]
_SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Statement(NamedTuple):
    """One call in a record, with the autograd modes that it was made in."""

    call: Description  # Describes the function, its keyword arguments and then each positional argument.
    has_grad: bool
    dual_level: int


Record = tuple[Statement, ...]


class Effect(NamedTuple):
    """The outcome of a statement. It ran on copies of its lazy operands, so in-place edits change no earlier Effect."""

    result: Any
    operands: list[Symbolic]
    edited: list[int]  # The indices of the operands that it edited in place.

    @property
    def lazies(self) -> list[Symbolic]:
        """The lazy operands, and then the lazy tensors in the result. A "made" description indexes this list."""
        return [*self.operands, *(part for part in flattened(self.result) if isinstance(part, Symbolic))]


RECORDS: dict[str, Record] = {}
_KEYS: dict[Record, str] = {}


def key_of(record: Record) -> str:
    """Store the record and return its key. The key is random, so a graph cached by another process cannot match it."""
    key = _KEYS.setdefault(record, uuid.uuid4().hex)
    RECORDS[key] = record
    return key


def flattened(result: Any) -> Iterator[Any]:
    """Yield the items of a result, which may be a nest of tuples, lists and lazy operators."""
    if isinstance(result, LazyOperator):
        yield from flattened((result._parts, result._batch))
    elif isinstance(result, tuple | list):
        for item in result:
            yield from flattened(item)
    else:
        yield result


def _assembled(kind: Any, items: list[Any]) -> Any:
    return kind(*items) if kind is slice or hasattr(kind, "_fields") else kind(items)


def rewritten(description: Description, change: Callable[[Description], Description]) -> Description:
    """Apply `change` to each part of a description, innermost first and from left to right."""
    tag, *rest = description
    if tag == "items":
        rest[-1] = tuple(rewritten(item, change) for item in rest[-1])
    elif tag not in ("leaf", "constant"):
        rest[-1] = rewritten(rest[-1], change)
    return change((tag, *rest))


def leaves_within(record: Record, kind: type) -> set[int]:
    """Return the positions of the leaves that belong to an object of the class `kind`."""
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
    """Make the record's calls on these leaves, and return the outcome of the last one."""
    effects: dict[int, Effect] = {}
    for number, statement in enumerate(record):
        effects[number] = execute(statement, leaves, effects)
    return effects[len(effects) - 1]


def execute(statement: Statement, leaves: Sequence[Any], earlier: Mapping[int, Effect]) -> Effect:
    """Make one call. `earlier` has the outcomes of the statements that it refers to."""
    has_symbols = any(isinstance(leaf, _SYMBOLIC_NUMBERS) for leaf in leaves)
    with _in_recorded_modes(statement):
        if has_symbols and not _is_power(statement.call):
            # Try with symbolic numbers first. One that shapes the formula, such as an axis or a norm's order, fails.
            with suppress(TypeError, ValueError):
                return _execute(statement.call, leaves, earlier, False)
        return _execute(statement.call, leaves, earlier, has_symbols)


@contextmanager
def _in_recorded_modes(statement: Statement) -> Iterator[None]:
    with (
        # Dynamo's graphs enter forward mode without telling Python, and tangents would be dropped.
        at_least_dual_level(statement.dual_level),
        torch.set_grad_enabled(statement.has_grad),
        # A compiled graph runs with `__torch_function__` off, since Dynamo takes it to have been traced away.
        torch_function_enabled(),
    ):
        yield


def _is_power(call: Description) -> bool:
    """Whether the call is a power. Its exponent is specialised, as `x ** 2` is many times slower with a symbolic 2."""
    names = []

    def note(part: Description) -> Description:
        if part[0] == "constant":
            names.append(part[1] if isinstance(part[1], str) else getattr(part[1], "__name__", ""))
        return part

    rewritten(call, note)
    return any(name.strip("_") in ("pow", "power", "ipow") for name in names)


def _execute(
    call: Description, leaves: Sequence[Any], earlier: Mapping[int, Effect], specialises_numbers: bool
) -> Effect:
    builder = _Builder(leaves, earlier, specialises_numbers, [])
    function, options, *arguments = builder.built(call)
    operands = builder.operands
    before = [vars(operand).get("_formula") for operand in operands]
    result = function(*arguments, **options)
    return Effect(result, operands, [k for k, operand in enumerate(operands) if operand._formula is not before[k]])


class _Builder(NamedTuple):
    """Builds arguments from their descriptions. A recursive closure would keep tensors alive in a reference cycle."""

    leaves: Sequence[Any]
    earlier: Mapping[int, Effect]
    specialises_numbers: bool
    operands: list[Symbolic]  # The lazy tensors that it has made.

    def built(self, description: Description) -> Any:
        match description:
            case ("leaf", position):
                return _specialised(self.leaves[position]) if self.specialises_numbers else self.leaves[position]
            case ("constant", value, _):
                return value
            case ("items", kind, items):
                return _assembled(kind, [self.built(item) for item in items])
            case ("made", statement, index, attributes):
                source = self.earlier[statement].lazies[index]
                kind, state = type(source), vars(source) | self.built(attributes)
            case _:
                kind, state = description[1], self.built(description[2])
        made = object.__new__(kind)
        for name, value in state.items():
            setattr(made, name, value)
        if isinstance(made, Symbolic):
            self.operands.append(made)
        return made


def _specialised(leaf: Any) -> Any:
    """Replace a symbolic number by its value, which guards the graph on that value."""
    if isinstance(leaf, torch.SymInt):
        return operator.index(leaf)
    return float(leaf) if isinstance(leaf, torch.SymFloat) else bool(leaf) if isinstance(leaf, torch.SymBool) else leaf
