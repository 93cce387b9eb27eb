"""Lazy tensors over torch tensors, differentiable to any order."""

from typing import Any

from portalazy._frontend.lazy_tensor import GenericLazyTensor as _GenericLazyTensor
from portalazy.numpy._ufuncs import apply_ufunc as _apply_ufunc
from portalazy.torch._dynamo import untraced as _untraced
from portalazy.torch._functions.protocol import TensorLike as _TensorLike
from portalazy.torch._library import TorchLibrary as _Library

__all__ = ["LazyTensor", "Pm", "Vi", "Vj"]


class LazyTensor(_TensorLike):
    """A symbolic array of shape (..., M, N, D). Only a reduction computes anything.

    `x` has the shape (..., M, 1, D) for rows, (..., 1, N, D) for columns, and (D,) or (..., 1, 1, D) for a parameter,
    which may also be a number or a list. With `axis` 0 or 1, `x` is as for `Vi` or `Vj`. It is not copied.
    `placement` overrides the memory that kernels read it from: "private", "local", "constant" or "global".

    >>> import torch
    >>> x, y = torch.tensor([[0.0], [1.0]]), torch.tensor([[1.0], [3.0]])
    >>> D_ij = ((LazyTensor(x[:, None, :]) - LazyTensor(y[None, :, :])) ** 2).sum(-1)
    >>> D_ij.shape, D_ij.sum(dim=1).tolist(), D_ij.argmin(dim=0).tolist()
    ((2, 2), [[10.0], [4.0]], [[1], [1]])
    """

    _library = _Library()

    @_untraced
    def __init__(self, x: Any, axis: int | None = None, *, placement: str | None = None) -> None:
        super().__init__(x, axis, placement=placement)

    __array_ufunc__ = _untraced(_apply_ufunc)
    __matmul__ = _untraced(_GenericLazyTensor.__matmul__)
    _map = _untraced(_GenericLazyTensor._map)
    _combine = _untraced(_GenericLazyTensor._combine)
    _reduce = _untraced(_GenericLazyTensor._reduce)
    t = _untraced(_GenericLazyTensor.t)
    dense = _untraced(_GenericLazyTensor.dense)
    explain = _untraced(_GenericLazyTensor.explain)


def Vi(x_or_ind: Any, *, placement: str | None = None) -> LazyTensor:
    """Rows: an array (..., M, D) as the variable x_i.

    >>> import torch
    >>> Vi(torch.ones((5, 3))).shape
    (5, 1, 3)
    """
    return LazyTensor(x_or_ind, 0, placement=placement)


def Vj(x_or_ind: Any, *, placement: str | None = None) -> LazyTensor:
    """Columns: an array (..., N, D) as the variable y_j.

    >>> import torch
    >>> Vj(torch.ones((5, 3))).shape
    (1, 5, 3)
    """
    return LazyTensor(x_or_ind, 1, placement=placement)


def Pm(x_or_ind: Any, *, placement: str | None = None) -> LazyTensor:
    """A parameter, the same for every pair: a number, a list, or an array (D,) or (..., 1, D).

    >>> Pm([1.0, 2.0]).shape
    (1, 1, 2)
    """
    return LazyTensor(x_or_ind, 2, placement=placement)
