"""Operations that are built from others, and so need neither C nor a derivative of their own."""

import math

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node, constant, make
from portalazy._compiler.ir.half_types import cast_like
from portalazy._compiler.ir.ops import add, apply, div, either, eq, le, log, lt, mul, ne, square, sub, where
from portalazy._compiler.ir.promotion import common_dtype, promote
from portalazy._compiler.ir.vector_ops import (
    NORM,
    MatmulShape,
    concat,
    contract,
    expand,
    extract,
    iota,
    position,
    reduce,
)


def _numeric(x: Node) -> Node:
    return promote(x, common_dtype([x], DType.INT64))


def _real(x: Node) -> Node:
    return promote(x, common_dtype([x], DType.FLOAT32))


def _typed_like(value: Node, model: Node) -> Node:
    """`value` in the type that it would have in arithmetic with `model`."""
    dtype = common_dtype([value, model], DType.INT64)
    return cast_like(promote(value, dtype), dtype, model)


def step(x: Node) -> Node:
    return _typed_like(le(0, x), x)


def ifelse(x: Node, then: Node, otherwise: Node) -> Node:
    """`then` where `x` holds or is not negative, and `otherwise` elsewhere."""
    holds = x if x.dtype == DType.BOOL else le(0, x)
    chosen = where(holds, then, otherwise)
    # Plain numbers take the precision of `x`, as they would in arithmetic with it.
    return _typed_like(chosen, x) if x.dtype.is_float and not then.axes | otherwise.axes else chosen


def at_least(x: Node, low: Node) -> Node:
    return where(either(lt(x, low), ne(low, low)), low, x)


def at_most(x: Node, high: Node) -> Node:
    return where(either(lt(high, x), ne(high, high)), high, x)


def xlogx(x: Node) -> Node:
    return where(eq(x, 0), 0, mul(x, log(where(eq(x, 0), 1, x))))


def sinxdivx(x: Node) -> Node:
    """Near zero this is the Taylor series, since the quotient's derivatives cancel badly there."""
    x = _real(x)
    near = lt(apply("abs", x), 1)
    squared, far = square(where(near, x, 0)), where(near, 1, x)
    series = constant(1 / math.factorial(21), x.dtype)
    for order in range(9, -1, -1):
        series = add(mul(series, squared), (-1) ** order / math.factorial(2 * order + 1))
    return where(near, series, div(apply("sin", far), far))


def sinc(x: Node) -> Node:
    return sinxdivx(mul(x, math.pi))


def mod(x: Node, modulus: Node, offset: Node) -> Node:
    return add(apply("remainder", sub(x, offset), modulus), offset)


def round_to(x: Node, decimals: int) -> Node:
    if decimals == 0 or (decimals > 0 and not x.dtype.is_float):
        return apply("rint", x)
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return apply("exact", div(apply("rint", mul(x, scale)), scale))
    return mul(apply("rint", div(x, scale)), scale)


def has_fixed_form(exponent: float) -> bool:
    """Whether a power is cheaper as products or a root, which is worth a kernel of its own."""
    return abs(exponent) == 0.5 or (abs(exponent) <= 16 and exponent == int(exponent))


def fixed_power(x: Node, exponent: float, real: bool) -> Node:
    """A power whose exponent `has_fixed_form`. Integers stay integers, unless `real` is set or it is negative."""
    x = _real(x) if real or exponent < 0 else _numeric(x)
    if abs(exponent) == 0.5:
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent == 0:
        # Made from x, so that it has x's width and type.
        return where(either(eq(x, x), ne(x, x)), 1, x)
    base = result = div(1, x) if exponent < 0 else x
    for bit in f"{int(abs(exponent)):b}"[1:]:
        result = mul(square(result), base) if bit == "1" else square(result)
    return result


def power(x: Node, exponent: Node) -> Node:
    """`x ** exponent`. Integers are raised exactly, by repeated squaring."""
    if common_dtype([x, exponent]).is_float:
        return apply("pow", x, exponent)
    # A power above 63 fits in int64, and a negative one is nonzero, only for a base of 0, 1 or -1. For those, only the
    # exponent's parity matters.
    small = where(either(lt(exponent, 0), lt(63, exponent)), add(62, apply("bitand", exponent, 1)), exponent)
    result, factor = constant(1, DType.INT64), _numeric(x)
    for bit in range(6):
        result, factor = mul(result, where(ne(apply("bitand", small, 1 << bit), 0), factor, 1)), square(factor)
    return where(either(le(0, exponent), eq(apply("abs", x), 1)), result, 0)


