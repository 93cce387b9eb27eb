"""Runs a Call under torch's autograd and torch.func. Each derivative is a Call too, so they compose to any order."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from portalazy._compiler.planning.target import Policy
from portalazy._frontend.evaluation import derivatives
from portalazy._runtime.call import Call
from portalazy._runtime.devices.device_set import Device
from portalazy._runtime.host import HostMemory
from portalazy.torch import _internals
from portalazy.torch._autograd.launching import launch
from portalazy.torch._compile.boundary import untraced
from portalazy.torch._compile.fold_op import DeviceToken, traced_launch
from portalazy.torch._internals import are_transforms_active, dual_level, is_tracing

Tensors = Sequence[torch.Tensor]

_OPS = derivatives.ArrayOps(
    zeros_like=torch.zeros_like,
    cast=torch.Tensor.to,
    move_axis=torch.movedim,
    broadcast_to=torch.Tensor.expand,
    sum_to_shape=torch.Tensor.sum_to_size,
)


def is_tracked(values: Sequence[Any]) -> bool:
    """Whether results computed from these values must carry derivatives."""
    if are_transforms_active():
        return True  # A mapped tensor does not show whether the one inside it needs a gradient.
    if dual_level() >= 0 and any(has_tangent(each) for each in values if isinstance(each, torch.Tensor)):
        return True
    if torch.is_grad_enabled():
        for value in values:
            if getattr(value, "requires_grad", False):
                return True
    return False


def has_tangent(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided:
        return False  # torch gives a sparse tensor no tangent, and raises when asked for one.
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether this is an ordinary tensor, and not a subclass, a fake tensor or a wrapper of torch.func."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not _internals.is_wrapped(tensor)


def fold(call: Call, values: Sequence[Any]) -> Tensors:
    """Return the call's results, computed in the cheapest way that gives torch the derivatives it needs."""
    if are_transforms_active():
        return OpaqueCall(call).apply(values)
    if call.program.results[0].differentiable and is_tracked(values):
        return OpaqueCall(call).apply(values)
    if _internals.is_jit_tracing():
        raise NotImplementedError("torch.jit.trace would take a reduction for a constant. Use torch.compile.")
    return traced_launch(call, values)[0] if is_tracing() else launch(call, values)[0]


class DeviceUsed:
    """Holds the device and the policy that a call ran with, once it has run.

    Its derivatives must use the same: another would round differently, and the gradient of logsumexp needs to
    recompute exactly the same values.
    """

    backend: Device | DeviceToken | None = None
    policy: Policy | None = None  # A token holds its own.


