"""The lazy tensor as a matrix: products, linear systems, submatrices and inspection."""

# The driver returns Any. Each method says what that is.
# mypy: warn-return-any=False

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Self, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from portalazy._compiler.ir.graph import NODES
from portalazy._frontend.evaluation import at_pairs, reductions
from portalazy._frontend.inputs import collective_checks, formula, variables
from portalazy._frontend.inputs.array_types import Array
from portalazy._frontend.inputs.arrays import of_array, of_weights, through_numpy
from portalazy._frontend.inputs.builtin_patterns import Band
from portalazy._frontend.inputs.foreign import accepted
from portalazy._frontend.inputs.options import (
    DeferredOptions,
    ReductionOptions,
    SolveOptions,
    check_for_vector_axis,
    checked,
    write_out,
)
from portalazy._frontend.inputs.placeholders import Routine, has_placeholders, placeholders_in, routine
from portalazy._frontend.linalg import systems
from portalazy._frontend.linalg.lazy_operators import LazyOperator, LazyProduct
from portalazy._frontend.signatures import listing, listing_options
from portalazy._frontend.symbolic import Symbolic
from portalazy._frontend.tensor import pair_lists, slicing
from portalazy._frontend.tensor.description import described
from portalazy._frontend.tensor.elementwise import builder
from portalazy._frontend.tensor.masking import mask_text
from portalazy._frontend.tensor.random_numbers import RandomNumbers
from portalazy._frontend.tensor.reducing import Reducing, with_arguments
from portalazy._runtime.devices.location import HOST

_PLUS, _MINUS, _TIMES = map(builder, ("add", "sub", "mul"))


