"""Gradient checkpointing for functions of formulas: autograd stores their arrays, and recomputes the rest.

`torch.utils.checkpoint` would fail under torch.func, miss edits of the arrays, and store everything for a second
derivative.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from portalazy._frontend.inputs import reading, snapshots
from portalazy._frontend.inputs.formula import Formula
from portalazy._frontend.inputs.pair_arrays import PairArray
from portalazy._frontend.inputs.patterns import all_values, with_values
from portalazy._frontend.inputs.sparse_matrix import SparseMatrix
from portalazy._runtime import tolerance
from portalazy._runtime.devices import explicit
from portalazy.torch._autograd.fold import has_memory, is_tracked
from portalazy.torch._compile.boundary import untraced
from portalazy.torch._compile.fake_mode import leave_out
from portalazy.torch._internals import (
    are_transforms_active,
    dual_level,
    forward_mode_enabled,
    is_legacy_batched,
    is_tracing,
)

Function = Callable[..., Sequence[Tensor]]


def recomputed(functions: Sequence[Callable[..., Tensor]], formulas: Sequence[Formula]) -> list[Tensor]:
    """Return `function(*formulas)` for each function. Derivatives call it again, and store nothing that it makes."""
    formulas = reading.current(formulas)
    needs_gradient = is_tracked([unpacked(value)[0] for formula in formulas for value in formula.values])
    if needs_gradient and is_tracing() and not are_transforms_active() and dual_level() < 0:
        with suppress(NotImplementedError):  # Only torch.compile can run this outside its graph.
            leave_out("A lazy product")
    if not needs_gradient or is_tracing():
        return [function(*formulas) for function in functions]

    formulas = list(map(snapshots.of_formula, formulas))
    values = [unpacked(value) for formula in formulas for value in all_values(formula)]
    tensors = [inner for inner, _ in values if isinstance(inner, Tensor)]
    # Autograd must hold the tensors, and nothing else may: under torch.func they belong to one level.
    others = [(None if isinstance(inner, Tensor) else inner, repack) for inner, repack in values]
    emptied = [with_values(formula, iter([None] * len(values))) for formula in formulas]
    device, asked = explicit.selected(), tolerance.current()

    def of_tensors(function: Callable[..., Tensor], *given: Tensor) -> Sequence[Tensor]:
        rest = iter(given)
        inners = ((next(rest) if other is None else other, repack) for other, repack in others)
        repacked = (repack(inner) if repack else inner for inner, repack in inners)
        with nullcontext() if explicit.selected() is device else explicit.use(device), tolerance.restored(asked):
            return (function(*(with_values(formula, repacked) for formula in emptied)),)

    return [_checkpointed(partial(of_tensors, function), *tensors)[0] for function in functions]


def unpacked(value: Any) -> tuple[Any, Callable[[Any], Any] | None]:
    """Return the tensor inside a `Vij` value, which autograd must see, and a function that packs a tensor likewise.

    Any other value is returned as it is, with None.
    """
    if isinstance(value, PairArray):
        return value.array, PairArray
    if isinstance(value, SparseMatrix) and value.array is not None:
        return value.array, value.with_array
    return value, None


def _checkpointed(function: Function, *inputs: Tensor) -> Sequence[Tensor]:
    return _Recomputed.apply(function, *inputs)  # type: ignore[no-any-return, no-untyped-call]


def _vjp(function: Function, count: int, varied: Sequence[int], *arguments: Tensor) -> Sequence[Tensor]:
    """Return the gradients of the `varied` inputs. `arguments` are `count` inputs, and then the adjoints."""
    inputs, adjoints = list(arguments[:count]), arguments[count:]

    def of_varied(*values: Tensor) -> Sequence[Tensor]:
        given = dict(zip(varied, values, strict=True))
        return tuple(function(*(given.get(index, value) for index, value in enumerate(inputs))))

    chosen = [inputs[index] for index in varied]
    if are_transforms_active() or not all(map(has_memory, chosen)):
        return torch.func.vjp(of_varied, *chosen)[1](adjoints)  # type: ignore[no-any-return]
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Differentiating new tensors leaves out every other path by which the results depend on the inputs.
        views = [x.view_as(x) if keeps_graph and x.requires_grad else x.detach().requires_grad_() for x in chosen]
        seeded = [pair for pair in zip(of_varied(*views), adjoints, strict=True) if pair[0].requires_grad]
        results, seeds = zip(*seeded, strict=True) if seeded else ((), ())
        return torch.autograd.grad(results, views, seeds, create_graph=keeps_graph, materialize_grads=True)


def _jvp(function: Function, count: int, varied: Sequence[int], *arguments: Tensor) -> Sequence[Tensor]:
    """Return the results' tangents. `arguments` are `count` inputs, and then the tangents of the `varied` ones.

    Forward mode cannot nest, so this transposes `_vjp`.
    """
    inputs, tangents = arguments[:count], arguments[count:]
    zeros = [torch.zeros_like(result) for result in function(*inputs)]
    transpose = partial(_vjp, function, count, varied, *inputs)
    return _vjp(transpose, len(zeros), range(len(zeros)), *zeros, *tangents)


class _Recomputed(torch.autograd.Function):
    """A checkpointed call of a function. Its derivatives are checkpointed too, so no order stores more."""

    @staticmethod
    def forward(function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        # Cloned, because a gradient may be one of the inputs, or a small view that keeps a large tensor alive.
        return tuple(result.clone() for result in function(*inputs))

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], output: Any) -> None:
        ctx.function, *inputs = arguments
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    @untraced
    def backward(ctx: Any, *adjoints: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        varied = [index for index, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        derivative = partial(_vjp, ctx.function, len(inputs), varied)
        # An autograd Function cannot take the legacy vmap's tensors, which `is_grads_batched` makes.
        is_stacked = any(map(is_legacy_batched, adjoints))
        found = derivative(*inputs, *adjoints) if is_stacked else _checkpointed(derivative, *inputs, *adjoints)
        return None, *map(dict(zip(varied, found, strict=True)).get, range(len(inputs)))

    @staticmethod
    @untraced
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Sequence[Tensor]:
        # torch turns forward mode off in this rule, and an outer jvp would then get zeros.
        with forward_mode_enabled(True):
            inputs = [forward_ad.unpack_dual(each).primal for each in ctx.saved_tensors]  # type: ignore[no-untyped-call]
            given = {k: each for k, each in enumerate(tangents) if each is not None and inputs[k].is_floating_point()}
            return _checkpointed(partial(_jvp, ctx.function, len(inputs), list(given)), *inputs, *given.values())

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], function: Function, *inputs: Tensor) -> tuple[Any, ...]:
        results = _checkpointed(torch.func.vmap(function, in_dims[1:]), *inputs)
        return results, (0,) * len(results)
