"""Lazy tensors over NumPy arrays. This never imports torch."""

from collections.abc import Sequence as _Sequence
from typing import TYPE_CHECKING, Any
from typing import overload as _overload

from numpy.typing import NDArray as _NDArray

from portalazy._frontend.inputs import variables as _variables
from portalazy._frontend.inputs.pair_arrays import listed_variable as _listed_variable
from portalazy._frontend.inputs.pair_arrays import pair_variable as _pair_variable
from portalazy._frontend.inputs.placeholders import placeholder as _placeholder
from portalazy._keops import genred as _genred
from portalazy._keops.complex_classes import ComplexGenericLazyTensor as _ComplexGenericLazyTensor
from portalazy._keops.reduction_names import KeopsLazyTensor as _KeopsLazyTensor
from portalazy.numpy import _whole_matrix  # noqa: F401  # It registers NumPy's functions.
from portalazy.numpy._functions import apply_function as _apply_function
from portalazy.numpy._library import NumpyLibrary as _Library
from portalazy.numpy._missing import no_attribute as _no_attribute
from portalazy.numpy._pair_lists import PairLists as _PairLists
from portalazy.numpy._ufuncs import apply_ufunc as _apply_ufunc

__all__ = [
    "ComplexLazyTensor",
    "Genred",
    "KernelSolve",
    "LazyTensor",
    "Pm",
    "Vi",
    "Vij",
    "Vj",
    "generic_argkmin",
    "generic_argmin",
    "generic_logsumexp",
    "generic_sum",
]


class LazyTensor(_PairLists, _KeopsLazyTensor[_NDArray[Any]]):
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
    __array_function__ = _apply_function
    if not TYPE_CHECKING:  # A type checker would take this to mean that every name exists.
        __getattr__ = _no_attribute


# The reduction of a placeholder gives a routine, and no array. Any lets a type checker accept that.
@_overload
def Vi(x_or_ind: Any, dim: None = None, *, placement: str | None = None) -> LazyTensor: ...
@_overload
def Vi(x_or_ind: int, dim: int) -> Any: ...
def Vi(x_or_ind: Any, dim: int | None = None, *, placement: str | None = None) -> LazyTensor:
    """Rows: an array (..., M, D) as the variable x_i. `Vi(k, D)` is a placeholder for argument k of a later call.

    >>> import numpy as np
    >>> Vi(np.ones((5, 3))).shape
    (5, 1, 3)
    """
    return (
        LazyTensor(x_or_ind, 0, placement=placement) if dim is None else LazyTensor._of(_placeholder(x_or_ind, dim, 0))
    )


@_overload
def Vj(x_or_ind: Any, dim: None = None, *, placement: str | None = None) -> LazyTensor: ...
@_overload
def Vj(x_or_ind: int, dim: int) -> Any: ...
def Vj(x_or_ind: Any, dim: int | None = None, *, placement: str | None = None) -> LazyTensor:
    """Columns: an array (..., N, D) as the variable y_j. `Vj(k, D)` is a placeholder.

    >>> import numpy as np
    >>> Vj(np.ones((5, 3))).shape
    (1, 5, 3)
    """
    return (
        LazyTensor(x_or_ind, 1, placement=placement) if dim is None else LazyTensor._of(_placeholder(x_or_ind, dim, 1))
    )


def Vij(values: Any, *, vector: bool = False, indices: Any = None, shape: Any = None) -> LazyTensor:
    """A stored value for each pair: an array (..., M, N), or (..., M, N, D) with `vector`, or a sparse (M, N) matrix.

    Expanded axes are not copied. A sparse matrix is zero where it stores nothing, and a sum of its product with any
    formula visits only what it stores. With `indices` (2, E) and `shape` (M, N), `values` are the E entries of one.

    >>> import numpy as np
    >>> Vij(np.ones((2, 5, 4))).shape, Vij(np.ones((2, 5, 4)), vector=True).ndim
    ((2, 5, 4), 4)
    """
    if indices is not None or shape is not None:
        return LazyTensor._of(_listed_variable(LazyTensor._library, values, indices, shape, vector))
    return LazyTensor._of(_pair_variable(LazyTensor._library, values, vector))


