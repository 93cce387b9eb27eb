"""A lazy matrix acts like a matrix: submatrices, diagonals, products, means."""

import math

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from torch.testing import assert_close

import portalazy.numpy
from portalazy import masks
from portalazy.torch import LazyTensor, Vi, Vij, Vj

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
ALL = slice(None)
KEYS = [
    (slice(2, 6), slice(4, None, 3)),
    (slice(-1, None), ALL),
    (slice(5, 2), ALL),
    (torch.tensor([7, -1, 0, 7]), slice(1, 30)),
    (ALL, np.array([30, 2, 2, 11, 0])),
    (torch.arange(40) % 3 == 0, ALL),
    (slice(3, 9), []),
]


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def kernel(x, y):
    return (-Vi(x).sqdist(Vj(y))).exp(), (-(x[..., None, :] - y[..., None, :, :]).square().sum(-1)).exp()


def assert_same(found, expected, inputs):
    assert_close(found, expected)
    seed = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(result, inputs, seed, retain_graph=True) for result in (found, expected)))


def test_submatrices_of_a_cloud_against_itself():
    x = randn(2, 40, 3)
    rows = Vi(x)
    lazy, dense = (-rows.sqdist(rows.t())).exp(), kernel(x, x)[1]
    for key in KEYS:
        part, expected = lazy[..., key[0], key[1]], dense[..., key[0], key[1]]
        assert part.shape == expected.shape
        assert_same(part.sum(dim=2)[..., 0], expected.sum(2), x)
    assert_close(lazy[..., ::-2, :].dense(), dense.flip(1)[:, ::2])


@pytest.mark.parametrize("kind", ["band", "band and graph", "radius", "values", "sparse values"])
def test_submatrices_cut_masks_and_pair_values(kind):
    x, y, stored = randn(40, 2), randn(40, 2), randn(40, 40)
    (lazy, dense), edges = kernel(x, y), torch.rand(40, 40) < 0.3
    band = torch.ones(40, 40).tril(5).triu(-9) > 0
    lazy, dense = {
        "band": lambda: (lazy.masked(masks.band(9, 5)), dense * band),
        "band and graph": lambda: (lazy.masked(masks.band(9, 5) & (edges & band).to_sparse()), dense * band * edges),
        "radius": lambda: (lazy.masked(masks.radius(x, y, 1)), dense * (dense > math.exp(-1))),
        "values": lambda: ((lazy * Vij(stored).t()).masked(edges), dense * stored.T * edges),
        "sparse values": lambda: (lazy * Vij(stored.sparse_mask(edges.to_sparse())), dense * stored * edges),
    }[kind]()
    for key in KEYS:
        assert_close(lazy[key].sum(dim=1)[:, 0], dense[key].sum(1))
    rows, columns = torch.randint(40, (2, 25))
    twice, expected = lazy[rows, :].t()[columns, 3:], dense[rows].T[columns, 3:]
    assert_close(twice.dense(), expected)
    assert_same(twice.sum(dim=0)[:, 0], expected.sum(0), (x, stored) if "values" in kind else x)


def test_shuffled_columns_of_a_triangle_stay_small_and_keep_their_numbers():
    count = 100_000
    order = torch.randperm(count)
    values = Vi(torch.zeros(count, 1)) + Vj(-torch.arange(count)[:, None])
    found = values.masked(masks.causal())[:2000, order].argmin(dim=1)
    assert_close(order[found[:, 0]], torch.arange(2000))


def test_the_vector_axis_keeps_its_spellings():
    lazy = Vi(randn(5, 4)) * Vj(randn(6, 4))
    assert [part.shape for part in (lazy[1:3], lazy[:, :, 1:3], lazy[..., 1:3], lazy[:, 1:3])] == [
        *[(5, 6, 2)] * 3,
        (5, 2, 4),
    ]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ((..., 3, ALL), "k : k \\+ 1"),
        ((..., [0], ...), "must be a slice"),
        ((..., [5], ALL), "Index 5 is out of range for 5 rows"),
        ((..., ALL, [-7]), "Index -7 is out of range for 6 columns"),
        ((..., torch.tensor([0.0]), ALL), "vector of integers"),
        ((..., np.ones(4, bool), ALL), "of 5 booleans"),
        ((slice(1), slice(2)), r"write K\[\.\.\., rows, cols\]"),
        ((slice(1), ALL, ALL), "batch axes stay whole"),
    ],
)
def test_bad_keys(key, message):
    with pytest.raises(IndexError, match=message):
        kernel(randn(2, 5, 1), randn(6, 1))[0][key]


