"""Builds OpenCL C into a shared library for this CPU, with the clang and the linker in the ziglang wheel."""

import contextlib
import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from portalazy import _cache as disk
from portalazy.backends import processes
from portalazy.backends.cpu.shared_library import System

_FLAGS = (
    *("-x", "cl", "-cl-std=CL1.2", "-cl-no-stdinc", "-Xclang", "-cl-ext=+cl_khr_fp64", "-O2", "-w"),
    # The library links against nothing, so clang must not call into a C runtime.
    *("-ffreestanding", "-fno-builtin", "-fno-math-errno", "-fno-stack-protector", "-fvisibility=hidden"),
    "-fno-strict-aliasing",
    # Kernels arrive vectorised and unrolled; looking for more only costs compile time.
    *("-fno-slp-vectorize", "-fno-vectorize", "-fno-unroll-loops", "-fomit-frame-pointer", "-ffp-contract=off"),
)
_ROOM_TO_BUILD = 2**20
_LOADED_PREFIX = "portalazy-loaded-"
_SURELY_LOADED_SECONDS = 3600


@dataclass(frozen=True)
class Toolchain:
    """The compiler, set up for one system and processor."""

    version: str
    system: System
    target_flags: tuple[str, ...]  # They select the system and the processor.
    processor: str
    features: frozenset[str]

    @property
    def simd_bytes(self) -> int:
        return 64 if "avx512dq" in self.features else 32 if "avx2" in self.features else 16

    def load(self, text: str, exports: Sequence[str]) -> ctypes.CDLL:
        """Compile the text, or take it from the disk cache, and load it as a library."""
        compiler = " ".join((self.version, *_FLAGS, *self.target_flags, self.system.runtime))
        device = " ".join((self.system.platform, self.processor, *sorted(self.features)))
        return _load_library(disk.cached(text, compiler, device, lambda: self.build(text, exports)))

    def build(self, text: str, exports: Sequence[str]) -> bytes:
        with processes.folder("portalazy-") as folder:
            compiled, library = os.path.join(folder, "kernel.o"), os.path.join(folder, "kernel.library")
            flags = (*_FLAGS, *self.target_flags, "-fstack-usage")
            _zig("clang", *flags, "-c", "-", "-o", compiled, text=text + self.system.runtime)
            self._check_stack(Path(folder, "kernel.su").read_text(encoding="utf-8", errors="replace"))
            _zig(*self.system.link_command(compiled, library, exports))
            return Path(library).read_bytes()

    def _check_stack(self, frames: str) -> None:
        """Refuse a kernel that could overflow its stack, which would kill the process.

        `frames` is clang's report of each function's frame size. No kernel recurses, so their sum is an upper bound.
        """
        most, needed = self.system.most_stack_bytes, sum(map(int, re.findall(r"\t(\d+)\t", frames)))
        if most and needed > most:
            raise ValueError(
                f"This formula's kernel needs {needed:,} bytes of stack, and on this system a thread is sure of only "
                f"{most:,}. Split the formula into several reductions."
            )


@cache
def toolchain(processor: str = "native", system: System | None = None) -> Toolchain:
    """Ask clang what it would compile for, which is what a cached binary depends on. The default is this system."""
    report = _zig("clang", "--version")
    machine = re.findall(r"Target: ([^-]+)", report)[0]
    system = system or System(sys.platform, "aarch64" if machine == "arm64" else machine)
    target_flags = (*system.flags, f"-march={processor}" if system.machine == "x86_64" else f"-mcpu={processor}")
    command = _zig("clang", *target_flags, "-###", "-x", "c", "-c", "-")
    name = re.search(r'"-target-cpu" "([^"]+)"', command)
    features = frozenset(re.findall(r'"-target-feature" "\+([^"]+)"', command))
    # A named processor implies features that the command does not list.
    macros = _zig("clang", *target_flags, "-dM", "-E", "-x", "c", "-")
    features |= {feature for feature in ("sse2", "avx2", "avx512dq") if f"__{feature.upper()}__" in macros}
    if "avx512dq" in features:
        target_flags += ("-mprefer-vector-width=512",)
    return Toolchain(" ".join(report.splitlines()[:2]), system, target_flags, name[1] if name else processor, features)


def _zig(*arguments: str, text: str = "") -> str:
    """Run zig with `text` as its input, and return what it prints."""
    # Found, not imported: machines that only run GPU kernels need not have it.
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise RuntimeError("The cpu device compiles with the ziglang package, which is missing: pip install ziglang")
    program = Path(package.origin).with_name("zig.exe" if sys.platform == "win32" else "zig")
    with tempfile.TemporaryFile() as source:
        source.write(text.encode())
        source.seek(0)
        streams = {"stdin": source, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with processes.started([program, *arguments], **streams) as process:
            said = process.communicate()[0].decode(errors="replace")  # Its messages have paths in them.
    if process.returncode and shutil.disk_usage(tempfile.gettempdir()).free < _ROOM_TO_BUILD:
        raise RuntimeError(f"Cannot compile a kernel: {tempfile.gettempdir()} is full. Set TMPDIR to another folder.")
    if process.returncode:
        raise RuntimeError(f"zig {arguments[0]} failed on a kernel for cpu; please report this:\n{said}")
    return said


def _load_library(binary: bytes) -> ctypes.CDLL:
    """Load a private copy, so that nothing done to the cache can reach running code."""
    failures = []
    # Hardened systems forbid running code from the temporary folder.
    for parent in (None, disk.directory()):
        try:
            if sys.platform == "win32":
                _remove_old_copies(parent or Path(tempfile.gettempdir()))
            with processes.folder(_LOADED_PREFIX, parent) as folder:
                path = Path(folder, "kernel.library")
                path.write_bytes(binary)
                return ctypes.CDLL(str(path))
        except OSError as failure:
            failures.append(str(failure))
    raise RuntimeError(
        f"Cannot load a compiled kernel ({'; '.join(failures)}). "
        "Set PORTALAZY_CACHE_DIR to a folder that you can write to and run code from."
    )


@cache
def _remove_old_copies(parent: Path) -> None:
    """Windows cannot delete a loaded library, so each process leaves its copies to a later one."""
    for folder in parent.glob(f"{_LOADED_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _SURELY_LOADED_SECONDS:
                shutil.rmtree(folder)
