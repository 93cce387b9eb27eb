"""The product of lazy matrices, which is applied one factor at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, Protocol, Self

import numpy as np

from portalazy._frontend.inputs import collective_checks, formula
from portalazy._frontend.inputs.arrays import through_numpy
from portalazy._frontend.inputs.formula import Formula, Frame
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.scalars import plain_number, whole_number
from portalazy._frontend.linalg import systems
from portalazy._frontend.symbolic import Symbolic

_COLUMNS_AT_ONCE = 64
_WHAT_IT_DOES = (
    "A product of lazy matrices can be applied, solved, scaled by a number, transposed, sliced and summed, but has "
    "no entry-by-entry operations. Apply each term by itself, as in K1 @ K2 @ v + K3 @ v, or call .dense()."
)


class LazyMatrix(Protocol):
    """What a product needs of each factor. A lazy tensor has it all."""

    _library: ClassVar[Library]
    _formula: Formula

    @classmethod
    def _of(cls, built: Formula) -> Self: ...
    def _operand(self, other: Any) -> Formula: ...
    def _length_to_contract(self, array: Any, spelling: str) -> int: ...
    def _rows_and_columns(self, key: Any, shape: tuple[int, ...]) -> tuple[Any, Any] | None: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def t(self) -> Self: ...
    def conj(self) -> Self: ...
    def matvec(self, v: Any, **options: Any) -> Any: ...
    def sum(self, axis: int | None = -1, dim: int | None = None, **options: Any) -> Any: ...
    def dense(self) -> Any: ...
    def __getitem__(self, key: Any) -> Self: ...
    def __mul__(self, other: Any, /) -> Self: ...
    def __truediv__(self, other: Any, /) -> Self: ...


class LazyProduct:
    """`K1 @ K2`, for scalar formulas (..., M, P) and (..., P, N). Applying it takes one reduction for each factor.

    Its entries are sums, so it is a linear operator and not a formula: it has no entry-by-entry operations.
    """

    __array_ufunc__ = None

    def __init__(self, *operands: LazyMatrix | LazyProduct) -> None:
        self._factors: Sequence[LazyMatrix] = [
            factor for each in operands for factor in (each._factors if isinstance(each, LazyProduct) else [each])
        ]
        for left, right in zip(self._factors, self._factors[1:], strict=False):
            left._operand(right)
            (inner, width), (other_inner, _, other_width) = left._formula.shape[-2:], right._formula.shape[-3:]
            if width != 1 or other_width != 1 or inner != other_inner:
                raise ValueError(
                    f"K1 @ K2 needs scalar formulas of shapes (..., M, P) and (..., P, N), not {left.shape} and "
                    f"{right.shape}. For the vector axis, use `|`, matvecmult or vecmatmult."
                )
        frames = (Frame(each._formula.frame.batch, memory=each._formula.frame.memory) for each in self._factors)
        self._batch = functools.reduce(formula.joined, frames).batch

    @property
    def shape(self) -> tuple[int, ...]:
        """(..., M, N)."""
        return (*self._batch, self._factors[0]._formula.shape[-3], self._factors[-1]._formula.shape[-2])

    @property
    def dtype(self) -> str:
        """The dtype of the factors' product."""
        return systems.dtype_of_product(self._factors[0]._library, [factor._formula for factor in self._factors])

    def __repr__(self) -> str:
        return f"LazyProduct({' @ '.join(str(factor.shape) for factor in self._factors)}, dtype={self.dtype})"

    def t(self) -> LazyProduct:
        """The transpose."""
        return LazyProduct(*(factor.t() for factor in reversed(self._factors)))

    @property
    def T(self) -> LazyProduct:
        """`t()`."""
        return self.t()

    def __matmul__(self, v: Any) -> Any:
        """(N,) gives (..., M), (..., N, E) gives (..., M, E), and a lazy matrix gives a longer product."""
        if isinstance(v, Symbolic | LazyProduct):
            return LazyProduct(self, v)  # type: ignore[arg-type]
        self._factors[-1]._length_to_contract(v, "K @ b")
        return self.matvec(v)

    def matvec(self, v: Any, *, group: Any = None) -> Any:
        """`K @ v`. With `group`, the points between two factors are sharded too."""
        if group is None and isinstance(v, Symbolic | LazyProduct):
            return self @ v
        options, last = {} if group is None else {"group": group}, self._factors[-1]
        if isinstance(v, np.ndarray) and last._library.array_type is not np.ndarray:
            return through_numpy(last._library, last._formula.frame, functools.partial(self.matvec, **options), v)
        with collective_checks.sharing_errors(options):
            last._length_to_contract(v, "K @ b")
        result = v[:, None] if v.ndim == 1 else v  # As a column, since a batch of vectors would read as a matrix.
        for factor in reversed(self._factors):
            result = factor.matvec(result, **options)
        return result.squeeze(-1) if v.ndim == 1 else result

    def __rmatmul__(self, v: Any) -> Any:
        self._factors[0]._length_to_contract(v, "a @ K")
        return self.t() @ v if v.ndim == 1 else (self.t() @ v.swapaxes(-1, -2)).swapaxes(-1, -2)

    def rmatvec(self, v: Any, *, group: Any = None) -> Any:
        """`K.T.conj() @ v`."""
        return LazyProduct(*(factor.conj() for factor in self.t()._factors)).matvec(v, group=group)

    def solve(self, other: Any, **options: Any) -> Any:
        """Like a lazy tensor's `solve`, for an array (N,) or (..., N, E) and a product such as `K @ K.T`."""
        last = self._factors[-1]
        last._length_to_contract(other, "solve on a product")
        return systems.solve_product(last._library, [factor._formula for factor in self._factors], other, options)

    def __mul__(self, number: Any) -> LazyProduct:
        return LazyProduct(self._factors[0] * self._scalar(number), *self._factors[1:])

    __rmul__ = __mul__

    def __truediv__(self, number: Any) -> LazyProduct:
        return LazyProduct(self._factors[0] / self._scalar(number), *self._factors[1:])

    def _scalar(self, number: Any) -> Any:
        if plain_number(number) is None and not isinstance(number, complex) and getattr(number, "shape", None) != ():
            self._refuse()
        return number

    def __neg__(self) -> LazyProduct:
        return self * -1

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise TypeError(_WHAT_IT_DOES)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} has no {name}. {_WHAT_IT_DOES}")

    __add__ = __radd__ = __sub__ = __rsub__ = __pow__ = __array__ = _refuse

    def __getitem__(self, key: Any) -> LazyProduct:
        """`P[rows, cols]` or `P[..., rows, cols]`, as for a lazy tensor."""
        first, *middle, last = self._factors
        rows, columns = first._rows_and_columns(key, self.shape) or self._refuse()
        return LazyProduct(first[..., rows, :], *middle, last[..., :, columns])

    def sum(self, axis: int | None = None, dim: int | None = None, *, group: Any = None) -> Any:
        """The sum over j, as (..., M, 1), or over i, as (..., N, 1)."""
        over = whole_number(axis if dim is None else dim, "dim") - len(self._batch)
        if over not in (0, 1):
            raise ValueError(f"sum of shape {self.shape} needs dim={len(self._batch)} or dim={len(self._batch) + 1}.")
        *rest, last = (self if over else self.t())._factors
        return LazyProduct(*rest).matvec(last.sum(dim=len(last._formula.frame.batch) + 1, group=group), group=group)

    def dense(self) -> Any:
        """Every value, as an array (..., M, N). The factors are stored a few columns at a time."""
        rows, columns = self.shape[-2:]
        inner = max(1, *(factor._formula.shape[-2] for factor in self._factors[:-1]))
        step = max(_COLUMNS_AT_ONCE, rows * columns // inner)
        if columns <= step:
            return self._at_once()
        return self._by_columns(columns, step, lambda product, some: product[..., :, some]._at_once())

    def diagonal(self) -> Any:
        """The entries with i == j, as (..., min(M, N), 1)."""
        count = min(self.shape[-2:])
        square = self[..., :count, :count]
        first, *rest = square._factors
        if len(rest) == 1:
            terms = first * rest[0].t()
            return terms.sum(dim=len(terms._formula.frame.batch) + 1)

        def part(product: LazyProduct, some: slice) -> Any:
            return product[..., some, some]._at_once().diagonal(0, -2, -1)

        return square._by_columns(count, _COLUMNS_AT_ONCE, part)[..., None]

    def _at_once(self) -> Any:
        """`dense`, with the whole of the last factor stored."""
        *rest, last = self._factors
        return LazyProduct(*rest) @ last.dense()

    def _by_columns(self, count: int, step: int, part: Callable[[LazyProduct, slice], Any]) -> Any:
        """Compute `part(product, columns)` for `step` columns at a time, and concatenate the results.

        That keeps the memory linear, with gradients too.
        """
        kind, library = type(self._factors[0]), self._factors[0]._library

        def of_formulas(some: slice, *formulas: Formula) -> Any:
            return part(LazyProduct(*map(kind._of, formulas)), some)

        chunks = (slice(start, min(start + step, count)) for start in range(0, max(1, count), step))
        functions = [functools.partial(of_formulas, some) for some in chunks]
        parts = library.recomputed(functions, [factor._formula for factor in self._factors])
        return library.xp.concatenate(parts, -1)
