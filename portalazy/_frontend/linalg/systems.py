"""Checks the arguments of `solve`, builds the LinearOperator that they describe, and hands it to a solver."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler.functions.complex_dispatch import is_complex
from portalazy._compiler.ir import ops
from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._frontend import mask_terms
from portalazy._frontend.evaluation import reductions
from portalazy._frontend.inputs import reading, substitution
from portalazy._frontend.inputs.arrays import dtype_of_formula
from portalazy._frontend.inputs.formula import NO_FRAME, STAND_INS, Formula, Frame, apply, joined
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.options import Options, checked, device_for, write_out
from portalazy._frontend.inputs.placeholders import Placeholder, placeholders_in, routine
from portalazy._frontend.inputs.scalars import whole_number
from portalazy._frontend.inputs.variables import variable
from portalazy._frontend.linalg import cg
from portalazy._frontend.linalg.operators import (
    Composition,
    FormulaOperator,
    LinearOperator,
    Shifted,
    Solver,
    reads_as_points,
    with_value,
)
from portalazy._frontend.symbolic import Symbolic
from portalazy._runtime import tolerance
from portalazy._runtime.devices import explicit

# From an array for the unknown: the formula whose sum is the matrix times that array, and the array's slot in it.
Product = Callable[[Any], tuple[Formula, int]]

_REAL_ONLY = "solve takes real systems. With a real matrix, solve for b.real and for b.imag."
_TIMES = partial(ops.apply, "mul")


def solve(matrix: Symbolic, other: Any, var: Any, call: bool, options: dict[str, Any]) -> Any:
    """`LazyTensor.solve`. It returns the solution, or a Routine if placeholders remain or `call` is False."""
    is_flat = getattr(other, "ndim", None) == 1 and not isinstance(other, Symbolic)
    if isinstance(other, Symbolic):
        right = matrix._of(matrix._operand(other))
    else:
        right = matrix._of(variable(matrix._library, other[:, None] if is_flat else other, 0))
    if matrix.is_complex or right.is_complex:
        raise TypeError(_REAL_ONLY)
    if right._formula.node.axes not in (ROW, COLUMN):
        raise ValueError(f"The right-hand side must depend on i alone or on j alone, but its shape is {right.shape}.")
    unknown = None if var is None else _unknown(matrix, var)
    waiting = [held for held in placeholders_in(matrix._formula) if held is not unknown]
    waiting += placeholders_in(right._formula)
    later = routine(
        matrix._library, partial(_solve_later, matrix._with(matrix._formula), right, unknown, is_flat), waiting, options
    )
    return later() if call and not waiting else later


def _unknown(matrix: Symbolic, var: Any) -> Placeholder:
    held = placeholders_in(var._formula) if isinstance(var, Symbolic) and var.axis is not None else []
    if not held or held[0] not in placeholders_in(matrix._formula):
        raise ValueError("var must be a placeholder of the formula, such as Vj(0, D).")
    return held[0]


def _solve_later(
    matrix: Symbolic,
    right: Symbolic,
    unknown: Placeholder | None,
    is_flat: bool,
    arguments: Sequence[Any],
    options: dict[str, Any],
) -> Any:
    """What the Routine of a solve runs, once it has the `arguments` for its placeholders."""
    library, kept = matrix._library, right._formula.node.axes
    # Autograd and the iterations need the arrays themselves, read once for the whole solve.
    left_side, right_side = reading.current([matrix._formula, right._formula])
    (right_side,) = substitution.substitute(library, [right_side], arguments)
    if right_side.node.op == "input" and len(right_side.values) == 1:
        (b,) = right_side.values
    else:  # A sum over the axis that it does not depend on has one term, and so evaluates it.
        b = reductions.reduce(library, "sum", [right_side], len(right_side.frame.batch) + (kept == ROW))

    def product(vector: Any) -> tuple[Formula, int]:
        if unknown is None:
            (entries,) = substitution.substitute(library, [left_side], arguments)
            return _times_unknown(entries, variable(library, vector, int(kept == ROW)))
        given = {**dict(enumerate(arguments)), unknown.position: vector}
        return substitution.substitute(library, [left_side], given)[0], slot_of(unknown, left_side)

    return solve_formula(library, product, b, kept, is_flat, options)


def solve_formula(library: Library, product: Product, b: Any, kept: int, is_flat: bool, options: dict[str, Any]) -> Any:
    """The `a` for which the sum of `product(a)` plus `alpha * a` is `b`, an array (..., N, E).

    `kept` is the axis that the sum leaves, ROW or COLUMN. With `is_flat`, the user's `b` had no axis E.
    """
    settings = _checked_settings(library, **options)
    formula, slot = product(b)
    dtype = _result_dtype(library, dtype_of_formula(library, formula))
    if library.admit(b)[1] != _working_dtype(dtype):
        b = library.converted(b, _working_dtype(dtype))
        formula, slot = product(b)
    if settings.options.ranges is not None:
        formula = mask_terms.masked(library, formula, settings.options.ranges)
    if not reads_as_points(formula, slot):
        raise ValueError("The formula must depend on the unknown, and read it either as rows or as columns.")
    shape = (formula.frame.sizes[kept == COLUMN], formula.node.width)
    if shape != tuple(b.shape[-2:]):
        raise ValueError(
            f"solve needs a square system, but the formula takes an unknown of shape {tuple(b.shape[-2:])} "
            f"to a sum of shape {shape}."
        )
    operator = _operator(library, formula, slot, kept, settings.options)
    return _solution(library, operator, b, formula.frame.batch, dtype, is_flat, settings)


def solve_product(library: Library, matrices: Sequence[Formula], other: Any, options: dict[str, Any]) -> Any:
    """`LazyProduct.solve`, for the product of the scalar formulas `matrices` and an array (N,) or (..., N, E)."""
    if placeholders_in(*matrices) or options.keys() & {"ranges", "call"}:
        raise TypeError("solve on a product takes no placeholder, ranges or call. Give each factor arrays and a mask.")
    rows, columns = matrices[0].frame.sizes[0], matrices[-1].frame.sizes[1]
    matrices, b = reading.current(matrices), other[:, None] if other.ndim == 1 else other
    if b.shape[-2] != rows or rows != columns:
        raise ValueError(
            f"solve needs a square product and a row of b for each, not {rows} x {columns} and {b.shape[-2]}."
        )
    operands = [*matrices, variable(library, b, 0)]
    if any(is_complex(each.node) for each in operands):
        raise TypeError(_REAL_ONLY)
    settings = _checked_settings(library, **options)
    dtype = _result_dtype(library, dtype_of_product(library, operands))
    b = library.converted(b, _working_dtype(dtype))
    shared = functools.reduce(joined, (Frame(each.frame.batch, memory=each.frame.memory) for each in operands))

    def factor(matrix: Formula) -> LinearOperator:
        # Only the shape and the type of this array count.
        like = library.xp.broadcast_to(b.sum(-2)[..., None, :], (*b.shape[:-2], matrix.frame.sizes[1], b.shape[-1]))
        formula, slot = _times_unknown(matrix, variable(library, like, 1))
        frame = Frame(shared.batch, *formula.frame.sizes, shared.memory, formula.frame.mask)
        return _operator(library, formula._replace(frame=frame), slot, ROW, settings.options)

    operator = Composition(tuple(map(factor, matrices)))
    return _solution(library, operator, b, shared.batch, dtype, other.ndim == 1, settings)


def dtype_of_product(library: Library, factors: Sequence[Formula]) -> str:
    """The name of the dtype that a product of these formulas has, whatever their shapes."""
    frameless = (each._replace(frame=NO_FRAME) for each in factors)
    return dtype_of_formula(library, functools.reduce(lambda left, right: apply(_TIMES, [left, right]), frameless))


def slot_of(value: Any, formula: Formula) -> int:
    return next(slot for slot, held in enumerate(formula.values) if held is value)


def _times_unknown(matrix: Formula, unknown: Formula) -> tuple[Formula, int]:
    product = apply(_TIMES, [matrix, unknown])
    return product, slot_of(unknown.values[0], product)


def _result_dtype(library: Library, dtype: str) -> str:
    """The dtype of the solution, for a system whose matrix times its right-hand side has `dtype`."""
    return dtype if "float" in dtype else library.default_float().label


def _working_dtype(dtype: str) -> str:
    """The dtype of the iterations. A half type has too few digits for them."""
    return "float64" if dtype == "float64" else "float32"


class _Settings(NamedTuple):
    alpha: Any
    solver: Solver
    options: Options


def _checked_settings(
    library: Library, /, alpha: Any = 1e-10, eps: float = 1e-6, max_iter: int | None = None, **given: Any
) -> _Settings:
    options = checked(given, "solve")
    if options.group is not None:
        raise NotImplementedError(
            "solve takes no group. Iterate on K.matvec(v, group=group), with sums over all ranks."
        )
    if options.is_complex:
        raise TypeError(_REAL_ONLY)
    if not eps >= 0 or (max_iter is not None and whole_number(max_iter, "max_iter") < 0):
        raise ValueError(f"eps and max_iter cannot be negative, but they are {eps} and {max_iter}.")
    if not isinstance(alpha, library.array_type) and type(alpha) not in STAND_INS:
        if isinstance(alpha, Symbolic) or np.ndim(alpha):
            raise TypeError(f"alpha must be a number or a {library.name} array, not a {type(alpha).__name__}.")
        alpha = float(alpha)
    return _Settings(alpha, partial(_conjugate_gradient, library.xp, eps, max_iter), options)


def _conjugate_gradient(xp: Any, eps: float, max_iter: int | None, operator: LinearOperator, b: Any) -> Any:
    """Each batch entry, and each column that is not coupled to others, is a system that stops by itself."""
    return cg.solve(xp, operator.bind(), b, (-2, -1) if operator.couples_columns else (-2,), eps, max_iter)


def _operator(library: Library, formula: Formula, slot: int, kept: int, options: Options) -> LinearOperator:
    with device_for(options, formula.frame):
        device = explicit.selected()
    emptied = with_value(formula, slot, None)
    return FormulaOperator(library, emptied, slot, kept, device, options.sums_in_float64, tolerance.current())


def _solution(
    library: Library,
    operator: LinearOperator,
    b: Any,
    batch: tuple[int, ...],
    dtype: str,
    is_flat: bool,
    settings: _Settings,
) -> Any:
    """Add `alpha` to the operator's diagonal, solve for `b`, and return the solution as users get it, in `dtype`."""
    alpha, solver, options = settings
    b = library.xp.broadcast_to(b, (*batch, *b.shape[-2:]))
    if isinstance(alpha, library.array_type):
        alpha = library.converted(alpha, _working_dtype(dtype))
        if is_flat and alpha.shape == b.shape[-2:-1]:
            alpha = alpha[:, None]  # One for each point, like the flat right-hand side.
        sizes = zip(reversed(alpha.shape), reversed(b.shape), strict=False)
        if alpha.ndim > b.ndim or any(own != 1 and own != size for own, size in sizes):
            raise ValueError(
                f"alpha must broadcast to the solution's shape {tuple(b.shape)}, not {tuple(alpha.shape)}. "
                "One value for each point has the shape (N, 1)."
            )
    operator = Shifted(operator if library.is_tracing() else operator.snapshot(), alpha)
    solution = library.converted(library.solve(solver, operator, b), dtype)
    solution = solution[..., 0] if is_flat else solution
    return solution if options.out is None else write_out(solution, options.out)
