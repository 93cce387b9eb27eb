"""The elementwise functions of torch and NumPy that can be built accurately from the table of operations.

A `where` passes a zero adjoint to the branch that it drops, and 0 * inf is NaN. So the operand of a branch that can
overflow is itself replaced by a harmless value wherever that branch is dropped.
"""

import math

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import ARRAY_RANK, Node, constant
from portalazy._compiler.ir.half_types import cast_like, half_type, with_float_type
from portalazy._compiler.ir.ops import add, apply, both, div, either, eq, exp, log, lt, mul, ne, neg, square, sub, where
from portalazy._compiler.ir.promotion import cast, common_dtype, promote
from portalazy._compiler.ir.vector_ops import expand


def exact_float(x: Node) -> Node:
    """`x` as a float whose rounding is fixed, so that a comparison and the arithmetic beside it see one value."""
    return apply("exact", promote(x, common_dtype([x], DType.FLOAT32)))


def converted(x: Node, dtype: DType) -> Node:
    """`x.to(dtype)`."""
    if dtype == DType.BOOL:
        return truth(x)
    return (
        with_float_type(promote(x, dtype), "float32")
        if dtype == DType.FLOAT32
        else cast(promote(x, dtype), dtype, ARRAY_RANK)
    )


def rounded_to_half(x: Node, name: str) -> Node:
    """`x` rounded to float16 or bfloat16."""
    return with_float_type(x if half_type([x]) == name else apply(f"to_{name}", promote(x, DType.FLOAT32)), name)


def full_like(model: Node, value: Node) -> Node:
    filled = truth(value) if model.dtype == DType.BOOL else promote(value, model.dtype)
    return expand(cast_like(filled, model.dtype, model), model.width)


def truth(x: Node) -> Node:
    """`x` as a condition."""
    return x if x.dtype == DType.BOOL else ne(x, 0)


def logical_not(x: Node) -> Node:
    return apply("not", truth(x))


def logical_and(a: Node, b: Node) -> Node:
    return both(truth(a), truth(b))


def logical_or(a: Node, b: Node) -> Node:
    return either(truth(a), truth(b))


def logical_xor(a: Node, b: Node) -> Node:
    return ne(truth(a), truth(b))


def greater(a: Node, b: Node) -> Node:
    return lt(b, a)


def greater_equal(a: Node, b: Node) -> Node:
    return apply("le", b, a)


def isnan(x: Node) -> Node:
    return ne(x, x)


def isinf(x: Node) -> Node:
    return eq(apply("abs", x), math.inf)


def isfinite(x: Node) -> Node:
    return lt(apply("abs", x), math.inf)


def nan_to_num(x: Node, nan: Node, highest: Node, lowest: Node) -> Node:
    return where(isnan(x), nan, where(eq(x, math.inf), highest, where(eq(x, -math.inf), lowest, x)))


def sign_or_nan(x: Node) -> Node:
    return where(isnan(x), x, apply("sign", x))


def fmax(a: Node, b: Node) -> Node:
    return where(either(lt(a, b), both(isnan(a), eq(b, b))), b, a)


def fmin(a: Node, b: Node) -> Node:
    return where(either(lt(b, a), both(isnan(a), eq(b, b))), b, a)


def ceil(x: Node) -> Node:
    return neg(apply("floor", neg(x)))


def trunc(x: Node) -> Node:
    return where(lt(x, 0), ceil(x), apply("floor", x))


def frac(x: Node) -> Node:
    return sub(x, trunc(x))


def fmod(x: Node, modulus: Node) -> Node:
    negative = lt(x, 0)
    rest = apply("remainder", where(negative, neg(x), x), apply("abs", modulus))
    return where(negative, neg(rest), rest)


def trunc_divide(a: Node, b: Node) -> Node:
    return trunc(div(a, b)) if common_dtype([a, b]).is_float else _whole_quotient(sub(a, apply("fmod", a, b)), b)


def floor_divide(a: Node, b: Node) -> Node:
    """Computed from the remainder, as in Python: `floor(a / b)` is one too high when the quotient rounds up."""
    rest = apply("fmod", a, b)
    borrow = both(ne(rest, 0), ne(lt(rest, 0), lt(b, 0)))
    if not rest.dtype.is_float:
        return sub(_whole_quotient(sub(a, rest), b), borrow)
    return apply("rint", where(eq(b, 0), div(a, b), sub(div(sub(a, rest), b), borrow)))


