"""Which device runs a call."""

import re
from collections.abc import Iterable, Iterator
from functools import cache

from portalazy._runtime.devices.device_set import DeviceSet
from portalazy._runtime.devices.discovery import DRIVERS, backend
from portalazy._runtime.devices.location import Location
from portalazy.backends import opencl
from portalazy.backends.cpu import threads
from portalazy.backends.interface import Backend

# Round figures: a choice only has to be right when one side wins by a wide margin.
_CORE_OPERATIONS_PER_SECOND = 3e10
_GPU_OPERATIONS_PER_SECOND = 1e13
_COPIED_BYTES_PER_SECOND = 5e9
_GPU_CALL_SECONDS = 2e-3  # Allocations, copies and a launch, with a share of starting the driver.
SMALL_WORK = _CORE_OPERATIONS_PER_SECOND * _GPU_CALL_SECONDS

_VENDORS = {"rocm": r"\bAMD\b|Advanced Micro Devices", "xpu": r"\bIntel\b", "mps": r"\bApple\b"}

_cores = cache(threads.allowed_cores)


def choose(named: Backend | None, location: Location, work: float, copied_bytes: int, float64: bool) -> Backend:
    """The device for a call of about `work` operations, whose inputs and results take `copied_bytes`."""
    if named is not None:
        if float64 and not named.limits.float64:
            members = named.members if isinstance(named, DeviceSet) else [named]
            named = next(member for member in members if not member.limits.float64)
            able = next((gpu.name for gpu in _gpus(float64) if gpu.name != named.name), "cpu")
            raise TypeError(
                f"{named.name} ({named.description}) has no float64. "
                f"Convert the inputs to float32, or call portalazy.use({able!r})."
            )
        return named
    if location.kind == "host":
        if work < SMALL_WORK or not repays_the_copy(work, copied_bytes):
            return backend("cpu")
        roomy = (gpu for gpu in _gpus(float64) if copied_bytes <= gpu.limits.max_allocation)
        return next(roomy, None) or next(_gpus(float64), None) or backend("cpu")  # See `streaming`.
    if location.kind == "cuda":
        return _cuda_device(location.index)
    return _opencl_device(location, float64)


def repays_the_copy(work: float, copied_bytes: int) -> bool:
    cpu_seconds = work / (_CORE_OPERATIONS_PER_SECOND * _cores())
    return cpu_seconds > _GPU_CALL_SECONDS + copied_bytes / _COPIED_BYTES_PER_SECOND


def repays_sharing(alone: Backend, work: float, fetched_bytes: int) -> bool:
    """Whether other devices could help this one, once `fetched_bytes` had gone from it to the host."""
    speed = _GPU_OPERATIONS_PER_SECOND if alone.limits.is_gpu else _CORE_OPERATIONS_PER_SECOND * _cores()
    return work / speed > _GPU_CALL_SECONDS + 2 * fetched_bytes / _COPIED_BYTES_PER_SECOND


def _gpus(float64: bool, drivers: Iterable[str] = DRIVERS) -> Iterator[Backend]:
    """Lazily, so that a driver is not started once an earlier one has a device that will do."""
    for driver in drivers:
        for device in opencl.sound_gpus() if DRIVERS[driver] is opencl else DRIVERS[driver].discover():
            if device.limits.is_gpu and (device.limits.float64 or not float64):
                yield device


def _cuda_device(index: int) -> Backend:
    name = f"cuda:{index}"
    for device in DRIVERS["cuda"].discover():
        if device.name == name:
            return device
    # Copying through the host instead would hide a missing package behind a slow program.
    other = next(_gpus(False, ["opencl"]), None)
    raise RuntimeError(
        " ".join((f"The tensors are on {name}, which portalazy cannot reach.", *DRIVERS["cuda"].advice()))
        + f" To copy them through the host instead, call portalazy.use({other.name if other else 'cpu'!r})."
    )


def _opencl_device(location: Location, float64: bool) -> Backend:
    """The tensors pass through the host, so any device is right; their own GPU is the one the user meant to use."""
    gpus = list(_gpus(float64, ["opencl"]))
    gpus = [gpu for gpu in gpus if re.search(_VENDORS[location.kind], gpu.description)] or gpus
    if not gpus:
        return backend("cpu")
    return gpus[location.index if location.index < len(gpus) else 0]
