"""Combines the results of a call's chunks.

Along an axis that a fold keeps, they lie side by side. Along any other axis, the fold's monoid merges their states.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._compiler.ir.program import Fold
from portalazy._runtime.devices import discovery
from portalazy._runtime.host import HOST_MEMORY
from portalazy._runtime.partition import merge_states
from portalazy._runtime.partition.chunks import Chunk, Chunker, TablePart
from portalazy._runtime.partition.region import Partition, Region

_State = Sequence[NDArray[Any]]
ChunkResults = tuple[Sequence[NDArray[Any]], Sequence[TablePart]]  # A chunk's results, and where its scatters belong.


class Combiner:
    """Hands out the chunks of a partition, and builds the whole call's results from theirs."""

    def __init__(self, chunker: Chunker, partition: Partition) -> None:
        self._chunker, self._partition, self._whole = chunker, partition, chunker.call.program
        self._program = chunker.cutting.program
        if any(each.parts and each.axis > partition.region.rank for each in partition.walk()):
            self._program = merge_states.unfinished(self._program)
        self._results = [
            [np.empty(*field.buffer(_shape(fold, partition.region), fold.channels)) for field in fold.results]
            for fold in self._whole.folds
        ]
        # Many chunks may add to one entry of a lookup table, and float64 keeps the error from growing with them.
        self._tables = [
            np.zeros(
                chunker.values[scatter.table.attr.slot].shape,
                scatter.table.dtype.label if scatter.values[0].attr else "float64",
            )
            for scatter in self._whole.scatters
        ]

    def chunk(self, region: Region) -> Chunk:
        """The region's chunk. Its folds return their states if those still have to be merged."""
        chunk = self._chunker.chunk(region)
        return chunk._replace(call=chunk.call._replace(program=self._program))

    def results(self, run_chunk: Callable[[Region], ChunkResults]) -> list[Any]:
        """The whole call's results. `run_chunk` is called for each chunk of the partition in turn."""
        self._fill(self._partition, run_chunk)
        typed = zip(self._tables, self._whole.scatters, strict=True)
        with np.errstate(over="ignore"):
            tables = [table.astype(scatter.table.dtype.label, copy=False) for table, scatter in typed]
        arrays = [array for results in self._results for array in results] + tables
        return list(map(self._chunker.call.memory.adopt, arrays))

    def _fill(self, partition: Partition, run_chunk: Callable[[Region], ChunkResults]) -> None:
        """Write the results for the partition's region, as soon as no more merging is needed for them."""
        if partition.parts and all(_kept_axis(fold, partition) is not None for fold in self._whole.folds):
            for part in partition.parts:
                self._fill(part, run_chunk)
            return
        states = self._states(partition, run_chunk)
        for number, (fold, as_run) in enumerate(zip(self._whole.folds, self._program.folds, strict=True)):
            if states is None or not as_run.finishes:
                found = _merged(fold, [] if states is None else [states[number]], partition.region)
            else:
                found = states[number]
            for result, array in zip(self._results[number], found, strict=True):
                partition.region.of(result, fold.keeps)[...] = array

    def _states(self, partition: Partition, run_chunk: Callable[[Region], ChunkResults]) -> list[_State] | None:
        """Each fold's state over the partition's region, or None if the region has no pair."""
        if not partition.parts:
            return None if partition.is_empty else self._absorb(partition.region, *run_chunk(partition.region))
        found = [self._states(part, run_chunk) for part in partition.parts]
        if all(states is None for states in found):
            return None
        return [
            _joined(fold, partition, [None if states is None else states[number] for states in found])
            for number, fold in enumerate(self._program.folds)
        ]

    def _absorb(
        self, region: Region, results: Sequence[NDArray[Any]], table_parts: Sequence[TablePart]
    ) -> list[_State]:
        """Add a chunk's scatters to the whole tables, and return its folds' states with global column numbers."""
        rest = iter(results)
        states = [(fold, [next(rest) for _ in fold.results]) for fold in self._program.folds]
        for (number, _), table_part, part in zip(self._chunker.cutting.scatters, table_parts, rest, strict=True):
            view, index = table_part.within(self._tables[number])
            with np.errstate(all="ignore"):
                view[index] += part.reshape(view[index].shape)
        return [merge_states.renumbered(fold, state, region.columns.start) for fold, state in states]


def _shape(fold: Fold, region: Region) -> tuple[int, ...]:
    return fold.leading_shape([len(span) for span in region.batch], len(region.rows), len(region.columns))


def _kept_axis(fold: Fold, partition: Partition) -> int | None:
    """The axis of the fold's results along which the partition is cut, or None if the fold reduces that axis."""
    rank = partition.region.rank
    if partition.axis < rank:
        return partition.axis if fold.keeps_batch else None
    return rank if (fold.keeps, partition.axis - rank) in ((ROW, 0), (COLUMN, 1)) else None


def _merged(fold: Fold, states: Sequence[_State], region: Region) -> _State:
    return merge_states.merged(fold, states, _shape(fold, region), HOST_MEMORY, discovery.backend("cpu"))


def _joined(fold: Fold, partition: Partition, states: Sequence[_State | None]) -> _State:
    """One state from those of the partition's parts, by concatenating or merging them."""
    axis = _kept_axis(fold, partition)
    if axis is None:
        present = [state for state in states if state is not None]
        return present[0] if len(present) == 1 else _merged(fold, present, partition.region)
    parts = zip(states, partition.parts, strict=True)
    filled = [_merged(fold, [], part.region) if state is None else state for state, part in parts]
    return [np.concatenate(arrays, axis) for arrays in zip(*filled, strict=True)]
