"""Block-sparse patterns: blocks of neighbouring rows, each of which keeps some intervals of columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from portalazy._sparsity.ragged import Integers, changes, check_sizes, distinct, joined, owners_of, spread, starts_of
from portalazy._sparsity.transposing import Transposable


@dataclass(frozen=True, eq=False)
class BlockRanges(Transposable):
    """A block-sparse pattern. Make one with `intervals`, so that equal sets of pairs have equal arrays.

    Rows are numbered across the whole batch, one entry after the other. No block spans two batch entries.
    """

    batch: tuple[int, ...]
    rows: int
    columns: int
    cuts: Integers  # Block b has the rows from cuts[b] to cuts[b + 1].
    starts: Integers  # It has the intervals from starts[b] to starts[b + 1].
    lows: Integers  # Interval k has the columns from lows[k] up to, but without, highs[k].
    highs: Integers

    @property
    def entries(self) -> int:
        """The number of batch entries."""
        return math.prod(self.batch)

    @property
    def owners(self) -> Integers:
        """The block that each interval belongs to."""
        return owners_of(np.diff(self.starts))

    @cached_property
    def pairs(self) -> float:
        """The mean number of pairs in a batch entry."""
        return float((self.highs - self.lows) @ np.diff(self.cuts).astype(float)[self.owners]) / max(1, self.entries)

    @cached_property
    def is_full(self) -> bool:
        whole = (self.lows == 0).all() and (self.highs == self.columns).all()
        return bool(whole and len(self.lows) == len(self.cuts) - 1)

    def blocks_at(self, rows: Integers) -> Integers:
        """The block that holds each of these rows."""
        return np.searchsorted(self.cuts, rows, "right") - 1

    def of_blocks(self, blocks: Integers) -> tuple[Integers, Integers, Integers]:
        """List the intervals of some blocks, as three arrays: the block's position in `blocks`, the low, the high."""
        owners, chosen = spread(self.starts[blocks], self.starts[blocks + 1])
        return owners, self.lows[chosen], self.highs[chosen]

    def expanded(self, batch: tuple[int, ...]) -> BlockRanges:
        """The pattern broadcast to a larger batch shape."""
        if batch == self.batch:
            return self
        sources = np.broadcast_to(np.arange(self.entries).reshape(self.batch), batch).ravel()
        firsts = np.searchsorted(self.cuts, np.arange(self.entries + 1) * self.rows)
        entries, blocks = spread(firsts[sources], firsts[sources + 1])
        cuts = np.append(self.cuts[blocks] + (entries - sources[entries]) * self.rows, len(sources) * self.rows)
        return intervals(batch, self.rows, self.columns, cuts, *self.of_blocks(blocks))

    def _aligned(self, other: BlockRanges) -> tuple[BlockRanges, BlockRanges, Integers]:
        """Both patterns with the same batch shape, and the union of their cuts."""
        batch = np.broadcast_shapes(self.batch, other.batch)
        left, right = self.expanded(batch), other.expanded(batch)
        return left, right, distinct(left.cuts, right.cuts)

    def size_beside(self, other: BlockRanges) -> int:
        """The most intervals that a union or an intersection with `other` can have."""
        *sides, cuts = self._aligned(other)
        return sum(int(np.diff(side.starts)[side.blocks_at(cuts[:-1])].sum()) for side in sides)

    def __or__(self, other: BlockRanges) -> BlockRanges:
        left, right, cuts = self._aligned(other)
        both = (side.of_blocks(side.blocks_at(cuts[:-1])) for side in (left, right))
        return intervals(left.batch, self.rows, self.columns, cuts, *map(np.concatenate, zip(*both, strict=True)))

    def __and__(self, other: BlockRanges) -> BlockRanges:
        *sides, cuts = self._aligned(other)
        # Only the side with fewer intervals is listed for each block. The other side is searched.
        few, many = sorted(sides, key=lambda side: np.diff(side.starts)[side.blocks_at(cuts[:-1])].sum())
        owners, lows, highs = few.of_blocks(few.blocks_at(cuts[:-1]))
        base, keys = many.blocks_at(cuts[:-1])[owners] * (self.columns + 1), many.owners * (self.columns + 1)
        mine, theirs = spread(
            np.searchsorted(keys + many.highs, base + lows, "right"), np.searchsorted(keys + many.lows, base + highs)
        )
        clipped = np.maximum(lows[mine], many.lows[theirs]), np.minimum(highs[mine], many.highs[theirs])
        return intervals(few.batch, self.rows, self.columns, cuts, owners[mine], *clipped)

    @cached_property
    def complement(self) -> BlockRanges:
        lows, highs = np.insert(self.highs, self.starts[:-1], 0), np.insert(self.lows, self.starts[1:], self.columns)
        return intervals(
            self.batch, self.rows, self.columns, self.cuts, owners_of(np.diff(self.starts) + 1), lows, highs
        )

    def _transpose(self) -> BlockRanges:
        """Build the transpose from the places where a block differs from the one above it.

        A column's intervals of rows begin and end exactly there, so the time follows the size of the result.
        """
        if self.is_full:
            return full(self.batch, self.columns, self.rows)
        cuts, below, firsts, ends = self._differences()
        differences, blocks = spread(firsts, ends)
        rows = self.cuts[below][differences] - cuts[blocks] // max(1, self.columns) * self.rows
        blocks, rows = np.divmod(np.sort(blocks * (self.rows + 1) + rows), self.rows + 1)
        return intervals(self.batch, self.columns, self.rows, cuts, blocks[::2], rows[::2], rows[1::2])

    def transposed_size(self) -> int:
        """The intervals of the transpose, counted without making it."""
        _, _, firsts, ends = self._differences()
        return int((ends - firsts).sum()) // 2

    def _differences(self) -> tuple[Integers, Integers, Integers, Integers]:
        """Find the ranges of columns in which a block differs from the one above it.

        Returns the cuts of the transpose, and three arrays with an entry for each range: the block, and the first and
        the end of the transpose's blocks that make up the range.
        """
        owners, width = self.owners, self.entries * self.columns + 1
        # The batch entries are laid along the diagonal of one large matrix, so that one transpose serves them all.
        base = owners * width + self.cuts[owners] // max(1, self.rows) * self.columns
        ends = np.concatenate((base + self.lows, base + self.highs))
        ends = np.sort(np.concatenate((ends, ends + width)))
        alone = changes(ends)
        alone[:-1] &= alone[1:].copy()
        below, sides = np.divmod(ends[alone], width)

        cuts = distinct(sides, np.arange(self.entries + 1) * self.columns)
        return cuts, below[::2], np.searchsorted(cuts, sides[::2]), np.searchsorted(cuts, sides[1::2])

    @cached_property
    def diagonal_blocks(self) -> tuple[Integers, Integers, Integers, Integers]:
        """The smallest blocks along a diagonal that hold all of the pairs: the clouds of a ragged batch, for example.

        The arrays have each block's first row, the end of its rows, its first column and the end of its columns.
        """
        real = np.flatnonzero(np.diff(self.starts))
        if self.batch or not len(real):
            return np.array([0]), np.array([self.rows]), np.array([0]), np.array([self.columns])
        right = np.maximum.accumulate(self.highs[self.starts[real + 1] - 1])
        left = np.minimum.accumulate(self.lows[self.starts[real]][::-1])[::-1]
        firsts = np.flatnonzero(np.append(True, right[:-1] <= left[1:]))
        lasts = np.append(firsts[1:], len(real)) - 1
        return self.cuts[real[firsts]], self.cuts[real[lasts] + 1], left[firsts], right[lasts]

    def sample(self, count: int) -> tuple[Integers, Integers]:
        """The rows and the columns of `count` pairs that are spread evenly over a pattern that keeps some."""
        owners, steps = self.owners, np.arange(count) + 0.5
        heights, widths = np.diff(self.cuts)[owners], self.highs - self.lows
        areas = np.cumsum(heights * widths.astype(float))
        chosen = np.searchsorted(areas, steps / count * areas[-1])
        down, across = (steps * 0.7548776662) % 1, (steps * 0.5698402910) % 1  # A low-discrepancy sequence.
        rows = self.cuts[owners[chosen]] + (down * heights[chosen]).astype(np.int64)
        return rows % self.rows, self.lows[chosen] + (across * widths[chosen]).astype(np.int64)

    @cached_property
    def listing(self) -> tuple[Integers, Integers | None]:
        """The pattern as arrays in which a kernel can look up any pair.

        The second array lists the low and the high of every interval. The first, of shape (..., M, 2), gives each row's
        start and end in that list. If no row has two intervals, the second is None and the first holds the interval
        itself.
        """
        blocks = np.repeat(np.arange(len(self.cuts) - 1), np.diff(self.cuts))
        if np.diff(self.starts).max(initial=0) > 1:
            spans, bounds = 2 * np.stack((self.starts[:-1], self.starts[1:]), 1), np.stack((self.lows, self.highs), 1)
            return spans[blocks].reshape((*self.batch, self.rows, 2)), bounds.astype(np.int32).reshape(-1, 1)
        spans = np.zeros((len(self.cuts) - 1, 2), np.int64)
        spans[self.owners] = np.stack((self.lows, self.highs), 1)
        return spans[blocks].reshape((*self.batch, self.rows, 2)), None


