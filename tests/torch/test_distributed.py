"""Reductions over a group, on three ranks, against dense torch in one process.

Every rank makes the same whole arrays from one seed. It passes on only its shards, and checks its part of the answer.
"""

import gc
import math
import os
import re
import runpy
import signal
import sys
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import PATIENCE, PROCESSES, Ranks, set_up_rank
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import portalazy
import portalazy.numpy
from portalazy import masks
from portalazy._frontend.evaluation import worth_hoisting
from portalazy.backends.cpu import _Queue
from portalazy.torch import Genred, LazyTensor, Pm, Vi, Vij, Vj
from portalazy.torch._distributed import collectives as transport

ROOT = Path(__file__).parents[2]
# The sizes of the shards of the rows, and of the columns.
UNEVEN = (5, 37, 2), (40, 3, 7)
AWKWARD = [UNEVEN, ((0, 1, 6), (1, 6, 0)), ((1, 4, 0), (0, 0, 5)), ((3, 1, 1), (1, 1, 3)), ((1, 1, 1), (1, 4, 1))]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    started = []

    def new(size):
        started.append(Ranks(size, tmp_path_factory.mktemp("ranks") / "store"))
        return started[-1]

    yield new
    for ranks in started:
        ranks.close()


@pytest.fixture(scope="module")
def three(start):
    """Runs a function on three ranks. They are started again only after a failure."""
    ranks = [start(3)]

    def run(function, *arguments):
        if not ranks[-1].are_alive:
            ranks.append(start(3))
        results = ranks[-1].run(function, *arguments)
        assert "dead" not in results

    return run


def _run_body(name):
    globals()[name].body(dist.group.WORLD)


def on_ranks(body):
    def test(three):
        three(_run_body, body.__name__)

    test.body = body
    return test


def shard(whole, sizes, dim=-2):
    return whole.split(list(sizes), dim)[dist.get_rank()]


def leaf(tensor):
    return tensor.detach().clone().requires_grad_()


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def clouds(rows, columns):
    """Two clouds, and this rank's shards of them."""
    x, y = randn(sum(rows), 2), randn(sum(columns), 2)
    return x, y, leaf(shard(x, rows)), leaf(shard(y, columns))


def lazy_distances(x, y):
    """Rows and columns are told by their shapes alone, so a shard of one point looks like a parameter."""
    return ((LazyTensor(x[..., :, None, :]) - LazyTensor(y[..., None, :, :])) ** 2).sum(-1)


