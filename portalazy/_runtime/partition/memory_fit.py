"""Cuts a call until each piece fits a device's memory. Nothing here runs a kernel on that device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from portalazy._compiler.ir.graph import COLUMN
from portalazy._compiler.transforms.chunking import reads, stored_by
from portalazy._runtime.call import Call
from portalazy._runtime.launch.out_of_memory import readable
from portalazy._runtime.partition import subdomains
from portalazy._runtime.partition.chunks import Chunker
from portalazy._runtime.partition.region import Partition, Region
from portalazy.backends.interface import Backend

# Each combination of windows goes over all the pairs again.
_MOST_WINDOWS = 256
# An earlier axis is cut if it gains this much of what the best one would: its pieces are contiguous, and need no merge.
_GOOD_ENOUGH = 0.75


class Room(NamedTuple):
    largest: int  # For one buffer,
    total: int  # and for all.

    def excess(self, sizes: Sequence[int]) -> int:
        return sum(max(0, size - self.largest) for size in sizes) + max(0, sum(sizes) - self.total)


class Fit(NamedTuple):
    cutter: Chunker
    cut: Partition

    @property
    def traffic(self) -> int:
        """Roughly, the bytes that cross the bus."""
        return sum(sum(footprint(self.cutter, box)) for box in self.cut.pieces)

    @property
    def repeats(self) -> int:
        """The times that the pieces go over each pair."""
        return max(1, len({box.windows for box in self.cut.pieces}))


def footprint(cutter: Chunker, box: Region) -> list[int]:
    return cutter.footprint(box, subdomains.links(cutter.call.domain, box))


def fitted(call: Call, values: Sequence[Any], room: Room, backend: Backend) -> Fit:
    """`values` has NumPy arrays. Raises MemoryError if a single pair does not fit."""
    tables = {read.args[0] for read in reads(call.program)}
    ample = min(room.largest, room.total // (6 * max(1, len(tables))))  # With a gradient's two, they leave half.
    large = frozenset(table for table in tables if values[table.attr.slot].size * table.dtype.size > ample)
    cutters = [Chunker(call, values, chosen) for chosen in dict.fromkeys((frozenset(), large))]
    # Tables that would leave the points little room are cut. Windows come last, as they multiply the work.
    for share in (room._replace(total=room.total // 2), room):
        for cutter in cutters:
            if not share.excess(_least(cutter, cutter.whole)):
                return Fit(cutter, _Halver(cutter, room, backend).cut(cutter.whole))
    cutter = Chunker(call, values, large, has_windows=True)
    return Fit(cutter, _Halver(cutter, room, backend).cut(cutter.whole))


def _least(cutter: Chunker, box: Region) -> list[int]:
    """The footprint of one pair, with the box's windows."""
    for axis in range(box.rank + 2):
        box = box.narrowed(axis, 0, 1)
    return cutter.footprint(box, int(cutter.call.domain is not None))


class _Halver:
    def __init__(self, cutter: Chunker, room: Room, backend: Backend) -> None:
        self._cutter, self._room, self._backend = cutter, room, backend
        rank = cutter.whole.rank
        points = (rank + 1, rank) if stored_by(cutter.call.program) == COLUMN else (rank, rank + 1)
        self._axes = [*range(rank), *points]

    def cut(self, box: Region, repeats: int = 1) -> Partition:
        cutter, room = self._cutter, self._room
        links = subdomains.links(cutter.call.domain, box)
        if cutter.call.domain is not None and not links:
            return Partition(box, is_empty=True)
        excess = room.excess(cutter.footprint(box, links))
        if not excess:
            return Partition(box)
        window = self._window(box)
        if window is not None and repeats < _MOST_WINDOWS:
            return Partition(box, window, tuple(self.cut(half, 2 * repeats) for half in self._halves(box, window)))
        gains = {axis: excess - self._excess_alone(box, axis, links) for axis in self._axes if len(box.runs[axis]) > 1}
        if not gains or room.excess(_least(cutter, box)):
            raise self._refusal(_least(cutter, box) if gains else cutter.footprint(box, links), window is not None)
        axis = next(axis for axis, gain in gains.items() if gain >= _GOOD_ENOUGH * max(gains.values()))
        return Partition(box, axis, tuple(self.cut(half, repeats) for half in self._halves(box, axis)))

    def _window(self, box: Region) -> int | None:
        """One to halve: because a single pair does not fit, or has so little room that the pieces would be tiny."""
        room, axes = self._room, [axis for axis in range(box.rank + 2, len(box.runs)) if len(box.runs[axis]) > 1]
        if not axes:
            return None
        halved = {axis: _least(self._cutter, self._halves(box, axis)[0]) for axis in axes}
        best = min(axes, key=lambda axis: (room.excess(halved[axis]), sum(halved[axis])))
        now, then = _least(self._cutter, box), halved[best]
        doubles_the_room = room.total - sum(then) > 2 * (room.total - sum(now))
        is_needed = room.excess(then) < room.excess(now) if room.excess(now) else doubles_the_room
        return best if is_needed else None

    def _halves(self, box: Region, axis: int) -> tuple[Region, Region]:
        length = len(box.runs[axis])
        return box.narrowed(axis, 0, (length + 1) // 2), box.narrowed(axis, (length + 1) // 2, length)

    def _excess_alone(self, box: Region, axis: int, links: int) -> int:
        """With one point of the axis. Halving it once may show no gain, where many points read few lines of a table."""
        domain = self._cutter.call.domain
        is_shared = axis < box.rank and ((1,) * box.rank + (domain.batch if domain else ()))[axis - box.rank] == 1
        links = links if is_shared else math.ceil(links / max(1, len(box.runs[axis])))
        return self._room.excess(self._cutter.footprint(box.narrowed(axis, 0, 1), links))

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
