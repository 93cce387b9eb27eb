"""NumPy's functions other than ufuncs, such as `np.where`, on lazy tensors. A handler has its function's parameters."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from portalazy._compiler.functions import composites, elementary
from portalazy._frontend.advice import advice_for
from portalazy._frontend.tensor import pair_lists
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy

_Handler = TypeVar("_Handler", bound=Callable[..., Any])
_HANDLERS: dict[Any, Callable[..., Any]] = {}


def implements(*functions: Any) -> Callable[[_Handler], _Handler]:
    """Register a handler for some of NumPy's functions."""

    def register(handler: _Handler) -> _Handler:
        _HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def apply_function(self: Lazy, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """NumPy's protocol. A function with no handler runs NumPy's own code, in which `np.sum` calls the method `sum`."""
    handler = _HANDLERS.get(function)
    if handler is None:
        if advice := advice_for("numpy", function.__name__):
            raise TypeError(f"{function.__module__}.{function.__name__} is not supported on a lazy tensor. {advice}.")
        return function.__wrapped__(*args, **kwargs) if hasattr(function, "__wrapped__") else NotImplemented
    options = {name: value for name, value in kwargs.items() if not (value is None and name in ("out", "dtype"))}
    signature = inspect.signature(handler)
    try:
        signature.bind(*args, **options)
    except TypeError as mismatch:
        raise TypeError(
            f"np.{function.__name__} on a lazy tensor takes ({', '.join(signature.parameters)}): {mismatch}."
        ) from None
    return handler(*args, **options)


def as_lazy(operand: Any, *others: Any) -> Lazy:
    """The operand as a lazy tensor, of the class of the first lazy one among all the arguments."""
    model = next((each for each in (operand, *others) if isinstance(each, Lazy)), None)
    if model is None:
        raise TypeError("A lazy tensor can be the input of this function, but not an option.")
    return model if model is operand else model._of(model._operand(operand))


@implements(np.where)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return nonzero(condition)
    if x is None or y is None:
        raise ValueError("np.where takes both x and y, or neither.")
    return as_lazy(condition, x, y)._map(elementary.truth).ifelse(x, y)


@implements(np.nonzero)
def nonzero(a: Lazy) -> tuple[Any, ...]:
    return tuple(pair_lists.nonzero(a))


@implements(np.argwhere)
def argwhere(a: Lazy) -> Any:
    return pair_lists.nonzero(a).T


@implements(np.flatnonzero)
def flatnonzero(a: Lazy) -> Any:
    return sum(index * math.prod(a.shape[axis:]) for axis, index in enumerate(pair_lists.nonzero(a), 1))


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Lazy:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ValueError("np.clip takes a_min and a_max, or min and max, and not both.")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    lazy = as_lazy(a, low, high)
    return lazy if low is None and high is None else Lazy.clamp(lazy, low, high)


@implements(np.linalg.norm, getattr(np.linalg, "vector_norm", None))
def norm(x: Lazy, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Lazy:
    x._require_unambiguous_vector_axis(axis, "np.linalg.norm")
    return x._norm_of_order(ord)


@implements(np.cross, getattr(np.linalg, "cross", None))
def cross(a: Any, b: Any, *, axis: int | None = None) -> Lazy:
    return as_lazy(a, b).cross(b, -1 if axis is None else axis)


@implements(np.cumsum)
def cumsum(a: Lazy, axis: Any = None) -> Lazy:
    return a.cumsum(axis)


@implements(np.cumprod)
def cumprod(a: Lazy, axis: Any = None) -> Lazy:
    return a.cumprod(axis)


@implements(np.sinc)
def sinc(x: Lazy) -> Lazy:
    return x._map(composites.sinc)
