"""Turns what users pass into a formula: an array, a sparse matrix, a number or a list."""

import reprlib
from typing import Any

import numpy as np

from portalazy._compiler.ir import vector_ops
from portalazy._compiler.planning.placement import MEMORIES
from portalazy._frontend.inputs import complex_arrays, reading
from portalazy._frontend.inputs.array_types import is_sparse
from portalazy._frontend.inputs.arrays import of_array
from portalazy._frontend.inputs.foreign import is_array_like
from portalazy._frontend.inputs.formula import STAND_INS, Formula, apply, of_number
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.pair_arrays import pair_variable
from portalazy._frontend.inputs.scalars import plain_number

_OPERANDS = "portalazy.{0} takes {0} arrays, numbers and flat lists of numbers"


def variable(library: Library, data: Any, axis: int | None = None, placement: str | None = None) -> Formula:
    """The formula of an operand. `axis` is 0 for rows, 1 for columns, 2 for a parameter, or None to go by the shape."""
    if axis not in (None, 0, 1, 2):
        raise ValueError(f"axis must be 0 (rows, i), 1 (columns, j) or 2 (a parameter), not {axis!r}.")
    if placement is not None and placement not in MEMORIES:
        raise ValueError(f"placement must be one of {', '.join(MEMORIES)}, not {placement!r}.")
    is_array = isinstance(data, library.array_type)
    if is_array and (axis is not None or (data.ndim < 4 and not is_sparse(data))):  # The usual cases come first.
        return of_array(library, data, axis, placement)
    if not is_array and _is_other_array(data):
        return reading.following(library, data, _OPERANDS, lambda array: variable(library, array, axis, placement))
    if _has_pairs(data, axis):
        if axis is not None or placement is not None:
            raise TypeError("A value for each pair, sparse or dense, takes no axis or placement: write Vij(A).")
        return pair_variable(library, data, vector=True)
    if is_array:
        return of_array(library, data, axis, placement)
    items = data if isinstance(data, list | tuple) else [data]
    numbers = [item if type(item) in STAND_INS else plain_number(item) for item in items]
    if not numbers or any(number is None for number in numbers):
        if type(data).__module__.startswith("portalazy."):
            raise TypeError(
                f"{data!r} is no operand of a formula. A pattern goes in K.masked(pattern), and a product of lazy "
                "matrices is applied with @."
            )
        if complex_arrays.has_complex_number(data):
            return complex_arrays.of_numbers(data, lambda part: variable(library, part, axis, placement))
        raise TypeError(f"{_OPERANDS.format(library.name)}, not {reprlib.repr(data)}.")
    if placement is not None:
        raise ValueError("Numbers and lists are passed by value. To choose a placement, pass an array.")
    if axis in (0, 1):
        raise ValueError("Numbers and lists are parameters. For rows or columns, pass an array of shape (points, D).")
    parts = [of_number(number) for number in numbers if number is not None]
    return parts[0] if len(parts) == 1 else apply(vector_ops.concat, parts)


def _is_other_array(data: Any) -> bool:
    """Whether data that is not the library's array is some other kind of one. Numbers and flat lists are not."""
    if type(data) in (int, bool, float) or isinstance(data, np.generic):
        return False
    if isinstance(data, list | tuple):
        return any(isinstance(item, list | tuple) or _is_other_array(item) for item in data)
    return is_array_like(data) and not is_sparse(data)


def _has_pairs(data: Any, axis: int | None) -> bool:
    """Whether the data has a value for each pair: a sparse matrix, or an array (..., M, N, D) with M, N > 1."""
    if is_sparse(data):
        return True
    return axis is None and getattr(data, "ndim", 0) >= 4 and 1 not in data.shape[-3:-1]
