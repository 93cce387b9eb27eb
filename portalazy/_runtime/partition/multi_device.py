"""Runs a call on several devices at once. Each takes one run along one axis, in a thread of its own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._compiler.transforms.chunking import stored_by
from portalazy._progress import Progress, Stopped
from portalazy._runtime.call import Call
from portalazy._runtime.devices import automatic, discovery
from portalazy._runtime.devices.device_set import DeviceSet
from portalazy._runtime.devices.location import HOST
from portalazy._runtime.launch.domain_tables import remembered
from portalazy._runtime.launch.specialise import Prepared, prepare
from portalazy._runtime.partition import out_of_core
from portalazy._runtime.partition.chunks import Chunk, Chunker
from portalazy._runtime.partition.combine import Assembly, Outcome
from portalazy._runtime.partition.load_balance import Speeds
from portalazy._runtime.partition.region import Partition, Region
from portalazy._sparsity.subblocks import pairs_before
from portalazy.backends.cpu import threads
from portalazy.backends.interface import Backend

_T = TypeVar("_T")
_ROWS, _COLUMNS = -2, -1
_ENOUGH_ENTRIES, _ENOUGH_ROWS = 64, 1024  # For each device. A shorter axis is shared only if it is the longest.
# A trial grows from this much work until it takes this long, or is this much of the call.
_TRIAL_WORK, _TRIAL_SECONDS, _LARGEST_TRIAL = 2e7, 0.005, 1 / 16
_FEWEST_TRIAL_POINTS = 64


def run(call: Call, values: Sequence[Any], prepared: Prepared, team: DeviceSet) -> tuple[list[Any], Backend]:
    """Also gives what the call's gradients must run on."""
    if alone := sole_member(call, prepared, team):
        call = call._replace(device=alone)
        return out_of_core.run(call, values, prepare(call, values))
    if call.memory.is_capturing():
        raise RuntimeError(f"A CUDA graph cannot record a call on {team.name}. Name one device while it is captured.")
    cutter = Chunker(call, out_of_core.on_host(call, values, prepared))
    line = Line(cutter.whole, call, axis_for(call, team))
    shares, speeds = team.shares, None
    if shares is None and call.memory.needs_fixed_order(discovery.backend("cpu")):
        shares = (1,) * len(team.members)  # torch's deterministic mode: the clock must not choose a row's device.
    elif shares is None:
        speeds = speeds_for(call, prepared, team)
        _time_trials(cutter, line, team, speeds, prepared.work)
        shares = speeds.shares()

    boxes = {number: box for number, box in enumerate(line.shared_out(shares)) if box.runs[line.axis]}
    assembly = Assembly(cutter, Partition(cutter.whole, line.axis, tuple(map(Partition, boxes.values()))))
    used = list(team.members)  # A call may settle on a variant, as for TF32.

    def outcome(number: int) -> Outcome:
        start, box = perf_counter(), boxes[number]
        results, used[number] = _on(team.members[number], piece := assembly.piece(box))
        if speeds:
            speeds.record(number, prepared.work * line.fraction(box), perf_counter() - start)
        return results, piece.places

    outcomes = _at_once(team, [(partial(outcome, number), line.fraction(box)) for number, box in boxes.items()])
    results = assembly.results(dict(zip(boxes.values(), outcomes, strict=True)).__getitem__)
    return results, replace(team, members=tuple(used), shares=tuple(shares), axis=line.axis - len(cutter.whole.runs))


def sole_member(call: Call, prepared: Prepared, team: DeviceSet) -> Backend | None:
    """The device for a call that would be over before it had been shared out."""
    location = "cpu" if call.memory.location == HOST else call.memory.location.name
    nearest = next((member for member in team.members if member.name == location), team.members[0])
    if 0 in (*call.batch, call.rows, call.columns):
        return nearest
    fetched = 0 if location == "cpu" else prepared.copied
    return None if team.shares or automatic.repays_sharing(nearest, prepared.work, fetched) else nearest


def summary(call: Call, prepared: Prepared, team: DeviceSet) -> str:
    axis = {_ROWS: "rows", _COLUMNS: "columns"}.get(axis_for(call, team), "batch")
    shares = team.shares or speeds_for(call, prepared, team).latest
    parts = (f"{member.name} {share / sum(shares):.0%}" for member, share in zip(team.members, shares, strict=False))
    how = ", ".join(parts) or f"{team.name}, by the speeds that the first call measures"
    return f"the {axis} among {how}; the rest describes the whole on the first"


