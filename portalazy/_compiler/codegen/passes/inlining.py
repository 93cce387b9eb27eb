"""Chooses the math functions that are not inlined, because so many copies of them would compile slowly."""

from portalazy._compiler.codegen.tree.expr import Callee, MathFunction
from portalazy._compiler.codegen.tree.statements import Body, references_in

_MOST_INLINED_CALLS = 160
_LONG_FUNCTIONS = frozenset(
    {"sin", "cos", "asin", "acos", "atan", "atan2", "expm1", "tanh", "erf", "fmod", "pow"}
    | {"log", "log1p", "log_estimate", "log_of_rounded", "log_flushed"}
    | {"erfc", "erfcx", "ndtr", "log_ndtr", "lgamma", "digamma", "zeta"}
    | {f"bessel_{name}" for name in ("i0", "i1", "iv", "i0e", "i1e", "ive", "j0", "j1", "jv", "y0", "y1")}
    | {f"bessel_{name}" for name in ("k0", "k1", "k0e", "k1e")}
)


def not_inlined(body: Body) -> frozenset[MathFunction]:
    called = (part.math for part in references_in(body) if isinstance(part, Callee))
    calls = [function for function in called if function and function.name in _LONG_FUNCTIONS]
    return frozenset(calls if len(calls) > _MOST_INLINED_CALLS else ())