@_overload
def Pm(x_or_ind: Any, dim: None = None, *, placement: str | None = None) -> LazyTensor: ...
@_overload
def Pm(x_or_ind: int, dim: int) -> Any: ...
def Pm(x_or_ind: Any, dim: int | None = None, *, placement: str | None = None) -> LazyTensor:
    """A parameter, the same for every pair: a number, a list, or an array (D,) or (..., 1, D).

    `Pm(k, D)` is a placeholder.

    >>> Pm([1.0, 2.0]).shape
    (1, 1, 2)
    """
    if dim is not None:
        return LazyTensor._of(_placeholder(x_or_ind, dim, 2))
    return LazyTensor._of(_variables.variable(LazyTensor._library, x_or_ind, 2, placement))


def _variable(x_or_ind: Any, dim: int | None = None, cat: int | None = None) -> LazyTensor:
    """PyKeOps's `Var`: `Vi`, `Vj` or `Pm`, for `cat` 0, 1 or 2."""
    return LazyTensor(x_or_ind, cat) if dim is None else LazyTensor._of(_placeholder(x_or_ind, dim, cat))


class ComplexLazyTensor(_ComplexGenericLazyTensor):
    """`LazyTensor(x, axis, is_complex=True)`. Every complex lazy tensor counts as an instance.

    >>> isinstance(Pm(1.0) * 2j, ComplexLazyTensor), ComplexLazyTensor([1.0, 2.0]).dtype
    (True, 'complex64')
    """

    _kind = LazyTensor

    if TYPE_CHECKING:

        def __new__(cls, x: Any, axis: int | None = None) -> LazyTensor: ...  # type: ignore[misc]


class Genred(_genred.GenericGenred):
    """A reduction of a formula string, to be called with one array for each alias.

    `axis` is 0 to reduce over i and 1 over j. `opt_arg` is the K of the KMin family, and `formula2` the weight of
    LogSumExp and SumSoftMaxWeight. Results have the shapes of a lazy tensor's reductions.

    >>> import numpy as np
    >>> total = Genred("SqDist(x, y) * p", ["x = Vi(2)", "y = Vj(2)", "p = Pm(1)"], "Sum", axis=1)
    >>> total(np.ones((2, 2)), np.zeros((3, 2)), np.ones(1) / 2).tolist()
    [[3.0], [3.0]]
    """

    _kind = LazyTensor


class KernelSolve(_genred.GenericKernelSolve[_NDArray[Any]]):
    """`LazyTensor.solve` for a formula string that is linear in the variable `varinvalias`.

    >>> import numpy as np
    >>> solve = KernelSolve("(x | y) * a", ["x = Vi(2)", "y = Vj(2)", "a = Vj(1)"], "a", axis=1)
    >>> solve(np.eye(2), np.eye(2), np.ones((2, 1)), alpha=1).tolist()
    [[0.5], [0.5]]
    """

    _kind = LazyTensor

    def __init__(
        self,
        formula: str,
        aliases: _Sequence[str],
        varinvalias: str,
        axis: int = 0,
        dtype: Any = None,
        opt_arg: None = None,
        *arguments: Any,
        **options: Any,
    ) -> None:
        # PyKeOps has these two, which do nothing, ahead of the others on NumPy alone.
        super().__init__(formula, aliases, varinvalias, axis, *arguments, **options)


generic_sum = _genred.shorthand(Genred, "Sum")
generic_logsumexp = _genred.shorthand(Genred, "LogSumExp")
generic_argmin = _genred.shorthand(Genred, "ArgMin")
generic_argkmin = _genred.shorthand(Genred, "ArgKMin")
