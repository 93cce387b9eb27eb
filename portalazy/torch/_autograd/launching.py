"""Launches the Programs of gradients within a memory budget.

Run in one go, such a kernel can store far more than the gradient holds. It writes a result for every batch entry, even
for an input that the batch shares. And for the gradient of a top-k, it reads a copy of each row's winning columns. So
these calls run in chunks of a few batch entries, whose results are added up as they come. This happens below autograd,
so derivatives of every order get the same saving.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import ROW, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.program import Fold, Program, Sink, program
from portalazy._runtime.call import Call
from portalazy._runtime.devices.location import HOST
from portalazy._runtime.launch.specialise import ready_for_cutting, size_classes
from portalazy._runtime.partition import subdomains
from portalazy._runtime.partition.region import Region
from portalazy._runtime.strategies import batch_to_rows, dispatch, reordering
from portalazy._runtime.strategies.dispatch import Outcome
from portalazy._sparsity.submatrices import Shuffled

# The smallest memory budget of a launch. A GPU's is larger, because it needs more work than a CPU to be busy.
_LEAST_HOST_BYTES, _LEAST_DEVICE_BYTES = 2**23, 2**27
_COPIES_OF_COLUMN_SUMS = 3  # A CPU keeps a partial sum and its rounding error beside the result.
# A tolerance is checked within one launch, and chunks that each met it could cancel. So its calls are cut later.
_ROOM_UNDER_A_TOLERANCE = 8
_MOST_TERMS = 32  # How many chunks one running sum may add up. This bounds its rounding error.


class _Rewritten(NamedTuple):
    """A Program changed to give a result for every batch entry, and to read winning columns from per-row copies."""

    program: Program
    copied: tuple[tuple[int, int], ...]  # For each new slot: the slots of the table and of the indices to copy by.
    # For each result of the original: its position here, and the slot of its indices if it is still to be scattered.
    sources: tuple[tuple[int, int | None], ...]
    row_bytes: int  # The bytes that one row takes in the copies and the results.


def launch(call: Call, values: Sequence[Any]) -> Outcome:
    """Do what `dispatch.launch` does, in chunks of batch entries if the call would otherwise store too much."""
    if type(call.domain) is Shuffled:  # Once for all the chunks.
        return reordering.launch_in_order(launch, call, values)
    if call.columns == 1 and call.batch and (found := _launch_as_reduction(call, values)):
        return found
    rewritten = _rewritten(call.program, len(values))
    if rewritten is None:
        return dispatch.launch(call, values)
    plain = rewritten.program
    entry_bytes = call.rows * rewritten.row_bytes + _COPIES_OF_COLUMN_SUMS * call.columns * plain.column_bytes
    budget = _LEAST_HOST_BYTES if call.memory.location == HOST else _LEAST_DEVICE_BYTES
    if (entry_bytes + plain.total_bytes) * math.prod(call.batch) > budget:
        results = zip(result_shapes(call, values), call.program.results, strict=True)
        needed = sum(math.prod(shape) * field.dtype.size for shape, field in results)
        budget = max(budget, 2 * (needed + sum(values[slot].nbytes for slot in call.program.array_slots)))
        budget *= _ROOM_UNDER_A_TOLERANCE if call.policy and call.policy.tolerance else 1
    return _launch_in_chunks(call, values, rewritten, max(1, budget // max(1, entry_bytes + plain.total_bytes)))


def _launch_as_reduction(call: Call, values: Sequence[Any]) -> Outcome | None:
    """Launch a gradient of `dense` as a reduction over its pairs, which stores none. None for any other call."""
    turned = batch_to_rows.as_reduction(
        call, values, lambda count: torch.arange(count, device=values[call.program.array_slots[0]].device)
    )
    if turned is None:
        return None
    found, ran_with = launch(*turned)
    return [each.reshape(shape) for each, shape in zip(found, result_shapes(call, values), strict=True)], ran_with


def result_shapes(call: Call, values: Sequence[Any]) -> list[tuple[int, ...]]:
    """Return the shape of each of the call's results."""
    shapes = call.program.result_shapes(call.batch, call.rows, call.columns)
    return shapes + [tuple(values[scatter.table.attr.slot].shape) for scatter in call.program.scatters]


def gather(array: Tensor, indices: Tensor) -> Tensor:
    """Pick the points (..., M, D) from `array` (..., N, D) at `indices` (..., M). Batch axes broadcast."""
    # Indexing the flattened points keeps the gradient the size of `array`; expanding it to the batch would not.
    chosen, width = _positions(array, indices), array.shape[-1]
    return array.reshape(-1, width).index_select(0, chosen.reshape(-1)).reshape(*chosen.shape, width)


def _positions(array: Tensor, indices: Tensor) -> Tensor:
    """Turn indices within each batch entry into indices of the array's points with its batch axes flattened."""
    *batch, points, _ = array.shape
    if math.prod(batch) == 1 and len(batch) < indices.ndim:
        return indices
    return torch.arange(math.prod(batch), device=array.device).view(*batch, 1) * points + indices


