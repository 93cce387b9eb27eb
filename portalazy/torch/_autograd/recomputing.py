"""Functions of formulas whose derivatives compute them again, so that autograd stores only the formulas' arrays.

`torch.utils.checkpoint` would fail under torch.func, miss edits of the arrays, and store all for a second derivative.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

from portalazy._frontend.inputs import reading, snapshots
from portalazy._frontend.inputs.formula import Formula
from portalazy._frontend.inputs.pair_arrays import PairArray
from portalazy._frontend.inputs.sparse_matrix import SparseMatrix
from portalazy._frontend.tensor.masking import Condition
from portalazy._runtime.devices import explicit
from portalazy.torch._autograd.fold import has_memory, is_tracked
from portalazy.torch._compile.fake_mode import is_tracing, leave_out
from portalazy.torch._compile.guards import untraced

Function = Callable[..., Sequence[Tensor]]


def recomputed(functions: Sequence[Callable[..., Tensor]], formulas: Sequence[Formula]) -> list[Tensor]:
    """Each `function(*formulas)`."""
    formulas = reading.current(formulas)
    needs_gradient = is_tracked([opened(value)[0] for formula in formulas for value in formula.values])
    if needs_gradient and is_tracing() and not _are_functorch_transforms_active() and forward_ad._current_level < 0:
        with suppress(NotImplementedError):  # Only torch.compile can run this outside its graph.
            leave_out("A lazy product")
    if not needs_gradient or is_tracing():
        return [function(*formulas) for function in functions]

    formulas = list(map(snapshots.of_formula, formulas))
    values = [opened(value) for formula in formulas for value in _all_values(formula)]
    tensors = [inner for inner, _ in values if isinstance(inner, Tensor)]
    # Autograd must hold the tensors, and nothing else may: under torch.func they belong to one level.
    others = [(None if isinstance(inner, Tensor) else inner, close) for inner, close in values]
    hollow = [refilled(formula, iter([None] * len(values))) for formula in formulas]
    named = explicit.selected()

    def of_tensors(function: Callable[..., Tensor], *given: Tensor) -> Sequence[Tensor]:
        rest = iter(given)
        inners = ((next(rest) if other is None else other, close) for other, close in others)
        whole = (close(inner) if close else inner for inner, close in inners)
        with nullcontext() if explicit.selected() is named else explicit.use(named):
            return (function(*(refilled(formula, whole) for formula in hollow)),)

    return [_again(partial(of_tensors, function), *tensors)[0] for function in functions]


def opened(value: Any) -> tuple[Any, Callable[[Any], Any] | None]:
    """The tensor inside a source of pair values, which autograd must see, and what makes such a source again."""
    if isinstance(value, PairArray):
        return value.array, PairArray
    if isinstance(value, SparseMatrix) and value.array is not None:
        return value.array, value.with_array
    return value, None


def _all_values(formula: Formula) -> list[Any]:
    conditions = (term.holds for term in formula.frame.mask if isinstance(term, Condition))
    return [value for each in (formula, *conditions) for value in each.values]


def refilled(formula: Formula, values: Iterator[Any]) -> Formula:
    """With the next of an iterator's values in the place of each of `_all_values`."""
    own = tuple(islice(values, len(formula.values)))
    mask = tuple(
        Condition(term.holds._replace(values=tuple(islice(values, len(term.holds.values)))))
        if isinstance(term, Condition)
        else term
        for term in formula.frame.mask
    )
    return Formula(formula.handle, own, formula.frame._replace(mask=mask))


def _again(function: Function, *inputs: Tensor) -> Sequence[Tensor]:
    return _Recomputed.apply(function, *inputs)  # type: ignore[no-any-return, no-untyped-call]


def _pulled_back(function: Function, count: int, varied: Sequence[int], *arguments: Tensor) -> Sequence[Tensor]:
    """The gradients of the `varied` inputs. The first `count` arguments are the inputs, and the rest the adjoints."""
    inputs, adjoints = list(arguments[:count]), arguments[count:]

    def of_varied(*values: Tensor) -> Sequence[Tensor]:
        given = dict(zip(varied, values, strict=True))
        return tuple(function(*(given.get(index, value) for index, value in enumerate(inputs))))

    chosen = [inputs[index] for index in varied]
    if _are_functorch_transforms_active() or not all(map(has_memory, chosen)):
        return torch.func.vjp(of_varied, *chosen)[1](adjoints)  # type: ignore[no-any-return]
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # New tensors, through which nothing else depends on the inputs.
        views = [x.view_as(x) if keeps_graph and x.requires_grad else x.detach().requires_grad_() for x in chosen]
        seeded = [pair for pair in zip(of_varied(*views), adjoints, strict=True) if pair[0].requires_grad]
        results, seeds = zip(*seeded, strict=True) if seeded else ((), ())
        return torch.autograd.grad(results, views, seeds, create_graph=keeps_graph, materialize_grads=True)


def _pushed_forward(function: Function, count: int, varied: Sequence[int], *arguments: Tensor) -> Sequence[Tensor]:
    """As `_pulled_back`, from the `varied` inputs' tangents. Forward mode cannot nest, so this transposes that."""
    inputs, tangents = arguments[:count], arguments[count:]
    zeros = [torch.zeros_like(result) for result in function(*inputs)]
    transpose = partial(_pulled_back, function, count, varied, *inputs)
    return _pulled_back(transpose, len(zeros), range(len(zeros)), *zeros, *tangents)


class _Recomputed(torch.autograd.Function):
    """Its derivatives are of its own kind, so every order stores as little."""

    @staticmethod
    def forward(function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        # A gradient may be one of the inputs, or a view of far more memory than it shows.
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
        derivative = partial(_pulled_back, ctx.function, len(inputs), varied)
        # A Function cannot take the stacks of `is_grads_batched`.
        is_stacked = any(map(torch._C._functorch.is_legacy_batchedtensor, adjoints))
        found = derivative(*inputs, *adjoints) if is_stacked else _again(derivative, *inputs, *adjoints)
        return None, *map(dict(zip(varied, found, strict=True)).get, range(len(inputs)))

    @staticmethod
    @untraced
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Sequence[Tensor]:
        # torch turns forward mode off in this rule, and an outer jvp would then get zeros.
        with forward_ad._set_fwd_grad_enabled(True):
            inputs = [forward_ad.unpack_dual(each).primal for each in ctx.saved_tensors]  # type: ignore[no-untyped-call]
            given = {k: each for k, each in enumerate(tangents) if each is not None and inputs[k].is_floating_point()}
            return _again(partial(_pushed_forward, ctx.function, len(inputs), list(given)), *inputs, *given.values())

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], function: Function, *inputs: Tensor) -> tuple[Any, ...]:
        results = _again(torch.func.vmap(function, in_dims[1:]), *inputs)
        return results, (0,) * len(results)
