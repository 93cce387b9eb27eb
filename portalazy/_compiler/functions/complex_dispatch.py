"""What each operation of a lazy tensor means for complex operands.

A complex formula's root is a "complex" node over its two real parts. No other node has one as an argument, and no
Program holds one: an operation takes it apart and makes a new one, and a reduction lays the parts side by side.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from portalazy._compiler.autodiff import operators
from portalazy._compiler.functions import (
    complex_math,
    composites,
    elementary,
    gather,
    products,
    statistics,
    tensor_products,
)
from portalazy._compiler.functions.complex_math import Complex, as_complex, bilinear, linear
from portalazy._compiler.ir import ops, vector_ops
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node, make
from portalazy._compiler.ir.half_types import half_type, with_float_type
from portalazy._compiler.ir.promotion import cast

Build = Callable[..., Node]
Form = Callable[..., Complex | Node]  # An operation's counterpart for complex operands.


def is_complex(node: Node) -> bool:
    return _uncast(node).op == "complex"


def _uncast(node: Node) -> Node:
    """The node under any casts. Widening a formula, as torch's default dtype of float64 does, casts its root."""
    while node.op == "cast":
        node = node.args[0]
    return node


def parts(node: Node) -> Complex:
    """The real and imaginary parts of a node, which may be real."""
    if not is_complex(node):
        return complex_math.of_parts(node)
    return Complex(*(cast(part, node.dtype, node.promotion_rank) for part in _uncast(node).args))


def complex_node(z: Complex) -> Node:
    """The "complex" node with these parts. Half types become float32, since there are no complex ones."""
    args = tuple(with_float_type(part, "float32", part.promotion_rank) if half_type([part]) else part for part in z)
    return make("complex", args, z.real.dtype, z.real.width)


def dispatch(build: Build, nodes: Sequence[Node], settings: Sequence[Hashable]) -> Node:
    """`build(*nodes, *settings)`, whether or not the nodes are complex."""
    if build in _TAKE_ANY or not any(map(is_complex, nodes)):
        return build(*nodes, *settings)
    key: Any = build
    if isinstance(build, partial) and build.func is configured:
        key, settings = build.args
    elif isinstance(build, partial) and build.func is ops.apply:
        (key,) = build.args
    if key not in _FORMS:
        name = key if isinstance(key, str) else getattr(key, "__name__", "This operation")
        raise TypeError(f"{name} does not take complex values. Apply it to z.real, z.imag or z.abs().")
    result = _FORMS[key](*(parts(node) if is_complex(node) else node for node in nodes), *settings)
    return complex_node(result) if isinstance(result, Complex) else result


def configured(build: Build, settings: tuple[Hashable, ...], *nodes: Node) -> Node:
    """`build(*nodes, *settings)`. `dispatch` looks inside a `partial` of this to find the complex form of `build`."""
    return build(*nodes, *settings)


_TAKE_ANY: set[Build] = set()


def takes_complex(build: Build) -> Build:
    """Marks a function that handles "complex" nodes itself, so that `dispatch` passes them on whole."""
    _TAKE_ANY.add(build)
    return build


@takes_complex
def real(z: Node) -> Node:
    return parts(z).real if is_complex(z) else z


@takes_complex
def imag(z: Node) -> Node:
    return parts(z).imag


@takes_complex
def conj(z: Node) -> Node:
    return complex_node(complex_math.conj(parts(z))) if is_complex(z) else z


@takes_complex
def angle(z: Node) -> Node:
    return complex_math.angle(parts(z))


@takes_complex
def from_real(z: Node) -> Node:
    return complex_node(parts(z))


@takes_complex
def times_i(z: Node) -> Node:
    return complex_node(complex_math.times_i(parts(z)))


@takes_complex
def exp1j(z: Node) -> Node:
    return complex_node(complex_math.exp(complex_math.times_i(parts(z))))


@takes_complex
def converted(z: Node, dtype: DType) -> Node:
    return complex_node(linear(elementary.converted)(parts(z), dtype))


