"""NumPy as the front end sees it."""

from functools import cache
from typing import Any

import numpy as np

from portalazy._frontend.inputs.library import Library
from portalazy._runtime.call import Memory
from portalazy._runtime.host import HostMemory


class _HostMemory(HostMemory):
    def __reduce__(self) -> str:
        return "_MEMORY"


_MEMORY = _HostMemory()


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


class NumpyLibrary(Library):
    name = "numpy"
    array_type = np.ndarray

    def admit(self, array: Any) -> tuple[Any, str, Memory]:
        if type(array) is not np.ndarray:
            if isinstance(array, np.ma.MaskedArray):
                raise TypeError("A masked array's mask would be ignored. Pass array.filled(value) instead.")
            array = np.asarray(array)
        name = _name_of(array.dtype)
        return (
            array,
            "int64" if name == "uint64" else name,
            _MEMORY,
        )  # Each reduction converts it: see inputs/reading.py.

    def default_memory(self) -> Memory:
        return _MEMORY

    def gather(self, array: Any, indices: Any) -> Any:
        if indices.ndim == 1:
            return array.take(indices, -2)
        axes = max(array.ndim, indices.ndim + 1)
        array, indices = (part[(None,) * (axes - part.ndim)] for part in (array, indices[..., None]))
        return np.take_along_axis(array, indices, -2)
