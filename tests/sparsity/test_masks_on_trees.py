"""Masks and lookups under the walk of a tree: the same pairs are kept, and few others are computed."""

import math
import re
from dataclasses import replace
from functools import cache

import pytest
import torch
from cuda_shim.process import simulated
from cuda_shim.streams import simulated_cuda_tensors
from torch.testing import assert_close

import portalazy
from portalazy import masks
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.skipping import domains
from portalazy.torch import Vi, Vj

M, N = 300, 400
I, J = torch.arange(M)[:, None], torch.arange(N)  # noqa: E741


@cache
def forced():
    return backend("cpu").variant(overrides=PlanOverrides(tree=True, leaf=8))


@cache
def two_cores():
    """The choice depends on the cores and on their vectors, so the tests fix those."""
    return backend("cpu").variant(replace(backend("cpu").limits, compute_units=2, simd_bytes=64))


@pytest.fixture
def launches(monkeypatch):
    calls = []
    for device in (forced(), two_cores()):
        monkeypatch.setattr(device, "before_launch", lambda call, values, prepared: calls.append(call))
    return calls


def squares(x, y):
    return (x[..., :, None, :] - y[..., None, :, :]).square().sum(-1)


def ranges_of(count, step):
    starts = torch.arange(0, count, step)
    return torch.stack((starts, starts + step), 1)


