"""Runs one trial through portalazy and through dense torch, and pairs up their results."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

import portalazy.numpy
import portalazy.torch
from portalazy.conformance.cases import Case
from portalazy.conformance.operations import side_by_side
from portalazy.conformance.records import REAL, Input
from portalazy.conformance.samples import draw, role_of
from portalazy.conformance.trials import Spelling, Trial

# torch has one forward-mode level for the whole process, and cases run on several threads.
_FORWARD_MODE = threading.Lock()


class WrongForm(Exception):
    """A result has the wrong type, shape, dtype or device, so its values cannot be compared."""


@dataclass(frozen=True)
class Observation:
    """One of our results beside its reference. `check` says which: the values, the indices or a derivative."""

    record: str
    check: str
    got: Tensor
    expected: Tensor
    precision: str  # The coarsest float type on the way to `got`.


def inputs_of(case: Case) -> list[tuple[str, int, Input]]:
    """The case's inputs, each with its record's name and its position there.

    The reduction's come after the formulas'.
    """
    subject = case.subject
    if len(subject.formulas) == 1:
        specs = subject.formulas[0].inputs + subject.reduction.inputs
        return [(subject.name, *item) for item in enumerate(specs)]
    return [(formula.name, *item) for formula in subject.formulas for item in enumerate(formula.inputs)]


def _lazy_input(spec: Input, role: str, array: Any, spelling: Spelling) -> Any:
    library: Any = portalazy.numpy if spelling == "numpy" else portalazy.torch
    if not spec.lazy:
        return array
    if role == "parameter" and array.ndim == 2:
        return library.Pm(array[0], placement=spec.placement)
    if role == "parameter" or spelling == "indexed":
        return library.LazyTensor(
            array[..., None, :] if role == "row" else array[..., None, :, :], placement=spec.placement
        )
    return (library.Vi if role == "row" else library.Vj)(array, placement=spec.placement)


def lazy_formula(case: Case, arrays: Sequence[Any], spelling: Spelling) -> tuple[Any, int, list[Any]]:
    """The subject's formulas as one LazyTensor, the `dim` to reduce, and the reduction's own inputs."""
    specs = (spec for _, _, spec in inputs_of(case))
    inputs = (_lazy_input(spec, role_of(spec, case), x, spelling) for spec, x in zip(specs, arrays, strict=True))
    parts = tuple(formula.lazy(*[next(inputs) for _ in formula.inputs]) for formula in case.subject.formulas)
    whole = parts[0] if len(parts) == 1 else type(parts[0]).cat(parts, -1)
    return whole, max(array.ndim for array in arrays) - 2 + (case.axis == "j"), list(inputs)


def _dense(case: Case, leaves: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], list[int]]:
    """The reference's results, and the width of each formula."""
    kept = "row" if case.axis == "j" else "column"
    inputs = (
        leaf.unsqueeze(-2 if role_of(spec, case) == kept else -3)
        for (_, _, spec), leaf in zip(inputs_of(case), leaves, strict=True)
    )
    parts = [(f.dense or f.lazy)(*[next(inputs) for _ in f.inputs]) for f in case.subject.formulas]
    results = case.subject.reduction.dense(side_by_side(*parts), *inputs)
    return _as_tuple(results), [part.shape[-1] for part in parts]


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _widened(array: Any) -> Tensor:
    """The array as an input of the reference: in float64, int64 or bool."""
    tensor = torch.tensor(array)
    return tensor if tensor.dtype == torch.bool else tensor.double() if tensor.is_floating_point() else tensor.long()


def _argument(array: Any, spelling: Spelling, device: torch.device) -> Any:
    """The array as the trial passes it to portalazy: as it is, as a contiguous tensor, or as a tensor with gaps."""
    if spelling == "numpy":
        return array
    # NumPy gives an empty array zero strides, which would read as another broadcasting pattern and cost a compile.
    tensor = torch.from_numpy(array).to(device).clone(memory_format=torch.contiguous_format)
    return tensor.repeat_interleave(2, -1)[..., ::2] if spelling == "strided" else tensor


