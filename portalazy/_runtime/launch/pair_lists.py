"""Runs a kernel that lists pairs: once to count them, and again to write them into lists of just those lengths.

Both runs are the same kernel on the same grid, so they agree about every pair, and a tree serves both. The kernel has a
list for each row and each split of the columns, or along edges for each segment. Those of one row are laid end to end.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from portalazy._runtime.call import Call, Memory
from portalazy._runtime.launch import out_of_memory
from portalazy._sparsity.csr import Edges
from portalazy._sparsity.ragged import Integers, starts_of
from portalazy.backends.interface import Backend

_COLUMN_BYTES, _INDEX_BYTES = 4, 8


class Window(NamedTuple):
    """The part of the joined lists that one run of the kernel writes: `room` entries, starting at entry `first`."""

    starts: Any  # For each of the kernel's lists, in the call's memory.
    lengths: Any
    first: int
    room: int


class TooManyPairs(Exception):
    """The indices of a call's pairs would not fit in memory. It is no MemoryError, since smaller chunks cannot help.

    If `memory` is not that of the whole call, it comes from chunks, and `pairs` counts only theirs.
    """

    def __init__(self, pairs: int, memory: Memory) -> None:
        super().__init__(pairs)
        self.pairs, self.memory = pairs, memory


def bytes_for(pairs: int, batch_rank: int) -> int:
    """The memory that the indices of these pairs take, together with the lists that they are made from."""
    return pairs * (_COLUMN_BYTES + _INDEX_BYTES * (batch_rank + 2))


def check_size(call: Call, pairs: int, backend: Backend | None = None) -> None:
    """Raise TooManyPairs if the memory of the call's arrays is too small. `backend` is the device that counted them."""
    size = bytes_for(pairs, len(call.batch))
    is_on_device = backend is not None and call.is_asynchronous_on(backend)
    if not (size <= backend.limits.memory if backend and is_on_device else out_of_memory.host_can_hold(size)):
        raise TooManyPairs(pairs, call.memory)


def count_then_fill(launch: Callable[[Window], list[Any]], call: Call, backend: Backend) -> list[Any]:
    """The results of a Program whose sink is a `PairList`. `launch` returns the kernel's counts and its columns."""
    memory = call.memory
    nothing = memory.adopt(np.zeros(1, np.int64))
    lengths, *others = launch(Window(nothing, nothing, 0, 0))
    if call.tree and call.tree.counts_visits:
        return [lengths, *others]
    counted = memory.inspect(lengths)
    starts, bounds = _lay_out(call, counted)
    total = int(bounds[-1])
    check_size(call, total, backend)
    starts = memory.adopt(starts)

    def fill(first: int, room: int) -> Any:
        again, listed = launch(Window(starts, lengths, first, room))
        if not np.array_equal(memory.inspect(again), counted):
            raise RuntimeError("An array was edited while its pairs were being listed, as by another thread.")
        return listed

    # A device that is smaller than the arrays' own memory fills one window after another.
    most = total if call.is_asynchronous_on(backend) else max(1, backend.limits.largest_scratch // _COLUMN_BYTES)
    if 0 < total <= most:
        listed = fill(0, total)
    else:
        whole = np.empty(total, np.int32)
        for first in range(0, total, max(1, most)):
            whole[first : first + most] = memory.inspect(fill(first, min(most, total - first)))
        listed = memory.adopt(whole)
    shape = (*call.batch, call.rows, 1)
    return [memory.adopt(np.diff(bounds).reshape(shape)), memory.adopt(bounds[:-1].reshape(shape)), listed]


def _lay_out(call: Call, lengths: Integers) -> tuple[Integers, Integers]:
    """Where each of the kernel's lists starts; and where the first list of each row does, followed by the total."""
    entries, rows = math.prod(call.batch), call.rows
    if not isinstance(call.domain, Edges):
        by_row = lengths.reshape(entries, -1, rows).swapaxes(1, 2)
        bounds = starts_of(by_row.ravel())
        return np.ascontiguousarray(bounds[:-1].reshape(by_row.shape).swapaxes(1, 2)), bounds[:: by_row.shape[2]]
    offsets, segments = np.split(call.domain.segments.by_row, [rows + 1])
    bounds = starts_of(lengths.reshape(entries, -1)[:, segments].ravel())
    starts = np.empty((entries, len(segments)), np.int64)
    starts[:, segments] = bounds[:-1].reshape(entries, -1)
    return starts, np.append(starts[:, segments[offsets[:-1] - offsets[0]]], bounds[-1])
