"""Finds the parts of a kernel from which a narrow feature can arise, such as a peak, a ring, a shell or a jump.

Each is found by its operation alone. Where it is narrow depends on the numbers, so each block's bounds decide that.
"""

import functools
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from portalazy._compiler.ir import graph, interval
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.interval import Interval, all_of, any_entry, any_of, at_most, less, minus, times
from portalazy._compiler.ir.op_facts import Kind
from portalazy._compiler.ir.op_table import op_of
from portalazy._compiler.ir.ops import add, apply, div, lt, mul, ne, sub
from portalazy._compiler.ir.promotion import cast
from portalazy._compiler.ir.vector_ops import concat, reduce

_WITHIN_ONE = frozenset(f"bessel_{name}" for name in ("j0", "j1", "jv", "i1e", "ive"))  # Each is largest near 0.
# Probes see these from afar. Some have the same bounds everywhere, which would pass for a peak.
_WIDE = _WITHIN_ONE | {"sqrt", "hypot", "sin", "cos", "asin", "acos", "atan2", "bessel_y0", "bessel_y1"}
_JUMPING = frozenset({"floor", "rint", "sign"})
_SATURATING = frozenset({"tanh", "sigmoid", "erf", "erfc", "ndtr", "atan", "expm1"})
_CLIPPING = frozenset({"relu", "minimum", "maximum", "clamp"})
_STEEP = 32  # Probes may miss a step that takes up less than the inverse of this, of its operand's range.
_COINCIDENT = 1e-6  # A kink this near a point, as a share of its operand's range, is at that point.


class Parts(NamedTuple):
    kernels: Node  # With each quotient as a product, so that a numerator cannot mask the peak of its divisor.
    peaks: list[Node]  # These may be far larger somewhere than anywhere else.
    steps: list[Node]  # These may level off, and so act as a jump. Two of them can make a shell.


def varying(kernels: Node) -> list[Node]:
    """The nodes of the kernels that depend on a point, arguments first."""
    return graph.walk([kernels], lambda node: bool(node.axes))


@cache
def parts_of(kernels: Node) -> Parts:
    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "div" and all(arg.axes for arg in args):
            return mul(args[0], div(1, args[1]))
        return graph.with_args(node, args)

    def can_peak(node: Node) -> bool:
        is_scaled = node.op == "div" and not node.args[1].axes
        return op_of(node).kind is Kind.REAL and not is_scaled and node.op not in _WIDE | _SATURATING

    (kernels,) = graph.rewrite([kernels], rule)
    nodes = [node for node in varying(kernels) if node.dtype.is_float]
    steps = [node for node in nodes if node.op in _SATURATING | _CLIPPING or node.op == "exp"]
    return Parts(kernels, list(filter(can_peak, nodes)), steps)


def is_broad(peak: Node, operands: list[Interval]) -> Node:
    """For each entry of one of the `peaks`: whether it changes too slowly for a narrow one to fit in a block.

    A high bound then more likely means loose arithmetic, as in the cross term of a rotated Gaussian.
    """
    if peak.op != "exp":
        return interval.FALSE
    return less(minus(operands[0].high, operands[0].low), _STEEP / 2)


def is_steep(step: Node, own: Interval, operands: list[Interval]) -> Node:
    """For each entry of one of the `steps`: whether all of its change may happen in a small part of a block."""
    first = operands[0]
    if step.op == "exp":  # As in `1 / (1 + exp(u))`. One that only decays is among the peaks.
        return all_of(less(first.low, -_STEEP / 2), less(interval.negated(first.high), -_STEEP / 2))
    if step.op in _SATURATING:
        return less(minus(first.low, first.high), -_STEEP)
    least = times(minus(own.high, own.low), _STEEP)
    return any_of(
        *(
            all_of(less(least, minus(each.high, each.low)), at_most(each.low, own.high), at_most(own.low, each.high))
            for each in operands
        )
    )


def may_jump(kernels: Node, bounds_of: Callable[[Node], Interval], at_nearest: Callable[[Node], Node]) -> Node:
    """Whether the kernels may be discontinuous in a block, or change so abruptly that probes could miss it as well.

    The two functions take a part of the kernels. They give its bounds, and its value at the boxes' nearest points.
    """
    nodes = varying(kernels)
    jumps = (_may_jump(node, bounds_of) for node in nodes)
    # The slopes beyond one kink show it from afar. Those of several can cancel, as in a hat that is made of three.
    kinks = [_may_bend(node, bounds_of, at_nearest) for node in nodes if _is_kink(node)]
    several = lt(1, reduce(concat(*(cast(kink, DType.FLOAT32) for kink in kinks)))) if kinks else interval.FALSE
    return any_of(*map(any_entry, jumps), several)


def _may_jump(node: Node, bounds_of: Callable[[Node], Interval]) -> Node:
    """For each entry of one node."""
    if node.op in ("remainder", "fmod"):
        node = apply("floor", div(*node.args))
    if node.op in _JUMPING or op_of(node).kind is Kind.COMPARISON or (node.op == "cast" and not node.dtype.is_float):
        return ne(*bounds_of(node).ends)
    if node.op == "atan2":
        y, x = map(bounds_of, node.args)
        crosses_cut = all_of(at_most(x.low, 0), at_most(y.low, 0), at_most(interval.negated(y.high), 0))
        return any_of(crosses_cut, _passes_origin(y, x))
    if node.op in _WITHIN_ONE:
        x = bounds_of(node.args[-1])
        return all_of(_passes_origin(x), less(minus(x.low, x.high), -_STEEP))
    return interval.FALSE


def _passes_origin(*coordinates: Interval) -> Node:
    """Whether a box comes close to the origin, for its size."""
    distance = functools.reduce(interval.larger, (each.least_magnitude for each in coordinates))
    return any_of(*(less(times(distance, _STEEP), minus(each.high, each.low)) for each in coordinates))


def _is_kink(node: Node) -> bool:
    """A root turns sharply where a sum of squares is nearly 0. One of a clamped value has that value's kink."""
    if node.op == "sqrt":
        return node.args[0].op not in _CLIPPING
    return node.dtype.is_float and node.op in _CLIPPING | {"abs", "hypot"}


def _may_bend(kink: Node, bounds_of: Callable[[Node], Interval], at_nearest: Callable[[Node], Node]) -> Node:
    """For each entry of a kink: whether it may lie in the block. The probes see one at the nearest points."""

    def is_elsewhere(gap: Node) -> Node:
        bounds = bounds_of(gap)
        least = add(times(bounds.least_magnitude, 2), times(minus(bounds.high, bounds.low), _COINCIDENT))
        return less(least, apply("abs", at_nearest(gap)))

    def changes_sign(gap: Node) -> Node:
        return all_of(less(bounds_of(gap).low, 0), less(interval.negated(bounds_of(gap).high), 0))

    first, *others = kink.args
    if kink.op in ("sqrt", "hypot"):
        return all_of(_passes_origin(*map(bounds_of, kink.args)), any_of(*map(is_elsewhere, kink.args)))
    gaps = [sub(first, other) for other in others] or [first]
    return any_of(*(all_of(changes_sign(gap), is_elsewhere(gap)) for gap in gaps))
