"""The cpu device: kernels built by `zig` and called through ctypes, with no driver and no system compiler."""

import ctypes
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy import _progress
from portalazy._compiler.planning.dialect import CPU
from portalazy._compiler.planning.target import Limits, Source
from portalazy.backends.cpu import threads, zig
from portalazy.backends.interface import Backend, Queue

# Waking a thread costs about as long as this many operations take.
_WORK_PER_THREAD = 4e6
# Threads take about this many operations at a time, so that they rarely touch the shared counter.
_WORK_PER_STEP = 2e5
# Above this many operations for each thread, the caller only watches the others, so that Ctrl-C can reach it.
_WATCHED_WORK = 1e9
_ERRATIC_MARGIN = 10  # Watching costs 0.1 ms, so only kernels that may be far slower than estimated start sooner.
_STATUS_WORDS = 16  # The size of each worker's status record, which has cache lines to itself.
_CACHE_LINE, _LEAST_ALIGNED_BYTES = 64, 2**20
_SLOT_FORMATS = {"P": "Q", "q": "q", "f": "f4x", "d": "d"}


@dataclass(frozen=True)
class _Kernel:
    function: Callable[[Any], None]
    # The layout of the kernel's one argument: the next group, the group count, the step, the next worker, the address
    # of the status records or 0, and then 8 bytes for each of the launch's arguments.
    block: struct.Struct
    block_type: Any
    margin: int  # How many times slower than estimated it may be.


def _address(array: NDArray[Any]) -> int:
    """The array's address, by the buffer protocol where possible: that takes a third of the time of `ctypes.data`."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # It is read-only, or empty.
        return array.ctypes.data


def _run_watched(kernel: _Kernel, block: Any, count: int) -> None:
    """Run a long kernel on `count` other threads, while this one reports progress and can take a Ctrl-C.

    After each tile of columns, a worker adds their number to the first word of its status record. It stops if the
    second word is set.
    """
    statuses = np.zeros((count, _STATUS_WORDS), np.int64)
    block[4] = _address(statuses)

    def stop() -> None:
        statuses[:, 1] = 1

    threads.run_watched(partial(kernel.function, block), count, lambda: _progress.report(statuses[:, 0].sum()), stop)


class _Queue(Queue):
    """The queue of the cpu device. Its buffers are the addresses of arrays, which it keeps alive."""

    takes_addresses = True

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._arrays: dict[int, NDArray[Any]] = {}
        self._inputs: list[NDArray[Any]] = []

    def read(self, array: NDArray[Any]) -> int:
        flags = array.flags
        if not (flags.c_contiguous and flags.aligned):
            array = array.copy()
        self._inputs.append(array)
        return _address(array)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> int:
        array = np.empty(shape, dtype)
        if self.may_return_views and (size := array.nbytes) >= _LEAST_ALIGNED_BYTES:
            # NumPy aligns to 16 bytes, so that every whole vector would straddle two cache lines.
            del array
            padded = np.empty(size + _CACHE_LINE, np.uint8)
            array = np.ndarray(shape, dtype, padded, -_address(padded) % _CACHE_LINE)
        address = _address(array)
        self._arrays[address] = array
        return address

    def scratch(self, size: int) -> int:
        return -(-self.allocate((size + 127,), "uint8") // 128) * 128

    def launch(self, kernel: _Kernel, groups: int, arguments: Sequence[Any], work: float) -> None:
        step = int(groups * _WORK_PER_STEP / (work + 1)) or 1
        block = kernel.block_type()
        kernel.block.pack_into(block, 0, 0, groups, step if step < groups else groups, 0, 0, *arguments)
        count = work >= _WORK_PER_THREAD and min(self._cores, groups, int(work / _WORK_PER_THREAD))
        if not count:
            kernel.function(block)
        elif work * kernel.margin > _WATCHED_WORK * count:
            _run_watched(kernel, block, count)
        else:
            threads.run_together(partial(kernel.function, block), count)

    def fetch(self, buffer: int) -> NDArray[Any]:
        return self._arrays[buffer]


class CpuBackend(Backend):
    name = "cpu"
    dialect = CPU
    assumed_speed = None
    runs_in_process = True

    def __init__(self, processor: str = "native") -> None:
        """`processor` is a name that clang knows; tests give an older one to reach the narrower vectors."""
        self._toolchain = zig.toolchain(processor)
        self._cores = threads.allowed_cores()
        simd_bytes = self._toolchain.simd_bytes
        self.description = f"{self._toolchain.processor}, {self._cores} threads, {8 * simd_bytes}-bit vectors"
        self.limits = Limits(
            is_gpu=False,
            compute_units=self._cores,
            simd_bytes=simd_bytes,
            max_group_size=1,
            local_bytes=0,
            argument_bytes=8 * 512,
            max_allocation=sys.maxsize,
            float64=True,
            workers=self._cores,
            free_additions=self._toolchain.processor.startswith("znver"),
        )

    def compile(self, source: Source) -> Mapping[str, _Kernel]:
        library = self._toolchain.load(source.text, [f"run_{entry.name}" for entry in source.entries])
        kernels, margin = {}, _ERRATIC_MARGIN if source.is_erratic else 1
        for entry in source.entries:
            function = library[f"run_{entry.name}"]
            function.restype = None
            block = struct.Struct("=qqqqQ" + "".join(_SLOT_FORMATS[letter] for letter in entry.parameters))
            kernels[entry.name] = _Kernel(function, block, ctypes.c_int64 * (block.size // 8), margin)
        return kernels

    def queue(self) -> Queue:
        return _Queue(self._cores)
