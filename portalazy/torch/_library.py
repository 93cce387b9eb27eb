"""torch as the front end sees it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from portalazy._compiler.dtypes import DType
from portalazy._frontend.library import Library
from portalazy._runtime.runner import Call, Memory
from portalazy.backends.interface import Backend, Queue
from portalazy.torch import _autograd
from portalazy.torch._memory import home_of, queue_for


class _DeviceMemory:
    def __init__(self, example: torch.Tensor) -> None:
        self.home = home_of(example)
        self._device = example.device

    def __str__(self) -> str:
        return str(self._device)

    def queue(self, backend: Backend) -> Queue:
        return queue_for(backend, self._device)

    def strides(self, array: torch.Tensor) -> Sequence[int]:
        return array.stride()


_MEMORIES: dict[torch.device, Memory] = {}


def _memory_of(tensor: torch.Tensor) -> Memory:
    return _MEMORIES.get(tensor.device) or _MEMORIES.setdefault(tensor.device, _DeviceMemory(tensor))


@cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class TorchLibrary(Library):
    name = "torch"
    array_type = torch.Tensor

    def admit(self, array: torch.Tensor) -> tuple[Any, str, Memory]:
        if array.layout is not torch.strided or array.is_nested:
            raise TypeError("Sparse and nested tensors are not supported. Pass a dense tensor.")
        return array, _name_of(array.dtype), _memory_of(array)

    def default_memory(self) -> Memory:
        return _memory_of(torch.empty(0))

    def default_float(self) -> DType:
        return DType.FLOAT64 if torch.get_default_dtype() is torch.float64 else DType.FLOAT32

    def fold(self, call: Call, values: Sequence[Any]) -> Sequence[Any]:
        return _autograd.fold(call, values)

    def is_tracked(self, values: Sequence[Any]) -> bool:
        return _autograd.is_tracked(values)

    def gather(self, array: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        # Indexing the flattened points keeps the gradient the size of `array`; expanding it to the batch would not.
        *batch, points, width = array.shape
        starts = torch.arange(array.numel() // (points * width), device=array.device).view(*batch, 1) * points
        chosen = starts + indices
        return array.reshape(-1, width).index_select(0, chosen.reshape(-1)).view(*chosen.shape, width)

    def arange(self, count: int, like: torch.Tensor) -> torch.Tensor:
        return torch.arange(count, device=like.device)
