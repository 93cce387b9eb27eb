"""Counting and filling lists of pairs, by every walk, on every kind of device, in chunks and on several devices."""

from unittest import mock

import numpy as np
import pytest
import torch
from cuda_shim.process import simulated
from cuda_shim.streams import simulated_cuda_tensors
from hard_conditions import shortest_launches
from small_devices import SmallDevice
from spies import SpyBackend
from torch.testing import assert_close

import portalazy
from portalazy import masks
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.device_set import DeviceSet
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.launch import out_of_memory
from portalazy._runtime.sorting import kd_order
from portalazy._runtime.sorting.pair_order import row_major
from portalazy.torch import Vi, Vij, Vj


def near(rows=150, columns=700, limit=40, batch=()):
    """A lazy condition and its dense form. The points are whole, so that many distances lie exactly at the limit."""
    x, y = torch.randint(60, (*batch, rows, 2)).float(), torch.randint(60, (columns, 2)).float()
    return Vi(x).sqdist(Vj(y)) < limit, (x[..., None, :] - y).square().sum(-1) < limit


def planned(device, **overrides):
    return portalazy.use(device.variant(overrides=PlanOverrides(**overrides)))


@pytest.mark.parametrize("overrides", [{"splits": 3}, {"tree": True}], ids=["splits", "tree"])
def test_every_device(device, overrides):
    lazy, dense = near(batch=(2,))
    with planned(device, **overrides):
        assert_close(lazy.nonzero(), dense.nonzero())


def test_a_walk_that_is_resumed():
    lazy, dense = near(70, 300)
    with planned(backend("cpu"), tree=True, leaf=64), shortest_launches() as launches:
        assert_close(lazy.nonzero(), dense.nonzero())
    assert len(launches) > 4


def test_every_domain():
    lazy, dense = near(limit=900, batch=(2,))
    i, j = torch.arange(150)[:, None], torch.arange(700)
    edges = torch.rand(150, 700) < torch.rand(150, 1) ** 8  # Some rows have several segments, and some no edge.
    row_labels, column_labels = torch.randint(5, (150,)), torch.randint(5, (700,))
    for mask, kept, walk in (
        (masks.band(9, 70), (i - 9 <= j) & (j <= i + 70), "block_sparse"),
        (masks.segments(row_labels, column_labels), row_labels[:, None] == column_labels, "block_sparse"),
        (edges.to_sparse(), edges, "edges"),
    ):
        assert lazy.masked(mask).explain("nonzero").plan.walk == walk
        assert_close(lazy.masked(mask).nonzero(), (dense & kept).nonzero())
    product = lazy * Vij(edges.float().to_sparse())
    assert product.explain("to_sparse").plan.walk == "edges"
    assert_close(product.to_sparse(), (dense * edges.float()).to_sparse())


def test_a_large_periodic_graph_sorts_once_and_takes_little_memory():
    x, radius = torch.rand(20_000, 3), 0.05
    r_ij = Vi(x) - Vj(x)
    is_near = ((r_ij - r_ij.round()) ** 2).sum(-1) < radius**2
    with portalazy.use(spy := SpyBackend()), mock.patch.object(kd_order, "_sort", wraps=kd_order._sort) as sort:
        edges = is_near.nonzero()
    assert [call.args[3].shape for call in sort.call_args_list].count(x.shape) == 1
    assert max(spy.allocated) <= 4 * len(edges)
    assert "a walk of a tree" in repr(is_near.explain("nonzero"))
    with portalazy.tolerance(0):
        assert_close(is_near.nonzero(), edges)
    offsets = x[:50, None] - x
    assert_close(edges[edges[:, 0] < 50], ((offsets - offsets.round()).square().sum(-1) < radius**2).nonzero())


