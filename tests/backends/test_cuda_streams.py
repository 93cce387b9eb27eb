"""Calls on CUDA tensors under streams and graphs, and which of them wait. All of it is simulated: see cuda_shim/."""

import gc
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import torch
from cuda_shim.process import simulated
from cuda_shim.streams import simulated_cuda_tensors
from hard_conditions import shortest_launches
from torch.testing import assert_close

import portalazy
from portalazy import masks
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.launch import time_slicing
from portalazy.torch import Vi, Vij, Vj

SIZE = 24
LABELS = np.arange(SIZE) * 7 % 3
GRAPH = scipy.sparse.random(SIZE, SIZE, 0.1, "csr", np.float32, random_state=0)


def products(x):
    return Vi(x) * Vj(x[:])


def with_tables(x):
    """Results that need each kind of table: tiles, an order of the points, a condition, edges, and indices."""
    return [
        products(x).masked(masks.causal()).sum(dim=1),
        products(x).masked(masks.segments(LABELS)).sum(dim=1),
        (products(x) * Vij(GRAPH)).masked(masks.band(9)).sum(dim=1),
        products(x)[[3, 1], :].sum(dim=1),
    ]


def dense_with_tables(x):
    dense = x * x.T
    kept = dense.tril(), dense * torch.tensor(LABELS[:, None] == LABELS), (dense * torch.tensor(GRAPH.toarray()))
    return [each.sum(1, keepdim=True) for each in (*kept[:2], kept[2].tril(9).triu(-9), dense[[3, 1]])]


def fill_the_caches():
    for size in range(2, 12):
        products(torch.ones(size, 1)).masked(masks.causal()).masked(masks.segments(LABELS[:size].copy())).explain()
    gc.collect()


@simulated
def test_patterns_from_the_host_never_wait_and_serve_any_stream(driver):
    x = torch.rand(SIZE, 1)
    with simulated_cuda_tensors(driver) as cuda:
        found = [with_tables(x)]
        with cuda.stream(0x8000):
            found.append(with_tables(x))
        assert cuda.tables and not cuda.waits
    assert_close(found, [dense_with_tables(x)] * 2)


@pytest.mark.parametrize("is_warm", [True, False], ids=["tables made before", "tables made in the capture"])
@simulated
def test_a_graph_keeps_its_tables_when_the_caches_drop_them(driver, is_warm):
    x = torch.rand(SIZE, 1)
    with simulated_cuda_tensors(driver) as cuda:
        with_tables(x)
        if not is_warm:
            fill_the_caches()
        with cuda.graph() as replay:
            captured = with_tables(x)
        assert driver.capture_mode == 0
        fill_the_caches()
        x += 1
        replay()
    assert_close(captured, dense_with_tables(x))


@simulated
def test_a_pattern_from_the_gpu_waits_once_and_a_graph_checks_it(driver):
    x, labels = torch.rand(SIZE, 1), torch.arange(SIZE) // 5

    def step(labels):
        return products(x).masked(masks.segments(labels)).sum(dim=1)

    with simulated_cuda_tensors(driver) as cuda:
        step(labels)
        cuda.waits = 0
        step(labels)
        assert cuda.waits == 1
        with cuda.graph() as replay:
            captured = step(labels)
        with cuda.graph(), pytest.raises(RuntimeError, match="before the capture"):
            step(labels + 1)
        x += 1
        replay()
        assert_close(captured, (x * x.T * (labels[:, None] == labels)).sum(1, keepdim=True))
        labels.data[4] = 1
        with pytest.raises(RuntimeError, match="have changed since its graph was captured"):
            replay()


@simulated
def test_indices_on_the_gpu_choose_rows_with_no_wait_and_follow_each_replay(driver):
    x, indices = torch.rand(SIZE, 1), torch.tensor([5, -1, 5], dtype=torch.int16)
    with simulated_cuda_tensors(driver) as cuda:
        eager = products(x)[indices, :].sum(dim=1)
        with cuda.graph() as replay:
            captured = products(x)[indices, :].sum(dim=1)
        assert not cuda.waits
        indices[0] = 2
        replay()
        # A pattern is cut on the host.
        masked = products(x).masked(masks.causal())[indices, :][torch.tensor([1, 0]), :].sum(dim=1)
        with cuda.graph(), pytest.raises(RuntimeError, match="before the capture"):
            products(x).masked(masks.causal())[indices, :]
    assert_close((eager, captured), (x[[5, -1, 5]] * x.sum(), x[[2, -1, 5]] * x.sum()))
    assert_close(masked, (x * x.cumsum(0))[[-1, 2]])


@simulated
def test_a_bad_index_in_a_replay_fails_it(driver):
    table, labels = torch.rand(5), torch.tensor([[0], [4]])
    with simulated_cuda_tensors(driver) as cuda:
        with cuda.graph() as replay:
            captured = table[Vj(labels)].sum(dim=1)
        replay()
        assert_close(captured[0, 0], table[0] + table[4])
        labels[1] = 5
        with pytest.raises(RuntimeError, match=r"index.*out of range"):
            replay()


@simulated
def test_only_a_watchdog_or_a_very_long_call_makes_the_host_wait(driver):
    x = torch.rand(SIZE, 1)
    assert [backend(name).has_watchdog for name in ("cuda:0", "cuda:1")] == [False, True]

    def waits():
        cuda.waits = 0
        products(x).sum(dim=1)
        return cuda.waits

    with simulated_cuda_tensors(driver) as cuda, shortest_launches():
        assert not waits()
        with mock.patch.object(backend("cuda:0"), "has_watchdog", True):
            assert waits()
        with mock.patch.object(time_slicing, "_TOLERATED_WITHOUT_WAITING", 0):
            assert waits()
    with shortest_launches() as launches, portalazy.use("cuda:0"):  # Host arrays are waited for in any case.
        products(x).sum(dim=1)
        assert launches


@simulated
def test_a_shortcut_that_waits_is_taken_only_where_that_pays(driver):
    def is_factored(points):
        x = torch.ones(points, 1)
        return "after the sum" in repr((Vi(x).sqdist(Vj(x)) * Vi(x.expand(-1, 40))).explain())

    with portalazy.use("cuda:0"):
        assert is_factored(10_000)
    with simulated_cuda_tensors(driver) as cuda:
        assert is_factored(100_000) and not is_factored(10_000)
        with cuda.graph():
            assert not is_factored(100_000)
