"""Tensors in and out of queues, through the host. backends/test_cuda_formulas.py has the in-place queue."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from portalazy._compiler.ir.dtypes import STORAGE
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.devices.location import HOST, Location
from portalazy.backends.cuda import CudaBackend
from portalazy.torch._memory import location_of, queue_for

pytestmark = pytest.mark.torch_release

CPU = torch.device("cpu")


def as_read(tensor):
    """The array that a backend's queue is given for this tensor."""
    echo = SimpleNamespace(queue=lambda: SimpleNamespace(read=lambda array: array, takes_addresses=False))
    return queue_for(echo, CPU).read(tensor)


@pytest.mark.parametrize(
    ("device", "hip", "location"),
    [
        ("cpu", "6.4", HOST),
        ("cuda:1", None, Location("cuda", 1)),
        ("cuda:1", "6.4", Location("rocm", 1)),
        ("xpu:2", None, Location("xpu", 2)),
        ("mps", None, Location("mps", 0)),
    ],
)
def test_locations(device, hip, location, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    assert location_of(SimpleNamespace(is_cpu=device == "cpu", device=torch.device(device))) == location


def test_meta_tensors_are_refused():
    with pytest.raises(ValueError, match=r"device 'meta'.*\.to\(device\)"):
        location_of(torch.empty(3, device="meta"))


@pytest.mark.parametrize("dtype", sorted(STORAGE.keys() - {"bfloat16"}))
def test_cpu_tensors_are_read_in_place(dtype):
    tensor = torch.arange(12).reshape(3, 4).to(getattr(torch, dtype))[1:]
    array = as_read(tensor)
    assert (array.ctypes.data, array.dtype, array.tolist()) == (tensor.data_ptr(), dtype, tensor.tolist())


def test_strided_empty_negated_and_zero_tensors_are_read():
    values = torch.arange(12.0).reshape(3, 4).requires_grad_()
    for tensor in (values, values.t(), values[:1].expand(5, 4), values[:0], values[1, 2], torch._neg_view(values)):
        np.testing.assert_array_equal(as_read(tensor), (tensor + 0).detach().numpy(), strict=True)
    np.testing.assert_array_equal(as_read(torch._efficientzerotensor(3)), np.zeros(3, "float32"), strict=True)


def test_a_tensor_that_was_read_can_still_be_resized():
    tensor = torch.ones(3)
    as_read(tensor)
    assert tensor.resize_(1000).numel() == 1000


def test_results_are_tensors_on_the_inputs_device():
    with queue_for(backend("cpu"), CPU) as queue:
        address = queue.allocate((2, 3), "int64")
        result = queue.fetch(address)
    assert (result.data_ptr(), result.shape, result.dtype) == (address, (2, 3), torch.int64)
    with queue_for(backend("cpu"), torch.device("meta")) as queue:
        assert queue.fetch(queue.allocate((2,), "float32")).is_meta


@pytest.mark.parametrize(
    ("device", "hip", "in_place"),
    [("cuda:1", None, True), ("cuda:0", None, False), ("cuda:1", "6.4", False), ("cpu", None, False)],
)
def test_only_the_gpu_that_holds_the_tensors_runs_in_place(device, hip, in_place, monkeypatch):
    gpu = mock.create_autospec(CudaBackend, instance=True)
    gpu.name = "cuda:1"
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=70 + device.index))
    queue_for(gpu, torch.device(device))
    assert gpu.queue.called != in_place
    assert [call.args[0] for call in gpu.queue_in_place.mock_calls] == [71] * in_place


def test_the_cpu_device_takes_addresses_only_of_plain_tensors():
    whole, bytes_ = torch.arange(6.0), bytearray(9)
    queue = queue_for(backend("cpu"), CPU)
    assert queue.read(whole[1:]) == whole[1:].data_ptr()
    for other in (whole[::2], torch._neg_view(whole), torch.frombuffer(bytes_, dtype=torch.float32, offset=1)):
        assert queue.read(other) != other.data_ptr()
