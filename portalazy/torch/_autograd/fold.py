"""Programs under torch's autograd and torch.func. Each derivative is a Program too, so all compositions work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

from portalazy._compiler.autodiff import forward as tangents
from portalazy._compiler.autodiff import reverse
from portalazy._compiler.ir.program import Program
from portalazy._runtime.call import Call, Number
from portalazy._runtime.devices.device_set import Device
from portalazy.torch._autograd.launching import launch
from portalazy.torch._autograd.vmap import mapped, through_older_vmap
from portalazy.torch._compile.fake_mode import is_tracing
from portalazy.torch._compile.fold_op import DeviceToken, traced
from portalazy.torch._compile.guards import untraced

Tensors = Sequence[torch.Tensor]


def is_tracked(values: Sequence[Any]) -> bool:
    if _are_functorch_transforms_active():
        return True  # A mapped tensor does not show whether the one inside it needs a gradient.
    if forward_ad._current_level >= 0 and any(_has_tangent(each) for each in values if isinstance(each, torch.Tensor)):
        return True
    return torch.is_grad_enabled() and True in [getattr(value, "requires_grad", False) for value in values]


def _has_tangent(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided:
        return False  # torch gives a sparse tensor no tangent, and raises when asked for one.
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def has_memory(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not torch._C._functorch.is_functorch_wrapped_tensor(
        tensor
    )


def fold(call: Call, values: Sequence[Any]) -> Tensors:
    if _are_functorch_transforms_active():
        return _Job(call).apply(values)
    if call.program.results[0].differentiable and is_tracked(values):
        return _Job(call).apply(values)
    if torch._C._get_tracing_state():
        raise NotImplementedError("torch.jit.trace would take a reduction for a constant. Use torch.compile.")
    return traced(call, values)[0] if is_tracing() else launch(call, values)[0]


class _Device:
    """Where a call ran, and its derivatives must: another device rounds otherwise, and logsumexp needs its bits."""

    backend: Device | DeviceToken | None = None


class _Job:
    """A call as the argument of a Function. torch.func would take a tuple apart."""

    __slots__ = ("call", "device")

    def __init__(self, call: Call, device: _Device | None = None) -> None:
        self.call = call
        self.device = device or _Device()

    def apply(self, values: Sequence[Any]) -> Tensors:
        function = _TransformedFold if _are_functorch_transforms_active() else _Fold
        return function.apply(self, *values)  # type: ignore[no-any-return, no-untyped-call]

    def launch(self, values: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        if is_tracing():
            results, self.device.backend = traced(self.call, values)
        else:
            results, self.device.backend = launch(self.call, values)
        return tuple(results)

    def derive(self, program: Program, values: Sequence[Any]) -> Tensors:
        """The results of a Program that is derived from this call's."""
        if not program.sinks:
            return ()
        # Tensors that it does not read must not tie it to their history.
        read = set(program.array_slots)
        passed = [
            _unwrapped(value) if slot in read else value if isinstance(value, Number) else None
            for slot, value in enumerate(values)
        ]
        named: Any = self.device.backend
        if isinstance(named, DeviceToken) and not is_tracing():
            named = named.backend
        call = self.call._replace(program=program, device=named, checks_input=False)
        return through_older_vmap(fold, call, passed)


# The function that torch.func.vjp returns runs after its transform has ended, on tensors that are still wrapped.
_unwrapped = torch._C._functorch.unwrap_if_dead


def _remember(ctx: Any, job: _Job, values: Sequence[Any], results: Tensors) -> None:
    outputs = list(zip(results, job.call.program.results, strict=True))
    ctx.job = job
    ctx.others = [None if isinstance(value, torch.Tensor) else value for value in values]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(out for out, field in outputs if not (field.differentiable and field.dtype.is_float)))
    # A result that is not saved stays the user's to edit in place.
    saved = (
        *(value if isinstance(value, torch.Tensor) else None for value in values),
        *(out if field.needed_for_gradient else None for out, field in outputs),
    )
    ctx.save_for_backward(*saved)
    if forward_ad._current_level >= 0 or _are_functorch_transforms_active():
        ctx.save_for_forward(*saved)
        ctx.layouts = [(out.shape, out.dtype, out.device) for out in results]


