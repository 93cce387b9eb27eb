"""Takes a call apart into the problems that a far field solves, and puts their results together.

Sums for each column are a problem of their own, with the pairs transposed. So is each batch entry, unless the entries
differ in their weights alone: several then share one problem, and each has results of its own there. So is each
cloud of a ragged batch.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._compiler.ir.ops import ne
from portalazy._compiler.ir.program import Program, program
from portalazy._compiler.transforms.batch_fusion import with_fused_entries
from portalazy._compiler.transforms.separation import Separated, separated
from portalazy._compiler.transforms.sorted_inputs import with_own_slots
from portalazy._compiler.transforms.traversals import unfused
from portalazy._runtime.call import Call
from portalazy._runtime.far_field.launching import Place
from portalazy._sparsity.block_ranges import BlockRanges

_MOST_SHARING_ENTRIES = 16
# Each segment takes a call. If there are many, they need this mean size to hide the overhead of that.
_FEW_SEGMENTS, _LEAST_PAIRS_PER_SEGMENT = 16, 2e7


class ByEntry(NamedTuple):
    """One traversal of a call, split by its batch. Each range in `entries` lists the entries of one problem."""

    call: Call
    values: Sequence[Any]
    sinks: tuple[int, ...]  # The positions of its results among the whole call's.
    entries: list[range]

    def problems(self) -> Iterator[tuple[Call, Sequence[Any]]]:
        """Calls without a batch. One for several entries has a copy of each fold for each."""
        call, batched = self.call, _batched_slots(self.call, self.values)
        for entries in self.entries:
            chosen = [_entry(call, self.values, number) for number in entries]
            whole, values = call.program, chosen[0]
            if len(entries) > 1:
                whole = with_fused_entries(whole, batched, len(values), len(entries))
                values = [*values, *(each[slot] for each in chosen for slot in batched)]
            yield call._replace(program=whole, batch=()), values

    def joined(self, place: Place, found: Sequence[list[Any]]) -> list[Any]:
        """The part's results, from those of its problems."""
        call, results = self.call, []
        for number, fold in enumerate(call.program.folds):
            sizes = map(len, self.entries)
            parts = [a for n, each in zip(sizes, found, strict=True) for a in each[number * n : (number + 1) * n]]
            whole = place.stacked(parts) if fold.keeps_batch else sum(parts[1:], parts[0])
            shape = (*fold.leading_shape(call.batch, call.rows, call.columns), fold.channels)
            results.append(place.memory.join([whole.reshape(shape)]))  # A copy, since a result must not be a view.
        return results


class BySegment(NamedTuple):
    """One traversal of a call whose pairs are whole blocks along a diagonal. Each block is a problem."""

    call: Call  # Without its domain. Each of its inputs of rows or columns has a slot of its own.
    values: Sequence[Any]
    sinks: tuple[int, ...]
    blocks: list[tuple[range, range]]  # Their rows and their columns. The largest is first, since it decides for all.

    def problems(self) -> Iterator[tuple[Call, Sequence[Any]]]:
        for rows, columns in self.blocks:
            values = list(self.values)
            for leaf in (leaf for leaf in self.call.program.inputs if leaf.axes):
                own = rows if leaf.axes == ROW else columns
                values[leaf.attr.slot] = values[leaf.attr.slot][own.start : own.stop]
            yield self.call._replace(rows=len(rows), columns=len(columns)), values

    def joined(self, place: Place, found: Sequence[list[Any]]) -> list[Any]:
        results = []
        for fold, parts in zip(self.call.program.folds, zip(*found, strict=True), strict=True):
            whole = place.adopt(np.zeros((self.call.rows if fold.keeps == ROW else 1, fold.channels)), fold.dtype)
            for (rows, _), part in zip(self.blocks, parts, strict=True):
                whole[slice(rows.start, rows.stop) if fold.keeps == ROW else ...] += part
            results.append(whole)
        return results


Part = ByEntry | BySegment