def _whole_quotient(multiple: Node, divisor: Node) -> Node:
    """`multiple / divisor` in int64, where that is whole, or 0 for a divisor of 0.

    It uses float32 division alone, which finds 22 more bits in each round.
    """
    safe = where(eq(divisor, 0), 1, divisor)
    quotient, rest = constant(0, DType.INT64), multiple
    for _ in range(4):
        part = cast(apply("clamp", apply("rint", div(rest, safe)), -(2.0**62), 2.0**62), DType.INT64)
        quotient, rest = add(quotient, part), sub(rest, mul(part, safe))
    return where(eq(divisor, 0), 0, quotient)


def reciprocal(x: Node) -> Node:
    return div(1, x)


def radians(x: Node) -> Node:
    return mul(x, math.pi / 180)


def degrees(x: Node) -> Node:
    return mul(x, 180 / math.pi)


def lerp(start: Node, end: Node, weight: Node) -> Node:
    """Interpolates from the nearer end, so that weights of 0 and 1 give the ends exactly."""
    near = lt(apply("abs", weight), 0.5)
    return add(where(near, start, end), mul(where(near, weight, sub(weight, 1)), sub(end, start)))


def hypot(a: Node, b: Node) -> Node:
    return apply("hypot", exact_float(a), exact_float(b))


def exp2(x: Node) -> Node:
    return apply("pow", 2, x)


def _logarithm(x: Node, base: int) -> Node:
    """The nearest power is divided out first, so that `floor(log2(8))` is 3."""
    x = exact_float(x)
    limit = int(math.log(1e300 if x.dtype == DType.FLOAT64 else 1e37, base))
    whole = apply("rint", apply("clamp", mul(log(x), 1 / math.log(base)), -limit, limit))
    whole = where(isnan(whole), 0, whole)
    return add(whole, mul(log(div(x, apply("pow", base, whole))), 1 / math.log(base)))


def log2(x: Node) -> Node:
    return _logarithm(x, 2)


def log10(x: Node) -> Node:
    return _logarithm(x, 10)


def logit(x: Node) -> Node:
    return log(div(x, sub(1, x)))


def xlogy(x: Node, y: Node) -> Node:
    return mul(x, log(where(both(eq(x, 0), either(apply("le", y, 0), eq(y, math.inf))), 1, y)))


def logaddexp(a: Node, b: Node) -> Node:
    a, b = exact_float(a), exact_float(b)
    high, low = where(lt(a, b), b, a), where(lt(a, b), a, b)
    return add(high, apply("log1p", exp(where(both(isinf(a), eq(a, b)), 0, sub(low, high)))))


def tan(x: Node) -> Node:
    return div(apply("sin", x), apply("cos", x))


def _moderate_sinh(x: Node) -> Node:
    return mul(sub(apply("expm1", x), apply("expm1", neg(x))), 0.5)


def _hyperbolic_parts(x: Node) -> tuple[Node, Node, Node]:
    """Whether exp(-|x|) is negligible, `x` where it is not, and exp(|x|) / 2 without an early overflow."""
    far = lt(20, apply("abs", x))
    root = exp(mul(apply("abs", x), 0.5))
    return far, where(far, 0, x), mul(mul(root, 0.5), root)


def sinh(x: Node) -> Node:
    x = exact_float(x)
    far, near, half = _hyperbolic_parts(x)
    return where(far, where(lt(x, 0), neg(half), half), _moderate_sinh(near))


def cosh(x: Node) -> Node:
    far, near, half = _hyperbolic_parts(exact_float(x))
    return where(far, half, add(1, mul(square(_moderate_sinh(mul(near, 0.5))), 2)))


def asinh(x: Node) -> Node:
    x = exact_float(x)
    size = where(lt(x, 0), neg(x), x)  # Unlike abs, this has a slope at 0.
    far = lt(1e9 if x.dtype == DType.FLOAT64 else 1e4, size)  # Beyond it, the 1 under the root is lost in rounding.
    near = where(far, 0, size)
    moderate = apply("log1p", add(near, div(square(near), add(1, apply("sqrt", add(1, square(near)))))))
    value = where(far, add(log(where(far, size, 1)), math.log(2)), moderate)
    return where(lt(x, 0), neg(value), value)


def acosh(x: Node) -> Node:
    x = exact_float(x)
    far = lt(1e9, x)
    above = sub(where(far, 2, x), 1)
    moderate = apply("log1p", add(above, mul(apply("sqrt", above), apply("sqrt", add(above, 2)))))
    return where(far, add(log(where(far, x, 1)), math.log(2)), moderate)


def atanh(x: Node) -> Node:
    return mul(sub(apply("log1p", x), apply("log1p", neg(x))), 0.5)
