"""The methods of `torch.Tensor` that a lazy tensor has beside PyKeOps's, such as `K.cosh()` and `h.softmax(-1)`.

Each is made from its handler in `METHODS`. Type checkers cannot follow that, so they read the declarations below, and
a test keeps the two alike.
"""

from __future__ import annotations

import inspect

# In the class below, the plain names are methods.
from builtins import bool as _Bool
from builtins import float as _Float
from builtins import int as _Int
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import torch

from portalazy._frontend.signatures import AnyAxis, SeveralAxes
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor
from portalazy.torch._functions.dispatch import call
from portalazy.torch._functions.registry import METHODS


class TensorMethods(GenericLazyTensor[torch.Tensor]):
    if TYPE_CHECKING:

        def _unary(self) -> Self: ...

        absolute = absolute_ = abs_ = neg = neg_ = negative = negative_ = sign_ = sgn = sgn_ = _unary
        square_ = sqrt_ = rsqrt_ = reciprocal = reciprocal_ = _unary
        exp_ = exp2 = exp2_ = expm1_ = log_ = log2 = log2_ = log10 = log10_ = log1p_ = _unary
        sigmoid_ = erf_ = relu_ = sinc_ = deg2rad = deg2rad_ = rad2deg = rad2deg_ = _unary
        erfc_ = lgamma_ = digamma_ = i0 = i0_ = _unary
        sin_ = cos_ = tan = tan_ = sinh = sinh_ = cosh = cosh_ = tanh_ = _unary
        asin_ = acos_ = atan_ = arcsin = arcsin_ = arccos = arccos_ = arctan = arctan_ = _unary
        asinh = asinh_ = acosh = acosh_ = atanh = atanh_ = _unary
        arcsinh = arcsinh_ = arccosh = arccosh_ = arctanh = arctanh_ = _unary
        floor_ = ceil = ceil_ = trunc = trunc_ = fix = fix_ = frac = frac_ = _unary
        isnan = isinf = isfinite = logical_not = logical_not_ = bitwise_not = bitwise_not_ = _unary
        conj_physical = conj_physical_ = resolve_conj = clone = detach = contiguous = _unary
        half = bfloat16 = float = double = cfloat = cdouble = int = long = bool = _unary

        def _binary(self, other: Any) -> Self: ...

        mul = mul_ = multiply = multiply_ = true_divide = true_divide_ = _binary
        floor_divide = floor_divide_ = remainder = remainder_ = fmod = fmod_ = _binary
        atan2_ = arctan2 = arctan2_ = fmin = fmax = hypot = hypot_ = logaddexp = xlogy = xlogy_ = _binary
        lt = lt_ = less = less_ = le = le_ = less_equal = less_equal_ = eq = eq_ = _binary
        gt = gt_ = greater = greater_ = ge = ge_ = greater_equal = greater_equal_ = _binary
        ne = ne_ = not_equal = not_equal_ = _binary
        logical_and = logical_and_ = logical_or = logical_or_ = logical_xor = logical_xor_ = _binary
        bitwise_and = bitwise_and_ = bitwise_or_ = bitwise_xor = bitwise_xor_ = _binary
        bitwise_left_shift = bitwise_left_shift_ = bitwise_right_shift = bitwise_right_shift_ = _binary

        def add(self, other: Any, *, alpha: Any = 1) -> Self: ...
        def addcmul(self, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Self: ...
        def div(self, other: Any, *, rounding_mode: str | None = None) -> Self: ...
        def pow(self, exponent: Any) -> Self: ...
        def round_(self, *, decimals: _Int = 0) -> Self: ...
        def clip(self, min: Any = None, max: Any = None) -> Self: ...
        def clamp_min(self, min: Any) -> Self: ...
        def clamp_max(self, max: Any) -> Self: ...
        def logit(self, eps: _Float | None = None) -> Self: ...
        def mvlgamma(self, p: _Int) -> Self: ...
        def polygamma(self, n: _Int) -> Self: ...
        def lerp(self, end: Any, weight: Any) -> Self: ...
        def masked_fill(self, mask: Any, value: Any) -> Self: ...
        def where(self, condition: Any, other: Any) -> Self: ...
        def prelu(self, weight: torch.Tensor) -> Self: ...
        def hardshrink(self, lambd: _Float = 0.5) -> Self: ...
        def nan_to_num(
            self, nan: _Float | None = 0.0, posinf: _Float | None = None, neginf: _Float | None = None
        ) -> Self: ...

        add_ = sub = sub_ = subtract = subtract_ = add
        addcmul_ = addcdiv = addcdiv_ = addcmul
        div_ = divide = divide_ = div
        clip_ = clamp_ = clip
        pow_ = pow
        clamp_min_ = clamp_min
        clamp_max_ = clamp_max
        logit_ = logit
        mvlgamma_ = mvlgamma
        lerp_ = lerp
        masked_fill_ = masked_fill
        nan_to_num_ = nan_to_num

        @overload
        def all(self, dim: _Int | Sequence[_Int], keepdim: _Bool = False) -> Self: ...
        @overload
        def all(self) -> torch.Tensor: ...
        def all(self, dim: Any = None, keepdim: _Bool = False) -> Any: ...
        def _along_vector(self, dim: _Int) -> Self: ...
        def var(
            self,
            dim: _Int | Sequence[_Int],
            unbiased: _Bool | None = None,
            keepdim: _Bool = False,
            *,
            correction: _Float | None = None,
        ) -> Self: ...
        def split(self, split_size: _Int | Sequence[_Int], dim: _Int) -> tuple[Self, ...]: ...
        def chunk(self, chunks: _Int, dim: _Int) -> tuple[Self, ...]: ...
        def unbind(self, dim: _Int) -> tuple[Self, ...]: ...

        any = all
        softmax = log_softmax = squeeze = squeeze_ = unsqueeze = unsqueeze_ = cumsum_ = cumprod_ = _along_vector
        std = var

        @overload
        def amin(self, dim: Literal[-1], keepdim: _Bool = False) -> Self: ...
        @overload
        def amin(self, dim: SeveralAxes | None = None, keepdim: _Bool = False) -> torch.Tensor: ...
        @overload
        def amin(self, dim: AnyAxis, keepdim: _Bool = False) -> Any: ...
        def amin(self, dim: AnyAxis = None, keepdim: _Bool = False) -> Any: ...

        amax = amin

        def histc(self, bins: _Int = 100, min: _Float = 0, max: _Float = 0) -> torch.Tensor: ...
        def matmul(self, other: Any) -> Any: ...  # A tensor for a scalar formula, and lazy for a vector one.
        def argwhere(self) -> torch.Tensor: ...
        def numel(self) -> _Int: ...
        def ndimension(self) -> _Int: ...
        def to(self, *targets: Any, device: Any = None, dtype: Any = None, non_blocking: _Bool = False) -> Self: ...
        def type_as(self, other: Any, /) -> Self: ...
        @overload
        def size(self, dim: None = None) -> torch.Size: ...
        @overload
        def size(self, dim: _Int) -> _Int: ...
        def size(self, dim: Any = None) -> Any: ...


def _method(name: str, handler: Callable[..., Any]) -> Callable[..., Any]:
    label = f"Tensor.{name}"

    def method(self: TensorMethods, *arguments: Any, **options: Any) -> Any:
        return call(label, handler, (self, *arguments), options)

    first, *others = (each.replace(annotation=each.empty) for each in inspect.signature(handler).parameters.values())
    method.__signature__ = inspect.Signature([first.replace(name="self"), *others])  # type: ignore[attr-defined]
    method.__name__, method.__qualname__ = name, f"TensorMethods.{name}"
    method.__doc__ = f"`torch.Tensor.{name}`, on a lazy tensor."
    return method


for _name, _handler in METHODS.items():
    if not hasattr(TensorMethods, _name):
        setattr(TensorMethods, _name, _method(_name, _handler))
