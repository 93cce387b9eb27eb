"""Products and sums of lazy matrices, as users hold them. They are applied one matrix at a time."""

# The parts of an operator are Any. Each method says what it gives.
# mypy: warn-return-any=False

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, Protocol, Self, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from portalazy._frontend.advice import advice_for_operator
from portalazy._frontend.inputs import collective_checks, formula
from portalazy._frontend.inputs.array_types import Array, is_sparse
from portalazy._frontend.inputs.arrays import through_numpy
from portalazy._frontend.inputs.foreign import accepted, is_array_like
from portalazy._frontend.inputs.formula import Formula, Frame
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.options import SolveOptions
from portalazy._frontend.inputs.pair_arrays import pair_variable
from portalazy._frontend.inputs.scalars import plain_number, whole_number
from portalazy._frontend.linalg import systems
from portalazy._frontend.linalg.operators import Composition, LinearOperator, Sum
from portalazy._frontend.signatures import listing
from portalazy._frontend.symbolic import Symbolic

_COLUMNS_AT_ONCE = 64
_WHAT_IT_DOES = (
    "A product of lazy matrices, a sum of products or a matrix of blocks can be applied, solved, added to a matrix, "
    "scaled by a number, transposed, sliced and summed, but has no entry-by-entry operations. For those, call "
    ".dense(). To add a number to the diagonal of a system, give solve an alpha."
)


class LazyMatrix(Protocol):
    """What an operator needs of each of its matrices. A lazy tensor has it all."""

    _library: ClassVar[Library]
    _formula: Formula

    @classmethod
    def _of(cls, built: Formula) -> Self: ...
    def _operand(self, other: Any) -> Formula: ...
    def _array_beside(self, array: Any, spelling: str) -> Any: ...
    def _length_to_contract(self, array: Any, spelling: str) -> int: ...
    def _rows_and_columns(self, key: Any, shape: tuple[int, ...]) -> tuple[Any, Any] | None: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def t(self) -> Self: ...
    def conj(self) -> Self: ...
    def matvec(self, v: Any, **options: Any) -> Any: ...
    def sum(self, axis: int | None = -1, dim: int | None = None, **options: Any) -> Any: ...
    def dense(self) -> Any: ...
    def diagonal(self) -> Any: ...
    def __getitem__(self, key: Any) -> Self: ...
    def __mul__(self, other: Any, /) -> Self: ...
    def __truediv__(self, other: Any, /) -> Self: ...


Change = Callable[[Any], Any]  # From a lazy matrix or an operator, another one.


