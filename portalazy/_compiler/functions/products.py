"""Products and running totals along the vector axis, and the cross product.

Products are built of multiplications alone, so their derivatives are right where an entry is 0.
"""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.ops import add, mul, sub
from portalazy._compiler.ir.promotion import common_dtype, promote
from portalazy._compiler.ir.vector_ops import concat, extract, permute

_LONGEST_SEQUENTIAL = 16  # A longer vector is halved first, which keeps the graph's size logarithmic in its length.


def _numeric(x: Node) -> Node:
    return promote(x, common_dtype([x], DType.INT64))


def _entries(x: Node) -> list[Node]:
    return [extract(x, index, 1) for index in range(x.width)]


def _even_and_odd(x: Node) -> tuple[Node, Node]:
    """The entries at even and at odd positions, without the last one of an odd number."""
    half = x.width // 2
    apart = permute(extract(x, 0, 2 * half), (half, 2), (1, 0))
    return extract(apart, 0, half), extract(apart, half, half)


def product(x: Node) -> Node:
    """The product of a vector's entries. Neighbours are multiplied first, so that large and small ones can cancel."""
    x = _numeric(x)
    if x.width <= _LONGEST_SEQUENTIAL:
        return reduce(mul, _entries(x))
    whole_pairs = product(mul(*_even_and_odd(x)))
    return mul(whole_pairs, extract(x, x.width - 1, 1)) if x.width % 2 else whole_pairs


def _scan(x: Node, combine: Callable[[Node, Node], Node]) -> Node:
    """The running totals of a vector, in linear work: those at odd positions are the running totals of the pairs."""
    if x.width <= _LONGEST_SEQUENTIAL:
        return concat(*accumulate(_entries(x), combine))
    half, (even, odd) = x.width // 2, _even_and_odd(x)
    at_odd = _scan(combine(even, odd), combine)
    at_even = concat(extract(even, 0, 1), combine(extract(at_odd, 0, half - 1), extract(even, 1, half - 1)))
    totals = permute(concat(at_even, at_odd), (2, half), (1, 0))
    return concat(totals, combine(extract(at_odd, half - 1, 1), extract(x, x.width - 1, 1))) if x.width % 2 else totals


def cumsum(x: Node) -> Node:
    return _scan(_numeric(x), add)


def cumprod(x: Node) -> Node:
    return _scan(_numeric(x), mul)


def cross(a: Node, b: Node) -> Node:
    if (a.width, b.width) != (3, 3):
        raise ValueError(f"The cross product needs two vectors of length 3, not {a.width} and {b.width}.")
    u, v = _entries(a), _entries(b)
    return concat(*(sub(mul(u[k - 2], v[k - 1]), mul(u[k - 1], v[k - 2])) for k in range(3)))
