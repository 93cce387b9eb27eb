"""Lets a lazy tensor stand in for a Tensor, as inside an `nn.Module`, through `__torch_function__` and methods."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, overload

import torch
from torch.compiler import is_dynamo_compiling

from portalazy._frontend.advice import advice_for
from portalazy._frontend.signatures import with_keywords
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor
from portalazy.torch._compile.boundary import untraced
from portalazy.torch._compile.tracing import record_torch_function, recorded, restore
from portalazy.torch._functions.conversions import device_of
from portalazy.torch._functions.dispatch import call, dispatch, unsupported
from portalazy.torch._functions.pair_lists import PairLists
from portalazy.torch._functions.registry import METHODS
from portalazy.torch._functions.signatures import ExtremeMethod, LogSumExpMethod, ReductionMethod
from portalazy.torch._internals.dynamo import CAN_RECORD, never_compiled_alone

_dispatch = untraced(dispatch)
_NOT_AN_AXIS = (bool, tuple, list, torch.Tensor, GenericLazyTensor)


@recorded
def _method(name: str, /, *arguments: Any, **options: Any) -> Any:
    return call(f"Tensor.{name}", METHODS[name], arguments, options)


def _overloaded(name: str, is_keops_form: Callable[..., bool], **keywords: Any) -> Any:
    """Build a method that PyKeOps and torch both have. It is PyKeOps's if `is_keops_form` accepts the arguments.

    `keywords` are those that only torch's has, with their defaults.
    """
    keops_method = getattr(GenericLazyTensor, name)

    def method(self: GenericLazyTensor, *arguments: Any, **options: Any) -> Any:
        if is_keops_form(self, arguments, options):
            return keops_method(self, *arguments, **options)
        return _method(name, self, *arguments, **options)

    method.__name__, method.__qualname__ = name, f"TensorLike.{name}"
    method.__signature__ = with_keywords(keops_method, keywords)  # type: ignore[attr-defined]
    method.__doc__ = f"{keops_method.__doc__}\n\nIt also takes the arguments of `Tensor.{name}`."
    return method


def _is_plain_reduction(lazy: GenericLazyTensor, arguments: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """Whether the call has none of torch's forms, such as `h.sum(-1, True)`, `h.sum((-1,))` or `h.max(other)`."""
    axes = arguments[0] if arguments else options.get("dim", options.get("axis"))
    if isinstance(axes, tuple | list) and len(axes) > 1:  # Both i and j, which also takes `keepdim`.
        return len(arguments) <= 1
    for given in (*arguments, options.get("dim")):
        if type(given) is not int and given is not None and isinstance(given, _NOT_AN_AXIS):
            return False
    return "keepdim" not in options and "keepdims" not in options


def _is_over_i_or_j(lazy: GenericLazyTensor, arguments: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """Whether the call is PyKeOps's reduction over rows or columns, with or without a weight."""
    axis = arguments[0] if arguments else options.get("dim", options.get("axis"))
    is_weighted = len(arguments) > 2 or "weight" in options
    return is_weighted or (_is_plain_reduction(lazy, arguments, options) and not lazy._is_vector_axis(axis))


def _is_plain_norm(lazy: GenericLazyTensor, arguments: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """Whether the only argument is the axis. In torch's `h.norm(2, dim=-1)`, the 2 is the order."""
    return len(arguments) + len(options) <= 1 and options.keys() <= {"dim"}


def _has_none_of(*keywords: str) -> Callable[..., bool]:
    return lambda lazy, arguments, options: options.keys().isdisjoint(keywords)


class TensorLike(PairLists, GenericLazyTensor[torch.Tensor]):
    @classmethod
    @never_compiled_alone
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if CAN_RECORD and is_dynamo_compiling():
            return record_torch_function(function, tuple(args), dict(kwargs or {}))
        return _dispatch(function, args, kwargs or {})

    if not TYPE_CHECKING:  # A type checker would take this to mean that every name exists.

        @never_compiled_alone
        def __getattr__(self, name: str) -> Any:
            """Rebuild the formula of a lazy tensor that left a graph, or say what to write for a missing name."""
            if name == "_formula" and "_record" in self.__dict__:
                restore(self)
                return self._formula
            if not name.startswith("_") and hasattr(torch.Tensor, name):
                raise AttributeError(unsupported(f"Tensor.{name}"))
            message, advice = f"{type(self).__name__!r} object has no attribute {name!r}", advice_for("torch", name)
            raise AttributeError(f"{message}. {advice}." if advice else message, name=name, obj=self)

    @property
    def device(self) -> torch.device:
        """Where the formula's tensors are."""
        return device_of(self)

    sum: ReductionMethod = _overloaded("sum", _is_plain_reduction, keepdim=False)
    prod: ReductionMethod = _overloaded("prod", _is_plain_reduction, keepdim=False)
    mean: ReductionMethod = _overloaded("mean", _is_over_i_or_j, keepdim=False)
    min: ExtremeMethod = _overloaded("min", _is_plain_reduction, keepdim=False)
    max: ExtremeMethod = _overloaded("max", _is_plain_reduction, keepdim=False)
    argmin: ReductionMethod = _overloaded("argmin", _is_plain_reduction, keepdim=False)
    argmax: ReductionMethod = _overloaded("argmax", _is_plain_reduction, keepdim=False)
    logsumexp: LogSumExpMethod = _overloaded("logsumexp", _is_over_i_or_j, keepdim=False)  # type: ignore[assignment]

    if TYPE_CHECKING:

        @overload
        def norm(self, dim: int = -1) -> Self: ...
        @overload
        def norm(self, p: float | str | None = 2, dim: int | Sequence[int] = ..., keepdim: bool = False) -> Self: ...
        def norm(self, *arguments: Any, **options: Any) -> Self: ...

        @overload
        def clamp(self, other1: Any = None, other2: Any = None) -> Self: ...
        @overload
        def clamp(self, min: Any = None, max: Any = None) -> Self: ...
        def clamp(self, *arguments: Any, **options: Any) -> Self: ...

        def round(self, other: int = 0, *, decimals: int = 0) -> Self: ...

    else:
        norm = _overloaded("norm", _is_plain_norm, p=2, keepdim=False)
        clamp = _overloaded("clamp", _has_none_of("min", "max"), min=None, max=None)
        round = _overloaded("round", _has_none_of("decimals"), decimals=0)
