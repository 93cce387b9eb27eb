"""Lookups: a table read at lazy indices."""

import math
from functools import cache, partial
from typing import Any, TypeVar, overload

import numpy as np

from portalazy._compiler.functions import gather
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import SIGNIFICANT_BITS, DType
from portalazy._compiler.ir.graph import NUMBER, UNIFORM
from portalazy._compiler.ir.half_types import half_type
from portalazy._compiler.ir.ops import common_width
from portalazy._frontend.inputs import complex_arrays, formula, reading
from portalazy._frontend.inputs.arrays import admitted
from portalazy._frontend.inputs.formula import Formula, Frame
from portalazy._frontend.inputs.scalars import whole_number
from portalazy._frontend.symbolic import Symbolic

_Lazy = TypeVar("_Lazy", bound=Symbolic)


@overload
def lookup(table: Any, index: _Lazy, /, *indices: Any, batch_dims: int = 0) -> _Lazy: ...
@overload
def lookup(table: Any, *indices: Any, batch_dims: int = 0) -> Any: ...
def lookup(table: Any, *indices: Any, batch_dims: int = 0) -> Any:
    """`table[indices]`, lazily, for a NumPy array or a torch tensor. At least one index is a lazy tensor.

    After `batch_dims` batch axes, each index takes one axis of the table, and the axes left over are flattened into
    the vector axis. An index is a lazy tensor of integers or of whole floats, an int, or a slice. Negative indices
    wrap, and the reduction raises IndexError for one that is out of range. The table is read at each reduction.

    >>> import numpy as np
    >>> from portalazy.numpy import Vi, Vj
    >>> costs = np.array([[0.0, 1.0], [2.0, 3.0]])
    >>> lookup(costs, Vi(np.array([[1], [0]])), Vj(np.array([[0], [1], [-1]]))).sum(dim=1).tolist()
    [[8.0], [2.0]]
    """
    lazies = [index for index in indices if isinstance(index, Symbolic)]
    if not lazies:
        raise TypeError("lookup needs at least one lazy index. For plain indices, index the table itself.")
    return lazies[0]._library.operate(looked_up, lazies[0], table, indices, batch_dims)


def looked_up(lazy: Symbolic, table: Any, indices: tuple[Any, ...], batch_dims: int, wraps: bool = True) -> Any:
    """`lookup`, with a result of the class of `lazy`. Unless `wraps` is set, a negative lazy index is out of range."""
    if not isinstance(table, lazy._library.array_type):

        def build(array: Any) -> Formula:
            return looked_up(lazy, array, indices, batch_dims, wraps)._formula  # type: ignore[no-any-return]

        return lazy._of(reading.following(lazy._library, table, "These indices need a {} array as the table", build))
    if lazy._library.admit(table)[1] in complex_arrays.STORAGE:
        part = partial(looked_up, lazy, indices=indices, batch_dims=batch_dims, wraps=wraps)
        return lazy._of(complex_arrays.of_array(lazy._library, table, lambda each: part(each)._formula))
    array, storage, memory = admitted(lazy._library, table)
    if not 0 <= whole_number(batch_dims, "batch_dims") < array.ndim:
        raise ValueError(f"A table of shape {tuple(array.shape)} has no axis to index after {batch_dims} batch axes.")

    key = _per_axis(indices, tuple(array.shape[batch_dims:]))
    # Slices are applied to the array, and their axes moved last. Integers stay indices, which copies nothing.
    array = array[(*[slice(None)] * batch_dims, *(part if isinstance(part, slice) else slice(None) for part in key))]
    # Taken in the order of their strides, the indexed axes of a transposed table need no copy.
    order, strides = list(range(array.ndim)), memory.strides(array)
    positions = [axis for axis, part in enumerate(key, batch_dims) if not isinstance(part, slice)]
    positions.sort(key=lambda axis: -strides[axis])
    indexed = [key[axis - batch_dims] for axis in positions]
    for target, position in enumerate(positions, batch_dims):
        for axis in range(order.index(position), target, -1):
            array = array.swapaxes(axis, axis - 1)
            order[axis], order[axis - 1] = order[axis - 1], order[axis]
    batch, sizes = tuple(array.shape[:batch_dims]), tuple(array.shape[batch_dims:][: len(indexed)])
    width = int(math.prod(array.shape[batch_dims + len(indexed) :]))
    if width == 0:
        raise ValueError(f"The table's entries are empty: the axes left over of {tuple(array.shape)} hold nothing.")

    library, shape = lazy._library, (*batch, math.prod(sizes), width)
    merged = slice(batch_dims, batch_dims + len(indexed)), slice(batch_dims + len(indexed), None)
    if all(reading.can_merge(array.shape[axes], memory.strides(array)[axes]) for axes in merged):
        entries = library.shared_view(table, library.anchored(array.reshape(shape), table))
    else:
        entries = reading.deferred(library.anchored(array, table), reading.reshaped, shape)
    source = Formula(graph.table_input(0, storage, width).handle, (entries,), Frame(batch, memory=memory))
    operands = [_index(lazy, index, size) for index, size in zip(indexed, sizes, strict=True)]
    return lazy._of(_gathered(source, operands, sizes, width, wraps))


