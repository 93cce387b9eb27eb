"""The k-d order, the copies into it and the tree's boxes, on cpu, on PoCL and on the stand-in for CUDA."""

import gc
import os
import signal
import threading
import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from cuda_shim.process import simulated
from cuda_shim.streams import simulated_cuda_tensors
from sorted_clouds import assert_is_kd_order, check_whole_tree, expected_boxes, hard_clouds

from portalazy import _memo
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.host import HOST_MEMORY
from portalazy._runtime.sorting import kd_order, launching, order_cache
from portalazy._runtime.sorting.boxes import boxes
from portalazy._runtime.sorting.kd_order import order
from portalazy._runtime.sorting.permuting import permute, unpermute
from portalazy.backends.cpu import CpuBackend, threads
from portalazy.backends.interface import GroupTooLarge
from portalazy.torch._library import _memory_of

RANDOM = np.random.default_rng(0)


@pytest.fixture
def cpu():
    return backend("cpu")


@pytest.fixture
def sorts(monkeypatch):
    """Empties the cache of orders, and then has an entry for each sort that runs."""
    order_cache._orders().clear()
    found, sort = [], kd_order._sort
    monkeypatch.setattr(kd_order, "_sort", lambda *arguments: found.append(1) or sort(*arguments))
    return found


def all_clouds(points):
    return np.stack(list(hard_clouds(points).values()))


@pytest.mark.parametrize("points", [1, 8, 9, 16, 17, 257, 1024, 4500])
def test_hard_clouds_get_the_same_tree_on_every_device(points, cpu, pocl, opencl_gpu):
    clouds = all_clouds(points)
    expected = check_whole_tree(cpu, clouds)
    for device in (pocl, opencl_gpu):
        assert np.array_equal(check_whole_tree(device, clouds), expected)


@pytest.mark.parametrize("simd_bytes", [16, 32, 64])
def test_large_clouds_with_threads_and_any_vectors(simd_bytes, cpu):
    device = cpu.variant(replace(cpu.limits, simd_bytes=simd_bytes))
    clouds = hard_clouds(40_000)
    for name in ("around the origin", "lattice", "not finite"):
        assert_is_kd_order(order(HOST_MEMORY, device, clouds[name]), clouds[name])


@pytest.mark.parametrize("name", ["cube", "sphere", "plane", "lattice", "sorted", "outliers", "far away"])
def test_leaves_are_small_and_round(name, cpu):
    """Leaves that are cut along the wrong axes are long. The scale is the distance to the 32nd nearest neighbour."""
    cloud = hard_clouds(8192)[name]
    leaves = cloud[order(HOST_MEMORY, cpu, cloud)].astype(float).reshape(-1, 32, 3)
    radius = np.median(np.sort(np.linalg.norm(leaves[::4, :1] - cloud, axis=-1))[:, 32])
    assert np.quantile(np.ptp(leaves, axis=1).max(1), 0.7) < 2.5 * radius


def test_bad_points_come_last_and_equal_points_keep_their_order(cpu):
    clouds = hard_clouds(3000)
    bad = np.flatnonzero(~np.isfinite(clouds["not finite"]).all(1))
    assert len(bad) > 100 and np.array_equal(order(HOST_MEMORY, cpu, clouds["not finite"])[-len(bad) :], bad)
    assert np.array_equal(order(HOST_MEMORY, cpu, clouds["one point"]), np.arange(3000))
    found = order(HOST_MEMORY, cpu, clouds["duplicates"])
    assert all((np.diff(found[found % 5 == point]) > 0).all() for point in range(5))


def test_wide_types_and_labels(device):
    """The clusters differ from each other in their high words, and within themselves only in their low words."""
    cloud = RANDOM.normal(size=(2, 700, 2)) + RANDOM.choice([-1e12, 0, 1e12], (700, 1))
    cloud[0, 5, 0] = np.nan
    labels = RANDOM.choice([-(2**63), -1, 2**31, 2**40, 2**40 + 1], (700, 1))
    found = check_whole_tree(device, cloud, labels)
    ordered = labels[found, 0]
    assert (ordered[:, 8:] >= ordered[:, :-8]).all()


