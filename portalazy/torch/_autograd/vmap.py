"""A mapped axis becomes one more batch axis of the call, so that vmap is one launch and no loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._runtime.call import Call

Evaluate = Callable[[Call, Sequence[Any]], Sequence[torch.Tensor]]


def mapped(
    evaluate: Evaluate, call: Call, values: Sequence[Any], axes: Sequence[int | None], size: int
) -> list[torch.Tensor]:
    """The results for each of `size` entries along the values' `axes`, stacked on a first axis."""
    rank = len(call.batch) + 2
    scattered = [scatter.table.attr.slot for scatter in call.program.scatters]
    stacks = [value if axis is None else value.movedim(axis, 0) for value, axis in zip(values, axes, strict=True)]
    # A table's gradient has the table's shape, and each entry needs its own.
    spread = {slot for slot in scattered if axes[slot] is None}
    stacks = [stack.expand(size, *stack.shape) if slot in spread else stack for slot, stack in enumerate(stacks)]
    aligned = [
        stack if axis is None and slot not in spread else stack[(slice(None), *[None] * (rank + 1 - stack.ndim))]
        for slot, (stack, axis) in enumerate(zip(stacks, axes, strict=True))
    ]
    found = iter(evaluate(call._replace(program=_keeping_batch(call.program), batch=(size, *call.batch)), aligned))

    results = []
    for fold in call.program.folds:
        for _ in fold.results:
            result = next(found)
            results.append(
                result if fold.keeps_batch else result.sum_to_size(size, *[1] * (rank - 1), result.shape[-1])
            )
    return results + [table.reshape(stacks[slot].shape) for slot, table in zip(scattered, found, strict=True)]


@cache
def _keeping_batch(whole: Program) -> Program:
    sinks = (replace(sink, keeps_batch=True) if isinstance(sink, Fold) else sink for sink in whole.sinks)
    return program(*sinks, conditions=whole.conditions)


def through_older_vmap(evaluate: Evaluate, call: Call, values: Sequence[Any], level: int = 1) -> Sequence[torch.Tensor]:
    """`is_grads_batched` and `vectorize=True` use a vmap that predates torch.func, and that calls no rule of ours."""
    hidden = [
        isinstance(value, torch.Tensor) and torch._C._functorch.is_legacy_batchedtensor(value) for value in values
    ]
    if not any(hidden):
        return evaluate(call, values)
    # Nothing tells a tensor's levels. One that lacks this level gets an axis of size 1, which broadcasts.
    opened = [
        torch._remove_batch_dim(value, level, 1, 0) if flag else value
        for value, flag in zip(values, hidden, strict=True)
    ]
    size = next((value.shape[0] for value, flag in zip(opened, hidden, strict=True) if flag and value.shape[0] != 1), 1)

    def deeper(call: Call, values: Sequence[Any]) -> Sequence[torch.Tensor]:
        return through_older_vmap(evaluate, call, values, level + 1)

    stacks = mapped(deeper, call, opened, [0 if flag else None for flag in hidden], size)
    return [stack[0] if size == 1 else torch._add_batch_dim(stack, 0, level) for stack in stacks]
