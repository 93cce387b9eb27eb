"""NumPy's ufuncs on lazy tensors. `array * lazy` and the other operators arrive here too."""

from collections.abc import Callable
from typing import Any

import numpy as np

from portalazy._compiler.functions import complex_dispatch, composites, elementary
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
    "bitwise_and": "and",
    "invert": "not",
    "bitwise_or": composites.dot_or_either,  # NumPy cannot tell this function from `array | lazy`.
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
    "erf": "erf",
    "expit": "sigmoid",
    "logit": elementary.logit,
    "xlogy": elementary.xlogy,
}
_OTHERS = ("matmul", "power", "positive")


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
    if name in ("remainder", "fmod", "floor_divide"):
        return self._divide(_OPERATIONS[name], *inputs)
    return self._combine(builder(_OPERATIONS[name]), *inputs)


def _check_call(name: str, method: str, options: dict[str, Any]) -> None:
    if method != "__call__":
        raise TypeError(
            f"The ufunc method {name}.{method} is not supported on a lazy tensor. "
            "Use its own reductions, such as K.sum(axis=1) and K.max(axis=1)."
        )
    if name not in _OPERATIONS and name not in _OTHERS:
        raise TypeError(
            f"The ufunc {name} is not supported on a lazy tensor. Apply it to the arrays before they are made lazy, "
            f"or to a reduction's result, or spell it with: {', '.join(sorted([*_OPERATIONS, *_OTHERS]))}."
        )
    if options:
        raise TypeError(
            f"The ufunc {name} takes no {' or '.join(options)} argument on a lazy tensor, whose result is lazy too. "
            "Use the value that it returns, as in `a = a + lazy`, and choose types with those of the arrays."
        )
