"""The opencl backend, on whichever device comes first: PoCL in CI."""

import copy
import multiprocessing
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from sample_kernels import affine, awkward_arrays, source

from portalazy import _cache as cache
from portalazy._compiler.planning.target import Entry, Source
from portalazy.backends import opencl
from portalazy.backends.interface import GroupTooLarge

X = np.arange(20, dtype=np.float32)
IEEE = cl.device_fp_config.INF_NAN | cl.device_fp_config.ROUND_TO_NEAREST


@pytest.fixture(scope="module")
def device(missing):
    able = [device for device in opencl.discover() if device.limits.float64]
    return able[0] if able else missing("no OpenCL device with float64: install pocl-opencl-icd")


@pytest.fixture(scope="module")
def kernels(device):
    return device.compile(source("opencl"))


@pytest.fixture(params=["cpu", "integrated", "discrete"])
def memory_model(request, device):
    """The device, treating memory as each kind of device does."""
    variant = device.variant(replace(device.limits, is_gpu=request.param != "cpu"))
    variant.zero_copy = request.param != "discrete"
    return variant


@pytest.mark.parametrize("layout", awkward_arrays())
def test_arrays_of_any_layout(memory_model, kernels, layout):
    x, y = awkward_arrays()[layout]
    np.testing.assert_array_equal(affine(memory_model.queue(), kernels, x, y), (2 * x + y + 0.5).ravel())


def test_scalars_keep_all_their_bits(device, kernels):
    with device.queue() as queue:
        x, out = queue.read(X), queue.allocate((1,), "float64")
        queue.launch(kernels["affine"], 1, [x, 0.0, x, (5 << 32) + 1, 1 + 2**-40, out], 1.0)
        assert queue.fetch(out)[0] == 6 + 2**-40


def test_launches_run_in_order_through_scratch(memory_model, kernels):
    x = np.arange(24, dtype=np.int32)
    with memory_model.queue() as queue:
        middle, once, twice = queue.scratch(96), queue.allocate((3, 8), "int32"), queue.allocate((24,), "int32")
        for start, end in ((queue.read(x), middle), (middle, twice), (twice, once)):
            queue.launch(kernels["reverse"], 3, [start, end], 1.0)
        once, twice = queue.fetch(once), queue.fetch(twice)
    np.testing.assert_array_equal(once, x.reshape(3, 8)[:, ::-1], strict=True)
    np.testing.assert_array_equal(twice, x, strict=True)


def test_shared_memory_is_not_copied_and_never_overlaps(device):
    shared = device.variant(replace(device.limits, is_gpu=False))
    shared.zero_copy = True
    with shared.queue() as queue:
        first, out = queue.read(X[1:]), queue.allocate((5,), "float32")
        assert np.shares_memory(first.hostbuf, X)
        assert np.shares_memory(out.hostbuf, queue.fetch(out))
        assert queue.read(X[1:].reshape(-1, 1)) is first
        assert not queue.read(X[:2]).flags & cl.mem_flags.USE_HOST_PTR


def test_an_array_above_the_largest_allocation_is_refused(device, kernels):
    small = device.variant(replace(device.limits, max_allocation=79))
    with small.queue() as queue:
        for ask in (lambda: queue.read(X), lambda: queue.allocate((10,), "float64"), lambda: queue.scratch(80)):
            with pytest.raises(MemoryError, match=rf"80 bytes does not fit on {device.name}.* 79 bytes.*use\('cpu'\)"):
                ask()


def test_threads_share_a_kernel(device, kernels):
    def wrong(scale):
        results = (affine(device.queue(), kernels, X, X, a=float(scale)) for _ in range(300))
        return sum(not np.array_equal(result, (scale + 1) * X + 0.5) for result in results)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(wrong, range(4))) == [0] * 4
    finally:
        sys.setswitchinterval(interval)


def test_group_too_large_for_the_device_or_the_kernel(device, monkeypatch):
    with pytest.raises(GroupTooLarge) as caught:
        device.compile(source("opencl", 2 * device.limits.max_group_size))
    assert caught.value.largest == device.limits.max_group_size
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *_: 4)
    with pytest.raises(GroupTooLarge) as caught:
        device.compile(source("opencl", 8))
    assert caught.value.largest == 4


def test_compiling_is_silent_and_exact_whatever_the_environment(device, capfd, monkeypatch):
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-fast-relaxed-math")
    # A new text each time, or the driver would answer from its cache.
    extra = "#warning look here\n#ifdef __FAST_RELAXED_MATH__\n#error fast math\n#endif"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        device.compile(source("opencl", extra=f"{extra}\nTABLE int salt = {os.getpid()};"))
    assert capfd.readouterr() == ("", "")


