"""Rectangular regions of a call's pairs, and partitions of a call into such regions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from portalazy._compiler.ir.graph import COLUMN, ROW


class Region(NamedTuple):
    """A range of indices along each axis of a call.

    A window is a range along one axis of a lookup table. A region with windows holds only the pairs whose lookups fall
    inside them.
    """

    ranges: tuple[range, ...]  # The batch axes, the rows, the columns, and then the windows into tables.
    rank: int  # The number of batch axes, which is also the position of the rows in `ranges`.

    @property
    def batch(self) -> tuple[range, ...]:
        return self.ranges[: self.rank]

    @property
    def rows(self) -> range:
        return self.ranges[self.rank]

    @property
    def columns(self) -> range:
        return self.ranges[self.rank + 1]

    @property
    def windows(self) -> tuple[range, ...]:
        return self.ranges[self.rank + 2 :]

    def narrowed(self, axis: int, first: int, end: int) -> "Region":
        """The part from `first` to `end` along one axis. Both count from the start of the region."""
        return self._replace(ranges=(*self.ranges[:axis], self.ranges[axis][first:end], *self.ranges[axis + 1 :]))

    def points(self, axes: int) -> int:
        """The number of points that an array which varies over `axes` has in the region."""
        return len(self.rows) if axes == ROW else len(self.columns) if axes == COLUMN else 1

    def entries_of(self, batch: Sequence[int]) -> tuple[slice, ...]:
        """The slices that take the region's batch entries from an array whose batch shape is `batch`."""
        ranges = zip(self.batch[self.rank - len(batch) :], batch, strict=True)
        return tuple(slice(0, 1) if size == 1 else slice(span.start, span.stop) for span, size in ranges)

    def entry_count(self, batch: Sequence[int]) -> int:
        return math.prod(chosen.stop - chosen.start for chosen in self.entries_of(batch))

    def of(self, array: NDArray[Any], axes: int) -> NDArray[Any]:
        """A view of the region's part of an input or a result that varies over `axes`."""
        span = self.rows if axes == ROW else self.columns if axes == COLUMN else range(array.shape[-2])
        return array[(*self.entries_of(array.shape[:-2]), slice(span.start, span.stop))]


class Partition(NamedTuple):
    """A tree of regions. A leaf is one chunk, and any other node is cut into `parts` along `axis`."""

    region: Region
    axis: int = 0
    parts: tuple["Partition", ...] = ()
    is_empty: bool = False  # The call's domain has no pair in it.

    def walk(self) -> list["Partition"]:
        return [self, *(each for part in self.parts for each in part.walk())]

    @property
    def chunks(self) -> list[Region]:
        """The regions of the leaves that have pairs."""
        return [each.region for each in self.walk() if not (each.parts or each.is_empty)]
