"""What only a real NVIDIA GPU can show: torch's streams, allocator, graphs and autograd threads."""

import pytest
import torch

import portalazy
from portalazy._cli.main import main
from portalazy.torch import LazyTensor

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or bool(torch.version.hip), reason="no NVIDIA GPU, or torch is built without CUDA"
)


def lazy(x, y):
    return (-((LazyTensor(x[:, None]) - LazyTensor(y[None])) ** 2).sum(-1)).exp().sum(1)


def dense(x, y):
    return (-((x[:, None] - y[None]) ** 2).sum(-1)).exp().sum(1, keepdim=True)


def clouds(device="cuda"):
    return [torch.rand(count, 3, device=device, dtype=torch.float64) for count in (300, 500)]


def test_gradients_on_every_gpu_leave_the_current_one_alone():
    for index in range(torch.cuda.device_count()):
        x, y = (cloud.requires_grad_() for cloud in clouds(f"cuda:{index}"))
        gradients = [torch.autograd.grad(formula(x, y).square().sum(), (x, y)) for formula in (lazy, dense)]
        torch.testing.assert_close(*gradients)
        assert torch.cuda.current_device() == 0


def test_a_side_stream_orders_the_kernel_after_its_inputs():
    x, y = clouds()
    lazy(x, y)  # Loading a kernel may wait for the GPU.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x += 1
        torch.testing.assert_close(lazy(x, y), dense(x, y))


def test_a_cuda_graph_captures_a_call():
    """Capture fails on any synchronisation, and a replay misses any launch on another stream."""
    x, y = clouds()
    lazy(x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = lazy(x, y)
    x += 1
    graph.replay()
    torch.testing.assert_close(result, dense(x, y))


def test_another_device_returns_results_to_the_gpu():
    pytest.importorskip("ziglang", reason="the cpu device needs ziglang, which is not installed")
    x, y = clouds()
    with portalazy.use("cpu"):
        torch.testing.assert_close(lazy(x, y), dense(x, y))


def test_register_tiles_and_tensor_cores(capsys):
    assert main(["conformance", "--tiles", "--device", "cuda:0"]) == 0, capsys.readouterr().out