def _multiply_later(matrix: "GenericLazyTensor", v: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """What the Routine of `K @ v` runs, once it has the `arguments` for its placeholders."""
    return with_arguments([matrix], arguments)[0].__matmul__(v, **options)


def _multiply_from_left_later(
    matrix: "GenericLazyTensor", v: Any, arguments: Sequence[Any], options: dict[str, Any]
) -> Any:
    return with_arguments([matrix], arguments)[0].__rmatmul__(v, **options)


class GenericLazyTensor(RandomNumbers, Reducing[Array]):
    """The lazy tensor of either array library. `portalazy.numpy` and `portalazy.torch` each subclass it."""

    @overload
    def solve(
        self, other: Any, var: Any = ..., call: Literal[True] = ..., **options: Unpack[SolveOptions]
    ) -> Array: ...
    @overload
    def solve(
        self, other: Any, var: Any = ..., *, call: Literal[False], **options: Unpack[SolveOptions]
    ) -> Routine: ...
    @overload
    def solve(self, other: Any, var: Any = ..., call: bool = ..., **options: Unpack[SolveOptions]) -> Any: ...
    @listing(systems.DEFAULTS)
    def solve(self, other: Any, var: Any = None, call: bool = True, **options: Any) -> Any:
        """The `a` with `K @ a + alpha * a == other`, for a symmetric or Hermitian K.

        `other` is an array (N,) or (..., N, E), or a lazy tensor of rows; of columns, it solves with `K.T`. With `var`,
        a placeholder in which this formula is linear, the formula's sum takes the place of `K @ a`.

        Beside a reduction's options there are `alpha=1e-10`, `eps=1e-6`, `max_iter`, a first guess `x0`, and
        `preconditioner`: "auto" makes one from K when that pays, None makes none, and a function is applied to each
        residual. Each batch entry and column stops once its root-mean-square residual is below `eps`, and below `eps`
        times that of `other`. One that stalls or is not finite raises a RuntimeError; with `max_iter`, the result may
        be partial instead, and then there is a RuntimeWarning.
        """
        return systems.solve(self, other, var, call, {"backend": self.backend, **options})

    def _declare_batch(self, shape: Sequence[int] | None) -> None:
        if self._formula.frame.memory is not None:
            raise AttributeError("batchdims comes from the arrays. Only a placeholder's can be set.")
        # Only the number of axes counts: their sizes are the arguments'.
        self._formula = self._formula._replace(frame=self._formula.frame._replace(batch=(1,) * len(shape or ())))

    batchdims = Symbolic.batchdims.setter(_declare_batch)  # type: ignore[attr-defined]

    def t(self) -> Self:
        """The transpose: i and j change places."""
        return self._with(formula.transposed(self._formula))

    @property
    def T(self) -> Self:
        """`t()`."""
        return self.t()

    @overload
    def __add__(self, other: LazyOperator) -> LazyOperator[Array]: ...
    @overload
    def __add__(self, other: Any) -> Self: ...
    def __add__(self, other: Any) -> Any:
        """The entry-by-entry sum. With an operator, such as a product, it is a sum of operators."""
        return other.__radd__(self) if isinstance(other, LazyOperator) else self._combine_with(_PLUS, other, False)

    @overload
    def __sub__(self, other: LazyOperator) -> LazyOperator[Array]: ...
    @overload
    def __sub__(self, other: Any) -> Self: ...
    def __sub__(self, other: Any) -> Any:
        return other.__rsub__(self) if isinstance(other, LazyOperator) else self._combine_with(_MINUS, other, False)

    @overload
    def __matmul__(self, v: Symbolic | LazyOperator) -> LazyOperator[Array]: ...
    @overload
    def __matmul__(self, v: Array, **options: Unpack[ReductionOptions]) -> Array: ...
    @overload
    def __matmul__(
        self: "GenericLazyTensor[NDArray[Any]]", v: ArrayLike, **options: Unpack[ReductionOptions]
    ) -> NDArray[Any]: ...
    def __matmul__(self, v: Any, **options: Any) -> Any:
        """For a scalar formula, the matrix product: (N,) gives (..., M), and (..., N, E) gives (..., M, E).

        For a vector formula, the lazy product of its vector with a matrix (..., D, E) or a vector (D,).
        With a lazy matrix, a lazy product that is applied one factor at a time.
        """
        own, library, given = self._formula, self._library, v
        if type(v) is not library.array_type:
            if isinstance(v, GenericLazyTensor | LazyOperator) and not options:
                return LazyProduct(self, v)
            v = self._array_beside(v, "K @ b")
        length = self._length_to_contract(v, "K @ b")
        if NODES[own.handle].width > 1:
            if length != self.ndim:
                raise ValueError(
                    f"h @ W needs {self.ndim} rows in W for h of shape {self.shape}, not {tuple(v.shape)}."
                )
            if options:
                check_for_vector_axis(options, "h @ W")
            return self.vecmatmult(given) if v.ndim == 1 else self._times_matrix(given)
        if has_placeholders(own) or (options and not options.get("call", True)):
            checked(options, "K @ b")
            later = partial(_multiply_later, self._with(self._formula), given)
            return routine(self._library, later, placeholders_in(self._formula), {"backend": self.backend, **options})
        if length != own.frame.columns and length != own.frame.sizes[1]:
            raise ValueError(
                f"K @ b needs {self._shape[-2]} rows in b for K of shape {self.shape}, not {tuple(v.shape)}. "
                "To multiply each entry of K by a matrix, as F.linear does, write K.vecmatmult(W.reshape(-1))."
            )
        if options or self.backend is not None:
            return self._multiply_with(v, {"backend": self.backend, **options})
        is_vector = v.ndim == 1
        if not is_vector and v.shape[-1] == 0:
            return (self @ v.sum(-1)[..., None])[..., :0]
        product = formula.apply(_TIMES, (own, of_array(library, v[:, None] if is_vector else v, 1)))
        result = reductions.reduce(library, "sum", (product,), len(product.frame.batch) + 1)
        return result.squeeze(-1) if is_vector else result

    def _multiply_with(self, v: Any, options: dict[str, Any]) -> Any:
        """`K @ v` for a scalar formula, with a reduction's options."""
        checked(options, "K @ b")
        out = options.pop("out", None)
        if v.ndim > 1 and v.shape[-1] == 0:
            result = self._multiply_with(v.sum(-1)[..., None], options)[..., :0]
        else:
            product = self * self._of(variables.variable(self._library, v[:, None] if v.ndim == 1 else v, axis=1))
            result = product._reduce("sum", product.nbatchdims + 1, **options)
        if v.ndim > 1:
            return result if out is None else write_out(result, out)
        if getattr(out, "ndim", None) == result.ndim:  # PyKeOps fills a column.
            return write_out(result, out).reshape(result.shape[:-1])
        return result.squeeze(-1) if out is None else write_out(result.squeeze(-1), out)

    @overload
    def matvec(self, v: Any, *, call: Literal[False], **options: Unpack[DeferredOptions]) -> Routine: ...
    @overload
    def matvec(self, v: NDArray[Any], **options: Unpack[ReductionOptions]) -> NDArray[Any]: ...
    @overload
    def matvec(self, v: Array, **options: Unpack[ReductionOptions]) -> Array: ...
    @listing_options
    def matvec(self, v: Any, **options: Any) -> Any:
        """`K @ v`. With `shape`, `dtype` and `rmatvec`, it makes K a linear operator for SciPy.

        For that, a torch kernel also takes a NumPy array here, and then gives one.
        """
        if isinstance(v, np.ndarray) and self._library.array_type is not np.ndarray:
            return through_numpy(self._library, self._formula.frame, partial(self.matvec, **options), v)
        with collective_checks.sharing_errors(options):
            return self.__matmul__(v, **options)

    @overload
    def rmatvec(self, v: Any, *, call: Literal[False], **options: Unpack[DeferredOptions]) -> Routine: ...
    @overload
    def rmatvec(self, v: NDArray[Any], **options: Unpack[ReductionOptions]) -> NDArray[Any]: ...
    @overload
    def rmatvec(self, v: Array, **options: Unpack[ReductionOptions]) -> Array: ...
    @listing_options
    def rmatvec(self, v: Any, **options: Any) -> Any:
        """`K.T.conj() @ v`."""
        return self.t().conj().matvec(v, **options)

    def _times_matrix(self, matrix: Any) -> Self:
        """The vector times (..., D, E). A transposed matrix is read in its own order: flattening would copy it."""
        array, _, memory = self._library.admit(matrix)
        row_stride, column_stride = memory.strides(array)[-2:]
        is_transposed = abs(row_stride) < abs(column_stride)
        weights = self._of(of_weights(self._library, matrix, 2, is_transposed))
        return weights.matvecmult(self) if is_transposed else self.vecmatmult(weights)

    @overload
    def __rmatmul__(self, v: Array) -> Array: ...
    @overload
    def __rmatmul__(self, v: Any, **options: Unpack[ReductionOptions]) -> Any: ...
    def __rmatmul__(self, v: Any, **options: Any) -> Any:
        """For a scalar formula, the matrix product: (M,) gives (..., N), and (..., E, M) gives (..., E, N)."""
        v = self._array_beside(v, "a @ K")
        self._length_to_contract(v, "a @ K")
        if self.ndim == 1 and (waiting := placeholders_in(self._formula)):
            return routine(self._library, partial(_multiply_from_left_later, self._with(self._formula), v), waiting, {})
        if self.ndim > 1 or v.shape[-1] != self._shape[-3]:
            raise ValueError(f"a @ K needs shapes (..., E, M) and (..., M, N), not {tuple(v.shape)} and {self.shape}.")
        out = options.pop("out", None)
        result = self.t().__matmul__(v if v.ndim == 1 else v.swapaxes(-1, -2), **options)
        result = result if v.ndim == 1 else result.swapaxes(-1, -2)
        return result if out is None else write_out(result, out)

    def _array_beside(self, array: Any, spelling: str) -> Any:
        """The other operand of a matrix product, as this library's array. `spelling` names the product in errors."""
        return accepted(self._library, array, f"{spelling} needs a {{}} array beside K")

    def _length_to_contract(self, array: Any, spelling: str) -> int:
        """Check the array that `_array_beside` gave, and return its number of rows."""
        shape = self._library.admit(array)[0].shape
        if not shape:
            raise ValueError(f"{spelling} needs an array with at least one axis. To scale K, write K * number.")
        return shape[0 if len(shape) == 1 else -2]

    @overload
    def __getitem__(self, key: pair_lists.PairedKey[Array]) -> Array: ...
    @overload
    def __getitem__(self, key: Any) -> Self: ...
    def __getitem__(self, key: Any) -> Any:
        """`K[rows, cols]` and `K[..., rows, cols]` are submatrices: two slices, or a slice and an array of indices.

        With no slice, the indices are paired, and the result is the array `K.dense()[rows, cols]`, which is
        differentiable. There the batch axes may have indices too, as in `K[entries, rows, cols]`.

        `K[k]`, `K[a:b]`, `K[..., k]` and `K[:, :, k]` all index the vector axis, and there `k` may be lazy.
        """
        if type(key) is tuple and (paired := pair_lists.paired_keys(key, self.nbatchdims)):
            return pair_lists.at_pairs(self, paired)
        keys = self._rows_and_columns(key, self._shape[:-1])
        if keys is None:
            return super().__getitem__(key)
        if placeholders_in(self._formula):
            raise TypeError(
                "A placeholder has no rows or columns yet. Slice the arrays that you call the routine with."
            )
        rows, columns = map(slicing.chosen, keys, self._shape[-3:-1], ("rows", "columns"))
        return self._of(slicing.submatrix(self._library, self._formula, rows, columns))._as_slice()

    @staticmethod
    def _rows_and_columns(key: Any, shape: tuple[int, ...]) -> tuple[Any, Any] | None:
        """The keys of the rows and of the columns, if `key` chooses a submatrix of (..., M, N). Otherwise None."""
        if not isinstance(key, tuple) or not key or len(key) != 2 + (key[0] is Ellipsis):
            return None
        if len(key) == 2 and len(shape) > 2:
            raise IndexError(
                f"A lazy matrix of shape {shape} has batch axes, which stay whole: write K[..., rows, cols]."
            )
        if not any(isinstance(part, slice) for part in key[-2:]):
            raise IndexError("One of the rows and the columns must be a slice. For both by index: K[rows, :][:, cols].")
        return key[-2], key[-1]

    def diagonal(self) -> Array:
        """The values with i == j, as (..., min(M, N), D). One that a mask leaves out is 0."""
        rows, columns = self._shape[-3:-1]
        values = self.masked(Band(0, 0))._reduce("sum", self.nbatchdims + (rows <= columns))
        return values > 0 if self.dtype == "bool" else values

    def __repr__(self) -> str:
        frame = self._formula.frame
        words = [f"shape={self.shape}", f"dtype={self.dtype}"]
        words += [f"device={frame.memory}"] * (frame.memory is not None and frame.memory.location != HOST)
        words += [f"mask={mask_text(frame.mask)}"] if frame.mask else []
        return f"LazyTensor({', '.join(words)}, formula={described(self._formula)})"

    def dense(self) -> Array:
        """Every value, as an array of shape `self.shape`. This alone takes O(M N) memory."""
        values = at_pairs.dense(self._library, self._formula)
        return values.squeeze(-1) if self.ndim == 1 else values
