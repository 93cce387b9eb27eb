"""A record for each operation. To add one, add a line here: neighbouring records share a kernel."""

import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from portalazy.conformance.records import Formula, Input

row = partial(Input, "row")
column = partial(Input, "column")
parameter = partial(Input, "parameter")


def unary(
    name: str,
    lazy: Callable[[Any], Any] | None = None,
    dense: Callable[[Tensor], Tensor] | None = None,
    low: float = -4,
    high: float = 4,
    coarse: bool = False,
) -> Formula:
    """A function of `x_i + y_j`, which lies between `low` and `high`. By default, the method called `name`."""
    function = lazy or operator.methodcaller(name)
    reference = dense or function
    inputs = row(low / 2, high / 2, coarse=coarse), column(low / 2, high / 2, coarse=coarse)
    return Formula(name, inputs, lambda x, y: function(x + y), lambda x, y: reference(x + y))


def _zero_at_zero(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The inner `where` keeps infinities out of the derivatives, which are then 0 at 0 too."""
    return torch.where(x == 0, 0, function(torch.where(x == 0, 1, x)))


_sqrt = partial(_zero_at_zero, torch.sqrt)
_rsqrt = partial(_zero_at_zero, torch.rsqrt)


def _sinxdivx(x: Tensor) -> Tensor:
    """A series near 0, where the quotient's derivatives cancel even in float64."""
    near = x.abs() < 0.5
    small, large = torch.where(near, x, 0), torch.where(near, 1, x)
    series = torch.ones_like(x)
    for k in range(16, 0, -2):
        series = 1 - series * small * small / (k * (k + 1))
    return torch.where(near, series, large.sin() / large)


def _power(x: Tensor, y: Tensor) -> Tensor:
    """Torch masks the derivative of `x ** y` where y is 0, which loses the mixed second derivative, 1 / x."""
    smooth = (x > 0) & x.isfinite() & y.isfinite()
    return torch.where(smooth, (y * x.log()).exp(), x.detach() ** y.detach())


def _lgamma(x: Tensor) -> Tensor:
    """The same function, with its second derivative taken further out, where torch's series is accurate."""
    is_regular = (x > 0) & x.isfinite()
    regular = torch.where(is_regular, x, 1)
    shifted = (regular + 40).lgamma() - sum((regular + k).log() for k in range(40))
    return torch.where(is_regular, shifted, x.detach().lgamma())


def _digamma(x: Tensor) -> Tensor:
    """The same function, with its derivatives taken far out, where torch's series is accurate."""
    is_regular = (x > 0) & x.isfinite()
    regular = torch.where(is_regular, x, 1)
    shifted = (regular + 100).digamma() - sum(1 / (regular + k) for k in range(100))
    return torch.where(is_regular, shifted, x.detach().digamma())


def clamp(x: Tensor, low: Tensor | float = -math.inf, high: Tensor | float = math.inf) -> Tensor:
    """On a bound, the whole gradient goes to `x`. torch's own choice there depends on its release."""
    lower, upper = (torch.as_tensor(bound, dtype=x.dtype) for bound in (low, high))
    raised = torch.where((x < lower) | lower.isnan(), lower, x)
    return torch.where((raised > upper) | upper.isnan(), upper, raised)


def dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, keepdim=True)


def sqdist(x: Tensor, y: Tensor) -> Tensor:
    return dot(x - y, x - y)


def matvec(matrix: Tensor, vector: Tensor) -> Tensor:
    return (torch.unflatten(matrix, -1, (-1, vector.shape[-1])) * vector[..., None, :]).sum(-1)


def vecmat(vector: Tensor, matrix: Tensor) -> Tensor:
    return (vector[..., :, None] * torch.unflatten(matrix, -1, (vector.shape[-1], -1))).sum(-2)


def outer(x: Tensor, y: Tensor) -> Tensor:
    return (x[..., :, None] * y[..., None, :]).flatten(-2)


