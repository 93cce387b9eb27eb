"""Sparse matrices of torch and SciPy, as patterns and as values."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from portalazy._frontend.inputs import array_cache
from portalazy._frontend.inputs.formula import Frame
from portalazy._frontend.inputs.patterns import Pattern, Structure
from portalazy._frontend.inputs.reading import current_value
from portalazy._runtime.call import Memory
from portalazy._sparsity.csr import Edges, edges
from portalazy._sparsity.ragged import Integers, owners_of


class SparseMatrix(Pattern):
    def __init__(self, matrix: Any) -> None:
        self.matrix, shape = matrix, tuple(matrix.shape)
        self.is_tensor = array_cache.is_tensor(matrix)
        with self._as_a_constant():
            entry_axes = matrix.dense_dim() if self.is_tensor else 0
        if len(shape) - entry_axes != 2 or entry_axes > 1:
            raise ValueError(
                f"A sparse matrix needs the shape (M, N), or (M, N, D) with a dense last axis, not {shape}. "
                "One matrix serves every batch entry; for a mask in each, use portalazy.masks.stack."
            )
        self.width = shape[2] if entry_axes else 1
        self._frame = Frame((), *shape[:2])

    @property
    def identity(self) -> tuple[int, ...]:
        """Equal for two sources of the same values."""
        return (id(self.matrix),)

    @property
    def array(self) -> Any:
        """The tensor through which derivatives reach it, if there is one."""
        return self.matrix if self.is_tensor and self.matrix.requires_grad else None

    def with_array(self, array: Any) -> "SparseMatrix":
        return SparseMatrix(array)

    def _check(self, rows: int, columns: int) -> None:
        pass  # Its shape has been checked, and comparing its indices a second time would show in the time of a call.

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        with self._as_a_constant():
            return [self._prepared()[1]]

    def _as_a_constant(self) -> AbstractContextManager[Any]:
        """torch.func cannot wrap most sparse tensors, and would try to in any operation on one."""
        if not self.is_tensor:
            return nullcontext()
        from portalazy.torch._internals import unless_transformed

        return unless_transformed(self.matrix)

    def _prepared(self) -> tuple[Any, Edges, Integers | None]:
        """The matrix in a format that we read, its edges, and each stored entry's edge."""
        matrix = self.matrix
        layout = str(matrix.layout).removeprefix("torch.sparse_") if self.is_tensor else matrix.format
        if layout not in ("coo", "csr", "csc"):
            layout, matrix = "coo", matrix.to_sparse_coo() if self.is_tensor else matrix.tocoo()
        if not self.is_tensor:
            arrays = (matrix.row, matrix.col) if layout == "coo" else (matrix.indices, matrix.indptr)
        elif layout == "coo":
            arrays = tuple(matrix._indices())
        elif layout == "csr":
            arrays = matrix.col_indices(), matrix.crow_indices()
        else:
            arrays = matrix.row_indices(), matrix.ccol_indices()
        if tuple(matrix.shape[:2]) != self._frame.sizes:
            raise ValueError(f"The sparse matrix was resized from {self._frame.sizes} to {tuple(matrix.shape)}.")
        settings = (layout, *self._frame.sizes)
        return matrix, *array_cache.prepared(arrays, settings, partial(_parsed, *settings))

    def entries(self, memory: Memory) -> tuple[Edges, Any]:
        """The edges, and their values as (edges, D) in `memory`. Repeated entries are summed."""
        with self._as_a_constant():
            matrix, structure, numbers = self._prepared()
            if self.is_tensor:
                from portalazy.torch._sparse import edge_values

                values = edge_values(matrix, structure, numbers, memory)
            else:
                stored = matrix.data[: structure.pairs if numbers is None else len(numbers)]
                values = _by_edge(stored, structure, numbers, memory)
        return structure, self._as_table(values)

    def _as_table(self, values: Any) -> Any:
        """Pairs that are not stored read entry 0, and drop it."""
        values = values.reshape((len(values), self.width))
        return values if len(values) else values.sum(0, dtype=values.dtype)[None]


class SparseEntries(SparseMatrix):
    """Indices (2, entries) and dense values (entries, D), through which derivatives of every kind and order pass."""

    def __init__(self, indices: Any, values: Any, shape: tuple[int, int]) -> None:
        self._indices, self._values, self.width = indices, values, values.shape[-1]
        self.is_tensor, self._frame = array_cache.is_tensor(values), Frame((), *shape)

    @property
    def identity(self) -> tuple[int, ...]:
        return id(self._indices), id(self._values)

    @property
    def array(self) -> Any:
        return self._values if self.is_tensor else None

    def with_array(self, array: Any) -> SparseMatrix:
        return SparseEntries(self._indices, array, self._frame.sizes)

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        return [self._edges()[0]]

    def _edges(self) -> tuple[Edges, Integers | None]:
        settings = ("coo", *self._frame.sizes)
        return array_cache.prepared([self._indices], settings, lambda indices: _parsed(*settings, *indices))

    def entries(self, memory: Memory) -> tuple[Edges, Any]:
        structure, numbers = self._edges()
        if self._indices.shape[1] != len(self._values):
            raise ValueError(f"There are now {self._indices.shape[1]} indices for {len(self._values)} values.")
        values = self._values if self.is_tensor else current_value(self._values)  # A tensor has been read as `array`.
        return structure, self._as_table(_by_edge(values, structure, numbers, memory))


def _by_edge(stored: Any, structure: Edges, numbers: Integers | None, memory: Memory) -> Any:
    if array_cache.is_tensor(stored):
        from portalazy.torch._sparse import by_edge

        return by_edge(stored, structure, numbers, memory)
    values = stored
    if numbers is not None:
        values = np.zeros((structure.pairs, *stored.shape[1:]), stored.dtype)
        np.add.at(values, numbers, stored)
    return memory.adopt(np.require(values, values.dtype.newbyteorder("="), ["C", "W"]))


def _parsed(layout: str, rows: int, columns: int, first: Integers, second: Integers) -> tuple[Edges, Integers | None]:
    if layout == "coo":
        return edges(rows, columns, first, second)
    counts, lines = np.diff(second.astype(np.int64)), rows if layout == "csr" else columns
    if len(counts) != lines or second[0] != 0 or (counts < 0).any() or second[-1] > len(first):
        raise ValueError(
            f"The sparse matrix's compressed indices must be {lines + 1} numbers that rise from 0 to its "
            f"{len(first)} entries, not {np.array2string(second, threshold=8)}."
        )
    compressed, plain = owners_of(counts), first[: second[-1]]
    return edges(rows, columns, *((compressed, plain) if layout == "csr" else (plain, compressed)))
