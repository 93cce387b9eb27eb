"""The settings of one call of `solve`, which its derivatives share, and the user's own preconditioner."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from portalazy._frontend.inputs.array_types import dtype_of
from portalazy._frontend.inputs.foreign import accepted
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.linalg import iteration
from portalazy._frontend.linalg.formula_operators import Execution, FormulaOperator, MatrixOperator, in_float64
from portalazy._frontend.linalg.krylov import Space
from portalazy._frontend.linalg.operators import Block, LinearOperator, Matvec, Shifted, Sum
from portalazy._frontend.linalg.preconditioning import Automatic, Made
from portalazy._runtime.devices.device_set import DeviceSet
from portalazy._runtime.far_field import reuse


@dataclass(frozen=True, eq=False)
class Solver:
    """From an operator and b, the `a` with `operator.times(a) == b`. It is not differentiable: see `Library.solve`.

    Each batch entry, and each column that is not coupled to others, is a system that stops by itself.
    """

    execution: Execution
    eps: float
    max_iter: int | None
    preconditioner: "str | UsersPreconditioner | None"  # The string is "auto".
    start: Any = None
    is_derivative: bool = False
    made: Made = field(default_factory=Made)
    far_fields: dict[Hashable, Any] = field(default_factory=dict)

    def __call__(self, operator: LinearOperator, b: Any) -> Any:
        assert isinstance(operator, Shifted)
        xp = self.execution.library.xp
        space = Space(xp, (-2, -1) if operator.couples_columns else (-2,))
        if self.start is not None and not xp.isfinite(self.start).all():
            raise ValueError("x0 must be finite, but it holds NaN or infinity.")
        chosen, is_approximate = self.preconditioner, bool(self.execution.tolerance)
        return iteration.solve(
            space,
            self._sharing_far_fields(operator) if is_approximate else operator.bind(),
            b,
            self.eps,
            self.max_iter,
            start=self.start,
            preconditioning=Automatic(self.made, self.execution, operator, b) if isinstance(chosen, str) else chosen,
            precise_times=partial(self._precise_times, operator) if self._can_widen(b) else None,
            passes_nan=self.is_derivative,
            product_error=self.execution.tolerance or 0,
        )

    def _sharing_far_fields(self, operator: Shifted) -> Matvec:
        """The operator's product, for which each formula's far field is built once."""
        times, xp, is_plain = operator.bind(), self.execution.library.xp, _only_adds_products(operator)

        def shared(vector: Any) -> Any:
            added = _least_size(xp, operator.alpha * vector) if is_plain else 0
            with reuse.sharing(reuse.Reuse(self.far_fields, added)):
                return times(vector)

        return shared

    def _can_widen(self, b: Any) -> bool:
        """Whether the solve is in single precision, on a device that has double precision."""
        (_, dtype, memory), device = self.execution.library.admit(b), self.execution.device
        members = device.members if isinstance(device, DeviceSet) else [device] if device else []
        is_able = all(member.limits.float64 for member in members)
        return dtype in ("float32", "complex64") and is_able and memory.location.kind in ("host", "cuda", "rocm")

    def _precise_times(self, operator: LinearOperator, vector: Any) -> Any:
        return self.execution.library.converted(operator.rebuilt(in_float64).times(vector), dtype_of(vector))

    def for_derivative(self) -> "Solver":
        """The solver for another right-hand side of the same matrix. It shares the preconditioner."""
        return replace(self, start=None, is_derivative=True)

    def for_another_matrix(self) -> "Solver":
        return replace(self, made=Made())


def _only_adds_products(operator: LinearOperator) -> bool:
    """Whether each formula's product goes into the operator's as it is. A further factor could magnify its error."""
    if isinstance(operator, Shifted):
        return _only_adds_products(operator.operator)
    if isinstance(operator, Sum | Block):
        return all(map(_only_adds_products, operator.parts))
    return isinstance(operator, MatrixOperator | FormulaOperator)


def _least_size(xp: Any, array: Any) -> float:
    """The least root mean square of a batch entry of `array`. Entries that are 0 or not finite do not count."""
    sizes = xp.abs(array)
    squares = (sizes * sizes).mean((-2, -1))
    least = xp.where(squares > 0, squares, math.inf).min().item()
    return math.sqrt(least) if least < math.inf else 0


class UsersPreconditioner:
    """The `Preconditioning` that applies the user's function, always to an array of the solution's `shape`."""

    is_users = True

    def __init__(self, library: Library, function: Matvec, shape: tuple[int, ...], is_flat: bool) -> None:
        self._library, self._function, self._axes, self._is_flat = library, function, len(shape), is_flat

    def first(self, decay: float) -> Matvec | None:
        return self._applied

    def better(self, decay: float, taken: int, expected: float, is_definite: bool) -> Matvec | None:
        return None

    def _applied(self, residual: Any) -> Any:
        library = self._library
        if residual.ndim > self._axes:  # vmap has added an axis.
            return library.xp.stack([self._applied(each) for each in residual])
        # It gets an array of its own, which it may overwrite.
        given = (residual[..., 0] if self._is_flat else residual) + 0
        result = accepted(library, self._function(given), "The preconditioner must return a {} array")
        if result.shape != given.shape:
            raise ValueError(
                f"The preconditioner must return an array of its argument's shape, {tuple(given.shape)}, "
                f"not {tuple(result.shape)}."
            )
        result = library.converted(result[..., None] if self._is_flat else result, dtype_of(residual))
        if (library.xp.isfinite(residual).all() & ~library.xp.isfinite(result).all()).item():
            raise ValueError("The preconditioner returned NaN or infinity.")
        return result
