"""Programs under torch's autograd. The backward pass is a Program too, so every order works."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from portalazy._compiler import autodiff
from portalazy._runtime.call import Call, Number
from portalazy._runtime.preparation import prepare
from portalazy._runtime.runner import run
from portalazy.torch._dynamo import untraced


def is_tracked(values: Sequence[Any]) -> bool:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("torch.func transforms do not reach lazy tensors. Use torch.autograd.grad.")
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    # A tangent does not show in requires_grad, and would be dropped in silence.
    if forward_ad._current_level >= 0 and any(map(_has_tangent, tensors)):
        raise NotImplementedError("Forward-mode derivatives do not reach lazy tensors. Use torch.autograd.grad.")
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def fold(call: Call, values: Sequence[Any]) -> Sequence[torch.Tensor]:
    if is_tracked(values):
        return _Fold.apply(call, *values)  # type: ignore[no-any-return, no-untyped-call]
    return run(call, values)


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *values: Any) -> tuple[torch.Tensor, ...]:
        # Another device's functions round otherwise, and the gradient of logsumexp needs the same bits.
        call = call if call.named else call._replace(named=prepare(call, values).backend)
        results = run(call, values)
        outputs = list(zip(results, call.program.results, strict=True))
        ctx.call = call
        ctx.numbers = [None if isinstance(value, torch.Tensor) else value for value in values]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(out for out, field in outputs if not (field.differentiable and field.dtype.is_float))
        )
        # A result that is not saved stays the user's to edit in place.
        ctx.save_for_backward(
            *(value if isinstance(value, torch.Tensor) else None for value in values),
            *(out if field.needed_for_gradient else None for out, field in outputs),
        )
        return tuple(results)

    @staticmethod
    @untraced
    def backward(ctx: Any, *adjoints: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, count = ctx.call, len(ctx.numbers)
        values: list[Any] = [*ctx.saved_tensors, *adjoints]
        for slot, number in enumerate(ctx.numbers):
            if number is not None:
                values[slot] = number
        wanted = frozenset(slot for slot, needed in enumerate(ctx.needs_input_grad[1:]) if needed)

        batched = frozenset(slot for slot in wanted if values[slot].shape[:-2].numel() != 1)
        seeded = tuple(seed is not None for seed in adjoints)
        derivative, slots = autodiff.backward(call.program, count, wanted, batched, seeded)
        # Tensors that it does not read must not tie it to their history.
        read = set(derivative.array_slots)
        passed = [value if slot in read or isinstance(value, Number) else None for slot, value in enumerate(values)]
        results = fold(call._replace(program=derivative, is_users=False), passed) if slots else ()

        gradients: dict[int, torch.Tensor] = {}
        for slot, result in zip(slots, results, strict=True):
            result = result.sum_to_size(values[slot].shape)
            gradients[slot] = gradients[slot] + result if slot in gradients else result
        # As in torch, a formula that is flat in an input gives it zeros, and not nothing.
        gradients |= {slot: torch.zeros_like(values[slot]) for slot in wanted - gradients.keys()}
        return None, *(gradients.get(slot) for slot in range(count))
