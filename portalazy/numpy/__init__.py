"""Lazy tensors over NumPy arrays. This never imports torch."""

from typing import Any

from portalazy._frontend.lazy_tensor import GenericLazyTensor as _GenericLazyTensor
from portalazy.numpy._library import NumpyLibrary as _Library
from portalazy.numpy._ufuncs import apply_ufunc as _apply_ufunc

__all__ = ["LazyTensor", "Pm", "Vi", "Vj"]


class LazyTensor(_GenericLazyTensor):
    """A symbolic array of shape (..., M, N, D). Only a reduction computes anything.

    `x` has the shape (..., M, 1, D) for rows, (..., 1, N, D) for columns, and (D,) or (..., 1, 1, D) for a parameter,
    which may also be a number or a list. With `axis` 0 or 1, `x` is as for `Vi` or `Vj`. It is not copied.
    `placement` overrides the memory that kernels read it from: "private", "local", "constant" or "global".

    >>> import numpy as np
    >>> x, y = np.array([[0.0], [1.0]]), np.array([[1.0], [3.0]])
    >>> D_ij = ((LazyTensor(x[:, None, :]) - LazyTensor(y[None, :, :])) ** 2).sum(-1)
    >>> D_ij.shape, D_ij.sum(dim=1).tolist(), D_ij.argmin(dim=0).tolist()
    ((2, 2), [[10.0], [4.0]], [[1], [1]])
    """

    _library = _Library()
    __array_ufunc__ = _apply_ufunc


def Vi(x_or_ind: Any, *, placement: str | None = None) -> LazyTensor:
    """Rows: an array (..., M, D) as the variable x_i.

    >>> import numpy as np
    >>> Vi(np.ones((5, 3))).shape
    (5, 1, 3)
    """
    return LazyTensor(x_or_ind, 0, placement=placement)


def Vj(x_or_ind: Any, *, placement: str | None = None) -> LazyTensor:
    """Columns: an array (..., N, D) as the variable y_j.

    >>> import numpy as np
    >>> Vj(np.ones((5, 3))).shape
    (1, 5, 3)
    """
    return LazyTensor(x_or_ind, 1, placement=placement)


def Pm(x_or_ind: Any, *, placement: str | None = None) -> LazyTensor:
    """A parameter, the same for every pair: a number, a list, or an array (D,) or (..., 1, D).

    >>> Pm([1.0, 2.0]).shape
    (1, 1, 2)
    """
    return LazyTensor(x_or_ind, 2, placement=placement)
