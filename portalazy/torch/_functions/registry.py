"""The table that maps torch's functions to their handlers for lazy tensors, and the helpers that handlers share."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch

from portalazy._compiler.ir.graph import Node
from portalazy._frontend.tensor.elementwise import builder
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy

Handler = Callable[..., Any]
_Handler = TypeVar("_Handler", bound=Handler)

# A handler has the parameter names of its torch function, and omits those that it does not support.
HANDLERS: dict[Any, Handler] = {}
# The handlers that a lazy tensor also has as methods.
METHODS: dict[str, Handler] = {}


def implements(*functions: Any) -> Callable[[_Handler], _Handler]:
    """Register a handler. A name stands for `torch.name`, `Tensor.name` and their in-place forms, where they exist."""

    def register(handler: _Handler) -> _Handler:
        for function in functions:
            if isinstance(function, str):
                _register_name(function, handler)
                _register_name(f"{function}_", in_place(handler))
            else:
                HANDLERS[function] = handler
        return handler

    return register


def _register_name(name: str, handler: Handler) -> None:
    if callable(getattr(torch, name, None)):
        HANDLERS[getattr(torch, name)] = handler
    if hasattr(torch.Tensor, name):
        HANDLERS[getattr(torch.Tensor, name)] = METHODS[name] = handler


def in_place(handler: Handler) -> Handler:
    """Make the handler of `name_` from that of `name`."""

    @wraps(handler)
    def edit(input: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(input, Lazy):
            # For `tensor += lazy`, torch takes a TypeError as the cue to try `tensor = tensor + lazy`.
            raise TypeError("A tensor cannot hold a lazy result. Use the form of this function that is not in place.")
        return overwrite(input, handler(input, *arguments, **options))

    return edit


def overwrite(target: Lazy, result: Lazy) -> Lazy:
    """Make every reference to `target` see the result, as after an in-place edit. No array is written."""
    if result is target:
        return target
    if target._is_slice:
        raise ValueError(
            "An in-place edit of a slice would not reach the lazy tensor that it was cut from. "
            "Edit a .clone() of it, and join the parts with torch.cat."
        )
    if result._shape != target._shape:
        raise ValueError(
            f"An in-place edit cannot change the shape {target.shape} to {result.shape}. "
            "Use the form that is not in place."
        )
    target._formula, target._sources = result._formula, result._sources
    return target


def first_lazy(*operands: Any) -> Lazy:
    """Return the first operand that is a lazy tensor, or raise if there is none."""
    for operand in operands:
        if isinstance(operand, Lazy):
            return operand
    raise TypeError("A lazy tensor can be the input of this function, but not a weight or an option.")


def as_lazy(operand: Any, *others: Any) -> Lazy:
    """Return the operand as a lazy tensor, taking the class from the first lazy one among `others`."""
    if isinstance(operand, Lazy):
        return operand
    model = first_lazy(*others)
    return model._of(model._operand(operand))


def combine(operation: str | Callable[..., Node], *operands: Any) -> Lazy:
    """Apply an operation, given by name or as a function of nodes, to operands of which one or more is lazy."""
    return first_lazy(*operands)._combine(builder(operation), *operands)
