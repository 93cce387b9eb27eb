"""Explains a lack of memory, by saying how much the call needed and for what."""

import contextlib
import math
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from portalazy._runtime.call import Call
from portalazy._runtime.launch.kernel_cache import Executable
from portalazy._runtime.launch.launch_plan import LaunchPlan, Shapes
from portalazy._runtime.launch.specialise import Prepared

_ROOT = Path("/")


class _Needs(NamedTuple):
    inputs: int
    results: int
    working: int


def report(call: Call, prepared: Prepared, compiled: Executable, launch_plan: LaunchPlan) -> str:
    needs = _needs(call, prepared, compiled, launch_plan)
    size = " x ".join(f"{length:,}" for length in (*call.batch, call.rows, call.columns))
    return (
        f"Out of memory on {prepared.backend.name}: this call over {size} pairs needs {readable(sum(needs))}, of "
        f"which {readable(needs.inputs)} for inputs, {readable(needs.results)} for results and "
        f"{readable(needs.working)} to work in. Free some memory, or take fewer rows at a time."
    )


def check_container(call: Call, prepared: Prepared, compiled: Executable, launch_plan: LaunchPlan) -> None:
    """Refuse a call that exceeds the container's limit. Linux would grant the memory, and then kill the process."""
    most = prepared.backend.runs_in_process and _container_bytes(_ROOT)
    if most and sum(_needs(call, prepared, compiled, launch_plan)[1:]) > most:
        raise MemoryError(f"This container may use {readable(most)}.")


def host_can_hold(size: int) -> bool:
    """False if the system or the container would surely refuse this many bytes."""
    try:
        np.empty(size, np.uint8)  # This touches no page.
    except (MemoryError, ValueError):
        return False
    return size <= (_container_bytes(_ROOT) or size)


@cache
def _container_bytes(root: Path) -> int | None:
    """The container's limit, or None. All of the machine's swap is added, so that no call is refused that might fit."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            (swap,) = re.findall(r"SwapTotal: *(\d+) kB", (root / "proc/meminfo").read_text())
            return int((root / "sys/fs/cgroup" / name).read_text()) + 1024 * int(swap)
    return None


def _needs(call: Call, prepared: Prepared, compiled: Executable, launch_plan: LaunchPlan) -> _Needs:
    lowered, arrays = compiled.generated.lowered, prepared.arrays
    slots = lowered.signatures["fold"].keys.get("array", ())
    inputs = sum(array.nbytes for array in (*(arrays[slot] for slot in slots), *launch_plan.domain.tables.values()))
    results = sum(_bytes(merge.results if merge else state) for state, merge in launch_plan.output_groups)
    working = (
        sum(_bytes(state) for state, merge in launch_plan.output_groups if merge) + (launch_plan.workspace or (0,))[0]
    )
    for scatter, is_exclusive in zip(call.program.scatters, lowered.exclusive, strict=True):
        size = math.prod(arrays[scatter.table.attr.slot].shape) * scatter.table.dtype.size
        results, working = results + size, working + (0 if is_exclusive else size)
    return _Needs(inputs, results, working)


def _bytes(shapes: Shapes) -> int:
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in shapes)


def readable(size: float) -> str:
    for unit, scale in (("PB", 1e15), ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} bytes"
