"""Makes CPU tensors act as CUDA tensors, with torch's rules for streams, graphs and the reuse of memory."""

import contextlib
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from cuda_shim.driver import require
from portalazy._runtime.devices.location import Location
from portalazy.torch import _library, _memory, _streams

_ATEN = torch.ops.aten
_WAITING = (_ATEN._local_scalar_dense, _ATEN.equal, _ATEN.nonzero, _ATEN.is_nonzero)
_FIRST_STREAM, _COPYING_STREAM = 0x7000, 0x9000


class Cuda(TorchDispatchMode):
    """Applies CUDA's rules to torch's operations. `waits` counts the host's waits for the current stream.

    A table is a tensor that portalazy has uploaded. Its memory is zeroed when it is dropped, as if it were reused, and
    no stream may read it without `record_stream`.
    """

    def __init__(self, driver):
        super().__init__()
        self.waits = 0
        self.tables = {}  # By address: the streams that are recorded for it.
        self._driver, self._stream, self._is_capturing = driver, _FIRST_STREAM, False
        driver.streams[_FIRST_STREAM] = driver.primary(0)

    @contextlib.contextmanager
    def stream(self, handle):
        self._driver.streams[handle] = self._driver.primary(0)
        with mock.patch.object(self, "_stream", handle):
            yield

    @contextlib.contextmanager
    def graph(self):
        """Capture a graph. Yields a function that replays its launches and torch's operations."""
        with mock.patch.object(self, "_is_capturing", True), self._driver.capture(self._stream) as replay:
            yield replay

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if operator.overloadpacket in _WAITING:
            self._wait()
        if operator.is_view:
            return operator(*arguments, **options)
        for tensor in tree_leaves(arguments):
            if isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided:
                self._read(tensor)
        if not self._is_capturing or "empty" in operator.name():
            return operator(*arguments, **options)
        result = None if operator.overloadpacket is _ATEN._assert_async else operator(*arguments, **options)
        # A graph has only addresses, and keeps no tensor alive.
        given, made = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, result))

        @_disable_current_modes()
        def again():
            for target, value in zip(tree_leaves(made), tree_leaves(operator(*given, **options)), strict=True):
                if isinstance(target, torch.Tensor):
                    target.copy_(value)

        self._driver.record(again)
        return result

    def _wait(self):
        require(not self._is_capturing, "nothing waits during a capture")
        self.waits += 1

    def _read(self, tensor):
        streams = self.tables.get(tensor.untyped_storage().data_ptr())
        require(streams is None or self._is_capturing or self._stream in streams, "a table's stream is recorded")

    def _address(self, tensor):
        self._read(tensor)
        if tensor.numel():
            self._driver.adopt(tensor.detach().numpy())
        return tensor.data_ptr()

    def _to(self, tensor, *arguments, **options):
        if self._stream != _COPYING_STREAM:
            return torch._C.TensorBase.to(tensor, *arguments, **options)
        require(not self._is_capturing or self._driver.capture_mode == 2, "only the relaxed mode allows a copy")
        memory = tensor.numpy().copy()
        table = torch.from_numpy(memory)
        if memory.size:
            self.tables[memory.ctypes.data] = set()
            weakref.finalize(table, self._free, memory)
        return table

    def _free(self, memory):
        memory.fill(0)
        del self.tables[memory.ctypes.data]

    def _record_stream(self, tensor, stream):
        self.tables.get(tensor.untyped_storage().data_ptr(), set()).add(stream.cuda_stream)


@contextlib.contextmanager
def simulated_cuda_tensors(driver):
    driver.uses_nvrtc = False
    cuda = Cuda(driver)
    with (
        mock.patch.object(_library._memory_of(torch.empty(0)), "location", Location("cuda", 0)),
        mock.patch.object(_memory, "_shared_stream", lambda *_: cuda._stream),
        mock.patch.object(_memory._TorchMemory, "address", lambda _, tensor: cuda._address(tensor)),
        mock.patch.multiple(_streams, is_cuda=lambda _: True, _copying_stream=lambda _: _COPYING_STREAM, _CAPTURED={}),
        mock.patch.multiple(
            torch.cuda,
            stream=cuda.stream,
            current_stream=lambda _: SimpleNamespace(cuda_stream=cuda._stream),
            is_current_stream_capturing=lambda: cuda._is_capturing,
        ),
        mock.patch.multiple(
            torch.Tensor,
            to=lambda *given, **options: cuda._to(*given, **options),
            cpu=lambda tensor: cuda._wait() or tensor,
            record_stream=lambda *given: cuda._record_stream(*given),
        ),
        cuda,
    ):
        yield cuda
