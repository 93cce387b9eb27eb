"""Checks each dense array before any kernel can see it, and makes it a formula of rows, columns or a parameter."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from portalazy._compiler.functions.complex_dispatch import is_complex
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import STORAGE
from portalazy._compiler.ir.graph import ARRAY_RANK, COLUMN, ROW, SCALAR_RANK, UNIFORM, ZERO_DIM_RANK
from portalazy._compiler.ir.half_types import half_type
from portalazy._frontend.inputs import complex_arrays, reading
from portalazy._frontend.inputs.array_types import dtype_of, is_tensor
from portalazy._frontend.inputs.formula import Formula, Frame, new_tuple
from portalazy._frontend.inputs.library import Library
from portalazy._runtime.call import Memory

_AXES = (ROW, COLUMN, UNIFORM)


def check_storage(storage: str) -> None:
    if storage not in STORAGE:
        raise TypeError(f"Arrays of {storage} are not supported. Convert to one of: {', '.join(STORAGE)}.")


def admitted(library: Library, data: Any) -> tuple[Any, str, Memory]:
    """`library.admit`, followed by a check that kernels can read the dtype."""
    array, storage, memory = library.admit(data)
    check_storage(storage)
    return array, storage, memory


def dtype_of_formula(library: Library, formula: Formula) -> str:
    """The name of the dtype that users see for a formula's values."""
    node = formula.node
    is_undecided = node.dtype.is_float and node.promotion_rank == SCALAR_RANK
    dtype = library.default_float() if is_undecided else node.dtype
    return f"complex{16 * dtype.size}" if is_complex(node) else half_type([node]) or dtype.label


def through_numpy(library: Library, frame: Frame, product: Callable[[Any], Any], vector: Any) -> Any:
    """Apply `product`, a function of torch tensors, to a NumPy vector, and return NumPy's.

    SciPy's solvers need this.
    """
    memory = frame.memory or library.default_memory()
    result = product(memory.adopt(np.array(vector, order="C")))
    if dtype_of(result) == "bfloat16":  # NumPy has no such type.
        result = library.converted(result, "float32")
    return memory.on_host(result).copy()  # Solvers write in it.


def of_array(library: Library, data: Any, axis: int | None = None, placement: str | None = None) -> Formula:
    """The formula that reads an array.

    `axis` is 0 for rows, 1 for columns, 2 for a parameter, or None to go by the shape.
    """
    array, storage, memory = library.admit(data)
    if storage in complex_arrays.STORAGE:
        return complex_arrays.of_array(library, array, partial(of_array, library, axis=axis, placement=placement))
    try:
        handle, frame, view_change = _describe_variable_cached(array.shape, storage, memory, axis, placement)
    except TypeError:  # While a graph is traced, sizes may be symbols, which have no hash.
        handle, frame, view_change = _describe_variable(array.shape, storage, memory, axis, placement)
    # A view of our own: it shares the user's memory and edit checks, but nothing can change its shape under us.
    view = array.squeeze(view_change) if view_change < 0 else array[(None,) * view_change or ...]
    if view_change == -2 and frame.rows is None and is_tensor(view):
        view._may_be_a_shard = True  # Its shape (..., 1, 1, D) is also that of one point, which matters with `group=`.
    return new_tuple(Formula, (handle, (library.anchored(view, data),), frame))


def of_weights(library: Library, data: Any, axes: int, is_transposed: bool = False) -> Formula:
    """A parameter whose vector is the last `axes` axes of an array, flattened. The others are batch axes."""
    if not isinstance(data, library.array_type):
        requirement = "Weights must be a {} array"
        return reading.following(
            library, data, requirement, lambda array: of_weights(library, array, axes, is_transposed)
        )
    array, storage, memory = library.admit(data)
    if storage in complex_arrays.STORAGE:
        return complex_arrays.of_array(library, array, lambda part: of_weights(library, part, axes, is_transposed))
    array = array.swapaxes(-1, -2) if is_transposed else array[...]
    shape = (*array.shape[:-axes], 1, math.prod(array.shape[-axes:]))
    handle, frame, _ = _describe_variable(shape, storage, memory, 2, None)
    if reading.can_merge(array.shape[-axes:], memory.strides(array)[-axes:]):
        return Formula(handle, (library.anchored(array.reshape(shape), data),), frame)
    return Formula(handle, (reading.deferred(library.anchored(array, data), reading.reshaped, shape),), frame)


def _describe_variable(
    shape: tuple[int, ...], storage: str, memory: Memory, axis: int | None, placement: str | None
) -> tuple[int, Frame, int]:
    """The handle of the input node for an array of this shape, its frame, and how to view it as (..., points, width).

    The last is the axis to squeeze if it is negative, and otherwise the number of leading axes to add.
    """
    check_storage(storage)
    shape = tuple(shape)
    if shape and shape[-1] == 0:
        raise ValueError(f"The last axis is the vector axis, and cannot be empty: the shape is {shape}.")
    axes, batch, points = _layout(shape, axis)
    leaf = graph.array_input(
        0, storage, int(shape[-1]) if shape else 1, axes, ARRAY_RANK if shape else ZERO_DIM_RANK, placement
    )
    frame = Frame(batch, points if axes == ROW else None, points if axes == COLUMN else None, memory)
    view_change = (-3 if axes == COLUMN else -2) if len(shape) >= 3 and axis is None else max(0, 2 - len(shape))
    return leaf.handle, frame, view_change


_describe_variable_cached = lru_cache(256)(_describe_variable)


def _layout(shape: tuple[int, ...], axis: int | None) -> tuple[int, tuple[int, ...], int]:
    """The axis that an array varies over (ROW, COLUMN or UNIFORM), its batch shape, and its number of points."""
    if len(shape) < 2:
        if axis in (0, 1):
            raise ValueError(
                f"Rows and columns need the shape (points, D), not {shape}: write x[:, None], or for a Series "
                "x.to_frame()."
            )
        return UNIFORM, (), 1
    if axis is not None:
        if axis == 2 and shape[-2] != 1:
            raise ValueError(
                f"A parameter is a vector, of shape (D,) or (..., 1, D), not {shape}. Flatten a matrix with "
                ".reshape(-1), and apply it with matvecmult or vecmatmult. For a batch of vectors, write x[:, None]."
            )
        return _AXES[axis], shape[:-2], shape[-2]
    if len(shape) == 2:
        raise ValueError(
            f"An array of shape {shape} could be rows or columns. Write x[:, None, :] or Vi(x) for rows, "
            "and x[None, :, :] or Vj(x) for columns. For a matrix of weights, write Pm(x.reshape(-1)), and for a "
            "value at each pair, Vij(x)."
        )
    rows, columns = shape[-3:-1]
    if rows != 1 and columns != 1:
        raise ValueError(
            f"Expected the shape (..., M, 1, D) for rows or (..., 1, N, D) for columns, not {shape}. "
            "For batches of points, write x[..., :, None, :] and y[..., None, :, :], or Vi(x) and Vj(y). "
            "For a value at each pair, write Vij(A) in place of LazyTensor(A.expand(B, M, N)): one (M, N) matrix "
            "serves the whole batch, and may be sparse. Vij also takes (B, M, N), and (M, N, D) with vector=True."
        )
    return (ROW if rows != 1 else COLUMN if columns != 1 else UNIFORM), shape[:-3], rows * columns