def parts_of(call: Call, values: Sequence[Any]) -> list[Part] | str:
    """The traversals of a call, or the reason why one of them has no far field."""
    segments = []
    if _is_all_but_the_diagonal(call.domain):
        numbers = call.memory.adopt(np.arange(call.rows, dtype=np.int32)[:, None])
        call = call._replace(program=_without_the_diagonal(call.program, len(values)))
        values = [*values, numbers, numbers]
    elif call.domain is not None and not (segments := _segments(call)):
        return "a pattern masks the formula"
    parts: list[Part] = []
    for own, is_transposed, sinks in unfused(call.program):
        if isinstance(form := separated(own, len(values)), str):
            return form
        rows, columns = (call.columns, call.rows) if is_transposed else (call.rows, call.columns)
        part = call._replace(program=own, rows=rows, columns=columns, domain=None)
        if segments:
            own, leaves = with_own_slots(own, len(values))
            blocks = [(b, a) for a, b in segments] if is_transposed else segments
            given = [*values, *(values[leaf.attr.slot] for leaf in leaves)]
            parts.append(BySegment(part._replace(program=own), given, sinks, blocks))
        else:
            parts.append(ByEntry(part, values, sinks, _sharing_entries(part, values, form)))
    return parts


def _sharing_entries(call: Call, values: Sequence[Any], form: Separated) -> list[range]:
    """The batch entries, in runs that have the same points and kernels."""
    of_points = (node for side in (form.rows, form.columns) for node in (side.coordinates, side.label) if node)
    read = {leaf.attr.slot for leaf in graph.inputs([form.kernels, *of_points, *call.program.conditions])}
    count, step = math.prod(call.batch), _MOST_SHARING_ENTRIES if read.isdisjoint(_batched_slots(call, values)) else 1
    return [range(at, min(at + step, count)) for at in range(0, count, step)]


def _segments(call: Call) -> list[tuple[range, range]]:
    """The blocks of a domain that keeps just some large blocks along a diagonal. For any other there are none."""
    if call.batch or not isinstance(domain := call.domain, BlockRanges):
        return []
    tops, bottoms, lefts, rights = domain.diagonal_blocks
    areas = (bottoms - tops) * (rights - lefts).astype(float)
    if areas.sum() != domain.pairs or (len(areas) > _FEW_SEGMENTS and areas.mean() < _LEAST_PAIRS_PER_SEGMENT):
        return []
    return [(range(tops[k], bottoms[k]), range(lefts[k], rights[k])) for k in np.argsort(-areas, kind="stable")]


def _batched_slots(call: Call, values: Sequence[Any]) -> tuple[int, ...]:
    def varies(array: Any) -> bool:
        steps = zip(array.shape[:-2], call.memory.strides(array), strict=False)
        return any(size > 1 and stride for size, stride in steps)

    return tuple(slot for slot in call.program.array_slots if varies(values[slot]))


def _entry(call: Call, values: Sequence[Any], number: int) -> list[Any]:
    """The values of one batch entry, as views."""
    found, index = list(values), np.unravel_index(number, call.batch) if call.batch else ()
    for slot in call.program.array_slots:
        if sizes := values[slot].shape[:-2]:
            own = index[len(index) - len(sizes) :]
            found[slot] = values[slot][tuple(int(k) if size > 1 else 0 for k, size in zip(own, sizes, strict=True))]
    return found


def _is_all_but_the_diagonal(domain: object) -> bool:
    if not isinstance(domain, BlockRanges) or domain.batch or domain.pairs != domain.rows * (domain.columns - 1):
        return False
    absent, numbers = domain.complement, np.arange(domain.rows + 1)
    return np.array_equal(absent.starts, numbers) and np.array_equal(absent.lows, numbers[:-1])


@cache
def _without_the_diagonal(original: Program, slot: int) -> Program:
    """The Program under the condition `i != j`. It reads the numbers of the rows in `slot`, and of the columns next."""
    i, j = graph.array_input(slot, "int32", 1, ROW), graph.array_input(slot + 1, "int32", 1, COLUMN)
    return program(*original.sinks, conditions=(ne(i, j), *original.conditions))


def labels_number_the_points(place: Place, call: Call, values: Sequence[Any], form: Separated) -> bool:
    """Whether a formula's test of labels just finds each point's pair with itself, as `i == j` does in one cloud.

    Such pairs lie in boxes that overlap, which is where the estimates look for them.
    """
    if form.rows.label is None or form.columns.label is None:
        return True
    if call.rows != call.columns:
        return False
    nodes = form.rows.label, form.columns.label, form.rows.coordinates, form.columns.coordinates
    i, j, x, y = (place.memory.on_host(place.at_points(node, call.rows, values, call.checks_input)) for node in nodes)
    return np.array_equal(i, j) and np.array_equal(x, y) and bool(np.diff(np.sort(i, None, "stable")).all())
