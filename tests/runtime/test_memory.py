"""Memory grows with the points and not with the pairs, in masks and in gradients too."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from portalazy import masks
from portalazy._frontend.linalg import lazy_operators
from portalazy._sparsity import radius
from portalazy._sparsity.radius import Near
from portalazy.torch import Vi, Vij, Vj
from portalazy.torch._autograd import launching


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


def measured(function):
    """The result, and the peak memory: NumPy's (patterns and kernels' results) plus torch's largest tensor."""
    with LargestTensor():
        function()  # Compiling takes memory of its own, and so do the imports of the first mode.
    tracemalloc.start()
    try:
        with LargestTensor() as largest:
            result = function()
        return result, tracemalloc.get_traced_memory()[1] + largest.size
    finally:
        tracemalloc.stop()


def near(x, r):
    return (x[:, None] - x).square().sum(2) < r * r


def patterns(x, labels):
    """Pairs of functions that give a pattern and its dense form. The points are on a lattice, so no distance is r."""
    numbers = torch.arange(len(x))
    tall = numbers[::4, None] + torch.tensor([0, 1])

    def alike():
        return labels[:, None] == labels

    def rows_that_see_all():
        return masks.blocks(tall, [[0, len(x)]], torch.ones(len(tall), 1, dtype=torch.bool))

    return {
        "not labels": (lambda: ~masks.segments(labels.clone()), lambda: ~alike()),
        "radius or labels": (
            lambda: masks.radius(x.clone(), x, 4.5) | masks.segments(labels.clone()),
            lambda: near(x, 4.5) | alike(),
        ),
        "not both": (
            lambda: ~(masks.radius(x.clone(), x, 4.5) & masks.causal()),
            lambda: ~near(x, 4.5).tril(),
        ),
        "stack of radii": (
            lambda: masks.stack([masks.radius(x.clone(), x, r) for r in (2.5, 6.5)]),
            lambda: torch.stack([near(x, r) for r in (2.5, 6.5)]),
        ),
        "mixed stack": (
            lambda: masks.stack([masks.segments(labels.clone()), masks.causal()]),
            lambda: torch.stack([alike(), numbers[:, None] >= numbers]),
        ),
        "global rows": (
            lambda: rows_that_see_all() | masks.band(0),
            lambda: (numbers[:, None] % 4 == 0) | (numbers[:, None] == numbers),
        ),
    }


@pytest.mark.parametrize("name", list(patterns(torch.zeros(4, 1), None)))
def test_a_combined_pattern_takes_less_than_a_byte_for_each_pair(name):
    count = 2000
    x, weights = torch.randint(10, (count, 3)).float(), torch.randint(8, (count, 1)).float()
    pattern, dense = patterns(x, torch.randint(5, (count,)))[name]

    def both_ways():
        lazy = (Vi(weights) * Vj(weights)).masked(pattern())
        return [lazy.sum(dim=lazy.dim() - back)[..., 0] for back in (2, 3)]

    found, peak = measured(both_ways)
    kept = dense() * weights * weights.T
    assert_close(found, [kept.sum(-1), kept.sum(-2)], rtol=0, atol=0)
    assert peak < count * count


def test_a_slice_of_a_combined_pattern_is_not_written_out_whole():
    labels, rows = torch.randint(3, (20_000,)), torch.tensor([7, 19_000, 3])
    ones = Vi(torch.ones(20_000, 1)) * Vj(torch.ones(20_000, 1))
    found, peak = measured(lambda: ones.masked(~(masks.segments(labels.clone()) | masks.band(2)))[rows, :9].dense())
    assert_close(found > 0, (labels[rows, None] != labels[:9]) & ((rows[:, None] - torch.arange(9)).abs() > 2))
    assert peak < 400 * 20_000


def test_an_expanded_mask_stays_expanded_when_its_points_are_chosen():
    is_real, order = torch.rand(2000) < 0.5, torch.randperm(2000)
    ones = Vi(torch.ones(2000, 1)) * Vj(torch.ones(2000, 1))
    lazy = ones.masked(is_real[:, None].expand(2000, 2000))
    found, peak = measured(lambda: lazy[order, :][:, order[:1500]].sum(dim=1))
    assert_close(found[:, 0], 1500.0 * is_real[order])
    assert peak < 100 * 2000


