"""Finds what an operation on lazy tensors returns while Dynamo traces it, by running it on Dynamo's fake tensors."""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from portalazy._frontend.linalg.blocks import LazyBlock
from portalazy._frontend.linalg.lazy_operators import LazyOperator, LazyProduct, LazySum
from portalazy._frontend.symbolic import Symbolic
from portalazy._runtime.devices import explicit
from portalazy.torch._compile.fake_mode import fake_run
from portalazy.torch._compile.records import (
    RECORDS,
    Description,
    Effect,
    Record,
    Statement,
    execute,
    flattened,
    key_of,
    leaves_within,
    replay,
    rewritten,
)
from portalazy.torch._compile.replay_op import replay_at_run_time
from portalazy.torch._internals import are_transforms_active, dual_level, dynamo, dynamo_patches, is_tracing, is_wrapped
from portalazy.torch._seeds import SeedNeeded

PLAIN = (type(None), bool, str, type(...), torch.dtype, torch.device)
SEQUENCES: tuple[Any, ...] = (
    tuple,
    list,
    torch.Size,
    torch.return_types.min,
    torch.return_types.max,
    torch.return_types.histogram,
)
OPERATORS: tuple[Any, ...] = (LazyProduct, LazySum, LazyBlock)
_SIZES = (int, torch.SymInt)
# For each graph being traced, the outcome of each record on its leaves. Without this cache, every operation in a chain
# would replay all those before it.
_EFFECTS: WeakKeyDictionary[Any, dict[tuple[Any, ...], Effect]] = WeakKeyDictionary()


class Inference(NamedTuple):
    """What the traced code needs to know about an operation. Dynamo takes it as a constant."""

    break_reason: str = ""  # Why the operation cannot be traced, if it cannot.
    key: str = ""  # The key of the record that ends with this operation.
    kept: tuple[int, ...] = ()  # The positions of the record's leaves among the leaves of the operands.
    result: Description = ()
    edited: tuple[int, ...] = ()  # The indices of the lazy operands that it edits in place.
    needs_node: bool = False  # Whether the result has tensors or sizes, which a node of the graph must compute.
    seed_device: str = ""  # If it draws random numbers, where the graph must draw its seed. It is then recorded again.


def infer(arguments: Sequence[Description], traced_leaves: Sequence[Any]) -> Inference:
    """Run one operation on fake tensors, and return its record and a description of its result.

    `arguments` describe a function, its keyword arguments and each positional argument. Each leaf is a number or the
    proxy of a node of the graph.
    """
    dynamo_patches.apply_if_tracing()
    torch.compiler.allow_in_graph(evaluate_record)  # type: ignore[no-untyped-call]
    linker = _Linker(traced_leaves)
    statements = linker.link(("items", tuple, tuple(arguments)))
    nodes = [traced_leaves[position].node for position in linker.kept]
    with dynamo.on_fake_tensors() as graph, fake_run() as run:
        try:
            known = _EFFECTS.setdefault(graph, {})
            earlier = {number: _effect(known, *source) for number, source in linker.operands.items()}
            effect = execute(statements[-1], list(map(dynamo.example_value, nodes)), earlier)
            if run.has_skipped_work and (are_transforms_active() or statements[-1].dual_level >= 0):
                return Inference(
                    "portalazy cannot trace a sparsity pattern or a solve under torch.func or forward mode."
                )
            known[(key_of(statements), *nodes)] = effect
            return _inference(effect, statements, tuple(linker.kept))
        except SeedNeeded as needed:
            return Inference(seed_device=str(needed))
        except Exception as error:  # If it is the user's mistake, eager mode will raise it.
            return Inference(f"portalazy cannot trace this operation. {type(error).__name__}: {error}")


