"""Builds OpenCL C into a shared library for this CPU, with the clang and the linker in the ziglang wheel."""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from portalazy import _cache as disk

_FLAGS = (
    *("-x", "cl", "-cl-std=CL1.2", "-cl-no-stdinc", "-Xclang", "-cl-ext=+cl_khr_fp64", "-O2", "-w"),
    # The library links against nothing, so clang must not call into a C runtime.
    *(
        "-ffreestanding",
        "-fno-builtin",
        "-fno-math-errno",
        "-fno-strict-aliasing",
        "-fno-stack-protector",
        "-mno-stack-arg-probe",
    ),
    # Kernels arrive vectorised and unrolled; looking for more only costs compile time.
    *("-fno-slp-vectorize", "-fno-vectorize", "-fno-unroll-loops", "-fomit-frame-pointer", "-ffp-contract=off"),
)


@dataclass(frozen=True)
class Toolchain:
    """The compiler, aimed at one processor."""

    version: str
    aim: tuple[str, ...]  # The flags that select the processor.
    processor: str
    features: frozenset[str]

    @property
    def simd_bytes(self) -> int:
        return 64 if "avx512dq" in self.features else 32 if "avx2" in self.features else 16

    def load(self, text: str, exports: Sequence[str]) -> ctypes.CDLL:
        compiler = " ".join((self.version, *_FLAGS, *self.aim))
        device = " ".join((sys.platform, self.processor, *sorted(self.features)))
        return _load_library(disk.cached(text, compiler, device, lambda: self._build(text, exports)))

    def _build(self, text: str, exports: Sequence[str]) -> bytes:
        with tempfile.TemporaryDirectory(prefix="portalazy-") as folder:
            compiled, library = os.path.join(folder, "kernel.o"), os.path.join(folder, "kernel.library")
            position_independent = () if sys.platform == "win32" else ("-fPIC",)
            _zig("clang", *_FLAGS, *self.aim, *position_independent, "-c", "-", "-o", compiled, text=text)
            _zig(*_link_command(compiled, library, exports))
            return Path(library).read_bytes()


@cache
def toolchain(processor: str = "native") -> Toolchain:
    """Ask clang what it would compile for, which is what a cached binary depends on."""
    report = _zig("clang", "--version")
    aim: tuple[str, ...] = (f"-march={processor}",) if "Target: x86_64" in report else (f"-mcpu={processor}",)
    command = _zig("clang", *aim, "-###", "-x", "c", "-c", "-")
    name = re.search(r'"-target-cpu" "([^"]+)"', command)
    features = frozenset(re.findall(r'"-target-feature" "\+([^"]+)"', command))
    # A named processor implies features that the command does not list.
    macros = _zig("clang", *aim, "-dM", "-E", "-x", "c", "-")
    features |= {feature for feature in ("sse2", "avx2", "avx512dq") if f"__{feature.upper()}__" in macros}
    if "avx512dq" in features:
        aim += ("-mprefer-vector-width=512",)
    return Toolchain(" ".join(report.splitlines()[:2]), aim, name[1] if name else processor, features)


def _link_command(compiled: str, library: str, exports: Sequence[str]) -> list[str]:
    if sys.platform == "win32":
        exported = [f"/export:{name}" for name in exports]
        return ["lld-link", "/dll", "/noentry", "/nodefaultlib", *exported, compiled, f"/out:{library}"]
    if sys.platform == "darwin":
        return ["build-lib", "-dynamic", compiled, f"-femit-bin={library}"]
    return ["ld.lld", "-shared", "--no-undefined", compiled, "-o", library]


def _zig(*arguments: str, text: str = "") -> str:
    # Found, not imported: machines that only run GPU kernels need not have it.
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise RuntimeError("The cpu device compiles with the ziglang package, which is missing: pip install ziglang")
    program = Path(package.origin).with_name("zig.exe" if sys.platform == "win32" else "zig")
    done = subprocess.run([program, *arguments], input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"zig {arguments[0]} failed on a kernel for cpu; please report this:\n{done.stderr}")
    return done.stdout + done.stderr


def _load_library(binary: bytes) -> ctypes.CDLL:
    """Load a private copy, so that nothing done to the cache can reach running code."""
    failures = []
    # Hardened systems forbid running code from the temporary folder.
    for parent in (None, disk.directory()):
        try:
            with tempfile.TemporaryDirectory(prefix="portalazy-", dir=parent, ignore_cleanup_errors=True) as folder:
                path = Path(folder, "kernel.library")
                path.write_bytes(binary)
                return ctypes.CDLL(str(path))
        except OSError as failure:
            failures.append(str(failure))
    raise RuntimeError(
        f"Cannot load a compiled kernel ({'; '.join(failures)}). "
        "Set PORTALAZY_CACHE_DIR to a folder that you can write to and run code from."
    )
