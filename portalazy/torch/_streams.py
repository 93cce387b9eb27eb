"""Keeps the tensors cached on a CUDA device, such as a pattern's tables, safe under streams and graphs.

torch reuses a tensor's memory as soon as the tensor is dropped, in the order of the stream that made it. A cache may
drop a table while another stream still reads it, or while a captured graph has its address, so each use is declared
with `keep`.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import cache

import torch

from portalazy.backends.cuda.driver import beside_a_capture
from portalazy.torch._internals import assert_on_device, is_tracing, transforms_disabled

# The tensors that CUDA graphs read, by id. Nothing tells when a graph is gone, so they are never freed.
_CAPTURED: dict[int, torch.Tensor] = {}


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda" and not is_tracing()


def is_capturing(device: torch.device) -> bool:
    return is_cuda(device) and torch.cuda.is_current_stream_capturing()


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    # torch takes streams from one small pool for each priority. Users seldom share the high-priority pool.
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host tensor to `device`, and wait for the copy, so that any stream may read it.

    The copy has a stream of its own: it does not wait for the user's kernels, and a capture does not record it.
    """
    if not is_cuda(device):
        return tensor.to(device)
    with beside_a_capture() if is_capturing(device) else nullcontext(), torch.cuda.stream(_copying_stream(device)):
        copy = tensor.to(device)
    keep([copy], device)
    return copy


def keep(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """Keep the tensors' memory from being reused while the current stream, or a graph being captured, needs it."""
    if not is_cuda(device):
        return
    if torch.cuda.is_current_stream_capturing():
        _CAPTURED.update((id(tensor), tensor) for tensor in tensors)
        return
    stream = torch.cuda.current_stream(device)
    with transforms_disabled():  # torch.func would take `record_stream` for an edit of a captured tensor.
        for tensor in tensors:
            tensor.record_stream(stream)


def require(holds: torch.Tensor, message: str) -> None:
    """Assert on the device, without waiting, that all of `holds` is true. It fails as a bad index does in torch."""
    assert_on_device(holds.all(), message)
