"""Sorts points into the order of a k-d tree.

Every aligned run of 2**k positions, from 8 up, is one cell of the tree. A cell is split after the largest power of two
below its length: by its points' labels if there are any, then along its widest axis, and then by index. Each split is
exact and takes linear time, so no cloud makes the sort slower than O(n log n).
"""

import math
from functools import partial
from typing import Any

from portalazy._compiler import sorting
from portalazy._compiler.sorting import BINS, LAST_LEVEL, Layout
from portalazy._runtime.call import Memory
from portalazy._runtime.devices.location import HOST
from portalazy._runtime.sorting import order_cache
from portalazy._runtime.sorting.launching import Launcher, broadcast, compiled, storage_of
from portalazy.backends.interface import Backend, Queue

MOST_POINTS = 2**31 - 1
_CHUNK = 2048  # The points for one group, where several share a cell. Two counts of them must fit in 32 bits.
_WORD_COST = 25  # A pass over records takes as long as this many operations for each word.
_GROUP_COST = 5000  # However few points it has.
# Where a CPU may start to go depth first. Lower levels are not worth a launch each, and higher ones outgrow its cache.
_LOWEST_START, _HIGHEST_START = 12, 18
_CELLS_PER_CORE = 8  # With this many cells each, a CPU's threads finish together.


def order(memory: Memory, backend: Backend, coordinates: Any, labels: Any = None, storage: str | None = None) -> Any:
    """The int32 order (..., n) of `coordinates` (..., n, d), and of `labels` (..., n, k) if given.

    Labels sort first. Points with a NaN or an infinite coordinate come last within their label, and equal points keep
    their order. The result may be shared with other calls, so it must not be written to.

    `storage` names the dtype of the coordinates, if that holds only their bits.
    """
    points = coordinates.shape[-2]
    if points > MOST_POINTS:
        raise ValueError(f"At most {MOST_POINTS:,} points can be sorted, and this array has {points:,}.")
    if labels is not None and labels.shape[-2] != points:
        raise ValueError(f"There are {labels.shape[-2]} labels for {points} points.")
    layout = _layout(coordinates, labels, storage)
    arrays = (coordinates,) if labels is None else (coordinates, labels)
    sort = partial(_sort, memory, backend, layout, coordinates, arrays[-1])
    if memory.location != HOST:  # To compare the contents of arrays on a GPU would mean waiting for it.
        return sort()
    return order_cache.remembered(memory, arrays, (type(backend), backend.name, backend.limits, layout), sort)


def _layout(coordinates: Any, labels: Any, storage: str | None) -> Layout:
    label_storage, count = ("int32", 0) if labels is None else (storage_of(labels), labels.shape[-1])
    return Layout(storage or storage_of(coordinates), coordinates.shape[-1], label_storage, count)


def _sort(memory: Memory, backend: Backend, layout: Layout, coordinates: Any, labels: Any) -> Any:
    batch, rank, load = broadcast(coordinates.shape[:-2], labels.shape[:-2])
    entries, points = math.prod(batch), coordinates.shape[-2]
    with memory.queue(backend) as queue:
        result = queue.allocate((*batch, points), "int32")
        if entries and points:
            kernels = compiled(backend, sorting.for_order, layout, rank)
            run = _Sort(queue, Launcher(memory, backend, queue, kernels), layout, entries, points, result)
            read = queue.read(coordinates)
            run.load({**load, "coordinates": read, "labels": queue.read(labels) if layout.labels else read})
            if backend.limits.is_gpu:
                run.split_in_parallel(kernels.group_size)
            else:
                run.split_serially(backend.limits.compute_units)
        return queue.fetch(result)


class _Sort:
    """The launches of one sort. Each level reads the records from one buffer, and writes them to the other."""

    def __init__(
        self, queue: Queue, launcher: Launcher, layout: Layout, entries: int, points: int, result: Any
    ) -> None:
        self._queue, self._launcher, self._layout = queue, launcher, layout
        self._entries, self._points = entries, points
        self._given = {"points": points, "order": result}
        self._records = [self._words(points * layout.words) for _ in range(2)]  # By the parity of the level.
        self._root = max(LAST_LEVEL, (points - 1).bit_length())

    def load(self, given: dict[str, Any]) -> None:
        self._launch("load", _CHUNK, 1, chunk=_CHUNK, target=self._records[self._root % 2], **given)

    def split_serially(self, cores: int) -> None:
        """A launch for each level until there are cells for all threads, and then one for all the other levels."""
        even, odd = self._records
        self._given |= {"even": even, "odd": odd, "all_keys": self._words(-(-self._points // 16) * 16)}
        level = self._root
        while level > _LOWEST_START:
            if level <= _HIGHEST_START and self._entries * self._runs(1 << level) >= _CELLS_PER_CORE * cores:
                break
            self._launch("split", 1 << level, 1, top_level=level, last_level=level)
            level -= 1
        self._launch("split", 1 << level, level - LAST_LEVEL + 1, top_level=level, last_level=LAST_LEVEL)

    def split_in_parallel(self, items: int) -> None:
        """Several launches for each level whose cells outgrow a group of `items`, and one for all the others."""
        levels = range(self._root, max(LAST_LEVEL, items.bit_length()) - 1, -1)
        if levels:
            cells = self._runs(1 << levels[-1])
            self._given["states"] = self._words(cells * self._layout.state_words)
            self._given |= {"histograms": self._words(cells * BINS), "tallies": self._words(cells * 2)}
        for level in levels:
            span, chunk = 1 << level, min(1 << level, _CHUNK)
            source, target = self._records[level % 2], self._records[1 - level % 2]
            self._given |= {"level": level, "chunk": chunk, "source": source, "target": target}
            per_cell = min(1, BINS / span)
            self._launch("choose_axis", span, per_cell)
            for digit in range(4 * self._layout.key_words):
                self._launch("count_digits", chunk, 1, digit=digit)
                self._launch("choose_digit", span, per_cell, digit=digit)
            self._launch("tally", chunk, 1)
            self._launch("sum_tallies", span, per_cell)
            self._launch("partition", chunk, 2)
        self._launch("finish", items, 20, source=self._records[(self._root - len(levels)) % 2])

    def _runs(self, length: int) -> int:
        return -(-self._points // length)

    def _words(self, per_entry: int) -> Any:
        return self._queue.scratch(4 * self._entries * per_entry)

    def _launch(self, name: str, length: int, passes: float, **more: Any) -> None:
        """Launch a group for each run of `length` positions. It takes as long as `passes` over their records."""
        work = _GROUP_COST + min(length, self._points) * passes * self._layout.words * _WORD_COST
        self._launcher.launch(name, self._entries * self._runs(length), work, self._given | more)