def distances(x, y):
    return ((x[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1, keepdim=True)


def loss(result):
    return result.where(result.isfinite(), 0).sin().sum()


def check_gradients(own, dense, inputs, order=1):
    """`inputs` are triples: a whole array, this rank's shard of it, and the sizes of the shards."""
    wholes, shards, sizes = zip(*inputs, strict=True)
    own, dense = loss(own), loss(dense)
    for level in range(1, order + 1):
        found = torch.autograd.grad(own, shards, create_graph=level < order)
        expected = torch.autograd.grad(dense, wholes, create_graph=level < order, retain_graph=True)
        assert_close(found, list(map(shard, expected, sizes)))
        own, dense = sum(map(loss, found)), sum(map(loss, expected))


def check(reduce, reference, layouts=AWKWARD, dim=1, order=1):
    for layout in layouts:
        rows, columns = layout if dim else layout[::-1]
        x, y, own_x, own_y = clouds(rows, columns)
        found, expected = reduce(lazy_distances(own_x, own_y)), reference(distances(x, y))
        assert_close(found, shard(expected, rows if dim else columns))
        if order:
            check_gradients(found, expected, [(x, own_x, rows), (y, own_y, columns)], order)


@on_ranks
def test_sums_and_their_first_and_second_derivatives(group):
    check(lambda D: (-D).exp().sum(dim=1, group=group), lambda D: (-D).exp().sum(1), order=2)
    check(lambda D: (-D).exp().mean(dim=1, group=group), lambda D: (-D).exp().mean(1))
    check(lambda D: (-D).exp().sum(1, keepdim=True, group=group)[:, 0], lambda D: (-D).exp().sum(1), order=0)


@on_ranks
def test_products(group):
    check(lambda D: D.cos().prod(dim=1, group=group), lambda D: D.cos().prod(1))


@on_ranks
def test_logsumexp_on_both_axes(group):
    # The shards' own maxima are thousands apart, which only a merge with shifts survives.
    check(lambda D: (D * -3000.0).logsumexp(dim=1, group=group), lambda D: (D * -3000).logsumexp(1))
    check(lambda D: (D * -0.5).logsumexp(dim=1, group=group), lambda D: (D * -0.5).logsumexp(1), order=2)
    check(lambda D: (D * -0.5).logsumexp(dim=0, group=group), lambda D: (D * -0.5).logsumexp(0), dim=0)


@on_ranks
def test_work_on_one_point_is_hoisted_from_each_ranks_block(group):
    rows, columns = (3, 4, 2), (4, 2, 3)
    x, y, own_x, own_y = clouds(rows, columns)
    inputs = [(x, own_x, rows), (y, own_y, columns)]
    lazy = (Vi(own_x) / 0.3).tanh() | (Vj(own_y) / 0.3).tanh()
    dense = ((x / 0.3).tanh() @ (y / 0.3).tanh().T)[..., None]
    with mock.patch.object(worth_hoisting, "_HOST_CALL_WORK", -math.inf):
        assert repr(lazy.explain("logsumexp")).count("first") == 2
        check_gradients(lazy.logsumexp(dim=1, group=group), dense.logsumexp(1), inputs)
        check_gradients(lazy.max(dim=1, group=group), dense.amax(1), inputs)


@on_ranks
def test_attention_with_batch_axes_and_a_causal_mask(group):
    for sizes in (9, 4, 6), (1, 0, 5):
        q, k, v = randn(2, 3, sum(sizes), 2), randn(3, sum(sizes), 2), randn(2, 1, sum(sizes), 3)
        own_q, own_k, own_v = (leaf(shard(each, sizes)) for each in (q, k, v))
        scores = (LazyTensor(own_q[..., None, :]) | LazyTensor(own_k[:, None])).masked(masks.causal())
        found = scores.sumsoftmaxweight(LazyTensor(own_v[:, :, None]), dim=3, group=group)
        later = torch.ones(sum(sizes), sum(sizes), dtype=torch.bool).triu(1)
        expected = (q @ k.mT).masked_fill(later, -torch.inf).softmax(-1) @ v
        assert_close(found, shard(expected, sizes))
        check_gradients(found, expected, [(q, own_q, sizes), (k, own_k, sizes), (v, own_v, sizes)])


@on_ranks
def test_selections_give_global_indices_and_gradients(group):
    check(lambda D: D.argmin(dim=1, group=group), lambda D: D.argmin(1), order=0)
    check(lambda D: D.min(dim=1, group=group), lambda D: D.amin(1))
    # K is more than most shards have.
    check(lambda D: D.argKmin(4, dim=1, group=group), lambda D: D[..., 0].argsort(1)[:, :4], order=0)
    check(lambda D: D.Kmin(4, dim=1, group=group), lambda D: D[..., 0].sort(1).values[:, :4])
    check(lambda D: D.min(1, keepdim=True, group=group).indices[:, 0], lambda D: D.argmin(1), [UNEVEN], order=0)


@on_ranks
def test_ties_go_to_the_lowest_global_index_and_nan_wins_a_minimum(group):
    x, y = torch.zeros(2, 2, dtype=torch.float64), torch.ones(2, 2, dtype=torch.float64)
    assert lazy_distances(x, y).argKmin(4, dim=1, group=group).tolist() == [[0, 1, 2, 3]] * 2
    y[1] = torch.nan if dist.get_rank() else 1
    best, index = lazy_distances(x, y).min_argmin(dim=1, group=group)
    assert best.isnan().all()
    assert index.tolist() == [[3]] * 2


@on_ranks
def test_no_columns_on_any_rank_give_the_identity(group):
    _, _, x, y = clouds((2, 0, 1), (0, 0, 0))
    D = lazy_distances(x, y)
    found = (D * -0.5).logsumexp(dim=1, group=group)
    assert found.tolist() == [[-torch.inf]] * len(x)
    assert D.argmin(dim=1, group=group).tolist() == [[-1]] * len(x)
    (found.exp() + D.min(dim=1, group=group)).backward(torch.ones_like(found))
    assert_close((x.grad, y.grad), (torch.zeros_like(x), torch.zeros_like(y)))


@on_ranks
def test_matrix_products_routines_and_numpy(group):
    rows, columns = (3, 1, 4), (1, 5, 0)
    x, y, own_x, own_y = (each.detach() for each in clouds(rows, columns))
    a, b, dense = randn(sum(rows)).detach(), randn(sum(columns)).detach(), distances(x, y)[..., 0]
    K, own_a, own_b = lazy_distances(own_x, own_y), shard(a, rows, 0), shard(b, columns, 0)
    expected = shard(dense @ b, rows, 0)
    assert_close(K.matvec(own_b, group=group), expected)
    assert_close(K.rmatvec(own_a, group=group), shard(a @ dense, columns, 0))
    assert_close((K.T @ K).matvec(own_b, group=group), shard(dense.T @ dense @ b, columns, 0))
    assert_close((K @ K.T).sum(dim=1, group=group), shard((dense @ dense.T).sum(1, keepdim=True), rows))
    assert K.matvec(own_b[:, None][:, :0], group=group).shape == (len(own_x), 0)

    out, arrays = torch.empty(len(own_x), 1, dtype=torch.float64), (own_x, own_y, own_b[:, None])
    routine = Genred("SqDist(x, y) * b", ["x = Vi(2)", "y = Vj(2)", "b = Vj(1)"], axis=1)
    assert routine(*arrays, group=group, out=out) is out
    assert_close(out[:, 0], expected)
    assert_close((Vi(0, 2).sqdist(Vj(1, 2)) * Vj(2, 1)).sum(dim=1, group=group)(*arrays)[:, 0], expected)

    x_i, y_j = portalazy.numpy.Vi(own_x.numpy()), portalazy.numpy.LazyTensor(own_y.numpy()[None, ::-1])
    found = ((x_i - y_j) ** 2).sum(-1).matvec(own_b.numpy()[::-1], group=group)
    assert type(found) is np.ndarray
    assert_close(torch.from_numpy(found), expected)


@on_ranks
def test_other_types(group):
    sizes = 3, 0, 4
    big = 2**60 + torch.arange(7)[:, None]
    assert Vj(shard(big, sizes)).sum(dim=1, group=group).item() == big.sum().item()
    z = torch.randn(7, 1, dtype=torch.complex128)
    assert_close(Vj(shard(z, sizes)).sum(dim=1, group=group), z.sum(0, keepdim=True))
    # In bfloat16, 256 + 1 + 1 is still 256.
    halves = torch.full((1, 1), (256.0, 1.0, 1.0)[dist.get_rank()], dtype=torch.bfloat16, requires_grad=True)
    total = Vj(halves).sum(dim=1, group=group)
    total.backward(halves.detach())
    assert (total.dtype, total.item(), halves.grad.item()) == (torch.bfloat16, 258, 258)


@on_ranks
def test_one_array_read_as_rows_and_as_columns(group):
    sizes = 1, 4, 1
    x = randn(sum(sizes), 2)
    own = leaf(shard(x, sizes))
    x_i = LazyTensor(own[:, None])
    found, expected = (-((x_i - x_i.t()) ** 2).sum(-1)).exp().sum(dim=1, group=group), (-distances(x, x)).exp().sum(1)
    assert_close(found, shard(expected, sizes))
    check_gradients(found, expected, [(x, own, sizes)])


@on_ranks
def test_vi_and_vj_decide_where_every_rank_has_one_point(group):
    x, y, own_x, own_y = clouds((1, 1, 1), (1, 1, 1))
    found = (-((Vi(own_x) - Vj(own_y)) ** 2).sum(-1)).exp().sum(dim=1, group=group)
    assert_close(found, shard((-distances(x, y)).exp().sum(1), (1, 1, 1)))
    D = lazy_distances(own_x, own_y)
    for ambiguous in D, D * Vj(own_y), (Vj(own_y) * 2).masked(masks.causal()):
        with pytest.raises(ValueError, match="with Vi and Vj"):
            ambiguous.sum(dim=1, group=group)


@on_ranks
def test_the_gradient_of_a_one_point_array_is_never_a_guess(group):
    x, y, own_x, own_y = clouds((2, 3, 1), (1, 1, 1))
    D, weight = ((Vi(own_x) - Vj(own_y)) ** 2).sum(-1), torch.ones(1, 1, dtype=torch.float64, requires_grad=True)
    with pytest.raises(ValueError, match=r"needs a gradient.*with Vi and Vj"):
        (D * LazyTensor(weight[None])).sum(dim=1, group=group)
    with torch.no_grad():
        assert_close((D * LazyTensor(weight[None])).sum(dim=1, group=group), shard(distances(x, y).sum(1), (2, 3, 1)))
    for role, expected in (Vj, shard(distances(x, y).sum(0), (1, 1, 1))), (Pm, distances(own_x, y).sum((0, 1))[None]):
        assert_close(torch.autograd.grad((D * role(weight)).sum(dim=1, group=group).sum(), weight)[0], expected)


class Scorer(torch.nn.Module):
    """Its layers of y alone are wide enough to be computed once for each column, ahead of the pairs."""

    def __init__(self):
        super().__init__()
        self.of_columns = torch.nn.Linear(2, 32, dtype=torch.float64)
        self.last = torch.nn.Linear(32, 1, dtype=torch.float64)
        self.table = torch.nn.Parameter(randn(3, 4))

    def forward(self, x, y, kinds_x, kinds_y, group=None):
        x_i, y_j, kind_i, kind_j = x[:, None], y[None], kinds_x[:, None], kinds_y[None]
        if group is not None:
            x_i, y_j, kind_i, kind_j = map(LazyTensor, (x_i, y_j, kind_i, kind_j))
        scores = self.last(self.of_columns(y_j).sin()) * x_i[..., :1] * self.table[kind_i, kind_j]
        return scores.sum(dim=1, **({} if group is None else {"group": group}))


@on_ranks
def test_weights_and_tables_get_local_gradients_which_ddp_averages(group):
    rows, columns = (6, 0, 1), (1, 5, 4)
    x, y, own_x, own_y = clouds(rows, columns)
    kinds_x, kinds_y, scorer = torch.randint(3, (len(x), 1)), torch.randint(4, (len(y), 1)), Scorer()
    arguments, weights = (own_x, own_y, shard(kinds_x, rows), shard(kinds_y, columns), group), [*scorer.parameters()]
    expected = scorer(x, y, kinds_x, kinds_y)
    found = scorer(*arguments)
    assert_close(found, shard(expected, rows))
    of_own_rows = torch.autograd.grad(loss(shard(expected, rows)), weights, retain_graph=True)
    assert_close(torch.autograd.grad(loss(found), weights), of_own_rows)

    *of_all_rows, to_y = torch.autograd.grad(loss(expected), [*weights, y])
    replicated = torch.nn.parallel.DistributedDataParallel(scorer)
    loss(replicated(*arguments)).backward()
    assert_close([3 * weight.grad for weight in weights], of_all_rows)
    assert_close(own_y.grad, shard(to_y, columns))


@on_ranks
def test_masks_hold_over_all_ranks(group):
    rows, columns = (5, 1, 30), (0, 29, 4)
    x, y, own_x, own_y = clouds(rows, columns)
    labels_x, labels_y, dense = torch.randint(3, (len(x),)), torch.randint(3, (len(y),)), distances(x, y)
    D, offsets = lazy_distances(own_x, own_y), torch.arange(len(y)) - torch.arange(len(x))[:, None]
    same, near = labels_x[:, None] == labels_y, dense[..., 0] < 1
    segments = masks.segments(shard(labels_x, rows, 0), shard(labels_y, columns, 0).numpy())
    radius = masks.radius(own_x, own_y, 1)
    cases = [
        (D.masked(D < 1), near),
        (D.t().masked(masks.band(1, 7)).t(), (offsets >= -7) & (offsets <= 1)),
        (D.masked(~segments | masks.band(2)), ~same | (offsets.abs() <= 2)),
        (D.masked(radius), near),
        (D.masked(masks.causal(2) & shard(labels_y, columns, 0)[None].bool()), (offsets <= 2) & labels_y.bool()),
    ]
    with torch.no_grad():
        both = torch.stack((labels_x, labels_x * 0)), torch.stack((labels_y, labels_y))
        found = D.masked(masks.segments(*map(shard, both, (rows, columns), (1, 1)))).sum(dim=2, group=group)
        assert_close(found, shard((dense * (both[0][..., None] == both[1][:, None])[..., None]).sum(2), rows))
        for lazy, kept in cases:
            assert_close(lazy.sum(dim=1, group=group), shard((dense * kept[..., None]).sum(1), rows))
        expected = (dense * near[..., None]).sum(1) / near.sum(1, keepdim=True).clamp(min=1)
        assert_close(D.masked(D < 1).mean(dim=1, group=group), shard(expected, rows))

    # These sort the points, in another order for each shard.
    for mask, kept in ((radius, near), (segments, same)):
        dense = distances(x, y)
        expected = dense.where(kept[..., None], -1e300).logsumexp(0).where(kept.any(0)[:, None], -torch.inf)
        found = lazy_distances(own_x, own_y).masked(mask).logsumexp(dim=0, group=group)
        assert_close(found, shard(expected, columns))
        check_gradients(found, expected, [(x, own_x, rows), (y, own_y, columns)])
        nearest = dense.where(kept[..., None], torch.inf).argmin(1).where(kept.any(1, keepdim=True), -1)
        assert_close(D.masked(mask).argmin(dim=1, group=group), shard(nearest, rows))


@on_ranks
def test_ranks_that_are_seeded_alike_have_one_matrix_of_independent_numbers(group):
    sizes, ones = (4, 4, 4), torch.ones(4, 1, dtype=torch.float64)
    torch.manual_seed(0)
    U, identity = torch.rand_like(Vi(ones) * Vj(ones)), leaf(shard(torch.eye(12, dtype=torch.float64), sizes))
    own_rows, own_columns = U.matvec(identity, group=group), U.rmatvec(identity, group=group)
    blocks = [torch.empty_like(own_rows) for _ in sizes]
    torch.distributed.all_gather(blocks, own_rows.detach(), group)
    whole = torch.cat(blocks)
    assert whole.unique().numel() == 144
    assert_close(own_columns, shard(whole.T, sizes))
    assert_close(torch.autograd.grad(own_rows.sum(), identity)[0], shard(whole.sum(0)[:, None].expand(12, 12), sizes))
    with pytest.raises(NotImplementedError, match="varies with i or j"):
        (U * LazyTensor(ones[0]).dropout()).sum(dim=1, group=group)


@on_ranks
def test_what_names_only_local_pairs_is_refused(group):
    _, _, x, y = clouds((2, 2, 2), (3, 3, 3))
    D, kept = lazy_distances(x, y), torch.ones(2, 3, dtype=torch.bool)
    blocks = masks.blocks([[0, 2]], [[0, 3]], [[True]])
    local = [D.masked(mask) for mask in (kept, kept.to_sparse(), blocks, blocks | masks.causal())]
    for lazy in *local, D * Vij(kept), D.masked(masks.causal())[:, 1:]:
        with pytest.raises(NotImplementedError, match="own rows and columns"):
            lazy.sum(dim=1, group=group)
    with pytest.raises(NotImplementedError, match="solve takes no group"):
        lazy_distances(x, x).solve(x, group=group)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: lazy_distances(x, y).sum(dim=1, group=group).sum())(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        lazy_distances(torch.autograd.forward_ad.make_dual(x, x), y).sum(dim=1, group=group)
    found = (-D).exp().sum(dim=1, group=group)
    with pytest.raises(NotImplementedError, match="one gradient at a time"):
        torch.autograd.grad(found, x, torch.ones(2, *found.shape), is_grads_batched=True)


@on_ranks
def test_all_ranks_raise_when_one_differs_or_fails_and_the_group_lives_on(group):
    _, _, x, y = (each.detach() for each in clouds((2, 3, 2), (3, 2, 2)))
    D, b, table = lazy_distances(x, y), y[:, 0], randn(4).detach()
    genred = Genred("SqDist(x, y)", ["x = Vi(2)", "y = Vj(2)"], axis=1)
    waiting = Vi(0, 2).sqdist(Vj(1, 2)).sum(dim=1, group=group)

    def summed(lazy):
        return lazy.sum(dim=1, group=group)

    cases = [
        (summed, D, D.exp(), ValueError, r"disagree on the formula.*rank 1 has exp\("),
        (summed, D * 2, D * 3, ValueError, "the number 2 where rank 1 has the number 3"),
        (summed, D, lazy_distances(x.float(), y.float()), ValueError, "the dtype: rank 0 has float64.*1 has float32"),
        (summed, D, lazy_distances(x[:, :1], y[:, :1]), ValueError, "length or role"),
        (summed, D * Vi(x), D * Vj(y), ValueError, "length or role"),
        (summed, D * Vj(y), D * Pm(y[0]), ValueError, "Rank 1 has a shard of 2 points, but only one point"),
        (summed, D, D.masked(masks.causal()), ValueError, "disagree on the mask"),
        (summed, D, D * Vij(torch.ones(len(x), len(y))), NotImplementedError, "cannot have Vij"),
        (
            lambda x: lazy_distances(x, y).sum(dim=2, group=group),
            x[None],
            x.expand(2, -1, 2),
            ValueError,
            "batch shape",
        ),
        (lambda dim: D.sum(dim=dim, group=group), 1, 0, ValueError, "sum over j, and rank 1 has sum over i"),
        (lambda dim: D.sum(dim=dim, group=group), 1, 2, TypeError, "over the vector axis"),
        (lambda dim: D.logsumexp(dim=dim, group=group), 1, 5, ValueError, "needs dim=0"),
        (lambda K: D.Kmin(K, dim=1, group=group), 2, 3, ValueError, "K=2, and rank 1 has Kmin over j with K=3"),
        (lambda K: D.Kmin(K, dim=1, group=group), 8, 8, ValueError, "between 1 and the 7 points"),
        (lambda w: D.logsumexp(dim=1, weight=w, group=group), Vj(y), y, ValueError, "could be rows or columns"),
        (lambda b: D.matvec(b, group=group), b, b[1:], ValueError, "needs 2 rows in b"),
        (lambda y: genred(x, y, group=group), y, y[:, :1], ValueError, "Argument 1 is declared"),
        (lambda y: waiting(x, y), y, y.numpy(), TypeError, "Argument 1 must be a torch array"),
        (lambda n: summed(table[:n][Vj(b[:, None].long() * 0)]), 4, 3, ValueError, "sizes of the tables"),
        (lambda y: summed(LazyTensor(y[None])[Vi(x.long() * 0)]), y, y[:1], ValueError, "what it is with Vi or Vj"),
        # Only the kernel of one rank sees this, in the middle of the ring.
        (lambda k: summed(table[Vi(x[:, :1].long() * 0 + k)] * Vj(y)), 3, 4, IndexError, "Index 4 is out of range"),
    ]
    for call, usual, odd, error, message in cases:
        with pytest.raises(error, match=message):
            call(odd if dist.get_rank() == 1 else usual)
        check(lambda D: D.argmin(dim=1, group=group), lambda D: D.argmin(1), [UNEVEN], order=0)
    with pytest.raises(TypeError, match="process group"):
        D.sum(dim=1, group="world")


@on_ranks
def test_all_ranks_can_catch_one_ranks_shortage_of_memory(group):
    """A program that then tries smaller batches must do so on every rank."""
    _, _, x, y = clouds(*UNEVEN)
    for error in MemoryError, torch.cuda.OutOfMemoryError:
        allocate = mock.Mock(side_effect=error) if dist.get_rank() == 1 else _Queue.allocate
        with mock.patch.object(_Queue, "allocate", allocate), pytest.raises(error):
            (-lazy_distances(x, y)).exp().sum(dim=1, group=group)


@on_ranks
def test_ranks_may_use_their_results_in_any_order_and_under_a_checkpoint(group):
    (rows, columns), rank = UNEVEN, dist.get_rank()
    x, y, own_x, own_y = clouds(rows, columns)

    def three_sums(x, y):
        return [(-lazy_distances(x * scale, y)).exp().sum(dim=1, group=group) for scale in (1, 2, 3)]

    found = checkpoint(three_sums, own_x, own_y, use_reentrant=False)
    expected = [(-distances(x * scale, y)).exp().sum(1) for scale in (1, 2, 3)]
    found = torch.cat([found[(rank + step) % 3].cos() for step in range(3)])
    check_gradients(found, torch.cat(expected).cos(), [(x, own_x, rows), (y, own_y, columns)], order=2)


@on_ranks
def test_ranks_that_differ_in_what_they_differentiate(group):
    (rows, columns), rank = UNEVEN, dist.get_rank()
    x, y, own_x, own_y = clouds(rows, columns)

    def kernel_sum(x, y):
        return (-lazy_distances(x, y)).exp().sum(dim=1, group=group)

    # Rank 2 wants no gradient, and rank 1 only that of its rows. Both must still add their terms to rank 0's.
    loss(kernel_sum(own_x.requires_grad_(rank < 2), own_y.requires_grad_(rank == 0))).backward()
    to_x, to_y = torch.autograd.grad(loss((-distances(x, y)).exp().sum(1)), (x, y))
    assert_close(own_x.grad, shard(to_x, rows) if rank < 2 else None)
    assert_close(own_y.grad, shard(to_y, columns) if rank == 0 else None)

    first, second = (kernel_sum(own_x, own_y).sum() for _ in range(2))
    with pytest.raises(RuntimeError, match="out of step"):
        (first if rank else second).backward()
    with pytest.raises(RuntimeError, match="out of step: rank 0 is at the gradient"):
        kernel_sum(own_x, own_y) if rank else first.backward()

    edited = own_y.clone()
    found = kernel_sum(own_x, edited).sum()
    if rank == 1:
        edited += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        found.backward()

    with torch.inference_mode(rank == 1):
        found = kernel_sum(own_x, own_y).sum()
    if rank != 1:
        with pytest.raises(RuntimeError, match="rank 1 recorded no graph"):
            found.backward()


@on_ranks
def test_a_subgroup_counts_its_own_ranks(group):
    pair, alone = dist.new_group([0, 2]), dist.new_group([1])
    x, y, own_x, own_y = clouds((2, 2, 2), (3, 3, 3))
    own, other, columns = (alone, pair, y[3:6]) if dist.get_rank() == 1 else (pair, alone, torch.cat([y[:3], y[6:]]))
    D = lazy_distances(own_x, own_y)
    assert_close(D.argmin(dim=1, group=own), distances(own_x, columns).argmin(1))
    found, expected = (D * -0.5).logsumexp(dim=1, group=own), (distances(own_x, columns) * -0.5).logsumexp(1)
    assert_close(found, expected)
    to_x, to_y = torch.autograd.grad(found.sum(), (own_x, own_y))
    rows = x[2:4] if own is alone else torch.cat([x[:2], x[4:]])
    of_group = torch.autograd.grad((distances(rows, columns) * -0.5).logsumexp(1).sum(), (x, y))
    assert_close((to_x, to_y), (shard(of_group[0], (2, 2, 2)), shard(of_group[1], (3, 3, 3))))
    with pytest.raises(TypeError, match="has this rank in it"):
        D.sum(dim=1, group=other)


@on_ranks
def test_the_manuals_snippet_runs(group):
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "distributed.md").read_text(), re.DOTALL)
    torch.manual_seed(dist.get_rank())
    exec(snippet, names := {})
    assert names["nearest"].max() >= 2 * len(names["y"])


