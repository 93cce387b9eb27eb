"""Programs that estimate what a block of pairs loses if its kernels are interpolated, or left out.

A row of these Programs is a block: a box of rows and a box of columns. Two things are known about it.

- *Probes* evaluate the kernels on lines through the boxes. A divided difference along a line is the height of the
  interpolation's error there. One set of lines goes through the boxes' nearest points, where most kernels are roughest.
- Interval arithmetic bounds the kernels on the whole block. It shows what the probes could miss: a pole, a NaN, a jump
  or a narrow peak.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from portalazy._compiler.analysis import peaks
from portalazy._compiler.analysis.bounds import Intervals, is_true
from portalazy._compiler.analysis.ranges import Ranges
from portalazy._compiler.ir import graph, interval
from portalazy._compiler.ir.domains import unchecked_gather
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.interval import Interval, any_of
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.ops import add, apply, div, eq, le, lt, mul, ne, square, sub, where
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.ir.promotion import cast
from portalazy._compiler.ir.vector_ops import MatmulShape, concat, contract, expand, extract, reduce
from portalazy._compiler.transforms.interpolation import Floats, Orders, barycentric_weights, knots
from portalazy._compiler.transforms.separation import Separated
from portalazy._compiler.transforms.weight_polynomials import vector_of

# For each probe: how far it lies from the nearest points towards its targets, its targets in the box of rows and in
# that of columns, and the share of the block's pairs that it stands for. No target is a centre, where an error of odd
# order would vanish by symmetry.
_PROBES = (
    (0.0, (0.0, 0.0, 0.0), (0.0, 0.0, 0.0), 0.001),
    (0.5, (0.31, -0.23, 0.17), (-0.19, 0.29, -0.37), 0.1),
    (1.0, (-0.41, 0.37, -0.13), (0.43, -0.11, 0.33), 0.9),
)
# Above this order the errors count for more. Three probes see little of its large boxes, and accuracy is cheap.
_HIGH_ORDER = 6
_COMMON_POINT = 0.382  # Where the boxes overlap, the nearest points are this far along the overlap.
_MOST_PEAK = 64  # If a kernel's bound is this many times the probes' mean, they may have missed a peak.
_MOST_PEAK_WITHIN = 3  # The same for a part of a kernel, if it peaks at neither the nearest nor the farthest points.
_SHORT_LINE = 1 / 16  # As a share of the block's longest side. A line that is shorter hardly leaves its point.
_UNSEEN_SHARE = 0.1  # The root mean square of such a peak or of a jump over the block, as a share of its bound.


@cache
def probe_lines(row_orders: Orders, column_orders: Orders) -> Floats:
    """The columns of `probes`: one for each knot of each line."""
    orders, found = (*row_orders, *column_orders), []
    lines = np.eye(len(orders) * len(_PROBES)).reshape(len(orders), len(_PROBES), -1)
    for axis, order in enumerate(orders):
        for line, (pull, row_target, column_target, share) in zip(lines[axis], _PROBES, strict=True):
            targets = *row_target[: len(row_orders)], *column_target[: len(column_orders)]
            # A polynomial that vanishes at the knots has a root mean square of 2 ** (1/2 - order).
            scale = (order > 1) * share**0.5 * 2 ** (0.5 - order) * max(1, order / _HIGH_ORDER) ** 2
            for knot, weight in zip(knots(order), barycentric_weights(order), strict=True):
                found.append([pull, knot, *targets, *np.eye(len(orders))[axis], *(scale * weight * line)])
    return np.array(found)


def _boxes(separated: Separated) -> tuple[Node, Node, Node, Node]:
    """The numbers of a block's two boxes, and the centres and the half-sides of both, with the rows' first."""
    numbers, centres, halves = [], [], []
    for slot, points in enumerate((separated.x, separated.y), separated.first):
        numbers.append(graph.array_input(slot, "int32", 1, ROW))
        table = graph.table_input(slot + 2, points.dtype.label, 2 * points.width)
        box = unchecked_gather(table, numbers[-1], table.width)
        centres.append(extract(box, 0, points.width))
        halves.append(extract(box, points.width, points.width))
    return numbers[0], numbers[1], concat(*centres), concat(*halves)


def _extremes(separated: Separated, centre: Node, half: Node) -> tuple[Node, Node]:
    """The nearest points of the two boxes, and the farthest."""
    low, high = sub(centre, half), add(centre, half)
    sides = ((0, separated.x.width), (separated.x.width, separated.y.width))
    axes = min(separated.x.width, separated.y.width)  # Those that both sides have.
    lows, highs, centres = ([extract(values, at, axes) for at, _ in sides] for values in (low, high, centre))
    start, end = apply("maximum", *lows), apply("minimum", *highs)  # Of the overlap. A gap reverses them.
    common = add(start, mul(sub(end, start), _COMMON_POINT))

    def on_both_sides(*shared: Node) -> Node:
        """Each side's values on the axes that both have, followed by its centre on the others."""
        return concat(
            *(
                concat(own, extract(centre, at + own.width, width - own.width)) if width > own.width else own
                for own, (at, width) in zip(shared, sides, strict=True)
            )
        )

    nearest = apply("minimum", apply("maximum", on_both_sides(common, common), low), high)
    rows_are_lower = le(*centres)
    return nearest, on_both_sides(where(rows_are_lower, lows[0], highs[0]), where(rows_are_lower, highs[1], lows[1]))