def test_a_corner_of_a_product_does_not_store_a_whole_factor():
    x, y = torch.rand(512, 1), torch.rand(1000, 1)
    K = Vi(x) * Vj(y)
    found, peak = measured(lambda: (K @ K.t())[:2, :].dense())
    assert_close(found, x[:2] * x.T * y.square().sum())
    assert peak < 4 * 1000 * 512 / 2


def of_product(name, x, y, is_lazy):
    K = (Vi(x) * Vj(y)).sin() if is_lazy else (x * y.T).sin()
    if name == "dense":
        product = (K @ K.t())[:2, :]
        return product.dense() if is_lazy else product
    product = K @ K.t() @ K
    return product.diagonal().flatten()


@pytest.mark.parametrize("name", ["dense", "diagonal"])
def test_gradients_keep_no_chunks_of_a_product(name, monkeypatch):
    monkeypatch.setattr(lazy_operators, "_COLUMNS_AT_ONCE", 8)
    arrays = [torch.rand(count, 1, dtype=torch.float64, requires_grad=True) for count in (90, 100)]
    stored = {}

    def keep(tensor):
        stored[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        found = derivatives(partial(of_product, name, is_lazy=True), arrays, 1)
        assert sum(size for storage, size in stored.items() if not storage.expired()) < 8 * 90 * 100 / 4
    expected = derivatives(partial(of_product, name, is_lazy=False), arrays, 1)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each[0].square().sum(), arrays) for each in (found, expected)))


def test_chunks_of_a_product_under_transforms_masks_and_edits(monkeypatch):
    monkeypatch.setattr(lazy_operators, "_COLUMNS_AT_ONCE", 3)
    x, y = torch.rand(5, 1, dtype=torch.float64), torch.rand(6, 1, dtype=torch.float64)

    def transformed(is_lazy):
        def function(x):
            return of_product("dense", x, y, is_lazy).square().sum()

        batched = torch.autograd.functional.jacobian(lambda x: of_product("dense", x, y, is_lazy), x, vectorize=True)
        return torch.func.hessian(function)(x), torch.func.vmap(torch.func.grad(function))(x[None]), batched

    assert_close(transformed(True), transformed(False))

    labels, sparse = torch.tensor([0, 1, 0, 1, 1, 0]), torch.rand(6, 6, dtype=torch.float64).triu()
    y.requires_grad_()
    K, stored = (Vi(y) * Vj(y)).masked(masks.segments(labels)), sparse.to_sparse()
    found = (K @ K @ (Vij(stored).t() * K)).diagonal()
    dense = y * y.T * (labels[:, None] == labels)
    expected = (dense @ dense @ (sparse.T * dense)).diagonal()
    labels.zero_(), stored.values().zero_()
    assert_close(*(torch.autograd.grad(each.sum(), y, retain_graph=True) for each in (found, expected)))
    y.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        found.sum().backward()


def test_a_union_of_sparse_patterns_still_skips_pairs():
    x = torch.rand(20_000, 2)
    lazy = Vi(x).sqdist(Vj(x)).masked(masks.radius(x, x, 0.005) | masks.band(1))
    assert int(repr(lazy.explain()).partition("computes ")[2].split()[0]) < 0.02 * 20_000**2


def test_a_radius_gives_up_writing_pairs_that_are_too_many(monkeypatch):
    monkeypatch.setattr(radius, "_MOST_PER_POINT", 1)
    x = np.random.default_rng(0).random((20_000, 2))
    assert Near(x, x, 0.002).few_intervals is not None
    assert Near(x, x, 0.01).few_intervals is None


def test_a_radius_in_many_dimensions_is_written_out_a_part_at_a_time():
    x = np.random.default_rng(0).random((3000, 8))
    found, peak = measured(lambda: Near(x, x, 0.3).intervals)
    assert found.pairs == sum((np.square(point - x).sum(1) < 0.3**2).sum() for point in x)
    assert peak < 3 * 3000**2


