"""Halves a call until each chunk fits a device's memory. Nothing here runs a kernel on that device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from portalazy._compiler.ir.graph import COLUMN
from portalazy._compiler.transforms.chunking import pair_values_axis, table_reads
from portalazy._runtime.call import Call
from portalazy._runtime.launch.out_of_memory import readable
from portalazy._runtime.partition import subdomains
from portalazy._runtime.partition.chunks import Chunker
from portalazy._runtime.partition.region import Partition, Region
from portalazy.backends.interface import Backend

# Each combination of windows traverses all the pairs again.
_MOST_WINDOWS = 256
# An earlier axis is preferred if it gains this fraction of the best axis's gain, since its chunks are contiguous and
# need no merge.
_GOOD_ENOUGH = 0.75


class Room(NamedTuple):
    """The memory that one chunk may take."""

    largest: int  # The most bytes in one buffer.
    total: int  # The most bytes in all buffers together.

    def excess(self, sizes: Sequence[int]) -> int:
        """By how many bytes buffers of these sizes exceed the room. It is 0 if they fit."""
        return sum(max(0, size - self.largest) for size in sizes) + max(0, sum(sizes) - self.total)


class Fit(NamedTuple):
    """A partition of a call into chunks that fit."""

    chunker: Chunker
    partition: Partition

    @property
    def traffic(self) -> int:
        """Roughly, the bytes that cross the bus."""
        return sum(sum(footprint(self.chunker, region)) for region in self.partition.chunks)

    @property
    def repeats(self) -> int:
        """How many times the chunks traverse each pair, which is once for each combination of windows."""
        return max(1, len({region.windows for region in self.partition.chunks}))


def footprint(chunker: Chunker, region: Region) -> list[int]:
    return chunker.footprint(region, subdomains.size_within(chunker.call.ordered_domain, region))


def cut_to_fit(call: Call, values: Sequence[Any], room: Room, backend: Backend) -> Fit:
    """Partition the call, whose `values` must hold NumPy arrays. Raises MemoryError if one pair does not fit."""
    tables = {read.args[0] for read in table_reads(call.program)}
    # A gradient adds two buffers for each table. Tables of this size then still leave half of the room.
    ample = min(room.largest, room.total // (6 * max(1, len(tables))))
    large = frozenset(table for table in tables if values[table.attr.slot].size * table.dtype.size > ample)
    chunkers = [Chunker(call, values, chosen) for chosen in dict.fromkeys((frozenset(), large))]
    # Tables that would leave the points little room are cut. Windows come last, as they multiply the work.
    for share in (room._replace(total=room.total // 2), room):
        for chunker in chunkers:
            if not share.excess(_one_pair(chunker, chunker.whole)):
                return Fit(chunker, _Halver(chunker, room, backend).cut(chunker.whole))
    chunker = Chunker(call, values, large, has_windows=True)
    return Fit(chunker, _Halver(chunker, room, backend).cut(chunker.whole))


def _one_pair(chunker: Chunker, region: Region) -> list[int]:
    """The footprint of a single pair, with the region's windows."""
    for axis in range(region.rank + 2):
        region = region.narrowed(axis, 0, 1)
    return chunker.footprint(region, int(chunker.call.domain is not None))


class _Halver:
    """Cuts a region in two, again and again, along the axis that saves the most memory."""

    def __init__(self, chunker: Chunker, room: Room, backend: Backend) -> None:
        self._chunker, self._room, self._backend = chunker, room, backend
        rank = chunker.whole.rank
        points = (rank + 1, rank) if pair_values_axis(chunker.call.program) == COLUMN else (rank, rank + 1)
        self._axes = [*range(rank), *points]

    def cut(self, region: Region, repeats: int = 1) -> Partition:
        chunker, room = self._chunker, self._room
        pattern_size = subdomains.size_within(chunker.call.ordered_domain, region)
        if chunker.call.domain is not None and not pattern_size:
            return Partition(region, is_empty=True)
        excess = room.excess(chunker.footprint(region, pattern_size))
        if not excess:
            return Partition(region)
        window = self._window_to_halve(region)
        if window is not None and repeats < _MOST_WINDOWS:
            return Partition(
                region, window, tuple(self.cut(half, 2 * repeats) for half in self._halves(region, window))
            )
        gains = {
            axis: excess - self._excess_alone(region, axis, pattern_size)
            for axis in self._axes
            if len(region.ranges[axis]) > 1
        }
        if not gains or room.excess(_one_pair(chunker, region)):
            raise self._refusal(
                _one_pair(chunker, region) if gains else chunker.footprint(region, pattern_size), window is not None
            )
        axis = next(axis for axis, gain in gains.items() if gain >= _GOOD_ENOUGH * max(gains.values()))
        return Partition(region, axis, tuple(self.cut(half, repeats) for half in self._halves(region, axis)))

    def _window_to_halve(self, region: Region) -> int | None:
        """The axis of a window that must shrink, if a single pair does not fit or leaves room for only tiny chunks."""
        room, axes = (
            self._room,
            [axis for axis in range(region.rank + 2, len(region.ranges)) if len(region.ranges[axis]) > 1],
        )
        if not axes:
            return None
        halved = {axis: _one_pair(self._chunker, self._halves(region, axis)[0]) for axis in axes}
        best = min(axes, key=lambda axis: (room.excess(halved[axis]), sum(halved[axis])))
        now, then = _one_pair(self._chunker, region), halved[best]
        doubles_the_room = room.total - sum(then) > 2 * (room.total - sum(now))
        is_needed = room.excess(then) < room.excess(now) if room.excess(now) else doubles_the_room
        return best if is_needed else None

    def _halves(self, region: Region, axis: int) -> tuple[Region, Region]:
        length = len(region.ranges[axis])
        return region.narrowed(axis, 0, (length + 1) // 2), region.narrowed(axis, (length + 1) // 2, length)

    def _excess_alone(self, region: Region, axis: int, pattern_size: int) -> int:
        """The excess that would remain if the region had only one index along `axis`.

        Halving the axis once would be a poor test: it gains nothing where many points read the same few lines of a
        table.
        """
        domain = self._chunker.call.domain
        is_shared = (
            axis < region.rank and ((1,) * region.rank + (domain.batch if domain else ()))[axis - region.rank] == 1
        )
        pattern_size = pattern_size if is_shared else math.ceil(pattern_size / max(1, len(region.ranges[axis])))
        return self._room.excess(self._chunker.footprint(region.narrowed(axis, 0, 1), pattern_size))

    def _refusal(self, sizes: list[int], has_windows: bool) -> MemoryError:
        what = (
            f"with its tables in {_MOST_WINDOWS} parts, each of which takes a pass over all pairs,"
            if has_windows
            else "with the parameters and the results that go with it,"
        )
        return MemoryError(
            f"This call cannot be cut to fit {self._backend.name}. One pair, {what} needs {readable(sum(sizes))}, and "
            f"its largest array {readable(max(sizes))}; there is room for {readable(self._room.total)}, and for "
            f"{readable(min(self._room))} in one array. Call portalazy.use('cpu'), or make those arrays smaller."
        )
