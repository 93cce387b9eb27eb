"""NumPy as the front end sees it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from portalazy._frontend.library import Library
from portalazy._runtime.devices import HOST
from portalazy._runtime.runner import Memory
from portalazy.backends.interface import Backend, Queue


class _HostMemory:
    home = HOST

    def queue(self, backend: Backend) -> Queue:
        return backend.queue()

    def strides(self, array: Any) -> Sequence[int]:
        return array.strides  # type: ignore[no-any-return]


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
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        return array, _name_of(array.dtype), _MEMORY

    def default_memory(self) -> Memory:
        return _MEMORY
