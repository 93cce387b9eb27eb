"""Launches the Programs of gradients, whose kernels would store far more than the gradients hold.

A kernel gives a result for every batch entry, also where the batch shares the input. And for a selection's gradient it
reads a copy of each row's winning columns. So such a call runs a few batch entries at a time, and its results are added
up as they come. This happens below autograd, so derivatives of every order take as little memory.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.program import Fold, Program, Sink, program
from portalazy._runtime.call import Call
from portalazy._runtime.devices.location import HOST
from portalazy._runtime.launch.specialise import ready_for_cutting, size_classes
from portalazy._runtime.partition import subdomains
from portalazy._runtime.partition.region import Region
from portalazy._runtime.partition.strategy import Launched
from portalazy._runtime.strategies import dispatch

# What a launch may always store. A GPU needs more work than a CPU to be busy.
_LEAST_HOST_BYTES, _LEAST_DEVICE_BYTES = 2**23, 2**27
_COPIES_OF_COLUMN_SUMS = 3  # A CPU keeps a partial sum and its rounding error beside the result.
_MOST_TERMS = 32  # In one running sum, which bounds its rounding error.


class _Lowered(NamedTuple):
    """A Program with a result for every batch entry, whose chosen columns have been copied into arrays of rows."""

    program: Program
    copied: tuple[tuple[int, int], ...]  # For each new slot, those of the table and of the indices.
    # For each result of the original: its position here, and the slot of its indices if it is still to be scattered.
    sources: tuple[tuple[int, int | None], ...]
    row_bytes: int  # Of the copies and the results.


def launch(call: Call, values: Sequence[Any]) -> Launched:
    """As `dispatch.launch`, for tensors."""
    lowered = _lowered(call.program, len(values))
    if lowered is None:
        return dispatch.launch(call, values)
    plain = lowered.program
    entry = call.rows * lowered.row_bytes + _COPIES_OF_COLUMN_SUMS * call.columns * plain.column_bytes
    room = _LEAST_HOST_BYTES if call.memory.location == HOST else _LEAST_DEVICE_BYTES
    if (entry + plain.total_bytes) * math.prod(call.batch) > room:
        results = zip(result_shapes(call, values), call.program.results, strict=True)
        needed = sum(math.prod(shape) * field.dtype.size for shape, field in results)
        room = max(room, 2 * (needed + sum(values[slot].nbytes for slot in call.program.array_slots)))
    return _in_parts(call, values, lowered, max(1, room // max(1, entry + plain.total_bytes)))


def result_shapes(call: Call, values: Sequence[Any]) -> list[tuple[int, ...]]:
    shapes: list[tuple[int, ...]] = []
    for fold in call.program.folds:
        axes = enumerate(call.batch, -len(call.batch))
        batch = [size if fold.keeps_batch and axis not in fold.summed_axes else 1 for axis, size in axes]
        points = {ROW: call.rows, COLUMN: call.columns}.get(fold.keeps, 1)
        shapes += [(*batch, points, field.slots * fold.channels) for field in fold.results]
    return shapes + [tuple(values[scatter.table.attr.slot].shape) for scatter in call.program.scatters]


def gather(array: Tensor, indices: Tensor) -> Tensor:
    """From (..., N, D) and (..., M), with broadcast batches, the points (..., M, D)."""
    # Indexing the flattened points keeps the gradient the size of `array`; expanding it to the batch would not.
    chosen, width = _positions(array, indices), array.shape[-1]
    return array.reshape(-1, width).index_select(0, chosen.reshape(-1)).reshape(*chosen.shape, width)


def _positions(array: Tensor, indices: Tensor) -> Tensor:
    *batch, points, _ = array.shape
    if math.prod(batch) == 1 and len(batch) < indices.ndim:
        return indices
    return torch.arange(math.prod(batch), device=array.device).view(*batch, 1) * points + indices


def _is_chosen_column(node: Node) -> bool:
    """A read at indices that are an input of the rows. Those that users write go through a check."""
    return node.op == "gather" and len(node.args) == 3 and node.args[1].op == "input" and node.axes == ROW


@cache
def _lowered(whole: Program, first_slot: int) -> _Lowered | None:
    """None if the Program runs as it is."""
    if not any(map(_is_chosen_column, whole.nodes)) and not any(fold.summed_axes for fold in whole.folds):
        return None
    folds: list[Sink] = [replace(fold, summed_axes=()) for fold in whole.folds]
    sources: list[tuple[int, int | None]] = [(number, None) for number in range(len(folds))]
    scatters = [scatter for scatter in whole.scatters if not _is_chosen_column(scatter.values[0])]
    first_scatter = len(whole.sinks) - len(scatters)
    for scatter in whole.scatters:
        if scatter in scatters:
            sources.append((first_scatter + scatters.index(scatter), None))
        else:
            ((target, value),) = scatter.additions
            sources.append((len(folds), target.args[1].attr.slot))
            folds.append(Fold(Sum(), (value,)))
    unscattered = program(*folds, *scatters, conditions=whole.conditions)

    reads = list(filter(_is_chosen_column, unscattered.nodes))
    copies = {
        node: graph.array_input(slot, node.args[0].attr.storage, node.width, ROW)
        for slot, node in enumerate(reads, first_slot)
    }
    plain = unscattered.with_replaced(copies)
    copied = tuple((node.args[0].attr.slot, node.args[1].attr.slot) for node in reads)
    row_bytes = plain.row_bytes + sum(node.width * node.dtype.size for node in reads)
    return _Lowered(plain, copied, tuple(sources), row_bytes)


def _in_parts(call: Call, values: Sequence[Any], lowered: _Lowered, most: int) -> Launched:
    """In launches of at most this many batch entries."""
    entries = math.prod(call.batch)
    if entries <= most:
        return _at_once(call, values, lowered)
    call, size = ready_for_cutting(call, size_classes(call, values)), max(call.batch)
    axis, count = call.batch.index(size), min(size, -(-entries // most), _MOST_TERMS)
    whole = Region(tuple(map(range, (*call.batch, call.rows, call.columns))), len(call.batch))
    read, totals = set(call.program.array_slots), []
    for number in range(count):
        region = whole.narrowed(axis, size * number // count, size * (number + 1) // count)
        domain = call.domain and subdomains.within(call.domain, region).pattern
        own = [
            value[region.entries_of(value.shape[:-2])] if slot in read else value for slot, value in enumerate(values)
        ]
        found, backend = _in_parts(
            call._replace(batch=tuple(map(len, region.batch)), domain=domain), own, lowered, most
        )
        if not number:
            totals = [part.new_empty(shape) for part, shape in zip(found, result_shapes(call, values), strict=True)]
        for total, part in zip(totals, found, strict=True):
            place = total[region.entries_of(total.shape[:-2])]
            (place.add_ if number and place.shape == total.shape else place.copy_)(part)
        del found, part
    return totals, backend


def _at_once(call: Call, values: Sequence[Any], lowered: _Lowered) -> Launched:
    copies = [gather(values[table], values[indices][..., 0]) for table, indices in lowered.copied]
    found, backend = dispatch.launch(call._replace(program=lowered.program), (*values, *copies))
    results = []
    for shape, (position, indices) in zip(result_shapes(call, values), lowered.sources, strict=True):
        terms = found[position]
        if indices is None:
            results.append(terms if terms.shape == shape else terms.sum_to_size(shape))
        else:
            results.append(_scattered(terms, values[indices][..., 0], shape))
    return results, backend


def _scattered(terms: Tensor, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The adjoint of `gather`. Millions of rows may choose one column, and float32 would lose the later ones."""
    dtype = torch.float64 if terms.is_cpu or terms.is_cuda else terms.dtype  # Other devices may lack it.
    table, width = terms.new_zeros(shape, dtype=dtype), shape[-1]
    targets = _positions(table, indices).expand(terms.shape[:-1])
    table.view(-1, width).index_add_(0, targets.reshape(-1), terms.reshape(-1, width).to(dtype))
    return table.to(terms.dtype)
