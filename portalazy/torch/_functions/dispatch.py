"""Sends a call of a torch function to its handler, or explains what to write if it has none."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torch.overrides import resolve_name

from portalazy._frontend.advice import advice_for, advice_for_operator
from portalazy.torch._functions.registry import HANDLERS, Handler, overwrite

_ALIASES = {"axis": "dim", "keepdims": "keepdim"}
# torch's Python wrappers pass these on even when the user has not given them.
_UNSET = ("out", "dtype")


def unsupported(name: str) -> str:
    """Return the error message for a function that has no handler, with advice on what to write in its place."""
    advice = advice_for("torch", name) or (
        "Spell it with the functions in docs/functions.md. Any function can be applied to the tensors before they "
        "are made lazy, to a reduction's result, or to K.dense()"
    )
    return f"{name} is not supported on a lazy tensor. {advice}."


def refuse(function: Any, *call: Any, **options: Any) -> NoReturn:
    """The `__torch_function__` of products, sums of products and blocks, which take none of torch's functions.

    For an operator such as `tensor @ product`, torch takes the TypeError as the cue to try the reflected method.
    """
    name = _name_of(function)
    advice = advice_for_operator("torch", name) or "Use its own methods and operators, or call .dense()"
    raise TypeError(f"{name} is not supported on an operator that is made of lazy matrices. {advice}.")


def dispatch(function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Call the handler that is registered for a torch function."""
    handler = HANDLERS.get(function)
    if handler is None:
        raise TypeError(unsupported(_name_of(function)))
    return call(function, handler, arguments, options)


def call(function: Any, handler: Handler, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Call a handler, after translating torch's keyword aliases and `inplace=`.

    `function` is the torch function or its name, and is used only in error messages.
    """
    options = {
        name if _ALIASES.get(name) in options else _ALIASES.get(name, name): value
        for name, value in options.items()
        if name != "_stacklevel" and not (value is None and name in _UNSET)
    }
    # torch.nn.functional passes this by name, and only for the functions that have it.
    is_in_place = options.pop("inplace", False)
    try:
        result = handler(*arguments, **options)
    except TypeError:
        _check_signature(function, handler, arguments, options)
        raise
    return overwrite(arguments[0], result) if is_in_place else result


def _check_signature(function: Any, handler: Handler, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
    """Raise a TypeError that lists the handler's parameters if the arguments do not fit them."""
    signature = inspect.signature(handler)
    try:
        signature.bind(*arguments, **options)
    except TypeError as mismatch:
        advice = {"out": " Use the value that it returns.", "dtype": " Convert the input with .to(dtype)."}
        raise TypeError(
            f"{_name_of(function)} on a lazy tensor takes ({', '.join(signature.parameters)}): {mismatch}."
            + "".join(advice.get(name, "") for name in options)
        ) from None


def _name_of(function: Any) -> str:
    if isinstance(function, str):
        return function
    return str(resolve_name(function) or getattr(function, "__name__", function))
