"""The loss functions of neural networks, entry by entry, with the values and slopes that torch gives at their edges."""

import math

from portalazy._compiler.functions.activations import log_sigmoid
from portalazy._compiler.functions.composites import at_least, dot, sqnorm, xlogx
from portalazy._compiler.functions.elementary import exact_float
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.ops import add, apply, div, either, eq, exp, le, log, lt, mul, ne, neg, square, sub, where
from portalazy._compiler.ir.promotion import promote

_LEAST_LOGARITHM, _TINY = -100, 1e-12  # torch's guards.


def _hinge(x: Node) -> Node:
    """`relu`, with a slope of 1 at 0."""
    return at_least(x, promote(0, x.dtype))


def huber(difference: Node, delta: Node) -> Node:
    x = exact_float(difference)
    inside = lt(apply("abs", x), delta)
    return where(inside, mul(square(where(inside, x, 0)), 0.5), mul(sub(apply("abs", x), mul(delta, 0.5)), delta))


def binary_cross_entropy(p: Node, target: Node) -> Node:
    """Where `p` is 0 or 1, or within 1e-12 of it, the logarithms are clamped and the slope is large but finite."""
    p = exact_float(p)
    at_edge = lt(mul(p, sub(1, p)), _TINY)
    fixed = apply("frozen", p)
    logged = where(at_edge, fixed, p)
    first, second = (apply("maximum", each, _LEAST_LOGARITHM) for each in (log(logged), apply("log1p", neg(logged))))
    tangent = mul(where(at_edge, sub(p, fixed), 0), div(sub(fixed, target), _TINY))
    loss = add(sub(mul(sub(target, 1), second), mul(target, first)), tangent)
    return where(either(lt(target, 0), lt(1, target)), math.nan, loss)


def cross_entropy_of_logits(x: Node, target: Node, positive_weight: Node | None = None) -> Node:
    surprise = neg(log_sigmoid(x))
    if positive_weight is not None:
        surprise = mul(surprise, add(mul(sub(positive_weight, 1), target), 1))
    return add(mul(sub(1, target), x), surprise)


def kl(log_p: Node, target: Node) -> Node:
    return sub(xlogx(target), mul(target, log_p))


def kl_of_logarithms(log_p: Node, log_target: Node) -> Node:
    return mul(exp(log_target), sub(log_target, log_p))


def stirling(count: Node) -> Node:
    """Stirling's approximation of log(count!), and 0 up to 1."""
    is_small = le(count, 1)
    n = where(is_small, 1, count)
    return where(is_small, 0, add(sub(mul(n, log(n)), n), mul(log(mul(n, math.tau)), 0.5)))


def gaussian_nll(difference: Node, variance: Node, least: Node) -> Node:
    """A small variance is raised to `least`, and keeps its gradient. A negative one gives NaN."""
    variance = apply("exact", variance)
    raised = add(sub(variance, apply("frozen", variance)), least)
    variance = where(lt(variance, 0), math.nan, where(lt(variance, least), raised, variance))
    variance = promote(variance, mul(difference, variance).dtype)
    return mul(add(log(variance), div(square(difference), variance)), 0.5)


def soft_margin(x: Node, target: Node) -> Node:
    return neg(log_sigmoid(mul(x, target)))


def hinge_embedding(x: Node, target: Node, margin: Node) -> Node:
    return add(where(ne(target, 1), _hinge(sub(margin, x)), 0), where(ne(target, -1), x, 0))


def cosine_embedding(a: Node, b: Node, target: Node, margin: Node) -> Node:
    cosine = div(dot(a, b), apply("sqrt", mul(add(sqnorm(a), _TINY), add(sqnorm(b), _TINY))))
    return where(eq(target, 1), sub(1, cosine), where(eq(target, -1), _hinge(sub(cosine, margin)), 0))
