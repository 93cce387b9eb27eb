"""NumPy's ufuncs on lazy tensors. `array * lazy` and the other operators arrive here too."""

from collections.abc import Callable
from typing import Any

import numpy as np

from portalazy._compiler.functions import activations, bitwise, complex_dispatch, elementary, special
from portalazy._compiler.ir.graph import Node
from portalazy._frontend.tensor.elementwise import builder
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy

_OPERATIONS: dict[str, str | Callable[..., Node]] = {
    **{name: name for name in ("add", "square", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh")},
    **{name: name for name in ("minimum", "maximum", "floor", "rint")},
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "fabs": "abs",
    "arcsin": "asin",
    "arccos": "acos",
    "arctan": "atan",
    "arctan2": "atan2",
    "less": "lt",
    "less_equal": "le",
    "equal": "eq",
    "not_equal": "ne",
    "greater": elementary.greater,
    "greater_equal": elementary.greater_equal,
    "logical_not": elementary.logical_not,
    "logical_and": elementary.logical_and,
    "logical_or": elementary.logical_or,
    "logical_xor": elementary.logical_xor,
    "isnan": elementary.isnan,
    "isinf": elementary.isinf,
    "isfinite": elementary.isfinite,
    "sign": elementary.sign_or_nan,
    "fmin": elementary.fmin,
    "fmax": elementary.fmax,
    "ceil": elementary.ceil,
    "trunc": elementary.trunc,
    "remainder": "remainder",
    "fmod": elementary.fmod,
    "floor_divide": elementary.floor_divide,
    "reciprocal": elementary.reciprocal,
    "conjugate": complex_dispatch.conj,
    "hypot": elementary.hypot,
    "exp2": elementary.exp2,
    "log2": elementary.log2,
    "log10": elementary.log10,
    "logaddexp": elementary.logaddexp,
    "tan": elementary.tan,
    "sinh": elementary.sinh,
    "cosh": elementary.cosh,
    "arcsinh": elementary.asinh,
    "arccosh": elementary.acosh,
    "arctanh": elementary.atanh,
    "deg2rad": elementary.radians,
    "radians": elementary.radians,
    "rad2deg": elementary.degrees,
    "degrees": elementary.degrees,
    # SciPy's are ufuncs too.
    **{name: name for name in ("erf", "erfc", "erfcx", "ndtr", "log_ndtr")},
    **{name: f"bessel_{name}" for name in ("i0", "i1", "i0e", "i1e", "j0", "j1", "y0", "y1", "k0", "k1", "k0e", "k1e")},
    "gammaln": "lgamma",
    "psi": "digamma",
    "log_expit": activations.log_sigmoid,
    "xlog1py": special.xlog1py,
    "entr": special.entr,
    "expit": "sigmoid",
    "logit": elementary.logit,
    "xlogy": elementary.xlogy,
}
_BITWISE: dict[str, Callable[..., Node]] = {
    **{name: getattr(bitwise, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_count")},
    "invert": bitwise.bitwise_not,
    "left_shift": bitwise.shift_left,
    "right_shift": bitwise.shift_right,
}
SUPPORTED = {*_OPERATIONS, *_BITWISE, "matmul", "power", "positive"}


def apply_ufunc(self: Lazy, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """NumPy's protocol: a ufunc applies to each entry of the vector axis."""
    name = ufunc.__name__
    _check_call(name, method, options)
    if self._library.array_type is not np.ndarray:
        # NumPy's scalars arrive at comparisons as arrays.
        inputs = tuple(value[()] if isinstance(value, np.ndarray) and not value.ndim else value for value in inputs)
    first, *others = inputs
    if name == "matmul":
        return first @ others[0] if isinstance(first, Lazy) else self.__rmatmul__(first)
    if name in ("power", "positive"):
        base = self._of(self._operand(first))
        return base.power(*others) if others else base
    if name == "bitwise_or" and not isinstance(first, Lazy):
        return self._bar(first, True)  # NumPy cannot tell this function from `array | lazy`.
    if name in _BITWISE:
        return self._bitwise(_BITWISE[name], *inputs)
    if name in ("remainder", "fmod", "floor_divide"):
        return self._divide(_OPERATIONS[name], *inputs)
    return self._combine(builder(_OPERATIONS[name]), *inputs)


def _check_call(name: str, method: str, options: dict[str, Any]) -> None:
    if method != "__call__":
        raise TypeError(
            f"The ufunc method {name}.{method} is not supported on a lazy tensor. "
            "Use its own reductions, such as K.sum(axis=1) and K.max(axis=1)."
        )
    if name not in SUPPORTED:
        raise TypeError(
            f"The ufunc {name} is not supported on a lazy tensor. Apply it to the arrays before they are made lazy, "
            f"or to a reduction's result, or spell it with: {', '.join(sorted(SUPPORTED))}."
        )
    if options:
        raise TypeError(
            f"The ufunc {name} takes no {' or '.join(options)} argument on a lazy tensor, whose result is lazy too. "
            "Use the value that it returns, as in `a = a + lazy`, and choose types with those of the arrays."
        )
