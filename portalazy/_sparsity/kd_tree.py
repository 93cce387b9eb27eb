"""Finds the pairs of points that may be near each other, by sorting both clouds into k-d trees and comparing boxes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portalazy._sparsity.block_ranges import BlockRanges, intervals
from portalazy._sparsity.ragged import Integers, joined, spread
from portalazy._sparsity.transposing import Transposable

Points = NDArray[Any]

_LEAF = 16  # Points in a leaf. Smaller leaves save the kernel less time than it takes to compare them.
_BOXES_AT_ONCE = 2**15
_PAIRS_AT_ONCE = 2**16
_FEW_INTERVALS, _MOST_PER_POINT = 2**16, 16
_TIE_BREAK = 2.0**-16
# The kernel's own distance, which is rounded, decides about each pair. So the search uses a slightly larger radius.
_SLACK = 1 + 1e-4


@dataclass(frozen=True, eq=False)
class Reordered(Transposable):
    """A pattern that is block-sparse once the points are sorted. Its row k is the user's row `row_order[..., k]`."""

    pattern: BlockRanges
    row_order: Integers
    column_order: Integers

    def _transpose(self) -> "Reordered":
        return Reordered(self.pattern.transposed, self.column_order, self.row_order)

    @cached_property
    def row_places(self) -> Integers:
        """The position of each of the user's rows in the sorted order."""
        return np.argsort(self.row_order, -1)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.pattern.batch

    @property
    def pairs(self) -> float:
        return self.pattern.pairs

    def each_pair(self) -> Iterator[tuple[Integers, Integers, Integers]]:
        """Yield the pairs, a bounded number at a time, as arrays of batch entries and the user's rows and columns."""
        pattern = self.pattern
        blocks = pattern.blocks_at(np.arange(pattern.entries * pattern.rows))
        widths = np.bincount(pattern.owners, pattern.highs - pattern.lows, len(pattern.cuts))[blocks]
        for rows in np.split(np.arange(len(blocks)), 1 + np.flatnonzero(np.diff(widths.cumsum() // _PAIRS_AT_ONCE))):
            owners, lows, highs = pattern.of_blocks(blocks[rows])
            chosen, columns = spread(lows, highs)
            entries, rows = np.divmod(rows[owners[chosen]], max(1, pattern.rows))
            sides = (self.row_order, rows), (self.column_order, columns)
            i, j = (at_points(order[..., None], pattern.batch, entries, places)[:, 0] for order, places in sides)
            yield entries, i, j


def at_points(array: Points, batch: tuple[int, ...], entries: Integers, points: Integers) -> Points:
    """Pick `points[k]` in the batch entry `entries[k]` from an array (..., N, D) that broadcasts to `batch`."""
    clouds, own = _clouds(array, batch)
    return clouds[own[entries], points]


def _clouds(array: Points, batch: tuple[int, ...]) -> tuple[Points, Integers]:
    """Reshape (..., N, D) to (count, N, D) without broadcasting it, and give the cloud that each batch entry uses."""
    count = math.prod(array.shape[:-2])
    own = np.broadcast_to(np.arange(count).reshape(array.shape[:-2]), batch).ravel()
    return array.reshape(count, *array.shape[-2:]), own


@np.errstate(over="ignore", invalid="ignore")
def nearby(x: Points, y: Points, radius: float | Points) -> Reordered:
    """For (..., M, D) and (..., N, D) points, a pattern that holds every pair within the radius, and some others."""
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2], np.shape(radius))
    count, rows, columns = math.prod(batch), x.shape[-2], y.shape[-2]
    (row_clouds, own_rows), (column_clouds, own_columns) = _clouds(x, batch), _clouds(y, batch)
    row_order, row_boxes = tree = _build_tree(row_clouds)
    column_order, column_boxes = tree if np.array_equal(row_clouds, column_clouds) else _build_tree(column_clouds)
    reaches = np.broadcast_to(np.square(np.asarray(radius, float)) * _SLACK, batch).ravel()

    # In many dimensions, a leaf's neighbours are scattered all over the order. If that gives too many intervals, the
    # search starts again with leaves twice as large.
    most, height, width = max(_FEW_INTERVALS, _MOST_PER_POINT * count * (rows + columns)), _LEAF, _LEAF
    while True:
        leaves, padded = -(-rows // height), 1 << (len(row_boxes) - 1)
        entries, numbers = np.divmod(np.arange(count * leaves), max(1, leaves))
        boxes = row_boxes[-1].take(own_rows[entries] * padded + numbers, 2)
        search = _Search(boxes, reaches[entries].astype(boxes.dtype), column_boxes, width, columns)
        found: list[tuple[Integers, ...]] = [(np.zeros(0, np.int64),) * 3]
        size = 0
        for part in _descend(search, np.arange(len(entries)), own_columns[entries], 0):
            found.append(part)
            if (size := size + len(part[0])) > most:
                break
        else:
            break
        if len(row_boxes) > 1:
            row_boxes, height = row_boxes[:-1], 2 * height
        if len(column_boxes) > 1:
            column_boxes, width = column_boxes[:-1], 2 * width
    cuts = np.append(entries * rows + numbers * height, count * rows)
    pattern = intervals(batch, rows, columns, cuts, *map(np.concatenate, zip(*found, strict=True)))
    return Reordered(pattern, row_order.reshape(x.shape[:-1]), column_order.reshape(y.shape[:-1]))


def _build_tree(clouds: Points) -> tuple[Integers, list[Points]]:
    """Build a balanced k-d tree for each cloud.

    Returns each cloud's points in the order of the leaves, and the nodes' bounding boxes for each level from the roots
    down. A level has the shape (D, 2, nodes), with the low corner before the high one.
    """
    count, points, width = clouds.shape
    depth = max(0, -(-points // _LEAF) - 1).bit_length()
    # Padding is NaN, which sorts last and which boxes ignore. A point that is not finite is near nothing.
    padded = np.full((width, count, _LEAF << depth), np.nan, clouds.dtype)
    padded[:, :, :points] = np.where(np.isfinite(clouds), clouds, np.finfo(np.float32).max).transpose(2, 0, 1)
    order, levels = np.tile(np.arange(_LEAF << depth), count), []
    for level in range(depth + 1):
        nodes = padded.reshape(width, count << level, _LEAF << (depth - level))
        levels.append(np.stack((np.fmin.reduce(nodes, 2), np.fmax.reduce(nodes, 2)), 1))
        if level < depth:
            axes = np.argsort(-np.nan_to_num(levels[-1][:, 1] - levels[-1][:, 0]), 0)
            numbers = np.arange(nodes.shape[1])
            # Points that tie on the widest axis, as on a lattice, are split along the next and not at random.
            keys = nodes[axes[0], numbers] + _TIE_BREAK * nodes[axes[min(1, width - 1)], numbers].astype(float)
            moved = (np.argpartition(keys, nodes.shape[2] // 2, 1) + numbers[:, None] * nodes.shape[2]).ravel()
            padded, order = padded.reshape(width, len(order)).take(moved, 1), order[moved]
    # Within its leaf, padding may still lie ahead of points.
    return order[order < points].reshape(count, points), levels


class _Search(NamedTuple):
    boxes: Points  # The bounding box of each leaf of the rows.
    reaches: Points  # The squared radius for each of those.
    levels: list[Points]  # The tree of the columns.
    leaf: int  # The columns in one of its leaves.
    columns: int


def _descend(search: _Search, owners: Integers, nodes: Integers, level: int) -> Iterator[tuple[Integers, ...]]:
    """Yield the intervals of columns that may be near each leaf of rows in `owners`, searching below its node in
    `nodes`.
    """
    boxes, reaches, levels, leaf, columns = search
    if len(owners) > _BOXES_AT_ONCE:
        for half in (slice(len(owners) // 2), slice(len(owners) // 2, None)):
            yield from _descend(search, owners[half], nodes[half], level)
        return
    # `nearest` is the squared distance between the two boxes. `covering` is the least squared radius with which some
    # point of the row box reaches the whole node: below that radius, descending further may still prune columns.
    nearest, covering = np.zeros((2, len(owners)), boxes.dtype)
    for own, other in zip(boxes, levels[level], strict=True):
        (low, high), (other_low, other_high) = own.take(owners, 1), other.take(nodes, 1)
        nearest += np.maximum(np.maximum(other_low - high, low - other_high), 0) ** 2
        covering += np.maximum(np.maximum(other_high - high, low - other_low), (other_high - other_low) / 2) ** 2
    reach = reaches[owners]
    is_near = nearest <= reach
    is_whole = is_near & ((covering <= reach) | (level == len(levels) - 1))
    size = leaf << (len(levels) - 1 - level)
    lows = nodes[is_whole] % (1 << level) * size
    yield joined(owners[is_whole], lows, np.minimum(lows + size, columns), columns)
    if (is_open := is_near & ~is_whole).any():
        children = (2 * nodes[is_open, None] + (0, 1)).ravel()
        yield from _descend(search, owners[is_open].repeat(2), children, level + 1)