@pytest.mark.parametrize("columns", [200, 60_000, 2**31 - 1])
def test_lists_of_every_length_are_sorted(columns):
    random = np.random.default_rng(0)
    lengths = np.array([0, 1, 31, 32, 33, 127, 128, 129, 200, 0, 150, 5])
    lists = [random.choice(columns, length, replace=False) for length in lengths]
    lists[-2].sort()
    starts = lengths.sum() - lengths.cumsum()
    found = row_major(lengths.reshape(2, 6, 1), starts, np.concatenate(lists[::-1]).astype(np.int32), columns)
    expected = [*np.divmod(np.arange(12).repeat(lengths), 6), np.concatenate(list(map(np.sort, lists)))]
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "make_device",
    [
        lambda: SmallDevice(largest=2000),
        lambda: SmallDevice(largest=20_000),  # The inputs fit, and the lists do not.
        lambda: DeviceSet((SmallDevice("a"), SmallDevice("b")), shares=(1, 2), axis=-1),
        lambda: DeviceSet((SmallDevice("a"), SmallDevice("b")), shares=(1, 2), axis=-2),
    ],
    ids=["chunks", "windows", "shared columns", "shared rows"],
)
def test_small_and_several_devices(make_device):
    lazy, dense = near(limit=400, batch=(2,))
    labels = torch.randint(2, (150,)), torch.randint(2, (700,))
    rows, columns = dense[0].nonzero().T
    with portalazy.use(make_device()):
        assert_close(lazy.nonzero(), dense.nonzero())
        assert_close(
            lazy.masked(masks.segments(*labels)).nonzero(), (dense & (labels[0][:, None] == labels[1])).nonzero()
        )
        assert_close(lazy[..., rows[:900], columns[:900]], dense[..., rows[:900], columns[:900]])


@pytest.mark.parametrize("make_device", [lambda: "cpu", lambda: SmallDevice(largest=2000)], ids=["whole", "chunks"])
def test_a_result_that_is_too_large_is_refused_with_its_size(make_device, monkeypatch):
    lazy, _ = near(limit=10**6)
    monkeypatch.setattr(out_of_memory, "_container_bytes", lambda _: 10**6)
    with portalazy.use(make_device()), pytest.raises(MemoryError, match=r"105,000 pairs and needs 2\.1 MB"):
        lazy.nonzero()


@pytest.mark.parametrize("lanes", [1, None])
def test_an_edit_between_the_count_and_the_fill_writes_nothing_out_of_bounds(lanes):
    x, y = torch.rand(50, 1), torch.rand(300, 1)
    device, buffers = SpyBackend(), []
    make_queue = device.queue

    def queue():
        """Each buffer lies in the middle of a larger array. The second launch finds every pair near."""
        made = make_queue()

        def allocate(shape, dtype):
            buffers.append(padded := np.full(np.prod(shape) + 2 * 20_000, -7, dtype))
            inner = padded[20_000:-20_000].reshape(shape)
            made._arrays[padded[20_000:].ctypes.data] = inner
            return padded[20_000:].ctypes.data

        made.allocate = allocate
        if device.launches:
            x.zero_(), y.zero_()
        return made

    device.queue = queue
    with planned(device, lanes=lanes), pytest.raises(RuntimeError, match="edited while its pairs"):
        ((Vi(x) - Vj(y)).abs() < 0.05).nonzero()
    assert len(device.launches) == 2
    assert all((each[:20_000] == -7).all() and (each[-20_000:] == -7).all() for each in buffers)


@simulated
def test_tensors_on_cuda(driver):
    torch.manual_seed(0)
    lazy, dense = near(70, 200, batch=(2,))
    expected = dense.nonzero()
    with simulated_cuda_tensors(driver) as cuda:
        for overrides in {"splits": 2}, {"tree": True}:
            with planned(backend("cuda:0"), **overrides):
                found = lazy.nonzero()
            assert torch.equal(found, expected)
        assert lazy[tuple(found.T)].all()
        with cuda.graph() as replay:
            captured = lazy[tuple(found.T)]
            with pytest.raises(RuntimeError, match="CUDA graph forbids"):
                lazy.nonzero()
        replay()
        assert captured.all()
    assert "cuMemcpyDtoH" not in driver.calls