def test_a_failed_build_shows_its_log(device):
    with pytest.raises(RuntimeError, match=rf"(?s){device.name} failed to compile.*no_such_name"):
        device.compile(Source("__kernel void k() { no_such_name = 1; }", (Entry("k", "", 1),)))


def test_an_error_at_the_making_of_a_kernel_is_a_failed_build(device, tmp_path, monkeypatch):
    """Apple's driver fails in this way. Nothing is cached then, and a cached binary that fails is built again."""

    def refusing(*arguments):
        if refusals:
            raise cl.LogicError(cl._cl._ErrorRecord("clCreateKernel", refusals.pop(), ""))
        return create(*arguments)

    monkeypatch.setenv("PORTALAZY_CACHE_DIR", str(tmp_path))
    caching, create, refusals = copy.copy(device), cl.Kernel, [cl.status_code.INVALID_KERNEL]
    caching.caches_binaries = True
    monkeypatch.setattr(cl, "Kernel", refusing)
    with pytest.raises(RuntimeError, match=rf"{device.name} failed to compile a kernel \(INVALID_KERNEL\)"):
        caching.compile(source("opencl"))
    assert not cache.files()
    caching.compile(source("opencl"))
    refusals.append(cl.status_code.INVALID_KERNEL)
    np.testing.assert_array_equal(affine(caching.queue(), caching.compile(source("opencl")), X, X), 3 * X + 0.5)
    assert not refusals


def test_binaries_come_from_the_disk_cache(device, tmp_path, monkeypatch):
    monkeypatch.setenv("PORTALAZY_CACHE_DIR", str(tmp_path))
    caching = copy.copy(device)
    caching.caches_binaries = True
    origins, build = [], caching._build
    caching._build = lambda context, text, *binary: (
        origins.append("binary" if binary else "text") or build(context, text, *binary)
    )

    caching.compile(source("opencl"))
    assert len(cache.files()) == 1
    warm = caching.compile(source("opencl"))
    assert origins == ["text", "binary"]
    np.testing.assert_array_equal(affine(caching.queue(), warm, X, X), 3 * X + 0.5)

    monkeypatch.setattr(cache, "cached", lambda *_: b"from another build of the driver" * 8)
    np.testing.assert_array_equal(affine(caching.queue(), caching.compile(source("opencl")), X, X), 3 * X + 0.5)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_refuses_instead_of_hanging(device, kernels):
    def child():
        assert opencl.discover() == []
        for attempt in (device.queue, lambda: device.compile(source("opencl"))):
            with pytest.raises(RuntimeError, match=r"forked.*spawn"):
                attempt()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
    np.testing.assert_array_equal(affine(device.queue(), kernels, X, X), 3 * X + 0.5)


def stand_in_platform(name, *devices):
    platform = SimpleNamespace(name=name, get_devices=lambda: list(devices))
    for device in devices:
        device.platform = platform
    return platform


def stand_in_device(name, kind, **changes):
    facts = {
        **{"name": name, "vendor": name.split()[0], "type": kind, "available": True, "compiler_available": True},
        **{"opencl_c_version": "OpenCL C 1.2 ", "extensions": "cl_khr_fp64", "single_fp_config": IEEE},
        **{"version": "OpenCL 1.2 ", "profile": "FULL_PROFILE", "endian_little": True},
        **{
            "host_unified_memory": False,
            "max_mem_alloc_size": 2**34,
            "global_mem_size": 2**35,
            "local_mem_size": 2**15,
        },
        **{"native_vector_width_float": 8, "preferred_vector_width_float": 1, "max_compute_units": 4},
        **{"max_work_group_size": 512, "max_work_item_sizes": [256, 256, 256], "max_parameter_size": 1024},
        **{"max_constant_buffer_size": 65536, "max_constant_args": 8},
    }
    return SimpleNamespace(**facts | changes)


