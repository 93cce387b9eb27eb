"""The automatic choice of a device, from where a call's arrays live and how much work it is."""

import re
from collections.abc import Iterable, Iterator
from functools import cache

from portalazy._runtime.devices.device_set import Device, DeviceSet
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


def choose(named: Device | None, location: Location, work: float, copied_bytes: int, float64: bool) -> Backend:
    """The device for a call of about `work` operations, whose inputs and results take `copied_bytes`.

    If the user has named several devices, this is the first. The call is sized up for that one before it is shared.
    """
    if named is not None:
        members = named.members if isinstance(named, DeviceSet) else (named,)
        for member in members:
            if float64 and not member.limits.float64:
                able = next((gpu.name for gpu in _gpus(float64) if gpu.name != member.name), "cpu")
                raise TypeError(
                    f"{member.name} ({member.description}) has no float64. "
                    f"Convert the inputs to float32, or call portalazy.use({able!r})."
                )
        return members[0]
    if location.kind == "host":
        if work < SMALL_WORK or not repays_the_copy(work, copied_bytes):
            return backend("cpu")
        # If no GPU can hold the data, the first one runs the call out of core.
        roomy = (gpu for gpu in _gpus(float64) if copied_bytes <= gpu.limits.max_allocation)
        return next(roomy, None) or next(_gpus(float64), None) or backend("cpu")
    if location.kind == "cuda":
        return _cuda_device(location.index)
    return _opencl_device(location, float64)


def repays_the_copy(work: float, copied_bytes: int) -> bool:
    """Whether cpu would take longer than it takes to start a GPU call and copy its data."""
    cpu_seconds = work / (_CORE_OPERATIONS_PER_SECOND * _cores())
    return cpu_seconds > _GPU_CALL_SECONDS + copied_bytes / _COPIED_BYTES_PER_SECOND


def repays_sharing(alone: Backend, work: float, fetched_bytes: int) -> bool:
    """Whether the call would take longer on `alone` than it takes to share it out.

    To share it, `fetched_bytes` must first be copied from that device to the host.
    """
    speed = _GPU_OPERATIONS_PER_SECOND if alone.limits.is_gpu else _CORE_OPERATIONS_PER_SECOND * _cores()
    return work / speed > _GPU_CALL_SECONDS + 2 * fetched_bytes / _COPIED_BYTES_PER_SECOND


def _gpus(float64: bool, drivers: Iterable[str] = DRIVERS) -> Iterator[Backend]:
    """The usable GPUs, found lazily, so that no further driver starts once a suitable device has been found."""
    for driver in drivers:
        for device in opencl.healthy_gpus() if DRIVERS[driver] is opencl else DRIVERS[driver].discover():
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
    """The device for tensors on a GPU that is not NVIDIA's.

    They pass through the host, so any device gives the right result. Their own GPU is the one that the user meant to
    use.
    """
    gpus = list(_gpus(float64, ["opencl"]))
    gpus = [gpu for gpu in gpus if re.search(_VENDORS[location.kind], gpu.description)] or gpus
    if not gpus:
        return backend("cpu")
    return gpus[location.index if location.index < len(gpus) else 0]
