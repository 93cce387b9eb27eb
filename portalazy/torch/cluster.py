"""Groups points into clusters, and turns pairs of clusters into block-sparse ranges. Results stay on their device."""

from typing import Any

import torch
from torch import Tensor

from portalazy._frontend.inputs.clusters import Clusters, swap_axes
from portalazy.torch._compile.boundary import untraced as _untraced

__all__ = [
    "cluster_centroids",
    "cluster_ranges",
    "cluster_ranges_centroids",
    "from_matrix",
    "grid_cluster",
    "sort_clusters",
    "swap_axes",
]


class _TorchClusters(Clusters):
    xp = torch
    name = "torch"
    array_type = Tensor

    def kind(self, array: Tensor) -> str:
        return "c" if array.is_complex() else "f" if array.is_floating_point() else "ib"[array.dtype is torch.bool]

    def converted(self, values: Any, dtype: torch.dtype, like: Tensor) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device=like.device)

    def widest_float(self, like: Tensor) -> torch.dtype:
        return torch.float32 if like.device.type == "mps" else torch.float64

    def stable_order(self, labels: Tensor) -> Tensor:
        return labels.argsort(stable=True)

    def totals(self, values: Tensor, labels: Tensor, count: int) -> Tensor:
        return values.new_zeros(count, values.shape[1]).index_add(0, labels, values)


_CLUSTERS = _TorchClusters()


@_untraced
def grid_cluster(x: Tensor, size: Any) -> Tensor:
    """For points (M, D), int32 labels (M,) that number the occupied cells of a grid from 0, in lexicographic order.

    `size` is the side of a cell: one number, or one for each axis. The grid starts at the lowest coordinates of `x`.

    >>> grid_cluster(torch.tensor([[3.0], [1.0], [9.0], [1.5]]), 2.0).tolist()
    [1, 0, 2, 0]
    """
    with torch.no_grad():
        labels: Tensor = _CLUSTERS.grid_labels(x, size, from_lowest_point=True)
    return labels.int()


@_untraced
def sort_clusters(x: Any, lab: Tensor) -> tuple[Any, Tensor]:
    """`x` and `lab` (M,) in the order of the labels. `x` is (M, ...), or a tuple or a list of such. Ties keep order.

    >>> [part.tolist() for part in sort_clusters(torch.tensor([3.0, 1.0, 1.5]), torch.tensor([1, 0, 0]))]
    [[1.0, 1.5, 3.0], [0, 0, 1]]
    """
    return _CLUSTERS.sort(x, lab)


@_untraced
def cluster_ranges(lab: Tensor, Nlab: Tensor | None = None) -> Tensor:
    """Where each cluster starts and ends once the points are sorted, as int64 (C, 2). `Nlab` (C,) gives their sizes.

    >>> cluster_ranges(torch.tensor([1, 0, 0])).tolist()
    [[0, 2], [2, 3]]
    """
    ranges: Tensor = _CLUSTERS.ranges(lab, Nlab)
    return ranges


@_untraced
def cluster_centroids(
    x: Tensor, lab: Tensor, Nlab: Tensor | None = None, weights: Tensor | None = None, weights_c: Tensor | None = None
) -> Tensor:
    """The (C, D) means of points (M, D) by label, with `weights` (M,) if given. A label with no points gives NaN.

    `Nlab` and `weights_c`, both (C,), are the clusters' sizes and total weights. Points and weights get gradients.

    >>> cluster_centroids(torch.tensor([[3.0], [1.0], [1.5]]), torch.tensor([1, 0, 0])).tolist()
    [[1.25], [3.0]]
    """
    centroids: Tensor = _CLUSTERS.centroids(x, lab, Nlab, weights, weights_c)[0]
    return centroids


@_untraced
def cluster_ranges_centroids(
    x: Tensor, lab: Tensor, weights: Tensor | None = None, min_weight: float = 1e-9
) -> tuple[Tensor, Tensor, Tensor]:
    """`cluster_ranges`, `cluster_centroids`, and each cluster's total weight (C,), by default its size in float32.

    A weight below `min_weight` counts as `min_weight`, so that a cluster of zero weights has a centroid.

    >>> x, lab = torch.tensor([[3.0], [1.0], [1.5]]), torch.tensor([1, 0, 0])
    >>> [part.tolist() for part in cluster_ranges_centroids(x, lab)]
    [[[0, 2], [2, 3]], [[1.25], [3.0]], [2.0, 1.0]]
    """
    sizes, dtype = _CLUSTERS.sizes(lab), torch.float32
    if isinstance(weights, Tensor):
        dtype = torch.float32 if weights.dtype is torch.float32 else _CLUSTERS.widest_float(weights)
        weights = weights.to(dtype)
        weights = weights.masked_fill(weights < min_weight, min_weight)  # clamp's gradient varies by torch's release.
    centroids, masses = _CLUSTERS.centroids(x, lab, sizes, weights, None)
    return cluster_ranges(lab, sizes), centroids, masses.to(dtype)


@_untraced
def from_matrix(ranges_i: Tensor, ranges_j: Tensor, keep: Tensor) -> tuple[Tensor, ...]:
    """From clusters `ranges_i` (A, 2) and `ranges_j` (B, 2), the ranges that keep those where `keep` (A, B) holds.

    They are `(ranges_i, slices_i, redranges_j, ranges_j, slices_j, redranges_i)`: row cluster `a` meets the intervals
    `redranges_j[slices_i[a - 1]:slices_i[a]]`, and the last three say the same of the columns.

    >>> halves = torch.tensor([[0, 2], [2, 5]])
    >>> [part.tolist() for part in from_matrix(halves, halves, torch.tensor([[True, True], [False, True]]))[:3]]
    [[[0, 2], [2, 5]], [2, 3], [[0, 2], [2, 5], [2, 5]]]
    """
    return _CLUSTERS.from_matrix(ranges_i, ranges_j, keep)