def _einsum(equation: str, x: Tensor, x_shape: tuple[int, ...], y: Tensor, y_shape: tuple[int, ...]) -> Tensor:
    left, right, result = equation.replace("->", ",").split(",")
    tensors = torch.unflatten(x, -1, x_shape), torch.unflatten(y, -1, y_shape)
    return torch.einsum(f"...{left},...{right}->...{result}", *tensors).flatten(-len(result))


def side_by_side(*parts: Tensor) -> Tensor:
    shape = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return torch.cat([part.expand(*shape, part.shape[-1]) for part in parts], -1)


def _one_hot(labels: Tensor, count: int) -> Tensor:
    return (labels.round() == torch.arange(count)).double()


def _soft_dtw_of_pairs(x: Tensor, y: Tensor) -> Tensor:
    """Every path has both corners, and at most one of the two other cells."""
    return sqdist(x, y) - (-((x - y.flip(-1)) ** 2)).exp().sum(-1, keepdim=True).log1p()


def _derivatives(x: Any, y: Any) -> Any:
    f = (x * y).sin().factorize(x * y).auto_factorize()
    scalars = f.divergence(x), f.sum(-1).laplacian(y), (x * y).trace_operator(x)
    return f.grad(x, y).concat(f.diff(y, x) + f.sum(-1).grad_matrix(x)).concat(sum(scalars))


def _derivatives_by_hand(x: Tensor, y: Tensor) -> Tensor:
    cosine = (x * y).cos()
    scalars = y * cosine - x * x * (x * y).sin() + y
    return side_by_side(y * y * cosine, (x * x + y) * cosine, scalars.sum(-1, keepdim=True))


XY = row(), column()
COARSE = row(coarse=True), column(coarse=True)
POSITIVE = row(0.5, 3), column(0.5, 3)
XY2 = row(width=2), column(width=2)
XY3 = row(width=3), column(width=3)
# Few values, so that equal pairs are common.
LEVELS = row(-0.02, 0.02, coarse=True), column(-0.02, 0.02, coarse=True)

ARITHMETIC = (
    Formula("add", XY, lambda x, y: x + y),
    Formula("subtract", XY, lambda x, y: x - y),
    Formula("multiply", (*XY, parameter()), lambda x, y, p: x * y * p),
    Formula("divide", (row(), column(0.5, 3)), lambda x, y: x / y),
    Formula("remainder", (row(-4, 4, coarse=True), column(0.5, 3, coarse=True)), lambda x, y: x % y),
    Formula("remainder, negative", (row(-4, 4, coarse=True), column(-3, -0.5, coarse=True)), lambda x, y: x % y),
    Formula("power, lazy", (row(0.5, 3), column()), lambda x, y: x**y, _power),
    Formula("scalar on the right", XY, lambda x, y: ((x + 0.75) * 1.5 - 2) / 3 * y),
    Formula("scalar on the left", POSITIVE, lambda x, y: (0.1 + 2 * x) * (7 - y) + 3 / (x + y)),
    unary(
        "scalar remainder",
        lambda x: 5.5 % x + x % 0.75,
        lambda x: torch.tensor(5.5) % x + x % 0.75,
        low=1,
        high=6,
        coarse=True,
    ),
    unary("scalar base", lambda x: 1.5**x),
    Formula("scalar 0 and 1", XY, lambda x, y: (x * 0 + 1 * y) / 1 + (0 - x)),
    unary("unary minus and plus", lambda x: -x * +x),
    unary("abs", lambda x: x.abs() + abs(x - 1)),
    unary("square"),
    unary("power 3", lambda x: x.power(3), lambda x: x**3),
    unary("power -2", lambda x: x**-2, low=-6, high=-0.5),
    unary("power 0", lambda x: x**0),
    unary("power 1.5", lambda x: x**1.5, low=0.5, high=6),
    unary("power 0.5", lambda x: x**0.5, _sqrt, low=0),
    unary("power -0.5", lambda x: x**-0.5, _rsqrt, low=0.25),
    unary("sqrt", dense=_sqrt, low=0),
    unary("rsqrt", dense=_rsqrt, low=0.25),
    Formula("rows alone", (row(), parameter()), lambda x, p: (x * p).square()),
    Formula("columns alone", (column(), parameter()), lambda y, p: (y + p).square()),
    Formula("parameters alone", (parameter(), parameter()), lambda p, q: p * p * q),
)

