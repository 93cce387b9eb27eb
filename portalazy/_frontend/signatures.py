"""What type checkers and `help` know of a reduction: its options, and how its result depends on its arguments.

A method is annotated with what it gives when it runs at once over i or j, and marked `@over_points` or
`@over_any_axis`. Either returns the function itself, so a call costs nothing more. A type checker sees the overloads
below in its place.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import (
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    Protocol,
    SupportsIndex,
    TypeAlias,
    TypeVar,
    Unpack,
    overload,
)

from portalazy._frontend.inputs.options import DeferredOptions, KeepingOptions, Options, ReductionOptions
from portalazy._frontend.inputs.placeholders import Routine

_Arguments = ParamSpec("_Arguments")
_Bound = TypeVar("_Bound", covariant=True)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Instance = TypeVar("_Instance")
_Lazy = TypeVar("_Lazy", covariant=True)
_Result = TypeVar("_Result", covariant=True)
_Returned = TypeVar("_Returned")

SeveralAxes: TypeAlias = tuple[int, int, *tuple[int, ...]]
# The axes that surely give an array. 2 is the vector axis without batch axes, and j with one, so no type can tell.
Points: TypeAlias = Literal[0, 1] | SeveralAxes
AnyAxis: TypeAlias = SupportsIndex | Sequence[int] | None
# The options that `help` lists by name. The rest are PyKeOps's, and do little or nothing here.
_LISTED = ("out", "group", "call", "ranges", "backend", "device_id", "dtype_acc")


class Method(Protocol[_Bound]):
    """A method whose type, once it is bound to an instance, is the argument."""

    @overload
    def __get__(self, instance: None, owner: type, /) -> Callable[..., Any]: ...
    @overload
    def __get__(self, instance: object, owner: type, /) -> _Bound: ...


class PointReduction(Protocol[_Arguments, _Result]):
    """A reduction over i or j. With `call=False` it waits to be called."""

    @overload
    def __call__(
        self,
        *arguments: Any,
        axis: AnyAxis = ...,
        dim: AnyAxis = ...,
        K: int = ...,
        weight: Any = ...,
        call: Literal[False],
        **options: Unpack[DeferredOptions],
    ) -> Routine: ...
    @overload
    def __call__(self, *arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result: ...


class AxisReduction(Protocol[_Lazy, _Result]):
    """A reduction that is lazy over the vector axis, and an array over i or j."""

    @overload
    def __call__(
        self, axis: Literal[-1] = ..., dim: Literal[-1] | None = ..., **options: Unpack[ReductionOptions]
    ) -> _Lazy: ...
    @overload
    def __call__(
        self, axis: Points = ..., dim: Points | None = ..., *, call: Literal[False], **options: Unpack[DeferredOptions]
    ) -> Routine: ...
    @overload
    def __call__(
        self, axis: Points = ..., dim: Points | None = ..., **options: Unpack[ReductionOptions]
    ) -> _Result: ...
    @overload
    def __call__(self, axis: SeveralAxes, **options: Unpack[KeepingOptions]) -> _Result: ...
    @overload
    def __call__(self, *, dim: SeveralAxes, **options: Unpack[KeepingOptions]) -> _Result: ...
    @overload
    def __call__(self, axis: AnyAxis = ..., dim: AnyAxis = ..., **options: Unpack[ReductionOptions]) -> Any: ...


class AxisMethod(Protocol[_Result]):
    """A method that binds to an AxisReduction, whose lazy results have the class of the instance."""

    @overload
    def __get__(self, instance: None, owner: type, /) -> Callable[..., Any]: ...
    @overload
    def __get__(self, instance: _Instance, owner: type, /) -> AxisReduction[_Instance, _Result]: ...


def with_keywords(function: Callable[..., Any], keywords: dict[str, Any]) -> inspect.Signature:
    """The function's signature, with these keywords and their defaults listed ahead of its `**options`.

    It has no annotations, which would name private types and bury the parameters.
    """
    given = inspect.signature(function).parameters
    parameters = [each.replace(annotation=each.empty) for each in given.values()]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in keywords.items()
        if name not in given
    ]
    return inspect.Signature(sorted(parameters, key=lambda each: each.kind))


def listing(keywords: dict[str, Any]) -> Callable[[_Function], _Function]:
    """Make `help` and `inspect.signature` show these keywords, which a function takes in its `**options`."""

    def mark(function: Any) -> Any:
        function.__signature__ = with_keywords(function, keywords)
        return function

    return mark


listing_options = listing({name: Options._field_defaults[name] for name in _LISTED})


def over_points(
    method: Callable[Concatenate[Any, _Arguments], _Returned],
) -> Method[PointReduction[_Arguments, _Returned]]:
    """Mark a reduction over i or j, which takes `**options`."""
    return listing_options(method)


def over_any_axis(method: Callable[..., _Returned]) -> AxisMethod[_Returned]:
    """Mark a reduction `(axis, dim, **options)` that also works over the vector axis, where it is lazy."""
    return listing_options(method)
