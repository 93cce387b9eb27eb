"""Keeps torch.compile out of the engine: it would spend minutes tracing our compiler. It breaks its graph instead."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    disabled: list[Callable[..., Any]] = []

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        # `disable` imports Dynamo, which takes seconds; until something else has, nothing can be tracing.
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **options)
        if not disabled:
            disabled.append(torch.compiler.disable(function))  # type: ignore[no-untyped-call]
        return disabled[0](*arguments, **options)

    # Dynamo counts recompiles by code object, and would soon warn if every wrapper shared this one.
    call.__code__ = call.__code__.replace(co_name=f"untraced_{function.__name__}")  # type: ignore[attr-defined]
    return cast(_Function, call)
