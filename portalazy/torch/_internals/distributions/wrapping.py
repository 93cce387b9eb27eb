"""Wraps functions of torch.distributions, so that they run our code for lazy arguments and their own for all others."""

import os
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import distributions
from torch.distributions import Distribution, Transform

from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy
from portalazy.torch._internals.dynamo import never_compiled_alone

_Function = TypeVar("_Function", bound=Callable[..., Any])
# The attribute in which a distribution or a transform with lazy parameters keeps one of them.
_MARK = "_lazy_parameter"
# With a default, reading the mark never reaches a subclass's `__getattr__`, which may not work before its `__init__`.
for _base in (Distribution, Transform):
    setattr(_base, _MARK, None)
# Dynamo decides by a function's file name how to compile it. With this one, it treats a wrapper as torch's own code.
_WRAPPERS_FILE = os.path.join(os.path.dirname(distributions.__file__), "<portalazy's wrapper>")


@never_compiled_alone
def lazy_among(values: Iterable[Any]) -> Any:
    """A lazy tensor that is one of the values, or a parameter of one of them. None if there is none."""
    for value in values:
        if isinstance(value, Lazy):
            return value
        if isinstance(value, (Distribution, Transform, list)):
            found = lazy_among(value) if isinstance(value, list) else getattr(value, _MARK)
            if found is not None:
                return found
    return None


def as_lazy(value: Any, model: Any) -> Any:
    """A tensor or a number as a lazy tensor of the model's class."""
    return value if isinstance(value, Lazy) else type(model)(value)


def float_type(lazy: Any) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, lazy.dtype)
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def replaces(owner: Any, name: str) -> Callable[[_Function], _Function]:
    """Decorate the function to run in place of `owner.name` when an argument is lazy, or has a lazy parameter.

    It gets the original function as its first argument. A name that this release of torch lacks is left alone.
    """

    def install(replacement: _Function) -> _Function:
        original: Any = getattr(owner, name, None)
        if original is not None:

            def either(*arguments: Any, **options: Any) -> Any:
                if lazy_among((*arguments, *options.values())) is None:
                    return original(*arguments, **options)
                return replacement(original, *arguments, **options)

            either.__code__ = either.__code__.replace(co_filename=_WRAPPERS_FILE)
            setattr(owner, name, wraps(original)(either))
        return replacement

    return install


def _construct(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
    """Mark the object as lazy. Numbers get the lazy parameter's precision, as they would get a tensor's."""
    given = (*arguments, *options.values())
    if getattr(self, _MARK) is None:
        setattr(self, _MARK, lazy_among(given))
    lazies = [value for value in given if isinstance(value, Lazy)]
    if not lazies or isinstance(self, (Transform, distributions.Multinomial)):
        original(self, *arguments, **options)
        return

    def typed(value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, (int, float)):
            return value
        return torch.full((), value, dtype=float_type(lazies[0]), device=lazies[0].device)  # type: ignore[attr-defined]

    original(self, *[typed(value) for value in arguments], **{name: typed(value) for name, value in options.items()})


def _log_prob(original: Any, self: Any, value: Any = None, **options: Any) -> Any:
    """The value becomes lazy too, so that no part of the density loses the vector axis by a dense sum."""
    value = options.pop("x", value)  # Its name in MixtureSameFamily.
    return original(self, as_lazy(value, lazy_among((value, self))), **options)


def _classes(base: Any) -> list[type]:
    """The subclasses that torch.distributions defines."""
    found: list[type] = [kind for kind in base.__subclasses__() if kind.__module__.startswith("torch.distributions.")]
    return list(dict.fromkeys([*found, *(below for kind in found for below in _classes(kind))]))


def wrap_every_distribution() -> None:
    for kind in (*_classes(Distribution), distributions.AffineTransform, distributions.PowerTransform):
        for name, replacement in (("__init__", _construct), ("log_prob", _log_prob)):
            if name in vars(kind):
                replaces(kind, name)(replacement)


@replaces(Distribution, "_extended_shape")
def _refuse_to_sample(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
    raise TypeError(
        f"{type(self).__name__} has lazy parameters, and cannot be sampled. Sample from one that is made of tensors."
    )
