"""Compiles for GPUs that this machine lacks, with their makers' compilers, and reads what resources a kernel uses."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import ziglang

from portalazy._compiler.planning import dialect
from portalazy._compiler.planning.dialect import Dialect
from portalazy._compiler.planning.target import Limits
from portalazy.backends.cuda import H100, nvrtc
from tools.ports.images import elf_sections

# The least that OpenCL lets a GPU offer, with a common group size.
SMALLEST = Limits(
    is_gpu=True,
    compute_units=2,
    simd_bytes=0,
    max_group_size=256,
    local_bytes=32 << 10,
    argument_bytes=1024,
    max_allocation=128 << 20,
    float64=True,
    constant_bytes=64 << 10,
    constant_arguments=8,
)

_ROCM = Path("/usr/lib/x86_64-linux-gnu/amdgcn/bitcode")
_OPTIONS = ("-cl-std=CL1.2", "-w")


class Usage(NamedTuple):
    """The resources that one kernel uses."""

    registers: int  # Of 32 bits, for a work-item. Intel's compiler tells only how many there are at the width it chose.
    scratch: int  # Bytes of private arrays and spilt registers that went to memory, for a work-item.
    local: int  # Bytes, for a group.


@dataclass(frozen=True)
class Gpu:
    """A model of GPU: its language, its limits, and the function that compiles for it."""

    name: str
    dialect: Dialect
    limits: Limits
    compiler: Callable[[str, str], dict[str, Usage]]

    def compile(self, text: str) -> dict[str, Usage]:
        """What each kernel uses, by name. Raises `RuntimeError` with the log if the text does not compile."""
        return self.compiler(text, self.name)

    def faults(self, usage: dict[str, Usage], may_use_scratch: bool, expected: str = "fold") -> list[str]:
        """A line for each resource that a kernel overuses. `expected` names a kernel that must be there.

        Intel's compiler accepts too much local memory without an error.
        """
        found = [] if expected in usage else [f"the compiler reports no {expected}, only {sorted(usage)}"]
        for name, (_, scratch, local) in usage.items():
            found += [f"{name} takes {local} bytes of local memory"] * (local > self.limits.local_bytes)
            found += [f"{name} takes {scratch} bytes of scratch"] * (scratch > 0 and not may_use_scratch)
        return found


def absent_packages() -> list[str]:
    """The Debian packages that these tools need and the machine lacks."""
    found = {
        "rocm-device-libs": _ROCM.is_dir(),
        "libclang-common-14-dev": _opencl_header(),
        "intel-opencl-icd": shutil.which("ocloc"),
        "oclgrind": shutil.which("oclgrind"),
        "qemu-user": shutil.which("qemu-aarch64"),
    }
    return [package for package, is_here in found.items() if not is_here]


def _run(*command: object, text: str = "", folder: str | None = None) -> str:
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True, cwd=folder, check=False)
    if done.returncode:
        raise RuntimeError(f"{Path(str(command[0])).name} failed:\n{done.stderr}{done.stdout[-4000:]}")
    return done.stdout


def _opencl_header() -> Path | None:
    return min(Path("/usr/lib").glob("llvm-*/lib/clang/*/include/opencl-c-base.h"), default=None)


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern + r"\s*(\d+)", text)
    if not found:
        raise RuntimeError(f"The compiler's report has no {pattern!r}:\n{text}")
    return int(found[1])


def amd_assembly(text: str, processor: str, *more_options: str) -> str:
    """Compile OpenCL C to AMD assembly, with AMD's device libraries and the ziglang wheel's copy of ROCm's LLVM back
    end.
    """
    # Debian 12's libraries predate gfx1100. They only compare this number with older ones, so the newest will do.
    version = min(processor.removeprefix("gfx"), "1036") if processor != "gfx90a" else "90a"
    settings = ("daz_opt_off", "unsafe_math_off", "finite_only_off", "correctly_rounded_sqrt_on", "abi_version_500")
    settings += (f"wavefrontsize64_{'on' if processor == 'gfx90a' else 'off'}", f"isa_version_{version}")
    libraries = (_ROCM / f"{name}.bc" for name in ("opencl", "ocml", "ockl", *(f"oclc_{name}" for name in settings)))
    assembly = _run(
        Path(ziglang.__file__).with_name("zig"),
        *("clang", "-x", "cl", *_OPTIONS, "-cl-fp32-correctly-rounded-divide-sqrt", "-O3", "-S", "-", "-o", "-"),
        *("-target", "amdgcn-amd-amdhsa", f"-mcpu={processor}", "-mcode-object-version=5", "-nogpulib", *more_options),
        *("-cl-no-stdinc", "-include", _opencl_header(), "-Xclang", "-fdeclare-opencl-builtins"),
        *(flag for library in libraries for flag in ("-Xclang", "-mlink-builtin-bitcode", "-Xclang", library)),
        text=text,
    )
    # Assembly is not linked, so a function that the libraries lack would pass in silence.
    if missing := set(re.findall(r"(\w+)@(?:gotpc)?rel32", assembly)) - set(re.findall(r"(?m)^(\w+):", assembly)):
        raise RuntimeError(f"Undefined for {processor}: {', '.join(sorted(missing))}")
    return assembly


def amd_usage(assembly: str) -> dict[str, Usage]:
    """Each kernel's resources, from the metadata at the end of AMD assembly."""
    keys = (r"\.vgpr_count:", r"\.private_segment_fixed_size:", r"\.group_segment_fixed_size:")
    kernels = re.split(r"(?m)^  - ", assembly.partition("amdhsa.kernels:")[2].partition("amdhsa.target")[0])[1:]
    return {re.findall(r"\.symbol: +(\w+)", each)[0]: Usage(*(_number(key, each) for key in keys)) for each in kernels}


