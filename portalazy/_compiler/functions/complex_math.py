"""Complex arithmetic, built from real nodes. Kernels and derivatives therefore know nothing of it.

A part that is the constant 0 stays one and takes no arithmetic: `exp(1j * x)` is a cosine and a sine and no more.
"""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

from portalazy._compiler.functions import composites, elementary
from portalazy._compiler.ir import ops, vector_ops
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node, constant
from portalazy._compiler.ir.ops import apply, both, either, eq, lt, where
from portalazy._compiler.ir.promotion import Operand, cast, common_dtype, promote


class Complex(NamedTuple):
    """A complex value. Make one with `of_parts`, so that both parts have one type and one width."""

    real: Node
    imag: Node


Value = Complex | Operand
_ZERO, _ONE = constant(0, DType.FLOAT32), constant(1, DType.FLOAT32)


def of_parts(real: Operand = _ZERO, imag: Operand = _ZERO) -> Complex:
    dtype = common_dtype([real, imag], DType.FLOAT32)
    parts = promote(real, dtype), promote(imag, dtype)
    promotion_rank, width = max(part.promotion_rank for part in parts), ops.common_width(*parts)
    return Complex(*(vector_ops.expand(cast(part, dtype, promotion_rank), width) for part in parts))


def as_complex(z: Value) -> Complex:
    return z if isinstance(z, Complex) else of_parts(z)


def planar(z: Complex) -> Node:
    """All the real parts, then all the imaginary ones."""
    return vector_ops.concat(*z)


def interleaved(z: Complex) -> Node:
    """Each real part followed by its imaginary part, as arrays store them."""
    return vector_ops.permute(planar(z), (2, z.real.width), (1, 0))


def from_interleaved(x: Node) -> Complex:
    if x.width % 2:
        raise ValueError(f"Complex values are pairs of real ones, so a vector of length {x.width} cannot hold them.")
    half = x.width // 2
    x = vector_ops.permute(x, (half, 2), (1, 0))
    ends = list(accumulate(part.width for part in x.args)) if x.op == "concat" else []
    if half not in ends:
        return of_parts(vector_ops.extract(x, 0, half), vector_ops.extract(x, half, half))
    # Taking apart what has just been put together would cost a copy in the kernel.
    count = ends.index(half) + 1
    return of_parts(vector_ops.concat(*x.args[:count]), vector_ops.concat(*x.args[count:]))


def _is_zero(x: Node) -> bool:
    while x.op in ("expand", "cast"):
        x = x.args[0]
    return x.op == "constant" and float(x.attr) == 0


def _shaped_like(whole: Node, part: Node) -> Node:
    """`part` with the type and the width of `whole`, which it equals."""
    return vector_ops.expand(cast(promote(part, whole.dtype), whole.dtype, whole.promotion_rank), whole.width)


def _plus(a: Node, b: Node) -> Node:
    total = ops.add(a, b)
    return _shaped_like(total, b) if _is_zero(a) else _shaped_like(total, a) if _is_zero(b) else total


def _minus(a: Node, b: Node) -> Node:
    return _plus(a, _product(ops.neg, b)) if _is_zero(a) or _is_zero(b) else ops.sub(a, b)


def _product(build: Callable[..., Node], *factors: Node) -> Node:
    """`build(*factors)`, or the constant 0 if a factor is."""
    product = build(*factors)
    return _shaped_like(product, _ZERO) if any(map(_is_zero, factors)) else product


def _times(a: Node, b: Node) -> Node:
    return _product(ops.mul, a, b)


def _scaled(size: Node, factor: Node) -> Node:
    """`size * factor`, where a factor of 0 wins over an infinite size, as in C's complex functions."""
    return _times(where(both(elementary.isinf(size), eq(factor, 0)), 0, size), factor)


def _angle_unless(is_irrelevant: Node, angle: Node) -> Node:
    """The angle, or 0 where it no longer matters, since its sine might be NaN."""
    return angle if _is_zero(angle) else where(is_irrelevant, 0, angle)


