"""Merges the fold states of calls over different pairs, with the kernel that merges the splits of one call."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN
from portalazy._compiler.ir.histogram import Histogram
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.signature import Values
from portalazy._runtime.call import Call, Memory
from portalazy._runtime.devices import discovery
from portalazy._runtime.devices.device_set import Device
from portalazy._runtime.host import HOST_MEMORY
from portalazy._runtime.launch.kernel_cache import Executable, executable
from portalazy._runtime.launch.launch_plan import merge_cost, merge_sizes
from portalazy._runtime.launch.runner import launch_by_item
from portalazy._runtime.launch.specialise import prepare
from portalazy.backends.interface import Backend


@cache
def unfinished(whole: Program) -> Program:
    """The Program that returns its folds' states in place of their results. It is `whole` if those are the same."""
    sinks = (_unfinished(sink) if isinstance(sink, Fold) else sink for sink in whole.sinks)
    return program(*sinks, conditions=whole.conditions)


def _unfinished(fold: Fold) -> Fold:
    return fold if fold.results == fold.state else replace(fold, finishes=False)


def renumbered(fold: Fold, state: Sequence[Any], first_column: int) -> list[Any]:
    """Add `first_column` to the column numbers in a state. An empty entry stays at -1."""
    if not (fold.counts_columns and first_column):
        return list(state)
    named = zip(fold.state, state, strict=True)
    return [array + (array >= 0) * first_column if field.name == "column" else array for field, array in named]


def merged(
    fold: Fold, states: Sequence[Sequence[Any]], shape: tuple[int, ...], memory: Memory, device: Device
) -> list[Any]:
    """Merge states of the `shape` (*batch, points), in any order, into `fold.results`. No states give the identity.

    `device` made the states. It also merges them if they lie in its memory. Otherwise cpu does, since the device may be
    small, or may be several.
    """
    if isinstance(device, Backend) and device.name == memory.location.name:
        backend = device
    else:
        backend = discovery.backend("cpu")
    compiled = _compiled(_merge_program(fold), backend)
    lowered, rows = compiled.generated.lowered, math.prod(shape)
    with memory.queue(backend) as queue:
        parts = [
            queue.read(memory.join([state[number].reshape(-1) for state in states])) if states else queue.scratch(0)
            for number in range(len(fold.state))
        ]
        results = [queue.allocate(*field.buffer(shape, fold.channels)) for field in fold.results]
        sizes = merge_sizes(1, rows, fold.channels, len(states))
        given: Values = {"size": sizes, "state": parts, "result": results}
        launch_by_item(queue, compiled, lowered.output_groups[0][1], given, merge_cost(fold, len(states)))
        return list(map(queue.fetch, results))


@cache
def _merge_program(fold: Fold) -> Program:
    """A minimal Program with the same merge kernel as the fold.

    That kernel knows nothing of the formula and takes the number of channels as an argument, so one serves many folds.
    """
    if isinstance(fold.monoid, Histogram):
        fold = Fold(Sum(), fold.values[:1])
    values = (
        graph.array_input(slot, value.dtype.label, max(1, value.width // fold.channels), COLUMN)
        for slot, value in enumerate(fold.values)
    )
    return program(Fold(fold.monoid, tuple(values), finishes=fold.finishes))


def _compiled(merging: Program, backend: Backend) -> Executable:
    values = [np.empty((0, leaf.width), leaf.attr.storage) for leaf in merging.inputs]
    return executable(merging, prepare(Call(merging, (), 0, 0, HOST_MEMORY, backend), values).known, backend)
