"""Joins the lists of pairs that a call's chunks have made."""

from collections.abc import Callable
from typing import Any

import numpy as np

from portalazy._compiler.ir.graph import ROW
from portalazy._runtime.host import HOST_MEMORY
from portalazy._runtime.launch import pair_lists
from portalazy._runtime.partition.chunks import Chunk, Chunker
from portalazy._runtime.partition.combine import ChunkResults, Combiner
from portalazy._runtime.partition.region import Partition, Region
from portalazy._sparsity.ragged import spread, starts_of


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
            own_counts, own_starts, own_listed = run_chunk(region)[0]
            region.of(counts, ROW)[...] += own_counts
            total += len(own_listed)
            pair_lists.check_size(call._replace(memory=HOST_MEMORY), total)
            parts.append((region, own_counts, own_starts, own_listed))

        starts = starts_of(counts.ravel())[:-1].reshape(counts.shape)
        listed, places = np.empty(total, np.int32), starts.copy()
        while parts:
            region, own_counts, own_starts, own_listed = parts.pop(0)
            owners, sources = spread(own_starts.ravel(), (own_starts + own_counts).ravel())
            own_places = region.of(places, ROW)
            first = region.columns.start if call.program.folds[0].counts_columns else 0
            listed[sources + (own_places - own_starts).ravel()[owners]] = own_listed[sources] + first
            own_places += own_counts
        return list(map(call.memory.adopt, (counts, starts, listed)))


def combiner_for(chunker: Chunker, partition: Partition) -> Combiner | ListJoiner:
    return (ListJoiner if chunker.call.program.lists_pairs else Combiner)(chunker, partition)