TRANSCENDENTAL = (
    unary("exp"),
    unary("expm1", low=-2, high=2),
    unary("log", low=0.125, high=8),
    unary("log1p", low=-0.75),
    unary("xlogx", dense=partial(_zero_at_zero, lambda x: x * x.log()), low=0.125),
    unary("sin"),
    unary("cos"),
    unary("sin, many turns", lambda x: x.sin(), low=-2000, high=2000, coarse=True),
    unary("asin", low=-0.9, high=0.9),
    unary("acos", low=-0.9, high=0.9),
    unary("atan"),
    Formula("atan2, left", (row(), column(-2, -0.5)), lambda y, x: y.atan2(x)),
    Formula("atan2, above", (row(0.5, 2), column()), lambda y, x: y.atan2(x)),
    unary("sinxdivx", dense=_sinxdivx),
    unary("sinc", dense=lambda x: _sinxdivx(math.pi * x), low=-2, high=2),
    unary("tanh", low=-2, high=2),
    unary("erf", low=-2, high=2),
    unary("sigmoid"),
)

SPECIAL = (
    unary("erfc", low=-2, high=2),
    unary("lgamma", dense=_lgamma, low=0.25, high=12),
    unary("digamma", dense=_digamma, low=0.25, high=12),
)

PIECEWISE = (
    unary("sign"),
    unary("step", dense=lambda x: (x >= 0).double()),
    unary("relu"),
    unary("floor"),
    unary("round", coarse=True),
    unary("round to 2 decimals", lambda x: x.round(2), lambda x: x.round(decimals=2), coarse=True),
    unary("clamp to integers", lambda x: x.clamp(-1, 2), lambda x: clamp(x, -1, 2)),
    unary("clamp to floats", lambda x: x.clamp(-0.75, 1.0), lambda x: clamp(x, -0.75, 1.0)),
    Formula(
        "clamp, lazy",
        (row(), column(-2, -0.5), parameter(0.5, 2)),
        lambda x, low, high: x.clamp(low, high),
        clamp,
    ),
    Formula("minimum", XY, lambda x, y: x.minimum(y)),
    Formula("maximum", XY, lambda x, y: x.maximum(y)),
    Formula(
        "ifelse",
        (*XY, parameter()),
        lambda x, y, p: (x - y).ifelse(x * y, p),
        lambda x, y, p: torch.where(x - y >= 0, x * y, p),
    ),
    Formula(
        "mod",
        (row(-4, 4, coarse=True), column(0.5, 3, coarse=True, special=False), parameter(coarse=True, special=False)),
        lambda x, modulus, offset: x.mod(modulus, offset),
        lambda x, modulus, offset: offset + (x - offset) % modulus,
    ),
    unary("mod, no offset", lambda x: x.mod(1.5), lambda x: x % 1.5, coarse=True),
    Formula("condition as a factor", XY, lambda x, y: (x < y) * x),
    Formula("1 - condition", XY, lambda x, y: (1 - (x < y)) * y, lambda x, y: (x < y).logical_not() * y),
)