class LazyOperator(Generic[Array]):
    """A matrix (..., M, N) that is made of lazy matrices: a LazyProduct, a LazySum or a LazyBlock.

    Its entries may be sums, so it is a linear operator and not a formula: it has no entry-by-entry operations.
    """

    __array_ufunc__ = None
    __pandas_priority__ = Symbolic.__pandas_priority__

    # These two are all its state, which torch.compile relies on.
    _parts: Sequence[Any]  # Lazy matrices and operators.
    _batch: tuple[int, ...]

    def _hold(self, parts: Sequence[Any]) -> None:
        """Store the parts, after checking that their libraries, devices and batch shapes agree."""
        self._parts = parts
        first, *others = self._matrices()
        frames = (first._operand(each).frame for each in (first, *others))
        self._batch = functools.reduce(formula.joined, (Frame(each.batch, memory=each.memory) for each in frames)).batch

    # What each kind implements.

    def _sizes(self) -> tuple[int, int]:
        raise NotImplementedError

    def _with_parts(self, change: Change) -> Self:
        """The same kind of operator, with `change` applied to each part, in order."""
        return type(self)(*map(change, self._parts))

    def _transposed(self) -> LazyOperator:
        raise NotImplementedError

    def _times(self, columns: Any, options: dict[str, Any]) -> Any:
        """The product with an array (..., N, E)."""
        raise NotImplementedError

    def _assembled(self, parts: tuple[LinearOperator, ...]) -> LinearOperator:
        """What a solver needs, given the same for each of `_present_parts`."""
        raise NotImplementedError

    def _submatrix(self, rows: Any, columns: Any) -> LazyOperator:
        raise NotImplementedError

    def _row_sums(self, group: Any) -> Any:
        raise NotImplementedError

    def _dense(self) -> Any:
        raise NotImplementedError

    def _diagonal(self) -> Any:
        raise NotImplementedError

    def _present_parts(self) -> Sequence[Any]:
        return self._parts

    def _scaled(self, change: Change) -> LazyOperator:
        """The operator times a number, given the function that multiplies a part by it."""
        return self._with_parts(change)

    # The lazy matrices inside it.

    def _matrices(self) -> list[LazyMatrix]:
        return [matrix for part in self._present_parts() for matrix in matrices_of(part)]

    def _formulas(self) -> list[Formula]:
        return [matrix._formula for matrix in self._matrices()]

    def _linear_operator(self, of_matrices: Iterator[LinearOperator]) -> LinearOperator:
        parts = self._present_parts()
        return self._assembled(
            tuple(
                each._linear_operator(of_matrices) if isinstance(each, LazyOperator) else next(of_matrices)
                for each in parts
            )
        )

    # What users call.

    @property
    def shape(self) -> tuple[int, ...]:
        """(..., M, N)."""
        return (*self._batch, *self._sizes())

    @property
    def dtype(self) -> str:
        """The dtype of its entries."""
        return systems.dtype_of_product(self._matrices()[0]._library, self._formulas())

    def t(self) -> LazyOperator[Array]:
        """The transpose."""
        return self._transposed()

    @property
    def T(self) -> LazyOperator[Array]:
        """`t()`."""
        return self._transposed()

    def conj(self) -> LazyOperator[Array]:
        """The complex conjugate."""
        return self._with_parts(lambda part: part.conj())

    @overload
    def __matmul__(self, v: Symbolic | LazyOperator) -> LazyOperator[Array]: ...
    @overload
    def __matmul__(self, v: Array) -> Array: ...
    @overload
    def __matmul__(self: LazyOperator[NDArray[Any]], v: ArrayLike) -> NDArray[Any]: ...
    def __matmul__(self, v: Any) -> Any:
        """(N,) gives (..., M), (..., N, E) gives (..., M, E), and a lazy matrix or an operator gives a product."""
        if isinstance(v, Symbolic | LazyOperator):
            return LazyProduct(self, v)
        return self.matvec(self._matrices()[0]._array_beside(v, "K @ b"))

    @overload
    def matvec(self, v: Symbolic | LazyOperator) -> LazyOperator[Array]: ...
    @overload
    def matvec(self, v: NDArray[Any], *, group: Any = ...) -> NDArray[Any]: ...
    @overload
    def matvec(self, v: Array, *, group: Any = ...) -> Array: ...
    @overload
    def matvec(self: LazyOperator[NDArray[Any]], v: ArrayLike, *, group: Any = ...) -> NDArray[Any]: ...
    def matvec(self, v: Any, *, group: Any = None) -> Any:
        """`K @ v`. With `group`, the points between two factors are sharded too."""
        if group is None and isinstance(v, Symbolic | LazyOperator):
            return self @ v
        options, last = {} if group is None else {"group": group}, self._matrices()[-1]
        if isinstance(v, np.ndarray) and last._library.array_type is not np.ndarray:
            return through_numpy(last._library, last._formula.frame, functools.partial(self.matvec, **options), v)
        with collective_checks.sharing_errors(options):
            v = last._array_beside(v, "K @ b")
            if last._length_to_contract(v, "K @ b") != self.shape[-1]:
                raise ValueError(
                    f"K @ b needs {self.shape[-1]} rows in b for K of shape {self.shape}, not {tuple(v.shape)}."
                )
        # As a column, since a batch of vectors would read as a matrix.
        return self._times(v[:, None], options).squeeze(-1) if v.ndim == 1 else self._times(v, options)

    def __rmatmul__(self, v: Any) -> Array:
        first = self._matrices()[0]
        v = first._array_beside(v, "a @ K")
        first._length_to_contract(v, "a @ K")
        return self.t() @ v if v.ndim == 1 else (self.t() @ v.swapaxes(-1, -2)).swapaxes(-1, -2)

    @overload
    def rmatvec(self, v: Symbolic | LazyOperator) -> LazyOperator[Array]: ...
    @overload
    def rmatvec(self, v: NDArray[Any], *, group: Any = ...) -> NDArray[Any]: ...
    @overload
    def rmatvec(self, v: Array, *, group: Any = ...) -> Array: ...
    @overload
    def rmatvec(self: LazyOperator[NDArray[Any]], v: ArrayLike, *, group: Any = ...) -> NDArray[Any]: ...
    def rmatvec(self, v: Any, *, group: Any = None) -> Any:
        """`K.T.conj() @ v`."""
        return self.t().conj().matvec(v, group=group)

    @listing(systems.DEFAULTS)
    def solve(self, other: Any, **options: Unpack[SolveOptions]) -> Array:
        """Like a lazy tensor's `solve`, for an array (N,) or (..., N, E) and an operator such as `K @ K.T`."""
        first = self._matrices()[0]
        other = first._array_beside(other, "solve on an operator")
        first._length_to_contract(other, "solve on an operator")
        return systems.solve_operator(
            first._library,
            self._formulas(),
            self._sizes(),
            lambda of_matrices: self._linear_operator(iter(of_matrices)),
            other[:, None] if other.ndim == 1 else other,
            other.ndim == 1,
            {**options},
        )

    def __add__(self, other: Any) -> LazyOperator[Array]:
        return LazySum(self, self._term(other))

    def __radd__(self, other: Any) -> LazyOperator[Array]:
        # Python's `sum` starts from the integer 0.
        return self if type(other) is int and other == 0 else LazySum(self._term(other), self)

    def __sub__(self, other: Any) -> LazyOperator[Array]:
        return LazySum(self, self._term(other) * -1)

    def __rsub__(self, other: Any) -> LazyOperator[Array]:
        return LazySum(self._term(other), self * -1)

    def _term(self, other: Any) -> Any:
        is_array = is_sparse(other) or is_array_like(other)
        if not isinstance(other, Symbolic | LazyOperator) and not (is_array and getattr(other, "ndim", 2) >= 2):
            self._refuse()
        return as_part(self._matrices()[0], other)

    def __mul__(self, number: Any) -> LazyOperator[Array]:
        self._check_scalar(number)
        return self._scaled(lambda part: part * number)

    __rmul__ = __mul__

    def __truediv__(self, number: Any) -> LazyOperator[Array]:
        self._check_scalar(number)
        return self._scaled(lambda part: part / number)

    def _check_scalar(self, number: Any) -> None:
        is_number = plain_number(number) is not None or isinstance(number, complex) or type(number) in formula.STAND_INS
        if not is_number and getattr(number, "shape", None) not in ((), (1,)):
            self._refuse()

    def __neg__(self) -> LazyOperator[Array]:
        return self * -1

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(_WHAT_IT_DOES)

    if not TYPE_CHECKING:  # A type checker would take these to mean that every name exists, and that it is an array.

        def __getattr__(self, name: str) -> NoReturn:
            advice = None if name.startswith("_") else advice_for_operator(self._matrices()[0]._library.name, name)
            raise AttributeError(f"{type(self).__name__} has no {name}. {f'{advice}.' if advice else _WHAT_IT_DOES}")

        __pow__ = __array__ = __len__ = _refuse  # `torch.as_tensor` asks for the length.

        def __bool__(self) -> bool:
            return True

    def __getitem__(self, key: Any) -> LazyOperator[Array]:
        """`P[rows, cols]` or `P[..., rows, cols]`, as for a lazy tensor."""
        rows, columns = self._matrices()[0]._rows_and_columns(key, self.shape) or self._refuse()
        return self._submatrix(rows, columns)

    def sum(self, axis: int | None = None, dim: int | None = None, *, group: Any = None) -> Array:
        """The sum over j, as (..., M, 1), or over i, as (..., N, 1)."""
        over = whole_number(axis if dim is None else dim, "dim") - len(self._batch)
        if over not in (0, 1):
            raise ValueError(f"sum of shape {self.shape} needs dim={len(self._batch)} or dim={len(self._batch) + 1}.")
        return (self if over else self.t())._row_sums(group)

    def dense(self) -> Array:
        """Every value, as an array (..., M, N). The factors of a product are stored a few columns at a time."""
        return self._dense()

    def diagonal(self) -> Array:
        """The entries with i == j, as (..., min(M, N), 1)."""
        return self._diagonal()


