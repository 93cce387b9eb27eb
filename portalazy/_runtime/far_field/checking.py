"""Measures a far field's error on rows that are computed exactly, with the user's own formula.

This is importance sampling. A row's *importance* is its relative chance of being drawn, and is the sum of `by_weight`,
`by_error` and `by_size`. Each drawn row is scaled by the inverse of its chance, which gives a norm over all rows.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.ir.program import program
from portalazy._compiler.transforms.interpolation import Floats
from portalazy._compiler.transforms.sorted_inputs import with_own_slots
from portalazy._runtime.call import Call
from portalazy._runtime.far_field.blocks import Division
from portalazy._runtime.far_field.clouds import Cloud
from portalazy._runtime.far_field.launching import Place
from portalazy._runtime.skipping import samples
from portalazy._runtime.skipping.exact_rows import by_row
from portalazy._sparsity.ragged import Integers

_STEPS = 2**40  # Chances are rounded to multiples of its inverse.
_DEVIATIONS = 3  # The standard deviations that are added to an estimate of a squared error.
_CAUTION_IN_A_TOTAL = 3  # Its error is one draw from a distribution, of which only the width is estimated.


def norm(array: NDArray[Any]) -> Any:
    """The Euclidean norm, whatever the units. Dividing by it raises no exception."""
    largest = np.float64(max(array.max(initial=0), -array.min(initial=0)))
    if not 0 < largest < math.inf:
        return largest
    scaled = (array * array.dtype.type(2.0 ** -max(-120, math.frexp(largest)[1]))).reshape(-1)
    return np.sqrt(np.einsum("k,k->", scaled, scaled, dtype=float)) / 2.0 ** -max(-120, math.frexp(largest)[1])


def by_weight(place: Place, rows: Cloud) -> Floats:
    """An importance for each sorted row: an equal part, and a part that grows with its weights. Each adds up to 1."""
    squares = rows.squares[1]
    weights, scales = place.memory.inspect(rows.weights), np.where(squares > 0, 1 / squares, 0) / len(squares)
    return np.einsum("pw,pw,w->p", weights, weights, scales, dtype=float) + 1 / rows.size  # type: ignore[no-any-return]


def by_error(division: Division, size: int) -> Floats:
    """An importance by each row's estimated squared error, plus one by its cube. Each adds up to 1."""
    cells = division.rows
    errors = np.bincount(division.blocks.rows, division.errors, 2 * cells.leaves) / np.maximum(1, cells.counts)
    for depth in range(1, cells.leaves.bit_length()):
        errors[1 << depth : 2 << depth] += errors[1 << depth - 1 : 1 << depth].repeat(2)
    errors = errors[cells.leaves :] / (errors.max() or 1)
    parts = (each / (each @ cells.counts[cells.leaves :] or 1) for each in (errors, errors**3))
    return np.repeat(sum(parts), cells.leaf)[:size]


def by_size(results: Sequence[NDArray[Any]]) -> Floats:
    """An importance by the squares of the results, which adds up to 1. Where a sum is large, so is its error."""
    scaled = (result / result.dtype.type(norm(result) or 1) for result in results)
    return np.nan_to_num(sum(np.einsum("pw,pw->p", each, each) for each in scaled) / len(results))  # type: ignore


class ExactRows(NamedTuple):
    positions: Integers  # Among the sorted rows.
    scales: Floats  # For each, as a column: the square root of the number of rows that it stands for.
    results: list[NDArray[Any]]

    @property
    def norms(self) -> Floats:
        """An estimate of each result's norm over all rows."""
        return np.array([norm(self.scales * result) for result in self.results])

    def error(self, number: int, found: NDArray[Any]) -> Any:
        """A high estimate of the norm of the error in one result, which is given for all of the sorted rows.

        It allows for the sample's own spread, which is wide if a few rows have most of the error.
        """
        errors = self.scales * (found[self.positions].astype(float) - self.results[number])
        if not 0 < (size := norm(errors)) < math.inf:
            return size
        shares = np.square(errors / size).sum(1)
        return size * math.sqrt(1 + _DEVIATIONS * norm(shares - shares.mean()))

    def error_of_total(self, number: int, found: NDArray[Any], rough: NDArray[Any]) -> Any:
        """An estimate of the error in the sum of `found` over its rows, given the same result at a lower order.

        A few rows cannot tell how far the errors of all will cancel. The difference between the two orders shows that,
        for errors of the same kind, and the exact rows say how much smaller the errors of `found` are.
        """
        error, sums = self.error(number, found), rough.astype(float) - found
        sampled, spread = norm(self.scales * sums[self.positions]), norm(sums)
        while len(sums) > 1:  # The total alone may be small by chance, so those of the tree's nodes count too.
            sums = np.add.reduceat(sums, np.arange(0, len(sums), 16))
            spread = max(spread, norm(sums))
        return _CAUTION_IN_A_TOTAL * error * max(1, spread / sampled if sampled else 1)


def exact_rows(
    place: Place, call: Call, values: Sequence[Any], rows: Cloud, importance: Floats, count: int, seed: int
) -> ExactRows:
    """Draw rows in proportion to their importance, and compute them. The same call draws the same rows."""
    ends = np.cumsum(importance)
    drawn = np.searchsorted(ends, samples.spread(_STEPS, count, seed) * (ends[-1] / _STEPS), "right")
    drawn = drawn.clip(max=rows.size - 1)
    numbers = place.memory.inspect(rows.order)[drawn].astype(np.int64)
    by_rows = program(*map(by_row, call.program.folds), conditions=call.program.conditions)
    own, leaves = with_own_slots(by_rows, len(values))
    whole = place.call(own, call.rows, call.columns)._replace(checks_input=call.checks_input)
    results = place.run(*samples.of_rows(whole, [*values, *(values[leaf.attr.slot] for leaf in leaves)], numbers))
    scales = np.sqrt(ends[-1] / (count * importance[drawn]))[:, None]
    return ExactRows(drawn, scales, list(map(place.memory.inspect, results)))
