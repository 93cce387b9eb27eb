"""Marks where torch.compile must stop: it would spend minutes tracing portalazy's own compiler."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import torch

from portalazy.torch._internals.dynamo import CAN_RECORD, Function, frame_callback, never_compiled_alone


def untraced(function: Function) -> Function:
    """Make each call under torch.compile break the graph and run eagerly.

    This is `torch.compiler.disable`, put off until it is needed because it imports Dynamo and slows down each call.
    """
    disabled: list[Callable[..., Any]] = []

    @wraps(function)
    @never_compiled_alone
    def call(*arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and frame_callback() in (None, False):
            return function(*arguments, **options)
        if not disabled:
            disabled.append(torch.compiler.disable(function))  # type: ignore[no-untyped-call]
        return disabled[0](*arguments, **options)

    return cast(Function, call)


def define_operator(name: str, arguments: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Register the custom operator `portalazy::name`, which returns a list of tensors.

    A compiled graph calls `implementation` without looking inside it. `fake` gives the results' shapes while tracing.
    """
    # Our operators pick a device, read numbers and return a device token, all on the host. A CUDA graph would replay
    # none of that, so `mode="reduce-overhead"` must capture only the code around them.
    tags = [torch.Tag.cudagraph_unsafe] if CAN_RECORD else []
    torch.library.define(f"portalazy::{name}", f"({arguments}) -> Tensor[]", tags=tags)
    torch.library.impl(f"portalazy::{name}", "default", implementation)
    torch.library.register_fake(f"portalazy::{name}", fake)