@on_ranks
def test_torch_compile_runs_the_reduction_between_its_graphs(group):
    def doubled(D):
        return (-D).exp().sum(dim=1, group=group) * 2

    compiled = torch.compile(doubled, backend="eager") if dist.get_rank() == 0 else doubled
    check(compiled, lambda D: (-D).exp().sum(1) * 2, [UNEVEN])


@on_ranks
def test_tensors_are_sent_from_a_device_that_the_group_supports(group):
    host, gpu = torch.device("cpu"), torch.device("cuda:1")
    carriers = {
        "cpu:gloo,cuda:gloo": [host, host],
        "cpu:gloo,cuda:nccl": [host, gpu],
        "cuda:nccl": [torch.device("cuda"), gpu],
    }
    for backends, expected in carriers.items():
        with mock.patch.object(dist, "get_backend_config", return_value=backends):
            assert list(map(transport.Ranks(group).transport_device, (host, gpu))) == expected


def _trace_memory_and_overlap():
    size, post, launch, allocate = dist.get_world_size(), dist.batch_isend_irecv, _Queue.launch, _Queue.allocate
    sizes = [100] * size
    x, y, own_x, own_y = clouds(sizes, sizes)
    storages, live, events, peers, saved, allocated = [], [], [], set(), [], []

    def live_bytes():
        alive = (reference() for reference in storages)
        return sum({each.data_ptr(): each.nbytes() for each in alive if each is not None}.values())

    class Transfer:
        def __init__(self, operations):
            storages.extend(weakref.ref(each.tensor.untyped_storage()) for each in operations)
            peers.update(each.peer for each in operations)
            live.append(live_bytes())
            events.append("(")
            self.pending = post(operations)

        def wait(self):
            events.append(")")
            for work in self.pending:
                work.wait()

    gc.disable()  # A shard must go at once, and not at some later collection.
    dist.batch_isend_irecv = lambda operations: [Transfer(operations)]
    _Queue.launch = lambda *arguments: events.append("k") or launch(*arguments)
    _Queue.allocate = lambda queue, shape, dtype: allocated.append(np.prod(shape)) or allocate(queue, shape, dtype)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same):
        found = (-lazy_distances(own_x, own_y)).exp().sum(dim=1, group=dist.group.WORLD)
    assert (max(live), live_bytes()) == (2 * own_y.nbytes, 0)
    assert sum(tensor.nbytes for tensor in saved) == own_x.nbytes + own_y.nbytes
    check_gradients(found, (-distances(x, y)).exp().sum(1), [(x, own_x, sizes), (y, own_y, sizes)])
    assert (max(live), live_bytes()) == (4 * own_y.nbytes, 0)
    largest, allocated[:], kernels = max(allocated), [], "".join(events)
    (-lazy_distances(own_x, own_y)).exp().sum(dim=1).sum().backward()
    assert largest == max(allocated), "no kernel needs more than it does for one shard"
    assert peers == {(dist.get_rank() + step) % size for step in (1, -1)}
    # A kernel runs during every transfer but the last, which returns the gradients to their owners.
    assert re.findall(r"\((k?)k*\)", kernels) == ["k"] * (2 * size - 1) + [""]