def linear(build: Callable[..., Node]) -> Callable[..., Complex]:
    """The complex form of an operation that is linear in its first operand. The others are real, or are settings."""

    def on_each_part(z: Value, *rest: Any) -> Complex:
        if any(isinstance(other, Complex) for other in rest):
            raise TypeError("Only the formula can be complex here, and not an index or a derivative's variable.")
        return of_parts(*(_product(lambda x: build(x, *rest), part) for part in as_complex(z)))

    return on_each_part


def bilinear(build: Callable[..., Node]) -> Callable[..., Complex]:
    """The complex form of a product. Neither operand is conjugated."""

    def multiplied(z: Value, w: Value, *settings: Any) -> Complex:
        (a, b), (c, d) = as_complex(z), as_complex(w)
        ac, bd, ad, bc = (
            _product(lambda x, y: build(x, y, *settings), *pair) for pair in ((a, c), (b, d), (a, d), (b, c))
        )
        return of_parts(_minus(ac, bd), _plus(ad, bc))

    return multiplied


def partwise(build: Callable[..., Node]) -> Callable[..., Complex]:
    """The complex form of an operation that acts on the real parts and on the imaginary parts separately."""
    return lambda *values: of_parts(*(build(*parts) for parts in zip(*map(as_complex, values), strict=True)))


add, sub, concat = partwise(_plus), partwise(_minus), partwise(vector_ops.concat)
neg, total, mul, dot = linear(ops.neg), linear(vector_ops.reduce), bilinear(ops.mul), bilinear(composites.dot)


def conj(z: Complex) -> Complex:
    return of_parts(z.real, _product(ops.neg, z.imag))


def times_i(z: Value) -> Complex:
    z = as_complex(z)
    return of_parts(_product(ops.neg, z.imag), z.real)


def square(z: Complex) -> Complex:
    a, b = z
    return of_parts(_minus(_times(a, a), _times(b, b)), _times(_plus(a, a), b))


def div(z: Value, w: Value) -> Complex:
    c, d = as_complex(w)
    if _is_zero(d):
        return linear(ops.div)(z, c)
    # The divisor is scaled to near 1, or its square would overflow early. The quotient does not depend on the scale.
    size = apply("frozen", apply("maximum", apply("abs", c), apply("abs", d)))
    # For a divisor that is 0 or infinite, that scaling gives NaN. Any finite multiple of its direction serves instead.
    is_extreme = either(eq(size, 0), eq(size, math.inf))
    scaled = linear(ops.div)(conj(Complex(c, d)), where(is_extreme, 1, size))
    scaled = choose(is_extreme, of_parts(where(eq(size, 0), 1, apply("sign", c)), ops.neg(apply("sign", d))), scaled)
    return linear(ops.div)(mul(z, scaled), _minus(_times(c, scaled.real), _times(d, scaled.imag)))


def reciprocal(z: Complex) -> Complex:
    return div(1.0, z)


def square_abs(z: Complex) -> Node:
    return _plus(*(_product(ops.square, part) for part in z))


def absolute(z: Complex) -> Node:
    return elementary.hypot(*z)


def angle(z: Value) -> Node:
    z = as_complex(z)
    return apply("atan2", z.imag, z.real)


def _over_modulus(top: Complex, z: Complex) -> Complex:
    """`top / |z|`, and 0 where z is 0. The reciprocal of |z|, or its derivative, could leave the range."""
    size = absolute(z)
    return choose(eq(size, 0), of_parts(), linear(ops.div)(top, where(eq(size, 0), 1, size)))


def sign(z: Complex) -> Complex:
    return _over_modulus(z, z)


def exp1j(x: Node) -> Complex:
    return of_parts(_shaped_like(x, _ONE)) if _is_zero(x) else of_parts(apply("cos", x), apply("sin", x))


def exp(z: Complex) -> Complex:
    if _is_zero(z.real):
        return exp1j(z.imag)
    size = ops.exp(z.real)
    cosine, sine = exp1j(_angle_unless(eq(z.real, -math.inf), z.imag))
    return of_parts(_times(size, cosine), _scaled(size, sine))


def expm1(z: Complex) -> Complex:
    """The real part uses cos(b) - 1 = -2 sin(b / 2)^2, which does not cancel."""
    a, b = z
    versine = ops.mul(ops.square(apply("sin", ops.mul(b, 0.5))), 2)
    return of_parts(ops.sub(ops.mul(apply("expm1", a), apply("cos", b)), versine), exp(z).imag)


