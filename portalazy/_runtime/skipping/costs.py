"""Estimates of the time and the memory that a tree takes. They depend on sizes alone, so no timing sways a choice."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from portalazy._compiler.analysis import skipping
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning.target import Limits
from portalazy._compiler.transforms.traversals import unfused
from portalazy._runtime.call import Call
from portalazy._runtime.launch.specialise import FEWEST_PAIRS_FOR_A_TREE
from portalazy._runtime.skipping import screen
from portalazy._runtime.skipping.trees import sorted_by

LEAST_WORK = 2e8  # In operations. The quickest sort and walk take longer than a core does over fewer.
# The exact rows that a tolerance needs take about a millisecond at the least, which would show in a shorter call.
LEAST_LOOSENED_WORK, LEAST_LOOSENED_SECONDS = 2e9, 0.03

# Seconds on one core with 64-byte vectors: for an operation of `Program.pair_cost`, for one word of a point's record at
# one level of the sort, and for copying a byte into another order. A GPU's are round guesses for the whole device.
_CPU = 9e-12, 1.5e-9, 6e-10
_GPU = 1e-13, 1e-10, 2e-11
_CPU_OVERHEAD, _GPU_OVERHEAD = 6e-4, 4e-3  # For the launches that make a tree, in seconds.
_PROBE_OVERHEAD = 6e-4  # On a CPU. A GPU is probed only in calls that are long beside its launches.
_BUS_SECONDS_PER_BYTE = 1e-9  # For host arrays on a GPU, each of which crosses the bus five times.
# For NumPy's look at a sample: in all, for each node of the formula, and for each operation of `Program.pair_cost`.
_SCREEN, _SCREEN_PER_NODE, _SCREEN_PER_OPERATION = 2.5e-4, 6e-6, 5e-7
_WALK_SLOWDOWN = 1.4  # A pair takes this much longer in a leaf than in a long tile of columns,
_BOUNDS_PER_LEAF = 4  # and each leaf that is visited takes this many bounds of nodes.
_WARMING_COLUMNS = 512  # A walk meets the best columns early, so a selection inserts as often as over this many.
_LEAST_GAIN = 1.15
MOST_SHARE_ON_A_GPU = 0.1  # No GPU has timed the walk, so it must spare nine pairs in ten there.


class Sizes(NamedTuple):
    batch: tuple[int, ...]
    rows: int
    columns: int
    batches: tuple[tuple[int, ...], ...]  # The batch axes of the array in each of the Program's `array_slots`, if any.
    plain_work: float  # The operations of the ordinary way.
    own_bytes: int  # In the call's inputs and results.
    is_on_device: bool  # Whether the arrays live on the GPU that runs the call.
    needs_probe: bool


class Costs(NamedTuple):
    """The seconds that the parts of a call would take, and what follows from them."""

    plain: float  # Computing every pair in the ordinary way.
    building: float  # Sorting, copying and boxing the points.
    walking: float  # A walk that skips nothing.
    screening: float  # The first look, by screen.py.
    sampling_terms: float  # What that adds if it computes the terms of a costly formula, such as a network.
    most_share: float  # The largest share of the pairs that a walk may compute, if it is to be worth choosing.
    copied_bytes: int  # In the sorted copies.
    fits: bool  # Whether the device has room for the tree.
    leeway: float = 0  # What `most_share` grows by once the tree is built: only the walk itself must then pay.


def seconds_per_operation(program: Program, limits: Limits) -> float:
    """For one operation of the Program's `pair_cost`, on the whole device."""
    seconds = _GPU[0] if limits.is_gpu else _CPU[0] / limits.compute_units * 64 / max(4, limits.simd_bytes)
    return seconds * (1 + program.uses_float64)