class OpaqueCall:
    """A Call as one opaque argument of an autograd Function. torch.func would take the Call, a tuple, apart."""

    __slots__ = ("call", "device")

    def __init__(self, call: Call, device: DeviceUsed | None = None) -> None:
        self.call = call
        self.device = device or DeviceUsed()

    def apply(self, values: Sequence[Any]) -> Tensors:
        """Run the call through an autograd Function, which records it for differentiation."""
        function = _TransformedFold if are_transforms_active() else _Fold
        return function.apply(self, *values)  # type: ignore[no-any-return, no-untyped-call]

    def launch(self, values: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        """Run the call below autograd, and note the device that it ran on."""
        if is_tracing():
            results, self.device.backend = traced_launch(self.call, values)
            return tuple(results)
        results, (self.device.backend, self.device.policy) = launch(self.call, values)
        if isinstance(self.call.memory, HostMemory):  # The distributed ring runs NumPy's calls here too.
            return tuple(results)
        # A strategy may return a reshaped view, and autograd forbids in-place edits of a view that a Function made.
        return tuple(map(torch.Tensor.detach, results))

    def evaluate_derivative(self, call: Call, values: Sequence[Any]) -> Tensors:
        """Evaluate a Call that is derived from this one, on the device where this one ran."""
        device: Any = self.device.backend
        policy = self.device.policy
        if isinstance(device, DeviceToken) and not is_tracing():
            device, policy = device.backend, device.policy
        passed, is_legacy_batched = list(values), False
        for slot, value in enumerate(values):
            if isinstance(value, torch.Tensor):
                # The function that torch.func.vjp returns runs after its transform has ended, on wrapped tensors.
                passed[slot] = _internals.unwrap_if_dead(value)
                is_legacy_batched |= _internals.is_legacy_batched(passed[slot])
        call = call._replace(device=device, policy=policy)
        return (_fold_under_legacy_vmap if is_legacy_batched else fold)(call, passed)


def _fold_under_legacy_vmap(call: Call, values: Sequence[Any], level: int = 1) -> Tensors:
    """`is_grads_batched` and `vectorize=True` use a vmap that predates torch.func and calls no Function's rule.

    A tensor does not say which of that vmap's levels it has, so this takes them off in turn until none is left.
    """
    axes = [0 if isinstance(value, torch.Tensor) and _internals.is_legacy_batched(value) else None for value in values]
    if 0 not in axes:
        return fold(call, values)
    stacks, size = list(values), 1
    for slot, axis in enumerate(axes):
        if axis is not None:
            stacks[slot] = _internals.legacy_stack(values[slot], level)
            size = stacks[slot].shape[0] if size == 1 else size
    results = derivatives.vmap(_OPS, partial(_fold_under_legacy_vmap, level=level + 1), call, stacks, axes, size)
    return [stack[0] if size == 1 else _internals.add_legacy_batch_axis(stack, 0, level) for stack in results]


def _save(ctx: Any, opaque: OpaqueCall, values: Sequence[Any], results: Tensors) -> None:
    """Store in `ctx` what the derivative rules need."""
    saved, others = list(values), {}
    for slot, value in enumerate(values):
        if value is not None and not isinstance(value, torch.Tensor):
            saved[slot], others[slot] = None, value
    constants = []
    for out, field in zip(results, opaque.call.program.results, strict=True):
        # Only the results that the gradient needs are saved, so that the user may edit the others in place.
        saved.append(out if field.needed_for_gradient else None)
        if not (field.differentiable and field.dtype.is_float):
            constants.append(out)
    ctx.opaque, ctx.others = opaque, others
    ctx.set_materialize_grads(False)
    if constants:
        ctx.mark_non_differentiable(*constants)
    ctx.save_for_backward(*saved)
    if dual_level() >= 0 or are_transforms_active():
        ctx.save_for_forward(*saved)
        ctx.layouts = [(out.shape, out.dtype, out.device) for out in results]


def _saved(ctx: Any) -> list[Any]:
    """Return the call's values and then its results, as `_save` stored them."""
    values = list(ctx.saved_tensors)
    for slot, other in ctx.others.items():
        values[slot] = other
    return values


@untraced
def _backward(ctx: Any, *adjoints: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    return None, *gradients_of(ctx.opaque, _saved(ctx), ctx.needs_input_grad[1:], adjoints)


def gradients_of(opaque: OpaqueCall, saved: list[Any], needs: Sequence[bool], adjoints: Sequence[Any]) -> list[Any]:
    """Return `derivatives.vjp` of the call, computed with torch's tensors."""
    return derivatives.vjp(_OPS, opaque.evaluate_derivative, opaque.call, saved, needs, adjoints)


@untraced
def _jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    opaque = ctx.opaque

    def evaluate(call: Call, values: Sequence[Any]) -> Any:
        with _internals.forward_mode_enabled(False):  # These values have tangents at this very level.
            return opaque.evaluate_derivative(call, values)

    saved = _saved(ctx)
    # torch calls this rule with forward mode off. An outer jvp would then miss the arithmetic here, and give zeros.
    with _internals.forward_mode_enabled(True):
        found = derivatives.jvp(_OPS, evaluate, opaque.call, saved, tangents)
    for position, (field, (shape, dtype, device)) in enumerate(
        zip(opaque.call.program.results, ctx.layouts, strict=True)
    ):
        if found[position] is None and field.differentiable and field.dtype.is_float:
            found[position] = torch.zeros(shape, dtype=dtype, device=device)
    return tuple(found)


class _Fold(torch.autograd.Function):
    """A Call as an autograd Function."""

    @staticmethod
    def forward(ctx: Any, opaque: OpaqueCall, *values: Any) -> tuple[torch.Tensor, ...]:
        results = opaque.launch(values)
        _save(ctx, opaque, values, results)
        return results

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)


class _TransformedFold(torch.autograd.Function):
    """`_Fold` in the form that torch.func needs, which takes three times as long to call."""

    @staticmethod
    def forward(opaque: OpaqueCall, *values: Any) -> tuple[torch.Tensor, ...]:
        return opaque.launch(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        _save(ctx, inputs[0], inputs[1:], output)

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], opaque: OpaqueCall, *values: Any
    ) -> tuple[Tensors, tuple[int, ...]]:
        def evaluate(call: Call, stacks: Sequence[Any]) -> Tensors:
            return OpaqueCall(call, opaque.device).apply(stacks)

        results = derivatives.vmap(_OPS, evaluate, opaque.call, values, in_dims[1:], info.batch_size)
        return tuple(results), (0,) * len(results)
