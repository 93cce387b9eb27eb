"""The lazy tensor as a matrix: reductions, products and inspection."""

from typing import Any, Self

from portalazy._compiler import composites, vectors
from portalazy._frontend import formula, pointwise, reductions, variables
from portalazy._frontend.symbolic import Symbolic, whole_number
from portalazy._frontend.vector_axis import VectorAxis
from portalazy._runtime.explanation import Explanation


def _chosen_axis(axis: int | None, dim: int | None, default: int | None = None) -> int | None:
    if dim is None:
        return None if axis is None else whole_number(axis, "axis")
    if axis not in (default, dim):
        raise ValueError(f"axis={axis} and dim={dim} are two names for one argument: give one.")
    return whole_number(dim, "dim")


class GenericLazyTensor(VectorAxis):
    """Each reduction takes `dim` or `axis`: with B batch axes, B reduces over i and B + 1 over j.

    The shapes below are for a reduction over j; over i, N takes the place of M. Vectors reduce entry by entry.
    """

    def _reduce(self, name: str, axis: int | None, weight: Any = None, count: int | None = None) -> Any:
        operands = [self._formula] if weight is None else [self._formula, self._operand(weight)]
        return reductions.reduce(self._library, name, operands, axis, count)

    def sum(self, axis: int | None = -1, dim: int | None = None) -> Any:
        """The sum, as an array (..., M, D). Over the vector axis, -1, it is a lazy tensor."""
        axis = _chosen_axis(axis, dim, -1)
        return self._map(vectors.reduce) if self._is_vector_axis(axis) else self._reduce("sum", axis)

    def min(self, axis: int | None = -1, dim: int | None = None) -> Any:
        """The minimum, as an array (..., M, D). Over the vector axis, -1, it is a lazy tensor."""
        axis = _chosen_axis(axis, dim, -1)
        return self._map(composites.extreme, "minimum") if self._is_vector_axis(axis) else self._reduce("min", axis)

    def max(self, axis: int | None = -1, dim: int | None = None) -> Any:
        """The maximum, as an array (..., M, D). Over the vector axis, -1, it is a lazy tensor."""
        axis = _chosen_axis(axis, dim, -1)
        return self._map(composites.extreme, "maximum") if self._is_vector_axis(axis) else self._reduce("max", axis)

    def argmin(self, axis: int | None = -1, dim: int | None = None) -> Any:
        """The first index of the minimum, as int64 (..., M, D). Over the vector axis, -1, it is a lazy tensor."""
        axis = _chosen_axis(axis, dim, -1)
        if self._is_vector_axis(axis):
            return self._map(composites.extreme_position, "minimum")
        return self._reduce("argmin", axis)

    def argmax(self, axis: int | None = -1, dim: int | None = None) -> Any:
        """The first index of the maximum, as int64 (..., M, D). Over the vector axis, -1, it is a lazy tensor."""
        axis = _chosen_axis(axis, dim, -1)
        if self._is_vector_axis(axis):
            return self._map(composites.extreme_position, "maximum")
        return self._reduce("argmax", axis)

    def min_argmin(self, axis: int | None = None, dim: int | None = None) -> Any:
        """`min` and `argmin` in one pass, each (..., M, D)."""
        return self._reduce("min_argmin", _chosen_axis(axis, dim))

    def max_argmax(self, axis: int | None = None, dim: int | None = None) -> Any:
        """`max` and `argmax` in one pass, each (..., M, D)."""
        return self._reduce("max_argmax", _chosen_axis(axis, dim))

    def Kmin(self, K: int, axis: int | None = None, dim: int | None = None) -> Any:
        """The K smallest values in order, (..., M, K), or (..., M, K, D) for vectors. NaN comes last."""
        return self._reduce("Kmin", _chosen_axis(axis, dim), count=whole_number(K, "K"))

    def argKmin(self, K: int, axis: int | None = None, dim: int | None = None) -> Any:
        """The int64 indices of `Kmin`. Ties go to the lowest."""
        return self._reduce("argKmin", _chosen_axis(axis, dim), count=whole_number(K, "K"))

    def Kmin_argKmin(self, K: int, axis: int | None = None, dim: int | None = None) -> Any:
        """`Kmin` and `argKmin` in one pass."""
        return self._reduce("Kmin_argKmin", _chosen_axis(axis, dim), count=whole_number(K, "K"))

    def logsumexp(self, axis: int | None = None, dim: int | None = None, weight: Any = None) -> Any:
        """`log(sum(exp(x) * weight))` without overflow, (..., M, D). The weight broadcasts with `x`."""
        return self._reduce("logsumexp", _chosen_axis(axis, dim), weight)

    def sumsoftmaxweight(self, weight: Any, axis: int | None = None, dim: int | None = None) -> Any:
        """`sum(softmax(x) * weight)`, as in attention, (..., M, D). The weight broadcasts with `x`."""
        return self._reduce("sumsoftmaxweight", _chosen_axis(axis, dim), weight)

    def t(self) -> Self:
        """The transpose: i and j change places."""
        return self._of(formula.transposed(self._formula))

    @property
    def T(self) -> Self:
        """`t()`."""
        return self.t()

    def __matmul__(self, v: Any) -> Any:
        """For a scalar formula, the matrix product: (N,) gives (..., M), and (..., N, E) gives (..., M, E).

        For a vector formula, the lazy product of its vector with a matrix (..., D, E) or a vector (D,).
        """
        length = self._length_to_contract(v, "K @ b")
        if self.ndim > 1:
            if length != self.ndim:
                raise ValueError(
                    f"h @ W needs {self.ndim} rows in W for h of shape {self.shape}, not {tuple(v.shape)}."
                )
            return self.vecmatmult(v) if v.ndim == 1 else self._times_matrix(v)
        if length != self._shape[-2]:
            raise ValueError(
                f"K @ b needs {self._shape[-2]} rows in b for K of shape {self.shape}, not {tuple(v.shape)}. "
                "To multiply each entry of K by a matrix, as F.linear does, write K.vecmatmult(W.reshape(-1))."
            )
        if v.ndim > 1 and v.shape[-1] == 0:
            return (self @ v.sum(-1)[..., None])[..., :0]
        product = self * self._of(variables.variable(self._library, v[:, None] if v.ndim == 1 else v, axis=1))
        result = product._reduce("sum", product.nbatchdims + 1)
        return result.squeeze(-1) if v.ndim == 1 else result

    def _times_matrix(self, matrix: Any) -> Self:
        """The vector times (..., D, E). A transposed matrix is read in its own order: flattening would copy it."""
        matrix, _, memory = self._library.admit(matrix)
        *batch, rows, columns = matrix.shape
        flat = (*batch, 1, 1, rows * columns)
        row_stride, column_stride = memory.strides(matrix)[-2:]
        if abs(row_stride) < abs(column_stride):
            return self._combine(composites.matvecmult, matrix.swapaxes(-1, -2).reshape(flat), self)
        return self.vecmatmult(matrix.reshape(flat))

    def __rmatmul__(self, v: Any) -> Any:
        """For a scalar formula, the matrix product: (M,) gives (..., N), and (..., E, M) gives (..., E, N)."""
        self._length_to_contract(v, "a @ K")
        if self.ndim > 1 or v.shape[-1] != self._shape[-3]:
            raise ValueError(f"a @ K needs shapes (..., E, M) and (..., M, N), not {tuple(v.shape)} and {self.shape}.")
        return self.t() @ v if v.ndim == 1 else (self.t() @ v.swapaxes(-1, -2)).swapaxes(-1, -2)

    def _length_to_contract(self, array: Any, spelling: str) -> int:
        if isinstance(array, Symbolic) or not isinstance(array, self._library.array_type):
            raise TypeError(f"{spelling} needs a {self._library.name} array beside K, not {type(array).__name__}.")
        shape = self._library.admit(array)[0].shape
        if not shape:
            raise ValueError(f"{spelling} needs an array with at least one axis. To scale K, write K * number.")
        return int(shape[0 if len(shape) == 1 else -2])

    def dense(self) -> Any:
        """Every value, as an array of shape `self.shape`. This alone takes O(M N) memory."""
        values = pointwise.dense(self._library, self._formula)
        return values.squeeze(-1) if self.ndim == 1 else values

    def explain(
        self,
        reduction: str = "sum",
        axis: int | None = None,
        dim: int | None = None,
        *,
        K: int | None = None,
        weight: Any = None,
    ) -> Explanation:
        """How the named reduction would run, by default over j. Nothing is compiled or launched."""
        operands = [self._formula] if weight is None else [self._formula, self._operand(weight)]
        axis = _chosen_axis(axis, dim)
        if axis is None:
            axis = max(len(operand.frame.batch) for operand in operands) + 1
        count = None if K is None else whole_number(K, "K")
        return reductions.explanation(self._library, reduction, operands, axis, count)
