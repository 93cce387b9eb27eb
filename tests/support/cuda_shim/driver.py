"""The driver functions that portalazy calls, with the rules that NVIDIA documents for them."""

import contextlib
import ctypes
import itertools
import threading
import traceback
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass

import numpy as np
from cuda.bindings.driver import CUdevice_attribute, CUfunction_attribute, CUresult

LEGACY_STREAM = 1
_CONTEXT_BASE = 0x1000
_GUARD = 256
_POISON = 0xFF  # NaN as a float, and -1 as an integer.
_SIGNATURES = {}
# A capture forbids what allocates, frees, waits or uses the legacy stream. Loading a module is no stream's work.
_ALLOWED_IN_CAPTURE = (
    *("cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernel"),
    *("cuModuleLoadData", "cuModuleGetFunction", "cuFuncGetAttribute", "cuThreadExchangeStreamCaptureMode"),
)


class Refusal(Exception):
    """A status that the real driver returns through no fault of the caller."""


class Violation(Exception):
    """The caller broke a rule."""


def require(condition, rule):
    if not condition:
        raise Violation(rule)


def exported(*types):
    def register(method):
        _SIGNATURES[method.__name__] = ctypes.CFUNCTYPE(c_int, *types)
        return method

    return register


@dataclass
class Allocation:
    context: int
    size: int
    storage: np.ndarray  # With a guard band on each side, unless it is foreign.
    offset: int = 0
    foreign: bool = False
    in_use: bool = False  # By a launch that the host has not waited for.

    def guards_hold(self):
        before, after = self.storage[: self.offset], self.storage[self.offset + self.size :]
        return (before == _POISON).all() and (after == _POISON).all()


@dataclass
class Function:
    context: int
    body: object
    signature: bytes
    max_threads: int