def matrices_of(part: Any) -> list[LazyMatrix]:
    """The lazy matrices in an operator, or a lazy matrix alone."""
    return part._matrices() if isinstance(part, LazyOperator) else [part]


def with_formulas(part: Any, formulas: Iterator[Formula]) -> Any:
    """An operator or a lazy matrix, in which each of `matrices_of` has the next of these formulas."""
    if isinstance(part, LazyOperator):
        return part._with_parts(lambda each: with_formulas(each, formulas))
    return part._of(next(formulas))


def as_part(model: LazyMatrix, matrix: Any) -> Any:
    """A lazy matrix or an operator as it is, and an array or a sparse matrix as a lazy matrix like `model`."""
    if isinstance(matrix, Symbolic | LazyOperator):
        return matrix
    library, requirement = model._library, "Expected a lazy matrix, an operator or a {} array (..., M, N)"
    if not is_sparse(matrix) and (array := accepted(library, matrix, requirement)).ndim < 2:
        raise TypeError(f"{requirement.format(library.name)}, not the shape {tuple(array.shape)}.")
    return model._of(pair_variable(library, matrix, vector=False))


def is_scalar(part: Any) -> bool:
    """Whether it has one number for each pair, as a part of an operator must."""
    return isinstance(part, LazyOperator) or part._formula.node.width == 1


