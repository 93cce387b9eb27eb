"""An OpenCL device's programs, buffers and launches. Importing this module imports pyopencl."""

import math
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from portalazy import _cache as disk
from portalazy._compiler.planning.dialect import OPENCL
from portalazy._compiler.planning.target import Entry, Limits, Source
from portalazy.backends import device_copies
from portalazy.backends.enumeration import DeviceList
from portalazy.backends.interface import Backend, GroupTooLarge, Queue, gpu_policy

_SCALARS = {"P": None, "q": np.int64, "f": np.float32, "d": np.float64}
_SHARED_INPUT = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
_COPIED_INPUT = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
_SHARED_OUTPUT = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
# Integrated GPUs work in place only on memory that starts on a page and ends on a cache line.
_PAGE_BYTES = 4096
_LINE_BYTES = 64
_DRIVERS_LOCAL_BYTES = 128  # A driver may add to a kernel's local memory, and refuse only its launch.
_DOUBLE_ATOMICS = "cl_khr_int64_base_atomics"
_STATUSES = {code: name for name, code in vars(cl.status_code).items() if name.isupper()}
_SHORTAGES = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


def is_gpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.GPU)


def shares_memory(device: cl.Device) -> bool:
    try:
        return bool(device.type & cl.device_type.CPU or device.host_unified_memory)
    except cl.Error:  # The query is deprecated since OpenCL 2.0.
        return False


def unsuitability(device: cl.Device) -> str:
    """Why a device would fail or give wrong results, or "" if it is fine.

    OpenCL's embedded profile makes several features optional that our kernels need.
    """
    if "llvmpipe" in device.name:
        return "Mesa's software driver silently ends a work-item's loops after 65,535 steps"
    if not device.endian_little:
        return "its byte order is not the host's"
    if device.profile.strip() == "EMBEDDED_PROFILE" and "cles_khr_int64" not in device.extensions.split():
        return "it has no 64-bit integers"
    needed = cl.device_fp_config.INF_NAN | cl.device_fp_config.ROUND_TO_NEAREST
    return "" if device.single_fp_config & needed == needed else "it lacks NaN and infinity, or rounding to nearest"


def _has_wide_registers(device: cl.Device) -> bool:
    """Whether this is one of Intel's GPUs from Ponte Vecchio on, whose sub-groups have at least 16 work-items.

    pyopencl cannot ask for sub-group sizes. But these GPUs lack the split matrix product, which needs a size of 8.
    """
    extensions, product = device.extensions.split(), "cl_intel_subgroup_{}matrix_multiply_accumulate".format
    return product("") in extensions and product("split_") not in extensions


def _limits(device: cl.Device) -> Limits:
    gpu = is_gpu(device)
    lanes = max(device.native_vector_width_float, device.preferred_vector_width_float)
    return Limits(
        is_gpu=gpu,
        compute_units=device.max_compute_units,
        simd_bytes=0 if gpu else 4 * min(lanes, 16),
        max_group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=max(0, device.local_mem_size - _DRIVERS_LOCAL_BYTES * gpu),
        argument_bytes=device.max_parameter_size,
        # Intel's GPUs address 4 GB of a buffer unless both it and the kernel are made with special flags.
        max_allocation=min(device.max_mem_alloc_size, 2**32 - 2**13 if gpu and "Intel" in device.vendor else 2**63),
        float64="cl_khr_fp64" in device.extensions.split(),
        memory=device.global_mem_size,
        # Some room is left for the compiler's own constants, which share it.
        constant_bytes=max(0, device.max_constant_buffer_size - 4096),
        constant_arguments=max(0, device.max_constant_args - 1),
        registers=255 if re.search("NVIDIA|AMD|Advanced Micro Devices", device.vendor) else Limits.registers,
    )


@dataclass(frozen=True)
class _Kernel:
    function: cl.Kernel
    group_size: int
    # Arguments are state of the kernel object, from when they are set until the launch is queued.
    lock: threading.Lock = field(default_factory=threading.Lock)


class _Connection:
    """A device's context and command queue, made on first use and shared by the variants of its backend."""

    def __init__(self, device: cl.Device, device_list: DeviceList) -> None:
        self._device = device
        self._device_list = device_list
        self._lock = threading.Lock()
        self._opened: tuple[cl.Context, cl.CommandQueue] | None = None

    def open(self) -> tuple[cl.Context, cl.CommandQueue]:
        self._device_list.refuse_forked_child()
        if self._opened is None:
            with self._lock:
                if self._opened is None:
                    context = cl.Context([self._device])
                    self._opened = context, cl.CommandQueue(context)
        return self._opened


