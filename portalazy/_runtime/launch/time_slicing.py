"""Cuts long work into launches that are short enough for a display's watchdog and for Ctrl-C.

A launch takes as many groups as the device has been seen to finish in `_AIM` seconds. If even the fewest groups that
keep it busy would take too long, they run in a kernel that can stop and resume: see `codegen/resumable.py`. The results
have the same bits wherever the work is cut.
"""

import math
from time import perf_counter
from typing import Any, NamedTuple

from portalazy._compiler.analysis import skipping
from portalazy._compiler.codegen.kernels import Lowered
from portalazy._compiler.signature import Signature, Values
from portalazy._progress import Progress
from portalazy._runtime.call import Call
from portalazy._runtime.launch.kernel_cache import Executable, Resumable
from portalazy._runtime.launch.launch_plan import LaunchPlan
from portalazy.backends.interface import Backend, Buffer, GroupTooLarge, Kernel, Queue

_AIM = 0.1  # Seconds. The strictest watchdog, that of Windows, allows 2.
_TOLERATED = 0.4  # A launch that is expected to take no longer is not cut.
# For an asynchronous call with no watchdog. Cutting it means waiting for it, which only Ctrl-C and progress bars need.
_TOLERATED_WITHOUT_WAITING = 10.0
_MOST_CHANGE = 4  # The factor by which the estimated speed may change from one launch to the next.
_MOST_GAIN_WHEN_SPARSE = 8  # The same over a whole call, since a quick launch may just have met few pairs.
_MOST_SAVED_BYTES = 2**28
_FLOAT64_PENALTY = 8
_MOST_WHOLE_WALKS = 32  # Launches of whole groups that cost less than compiling a walk that can pause.
_STEPS_FOR_A_LEAF, _STEPS_TO_THE_LEAVES = 8, 128  # In nodes. These let most of a tree's rows finish in one launch.


def launch(
    call: Call, backend: Backend, compiled: Executable, launch_plan: LaunchPlan, queue: Queue, given: Values
) -> None:
    """Run all launches of `fold`. `given` has the values of every role but the range of groups."""
    with Progress(backend.name, launch_plan.visits) as progress:
        if backend.assumed_speed:
            slicer = (_TreeSlicer if call.tree else _Slicer)(
                call, backend, compiled, launch_plan, queue, given, progress
            )
            if slicer.is_needed():
                return slicer.run()
        for first, end, groups, work in launch_plan.launches:
            arguments = compiled.generated.lowered.signatures["fold"].bind({**given, "group_range": (first, end)})
            queue.launch(compiled.kernels["fold"], groups, arguments, work)
            progress.advance(launch_plan.visits * (end - first) / launch_plan.grid.groups)


class _Resumption(NamedTuple):
    """A resumable kernel, and one call's buffer for the state that its groups save."""

    kernel: Kernel
    signature: Signature
    saved: Buffer
    groups: int  # How many groups the buffer has room for.


class _Slicer:
    """Sizes each launch of one call by the time that the earlier launches took.

    Work is counted in operations for each compute unit, padding included. Under a pattern it is an upper bound.
    """

    def __init__(
        self,
        call: Call,
        backend: Backend,
        compiled: Executable,
        launch_plan: LaunchPlan,
        queue: Queue,
        given: Values,
        progress: Progress,
    ) -> None:
        self._call, self._backend, self._compiled, self._launch_plan = call, backend, compiled, launch_plan
        self._queue, self._given, self._progress = queue, given, progress
        plan, limits, program, extent = compiled.generated.plan, backend.limits, call.program, launch_plan.domain.extent

        self._units = limits.compute_units * plan.groups_per_block  # This many groups give each compute unit one block.
        self._busy = self._units * (8 if limits.is_gpu else 4)  # This many keep the device busy.
        self._least = self._busy // 4  # A launch of fewer groups than this ends no sooner.
        self._rounds = -(
            -extent.rows // (plan.rows_per_group * launch_plan.grid.strips)
        )  # A round is one tile of rows.
        self._tiles = launch_plan.grid.span // plan.tile  # Tiles of columns in a round.
        column_work = plan.rows_per_group * program.pair_cost / limits.compute_units
        row_work = plan.rows_per_group * program.row_cost / limits.compute_units
        self._tile_work = plan.tile * column_work
        self._round_work = min(launch_plan.grid.span, extent.longest) * column_work + row_work
        all_work = launch_plan.visits * column_work + launch_plan.grid.groups * self._rounds * row_work
        self._all_work = max(all_work, self._least * self._rounds * self._round_work)

        guess = (backend.assumed_speed or 0) / (_FLOAT64_PENALTY if limits.is_gpu and program.uses_float64 else 1)
        self._speed = compiled.long_runs.speed or guess
        self._top_speed = math.inf if call.domain is None else _MOST_GAIN_WHEN_SPARSE * self._speed
        self._seconds = 0.0
        self._launched: list[Kernel] = []
        self._marker: Buffer = None  # Reading this buffer waits for the launches before it.
        self._marker_value = 0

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
        resumption, has_asked = None, False
        # The launch plan's own cuts stay, since groups on either side of one may share a workspace or a partial sum.
        for first, end, _, _ in self._launch_plan.launches:
            while first < end:
                fitting = int(_AIM * self._speed / group_work) // self._units * self._units
                count = min(end - first, max(fitting, self._busy))
                is_too_long = max(count, self._least) * group_work > _TOLERATED * self._speed
                if is_too_long and not has_asked:
                    resumption, has_asked = self._resumption(self._busy), True
                if is_too_long and resumption:
                    count = min(count, resumption.groups)
                    self._launch_in_steps(resumption, first, count)
                else:
                    signature = self._compiled.generated.lowered.signatures["fold"]
                    self._launch(self._compiled.kernels["fold"], signature, first, count, {}, group_work, 1)
                first += count
        if self._seconds:
            self._compiled.long_runs.speed = self._all_work / self._seconds

    def _launch_in_steps(self, resumption: _Resumption, first: int, count: int) -> None:
        """Run `count` groups in several launches, each of which takes some of their tiles of columns."""
        begin, positions = 0, self._rounds * self._tiles
        while begin < positions:
            affordable = _AIM * self._speed / max(count, self._least)
            if affordable >= self._round_work:
                length = min(positions - begin, int(affordable / self._round_work) * self._tiles)
                work = length / self._tiles * self._round_work
            else:
                length = min(positions - begin, max(1, int(affordable / self._tile_work)))
                work = length * self._tile_work
            extra: Values = {"resumption": (begin, begin + length, resumption.saved)}
            self._launch(resumption.kernel, resumption.signature, first, count, extra, work, length / positions)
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
            self._progress.advance(self._launch_plan.visits * share * count / self._launch_plan.grid.groups)

    def _wait(self) -> None:
        self._marker_value = int(self._call.memory.inspect(self._queue.fetch(self._marker))[0])

    def _learn(self, kernel: Kernel, work: float, seconds: float) -> None:
        """Update the estimated speed from the time of one launch."""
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

    def _resumption(self, most_groups: int) -> _Resumption | None:
        """None if the device cannot run the resumable kernel. No launch can then be shorter than a whole group."""
        known, limits = self._compiled.long_runs, self._backend.limits
        if known.resumable is None:
            lowered = self._compiled.generated.lowered.resumable()
            known.resumable = Resumable(self._compile(lowered), lowered.signatures["fold"], lowered.saved_state_bytes)
        kernel, signature, size = known.resumable
        groups = min(
            most_groups, self._launch_plan.grid.groups, min(_MOST_SAVED_BYTES, limits.largest_scratch) // max(1, size)
        )
        return _Resumption(kernel, signature, self._queue.scratch(groups * size), groups) if kernel and groups else None

    def _compile(self, lowered: Lowered) -> Kernel | None:
        if len(lowered.signatures["fold"].parameters) > self._backend.limits.argument_bytes // 8:
            return None
        if lowered.workspace_bytes != self._compiled.generated.lowered.workspace_bytes:
            return None  # Its extra lines have made it long enough to be outlined, which needs another workspace.
        try:
            return self._backend.compile(lowered.source)["fold"]
        except GroupTooLarge:
            return None


