"""The operations of formula strings. As in PyKeOps, every value is a float, and a comparison gives 0 or 1."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from portalazy._compiler.autodiff import operators
from portalazy._compiler.functions import complex_math, composites, soft_dtw, splines, tensor_products
from portalazy._compiler.ir import vector_ops
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node, constant
from portalazy._compiler.ir.ops import add, apply, both, div, eq, le, lt, mul, ne, neg, square, sub


class Operation(NamedTuple):
    # A letter for each operand: f is a formula, v a variable, i an integer, n a number, and l a list of integers.
    # Capitals may be left out.
    operands: str
    build: Callable[..., Node]


def number(value: float) -> Node:
    return constant(value, DType.FLOAT32)


def _filled(x: Node, width: int) -> Node:
    if x.width not in (1, width) or width < 1:
        raise ValueError(f"A vector of length {x.width} cannot be repeated to a length of {width}.")
    return vector_ops.expand(x, width)


def _scalar_product(a: Node, b: Node) -> Node:
    return vector_ops.reduce(mul(a, b))


def _on_pairs(operands: str, build: Callable[..., Any]) -> Operation:
    """A complex operation. Its operands z, and a complex result, are real vectors of (real, imaginary) pairs."""

    def on_pairs(*given: Any) -> Node:
        pairs = zip(given, operands, strict=True)
        result = build(*(complex_math.from_interleaved(value) if kind == "z" else value for value, kind in pairs))
        return result if isinstance(result, Node) else complex_math.interleaved(result)

    return Operation(operands.replace("z", "f"), on_pairs)


def _scaled(first: Node, second: Node) -> complex_math.Complex:
    scale, z = (first, second) if first.width == 1 else (second, first)
    return complex_math.mul(complex_math.from_interleaved(z), _filled(scale, 1))


def _repeated(z: complex_math.Complex, width: int) -> complex_math.Complex:
    if width % 2:
        raise ValueError(f"Complex values are pairs of real ones, so the length cannot be {width}.")
    return complex_math.of_parts(*(_filled(part, width // 2) for part in z))


def _power(x: Node, exponent: Node) -> Node:
    if exponent.op == "constant" and composites.has_fixed_form(float(exponent.attr)):
        return composites.fixed_power(x, float(exponent.attr), True)
    return composites.power(x, exponent)


_UNARY: dict[str, Callable[..., Node]] = {
    **{name: partial(apply, name.lower()) for name in ("Abs", "Sign", "Floor", "ReLU", "Square", "Sqrt", "Rsqrt")},
    **{name: partial(apply, name.lower()) for name in ("Exp", "Log", "Sin", "Cos", "Asin", "Acos", "Atan")},
    "Minus": neg,
    "Inv": partial(div, 1),
    "Step": composites.step,
    "XLogX": composites.xlogx,
    "SinXDivX": composites.sinxdivx,
    "SqNorm2": composites.sqnorm,
    "Norm2": composites.norm,
    "Normalize": composites.normalize,
    "Sum": vector_ops.reduce,
    "Min": partial(composites.extreme, combine="minimum"),
    "Max": partial(composites.extreme, combine="maximum"),
    "ArgMin": partial(composites.extreme_position, combine="minimum"),
    "ArgMax": partial(composites.extreme_position, combine="maximum"),
    "AutoFactorize": lambda x: x,  # Equal subexpressions are always shared.
}
_BINARY: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(("Add", "+"), add),
    **dict.fromkeys(("Subtract", "-"), sub),
    **dict.fromkeys(("Mult", "*"), mul),
    **dict.fromkeys(("Divide", "/"), div),
    **dict.fromkeys(("Pow", "Powf", "**"), _power),
    **dict.fromkeys(("Scalprod", "|"), _scalar_product),
    **dict.fromkeys(("LessThan", "<"), lt),
    **dict.fromkeys(("LessOrEqual", "<="), le),
    **dict.fromkeys(("Equal", "=="), eq),
    **dict.fromkeys(("NotEqual", "!="), ne),
    ">": lambda a, b: lt(b, a),
    ">=": lambda a, b: le(b, a),
    "Atan2": partial(apply, "atan2"),
    "SqDist": composites.sqdist,
    "WeightedSqNorm": lambda weights, x: composites.weighted_sqnorm(x, weights),
    "SqNormIso": lambda scale, x: mul(scale, composites.sqnorm(x)),
    "SqNormDiag": lambda diagonal, x: _scalar_product(diagonal, square(x)),
    "SymSqNorm": lambda matrix, x: _scalar_product(matrix, composites.tensorprod(x, x)),
    "Concat": vector_ops.concat,
    "MatVecMult": composites.matvecmult,
    "VecMatMult": composites.vecmatmult,
    "TensorProd": composites.tensorprod,
    "Factorize": lambda x, shared: x,
}
OPERATIONS = {
    **{name: Operation("f", build) for name, build in _UNARY.items()},
    **{name: Operation("ff", build) for name, build in _BINARY.items()},
    "IntCst": Operation("n", number),
    "IntInv": Operation("n", lambda value: number(1 / value)),
    "RatCst": Operation("nn", lambda top, bottom: number(top / bottom)),
    "Zero": Operation("i", lambda width: _filled(number(0), width)),
    "Clamp": Operation("fff", partial(apply, "clamp")),
    "ClampInt": Operation("fff", partial(apply, "clamp")),
    "DiffClampInt": Operation("fff", lambda x, low, high: both(le(low, x), le(x, high))),
    "IfElse": Operation("fff", composites.ifelse),
    "Mod": Operation("ffF", lambda x, modulus, offset=0: composites.mod(x, modulus, offset)),
    "Round": Operation("fI", lambda x, decimals=0: composites.round_to(x, decimals)),
    "WeightedSqDist": Operation("fff", lambda weights, x, y: composites.weighted_sqdist(x, y, weights)),
    "Elem": Operation("fi", lambda x, index: composites.section(x, index, 1)),
    "ElemT": Operation("fii", lambda x, width, index: composites.padded(_filled(x, 1), index, width)),
    "Extract": Operation("fii", composites.section),
    "ExtractT": Operation("fii", composites.padded),
    "SumT": Operation("fi", _filled),
    "OneHot": Operation("fi", composites.one_hot),
    "TensorDot": Operation("ffllllL", tensor_products.tensordot),
    "Kron": Operation("ffll", tensor_products.kron),
    "BSpline": Operation("ffi", splines.bspline),
    "SoftDTW_SqDist": Operation("fff", soft_dtw.soft_dtw),
    "Grad": Operation("fvf", operators.grad),
    "Diff": Operation("fvf", operators.diff),
    "GradMatrix": Operation("fv", operators.jacobian),
    "Divergence": Operation("fv", operators.divergence),
    "Laplacian": Operation("fv", operators.laplacian),
    # Of a formula that is linear in the variable: its matrix's trace, transpose, and sum of entries.
    "TraceOperator": Operation("fv", operators.trace),
    "AdjointOperator": Operation("fvf", operators.grad),
    "SumLinOperator": Operation("fv", lambda f, x: vector_ops.reduce(operators.grad(f, x, number(1)))),
    "Real2Complex": _on_pairs("f", complex_math.as_complex),
    "Imag2Complex": _on_pairs("f", complex_math.times_i),
    "ComplexExp1j": _on_pairs("f", complex_math.exp1j),
    "ComplexReal": _on_pairs("z", lambda z: z.real),
    "ComplexImag": _on_pairs("z", lambda z: z.imag),
    "Conj": _on_pairs("z", complex_math.conj),
    "ComplexSquareAbs": _on_pairs("z", complex_math.square_abs),
    "ComplexAbs": _on_pairs("z", complex_math.absolute),
    "ComplexAngle": _on_pairs("z", complex_math.angle),
    "ComplexExp": _on_pairs("z", complex_math.exp),
    "ComplexSum": _on_pairs("z", complex_math.total),
    "ComplexSumT": _on_pairs("zi", _repeated),
    "ComplexAdd": _on_pairs("zz", complex_math.add),
    "ComplexSubtract": _on_pairs("zz", complex_math.sub),
    "ComplexMult": _on_pairs("zz", complex_math.mul),
    "ComplexDivide": _on_pairs("zz", complex_math.div),
    "ComplexRealScal": _on_pairs("ff", _scaled),
}
