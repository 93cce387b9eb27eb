"""Where tensors live, and the queues through which kernels read tensors and return them."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from portalazy._runtime.devices.location import HOST, Location
from portalazy.backends.cuda import CudaBackend
from portalazy.backends.interface import Backend, Buffer, Kernel, Queue
from portalazy.torch._internals import is_zero_tensor

_CPU = torch.device("cpu")


def location_of(tensor: torch.Tensor) -> Location:
    if tensor.is_cpu:
        return HOST
    device = tensor.device
    if device.type not in ("cuda", "xpu", "mps"):
        raise ValueError(
            f"portalazy cannot compute on tensors on the device '{device}'. "
            "It takes tensors on cpu, cuda, xpu and mps: move them with .to(device)."
        )
    return Location("rocm" if device.type == "cuda" and torch.version.hip else device.type, device.index or 0)


def queue_for(backend: Backend, device: torch.device) -> Queue:
    """Return a queue of `backend` that reads tensors on `device`, and puts its results there."""
    # The first test is for speed: `isinstance` calls Python for an abstract class.
    if hasattr(backend, "queue_in_place") and isinstance(backend, CudaBackend):
        stream = _shared_stream(backend, device)
        if stream is not None:
            return backend.queue_in_place(stream, _TorchMemory(device))
    return _ThroughHost(backend.queue(), device)


def _shared_stream(backend: CudaBackend, device: torch.device) -> int | None:
    """Return torch's current CUDA stream if `backend` is the GPU that holds the tensors, and otherwise None."""
    if backend.name != str(device) or torch.version.hip:
        return None
    return int(torch.cuda.current_stream(device).cuda_stream)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the memory holds the values. A negated view's lacks the sign, and autograd's zero tensors have none."""
    return not (tensor.is_neg() or is_zero_tensor(tensor))


def _plain_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor.detach())


class _TorchMemory:
    """Lets the CUDA backend read tensors in place, and take its memory from torch's allocator."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def contiguous(self, array: torch.Tensor) -> torch.Tensor:
        return array if array.is_contiguous() and _is_plain(array) else _plain_copy(array, self._device)

    def empty(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)

    def address(self, array: torch.Tensor) -> int:
        return array.data_ptr()


class _Export:
    """Shows a tensor to NumPy. `tensor.numpy()` would forbid its owner ever to resize it, and `__dlpack__` is slow."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, /, **options: object) -> Any:
        return torch.utils.dlpack.to_dlpack(self._tensor)  # type: ignore[attr-defined]


def on_host(tensor: torch.Tensor) -> NDArray[Any]:
    """Return the tensor as a NumPy array, which is a view if the tensor is on the CPU."""
    if not (tensor.is_cpu and _is_plain(tensor)):
        tensor = _plain_copy(tensor, _CPU)
    if tensor.dtype is torch.bfloat16:  # NumPy has no such type, and a kernel needs only the bits.
        tensor = tensor.view(torch.int16)
    return np.from_dlpack(_Export(tensor))


class _ThroughHost(Queue):
    """Adapts a queue of NumPy arrays to tensors. It reads those on the CPU in place, and copies the others."""

    def __init__(self, queue: Queue, device: torch.device) -> None:
        self._queue = queue
        queue.may_return_views = True  # A tensor's storage covers only the view.
        self._held: list[torch.Tensor] = []
        self._device = device

    def __enter__(self) -> Self:
        self._queue.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._queue.__exit__(*exception)

    def read(self, array: torch.Tensor) -> Buffer:
        return self.read_all([array])[0]

    def read_all(self, arrays: Iterable[torch.Tensor]) -> list[Buffer]:
        buffers, takes_addresses = [], self._queue.takes_addresses
        for array in arrays:
            is_readable = takes_addresses and array.is_cpu and array.is_contiguous() and _is_plain(array)
            if is_readable and (address := array.data_ptr()) and address % array.itemsize == 0:
                self._held.append(array)
                buffers.append(address)
            else:
                buffers.append(self._queue.read(on_host(array)))
        return buffers

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        return self._queue.allocate(shape, dtype)

    def scratch(self, size: int) -> Buffer:
        return self._queue.scratch(size)

    def launch(self, kernel: Kernel, groups: int, arguments: Sequence[Any], work: float) -> None:
        self._queue.launch(kernel, groups, arguments, work)

    def fetch(self, buffer: Buffer) -> torch.Tensor:
        tensor = torch.from_numpy(self._queue.fetch(buffer))
        return tensor if self._device == _CPU else tensor.to(self._device)
