"""Finds the parts of a kernel from which a narrow feature can arise, such as a peak, a ring, a dip or a shell.

Each is found by its operation alone. Where it is narrow depends on the numbers, so each block's bounds decide that.
"""

from functools import cache
from typing import NamedTuple

from portalazy._compiler.ir import graph, interval
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.interval import Interval, all_of, any_of, at_most, less, minus, times
from portalazy._compiler.ir.op_facts import Kind
from portalazy._compiler.ir.op_table import op_of
from portalazy._compiler.ir.ops import div, mul

# Probes see these from afar. Some have the same bounds everywhere, which would pass for a peak.
_WIDE = frozenset(
    {"sqrt", "hypot", "sin", "cos", "asin", "acos", "atan2"}
    | {f"bessel_{name}" for name in ("j0", "j1", "jv", "y0", "y1", "i1e", "ive")}
)
_SATURATING = frozenset({"tanh", "sigmoid", "erf", "erfc", "ndtr", "atan", "expm1"})
_CLIPPING = frozenset({"relu", "minimum", "maximum", "clamp"})
_STEEP = 32  # Probes may miss a step that takes up less than the inverse of this, of its operand's range.


class Parts(NamedTuple):
    kernels: Node  # With each quotient as a product, so that a numerator cannot mask the peak of its divisor.
    peaks: list[Node]  # These may be far larger somewhere than anywhere else.
    steps: list[Node]  # These may level off, and so act as a jump. Two of them can make a shell.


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
    nodes = [node for node in graph.walk([kernels], lambda node: bool(node.axes)) if node.dtype.is_float]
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


def may_turn_abruptly(y: Interval, x: Interval) -> Node:
    """For each entry of `atan2(y, x)`: whether it may cross its cut, or pass close by the origin."""
    crosses = all_of(at_most(x.low, 0), at_most(y.low, 0), at_most(interval.negated(y.high), 0))
    distance = interval.larger(x.least_magnitude, y.least_magnitude)
    return any_of(crosses, *(less(times(distance, _STEEP), minus(each.high, each.low)) for each in (x, y)))