def dot(a: Node, b: Node) -> Node:
    if a.width != b.width:
        raise ValueError(f"The dot product `|` needs vectors of one length, not {a.width} and {b.width}.")
    return reduce(mul(a, b))


def sqnorm(x: Node) -> Node:
    return reduce(square(x))


def norm(x: Node) -> Node:
    """The Euclidean norm. Its root is marked, so that it gets a derivative of its own: see `vector_under_norm`."""
    root = apply("sqrt", sqnorm(x))
    return make("sqrt", root.args, root.dtype, 1, NORM)


def normalize(x: Node) -> Node:
    return mul(x, apply("rsqrt", sqnorm(x)))


def weighted_sqnorm(x: Node, weights: Node) -> Node:
    """The squared norm under one weight, a weight for each entry, or a matrix."""
    if weights.width == 1:
        return mul(sqnorm(x), weights)
    if weights.width == x.width:
        return dot(square(x), weights)
    if weights.width == x.width**2:
        return dot(x, matvecmult(weights, x))
    raise ValueError(f"A vector of length {x.width} takes 1, {x.width} or {x.width**2} weights, not {weights.width}.")


def sqdist(x: Node, y: Node) -> Node:
    return sqnorm(sub(x, y))


def weighted_sqdist(x: Node, y: Node, weights: Node) -> Node:
    return weighted_sqnorm(sub(x, y), weights)


def extreme(x: Node, combine: str) -> Node:
    """A vector's `minimum` or `maximum`. That of conditions is a condition."""
    found = reduce(x, combine)
    return ne(found, 0) if x.dtype == DType.BOOL else found


def extreme_position(x: Node, combine: str) -> Node:
    return position(_numeric(x), combine)


def section(x: Node, start: int, width: int) -> Node:
    """`x[start : start + width]`, with its bounds checked."""
    if width < 1 or not 0 <= start <= x.width - width:
        raise IndexError(f"Entries {start}:{start + width} are not a part of a vector of length {x.width}.")
    return extract(x, start, width)


def padded(x: Node, start: int, width: int) -> Node:
    """A vector of `width` zeros with `x` at `start`: the adjoint of `section`."""
    if not 0 <= start <= width - x.width:
        raise IndexError(f"Entries {start}:{start + x.width} are not a part of a vector of length {width}.")
    before, after = (expand(constant(0, x.dtype), count) for count in (start, width - start - x.width))
    return concat(*(part for part in (before, x, after) if part.width))


def repeated(x: Node, width: int) -> Node:
    """A scalar repeated `width` times: the adjoint of a vector's sum."""
    if x.width != 1 or width < 1:
        raise ValueError(f"sumT repeats a scalar at least once, not a vector of length {x.width}, {width} times.")
    return expand(x, width)


def one_hot(x: Node, classes: int) -> Node:
    if x.width != 1 or classes < 1:
        raise ValueError(f"one_hot needs a scalar and at least 1 class, not length {x.width} and {classes} classes.")
    return _typed_like(eq(apply("rint", x), expand(iota(classes), classes)), x)


def _other_side(matrix: Node, vector: Node, name: str) -> int:
    if matrix.width % vector.width:
        raise ValueError(f"{name}: {matrix.width} values are not a matrix with a side of {vector.width}.")
    return matrix.width // vector.width


def matvecmult(matrix: Node, vector: Node) -> Node:
    return contract(matrix, vector, MatmulShape(_other_side(matrix, vector, "matvecmult"), vector.width, 1))


def vecmatmult(vector: Node, matrix: Node) -> Node:
    return contract(vector, matrix, MatmulShape(1, vector.width, _other_side(matrix, vector, "vecmatmult")))


def tensorprod(a: Node, b: Node) -> Node:
    return contract(a, b, MatmulShape(a.width, 1, b.width))


def outer_difference(a: Node, b: Node) -> Node:
    """The row-major matrix of `a[i] - b[j]`."""
    one = constant(1, DType.INT64)
    return sub(tensorprod(a, expand(one, b.width)), tensorprod(expand(one, a.width), b))