@pytest.mark.parametrize("sizes", [(50, 70), (70, 50)])
def test_diagonal(sizes):
    x, y = randn(2, sizes[0], 3), randn(sizes[1], 3)
    assert_same((Vi(x) * Vj(y)).diagonal(), x[:, :50] * y[:50], (x, y))
    assert_close((Vi(x) < Vj(y)).diagonal(), x[:, :50] < y[:50])


def test_products_of_lazy_matrices():
    x, y, z, v = randn(2, 70, 2), randn(4, 2), randn(66, 2), randn(66)
    (a, first), (b, second), (c, third) = kernel(x, y), kernel(y, z), kernel(z, z)
    for lazy, dense in ((a @ b, first @ second), (-a @ (b @ c) / 2, -first @ second @ third / 2)):
        assert (lazy.shape, lazy.dtype) == ((2, 70, 66), "float64")
        assert_same(lazy @ v, dense @ v, (x, y, z, v))
        assert_close(x.mT @ lazy, x.mT @ dense)
        assert_close(lazy.T[..., [3, 1], 5:].dense(), dense.mT[..., [3, 1], 5:])
        assert_close(lazy.sum(dim=1)[..., 0], dense.sum(1))
        assert_close(lazy.diagonal()[..., 0], dense.diagonal(0, 1, 2))
    with pytest.raises(ValueError, match=r"not \(2, 70, 4\) and \(66, 66\)"):
        a @ c
    with pytest.raises(TypeError, match="entry-by-entry"):
        (a @ b) + 1


def test_scipy_takes_a_product():
    x = np.random.default_rng(0).normal(size=(30, 2))
    lazy = (-portalazy.numpy.Vi(x).sqdist(portalazy.numpy.Vj(x[:9]))).exp()
    largest = scipy.sparse.linalg.eigsh(scipy.sparse.linalg.aslinearoperator(lazy @ lazy.T), 1)[0]
    np.testing.assert_allclose(largest, np.linalg.norm(lazy.dense(), 2) ** 2)


def test_mean_counts_only_the_pairs_that_are_kept():
    x, y = randn(6, 2), randn(9, 2)
    lazy, dense = kernel(x, y)
    assert_same(lazy.mean(dim=0)[:, 0], dense.mean(0), (x, y))
    below = lazy.masked(masks.band(99, -1))
    for found in (below.mean(dim=1), torch.mean(below, 1)):
        assert_same(found[:, 0], dense.tril(-1).sum(1) / torch.arange(6).clamp(min=1), (x, y))
    assert portalazy.numpy.Vj(np.array([[1], [2]])).mean(axis=1).tolist() == [[1.5]]
    assert Vj(torch.full((70_000, 1), 2.0).half()).mean(dim=1).tolist() == [[2]]
    with pytest.raises(ValueError, match="needs dim=0"):
        lazy.mean()


def test_Kmax_puts_nan_first_and_ties_in_order():
    values = LazyTensor(torch.tensor([1, 3, math.nan, 3, -math.inf])[None, :, None])
    assert_close(values.Kmax(4, dim=1), torch.tensor([[math.nan, 3, 3, 1]]), equal_nan=True)
    assert values.argKmax(4, dim=1).tolist() == [[2, 1, 3, 0]]


def test_repr_shows_a_short_formula():
    lazy = (-Vi(torch.ones(5, 3)).sqdist(Vj(torch.ones(6, 3))) / 2).exp()
    assert repr(lazy.masked(masks.causal())) == (
        "LazyTensor(shape=(5, 6), dtype=float32, mask=causal(), formula=exp(-sum(square(x0_i - y1_j)) / 2))"
    )
    part = lazy.masked(masks.band(1) | masks.band(-3, 4))[1:4, :][:, [0, 2]].masked(Vi(torch.ones(3, 1)) > 0)
    assert "mask=(band(1) | band(-3, 4))[<3 indices>, <2 indices>] & (0 < x1_i), " in repr(part)
    for _ in range(2000):
        lazy = lazy * lazy + 1
    assert len(repr(lazy)) < 300


def test_dim_counts_the_formulas_own_axes_beside_a_batched_weight():
    x, y, v = randn(9, 2), randn(9, 2), randn(3, 9, 1)
    lazy, dense = kernel(x, y)
    for dim in (1, 2):
        assert_close(lazy.sumsoftmaxweight(Vj(v), dim=dim), dense.softmax(1) @ v)
        assert_close(lazy.sumsoftmaxweight(Vj(v), dim=dim, call=False)(), dense.softmax(1) @ v)
    assert_close(lazy.sumsoftmaxweight(Vi(v), dim=0), dense.T.softmax(1) @ v)
