"""Estimates of the time and the memory that a tree takes. They depend on sizes alone, so no timing sways a choice."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from portalazy._compiler.analysis import skipping
from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning.target import Limits
from portalazy._compiler.transforms.traversals import traversals_of
from portalazy._runtime.call import Call
from portalazy._runtime.launch.specialise import FEWEST_PAIRS_FOR_A_TREE
from portalazy._runtime.skipping.trees import batch_of
from portalazy.backends.interface import Backend

LEAST_WORK = 2e8  # In operations. The quickest sort and walk take longer than a core does over fewer.

# Seconds on one core with 64-byte vectors: for an operation of `Program.pair_cost`, for one word of a point's record at
# one level of the sort, and for copying a byte into another order. A GPU's are round guesses for the whole device.
_CPU = 9e-12, 1.5e-9, 6e-10
_GPU = 1e-13, 1e-10, 2e-11
_CPU_OVERHEAD, _GPU_OVERHEAD = 4e-4, 4e-3  # For the launches that make a tree, in seconds.
_BUS_SECONDS_PER_BYTE = 1e-9  # For host arrays on a GPU, each of which crosses the bus five times.
_SCREEN_SECONDS, _SCREEN_SECONDS_PER_NODE = 5e-5, 4e-6
_WALK_SLOWDOWN = 1.2  # A pair takes this much longer in a leaf than in a long tile of columns,
_BOUNDS_PER_LEAF = 4  # and each leaf that is visited takes this many bounds of nodes.
_LEAST_GAIN = 1.25
_MOST_SHARE_ON_A_GPU = 0.1  # No GPU has timed the walk, so it must spare nine pairs in ten there.


class Costs(NamedTuple):
    """The seconds that the parts of a call would take."""

    plain: float  # Computing every pair in the ordinary way.
    building: float  # Sorting, copying and boxing the points.
    walking: float  # A walk that skips nothing.
    screening: float  # The first look, by screen.py.
    copied_bytes: int  # In the sorted copies.
    most_share: float  # The largest share of the pairs that a walk may compute, if it is to be worth choosing.


def of(call: Call, values: Sequence[Any], backend: Backend, leaf: int, plain_work: float) -> Costs:
    """`plain_work` is the operations of the ordinary way."""
    program, limits, entries = call.program, backend.limits, math.prod(call.batch)
    analysis = skipping.analyse(program)
    operation, word, byte = _GPU if limits.is_gpu else _CPU
    cores = 1 if limits.is_gpu else limits.compute_units
    operation *= (1 + program.uses_float64) / cores * (1 if limits.is_gpu else 64 / max(4, limits.simd_bytes))
    sorting, copied = 0.0, 0
    for axes, points, nodes, words in zip((ROW, COLUMN), (call.rows, call.columns), *_records(program), strict=True):
        if nodes:
            batch = batch_of(nodes, values)
            # The first levels have too few cells for all cores.
            levels = math.prod(batch) * math.log2(points) / cores + 2 * (cores > 1)
            sorting += word * words * points * levels
            for each in (each for each in program.inputs if each.axes == axes):
                copies = max(math.prod(batch), math.prod(batch_of([*nodes, each], values)) if call.batch else 1)
                copied += copies * points * each.width * values[each.attr.slot].itemsize
    moved = copied + entries * call.rows * program.row_bytes
    building = (_GPU_OVERHEAD if limits.is_gpu else _CPU_OVERHEAD) + sorting + byte / cores * moved
    if limits.is_gpu and not call.is_asynchronous_on(backend):
        building += _BUS_SECONDS_PER_BYTE * moved
    per_pair = _WALK_SLOWDOWN * program.pair_cost + _BOUNDS_PER_LEAF * analysis.cost / leaf
    plain, walking = operation * plain_work, operation * entries * call.rows * call.columns * per_pair
    most_share = min((plain / _LEAST_GAIN - building) / walking, _MOST_SHARE_ON_A_GPU if limits.is_gpu else 1)
    screening = _SCREEN_SECONDS + _SCREEN_SECONDS_PER_NODE * len(program.nodes)
    return Costs(plain, building, walking, screening, copied, most_share)


@cache
def _records(program: Program) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """For the rows and for the columns: the nodes that they are sorted by, and the words in a point's record."""
    rows, columns, row_keys, column_keys = skipping.analyse(program).coordinates
    sides = rows + row_keys, columns + column_keys
    sizes = (max((node.dtype.size for node in nodes), default=0) // 4 for nodes in sides)
    return sides, tuple(1 + size * sum(node.width for node in nodes) for nodes, size in zip(sides, sizes, strict=True))


def buffers(program: Program, entries: int, rows: int, columns: int) -> list[int]:
    """Bounds on the bytes of each buffer that a tree adds to a call: the sort's, the boxes and the column numbers."""
    row_words, column_words = _records(program)[1]
    records = 4 * entries * max(rows * row_words, columns * column_words)
    # A feature may be computed first. Its boxes take no more room than it does, unless a leaf has under 8 columns.
    features = [entries * columns * each.width * each.dtype.size for each in skipping.analyse(program).features]
    return [records, records, *features, *features, 4 * entries * columns]


def buffers_of_a_chunk(call: Call, entries: int, rows: int, columns: int) -> list[int]:
    """The `buffers` of a part of the call that has these sizes, or none if the call would surely not have a tree."""
    pairs, is_exact = call.rows * call.columns, call.policy is not None and call.policy.tolerance == 0
    is_large = pairs >= FEWEST_PAIRS_FOR_A_TREE and math.prod(call.batch) * pairs * call.program.pair_cost >= LEAST_WORK
    if call.domain is not None or not is_large or (is_exact and not call.is_sparse):
        return []
    parts = [(program, is_transposed) for program, is_transposed, _ in traversals_of(call.program, False)]
    found = [
        buffers(program, entries, *((columns, rows) if is_transposed else (rows, columns)))
        for program, is_transposed in parts or [(call.program, False)]
        if skipping.analyse(program).reason is None
    ]
    return max(found, key=sum, default=[])


def fits(call: Call, backend: Backend, own_bytes: int, copied_bytes: int) -> bool:
    """Whether the device has room for a tree beside the `own_bytes` of the call's inputs and results."""
    limits: Limits = backend.limits
    sizes = buffers(call.program, math.prod(call.batch), call.rows, call.columns)
    # Host arrays go to the device as their sorted copies alone.
    held = own_bytes + copied_bytes if call.is_asynchronous_on(backend) else max(own_bytes, copied_bytes)
    return max(sizes) <= limits.max_allocation and held + sum(sizes) <= limits.room