def test_discovery_orders_devices_and_survives_a_broken_driver(monkeypatch):
    def broken():
        raise cl.RuntimeError("out of host memory")

    cpu, gpu = cl.device_type.CPU, cl.device_type.GPU
    rounded = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    platforms = [
        stand_in_platform("PoCL", stand_in_device("Xeon", cpu)),
        SimpleNamespace(name="Broken", get_devices=broken),
        stand_in_platform("Intel", stand_in_device("Intel Iris", gpu, host_unified_memory=True, extensions="")),
        stand_in_platform("Clover", stand_in_device("Old Radeon", gpu, opencl_c_version="OpenCL C 1.1")),
        stand_in_platform("NVIDIA CUDA", stand_in_device("NVIDIA RTX", gpu, single_fp_config=IEEE | rounded)),
    ]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    found, advice = opencl._search()

    assert [(device.name, device.description.split(",")[0]) for device in found] == [
        ("opencl:0", "NVIDIA RTX"),
        ("opencl:1", "Intel Iris"),
        ("opencl:2", "Xeon"),
    ]
    assert [device.limits.simd_bytes for device in found] == [0, 0, 32]
    assert [device.limits.float64 for device in found] == [True, False, True]
    assert [device.limits.max_allocation < 2**32 for device in found] == [False, True, False]
    assert [device.zero_copy for device in found] == [False, True, True]
    assert ["correctly-rounded" in device.options for device in found] == [True, False, False]
    assert found[0].limits.max_group_size == 256
    assert len(advice) == 2 and "Broken" in advice[0] and "Old Radeon" in advice[1]


def test_devices_that_would_compute_wrongly_are_left_out(monkeypatch):
    gpu, embedded = cl.device_type.GPU, {"profile": "EMBEDDED_PROFILE"}
    ancient = stand_in_device("Ancient", gpu, version="OpenCL 1.0 ")
    del ancient.opencl_c_version
    listed = (
        ancient,
        stand_in_device("Backwards", gpu, endian_little=False),
        stand_in_device("Narrow", gpu, **embedded),
        stand_in_device("Finite", gpu, single_fp_config=cl.device_fp_config.ROUND_TO_NEAREST),
        stand_in_device("llvmpipe (LLVM 15.0.6, 256 bits)", cl.device_type.CPU),
        stand_in_device("Phone", gpu, extensions="cles_khr_int64", **embedded),
    )
    monkeypatch.setattr(cl, "get_platforms", lambda: [stand_in_platform("NVIDIA", *listed)])
    found, advice = opencl._search()
    assert [device.description.split(",")[0] for device in found] == ["Phone"]
    for note, reason in zip(advice, ("OpenCL C 1.2", "byte order", "64-bit integers", "NaN", "loops"), strict=True):
        assert reason in note


def test_registers_and_sub_groups_follow_the_vendor(monkeypatch):
    gpu, intel = cl.device_type.GPU, "cl_intel_subgroup_{}matrix_multiply_accumulate".format
    listed = (
        stand_in_device("AMD Radeon", gpu),
        stand_in_device("Intel Arc", gpu, extensions=f"{intel('')} {intel('split_')}"),
        stand_in_device("Intel Max", gpu, extensions=intel("")),
    )
    monkeypatch.setattr(cl, "get_platforms", lambda: [stand_in_platform("Several", *listed)])
    found = [(device.limits.registers, "SUB_GROUP_SIZE=16" in device.options) for device in opencl._search().backends]
    assert found == [(255, False), (128, False), (128, True)]


@pytest.mark.parametrize(
    ("status", "error", "words"),
    [(-4, MemoryError, "MEM_OBJECT_ALLOCATION_FAILURE"), (-9999, RuntimeError, "error -9999.*watchdog.*restart")],
)
def test_a_kernel_that_the_driver_stopped_gives_no_result(device, kernels, status, error, words):
    stopped = replace(kernels["affine"], function=lambda *_: SimpleNamespace(command_execution_status=status))
    with pytest.raises(error, match=f"{device.name} reports {words}"):
        affine(device.queue(), {"affine": stopped}, X, X)
    np.testing.assert_array_equal(affine(device.queue(), kernels, X, X), 3 * X + 0.5)


def test_memory_that_runs_out_at_the_launch_is_a_memory_error(device, kernels):
    def launch(*_):
        raise cl.MemoryError(cl._cl._ErrorRecord("clEnqueueNDRangeKernel", -4, ""))

    with pytest.raises(MemoryError, match="MEM_OBJECT_ALLOCATION_FAILURE"):
        affine(device.queue(), {"affine": replace(kernels["affine"], function=launch)}, X, X)


def test_nvidias_unregistered_driver_is_noticed(tmp_path):
    assert opencl._unregistered_nvidia_driver(tmp_path) == []
    (tmp_path / "usr/lib64").mkdir(parents=True)
    (tmp_path / "usr/lib64/libnvidia-opencl.so.1").touch()
    assert "OCL_ICD_VENDORS" in opencl._unregistered_nvidia_driver(tmp_path)[0]


def test_without_pyopencl_there_is_advice():
    script = "import sys; sys.modules['pyopencl'] = None; from portalazy.backends import opencl; print(opencl.advice())"
    assert "pip install pyopencl" in subprocess.check_output([sys.executable, "-c", script], text=True)
