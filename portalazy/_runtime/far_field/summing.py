"""Computes the sums of a division into blocks.

1. Upwards: the columns' weights move to the proxies of their boxes, a level of the tree at a time.
2. One block-sparse call of the separated formula goes over the points and the proxies of both sides.
3. Downwards: the sums at the rows' proxies are interpolated to their children, and last to the points.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.transforms import interpolation
from portalazy._compiler.transforms.interpolation import Orders
from portalazy._compiler.transforms.separation import Separated
from portalazy._runtime.call import Call
from portalazy._runtime.far_field.blocks import Division
from portalazy._runtime.far_field.clouds import Cells, Cloud
from portalazy._runtime.far_field.launching import Place
from portalazy._sparsity import block_ranges
from portalazy._sparsity.block_ranges import BlockRanges
from portalazy._sparsity.ragged import Integers, starts_of


class Level(NamedTuple):
    """The nodes at one depth of a tree. They are padded to an even number, so that each parent has two children."""

    first: int  # The number of the first.
    nodes: int
    length: int  # The room for the points or the proxies of each.
    start: int  # The position of the first of those in the layout.

    @property
    def end(self) -> int:
        return self.start + self.nodes * self.length


class Layout(NamedTuple):
    """One side's points, and then the proxies of each level from the leaves up, as the rows of one array."""

    cells: Cells
    orders: Orders
    levels: list[Level]
    points: Any

    def starts(self) -> Integers:
        """The position of each node's points or proxies."""
        found = np.zeros(2 * self.cells.leaves, np.int64)
        for first, count, length, start in self.levels:
            real = min(count, first)  # The root has no sibling.
            found[first : first + real] = start + length * np.arange(real)
        return found


class Arrangement(NamedTuple):
    """All that the sums need but the weights, so that a solver can use it again."""

    rows: Layout
    columns: Layout
    domain: BlockRanges


def arranged(place: Place, clouds: tuple[Cloud, Cloud], division: Division, lowering: int = 0) -> Arrangement:
    """`lowering` is taken from the division's orders, for a rougher result to compare with."""
    a, b = (nodes[division.is_computed] for nodes in division.blocks[:2])
    # A tile of rows is computed whole, so each box of rows starts a new one.
    tile = place.backend.limits.warp_size
    rows = _layout(place, clouds[0], division.rows, int(a.min(initial=division.rows.leaves)), lowering, tile)
    columns = _layout(place, clouds[1], division.columns, int(b.min(initial=division.columns.leaves)), lowering, 1)
    cuts = starts_of(np.concatenate([np.full(level.nodes, level.length) for level in rows.levels]))
    lows = columns.starts()[b]
    highs = lows + np.where(b >= columns.cells.leaves, columns.cells.counts[b], np.prod(columns.orders))
    owners = np.searchsorted(cuts, rows.starts())[a]
    domain = block_ranges.intervals((), len(rows.points), len(columns.points), cuts, owners, lows, highs)
    return Arrangement(rows, columns, domain)


