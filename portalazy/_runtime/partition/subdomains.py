"""A domain's part within a box. A loop cuts its pattern alike at each step, so parts are kept while it lives."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from portalazy._runtime.launch.domain_tables import remembered
from portalazy._runtime.partition.region import Region
from portalazy._sparsity import subblocks
from portalazy._sparsity.block_ranges import BlockRanges
from portalazy._sparsity.csr import Edges
from portalazy._sparsity.ragged import Integers

_MOST_COPIES = 4  # Of a pattern, in all of its parts that are kept.
_MOST_COUNTS = 2**16


class Part(NamedTuple):
    pattern: BlockRanges | Edges
    numbers: slice | Integers | None = None  # Those that its edges have in the whole.


def _links(pattern: BlockRanges | Edges) -> int:
    return pattern.pairs if isinstance(pattern, Edges) else len(pattern.lows)


def _key(domain: BlockRanges | Edges, box: Region) -> Hashable:
    return *((run.start, run.stop) for run in box.entries_of(domain.batch)), box.rows, box.columns


def _made(domain: BlockRanges | Edges, box: Region) -> Part:
    if isinstance(domain, Edges):
        return Part(*subblocks.edges_within(domain, box.rows, box.columns))
    return Part(subblocks.intervals_within(domain, box.entries_of(domain.batch), box.rows, box.columns))


def _is_whole(domain: BlockRanges | Edges, box: Region) -> bool:
    sizes = box.entry_count(domain.batch), len(box.rows), len(box.columns)
    return sizes == (math.prod(domain.batch), domain.rows, domain.columns)


def within(domain: BlockRanges | Edges, box: Region) -> Part:
    if _is_whole(domain, box):
        return Part(domain, slice(0, _links(domain)))
    kept: dict[Hashable, Part] = remembered(domain, "parts", dict)
    found = kept.get(key := _key(domain, box))
    if found is None:
        if sum(_links(part.pattern) for part in list(kept.values())) > _MOST_COPIES * max(_links(domain), 2**10):
            kept.clear()
        found = kept[key] = _made(domain, box)
    return found


def links(domain: BlockRanges | Edges | None, box: Region) -> int:
    """The edges or intervals in the box."""
    if domain is None or _is_whole(domain, box):
        return _links(domain) if domain else 0
    counts: dict[Hashable, int] = remembered(domain, "links", dict)
    found = counts.get(key := _key(domain, box))
    if found is None:
        if len(counts) > _MOST_COUNTS:
            counts.clear()
        found = counts[key] = _links(_made(domain, box).pattern)
    return found
