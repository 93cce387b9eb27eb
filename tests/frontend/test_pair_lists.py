"""`nonzero`, `to_sparse` and `K[rows, cols]`, against dense torch. How they run is in test_listing_pairs.py."""

import math
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

import portalazy
import portalazy.numpy as lazy_numpy
from portalazy import masks
from portalazy.torch import Pm, Vi, Vij, Vj

M, N = 37, 45


def clouds(row_batch=(), column_batch=(), tracked=False):
    shapes = (*row_batch, M, 2), (*column_batch, N, 2)
    return [torch.rand(shape, dtype=torch.float64, requires_grad=tracked) for shape in shapes]


def distances(x, y):
    return Vi(x).sqdist(Vj(y)), (x[..., :, None, :] - y[..., None, :, :]).square().sum(-1)


def assert_same_gradients(found, expected, inputs):
    assert_close(found, expected)
    seed = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(each, inputs, seed) for each in (found, expected)))


def test_each_spelling_of_torch():
    lazy, dense = (each < 0.1 for each in distances(*clouds()))
    for spelling in (
        torch.nonzero,
        torch.argwhere,
        torch.where,
        lambda each: each.nonzero(),
        lambda each: each.argwhere(),
        lambda each: torch.nonzero(each, as_tuple=True),
        lambda each: pickle.loads(pickle.dumps(each)).nonzero(as_tuple=True),
    ):
        assert_close(spelling(lazy), spelling(dense))
    assert lazy.nonzero().T.is_contiguous()
    assert_close(lazy.t().nonzero(), dense.T.nonzero())


def test_each_spelling_of_numpy():
    x, y = clouds()
    lazy = lazy_numpy.Vi(x.numpy()).sqdist(lazy_numpy.Vj(y.numpy()))
    dense = distances(x, y)[1].numpy()
    for spelling in (np.nonzero, np.where, np.argwhere, np.flatnonzero, lambda each: each.nonzero()):
        found, expected = spelling(lazy < 0.1), spelling(dense < 0.1)
        assert type(found) is type(expected)
        np.testing.assert_array_equal(found, expected, strict=True)
    matrix = lazy.masked(lazy < 0.1).to_sparse()
    assert type(matrix) is scipy.sparse.csr_array
    assert matrix.has_canonical_format
    np.testing.assert_allclose(matrix.toarray(), dense * (dense < 0.1))
    np.testing.assert_allclose(lazy[matrix.nonzero()], matrix.data)


def test_batches_and_vectors():
    x, y = clouds((2, 1), (3,), tracked=True)
    lazy, dense = (Vi(x) - Vj(y) - 0.4).relu(), (x[..., :, None, :] - y[..., None, :, :] - 0.4).relu()
    assert_close(lazy.nonzero(), dense.nonzero())
    found, expected = lazy.to_sparse(), dense.to_sparse(4)
    assert found.is_coalesced()
    assert found.shape == expected.shape
    assert_close(found.indices(), expected.indices())
    assert_same_gradients(found.values(), dense[tuple(found.indices())], (x, y))
    assert_close(lazy[torch.where(lazy)], dense[torch.where(dense)])
    matrix = (lazy_numpy.Vi(x.detach().numpy()) - lazy_numpy.Vj(y.detach().numpy()) - 0.4).relu().to_sparse()
    np.testing.assert_allclose(matrix.toarray(), dense.detach())


def test_whole_batch_and_vector_axes_may_be_slices():
    x, y = clouds((2,))
    lazy, dense, rows, columns = Vi(x) - Vj(y), x[:, :, None] - y, [3, 0], [1, 7]
    whole = slice(None)
    for key in (whole, rows, columns), (whole, rows, columns, whole), (1, rows, columns, ...):
        assert_close(lazy[key], dense[key])


def test_what_counts_as_zero():
    column = torch.tensor([[0.0], [-0.0], [math.nan], [math.inf], [1e-4], [2.0]])
    for kind in (torch.float32, torch.float16):  # In float16, the square of 1e-4 is 0.
        lazy = Vi(column.to(kind)) * Vj(column.to(kind))
        assert_close(lazy.nonzero(), lazy.dense().nonzero())
        assert lazy.to_sparse().dtype == kind
    z = torch.tensor([[0], [1j], [2]])
    assert_close((Vi(z) - Vj(z)).to_sparse(), (z - z.T).to_sparse())


def test_a_mask_keeps_its_zeros():
    x, _ = clouds()
    lazy, dense = distances(x, x)
    assert_close(lazy.masked(lazy < 0.1).to_sparse().indices(), (dense < 0.1).nonzero().T)
    assert_close(lazy.masked(lazy < 0.1).nonzero(), (dense * (dense < 0.1)).nonzero())


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0), (2, 3, 4)])
def test_no_pair(shape):
    entries, rows, columns = shape
    x = torch.ones(entries, rows, 1, requires_grad=True)
    lazy = Vi(x) - Vj(torch.ones(columns, 1))
    assert_close(lazy.nonzero(), torch.zeros(shape).nonzero())
    assert_close(lazy.to_sparse(), torch.zeros(shape).to_sparse())
    assert lazy[..., [], []].shape == (entries, 0)


