"""The conformance cases on every kind of device that can be had without a GPU, and on any GPU that is here."""

import platform
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hard_conditions import SMALL_GPU

from portalazy._compiler.planning.dialect import CUDA
from portalazy._runtime.devices.discovery import backend, devices
from portalazy._runtime.devices.explicit import use
from portalazy.backends.cpu import CpuBackend
from portalazy.backends.cuda import H100, nvrtc
from portalazy.backends.interface import Backend, Queue
from portalazy.conformance.cases import pairwise
from portalazy.conformance.checks import check
from portalazy.conformance.observations import observe
from portalazy.conformance.report import failure_lines
from portalazy.conformance.runner import tensor_device
from portalazy.conformance.trials import Trial, order_of


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


def first_order(cases):
    """A second derivative triples the compiles, and its kernels are built from the same templates.

    So are the walks of a tree for a first one, and those are the slowest to compile.
    """
    return [replace(case, order=0 if case.subject.walks_a_tree else 1) for case in cases]


def assert_conforms(case, device):
    outcome = check(case, device, tensor_device(device))
    if outcome.skipped:
        pytest.skip(outcome.skipped)
    assert not outcome.failures, "\n".join(failure_lines(outcome))
    assert outcome.checks


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """Torch's idle threads would spin on the cores that the compilers need."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def haswell():
    if platform.machine() not in ("x86_64", "AMD64") or backend("cpu").limits.simd_bytes < 32:
        pytest.skip("this processor cannot run AVX2")
    device = CpuBackend("haswell")
    assert device.limits.simd_bytes == 32
    return device


# Each device gets its own cover, so together they reach more combinations than any one does.


@over(pairwise(float64=True))
def test_cpu(case):
    assert_conforms(case, backend("cpu"))


@over(first_order(pairwise(float64=True, seed=1)[::4]))
def test_cpu_with_narrower_vectors(case, haswell):
    assert_conforms(case, haswell)


@over(first_order(pairwise(float64=True, seed=2)[1::4]))
def test_opencl(case, pocl):
    assert_conforms(case, pocl)


@over(first_order(pairwise(float64=True, seed=3)[::3]))
def test_plans_for_a_small_gpu(case, pocl):
    assert_conforms(case, pocl.variant(limits=SMALL_GPU))


@over(first_order(pairwise(float64=False, seed=4)[2::7]))
def test_plans_for_a_gpu_without_float64(case, pocl):
    def compile_without_double(source):
        # The driver underneath has float64, and would accept it in silence.
        assert "double" not in source.text
        return pocl.compile(source)

    device = pocl.variant(limits=replace(SMALL_GPU, float64=False))
    device.compile = compile_without_double
    assert_conforms(case, device)


@cache
def gpus():
    return [backend(name) for name in devices() if backend(name).limits.is_gpu]


@over(pairwise(float64=True, seed=5))
def test_gpus(case):
    if not gpus():
        pytest.skip("no GPU")
    for device in gpus():
        assert_conforms(case if device.limits.float64 else replace(case, dtype="float32"), device)


class IdleQueue(Queue):
    """Runs nothing. Its results are zeros, which are valid indices for the gradient of a minimum."""

    def read(self, array):
        return array

    def allocate(self, shape, dtype):
        return np.zeros(shape, dtype)

    def scratch(self, size):
        return None

    def launch(self, kernel, groups, arguments, work):
        pass

    def fetch(self, buffer):
        return buffer


class CompileOnlyCuda(Backend):
    name = "cuda:0"
    description = "an H100 that is not there"
    dialect = CUDA
    limits = H100

    def __init__(self):
        self.binaries = []

    def compile(self, source):
        self.binaries.append(nvrtc.compile_source(source.text, 90))
        return {entry.name: entry for entry in source.entries}

    def queue(self):
        return IdleQueue()


@pytest.fixture(scope="module")
def compile_only_cuda(missing):
    try:
        nvrtc.version()
    except Exception as error:
        missing(f"no NVRTC: {error}")
    return CompileOnlyCuda


@over(first_order(pairwise(float64=True)))
def test_cuda_kernels_compile(case, compile_only_cuda):
    device = compile_only_cuda()
    with use(device.variant(overrides=case.overrides)):
        # The reference for parameters of 17,000 entries would take longer than all the compiles.
        sizes = (5, 6) if case.subject.family == "placement" else (50, 60)
        list(observe(case, Trial(*sizes, order_of(case)), torch.device("cpu"), seed=0))
    assert device.binaries
    assert all(binary.startswith(b"\x7fELF") for binary in device.binaries)
