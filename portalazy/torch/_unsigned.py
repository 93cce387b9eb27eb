"""Converts uint64 tensors, which kernels read as int64."""

import torch

from portalazy._compiler.ir.dtypes import BEYOND_INT64
from portalazy.torch import _streams
from portalazy.torch._internals import is_tracing


def as_signed(array: torch.Tensor) -> torch.Tensor:
    """View the tensor as int64, or raise if that would change a value."""
    bits = array.view(torch.int64)
    if is_tracing() or _streams.is_capturing(array.device):
        _streams.require(bits >= 0, BEYOND_INT64)
    elif (bits < 0).any():
        raise ValueError(BEYOND_INT64)
    return bits
