"""The threads that run cpu kernels."""

import contextlib
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path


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
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
            if quota > 0:
                return math.ceil(quota / period)
    return None


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(allowed_cores() - 1, 1), thread_name_prefix="portalazy")


if hasattr(os, "register_at_fork"):
    # A forked child has the pool's records but none of its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_together(task: Callable[[], None], threads: int) -> None:
    """Run `task`, which returns once no work is left to take, here and on up to `threads - 1` other threads."""
    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # No thread can start while Python shuts down.
            for _ in range(threads - 1):
                helpers.append(_pool().submit(task))
        task()
    finally:
        # The helpers write to the caller's arrays, so not even Ctrl-C may leave before they have.
        running = [helper for helper in helpers if not helper.cancel()]
        interruption = None
        while not all(helper.done() for helper in running):
            try:
                wait(running)
            except KeyboardInterrupt as caught:
                interruption = caught
        if interruption:
            raise interruption