def row_sums(part: Any, group: Any) -> Any:
    return part.sum(dim=len(part.shape) - 1, group=group)


def _flattened(kind: type, operands: Sequence[Any]) -> list[Any]:
    return [part for each in operands for part in (each._parts if isinstance(each, kind) else [each])]  # type: ignore[attr-defined]


class LazySum(LazyOperator):
    """`A + B`, where one or both are operators, as in `K.T @ K + lam * L`. Each term keeps its own mask."""

    def __init__(self, *operands: Any) -> None:
        terms = _flattened(LazySum, operands)
        for term in terms:
            if not is_scalar(term) or term.shape[-2:] != terms[0].shape[-2:]:
                shapes = " and ".join(str(each.shape) for each in operands)
                raise ValueError(f"A sum of operators needs scalar matrices of one shape (..., M, N), not {shapes}.")
        self._hold(terms)

    def __repr__(self) -> str:
        return f"LazySum({len(self._parts)} terms, shape={self.shape}, dtype={self.dtype})"

    def _added(self, function: Callable[[Any], Any]) -> Any:
        return functools.reduce(operator.add, map(function, self._parts))

    def _sizes(self) -> tuple[int, int]:
        return self._parts[0].shape[-2:]

    def _transposed(self) -> LazyOperator:
        return self._with_parts(lambda term: term.t())

    def _times(self, columns: Any, options: dict[str, Any]) -> Any:
        return self._added(lambda term: term.matvec(columns, **options))

    def _assembled(self, parts: tuple[LinearOperator, ...]) -> LinearOperator:
        return Sum(parts)

    def _submatrix(self, rows: Any, columns: Any) -> LazyOperator:
        return self._with_parts(lambda term: term[..., rows, columns])

    def _row_sums(self, group: Any) -> Any:
        return self._added(lambda term: row_sums(term, group))

    def _dense(self) -> Any:
        return self._added(lambda term: term.dense())

    def _diagonal(self) -> Any:
        return self._added(lambda term: term.diagonal())