def _layout(place: Place, cloud: Cloud, cells: Cells, top: int, lowering: int, multiple: int) -> Layout:
    """Lay out the levels up to that of the node `top`, with the proxies of a box padded to a `multiple`."""
    orders = tuple(max(1, order - lowering) for order in cells.orders)
    padded = -(-int(np.prod(orders)) // multiple) * multiple
    nodes = -(-cloud.size // cells.leaf)
    levels = [Level(cells.leaves, nodes + nodes % 2, cells.leaf, 0)]
    last = place.memory.inspect(cloud.points[-1:])
    parts = [cloud.points, place.adopt(last.repeat(levels[0].end - cloud.size, 0), cloud.dtype)]
    grid = interpolation.grid(orders, padded).astype(cloud.dtype.label)
    while levels[-1].first > top:
        below = levels[-1]
        levels.append(Level(below.first // 2, below.nodes // 2 + below.nodes // 2 % 2, padded, below.end))
        centres, halves = np.split(_boxes(cells, levels[-1], levels[-1].nodes).astype(grid.dtype), 2, axis=-1)
        parts.append(place.memory.adopt(centres + halves * grid))
    return Layout(cells, orders, levels, place.stacked(parts))


def _boxes(cells: Cells, level: Level, count: int) -> Any:
    """The first boxes of a level, of the shape (count, 1, 2 * dimensions). The root repeats."""
    return cells.boxes[np.minimum(level.first + np.arange(count), 2 * level.first - 1), None]


def over_blocks(
    place: Place, separated: Separated, values: Sequence[Any], clouds: tuple[Cloud, Cloud], arrangement: Arrangement
) -> tuple[Call, list[Any]]:
    """Take the weights upwards, and return the block-sparse call with its values."""
    rows, columns, domain = arrangement
    given = [*values, rows.points, columns.points, _upwards(place, clouds[1], columns, separated.dtype)]
    if separated.rows.label:
        # The labels are known to be equal just where the points' numbers are. A proxy has a label that nothing shares.
        for cloud, layout, other in zip(clouds, (rows, columns), (-1, -2), strict=True):
            others = place.adopt(np.full((len(layout.points) - cloud.size, 1), other), DType.INT32)
            given.append(place.stacked([cloud.order[:, None], others]))
    return place.call(separated.over_pairs, domain.rows, domain.columns)._replace(domain=domain), given


def downwards(place: Place, cloud: Cloud, rows: Layout, sums: Any, dtype: DType) -> Any:
    """The whole sums at the sorted points, from the result of `over_blocks`, which this overwrites."""
    for above, below in zip(rows.levels[:0:-1], rows.levels[-2::-1], strict=True):
        boxes = below.nodes // 2
        at_proxies = sums[above.start : above.start + boxes * above.length].reshape(boxes, above.length, -1)
        moved = _transfer(place, cloud, rows, above, below, at_proxies, dtype, to_proxies=False)
        sums[below.start : below.end] += moved
    return sums[: cloud.size]


def _upwards(place: Place, cloud: Cloud, layout: Layout, dtype: DType) -> Any:
    """The weights of all of the layout's points and proxies."""
    width = cloud.weights.shape[-1]

    def padded(weights: Any, level: Level) -> Any:
        missing = level.end - level.start - len(weights)
        return place.stacked([weights, place.adopt(np.zeros((missing, width)), dtype)]) if missing else weights

    parts = [padded(cloud.weights, layout.levels[0])]
    for below, above in zip(layout.levels, layout.levels[1:], strict=False):
        by_box = parts[-1].reshape(below.nodes // 2, 2 * below.length, width)
        moved = _transfer(place, cloud, layout, above, below, by_box, dtype, to_proxies=True)
        parts.append(padded(moved, above))
    return place.stacked(parts)


def _transfer(
    place: Place, cloud: Cloud, layout: Layout, above: Level, below: Level, moved: Any, dtype: DType, to_proxies: bool
) -> Any:
    """Move values between the proxies of each box of a level, and the points or the proxies of its two children."""
    (boxes, _, width), lines = moved.shape, interpolation.lines(layout.orders)
    if not to_proxies:
        moved = moved[:, : len(lines) * layout.orders[-1]].reshape(boxes, len(lines), -1)
    given = (
        layout.points[below.start : below.end].reshape(boxes, 2 * below.length, -1),
        place.adopt(_boxes(layout.cells, above, boxes), cloud.dtype),
        place.adopt(lines, dtype),
        moved,
    )
    program = interpolation.transfer(layout.orders, cloud.dtype, dtype, width, to_proxies)
    sizes = (len(lines), 2 * below.length) if to_proxies else (2 * below.length, len(lines))
    return place.run(place.call(program, *sizes, batch=(boxes,)), given)[0].reshape(-1, width)
