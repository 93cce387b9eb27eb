"""A lazy tensor's entry-by-entry operations. Operands broadcast, and may be arrays, numbers or lists."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, Self, TypeVar

from portalazy._compiler.functions import complex_dispatch, composites, divisions, elementary
from portalazy._compiler.ir import ops
from portalazy._compiler.ir.graph import Node
from portalazy._frontend.inputs.scalars import plain_number, whole_number
from portalazy._frontend.symbolic import Symbolic
from portalazy._frontend.tensor.bits import Bitwise
from portalazy._runtime.call import Number

_Lazy = TypeVar("_Lazy", bound=Symbolic)
_Build = Callable[..., Node]


@cache
def builder(operation: str | _Build) -> _Build:
    """The function that builds an operation's node.

    It is always the same object, since `formula.apply` caches by it.
    """
    return partial(ops.apply, operation) if isinstance(operation, str) else operation


@cache
def configured(build: _Build, *settings: Hashable) -> _Build:
    """`build` with its settings fixed. Like `builder`, it returns the same object for the same arguments."""
    return partial(complex_dispatch.configured, build, settings)


def unary(operation: str | _Build, description: str) -> Callable[[_Lazy], _Lazy]:
    """A method for a row of the table of operations, or for a composite."""
    build = builder(operation)

    def method(self: _Lazy) -> _Lazy:
        return self._map(build)

    method.__doc__ = description
    return method


def binary(operation: str | _Build, description: str = "", reflected: bool = False) -> Callable[[_Lazy, Any], _Lazy]:
    """A method with one more operand, which comes first if `reflected`."""
    build = builder(operation)

    def method(self: _Lazy, other: Any) -> _Lazy:
        return self._combine_with(build, other, reflected)

    method.__doc__ = description
    return method


class Elementwise(Bitwise):
    __add__, __radd__ = binary("add"), binary("add", reflected=True)
    __sub__, __rsub__ = binary("sub"), binary("sub", reflected=True)
    __mul__, __rmul__ = binary("mul"), binary("mul", reflected=True)
    __truediv__ = binary("div")
    __rpow__ = binary(composites.power, reflected=True)
    __lt__, __gt__ = binary("lt"), binary("lt", reflected=True)
    __le__, __ge__ = binary("le"), binary("le", reflected=True)
    __eq__ = binary("eq")  # type: ignore[assignment]
    __ne__ = binary("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__ = unary("neg", "`-x`.")

    __abs__ = abs = unary("abs", "`|x|`.")
    sign = unary("sign", "-1, 0 or 1; 0 for NaN.")
    step = unary(composites.step, "1 where `x >= 0`, and else 0.")
    relu = unary("relu", "`max(x, 0)`.")
    floor = unary("floor", "The largest whole number that is not above `x`.")
    square = unary("square", "`x * x`.")
    sqrt = unary("sqrt", "The square root. Its derivative at 0 is 0.")
    rsqrt = unary("rsqrt", "`1 / sqrt(x)`, and 0 at 0.")
    exp = unary("exp", "`e ** x`.")
    expm1 = unary("expm1", "`exp(x) - 1`, accurate near 0.")
    log = unary("log", "The natural logarithm.")
    log1p = unary("log1p", "`log(1 + x)`, accurate near 0.")
    xlogx = unary(composites.xlogx, "`x * log(x)`, and 0 at 0.")
    sin = unary("sin", "The sine of radians.")
    cos = unary("cos", "The cosine of radians.")
    asin = unary("asin", "The inverse sine.")
    acos = unary("acos", "The inverse cosine.")
    atan = unary("atan", "The inverse tangent.")
    sinxdivx = unary(composites.sinxdivx, "`sin(x) / x`, and 1 at 0.")
    sinc = unary(composites.sinc, "`sin(pi * x) / (pi * x)`, and 1 at 0.")
    tanh = unary("tanh", "The hyperbolic tangent.")
    sigmoid = unary("sigmoid", "`1 / (1 + exp(-x))`.")
    erf = unary("erf", "The error function.")
    erfc = unary("erfc", "`1 - erf(x)`, accurate for large `x`.")
    lgamma = unary("lgamma", "The logarithm of the absolute value of the gamma function.")
    digamma = unary("digamma", "The derivative of `lgamma`.")
    atan2 = binary("atan2", "The angle of the point `(other, self)`.")
    minimum = binary("minimum", "The smaller of two values, or NaN if either is.")
    maximum = binary("maximum", "The larger of two values, or NaN if either is.")

    conj = unary(complex_dispatch.conj, "The complex conjugate.")
    angle = unary(complex_dispatch.angle, "The argument of a complex value, from -pi to pi.")
    exp1j = unary(complex_dispatch.exp1j, "`exp(1j * x)`.")
    real2complex = unary(complex_dispatch.from_real, "`x + 0j`.")
    imag2complex = unary(complex_dispatch.times_i, "`1j * x`.")

    @property
    def real(self) -> Self:
        """The real part."""
        return self._map(complex_dispatch.real)

    @property
    def imag(self) -> Self:
        """The imaginary part, which is 0 for a real formula."""
        return self._map(complex_dispatch.imag)

    def __rtruediv__(self, other: Any) -> Self:
        if type(other) is int and other == 1:  # As a number, it would cost a product for each pair.
            return self._map(elementary.reciprocal)
        return self._combine_with(builder("div"), other, True)

    def __pos__(self) -> Self:
        return self

    def power(self, other: Any) -> Self:
        """`x ** other`. Small whole exponents and 0.5 become products and roots; `0 ** -0.5` is 0."""
        exponent = other if type(other) is int else plain_number(other)
        if exponent is not None and composites.has_fixed_form(exponent):
            return self._map(composites.fixed_power, exponent, isinstance(exponent, float))
        return self._combine(composites.power, self, other)

    __pow__ = power

    def mod(self, modulus: Any, offset: Any = 0) -> Self:
        """`x` moved by a multiple of `modulus` into [offset, offset + modulus), as in a periodic box."""
        if type(offset) is int and offset == 0:
            return self.__mod__(modulus)
        return self._divide(composites.mod, self, modulus, offset)

    def __mod__(self, other: Any) -> Self:
        return self._divide("remainder", self, other)

    def __rmod__(self, other: Any) -> Self:
        return self._divide("remainder", other, self)

    def __floordiv__(self, other: Any) -> Self:
        return self._divide(elementary.floor_divide, self, other)

    def __rfloordiv__(self, other: Any) -> Self:
        return self._divide(elementary.floor_divide, other, self)

    def _divide(self, operation: str | _Build, dividend: Any, divisor: Any, *others: Any) -> Self:
        """Apply a division that raises for an integer divisor of 0.

        A Python number is checked here, since a check in the kernel makes the call wait for it.
        """
        result = self._combine(builder(operation), dividend, divisor, *others)
        if result._formula.node.dtype.is_float:
            return result
        by = self._operand(divisor)
        numbers = [plain_number(value.value) if isinstance(value, Number) else None for value in by.values]
        if None in numbers or (isinstance(divisor, Symbolic) and by.node.op != "input"):
            return self._combine(divisions.checked(builder(operation)), dividend, divisor, *others)
        if 0 in numbers:
            raise ZeroDivisionError("Integer division or modulo by zero.")
        return result

    def round(self, other: int = 0) -> Self:
        """`x` rounded to `other` decimal places. Halves go to the even neighbour."""
        return self._map(composites.round_to, whole_number(other, "The number of decimals"))

    def clamp(self, other1: Any = None, other2: Any = None) -> Self:
        """`x` limited to [other1, other2]. None leaves that side open."""
        if other1 is None and other2 is None:
            raise ValueError("clamp needs a lower bound, an upper bound or both.")
        if other1 is None:
            return self._combine(composites.at_most, self, other2)
        if other2 is None:
            return self._combine(composites.at_least, self, other1)
        return self._combine(builder("clamp"), self, other1, other2)

    def ifelse(self, other1: Any, other2: Any) -> Self:
        """`other1` where `x >= 0`, and else `other2`. On a condition: `other1` where it holds."""
        return self._combine(composites.ifelse, self, other1, other2)