def _checked(result: Any, like: Any, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """The result as a tensor.

    Raises unless it has this shape and dtype, and the type and device of the input `like`.
    """
    if type(result) is not type(like):
        raise WrongForm(f"got a {type(result).__name__} for inputs of type {type(like).__name__}")
    if isinstance(result, Tensor) and result.device != like.device:
        raise WrongForm(f"got a tensor on {result.device} for inputs on {like.device}")
    tensor = torch.as_tensor(result)
    if tensor.shape != shape or tensor.dtype != dtype:
        raise WrongForm(f"got {tensor.dtype} of shape {tuple(tensor.shape)}, not {dtype} of shape {tuple(shape)}")
    return tensor


def _pull_back(
    outputs: Sequence[Tensor], weights: Sequence[Tensor], inputs: Sequence[Tensor], again: bool
) -> list[Tensor]:
    """The gradients of the weighted sum of `outputs`, with zeros where autograd gives none.

    `again` keeps them differentiable.
    """
    live = [(output, weight) for output, weight in zip(outputs, weights, strict=True) if output.requires_grad]
    gradients: Sequence[Tensor | None] = [None] * len(inputs)
    if live:
        tops, seeds = zip(*live, strict=True)
        gradients = torch.autograd.grad(tops, inputs, seeds, create_graph=again, allow_unused=True)
    return [
        torch.zeros_like(x) if gradient is None else gradient for x, gradient in zip(inputs, gradients, strict=True)
    ]


def _derivatives(output: Tensor, leaves: Sequence[Tensor], order: int, seed: int) -> list[list[Tensor]]:
    """The first derivatives for each leaf. For order 2, also the second derivatives and their directions.

    The second derivatives end with one more, with respect to the output's weights. That one equals the output's
    forward-mode tangent along the directions, so it is the reference for that too.
    """
    random = np.random.default_rng(seed)

    def weights(like: Tensor) -> Tensor:
        # Exact in float32, so that both sides get the same; positive, so that they add no cancellation.
        return torch.tensor(random.integers(128, 384, tuple(like.shape)) / 256, dtype=like.dtype, device=like.device)

    cotangent = weights(output).requires_grad_(order > 1)
    first = _pull_back([output], [cotangent], leaves, again=order > 1)
    if order == 1:
        return [first]
    directions = [weights(leaf) for leaf in leaves]
    return [first, _pull_back(first, directions, [*leaves, cotangent], again=False), directions]


def _tangent(case: Case, trial: Trial, arguments: Sequence[Tensor], directions: dict[int, Tensor]) -> Tensor:
    """The result's forward-mode derivative. `directions` has a tangent for some of the arguments, by position."""
    dual: Any = forward_ad  # It has no annotations.
    with _FORWARD_MODE, dual.dual_level(), torch.no_grad():
        duals = [dual.make_dual(x, directions[k]) if k in directions else x for k, x in enumerate(arguments)]
        formula, dim, extras = lazy_formula(case, duals, trial.spelling)
        result, tangent = dual.unpack_dual(_as_tuple(case.subject.reduction.lazy(formula, dim, *extras))[0])
    return torch.zeros_like(result) if tangent is None else tangent


def observe(case: Case, trial: Trial, device: torch.device, seed: int) -> Iterator[Observation]:
    """Run a trial on the device in use. Yields the values of each record, and then the derivatives for each input."""
    subject, inputs = case.subject, inputs_of(case)
    random = np.random.default_rng(seed)
    arrays = [draw(spec, case, trial, random) for _, _, spec in inputs]
    arguments = [_argument(array, trial.spelling, device) for array in arrays]
    leaves = [_widened(array) for array in arrays]
    real = [k for k, leaf in enumerate(leaves) if trial.order and leaf.is_floating_point()]
    for k in real:
        arguments[k].requires_grad_()
        leaves[k].requires_grad_()

    references, widths = _dense(case, leaves)
    formula, dim, extras = lazy_formula(case, arguments, trial.spelling)
    results = _as_tuple(subject.reduction.lazy(formula, dim, *extras))
    if len(results) != len(references):
        raise WrongForm(f"got {len(results)} results, not {len(references)}")
    declared = subject.formulas[0].dtype
    precision = case.dtype if declared == REAL else declared

    def by_record(check: str, got: Tensor, expected: Tensor) -> Iterator[Observation]:
        got, expected = got.detach().cpu(), expected.detach()
        if len(widths) == 1:
            yield Observation(subject.name, check, got, expected, precision)
            return
        for record, ours, theirs in zip(
            subject.formulas, torch.split(got, widths, -1), torch.split(expected, widths, -1), strict=True
        ):
            yield Observation(record.name, check, ours, theirs, precision)

    for number, (result, reference) in enumerate(zip(results, references, strict=True)):
        dtype = getattr(torch, precision) if reference.is_floating_point() else reference.dtype
        got = _checked(result, arguments[0], reference.shape, dtype)
        yield from by_record("indices" if number else "values", got, reference)

    if not (real and references[0].is_floating_point()):
        return
    ours = _derivatives(results[0], [arguments[k] for k in real], trial.order, seed)
    theirs = _derivatives(references[0], [leaves[k] for k in real], trial.order, seed)
    for name, gots, expecteds in zip(("first", "second"), ours, theirs, strict=False):
        for k, got, expected in zip(real, gots, expecteds, strict=False):
            record, position, spec = inputs[k]
            check = f"{name} derivative for input {position} ({role_of(spec, case)})"
            coarsest = "float32" if got.dtype == torch.float32 else precision
            yield Observation(record, check, got.detach().cpu(), expected.detach(), coarsest)
    if trial.order > 1:
        yield from by_record("second derivative for the output's weights", ours[1][-1], theirs[1][-1])
    if trial.order > 1 and case.forward:
        tangent = _tangent(case, trial, arguments, dict(zip(real, ours[2], strict=True)))
        yield from by_record("forward-mode derivative", tangent, theirs[1][-1])
