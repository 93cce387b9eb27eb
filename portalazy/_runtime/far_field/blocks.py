"""Divides a call's pairs into blocks, each a node of the rows' tree and a node of the columns'.

This works as adaptive quadrature does. It starts from one block, and splits those with the largest estimated errors
until the errors fit the budget. Two leaves meet point by point, with no error. No distance decides what is far: a wide
kernel keeps large blocks that overlap, and a singular one ends with small blocks around its pole.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.transforms import interpolation_error
from portalazy._compiler.transforms.interpolation import Floats
from portalazy._compiler.transforms.separation import Separated
from portalazy._runtime.call import Number
from portalazy._runtime.far_field.clouds import Cells, Cloud
from portalazy._runtime.far_field.launching import Place
from portalazy._sparsity.ragged import Integers

_MOST_ESTIMATED_BYTES = 2**23  # The probes' results for one launch, which should stay in a cache.
_COHERENCE = 6  # Weights of one sign add the errors of many blocks with one sign too.
_MOST_OVER_MEAN = 3  # A block is split if its squared error is this many times its even share of the budget.
_CAUTION_IN_LEAVING_OUT = 64  # What is left out has one sign more often than an interpolation's error has.
_ALIKE = 1.5  # Boxes within this ratio of size are split together.


class Blocks(NamedTuple):
    """Each array has an entry for each block. The errors are squared, and the whole call may have a sum of 1."""

    rows: Integers
    columns: Integers
    at_rows: Floats  # The error from interpolating on the side of the rows,
    at_columns: Floats  # and on that of the columns.
    interpolated: Floats  # Those two, and what their estimates may have missed.
    left_out: Floats  # The error if the block is not computed at all.

    def where(self, chosen: NDArray[Any]) -> "Blocks":
        return Blocks(*(array[chosen] for array in self))


class Division(NamedTuple):
    """A finished division of the pairs."""

    rows: Cells
    columns: Cells
    blocks: Blocks
    is_computed: NDArray[np.bool_]
    pairs: float  # Of points and proxies, in the computed blocks.
    covered: float  # The user's pairs that those stand for.
    estimated: float  # The blocks whose errors were estimated on the way.

    @property
    def errors(self) -> Floats:
        return np.where(self.is_computed, self.blocks.interpolated, self.blocks.left_out)


class Estimator:
    """Estimates the errors of blocks. `goals` has the norm of the error that each result may have."""

    def __init__(
        self,
        place: Place,
        separated: Separated,
        values: Sequence[Any],
        clouds: tuple[Cloud, Cloud],
        cells: tuple[Cells, Cells],
        goals: Floats,
    ) -> None:
        self._place, self._separated, self._values, self.cells = place, separated, values, cells
        self._boxes = [place.adopt(each.boxes, separated.x.dtype) for each in cells]
        self._lines = place.adopt(interpolation_error.probe_lines(cells[0].orders, cells[1].orders), separated.x.dtype)
        self._sizes = [place.adopt(each, separated.dtype) for each in _weight_sizes(separated, clouds, cells, goals)]

    def blocks(self, rows: Integers, columns: Integers) -> Blocks:
        probes = interpolation_error.probes(self._separated)
        step = max(1024, _MOST_ESTIMATED_BYTES // probes.row_bytes)
        parts = [self._errors(rows[at : at + step], columns[at : at + step]) for at in range(0, len(rows), step)]
        errors = np.concatenate(parts).T.astype(float)
        errors[np.isnan(errors)] = np.inf
        at_rows, at_columns, unseen, left_out = errors
        is_row_exact, is_column_exact = rows >= self.cells[0].leaves, columns >= self.cells[1].leaves
        at_rows[is_row_exact], at_columns[is_column_exact], unseen[is_row_exact & is_column_exact] = 0, 0, 0
        interpolated = at_rows + at_columns + unseen
        return Blocks(rows, columns, at_rows, at_columns, interpolated, left_out * _CAUTION_IN_LEAVING_OUT)

    def _errors(self, rows: Integers, columns: Integers) -> NDArray[Any]:
        place, separated, count = self._place, self._separated, len(self._lines)
        given = [*self._values, *(place.adopt(nodes[:, None], DType.INT32) for nodes in (rows, columns)), *self._boxes]
        probed = place.run(place.call(interpolation_error.probes(separated), len(rows), count), [*given, self._lines])
        call = place.call(interpolation_error.block_errors(separated), len(rows), 1)
        return place.memory.inspect(place.run(call, [*given, *probed, Number(1 / count), *self._sizes])[0])


def _weight_sizes(
    separated: Separated, clouds: tuple[Cloud, Cloud], cells: tuple[Cells, Cells], goals: Floats
) -> tuple[Floats, Floats]:
    """For each node and each of `separated.terms`: by how much the weights there multiply a kernel's error."""
    (rows, columns), (row_nodes, column_nodes) = clouds, (2 * each.leaves for each in cells)
    squares, sums = columns.squares[:column_nodes], columns.sums[:column_nodes] ** 2
    # The part of a sum that random signs would not explain counts for more.
    of_columns = squares + sums + _COHERENCE**2 * (sums - 9 * squares).clip(0)
    by_row, by_column = [], []
    for result, _, row_weights, column_weights, number in separated.terms:
        column = np.sqrt(of_columns[:, column_weights].sum(1))
        row = np.sqrt(rows.squares[:row_nodes, row_weights].sum(1) * number / len(row_weights) / len(column_weights))
        largest = column.max()  # It moves to the rows, so that both stay in the range of float32.
        by_column.append(column / (largest or 1))
        by_row.append(np.where(row * largest > 0, row * largest / goals[result], 0))
    return np.stack(by_row, 1), np.stack(by_column, 1)


