"""The pairs of points that are closer than a radius."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from portalazy._sparsity.block_ranges import BlockRanges, by_row, full, intervals
from portalazy._sparsity.cell_lists import CellLists, Points, at_points
from portalazy._sparsity.ragged import Integers, joined
from portalazy._sparsity.submatrices import Shuffled
from portalazy._sparsity.transposing import Transposable

_ALWAYS_WRITTEN = 2**16  # Up to this many candidate pairs are always tested on the host.
_LEAST_SPARSITY = 16  # More are tested there only if at most one pair in this many is a candidate,
_MOST_PER_POINT = 32  # and the result has at most this many intervals for each point.
_SAMPLED_PAIRS = 1024


@dataclass(frozen=True, eq=False)
class Near(Transposable):
    """The pairs closer than `radius`. To a kernel that is a condition like any other, by which it can skip."""

    x: Points
    y: Points
    radius: float | Points  # In a stack, an array with one for each batch entry.
    are_labels: bool = False  # The points are whole numbers on a line, and only equal ones are near.

    @property
    def batch(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.x.shape[:-2], self.y.shape[:-2], np.shape(self.radius))

    @property
    def rows(self) -> int:
        return int(self.x.shape[-2])

    @property
    def columns(self) -> int:
        return int(self.y.shape[-2])

    @cached_property
    def limit(self) -> Points:
        """The squared radius, of shape (..., 1, 1), rounded to the type in which the kernel compares distances."""
        with np.errstate(over="ignore"):
            return np.asarray(np.square(np.asarray(self.radius, float)), self.x.dtype)[..., None, None]

    def _transpose(self) -> Near:
        return replace(self, x=self.y, y=self.x)

    @cached_property
    def shuffled(self) -> Shuffled | None:
        """The same pairs as block ranges of the sorted labels. None for a radius, and for a batch of labels."""
        if not self.are_labels or self.batch:
            return None
        row_order, column_order = (np.argsort(labels[:, 0], kind="stable") for labels in (self.x, self.y))
        rows, columns = self.x[row_order, 0], self.y[column_order, 0]
        lows, highs = np.searchsorted(columns, rows), np.searchsorted(columns, rows, "right")
        return Shuffled(by_row(self.rows, self.columns, lows, highs), row_order, column_order)

    @cached_property
    def share(self) -> float:
        """Roughly, the share of all pairs that are kept."""
        return self.share_within(full((), self.rows, self.columns))

    def share_within(self, blocks: BlockRanges | Shuffled) -> float:
        """Roughly, the share of the pairs of `blocks` that are kept."""
        if not (blocks.pairs and math.prod(self.batch)):
            return 0
        entries = np.arange(_SAMPLED_PAIRS) * math.prod(self.batch) // _SAMPLED_PAIRS
        return float(self._keeps(entries, *blocks.sample(_SAMPLED_PAIRS)).mean())

    @cached_property
    def intervals(self) -> BlockRanges:
        """The exact pattern in the user's order of points. Its memory grows with the number of pairs that are kept."""
        found = self._exact_intervals(self._candidates(), math.inf)
        assert found is not None
        return found

    @cached_property
    def few_intervals(self) -> BlockRanges | None:
        """`intervals`, or None if they would take too much memory for each point, or more time than they save."""
        entries, candidates = math.prod(self.batch), self._candidates()
        if candidates.pairs <= _ALWAYS_WRITTEN:
            return self._exact_intervals(candidates, math.inf)
        if _LEAST_SPARSITY * candidates.pairs > entries * self.rows * self.columns:
            return None
        return self._exact_intervals(candidates, _MOST_PER_POINT * entries * (self.rows + self.columns))

    def _candidates(self) -> CellLists:
        return CellLists(self.x, self.y, float(np.max(self.radius, initial=0)), self.batch)

    def _keeps(self, entries: Integers, rows: Integers, columns: Integers) -> Points:
        x, y = at_points(self.x, self.batch, entries, rows), at_points(self.y, self.batch, entries, columns)
        limits = np.broadcast_to(self.limit, (*self.batch, 1, 1)).ravel()
        with np.errstate(all="ignore"):
            return np.square(x - y).sum(1) < limits[entries]  # type: ignore[no-any-return]

    def _exact_intervals(self, candidates: CellLists, most: float) -> BlockRanges | None:
        """Test every candidate pair on the host. Gives up, with None, beyond `most` intervals."""
        batch, rows, columns = self.batch, self.rows, self.columns
        found, count = [], 0
        for entries, i, j in candidates.each_pair():
            kept = self._keeps(entries, i, j)
            found.append(joined((entries * rows + i)[kept], j[kept], j[kept] + 1, columns))
            count += len(found[-1][0])
            if count > most:
                return None
        cuts = np.arange(math.prod(batch) * rows + 1)
        return intervals(batch, rows, columns, cuts, *map(np.concatenate, zip(*found, strict=True)))
