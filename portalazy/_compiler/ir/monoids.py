"""What each reduction means: its state, its results, its derivative and its cost. Its C is in codegen/sinks/.

A reduction is a monoid, so the columns can be split into ranges, each reduced to a state, and the states merged.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import PAIR, Node, constant, make
from portalazy._compiler.ir.ops import add, apply, both, div, eq, exp, lt, mul, square, sub, where
from portalazy._compiler.ir.vector_ops import reduce

# The formulas that a monoid reduces. Each entry of the first is a channel, which is reduced apart from the others.
Values = tuple[Node, ...]
ByField = Mapping[str, Node]

_MIN_WIDE_WEIGHT = 8
_WARP_SIZE = 32


class Field(NamedTuple):
    """One array of a monoid's state or results, with `slots` values for each row and channel."""

    name: str
    dtype: DType
    slots: int = 1
    differentiable: bool = True
    needed_for_gradient: bool = False

    def buffer(self, leading: Sequence[int], channels: int) -> tuple[tuple[int, ...], str]:
        """The shape and the dtype of this array. `leading` is the batch shape, followed by the number of points."""
        return (*leading, self.slots * channels), self.dtype.label


class Monoid(ABC):
    """A way to reduce over the columns. Subclasses are frozen dataclasses, since they are part of a kernel's key."""

    cost = 1  # Roughly, instructions per pair and channel.
    # Whether its results hold column indices. A second value gives those, if the columns are not visited in order.
    names_columns = False
    exponentiates = False  # Whether it takes the exponential of its first value.
    # How many of its first values can decide that a pair is skipped, or None for all. The rest only choose a bin.
    bounded_values: int | None = None

    @property
    def shortest_split(self) -> int:
        """The fewest columns that are worth a state of their own."""
        return 128

    def channels(self, values: Values) -> int:
        """How many results it computes side by side."""
        return values[0].width

    def warm_up(self, columns: float) -> float:
        """Roughly, the extra GPU instructions per row and channel that a split of `columns` pays for starting empty."""
        return 0

    def takes_blocks(self, values: Values) -> bool:
        """Whether a GPU gains by testing the monoid's rare branch once for a block of columns."""
        return False

    @abstractmethod
    def state(self, values: Values) -> tuple[Field, ...]:
        """The arrays that the `fold` kernel writes for one split of the columns."""

    def results(self, values: Values) -> tuple[Field, ...]:
        """The arrays that the `merge` kernel writes. If they are the state's, a single split needs no merge."""
        return self.state(values)

    def terms(self, values: Values) -> tuple[Node, ...]:
        """The vectors that the monoid sums over the columns. A wide one may be computed as a matrix product."""
        return ()

    def adjoints(self, values: Values, results: ByField, given: ByField) -> list[tuple[Node, Node]]:
        """Each value with its adjoint at one pair, from the row's results and the adjoints `given` for some of them."""
        raise TypeError(f"{self} is not differentiated pair by pair.")


@dataclass(frozen=True)
class Sum(Monoid):
    one_term: bool = False  # Each row has at most one term. A term of -0.0 then keeps its sign; no term gives 0.0.

    def state(self, values: Values) -> tuple[Field, ...]:
        return (Field("sum", values[0].dtype),)

    def terms(self, values: Values) -> tuple[Node, ...]:
        return values

    def adjoints(self, values: Values, results: ByField, given: ByField) -> list[tuple[Node, Node]]:
        return [(values[0], given["sum"])]