def test_paired_indices_of_any_form():
    lazy, dense = distances(*clouds())
    rows, columns = torch.randint(-M, M, (9,)), torch.randint(-N, N, (9,))
    for key in (
        (rows, columns),
        (..., rows.int(), columns.numpy()),
        (rows.tolist(), 3),
        (-1, 2),
        (torch.arange(M)[:, None], dense.argsort()[:, :4]),
        (torch.arange(M) % 5 == 0, columns[:8]),
    ):
        assert_close(lazy[key], dense[key])


def test_paired_indices_under_masks_and_stored_values():
    """A pair that is listed twice adds twice to the gradient of its stored value."""
    x, y = clouds((2,), tracked=True)
    stored = torch.rand(2, M, N, dtype=torch.float64, requires_grad=True)
    edges = torch.rand(M, N) < 0.5
    weights, scale = torch.rand(int(edges.sum())).double().requires_grad_(), torch.rand(2, 1, 1).double()
    lazy, dense = distances(x, y)
    lazy = (lazy * Vij(stored) * Pm(scale) + Vij(weights, indices=edges.nonzero().T, shape=(M, N))).masked(
        masks.causal()
    )
    dense = (dense * stored * scale + torch.zeros(M, N).double().masked_scatter(edges, weights)).tril()
    entries, rows, columns = (torch.randint(size, (30,)).repeat(2) for size in (2, M, N))
    for key in (..., rows, columns), (entries, rows, columns):
        seed = torch.randn_like(dense[key])
        assert_close(lazy[key], dense[key])
        inputs = x, y, stored, weights
        assert_close(*(torch.autograd.grad(each[key], inputs, seed, retain_graph=True) for each in (lazy, dense)))


def test_a_point_outside_the_list_does_no_harm():
    """Layers and lookups are computed for every point, and this one has a NaN and a bad index."""
    layer, table = torch.nn.Linear(16, 8), torch.rand(5, 8)
    x, y, labels = torch.rand(2, M, 16), torch.rand(N, 8), torch.randint(5, (N, 1))
    x[:, 0], labels[0] = math.nan, 99
    lazy = layer(Vi(x)) | (Vj(y) * table[Vj(labels)])
    entries, rows, columns = torch.randint(2, (20,)), torch.randint(1, M, (20,)), torch.randint(1, N, (20,))
    for key in (..., rows), (entries, rows):
        expected = (layer(x[(*key, slice(None))]) * (y[columns] * table[labels[columns, 0]])).sum(-1)
        assert_same_gradients(lazy[(*key, columns)], expected, layer.weight)
    with pytest.raises(IndexError, match="Index 99"):
        lazy[..., rows, 0]


def test_transforms():
    x, y = clouds()
    rows, columns = torch.randint(M, (3, 9)), torch.randint(N, (9,))

    def at_pairs(kind, x, rows):
        return distances(x, y)[kind][rows, columns].square().sum()

    def on_edges(kind, x):
        matrix = distances(x, y)[kind]
        return matrix[torch.where(matrix < 0.1)].sum()

    mapped = torch.func.vmap(torch.func.hessian(at_pairs, 1), (None, None, 0))
    assert_close(mapped(0, x, rows), mapped(1, x, rows))
    assert_close(*(torch.func.grad(on_edges, 1)(kind, x) for kind in (0, 1)))
    with pytest.raises(ValueError, match="vmap cannot map nonzero"):
        torch.func.vmap(on_edges, (None, 0))(0, torch.stack((x, x)))


def test_compiled():
    x, y = clouds(tracked=True)

    def on_edges(x, y, rows, columns):
        return Vi(x).sqdist(Vj(y))[rows, columns]

    def with_edges(x, y):
        return on_edges(x, y, *torch.where(Vi(x).sqdist(Vj(y)) < 0.1))

    dense = distances(x, y)[1]
    whole = torch.compile(on_edges, backend="aot_eager", fullgraph=True)
    assert_same_gradients(whole(x, y, *torch.where(dense < 0.1)), dense[dense < 0.1], (x, y))
    assert_close(torch.compile(with_edges, backend="eager")(x, y), dense[dense < 0.1])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (([0, M], [0, 0]), f"Index {M} is out of range"),
        (([0], [-N - 1]), f"Index -{N + 1} is out of range"),
        (([0, 1], [0, 1, 2]), r"cannot be paired.*K\[rows, :\]\[:, cols\]"),
        (([0.5], [0]), "not by float64"),
        (([True], [0]), f"vector of {M} booleans"),
        ((Vi(torch.ones(2, 1)), [0]), "portalazy.lookup"),
    ],
)
def test_bad_indices(key, message):
    with pytest.raises(IndexError, match=message):
        distances(*clouds())[0][key]


def test_other_mistakes():
    with pytest.raises(IndexError, match="Every index is out of range"):
        (Vi(torch.ones(0, 1)) * Vj(torch.ones(3, 1)))[0, 0]
    with pytest.raises(IndexError, match="Index 3"):
        Vi(torch.ones(4, 1))[0, 3]  # The formula does not read the column.
    with pytest.raises(TypeError, match="placeholder"):
        (Vi(0, 1) < Vj(1, 1)).nonzero()
    with pytest.raises(ValueError, match="among 2,147,483,647 columns"):
        Vj(torch.ones(1, 1).expand(2**31, 1)).nonzero()
    with portalazy.use("cpu"), pytest.raises(TypeError):
        torch.where(Vi(torch.ones(2, 1)) > 0, 1.0)