def index_vector(vector: Symbolic, index: Symbolic) -> Formula:
    """`vector[index]`. A parameter is read as a table; anything else is searched entry by entry."""
    node, source = vector._formula.node, vector._formula
    operand = _index(vector, index, node.width)
    if node.op != "input" or node.axes != UNIFORM or node.attr.storage == NUMBER:
        return formula.apply(gather.pick, [source, operand, formula.of_number(node.width)])
    # As a table, its length is no part of the kernel; but memory other than global has to be sized for it.
    if node.attr.placement in (None, "global"):
        whole = source.values[node.attr.slot]
        entries = reading.viewed(vector._library, whole, _as_column)
        entries = entries if type(entries) is reading.Deferred else vector._library.shared_view(whole, entries)
        source = Formula(graph.table_input(0, node.attr.storage, 1).handle, (entries,), source.frame)
    return _gathered(source, [operand], (node.width,), 1)


def _as_column(parameter: Any) -> Any:
    return parameter.swapaxes(-1, -2)


def _gathered(
    table: Formula, indices: list[Formula], sizes: tuple[int, ...], width: int, wraps: bool = True
) -> Formula:
    common_width(*(index.node for index in indices))
    return formula.apply(_builder(width, wraps), [table, *indices, *map(formula.of_number, sizes)])


@cache
def _builder(width: int, wraps: bool) -> Any:
    return partial(gather.look_up, width=width, wraps=wraps)


def _per_axis(indices: tuple[Any, ...], shape: tuple[int, ...]) -> list[Any]:
    """One index for each axis of the table, with whole slices in the place of an ellipsis or of missing indices."""
    ellipses = [position for position, index in enumerate(indices) if index is Ellipsis]
    given = len(indices) - len(ellipses)
    if given > len(shape) or len(ellipses) > 1:
        raise IndexError(f"Too many indices for a table with the axes {shape}: {len(indices)}.")
    at = ellipses[0] if ellipses else len(indices)
    return [*indices[:at], *[slice(None)] * (len(shape) - given), *indices[at + 1 :]]


def _index(lazy: Symbolic, index: Any, size: int) -> Formula:
    """Check an index into an axis of `size`, and return its formula."""
    if size == 0:
        raise IndexError("Every index is out of range for an axis of size 0.")
    if not isinstance(index, Symbolic):
        if isinstance(index, bool | np.bool_) or np.shape(index) != () or index is None:
            raise TypeError(
                f"Beside a lazy index, an index must be lazy, an int or a slice, not {type(index).__name__}. "
                "Wrap an array of indices as Vi(I[:, None]) or Vj(J[:, None])."
            )
        number = whole_number(index, "An index")
        if not -size <= number < size:
            raise IndexError(f"Index {number} is out of range for an axis of size {size}.")
        return formula.of_number(number)
    operand = lazy._operand(index)
    dtype = operand.node.dtype
    if dtype == DType.BOOL:
        raise TypeError(
            "A condition is not an index. To use it as 0 or 1, write `condition * 1`. For the pairs where it holds, "
            "write K.masked(condition), and for their values, K.masked(condition).to_sparse()."
        )
    name = half_type([operand.node]) or dtype.label
    if dtype.is_float and size > 2 ** SIGNIFICANT_BITS[name]:
        raise ValueError(
            f"{name} cannot count exactly to {size}, so it would read wrong entries of this axis. "
            "Make the indices, and all that they are computed from, int64."
        )
    return operand
