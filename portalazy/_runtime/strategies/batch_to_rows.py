"""Runs `dense` and its derivatives as ordinary loops over pairs: see `_compiler/transforms/batch_to_rows.py`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from portalazy._compiler.ir.graph import PAIR
from portalazy._compiler.transforms.batch_to_rows import batch_to_rows
from portalazy._runtime.call import Call, Number
from portalazy._runtime.launch.specialise import Prepared
from portalazy._runtime.partition.strategy import Description, Launched, RunPart

_LEAST_ROWS = 16  # Fewer would leave most lanes of a vector of rows empty.


class StorePairs(NamedTuple):
    """The strategy that computes a value for each pair, in a kernel that has the register tiles of a reduction."""

    call: Call
    values: Sequence[Any]

    def run(self, run_part: RunPart) -> Launched:
        (pairs,), device = run_part(self.call, self.values)
        return [pairs.reshape((*self.call.batch, self.call.rows, self.call.columns, pairs.shape[-1]))], device

    def describe(self) -> Description:
        return Description("shortcut", "the last batch axis becomes the rows", self.call, self.values)


def choose(call: Call, values: Sequence[Any], prepared: Prepared) -> StorePairs | None:
    """The strategy for a call that only stores pairs. A GPU does without it, since its stores are in order already."""
    backend = prepared.backend
    if backend.limits.is_gpu or backend.overrides.shortcuts is False or len(call.program.sinks) > 1:
        return None
    turned = _turned(call._replace(device=backend), values, None)
    return StorePairs(*turned) if turned and [fold.keeps for fold in turned[0].program.folds] == [PAIR] else None


def as_reduction(call: Call, values: Sequence[Any], arange: Callable[[int], Any]) -> tuple[Call, list[Any]] | None:
    """The ordinary reduction that a gradient of `dense` amounts to, with its values, or None for any other call.

    Its results differ from the call's only in shape. `arange` makes the integers below a number, in the call's memory.
    """
    turned = _turned(call, values, arange)
    return turned if turned and all(fold.keeps != PAIR for fold in turned[0].program.folds) else None


def _turned(call: Call, values: Sequence[Any], arange: Callable[[int], Any] | None) -> tuple[Call, list[Any]] | None:
    """The rewritten call and its values. Without `arange`, there is none if an input has a value for each pair."""
    if call.columns != 1 or call.domain is not None or not call.batch or call.batch[-1] < _LEAST_ROWS or call.rows < 2:
        return None
    if 0 in call.batch:
        return None
    rows, columns, slot = call.batch[-1], call.rows, len(values)
    with_axis = {number: values[number] for number in call.program.array_slots if values[number].ndim > 2}
    # An expanded array is read once, unless it is a table whose gradient must have every batch entry.
    scattered = {scatter.table.attr.slot for scatter in call.program.scatters}
    batched = frozenset(
        number
        for number, array in with_axis.items()
        if array.shape[-3] > 1 and (call.memory.strides(array)[-3] or number in scattered)
    )
    program = batch_to_rows(call.program, batched, slot)
    if program is None:
        return None
    moved = list(values)
    if slot in program.array_slots:
        if arange is None:
            return None
        moved += [arange(rows)[:, None], arange(columns)[:, None], Number(rows), Number(columns)]
    for number, array in with_axis.items():
        *batch, entries, points, width = array.shape
        moved[number] = array.reshape((*batch, entries * points, width)) if number in batched else array[..., 0, :, :]
    return call._replace(program=program, batch=call.batch[:-1], rows=rows, columns=columns), moved