def _recalled(ctx: Any) -> list[Any]:
    """The call's values, and then its results."""
    values = list(ctx.saved_tensors)
    for slot, other in enumerate(ctx.others):
        if other is not None:
            values[slot] = other
    return values


@untraced
def _backward(ctx: Any, *adjoints: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    return None, *gradients_of(ctx.job, _recalled(ctx), ctx.needs_input_grad[1:], adjoints)


def gradients_of(job: _Job, values: list[Any], needs: Sequence[bool], adjoints: Sequence[Any]) -> list[Any]:
    """One for each slot that `needs` it. `values` are the call's, and then its results."""
    count = len(needs)
    wanted = tuple([_wanted(slot, values[slot], job.call.batch) for slot, needed in enumerate(needs) if needed])
    seeded = tuple(seed is not None for seed in adjoints)
    derivative, slots = reverse.backward(job.call.program, count, wanted, seeded)

    gradients: dict[int, torch.Tensor] = {}
    for slot, result in zip(slots, job.derive(derivative, [*values, *adjoints]), strict=True):
        result = result.sum_to_size(values[slot].shape)
        gradients[slot] = gradients[slot] + result if slot in gradients else result
    # As in torch, a formula that is flat in an input gives it zeros, and not nothing.
    gradients |= {slot: torch.zeros_like(values[slot]) for slot, _, _ in wanted if slot not in gradients}
    return [gradients.get(slot) for slot in range(count)]


def _wanted(slot: int, array: torch.Tensor, batch: tuple[int, ...]) -> reverse.Wanted:
    own = [axis for axis, size in enumerate(array.shape[:-2], 2 - array.ndim) if size != 1]
    shared = [axis for axis, size in enumerate(batch, -len(batch)) if size != 1 and axis not in own]
    return reverse.Wanted(slot, bool(own), tuple(shared))


@untraced
def _jvp(ctx: Any, _: None, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    job, values = ctx.job, _recalled(ctx)
    seeded = frozenset(slot for slot, tangent in enumerate(given) if tangent is not None)
    derivative, numbers = tangents.forward(job.call.program, len(given), seeded)

    # torch calls this rule with forward mode off, so that an outer jvp would see nothing of plain arithmetic here and
    # give zeros. It stays off for the Program, whose inputs have tangents at this very level.
    with forward_ad._set_fwd_grad_enabled(True):
        seeds = [tangent if tangent is None else tangent.to(values[slot].dtype) for slot, tangent in enumerate(given)]
    terms = job.derive(derivative, [*values, *seeds])
    found: dict[int, torch.Tensor] = {}
    with forward_ad._set_fwd_grad_enabled(True):
        for number, term in zip(numbers, terms, strict=True):
            found[number] = found[number] + term if number in found else term
    for number, (field, (shape, dtype, device)) in enumerate(zip(job.call.program.results, ctx.layouts, strict=True)):
        if number not in found and field.differentiable and field.dtype.is_float:
            found[number] = torch.zeros(shape, dtype=dtype, device=device)
    return tuple(found.get(number) for number in range(len(ctx.layouts)))


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, *values: Any) -> tuple[torch.Tensor, ...]:
        results = job.launch(values)
        _remember(ctx, job, values, results)
        return results

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)


class _TransformedFold(torch.autograd.Function):
    """The same in the form that torch.func needs, which takes three times as long to call."""

    @staticmethod
    def forward(job: _Job, *values: Any) -> tuple[torch.Tensor, ...]:
        return job.launch(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        _remember(ctx, inputs[0], inputs[1:], output)

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], job: _Job, *values: Any) -> tuple[Tensors, tuple[int, ...]]:
        def evaluate(call: Call, stacks: Sequence[Any]) -> Tensors:
            return _Job(call, job.device).apply(stacks)

        results = mapped(evaluate, job.call, values, in_dims[1:], info.batch_size)
        return tuple(results), (0,) * len(results)