def intervals(
    batch: tuple[int, ...], rows: int, columns: int, cuts: Integers, owners: Integers, lows: Integers, highs: Integers
) -> BlockRanges:
    """Build a pattern from intervals, which may overlap and come in any order. `owners` has the block of each.

    `cuts` must rise strictly, and include both ends of every batch entry. Neighbouring blocks that are equal are
    merged.
    """
    check_sizes(rows, columns)
    owners, lows, highs = joined(owners, lows, highs, columns)
    counts = np.bincount(owners, minlength=len(cuts) - 1)
    is_new = changes(counts) | (cuts[:-1] % max(1, rows) == 0)
    above = np.arange(len(owners)) - counts[owners]
    is_new[owners[(lows != lows[above]) | (highs != highs[above])]] = True
    kept = is_new[owners]
    cuts = np.append(cuts[:-1][is_new], cuts[-1])
    return BlockRanges(batch, rows, columns, cuts, starts_of(counts[is_new]), lows[kept], highs[kept])


def by_row(rows: int, columns: int, lows: Integers, highs: Integers) -> BlockRanges:
    """The pattern with one interval for each row, clipped to the matrix. The ends have the shape (..., rows)."""
    numbers, ends = np.arange(lows.size + 1), (each.ravel().clip(0, columns) for each in (lows, highs))
    return intervals(lows.shape[:-1], rows, columns, numbers, numbers[:-1], *ends)


