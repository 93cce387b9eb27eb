"""A CUDA device's modules, memory and launches, through the driver API. cuda-bindings is imported on first use."""

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.planning.dialect import CUDA
from portalazy._compiler.planning.target import Entry, Limits, Source
from portalazy.backends import device_copies
from portalazy.backends.cuda import nvrtc
from portalazy.backends.enumeration import DeviceList
from portalazy.backends.interface import Backend, GroupTooLarge, Queue, gpu_policy

ARGUMENT_BYTES = 4096
REGISTERS = 255  # For a thread, from compute capability 3.5 on.

_PARAMETER_TYPES = {"P": ctypes.c_void_p, "q": ctypes.c_longlong, "f": ctypes.c_float, "d": ctypes.c_double}
_DEFAULT_STREAM = 0
# An environment variable can make cuda-bindings take 0 for a thread's own stream. To torch it always means this one.
_LEGACY_STREAM = 1

_FAULTS = (
    "ILLEGAL_ADDRESS",
    "ILLEGAL_INSTRUCTION",
    "MISALIGNED_ADDRESS",
    "LAUNCH_FAILED",
    "ECC_UNCORRECTABLE",
    "ASSERT",
)
_NO_PTX = ("UNSUPPORTED_PTX_VERSION", "JIT_COMPILER_NOT_FOUND", "JIT_COMPILATION_DISABLED")
_RESTART = "CUDA cannot go on in this process: restart it, or call portalazy.use('cpu') on host arrays."
_REMEDIES = {
    **dict.fromkeys(_FAULTS, f"A kernel has failed, ours or another library's. {_RESTART}"),
    "LAUNCH_TIMEOUT": f"The display's watchdog has stopped a kernel. {_RESTART}",
    "CONTEXT_IS_DESTROYED": f"Something has reset the device. {_RESTART}",
    "DEVICE_UNAVAILABLE": "Another process has the GPU to itself: see nvidia-smi, or call portalazy.use('cpu').",
    **dict.fromkeys(_NO_PTX, "This GPU is newer than NVRTC, and the driver cannot finish the kernel: upgrade NVRTC."),
}


class DriverError(RuntimeError):
    def __init__(self, function: str, status: str) -> None:
        super().__init__(function, status)
        self.function, self.status = function, status

    def __str__(self) -> str:
        remedy = _REMEDIES.get(self.status.removeprefix("CUDA_ERROR_"), "")
        return f"{self.function} failed with {self.status}. {remedy}".strip()


class _OutOfMemory(DriverError, MemoryError):
    """Any call may raise this: making a context, loading a module and launching a kernel need memory too."""


@cache
def _api() -> Any:
    from cuda.bindings import driver

    return driver


def call(function: str, *arguments: Any) -> Any:
    """Call the driver and check its status. Returns the function's result, if it has one."""
    status, *results = getattr(_api(), function)(*arguments)
    if status:
        raise (_OutOfMemory if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else DriverError)(function, status.name)
    return results[0] if results else None


@contextlib.contextmanager
def beside_a_capture() -> Iterator[None]:
    """Let this thread allocate, and wait for streams that are not being captured. A capture forbids both by default."""
    relaxed = _api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", before)


class Memory(Protocol):
    """Arrays that are on the GPU already, in memory that another library hands out in the order of a stream."""

    def contiguous(self, array: Any) -> Any:
        """`array` itself if its elements lie in C order, else a copy made on the stream."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        """A new array, aligned to 128 bytes."""

    def address(self, array: Any) -> int:
        """The address of the array's first element."""


@dataclass(frozen=True)
class _Kernel:
    function: Any
    group_size: int
    types: tuple[type, ...]


class _Context:
    """A device's primary context, which is the one that torch's memory and streams belong to.

    It is current only inside `call`. Autograd's threads start with no context, and the caller's may be another GPU's.
    """

    def __init__(self, device: Any, device_list: DeviceList) -> None:
        self._device = device
        self._device_list = device_list
        self._lock = threading.Lock()
        self._handle: Any = None

    def call(self, function: str, *arguments: Any) -> Any:
        self._device_list.refuse_forked_child()
        if self._handle is None:
            with self._lock:
                if self._handle is None:
                    # Never released: our modules live in it for as long as the process.
                    self._handle = call("cuDevicePrimaryCtxRetain", self._device)
        call("cuCtxPushCurrent", self._handle)
        try:
            return call(function, *arguments)
        finally:
            call("cuCtxPopCurrent")

    def launch(self, kernel: _Kernel, groups: int, stream: int, arguments: Sequence[Any]) -> None:
        grid, block, parameters = (groups, 1, 1), (kernel.group_size, 1, 1), (tuple(arguments), kernel.types)
        self.call("cuLaunchKernel", kernel.function, *grid, *block, 0, stream, parameters, 0)


