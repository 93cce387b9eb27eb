"""Long work, in launches short enough for a display's watchdog and for Ctrl-C. Where it is cut changes no bit.

A launch takes as many groups as the device has been seen to finish in `_AIM` seconds. Where the fewest groups that
keep it busy would take too long, they run in a kernel that can pause: see `codegen/resumable.py`.
"""

import math
from time import perf_counter
from typing import NamedTuple

from portalazy._compiler.codegen.kernels import Lowered
from portalazy._compiler.signature import Signature, Values
from portalazy._progress import Progress
from portalazy._runtime.call import Call
from portalazy._runtime.launch.kernel_cache import Executable
from portalazy._runtime.launch.launch_plan import LaunchPlan
from portalazy.backends.interface import Backend, Buffer, GroupTooLarge, Kernel, Queue

_AIM = 0.1  # Seconds. The strictest watchdog, that of Windows, allows 2.
_TOLERATED = 0.4
_TOLERATED_WITHOUT_WAITING = 10.0  # Where no watchdog asks for cuts, only Ctrl-C and the progress bar are worth a wait.
_MOST_CHANGE = 4  # In the speed, from one launch to the next.
_MOST_GAIN_WHEN_SPARSE = 8  # Over a whole call, since a quick launch may only have met few pairs.
_PARKING_BYTES = 2**28
_FLOAT64_PENALTY = 8


def launch(call: Call, backend: Backend, compiled: Executable, trip: LaunchPlan, queue: Queue, given: Values) -> None:
    """All of an itinerary's launches of `fold`. `given` has the values of every role but the range of groups."""
    with Progress(backend.name, trip.visits) as progress:
        if backend.assumed_speed:
            pacer = _Pacer(call, backend, compiled, trip, queue, given, progress)
            if pacer.is_needed():
                return pacer.run()
        for first, end, groups, work in trip.launches:
            arguments = compiled.generated.lowered.signatures["fold"].bind({**given, "group_range": (first, end)})
            queue.launch(compiled.kernels["fold"], groups, arguments, work)
            progress.advance(trip.visits * (end - first) / trip.grid.groups)


class _Pausable(NamedTuple):
    kernel: Kernel
    signature: Signature
    parking: Buffer
    groups: int  # That the parking has room for.


