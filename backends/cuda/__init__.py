"""The cuda:N devices: finding them, and saying what is missing."""

import sys

from portalazy._compiler.planning.target import Limits
from portalazy.backends.cuda import nvrtc
from portalazy.backends.cuda.driver import ARGUMENT_BYTES, REGISTERS, CudaBackend, DriverError, call
from portalazy.backends.cuda.nvrtc import compile_source
from portalazy.backends.enumeration import DeviceList, Findings
from portalazy.backends.interface import Backend

__all__ = ["H100", "CudaBackend", "advice", "compile_source", "discover"]

_INSTALL_13 = "pip install 'portalazy[cuda]'"
_INSTALL_12 = "pip install 'portalazy[cuda12]'"
_DOWNGRADE = f"pip uninstall nvidia-cuda-nvrtc && {_INSTALL_12}"  # With both installed, the newer NVRTC is loaded.

# For planning and compiling where there is no GPU. Its compute capability is 90.
H100 = Limits(
    is_gpu=True,
    compute_units=132,
    simd_bytes=0,
    max_group_size=1024,
    local_bytes=48 * 1024,
    argument_bytes=ARGUMENT_BYTES,
    max_allocation=80 * 10**9,
    float64=True,
    memory=80 * 10**9,
    registers=REGISTERS,
    tensor_cores=True,
)


def discover() -> list[Backend]:
    """The NVIDIA GPUs that can be compiled for, numbered as torch numbers them."""
    return _device_list.findings().backends


def advice() -> list[str]:
    """What is missing and how to get it, a line each."""
    return _device_list.findings().advice


def _search() -> Findings:
    if sys.platform == "darwin":
        return Findings([], [])
    try:
        call("cuInit", 0)
        driver_major = call("cuDriverGetVersion") // 1000
        found = [CudaBackend(index, _device_list) for index in range(call("cuDeviceGetCount"))]
    except ImportError:
        return _none(f"NVIDIA GPUs need the package cuda-bindings: {_INSTALL_13}")
    except DriverError as error:
        return _none(f"NVIDIA's driver offers no GPU: {error} Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    except (RuntimeError, OSError):  # Which one says that libcuda is absent depends on cuda-bindings' version.
        return _none(
            "No NVIDIA driver for CUDA 12 or later was found. An NVIDIA GPU needs one from nvidia.com/drivers."
        )

    try:
        compiler_major, oldest = nvrtc.version()[0], min(nvrtc.architectures())
    except (ImportError, RuntimeError, OSError):
        return _none(f"NVIDIA's compiler NVRTC was not found: {_INSTALL_13 if driver_major > 12 else _INSTALL_12}")
    if compiler_major > driver_major:
        return _none(
            f"NVIDIA's driver is for CUDA {driver_major} and cannot run what NVRTC {compiler_major} compiles. "
            f"Update the driver, or: {_DOWNGRADE}"
        )
    too_old = [
        f"{gpu.description} is too old for NVRTC {compiler_major}. For compute capability 5.0 and up: {_DOWNGRADE}"
        for gpu in found
        if gpu.architecture < oldest
    ]
    # No context can be made on these, and the driver would say only CUDA_ERROR_UNKNOWN.
    prohibited = [
        f"{gpu.name} is left out: its compute mode is Prohibited. See nvidia-smi --compute-mode."
        for gpu in found
        if gpu.is_prohibited
    ]
    usable: list[Backend] = [gpu for gpu in found if gpu.architecture >= oldest and not gpu.is_prohibited]
    return Findings(usable, too_old + prohibited)


def _none(reason: str) -> Findings:
    return Findings([], [reason])


_device_list = DeviceList("CUDA", _search)
