"""Implements torch's elementwise functions on lazy tensors."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from portalazy._compiler.functions import composites, elementary
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.ops import common_width
from portalazy._frontend.inputs import formula
from portalazy._frontend.inputs.scalars import plain_number
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy
from portalazy.torch._functions.registry import HANDLERS, METHODS, as_lazy, combine, first_lazy, implements

_Operation = str | Callable[..., Node]

# Each key lists torch's names for one function, separated by spaces.
_UNARY: dict[str, _Operation] = {
    **{name: name for name in ("square", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh")},
    **{name: name for name in ("sigmoid", "erf", "floor", "relu")},
    "abs absolute": "abs",
    "neg negative": "neg",
    "sign sgn": "sign",
    "asin arcsin": "asin",
    "acos arccos": "acos",
    "atan arctan": "atan",
    "sinc": composites.sinc,
    "tan": elementary.tan,
    "sinh": elementary.sinh,
    "cosh": elementary.cosh,
    "asinh arcsinh": elementary.asinh,
    "acosh arccosh": elementary.acosh,
    "atanh arctanh": elementary.atanh,
    "exp2": elementary.exp2,
    "log2": elementary.log2,
    "log10": elementary.log10,
    "reciprocal": elementary.reciprocal,
    "ceil": elementary.ceil,
    "trunc fix": elementary.trunc,
    "frac": elementary.frac,
    "deg2rad": elementary.radians,
    "rad2deg": elementary.degrees,
    "isnan": elementary.isnan,
    "isinf": elementary.isinf,
    "isfinite": elementary.isfinite,
    "logical_not": elementary.logical_not,
}
_BINARY: dict[str, _Operation] = {
    "mul multiply": "mul",
    "true_divide": "div",
    "atan2 arctan2": "atan2",
    "minimum": "minimum",
    "maximum": "maximum",
    "lt less": "lt",
    "le less_equal": "le",
    "eq": "eq",
    "ne not_equal": "ne",
    "gt greater": elementary.greater,
    "ge greater_equal": elementary.greater_equal,
    "logical_and": elementary.logical_and,
    "logical_or": elementary.logical_or,
    "logical_xor": elementary.logical_xor,
    "fmin": elementary.fmin,
    "fmax": elementary.fmax,
    "hypot": elementary.hypot,
    "logaddexp": elementary.logaddexp,
    "xlogy": elementary.xlogy,
}


def _unary(operation: _Operation) -> Callable[[Any], Lazy]:
    return lambda input: combine(operation, input)


def _binary(operation: _Operation) -> Callable[[Any, Any], Lazy]:
    return lambda input, other: combine(operation, input, other)


for _table, _handler in ((_UNARY, _unary), (_BINARY, _binary)):
    for _names, _operation in _table.items():
        implements(*_names.split())(_handler(_operation))

for _name in ("erf", "expm1", "log1p", "sinc", "exp2"):
    implements(getattr(torch.special, _name))(_unary(_UNARY[_name]))
implements(torch.special.expit)(_unary("sigmoid"))
implements(torch.special.xlogy)(_binary(elementary.xlogy))


def _scaled(value: Any, factor: Any, other: Any) -> Any:
    """Return `value * factor`, leaving out the default factor of 1. One of `value` and `other` is lazy."""
    return value if type(factor) is int and factor == 1 else as_lazy(value, other) * factor


@implements("add")
def add(input: Any, other: Any, *, alpha: Any = 1) -> Lazy:
    return combine("add", input, _scaled(other, alpha, input))


@implements("sub", "subtract")
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Lazy:
    return combine("sub", input, _scaled(other, alpha, input))


@implements("rsub")
def rsub(input: Any, other: Any, *, alpha: Any = 1) -> Lazy:
    return sub(other, input, alpha=alpha)


@implements("addcmul")
def addcmul(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Lazy:
    return add(input, as_lazy(tensor1, tensor2, input) * tensor2, alpha=value)


@implements("addcdiv")
def addcdiv(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Lazy:
    return add(input, as_lazy(tensor1, tensor2, input) / tensor2, alpha=value)


def _divided(operation: _Operation, input: Any, other: Any) -> Lazy:
    return first_lazy(input, other)._divide(operation, input, other)


@implements("div", "divide")
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Lazy:
    if rounding_mode is None:
        return combine("div", input, other)
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError(f"rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}.")
    return _divided(elementary.floor_divide if rounding_mode == "floor" else elementary.trunc_divide, input, other)


@implements("floor_divide")
def floor_divide(input: Any, other: Any) -> Lazy:
    return _divided(elementary.floor_divide, input, other)


@implements("remainder")
def remainder(input: Any, other: Any) -> Lazy:
    return _divided("remainder", input, other)


@implements("fmod")
def fmod(input: Any, other: Any) -> Lazy:
    return _divided(elementary.fmod, input, other)


@implements("pow", torch.Tensor.__pow__)
def power(input: Any, exponent: Any) -> Lazy:
    return as_lazy(input, exponent).power(exponent)


@implements("round")
def round_to(input: Lazy, *, decimals: int = 0) -> Lazy:
    return Lazy.round(input, decimals)


@implements("clamp", "clip")
def clamp(input: Any, min: Any = None, max: Any = None) -> Lazy:
    return Lazy.clamp(as_lazy(input, min, max), min, max)


implements("clamp_min")(lambda input, min: clamp(input, min=min))
implements("clamp_max")(lambda input, max: clamp(input, max=max))


@implements("logit", torch.special.logit)
def logit(input: Lazy, eps: float | None = None) -> Lazy:
    return combine(elementary.logit, input if eps is None else clamp(input, eps, 1 - eps))


@implements("lerp")
def lerp(input: Any, end: Any, weight: Any) -> Lazy:
    if (number := plain_number(weight)) is not None:
        weight = float(number)
    return combine(elementary.lerp, input, end, weight)


@implements(torch.where)
def _where_or_nonzero(condition: Any, input: Any = None, other: Any = None) -> Any:
    return condition.nonzero(as_tuple=True) if input is None and other is None else where(condition, input, other)


def where(condition: Any, input: Any, other: Any) -> Lazy:
    return combine("where", condition, input, other)


@implements("masked_fill")
def masked_fill(input: Any, mask: Any, value: Any) -> Lazy:
    return where(mask, value, input)


@implements("nan_to_num")
def nan_to_num(input: Lazy, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None) -> Lazy:
    if not input._formula.node.dtype.is_float:
        return input._of(input._formula)
    limits = torch.finfo(getattr(torch, input.dtype))
    highest, lowest = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    return combine(elementary.nan_to_num, input, nan or 0.0, highest, lowest)


@implements(torch.broadcast_tensors)
def broadcast_tensors(*tensors: Any) -> tuple[Lazy, ...]:
    """Each result has the common shape and all the masks, and still reads only its own arrays."""
    lazies = [as_lazy(tensor, *tensors) for tensor in tensors]
    frame = reduce(formula.joined, (lazy._formula.frame for lazy in lazies))
    width = common_width(*(lazy._formula.node for lazy in lazies))
    widened = (lazy if lazy.ndim == width else lazy.sumT(width) for lazy in lazies)
    return tuple(lazy._with(lazy._formula._replace(frame=frame)) for lazy in widened)


@implements(torch.full_like)
def full_like(input: Any, fill_value: Any) -> Lazy:
    return first_lazy(input)._combine(elementary.full_like, input, fill_value)


implements(torch.zeros_like)(lambda input: full_like(input, 0))
implements(torch.ones_like)(lambda input: full_like(input, 1))
METHODS["where"] = HANDLERS[torch.Tensor.where] = lambda input, condition, other: where(condition, input, other)