def test_a_radius_sorts_columns_that_a_batch_shares_once():
    x, y = torch.randint(30, (300, 2, 3)).float(), torch.randint(30, (4000, 3)).float()
    found, peak = measured(lambda: Vi(x).sqdist(Vj(y)).masked(masks.radius(x.clone(), y, 2.5)).sum(dim=2))
    distances = torch.cdist(x, y).square().round()
    assert_close(found[..., 0], distances.where(distances < 2.5**2, 0).sum(2))
    assert peak < 300 * y.nbytes / 4


@pytest.fixture
def little_room(monkeypatch):
    """Makes small calls run in parts, as large ones do."""
    monkeypatch.setattr(launching, "_LEAST_HOST_BYTES", 0)


def sqdist(x, y):
    return (x[..., :, None, :] - y[..., None, :, :]).square().sum(-1)


def derivatives(function, arrays, order):
    result = function(*arrays)
    for _ in range(order):
        found = torch.autograd.grad(result.square().sum(), arrays, create_graph=True)
        result = torch.cat([each.flatten() for each in found])
    return found


def nearest(x, y):
    return Vi(x).sqdist(Vj(y)).Kmin(40, dim=x.ndim - 1)


# The shapes of x and y, the lazy and the dense function, and the entries of a gradient that is stored for each batch
# entry or each neighbour.
GRADIENTS = {
    "shared columns": (
        ((200, 2, 3), (500, 3)),
        lambda x, y: Vi(x).sqdist(Vj(y)).sum(dim=2)[..., 0],
        lambda x, y: sqdist(x, y).sum(2),
        200 * 500 * 3,
    ),
    "rows shared along one axis": (
        ((2, 1, 500, 3), (2, 100, 2, 3)),
        lambda x, y: Vi(x).sqdist(Vj(y)).sum(dim=2)[..., 0],
        lambda x, y: sqdist(x, y).sum(2),
        200 * 500 * 3,
    ),
    "dense": (((100, 48), (100, 48)), lambda x, y: Vi(x).sqdist(Vj(y)).dense(), sqdist, 100 * 100 * 48),
    "Kmin": (((200, 48), (60, 48)), nearest, lambda x, y: sqdist(x, y).sort(1).values[:, :40], 200 * 40 * 48),
}


@pytest.mark.parametrize(("name", "order"), [*((name, 1) for name in GRADIENTS), ("shared columns", 2), ("Kmin", 2)])
def test_a_gradient_is_added_up_as_it_is_computed(name, order, little_room):
    shapes, lazy, dense, entries = GRADIENTS[name]
    arrays = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    found, peak = measured(lambda: derivatives(lazy, arrays, order))
    assert_close(found, derivatives(dense, arrays, order))
    assert peak < 8 * entries * order / 2


def test_a_column_that_wins_every_row_gets_an_accurate_gradient():
    x, centres = torch.full((300_000, 1), 0.1), torch.tensor([[0.0], [9.0]], requires_grad=True)
    (found,) = torch.autograd.grad(Vi(x).sqdist(Vj(centres)).min(dim=1).sum(), centres)
    assert_close(found, torch.tensor([[-60_000.0], [0]]))


def test_gradients_in_parts_follow_patterns_and_transforms(little_room):
    x, y = torch.randn(40, 3, 3, dtype=torch.float64), torch.randn(64, 3, dtype=torch.float64)
    keep = torch.rand(40, 1, 8) < 0.5
    pattern = masks.blocks([[0, 3]], torch.arange(8)[:, None] * 8 + torch.tensor([0, 8]), keep)

    def lazy(y):
        return Vi(x).sqdist(Vj(y)).masked(pattern).sum(dim=2).square().sum()

    def dense(y):
        return (sqdist(x, y) * keep.repeat_interleave(8, 2)).sum(2).square().sum()

    def transformed(function):
        gradient = torch.func.grad(function)
        return torch.func.vmap(gradient)(torch.stack((y, -y))), torch.func.jvp(gradient, (y,), (y.cos(),))

    assert_close(transformed(lazy), transformed(dense))
