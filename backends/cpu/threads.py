"""The threads that run cpu kernels.

Nothing here uses `concurrent.futures` or a Condition. Those are written in Python, and a Ctrl-C at the wrong instant
leaves them locked for good.
"""

import _thread
import contextlib
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TypeVar

_T = TypeVar("_T")
_TICK_SECONDS = 0.1


def allowed_cores() -> int:
    """PORTALAZY_NUM_THREADS if it is set; else the cores of our affinity mask, within a container's quota."""
    chosen = os.environ.get("PORTALAZY_NUM_THREADS")
    if chosen:
        if not chosen.isdecimal() or int(chosen) < 1:
            raise ValueError(f"PORTALAZY_NUM_THREADS must be a positive integer, not {chosen!r}.")
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _quota(Path("/sys/fs/cgroup")) or cores)


def _quota(cgroup: Path) -> int | None:
    """The number of cores that a container's cgroup allows, if it sets a limit."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
            if quota > 0:
                return math.ceil(quota / period)
    return None


def _start(task: Callable[[], object]) -> bool:
    """Start a thread that does not keep Python from exiting. Returns False if none can start, as during shutdown."""
    with contextlib.suppress(RuntimeError):
        return not sys.is_finalizing() and bool(_thread.start_new_thread(task, ()))
    return False


@cache
def _pool() -> SimpleQueue[Callable[[], None]]:
    """Start the thread pool that all callers share, and return its queue of jobs."""
    jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    for _ in range(max(allowed_cores() - 1, 1)):
        _start(serve)
    return jobs


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A forked child has none of the threads.


class _Workers:
    """The threads that run one task. They write to the caller's arrays, so it must wait for them even on Ctrl-C."""

    def __init__(self, task: Callable[[], None]) -> None:
        self._task = task
        self.errors: list[Exception] = []
        self._is_closed = False
        self._busy: list[threading.Lock] = []

    def work(self) -> None:
        # Each thread registers itself, since Ctrl-C may interrupt the caller just after it has handed out a job.
        busy = threading.Lock()
        with busy:
            self._busy.append(busy)
            try:
                if not self._is_closed:
                    self._task()
            except Exception as error:
                self.errors.append(error)

    def join(self, stop: Callable[[], None] | None = None) -> None:
        """Call `stop`, and wait for the threads that have begun the task. The others will skip it."""
        interruption = None
        while True:
            try:
                self._is_closed = True
                if stop:
                    stop()
                for busy in self._busy:
                    with busy:
                        pass
                break
            except BaseException as caught:  # A signal's handler may raise anything.
                interruption = caught
        if interruption:
            raise interruption


def run_together(task: Callable[[], None], threads: int) -> None:
    """Run `task`, which returns once no work is left to take, here and on up to `threads - 1` other threads."""
    if threads == 1:
        return task()
    workers = _Workers(task)
    try:
        for _ in range(threads - 1):
            _pool().put(workers.work)
        task()
        workers.join()
    except BaseException:  # Not `finally`, where a signal could strike just ahead of the wait.
        workers.join()
        raise
    if workers.errors:
        raise workers.errors[0]


def run_watched(task: Callable[[], None], threads: int, tick: Callable[[], None], stop: Callable[[], None]) -> None:
    """As `run_together`, but this thread only calls `tick` now and then. `stop` makes every `task` return soon."""
    run_each([partial(run_together, task, threads)], tick, stop)


def run_each(tasks: Sequence[Callable[[], _T]], tick: Callable[[], None], stop: Callable[[], None]) -> list[_T]:
    """Run each task in a new thread, with `tick` and `stop` as in `run_watched`. Returns their results.

    If one raises an error, the others are stopped and that error is raised here.
    """
    results: dict[int, _T] = {}
    endings: SimpleQueue[BaseException | None] = SimpleQueue()

    def run(number: int) -> None:
        try:
            results[number] = tasks[number]()
        except BaseException as error:
            endings.put(error)
        else:
            endings.put(None)

    all_workers = [_Workers(partial(run, number)) for number in range(len(tasks))]
    try:
        for workers in [each for each in all_workers if not _start(each.work)]:
            workers.work()
        while len(results) < len(tasks):
            try:
                error = endings.get(timeout=_TICK_SECONDS)
            except Empty:
                tick()
            else:
                if error:
                    raise error
    except BaseException:
        for workers in all_workers:
            workers.join(stop)
        raise
    return [results[number] for number in range(len(tasks))]