class OpenClBackend(Backend):
    dialect = OPENCL

    def __init__(self, index: int, device: cl.Device, device_list: DeviceList) -> None:
        platform = device.platform
        kind = "GPU" if is_gpu(device) else "CPU" if device.type & cl.device_type.CPU else "accelerator"
        self.name = f"opencl:{index}"
        self.description = f"{device.name.strip()}, {device.vendor.strip()} {kind}, through {platform.name.strip()}"
        self.limits = _limits(device)
        if self.limits.is_gpu:
            self.policy = gpu_policy()
        self.zero_copy = shares_memory(device)
        # PoCL compiles every kernel a second time when asked for its binary, and keeps a cache of its own.
        self.caches_binaries = platform.name != "Portable Computing Language"
        # Silent (-w), since some drivers print their warnings. No fast-math flag: they lose NaN and infinity.
        self.options = "-cl-std=CL1.2 -w"
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self.options += " -cl-fp32-correctly-rounded-divide-sqrt"
        if _has_wide_registers(device):  # Left to itself the compiler takes 32, however much it must spill.
            self.options += " -DSUB_GROUP_SIZE=16"
        if is_gpu(device) and "Intel" in device.vendor:  # Its `native_` functions are as accurate as kernels need.
            self.options += " -DINTEL_GPU"
        self._device = device
        self._connection = _Connection(device, device_list)

    def compile(self, source: Source) -> Mapping[str, _Kernel]:
        context, _ = self._connection.open()
        largest = min(self._device.max_work_group_size, self._device.max_work_item_sizes[0])
        if any(entry.group_size > largest for entry in source.entries):
            raise GroupTooLarge(largest)  # Some compilers would reject the source outright.
        if _DOUBLE_ATOMICS in source.text and _DOUBLE_ATOMICS not in self._device.extensions.split():
            raise TypeError(
                f"{self.name} ({self.description}) has no 64-bit atomics, which the gradient of a float64 table needs. "
                "Convert the table to float32, or call portalazy.use('cpu')."
            )
        return self._cached(context, source) if self.caches_binaries else self._build(context, source)[1]

    def queue(self) -> Queue:
        return _Queue(self, *self._connection.open())

    def _cached(self, context: cl.Context, source: Source) -> Mapping[str, _Kernel]:
        built = []

        def build() -> bytes:
            program, kernels = self._build(context, source)
            built.append(kernels)
            return bytes(program.get_info(cl.program_info.BINARIES)[0])

        device, platform = self._device, self._device.platform
        compiler = " ".join((platform.name, platform.version, device.driver_version, self.options))
        binary = disk.cached(source.text, compiler, " ".join((device.vendor, device.name, device.version)), build)
        if built:
            return built[0]
        try:
            return self._build(context, source, binary)[1]
        except (cl.Error, RuntimeError):  # A driver may refuse what another build of the same version made.
            return self._build(context, source)[1]

    def _build(
        self, context: cl.Context, source: Source, binary: bytes | None = None
    ) -> tuple[Any, Mapping[str, _Kernel]]:
        """Build a program from the source, or from a cached `binary`. Returns the program and its kernels."""
        # Below `cl.Program`, which warns of any build log, takes flags from the environment, and has a cache
        # where a stale lock stalls a build for a minute.
        program = cl._cl._Program(context, *((source.text,) if binary is None else ([self._device], [binary])))
        try:
            program._build(self.options.encode(), [self._device])
            # Apple's driver finishes compiling, and reports some errors, only when a kernel is created.
            return program, {entry.name: self._kernel(program, entry) for entry in source.entries}
        except cl.Error as error:
            log = program.get_build_info(self._device, cl.program_build_info.LOG)
            raise RuntimeError(
                f"{self.name} failed to compile a kernel ({_STATUSES.get(error.code, error.code)}). Call "
                f"portalazy.use('cpu') to go on, and please report this:\n{log}"
            ) from error

    def _kernel(self, program: Any, entry: Entry) -> _Kernel:
        function = cl.Kernel(program, entry.name)
        largest = function.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        if largest < entry.group_size:
            raise GroupTooLarge(largest)
        # Without the types, pyopencl spends over 10 µs on each scalar to find out what it is.
        function.set_scalar_arg_dtypes([_SCALARS[letter] for letter in entry.parameters])
        return _Kernel(function, entry.group_size)


