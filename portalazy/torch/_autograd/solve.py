"""A linear solve under torch's autograd. Its derivatives are solves too, so every order works."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.autograd import forward_ad

from portalazy._frontend.linalg.operators import LinearOperator
from portalazy._frontend.linalg.solver import Solver
from portalazy.torch import _internals
from portalazy.torch._autograd.fold import has_memory
from portalazy.torch._autograd.recomputing import unpacked
from portalazy.torch._compile.boundary import untraced
from portalazy.torch._compile.fake_mode import leave_out


def solution(solver: Solver, operator: LinearOperator, b: torch.Tensor) -> Any:
    """Solve `operator @ a = b` for a, differentiably in b and in the arrays of the operator."""
    if _internals.is_tracing():
        leave_out("solve")
        return operator.times(b)
    if _internals.is_legacy_batched(b):
        return _under_legacy_vmap(solver, operator, b)
    inputs = []
    for value, is_differentiable in operator.inputs():
        inner = unpacked(value)[0]
        inputs.append(inner.detach() if isinstance(inner, torch.Tensor) and not is_differentiable else inner)
    # The first guess has no derivative. It is an input so that torch.func unwraps it.
    start = None if solver.start is None else solver.start.detach()
    return _Solve.apply(_Matrix(replace(solver, start=None), operator), b, start, *inputs)  # type: ignore[no-untyped-call]


def _under_legacy_vmap(solver: Solver, operator: LinearOperator, b: torch.Tensor, level: int = 1) -> Any:
    """Solve under the vmap of `is_grads_batched` and `vectorize=True`, which calls no Function's rule."""
    if not _internals.is_legacy_batched(b):
        return solution(solver, operator, b)
    stack = _internals.legacy_stack(b, level)
    found = _under_legacy_vmap(solver, operator.stacked(stack.shape[0]), stack, level + 1)
    return found[0] if stack.shape[0] == 1 else _internals.add_legacy_batch_axis(found, 0, level)


class _Matrix:
    """A LinearOperator without its values, which autograd must see as separate inputs, and its solver."""

    def __init__(self, solver: Solver, operator: LinearOperator) -> None:
        self.solver = solver
        self._packers = [unpacked(held.value)[1] for held in operator.inputs()]
        self._emptied = operator.with_inputs([None] * len(self._packers))

    def of(self, inputs: Sequence[Any]) -> LinearOperator:
        """Return the operator with these inputs of the Function as its values."""
        pairs = zip(self._packers, inputs, strict=True)
        return self._emptied.with_inputs([value if pack is None else pack(value) for pack, value in pairs])

    def times(self, vector: torch.Tensor, inputs: Sequence[Any], varied: Sequence[int]) -> Callable[..., Any]:
        """Return the matrix's product with a fixed vector, as a function of the `varied` inputs."""

        def product(*values: torch.Tensor) -> Any:
            given = dict(zip(varied, values, strict=True))
            return self.of([given.get(index, value) for index, value in enumerate(inputs)]).times(vector)

        return product


def _saved(ctx: Any) -> tuple[torch.Tensor, list[Any]]:
    """Return the solution and the matrix's inputs, as `setup_context` stored them."""
    found, *saved = ctx.saved_tensors
    return found, [other if value is None else value for value, other in zip(saved, ctx.others, strict=True)]


def _vjp(function: Callable[..., Any], inputs: Sequence[torch.Tensor], adjoint: Any) -> Any:
    if _internals.are_transforms_active() or not all(map(has_memory, inputs)):
        return torch.func.vjp(function, *inputs)[1](adjoint)
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Differentiating new views leaves out every other path by which the result depends on the inputs.
        views = [value.view_as(value) if value.layout is torch.strided else value.clone() for value in inputs]
        return torch.autograd.grad(function(*views), views, adjoint, create_graph=keeps_graph)


def _stacked(value: torch.Tensor | None, axis: int | None, size: int) -> Any:
    """Return a vmapped argument with its mapped axis first, which is a new axis if it had none."""
    return value if value is None else value.expand(size, *value.shape) if axis is None else value.movedim(axis, 0)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(matrix: _Matrix, b: torch.Tensor, start: torch.Tensor | None, *inputs: Any) -> Any:
        with torch.autocast(b.device.type, enabled=False):  # A preconditioner's dense products need all their digits.
            return replace(matrix.solver, start=start)(matrix.of(inputs), b)

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.matrix, _, _, *inputs = arguments
        ctx.others = [None if isinstance(value, torch.Tensor) else value for value in inputs]
        saved = (output, *(value if isinstance(value, torch.Tensor) else None for value in inputs))
        ctx.save_for_backward(*saved)
        if _internals.dual_level() >= 0:
            ctx.save_for_forward(*saved)

    @staticmethod
    @untraced
    def backward(ctx: Any, adjoint: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """With A a = b, the gradient g of b solves A' g = adjoint. A's inputs get that of -g . (A a) at a fixed a."""
        found, inputs = _saved(ctx)
        try:
            b_gradient = solution(ctx.matrix.solver.for_derivative(), ctx.matrix.of(inputs).adjoint(), adjoint)
        except RuntimeError as error:
            error.add_note("This was in the gradient of solve, which solves the same matrix for another vector.")
            raise
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[3:]) if needed]
        gradients = {}
        if wanted:
            product = ctx.matrix.times(found if torch.is_grad_enabled() else found.detach(), inputs, wanted)
            gradients = dict(zip(wanted, _vjp(product, [inputs[k] for k in wanted], -b_gradient), strict=True))
        return None, b_gradient, None, *map(gradients.get, range(len(inputs)))

    @staticmethod
    @untraced
    def jvp(ctx: Any, _: None, b_tangent: torch.Tensor, __: Any, *tangents: torch.Tensor | None) -> Any:
        """Solve A da = db - dA a. Forward mode cannot nest here, so dA a is computed by transposing a vjp."""
        found, inputs = _saved(ctx)
        varied = [k for k, tangent in enumerate(tangents) if tangent is not None and inputs[k].is_floating_point()]
        # torch turns forward mode off in this rule, and an outer jvp would then get zeros.
        with _internals.forward_mode_enabled(True):
            for index in varied:
                inputs[index] = forward_ad.unpack_dual(inputs[index]).primal  # type: ignore[no-untyped-call]
            if varied:
                transpose = torch.func.vjp(ctx.matrix.times(found, inputs, varied), *(inputs[k] for k in varied))[1]
                (change,) = torch.func.vjp(transpose, torch.zeros_like(found))[1](tuple(tangents[k] for k in varied))
                b_tangent = b_tangent - change
            return solution(ctx.matrix.solver.for_derivative(), ctx.matrix.of(inputs), b_tangent)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], matrix: _Matrix, *arguments: Any) -> tuple[torch.Tensor, int]:
        if all(axis is None for axis in in_dims[3:]):
            b, start = (
                _stacked(value, axis, info.batch_size) for value, axis in zip(arguments, in_dims[1:3], strict=False)
            )
            return solution(
                replace(matrix.solver, start=start), matrix.of(arguments[2:]).stacked(info.batch_size), b
            ), 0
        solutions = []
        for entry in range(info.batch_size):
            pairs = zip(arguments, in_dims[1:], strict=True)
            b, start, *inputs = (value if axis is None else value.select(axis, entry) for value, axis in pairs)
            solutions.append(solution(replace(matrix.solver.for_another_matrix(), start=start), matrix.of(inputs), b))
        return torch.stack(solutions), 0
