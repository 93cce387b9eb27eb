"""Keeps torch.compile out of the engine: it would spend minutes tracing our compiler."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
# Whether Dynamo can trace `_compile/tracing.py`. If it cannot, each operation on a lazy tensor breaks the graph.
CAN_RECORD = RELEASE >= (2, 8)

_frames: Any = torch._C._dynamo.eval_frame
# Whether Dynamo would trace the functions that are called from here. Until something imports it, it cannot.
# torch 2.7 has this getter too, but calling it there crashes the interpreter.
is_watching: Callable[[], Any] = (
    _frames.get_eval_frame_callback if CAN_RECORD else lambda: "torch._dynamo" in sys.modules
)


def never_compiled_alone(function: Function) -> Function:
    """Dynamo may trace it as a part of its caller. If that fails, it runs as it is."""
    if RELEASE >= (2, 7):
        skip = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
        _frames.set_code_exec_strategy(function.__code__, skip)
    else:
        _frames.skip_code(function.__code__)
    return function


def constant_folded(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def untraced(function: Function) -> Function:
    """A call breaks the graph, and runs eagerly."""
    disabled: list[Callable[..., Any]] = []

    @wraps(function)
    @never_compiled_alone
    def call(*arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and is_watching() in (None, False):
            return function(*arguments, **options)
        if not disabled:
            disabled.append(torch.compiler.disable(function))  # type: ignore[no-untyped-call]
        return disabled[0](*arguments, **options)

    return cast(Function, call)


def define_operator(name: str, arguments: str, kernel: Callable[..., Any], shapes: Callable[..., Any]) -> None:
    """Register `portalazy::name`, which returns a list of tensors, and which a compiled graph calls as it is."""
    # A kernel of ours picks its device, reads numbers and returns a ticket, all on the host. A CUDA graph would replay
    # none of that, so `mode="reduce-overhead"` must capture only the code around it.
    tags = [torch.Tag.cudagraph_unsafe] if CAN_RECORD else []
    torch.library.define(f"portalazy::{name}", f"({arguments}) -> Tensor[]", tags=tags)
    torch.library.impl(f"portalazy::{name}", "default", kernel)
    torch.library.register_fake(f"portalazy::{name}", shapes)