def _is_winner_read(node: Node) -> bool:
    """Whether the node reads the columns that won a top-k, at indices that are an input of the rows.

    A user's lookup never looks like this, because its indices first go through a bounds check.
    """
    return node.op == "gather" and len(node.args) == 3 and node.args[1].op == "input" and node.axes == ROW


@cache
def _rewritten(whole: Program, first_slot: int) -> _Rewritten | None:
    """Rewrite a Program to launch in chunks, with new slots from `first_slot`. Returns None if it runs as it is."""
    if not any(map(_is_winner_read, whole.nodes)) and not any(fold.summed_axes for fold in whole.folds):
        return None
    folds: list[Sink] = [
        replace(fold, summed_axes=(), added_axes=(*fold.added_axes, *(axis - 2 for axis in fold.summed_axes)))
        for fold in whole.folds
    ]
    sources: list[tuple[int, int | None]] = [(number, None) for number in range(len(folds))]
    scatters = [scatter for scatter in whole.scatters if not _is_winner_read(scatter.values[0])]
    first_scatter = len(whole.sinks) - len(scatters)
    for scatter in whole.scatters:
        if scatter in scatters:
            sources.append((first_scatter + scatters.index(scatter), None))
        else:
            ((target, value),) = scatter.additions
            sources.append((len(folds), target.args[1].attr.slot))
            folds.append(Fold(Sum(), (value,)))
    unscattered = program(*folds, *scatters, conditions=whole.conditions)

    reads = list(filter(_is_winner_read, unscattered.nodes))
    copies = {
        node: graph.array_input(slot, node.args[0].attr.storage, node.width, ROW)
        for slot, node in enumerate(reads, first_slot)
    }
    plain = unscattered.with_replaced(copies)
    copied = tuple((node.args[0].attr.slot, node.args[1].attr.slot) for node in reads)
    row_bytes = plain.row_bytes + sum(node.width * node.dtype.size for node in reads)
    return _Rewritten(plain, copied, tuple(sources), row_bytes)


def _launch_in_chunks(call: Call, values: Sequence[Any], rewritten: _Rewritten, most: int) -> Outcome:
    """Launch the call in chunks of at most `most` batch entries, and combine their results."""
    entries = math.prod(call.batch)
    if entries <= most:
        return _launch_whole(call, values, rewritten)
    call, size = ready_for_cutting(call, size_classes(call, values)), max(call.batch)
    axis, count = call.batch.index(size), min(size, -(-entries // most), _MOST_TERMS)
    whole = Region(tuple(map(range, (*call.batch, call.rows, call.columns))), len(call.batch))
    read, totals = set(call.program.array_slots), []
    for number in range(count):
        region = whole.narrowed(axis, size * number // count, size * (number + 1) // count)
        domain = call.ordered_domain and subdomains.within(call.ordered_domain, region).pattern
        own = [
            value[region.entries_of(value.shape[:-2])] if slot in read else value for slot, value in enumerate(values)
        ]
        found, ran_with = _launch_in_chunks(
            call._replace(batch=tuple(map(len, region.batch)), domain=domain), own, rewritten, most
        )
        if not number:
            totals = [part.new_empty(shape) for part, shape in zip(found, result_shapes(call, values), strict=True)]
        for total, part in zip(totals, found, strict=True):
            place = total[region.entries_of(total.shape[:-2])]
            (place.add_ if number and place.shape == total.shape else place.copy_)(part)
        del found, part
    return totals, ran_with


def _launch_whole(call: Call, values: Sequence[Any], rewritten: _Rewritten) -> Outcome:
    """Launch the rewritten Program once, and turn its results into those of the original."""
    copies = [gather(values[table], values[indices][..., 0]) for table, indices in rewritten.copied]
    found, ran_with = dispatch.launch(call._replace(program=rewritten.program), (*values, *copies))
    results = []
    for shape, (position, indices) in zip(result_shapes(call, values), rewritten.sources, strict=True):
        terms = found[position]
        if indices is None:
            results.append(terms if terms.shape == shape else terms.sum_to_size(shape))
        else:
            results.append(_scattered(terms, values[indices][..., 0], shape))
    return results, ran_with


def _scattered(terms: Tensor, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Add the terms into a table of zeros at `indices`. This is the adjoint of `gather`.

    It adds in float64: millions of rows may choose one column, and float32 would lose the later terms.
    """
    dtype = torch.float64 if terms.is_cpu or terms.is_cuda else terms.dtype  # Other devices may lack it.
    table, width = terms.new_zeros(shape, dtype=dtype), shape[-1]
    targets = _positions(table, indices).expand(terms.shape[:-1])
    table.view(-1, width).index_add_(0, targets.reshape(-1), terms.reshape(-1, width).to(dtype))
    return table.to(terms.dtype)
