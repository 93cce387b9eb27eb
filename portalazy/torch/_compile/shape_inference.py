"""What runs while Dynamo traces an operation on lazy tensors: the real front end, on Dynamo's fake tensors."""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.autograd import forward_ad

from portalazy._frontend.linalg.products import LazyProduct
from portalazy._frontend.symbolic import Symbolic
from portalazy._runtime.devices import explicit
from portalazy.torch._compile.fake_mode import is_tracing, sketching
from portalazy.torch._compile.records import (
    RECORDS,
    Description,
    Effect,
    Record,
    Statement,
    execute,
    key_of,
    leaves_within,
    parts,
    replay,
    rewritten,
)
from portalazy.torch._compile.replay_op import deferred

PLAIN = (type(None), bool, str, type(...), torch.dtype, torch.device)
SEQUENCES: tuple[Any, ...] = (tuple, list, torch.Size, torch.return_types.min, torch.return_types.max)
_SIZES = (int, torch.SymInt)
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
_PINNED: list[Any] = []
# For each graph being traced: the last effect of each record on its leaves. A chain of operations is then linear.
_EFFECTS: WeakKeyDictionary[Any, dict[tuple[Any, ...], Effect]] = WeakKeyDictionary()


class Answer(NamedTuple):
    refusal: str = ""
    key: str = ""  # Of the record that ends with this operation.
    kept: tuple[int, ...] = ()  # The positions of the record's leaves among the operands'.
    result: Description = ()
    edited: tuple[int, ...] = ()  # The lazy operands that change.
    is_computed: bool = False  # Whether the result has tensors or sizes.


def pin(value: Any) -> int:
    """A number that stands for this object in a description."""
    if not any(known is value for known in _PINNED):
        _PINNED.append(value)
    return next(number for number, known in enumerate(_PINNED) if known is value)


def examine(arguments: Sequence[Description], traced_leaves: Sequence[Any]) -> Answer:
    """`arguments` describe a function, its options and its arguments. Leaves are numbers, or nodes of the graph."""
    from torch._dispatch.python import enable_python_dispatcher

    torch.compiler.allow_in_graph(computed)  # type: ignore[no-untyped-call]
    context: Any = torch._guards.TracingContext.get()
    linker = _Linker(traced_leaves)
    statements = linker.link(("items", tuple, tuple(arguments)))
    nodes = [traced_leaves[position].node for position in linker.kept]
    with context.fake_mode, enable_python_dispatcher(), sketching() as sketch:
        try:
            known = _EFFECTS.setdefault(context, {})
            earlier = {number: _effect(known, *source) for number, source in linker.operands.items()}
            effect = execute(statements[-1], _examples(nodes), earlier)
            if sketch.is_rough and (torch._C._are_functorch_transforms_active() or statements[-1].dual_level >= 0):
                return Answer("portalazy cannot trace a sparsity pattern or a solve under torch.func or forward mode.")
            known[(key_of(statements), *nodes)] = effect
            return _answer(effect, statements, tuple(linker.kept))
        except Exception as error:  # If it is the user's mistake, eager mode will raise it.
            return Answer(f"portalazy cannot trace this operation. {type(error).__name__}: {error}")


def _effect(known: dict[tuple[Any, ...], Effect], key: str, leaves: Sequence[Any]) -> Effect:
    nodes = [leaf.node if isinstance(leaf, torch.fx.Proxy) else leaf for leaf in leaves]
    return known.get((key, *nodes)) or replay(RECORDS[key], _examples(nodes))


def _examples(nodes: Sequence[Any]) -> list[Any]:
    return [node.meta["example_value"] if isinstance(node, torch.fx.Node) else node for node in nodes]


def computed(key: str, *leaves: Any) -> tuple[torch.Tensor, ...]:
    """A node of Dynamo's graph, which the next stage traces through. A size is returned as an empty tensor's."""
    # The device that is named when the graph runs counts, and not the one that is named now.
    with sketching() as sketch, explicit.use(None) if is_tracing() else nullcontext():
        if is_tracing():
            inherited = (leaves[position] for position in sorted(leaves_within(RECORDS[key], Symbolic)))
            sketch.inherited = [leaf for leaf in inherited if isinstance(leaf, torch.Tensor) and not _is_wrapped(leaf)]
        results = list(parts(replay(RECORDS[key], leaves).result))
    if sketch.is_rough:
        return tuple(deferred(key, leaves, results))
    # Each part keeps its position, since a size that was symbolic when it was examined may be fixed by now.
    return tuple(
        part if isinstance(part, torch.Tensor) else torch.empty((part if type(part) in _SIZES else 0, 0))
        for part in results
    )


class _Linker:
    """Joins the records of a call's operands, so that each statement and each leaf appears once."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        self._leaves = leaves
        self._statements: dict[Statement, int] = {}
        self._positions: dict[Any, int] = {}
        self.kept: list[int] = []
        self.operands: dict[int, tuple[str, Sequence[Any]]] = {}  # By last statement: a record, and its leaves.

    def link(self, call: Description) -> Record:
        last = Statement(rewritten(call, self._resolved), torch.is_grad_enabled(), forward_ad._current_level)
        return *self._statements, last

    def _resolved(self, part: Description) -> Description:
        match part:
            case ("leaf", position):
                return self._leaf(position)
            case ("constant", value):
                return "constant", value, repr(value)
            case ("constant", "pinned", number):
                return "constant", _PINNED[number], str(number)
            case ("recorded", key, pick, first, end, attributes):
                number = self._include(RECORDS[key], first)
                self.operands[number] = key, self._leaves[first:end]
                return "made", number, pick, attributes
        return part

    def _leaf(self, position: int) -> Description:
        found = self._leaves[position]
        if not isinstance(found, torch.fx.Proxy):
            return "constant", found, repr(found)
        if found.node not in self._positions:
            self._positions[found.node] = len(self.kept)
            self.kept.append(position)
        return "leaf", self._positions[found.node]

    def _include(self, record: Record, first_leaf: int) -> int:
        numbers: list[int] = []

        def moved(part: Description) -> Description:
            if part[0] == "made":
                return "made", numbers[part[1]], *part[2:]
            return self._leaf(first_leaf + part[1]) if part[0] == "leaf" else part

        for statement in record:
            statement = statement._replace(call=rewritten(statement.call, moved))
            numbers.append(self._statements.setdefault(statement, len(self._statements)))
        return numbers[-1]


def _answer(effect: Effect, statements: Record, kept: tuple[int, ...]) -> Answer:
    picks = {id(lazy): pick for pick, lazy in reversed(list(enumerate(effect.lazies)))}
    positions = itertools.count()

    def described(value: Any) -> Description:
        if isinstance(value, LazyProduct):
            return "product", described((value._factors, value._batch))
        if isinstance(value, tuple | list):
            return "items", SEQUENCES.index(type(value)), tuple(map(described, value))
        position = next(positions)
        if isinstance(value, Symbolic):
            pick = picks[id(value)]
            return "operand" if pick < len(effect.operands) else "recorded", pick
        if isinstance(value, torch.Tensor | torch.SymInt):
            return "tensor" if isinstance(value, torch.Tensor) else "size", position
        if value is NotImplemented or isinstance(value, (*PLAIN, int, float)):
            return "constant", value
        raise TypeError(f"Its result is a {type(value).__name__}.")

    is_computed = any(isinstance(part, torch.Tensor | torch.SymInt) for part in parts(effect.result))
    return Answer("", key_of(statements), kept, described(effect.result), tuple(effect.edited), is_computed)