class _Pacer:
    """Work is counted in operations of one compute unit, padding included, and taken to be the most that it can be."""

    def __init__(
        self,
        call: Call,
        backend: Backend,
        compiled: Executable,
        trip: LaunchPlan,
        queue: Queue,
        given: Values,
        progress: Progress,
    ) -> None:
        self._call, self._backend, self._compiled, self._trip = call, backend, compiled, trip
        self._queue, self._given, self._progress = queue, given, progress
        plan, limits, program, extent = compiled.generated.plan, backend.limits, call.program, trip.route.extent

        self._units = (
            limits.compute_units * plan.groups_per_block
        )  # A launch of this many groups has one for each compute unit,
        self._busy = self._units * (8 if limits.is_gpu else 4)  # one of this many keeps them busy,
        self._least = self._busy // 4  # and one of fewer than this ends no sooner.
        self._rounds = -(-extent.rows // (plan.rows_per_group * trip.grid.strips))  # Tiles of rows in a group.
        self._tiles = trip.grid.span // plan.tile  # Of columns, in a round.
        column_work = plan.rows_per_group * program.pair_cost / limits.compute_units
        row_work = plan.rows_per_group * program.row_cost / limits.compute_units
        self._tile_work = plan.tile * column_work
        self._round_work = min(trip.grid.span, extent.longest) * column_work + row_work
        all_work = trip.visits * column_work + trip.grid.groups * self._rounds * row_work
        self._all_work = max(all_work, self._least * self._rounds * self._round_work)

        guess = (backend.assumed_speed or 0) / (_FLOAT64_PENALTY if limits.is_gpu and program.uses_float64 else 1)
        self._speed = compiled.long_runs.speed or guess
        self._top_speed = math.inf if call.domain is None else _MOST_GAIN_WHEN_SPARSE * self._speed
        self._seconds = 0.0
        self._launched: list[Kernel] = []
        self._marker: Buffer = None

    def is_needed(self) -> bool:
        if self._backend.has_watchdog or not self._call.is_asynchronous_on(self._backend):
            return self._all_work > _TOLERATED * self._speed
        return self._all_work > _TOLERATED_WITHOUT_WAITING * self._speed and not self._call.memory.is_capturing()

    def run(self) -> None:
        # A CUDA graph that is being recorded gets launches of the size that is known so far.
        if not self._call.memory.is_capturing():
            self._marker = self._queue.allocate((1,), "int32")
            self._wait()
        group_work = self._rounds * self._round_work
        pausable, has_asked = None, False
        # The itinerary's own cuts stay: groups on either side of one may share a workspace, or a partial sum.
        for first, end, _, _ in self._trip.launches:
            while first < end:
                fitting = int(_AIM * self._speed / group_work) // self._units * self._units
                count = min(end - first, max(fitting, self._busy))
                is_too_long = max(count, self._least) * group_work > _TOLERATED * self._speed
                if is_too_long and not has_asked:
                    pausable, has_asked = self._pausable(), True
                if is_too_long and pausable:
                    count = min(count, pausable.groups)
                    self._launch_with_pauses(pausable, first, count)
                else:
                    signature = self._compiled.generated.lowered.signatures["fold"]
                    self._launch(self._compiled.kernels["fold"], signature, first, count, {}, group_work, 1)
                first += count
        if self._seconds:
            self._compiled.long_runs.speed = self._all_work / self._seconds

    def _launch_with_pauses(self, pausable: _Pausable, first: int, count: int) -> None:
        begin, positions = 0, self._rounds * self._tiles
        while begin < positions:
            affordable = _AIM * self._speed / max(count, self._least)
            if affordable >= self._round_work:
                length = min(positions - begin, int(affordable / self._round_work) * self._tiles)
                work = length / self._tiles * self._round_work
            else:
                length = min(positions - begin, max(1, int(affordable / self._tile_work)))
                work = length * self._tile_work
            extra: Values = {"resumption": (begin, begin + length, pausable.parking)}
            self._launch(pausable.kernel, pausable.signature, first, count, extra, work, length / positions)
            begin += length

    def _launch(
        self, kernel: Kernel, signature: Signature, first: int, count: int, extra: Values, work: float, share: float
    ) -> None:
        """Each of `count` groups does `work`, which is `share` of all that it has to do."""
        start, work_groups = perf_counter(), -(-count // self._compiled.generated.plan.groups_per_block)
        operations = count * work * self._backend.limits.compute_units
        arguments = signature.bind({**self._given, **extra, "group_range": (first, first + count)})
        self._queue.launch(kernel, work_groups, arguments, operations)
        if self._marker is not None:
            self._wait()
            self._learn(kernel, max(count, self._least) * work, max(perf_counter() - start, 1e-6))
            self._progress.advance(self._trip.visits * share * count / self._trip.grid.groups)

    def _wait(self) -> None:
        self._call.memory.inspect(self._queue.fetch(self._marker))

    def _learn(self, kernel: Kernel, work: float, seconds: float) -> None:
        if kernel not in self._launched:
            self._launched.append(kernel)
            # Some drivers finish compiling at the first launch.
            seconds = min(seconds, _MOST_CHANGE * work / self._speed)
        self._seconds += seconds
        # Launches shrink only when they are too long: on a shared device, a short one waits as long for its turn.
        if seconds > _TOLERATED:
            self._speed = max(work / seconds, self._speed / _MOST_CHANGE)
        else:
            self._speed = max(self._speed, min(work / seconds, _MOST_CHANGE * self._speed, self._top_speed))

    def _pausable(self) -> _Pausable | None:
        """None where the device cannot run it: whole groups are then the shortest launches that there are."""
        known, limits = self._compiled.long_runs, self._backend.limits
        if known.pausable is None:
            lowered = self._compiled.generated.lowered.with_pauses()
            known.pausable = self._compile(lowered), lowered.signatures["fold"], lowered.parking_bytes
        kernel, signature, size = known.pausable
        groups = min(self._busy, self._trip.grid.groups, min(_PARKING_BYTES, limits.largest_scratch) // max(1, size))
        return _Pausable(kernel, signature, self._queue.scratch(groups * size), groups) if kernel and groups else None

    def _compile(self, lowered: Lowered) -> Kernel | None:
        if len(lowered.source.entries[0].parameters) > self._backend.limits.argument_bytes // 8:
            return None
        if lowered.workspace_bytes != self._compiled.generated.lowered.workspace_bytes:
            return None  # Its few more lines have made it a kernel that is cut into functions.
        try:
            return self._backend.compile(lowered.source)["fold"]
        except GroupTooLarge:
            return None
