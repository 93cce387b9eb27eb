"""The activation functions of neural networks. At a kink, each takes the side that torch's derivatives take."""

import math

from portalazy._compiler.functions.elementary import exact_float
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.ops import add, apply, div, eq, exp, le, lt, mul, neg, square, sub, where
from portalazy._compiler.ir.promotion import Operand
from portalazy._compiler.ir.vector_ops import extract

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def leaky_relu(x: Node, slope: Node) -> Node:
    x = exact_float(x)
    # The inner `where` keeps an infinite x out of the slope's gradient.
    return where(lt(0, x), x, mul(where(lt(0, x), 0, x), slope))


def threshold(x: Node, edge: Node, value: Node) -> Node:
    x = apply("exact", x)
    return where(le(x, edge), value, x)


def hardtanh(x: Node, low: Operand, high: Operand) -> Node:
    """Unlike `clamp`, this is flat at its ends."""
    x = apply("exact", x)
    return where(le(x, low), low, where(le(high, x), high, x))


def hardsigmoid(x: Node) -> Node:
    return div(add(hardtanh(x, -3, 3), 3), 6)


def hardswish(x: Node) -> Node:
    x = exact_float(x)
    return where(le(3, x), x, mul(x, hardsigmoid(x)))


def hardshrink(x: Node, width: Node) -> Node:
    x = exact_float(x)
    return where(le(apply("abs", x), width), 0, x)


def softshrink(x: Node, width: Node) -> Node:
    x = exact_float(x)
    return where(le(apply("abs", x), width), 0, sub(x, where(lt(x, 0), neg(width), width)))


def tanhshrink(x: Node) -> Node:
    return sub(x, apply("tanh", x))


def softsign(x: Node) -> Node:
    return div(x, add(1, apply("abs", x)))


def elu(x: Node, alpha: Operand) -> Node:
    """At 0 this has the slope of the left side and the curvature of the right, as in torch."""
    x = exact_float(x)
    curved = mul(apply("expm1", where(lt(x, 0), x, 0)), alpha)
    return where(lt(x, 0), curved, where(eq(x, 0), mul(where(eq(x, 0), x, 0), alpha), x))


def selu(x: Node) -> Node:
    return mul(elu(x, _SELU_ALPHA), _SELU_SCALE)


def celu(x: Node, alpha: Node) -> Node:
    x = exact_float(x)
    return where(lt(x, 0), mul(apply("expm1", div(where(lt(x, 0), x, 0), alpha)), alpha), x)


def softplus(x: Node, beta: Node, edge: Node) -> Node:
    x = exact_float(x)
    scaled = mul(x, beta)
    linear = lt(edge, scaled)
    # At the threshold itself, torch gives the curve's value and slope but no curvature, so the tangent line is used.
    gap = sub(scaled, edge)
    touches = eq(gap, 0)
    curved = apply("log1p", exp(where(linear, 0, where(touches, edge, scaled))))
    return where(linear, x, div(add(curved, mul(where(touches, gap, 0), apply("sigmoid", edge))), beta))


def log_sigmoid(x: Node) -> Node:
    # Both sides are the same smooth function. `minimum` and `abs` would put kinks at 0 that spoil its curvature.
    x = exact_float(x)
    return sub(where(lt(x, 0), x, 0), apply("log1p", exp(where(lt(x, 0), x, neg(x)))))


def silu(x: Node) -> Node:
    return mul(x, apply("sigmoid", x))


def mish(x: Node) -> Node:
    x = exact_float(x)
    return mul(x, apply("tanh", neg(log_sigmoid(neg(x)))))


def gelu(x: Node) -> Node:
    return mul(mul(x, 0.5), add(1, apply("erf", mul(x, math.sqrt(0.5)))))


def gelu_tanh(x: Node) -> Node:
    """GELU's tanh approximation, using (1 + tanh(u)) / 2 = sigmoid(2 u).

    The sigmoid is 0 or 1 long before |x| is 30, so x is clamped there, which keeps its cube from overflowing.
    """
    x = exact_float(x)
    bounded = hardtanh(x, -30, 30)
    cubic = mul(bounded, add(1, mul(square(bounded), 0.044715)))
    return mul(x, apply("sigmoid", mul(cubic, math.sqrt(8 / math.pi))))


def glu(x: Node) -> Node:
    half, odd = divmod(x.width, 2)
    if odd:
        raise ValueError(f"glu halves the vector axis, whose length must be even, not {x.width}.")
    return mul(extract(x, 0, half), apply("sigmoid", extract(x, half, half)))
