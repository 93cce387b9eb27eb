"""Points that a mask leaves without a pair reach no gradient, also where their layers run ahead of the pairs."""

import pytest
import torch
from torch.testing import assert_close

from portalazy import masks
from portalazy.torch import LazyTensor, Vi, Vij, Vj

pytestmark = pytest.mark.torch_release

M, N = 20, 22
ROWS, COLUMNS = torch.arange(M) % 5 != 3, torch.arange(N) < 17  # The points that are real.
KEPT = ROWS[:, None] & COLUMNS


def inputs(padding=torch.nan):
    x, y, W = (torch.randn(shape, dtype=torch.float64) for shape in ((M, 3), (N, 3), (3, 24)))
    x[~ROWS], y[~COLUMNS] = padding, -padding
    return [array.requires_grad_() for array in (x, y, W)]


def features(points, W):
    return (points @ W).tanh()


def lazy_scores(x, y, W):
    return features(Vi(x), W) | features(Vj(y), W)


def dense_scores(x, y, W):
    """Of the real points alone."""
    return features(x[..., ROWS, :], W) @ features(y[..., COLUMNS, :], W).mT


def gradients(result, arrays, order=1):
    for _ in range(order):
        found = torch.autograd.grad(result.square().sum(), arrays, create_graph=True)
        result = torch.cat([each.flatten() for each in found])
    return found


def by_graph(lazy, x, y):
    return lazy.masked(KEPT.to_sparse())


def by_condition(lazy, x, y):
    return lazy.masked(Vi(ROWS[:, None]) & Vj(COLUMNS[:, None]))


MASKS = {
    "condition": by_condition,
    "graph": by_graph,
    "labels": lambda lazy, x, y: lazy.masked(masks.segments(torch.where(ROWS, 0, 1), torch.where(COLUMNS, 0, 2))),
    "sparse factor": lambda lazy, x, y: (lazy * Vij(KEPT.double().to_sparse()) + 1) - 1,
}


@pytest.mark.parametrize("kind", MASKS)
def test_padding_on_either_side_stays_out_of_a_layers_gradient(kind):
    for padding in (torch.nan, torch.inf):
        arrays = inputs(padding)
        lazy = MASKS[kind](lazy_scores(*arrays), *arrays[:2])
        assert "first" in repr(lazy.explain())
        assert_close(gradients(lazy.sum(dim=1), arrays), gradients(dense_scores(*arrays).sum(1), arrays))


def test_padding_stays_out_of_second_derivatives_and_of_other_reductions():
    arrays = inputs()
    lazy, dense = by_condition(lazy_scores(*arrays), *arrays[:2]), dense_scores(*arrays)
    assert_close(gradients(lazy.sum(dim=1), arrays, 2), gradients(dense.sum(1), arrays, 2))
    assert_close(gradients(lazy.max(dim=1)[ROWS], arrays), gradients(dense.amax(1), arrays))
    assert_close(gradients(lazy.dense(), arrays), gradients(dense, arrays))


def test_a_nan_point_that_is_kept_still_reaches_the_weights():
    x, y, W = inputs()
    lazy = lazy_scores(x, y, W).masked(Vi(torch.ones(M, 1, dtype=torch.bool)) & Vj(COLUMNS[:, None]))
    (gradient,) = torch.autograd.grad(lazy.sum(dim=1)[ROWS].sum(), W)
    assert gradient.isnan().all()


def test_a_mask_that_reads_the_layer_sees_it_at_every_point():
    arrays = inputs()
    lazy, dense = lazy_scores(*arrays), dense_scores(*arrays)
    found = lazy.masked(lazy < 1).sum(dim=1)  # A NaN fails the test, and a 0 in its place would pass.
    assert_close(lazy.exp().masked(lazy < 1).sum(dim=1)[ROWS, 0], dense.exp().where(dense < 1, 0).sum(1))
    assert_close(gradients(found, arrays), gradients(dense.where(dense < 1, 0).sum(1), arrays))


def test_padding_stays_out_of_a_table_and_of_a_batch_entrys_parameters():
    lengths = torch.tensor([3, 0, 5])
    is_real = (torch.arange(5) < lengths[:, None])[..., None]
    x = torch.randn(3, 5, 1).where(is_real, torch.nan)
    labels = torch.randint(4, (3, 5, 1)).where(is_real, 99)
    codes = torch.randn(3, 1, 1, 8).where(lengths[:, None, None, None] > 0, torch.nan)
    table, W = torch.randn(4, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    scale = (LazyTensor(codes) @ W).sum(-1)
    lazy = (table[Vi(labels)] * Vi(x) * Vj(x) * scale).masked(Vi(is_real) & Vj(is_real))
    clean = x.nan_to_num()
    dense = table[labels % 4] * clean * clean.sum(1, keepdim=True) * (codes.nan_to_num() @ W).sum(-1)
    assert_close(gradients(lazy.sum(dim=2), [table, W]), gradients(dense, [table, W]), rtol=1e-4, atol=1e-4)


def test_an_embedding_takes_a_label_of_minus_one_only_under_a_mask():
    embedding, labels = torch.nn.Embedding(3, 1), torch.tensor([[2], [-1]])
    lazy = embedding(Vj(labels))
    assert_close(lazy.masked(Vj(labels) >= 0).sum(dim=1), embedding.weight[2:])
    with pytest.raises(IndexError, match="Index -1 is out of range for an axis of size 3"):
        lazy.sum(dim=1)
