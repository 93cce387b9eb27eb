"""Emulates the cpu device of another operating system or processor, on x86-64 Linux.

Kernels are planned, compiled and linked as they would be there. Their machine code then runs in host.c, under qemu-user
if it is for Arm, on a stack like that system's. The system's own loader and Python take no part.
"""

import math
import mmap
import os
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from portalazy.backends import cpu
from portalazy.backends.cpu import zig
from portalazy.backends.cpu.shared_library import System
from tools.ports.images import image

# Each with the oldest processor that is common there.
SYSTEMS = {
    "Linux on Arm": (System("linux", "aarch64"), "cortex-a72"),
    "macOS on Arm": (System("darwin", "aarch64"), "apple-m1"),
    "macOS on x86-64": (System("darwin", "x86_64"), "nehalem"),
    "Windows on x86-64": (System("win32", "x86_64"), "haswell"),
    "Windows on Arm": (System("win32", "aarch64"), "cortex-a76"),
}

_STACK_BYTES = {"linux": 8 << 20, "darwin": 512 << 10, "win32": 1 << 20}
_CODE_BYTES, _MEMORY_BYTES = 1 << 28, 1 << 31  # Only what is touched takes room.


@cache
def _host_program(machine: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        compiled, program = f"{folder}/host.o", f"{folder}/host"
        flags = (f"--target={machine}-linux-gnu", "-O1", "-ffreestanding", "-fno-stack-protector")
        zig._zig("clang", *flags, "-c", str(Path(__file__).with_name("host.c")), "-o", compiled)
        zig._zig("ld.lld", "-static", compiled, "-o", program)
        return Path(program).read_bytes()


class _Host:
    """The process that runs host.c, and the memory shared with it: first libraries, then one queue's arrays."""

    def __init__(self, toolchain: zig.Toolchain) -> None:
        self._toolchain, system = toolchain, toolchain.system
        self._folder = tempfile.TemporaryDirectory()
        program = Path(self._folder.name, "host")
        program.write_bytes(_host_program(system.machine))
        program.chmod(0o700)
        command = ["qemu-aarch64", "-cpu", "max"] * (system.machine == "aarch64") + [str(program)]
        with open(os.memfd_create("kernels"), "r+b") as file:
            file.truncate(_MEMORY_BYTES)
            self.memory = mmap.mmap(file.fileno(), 0)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            self._process = subprocess.Popen(command, pass_fds=[file.fileno()], **pipes)
            self.base = self._ask(
                file.fileno(), _MEMORY_BYTES, _STACK_BYTES[system.platform], system.platform == "win32"
            )
        self._end_of_code = mmap.PAGESIZE  # The first page is for blocks of arguments.

    def _ask(self, *words: int) -> int:
        self._process.stdin.write(struct.pack(f"{len(words)}q", *words))
        answer = self._process.stdout.read(8)
        if not answer:
            raise RuntimeError(f"A kernel crashed: its process ended with status {self._process.wait()}.")
        return int.from_bytes(answer, "little")

    def load(self, text: str, exports: Sequence[str]) -> dict[str, Any]:
        """Replaces the toolchain's `load`.

        No address is used twice, since qemu would keep the code that it had translated.
        """
        loaded = image(self._toolchain.system.platform, self._toolchain.build(text, exports))
        start = self._end_of_code + 16 * mmap.PAGESIZE
        for offset, content in loaded.segments:
            self.memory[start + offset : start + offset + len(content)] = content
            self._end_of_code = max(self._end_of_code, start + offset + len(content))
        self._end_of_code += -self._end_of_code % mmap.PAGESIZE
        assert self._end_of_code <= _CODE_BYTES

        def function(address: int) -> Any:
            def call(block: Any) -> None:
                self.memory[: len(bytes(block))] = bytes(block)
                self._ask(address, self.base)

            return call

        return {name: function(self.base + start + loaded.exports[name]) for name in exports}

    def close(self) -> None:
        self._process.communicate()
        self._folder.cleanup()


class _Queue(cpu._Queue):
    takes_addresses = False

    def __init__(self, host: _Host) -> None:
        super().__init__(1)
        self._host, self._end = host, _CODE_BYTES

    def read(self, array: Any) -> int:
        address = self.allocate(array.shape, array.dtype)
        self._arrays[address][...] = array
        return address

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> int:
        array = np.frombuffer(self._host.memory, dtype, math.prod(shape), self._end).reshape(shape)
        address = self._host.base + self._end
        self._arrays[address] = array
        self._end += array.nbytes // 128 * 128 + 128
        return address

    def launch(self, kernel: Any, groups: int, arguments: Sequence[Any], work: float) -> None:
        super().launch(kernel, groups, arguments, 0)  # Little work stays on this thread.

    def fetch(self, buffer: int) -> Any:
        return self._arrays[buffer].copy()


class ForeignCpu(cpu.CpuBackend):
    """The cpu device of one of SYSTEMS. Use it in a `with` block, and from one thread."""

    def __init__(self, name: str) -> None:
        super().__init__()
        system, processor = SYSTEMS[name]
        toolchain = zig.toolchain(processor, system)
        self.description = f"{name}, {processor}"
        self.limits = replace(self.limits, simd_bytes=toolchain.simd_bytes, workers=1)
        self._toolchain = self._host = _Host(toolchain)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._host.close()

    def queue(self) -> _Queue:
        return _Queue(self._host)