class _TreeSlicer(_Slicer):
    """A walk of a tree usually meets few of the columns, but any launch must be short even if it meets them all.

    So each launch lets many groups take a limited number of steps, a node each. The kernel counts the work-items that
    it had to stop, and more launches follow only while there are any.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        call, extent = self._call, self._launch_plan.domain.extent
        self._leaf = self._compiled.generated.plan.tile
        self._stopped = 0  # The kernel's count, as last read. It is the marker, and is never reset.
        # A quick launch may just have skipped much, so no speed is remembered, and none is trusted far above the guess.
        self._top_speed = _MOST_GAIN_WHEN_SPARSE * self._speed
        self._tile_work *= 1 + skipping.analyse(call.program).cost / (call.program.pair_cost * self._leaf)
        if call.is_asynchronous_on(self._backend) and not self._backend.has_watchdog:
            self._all_work *= extent.mean / extent.columns  # Only Ctrl-C is at stake, so the estimate will do.

    def run(self) -> None:
        if not self._call.memory.is_capturing():
            (self._marker,) = self._given["unfinished"]
            self._wait()
        group_work = self._rounds * self._tiles * self._tile_work / 2  # Half of the nodes are leaves.
        is_short = self._busy * group_work <= _TOLERATED * self._speed
        are_few = self._all_work <= _MOST_WHOLE_WALKS * _AIM * self._speed
        usual_steps = _STEPS_TO_THE_LEAVES + _STEPS_FOR_A_LEAF * self._launch_plan.domain.extent.mean / self._leaf
        usual_work = min(usual_steps, self._tiles) * self._tile_work
        resumption = None if is_short and are_few else self._resumption(self._fitting(usual_work, self._top_speed))
        for first, end, _, _ in self._launch_plan.launches:
            while first < end:
                if resumption:
                    count = min(end - first, resumption.groups, self._fitting(usual_work, self._speed))
                    for turn in range(self._rounds):
                        self._walk_in_steps(resumption, first, count, turn * self._tiles)
                else:
                    count = min(end - first, self._fitting(group_work, self._speed))
                    signature = self._compiled.generated.lowered.signatures["fold"]
                    self._launch(self._compiled.kernels["fold"], signature, first, count, {}, group_work, 1)
                first += count

    def _fitting(self, group_work: float, speed: float) -> int:
        """The groups for one launch."""
        return max(self._busy, int(_AIM * speed / group_work))

    def _walk_in_steps(self, resumption: _Resumption, first: int, count: int, begin: int) -> None:
        """Take `count` groups through one tile of rows each, whose steps start at the position `begin`."""
        end, active = begin + self._tiles, count
        while begin < end:
            affordable = int(_AIM * self._speed / max(active, self._least) / self._tile_work)
            # Only the launch that reaches the end stores the results.
            steps = min(end - begin, max(1, affordable)) if active else end - begin
            extra: Values = {"resumption": (begin, begin + steps, resumption.saved)}
            work, share = steps * self._tile_work * active / count, steps / self._tiles / self._rounds
            self._launch(resumption.kernel, resumption.signature, first, count, extra, work, share)
            begin += steps
            if self._marker is not None:
                active = min(count, (self._marker_value - self._stopped) % 2**32)
                self._stopped = self._marker_value