def _at(separated: Separated, points: Node, formula: Node) -> Node:
    """A formula of the kernels' two points, which are given side by side."""
    x, y = separated.x, separated.y
    return graph.substitute([formula], {x: extract(points, 0, x.width), y: extract(points, x.width, y.width)})[0]


@cache
def probes(separated: Separated) -> Program:
    """The Program that gives each line's error for each kernel, and then sums of magnitudes.

    Those are the kernels', followed by those of their parts that may peak.
    Its inputs are the numbers of each block's two boxes, the two tables of boxes, and `probe_lines`.
    """
    x, y, kernels = separated.x, separated.y, separated.kernels
    (_, _, centre, half), axes = _boxes(separated), x.width + y.width
    count = axes * len(_PROBES)
    line = graph.array_input(separated.first + 4, x.dtype.label, 2 + 2 * axes + count, COLUMN)
    pull, knot, target = extract(line, 0, 1), extract(line, 1, 1), extract(line, 2, axes)
    along, weight = extract(line, 2 + axes, axes), extract(line, 2 + 2 * axes, count)

    nearest, _ = _extremes(separated, centre, half)
    middle = add(nearest, mul(pull, sub(add(centre, mul(target, half)), nearest)))
    on_line = where(ne(along, 0), add(centre, mul(half, knot)), middle)
    length = reduce(mul(along, half))
    gap = cast(div(reduce(mul(along, sub(middle, on_line))), length), kernels.dtype)
    values = _at(separated, on_line, kernels)
    slope = mul(sub(values, _at(separated, middle, kernels)), apply("reciprocal_or_zero", gap))
    errors = contract(slope, cast(weight, kernels.dtype), MatmulShape(kernels.width, 1, count))
    # In a flat box, a whole line may lie on a peak at the nearest points, and see nothing of how narrow that is.
    is_stuck = apply("and", eq(pull, 0), lt(length, mul(reduce(half, "maximum"), _SHORT_LINE)))
    parts = (where(is_stuck, 0, _at(separated, on_line, part)) for part in peaks.parts_of(kernels).peaks)
    magnitudes = apply("abs", concat(values, *(cast(part, kernels.dtype) for part in parts)))
    return program(Fold(Sum(), (errors,)), Fold(Sum(), (magnitudes,)))


@cache
def block_errors(separated: Separated) -> Program:
    """The Program that gives four squared errors for each block, in units of the call's budget.

    They come from interpolating at its rows, from interpolating at its columns, from what the probes may have missed,
    and from leaving the block out. The last two are infinite or NaN if the kernels may be.

    Its first four inputs are those of `probes`. Then come the two results of that, the inverse of the number of its
    columns, and a table for each side, with the size of each box's weights in each of `separated.terms`.
    """
    x, y, kernels, first, dtype = separated.x, separated.y, separated.kernels, separated.first, separated.dtype
    row_box, column_box, centre, half = _boxes(separated)
    count, groups = (x.width + y.width) * len(_PROBES), len(separated.terms)
    lines = graph.array_input(first + 4, dtype.label, kernels.width * count, ROW)
    totals = graph.array_input(first + 5, dtype.label, probes(separated).folds[1].channels, ROW)
    means = mul(totals, graph.number_input(first + 6, dtype))
    mean = extract(means, 0, kernels.width)
    row_size, column_size = (
        unchecked_gather(graph.table_input(slot, dtype.label, groups), box, groups)
        for slot, box in enumerate((row_box, column_box), first + 7)
    )
    sizes = mul(row_size, column_size)

    def weighed(heights: list[Node]) -> Node:
        """The squared error of the block, if each kernel is off by the root of the sum of squares of its `heights`."""
        parts = (mul(heights[terms.kernel], extract(sizes, k, 1)) for k, terms in enumerate(separated.terms))
        return reduce(square(concat(*parts)))

    def of_vector(heights: Node) -> Node:
        chosen = vector_of((expand(heights, kernels.width), terms.kernel) for terms in separated.terms)
        return reduce(square(mul(chosen, sizes)))

    by_rows = x.width * len(_PROBES)
    at_rows, at_columns = (
        weighed([extract(lines, kernel * count + start, width) for kernel in range(kernels.width)])
        for start, width in ((0, by_rows), (by_rows, count - by_rows))
    )
    magnitude, spread, unknown, may_jump, hidden = _bounds(separated, _extremes(separated, centre, half), means)
    bound = of_vector(mul(magnitude, _UNSEEN_SHARE))
    unseen = where(may_jump, of_vector(mul(spread, _UNSEEN_SHARE)), 0)
    unseen = where(le(bound, of_vector(mul(mean, _MOST_PEAK * _UNSEEN_SHARE))), unseen, bound)
    if hidden:
        unseen = add(unseen, of_vector(mul(hidden, _UNSEEN_SHARE)))
    likely = add(mul(mean, 2), mul(magnitude, _UNSEEN_SHARE))
    left_out = of_vector(where(lt(likely, magnitude), likely, magnitude))
    unseen, left_out = (where(unknown, np.inf, each) for each in (unseen, left_out))
    return program(Fold(Sum(), (concat(at_rows, at_columns, unseen, left_out),)))