@dataclass(frozen=True)
class Product(Monoid):
    """A product. For floats, the zeros are counted apart, and the other factors' product is a significand and a scale.

    The derivative for one factor is the product of all the others: `nonzero` over that factor, times the other zeros.
    A product of zeros is 0, but has derivatives too. To get those, it is written with two more results: `zero_sum`,
    the sum of the factors that are 0, and `zero_squares`, the sum of their squares. Both are always 0, and only their
    derivatives matter. With them, the product's derivatives at zeros are exact up to the third order.
    """

    cost = 20

    def state(self, values: Values) -> tuple[Field, ...]:
        dtype = values[0].dtype
        if not dtype.is_float:
            return (Field("prod", dtype),)
        floats = (Field(name, dtype, differentiable=False) for name in ("significand", "zero_sign"))
        zeros = Field("zeros", DType.INT64, differentiable=False, needed_for_gradient=True)
        return *floats, Field("scalings", DType.INT64, differentiable=False), zeros

    def results(self, values: Values) -> tuple[Field, ...]:
        dtype = values[0].dtype
        if not dtype.is_float:
            return self.state(values)
        parts = (Field(name, dtype, needed_for_gradient=True) for name in ("nonzero", "zero_sum", "zero_squares"))
        return Field("prod", dtype), *parts, *self.state(values)

    def adjoints(self, values: Values, results: ByField, given: ByField) -> list[tuple[Node, Node]]:
        (value,) = values
        is_zero = eq(value, 0)
        own, others = where(is_zero, value, 0), div(results["nonzero"], where(is_zero, 1, value))
        total, squares = sub(results["zero_sum"], own), sub(results["zero_squares"], square(own))

        def has_other_zeros(count: int) -> Node:
            return where(is_zero, eq(results["zeros"], count + 1), eq(results["zeros"], count))

        of_zeros = where(has_other_zeros(1), total, where(has_other_zeros(2), mul(sub(square(total), squares), 0.5), 0))
        # Beside a zero the derivative is 0, even if the other factors' product has overflowed.
        beside_zeros = mul(where(eq(apply("abs", others), math.inf), 0, others), of_zeros)
        slopes = {
            "prod": where(has_other_zeros(0), others, beside_zeros),
            "nonzero": where(is_zero, 0, others),
            "zero_sum": where(is_zero, constant(1, value.dtype), 0),
            "zero_squares": mul(own, 2),
        }
        return [(value, functools.reduce(add, (mul(adjoint, slopes[name]) for name, adjoint in given.items())))]


class ShiftedSum(Monoid):
    """A sum of exponentials, kept as `exp(shift) * total` so that it neither overflows nor underflows.

    The exponent is a `rounded` node, since the gradient's kernel must compute the same bits for it. Differentiation
    treats the shift as a constant, which is sound because no result depends on its choice.
    """

    cost = 12
    exponentiates = True

    def takes_blocks(self, values: Values) -> bool:
        return values[0].dtype == DType.FLOAT32  # Beside an exponential in float64, a test costs nothing.


@dataclass(frozen=True)
class LogSumExp(ShiftedSum):
    """`log(sum(exp(value) * weight))`. The weight is optional, and has the value's width or width 1."""

    def state(self, values: Values) -> tuple[Field, ...]:
        return _shift_and_total(values[0].dtype)

    def results(self, values: Values) -> tuple[Field, ...]:
        return Field("logsumexp", values[0].dtype), *self.state(values)

    def adjoints(self, values: Values, results: ByField, given: ByField) -> list[tuple[Node, Node]]:
        value, *weights = values
        to_total = [div(given["logsumexp"], results["total"])] if "logsumexp" in given else []
        to_total += [given["total"]] if "total" in given else []
        gap = sub(value, results["shift"])
        if not weights:
            return [(value, mul(_added(to_total), exp(gap)))]
        (weight,) = weights
        # Far above the shift, a pair of weight 0 would give 0 * inf.
        overflows = both(eq(weight, 0), lt(math.log(largest_float(value.dtype)) / 2, gap))
        to_value = mul(mul(_added(to_total), exp(where(overflows, 0, gap))), weight)
        to_weight = mul(_added(to_total), exp(gap))
        return [(value, to_value), (weight, reduce(to_weight) if weight.width == 1 else to_weight)]


