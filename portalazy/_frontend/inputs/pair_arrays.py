"""The formulas of `Vij`: values that are stored for each pair, in a dense array or a sparse matrix."""

from typing import Any

from portalazy._compiler.ir import graph
from portalazy._frontend.inputs import complex_arrays, foreign, reading
from portalazy._frontend.inputs.array_types import integers, is_sparse
from portalazy._frontend.inputs.arrays import admitted, check_storage, of_array
from portalazy._frontend.inputs.formula import Formula, Frame
from portalazy._frontend.inputs.library import Library, library_of
from portalazy._frontend.inputs.scalars import whole_number
from portalazy._frontend.inputs.sparse_matrix import SparseEntries, SparseMatrix


class PairArray:
    """A dense (..., M, N, D) array in a slot. evaluation/mask_planning.py decides how a kernel reads it."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def with_array(self, array: Any) -> "PairArray":
        return PairArray(array)


def pair_variable(library: Library, data: Any, vector: bool) -> Formula:
    """The formula of `Vij(data)`. With `vector`, the last axis of a dense array is the vector axis."""
    if is_sparse(data):
        return _of_sparse(library, SparseMatrix(data))
    if not isinstance(data, library.array_type):
        requirement = "Vij takes a sparse matrix or a {} array"
        return reading.following(library, data, requirement, lambda array: pair_variable(library, array, vector))
    if library.admit(data)[1] in complex_arrays.STORAGE:
        return complex_arrays.of_array(library, data, lambda part: pair_variable(library, part, vector))
    array, storage, memory = admitted(library, data)
    if array.ndim < 2 + vector or (vector and array.shape[-1] == 0):
        wanted = "(..., M, N, D) with vector=True" if vector else "(..., M, N)"
        raise ValueError(f"Vij needs the shape {wanted}, not {tuple(array.shape)}.")
    array = library.anchored(array[...] if vector else array[..., None], data)
    *batch, rows, columns, width = array.shape
    if 1 in (rows, columns):
        return of_array(library, array)
    handle = graph.pair_input(storage, int(width), is_sparse=False).handle
    return Formula(handle, (PairArray(array),), Frame(tuple(batch), rows, columns, memory))


def listed_variable(library: Library, values: Any, indices: Any, shape: Any, vector: bool) -> Formula:
    """The formula of `Vij(values, indices=indices, shape=shape)`."""
    if indices is None or shape is None:
        raise TypeError("Vij takes indices and shape together: Vij(values, indices=edge_index, shape=(M, N)).")
    given, values = values, foreign.accepted(library, values, "The values of Vij must be a {} array")
    array, storage, memory = admitted(library, values)
    array = array if given is values else foreign.kept(given, array)
    indices, sizes = integers(indices, "indices"), [whole_number(size, "Each size in shape") for size in shape]
    if len(sizes) != 2 or min(sizes) < 0:
        raise ValueError(f"shape must be (M, N), not {shape}.")
    if array.ndim != 1 + vector or tuple(indices.shape) != (2, len(array)) or 0 in array.shape[1:]:
        raise ValueError(
            "Vij needs indices (2, E) with values (E,), or (E, D) with vector=True, "
            f"not {tuple(indices.shape)} with {tuple(array.shape)}."
        )
    entries = library.anchored(array[...] if vector else array[:, None], values)
    source = SparseEntries(indices, entries, (sizes[0], sizes[1]))
    handle = graph.pair_input(storage, source.width, is_sparse=True).handle
    return Formula(handle, (source,), source._frame._replace(memory=memory))


def _of_sparse(library: Library, source: SparseMatrix) -> Formula:
    if source.is_tensor and not isinstance(source.matrix, library.array_type):
        raise TypeError("portalazy.numpy takes the sparse matrices of SciPy. For those of torch, use portalazy.torch.")
    storage, memory = library_of(source.matrix).describe_sparse(source.matrix)
    check_storage(storage)
    handle = graph.pair_input(storage, source.width, is_sparse=True).handle
    return Formula(handle, (source,), source._frame._replace(memory=memory))