class Driver:
    """A simulated driver with two GPUs.

    Tests set its public attributes, and read `calls`, `launches` and `violations`.
    """

    def __init__(self, library):
        self.version = 13000
        self.capabilities = [(9, 0), (8, 6)]
        self.compute_modes = [0, 0]
        self.watchdogs = [0, 1]
        self.initialised = False
        self.images = {}  # What NVRTC made -> the host library of the same source, and its kernels' launch bounds.
        self.modules = {}
        self.streams = {}  # Handle -> context.
        self.allocations = {}
        self._library = library
        self._functions = {}
        self._retained = set()
        self._handles = itertools.count(0x10000, 16)
        self._thread = threading.local()
        self._lock = threading.Lock()
        self._callbacks = {name: signature(self._entry(name)) for name, signature in _SIGNATURES.items()}
        self._lookup = ctypes.CFUNCTYPE(c_void_p, c_char_p)(self._address_of)
        c_void_p.in_dll(library, "shim_lookup").value = ctypes.cast(self._lookup, c_void_p).value
        self.reset()

    def reset(self):
        self.calls, self.launches, self.violations = [], [], []
        self.failures = {}  # Function name -> the status that it returns.
        self.max_threads = 1024
        self.uses_nvrtc = True  # Its machine code is not what runs, and can take seconds.
        self._capture = None
        self.allocations.clear()

    @property
    def stack(self):
        """This thread's contexts. The last is current."""
        return self._thread.__dict__.setdefault("stack", [])

    @property
    def capture_mode(self):
        """This thread's stream-capture mode: 0 is global, and 2 is relaxed."""
        return getattr(self._thread, "capture_mode", 0)

    @staticmethod
    def primary(device):
        return _CONTEXT_BASE + device

    def adopt(self, array, device=0):
        """Count a host array as device memory from another allocator, such as torch's."""
        memory = array.reshape(-1).view(np.uint8)
        self.allocations[array.ctypes.data] = Allocation(self.primary(device), array.nbytes, memory, foreign=True)

    @property
    def products(self):
        """The matrix instructions that have run."""
        return ctypes.c_long.in_dll(self._library, "shim_products").value

    @contextlib.contextmanager
    def capture(self, stream):
        """Capture a stream in the global mode: launches are recorded and do not run.

        Yields a function that replays them.
        """
        recorded = []
        self._capture = stream, recorded
        try:
            yield lambda: [step() for step in recorded]
        finally:
            self._capture = None

    def record(self, step):
        """Add a function to what the capture replays."""
        self._capture[1].append(step)

    def _record(self, function, values, blocks, threads, stream):
        require(stream == self._capture[0], "work goes to the stream that is being captured")
        sizes = [8 if letter == "P" else int(letter) for letter in function.signature.decode()]
        copies = [ctypes.create_string_buffer(ctypes.string_at(values[k], size)) for k, size in enumerate(sizes)]
        addresses = (c_void_p * len(copies))(*map(ctypes.addressof, copies))
        self.record(lambda alive=copies: self._library.shim_run(function.body, addresses, blocks, threads))

    def _address_of(self, name):
        return ctypes.cast(self._callbacks.get(name.decode()), c_void_p).value

    def _entry(self, name):
        def entry(*arguments):
            with self._lock:
                self.calls.append(name)
                try:
                    require(self.initialised or name in ("cuInit", "cuDriverGetVersion"), "cuInit comes first")
                    require(not self._capture or name in _ALLOWED_IN_CAPTURE, "a stream capture allows the call")
                    if name in self.failures:
                        raise Refusal(self.failures[name])
                    getattr(self, name)(*arguments)
                except Refusal as refusal:
                    return int(getattr(CUresult, f"CUDA_ERROR_{refusal}"))
                except Exception as error:
                    self.violations.append(f"{name}: {error if type(error) is Violation else traceback.format_exc()}")
                    return int(CUresult.CUDA_ERROR_INVALID_VALUE)
                return 0

        return entry

    def _context(self):
        require(self.stack, "a context is current on the calling thread")
        return self.stack[-1]

    def _allocation(self, address, size):
        for start, allocation in self.allocations.items():
            if start <= address and address + size <= start + allocation.size:
                require(allocation.context == self._context(), "memory belongs to the current context")
                return allocation
        raise Violation("an address lies inside a live allocation")

    def _wait(self):
        for allocation in self.allocations.values():
            allocation.in_use &= allocation.context != self._context()

    @exported(c_uint)
    def cuInit(self, flags):
        require(flags == 0, "the flags are 0")
        self.initialised = True

    @exported(POINTER(c_int))
    def cuDriverGetVersion(self, version):
        version[0] = self.version

    @exported(POINTER(c_int))
    def cuDeviceGetCount(self, count):
        count[0] = len(self.capabilities)

    @exported(POINTER(c_int), c_int)
    def cuDeviceGet(self, device, ordinal):
        require(0 <= ordinal < len(self.capabilities), "the ordinal is below the count")
        device[0] = ordinal

    @exported(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, name, length, device):
        text = b"Simulated GPU"[: length - 1] + b"\0"
        ctypes.memmove(name, text, len(text))

    @exported(POINTER(c_size_t), c_int)
    def cuDeviceTotalMem(self, size, device):
        size[0] = 80 * 10**9

    @exported(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = {
            "COMPUTE_CAPABILITY_MAJOR": self.capabilities[device][0],
            "COMPUTE_CAPABILITY_MINOR": self.capabilities[device][1],
            "COMPUTE_MODE": self.compute_modes[device],
            "KERNEL_EXEC_TIMEOUT": self.watchdogs[device],
            "MULTIPROCESSOR_COUNT": 132,
            "MAX_THREADS_PER_BLOCK": 1024,
            "MAX_SHARED_MEMORY_PER_BLOCK": 49152,
        }[CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @exported(POINTER(c_void_p), c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = self.primary(device)
        self._retained.add(context[0])

    @exported(c_void_p)
    def cuCtxPushCurrent(self, context):
        require(context in self._retained, "the context is retained")
        self.stack.append(context)

    @exported(POINTER(c_void_p))
    def cuCtxPopCurrent(self, context):
        context[0] = self._context()
        self.stack.pop()

    @exported(POINTER(c_int))
    def cuThreadExchangeStreamCaptureMode(self, mode):
        self._thread.capture_mode, mode[0] = mode[0], self.capture_mode

    @exported(POINTER(c_void_p), c_void_p)
    def cuModuleLoadData(self, module, address):
        context = self._context()
        image = next((image for image in self.images if _starts_with(address, image)), None)
        require(image, "the image is one that NVRTC made")
        architecture, *loaded = self.images[image]
        require(divmod(architecture, 10) == self.capabilities[context - _CONTEXT_BASE], "the image is for this GPU")
        require(image.startswith(b"\x7fELF") or image.endswith(b"\0"), "PTX ends in NUL")
        module[0] = next(self._handles)
        self.modules[module[0]] = (context, *loaded)

    @exported(c_void_p)
    def cuModuleUnload(self, module):
        require(self.modules.pop(module)[0] == self._context(), "the module belongs to the current context")

    @exported(POINTER(c_void_p), c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        context, library, bounds = self.modules[module]
        require(context == self._context(), "the module belongs to the current context")
        name = name.decode()
        signature = ctypes.CFUNCTYPE(c_char_p)((f"shim_signature_{name}", library))()
        function[0] = next(self._handles)
        max_threads = min(bounds[name], self.max_threads)
        self._functions[function[0]] = Function(context, library[f"shim_body_{name}"], signature, max_threads)

    @exported(POINTER(c_int), c_int, c_void_p)
    def cuFuncGetAttribute(self, value, attribute, function):
        require(attribute == int(CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK), "it is simulated")
        value[0] = self._functions[function].max_threads

    @exported(POINTER(c_size_t), c_size_t)
    def cuMemAlloc(self, address, size):
        require(size > 0, "the size is not 0")
        if size > 2**30:
            raise Refusal("OUT_OF_MEMORY")
        storage = np.full(size + 3 * _GUARD, _POISON, np.uint8)
        offset = _GUARD + -storage.ctypes.data % _GUARD
        address[0] = storage.ctypes.data + offset
        self.allocations[address[0]] = Allocation(self._context(), size, storage, offset)

    @exported(c_size_t)
    def cuMemFree(self, address):
        require(not self._allocation(address, 1).in_use, "no kernel may still be using memory that is freed")
        require(not self.allocations.pop(address).foreign, "the memory came from cuMemAlloc")

    @exported(c_size_t, c_void_p, c_size_t)
    def cuMemcpyHtoD(self, device, host, size):
        self._allocation(device, size)
        ctypes.memmove(device, host, size)

    @exported(c_void_p, c_size_t, c_size_t)
    def cuMemcpyDtoH(self, host, device, size):
        self._allocation(device, size)
        self._wait()
        ctypes.memmove(host, device, size)

    @exported(c_void_p)
    def cuStreamSynchronize(self, stream):
        require(not stream, "it is the default stream, the only one that is simulated")
        self._wait()

    @exported(c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
    def cuLaunchKernel(self, handle, blocks, grid_y, grid_z, threads, block_y, block_z, shared, stream, values, extra):
        function, context = self._functions[handle], self._context()
        require(function.context == context, "the function belongs to the current context")
        require(stream in (None, LEGACY_STREAM) or self.streams.get(stream) == context, "so does the stream")
        require(0 < blocks < 2**31 and 0 < threads <= function.max_threads, "the grid and the block are in range")
        require((grid_y, grid_z, block_y, block_z, shared) == (1, 1, 1, 1, 0), "the launch has one dimension")
        require(not extra, "parameters are given one way only")
        letters = function.signature.decode()
        addresses = [c_size_t.from_address(values[k]).value for k, letter in enumerate(letters) if letter == "P"]
        used = [self._allocation(address, 0) for address in addresses if address]
        self.launches.append({"blocks": blocks, "threads": threads, "stream": stream or 0, "addresses": addresses})
        if self._capture:
            return self._record(function, values, blocks, threads, stream)
        self._library.shim_run(function.body, values, blocks, threads)
        for allocation in used:
            allocation.in_use = True
            require(allocation.guards_hold(), "a kernel writes inside its buffers")


def _starts_with(address, image):
    """Whether the memory at `address` starts with `image`.

    It reads in small steps, since that memory may be shorter.
    """
    steps = (image[start : start + 32] for start in range(0, len(image), 32))
    return all(ctypes.string_at(address + 32 * k, len(step)) == step for k, step in enumerate(steps))
