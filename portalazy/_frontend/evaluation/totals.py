"""`sum`, `mean`, `logsumexp`, `min` and `max` over both i and j.

A kernel reduces each row, and the array library then reduces those results.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from portalazy._compiler.functions import whole_matrix
from portalazy._compiler.ir.half_types import half_type, with_float_type
from portalazy._compiler.ir.program import Program, program
from portalazy._frontend.evaluation import all_pairs, reductions
from portalazy._frontend.evaluation.all_pairs import Axes
from portalazy._frontend.inputs import formula
from portalazy._frontend.inputs.array_types import dtype_of
from portalazy._frontend.inputs.formula import Formula
from portalazy._frontend.inputs.library import Library


def total(library: Library, axes: Axes, operand: Formula, is_mean: bool) -> Any:
    """The sum or the mean. The mean of no pairs is NaN."""
    half = half_type([operand.node])
    if half:  # A row's sum may overflow a half type where the mean does not.
        operand = formula.apply_to_one(with_float_type, operand, ("float32",))
    rank = len(axes.frame.batch)
    # The rows' sums may cancel, so a tolerance must know along which axes they will be added up.
    added_axes = -2, *(-1 if axis == rank else axis - rank - 2 for axis in axes.reduced)

    def by_row(library: Library, name: str, operands: Sequence[Formula], axis: int | None, _: Any) -> reductions.Folded:
        call, values, _ = reductions.request(library, name, operands, axis, None)
        call = call._replace(program=_to_be_added_up(call.program, added_axes))
        return reductions.run(library, name, reductions.Request(call, values, False))

    rows = reductions.reduce(library, "sum", [operand], rank + 1, evaluator=by_row)
    dtype = half or dtype_of(rows)
    if dtype == "int64" and not is_mean:
        return axes.over_rows(library.xp.sum, rows)
    # NumPy adds along any axis but the last one term by term, which would lose digits in float32.
    with np.errstate(all="ignore"):
        found = axes.over_rows(
            library.xp.sum, library.converted(rows, "complex128" if "complex" in dtype else "float64")
        )
        found = found / all_pairs.pair_counts(library, axes) if is_mean else found
        return library.converted(found, library.default_float().label if dtype == "int64" else dtype)


@cache
def _to_be_added_up(whole: Program, axes: tuple[int, ...]) -> Program:
    return program(*(replace(fold, added_axes=axes) for fold in whole.folds), conditions=whole.conditions)


def logsumexp(library: Library, axes: Axes, operands: list[Formula]) -> Any:
    """The logsumexp over both axes, from each row's shift and shifted sum.

    A row's own logsumexp would not do: with signed weights, its sum may be negative where the whole sum is not.
    """
    xp = library.xp
    for operand in operands:
        all_pairs.ordered(library, "logsumexp", operand)
    operands = [operand._replace(frame=axes.frame) for operand in operands]
    requested = reductions.request(library, "logsumexp", operands, len(axes.frame.batch) + 1, None)
    (_, shifts, totals), fold, half, _ = reductions.run(library, "logsumexp", requested)
    shifts, totals = library.converted(shifts, "float64"), library.converted(totals, "float64")
    with np.errstate(all="ignore"):
        largest = axes.over_rows(xp.amax if axes.entries * axes.frame.sizes[0] else xp.sum, shifts)
        largest = xp.where(xp.isfinite(largest), largest, 0)
        found = xp.log(axes.over_rows(xp.sum, totals * xp.exp(shifts - largest[..., None, :]))) + largest
        return library.converted(found, half or fold.dtype.label)


def extreme(library: Library, axes: Axes, operand: Formula, name: str) -> Any:
    """The "min" or the "max" of an `ordered` formula, in the type that it is computed in."""
    if 0 in (axes.entries, *axes.frame.sizes):
        raise ValueError(f"{name} needs at least one value, and the lazy tensor has the shape {operand.shape}.")
    rows, _ = all_pairs.run(library, all_pairs.request(library, whole_matrix.extremes, [operand], name == "max"))
    return axes.over_rows(getattr(library.xp, f"a{name}"), rows)
