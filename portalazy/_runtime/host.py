"""The `Memory` of calls on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from portalazy._runtime.devices.location import HOST
from portalazy.backends.interface import Backend, Queue


class HostMemory:
    location = HOST

    def queue(self, backend: Backend) -> Queue:
        return backend.queue()

    def strides(self, array: Any) -> Sequence[int]:
        return array.strides  # type: ignore[no-any-return]

    def defaults_to_float64(self) -> bool:
        return False

    def allows_tf32(self) -> bool:
        return False

    def adopt(self, array: Any) -> Any:
        return array

    def keep(self, arrays: Sequence[Any]) -> None:
        pass

    def on_host(self, array: Any) -> Any:
        return array

    def inspect(self, array: Any) -> Any:
        return array

    def is_capturing(self) -> bool:
        return False

    def require(self, holds: Any, message: str) -> None:
        raise NotImplementedError("Calls on NumPy arrays are never captured.")

    def join(self, arrays: Sequence[Any]) -> Any:
        return np.concatenate(arrays, -1)

    def argsort(self, keys: Any) -> Any:
        return np.argsort(keys, kind="stable").astype(np.int32)

    def needs_fixed_order(self, backend: Backend) -> bool:
        return False


HOST_MEMORY = HostMemory()
