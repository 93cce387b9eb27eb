"""The rows or the columns of a far field: their points in the order of a k-d tree, and facts about each node.

Nodes are numbered as in sorting/boxes.py: 1 is the root, and v has the children 2v and 2v + 1.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.transforms.interpolation import Floats, Orders, denominator
from portalazy._compiler.transforms.separation import Side
from portalazy._runtime.far_field.launching import Place
from portalazy._runtime.sorting import kd_order
from portalazy._runtime.sorting.boxes import boxes
from portalazy._runtime.sorting.permuting import permute
from portalazy._sparsity.ragged import Integers

_THINNEST = 2.0**-20  # A box's shortest side, as a share of its longest.


class Cloud(NamedTuple):
    order: Any  # The user's number of each sorted point.
    points: Any
    weights: Any
    dtype: DType  # Of the points.
    finest: int  # The points in a leaf of the arrays below, which are on the host and have a row for each node.
    ends: Floats  # The least coordinates, and then the greatest.
    sums: Floats  # Of each weight,
    squares: Floats  # and of its squares.

    @property
    def size(self) -> int:
        return len(self.points)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.ends[1]).all() and np.isfinite(self.squares[1]).all())

    def orders(self, order: int) -> Orders:
        """This order for each axis, but 1 for an axis on which all points agree."""
        low, high = np.split(self.ends[1], 2)
        return tuple(np.where(low == high, 1, order).tolist())


def sorted_cloud(place: Place, side: Side, size: int, values: Sequence[Any], finest: int, checks_input: bool) -> Cloud:
    memory, backend = place.memory, place.backend
    points, weights = (place.at_points(node, size, values, checks_input) for node in (side.coordinates, side.weights))
    order = kd_order.order(memory, backend, points)
    points, weights = (permute(memory, backend, array, order) for array in (points, weights))
    ends = memory.inspect(boxes(memory, backend, points, finest)).astype(float)
    on_host, whole = memory.inspect(weights), size // finest * finest
    leaves = on_host[:whole].reshape(-1, finest, on_host.shape[1]), on_host[None, whole:]
    sums = np.vstack([np.einsum("lpw->lw", part, dtype=float) for part in leaves])
    squares = np.vstack([np.einsum("lpw,lpw->lw", part, part, dtype=float) for part in leaves])
    totals = (added_up(each, len(ends) // 2) for each in (sums, squares))
    return Cloud(order, points, weights, side.coordinates.dtype, finest, ends, *totals)


def added_up(by_leaf: NDArray[Any], leaves: int) -> NDArray[Any]:
    """The sum under each node of a tree with this many leaves. Those that `by_leaf` lacks hold 0."""
    found = np.zeros((2 * leaves, *by_leaf.shape[1:]), by_leaf.dtype)
    found[leaves : leaves + len(by_leaf)] = by_leaf[:leaves]
    while leaves := leaves // 2:
        found[leaves : 2 * leaves] = found[2 * leaves : 4 * leaves : 2] + found[2 * leaves + 1 : 4 * leaves : 2]
    return found


class Cells(NamedTuple):
    """A cloud's tree, cut off at some size of leaf. A leaf stands for its points, and another node for its proxies."""

    orders: Orders
    leaf: int
    leaves: int  # Their number, which is a power of two, and so the number of the first. The last ones may be empty.
    counts: Integers  # The points under each node.
    boxes: Floats  # Each node's centre, and then its half-sides.
    diagonals: Floats

    @property
    def proxies(self) -> int:
        return int(np.prod(self.orders))

    def lengths(self, nodes: Integers) -> Integers:
        """The points or the proxies that these nodes stand for."""
        return np.where(nodes >= self.leaves, self.counts[nodes], self.proxies)


def cells_of(cloud: Cloud, order: int, leaf: int) -> Cells:
    leaves = max(1, len(cloud.ends) // 2 * cloud.finest // leaf)
    counts = added_up((cloud.size - leaf * np.arange(leaves)).clip(0, leaf), leaves)
    low, high = np.split(cloud.ends[: 2 * leaves], 2, axis=1)
    # The centre is a multiple of `step`, and so is each knot times the half-side. Every proxy is then a float.
    limits, longest = np.finfo(cloud.dtype.label), (high - low).max(1, keepdims=True)
    reach = np.maximum(np.maximum(-low, high) + (high - low) / 8, np.maximum(_THINNEST * longest, limits.tiny**0.75))
    step = np.ldexp(float(limits.eps), np.frexp(reach)[1])
    centre, grain = np.round((low / 2 + high / 2) / step) * step, step * denominator(order)
    half = np.maximum(np.maximum(high - centre, centre - low), _THINNEST * longest)
    half = np.maximum(1, np.ceil(half / grain)) * grain
    return Cells(cloud.orders(order), leaf, leaves, counts, np.hstack((centre, half)), np.abs(half).sum(1))
