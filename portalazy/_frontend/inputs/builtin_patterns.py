"""The classes behind the functions of `portalazy.masks`, which document them."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from portalazy._frontend.inputs import array_cache
from portalazy._frontend.inputs.array_types import as_array, dtype_of, integers, is_tensor
from portalazy._frontend.inputs.formula import Frame, joined
from portalazy._frontend.inputs.patterns import Pattern, Structure, array_text, end_of
from portalazy._frontend.inputs.scalars import plain_number, whole_number
from portalazy._sparsity import keops_ranges
from portalazy._sparsity.block_ranges import BlockRanges, by_row
from portalazy._sparsity.cell_lists import Points
from portalazy._sparsity.radius import Near
from portalazy._sparsity.ragged import Integers, changes, check_sizes, distinct

ANY_DISTANCE = 2**40


class Band(Pattern):
    def __init__(self, below: int, above: int) -> None:
        below, above = whole_number(below, "below"), whole_number(above, "above")
        if above < -below:
            raise ValueError(f"No pair has {-below} <= j - i <= {above}. band(2, 0) has 3 diagonals.")
        self._limits = [max(-ANY_DISTANCE, min(limit, ANY_DISTANCE)) for limit in (below, above)]

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        return [_band(rows, columns, *self._limits)]

    def __repr__(self) -> str:
        below, above = self._limits
        if below == ANY_DISTANCE:
            return f"causal({above or ''})"
        return f"band({below})" if below == above else f"band({below}, {above})"

    def _drawn_sizes(self) -> tuple[int, int]:
        size = max([16, *(4 * abs(limit) for limit in self._limits if abs(limit) < ANY_DISTANCE)])
        return size, size


@lru_cache(maxsize=8)
def _band(rows: int, columns: int, below: int, above: int) -> BlockRanges:
    check_sizes(rows, columns)
    return by_row(rows, columns, np.arange(rows) - below, np.arange(rows) + above + 1)


class Blocks(Pattern):
    def __init__(self, row_ranges: Any, col_ranges: Any, keep: Any) -> None:
        self._arrays = integers(row_ranges, "row_ranges"), integers(col_ranges, "col_ranges"), as_array(keep, "keep")
        counts, shape = [array.shape[:1] for array in self._arrays[:2]], tuple(self._arrays[2].shape)
        if shape[-2:] != (*counts[0], *counts[1]) or len(shape) < 2:
            raise ValueError(
                f"keep needs a row for each of row_ranges and a column for each of col_ranges, but their shapes are "
                f"{', '.join(str(tuple(array.shape)) for array in self._arrays[:2])} and that of keep is {shape}."
            )
        if dtype_of(self._arrays[2]) != "bool" and 0 not in shape:
            raise TypeError(f"keep must be boolean, not {dtype_of(self._arrays[2])}. Write `keep != 0`.")
        self._frame = Frame(shape[:-2])

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        key = (Blocks, rows, columns)
        return [array_cache.prepared(self._arrays, key, partial(keops_ranges.of_blocks, rows=rows, columns=columns))]

    def __repr__(self) -> str:
        return f"blocks({', '.join(map(array_text, self._arrays))})"

    def _drawn_sizes(self) -> tuple[int, int]:
        return end_of(self._arrays[0]), end_of(self._arrays[1])


class Segments(Pattern):
    def __init__(self, batch_i: Any, batch_j: Any) -> None:
        self._arrays = integers(batch_i, "batch_i"), integers(batch_j, "batch_j")
        for array, name in zip(self._arrays, ("batch_i", "batch_j"), strict=True):
            if array.ndim == 0:
                raise ValueError(f"{name} needs one label for each point, in an array of shape (..., points).")
        rows, columns = (tuple(array.shape) for array in self._arrays)
        self._frame = joined(Frame(rows[:-1], rows[-1]), Frame(columns[:-1], None, columns[-1]))

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        return [array_cache.prepared(self._arrays, Segments, _segments)]

    def __repr__(self) -> str:
        rows, columns = self._arrays
        return f"segments({array_text(rows)}{'' if columns is rows else f', {array_text(columns)}'})"


def _segments(rows: Integers, columns: Integers) -> Structure:
    """The structure of the pairs with equal labels: ranges if equal labels are adjacent, and otherwise a `Near`."""
    rows, columns = rows.astype(np.int64), columns.astype(np.int64)
    sizes = rows.shape[-1], columns.shape[-1]
    if rows.ndim == columns.ndim == 1 and all((labels[1:] >= labels[:-1]).all() for labels in (rows, columns)):
        return by_row(*sizes, np.searchsorted(columns, rows), np.searchsorted(columns, rows, "right"))
    names = distinct(rows.ravel(), columns.ravel())
    rows, columns = np.searchsorted(names, rows), np.searchsorted(names, columns)
    if ranges := _adjacent_segments(rows, columns, len(names)):
        return ranges
    # As points on a line, labels are near only their equals.
    dtype = np.float32 if len(names) <= 2**24 else np.float64
    return Near(rows.astype(dtype)[..., None], columns.astype(dtype)[..., None], 0.5, are_labels=True)


def _adjacent_segments(rows: Integers, columns: Integers, count: int) -> BlockRanges | None:
    """The pairs with equal labels, which are below `count`. None unless each label forms one run in a batch entry."""
    batch, sizes = np.broadcast_shapes(rows.shape[:-1], columns.shape[:-1]), (rows.shape[-1], columns.shape[-1])
    entries = np.arange(math.prod(batch)).reshape(*batch, 1)
    rows, columns = rows + entries * count, columns + entries * count  # No two batch entries share a label now.
    for labels in (rows.ravel(), columns.ravel()):
        if changes(labels).sum() != len(distinct(labels)):
            return None
    order = np.argsort(columns, axis=None, kind="stable")
    first, end = (np.searchsorted(columns.ravel()[order], rows, side) for side in ("left", "right"))
    lows = np.append(order, 0)[first] - entries * sizes[1]
    return by_row(*sizes, lows, lows + end - first)


class Radius(Pattern):
    def __init__(self, x: Any, y: Any, r: Any) -> None:
        self._arrays = x, y = as_array(x, "x"), as_array(y, "y")
        if min(x.ndim, y.ndim) < 2 or x.shape[-1] != y.shape[-1] or x.shape[-1] == 0:
            raise ValueError(
                f"radius needs points (..., M, D) and (..., N, D), not {tuple(x.shape)} and {tuple(y.shape)}."
            )
        if not all("float" in dtype_of(cloud) or "int" in dtype_of(cloud) for cloud in (x, y)):
            raise TypeError(f"radius needs real points, not {dtype_of(x)} and {dtype_of(y)}.")
        self._radius = r
        self._checked_radius()
        self._frame = joined(Frame(tuple(x.shape[:-2]), x.shape[-2]), Frame(tuple(y.shape[:-2]), None, y.shape[-2]))

    def _checked_radius(self) -> float:
        r: Any = self._radius
        is_array = not isinstance(r, (int, float)) and hasattr(r, "shape")
        number = plain_number(r.item() if is_array and r.shape in ((), (1,)) else r)
        if number is None or not number >= 0:
            raise ValueError(f"r must be one number that is not negative, not {r!r}.")
        return float(number)

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        radius = self._checked_radius()
        return [
            array_cache.prepared(self._arrays, (Radius, radius), lambda x, y: Near(*_as_floats(x, y), radius=radius))
        ]

    def __repr__(self) -> str:
        r = array_text(self._radius) if is_tensor(self._radius) else self._radius
        return f"radius({', '.join(map(array_text, self._arrays))}, {r})"


def _as_floats(x: Points, y: Points) -> tuple[Points, Points]:
    dtype = np.float64 if np.result_type(x, y, np.float32).itemsize > 4 else np.float32
    return np.array(x, dtype, order="C"), np.array(y, dtype, order="C")
