"""Lists the pairs of points that may be near each other, by the cells of a grid that is as fine as the radius.

No kernel needs this, not even that of `nonzero`: those walk a tree. It turns a radius into intervals, with no device
and in bounded memory, for the patterns that are made from it.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy._sparsity.ragged import Integers, distinct, spread

Points = NDArray[Any]

_MOST_AXES = 3
_SLACK = 1 + 1e-4  # Distances are rounded, so the cells are slightly wider than the radius.
_FARTHEST_CELL = 2.0**36  # Beyond it, rounding a point's cell number could take more than that slack.
_PAIRS_AT_ONCE = 2**16


def at_points(array: Points, batch: tuple[int, ...], entries: Integers, points: Integers) -> Points:
    """Pick `points[k]` in the batch entry `entries[k]` from an array (..., N, D) that broadcasts to `batch`."""
    return array.reshape(math.prod(array.shape[:-2]), *array.shape[-2:])[_own_entries(array, batch)[entries], points]


def _own_entries(array: Points, batch: tuple[int, ...]) -> Integers:
    """For each entry of `batch`, the number of the array's own entry that it uses."""
    return np.broadcast_to(np.arange(math.prod(array.shape[:-2])).reshape(array.shape[:-2]), batch).ravel()


class CellLists:
    """The pairs of (..., M, D) and (..., N, D) points that lie in equal or adjacent cells, along up to three axes."""

    def __init__(self, x: Points, y: Points, radius: float, batch: tuple[int, ...]) -> None:
        self._rows, self._columns = x.shape[-2], y.shape[-2]
        row_cells, column_cells, self._sizes = _cells(x, y, radius)
        volume, clouds = math.prod(self._sizes), math.prod(y.shape[:-2])
        keys = (column_cells.reshape(clouds, self._columns) + volume * np.arange(clouds)[:, None]).ravel()
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]
        row_cells = np.broadcast_to(row_cells, (*batch, self._rows)).reshape(math.prod(batch), self._rows)
        self._row_keys = (row_cells + volume * _own_entries(y, batch)[:, None]).ravel()
        self._counts = sum(ends - firsts for firsts, ends in self._runs(self._row_keys))
        self.pairs = int(np.sum(self._counts))  # In all batch entries.

    def _runs(self, keys: Integers) -> Iterator[tuple[Integers, Integers]]:
        """The ranges of sorted columns around these cells. Three cells along the last axis make one range."""
        strides = [math.prod(self._sizes[axis:]) for axis in range(1, len(self._sizes))]
        for steps in itertools.product(*((-stride, 0, stride) for stride in strides)):
            yield np.searchsorted(self._keys, keys + sum(steps) - 1), np.searchsorted(self._keys, keys + sum(steps) + 2)

    def each_pair(self) -> Iterator[tuple[Integers, Integers, Integers]]:
        """Yield the pairs, a bounded number at a time, as arrays of batch entries, rows and columns."""
        ends = 1 + np.flatnonzero(np.diff(np.cumsum(self._counts) // _PAIRS_AT_ONCE))
        for rows in np.split(np.arange(len(self._row_keys)), ends):
            runs, places = spread(*map(np.concatenate, zip(*self._runs(self._row_keys[rows]), strict=True)))
            entries, i = np.divmod(rows[runs % max(1, len(rows))], max(1, self._rows))
            yield entries, i, self._order[places] % max(1, self._columns)


def _cells(x: Points, y: Points, radius: float) -> tuple[Integers, Integers, list[int]]:
    """The cell of each row and of each column, and the shape of the grid, which has a border of empty cells.

    The grid leaves out slabs that hold no point, so that an outlier does not make it large.
    """
    # A square that underflows makes points near, however small the radius is.
    side = max(radius * _SLACK, 2 * math.sqrt(np.finfo(x.dtype).smallest_normal))
    slabs = []
    with np.errstate(all="ignore"):
        for axis in range(x.shape[-1]):
            scaled = (np.nan_to_num(cloud[..., axis].astype(float) / side) for cloud in (x, y))
            sides = [np.floor(each.clip(-_FARTHEST_CELL, _FARTHEST_CELL)).astype(np.int64) for each in scaled]
            slabs.append((distinct(*(each.ravel() for each in sides)), sides))
            slabs = sorted(slabs, key=lambda slab: -len(slab[0]))[:_MOST_AXES]
    most = int((2**60 / max(1, math.prod(y.shape[:-2]))) ** (1 / _MOST_AXES))  # So that a cell's number fits.
    cells, sizes = [np.zeros(cloud.shape[:-1], np.int64) for cloud in (x, y)], []
    for used, sides in slabs:
        merged = len(used) // most + 1
        sizes.append(len(used) // merged + 3)
        places = (np.searchsorted(used, each) // merged + 1 for each in sides)
        cells = [cell * sizes[-1] + place for cell, place in zip(cells, places, strict=True)]
    return cells[0], cells[1], sizes
