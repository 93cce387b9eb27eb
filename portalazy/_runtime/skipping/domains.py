"""Turns a domain of block ranges into conditions that have bounds, since a call that walks a tree has no domain."""

import functools
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from portalazy._compiler.functions.pair_values import is_listed
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.domains import unchecked_gather
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.ops import add, apply, either, eq
from portalazy._compiler.ir.program import Program, program
from portalazy._compiler.ir.vector_ops import extract
from portalazy._memo import remembered
from portalazy._runtime.call import Call
from portalazy._runtime.launch.domain_tables import adopted
from portalazy._sparsity.block_ranges import BlockRanges
from portalazy._sparsity.ragged import Integers, spread

OVERESTIMATE = 2  # `Prepared.work` allows for half-empty tiles, which blocks that are worth a tree do not have.

# How a kernel tells whether a row keeps a column: by comparing it with each of the row's few intervals, by reading a
# table with an entry for each block of rows and each block of columns, or by a binary search in the row's intervals.
Test = Literal["comparisons", "table", "search"]
_MOST_COMPARED_INTERVALS, _MOST_TABLE_ENTRIES = 3, 2**24
# In a tree's order the columns jump, so a search seldom finds what the last one did.
SLOWDOWN: dict[Test, int] = {"comparisons": 1, "table": 2, "search": 64}


class Summary(NamedTuple):
    """What the choice of a tree needs to know about a domain."""

    blocks: int  # The number of its `diagonal_blocks`.
    share: float  # The share of all pairs that lie in those,
    fill: float  # and the share of theirs that the domain keeps.
    typical: dict[int, slice]  # The rows and the columns of a block of the size that the median pair's block has.
    intervals: int  # The most that a row has.
    test: Test


def summary_of(domain: BlockRanges) -> Summary:
    """The Summary of a domain that keeps some pair. It is worked out once for each domain."""
    return remembered(domain, Summary, lambda: _summary(domain))


def _summary(domain: BlockRanges) -> Summary:
    top, bottom, left, right = domain.diagonal_blocks
    areas = (bottom - top) * (right - left)
    order, total = np.argsort(areas, kind="stable"), int(areas.sum())
    k = order[np.searchsorted(areas[order].cumsum(), total / 2)]
    typical = {ROW: slice(int(top[k]), int(bottom[k])), COLUMN: slice(int(left[k]), int(right[k]))}
    share = total / (domain.rows * domain.columns)
    intervals = int(np.diff(domain.starts).max())
    test: Test = "comparisons"
    if intervals > _MOST_COMPARED_INTERVALS:
        test = "table" if len(domain.cuts) * _column_blocks(domain)[-1] <= _MOST_TABLE_ENTRIES else "search"
    return Summary(len(areas), share, domain.pairs / total, typical, intervals, test)


def _column_blocks(domain: BlockRanges) -> Integers:
    """For each column and for the end, a number that goes up wherever some interval begins or ends."""
    is_cut = np.zeros(domain.columns + 1, bool)
    is_cut[domain.lows] = is_cut[domain.highs] = True
    return is_cut.cumsum()


def as_conditions(call: Call, values: Sequence[Any]) -> tuple[Call, list[Any]]:
    """The same call without a domain, and its values. The new conditions come first, as they guard the others."""
    domain, given = call.domain, list(values)
    assert isinstance(domain, BlockRanges)
    summary, tested = summary_of(domain), call.program
    if summary.blocks == 1 or summary.fill < 1:
        count = summary.intervals if summary.test == "comparisons" else 0
        tested = _within_intervals(tested, len(given), summary.test, count)
        given += adopted(domain, summary.test, call.memory, lambda: _interval_arrays(domain, summary.test, count))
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


def _interval_arrays(domain: BlockRanges, test: Test, count: int) -> list[Any]:
    """What the test reads for each column, what it reads for each row, and its table if it has one."""
    numbers, blocks, owners = np.arange(domain.columns)[:, None], len(domain.cuts) - 1, domain.owners

    def by_row(by_block: Integers) -> Integers:
        return by_block.repeat(np.diff(domain.cuts), 0).reshape(*domain.batch, domain.rows, -1)

    if test == "search":
        return [numbers, *domain.listing]
    if test == "table":
        places = _column_blocks(domain)
        steps = np.zeros((blocks, places[-1] + 1), np.int8)
        steps[owners, places[domain.lows]], steps[owners, places[domain.highs]] = 1, -1
        table = steps.cumsum(1, np.int8).view(bool).reshape(-1, 1)
        return [places[:-1, None], by_row(np.arange(blocks) * steps.shape[1]), table]
    ends = np.full((blocks, count, 2), -1)  # The first and the last column of each interval.
    ends[owners, np.arange(len(owners)) - domain.starts[owners]] = np.stack((domain.lows, domain.highs - 1), 1)
    return [numbers, by_row(ends)]


@cache
def _within_intervals(original: Program, slot: int, test: Test, count: int) -> Program:
    """The Program with a condition that reads the `_interval_arrays`, from `slot` on."""
    column = graph.array_input(slot, "int64", 1, COLUMN)
    row = graph.array_input(slot + 1, "int64", {"comparisons": 2 * count, "table": 1, "search": 2}[test], ROW)

    def is_in(k: int) -> Node:
        # With `<`, the points might be sorted by these numbers, and not by the formula's coordinates.
        nearest = apply("minimum", apply("maximum", column, extract(row, 2 * k, 1)), extract(row, 2 * k + 1, 1))
        return eq(nearest, column)

    if test == "comparisons":
        holds = functools.reduce(either, map(is_in, range(count)))
    elif test == "table":
        holds = unchecked_gather(graph.table_input(slot + 2, "bool", 1), add(row, column), 1)
    else:
        holds = is_listed(row, column, graph.table_input(slot + 2, "int32", 1))
    return program(*original.sinks, conditions=(holds, *original.conditions))