class LazyProduct(LazyOperator):
    """`K1 @ K2`, for scalar formulas or operators (..., M, P) and (..., P, N)."""

    def __init__(self, *operands: Any) -> None:
        factors = _flattened(LazyProduct, operands)
        for left, right in pairwise(factors):
            if not is_scalar(left) or not is_scalar(right) or left.shape[-1] != right.shape[-2]:
                raise ValueError(
                    f"K1 @ K2 needs scalar formulas of shapes (..., M, P) and (..., P, N), not {left.shape} and "
                    f"{right.shape}. For the vector axis, use `|`, matvecmult or vecmatmult."
                )
        self._hold(factors)

    def __repr__(self) -> str:
        return f"LazyProduct({' @ '.join(str(factor.shape) for factor in self._parts)}, dtype={self.dtype})"

    def _sizes(self) -> tuple[int, int]:
        return self._parts[0].shape[-2], self._parts[-1].shape[-1]

    def _transposed(self) -> LazyOperator:
        return LazyProduct(*(factor.t() for factor in reversed(self._parts)))

    def _times(self, columns: Any, options: dict[str, Any]) -> Any:
        for factor in reversed(self._parts):
            columns = factor.matvec(columns, **options)
        return columns

    def _assembled(self, parts: tuple[LinearOperator, ...]) -> LinearOperator:
        return Composition(parts)

    def _scaled(self, change: Change) -> LazyOperator:
        return LazyProduct(change(self._parts[0]), *self._parts[1:])

    def _submatrix(self, rows: Any, columns: Any) -> LazyProduct:
        first, *middle, last = self._parts
        return LazyProduct(first[..., rows, :], *middle, last[..., :, columns])

    def _row_sums(self, group: Any) -> Any:
        *rest, last = self._parts
        return LazyProduct(*rest).matvec(row_sums(last, group), group=group)

    def _dense(self) -> Any:
        rows, columns = self._sizes()
        inner = max(1, *(factor.shape[-1] for factor in self._parts[:-1]))
        step = max(_COLUMNS_AT_ONCE, rows * columns // inner)
        if columns <= step:
            return self._at_once()
        return self._by_columns(columns, step, lambda product, some: product._submatrix(slice(None), some)._at_once())

    def _diagonal(self) -> Any:
        count = min(self._sizes())
        square = self._submatrix(slice(count), slice(count))
        first, *rest = square._parts
        if len(rest) == 1 and isinstance(first, Symbolic) and isinstance(rest[0], Symbolic):
            return row_sums(square._parts[0] * square._parts[1].t(), None)

        def part(product: LazyProduct, some: slice) -> Any:
            return product._submatrix(some, some)._at_once().diagonal(0, -2, -1)

        return square._by_columns(count, _COLUMNS_AT_ONCE, part)[..., None]

    def _at_once(self) -> Any:
        """`dense`, with the whole of the last factor stored."""
        *rest, last = self._parts
        return LazyProduct(*rest) @ last.dense()

    def _by_columns(self, count: int, step: int, part: Callable[[LazyProduct, slice], Any]) -> Any:
        """Compute `part(product, columns)` for `step` columns at a time, and concatenate the results.

        That keeps the memory linear, with gradients too.
        """

        def of_formulas(some: slice, *formulas: Formula) -> Any:
            return part(with_formulas(self, iter(formulas)), some)

        library = self._matrices()[0]._library
        chunks = (slice(start, min(start + step, count)) for start in range(0, max(1, count), step))
        functions = [functools.partial(of_formulas, some) for some in chunks]
        return library.xp.concatenate(library.recomputed(functions, self._formulas()), -1)
