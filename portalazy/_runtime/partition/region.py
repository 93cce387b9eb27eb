"""Some of a call's pairs: a run along each of its axes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from portalazy._compiler.ir.graph import COLUMN, ROW


class Region(NamedTuple):
    runs: tuple[range, ...]  # The batch axes, the rows, the columns, and then the windows into tables.
    rank: int  # The count of batch axes, and so the axis of the rows.

    @property
    def batch(self) -> tuple[range, ...]:
        return self.runs[: self.rank]

    @property
    def rows(self) -> range:
        return self.runs[self.rank]

    @property
    def columns(self) -> range:
        return self.runs[self.rank + 1]

    @property
    def windows(self) -> tuple[range, ...]:
        return self.runs[self.rank + 2 :]

    def narrowed(self, axis: int, first: int, end: int) -> "Region":
        """`first` and `end` count from the start of the box."""
        return self._replace(runs=(*self.runs[:axis], self.runs[axis][first:end], *self.runs[axis + 1 :]))

    def points(self, axes: int) -> int:
        return len(self.rows) if axes == ROW else len(self.columns) if axes == COLUMN else 1

    def entries_of(self, batch: Sequence[int]) -> tuple[slice, ...]:
        """In an array with this batch shape, which broadcasts to the call's."""
        runs = zip(self.batch[self.rank - len(batch) :], batch, strict=True)
        return tuple(slice(0, 1) if size == 1 else slice(run.start, run.stop) for run, size in runs)

    def entry_count(self, batch: Sequence[int]) -> int:
        return math.prod(chosen.stop - chosen.start for chosen in self.entries_of(batch))

    def of(self, array: NDArray[Any], axes: int) -> NDArray[Any]:
        """A view of its part of an input or a result that varies over `axes`."""
        run = self.rows if axes == ROW else self.columns if axes == COLUMN else range(array.shape[-2])
        return array[(*self.entries_of(array.shape[:-2]), slice(run.start, run.stop))]


class Partition(NamedTuple):
    """A box, as one piece or as its `parts` along one axis."""

    box: Region
    axis: int = 0
    parts: tuple["Partition", ...] = ()
    is_empty: bool = False  # The call's domain has no pair in it.

    def walk(self) -> list["Partition"]:
        return [self, *(each for part in self.parts for each in part.walk())]

    @property
    def pieces(self) -> list[Region]:
        return [cut.box for cut in self.walk() if not (cut.parts or cut.is_empty)]