class CudaBackend(Backend):
    dialect = CUDA
    assumed_speed = 2e10

    def __init__(self, index: int, device_list: DeviceList) -> None:
        device = call("cuDeviceGet", index)

        def attribute(name: str) -> int:
            known = getattr(_api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(call("cuDeviceGetAttribute", known, device))

        model = call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace")
        memory = call("cuDeviceTotalMem", device)
        self.architecture = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        self.is_prohibited = attribute("COMPUTE_MODE") == _api().CUcomputemode.CU_COMPUTEMODE_PROHIBITED
        self.has_watchdog = bool(attribute("KERNEL_EXEC_TIMEOUT"))
        self.name = f"cuda:{index}"
        self.description = f"{model}, {memory / 2**30:.0f} GiB, compute capability {self.architecture / 10}"
        self.limits = Limits(
            is_gpu=True,
            compute_units=attribute("MULTIPROCESSOR_COUNT"),
            simd_bytes=0,
            max_group_size=attribute("MAX_THREADS_PER_BLOCK"),
            local_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK"),
            argument_bytes=ARGUMENT_BYTES,
            max_allocation=memory,
            memory=memory,
            float64=True,
            registers=REGISTERS,
            tensor_cores=self.architecture >= 80,
        )
        self.policy = gpu_policy()
        self._context = _Context(device, device_list)

    def compile(self, source: Source) -> Mapping[str, _Kernel]:
        # It stays loaded for good: a stream, or a CUDA graph that we know nothing of, may still have to run it.
        module = self._context.call("cuModuleLoadData", nvrtc.compile_source(source.text, self.architecture))
        try:
            return {entry.name: self._kernel(module, entry) for entry in source.entries}
        except GroupTooLarge:
            self._context.call("cuModuleUnload", module)
            raise

    def queue(self) -> Queue:
        return _CopyingQueue(self, self._context)

    def queue_in_place(self, stream: int, memory: Memory) -> Queue:
        """A queue that takes and returns `memory`'s arrays. It only adds launches to `stream`, and never waits."""
        return _InPlaceQueue(self._context, stream or _LEGACY_STREAM, memory)

    def _kernel(self, module: Any, entry: Entry) -> _Kernel:
        function = self._context.call("cuModuleGetFunction", module, entry.name.encode())
        limit = _api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        largest = self._context.call("cuFuncGetAttribute", limit, function)
        if largest < entry.group_size:
            raise GroupTooLarge(largest)
        return _Kernel(function, entry.group_size, tuple(_PARAMETER_TYPES[letter] for letter in entry.parameters))


class _Allocation:
    """Device memory that is freed with this object."""

    def __init__(self, context: _Context, address: int) -> None:
        self.address = address
        weakref.finalize(self, _free, context, address).atexit = False


def _free(context: _Context, address: int) -> None:
    with contextlib.suppress(RuntimeError):  # After a fault in a kernel, which has been reported, every call fails.
        context.call("cuMemFree", address)


class _CopyingQueue(Queue):
    """The queue for host arrays, which it copies to and from the device. A buffer is a device address."""

    def __init__(self, backend: Backend, context: _Context) -> None:
        self._backend = backend
        self._kept_copies: list[_Allocation] = []  # Copies of resident arrays, which outlive the queue.
        self._context = context
        self._addresses: list[int] = []
        self._outputs: dict[int, NDArray[Any]] = {}
        self._running = False

    def __exit__(self, *exception: object) -> None:
        try:
            if self._running:
                self._context.call("cuStreamSynchronize", _DEFAULT_STREAM)
            while self._addresses:
                self._context.call("cuMemFree", self._addresses.pop())
        except DriverError:
            # After a fault in a kernel every call fails alike, and the first failure is the one to show.
            if not any(exception):
                raise

    def read(self, array: NDArray[Any]) -> int:
        if kept := device_copies.kept(array, self._backend, self._upload):
            self._kept_copies.append(kept)
            return kept.address
        return self._copied(array)

    def _upload(self, array: NDArray[Any]) -> _Allocation:
        self._copied(array)
        return _Allocation(self._context, self._addresses.pop())

    def _copied(self, array: NDArray[Any]) -> int:
        address = self.scratch(array.nbytes)
        if array.size:
            array = np.ascontiguousarray(array)
            self._context.call("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)
        return address

    def allocate(self, shape: tuple[int, ...], dtype: str) -> int:
        array = np.empty(shape, dtype)
        address = self.scratch(array.nbytes)
        self._outputs[address] = array
        return address

    def scratch(self, size: int) -> int:
        try:
            address = int(self._context.call("cuMemAlloc", max(size, 1)))  # CUDA has no empty allocations.
        except MemoryError:
            raise MemoryError(
                f"{self._backend.name} has no room for {size:,} more bytes. Free some of its memory, "
                "work on the arrays in smaller parts, or call portalazy.use('cpu')."
            ) from None
        self._addresses.append(address)
        return address

    def launch(self, kernel: _Kernel, groups: int, arguments: Sequence[Any], work: float) -> None:
        self._running = True
        self._context.launch(kernel, groups, _DEFAULT_STREAM, arguments)

    def fetch(self, buffer: int) -> NDArray[Any]:
        array = self._outputs[buffer]
        if array.size:
            # The copy runs on the default stream too, so it waits for the launches.
            self._context.call("cuMemcpyDtoH", array.ctypes.data, buffer, array.nbytes)
            self._running = False
        return array


@dataclass(frozen=True)
class _Held:
    """A buffer of the in-place queue. An address alone would not identify it, since empty arrays may share one."""

    array: Any
    address: int


class _InPlaceQueue(Queue):
    """The queue for arrays that are on the GPU already.

    It drops arrays while kernels may still use them. That is safe, as whatever reuses their memory comes later on the
    same stream.
    """

    def __init__(self, context: _Context, stream: int, memory: Memory) -> None:
        self._context = context
        self._stream = stream
        self._memory = memory

    def read(self, array: Any) -> _Held:
        return self._hold(self._memory.contiguous(array))

    def allocate(self, shape: tuple[int, ...], dtype: str) -> _Held:
        return self._hold(self._memory.empty(shape, dtype))

    def scratch(self, size: int) -> _Held:
        return self.allocate((size,), "uint8")

    def launch(self, kernel: _Kernel, groups: int, arguments: Sequence[Any], work: float) -> None:
        values = [argument.address if type(argument) is _Held else argument for argument in arguments]
        self._context.launch(kernel, groups, self._stream, values)

    def fetch(self, buffer: _Held) -> Any:
        return buffer.array

    def _hold(self, array: Any) -> _Held:
        return _Held(array, self._memory.address(array))