@pytest.mark.parametrize(
    ("dtype", "width", "label_dtype"),
    [("float16", 32, None), ("int64", 2, "float32"), ("uint32", 1, "bool"), ("float32", 0, "int8")],
)
def test_other_types_and_widths(dtype, width, label_dtype, cpu):
    if dtype[0] == "f":
        cloud = RANDOM.normal(size=(600, width)).astype(dtype)
    else:
        cloud = RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (600, width), dtype)
    labels = label_dtype and RANDOM.integers(-1, 2, (600, 2)).astype(label_dtype)
    assert_is_kd_order(order(HOST_MEMORY, cpu, cloud, labels), cloud, labels)
    if width:
        assert np.array_equal(boxes(HOST_MEMORY, cpu, cloud, 32), expected_boxes(cloud, 32))


def test_tensors_of_bfloat16(cpu):
    cloud = torch.randn(3, 300).to(torch.bfloat16).T
    cloud[7, 1] = torch.nan
    memory = _memory_of(cloud)
    found = order(memory, cpu, cloud)
    assert_is_kd_order(found.numpy(), cloud.float().numpy())
    ordered = permute(memory, cpu, cloud, found)
    torch.testing.assert_close(ordered, cloud[found], rtol=0, atol=0, equal_nan=True)
    np.testing.assert_array_equal(boxes(memory, cpu, ordered, 8).float(), expected_boxes(ordered.float().numpy(), 8))


@pytest.mark.parametrize(
    ("array_batch", "order_batch"), [((), (3,)), ((3,), ()), ((2, 1), (1, 3)), ((2, 1, 2), (3, 1))]
)
def test_copies_broadcast(array_batch, order_batch, cpu):
    orders = np.argsort(RANDOM.random((*order_batch, 50))).astype(np.int32)
    batch = np.broadcast_shapes(array_batch, order_batch)
    for dtype, width in (("bool", 3), ("float16", 1), ("float32", 5000), ("int64", 10)):
        array = RANDOM.integers(0, 99, (*array_batch, width, 50)).astype(dtype).swapaxes(-1, -2)
        whole, each = np.broadcast_to(array, (*batch, 50, width)), np.broadcast_to(orders, (*batch, 50))[..., None]
        for copy, rows in ((permute, each), (unpermute, np.argsort(each, -2))):
            found = copy(HOST_MEMORY, cpu, array, orders)
            assert found.dtype == dtype and np.array_equal(found, np.take_along_axis(whole, rows, -2))


@pytest.mark.parametrize("leaf", [1, 64, 4096])
def test_boxes_of_any_leaf_size(leaf, device):
    array = hard_clouds(1500)["not finite"]
    array[:1000] = np.nan_to_num(array[:1000], posinf=np.inf, neginf=-np.inf)
    np.testing.assert_array_equal(boxes(HOST_MEMORY, device, array, leaf), expected_boxes(array, leaf), strict=True)


@pytest.mark.parametrize("shape", [(0, 3), (0, 5, 3), (2, 0, 3)])
def test_empty_arrays(shape, device):
    cloud = np.zeros(shape, np.float32)
    found = order(HOST_MEMORY, device, cloud)
    assert found.shape == shape[:-1] and permute(HOST_MEMORY, device, cloud, found).shape == shape
    assert np.array_equal(boxes(HOST_MEMORY, device, cloud, 8), np.zeros((*shape[:-2], 2, 6)))


def test_bad_sizes_are_refused(cpu):
    cloud = np.zeros((4, 1), np.float32)
    with pytest.raises(ValueError, match="At most 2,147,483,647 points"):
        order(HOST_MEMORY, cpu, np.broadcast_to(cloud[0], (2**31, 1)))
    with pytest.raises(ValueError, match="3 labels for 4 points"):
        order(HOST_MEMORY, cpu, cloud, np.zeros((3, 1), int))
    with pytest.raises(ValueError, match="3 points does not fit an array of 4"):
        permute(HOST_MEMORY, cpu, cloud, np.arange(3, dtype=np.int32))
    with pytest.raises(TypeError, match="int32, not int64"):
        permute(HOST_MEMORY, cpu, cloud, np.arange(4, dtype=np.int64))
    with pytest.raises(ValueError, match="power of two, not 12"):
        boxes(HOST_MEMORY, cpu, cloud, 12)


