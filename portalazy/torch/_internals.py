"""Tensors that outlive a call, and so must belong to none of the modes that it runs in."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack


@contextmanager
def outside_transforms(arrays: Sequence[Any]) -> Iterator[list[Any]]:
    """Leaves torch.func and inference mode, and gives the arrays without the wrappers of torch.func."""
    with torch._C._DisableFuncTorch(), torch.inference_mode(False):
        yield list(map(_unwrapped, arrays))


def unless_transformed(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """Leaves torch.func, if the tensor is a constant to it."""
    if not torch._C._are_functorch_transforms_active() or _functorch.is_functorch_wrapped_tensor(tensor):
        return nullcontext()
    return temporarily_clear_interpreter_stack()


def _unwrapped(array: Any) -> Any:
    while isinstance(array, torch.Tensor) and _functorch.is_functorch_wrapped_tensor(array):
        if _functorch.is_batchedtensor(array):
            raise ValueError(
                "vmap cannot map over the arrays of a sparsity pattern, or over indices of rows and columns. "
                "Give them a batch axis instead, "
                "or use a lazy condition, as in K.masked(D_ij < r * r)."
            )
        array = _functorch.get_unwrapped(array)
    return array