@lru_cache(256)
def of(program: Program, sizes: Sizes, limits: Limits, leaf: int) -> Costs:
    entries, is_gpu = math.prod(sizes.batch), limits.is_gpu
    _, word, byte = _GPU if is_gpu else _CPU
    operation, cores = seconds_per_operation(program, limits), 1 if is_gpu else limits.compute_units
    batches = dict(zip(program.array_slots, sizes.batches, strict=False))

    def entries_of(*nodes: Node) -> int:
        return math.prod(np.broadcast_shapes(*(batches.get(leaf.attr.slot, ()) for leaf in graph.inputs(nodes))))

    sorting, copied = 0.0, 0
    for axes, points, keys in zip((ROW, COLUMN), (sizes.rows, sizes.columns), _sort_keys(program), strict=True):
        if keys:
            levels = entries_of(*keys) * math.log2(points) / cores + 2 * (cores > 1)  # The first ones use few cores.
            sorting += word * _words(keys) * points * levels
            moved = (each for each in program.inputs if each.axes == axes)
            copied += points * sum(entries_of(*keys, each) * each.width * each.dtype.size for each in moved)
    byte = byte / cores + (_BUS_SECONDS_PER_BYTE if is_gpu and not sizes.is_on_device else 0)
    building = _GPU_OVERHEAD if is_gpu else _CPU_OVERHEAD
    building += sorting + byte * (copied + entries * sizes.rows * program.row_bytes)
    per_pair = _WALK_SLOWDOWN * program.pair_cost + _BOUNDS_PER_LEAF * skipping.analyse(program).cost / leaf
    per_row = operation * entries * sizes.rows
    plain = operation * sizes.plain_work + per_row * _insertions(program, sizes.columns)
    walking, inserting = per_row * sizes.columns * per_pair, per_row * _insertions(program, _WARMING_COLUMNS)
    spent = building + _PROBE_OVERHEAD * (sizes.needs_probe and not is_gpu)
    most_share = min((plain / _LEAST_GAIN - spent - inserting) / walking, MOST_SHARE_ON_A_GPU if is_gpu else 1)

    added = _buffers(program, entries, sizes.rows, sizes.columns)
    # Host arrays go to the device as their sorted copies alone.
    held = sizes.own_bytes + copied if sizes.is_on_device else max(sizes.own_bytes, copied)
    fits = max(added) <= limits.max_allocation and held + sum(added) <= limits.room
    screening = _SCREEN + _SCREEN_PER_NODE * len(program.nodes) if screen.has_tests(program) else 0
    sampling_terms = _SCREEN_PER_OPERATION * program.pair_cost
    leeway = 0 if is_gpu else min(1, (plain - inserting) / walking) - most_share
    return Costs(plain, building, walking, screening, sampling_terms, most_share, copied, fits, leeway)


def _insertions(program: Program, columns: int) -> float:
    """The operations that a row's selections spend on values that are the best so far."""
    return sum(fold.channels * fold.monoid.warm_up(columns) for fold in program.folds)


def _sort_keys(program: Program) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """What the rows are sorted by, and what the columns are."""
    rows, columns = (tuple(filter(None, nodes)) for nodes in sorted_by(program).values())
    return rows, columns


def _words(keys: Sequence[Node]) -> int:
    """The words of 32 bits in a point's record during the sort."""
    return 1 + sum(key.width * key.dtype.size // 4 for key in keys)


def _buffers(program: Program, entries: int, rows: int, columns: int) -> list[int]:
    """Bounds on the bytes of each buffer that a tree adds to a call: the sort's, the boxes and the column numbers."""
    row_keys, column_keys = _sort_keys(program)
    records = 4 * entries * max(rows * _words(row_keys), columns * _words(column_keys))
    # A feature may be computed first. Its boxes take no more room than it does, unless a leaf has under 8 columns.
    features = [entries * columns * each.width * each.dtype.size for each in skipping.analyse(program).features]
    return [records, records, *features, *features, 4 * entries * columns]


def buffers_of_a_chunk(call: Call, entries: int, rows: int, columns: int) -> list[int]:
    """The buffers that a tree adds to a part of the call with these sizes, or none if the call surely has no tree."""
    pairs, is_exact = call.rows * call.columns, call.policy is not None and call.policy.tolerance == 0
    is_large = pairs >= FEWEST_PAIRS_FOR_A_TREE and math.prod(call.batch) * pairs * call.program.pair_cost >= LEAST_WORK
    if call.domain is not None or not is_large or (is_exact and not call.is_sparse):
        return []
    found = [
        _buffers(program, entries, *((columns, rows) if is_transposed else (rows, columns)))
        for program, is_transposed, _ in unfused(call.program)
        if skipping.analyse(program).reason is None
    ]
    return max(found, key=sum, default=[])