VECTOR = (
    Formula("dot", XY3, lambda x, y: x | y, dot),
    Formula("scalar times vector", (row(), column(width=2), parameter(width=2)), lambda x, y, p: x * y + p),
    Formula("sum of a vector", XY3, lambda x, y: ((x - y) ** 2).sum(-1), sqdist),
    Formula("sqdist", XY2, lambda x, y: x.sqdist(y), sqdist),
    Formula("sqnorm2", XY2, lambda x, y: (x - y).sqnorm2(), sqdist),
    Formula("norm2", XY2, lambda x, y: (x - y).norm2(), lambda x, y: _sqrt(sqdist(x, y))),
    Formula("norm", XY3, lambda x, y: (x - y).norm(-1), lambda x, y: _sqrt(sqdist(x, y))),
    Formula("normalize", XY2, lambda x, y: (x - y).normalize(), lambda x, y: (x - y) * _rsqrt(sqdist(x, y))),
    Formula(
        "weightedsqnorm, scalar",
        (*XY2, parameter(0.5, 2, special=False)),
        lambda x, y, w: (x - y).weightedsqnorm(w),
        lambda x, y, w: w * sqdist(x, y),
    ),
    Formula(
        "weightedsqdist, diagonal",
        (*XY2, column(0.5, 2, width=2, special=False)),
        lambda x, y, w: x.weightedsqdist(y, w),
        lambda x, y, w: dot(w, (x - y) ** 2),
    ),
    # With infinite terms of both signs, the order in which a quadratic form is summed decides its value.
    Formula(
        "weightedsqdist, matrix",
        (row(width=2, special=False), column(width=2, special=False), row(0.5, 2, width=4, special=False)),
        lambda x, y, w: x.weightedsqdist(y, w),
        lambda x, y, w: dot(w, outer(x - y, x - y)),
    ),
    Formula("index", XY3, lambda x, y: (x * y)[1] + x.elem(2), lambda x, y: (x * y)[..., 1:2] + x[..., 2:]),
    Formula("slice", XY3, lambda x, y: x[1:3] * y.extract(0, 2), lambda x, y: x[..., 1:3] * y[..., :2]),
    Formula("concat", (row(), column(width=2)), lambda x, y: x.concat(x * y), lambda x, y: side_by_side(x, x * y)),
    Formula("cat", XY, lambda x, y: type(x).cat((y, x), -1), lambda x, y: side_by_side(y, x)),
    Formula(
        "concatenate", XY, lambda x, y: type(x).concatenate((x, y, x * y), -1), lambda x, y: side_by_side(x, y, x * y)
    ),
    Formula(
        "one_hot",
        (row(-1, 2, coarse=True), column(-1, 2, coarse=True)),
        lambda x, y: (x + y).one_hot(3),
        lambda x, y: _one_hot(x + y, 3),
    ),
    Formula("matvecmult", (row(width=6), column(width=3)), lambda m, v: m.matvecmult(v), matvec),
    Formula(
        "vecmatmult",
        (*XY3, parameter(width=6)),
        lambda x, y, m: (x - y).vecmatmult(m),
        lambda x, y, m: vecmat(x - y, m),
    ),
    Formula("tensorprod", (row(width=2), column(width=3)), lambda x, y: x.tensorprod(y), outer),
    Formula(
        "keops_kron",
        (row(width=2), column(width=2)),
        lambda x, y: x.keops_kron(y, [1, 2], [2, 1]),
        lambda x, y: outer(y, x),
    ),
    Formula(
        "keops_tensordot",
        (row(width=8, special=False), column(width=2, special=False)),
        lambda x, y: x.keops_tensordot(y, (2, 2, 2), (2,), (1,), (0,), (1, 0)),
        lambda x, y: _einsum("abc,b->ca", x, (2, 2, 2), y, (2,)),
    ),
    Formula(
        "difference_matrix",
        XY2,
        lambda x, y: x.difference_matrix(y),
        lambda x, y: (x[..., :, None] - y[..., None, :]).flatten(-2),
    ),
    unary(
        "elemT, extractT and sumT",
        lambda x: x.elemT(3, 2) + x.sumT(2).extractT(0, 3).square(),
        lambda x: side_by_side(x * x, x * x, x),
    ),
    Formula(
        "bspline",
        (row(-1, 2, special=False), column(-1, 1, special=False)),
        lambda x, y: (y + [-1.0, 0.0, 1.0]).bspline(x, 1),  # noqa: RUF005 (no list is joined)
        lambda x, y: torch.where(x < y, (x - y + 1) * (x >= y - 1), (y + 1 - x) * (x < y + 1)),
    ),
    Formula(
        "softdtw_sqdist",
        (row(-1, 1, 2, special=False), column(-1, 1, 2, special=False)),
        lambda x, y: x.softdtw_sqdist(y, 1.0),
        _soft_dtw_of_pairs,
    ),
    Formula(
        "complex numbers",
        (row(0.5, 1.5, special=False), column(-1, 1, special=False)),
        lambda x, y: ((x.real2complex() + y.imag2complex()).conj() / y.exp1j()).angle(),
        lambda x, y: -(y.atan2(x) + y),
    ),
    Formula(
        "symbolic derivatives",
        (row(width=2, special=False), column(width=2, special=False)),
        _derivatives,
        _derivatives_by_hand,
    ),
    Formula("cross", XY3, lambda x, y: x.cross(y), lambda x, y: torch.linalg.cross(x, y)),
    Formula("cumsum", XY3, lambda x, y: (x * y).cumsum(-1)),
    Formula(
        "cumprod",
        (row(width=3, special=False), column(width=3, special=False)),
        lambda x, y: (x + y).cumprod(-1),
        lambda x, y: side_by_side(*itertools.accumulate((x + y).split(1, -1), operator.mul)),
    ),
    Formula("min of a vector", XY3, lambda x, y: (x + y).min(-1), lambda x, y: (x + y).min(-1, keepdim=True).values),
    Formula("max of a vector", XY3, lambda x, y: (x + y).max(-1), lambda x, y: (x + y).max(-1, keepdim=True).values),
)