def _effect(known: dict[tuple[Any, ...], Effect], key: str, leaves: Sequence[Any]) -> Effect:
    """Return the outcome of a record on these leaves, from the cache if it is there."""
    nodes = [leaf.node if isinstance(leaf, torch.fx.Proxy) else leaf for leaf in leaves]
    return known.get((key, *nodes)) or replay(RECORDS[key], list(map(dynamo.example_value, nodes)))


def evaluate_record(key: str, *leaves: Any) -> tuple[torch.Tensor, ...]:
    """Replay a record, and return its flattened results as tensors. A size n becomes an empty tensor of shape (n, 0).

    This is one node of Dynamo's graph. AOTAutograd traces through it, and the eager backend runs it.
    """
    # The device is the one that `portalazy.use` selects when the graph runs, and not the one that it selects now.
    with fake_run() as run, explicit.use(None) if is_tracing() else nullcontext():
        if is_tracing():
            outside = (leaves[position] for position in sorted(leaves_within(RECORDS[key], Symbolic)))
            run.outside_views = [leaf for leaf in outside if isinstance(leaf, torch.Tensor) and not is_wrapped(leaf)]
        results = list(flattened(replay(RECORDS[key], leaves).result))
    if run.has_skipped_work:
        return tuple(replay_at_run_time(key, leaves, results))
    # Each part keeps its position, since a size that was symbolic when it was inferred may be fixed by now.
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
        # The key and the leaves of each operand's record, by the number of its last statement in the joined record.
        self.operands: dict[int, tuple[str, Sequence[Any]]] = {}

    def link(self, call: Description) -> Record:
        """Return the statements of all the call's operands, followed by the call itself."""
        last = Statement(rewritten(call, self._resolved), torch.is_grad_enabled(), dual_level())
        return *self._statements, last

    def _resolved(self, part: Description) -> Description:
        """Turn a part of a description from `tracing.py` into the form that records hold."""
        match part:
            case ("leaf", position):
                return self._leaf(position)
            case ("constant", value):
                return "constant", value, repr(value)
            case ("constant", "pinned", number):
                return "constant", dynamo.PINNED[number], str(number)
            case ("recorded", key, index, first, end, attributes):
                number = self._include(RECORDS[key], first)
                self.operands[number] = key, self._leaves[first:end]
                return "made", number, index, attributes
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
        """Add a record's statements, renumbered, and return the new number of its last one."""
        numbers: list[int] = []

        def moved(part: Description) -> Description:
            if part[0] == "made":
                return "made", numbers[part[1]], *part[2:]
            return self._leaf(first_leaf + part[1]) if part[0] == "leaf" else part

        for statement in record:
            statement = statement._replace(call=rewritten(statement.call, moved))
            numbers.append(self._statements.setdefault(statement, len(self._statements)))
        return numbers[-1]


def _inference(effect: Effect, statements: Record, kept: tuple[int, ...]) -> Inference:
    """Describe an operation's result in constants, from which `tracing.py` builds it."""
    indices = {id(lazy): index for index, lazy in reversed(list(enumerate(effect.lazies)))}
    positions = itertools.count()

    def described(value: Any) -> Description:
        if isinstance(value, LazyOperator):
            return "operator", OPERATORS.index(type(value)), described((value._parts, value._batch))
        if isinstance(value, tuple | list):
            return "items", SEQUENCES.index(type(value)), tuple(map(described, value))
        position = next(positions)
        if isinstance(value, Symbolic):
            index = indices[id(value)]
            return "operand" if index < len(effect.operands) else "recorded", index
        if isinstance(value, torch.Tensor | torch.SymInt):
            return "tensor" if isinstance(value, torch.Tensor) else "size", position
        if value is NotImplemented or isinstance(value, (*PLAIN, int, float)):
            return "constant", value
        raise TypeError(f"Its result is a {type(value).__name__}.")

    needs_node = any(isinstance(part, torch.Tensor | torch.SymInt) for part in flattened(effect.result))
    return Inference("", key_of(statements), kept, described(effect.result), tuple(effect.edited), needs_node)
