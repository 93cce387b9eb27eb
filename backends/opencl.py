"""The opencl:N devices: finding them, and saying what is missing. pyopencl is imported when they are first sought."""

import os
import re
from pathlib import Path

from portalazy.backends.interface import Backend
from portalazy.backends.survey import Findings, Survey

_NVIDIA_LIBRARY = "libnvidia-opencl.so.1"
_LIBRARY_FOLDERS = ("usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib64", "usr/local/nvidia/lib64")
_HOW_TO_GET_A_DRIVER = (
    "OpenCL comes with NVIDIA's driver, with ROCm and with Intel's compute runtime; "
    "Debian and Ubuntu have intel-opencl-icd and, for CPUs, pocl-opencl-icd."
)


def discover() -> list[Backend]:
    """The OpenCL devices: discrete GPUs, then integrated ones, then the rest."""
    return _survey.findings().backends


def advice() -> list[str]:
    """What is missing and how to get it, a line each."""
    return _survey.findings().advice


def _search() -> Findings:
    try:
        import pyopencl as cl

        from portalazy.backends.opencl_driver import OpenClBackend, is_gpu, shares_memory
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
                if device.available and device.compiler_available and _version(device.opencl_c_version) >= (1, 2):
                    devices.append(device)
                else:
                    notes.append(f"{device.name.strip()} is left out: it is busy, or cannot compile OpenCL C 1.2.")
        except cl.Error as error:
            notes.append(f"The OpenCL driver {platform.name.strip()} fails to list its devices ({error}).")
    devices.sort(key=lambda device: (not is_gpu(device), shares_memory(device)))

    if not any("NVIDIA" in platform.name for platform in platforms):
        notes += _unregistered_nvidia_driver(Path(os.sep))
    if not any(map(is_gpu, devices)):
        notes.append(f"No OpenCL {'GPU' if devices else 'device'} was found. {_HOW_TO_GET_A_DRIVER}")
    return Findings([OpenClBackend(index, device, _survey) for index, device in enumerate(devices)], notes)


def _version(text: str) -> tuple[int, ...]:
    """Of a string such as `OpenCL C 1.2 PoCL`."""
    found = re.search(r"(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def _unregistered_nvidia_driver(root: Path) -> list[str]:
    """Containers often have NVIDIA's library without the file that tells the OpenCL loader about it."""
    if not any(os.path.exists(root / folder / _NVIDIA_LIBRARY) for folder in _LIBRARY_FOLDERS):
        return []
    return [
        f"NVIDIA's OpenCL driver is installed but not registered: mkdir -p ~/icd && echo {_NVIDIA_LIBRARY} > "
        "~/icd/nvidia.icd && export OCL_ICD_VENDORS=~/icd"
    ]


_survey = Survey("OpenCL", _search)