def blocks(*batch):
    keep = torch.rand(*batch, M // 10, N // 10) < 0.3
    return masks.blocks(ranges_of(M, 10), ranges_of(N, 10), keep), keep[..., I // 10, J // 10]


def small_masks(x, y):
    """Each mask with its dense form. Some labels have no rows, and others no columns."""
    rows, columns = torch.randint(1, 5, (M,)), 2 * torch.randint(3, (N,))
    in_order = rows.sort().values, columns.sort().values
    segments, alike, near = masks.segments(*in_order), in_order[0][:, None] == in_order[1], squares(x, y) < 3.5**2
    matrix = torch.rand(M, N) < 0.2
    return {
        "segments": (segments, alike),
        "unsorted segments": (masks.segments(rows, columns), rows[:, None] == columns),
        "segments without loops": (segments & ~masks.band(0), alike & (I != J)),
        "causal": (masks.causal(), J <= I),
        "blocks": blocks(),
        "a batch of blocks": blocks(2),
        "segments and radius": (segments & masks.radius(x, y, 3.5), alike & near),
        "not radius": (~masks.radius(x, y, 3.5), ~near),
        "dense matrix": (matrix, matrix),
        "sparse matrix in a condition": (
            portalazy.torch.Vij(matrix.to_sparse()) | (Vi(x).sqdist(Vj(y)) < 3.5**2),
            matrix | near,
        ),
    }


def lattice(points):
    return torch.randint(12, (points, 3)).float()


@pytest.mark.parametrize("name", list(small_masks(lattice(M), lattice(N))))
def test_a_forced_walk_keeps_the_pairs_of_a_mask(name, launches):
    x, y = lattice(M), lattice(N)
    mask, kept = small_masks(x, y)[name]
    lazy, dense = Vi(x).sqdist(Vj(y)).masked(mask), squares(x, y).where(kept, math.inf)
    with portalazy.use(forced()):
        nearest, sums = lazy.argKmin(3, dim=dense.ndim - 1), (-lazy).exp().sum(dim=dense.ndim - 2)
    assert sum(bool(call.tree) for call in launches) == 2
    best = dense.sort(stable=True)
    assert torch.equal(nearest, best.indices.where(best.values < math.inf, -1)[..., :3])
    assert_close(sums[..., 0], (-dense).exp().sum(-2), rtol=1e-5, atol=1e-36)


@pytest.mark.parametrize("name", ["causal", "blocks"])
def test_a_shuffled_pattern_keeps_its_pairs_and_their_gradients(name):
    x, y = lattice(M).requires_grad_(), lattice(N).requires_grad_()
    (mask, kept), rows, columns = small_masks(x, y)[name], torch.randint(M, (250,)), torch.randperm(N)
    with portalazy.use(forced()):
        found = Vi(x).sqdist(Vj(y)).masked(mask)[rows, :][:, columns].sum(dim=1)[:, 0]
        expected = (squares(x, y) * kept)[rows].sum(1)
        assert_close(*((each, torch.autograd.grad(each.sum(), (x, y))) for each in (found, expected)), rtol=0, atol=0)


def test_a_domain_with_too_many_blocks_for_a_table_is_searched(monkeypatch, launches):
    monkeypatch.setattr(domains, "_MOST_TABLE_ENTRIES", 0)
    test_a_forced_walk_keeps_the_pairs_of_a_mask("blocks", launches)
    assert "rank" in {node.op for node in launches[-1].program.nodes}


def test_chunks_and_devices_walk_their_parts_of_a_domain(launches):
    x, y = lattice(M), lattice(N)
    mask, kept = small_masks(x, y)["segments and radius"]
    lazy, best = Vi(x).sqdist(Vj(y)).masked(mask), squares(x, y).where(kept, math.inf).sort(stable=True)
    small = forced().variant(replace(forced().limits, max_allocation=2**12, memory=2**22))
    small.before_launch = forced().before_launch
    with portalazy.use({forced(): 1, small: 3}):
        nearest = lazy.argKmin(3, dim=1)
    assert sum(bool(call.tree) for call in launches) > 2
    assert torch.equal(nearest, best.indices.where(best.values < math.inf, -1)[..., :3])


@simulated
def test_a_cuda_graph_walks_under_a_radius_and_blocks_without_waiting(driver):
    x, y, weights, table = lattice(M), lattice(N), torch.rand(N, 1), torch.rand(2)
    (mask, kept), near = blocks(), squares(x, y) < 3.5**2
    pattern = mask & masks.radius(x.numpy().copy(), y.numpy().copy(), 3.5)
    with simulated_cuda_tensors(driver) as cuda, portalazy.use(backend("cuda:0").variant(overrides=forced().overrides)):
        terms = (Vj(weights) * portalazy.lookup(table, (Vi(I) + Vj(J[:, None])).clamp(0, 1))).masked(pattern)
        assert terms.explain().plan.walk == "tree"
        terms.sum(dim=1)
        waits = cuda.waits
        with cuda.graph() as replay:
            found = terms.sum(dim=1)
        weights += 1
        replay()
        assert cuda.waits == waits
    assert_close(found, ((kept & near) * table[(I + J).clamp(0, 1)]) @ weights)


def test_a_domain_guards_the_indices_of_a_walk():
    x, labels = lattice(M), torch.arange(M)[:, None] // 100
    lookup = portalazy.lookup(torch.ones(1), Vi(labels) - Vj(labels))
    terms = (lookup * Vi(x).sqdist(Vj(x))).masked(Vi(x).sqdist(Vj(x)) < 5)
    with portalazy.use(forced()):
        found = terms.masked(masks.segments(labels[:, 0])).sum(dim=1)
        with pytest.raises(IndexError):
            terms.masked(masks.causal()).sum(dim=1)
    assert_close(found[:, 0], (squares(x, x) * (squares(x, x) < 5) * (labels == labels.T)).sum(1))


def counts(lazy, *arguments, **options):
    """The pairs that `explain` says a tree's walk computes, and those that the mask keeps. None without a tree."""
    with portalazy.use(two_cores()):
        found = re.search(r"tree computes (\d+) .* keeps about (\d+)", repr(lazy.explain(*arguments, **options)))
    return found and tuple(map(int, found.groups()))


def test_explain_tells_the_kept_pairs_of_a_radius_from_the_computed():
    x = torch.rand(20_000, 2)
    lazy = Vi(x).sqdist(Vj(x)).masked(masks.radius(x, x, 0.05))
    computed, kept = counts(lazy)
    assert kept == pytest.approx(int((lazy >= 0).sum(dim=1).sum()), rel=0.1)
    assert kept < computed < 5 * kept


def test_a_radius_needs_no_probe_and_reads_its_points_once(launches):
    x, y = torch.rand(2, 20_000, 2)
    with portalazy.use(two_cores()), portalazy.tolerance(0):
        Vi(x).sqdist(Vj(y)).masked(masks.radius(x, y, 0.05)).sum(dim=1)
        Vi(x).sqdist(Vj(y)).masked(masks.radius(x, y, 5)).sum(dim=1)
    walk, plain = launches
    assert walk.tree and not plain.tree
    assert sum(bool(leaf.axes) for leaf in walk.program.inputs) == 2


def test_a_stack_of_labels_skips_pairs_of_a_formula_that_has_no_bounds():
    features, labels = torch.randn(5000, 40), torch.randint(50, (2, 5000))
    lazy = Vi(features).sqdist(Vj(features)).masked(masks.stack(map(masks.segments, labels)))
    assert counts(lazy, "argKmin", K=2)[0] < 0.05 * 2 * 5000**2
    with portalazy.use(two_cores()):
        nearest = lazy.argKmin(2, dim=2)
    expected = squares(features[:50], features).where(labels[:, :50, None] == labels[:, None], math.inf).argsort()
    assert torch.equal(nearest[:, :50], expected[..., :2])


def test_large_unsorted_segments_take_a_tree_where_sorted_ones_would(launches):
    x, labels = torch.rand(60_000, 3), torch.randint(3, (60_000,))
    distances, clouds = Vi(x).sqdist(Vj(x)), masks.segments(labels)
    with portalazy.use(two_cores()):
        assert (-distances).exp().masked(clouds).explain().plan.walk == "block_sparse"
        nearest = distances.masked(clouds).argKmin(3, dim=1)
    assert launches[-1].tree
    expected = squares(x[:20], x).where(labels[:20, None] == labels, math.inf).topk(3, largest=False).indices
    assert torch.equal(nearest[:20], expected)
    for computed, kept in (
        counts(distances.masked(clouds & ~masks.band(0)), "argKmin", K=10),
        counts((-1e4 * distances).exp().masked(clouds)),
    ):
        assert computed < 0.1 * kept
    computed, kept = counts(distances.masked(clouds & masks.radius(x, x, 0.1)))
    assert computed < 20 * kept


def test_a_domain_gives_way_to_a_tree_only_where_that_computes_fewer_pairs(launches):
    x, numbers = torch.rand(60_000, 3), torch.arange(60_000)
    distances, clouds = Vi(x).sqdist(Vj(x)), masks.segments(numbers // 20_000)
    with portalazy.use(two_cores()):
        for lazy in ((-distances).exp().masked(clouds), (-distances).exp().masked(masks.causal())):
            assert lazy.explain().plan.walk == "block_sparse"
        for mask in (masks.segments(numbers // 300), masks.band(400)):
            assert distances.masked(mask).explain("argKmin", K=10).plan.walk == "block_sparse"
        assert not launches, "these are turned away without a probe"
    for mask in (clouds, clouds & ~masks.band(0), masks.causal()):
        computed, kept = counts(distances.masked(mask), "argKmin", K=10)
        assert computed < 0.1 * kept
    computed, kept = counts((-1e4 * distances).exp().masked(clouds))
    assert computed < 0.1 * kept


def potential(x, y, strength, cut=0.02):
    """A potential with a strength for each pair of types, and its gradients. The cut-off is no mask."""
    x, y, strength = (each.detach().requires_grad_() for each in (x, y, strength))
    rows, columns = ((each[:, :1].detach() * 1000).long() % 3 for each in (x, y))
    squared = Vi(x).sqdist(Vj(y))
    terms = (squared < cut).ifelse(strength[Vi(rows), Vj(columns)] / (squared + 0.01), 0)
    energy = terms.sum(dim=1)
    return energy, *torch.autograd.grad(energy.sum(), (x, y, strength))


@pytest.mark.parametrize("entry", [2, math.nan, math.inf])
def test_a_lookup_under_a_cut_off_skips_in_gradients_too(entry, launches):
    x, y, strength = torch.rand(M, 3), torch.rand(N, 3), torch.randn(3, 3)
    strength[1, 2] = entry
    with portalazy.use(forced()):
        found = potential(x, y, strength)
        assert sum(bool(call.tree) for call in launches) == 3
        with portalazy.tolerance(0):
            assert_close(found, potential(x, y, strength), rtol=1e-4, atol=1e-3, equal_nan=True)


def test_the_gradient_of_a_large_potential_computes_few_pairs(launches):
    with portalazy.use(two_cores()):
        potential(*torch.rand(2, 20_000, 3), torch.randn(3, 3), cut=0.002)
    whole = [call for call in launches if call.rows == call.columns == 20_000]
    assert len(whole) == 3
    assert all(call.tree and call.tree.visits < 2000 for call in whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("entries", [5, 2**20 + 1])
def test_a_table_is_bounded_afresh_and_a_far_bad_index_is_reported(dtype, entries, launches):
    x, y, table = torch.rand(M, 3), torch.rand(N, 3), torch.ones(entries, dtype=dtype)
    rows, columns = torch.zeros(M, 1, dtype=torch.int64), torch.zeros(N, 1, dtype=torch.int64)
    y[7], columns[7] = 9, 4
    scores = Vi(x).sqdist(Vj(y)) + portalazy.lookup(table, Vi(rows) + Vj(columns))
    with portalazy.use(forced()):
        assert torch.equal(scores.argmin(dim=1)[:, 0], (squares(x, y) + 1).argmin(1))
        table[4] = -1000
        assert (scores.argmin(dim=1) == 7).all()
        table[4], columns[7] = 1, entries
        with pytest.raises(IndexError, match=f"Index {entries} is out of range"):
            scores.argmin(dim=1)
    assert sum(bool(call.tree) for call in launches) == 3


def test_a_tabulated_kernel_skips_and_a_wide_one_is_not_probed(launches):
    x, table = torch.rand(20_000, 3), torch.rand(100)
    squared = Vi(x).sqdist(Vj(x))
    values = portalazy.lookup(table, (squared * 1000).clamp(0, 99).floor())
    with portalazy.use(two_cores()):
        assert (values * (-squared).exp()).explain().plan.walk == "dense"
        assert not launches
        summary = repr((values * (-1e4 * squared).exp()).explain())
    assert int(re.search(r"tree computes (\d+)", summary)[1]) < 0.1 * 20_000**2
