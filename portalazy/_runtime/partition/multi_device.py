"""Runs a call on several devices at once. Each takes a range along one axis, in a thread of its own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._compiler.transforms.chunking import pair_values_axis
from portalazy._memo import remembered
from portalazy._progress import Progress, Stopped
from portalazy._runtime.call import Call
from portalazy._runtime.devices import automatic, discovery
from portalazy._runtime.devices.device_set import DeviceSet
from portalazy._runtime.devices.location import HOST
from portalazy._runtime.launch.specialise import Prepared, ready_for_cutting
from portalazy._runtime.partition import out_of_core
from portalazy._runtime.partition.chunks import Chunk, Chunker
from portalazy._runtime.partition.combine import ChunkResults
from portalazy._runtime.partition.load_balance import Speeds
from portalazy._runtime.partition.pair_lists import combiner_for
from portalazy._runtime.partition.region import Partition, Region
from portalazy._runtime.partition.strategy import Description, Launched, Redirect, RunPart, Strategy
from portalazy._sparsity.subblocks import pairs_before
from portalazy.backends.cpu import threads
from portalazy.backends.interface import Backend

_T = TypeVar("_T")
_ROWS, _COLUMNS = -2, -1
_ENOUGH_ENTRIES, _ENOUGH_ROWS = 64, 1024  # For each device. A shorter axis is shared only if it is the longest.
# A trial starts with this much work, and grows until it takes this long or is this fraction of the call.
_TRIAL_WORK, _TRIAL_SECONDS, _LARGEST_TRIAL = 2e7, 0.005, 1 / 16
_FEWEST_TRIAL_POINTS = 64


class Shared(NamedTuple):
    """The strategy that gives each device one chunk. The shares are settled when it runs, as that may need timing."""

    call: Call
    values: Sequence[Any]
    prepared: Prepared
    devices: DeviceSet
    axis: int  # Counted as `DeviceSet.axis` is.

    def run(self, run_part: RunPart) -> Launched:
        call, values, prepared, devices, axis = self
        if call.memory.is_capturing():
            raise RuntimeError(
                f"A CUDA graph cannot record a call on {devices.name}. Name one device while it is captured."
            )
        chunker = Chunker(call, out_of_core.on_host(call, values, prepared))
        shared = SharedAxis(chunker.whole, call, axis)
        shares, speeds = self._preset_shares(), None
        if shares is None:
            speeds = self._speeds()
            _time_trials(chunker, shared, devices, speeds, prepared.work, run_part)
            shares = speeds.shares()

        regions = {number: each for number, each in enumerate(shared.divided(shares)) if each.ranges[shared.axis]}
        partition = Partition(chunker.whole, shared.axis, tuple(map(Partition, regions.values())))
        combiner = combiner_for(chunker, partition)
        used: list[Any] = list(devices.members)  # A chunk may end up on a variant of its device, or on cpu.

        def run_chunk(number: int) -> ChunkResults:
            start, region = perf_counter(), regions[number]
            chunk = combiner.chunk(region)
            results, used[number] = run_part(chunk.call._replace(device=devices.members[number]), chunk.values)
            if speeds:
                speeds.record(number, prepared.work * shared.fraction(region), perf_counter() - start)
            return results, chunk.table_parts

        tasks = [(partial(run_chunk, number), shared.fraction(region)) for number, region in regions.items()]
        finished = dict(zip(regions.values(), _at_once(devices, tasks), strict=True))
        settled = replace(devices, members=tuple(used), shares=tuple(shares), axis=axis)
        return combiner.results(finished.__getitem__), settled

    def describe(self) -> Description:
        members, axis = self.devices.members, {_ROWS: "rows", _COLUMNS: "columns"}.get(self.axis, "batch")
        shares = self._preset_shares() or self._speeds().latest
        parts = (f"{member.name} {share / sum(shares):.0%}" for member, share in zip(members, shares, strict=False))
        how = ", ".join(parts) or f"{self.devices.name}, by the speeds that the first call measures"
        text = f"the {axis} among {how}; the rest describes the whole on the first"
        return Description("sharing", text, self.call._replace(device=members[0]), self.values)

    def _preset_shares(self) -> tuple[float, ...] | None:
        """None if the shares follow the measured speeds."""
        if self.devices.shares is None and self.call.memory.needs_fixed_order(discovery.backend("cpu")):
            # In torch's deterministic mode, a timing must not decide which device computes a row.
            return (1,) * len(self.devices.members)
        return self.devices.shares

    def _speeds(self) -> Speeds:
        key = self.call.program, type(self.call.domain), self.axis, round(math.log(self.prepared.work, 4))
        known: dict[Any, Speeds] = self.devices.speeds
        return known.get(key) or known.setdefault(key, Speeds(len(self.devices.members)))


def choose(call: Call, values: Sequence[Any], prepared: Prepared, devices: DeviceSet) -> Strategy:
    """Share the call, unless it would be over before it had been shared out.

    It then runs on the member that holds its arrays, or else on the first.
    """
    location = "cpu" if call.memory.location == HOST else call.memory.location.name
    nearest = next((member for member in devices.members if member.name == location), devices.members[0])
    fetched = 0 if location == "cpu" else prepared.copied
    has_pairs = 0 not in (*call.batch, call.rows, call.columns)
    if has_pairs and (devices.shares or automatic.repays_sharing(nearest, prepared.work, fetched)):
        call = ready_for_cutting(call, prepared.known.classes)
        return Shared(call, values, prepared, devices, _axis_to_share(call, devices))
    return Redirect(call, values, nearest, f"{devices.name} would gain nothing on so small a call")


def _axis_to_share(call: Call, devices: DeviceSet) -> int:
    """Prefer a long batch axis, then the axis that keeps stored pair values contiguous, and then the rows."""
    if devices.axis is not None:
        return devices.axis
    lengths = dict(enumerate((*call.batch, call.rows, call.columns), -len(call.batch) - 2))
    longest_batch = max(list(lengths)[:-2], key=lengths.__getitem__, default=None)
    if longest_batch is not None and lengths[longest_batch] >= _ENOUGH_ENTRIES * len(devices.members):
        return longest_batch
    stored = {ROW: _ROWS, COLUMN: _COLUMNS, None: None}[pair_values_axis(call.program)]
    if stored and lengths[stored] >= _ENOUGH_ENTRIES * len(devices.members):
        return stored
    return _ROWS if call.rows >= _ENOUGH_ROWS * len(devices.members) else max(lengths, key=lengths.__getitem__)


class SharedAxis:
    """The axis that the devices divide, and how the work is spread along it.

    The spread need not be even: under a causal mask, the last rows have the most pairs.
    """

    def __init__(self, whole: Region, call: Call, axis: int) -> None:
        self._whole, self.axis = whole, len(whole.ranges) + axis
        self.length = len(whole.ranges[self.axis])
        self._work_before = None
        if (domain := call.ordered_domain) and axis >= _ROWS:
            pattern = domain if axis == _ROWS else domain.transposed
            self._work_before = remembered(pattern, "work", lambda: pairs_before(pattern) + np.arange(self.length + 1))

    def point_at(self, fraction: float) -> int:
        """The index before which this fraction of the work lies."""
        if self._work_before is None:
            return round(fraction * self.length)
        return int(np.searchsorted(self._work_before, fraction * self._work_before[-1]))

    def region(self, first: int, end: int) -> Region:
        return self._whole.narrowed(self.axis, first, end)

    def divided(self, shares: Sequence[float]) -> list[Region]:
        inner = (self.point_at(sum(shares[:number]) / sum(shares)) for number in range(1, len(shares)))
        return [self.region(first, end) for first, end in pairwise((0, *inner, self.length))]

    def fraction(self, region: Region) -> float:
        """The region's fraction of the work."""
        span = region.ranges[self.axis]
        if self._work_before is None:
            return len(span) / self.length
        return float((self._work_before[span.stop] - self._work_before[span.start]) / self._work_before[-1])