def of_booleans(keep: NDArray[np.bool_], rows: int, columns: int) -> BlockRanges:
    """The pairs at which an array (..., rows or 1, columns or 1) is true. An axis of size 1 is never written out."""
    batch, (height, width) = keep.shape[:-2], keep.shape[-2:]
    if not (keep.size and rows and columns):
        return full(batch, rows, columns)
    lines = keep.reshape(-1, width)
    owners, ends = np.nonzero(np.diff(lines, prepend=False, append=False))
    cuts, ends = np.arange(len(lines) + 1) * (rows // height), ends * (columns // width)
    return intervals(batch, rows, columns, cuts, owners[::2], ends[::2], ends[1::2])


def full(batch: tuple[int, ...], rows: int, columns: int) -> BlockRanges:
    """The pattern that keeps every pair."""
    cuts = distinct(np.arange(math.prod(batch) + 1) * rows)
    zeros = np.zeros(len(cuts) - 1, np.int64)
    return intervals(batch, rows, columns, cuts, np.arange(len(zeros)), zeros, zeros + columns)


def stacked(parts: Sequence[BlockRanges]) -> BlockRanges:
    """Stack patterns of one size along a new first batch axis."""
    batch = np.broadcast_shapes(*{part.batch for part in parts})
    parts = [part.expanded(batch) for part in parts]
    rows, columns, height = parts[0].rows, parts[0].columns, parts[0].entries * parts[0].rows
    cuts = np.concatenate([[0], *(part.cuts[1:] + number * height for number, part in enumerate(parts))])
    starts = starts_of(np.concatenate([part.starts[1:] - part.starts[:-1] for part in parts]))
    lows, highs = np.concatenate([part.lows for part in parts]), np.concatenate([part.highs for part in parts])
    return BlockRanges((len(parts), *batch), rows, columns, cuts, starts, lows, highs)