def test_memory_is_a_few_shards_and_transfers_overlap_with_kernels(start):
    assert start(5).run(_trace_memory_and_overlap) == [None] * 5


def _lose_a_rank(fatal_turn):
    _, _, x, y = clouds([3] * 4, [3] * 4)
    post, turns = dist.batch_isend_irecv, []

    def die_in_time():
        if dist.get_rank() == 0 and len(turns) == fatal_turn:
            os.kill(os.getpid(), signal.SIGKILL)

    dist.batch_isend_irecv = lambda operations: turns.append(None) or die_in_time() or post(operations)
    die_in_time()
    found = None
    with pytest.raises(RuntimeError, match="lost contact with its group"):
        found = (-lazy_distances(x, y)).exp().sum(dim=1, group=dist.group.WORLD)
        found.sum().backward()
    return "at once" if found is None else "in the gradient"


@pytest.mark.parametrize(("fatal_turn", "noticed"), [(0, "at once"), (1, "at once"), (5, "in the gradient")])
def test_a_dead_rank_is_an_error_on_all_others(start, fatal_turn, noticed):
    """Rank 2 is not next to the dead rank in the ring, and the ranks that are stay alive."""
    ranks = start(4)
    ranks.run(dist.get_rank)  # A rank that died while the others were still connecting would fail their start.
    assert ranks.run(_lose_a_rank, fatal_turn) == ["dead", *[noticed] * 3]


