"""The pairs of points that are closer than a radius."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from portalazy._sparsity.block_ranges import BlockRanges, intervals
from portalazy._sparsity.kd_tree import Points, Reordered, at_points, nearby
from portalazy._sparsity.ragged import Integers, joined
from portalazy._sparsity.transposing import Transposable

_ALWAYS_WRITTEN = 2**16  # Up to this many candidate pairs are always tested on the host.
_LEAST_SPARSITY = 32  # More are tested there only if at most one pair in this many is a candidate,
_MOST_PER_POINT = 32  # and the result has at most this many intervals for each point.


@dataclass(frozen=True, eq=False)
class Near(Transposable):
    """The pairs closer than `radius`. The kernel tests each distance, and `candidates` says which tiles to visit."""

    x: Points
    y: Points
    radius: float | Points  # In a stack, an array with one for each batch entry.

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
        return Near(self.y, self.x, self.radius)

    @cached_property
    def candidates(self) -> Reordered:
        return nearby(self.x, self.y, self.radius)

    def candidates_within(self, blocks: BlockRanges) -> Reordered:
        """The candidates for an intersection with `blocks`.

        If the blocks are separate clouds, each point gets its block's number as one more coordinate. The tree then
        keeps the clouds apart.
        """
        radius = float(np.max(self.radius, initial=0))
        if blocks.labels is None or not radius < np.finfo(np.float32).max:
            return self.candidates
        extent = max(np.abs(cloud[np.isfinite(cloud)]).max(initial=0) for cloud in (self.x, self.y))
        spacing = 2 * (radius + min(float(extent), float(np.finfo(np.float32).max)))

        def lifted(cloud: Points, labels: Integers) -> Points:
            return np.concatenate((cloud, np.broadcast_to(labels[:, None] * spacing, (*cloud.shape[:-1], 1))), -1)

        return nearby(lifted(self.x, blocks.labels[0]), lifted(self.y, blocks.labels[1]), self.radius)

    @cached_property
    def intervals(self) -> BlockRanges:
        """The exact pattern in the user's order of points. Its memory grows with the number of pairs that are kept."""
        found = self._exact_intervals(math.inf)
        assert found is not None
        return found

    @cached_property
    def few_intervals(self) -> BlockRanges | None:
        """`intervals`, or None if they would take too much memory for each point, or more time than they save."""
        entries, visited = math.prod(self.batch), self.candidates.pairs
        if entries * visited <= _ALWAYS_WRITTEN:
            return self.intervals
        is_sparse = _LEAST_SPARSITY * visited <= self.rows * self.columns
        return self._exact_intervals(_MOST_PER_POINT * entries * (self.rows + self.columns)) if is_sparse else None

    def _exact_intervals(self, most: float) -> BlockRanges | None:
        """Test every candidate pair on the host. Gives up, with None, beyond `most` intervals."""
        batch, rows, columns = self.batch, self.rows, self.columns
        found, count = [], 0
        with np.errstate(all="ignore"):
            limits = np.broadcast_to(self.limit, (*batch, 1, 1)).ravel()
            for entries, i, j in self.candidates.each_pair():
                x, y = at_points(self.x, batch, entries, i), at_points(self.y, batch, entries, j)
                kept = np.square(x - y).sum(1) < limits[entries]
                found.append(joined((entries * rows + i)[kept], j[kept], j[kept] + 1, columns))
                count += len(found[-1][0])
                if count > most:
                    return None
        cuts = np.arange(math.prod(batch) * rows + 1)
        return intervals(batch, rows, columns, cuts, *map(np.concatenate, zip(*found, strict=True)))