def log(z: Complex) -> Complex:
    return of_parts(ops.log(absolute(z)), angle(z))


def sqrt(z: Complex) -> Complex:
    """The larger part comes from a sum that cannot cancel, and the smaller is computed from the larger."""
    a, b = map(elementary.exact_float, z)
    # Negations stand in for abs, which has no slope at 0. The sign of a zero chooses the side of the cut.
    is_left, is_below = lt(a, 0), either(lt(b, 0), lt(ops.div(1, b), 0))
    large = apply("sqrt", ops.add(ops.mul(where(is_left, ops.neg(a), a), 0.5), ops.mul(elementary.hypot(a, b), 0.5)))
    small = where(elementary.isinf(b), b, ops.mul(ops.mul(b, apply("reciprocal_or_zero", large)), 0.5))
    left = (where(is_below, ops.neg(part), part) for part in (small, large))
    return choose(is_left, of_parts(*left), of_parts(large, small))


def rsqrt(z: Complex) -> Complex:
    return choose(eq(absolute(z), math.inf), 0.0, _over_modulus(conj(sqrt(z)), z))


def fixed_power(z: Complex, exponent: float, is_float: bool = False) -> Complex:
    if abs(exponent) == 0.5:
        return sqrt(z) if exponent > 0 else rsqrt(z)
    if exponent == 0:
        return of_parts(composites.fixed_power(z.real, 0, True))
    base = result = reciprocal(z) if exponent < 0 else z
    for bit in f"{int(abs(exponent)):b}"[1:]:
        result = mul(square(result), base) if bit == "1" else square(result)
    return result


def power(z: Value, w: Value) -> Complex:
    is_zero = equal(z, 0.0)
    at_zero = where(lt(0, as_complex(w).real), 0, where(equal(w, 0.0), 1, math.nan))
    return choose(is_zero, at_zero, exp(mul(w, log(choose(is_zero, 1.0, z)))))


def sinh(z: Complex) -> Complex:
    cosine, sine = exp1j(z.imag)
    return of_parts(_times(elementary.sinh(z.real), cosine), _scaled(elementary.cosh(z.real), sine))


def cosh(z: Complex) -> Complex:
    cosine, sine = exp1j(z.imag)
    return of_parts(_times(elementary.cosh(z.real), cosine), _scaled(elementary.sinh(z.real), sine))


def tanh(z: Complex) -> Complex:
    """Computed from the real tanh, since sinh and cosh overflow."""
    (cosine, sine), t = exp1j(_angle_unless(elementary.isinf(z.real), z.imag)), apply("tanh", z.real)
    top = of_parts(t, ops.mul(ops.mul(sine, cosine), ops.sub(1, ops.square(t))))
    return div(top, ops.add(ops.square(cosine), ops.square(ops.mul(t, sine))))


def sin(z: Complex) -> Complex:
    return neg(times_i(sinh(times_i(z))))


def cos(z: Complex) -> Complex:
    return cosh(times_i(z))


def tan(z: Complex) -> Complex:
    return neg(times_i(tanh(times_i(z))))


def equal(z: Value, w: Value) -> Node:
    return both(*map(eq, as_complex(z), as_complex(w)))


def not_equal(z: Value, w: Value) -> Node:
    return apply("not", equal(z, w))


def choose(condition: Node, then: Value, otherwise: Value, by: Callable[..., Node] = where) -> Complex:
    if isinstance(condition, Complex):
        raise TypeError("A complex value is neither true nor false, and has no sign. Compare its .real or its .abs().")
    return partwise(lambda a, b: by(condition, a, b))(then, otherwise)


def sqnorm(z: Complex) -> Node:
    return vector_ops.reduce(square_abs(z))


def norm(z: Complex) -> Node:
    return composites.norm(planar(z))


def normalize(z: Complex) -> Complex:
    return mul(z, apply("rsqrt", sqnorm(z)))


def sqdist(z: Value, w: Value) -> Node:
    return sqnorm(sub(z, w))
