"""Statistics of a vector, and the normalisations that are made from them."""

import math

from portalazy._compiler.functions.composites import extreme, norm, sqnorm
from portalazy._compiler.functions.elementary import exact_float, isfinite, isinf, truth
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.half_types import cast_like
from portalazy._compiler.ir.ops import add, apply, both, div, eq, exp, log, mul, ne, scale_for_squares, sub, where
from portalazy._compiler.ir.vector_ops import reduce


def mean(x: Node) -> Node:
    return div(reduce(x), x.width)


def variance(x: Node, divisor: Node) -> Node:
    return div(sqnorm(sub(x, mean(x))), divisor)


def standard_deviation(x: Node, divisor: Node) -> Node:
    """`x` is scaled first, since the variance overflows or underflows long before its root does."""
    x = exact_float(x)
    scale = scale_for_squares(reduce(apply("abs", x), "maximum"))
    return div(apply("sqrt", variance(mul(x, scale), divisor)), scale)


def any_true(x: Node) -> Node:
    return extreme(truth(x), "maximum")


def all_true(x: Node) -> Node:
    return extreme(truth(x), "minimum")


def shared_extreme(x: Node, combine: str) -> Node:
    """A vector's `minimum` or `maximum`, whose gradient is shared evenly among ties, as in `torch.amax`.

    The term added to the extreme is zero. It is there for its derivative.
    """
    if not x.dtype.is_float:
        return extreme(x, combine)
    x = exact_float(x)
    best = reduce(x, combine)
    ties = both(eq(x, best), isfinite(best))
    return add(best, div(reduce(where(ties, sub(x, best), 0)), apply("maximum", reduce(ties), 1)))


def fixed_norm(x: Node, order: float) -> Node:
    """The norms that need no general power: orders 0, 1, 2 and the infinities."""
    if order == 2:
        return norm(x)
    if order == 1:
        return reduce(apply("abs", x))
    if order == 0:
        return cast_like(reduce(ne(x, 0)), x.dtype, x)
    return shared_extreme(apply("abs", x), "maximum" if order == math.inf else "minimum")


def power_norm(x: Node, order: Node) -> Node:
    return _flat_power(reduce(_flat_power(apply("abs", x), order)), div(1, order))


def _flat_power(x: Node, exponent: Node) -> Node:
    """`x ** exponent` for a positive exponent, with derivatives of 0 at 0, where they could be infinite."""
    x = exact_float(x)
    return where(eq(x, 0), 0, apply("pow", where(eq(x, 0), 1, x), exponent))


def _below_maximum(x: Node) -> Node:
    x = exact_float(x)
    return sub(x, reduce(x, "maximum"))


def softmax(x: Node) -> Node:
    weights = exp(_below_maximum(x))
    return mul(weights, div(1, reduce(weights)))


def log_softmax(x: Node) -> Node:
    shifted = _below_maximum(x)
    return sub(shifted, log(reduce(exp(shifted))))


def logsumexp(x: Node) -> Node:
    x = exact_float(x)
    largest = reduce(x, "maximum")
    shift = where(isinf(largest), 0, largest)
    return add(shift, log(reduce(exp(sub(x, shift)))))


def rms_norm(x: Node, epsilon: Node) -> Node:
    # Not rsqrt, which is 0 at 0: with no epsilon, torch gives NaN there.
    return mul(x, div(1, apply("sqrt", add(div(sqnorm(x), x.width), epsilon))))


def layer_norm(x: Node, epsilon: Node) -> Node:
    return rms_norm(sub(x, mean(x)), epsilon)


def standardized(x: Node, centre: Node, spread: Node, epsilon: Node) -> Node:
    """`x` normalised by a given mean, `centre`, and variance, `spread`."""
    return mul(sub(x, centre), div(1, apply("sqrt", add(spread, epsilon))))
