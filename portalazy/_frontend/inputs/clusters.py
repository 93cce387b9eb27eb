"""The cluster helpers, written once over the few functions that NumPy and torch spell differently."""

import math
from abc import ABC, abstractmethod
from typing import Any

from portalazy._frontend.inputs.foreign import accepted

# Beyond this many cells from the origin, float32 would put the borders of a cell visibly out of place.
_MOST_FLOAT32_CELLS = 2**16
_MOST_CODES = 2**62


class Clusters(ABC):
    """The algorithms behind `portalazy.numpy.cluster` and `portalazy.torch.cluster`, which document them."""

    xp: Any  # The library's module, for the functions that both spell alike.
    name: str
    array_type: type

    @abstractmethod
    def kind(self, array: Any) -> str:
        """NumPy's letter for the dtype: b, i, u, f or c."""

    @abstractmethod
    def converted(self, values: Any, dtype: Any, like: Any) -> Any:
        """`values` as an array of `dtype` on the device of `like`. Derivatives pass through."""

    @abstractmethod
    def widest_float(self, like: Any) -> Any: ...

    @abstractmethod
    def stable_order(self, labels: Any) -> Any: ...

    @abstractmethod
    def totals(self, values: Any, labels: Any, count: int) -> Any:
        """The sums by label of the values (M, D), as (count, D)."""

    def grid_labels(self, x: Any, size: Any, from_lowest_point: bool) -> Any:
        """The rank of each point's cell among the occupied ones, in lexicographic order."""
        x = self._points(x)
        sides = self.converted(size, self.widest_float(x), x).reshape(-1)
        if len(sides) not in (1, x.shape[1]) or not (sides > 0).all():
            raise ValueError(f"size must be a positive number, or one for each of the {x.shape[1]} axes, not {size}.")
        if not self.xp.isfinite(x).all():
            raise ValueError("grid_cluster needs finite points, but x holds NaN or infinity.")
        codes, count = self.converted(self.xp.zeros(len(x)), self.xp.int64, x), 1
        if len(x) == 0:
            return codes
        cells = self._cells(x, sides, from_lowest_point)
        for axis in range(x.shape[1]):
            digits, base = self._digits(cells[:, axis])
            if count * base > _MOST_CODES:
                codes, count = self._ranks(codes)
            codes, count = codes * base + digits, count * base
        return self._ranks(codes)[0]

    def _cells(self, x: Any, sides: Any, from_lowest_point: bool) -> Any:
        """Each point's cell coordinates.

        They are whole numbers, kept as floats since they may exceed any integer type.
        """

        def computed_in(dtype: Any) -> Any:
            points = self.converted(x, dtype, x)
            shifted = points - self.xp.amin(points, 0) if from_lowest_point else points
            return self.xp.floor(shifted / self.converted(sides, dtype, x))

        if x.dtype == self.xp.float32:
            cells = computed_in(x.dtype)
            if abs(cells).max() <= _MOST_FLOAT32_CELLS:
                return cells
        cells = computed_in(self.widest_float(x))
        if not self.xp.isfinite(cells).all():
            raise ValueError(f"Cells of size {sides.tolist()} are too small to count across x. Choose larger ones.")
        return cells

    def _digits(self, cells: Any) -> tuple[Any, int]:
        """Map one axis of the cells to small integers from 0, keeping their order.

        It also returns an upper bound on those integers, which is at most the number of points.
        """
        lowest, highest = float(cells.min()), float(cells.max())
        if highest - lowest >= len(cells):
            return self._ranks(cells)
        return self.converted(cells - lowest, self.xp.int64, cells), math.floor(highest - lowest) + 1

    def _ranks(self, values: Any) -> tuple[Any, int]:
        """Each value's position among the sorted distinct values, and the number of those."""
        distinct, ranks = self.xp.unique(values, return_inverse=True)
        return ranks, len(distinct)

    def sort(self, x: Any, lab: Any) -> tuple[Any, Any]:
        labels = self._vector(lab, "lab")
        are_several = isinstance(x, tuple | list) and all(getattr(each, "shape", ()) != () for each in x)
        arrays = [self._array(array, "x") for array in (x if are_several else [x])]
        for array in arrays:
            if array.shape[:1] != labels.shape:
                raise ValueError(f"{len(labels)} labels cannot sort an array of shape {tuple(array.shape)} by rows.")
        order = self.stable_order(labels)
        results = [array[order] for array in arrays]
        return (results[0] if not are_several else tuple(results) if isinstance(x, tuple) else results), labels[order]

    def sizes(self, lab: Any) -> Any:
        return self.xp.bincount(self._labels(lab))

    def ranges(self, lab: Any, sizes: Any) -> Any:
        if sizes is None:
            sizes = self.sizes(lab)
        else:
            given = self._vector(sizes, "Nlab")
            sizes = self.converted(given, self.xp.int64, given)
            if (sizes < 0).any() or (sizes != given).any():
                raise ValueError("Nlab must hold the number of points in each cluster: whole numbers from 0.")
        ends = sizes.cumsum(0)
        return self.xp.stack((ends - sizes, ends), 1)

    def centroids(self, x: Any, lab: Any, sizes: Any, weights: Any, masses: Any) -> tuple[Any, Any]:
        """The centroids, and the total weight of each cluster in the widest float."""
        x = self._points(x)
        labels, wide = self._labels(lab), self.widest_float(x)
        if len(labels) != len(x):
            raise ValueError(f"lab needs one label for each of the {len(x)} points, not {len(labels)}.")
        needed = int(labels.max()) + 1 if len(labels) else 0
        sizes = self.xp.bincount(labels) if sizes is None else self._vector(sizes, "Nlab")
        if len(sizes) < needed:
            raise ValueError(f"Nlab has {len(sizes)} clusters, but the labels go up to {needed - 1}.")
        points = self.converted(x, wide, x)
        if weights is None:
            masses = sizes
        else:
            column = self.converted(self._vector(weights, "weights", len(x)), wide, x)[:, None]
            points = points * column
            masses = self.totals(column, labels, len(sizes)) if masses is None else masses
        masses = self.converted(self._vector(masses, "weights_c", len(sizes)), wide, x)
        means = self.totals(points, labels, len(sizes)) / masses[:, None]
        return (self.converted(means, x.dtype, x) if self.kind(x) == "f" else means), masses

    def from_matrix(self, ranges_i: Any, ranges_j: Any, keep: Any) -> tuple[Any, ...]:
        ranges_i, ranges_j, keep = map(self._array, (ranges_i, ranges_j, keep), ("ranges_i", "ranges_j", "keep"))
        for name, ranges in (("ranges_i", ranges_i), ("ranges_j", ranges_j)):
            if ranges.ndim != 2 or ranges.shape[1] != 2 or self.kind(ranges) not in "iu":
                raise ValueError(
                    f"{name} must be integers of shape (clusters, 2), as cluster_ranges gives, "
                    f"not {ranges.dtype} of shape {tuple(ranges.shape)}."
                )
        if tuple(keep.shape) != (len(ranges_i), len(ranges_j)):
            raise ValueError(
                f"keep needs the shape {len(ranges_i), len(ranges_j)}, a row for each of ranges_i and a column for "
                f"each of ranges_j, not {tuple(keep.shape)}."
            )
        if self.kind(keep) != "b" and ((keep != 0) & (keep != 1)).any():
            raise ValueError("keep must hold conditions, such as `distances < r`, or only 0 and 1.")
        keep = self.converted(keep, keep.dtype, ranges_i)
        return *self._by_rows(ranges_i, ranges_j, keep), *self._by_rows(ranges_j, ranges_i, keep.T)

    def _by_rows(self, own: Any, others: Any, keep: Any) -> tuple[Any, Any, Any]:
        """Half of the six-tuple: the ranges of rows, where each one's list ends, and the listed ranges of columns."""
        rows, columns = self.xp.where(keep)
        return own, self.xp.bincount(rows, minlength=len(own)).cumsum(0), others[columns]

    def _array(self, array: Any, name: str) -> Any:
        return accepted(self, array, f"{name} must be a {{}} array")

    def _points(self, x: Any) -> Any:
        x = self._array(x, "x")
        if x.ndim != 2 or self.kind(x) == "c":
            raise ValueError(
                f"x must be real points of shape (M, D), not {x.dtype} of shape {tuple(x.shape)}. "
                "Write x[:, None] for points on a line, and take the entries of a batch one at a time."
            )
        return x

    def _vector(self, array: Any, name: str, length: int | None = None) -> Any:
        array = self._array(array, name)
        if tuple(array.shape[1:]) not in ((), (1,)) or array.ndim == 0 or length not in (None, len(array)):
            expected = "one axis" if length is None else f"the shape ({length},)"
            raise ValueError(f"{name} needs {expected}, not the shape {tuple(array.shape)}.")
        return array.reshape(-1)

    def _labels(self, lab: Any) -> Any:
        labels = self._vector(lab, "lab")
        if self.kind(labels) not in "biu":
            raise TypeError(f"lab must hold integers, as grid_cluster gives, not {labels.dtype}.")
        labels = self.converted(labels, self.xp.int64, labels)
        if (labels < 0).any():
            raise ValueError(f"Labels count from 0, but lab holds {int(labels.min())}.")
        return labels


def swap_axes(ranges: Any) -> Any:
    """The ranges of the transposed matrix: the two halves of the six-tuple change places. None stays None.

    >>> swap_axes(("ranges_i", "slices_i", "redranges_j", "ranges_j", "slices_j", "redranges_i"))[:3]
    ('ranges_j', 'slices_j', 'redranges_i')
    """
    if ranges is None:
        return None
    if not isinstance(ranges, tuple | list) or len(ranges) != 6:
        raise ValueError("swap_axes takes the six arrays that from_matrix gives, or None.")
    return (*ranges[3:], *ranges[:3])


swap_axes.__module__ = "portalazy.numpy.cluster"  # For pickle: of its two public modules, this one needs no torch.
