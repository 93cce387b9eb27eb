"""Generated CUDA kernels, planned for an H100 and simulated by cuda_shim/, against dense float64."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from cuda_shim.process import simulated
from cuda_shim.streams import simulated_cuda_tensors
from hard_conditions import shortest_launches
from sample_kernels import affine, source

import portalazy
import portalazy.numpy
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._progress import Progress
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.launch import time_slicing
from portalazy.backends.cuda.driver import DriverError
from portalazy.conformance.cases import Case
from portalazy.conformance.checks import check
from portalazy.conformance.subjects import SUBJECTS
from portalazy.torch import LazyTensor, Vi, Vj, _memory
from tools.special_accuracy import largest_errors

CPU = torch.device("cpu")


def assert_near(result, expected, tolerance=1e-5):
    assert result.shape == expected.shape
    assert np.linalg.norm(result - expected) <= tolerance * np.linalg.norm(expected)


def distances(x, y, lazy=lambda array: array):
    return ((lazy(x[..., :, None, :]) - lazy(y[..., None, :, :])) ** 2).sum(-1)


@contextlib.contextmanager
def in_place(driver, stream):
    """CPU tensors play CUDA tensors: they take the in-place queue, and the driver counts their memory as its own."""

    def address(_, tensor):
        if tensor.numel():
            driver.adopt(tensor.detach().numpy())
        return tensor.data_ptr()

    driver.streams[stream] = driver.primary(0)
    with (
        mock.patch.object(_memory, "_shared_stream", lambda *_: stream),
        mock.patch.object(_memory._TorchMemory, "address", address),
    ):
        yield
    assert {launch["stream"] for launch in driver.launches} == {stream or 1}  # 1 is the legacy stream's own name.
    assert not {"cuMemAlloc", "cuMemFree", "cuMemcpyHtoD", "cuMemcpyDtoH", "cuStreamSynchronize"} & set(driver.calls)


@pytest.mark.parametrize("splits", [1, 3])
@simulated
def test_reductions_of_batched_host_arrays(driver, splits):
    random = np.random.default_rng(0)
    x, y = random.random((2, 1, 150, 3), np.float32), random.random((1, 2, 310, 3), np.float32)
    lazy, dense = distances(x, y, portalazy.numpy.LazyTensor), distances(x.astype(float), y.astype(float))
    with portalazy.use(backend("cuda:0").variant(overrides=PlanOverrides(splits=splits))):
        assert_near((-lazy).exp().sum(dim=3), np.exp(-dense).sum(3)[..., None])
        assert_near((-lazy).logsumexp(dim=2), np.log(np.exp(-dense).sum(2))[..., None])
        values, indices = lazy.Kmin_argKmin(4, dim=3)
    assert_near(values, np.sort(dense)[..., :4])
    np.testing.assert_array_equal(indices, np.argsort(dense)[..., :4], strict=True)
    assert len(driver.launches) >= 3


@pytest.mark.parametrize("route", ["copied", "in place"])
@simulated
def test_two_derivatives_from_a_thread_with_no_context(driver, route):
    torch.manual_seed(0)
    inputs = x, y, b = [
        torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in ((70, 3), (90, 3), (90, 2))
    ]

    def derivatives(result):
        first = torch.autograd.grad(result.square().sum(), inputs, create_graph=True)
        return result, *first, *torch.autograd.grad(first[0].square().sum(), inputs)

    with in_place(driver, 0x7000) if route == "in place" else contextlib.nullcontext():
        with portalazy.use("cuda:0"):
            result = (-distances(x, y, LazyTensor)).exp() @ b
        forward = len(driver.launches)
        with ThreadPoolExecutor(1) as pool:  # As autograd does for CUDA tensors.
            found = pool.submit(derivatives, result).result()
    assert len(driver.launches) > forward > 0
    for value, expected in zip(found, derivatives((-distances(x, y)).exp() @ b), strict=True):
        assert_near(value.detach().numpy(), expected.detach().numpy(), 1e-12)


@simulated
def test_masks_and_graphs(driver):
    """Small blocks are packed several to a thread block; the graph is walked, and then searched."""
    torch.manual_seed(0)
    x, graph = torch.rand(19, 7, 3), torch.rand(7, 7) * (torch.rand(7, 7) < 0.3)
    lazy, dense, weights = distances(x, x, LazyTensor), distances(x, x), LazyTensor(graph.to_sparse())
    with in_place(driver, 0x7000), portalazy.use("cuda:0"):
        assert lazy.masked(portalazy.masks.causal()).explain().plan.groups_per_block > 1
        by_tiles = (lazy * weights).cos().masked(portalazy.masks.causal()).sum(dim=2)
        by_edges = (lazy * weights).sum(dim=1)
    assert_near(by_tiles[..., 0].numpy(), (dense * graph).cos().tril().sum(2).numpy())
    assert_near(by_edges[..., 0].numpy(), (dense * graph).sum(1).numpy())


@simulated
def test_a_quotient_by_an_offset_distance_over_the_range_of_floats(driver):
    """Its differences are halved. The last divisor is too large for the reciprocal instruction to take whole."""
    driver.uses_nvrtc = False
    x = torch.tensor([0, 1e-20, 1e-3, 1, 1e10, torch.inf, torch.nan, 1e19])[:, None] * torch.tensor([1, -0.5, 0.25])
    with portalazy.use("cuda:0"):
        lazy = 1000 / (1e-6 + Vi(x).sqdist(Vj(-x[2:3])))
        assert "(-0.5f)" in lazy.explain().source
        found = lazy.sum(dim=1)[:, 0].double()
    expected = 1000 / (1e-6 + (x.double() + x[2]).square().sum(-1))
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0, equal_nan=True)


@simulated
def test_full_blocks_and_partial_ones(driver):
    torch.manual_seed(0)
    x = torch.rand(2, 300, 3)
    with portalazy.use("cuda:0"):
        lazy = distances(x, x, LazyTensor).masked(portalazy.masks.band(60, 60))
        assert lazy.explain().plan.walk == "block_sparse"
        found = lazy.sum(dim=2)
    assert_near(found[..., 0].numpy(), distances(x, x).tril(60).triu(-60).sum(2).numpy())


@simulated
def test_edges_take_wide_loads_only_from_aligned_arrays(driver):
    """The stand-in ends the process if a kernel assumes an alignment that an array lacks."""
    torch.manual_seed(0)
    graph, memory = torch.rand(50, 50) * (torch.rand(50, 50) < torch.rand(50, 1)), torch.rand(203)
    for start in range(4):
        x = memory[start:][:200].view(50, 4)
        with in_place(driver, 0x7000), portalazy.use("cuda:0"):
            lazy = distances(x, x, LazyTensor) * LazyTensor(graph.to_sparse())
            assert lazy.explain().source.count("ASSUME_ALIGNED(") == 2  # Its definition, and its use.
            found = lazy.sum(dim=1)
        assert x.data_ptr() in driver.launches[-1]["addresses"] + driver.launches[-2]["addresses"]
        assert_near(found[:, 0].numpy(), (distances(x, x) * graph).sum(1).numpy())


@simulated
def test_a_sorted_lookup_and_its_gradient(driver):
    torch.manual_seed(0)
    table, i, j = torch.rand(9, 7, requires_grad=True), torch.randint(9, (70, 1)), torch.randint(7, (300, 1))
    with in_place(driver, 0x7000), portalazy.use(backend("cuda:0").variant(overrides=PlanOverrides(shortcuts=True))):
        found = LazyTensor(table.view(-1))[Vi(i) * 7 + Vj(j)].square().sum(dim=1)
        (gradient,) = torch.autograd.grad(found.sum(), table)
    expected = table.double()[i, j.T].square().sum(1, keepdim=True)
    assert_near(found.detach().numpy(), expected.detach().numpy())
    assert_near(gradient.numpy(), torch.autograd.grad(expected.sum(), table)[0].numpy())


@simulated
def test_half_arrays(driver):
    x = torch.arange(-(2**15), 2**15, 127, dtype=torch.int16)[:, None, None]
    halves = [x.view(torch.float16), x.view(torch.bfloat16)]
    with portalazy.use("cuda:0"):
        found = LazyTensor.cat([LazyTensor(half) for half in halves]).sum(dim=1)
    torch.testing.assert_close(found, torch.cat(halves, -1)[:, 0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("stream", [0, 0x7F0000001000])
@simulated
def test_in_place_copies_only_what_it_must(driver, stream):
    gpu = backend("cuda:0")
    kernels = gpu.compile(source("cuda"))
    x = torch.arange(40.0).requires_grad_()
    plain = x[3:23]
    with in_place(driver, stream):
        for other in (x[::2], torch._neg_view(plain), torch._efficientzerotensor(20), x[:1].expand(20)):
            result = affine(_memory.queue_for(gpu, CPU), kernels, plain, other)
            assert result.tolist() == (2 * plain + other + 0.5).tolist()
            assert driver.launches[-1]["addresses"][::2] == [plain.data_ptr(), result.data_ptr()]
        assert affine(_memory.queue_for(gpu, CPU), kernels, x[:0], x[:0]).shape == (0,)


@simulated
def test_a_slice_of_the_conformance_suite(driver):
    """The first subject of each family of reductions, in small blocks: barriers among many host threads are slow."""
    families = ("sum", "softmax", "extremes", "Kmin", "skipping")
    subjects = [next(subject for subject in SUBJECTS if subject.family == family) for family in families]
    cases = [Case(subject, "float32", "batched", "j", "scalar", order=1) for subject in subjects]
    outcomes = [check(case, backend("cuda:0"), CPU) for case in cases]
    failures = [(outcome.case, failure) for outcome in outcomes for failure in outcome.failures]
    assert not failures, failures
    assert all(outcome.checks for outcome in outcomes) and driver.launches


@simulated
def test_long_work_in_place_pauses_and_waits(driver):
    x, y = torch.rand(40, 3), torch.rand(600, 3)
    with portalazy.use(backend("cuda:0").variant(overrides=PlanOverrides(splits=1))), in_place(driver, 0):
        expected = (-distances(x, y, LazyTensor)).logsumexp(dim=1)
        whole = len(driver.launches)
        with shortest_launches():
            assert torch.equal((-distances(x, y, LazyTensor)).logsumexp(dim=1), expected)
    assert len(driver.launches) > 2 * whole


@simulated
def test_an_interrupt_a_full_device_and_a_fork_leave_it_usable(driver):
    """`simulated` checks that no memory is left on the device."""
    random = np.random.default_rng(0)
    x, y = random.random((2, 1, 150, 3), np.float32), random.random((1, 2, 310, 3), np.float32)

    def compute():
        return (-distances(x, y, portalazy.numpy.LazyTensor)).exp().sum(dim=3)

    with portalazy.use("cuda:0"):
        with (
            shortest_launches(),
            mock.patch.object(time_slicing._Slicer, "_resumption", lambda *_: None),
            mock.patch.object(Progress, "show", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            compute()
        with (
            mock.patch.dict(driver.failures, cuMemAlloc="OUT_OF_MEMORY"),
            pytest.raises(MemoryError, match=r"on cuda:0: .* of which 11.0 kB for inputs, 2.4 kB for results"),
        ):
            compute()
        if not (child := os.fork()):
            try:
                compute()
            except RuntimeError as error:
                os._exit("CUDA cannot run in a process forked" not in str(error))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert_near(compute(), np.exp(-distances(x.astype(float), y.astype(float))).sum(3)[..., None])


@simulated
def test_a_stream_capture_records_whole_calls(driver):
    """A mask, a lookup, a merge, a gradient and a search that would otherwise be filtered, in finely cut launches."""
    x, y, table, seed = torch.rand(40, 32, requires_grad=True), torch.rand(70, 32), torch.rand(5), torch.rand(40, 1)
    labels = torch.arange(70)[:, None] % 5

    def step():
        lazy = Vi(x).sqdist(Vj(y))
        result = lazy.masked(portalazy.masks.band(20)).logsumexp(dim=1)
        return result, *torch.autograd.grad(result, x, seed), lazy.argKmin(2, dim=1), table[Vj(labels)].sum(dim=1)

    gpu = backend("cuda:0").variant(overrides=PlanOverrides(splits=2, shortcuts=True))
    gpu.has_watchdog = True
    with simulated_cuda_tensors(driver) as cuda, portalazy.use(gpu):
        step()  # As torch asks, once beforehand.
        with shortest_launches() as launches, cuda.graph() as replay:
            captured = step()
        assert launches
        y += torch.rand_like(y)
        replay()
    with portalazy.use("cpu"):
        torch.testing.assert_close(captured, step())
    with driver.capture(0x7000), pytest.raises(DriverError), gpu.queue() as queue:
        queue.scratch(8)
    assert "a stream capture allows" in driver.violations.pop()


@simulated
def test_special_functions_and_population_counts(driver):
    bits = np.random.default_rng(0).random((9, 64)) < 0.5
    codes = np.packbits(bits, axis=1).view("uint64")
    with portalazy.use(backend("cuda:0").variant(overrides=PlanOverrides(unroll=1))):
        errors = largest_errors("float32", 48)
        totals = (portalazy.numpy.Vi(codes) ^ portalazy.numpy.Vj(codes)).bitwise_count().sum(dim=1)
    assert not {name: error for name, error in errors.items() if not error <= 8}
    np.testing.assert_array_equal(totals[:, 0], (bits[:, None] != bits).sum((1, 2)))


@simulated
def test_random_numbers_have_the_bits_of_the_cpu(driver):
    lazy = (Vi(torch.ones(2, 9, 3)) * Vj(torch.ones(13, 1))).rand_like()
    with portalazy.use("cuda:0"):
        found = lazy.dense()
    with portalazy.use("cpu"):
        assert driver.launches and torch.equal(found, lazy.dense())
