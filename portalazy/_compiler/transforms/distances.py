"""Finds the Euclidean distance inside a formula, and bounds the formula over all columns beyond a given distance.

The bounds hold for the values that a kernel computes under `exact`. knn_prefilter.py builds its proof on them.
"""

import math
from typing import NamedTuple

import numpy as np

from portalazy._compiler.analysis.bounds import Intervals
from portalazy._compiler.analysis.ranges import Ranges
from portalazy._compiler.functions.composites import norm
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, UNIFORM, Node
from portalazy._compiler.ir.interval import Interval, any_entry, any_of, negation
from portalazy._compiler.ir.ops import add, apply, both, lt, mul, square, sub
from portalazy._compiler.ir.program import Program
from portalazy._compiler.ir.vector_ops import reduce
from portalazy._compiler.transforms.normal_form import Scaling, unscaled

_MARGIN = 8  # In eps. It covers a few roundings, and a quotient or a root may be off by 3.


class Weights(NamedTuple):
    """A vector that multiplies or divides each difference, or each square, and is the same for all pairs."""

    op: str
    vector: Node
    are_of_squares: bool

    def applied_to(self, point: Node) -> Node:
        """The point in the coordinates where the weighted distance is the plain one."""
        return apply(self.op, point, apply("sqrt", self.vector) if self.are_of_squares else self.vector)


class Distance(NamedTuple):
    """A sum of squared differences between the row `x` and the column `y`.

    `before` scales each difference, and `after` scales each square.
    """

    total: Node  # The node of the sum.
    x: Node
    y: Node
    offset: Node | None  # A scalar that is first added to each difference, as `F.pairwise_distance` does.
    weights: Weights | None
    before: list[Scaling]
    after: list[Scaling]

    @property
    def parameters(self) -> list[Node]:
        """What the terms read, besides x and y."""
        scalars = (step.scalar for step in self.before + self.after)
        return [node for node in (self.offset, self.weights and self.weights.vector, *scalars) if node]


def only_distance(whole: Program) -> Distance | None:
    """The one distance through which a Program in normal form depends on the column, if there is one."""
    total = next((node for node in whole.nodes if node.op == "reduce" and node.axes == PAIR), None)
    if total is None or total.attr != "add" or not total.dtype.is_float:
        return None
    if any(node.axes & COLUMN and not node.args for node in graph.walk(whole.roots, lambda node: node is not total)):
        return None
    squares, after = unscaled(total.args[0], _is_scalar_of_row)
    squares, weights = _unweighted(squares, are_of_squares=True)
    if squares.op != "square":
        return None
    difference, offset, before = squares.args[0], None, list[Scaling]()
    if not weights:
        difference, before = unscaled(difference, _is_scalar_of_row)
        if difference.op == "add" and _is_scalar_of_row(difference.args[1]):
            difference, offset = difference.args
        else:
            difference, weights = _unweighted(difference, are_of_squares=False)
    if difference.op != "sub":
        return None
    x, y = sorted(difference.args, key=lambda operand: operand.axes)
    is_of_two_points = (x.axes, y.axes) == (ROW, COLUMN) and x.width == y.width == total.args[0].width
    return Distance(total, x, y, offset, weights, before, after) if is_of_two_points else None


def _is_scalar_of_row(node: Node) -> bool:
    return node.width == 1 and not node.axes & COLUMN


def _unweighted(node: Node, are_of_squares: bool) -> tuple[Node, Weights | None]:
    for terms, vector in {"mul": (node.args, node.args[::-1]), "div": (node.args,)}.get(node.op, ()):
        if vector.axes == UNIFORM:
            return terms, Weights(node.op, vector, are_of_squares)
    return node, None


def values_beyond(least: Node, value: Node, distance: Distance, ranges: Ranges) -> Interval:
    """Bounds on the formula `value`, where the squared distance between the weighted points is `least` or more."""
    total, x, _, offset, weights, before, after = distance
    infinity = graph.constant(math.inf, total.dtype)
    # The sum is a size, which is bounded here, times the signs of the factors that follow the square.
    size = graph.make("sum", (), total.dtype, 1, axes=PAIR)
    signed = size
    for op, scalar in after:
        signed = mul(signed, apply("sign", scalar)) if scalar else apply(op, signed)
    steps = [step for step in before for _ in range(2)] + after
    factors = [(op, apply("abs", scalar)) for op, scalar in steps if scalar]
    # Unless these are positive and finite, a term may be 0 times infinity.
    sizes = [factor for _, factor in factors]
    if offset:
        least = _after_shift(least, mul(apply("abs", offset), math.sqrt(x.width)), x.width)
        sizes.append(add(apply("abs", offset), 1))
    if weights:
        least = _with_weights(least, x, weights)
        sizes.append(weights.vector if weights.are_of_squares else apply("abs", weights.vector))
    may_be_nan = any_of(*(any_entry(negation(both(lt(0, each), lt(each, infinity)))) for each in sizes))
    intervals = Intervals((), (), ranges)
    intervals.assume(size, Interval(_after_scaling(least, factors, x.width), infinity, may_be_nan, sign=1))
    return intervals.of(*graph.substitute([value], {total: signed}))


def _with_weights(least: Node, x: Node, weights: Weights) -> Node:
    """A lower bound on the formula's weighted sum, given one on the squared distance between the weighted points.

    Weighting a point rounds it in proportion to its size, and not to its distance from the other.
    """
    limits = np.finfo(least.dtype.label)
    least = _after_shift(least, mul(norm(weights.applied_to(x)), 2 * _MARGIN * float(limits.eps)), x.width)
    if not weights.are_of_squares:
        return least
    underflow = apply(weights.op, graph.constant(_MARGIN * float(limits.tiny), least.dtype), weights.vector)
    return apply("relu", sub(least, reduce(underflow)))


def _after_shift(least: Node, shift: Node, width: int) -> Node:
    """A lower bound on a vector's squared norm after it has moved by at most `shift`, by the triangle inequality."""
    margin = _MARGIN * float(np.finfo(least.dtype.label).eps)
    length = sub(mul(apply("sqrt", least), 1 - margin), mul(shift, 1 + margin))
    return _rounded_down(square(apply("relu", length)), width)


def _after_scaling(least: Node, factors: list[tuple[str, Node]], width: int) -> Node:
    """A lower bound on a sum of squares whose terms are multiplied or divided by these, given one on the plain sum."""
    most = float(np.finfo(least.dtype.label).max) / 2  # The sum can overflow where its terms do not.
    for op, factor in factors:
        least = _rounded_down(apply("minimum", apply(op, least, factor), most), width)
    return least


def _rounded_down(total: Node, width: int) -> Node:
    """A sum of `width` positive terms, less what each can lose in one operation by rounding and by underflow."""
    limits = np.finfo(total.dtype.label)
    return apply("relu", sub(mul(total, 1 - _MARGIN * float(limits.eps)), _MARGIN * width * float(limits.tiny)))