def _time_trials(
    chunker: Chunker, shared: SharedAxis, devices: DeviceSet, speeds: Speeds, work: float, run_part: RunPart
) -> None:
    """Time each device whose speed is unknown, on a small part of the call.

    With equal shares instead, the first call would wait for a CPU to do as much work as a GPU.
    """
    fewest = max(1, min(_FEWEST_TRIAL_POINTS, int(shared.length * _LARGEST_TRIAL)))
    first = min(shared.point_at(0.5), shared.length - fewest)

    def seconds(member: Backend, chunk: Chunk) -> float:
        start = perf_counter()
        run_part(chunk.call._replace(device=member), chunk.values)
        return perf_counter() - start

    def trial(number: int) -> None:
        fraction = min(_TRIAL_WORK / work, _LARGEST_TRIAL)
        while True:
            region = shared.region(first, max(first + fewest, shared.point_at(0.5 + fraction)))
            chunk = chunker.chunk(region)
            least = min(seconds(devices.members[number], chunk) for _ in range(2))  # The first may compile.
            if least >= _TRIAL_SECONDS or fraction >= _LARGEST_TRIAL:
                return speeds.record(number, work * shared.fraction(region), least)
            fraction = min(8 * fraction, _LARGEST_TRIAL)

    if unknown := speeds.unknown:
        _at_once(devices, [(partial(trial, number), 1 / len(unknown)) for number in unknown])


def _at_once(devices: DeviceSet, tasks: Sequence[tuple[Callable[[], _T], float]]) -> list[_T]:
    """Run each task in a thread, and stop the others if one fails. Each comes with its fraction of the work."""

    def tracked(task: Callable[[], _T], fraction: float) -> _T | None:
        try:
            with progress.part(fraction):
                return task()
        except Stopped:
            return None

    with Progress(devices.name, 1) as progress:
        each = [partial(tracked, *task) for task in tasks]
        return threads.run_each(each, partial(progress.show, 0), progress.stop)  # type: ignore[arg-type]
