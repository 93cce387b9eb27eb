"""The opencl:N devices: finding them, and saying what is missing. pyopencl is imported when they are first sought."""

import importlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from portalazy.backends.enumeration import DeviceList, Findings
from portalazy.backends.interface import Backend
from portalazy.backends.opencl.health import check_health

_NVIDIA_LIBRARY = "libnvidia-opencl.so.1"
_LIBRARY_FOLDERS = ("usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib64", "usr/local/nvidia/lib64")
_DRIVER_LIBRARY = re.compile(r"lib(pocl|nvidia-opencl|amdocl|igdrcl|intelocl|RusticlOpenCL|MesaOpenCL)")
_HOW_TO_GET_A_DRIVER = (
    "OpenCL comes with NVIDIA's driver, with ROCm and with Intel's compute runtime; "
    "Debian and Ubuntu have intel-opencl-icd and, for CPUs, pocl-opencl-icd."
)
_HOW_TO_FIX = "Update or remove it. On Linux, OCL_ICD_VENDORS can name a folder with the .icd files of the others."


def discover() -> list[Backend]:
    """The OpenCL devices: discrete GPUs, then integrated ones, then the rest."""
    return _device_list.findings().backends


def healthy_gpus() -> Iterator[Backend]:
    """The GPUs whose drivers pass the health check, and which may therefore be chosen automatically.

    If the check finds no GPU at all, no driver is loaded into this process.
    """
    if check_health().may_have_gpu:
        yield from (
            device for device in discover() if device.limits.is_gpu and not check_health(device.description).fault
        )


def advice() -> list[str]:
    """What is missing and how to get it, a line each."""
    faults = {gpu.name: check_health(gpu.description).fault for gpu in discover() if gpu.limits.is_gpu}
    notes = [f"{name} is used only if named: its driver {fault}." for name, fault in faults.items() if fault]
    return _device_list.findings().advice + notes


def _search() -> Findings:
    if fault := check_health().fault:
        return Findings([], [f"OpenCL is left out: one of its drivers {fault} when it loads. {_HOW_TO_FIX}"])
    try:
        import pyopencl as cl

        from portalazy.backends.opencl.driver import OpenClBackend, is_gpu, shares_memory, unsuitability

        _keep_invokers_in_memory(cl)
    except (ImportError, OSError) as error:
        return Findings([], [f"pyopencl does not load ({error}): pip install pyopencl"])

    try:
        platforms = cl.get_platforms()
    except cl.Error:  # This is how the loader says that it has no driver.
        platforms = []
    devices, notes = [], []
    for platform in platforms:
        try:
            for device in platform.get_devices():
                # OpenCL 1.0 cannot be asked for its version of C.
                is_modern = _version(device.version) >= (1, 1) and _version(device.opencl_c_version) >= (1, 2)
                if not (device.available and device.compiler_available and is_modern):
                    notes.append(f"{device.name.strip()} is left out: it is busy, or cannot compile OpenCL C 1.2.")
                elif reason := unsuitability(device):
                    notes.append(f"{device.name.strip()} is left out: {reason}.")
                else:
                    devices.append(device)
        except cl.Error as error:
            notes.append(f"The OpenCL driver {platform.name.strip()} fails to list its devices ({error}).")
    devices.sort(key=lambda device: (not is_gpu(device), shares_memory(device)))

    if not any("NVIDIA" in platform.name for platform in platforms):
        notes += _unregistered_nvidia_driver(Path(os.sep))
    if not any(map(is_gpu, devices)):
        notes.append(f"No OpenCL {'GPU' if devices else 'device'} was found. {_HOW_TO_GET_A_DRIVER}")
    return Findings([OpenClBackend(index, device, _device_list) for index, device in enumerate(devices)], notes)


class _Invokers(dict[Any, Any]):
    store_if_not_present = dict.setdefault


def _keep_invokers_in_memory(cl: Any) -> None:
    """Keep pyopencl from caching its launch code in a database, where it fails if that is read-only or damaged."""
    if "pyopencl.invoker" in sys.modules or not hasattr(cl, "_PYOPENCL_NO_CACHE"):
        return
    chosen, cl._PYOPENCL_NO_CACHE = cl._PYOPENCL_NO_CACHE, True
    try:
        vars(importlib.import_module("pyopencl.invoker"))["invoker_cache"] = _Invokers()
    finally:
        cl._PYOPENCL_NO_CACHE = chosen


def _is_started_by_others() -> bool:
    """Whether the program has used OpenCL by itself. Only Linux can tell, so elsewhere an import counts as a use."""
    if "pyopencl" not in sys.modules:
        return False
    try:
        return bool(_DRIVER_LIBRARY.search(Path("/proc/self/maps").read_text(errors="replace")))
    except OSError:
        return True


def _version(text: str) -> tuple[int, ...]:
    """The version in a string such as `OpenCL C 1.2 PoCL`."""
    found = re.search(r"(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def _unregistered_nvidia_driver(root: Path) -> list[str]:
    """Advice for a container that has NVIDIA's library, but not the file that tells the OpenCL loader about it."""
    if not any(os.path.exists(root / folder / _NVIDIA_LIBRARY) for folder in _LIBRARY_FOLDERS):
        return []
    return [
        f"NVIDIA's OpenCL driver is installed but not registered: mkdir -p ~/icd && echo {_NVIDIA_LIBRARY} > "
        "~/icd/nvidia.icd && export OCL_ICD_VENDORS=~/icd"
    ]


_device_list = DeviceList("OpenCL", _search, _is_started_by_others)
