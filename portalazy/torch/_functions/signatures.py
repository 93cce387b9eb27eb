"""What type checkers know of the methods that take both PyKeOps's arguments and those of `torch.Tensor`."""

# `call=False` is also a bool, and the earlier overload is meant to win.
# mypy: disable-error-code="overload-overlap"

from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar, Unpack, overload

from torch import Tensor

from portalazy._frontend.inputs.options import DeferredOptions, KeepingOptions, ReductionOptions
from portalazy._frontend.inputs.placeholders import Routine
from portalazy._frontend.signatures import AnyAxis, Points, SeveralAxes
from portalazy._frontend.symbolic import Symbolic

_Instance = TypeVar("_Instance")
_Lazy = TypeVar("_Lazy", covariant=True)


class ValuesAndIndices(NamedTuple, Generic[_Lazy]):
    """The fields of `torch.return_types.min` and `max`, which may be lazy here."""

    values: _Lazy
    indices: _Lazy


class Reduction(Protocol[_Lazy]):
    """`sum` and its like: an AxisReduction that also takes `keepdim`."""

    @overload
    def __call__(
        self, axis: Literal[-1] = ..., dim: Literal[-1] | bool | None = ..., **options: Unpack[KeepingOptions]
    ) -> _Lazy: ...
    @overload
    def __call__(
        self, axis: Points = ..., dim: Points | None = ..., *, call: Literal[False], **options: Unpack[DeferredOptions]
    ) -> Routine: ...
    @overload
    def __call__(
        self, axis: Points = ..., dim: Points | bool | None = ..., **options: Unpack[KeepingOptions]
    ) -> Tensor: ...
    @overload
    def __call__(self, axis: AnyAxis = ..., dim: AnyAxis = ..., **options: Unpack[KeepingOptions]) -> Any: ...


class Extreme(Protocol[_Lazy]):
    """`min` and `max`. In torch's forms they give values and indices, or compare two operands."""

    @overload
    def __call__(
        self, axis: Literal[-1] = ..., dim: Literal[-1] | None = ..., **options: Unpack[ReductionOptions]
    ) -> _Lazy: ...
    @overload
    def __call__(
        self, axis: Points = ..., dim: Points | None = ..., *, call: Literal[False], **options: Unpack[DeferredOptions]
    ) -> Routine: ...
    @overload
    def __call__(self, axis: Points = ..., dim: Points | None = ..., **options: Unpack[ReductionOptions]) -> Tensor: ...
    @overload
    def __call__(self, dim: SeveralAxes, keepdim: bool) -> Tensor: ...
    @overload
    def __call__(self, other: Tensor | Symbolic, /) -> _Lazy: ...
    @overload
    def __call__(self, dim: Literal[-1], keepdim: bool) -> ValuesAndIndices[_Lazy]: ...
    @overload
    def __call__(self, dim: Literal[0, 1], keepdim: bool, *, group: Any = ...) -> ValuesAndIndices[Tensor]: ...
    @overload
    def __call__(self, axis: AnyAxis = ..., dim: AnyAxis = ..., **options: Unpack[KeepingOptions]) -> Any: ...


class LogSumExp(Protocol[_Lazy]):
    """A Reduction that also takes a weight."""

    @overload
    def __call__(self, dim: Literal[-1], keepdim: bool = ...) -> _Lazy: ...
    @overload
    def __call__(
        self,
        axis: Points = ...,
        dim: Points | None = ...,
        weight: Any = ...,
        *,
        call: Literal[False],
        **options: Unpack[DeferredOptions],
    ) -> Routine: ...
    @overload
    def __call__(
        self, axis: Points = ..., dim: Points | bool | None = ..., weight: Any = ..., **options: Unpack[KeepingOptions]
    ) -> Tensor: ...
    @overload
    def __call__(
        self, axis: AnyAxis = ..., dim: AnyAxis = ..., weight: Any = ..., **options: Unpack[KeepingOptions]
    ) -> Any: ...


class ReductionMethod(Protocol):
    @overload
    def __get__(self, instance: None, owner: type, /) -> Callable[..., Any]: ...
    @overload
    def __get__(self, instance: _Instance, owner: type, /) -> Reduction[_Instance]: ...


class ExtremeMethod(Protocol):
    @overload
    def __get__(self, instance: None, owner: type, /) -> Callable[..., Any]: ...
    @overload
    def __get__(self, instance: _Instance, owner: type, /) -> Extreme[_Instance]: ...


class LogSumExpMethod(Protocol):
    @overload
    def __get__(self, instance: None, owner: type, /) -> Callable[..., Any]: ...
    @overload
    def __get__(self, instance: _Instance, owner: type, /) -> LogSumExp[_Instance]: ...
