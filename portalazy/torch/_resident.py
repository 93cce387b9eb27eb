"""`portalazy.resident` for tensors."""

import torch

from portalazy.backends import device_copies
from portalazy.torch._autograd.fold import has_memory


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.clone()
    if not torch.compiler.is_compiling() and copy.is_cpu and copy.numel() and has_memory(copy):
        device_copies.register(copy.untyped_storage(), copy.data_ptr(), copy.nbytes)
    return copy