def _caps(separated: Separated, extremes: tuple[Node, Node], means: Node) -> list[Node]:
    """For each part that may peak, the magnitude up to which the probes have seen enough of it.

    `means` has the probes' means of the kernels, and then of those parts.
    """
    caps, start = [], separated.kernels.width
    for part in peaks.parts_of(separated.kernels).peaks:
        mean = cast(extract(means, start, part.width), part.dtype)
        expected = interval.larger(*(apply("abs", _at(separated, points, part)) for points in extremes))
        allowed = interval.smaller(mul(expected, _MOST_PEAK_WITHIN), mul(mean, _MOST_PEAK))
        caps.append(interval.larger(allowed, mul(mean, _MOST_PEAK_WITHIN)))
        start += part.width
    return caps


class _Bounds(NamedTuple):
    """What interval arithmetic says of the kernels over a block."""

    magnitude: Node  # Each kernel's greatest,
    spread: Node  # and the length of its range.
    unknown: Node  # Whether any may be NaN or infinite,
    may_jump: Node  # and whether any may be discontinuous.
    hidden: Node | None  # The share of each spread that is due to peaks and steps which the probes may have missed.


def _boxed(separated: Separated) -> tuple[Separated, Callable[[], Intervals]]:
    """The same kernels, made ready for interval arithmetic over a block, and a function that starts it."""
    x, y, (_, _, centre, half) = separated.x, separated.y, _boxes(separated)
    low, high = sub(centre, half), add(centre, half)
    boxed = graph.moved_input(x, separated.first, COLUMN)  # `Intervals` takes a row's values for exact.
    (kernels,) = graph.substitute([separated.kernels], {x: boxed})
    boxes = [concat(extract(low, *part), extract(high, *part)) for part in ((0, x.width), (x.width, y.width))]
    return replace(separated, x=boxed, kernels=kernels), lambda: Intervals((boxed, y), boxes, Ranges({}))


@cache
def has_bounds(separated: Separated) -> bool:
    """Whether interval arithmetic can say anything of the kernels. If not, nothing would find what probes miss."""
    boxed, new_intervals = _boxed(separated)
    return not is_true(new_intervals().of(boxed.kernels).unknown)


def _bounds(separated: Separated, extremes: tuple[Node, Node], means: Node) -> _Bounds:
    boxed, new_intervals = _boxed(separated)
    kernels, intervals, caps = boxed.kernels, new_intervals(), _caps(separated, extremes, means)
    found = intervals.of(kernels)
    may_jump = peaks.may_jump(kernels, intervals.of, lambda part: _at(boxed, extremes[0], part))
    unknown = any_of(found.unknown, found.may_be_infinite)
    spread = interval.minus(found.high, found.low)
    hidden = _hidden(peaks.parts_of(kernels), caps, new_intervals)

    def exact(node: Node) -> Node:
        return node if node.op == "constant" else interval.operation("exact", node)

    return _Bounds(exact(found.magnitude), exact(spread), exact(unknown), exact(may_jump), hidden and exact(hidden))


def _hidden(parts: peaks.Parts, caps: list[Node], new_intervals: Callable[[], Intervals]) -> Node | None:
    """How far the kernels' bounds move if each peak is cut off at its cap, and each steep step is made flat.

    A narrow feature on a background shows only so. None if the kernels have no such parts.
    """
    if not parts.peaks and not parts.steps:
        return None
    whole, tamed, cap_of = new_intervals(), new_intervals(), dict(zip(parts.peaks, caps, strict=True))
    for node in peaks.varying(parts.kernels):
        if node not in cap_of and node not in parts.steps:
            continue
        own, operands = tamed.of(node), list(map(tamed.of, node.args))
        low, high = own.ends
        if node in parts.steps:
            high = interval.select(peaks.is_steep(node, own, operands), low, high)
        if cap := cap_of.get(node):  # One that is NaN, as in a branch that is not taken, cuts nothing off.
            cap = interval.select(peaks.is_broad(node, operands), mul(cap, _MOST_PEAK / _MOST_PEAK_WITHIN), cap)
            low, high = (interval.larger(interval.negated(cap), interval.smaller(cap, end)) for end in (low, high))
        # Both forget the same facts, so that they differ only where a part was changed.
        for intervals, ends in ((whole, whole.of(node).ends), (tamed, (low, high))):
            intervals.assume(node, Interval(*ends, own.unknown, own.sign))
    moved = zip(whole.of(parts.kernels).ends, tamed.of(parts.kernels).ends, strict=True)
    return add(*(where(eq(a, b), 0, apply("abs", sub(a, b))) for a, b in moved))
