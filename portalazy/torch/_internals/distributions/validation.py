"""torch's checks of a distribution's parameters and of its values, for lazy ones. Each check is one reduction."""

from typing import Any

import torch
from torch.distributions import Distribution, constraints

from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy
from portalazy.torch._functions.registry import implements
from portalazy.torch._internals import optional
from portalazy.torch._internals.distributions.wrapping import replaces

# What torch's own validation calls. Older releases call the method `all`.
is_all_true = optional("_is_all_true") or torch.all
if is_all_true is not torch.all:
    implements(is_all_true)(lambda valid: is_all_true(valid.all()))


def require(distribution: Any, constraint: Any, value: Any, what: str) -> None:
    """Raise unless the value satisfies the constraint, if the distribution validates its arguments."""
    if distribution._validate_args and not is_all_true(constraint.check(value)):
        raise ValueError(
            f"Expected {what} of {type(distribution).__name__} to be within {constraint}, but {value} has values that "
            "are not. Mask those pairs first, or pass validate_args=False."
        )


def check_event(distribution: Any, value: Any) -> None:
    """Raise unless an event is one entry of the lazy value, or its whole vector."""
    if tuple(distribution.event_shape) not in ((), (value.size(-1),)):
        raise ValueError(
            f"An event of {type(distribution).__name__} has the shape {tuple(distribution.event_shape)}, which must "
            f"be the lazy value's vector axis, of length {value.size(-1)}."
        )


@replaces(Distribution, "_validate_sample")
def _validate_sample(original: Any, self: Any, value: Any) -> None:
    """The batch shapes need no check, since the density's own operations raise unless they broadcast."""
    if not isinstance(value, Lazy | torch.Tensor):
        original(self, value)
    check_event(self, value)
    require(self, self.support, value, "the value")


def _all_entries(valid: Any) -> Any:
    return torch.all(valid, dim=valid.dim() - 1)


@replaces(constraints.independent, "check")
def _check_independent(original: Any, self: Any, value: Any) -> Any:
    return _all_entries(self.base_constraint.check(value))


@replaces(type(constraints.boolean), "check")
def _check_boolean(original: Any, self: Any, value: Any) -> Any:
    """The original has `|`, which is the dot product between lazy vectors."""
    return torch.logical_or(value == 0, value == 1)


@replaces(type(constraints.one_hot), "check")
def _check_one_hot(original: Any, self: Any, value: Any) -> Any:
    return _all_entries(constraints.boolean.check(value)) & (value.sum(-1) == 1)  # type: ignore[no-untyped-call]
