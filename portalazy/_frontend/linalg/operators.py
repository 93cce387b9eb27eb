"""Linear maps on arrays (..., N, E), and the ways to combine them. Solvers and their derivatives see only these.

A new kind of operator implements the abstract members of `LinearOperator`. Solving it, and differentiating that to any
order, then need nothing more. The operators that hold a formula are in `formula_operators.py`.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple

from portalazy._frontend.inputs import snapshots
from portalazy._frontend.inputs.formula import Formula, broadcast
from portalazy._frontend.inputs.patterns import all_values, with_values

Matvec = Callable[[Any], Any]
ChangeFormula = Callable[[Formula], Formula]
ChangeCoefficient = Callable[[Any], Any]


class Input(NamedTuple):
    """A value that an operator holds: the content of a slot, or a coefficient."""

    value: Any
    is_differentiable: bool  # False for one that a condition of a mask reads.


def unchanged(value: Any) -> Any:
    return value


class LinearOperator(ABC):
    """An immutable linear map from arrays (..., N, E) to arrays (..., M, E)."""

    # Whether it is a matrix that acts on each column alike, so that E may be any number.
    takes_any_width = True
    # Whether one of the E columns of the result may depend on another column, as with a matrix-valued kernel.
    couples_columns = False

    @abstractmethod
    def bind(self) -> Matvec:
        """The map as a function. All that does not depend on its argument, such as planning masks, is done only once.

        Call the function in the autograd mode in which it was bound.
        """

    @abstractmethod
    def adjoint(self) -> "LinearOperator":
        """The transpose, conjugated if it is complex."""

    @abstractmethod
    def stacked(self, size: int) -> "LinearOperator":
        """The same map, for arguments with one more leading batch axis of this size."""

    @abstractmethod
    def rebuilt(self, formula: ChangeFormula, coefficient: ChangeCoefficient = unchanged) -> "LinearOperator":
        """The operator with these functions applied to each of its formulas and coefficients, always in one order."""

    @property
    @abstractmethod
    def batch(self) -> tuple[int, ...]:
        """The batch shape over which the matrix may differ."""

    @abstractmethod
    def work(self, columns: int) -> float:
        """Roughly, what a product with this many columns costs for each batch entry.

        The unit is one multiply-add in a large product of dense matrices.
        """

    def times(self, vector: Any) -> Any:
        """One product. For several, use `bind`."""
        return self.bind()(vector)

    def inputs(self) -> list[Input]:
        """Every value that the operator holds, so that autograd can see them."""
        found: list[Input] = []

        def note(formula: Formula) -> Formula:
            found.extend(Input(value, k < len(formula.values)) for k, value in enumerate(all_values(formula)))
            return formula

        self.rebuilt(note, lambda value: found.append(Input(value, True)))
        return found

    def with_inputs(self, values: Iterable[Any]) -> "LinearOperator":
        """The operator with other values, given in the order of `inputs`."""
        remaining = iter(values)
        return self.rebuilt(lambda formula: with_values(formula, remaining), lambda _: next(remaining))

    def snapshot(self) -> "LinearOperator":
        """The operator with its patterns and sparse matrices as they are now, so that later edits do not reach it."""
        return self.rebuilt(snapshots.of_formula)


@dataclass(frozen=True, eq=False)
class _Composite(LinearOperator):
    """An operator that is made of others, each of which takes any width."""

    parts: tuple[LinearOperator, ...]

    def stacked(self, size: int) -> LinearOperator:
        return self

    def rebuilt(self, formula: ChangeFormula, coefficient: ChangeCoefficient = unchanged) -> LinearOperator:
        return replace(self, parts=tuple(part.rebuilt(formula, coefficient) for part in self.parts))

    @property
    def batch(self) -> tuple[int, ...]:
        return reduce(broadcast, (part.batch for part in self.parts))

    def work(self, columns: int) -> float:
        return sum(part.work(columns) for part in self.parts)

    def _adjoint_parts(self) -> tuple[LinearOperator, ...]:
        return tuple(part.adjoint() for part in self.parts)


class Composition(_Composite):
    """A product of operators. As in `A @ B @ v`, the last is applied first."""

    def bind(self) -> Matvec:
        steps = [factor.bind() for factor in reversed(self.parts)]
        return lambda vector: reduce(lambda image, step: step(image), steps, vector)

    def adjoint(self) -> LinearOperator:
        return Composition(self._adjoint_parts()[::-1])


class Sum(_Composite):
    """A sum of operators of one shape."""

    def bind(self) -> Matvec:
        terms = [term.bind() for term in self.parts]
        return lambda vector: reduce(operator.add, (term(vector) for term in terms))

    def adjoint(self) -> LinearOperator:
        return Sum(self._adjoint_parts())


@dataclass(frozen=True, eq=False)
class Block(_Composite):
    """A matrix of blocks. `places` has the row and the column of each part, and the other blocks are zero."""

    places: tuple[tuple[int, int], ...]
    heights: tuple[int, ...]
    widths: tuple[int, ...]
    xp: Any

    def bind(self) -> Matvec:
        products = [part.bind() for part in self.parts]
        return lambda vector: times_blocks(self.xp, products, self.places, self.widths, vector)

    def adjoint(self) -> LinearOperator:
        places = tuple((column, row) for row, column in self.places)
        return Block(self._adjoint_parts(), places, self.widths, self.heights, self.xp)


def times_blocks(
    xp: Any, products: Sequence[Matvec], places: Sequence[tuple[int, int]], widths: Sequence[int], vector: Any
) -> Any:
    """A matrix of blocks times (..., N, E). Each of `products` applies the block at its (row, column) in `places`."""
    starts = [0, *accumulate(widths)]
    sums: dict[int, Any] = {}
    for times, (row, column) in zip(products, places, strict=True):
        image = times(vector[..., starts[column] : starts[column + 1], :])
        sums[row] = sums[row] + image if row in sums else image
    return concatenated(xp, [sums[row] for row in sorted(sums)], -2)


def concatenated(xp: Any, matrices: Sequence[Any], axis: int) -> Any:
    """Join arrays (..., M, N) along one of their last two axes. Their batch axes broadcast."""
    batch = reduce(broadcast, (tuple(matrix.shape[:-2]) for matrix in matrices))
    return xp.concatenate([xp.broadcast_to(matrix, (*batch, *matrix.shape[-2:])) for matrix in matrices], axis)


@dataclass(frozen=True, eq=False)
class Shifted(LinearOperator):
    """A square operator plus a real diagonal: the map from v to `operator(v) + alpha * v`. It is a system's matrix."""

    operator: LinearOperator
    alpha: Any  # A number, or an array that broadcasts to v.

    def bind(self) -> Matvec:
        times = self.operator.bind()
        return lambda vector: times(vector) + self.alpha * vector

    def adjoint(self) -> LinearOperator:
        return Shifted(self.operator.adjoint(), self.alpha)

    def stacked(self, size: int) -> LinearOperator:
        return Shifted(self.operator.stacked(size), self.alpha)

    def rebuilt(self, formula: ChangeFormula, coefficient: ChangeCoefficient = unchanged) -> LinearOperator:
        return Shifted(self.operator.rebuilt(formula, coefficient), coefficient(self.alpha))

    @property
    def _alpha_shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.alpha, "shape", ()))

    @property
    def takes_any_width(self) -> bool:  # type: ignore[override]
        return self.operator.takes_any_width and self._alpha_shape[-1:] in ((), (1,))

    @property
    def couples_columns(self) -> bool:  # type: ignore[override]
        return self.operator.couples_columns

    @property
    def batch(self) -> tuple[int, ...]:
        return broadcast(self.operator.batch, self._alpha_shape[:-2])

    def work(self, columns: int) -> float:
        return self.operator.work(columns)
