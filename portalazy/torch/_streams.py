"""Tensors that we make on a CUDA device and cache, such as a pattern's tables, under streams and graphs.

torch hands a tensor's memory out again as soon as the tensor is dropped, in the order of the stream that made it. A
cache may drop a table while another stream still reads it, or while a captured graph has its address, so each use is
declared with `keep`.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import cache

import torch

from portalazy.backends.cuda.driver import beside_a_capture
from portalazy.torch._compile.fake_mode import is_tracing

# What captured graphs read, by id. Nothing tells when a graph is gone, so these stay until the process ends.
_CAPTURED: dict[int, torch.Tensor] = {}


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda" and not is_tracing()


def is_capturing(device: torch.device) -> bool:
    return is_cuda(device) and torch.cuda.is_current_stream_capturing()


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    # torch deals streams out of one small pool for each priority. Users seldom draw from this one.
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A host tensor on `device`, complete when this returns, so that any stream may read it.

    The copy has a stream of its own: it does not wait for the user's kernels, and a capture does not record it.
    """
    if not is_cuda(device):
        return tensor.to(device)
    with beside_a_capture() if is_capturing(device) else nullcontext(), torch.cuda.stream(_copying_stream(device)):
        copy = tensor.to(device)
    keep([copy], device)
    return copy


def keep(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """Keep their memory from being reused until the current stream's work, or the graph being captured, is over."""
    if not is_cuda(device):
        return
    if torch.cuda.is_current_stream_capturing():
        _CAPTURED.update((id(tensor), tensor) for tensor in tensors)
        return
    stream = torch.cuda.current_stream(device)
    with torch._C._DisableFuncTorch():  # It would take `record_stream` for an edit of a captured tensor.
        for tensor in tensors:
            tensor.record_stream(stream)


def require(holds: torch.Tensor, message: str) -> None:
    """Check on the device, with no wait. A failure is a device-side assertion, as for a bad index in torch."""
    torch._assert_async(holds.all(), message)
