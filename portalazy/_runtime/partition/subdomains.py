"""The part of a call's domain that lies within a region.

A training loop cuts its pattern in the same way at each step, so the parts are cached for as long as the pattern lives.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

from portalazy._memo import remembered
from portalazy._runtime.partition.region import Region
from portalazy._sparsity import subblocks
from portalazy._sparsity.block_ranges import BlockRanges
from portalazy._sparsity.csr import Edges
from portalazy._sparsity.ragged import Integers

_MOST_COPIES = 4  # The cached parts of a pattern take at most about this many times its size.
_MOST_COUNTS = 2**16


class Part(NamedTuple):
    pattern: BlockRanges | Edges
    numbers: slice | Integers | None = None  # The numbers that its edges have in the whole graph.


def _size_of(pattern: BlockRanges | Edges) -> int:
    return pattern.pairs if isinstance(pattern, Edges) else len(pattern.lows)


def _key(domain: BlockRanges | Edges, region: Region) -> Hashable:
    return *((span.start, span.stop) for span in region.entries_of(domain.batch)), region.rows, region.columns


def _extract(domain: BlockRanges | Edges, region: Region) -> Part:
    if isinstance(domain, Edges):
        return Part(*subblocks.edges_within(domain, region.rows, region.columns))
    return Part(subblocks.intervals_within(domain, region.entries_of(domain.batch), region.rows, region.columns))


def _is_whole(domain: BlockRanges | Edges, region: Region) -> bool:
    sizes = region.entry_count(domain.batch), len(region.rows), len(region.columns)
    return sizes == (math.prod(domain.batch), domain.rows, domain.columns)


def within(domain: BlockRanges | Edges, region: Region) -> Part:
    """The domain's pairs in the region, numbered from the region's corner."""
    if _is_whole(domain, region):
        return Part(domain, slice(0, _size_of(domain)))
    kept: dict[Hashable, Part] = remembered(domain, "parts", dict)
    found = kept.get(key := _key(domain, region))
    if found is None:
        if sum(_size_of(part.pattern) for part in list(kept.values())) > _MOST_COPIES * max(_size_of(domain), 2**10):
            kept.clear()
        found = kept[key] = _extract(domain, region)
    return found


def size_within(domain: BlockRanges | Edges | None, region: Region) -> int:
    """The number of edges or intervals that the domain has in the region. It is 0 if there is no domain."""
    if domain is None or _is_whole(domain, region):
        return _size_of(domain) if domain else 0
    counts: dict[Hashable, int] = remembered(domain, "pattern_size", dict)
    found = counts.get(key := _key(domain, region))
    if found is None:
        if len(counts) > _MOST_COUNTS:
            counts.clear()
        found = counts[key] = _size_of(_extract(domain, region).pattern)
    return found