@takes_complex
def planar(z: Node) -> Node:
    """A real vector of all the real parts, then all the imaginary ones."""
    return complex_math.planar(parts(z))


@takes_complex
def view_as_real(z: Node) -> Node:
    if not is_complex(z):
        raise TypeError("view_as_real needs complex values.")
    return complex_math.interleaved(parts(z))


def view_as_complex(x: Node) -> Node:
    return complex_node(complex_math.from_interleaved(x))


def from_parts(real: Node, imag: Node) -> Node:
    return complex_node(complex_math.of_parts(real, imag))


def _either_part(test: Build, combine: Build) -> Form:
    """The complex form of a test, which `combine`s its answers for the two parts."""
    return lambda z: combine(*map(test, z))


def _full_like(model: Complex | Node, value: Complex | Node) -> Complex:
    if not isinstance(model, Complex):
        raise TypeError("A real lazy tensor cannot be filled with a complex value. Call .real2complex() first.")
    return complex_math.of_parts(*(elementary.full_like(model.real, part) for part in as_complex(value)))


def _norm_of_order(z: Complex, order: float) -> Node:
    return complex_math.norm(z) if order == 2 else statistics.fixed_norm(complex_math.absolute(z), order)


def _product(z: Complex) -> Complex:
    """The product of a complex vector's entries, by multiplying its two halves."""
    half, is_odd = divmod(z.real.width, 2)
    if not half:
        return z
    section = partial(linear(vector_ops.extract), z)
    halves = _product(complex_math.mul(section(0, half), section(half, half)))
    return complex_math.mul(halves, section(2 * half, 1)) if is_odd else halves


_LINEAR = (
    *(composites.section, composites.padded, composites.repeated, gather.pick, statistics.mean, vector_ops.reduce),
    *(operators.grad, operators.diff, operators.jacobian, operators.divergence, operators.trace, operators.laplacian),
    products.cumsum,
)
_BILINEAR = (
    composites.matvecmult,
    composites.vecmatmult,
    composites.tensorprod,
    tensor_products.tensordot,
    tensor_products.kron,
    products.cross,
)
_FORMS: dict[str | Build, Form] = {
    **{name: getattr(complex_math, name) for name in ("add", "sub", "mul", "div", "neg", "square", "sqrt", "rsqrt")},
    **{name: getattr(complex_math, name) for name in ("exp", "expm1", "log", "sin", "cos", "tanh", "sign")},
    **{getattr(elementary, name): getattr(complex_math, name) for name in ("reciprocal", "tan", "sinh", "cosh")},
    **{getattr(composites, name): getattr(complex_math, name) for name in ("power", "fixed_power", "dot")},
    **{getattr(composites, name): getattr(complex_math, name) for name in ("sqnorm", "norm", "normalize", "sqdist")},
    **{build: linear(build) for build in _LINEAR},
    **{build: bilinear(build) for build in _BILINEAR},
    "abs": complex_math.absolute,
    "eq": complex_math.equal,
    "ne": complex_math.not_equal,
    "where": complex_math.choose,
    composites.ifelse: partial(complex_math.choose, by=composites.ifelse),
    composites.outer_difference: complex_math.partwise(composites.outer_difference),
    products.product: _product,
    vector_ops.concat: complex_math.concat,
    elementary.sign_or_nan: complex_math.sign,
    elementary.exp2: lambda z: complex_math.exp(complex_math.mul(z, math.log(2))),
    elementary.log2: lambda z: complex_math.mul(complex_math.log(z), 1 / math.log(2)),
    elementary.log10: lambda z: complex_math.mul(complex_math.log(z), 1 / math.log(10)),
    elementary.isnan: _either_part(elementary.isnan, ops.either),
    elementary.isinf: _either_part(elementary.isinf, ops.either),
    elementary.isfinite: _either_part(elementary.isfinite, ops.both),
    elementary.full_like: _full_like,
    statistics.fixed_norm: _norm_of_order,
    statistics.power_norm: lambda z, order: statistics.power_norm(complex_math.absolute(z), order),
}
