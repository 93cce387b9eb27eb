"""B-spline basis functions."""

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.half_types import cast_like
from portalazy._compiler.ir.ops import add, apply, both, le, lt, mul, sub
from portalazy._compiler.ir.promotion import common_dtype, promote
from portalazy._compiler.ir.vector_ops import extract


def bspline(knots: Node, x: Node, degree: int) -> Node:
    """All the basis functions at `x`, by the Cox-de Boor recursion. An interval holds its left end, not its right."""
    if x.width != 1:
        raise ValueError(f"B-splines are evaluated at a scalar, not at a vector of length {x.width}.")
    if not 0 <= degree <= knots.width - 2:
        raise ValueError(f"With {knots.width} knots, a B-spline's order is from 0 to {knots.width - 2}, not {degree}.")
    x, count = apply("exact", x), knots.width - 1
    inside = both(le(extract(knots, 0, count), x), lt(x, extract(knots, 1, count)))
    values = cast_like(
        inside, common_dtype([knots, x], DType.FLOAT32), max(knots, x, key=lambda node: node.promotion_rank)
    )
    for span in range(1, degree + 1):
        count = knots.width - span
        starts, ends = extract(knots, 0, count), extract(knots, span, count)
        slopes = apply("reciprocal_or_zero", apply("relu", promote(sub(ends, starts), values.dtype)))
        scaled = mul(values, slopes)
        rising = mul(sub(x, extract(starts, 0, count - 1)), extract(scaled, 0, count - 1))
        values = add(rising, mul(sub(extract(ends, 1, count - 1), x), extract(scaled, 1, count - 1)))
    return values