CONDITIONS = (
    *(
        Formula(name, LEVELS, getattr(operator, name), dtype="bool")  # The two classes spell these alike.
        for name in ("lt", "le", "gt", "ge", "eq", "ne")
    ),
    Formula("comparison with a scalar", COARSE, lambda x, y: x + y >= 1, dtype="bool"),
    Formula("and", XY, lambda x, y: (x < y) & (y > 0), dtype="bool"),
    Formula("or", XY, lambda x, y: (x < y) | (y > 0), dtype="bool"),
    Formula("logic with a Python bool", XY, lambda x, y: (True & (x < y)) | (False | (y > 0)), dtype="bool"),
    Formula("not", XY, lambda x, y: ~(x < y), dtype="bool"),
    Formula("stored conditions", (row(dtype="bool"), column(dtype="bool")), lambda a, b: a & ~b, dtype="bool"),
    Formula(
        "comparison beyond 2^53",
        (row(2**60, 2**60 + 3, dtype="int64"), column(2**60, 2**60 + 3, dtype="int64")),
        operator.lt,
        dtype="bool",
    ),
)

SMALL = row(-9, 9, dtype="int32"), column(-9, 9, dtype="int64")

INTEGERS = tuple(
    Formula(name, inputs, lazy, dense, dtype="int64")
    for name, inputs, lazy, dense in (
        ("integer arithmetic", SMALL, lambda a, b: 3 * a * b - a + -b + 1, None),
        ("integer abs and sign", SMALL, lambda a, b: abs(a - b) + (a + b).sign(), None),
        ("integer power", SMALL, lambda a, b: (a - b) ** 3, None),
        ("integer clamp", SMALL, lambda a, b: (a + b).clamp(-3, 4) + a.minimum(b) * a.maximum(b), None),
        ("integer dot", (row(-9, 9, 2, "int16"), column(-9, 9, 2, "int8")), lambda a, b: a | b, dot),
        ("integer remainder", (SMALL[0], column(1, 7, dtype="int32")), lambda a, b: a % b + 2 * (a % -b), None),
        ("integer floor division", (SMALL[0], column(1, 7, dtype="int32")), lambda a, b: a // b + 50 // -b, None),
        ("int8 does not wrap", (row(-128, 127, dtype="int8"), column(0, 255, dtype="uint8")), operator.mul, None),
        ("int32 does not wrap", (row(0, 2**31 - 1, dtype="int32"), column(0, 999, dtype="int32")), operator.mul, None),
        ("condition + condition", XY, lambda x, y: (x < y) + (x > 0), lambda x, y: (x < y).long() + (x > 0).long()),
        ("argmin of a vector", XY3, lambda x, y: (x + y).argmin(-1), lambda x, y: (x + y).argmin(-1, keepdim=True)),
        ("argmax of a vector", XY3, lambda x, y: (x + y).argmax(-1), lambda x, y: (x + y).argmax(-1, keepdim=True)),
    )
)

BYTES = row(0, 255, 2, "uint8"), column(0, 255, 2, "uint8")
WORDS = row(-(2**62), 2**62, dtype="int64"), column(-(2**31), 2**31 - 1, dtype="int32")


def _ones(x: Tensor) -> Tensor:
    return (x.abs()[..., None] >> torch.arange(63) & 1).sum(-1)


BITS = tuple(
    Formula(name, inputs, lazy, dense, dtype="int64")
    for name, inputs, lazy, dense in (
        ("bit by bit", WORDS, lambda a, b: ((a & b) | (5 ^ ~a)) >> 30 ^ (9 | (12 & b)), None),
        ("bytes wrap", BYTES, lambda a, b: (~a << 3).bitwise_or(b), lambda a, b: (~a << 3) & 255 | b),
        (
            "shifts by any count",
            (SMALL[0], column(-2, 70, dtype="int64")),
            lambda a, n: ((a << n) >> n ^ (1 << n) >> 40) + (-99999 >> n),
            None,
        ),
        ("bitwise_count", WORDS, lambda a, b: (a ^ b).bitwise_count(), lambda a, b: _ones(a ^ b)),
    )
)

MIXED = (
    Formula("real * integer", (row(), column(-9, 9, dtype="int64")), lambda x, n: x * n),
    Formula("real * bool", (row(dtype="bool"), column()), lambda keep, y: keep * y.square()),
    Formula("real / integer", (row(), column(1, 200, dtype="uint8")), lambda x, n: x / n),
    Formula("real ** integer", (row(-3, -0.5), column(0, 3, dtype="int32")), lambda x, n: x**n),
    Formula(
        "one_hot of integers",
        (row(), column(-1, 3, dtype="int64")),
        lambda x, n: x * n.one_hot(3),
        lambda x, n: x * _one_hot(n, 3),
    ),
    Formula(
        "integer / integer",
        (SMALL[0], column(1, 9, dtype="int64")),
        operator.truediv,
        lambda a, b: a.double() / b,
        "float32",
    ),
    Formula("integer * float", SMALL, lambda a, b: (a + b) * 0.3, lambda a, b: (a + b).double() * 0.3, "float32"),
    Formula("cos of integers", SMALL, lambda a, b: (a + b).cos(), lambda a, b: (a + b).double().cos(), "float32"),
    Formula(
        "float32 * float64",
        (row(dtype="float32"), column(dtype="float64")),
        lambda x, y: (x * y).sin(),
        dtype="float64",
    ),
    Formula(
        "float64 + float32 + integer",
        (row(dtype="float64"), column(dtype="float32"), column(-9, 9, dtype="int16")),
        lambda x, y, n: (x + y + n).square(),
        dtype="float64",
    ),
)

OPERATIONS = ARITHMETIC + TRANSCENDENTAL + SPECIAL + PIECEWISE + VECTOR + CONDITIONS + INTEGERS + BITS + MIXED
