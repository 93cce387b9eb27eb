"""Sparse matrices of torch and SciPy as the values of a formula."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from portalazy._frontend.inputs import array_cache
from portalazy._frontend.inputs.array_types import is_tensor
from portalazy._frontend.inputs.formula import Frame
from portalazy._frontend.inputs.library import library_of
from portalazy._frontend.inputs.patterns import SparsePattern, Structure, parse_indices
from portalazy._frontend.inputs.reading import current_value
from portalazy._runtime.call import Memory
from portalazy._sparsity.csr import Edges
from portalazy._sparsity.ragged import Integers


class SparseMatrix(SparsePattern):
    """A sparse matrix in a slot of a formula: the pairs that it stores, with their values."""

    @property
    def identity(self) -> tuple[int, ...]:
        """A key that is equal for two objects that read the same values."""
        return (id(self.matrix),)

    @property
    def array(self) -> Any:
        """The tensor through which derivatives reach the values, or None if there is none."""
        return self.matrix if self.is_tensor and self.matrix.requires_grad else None

    def with_array(self, array: Any) -> "SparseMatrix":
        """The same matrix, with another tensor in the place of `array`."""
        return SparseMatrix(array)

    def entries(self, memory: Memory) -> tuple[Edges, Any]:
        """The edges, and their values as (edges, D) in `memory`. Repeated entries are summed."""
        library = library_of(self.matrix)
        with library.unless_transformed(self.matrix):
            matrix, structure, entry_edges = self._prepared(library)
            values = library.sparse_values(matrix, structure, entry_edges, memory)
        return structure, self._as_table(values)

    def _as_table(self, values: Any) -> Any:
        """The values as (edges, D), with at least one row: a pair that is not stored reads row 0, and drops it."""
        values = values.reshape((len(values), self.width))
        return values if len(values) else values.sum(0, dtype=values.dtype)[None]


class SparseEntries(SparseMatrix):
    """A sparse matrix given as indices (2, entries) and dense values (entries, D).

    Unlike those of a sparse tensor, its values have derivatives of every kind and order.
    """

    def __init__(self, indices: Any, values: Any, shape: tuple[int, int]) -> None:
        self._entry_indices, self._entry_values, self.width = indices, values, values.shape[-1]
        self.is_tensor, self._frame = is_tensor(values), Frame((), *shape)

    @property
    def identity(self) -> tuple[int, ...]:
        return id(self._entry_indices), id(self._entry_values)

    @property
    def array(self) -> Any:
        return self._entry_values if self.is_tensor else None

    def with_array(self, array: Any) -> SparseMatrix:
        return SparseEntries(self._entry_indices, array, self._frame.sizes)

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        return [self._edges()[0]]

    def _edges(self) -> tuple[Edges, Integers | None]:
        settings = ("coo", *self._frame.sizes)
        return array_cache.prepared([self._entry_indices], settings, lambda indices: parse_indices(*settings, *indices))

    def entries(self, memory: Memory) -> tuple[Edges, Any]:
        structure, entry_edges = self._edges()
        if self._entry_indices.shape[1] != len(self._entry_values):
            raise ValueError(
                f"There are now {self._entry_indices.shape[1]} indices for {len(self._entry_values)} values."
            )
        values = self._entry_values  # A tensor has been read already, as `array`.
        if not self.is_tensor:
            values = current_value(np.asarray(values))
        return structure, self._as_table(library_of(values).summed_by_edge(values, structure, entry_edges, memory))
