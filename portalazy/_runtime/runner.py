"""Runs one Program on one device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from portalazy._compiler import planner, rewrite
from portalazy._compiler.dtypes import DType
from portalazy._compiler.graph import NUMBER, Node
from portalazy._compiler.planner import Schedule
from portalazy._compiler.program import Fold, Program
from portalazy._runtime import devices
from portalazy._runtime.executable import Executable, Specialisation, executable
from portalazy.backends.interface import Backend, Buffer, Queue

_ROUNDS_TO_FLOAT32_INFINITY = 2.0**128 - 2.0**103
_MERGE_COST = 400  # A merge is scalar code, so each entry costs what many vectorised operations do.


class Number:
    """A Python number in a slot. Slots are shared by identity, and equal numbers need not stay equal."""

    __slots__ = ("value",)

    def __init__(self, value: float) -> None:
        self.value = value


class Memory(Protocol):
    """Where a call's arrays live."""

    @property
    def home(self) -> devices.Home: ...

    def queue(self, backend: Backend) -> Queue: ...

    def strides(self, array: Any) -> Sequence[int]: ...


class Call(NamedTuple):
    program: Program
    batch: tuple[int, ...]
    rows: int
    columns: int
    memory: Memory
    named: Backend | None  # The device that the user had named, which the gradient's calls keep.


class Prepared(NamedTuple):
    backend: Backend
    known: Specialisation
    batch_sizes: tuple[int, ...]
    arrays: dict[int, Any]
    work: float


def prepare(call: Call, values: Sequence[Any]) -> Prepared:
    program, entries = call.program, math.prod(call.batch)
    arrays = {slot: values[slot] for slot in program.array_slots}
    if call.batch:
        arrays = {slot: _without_repeats(array, call.memory) for slot, array in arrays.items()}
        batch_sizes, batch_axes = _collapse_batch(call.batch, [array.shape[:-2] for array in arrays.values()])
    else:
        batch_sizes, batch_axes = (), ((),) * len(arrays)
    # Loading and storing a row costs about what a few dozen columns do.
    work = float(entries * call.rows * (call.columns + 32) * program.pair_cost)
    copied = sum(array.nbytes for array in arrays.values()) + entries * call.rows * program.row_bytes
    backend = devices.choose(call.named, call.memory.home, work, copied, program.uses_float64)
    classes = tuple([rewrite.sign_class(values[slot].value) for slot in rewrite.classed_slots(program)])
    known = Specialisation(batch_axes, classes, planner.has_few_rows(entries, call.rows, call.columns))
    return Prepared(backend, known, batch_sizes, arrays, work)


def run(call: Call, values: Sequence[Any]) -> list[Any]:
    """Every result of every fold, each of shape (*batch, rows, width)."""
    backend, known, batch_sizes, arrays, work = prepare(call, values)
    program, entries = call.program, math.prod(call.batch)
    compiled = executable(program, known, backend)
    plan, lowered, kernels = compiled
    grid = planner.schedule(program, plan, backend.limits, backend.forced, entries, call.rows, call.columns)
    step = planner.groups_per_launch(backend.limits, lowered.workspace_bytes)

    with call.memory.queue(backend) as queue:
        buffers = {slot: queue.read(array) for slot, array in arrays.items()}
        arguments: list[Any] = [call.rows, call.columns, grid.strips, grid.splits, grid.span, *batch_sizes]
        for leaf in lowered.leaves:
            slot, storage = leaf.attr
            arguments.append(_number(leaf, values[slot].value) if storage == NUMBER else buffers[slot])
        states = [_allocate_state(queue, call, fold, grid) for fold in program.folds]
        for state in states:
            arguments += state
        if lowered.workspace_bytes:
            arguments.append(queue.scratch(min(step, grid.groups) * lowered.workspace_bytes))
        for first in range(0, grid.groups, step):
            groups = min(step, grid.groups - first)
            queue.launch(kernels["fold"], groups, [first, *arguments], work * groups / grid.groups)

        results = []
        for fold, state, merge in zip(program.folds, states, lowered.merges, strict=True):
            is_finished = _parts(fold, grid) == 1 and fold.results == fold.state
            results += state if is_finished else _merge(queue, call, fold, grid, state, compiled, merge)
        return [queue.fetch(result) for result in results]


def _parts(fold: Fold, grid: Schedule) -> int:
    return grid.splits if fold.keeps_rows else grid.splits * grid.strips


def _allocate_state(queue: Queue, call: Call, fold: Fold, grid: Schedule) -> list[Buffer]:
    rows = _parts(fold, grid) * (call.rows if fold.keeps_rows else 1)
    return [queue.allocate((*call.batch, rows, field.slots * fold.channels), field.dtype.label) for field in fold.state]


def _merge(
    queue: Queue, call: Call, fold: Fold, grid: Schedule, state: list[Buffer], compiled: Executable, name: str
) -> list[Buffer]:
    rows, parts = call.rows if fold.keeps_rows else 1, _parts(fold, grid)
    results = [
        queue.allocate((*call.batch, rows, field.slots * fold.channels), field.dtype.label) for field in fold.results
    ]
    items = math.prod(call.batch) * rows * fold.channels
    if items:
        groups = -(-items // compiled.lowered.merge_items)
        arguments = [items, rows, fold.channels, parts, *state, *results]
        queue.launch(compiled.kernels[name], groups, arguments, items * parts * fold.state[-1].slots * _MERGE_COST)
    return results


def _number(leaf: Node, value: float) -> float:
    if leaf.dtype == DType.FLOAT32 and abs(value) >= _ROUNDS_TO_FLOAT32_INFINITY:
        return math.copysign(math.inf, value)
    return value


def _without_repeats(array: Any, memory: Memory) -> Any:
    """An expanded batch axis is broadcast by the kernel, and never copied."""
    strides = memory.strides(array)[:-2]
    if 0 not in strides or 0 in array.shape:  # NumPy gives an empty array any strides.
        return array
    return array[tuple(slice(None if stride else 1) for stride in strides)]


def _collapse_batch(
    batch: tuple[int, ...], shapes: list[tuple[int, ...]]
) -> tuple[tuple[int, ...], tuple[tuple[bool, ...], ...]]:
    """Drop axes of size 1, and join neighbours that the same arrays have: fewer patterns make fewer kernels."""
    sizes: list[int] = []
    holders: list[tuple[bool, ...]] = []
    for axis, size in enumerate(batch, -len(batch)):
        if size == 1:
            continue
        held = tuple(len(shape) >= -axis and shape[axis] != 1 for shape in shapes)
        if holders and holders[-1] == held:
            sizes[-1] *= size
        else:
            sizes.append(size)
            holders.append(held)
    if not shapes:
        return (), ()
    return tuple(sizes), tuple(tuple(held[number] for held in holders) for number in range(len(shapes)))