@dataclass(frozen=True)
class SoftmaxAverage(ShiftedSum):
    """`sum(softmax(value) * weight)`. The weight has the value's width, or any width beside a scalar value."""

    def state(self, values: Values) -> tuple[Field, ...]:
        average = Field("average", values[0].dtype, values[1].width // values[0].width, needed_for_gradient=True)
        return *_shift_and_total(values[0].dtype), average

    def results(self, values: Values) -> tuple[Field, ...]:
        shift, total, average = self.state(values)
        return average, shift, total

    def terms(self, values: Values) -> tuple[Node, ...]:
        return (mul(exponential_term(values[0].dtype), values[1]),) if values[0].width == 1 else ()

    def adjoints(self, values: Values, results: ByField, given: ByField) -> list[tuple[Node, Node]]:
        value, weight = values
        term = exp(sub(value, results["shift"]))
        to_term = [given["total"]] if "total" in given else []
        seeds = []
        if "average" in given:
            spread = sub(weight, apply("estimate", results["average"]))
            if value.width == 1 and weight.width >= _MIN_WIDE_WEIGHT:
                # Dividing the scalars leaves the vectors as they lie in memory, where a register tile can read them.
                inverse = div(1, results["total"])
                to_term.append(mul(reduce(mul(given["average"], spread)), inverse))
                seeds.append((weight, mul(given["average"], mul(term, inverse))))
            else:
                scaled = div(given["average"], results["total"])
                to_term.append(reduce(mul(scaled, spread)) if value.width == 1 else mul(scaled, spread))
                seeds.append((weight, mul(scaled, term)))
        return [(value, mul(_added(to_term), term)), *seeds]


class ScaledSoftmaxAverage(SoftmaxAverage):
    """A `SoftmaxAverage` whose sums are `SCALE` times too large, which cancels: see transforms/scaling.py."""


@dataclass(frozen=True)
class TopK(Monoid):
    """The best `count` values of each row, with their columns: min, max and Kmin.

    They are sorted best first, and ties go to the lowest column. An entry that no column filled has the column -1.
    It has no adjoints: the front end evaluates the formula again at the winning pairs, and differentiates that.
    """

    count: int = 1
    largest: bool = False
    nan_wins: bool = True  # It does in torch's min and max; in a sort it comes last.

    names_columns = True

    @property
    def shortest_split(self) -> int:
        return 256 * self.count  # Each split starts empty, and inserts often until it has seen many columns.

    def warm_up(self, columns: float) -> float:
        """Column n enters a row with the chance `count / n`, and the row's whole warp then runs the insertion."""
        always = _WARP_SIZE * self.count
        insertions = min(columns, always) + always * math.log(max(1, columns / always))
        return insertions * (5 * self.count + 32)

    def takes_blocks(self, values: Values) -> bool:
        return True

    def state(self, values: Values) -> tuple[Field, ...]:
        return Field("best", values[0].dtype, self.count, False), Field("column", DType.INT64, self.count, False)


@dataclass(frozen=True)
class PairList(Monoid):
    """The columns of all pairs that each row keeps. Its value is the constant 1, and it is its Program's only sink.

    After the results for each row comes one flat array of int32 columns. A row has `count` of those, from `start` on,
    in any order. No kernel merges its states: see _runtime/launch/pair_lists.py.
    """

    cost = 3
    names_columns = True

    def state(self, values: Values) -> tuple[Field, ...]:
        return (Field("count", DType.INT32, differentiable=False),)

    def results(self, values: Values) -> tuple[Field, ...]:
        return Field("count", DType.INT64, differentiable=False), Field("start", DType.INT64, differentiable=False)


def largest_float(dtype: DType) -> float:
    return float(np.finfo(dtype.label).max)


def exponential_term(dtype: DType) -> Node:
    """A placeholder for a `ShiftedSum`'s `exp(value - shift)`, which only the monoid's own code can compute."""
    return make("term", (), dtype, 1, axes=PAIR)


def _shift_and_total(dtype: DType) -> tuple[Field, Field]:
    shift = Field("shift", dtype, differentiable=False, needed_for_gradient=True)
    return shift, Field("total", dtype, needed_for_gradient=True)


def _added(terms: list[Node]) -> Node:
    return terms[0] if len(terms) == 1 else add(*terms)
