"""The cuda backend with no GPU: real NVRTC and cuda-bindings, over the stand-in driver in cuda_shim/."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from cuda_shim.process import simulated
from sample_kernels import affine, awkward_arrays, source

from portalazy import _cache as cache
from portalazy import resident
from portalazy._runtime.devices.automatic import choose
from portalazy._runtime.devices.discovery import backend, devices
from portalazy._runtime.devices.location import HOST, Location
from portalazy.backends import cuda
from portalazy.backends.cuda import driver as cuda_driver
from portalazy.backends.cuda import nvrtc
from portalazy.backends.interface import GroupTooLarge

X = np.arange(20, dtype=np.float32)


def gpu_and_kernels(name="cuda:0"):
    return backend(name), backend(name).compile(source("cuda"))


@pytest.mark.usefixtures("compiler")
def test_a_known_architecture_gets_a_cubin_once(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PORTALAZY_CACHE_DIR", str(tmp_path))
    text = source("cuda", extra="INLINE void unused() { int never_read; }").text
    images = [cuda.compile_source(text, architecture) for architecture in (80, 90)]
    assert all(image.startswith(b"\x7fELF") for image in images) and images[0] != images[1]
    assert len(cache.files()) == 2
    assert capfd.readouterr() == ("", "")
    monkeypatch.setattr(nvrtc, "build", None)
    assert cuda.compile_source(text, 90) == images[1]


@pytest.mark.usefixtures("compiler")
def test_a_newer_architecture_gets_ptx_with_nothing_fused():
    ptx = cuda.compile_source(source("cuda").text, 990)
    assert f".target sm_{max(nvrtc.architectures())}".encode() in ptx and ptx.endswith(b"\0")
    # Without a rounding mode, the driver would be free to fuse the product.
    assert b"mul.rn.f32" in ptx and b"fma" not in ptx.partition(b".version")[2]


@pytest.mark.usefixtures("compiler")
def test_compiler_errors_are_clear():
    with pytest.raises(RuntimeError, match="no_such_name"):
        cuda.compile_source("__global__ void k() { no_such_name = 1; }", 90)
    with pytest.raises(ValueError, match=r"compute capability 3\.5"):
        cuda.compile_source("", 35)


def test_without_cuda_bindings_there_is_advice(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(cuda_driver, "_api", cuda_driver._api.__wrapped__)
    assert cuda._search() == ([], ["NVIDIA GPUs need the package cuda-bindings: pip install 'portalazy[cuda]'"])


@simulated
def test_discovery_reads_the_devices_and_makes_no_context(driver):
    found, advice = cuda._search()
    assert [gpu.name for gpu in found] == ["cuda:0", "cuda:1"] and not advice
    assert found[1].description == "Simulated GPU, 75 GiB, compute capability 8.6"
    assert found[0].limits == cuda.H100
    assert "cuDevicePrimaryCtxRetain" not in driver.calls
    assert devices()[:3] == ["cpu", "cuda:0", "cuda:1"]
    assert choose(None, Location("cuda", 1), 1, 1, True).name == "cuda:1"
    assert choose(None, HOST, 1e13, 10**6, True).name == "cuda:0"


@simulated
def test_discovery_says_what_is_wrong(driver):
    with mock.patch.object(driver, "version", 11080):
        found, advice = cuda._search()
        assert not found and "Update the driver" in advice[0]
    with mock.patch.object(driver, "capabilities", [(3, 5), (9, 0)]):
        found, advice = cuda._search()
        assert [gpu.name for gpu in found] == ["cuda:1"] and "too old" in advice[0]
    with mock.patch.object(nvrtc, "version", side_effect=RuntimeError):
        found, advice = cuda._search()
        assert not found and "NVRTC was not found: pip install 'portalazy[cuda]'" in advice[0]
    driver.failures["cuInit"] = "NO_DEVICE"
    found, advice = cuda._search()
    assert not found and "CUDA_ERROR_NO_DEVICE" in advice[0]


@simulated
def test_host_arrays_of_any_layout(driver):
    gpu, kernels = gpu_and_kernels()
    for layout, (x, y) in awkward_arrays().items():
        np.testing.assert_array_equal(affine(gpu.queue(), kernels, x, y), (2 * x + y + 0.5).ravel(), layout)


@simulated
def test_scalars_keep_all_their_bits(driver):
    gpu, kernels = gpu_and_kernels()
    with gpu.queue() as queue:
        x, out = queue.read(X), queue.allocate((1,), "float64")
        queue.launch(kernels["affine"], 1, [x, 0.0, x, (5 << 32) + 1, 1 + 2**-40, out], 1.0)
        assert queue.fetch(out)[0] == 6 + 2**-40


@simulated
def test_launches_run_in_order_through_scratch(driver):
    gpu, kernels = gpu_and_kernels()
    x = np.arange(24, dtype=np.int32)
    with gpu.queue() as queue:
        middle, once, twice = queue.scratch(96), queue.allocate((3, 8), "int32"), queue.allocate((24,), "int32")
        for start, end in ((queue.read(x), middle), (middle, twice), (twice, once)):
            queue.launch(kernels["reverse"], 3, [start, end], 1.0)
        np.testing.assert_array_equal(queue.fetch(once), x.reshape(3, 8)[:, ::-1], strict=True)
        np.testing.assert_array_equal(queue.fetch(twice), x, strict=True)


@simulated
def test_a_gpu_newer_than_nvrtc_runs_ptx(driver):
    with mock.patch.object(driver, "capabilities", [(99, 0)]):
        gpu = cuda._search().backends[0]
        np.testing.assert_array_equal(affine(gpu.queue(), gpu.compile(source("cuda")), X, X), 3 * X + 0.5)


@simulated
def test_threads_bring_their_own_context_and_keep_it(driver):
    def compute(index):
        other = [driver.primary(1 - index % 2)] * (index // 2)
        driver.stack[:] = other
        gpu, kernels = gpu_and_kernels(f"cuda:{index % 2}")
        for _ in range(10):
            np.testing.assert_array_equal(affine(gpu.queue(), kernels, X, X, a=float(index)), (index + 1) * X + 0.5)
        assert driver.stack == other

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compute, range(4)))


@simulated
def test_group_too_large_for_the_compiled_kernel(driver):
    driver.max_threads = 4
    modules = len(driver.modules)
    with pytest.raises(GroupTooLarge) as caught:
        gpu_and_kernels()
    assert caught.value.largest == 4 and len(driver.modules) == modules


@simulated
def test_every_status_is_checked(driver):
    def everything():
        gpu = cuda.CudaBackend(0, cuda._device_list)
        kernels = gpu.compile(source("cuda"))
        affine(gpu.queue(), kernels, X[:0], X[:0])  # With nothing to copy back, it has to wait.
        affine(gpu.queue(), kernels, X, X)

    cuda.discover()
    driver.calls.clear()
    everything()
    functions = set(driver.calls)
    assert {"cuLaunchKernel", "cuStreamSynchronize", "cuMemFree"} < functions
    for function in functions:
        driver.failures = {function: "ILLEGAL_ADDRESS"}
        with pytest.raises(RuntimeError, match=f"{function} failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
            everything()
        assert not driver.stack or function == "cuCtxPopCurrent"
        driver.stack.clear()
        driver.allocations.clear()


@simulated
def test_out_of_memory_says_how_much_and_frees_the_rest(driver):
    gpu, kernels = gpu_and_kernels()
    with pytest.raises(MemoryError, match="cuda:0 has no room for 5,000,000,000 more bytes"), gpu.queue() as queue:
        queue.launch(kernels["reverse"], 1, [queue.scratch(32), queue.scratch(32)], 1.0)
        queue.scratch(5 * 10**9)


@simulated
def test_a_snapshot_is_copied_once_to_each_gpu_and_freed_with_its_last_view(driver):
    snapshot = resident(X)
    for name in ("cuda:0", "cuda:1") * 2:
        gpu, kernels = gpu_and_kernels(name)
        np.testing.assert_array_equal(affine(gpu.queue(), kernels, snapshot, snapshot[:, None]), 3 * X + 0.5)
    assert driver.calls.count("cuMemcpyHtoD") == len(driver.allocations) == 2


@simulated
def test_a_forked_child_refuses_before_calling_the_driver(driver):
    gpu, kernels = gpu_and_kernels()

    def child():
        driver.calls.clear()
        with pytest.raises(RuntimeError, match=r"forked.*spawn"):
            affine(gpu.queue(), kernels, X, X)
        assert not cuda.discover() and not driver.calls

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


@simulated
def test_the_stand_in_notices_broken_rules(driver):
    gpu, kernels = gpu_and_kernels()
    with gpu.queue() as queue:
        small, large = queue.scratch(28), queue.scratch(32)
        attempts = {
            "context is current": lambda: cuda_driver.call("cuMemAlloc", 8),
            "live allocation": lambda: queue.launch(kernels["reverse"], 1, [X.ctypes.data, large], 1.0),
            "in range": lambda: queue.launch(kernels["reverse"], 0, [large, large], 1.0),
            "inside its buffers": lambda: queue.launch(kernels["reverse"], 1, [queue.read(X), small], 1.0),
            "still be using": lambda: gpu._context.call("cuMemFree", small),
        }
        for rule, attempt in attempts.items():
            with pytest.raises(cuda_driver.DriverError):
                attempt()
            assert rule in driver.violations.pop()


@simulated
def test_a_prohibited_gpu_is_left_out(driver):
    with mock.patch.object(driver, "compute_modes", [2, 0]):
        found, advice = cuda._search()
    assert [gpu.name for gpu in found] == ["cuda:1"] and "Prohibited" in advice[0]


@simulated
def test_each_kind_of_failure_names_its_way_out(driver):
    gpu, kernels = gpu_and_kernels()
    for status, error, words in (
        ("OUT_OF_MEMORY", MemoryError, "cuLaunchKernel"),
        ("LAUNCH_TIMEOUT", RuntimeError, "watchdog.*restart"),
        ("ILLEGAL_ADDRESS", RuntimeError, "another library.*restart"),
    ):
        driver.failures["cuLaunchKernel"] = status
        with pytest.raises(error, match=words):
            affine(gpu.queue(), kernels, X, X)