class _Queue(Queue):
    def __init__(self, backend: OpenClBackend, context: cl.Context, commands: cl.CommandQueue) -> None:
        self._backend = backend
        self._context = context
        self._commands = commands
        self._buffers: list[cl.Buffer] = []
        self._kept_copies: list[cl.Buffer] = []  # Copies of resident arrays, which outlive the queue.
        self._shared_inputs: dict[tuple[int, int], cl.Buffer] = {}  # By their first and past-the-last address.
        self._outputs: dict[int, NDArray[Any]] = {}  # By the id of their buffer.
        self._launches: list[cl.Event] = []  # Those that may still be running.

    def __exit__(self, *exception: object) -> None:
        try:
            if self._launches:  # They may be working on host arrays that are about to be freed.
                self._commands.finish()
        except cl.Error as error:
            if not any(exception):  # After a fault every call may fail alike, and the first is the one to show.
                raise self._error_for(error.code) from error
        finally:
            while self._buffers:
                self._buffers.pop().release()

    def read(self, array: NDArray[Any]) -> cl.Buffer:
        size = array.nbytes
        if not size:
            return self.scratch(0)
        self._check_size(size)
        # A GPU's driver pins shared pages for writing, which fails on a file that is mapped read-only.
        is_shared = self._backend.zero_copy and (array.flags.writeable or not self._backend.limits.is_gpu)
        is_plain = array.flags.c_contiguous and array.flags.aligned
        if not (is_shared and is_plain) and (kept := device_copies.kept(array, self._backend, self._upload)):
            self._kept_copies.append(kept)
            return kept
        if not is_plain:
            array, is_shared = array.copy(), self._backend.zero_copy
        if not is_shared:
            return self._buffer(_COPIED_INPUT, size, array)
        start = array.ctypes.data
        span = (start, start + size)
        if span not in self._shared_inputs:
            # OpenCL leaves it undefined what buffers over overlapping host memory hold.
            for first, last in self._shared_inputs:
                if first < start + size and start < last:
                    return self._buffer(_COPIED_INPUT, size, array)
            self._shared_inputs[span] = self._buffer(_SHARED_INPUT, size, array)
        return self._shared_inputs[span]

    def allocate(self, shape: tuple[int, ...], dtype: str) -> cl.Buffer:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._check_size(size)
        if not (size and self._backend.zero_copy):
            array = np.empty(shape, dtype)
            buffer = self.scratch(size)
        elif self._backend.limits.is_gpu:
            pages = _page_aligned(size)
            array = pages[:size].view(dtype).reshape(shape)
            buffer = self._buffer(_SHARED_OUTPUT, pages.size, pages)
        else:
            array = np.empty(shape, dtype)
            buffer = self._buffer(_SHARED_OUTPUT, size, array)
        self._outputs[id(buffer)] = array
        return buffer

    def scratch(self, size: int) -> cl.Buffer:
        self._check_size(size)
        return self._buffer(cl.mem_flags.READ_WRITE, max(size, 1), None)  # OpenCL has no empty buffers.

    def launch(self, kernel: _Kernel, groups: int, arguments: Sequence[Any], work: float) -> None:
        sizes = (groups * kernel.group_size,), (kernel.group_size,)
        try:
            with kernel.lock:
                self._launches.append(kernel.function(self._commands, *sizes, *arguments))
        except cl.Error as error:
            raise self._error_for(error.code) from error

    def fetch(self, buffer: cl.Buffer) -> NDArray[Any]:
        array = self._outputs[id(buffer)]
        if array.size:
            try:
                # Reading a shared buffer into its own host memory copies nothing. OpenCL allows it as the one-command
                # equivalent of a map and an unmap.
                cl.enqueue_copy(self._commands, array, buffer)
                # The read may succeed after a kernel that was stopped: only the kernel's own event is sure to tell.
                failed = [status for launch in self._launches if (status := launch.command_execution_status) < 0]
            except cl.Error as error:
                raise self._error_for(error.code) from error
            if failed:
                raise self._error_for(failed[0])
            self._launches.clear()
        return array

    def _error_for(self, code: int) -> Exception:
        """The exception for an OpenCL status code.

        Drivers put off an allocation until its first use, so a launch or a read can run out of memory too.
        """
        said = f"{self._backend.name} reports {_STATUSES.get(code, f'error {code}')}."
        if code in _SHORTAGES:
            return MemoryError(said)
        return RuntimeError(
            f"{said} It has run out of memory, or a kernel has failed or been stopped by the display's watchdog. "
            "If later calls fail too, restart the process, or call portalazy.use('cpu')."
        )

    def _upload(self, array: NDArray[Any]) -> cl.Buffer:
        self._buffer(_COPIED_INPUT, array.nbytes, np.ascontiguousarray(array))
        return self._buffers.pop()

    def _check_size(self, size: int) -> None:
        largest = self._backend.limits.max_allocation
        if size > largest:
            raise MemoryError(
                f"An array of {size:,} bytes does not fit on {self._backend.name}, whose largest allocation is "
                f"{largest:,} bytes. Work on it in smaller parts, or call portalazy.use('cpu')."
            )

    def _buffer(self, flags: int, size: int, array: NDArray[Any] | None) -> cl.Buffer:
        try:
            buffer = cl.Buffer(self._context, flags, size, array)
        except cl.Error as error:
            if error.code not in (*_SHORTAGES, cl.status_code.OUT_OF_RESOURCES):
                raise
            raise MemoryError(f"{self._backend.name} has no room for {size:,} more bytes.") from error
        self._buffers.append(buffer)
        return buffer


def _page_aligned(size: int) -> NDArray[np.uint8]:
    """At least `size` bytes that start on a page and end on a cache line."""
    size += -size % _LINE_BYTES
    memory = np.empty(size + _PAGE_BYTES, np.uint8)
    start = -memory.ctypes.data % _PAGE_BYTES
    return memory[start : start + size]
