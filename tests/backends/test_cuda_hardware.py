"""What only a real NVIDIA GPU can show: torch's streams, allocator, graphs and autograd threads."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import portalazy
from portalazy import masks
from portalazy._cli.main import main
from portalazy.torch import LazyTensor, Vi, Vj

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


def causal(x):
    """Its value is `x * x.cumsum(0)`."""
    return (Vi(x) * Vj(x)).masked(masks.causal()).sum(dim=1)


def drop_the_tables():
    """Fill the caches with other sizes, and then write over the memory that they have given up."""
    for size in range(290, 300):
        causal(torch.ones(size, 1, device="cuda", dtype=torch.float64))
    for size in range(1000, 1100):
        (Vi(torch.ones(size, 1, device="cuda")) * 1.0)[[0] * size, :].sum(dim=0)


def test_a_cuda_graph_keeps_its_tables():
    """The tables of the first size are made before the capture, and those of the second inside it."""
    points = [torch.rand(size, 1, device="cuda", dtype=torch.float64) for size in (300, 301)]
    causal(points[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = list(map(causal, points))
    drop_the_tables()
    torch.cuda.empty_cache()
    graph.replay()
    torch.testing.assert_close(results, [x * x.cumsum(0) for x in points])


def test_a_table_outlives_the_work_of_another_stream():
    x, side = torch.rand(300, 1, device="cuda", dtype=torch.float64), torch.cuda.Stream()
    drop_the_tables()  # Loading a kernel may wait for the GPU.
    causal(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(4 * 10**9)
        result = causal(x)
    drop_the_tables()
    assert not side.query(), "the tables were dropped too late to show anything"
    torch.cuda.synchronize()
    torch.testing.assert_close(result, x * x.cumsum(0))


def test_new_patterns_from_the_host_and_indices_do_not_wait():
    x, indices = torch.rand(300, 1, device="cuda"), torch.tensor([5, -1], device="cuda")

    def step():
        lazy, labels = Vi(x) * Vj(x), np.arange(300) // 30
        return [each.sum(dim=1) for each in (lazy[indices, :], lazy[[5, -1], :], lazy.masked(masks.segments(labels)))]

    expected = step()
    torch.cuda._sleep(4 * 10**9)
    found = step()
    assert not torch.cuda.current_stream().query()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(found[0], x[indices] * x.sum())


def test_a_cuda_graph_follows_its_indices():
    x, indices = torch.rand(300, 1, device="cuda"), torch.tensor([5, -1], device="cuda")
    (Vi(x) * Vj(x))[indices, :].sum(dim=1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = (Vi(x) * Vj(x))[indices, :].sum(dim=1)
    indices += 2
    graph.replay()
    torch.testing.assert_close(result, x[indices] * x.sum())


CHANGED_LABELS = """
import torch
from portalazy import masks
from portalazy.torch import Vi, Vj
x, labels, graph = torch.ones(300, 1, device="cuda"), torch.arange(300, device="cuda") // 30, torch.cuda.CUDAGraph()
lazy = (Vi(x) * Vj(x)).masked(masks.segments(labels))
lazy.sum(dim=1)
with torch.cuda.graph(graph):
    sizes = lazy.sum(dim=1)
for _ in range(2):
    graph.replay()
    print(int(sizes[0]), flush=True)
    labels.data[29] = 1
"""


def test_a_replay_fails_once_its_labels_have_changed():
    """This runs in a process of its own, since CUDA cannot go on after a device-side assertion."""
    done = subprocess.run([sys.executable, "-c", CHANGED_LABELS], capture_output=True, text=True)
    assert done.returncode and done.stdout.split()[:1] == ["30"] and done.stdout.split()[1:2] != ["30"], done
    assert "device-side assert" in done.stderr


def test_reduce_overhead_follows_its_inputs():
    """The first calls warm up and record. Later ones replay CUDA graphs on both sides of the reduction."""

    def loss(formula, x, y):
        return formula(x.sin(), y).square().sum()

    compiled = torch.compile(loss, mode="reduce-overhead")
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        x, y = (cloud.requires_grad_() for cloud in clouds())
        found, expected = (
            (value.detach(), *torch.autograd.grad(value, (x, y))) for value in (compiled(lazy, x, y), loss(dense, x, y))
        )
        torch.testing.assert_close(found, expected)


def test_another_device_returns_results_to_the_gpu():
    pytest.importorskip("ziglang", reason="the cpu device needs ziglang, which is not installed")
    x, y = clouds()
    with portalazy.use("cpu"):
        torch.testing.assert_close(lazy(x, y), dense(x, y))


def test_register_tiles_and_tensor_cores(capsys):
    assert main(["conformance", "--tiles", "--device", "cuda:0"]) == 0, capsys.readouterr().out