def divide(
    estimator: Estimator,
    most_pairs: float,
    pairs_per_estimate: float,
    shares: Floats | None = None,
    start: Blocks | None = None,
) -> Division | None:
    """Split blocks until their errors fit the budget. None if that takes the time of over `most_pairs` pairs.

    With `shares`, only a sample is divided, which foretells the whole: a node of the rows stands for that many of its
    kind, and is left out if that is 0. With `start`, splitting goes on from those blocks.
    """
    rows, columns = estimator.cells
    root = np.ones(1, np.int64)
    blocks = estimator.blocks(*(start[:2] if start else (root, root)))
    estimated, most = 0.0, float(_MOST_OVER_MEAN)

    def total(each: NDArray[Any], nodes: Integers) -> float:
        return float(each.sum() if shares is None else (each * shares[nodes]).sum())

    computed = 1.0
    while True:
        threshold = most / max(1.0, computed)
        is_computed = ~(blocks.left_out <= threshold)
        errors = np.where(is_computed, blocks.interpolated, blocks.left_out)
        computed = max(computed, total(is_computed, blocks.rows))
        pairs = total(is_computed * rows.lengths(blocks.rows) * columns.lengths(blocks.columns), blocks.rows)
        if pairs + pairs_per_estimate * estimated > most_pairs:
            return None
        if total(errors, blocks.rows) <= 1:
            covered = total(is_computed * rows.counts[blocks.rows] * columns.counts[blocks.columns], blocks.rows)
            return Division(rows, columns, blocks, is_computed, pairs, covered, estimated)
        is_split = errors > threshold
        if not is_split.any():
            most /= 1.25
            continue
        parts = _halves(blocks.where(is_split), rows, columns, threshold, shares)
        estimated += total(np.ones(len(parts[0])), parts[0])
        blocks = Blocks(*map(np.concatenate, zip(blocks.where(~is_split), estimator.blocks(*parts), strict=True)))


def _halves(
    blocks: Blocks, rows: Cells, columns: Cells, threshold: float, shares: Floats | None
) -> tuple[Integers, Integers]:
    """The blocks that take the place of these: each is split on the side that causes its error, or on both."""
    a, b = blocks.rows, blocks.columns
    may_split_rows, may_split_columns = a < rows.leaves, b < columns.leaves
    # Where the probes do not explain the error, the larger box is blamed.
    is_explained = 2 * (blocks.at_rows + blocks.at_columns) > blocks.interpolated
    is_both = np.minimum(blocks.at_rows, blocks.at_columns) > 2 * threshold
    are_rows_worse, ratio = blocks.at_rows >= blocks.at_columns, rows.diagonals[a] / columns.diagonals[b]
    split_rows = may_split_rows & (
        ~may_split_columns | np.where(is_explained, is_both | are_rows_worse, ~(ratio < 1 / _ALIKE))
    )
    split_columns = may_split_columns & (
        ~split_rows | np.where(is_explained, is_both | ~are_rows_worse, ratio < _ALIKE)
    )

    def split(own: Integers, chosen: NDArray[np.bool_], *others: NDArray[Any]) -> list[NDArray[Any]]:
        firsts = np.concatenate((np.where(chosen, 2 * own, own), 2 * own[chosen] + 1))
        return [firsts, *(np.concatenate((other, other[chosen])) for other in others)]

    a, b, split_columns = split(a, split_rows, b, split_columns)
    b, a = split(b, split_columns, a)
    is_real = (columns.counts[b] > 0) & ((rows.counts if shares is None else shares)[a] > 0)
    return a[is_real], b[is_real]
