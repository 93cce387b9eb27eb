"""Puts the results of a call's pieces together. Along an axis that a fold keeps they lie side by side, and along any
other its monoid merges them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._compiler.ir.program import Fold
from portalazy._runtime.devices import discovery
from portalazy._runtime.host import HOST_MEMORY
from portalazy._runtime.partition import merge_states
from portalazy._runtime.partition.chunks import Chunk, Chunker, Place
from portalazy._runtime.partition.region import Partition, Region

_State = Sequence[NDArray[Any]]
Outcome = tuple[Sequence[NDArray[Any]], Sequence[Place]]  # A piece's results, and the places of its scatters.


class Assembly:
    def __init__(self, cutter: Chunker, cut: Partition) -> None:
        self._cutter, self._cut, self._whole = cutter, cut, cutter.call.program
        self._program = cutter.cutting.program
        if any(each.parts and each.axis > cut.box.rank for each in cut.walk()):
            self._program = merge_states.unfinished(self._program)
        self._results = [
            [
                np.empty((*_shape(fold, cut.box), field.slots * fold.channels), field.dtype.label)
                for field in fold.results
            ]
            for fold in self._whole.folds
        ]
        # Many pieces may add to one entry of a lookup table, and its error must not grow with their number.
        self._tables = [
            np.zeros(
                cutter.values[scatter.table.attr.slot].shape,
                scatter.table.dtype.label if scatter.values[0].attr else "float64",
            )
            for scatter in self._whole.scatters
        ]

    def piece(self, box: Region) -> Chunk:
        piece = self._cutter.piece(box)
        return piece._replace(call=piece.call._replace(program=self._program))

    def results(self, outcome: Callable[[Region], Outcome]) -> list[Any]:
        """Those of the whole call. `outcome` is asked for each of the cut's pieces in turn."""
        self._fill(self._cut, outcome)
        typed = zip(self._tables, self._whole.scatters, strict=True)
        with np.errstate(over="ignore"):
            tables = [table.astype(scatter.table.dtype.label, copy=False) for table, scatter in typed]
        arrays = [array for results in self._results for array in results] + tables
        return list(map(self._cutter.call.memory.adopt, arrays))

    def _fill(self, cut: Partition, outcome: Callable[[Region], Outcome]) -> None:
        if cut.parts and all(_kept_axis(fold, cut) is not None for fold in self._whole.folds):
            for part in cut.parts:
                self._fill(part, outcome)
            return
        states = self._states(cut, outcome)
        for number, (fold, run) in enumerate(zip(self._whole.folds, self._program.folds, strict=True)):
            if states is None or not run.finishes:
                found = _merged(fold, [] if states is None else [states[number]], cut.box)
            else:
                found = states[number]
            for result, array in zip(self._results[number], found, strict=True):
                cut.box.of(result, fold.keeps)[...] = array

    def _states(self, cut: Partition, outcome: Callable[[Region], Outcome]) -> list[_State] | None:
        """One for each fold, or None where there is no pair."""
        if not cut.parts:
            return None if cut.is_empty else self._taken_in(cut.box, *outcome(cut.box))
        found = [self._states(part, outcome) for part in cut.parts]
        if all(states is None for states in found):
            return None
        return [
            _joined(fold, cut, [None if states is None else states[number] for states in found])
            for number, fold in enumerate(self._program.folds)
        ]

    def _taken_in(self, box: Region, results: Sequence[NDArray[Any]], places: Sequence[Place]) -> list[_State]:
        rest = iter(results)
        states = [(fold, [next(rest) for _ in fold.results]) for fold in self._program.folds]
        for (number, _), place, part in zip(self._cutter.cutting.scatters, places, rest, strict=True):
            view, index = place.within(self._tables[number])
            with np.errstate(all="ignore"):
                view[index] += part.reshape(view[index].shape)
        return [merge_states.renumbered(fold, state, box.columns.start) for fold, state in states]


def _shape(fold: Fold, box: Region) -> tuple[int, ...]:
    return *(len(run) if fold.keeps_batch else 1 for run in box.batch), box.points(fold.keeps)


def _kept_axis(fold: Fold, cut: Partition) -> int | None:
    """The axis of the fold's results that the cut goes along, if it keeps that."""
    rank = cut.box.rank
    if cut.axis < rank:
        return cut.axis if fold.keeps_batch else None
    return rank if (fold.keeps, cut.axis - rank) in ((ROW, 0), (COLUMN, 1)) else None


def _merged(fold: Fold, states: Sequence[_State], box: Region) -> _State:
    return merge_states.merged(fold, states, _shape(fold, box), HOST_MEMORY, discovery.backend("cpu"))


def _joined(fold: Fold, cut: Partition, states: Sequence[_State | None]) -> _State:
    axis = _kept_axis(fold, cut)
    if axis is None:
        present = [state for state in states if state is not None]
        return present[0] if len(present) == 1 else _merged(fold, present, cut.box)
    parts = zip(states, cut.parts, strict=True)
    filled = [_merged(fold, [], part.box) if state is None else state for state, part in parts]
    return [np.concatenate(arrays, axis) for arrays in zip(*filled, strict=True)]
