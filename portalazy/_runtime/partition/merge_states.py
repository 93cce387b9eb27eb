"""Joins the states that calls over different pairs have left, with the kernel that joins one call's splits."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.signature import Values
from portalazy._runtime.call import Call, Memory
from portalazy._runtime.devices import discovery
from portalazy._runtime.host import HOST_MEMORY
from portalazy._runtime.launch.kernel_cache import Executable, executable
from portalazy._runtime.launch.launch_plan import merge_cost, merge_sizes
from portalazy._runtime.launch.runner import launch_by_item
from portalazy._runtime.launch.specialise import prepare
from portalazy.backends.interface import Backend


@cache
def unfinished(whole: Program) -> Program:
    """The Program whose results are its folds' states. It is `whole` itself where those are the same."""
    sinks = (_unfinished(sink) if isinstance(sink, Fold) else sink for sink in whole.sinks)
    return program(*sinks, conditions=whole.conditions)


def _unfinished(fold: Fold) -> Fold:
    return fold if fold.results == fold.state else replace(fold, finishes=False)


def renumbered(fold: Fold, state: Sequence[Any], first_column: int) -> list[Any]:
    """The state of a call whose column 0 is the whole's `first_column`. An empty slot stays at -1."""
    if not (fold.counts_columns and first_column):
        return list(state)
    named = zip(fold.state, state, strict=True)
    return [array + (array >= 0) * first_column if field.name == "column" else array for field, array in named]


def merged(
    fold: Fold, states: Sequence[Sequence[Any]], shape: tuple[int, ...], memory: Memory, backend: Backend
) -> list[Any]:
    """`fold.results` from states of the `shape` (*batch, points), in any order. With none, this is the identity.

    `backend` made the states. It merges them only if they lie in its memory: it may be small, or several devices.
    """
    backend = backend if backend.name == memory.location.name else discovery.backend("cpu")
    compiled = _compiled(_stand_in(fold), backend)
    lowered, rows = compiled.generated.lowered, math.prod(shape)
    with memory.queue(backend) as queue:
        parts = [
            queue.read(memory.join([state[number].reshape(-1) for state in states])) if states else queue.scratch(0)
            for number in range(len(fold.state))
        ]
        results = [queue.allocate((*shape, field.slots * fold.channels), field.dtype.label) for field in fold.results]
        sizes = merge_sizes(1, rows, fold.channels, len(states))
        given: Values = {"size": sizes, "state": parts, "result": results}
        launch_by_item(queue, compiled, lowered.output_groups[0][1], given, merge_cost(fold, len(states)))
        return list(map(queue.fetch, results))


@cache
def _stand_in(fold: Fold) -> Program:
    """A merge knows nothing of the formula and takes the channels as an argument, so that one serves many folds."""
    values = (
        graph.array_input(slot, value.dtype.label, max(1, value.width // fold.channels), COLUMN)
        for slot, value in enumerate(fold.values)
    )
    return program(Fold(fold.monoid, tuple(values), finishes=fold.finishes))


def _compiled(stand_in: Program, backend: Backend) -> Executable:
    values = [np.empty((0, leaf.width), leaf.attr.storage) for leaf in stand_in.inputs]
    return executable(stand_in, prepare(Call(stand_in, (), 0, 0, HOST_MEMORY, backend), values).known, backend)
