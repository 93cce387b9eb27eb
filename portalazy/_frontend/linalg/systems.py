"""Checks the arguments of `solve`, builds the LinearOperator that they describe, and hands it to a solver."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from portalazy._compiler.functions.complex_dispatch import is_complex
from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._frontend import mask_terms
from portalazy._frontend.evaluation import reductions
from portalazy._frontend.inputs import complex_arrays, reading, substitution
from portalazy._frontend.inputs.arrays import dtype_of_formula
from portalazy._frontend.inputs.foreign import accepted, is_array_like
from portalazy._frontend.inputs.formula import NO_FRAME, STAND_INS, Formula, Frame, apply, joined, transposed
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.options import Options, checked, device_for, write_out
from portalazy._frontend.inputs.placeholders import Placeholder, placeholders_in, routine
from portalazy._frontend.inputs.scalars import whole_number
from portalazy._frontend.inputs.variables import variable
from portalazy._frontend.linalg.formula_operators import TIMES, Execution, MatrixOperator, operator_of, reads_as_points
from portalazy._frontend.linalg.operators import LinearOperator, Shifted
from portalazy._frontend.linalg.solver import Solver, UsersPreconditioner
from portalazy._frontend.symbolic import Symbolic
from portalazy._runtime import tolerance
from portalazy._runtime.devices import explicit

# From an array for the unknown: the formula whose sum is the matrix times that array, and the array's slot in it.
Product = Callable[[Any], tuple[Formula, int]]
# From the operators of some lazy matrices, the operator that is made of them.
Assemble = Callable[[Sequence[LinearOperator]], LinearOperator]

_REAL_ONLY = (
    "A complex system needs a scalar formula K, as in K.solve(b). With var, KernelSolve or is_complex, solve takes "
    "only real ones."
)
# The options that `solve` has beside those of a reduction.
DEFAULTS: dict[str, Any] = {"alpha": 1e-10, "eps": 1e-6, "max_iter": None, "x0": None, "preconditioner": "auto"}
# What other solvers call our options.
_OTHER_NAMES = {
    other: own
    for own, others in {
        "eps": "tol rtol atol tolerance",
        "max_iter": "maxiter max_iterations maxit",
        "x0": "init initial_guess guess",
        "preconditioner": "M precond",
        "alpha": "ridge noise jitter",
    }.items()
    for other in others.split()
}


def solve(matrix: Symbolic, other: Any, var: Any, call: bool, options: dict[str, Any]) -> Any:
    """`LazyTensor.solve`. It returns the solution, or a Routine if placeholders remain or `call` is False."""
    if isinstance(other, Symbolic):
        right, is_flat = matrix._of(matrix._operand(other)), False
    else:
        library, requirement = matrix._library, "The right-hand side must be a lazy tensor or a {} array"
        is_flat = accepted(library, other, requirement).ndim == 1
        right = matrix._of(
            reading.following(library, other, requirement, lambda b: variable(library, b[:, None] if is_flat else b, 0))
        )
    if (matrix.is_complex or right.is_complex) and (var is not None or matrix.ndim > 1):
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
    if matrix.is_complex or right.is_complex:
        (entries,) = substitution.substitute(library, [left_side], arguments)
        if (ranges := options.get("ranges")) is not None:
            entries = mask_terms.masked(library, entries, ranges)
        entries = entries if kept == ROW else transposed(entries)
        others = {name: value for name, value in options.items() if name not in ("ranges", "call")}
        return solve_operator(library, [entries], entries.frame.sizes, lambda only: only[0], b, is_flat, others)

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
    if is_complex(formula.node):
        raise TypeError(_REAL_ONLY)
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
    execution = _execution(library, formula.frame, settings.options)
    operator = operator_of(execution, formula, slot, kept)
    return _solution(execution, operator, b, formula.frame.batch, dtype, is_flat, settings)


def solve_operator(
    library: Library,
    matrices: Sequence[Formula],
    sizes: tuple[int, ...],
    assemble: Assemble,
    b: Any,
    is_flat: bool,
    options: dict[str, Any],
) -> Any:
    """`solve` for an operator of these `sizes` that is made of the scalar formulas `matrices`. `b` is (..., N, E)."""
    if placeholders_in(*matrices) or options.keys() & {"ranges", "call"}:
        raise TypeError(
            "solve on a product, a sum of products or blocks takes no placeholder, ranges or call. Give each matrix "
            "its arrays and its mask."
        )
    rows, columns = sizes
    if b.shape[-2] != rows or rows != columns:
        raise ValueError(
            f"solve needs a square system and a row of b for each unknown, not {rows} x {columns} and {b.shape[-2]}."
        )
    matrices = reading.current(matrices)
    operands = [*matrices, variable(library, b, 0)]
    settings = _checked_settings(library, **options)
    dtype = _result_dtype(library, dtype_of_product(library, operands))
    shared = functools.reduce(joined, (Frame(each.frame.batch, memory=each.frame.memory) for each in operands))
    execution = _execution(library, shared, settings.options)
    operator = assemble(
        [MatrixOperator(execution, each._replace(frame=each.frame._replace(memory=shared.memory))) for each in matrices]
    )
    b = library.converted(b, _working_dtype(dtype))
    return _solution(execution, operator, b, shared.batch, dtype, is_flat, settings)


def dtype_of_product(library: Library, factors: Sequence[Formula]) -> str:
    """The name of the dtype that a product of these formulas has, whatever their shapes."""
    frameless = (each._replace(frame=NO_FRAME) for each in factors)
    return dtype_of_formula(library, functools.reduce(lambda left, right: apply(TIMES, [left, right]), frameless))


def slot_of(value: Any, formula: Formula) -> int:
    return next(slot for slot, held in enumerate(formula.values) if held is value)


def _times_unknown(matrix: Formula, unknown: Formula) -> tuple[Formula, int]:
    product = apply(TIMES, [matrix, unknown])
    return product, slot_of(unknown.values[0], product)


def _result_dtype(library: Library, dtype: str) -> str:
    """The dtype of the solution, for a system whose matrix times its right-hand side has `dtype`."""
    return dtype if "float" in dtype or "complex" in dtype else library.default_float().label


def _working_dtype(dtype: str) -> str:
    """The dtype of the iterations. A half type has too few digits for them."""
    return dtype if dtype in ("float64", *complex_arrays.STORAGE) else "float32"


class _Settings(NamedTuple):
    alpha: Any
    eps: float
    max_iter: int | None
    x0: Any
    preconditioner: Any
    options: Options


def _checked_settings(
    library: Library,
    /,
    alpha: Any = DEFAULTS["alpha"],
    eps: float = DEFAULTS["eps"],
    max_iter: int | None = None,
    x0: Any = None,
    preconditioner: Any = DEFAULTS["preconditioner"],
    **given: Any,
) -> _Settings:
    for name in given.keys() - set(Options._fields):
        advice = f"Write {_OTHER_NAMES[name]}=... in its place. " if name in _OTHER_NAMES else ""
        raise TypeError(
            f"solve has no option {name!r}. {advice}It takes {', '.join(DEFAULTS)}, and a reduction's options."
        )
    options = checked(given, "solve")
    if options.group is not None:
        raise NotImplementedError(
            "solve takes no group. Iterate on K.matvec(v, group=group), with sums over all ranks."
        )
    if options.is_complex:
        raise TypeError(_REAL_ONLY)
    if not eps >= 0 or (max_iter is not None and whole_number(max_iter, "max_iter") < 0):
        raise ValueError(f"eps and max_iter cannot be negative, but they are {eps} and {max_iter}.")
    if isinstance(alpha, Symbolic) or (is_array_like(alpha) and getattr(alpha, "ndim", 1) > 0):
        alpha = accepted(library, alpha, "alpha must be a number or a {} array")
    if isinstance(alpha, complex) or "complex" in str(getattr(alpha, "dtype", "")):
        raise TypeError("alpha must be real: with a complex one, the system would not be Hermitian.")
    if not isinstance(alpha, library.array_type) and type(alpha) not in STAND_INS:
        alpha = float(alpha)
    x0 = None if x0 is None else accepted(library, x0, "x0 must be a {} array")
    is_auto = isinstance(preconditioner, str) and preconditioner == "auto"
    if not (
        is_auto or preconditioner is None or (callable(preconditioner) and not isinstance(preconditioner, Symbolic))
    ):
        found = repr(preconditioner) if isinstance(preconditioner, str | bool) else f"a {type(preconditioner).__name__}"
        raise TypeError(
            f'preconditioner must be "auto", None or a function, not {found}. For a matrix M that is near the inverse, '
            "write lambda r: M @ r."
        )
    return _Settings(alpha, eps, max_iter, x0, preconditioner, options)


def _execution(library: Library, frame: Frame, options: Options) -> Execution:
    with device_for(options, frame):
        return Execution(library, explicit.selected(), tolerance.current(), options.sums_in_float64)


def _fits(array: Any, shape: tuple[int, ...]) -> bool:
    """Whether the array broadcasts to this shape."""
    sizes = zip(reversed(array.shape), reversed(shape), strict=False)
    return array.ndim <= len(shape) and all(own == 1 or own == size for own, size in sizes)


def _checked_alpha(library: Library, alpha: Any, b: Any, is_flat: bool) -> Any:
    if not isinstance(alpha, library.array_type):
        return alpha
    alpha = library.converted(alpha, library.admit(b.real)[1])
    if is_flat and alpha.shape == b.shape[-2:-1]:
        alpha = alpha[:, None]  # One for each point, like the flat right-hand side.
    if not _fits(alpha, b.shape):
        raise ValueError(
            f"alpha must broadcast to the solution's shape {tuple(b.shape)}, not {tuple(alpha.shape)}. "
            "One value for each point has the shape (N, 1)."
        )
    return alpha


def _checked_start(library: Library, x0: Any, b: Any, is_flat: bool) -> Any:
    """The user's first guess, laid out like `b`."""
    (_, dtype, memory), (_, own_dtype, own_memory) = library.admit(b), library.admit(x0)
    start = x0[..., None] if is_flat else x0
    if start.shape[-2:] != b.shape[-2:] or not _fits(start, b.shape):
        shape = b.shape[:-1] if is_flat else b.shape
        raise ValueError(f"x0 must have the solution's shape, {tuple(shape)}, not {tuple(x0.shape)}.")
    if own_memory is not memory:
        raise ValueError(f"x0 must be on {memory}, like the system, and not on {own_memory}.")
    if "complex" in own_dtype and "complex" not in dtype:
        raise TypeError("x0 is complex, but the system is real.")
    return library.xp.broadcast_to(library.converted(start, dtype), b.shape)


def _solution(
    execution: Execution,
    operator: LinearOperator,
    b: Any,
    batch: tuple[int, ...],
    dtype: str,
    is_flat: bool,
    settings: _Settings,
) -> Any:
    """Add `alpha` to the operator's diagonal, solve for `b`, and return the solution as users get it, in `dtype`."""
    library, (alpha, eps, max_iter, x0, preconditioner, options) = execution.library, settings
    b = library.xp.broadcast_to(b, (*batch, *b.shape[-2:]))
    start = None if x0 is None else _checked_start(library, x0, b, is_flat)
    if callable(preconditioner):
        preconditioner = UsersPreconditioner(library, preconditioner, b.shape, is_flat)
    solver = Solver(execution, eps, max_iter, preconditioner, start)
    operator = operator if library.is_tracing() else operator.snapshot()
    solution = library.solve(solver, Shifted(operator, _checked_alpha(library, alpha, b, is_flat)), b)
    solution = library.converted(solution[..., 0] if is_flat else solution, dtype)
    return solution if options.out is None else write_out(solution, options.out)