def axis_for(call: Call, team: DeviceSet) -> int:
    if team.axis is not None:
        return team.axis
    lengths = dict(enumerate((*call.batch, call.rows, call.columns), -len(call.batch) - 2))
    longest_batch = max(list(lengths)[:-2], key=lengths.__getitem__, default=None)
    if longest_batch is not None and lengths[longest_batch] >= _ENOUGH_ENTRIES * len(team.members):
        return longest_batch
    stored = {ROW: _ROWS, COLUMN: _COLUMNS, None: None}[stored_by(call.program)]
    if stored and lengths[stored] >= _ENOUGH_ENTRIES * len(team.members):
        return stored
    return _ROWS if call.rows >= _ENOUGH_ROWS * len(team.members) else max(lengths, key=lengths.__getitem__)


def speeds_for(call: Call, prepared: Prepared, team: DeviceSet) -> Speeds:
    key = call.program, type(call.domain), axis_for(call, team), round(math.log(prepared.work, 4))
    return team.records.get(key) or team.records.setdefault(key, Speeds(len(team.members)))  # type: ignore[no-any-return]


class Line:
    """The axis that is shared, and how the work lies along it: under a causal mask, the last rows have the most."""

    def __init__(self, whole: Region, call: Call, axis: int) -> None:
        self._whole, self.axis = whole, len(whole.runs) + axis
        self.length = len(whole.runs[self.axis])
        self._before = None
        if call.domain is not None and axis >= _ROWS:
            pattern = call.domain if axis == _ROWS else call.domain.transposed
            self._before = remembered(pattern, "work", lambda: pairs_before(pattern) + np.arange(self.length + 1))

    def point_at(self, fraction: float) -> int:
        if self._before is None:
            return round(fraction * self.length)
        return int(np.searchsorted(self._before, fraction * self._before[-1]))

    def box(self, first: int, end: int) -> Region:
        return self._whole.narrowed(self.axis, first, end)

    def shared_out(self, shares: Sequence[float]) -> list[Region]:
        inner = (self.point_at(sum(shares[:number]) / sum(shares)) for number in range(1, len(shares)))
        return [self.box(first, end) for first, end in pairwise((0, *inner, self.length))]

    def fraction(self, box: Region) -> float:
        run = box.runs[self.axis]
        if self._before is None:
            return len(run) / self.length
        return float((self._before[run.stop] - self._before[run.start]) / self._before[-1])


def _on(member: Backend, piece: Chunk) -> tuple[list[Any], Backend]:
    call = piece.call._replace(device=member)
    return out_of_core.run(call, piece.values, prepare(call, piece.values))


def _time_trials(cutter: Chunker, line: Line, team: DeviceSet, speeds: Speeds, work: float) -> None:
    """With equal shares, the first call would wait for a CPU to do half the work of a GPU."""
    fewest = max(1, min(_FEWEST_TRIAL_POINTS, int(line.length * _LARGEST_TRIAL)))
    first = min(line.point_at(0.5), line.length - fewest)

    def seconds(member: Backend, piece: Chunk) -> float:
        start = perf_counter()
        _on(member, piece)
        return perf_counter() - start

    def trial(number: int) -> None:
        fraction = min(_TRIAL_WORK / work, _LARGEST_TRIAL)
        while True:
            box = line.box(first, max(first + fewest, line.point_at(0.5 + fraction)))
            piece = cutter.piece(box)
            least = min(seconds(team.members[number], piece) for _ in range(2))  # The first may compile.
            if least >= _TRIAL_SECONDS or fraction >= _LARGEST_TRIAL:
                return speeds.record(number, work * line.fraction(box), least)
            fraction = min(8 * fraction, _LARGEST_TRIAL)

    if unknown := speeds.unknown:
        _at_once(team, [(partial(trial, number), 1 / len(unknown)) for number in unknown])


def _at_once(team: DeviceSet, tasks: Sequence[tuple[Callable[[], _T], float]]) -> list[_T]:
    """Each task comes with its fraction of the work. If one fails, the others stop."""

    def followed(task: Callable[[], _T], fraction: float) -> _T | None:
        try:
            with progress.part(fraction):
                return task()
        except Stopped:
            return None

    with Progress(team.name, 1) as progress:
        each = [partial(followed, *task) for task in tasks]
        return threads.run_each(each, partial(progress.show, 0), progress.stop)  # type: ignore[arg-type]