def test_an_order_is_kept_by_its_contents_alone(cpu, sorts):
    cloud = hard_clouds(500)["cube"]
    first = order(HOST_MEMORY, cpu, cloud)
    tensor = torch.tensor(cloud)
    assert np.array_equal(order(_memory_of(tensor), cpu, tensor), first) and len(sorts) == 1
    cloud[first[0]] = 9
    assert_is_kd_order(order(HOST_MEMORY, cpu, cloud), cloud)
    other = cloud.reshape(3, 500).T  # The same bytes, with the same shape.
    assert_is_kd_order(order(HOST_MEMORY, cpu, other), other)
    assert len(sorts) == 3
    reference = weakref.ref(cloud)
    del cloud, other
    gc.collect()
    assert reference() is None


def test_the_cache_is_bounded_and_drops_the_least_recent(cpu, sorts, monkeypatch):
    monkeypatch.setattr(order_cache, "_MOST_BYTES", 2 * 400)
    a, b, c, *_ = hard_clouds(100).values()
    for cloud, count in ((a, 1), (b, 2), (a, 2), (c, 3), (a, 3), (b, 4), (hard_clouds(201)["cube"], 5), (a, 5)):
        order(HOST_MEMORY, cpu, cloud)
        assert len(sorts) == count
    monkeypatch.setattr(_memo, "_CACHES", [cache for cache in _memo._CACHES if HOST_MEMORY in cache])
    _memo.clear()
    order(HOST_MEMORY, cpu, a)
    assert len(sorts) == 6


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_a_sort_and_leaves_no_order_behind(sorts, monkeypatch):
    cloud, stops, run_watched = hard_clouds(70_000)["cube"], [], threads.run_watched

    def interrupted(task, count, tick, stop):
        stopped = threading.Event()

        def after_the_signal():
            os.kill(os.getpid(), signal.SIGINT)
            stops.append(stopped.wait(30))
            task()

        run_watched(after_the_signal, 1, tick, lambda: (stop(), stopped.set()))

    device = CpuBackend()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kd_order, "_WORD_COST", 1e6)  # As if there were far more points.
        patch.setattr(threads, "run_watched", interrupted)
        order(HOST_MEMORY, device, cloud)
    assert stops == [True]
    assert_is_kd_order(order(HOST_MEMORY, device, cloud), cloud)


def test_a_driver_gets_short_launches_and_is_waited_for_between_them(opencl_gpu, sorts, monkeypatch):
    queued, queue_type = [0], type(opencl_gpu.queue())
    launch, fetch = queue_type.launch, queue_type.fetch

    def counted(*arguments):
        queued[-1] += arguments[-1]
        launch(*arguments)

    monkeypatch.setattr(queue_type, "launch", counted)
    monkeypatch.setattr(queue_type, "fetch", lambda *arguments: queued.append(0) or fetch(*arguments))
    monkeypatch.setattr(launching, "_MOST_WORK", 5e6)
    cloud = hard_clouds(9000)["cube"]
    assert_is_kd_order(order(HOST_MEMORY, opencl_gpu, cloud), cloud)
    assert max(queued) < 1e7 < sum(queued) / 4


@simulated
def test_cuda_tensors_are_sorted_in_a_graph_without_waiting(driver):
    clouds = hard_clouds(530)
    cloud, gpu = torch.tensor(clouds["cube"]), backend("cuda:0")
    with simulated_cuda_tensors(driver) as cuda:
        memory = _memory_of(cloud)
        order(memory, gpu, cloud[:3])  # No capture can open the device's context.
        with cuda.graph() as replay, mock.patch.object(launching, "_MOST_WORK", 5000):
            found = order(memory, gpu, cloud)
            ordered = permute(memory, gpu, cloud, found)
            tree = boxes(memory, gpu, ordered, 8)
        cloud.copy_(torch.tensor(clouds["not finite"]))
        replay()
        assert not cuda.waits
    assert_is_kd_order(found.numpy(), cloud.numpy())
    np.testing.assert_array_equal(tree, expected_boxes(cloud.numpy()[found], 8))


@simulated
def test_a_gpu_with_tiny_groups_and_short_launches(driver):
    driver.uses_nvrtc = False
    gpu = backend("cuda:0").variant()
    compile_any = gpu.compile

    def compile_small(source):
        if source.entries[0].group_size > 5:
            raise GroupTooLarge(5)
        return compile_any(source)

    gpu.compile = compile_small
    cloud = np.stack([hard_clouds(150)[name] for name in ("lattice", "not finite")])
    with mock.patch.object(launching, "_MOST_WORK", 1e5):
        assert np.array_equal(check_whole_tree(gpu, cloud), order(HOST_MEMORY, backend("cpu"), cloud))
