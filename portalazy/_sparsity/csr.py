"""Graphs in compressed sparse row (CSR) form, and the layout in which kernels read their edges."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from portalazy._sparsity.block_ranges import BlockRanges, intervals
from portalazy._sparsity.ragged import Integers, changes, check_sizes, owners_of, spread, starts_of
from portalazy._sparsity.transposing import Transposable

LONGEST_SEGMENT = 256
# Segments are sorted by length only within windows of this many, so that their rows stay in cache.
_WINDOW = 2048
_TOLERATED_PADDING = 1.2


class RowSegments(NamedTuple):
    """A graph's rows, cut into segments of bounded length so that no long row holds up its vector or its warp."""

    table: Integers  # (segments, 3): the row, the first edge, and the number of edges.
    # The segments of each row, in CSR form in one array: rows + 1 offsets into it, and then positions in the table.
    by_row: Integers
    are_rows: bool  # Whether segment k is the whole of row k.


@dataclass(frozen=True, eq=False)
class Edges(Transposable):
    """A graph, as the list of columns that each row keeps. Make one with `edges`."""

    rows: int
    columns: int
    starts: Integers  # Row i has the edges from starts[i] to starts[i + 1].
    targets: Integers  # The column of each edge, as int32. They rise strictly within a row.
    numbers: Integers | None = None  # In a transpose, each edge's position in the original.

    batch = ()

    @property
    def pairs(self) -> int:
        return len(self.targets)

    @property
    def sources(self) -> Integers:
        """The row of each edge."""
        return owners_of(np.diff(self.starts))

    def _transpose(self) -> Edges:
        order = _stable_order(self.targets)
        starts = starts_of(np.bincount(self.targets, minlength=self.columns))
        numbers = order if self.numbers is None else self.numbers[order]
        return Edges(self.columns, self.rows, starts, self.sources[order].astype(np.int32), numbers)

    @cached_property
    def intervals(self) -> BlockRanges:
        """The same pairs as a block-sparse pattern."""
        lows = self.targets.astype(np.int64)
        return intervals((), self.rows, self.columns, np.arange(self.rows + 1), self.sources, lows, lows + 1)

    @cached_property
    def listing(self) -> tuple[Integers, Integers]:
        """As `BlockRanges.listing`, with an interval for each edge."""
        bounds = np.stack((self.targets, self.targets + 1), 1).reshape(-1, 1)
        return 2 * np.stack((self.starts[:-1], self.starts[1:]), 1), bounds

    @cached_property
    def segments(self) -> RowSegments:
        degrees = np.diff(self.starts)
        counts = np.maximum(1, -(-degrees // LONGEST_SEGMENT))
        rows, numbers = spread(np.zeros_like(counts), counts)
        firsts, ends = (self.starts[rows] + degrees[rows] * (numbers + k) // counts[rows] for k in (0, 1))
        lengths, order = ends - firsts, np.arange(len(rows))
        are_rows = len(rows) == self.rows and 32 * _longest(lengths, 32).sum() <= _TOLERATED_PADDING * self.pairs
        if not are_rows:
            order = np.argsort(order // _WINDOW * (LONGEST_SEGMENT + 1) - lengths, kind="stable")
        positions = np.empty_like(order)
        positions[order] = np.arange(len(order))
        by_row = np.concatenate((starts_of(counts) + self.rows + 1, positions))
        return RowSegments(np.stack((rows, firsts, lengths), 1)[order], by_row, bool(are_rows))


def by_step(graph: Edges, height: int, spare_steps: int) -> tuple[Integers, Integers, Integers]:
    """Lay out the edges for tiles of `height` segments, so that each step of a tile reads contiguous memory.

    This is the sliced ELLPACK format. Returns each tile's first step, and two arrays of shape (steps, height): the
    edges' columns and their numbers. Padding is 0.
    """
    # A kernel pads its last tile by repeating the last segment. The copies get that segment's real edges, so that the
    # formula is never computed at a pair outside the graph.
    table = graph.segments.table
    _, firsts, lengths = np.concatenate((table, table[-1:].repeat(-len(table) % height, 0))).T
    starts = starts_of(_longest(lengths, height))
    segments, positions = spread(firsts, firsts + lengths)
    tiles, lanes = np.divmod(np.arange(len(firsts)), height)
    places = positions * height + ((starts[tiles] - firsts) * height + lanes)[segments]
    targets, numbers = (np.zeros((starts[-1] + spare_steps, height), np.int32) for _ in range(2))
    targets.ravel()[places] = graph.targets[positions]
    numbers.ravel()[places] = positions if graph.numbers is None else graph.numbers[positions]
    return starts, targets, numbers


def _longest(lengths: Integers, height: int) -> Integers:
    """The greatest length in each tile of `height` segments."""
    return np.maximum.reduceat(lengths, np.arange(0, len(lengths), height)) if len(lengths) else lengths.copy()


def _stable_order(targets: Integers) -> Integers:
    # NumPy sorts integers several times as fast as it finds their order.
    keys = targets.astype(np.int64) << 32 | np.arange(len(targets))
    keys.sort()
    return keys & 0xFFFFFFFF


def edges(rows: int, columns: int, sources: Integers, targets: Integers) -> tuple[Edges, Integers | None]:
    """Build a graph from (row, column) entries, which may repeat and come in any order.

    Also returns the edge that each entry became, or None if the entries were in order and distinct already.
    """
    check_sizes(rows, columns, len(targets))
    outside = np.flatnonzero((sources < 0) | (sources >= rows) | (targets < 0) | (targets >= columns))
    if len(outside):
        entry = outside[0]
        raise ValueError(
            f"Entry {entry} of the sparse matrix is at ({sources[entry]}, {targets[entry]}), "
            f"outside its shape ({rows}, {columns})."
        )
    keys, numbers = sources.astype(np.int64) * columns + targets, None
    if not (keys[1:] > keys[:-1]).all():
        order = np.argsort(keys)
        keys = keys[order]
        is_first, numbers = changes(keys), np.empty_like(order)
        numbers[order] = np.cumsum(is_first) - 1
        sources, targets = np.divmod(keys[is_first], columns)
    return Edges(rows, columns, starts_of(np.bincount(sources, minlength=rows)), targets.astype(np.int32)), numbers