def _torchrun(log, *arguments):
    from torch.distributed.run import main

    set_up_rank(f"{log}.lock")
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), sys.__stdout__.fileno())
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    # Forked workers need not import torch again.
    main([*loopback, "--nproc-per-node=2", "--start-method=fork", "--run-path", *arguments])


def test_the_sinkhorn_example_under_torchrun_agrees_with_dense_torch(tmp_path):
    path, log = str(ROOT / "examples" / "sharded_sinkhorn.py"), tmp_path / "log"
    options = str(tmp_path / "picture.png"), "--points=51", "--blur=0.5", "--steps=12", "--device=cpu"
    launcher = PROCESSES.Process(target=_torchrun, args=(log, path, *options))
    launcher.start()
    launcher.join(PATIENCE)
    launcher.terminate()
    assert launcher.exitcode == 0
    before, misplaced, after, _ = map(float, re.findall(r"\d+\.\d+", log.read_text()))

    def dense_cost(x, y, epsilon=0.5**2):
        cost, g = distances(x, y)[..., 0] / 2, torch.zeros(len(y), dtype=torch.float64)
        for _ in range(50):
            f = -epsilon * (((g - cost) / epsilon).logsumexp(1) - np.log(len(y)))
            g = -epsilon * (((f[:, None] - cost) / epsilon).logsumexp(0) - np.log(len(x)))
        return (f.mean() + g.mean()).item(), ((g - cost) / epsilon).softmax(1) @ y

    x, y = (cloud.double() for cloud in runpy.run_path(path)["clouds"](51, 0, 1))
    expected, moved = dense_cost(x, y)
    assert (before, after) == pytest.approx((expected, dense_cost(moved, y)[0]), abs=2e-5)
    assert misplaced < 0.01
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
