"""The derivatives of a linear solve. They are solves too, so every order works."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from portalazy._frontend.linalg.operators import LinearOperator, conjugate_gradient
from portalazy._frontend.tensor.masking import Condition
from portalazy.torch._autograd.fold import has_memory
from portalazy.torch._autograd.recomputing import opened, refilled
from portalazy.torch._compile.fake_mode import is_tracing, leave_out
from portalazy.torch._compile.guards import untraced


def solution(system: LinearOperator, b: torch.Tensor) -> Any:
    if is_tracing():
        leave_out("solve")
        return system.times(b)
    if torch._C._functorch.is_legacy_batchedtensor(b):
        return _through_older_vmap(system, b)
    inputs = [system.alpha, *(opened(value)[0] for value in system.formula.values)]
    inputs[1 + system.slot] = None
    tested = [opened(value)[0] for value in _values_of_conditions(system)]
    inputs += [value.detach() if isinstance(value, torch.Tensor) else value for value in tested]
    return _Solve.apply(_Matrix(system), b, *inputs)  # type: ignore[no-untyped-call]


def _stacked(system: LinearOperator, size: int) -> LinearOperator:
    """The same matrix, for a stack of right-hand sides."""
    frame = system.formula.frame
    return system._replace(formula=system.formula._replace(frame=frame._replace(batch=(size, *frame.batch))))


def _through_older_vmap(system: LinearOperator, b: torch.Tensor, level: int = 1) -> Any:
    """That of `is_grads_batched` and `vectorize=True`, which calls no rule of ours."""
    if not torch._C._functorch.is_legacy_batchedtensor(b):
        return solution(system, b)
    stack = torch._remove_batch_dim(b, level, 1, 0)  # If b lacks this level, it gets an axis of size 1.
    found = _through_older_vmap(_stacked(system, stack.shape[0]), stack, level + 1)
    return found[0] if stack.shape[0] == 1 else torch._add_batch_dim(found, 0, level)


def _values_of_conditions(system: LinearOperator) -> list[Any]:
    return [value for term in system.formula.frame.mask if isinstance(term, Condition) for value in term.holds.values]


def _filled(system: LinearOperator, values: Sequence[Any]) -> LinearOperator:
    """With other values: alpha, then those of the formula, then those of each condition in its mask."""
    return system._replace(alpha=values[0], formula=refilled(system.formula, iter(values[1:])))


class _Matrix:
    """A System without its values, which autograd must see as inputs. torch.func would take a tuple apart."""

    def __init__(self, system: LinearOperator) -> None:
        self._sources = [opened(value)[1] for value in (*system.formula.values, *_values_of_conditions(system))]
        self._system = _filled(system, [None] * (1 + len(self._sources)))

    def of(self, inputs: Sequence[Any]) -> LinearOperator:
        pairs = zip(self._sources, inputs[1:], strict=True)
        values = [value if source is None else source(value) for source, value in pairs]
        return _filled(self._system, [inputs[0], *values])

    def times(self, vector: torch.Tensor, inputs: Sequence[Any], varied: Sequence[int]) -> Callable[..., Any]:
        """The product with a fixed vector, as a function of some of the inputs."""

        def product(*values: torch.Tensor) -> Any:
            given = dict(zip(varied, values, strict=True))
            return self.of([given.get(index, value) for index, value in enumerate(inputs)]).times(vector)

        return product


def _recalled(ctx: Any) -> tuple[torch.Tensor, list[Any]]:
    found, *saved = ctx.saved_tensors
    return found, [other if value is None else value for value, other in zip(saved, ctx.others, strict=True)]


def _pulled_back(function: Callable[..., Any], inputs: Sequence[torch.Tensor], adjoint: Any) -> Any:
    if torch._C._are_functorch_transforms_active() or not all(map(has_memory, inputs)):
        return torch.func.vjp(function, *inputs)[1](adjoint)
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # New views, through which nothing else depends on the inputs.
        views = [value.view_as(value) if value.layout is torch.strided else value.clone() for value in inputs]
        return torch.autograd.grad(function(*views), views, adjoint, create_graph=keeps_graph)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(matrix: _Matrix, b: torch.Tensor, *inputs: Any) -> Any:
        return conjugate_gradient(matrix.of(inputs), b)

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.matrix, _, *inputs = arguments
        ctx.others = [None if isinstance(value, torch.Tensor) else value for value in inputs]
        saved = (output, *(value if isinstance(value, torch.Tensor) else None for value in inputs))
        ctx.save_for_backward(*saved)
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(*saved)

    @staticmethod
    @untraced
    def backward(ctx: Any, adjoint: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """From A a = b: b's gradient g solves A' g = adjoint, and A's inputs get that of -g . (A a) at a fixed a."""
        found, inputs = _recalled(ctx)
        try:
            to_b = solution(ctx.matrix.of(inputs).transposed(), adjoint)
        except RuntimeError as error:
            error.add_note("This was in the gradient of solve, which solves the same matrix for another vector.")
            raise
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        gradients = {}
        if wanted:
            product = ctx.matrix.times(found if torch.is_grad_enabled() else found.detach(), inputs, wanted)
            gradients = dict(zip(wanted, _pulled_back(product, [inputs[k] for k in wanted], -to_b), strict=True))
        return None, to_b, *map(gradients.get, range(len(inputs)))

    @staticmethod
    @untraced
    def jvp(ctx: Any, _: None, of_b: torch.Tensor, *tangents: torch.Tensor | None) -> Any:
        """A da = db - dA a. Forward mode cannot nest here, so dA a is the transpose of a transpose."""
        found, inputs = _recalled(ctx)
        varied = [k for k, tangent in enumerate(tangents) if tangent is not None and inputs[k].is_floating_point()]
        # torch turns forward mode off in this rule, and an outer jvp would then get zeros.
        with forward_ad._set_fwd_grad_enabled(True):
            for index in varied:
                inputs[index] = forward_ad.unpack_dual(inputs[index]).primal  # type: ignore[no-untyped-call]
            if varied:
                transpose = torch.func.vjp(ctx.matrix.times(found, inputs, varied), *(inputs[k] for k in varied))[1]
                (change,) = torch.func.vjp(transpose, torch.zeros_like(found))[1](tuple(tangents[k] for k in varied))
                of_b = of_b - change
            return solution(ctx.matrix.of(inputs), of_b)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], matrix: _Matrix, *arguments: Any) -> tuple[torch.Tensor, int]:
        b, *inputs = arguments
        if all(axis is None for axis in in_dims[2:]):
            return solution(_stacked(matrix.of(inputs), info.batch_size), b.movedim(in_dims[1], 0)), 0
        solutions = []
        for entry in range(info.batch_size):
            pairs = zip(arguments, in_dims[1:], strict=True)
            b, *inputs = (value if axis is None else value.select(axis, entry) for value, axis in pairs)
            solutions.append(solution(matrix.of(inputs), b))
        return torch.stack(solutions), 0
