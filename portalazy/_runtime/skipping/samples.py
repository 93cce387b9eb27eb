"""Takes small samples of a call's points. They look random, but depend only on the call's sizes."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._runtime.call import Call, Memory
from portalazy._runtime.devices.location import HOST

Indices = NDArray[np.int64]


@lru_cache(64)
def spread(length: int, count: int, seed: int = 0) -> Indices:
    """`count` increasing indices below `length`, or all of them. The result must not be written to.

    Each is drawn from a range of its own. Equal steps could pick one plane of a lattice.
    """
    edges = np.arange(min(count, length) + 1) * length // min(count, length)
    # A hash, since importing numpy.random takes longer than many a call.
    bits = np.arange(1, len(edges), dtype=np.uint64) + np.uint64(seed << 32)
    for _ in range(3):
        bits *= np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(32)
    return edges[:-1] + (bits >> np.uint64(1)).astype(np.int64) % np.diff(edges)


def fetch(memory: Memory, array: Any, index: tuple[Any, ...]) -> NDArray[Any]:
    """`array[index]` on the host, with the bits that a kernel reads. Only that much leaves a GPU."""
    if memory.location == HOST:
        return memory.on_host(array)[index]  # type: ignore[no-any-return]
    return memory.on_host(array[tuple(memory.adopt(each) if isinstance(each, np.ndarray) else each for each in index)])


def of_entries(call: Call, values: Sequence[Any], most: int) -> tuple[Call, list[Any]]:
    """The call on views of at most `most` batch entries, which are spread along its longest batch axis."""
    if math.prod(call.batch) <= most:
        return call, list(values)
    longest = call.batch.index(max(call.batch))
    steps = [-(-size // most) if axis == longest else size for axis, size in enumerate(call.batch)]
    chosen, given = [slice(step // 2, None, step) for step in steps], list(values)
    for slot in call.program.array_slots:
        own = zip(reversed(values[slot].shape[:-2]), reversed(chosen), strict=False)
        given[slot] = values[slot][tuple(reversed([part if size > 1 else slice(None) for size, part in own]))]
    return call._replace(batch=tuple(len(range(n)[part]) for n, part in zip(call.batch, chosen, strict=True))), given


def of_points(call: Call, values: Sequence[Any], rows: int, columns: int) -> tuple[Call, list[Any]]:
    """The call on samples of its rows and of its columns. If those are as many, row i keeps its column i.

    Each of its inputs of rows or columns must have a slot of its own.
    """
    taken: dict[tuple[int, int], Any] = {}
    given = list(values)
    for leaf in (leaf for leaf in call.program.inputs if leaf.axes in (ROW, COLUMN)):
        array, count = values[leaf.attr.slot], rows if leaf.axes == ROW else columns
        if (id(array), count) not in taken:
            taken[id(array), count] = take(call.memory, array, spread(array.shape[-2], count))
        given[leaf.attr.slot] = taken[id(array), count]
    return call._replace(rows=rows, columns=columns), given


def of_rows(call: Call, values: Sequence[Any], rows: Indices) -> tuple[Call, list[Any]]:
    """The call on these of its rows. Each of its inputs of rows must have a slot of its own."""
    given = list(values)
    for slot in {leaf.attr.slot for leaf in call.program.inputs if leaf.axes == ROW}:
        given[slot] = take(call.memory, values[slot], rows)
    return call._replace(rows=len(rows)), given


def take(memory: Memory, array: Any, points: Indices) -> Any:
    """A copy of some of an array's points, in the same memory."""
    return memory.adopt(np.array(fetch(memory, array, (..., points, slice(None))), order="C"))
