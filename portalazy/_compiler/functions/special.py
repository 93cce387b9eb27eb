"""Special functions that are spelled with the rows of the table of operations."""

import math
from functools import reduce

from portalazy._compiler.functions.composites import sinxdivx, xlogx
from portalazy._compiler.functions.elementary import exact_float, isinf
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.ops import add, apply, both, either, eq, le, lt, mul, neg, sub, where

_HIGHEST_POLYGAMMA = 30  # Its factorial must fit float32.


def polygamma(x: Node, order: int) -> Node:
    """A derivative of `digamma`."""
    if not 0 <= order <= _HIGHEST_POLYGAMMA:
        raise ValueError(f"The order of polygamma must be from 0 to {_HIGHEST_POLYGAMMA}, not {order}.")
    if order == 0:
        return apply("digamma", x)
    return mul(apply("zeta", order + 1, x), (-1.0) ** (order + 1) * math.factorial(order))


def multigammaln(x: Node, dimension: int) -> Node:
    if dimension < 1:
        raise ValueError(f"The dimension of multigammaln must be at least 1, not {dimension}.")
    terms = (apply("lgamma", sub(x, k / 2)) for k in range(dimension))
    return add(reduce(add, terms), dimension * (dimension - 1) / 4 * math.log(math.pi))


def spherical_bessel_j0(x: Node) -> Node:
    x = exact_float(x)
    return where(isinf(x), 0, sinxdivx(where(isinf(x), 1, x)))


def xlog1py(x: Node, y: Node) -> Node:
    return mul(x, apply("log1p", where(both(eq(x, 0), either(le(y, -1), eq(y, math.inf))), 0, y)))


def entr(x: Node) -> Node:
    x = exact_float(x)
    return where(lt(x, 0), -math.inf, neg(xlogx(where(lt(x, 0), 1, x))))
