"""The front end's adapter for NumPy's arrays and SciPy's sparse matrices."""

from functools import cache
from typing import Any

import numpy as np

from portalazy._compiler.ir.dtypes import BEYOND_INT64
from portalazy._frontend.inputs.library import ADAPTERS, SEEDS, Library
from portalazy._runtime.call import Memory
from portalazy._runtime.host import HostMemory
from portalazy._sparsity.csr import Edges
from portalazy._sparsity.ragged import Integers
from portalazy.backends import device_copies


class _HostMemory(HostMemory):
    def __reduce__(self) -> str:
        return "_MEMORY"


_MEMORY = _HostMemory()


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


class NumpyLibrary(Library):
    name = "numpy"
    xp = np
    array_type = np.ndarray

    def admit(self, array: Any) -> tuple[Any, str, Memory]:
        if type(array) is not np.ndarray:
            if isinstance(array, np.ma.MaskedArray):
                raise TypeError("A masked array's mask would be ignored. Pass array.filled(value) instead.")
            array = np.asarray(array)
        name = _name_of(array.dtype)
        # Each reduction converts uint64: see inputs/reading.py.
        return array, "int64" if name == "uint64" else name, _MEMORY

    def default_memory(self) -> Memory:
        return _MEMORY

    def gather(self, array: Any, indices: Any) -> Any:
        if indices.ndim == 1:
            return array.take(indices, -2)
        axes = max(array.ndim, indices.ndim + 1)
        array, indices = (part[(None,) * (axes - part.ndim)] for part in (array, indices[..., None]))
        return np.take_along_axis(array, indices, -2)

    def arange(self, count: int, like: Any) -> Any:
        return np.arange(count, dtype=np.int64)

    def draw_seed(self, generator: Any, memory: Memory) -> int:
        if isinstance(generator, np.random.Generator):
            return int(generator.integers(SEEDS))
        if not isinstance(generator, np.random.RandomState | None):
            raise TypeError(f"generator must be a np.random.Generator or an int, not {type(generator).__name__}.")
        return int((generator or np.random).randint(SEEDS, dtype=np.int64))

    def converted(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)

    def as_signed(self, array: Any) -> Any:
        bits = array.view(np.int64)
        if (bits < 0).any():
            raise ValueError(BEYOND_INT64)
        return bits

    def complex_from_parts(self, real: Any, imag: Any) -> Any:
        result = np.empty(real.shape, np.result_type(real, np.complex64))
        result.real, result.imag = real, imag
        return result

    def resident(self, array: Any) -> Any:
        owner = np.array(array, array.dtype.newbyteorder("="))
        owner.flags.writeable = False
        if owner.size:
            device_copies.register(owner, owner.ctypes.data, owner.nbytes)
        return owner.view()  # Unlike its owner, a view cannot be made writeable again.

    def address(self, array: Any) -> Any:
        return array.ctypes.data

    def describe_sparse(self, matrix: Any) -> tuple[str, Memory | None]:
        return matrix.dtype.name, None

    def sparse_indices(self, matrix: Any) -> tuple[Any, str, tuple[Any, ...]]:
        if matrix.format in ("csr", "csc"):
            return matrix, matrix.format, (matrix.indices, matrix.indptr)
        matrix = matrix if matrix.format == "coo" else matrix.tocoo()
        return matrix, "coo", (matrix.row, matrix.col)

    def sparse_values(self, matrix: Any, structure: Edges, entry_edges: Integers | None, memory: Memory) -> Any:
        stored = matrix.data[
            : structure.pairs if entry_edges is None else len(entry_edges)
        ]  # SciPy may keep spare room.
        return self.summed_by_edge(stored, structure, entry_edges, memory)

    def summed_by_edge(self, stored: Any, structure: Edges, entry_edges: Integers | None, memory: Memory) -> Any:
        values = stored
        if entry_edges is not None:
            values = np.zeros((structure.pairs, *stored.shape[1:]), stored.dtype)
            np.add.at(values, entry_edges, stored)
        return memory.adopt(np.require(values, values.dtype.newbyteorder("="), ["C", "W"]))


ADAPTERS["numpy"] = NumpyLibrary()
