"""What the machine has. Importing this module imports neither torch nor portalazy, either of which may be broken."""

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGES = (
    *("numpy", "torch", "triton", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "pyopencl"),
    *("ziglang", "pytest", "pykeops", "geomloss", "flash-sinkhorn"),
)


def _first_match(path: str, pattern: str) -> str:
    with contextlib.suppress(OSError):
        if found := re.search(pattern, Path(path).read_text(errors="replace")):
            return found[1]
    return ""


def software() -> dict[str, Any]:
    packages = {}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    return {
        "portalazy": _first_match("portalazy/_version.py", r'__version__ = "(.*)"'),
        "system": platform.platform(),
        "processor": _first_match("/proc/cpuinfo", r"model name\s*: (.*)") or platform.processor(),
        "python": platform.python_version(),
        "NVIDIA driver": _first_match("/proc/driver/nvidia/version", r"(\d+\.\d+[.\d]*)"),
        "packages": packages,
        "settings": {name: value for name, value in os.environ.items() if name.startswith("PORTALAZY_")},
    }


def devices(kind: str) -> dict[str, Any]:
    """Describe the devices of one kind: `cpu`, `cuda` or `opencl`."""
    from portalazy._runtime.devices.discovery import DRIVERS, backend
    from portalazy.conformance import runner, tiles
    from tools.gpu_report.jobs import checks

    found, notes = ([backend(kind)], []) if kind == "cpu" else (DRIVERS[kind].discover(), DRIVERS[kind].advice())
    described = [
        {
            "name": device.name,
            "description": device.description,
            "is_gpu": device.limits.is_gpu,
            "memory": device.limits.memory,
            "tensors": str(runner.tensor_device(device)),
            "tiles": [variant.policy.matmul_mode for variant in tiles.variants(device)],
            "cases": [name for name, _ in checks.cases_of(device.name)],
        }
        for device in found
    ]
    return {"devices": described, "notes": notes, "unregistered": any("not registered" in note for note in notes)}
