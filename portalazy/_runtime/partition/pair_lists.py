"""Joins the lists of pairs that a call's chunks have made."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler.ir.graph import ROW
from portalazy._runtime.host import HOST_MEMORY
from portalazy._runtime.launch import pair_lists
from portalazy._runtime.partition.chunks import Chunk, Chunker
from portalazy._runtime.partition.combine import ChunkResults, Combiner
from portalazy._runtime.partition.region import Partition, Region
from portalazy._sparsity.ragged import Integers, spread, starts_of


class _Part(NamedTuple):
    """A chunk's region and its results."""

    region: Region
    counts: Integers
    starts: Integers
    listed: Integers


class ListJoiner:
    """A `Combiner` for a Program whose sink is a `PairList`. Each chunk has counted and filled by itself."""

    def __init__(self, chunker: Chunker, partition: Partition) -> None:
        self._chunker, self._partition = chunker, partition

    def chunk(self, region: Region) -> Chunk:
        return self._chunker.chunk(region)

    def results(self, run_chunk: Callable[[Region], ChunkResults]) -> list[Any]:
        call, parts, total = self._chunker.call, [], 0
        counts = np.zeros((*call.batch, call.rows, 1), np.int64)
        for region in self._partition.chunks:
            parts.append(part := _Part(region, *run_chunk(region)[0]))
            region.of(counts, ROW)[...] += part.counts
            total += len(part.listed)
            pair_lists.check_size(call._replace(memory=HOST_MEMORY), total)
        shares_rows = any(each.parts and each.axis > each.region.rank for each in self._partition.walk())
        listed = np.empty(total, np.int32)
        starts = (self._interleave if shares_rows else self._concatenate)(parts, counts, listed)
        return list(map(call.memory.adopt, (counts, starts, listed)))

    def _concatenate(self, parts: list[_Part], counts: Integers, listed: Integers) -> Integers:
        """Fill `listed` from chunks that have whole rows, and return where each row's list starts."""
        starts, first = np.zeros_like(counts), 0
        for part in parts:
            part.region.of(starts, ROW)[...] = part.starts + first
            listed[first : first + len(part.listed)] = part.listed
            first += len(part.listed)
        return starts

    def _interleave(self, parts: list[_Part], counts: Integers, listed: Integers) -> Integers:
        """The same for chunks that may each have a piece of one row."""
        starts = starts_of(counts.ravel())[:-1].reshape(counts.shape)
        ends, counts_columns = starts.copy(), self._chunker.call.program.folds[0].counts_columns
        for part in parts:
            owners, sources = spread(part.starts.ravel(), (part.starts + part.counts).ravel())
            own_ends, first_column = part.region.of(ends, ROW), part.region.columns.start if counts_columns else 0
            listed[sources + (own_ends - part.starts).ravel()[owners]] = part.listed[sources] + first_column
            own_ends += part.counts
        return starts


def combiner_for(chunker: Chunker, partition: Partition) -> Combiner | ListJoiner:
    return (ListJoiner if chunker.call.program.lists_pairs else Combiner)(chunker, partition)
