"""Turns a domain of block ranges into conditions that have bounds, since a call that walks a tree has no domain."""

import functools
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler.functions.pair_values import is_listed
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.ops import apply, either, eq
from portalazy._compiler.ir.program import Program, program
from portalazy._compiler.ir.vector_ops import extract
from portalazy._memo import remembered
from portalazy._runtime.call import Call
from portalazy._runtime.launch.domain_tables import adopted
from portalazy._sparsity.block_ranges import BlockRanges
from portalazy._sparsity.ragged import Integers, spread

_MOST_LISTED_INTERVALS = 3  # A row with more searches a table for each column.
OVERESTIMATE = 2  # `Prepared.work` allows for half-empty tiles, which blocks that are worth a tree do not have.
SEARCH_SLOWDOWN = 8  # In a tree's order the columns jump, so a search seldom finds what the last one did.


class Summary(NamedTuple):
    """What the choice of a tree needs to know about a domain."""

    blocks: int  # The number of its `diagonal_blocks`.
    share: float  # The share of all pairs that lie in those,
    fill: float  # and the share of theirs that the domain keeps.
    typical: dict[int, slice]  # The rows and the columns of a block of the size that the median pair's block has.
    intervals: int  # The most that a row has.

    @property
    def is_searched(self) -> bool:
        return self.intervals > _MOST_LISTED_INTERVALS


def summary_of(domain: BlockRanges) -> Summary:
    """For a domain that keeps some pair."""
    return remembered(domain, Summary, lambda: _summary(domain))


def _summary(domain: BlockRanges) -> Summary:
    top, bottom, left, right = domain.diagonal_blocks
    areas = (bottom - top) * (right - left)
    order, total = np.argsort(areas, kind="stable"), int(areas.sum())
    k = order[np.searchsorted(areas[order].cumsum(), total / 2)]
    typical = {ROW: slice(int(top[k]), int(bottom[k])), COLUMN: slice(int(left[k]), int(right[k]))}
    share = total / (domain.rows * domain.columns)
    return Summary(len(areas), share, domain.pairs / total, typical, int(np.diff(domain.starts).max()))


def as_conditions(call: Call, values: Sequence[Any]) -> tuple[Call, list[Any]]:
    """The same call without a domain, and its values. The new conditions come first, as they guard the others."""
    domain, given = call.domain, list(values)
    assert isinstance(domain, BlockRanges)
    summary, tested = summary_of(domain), call.program
    if summary.blocks == 1 or summary.fill < 1:
        count = 0 if summary.is_searched else summary.intervals
        tested = _within_intervals(tested, len(given), count)
        given += adopted(domain, "intervals", call.memory, lambda: _interval_arrays(domain, count))
    if summary.blocks > 1:
        storage = "float32" if summary.blocks <= 2**24 else "int64"  # Floats take half the registers.
        tested = _with_equal_labels(tested, len(given), storage)
        given += adopted(domain, "labels", call.memory, lambda: _labels(domain, storage))
    return call._replace(program=tested, domain=None), given


def in_typical_block(call: Call, values: Sequence[Any], summary: Summary) -> tuple[Call, list[Any]]:
    """The call on views of one block's points. Each of its inputs of rows or columns must have a slot of its own."""
    given = list(values)
    for leaf in call.program.inputs:
        if leaf.axes in summary.typical:
            given[leaf.attr.slot] = values[leaf.attr.slot][..., summary.typical[leaf.axes], :]
    rows, columns = (part.stop - part.start for part in summary.typical.values())
    return call._replace(rows=rows, columns=columns), given


def _labels(domain: BlockRanges, storage: str) -> list[Any]:
    """The diagonal block of each row and of each column. Those in none get labels that match nothing."""
    top, bottom, left, right = domain.diagonal_blocks
    found = [np.full((domain.rows, 1), -1, storage), np.full((domain.columns, 1), -2, storage)]
    for labels, (blocks, points) in zip(found, (spread(top, bottom), spread(left, right)), strict=True):
        labels[points, 0] = blocks
    return found


@cache
def _with_equal_labels(original: Program, slot: int, storage: str) -> Program:
    labels = graph.array_input(slot, storage, 1, ROW), graph.array_input(slot + 1, storage, 1, COLUMN)
    return program(*original.sinks, conditions=(eq(*labels), *original.conditions))


def _interval_arrays(domain: BlockRanges, count: int) -> list[Integers]:
    """The columns' numbers, and the first and last column of `count` intervals for each row, or else the `listing`."""
    numbers = np.arange(domain.columns)[:, None]
    if not count:
        spans, bounds = domain.listing
        assert bounds is not None
        return [numbers, spans, bounds]
    ends, owners = np.full((len(domain.cuts) - 1, count, 2), -1), domain.owners
    ends[owners, np.arange(len(owners)) - domain.starts[owners]] = np.stack((domain.lows, domain.highs - 1), 1)
    return [numbers, ends.repeat(np.diff(domain.cuts), 0).reshape(*domain.batch, domain.rows, 2 * count)]


@cache
def _within_intervals(original: Program, slot: int, count: int) -> Program:
    """The Program with a condition that reads the `_interval_arrays`, from `slot` on."""
    column, ends = (
        graph.array_input(slot, "int64", 1, COLUMN),
        graph.array_input(slot + 1, "int64", 2 * count or 2, ROW),
    )

    def is_in(k: int) -> Node:
        # With `<`, the points might be sorted by these numbers, and not by the formula's coordinates.
        nearest = apply("minimum", apply("maximum", column, extract(ends, 2 * k, 1)), extract(ends, 2 * k + 1, 1))
        return eq(nearest, column)

    if count:
        test = functools.reduce(either, map(is_in, range(count)))
    else:
        test = is_listed(ends, column, graph.table_input(slot + 2, "int32", 1))
    return program(*original.sinks, conditions=(test, *original.conditions))
