"""Takes a call apart into the problems that a far field solves, and puts their results together.

Sums for each column are a problem of their own, with the pairs transposed. So is each batch entry, unless the entries
differ in their weights alone: several then share one problem, and each has results of its own there.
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
from portalazy._compiler.transforms.traversals import Traversal, traversals_of
from portalazy._runtime.call import Call
from portalazy._runtime.far_field.launching import Place
from portalazy._sparsity.block_ranges import BlockRanges

_MOST_SHARING_ENTRIES = 16


class Part(NamedTuple):
    """One traversal of a call, with the numbers of the batch entries that make each of its problems."""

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


def parts_of(call: Call, values: Sequence[Any]) -> list[Part] | str:
    """The traversals of a call, or the reason why one of them has no far field."""
    if call.domain is not None:
        if not _is_all_but_the_diagonal(call.domain):
            return "a pattern masks the formula"
        numbers = call.memory.adopt(np.arange(call.rows, dtype=np.int32)[:, None])
        call = call._replace(program=_without_the_diagonal(call.program, len(values)), domain=None)
        values = [*values, numbers, numbers]
    whole, parts = call.program, []
    for own, is_transposed, sinks in traversals_of(whole, False) or [
        Traversal(whole, False, tuple(range(len(whole.sinks))))
    ]:
        if isinstance(form := separated(own, len(values)), str):
            return form
        rows, columns = (call.columns, call.rows) if is_transposed else (call.rows, call.columns)
        part = call._replace(program=own, rows=rows, columns=columns)
        is_shared = _kernel_slots(form).isdisjoint(_batched_slots(part, values))
        is_shared &= not any(leaf.attr.slot in _batched_slots(part, values) for leaf in graph.inputs(own.conditions))
        count, step = math.prod(call.batch), _MOST_SHARING_ENTRIES if is_shared else 1
        parts.append(Part(part, values, sinks, [range(at, min(at + step, count)) for at in range(0, count, step)]))
    return parts


def _batched_slots(call: Call, values: Sequence[Any]) -> tuple[int, ...]:
    def varies(array: Any) -> bool:
        steps = zip(array.shape[:-2], call.memory.strides(array), strict=False)
        return any(size > 1 and stride for size, stride in steps)

    return tuple(slot for slot in call.program.array_slots if varies(values[slot]))


def _kernel_slots(form: Separated) -> set[int]:
    read = [form.kernels, *(node for side in (form.rows, form.columns) for node in (side.coordinates, side.label))]
    return {leaf.attr.slot for leaf in graph.inputs(filter(None, read)) if leaf.attr.slot < form.first}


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
    i, j, x, y = (place.memory.inspect(place.at_points(node, call.rows, values, call.checks_input)) for node in nodes)
    return np.array_equal(i, j) and np.array_equal(x, y) and bool(np.diff(np.sort(i, None, "stable")).all())
