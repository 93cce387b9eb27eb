"""Groups points into clusters, and turns pairs of clusters into block-sparse ranges."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy._frontend.inputs.clusters import Clusters, swap_axes

__all__ = [
    "cluster_centroids",
    "cluster_ranges",
    "cluster_ranges_centroids",
    "from_matrix",
    "grid_cluster",
    "sort_clusters",
    "swap_axes",
]

_Array = NDArray[Any]


class _NumpyClusters(Clusters):
    xp = np
    name = "numpy"
    array_type = np.ndarray

    def kind(self, array: _Array) -> str:
        return array.dtype.kind

    def converted(self, values: Any, dtype: Any, like: _Array) -> _Array:
        return np.asarray(values, dtype)

    def widest_float(self, like: _Array) -> Any:
        return np.float64

    def stable_order(self, labels: _Array) -> _Array:
        return labels.argsort(kind="stable")

    def totals(self, values: _Array, labels: _Array, count: int) -> _Array:
        sums = np.empty((count, values.shape[1]))
        for axis, column in enumerate(values.T):
            sums[:, axis] = np.bincount(labels, column, count)
        return sums


_CLUSTERS = _NumpyClusters()


def grid_cluster(x: _Array, size: Any) -> _Array:
    """For points (M, D), int64 labels (M,) that number the occupied cells of a grid from 0, in lexicographic order.

    `size` is the side of a cell: one number, or one for each axis. The grid has a corner at the origin.

    >>> grid_cluster(np.array([[3.0], [1.0], [9.0], [1.5]]), 2.0).tolist()
    [1, 0, 2, 0]
    """
    with np.errstate(all="ignore"):  # Cells that overflow are counted again in float64, or refused.
        return np.asarray(_CLUSTERS.grid_labels(x, size, from_lowest_point=False), np.int64)


def sort_clusters(x: Any, lab: _Array) -> tuple[Any, _Array]:
    """`x` and `lab` (M,) in the order of the labels. `x` is (M, ...), or a tuple or a list of such. Ties keep order.

    >>> [part.tolist() for part in sort_clusters(np.array([3.0, 1.0, 1.5]), np.array([1, 0, 0]))]
    [[1.0, 1.5, 3.0], [0, 0, 1]]
    """
    points, labels = _CLUSTERS.sort(x, lab)
    return points, labels.reshape(np.shape(lab))


def cluster_ranges(lab: _Array, Nlab: _Array | None = None) -> _Array:
    """Where each cluster starts and ends once the points are sorted, as int64 (C, 2). `Nlab` (C,) gives their sizes.

    >>> cluster_ranges(np.array([1, 0, 0])).tolist()
    [[0, 2], [2, 3]]
    """
    return np.asarray(_CLUSTERS.ranges(lab, Nlab), np.int64)


def cluster_centroids(
    x: _Array, lab: _Array, Nlab: _Array | None = None, weights: _Array | None = None, weights_c: _Array | None = None
) -> _Array:
    """The (C, D) means of points (M, D) by label, with `weights` (M,) if given. A label with no points gives NaN.

    `Nlab` and `weights_c`, both (C,), are the clusters' sizes and total weights.

    >>> cluster_centroids(np.array([[3.0], [1.0], [1.5]]), np.array([1, 0, 0])).tolist()
    [[1.25], [3.0]]
    """
    centroids: _Array = _CLUSTERS.centroids(x, lab, Nlab, weights, weights_c)[0]
    return centroids


def cluster_ranges_centroids(x: _Array, lab: _Array, weights: _Array | None = None) -> tuple[_Array, _Array, _Array]:
    """`cluster_ranges`, `cluster_centroids`, and each cluster's total weight (C,) in float64, by default its size.

    >>> [part.tolist() for part in cluster_ranges_centroids(np.array([[3.0], [1.0], [1.5]]), np.array([1, 0, 0]))]
    [[[0, 2], [2, 3]], [[1.25], [3.0]], [2.0, 1.0]]
    """
    sizes = _CLUSTERS.sizes(lab)
    return cluster_ranges(lab, sizes), *_CLUSTERS.centroids(x, lab, sizes, weights, None)


def from_matrix(ranges_i: _Array, ranges_j: _Array, keep: _Array) -> tuple[_Array, ...]:
    """From clusters `ranges_i` (A, 2) and `ranges_j` (B, 2), the ranges that keep those where `keep` (A, B) holds.

    They are `(ranges_i, slices_i, redranges_j, ranges_j, slices_j, redranges_i)`, in int64: row cluster `a` meets the
    intervals `redranges_j[slices_i[a - 1]:slices_i[a]]`, and the last three say the same of the columns.

    >>> halves = np.array([[0, 2], [2, 5]])
    >>> [part.tolist() for part in from_matrix(halves, halves, np.array([[True, True], [False, True]]))[:3]]
    [[[0, 2], [2, 5]], [2, 3], [[0, 2], [2, 5], [2, 5]]]
    """
    return tuple(np.array(part, np.int64) for part in _CLUSTERS.from_matrix(ranges_i, ranges_j, keep))
