"""Implements `portalazy.resident` for tensors."""

import torch

from portalazy.backends import device_copies
from portalazy.torch._autograd.fold import has_memory


def snapshot(array: torch.Tensor) -> torch.Tensor:
    """Return a copy of the tensor, registered so that devices keep their own copies of it between calls."""
    copy = array.clone()
    if not torch.compiler.is_compiling() and copy.is_cpu and copy.numel() and has_memory(copy):
        device_copies.register(copy.untyped_storage(), copy.data_ptr(), copy.nbytes)
    return copy