def _amd(text: str, processor: str) -> dict[str, Usage]:
    return amd_usage(amd_assembly(text, processor))


def _intel(text: str, device: str) -> dict[str, Usage]:
    """Compile with Intel's `ocloc`, and read each kernel's resources from the binary."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cl").write_text(text)
        output = ("-output", "k", "-output_no_suffix", "--format", "zebin")
        # As the backend asks on such a device.
        options = " ".join((*_OPTIONS, "-DINTEL_GPU", *["-DSUB_GROUP_SIZE=16"] * (device == "pvc")))
        _run("ocloc", "compile", "-file", "k.cl", "-device", device, *output, "-options", options, folder=folder)
        report = elf_sections(Path(folder, "k").read_bytes())[".ze_info"].content.decode()
    register_bytes, usage = 64 if device == "pvc" else 32, {}
    for each in re.split(r"(?m)^  - name: +", re.split(r"\nfunctions:|\nkernels_misc_info:", report)[0])[1:]:
        if each.startswith("Intel_Symbol_Table"):
            continue
        width, buffers = _number("simd_size:", each), each.partition("per_thread_memory_buffers:")[2]
        sizes = re.findall(r" size: +(\d+)(\s+is_simt_thread: +true)?", buffers)
        usage[each.split()[0]] = Usage(
            _number("grf_count:", each) * register_bytes // (4 * width),
            sum(int(size) if is_per_item else -(-int(size) // width) for size, is_per_item in sizes),
            _number("slm_size:", each) if "slm_size:" in each else 0,
        )
    return usage


def nvidia_binary(text: str, target: str, *more_options: str) -> tuple[bytes, dict[str, Usage]]:
    """The cubin, and what the log of the assembler inside NVRTC says of each kernel."""
    cubin, log = nvrtc.build(text, target, "--ptxas-options=--verbose", "--no-cache", *more_options)
    return cubin, {
        each.partition("'")[0]: Usage(
            _number("Used", each),
            int(re.findall(r"(\d+) bytes stack frame", each)[0]),
            sum(map(int, re.findall(r"(\d+) bytes smem", each))),
        )
        for each in log.split("Compiling entry function '")[1:]
    }


def _nvidia(text: str, target: str) -> dict[str, Usage]:
    return nvidia_binary(text, target)[1]


_AMD = replace(SMALLEST, compute_units=40, local_bytes=64 << 10, registers=255)
_INTEL = replace(SMALLEST, compute_units=96, max_group_size=512, local_bytes=64 << 10, argument_bytes=2048)

OPENCL = (
    *(Gpu(name, dialect.OPENCL, _AMD, _amd) for name in ("gfx90a", "gfx1030", "gfx1100")),
    *(Gpu(name, dialect.OPENCL, replace(_INTEL, float64=name == "pvc"), _intel) for name in ("tgllp", "dg2", "pvc")),
)
NVIDIA = Gpu("sm_90", dialect.CUDA, H100, _nvidia)
