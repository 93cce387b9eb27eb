"""Patterns that are block ranges in another order run on reordered copies, which users must not notice."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from cuda_shim.process import simulated
from cuda_shim.streams import simulated_cuda_tensors
from torch.testing import assert_close

import portalazy
from portalazy import masks
from portalazy._runtime.devices.discovery import backend
from portalazy.torch import Vi, Vij, Vj

M, N = 60, 80


def squares(x, y):
    return (x[..., :, None, :] - y[..., None, :, :]).square().sum(-1)


def lattice(*shape):
    """Points with many ties, and distances whose sums are exact."""
    return torch.randint(3, (*shape, 2)).double()


def shuffled(name):
    """A function that masks a lazy tensor (M, N), and the same for a dense one, with a value for absent pairs."""
    if name == "segments":
        rows, columns = torch.randint(1, 5, (M,)), 2 * torch.randint(3, (N,))
        mask, kept = masks.segments(rows, columns), rows[:, None] == columns
        return lambda lazy: lazy.masked(mask), lambda dense, absent: dense.where(kept, absent)
    rows, columns, keep = torch.randint(M, (50,)), torch.randperm(N), torch.rand(M // 10, N // 10) < 0.4
    ranges = [torch.stack((torch.arange(0, n, 10), torch.arange(10, n + 1, 10)), 1) for n in (M, N)]
    mask, kept = masks.blocks(*ranges, keep), keep.repeat_interleave(10, 0).repeat_interleave(10, 1)
    return (
        lambda lazy: lazy.masked(mask)[..., rows, :][..., :, columns],
        lambda dense, absent: dense.where(kept, absent)[..., rows, :][..., columns],
    )


def assert_nearest(found, dense):
    best = dense.sort(stable=True)
    assert torch.equal(found, best.indices.where(best.values < math.inf, -1)[..., : found.shape[-1]])


@pytest.mark.parametrize("name", ["segments", "blocks"])
def test_the_kernel_walks_blocks_and_ties_go_to_the_users_first_column(name):
    x, y, (on_lazy, on_dense) = lattice(M).requires_grad_(), lattice(N).requires_grad_(), shuffled(name)
    lazy, dense = on_lazy(Vi(x).sqdist(Vj(y))), on_dense(squares(x, y), math.inf)
    explained = lazy.explain()
    assert explained.plan.walk == "block_sparse" and "conditions" not in repr(explained)
    assert_nearest(lazy.argKmin(3, dim=0), dense.T)
    best, columns = lazy.Kmin_argKmin(3, dim=1)
    assert_nearest(columns, dense)
    both = best, dense.sort(stable=True).values[:, :3]
    assert_close(*((each, torch.autograd.grad(each[each < math.inf].sum(), (x, y))) for each in both))
    assert_close(lazy.dense(), on_dense(squares(x, y), 0))


@pytest.mark.parametrize("name", ["segments", "blocks"])
def test_derivatives_of_a_batch_that_shares_its_columns(name):
    x, y, (on_lazy, on_dense) = lattice(2, M), lattice(N), shuffled(name)

    def derivatives(total):
        given = x.clone().requires_grad_(), y.clone().requires_grad_()
        first = torch.autograd.grad(total(*given).square().sum(), given, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), given)
        return (
            first,
            second,
            torch.func.jvp(total, (x, y), (x + 1, y * 2)),
            torch.vmap(total)(x[:, None], y.expand(2, N, 2)),
        )

    assert_close(
        derivatives(lambda x, y: on_lazy(Vi(x).sqdist(Vj(y))).sum(dim=2)[..., 0]),
        derivatives(lambda x, y: on_dense(squares(x, y), 0).sum(-1)),
    )


def test_chunks_and_devices_with_stored_pairs():
    x, y, (on_lazy, on_dense) = lattice(M), lattice(N), shuffled("segments")
    stored, edges = torch.rand(M, N).double().requires_grad_(), (torch.rand(M, N) < 0.5).double() * torch.rand(M, N)
    small = backend("cpu").variant(replace(backend("cpu").limits, max_allocation=2**10, memory=2**22))
    with portalazy.use({backend("cpu"): 1, small: 3}):
        assert_nearest(on_lazy(Vi(x).sqdist(Vj(y))).argKmin(3, dim=1), on_dense(squares(x, y), math.inf))
        found = on_lazy(Vij(stored) * (Vij(edges.to_sparse()) + 1)).sum(dim=1)[:, 0]
        both = found, on_dense(stored * (edges + 1), 0).sum(1)
        assert_close(*((each, torch.autograd.grad(each.square().sum(), stored)) for each in both))


def test_one_of_two_shuffled_patterns_is_a_condition():
    x, order = np.random.default_rng(0).integers(3, size=(M, 2)).astype(float), np.random.default_rng(1).permutation(M)
    lazy = (
        portalazy.numpy.Vi(x).sqdist(portalazy.numpy.Vj(x)).masked(masks.band(9) & ~masks.band(2))[order, :][:, order]
    )
    gaps, dense = abs(order[:, None] - order), np.square(x[:, None] - x).sum(-1)[order][:, order]
    for axis in (0, 1):
        assert (lazy.sum(dim=axis)[:, 0] == (dense * ((gaps > 2) & (gaps <= 9))).sum(axis)).all()


@simulated
def test_a_cuda_graph_reorders_without_waiting(driver):
    x, y, labels = lattice(M).float(), lattice(N).float(), np.arange(N) % 3
    mask, kept = masks.segments(labels[:M], labels), torch.from_numpy(labels[:M, None] == labels)
    with simulated_cuda_tensors(driver) as cuda, portalazy.use("cuda:0"):
        lazy = Vi(x).sqdist(Vj(y)).masked(mask)
        lazy.sum(dim=1)
        waits = cuda.waits
        with cuda.graph() as replay:
            found = lazy.sum(dim=1)
        y += 1
        replay()
        assert cuda.waits == waits
    assert_close(found[:, 0], (squares(x, y) * kept).sum(1))
