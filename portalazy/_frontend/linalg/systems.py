"""The linear system that `K.solve(other, var)` stands for."""

import functools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._frontend.inputs import reading, substitution
from portalazy._frontend.inputs.formula import NO_FRAME, Formula, Frame, joined
from portalazy._frontend.inputs.options import module_of, written
from portalazy._frontend.inputs.placeholders import Placeholder, placeholders_in, routine
from portalazy._frontend.linalg import operators
from portalazy._frontend.symbolic import Symbolic

if TYPE_CHECKING:
    from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor

_REAL_ONLY = "solve takes real systems. With a real matrix, solve for b.real and for b.imag."


def solve(matrix: "GenericLazyTensor", other: Any, var: Any, call: bool, options: dict[str, Any]) -> Any:
    is_flat = getattr(other, "ndim", None) == 1 and not isinstance(other, Symbolic)
    if isinstance(other, Symbolic):
        right = matrix._of(matrix._operand(other))
    else:
        right = type(matrix)(other[:, None] if is_flat else other, 0)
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


def _unknown(matrix: "GenericLazyTensor", var: Any) -> Placeholder:
    held = placeholders_in(var._formula) if isinstance(var, Symbolic) and var.axis is not None else []
    if not held or held[0] not in placeholders_in(matrix._formula):
        raise ValueError("var must be a placeholder of the formula, such as Vj(0, D).")
    return held[0]


def _solve_later(
    matrix: "GenericLazyTensor",
    right: "GenericLazyTensor",
    unknown: Placeholder | None,
    is_flat: bool,
    arguments: Sequence[Any],
    options: dict[str, Any],
) -> Any:
    library, kept = matrix._library, right._formula.node.axes
    matrix, right = _as_they_are_now([matrix, right])
    right = right._of(*substitution.bound(library, [right._formula], arguments))
    b = right._formula.values[0] if right.axis is not None else right._reduce("sum", right.nbatchdims + (kept == ROW))

    def product(vector: Any) -> tuple["GenericLazyTensor", int]:
        if unknown is None:
            variable = type(matrix)(vector, int(kept == ROW))
            lazy = matrix._of(*substitution.bound(library, [matrix._formula], arguments)) * variable
            return lazy, operators.slot_of(variable, lazy)
        given = {**dict(enumerate(arguments)), unknown.position: vector}
        slot = next(slot for slot, value in enumerate(matrix._formula.values) if value is unknown)
        return matrix._of(*substitution.bound(library, [matrix._formula], given)), slot

    return _solved(product, b, kept, (), is_flat, options)


def solve_product(matrices: Sequence["GenericLazyTensor"], other: Any, options: dict[str, Any]) -> Any:
    """As `solve`, for the product of `matrices` and an array."""
    kind, library, last = type(matrices[0]), matrices[0]._library, matrices[-1]
    rows, columns = matrices[0]._shape[-3], last._shape[-2]
    if any(placeholders_in(matrix._formula) for matrix in matrices) or options.keys() & {"ranges", "call"}:
        raise TypeError("solve on a product takes no placeholder, ranges or call. Give each factor arrays and a mask.")
    if (length := last._length_to_contract(other, "solve on a product")) != rows or rows != columns:
        raise ValueError(f"solve needs a square product and a row of b for each, not {rows} x {columns} and {length}.")
    matrices, b = _as_they_are_now(matrices), other[:, None] if other.ndim == 1 else other
    scalars = [each._of(each._formula._replace(frame=NO_FRAME)) for each in (*matrices, kind(b, 0))]
    if any(each.is_complex for each in scalars):
        raise TypeError(_REAL_ONLY)
    dtype = functools.reduce(operator.mul, scalars).dtype
    b = library.converted(b, "float64" if dtype == "float64" else "float32")

    factors: list[operators.Factor] = []
    parts: list[Formula] = []
    values: tuple[Any, ...] = ()
    mask: tuple[Any, ...] = ()
    for matrix in reversed(matrices):
        shape = (*b.shape[:-2], matrix._shape[-2], b.shape[-1])
        unknown = kind(module_of(library).broadcast_to(b.sum(-2)[..., None, :], shape), 1)
        lazy = matrix * unknown
        (handle, own, frame), slot = lazy._formula, operators.slot_of(unknown, lazy)
        shares = slice(len(values), len(values) + len(own)), slice(len(mask), len(mask) + len(frame.mask))
        factors.append(operators.Factor(handle, slot, ROW, *shares, *frame.sizes))
        values, mask = (*values, *own[:slot], None, *own[slot + 1 :]), mask + frame.mask
        parts.append(lazy._formula)
    frame = functools.reduce(joined, (Frame(part.frame.batch, rows, rows, part.frame.memory) for part in parts))
    whole = kind._of(Formula(parts[0].handle, values, frame._replace(mask=mask)))
    return _solved(lambda _: (whole, factors[0].slot), b, ROW, tuple(factors), other.ndim == 1, options)


def _as_they_are_now(lazies: Sequence["GenericLazyTensor"]) -> list["GenericLazyTensor"]:
    """Autograd and the iterations need the arrays themselves, read once for the whole solve."""
    return [lazies[0]._of(formula) for formula in reading.current([lazy._formula for lazy in lazies])]


def _solved(
    product: Callable[[Any], tuple["GenericLazyTensor", int]],
    b: Any,
    kept: int,
    factors: tuple[operators.Factor, ...],
    is_flat: bool,
    options: dict[str, Any],
) -> Any:
    out = options.pop("out", None)
    if is_flat and getattr(options.get("alpha"), "shape", None) == b.shape[:1]:
        options["alpha"] = options["alpha"][:, None]  # One for each point, like the flat right-hand side.
    solution = operators.solve(product, b, kept, factors, **options)
    solution = solution[..., 0] if is_flat else solution
    return solution if out is None else written(solution, out)
