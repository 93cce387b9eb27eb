"""Masks, ranges and pair values as users meet them. Conformance crosses them with reductions, plans and backends."""

import copy
import gc
import math
import tracemalloc
import weakref

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

import portalazy
import portalazy.numpy
from portalazy import masks
from portalazy._frontend.inputs import patterns
from portalazy._sparsity import csr as edges
from portalazy._sparsity import keops_ranges
from portalazy.backends.cuda import H100
from portalazy.torch import LazyTensor, Vi, Vij, Vj
from portalazy.torch.cluster import cluster_ranges, from_matrix, grid_cluster, sort_clusters, swap_axes

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
M, N = 70, 90
OFFSETS = torch.arange(N) - torch.arange(M)[:, None]


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def distances(x=None, y=None):
    x, y = randn(M, 2) if x is None else x, randn(N, 2) if y is None else y
    return Vi(x).sqdist(Vj(y)), (x[..., None, :] - y[..., None, :, :]).square().sum(-1)


def assert_keeps(lazy, dense, kept):
    assert_close(lazy.sum(dim=lazy.dim() - 2)[..., 0], dense.where(kept, 0).sum(-1))
    assert_close(lazy.sum(dim=lazy.dim() - 3)[..., 0], dense.where(kept, 0).sum(-2))


def block_ranges(rows=M, columns=N, step=10, density=0.5):
    starts = [torch.arange(0, size, step) for size in (rows, columns)]
    keep = torch.rand(*map(len, starts)) < density
    six = from_matrix(*(torch.stack((start, start + step), 1) for start in starts), keep)
    return six, keep.repeat_interleave(step, 0).repeat_interleave(step, 1)


def graph(density=0.1):
    dense = randn(M, N) * (torch.rand(M, N) < density)
    return dense.to_sparse(), dense


def visited(lazy):
    return int(repr(lazy.explain()).partition("computes ")[2].split()[0])


@pytest.fixture
def preparations(monkeypatch):
    """The names of the costly steps, as they run."""
    calls = []

    def spy_on(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: calls.append(name) or original(*given))

    for step in (
        (keops_ranges, "of_six"),
        (patterns, "edges"),
        (edges.Edges, "_transpose"),
        (edges, "by_step"),
    ):
        spy_on(*step)
    return calls


def test_one_pattern_serves_any_batch_in_one_launch(spy):
    six, kept = block_ranges(7, 7, 1)
    for batch in (3, 100_000):
        lazy, dense = distances(torch.randn(batch, 7, 2), torch.randn(7, 2))
        lazy.ranges = six
        del spy.launches[:], spy.read[:]
        assert_close(lazy.sum(dim=2)[..., 0], (dense * kept).sum(2))
        assert len(spy.launches) == len(spy.sources) == 1
        assert sum(map(math.prod, spy.read)) < batch * 14 + 100
    assert lazy.explain().plan.rows_per_group == 8
    with portalazy.use(spy.variant(limits=H100)):
        assert (lazy.explain().plan.rows_per_group, lazy.explain().plan.groups_per_block) == (8, 16)


def test_tiny_clusters_that_are_all_kept_run_as_dense():
    x = torch.rand(1000, 2)
    x, labels = sort_clusters(x, grid_cluster(x, 0.04))
    blocks = cluster_ranges(labels)
    lazy, _ = distances(x, x)
    everything = from_matrix(blocks, blocks, torch.ones(len(blocks), len(blocks), dtype=torch.bool))
    assert len(everything[2]) > 200_000
    assert lazy.masked(everything).explain().source == lazy.explain().source


def test_ranges_survive_operations_and_intersect():
    (lazy, dense), (six, kept), (other, also) = distances(), block_ranges(), block_ranges(step=5)
    first, second = copy.copy(lazy), copy.copy(lazy)
    first.ranges, second.ranges = six, other
    assert lazy.ranges is None and (2 * first).ranges is six
    assert all(ours is theirs for ours, theirs in zip(first.t().ranges, swap_axes(six), strict=True))
    assert_keeps((first + 1).t(), dense.T + 1, kept.T)
    assert_keeps(first * second, dense * dense, kept & also)
    assert_keeps(lazy.masked((first * second).ranges), dense, kept & also)
    assert_close(first.sum(dim=1, ranges=other)[:, 0], (dense * kept * also).sum(1))
    assert_close(lazy.sumsoftmaxweight(first, dim=1), first.sumsoftmaxweight(lazy, dim=1))
    first.ranges = other
    assert_keeps(first, dense, also)
    first.ranges = None
    assert_keeps(first, dense, torch.tensor(True))


def test_a_pattern_for_each_batch_entry():
    (lazy, dense), (six, kept), (other, also), (matrix, weights) = distances(), block_ranges(), block_ranges(), graph()
    stack = masks.stack([six, masks.causal(), matrix])
    assert lazy.masked(stack).shape == (3, M, N)
    assert_keeps(lazy.masked(stack), dense, torch.stack((kept, OFFSETS <= 0, weights != 0)))
    assert_close(lazy.sum(dim=1, ranges=[six, other])[..., 0], (dense * torch.stack((kept, also))).sum(2))
    lazy.ranges = [six, other]
    assert_keeps(lazy.t(), dense.T, torch.stack((kept, also)).mT)


def test_ready_patterns():
    x, y, i, j = randn(M, 2), randn(N, 2), torch.randint(4, (M,)), torch.randint(1, 5, (N,))
    (lazy, dense), (matrix, weights) = distances(x, y), graph()
    ordered = i.sort().values, j.sort().values
    for pattern, kept in (
        (masks.band(3), OFFSETS.abs() <= 3),
        (~masks.band(0), OFFSETS != 0),
        (masks.band(-2, 5), (OFFSETS >= 2) & (OFFSETS <= 5)),
        (masks.band(10**30, 0), OFFSETS <= 0),
        (
            masks.blocks([[60, 70], [0, 5]], [[3, 9]], [[True], [False]]),
            (torch.arange(M)[:, None] >= 60) & ((torch.arange(N) - 5.5).abs() < 3),
        ),
        (masks.segments(i, j), i[:, None] == j),
        (masks.radius(x, y, 0.5), dense < 0.25),
        (masks.radius(x, y, 1) & masks.segments(*ordered), (dense < 1) & (ordered[0][:, None] == ordered[1])),
        (masks.radius(x, y, 0.5) | masks.band(1), (dense < 0.25) | (OFFSETS.abs() <= 1)),
        (matrix | masks.band(1), (weights != 0) | (OFFSETS.abs() <= 1)),
        (matrix & masks.causal(), (weights != 0) & (OFFSETS <= 0)),
    ):
        assert_keeps(lazy.masked(pattern), dense, kept)


def test_patterns_skip_what_they_leave_out():
    x = torch.rand(30_000, 2)
    lazy, labels = Vi(x).sqdist(Vj(x)), torch.arange(30_000) // 300
    for pattern in (masks.band(150), masks.segments(labels), masks.segments(labels.flip(0)), masks.radius(x, x, 0.05)):
        assert visited(lazy.masked(pattern)) < 0.025 * 30_000**2
    assert visited(lazy.masked(masks.causal())) < 0.51 * 30_000**2


def test_rows_without_pairs_give_identities_and_no_gradient():
    x, y = torch.tensor([[math.nan], [1.0]], requires_grad=True), torch.tensor([[2.0], [math.inf]], requires_grad=True)
    lazy = (Vi(x) * Vj(y)).masked(masks.band(1, -1))
    values, indices = lazy.Kmin_argKmin(2, dim=1)
    results = [lazy.sum(dim=1), lazy.logsumexp(dim=1), lazy.sumsoftmaxweight(Vj(y), dim=1), lazy.max(dim=1), values]
    assert torch.cat(results, 1).tolist() == [
        [0, -math.inf, 0, -math.inf, math.inf, math.inf],
        [2, 2, 2, 2, 2, math.inf],
    ]
    assert indices.tolist() == [[-1, -1], [0, -1]]
    gradients = torch.autograd.grad(results, (x, y), list(map(torch.ones_like, results)))
    assert [gradient.tolist() for gradient in gradients] == [[[0], [8]], [[5], [0]]]


def test_only_pairs_that_are_kept_need_good_indices():
    table, labels = torch.arange(3.0), torch.tensor([[0], [99], [2]])
    lazy = table[Vi(labels)] + Vj(torch.zeros(2, 1))
    assert lazy.masked(Vi(labels) < 3).sum(dim=1).tolist() == [[0], [0], [4]]
    for mask in (Vi(labels) > 0, masks.causal(), table[Vi(labels)] > 0):
        with pytest.raises(IndexError, match="99"):
            lazy.masked(mask).sum(dim=1)


@pytest.mark.parametrize(
    "layout", ["coo", "repeats", "csr", "unsorted csr", "csc", "scipy coo", "scipy csr", "scipy lil"]
)
def test_sparse_formats(layout):
    (lazy, dense), (coo, weights) = distances(randn(3, M, 2)), graph()
    csr, twice = coo.to_sparse_csr(), torch.randperm(2 * coo._nnz())
    backwards = torch.cat([torch.arange(*ends).flip(0) for ends in csr.crow_indices().unfold(0, 2, 1).tolist()])
    matrix = {
        "coo": coo,
        "repeats": torch.sparse_coo_tensor(
            coo.indices().repeat(1, 2)[:, twice], coo.values().repeat(2)[twice] / 2, (M, N)
        ),
        "csr": csr,
        "unsorted csr": torch.sparse_csr_tensor(
            csr.crow_indices(), csr.col_indices()[backwards], csr.values()[backwards], (M, N)
        ),
        "csc": coo.to_sparse_csc(),
        **{f"scipy {form}": scipy.sparse.coo_array(weights.numpy()).asformat(form) for form in ("coo", "csr", "lil")},
    }[layout]
    assert_keeps(LazyTensor(matrix) * lazy, weights * dense, weights != 0)
    assert_keeps(lazy.masked(matrix), dense, weights != 0)
    assert (LazyTensor(matrix) * lazy).explain().plan.walk == "edges"


def test_numpy_formulas_take_scipy_and_patterns():
    x, y, weights = randn(M, 2).numpy(), randn(N, 2).numpy(), graph()[1].numpy()
    lazy, dense = portalazy.numpy.Vi(x).sqdist(portalazy.numpy.Vj(y)), np.square(x[:, None] - y).sum(-1)
    found = (portalazy.numpy.Vij(scipy.sparse.csr_matrix(weights)) * lazy).sum(dim=1)
    np.testing.assert_allclose(found[:, 0], (weights * dense).sum(1))
    nearest = lazy.masked(masks.radius(x, y, 0.3)).argmin(dim=1)
    np.testing.assert_array_equal(nearest[:, 0], np.where(dense.min(1) < 0.09, dense.argmin(1), -1))


def test_edge_values_get_gradients():
    x, indices, values = randn(2, M, 2).requires_grad_(), torch.randint(M, (2, 500)), randn(500).requires_grad_()
    (lazy, dense), weights = distances(x), torch.zeros(M, N).double().index_put(tuple(indices), values, accumulate=True)
    matrix = torch.sparse_coo_tensor(indices, values, (M, N))
    found, expected = (matrix * lazy).sum(dim=1).square().sum(), (weights * dense).sum(1).square().sum()
    assert_close(*(torch.autograd.grad(loss, (x, values), retain_graph=True) for loss in (found, expected)))
    for leaf in (matrix.detach().requires_grad_(), matrix.detach().to_sparse_csr().requires_grad_()):
        (Vij(leaf) * lazy).sum(dim=1).square().sum().backward(inputs=[leaf])
        assert_close(
            leaf.grad.to_dense(), torch.autograd.grad(expected, weights, retain_graph=True)[0] * (weights != 0)
        )


def test_what_is_not_stored_annihilates_and_a_stored_zero_is_an_edge():
    x = torch.tensor([[0.0], [1.0], [3.0]], requires_grad=True)
    matrix = torch.sparse_coo_tensor([[0, 1], [1, 2]], [2.0, 0.0], (3, 3))
    product = Vij(matrix) / Vi(x).sqdist(Vj(x))  # The diagonal is 0 / 0.
    assert product.sum(dim=1).tolist() == [[2], [0], [0]]
    total = product.exp().sum(dim=1)
    assert_close(total, torch.tensor([[2 + math.e**2], [3], [3]]))
    assert_close(torch.autograd.grad(total.sum(), x)[0], torch.tensor([[4], [-4], [0]]) * math.e**2)
    assert (Vij(matrix) * math.nan).sum(dim=1).isnan().tolist() == [[True], [True], [False]]
    assert Vi(x).masked(matrix).argmin(dim=1).tolist() == [[1], [2], [-1]]


def test_formulas_of_several_sparse_matrices():
    (lazy, dense), (a, weights), (b, others) = distances(), graph(0.02), graph(0.3)
    everywhere = torch.tensor(True)
    assert_keeps((Vij(a) + Vij(b.t()).t()) * lazy, (weights + others) * dense, everywhere)
    assert_keeps(Vij(b) * Vij(a) * lazy, weights * others * dense, everywhere)
    assert_close((Vij(a) * lazy).dense(), weights * dense)
    assert_close(lazy.logsumexp(dim=1, weight=Vij(a).abs())[:, 0], (dense.exp() * weights.abs()).sum(1).log())
    empty = torch.zeros(M, N).double().to_sparse()
    assert_keeps((Vij(empty) * lazy).cos(), torch.ones_like(dense), everywhere)
    assert_keeps(Vij(empty) * lazy, dense, ~everywhere)


def test_a_graph_stores_no_vector_per_edge_and_cuts_its_long_rows(spy):
    count = 20_000
    hub = torch.stack((torch.zeros(count, dtype=torch.long), torch.arange(count)))
    matrix = torch.sparse_coo_tensor(torch.cat((hub, torch.randint(count, (2, 16 * count))), 1), torch.ones(17 * count))
    x = torch.randn(2, count, 8, requires_grad=True)
    lazy = Vij(matrix) * (Vi(x) - Vj(x))
    total = lazy.sum(dim=2)
    total.sum().backward()
    assert_close(
        total[:, 0],
        count * x[:, 0]
        - x.sum(1)
        + (x[:, :1] - x[:, matrix._indices()[1, count:][matrix._indices()[0, count:] == 0]]).sum(1),
        rtol=1e-4,
        atol=1e-2,
    )
    assert max(spy.allocated) < 1.1 * x.nbytes
    assert visited(lazy) < 1.3 * 17 * count


def test_patterns_are_prepared_once(preparations):
    (six, _), (matrix, _), (lazy, _) = block_ranges(), graph(), distances()
    for _ in range(3):
        for axis in (0, 1):
            lazy.sum(dim=axis, ranges=six)
            (Vij(torch.sparse_coo_tensor(matrix.indices(), randn(matrix._nnz()), (M, N))) * lazy).sum(dim=axis)
    assert sorted(preparations) == ["_transpose", "by_step", "by_step", "edges", "of_six"]


def test_edits_in_place_are_seen():
    lazy, dense = distances()
    indices, values = torch.tensor([[0, 1], [2, 3]]), torch.tensor([1.0, 2.0]).double()
    matrix = torch.sparse_coo_tensor(indices, values, (M, N))
    theirs = scipy.sparse.csr_array(matrix.to_dense().numpy())
    products = Vij(matrix) * lazy, Vij(theirs) * lazy
    for edit in (
        lambda: None,
        lambda: (indices[1].add_(5), theirs.indices.__iadd__(5)),
        lambda: (values.mul_(3), theirs.data.__imul__(3)),
        lambda: (matrix.add_(torch.eye(M, N).double().to_sparse()), theirs.setdiag(1)),
    ):
        edit()
        for product in products:
            assert_keeps(product, matrix.to_dense() * dense, torch.tensor(True))


@pytest.mark.parametrize("kind", ["tensor", "shared with numpy", "inference"])
def test_edits_of_large_arrays_are_seen(kind):
    with torch.inference_mode(kind == "inference"):
        array = np.zeros(300_000, np.int64)
        labels = torch.from_numpy(array) if kind == "shared with numpy" else torch.tensor(array)
        lazy = (Vi(torch.ones(300_000, 1)) * Vj(torch.ones(2, 1))).masked(masks.segments(labels, [0, 1]))
        assert lazy.sum(dim=0).tolist() == [[300_000], [0]]
        (array if kind == "shared with numpy" else labels)[-1] = 1
        assert lazy.sum(dim=0).tolist() == [[299_999], [1]]


def test_a_pattern_goes_with_its_arrays():
    six, _ = block_ranges()
    pattern = masks.causal() & six
    distances()[0].masked(pattern).sum(dim=0)
    prepared = weakref.ref(pattern._structures(M, N)[1])
    del six, pattern
    gc.collect()
    assert prepared() is None


def test_a_pattern_first_met_in_another_mode():
    x, y = randn(M, 2), randn(N, 2)
    pattern = masks.radius(x, y, 1)

    def loss(points):
        return distances(points, y)[0].masked(pattern).masked(masks.radius(points, y, 2)).sum(dim=1).sum()

    with torch.inference_mode():
        loss(x)
    found = torch.func.grad(loss)(x)
    dense = distances(x.requires_grad_(), y)[1]
    for gradient in (found, torch.autograd.grad(loss(x), x)[0]):
        assert_close(gradient, torch.autograd.grad(dense.where(dense < 1, 0).sum(), x, retain_graph=True)[0])


def test_dense_values_and_masks_are_not_copied_over_a_batch(spy):
    (lazy, dense), weights, kept = distances(randn(5, M, 2)), randn(N, M).T, torch.rand(M, N) < 0.5
    by_column = randn(N).expand(M, N)
    product = (lazy * Vij(weights.expand(5, M, N)) * Vij(by_column)).masked(kept.expand(5, M, N))
    assert_keeps(product, dense * weights * by_column, kept)
    assert sorted(map(math.prod, spy.read))[-5:] == [5 * M * 2, *[M * N] * 4]


def test_pair_values_of_vectors_and_their_gradients():
    (lazy, dense), weights = distances(randn(2, M, 2)), randn(1, M, N, 5).requires_grad_()
    expanded = weights.expand(2, M, N, 5)
    found, expected = (LazyTensor(expanded) * lazy).sum(dim=1), (expanded * dense[..., None]).sum(1)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(result.square().sum(), expanded) for result in (found, expected)))


def test_an_expanded_adjacency_is_told_what_to_write():
    with pytest.raises(ValueError, match=r"write Vij\(A\) in place of LazyTensor\(A.expand"):
        LazyTensor(torch.ones(N, N).expand(4, N, N))


GOOD = ([[0, 2], [2, 4]], [1, 3], [[0, 2], [0, 2], [2, 5]], [[0, 2], [2, 5]], [2, 3], [[0, 2], [2, 4], [2, 4]])


@pytest.mark.parametrize(
    ("position", "array", "message"),
    [
        (0, [[0, 2], [4, 2]], r"ranges_i\[1\] = \[4, 2\] is reversed"),
        (0, [[0, 3], [2, 4]], r"ranges_i\[0\] = \[0, 3\] and ranges_i\[1\] = \[2, 4\] overlap"),
        (0, [[-1, 2], [2, 4]], r"ranges_i\[0\] = \[-1, 2\] is out of bounds for 4 rows"),
        (0, [0, 2, 4], r"ranges_i must have the shape \(count, 2\)"),
        (1, [2, 1], r"slices_i\[1\] = 1 is below 2"),
        (1, [1, 2], r"slices_i\[-1\] = 2 must be the number of redranges_j, 3"),
        (1, [3], "slices_i needs one entry for each of the 2 ranges_i"),
        (1, [1.0, 3.0], "slices_i must hold integers"),
        (2, [[0, 2], [0, 2], [2, 2**32 + 5]], r"redranges_j\[2\] = \[2, 4294967301\] is out of bounds for 5 columns"),
        (2, [[0, 2], [2, 5], [0, 3]], r"redranges_j\[1\] = \[2, 5\] and redranges_j\[2\] = \[0, 3\] overlap"),
        (5, [[0, 2], [2, 4], [3, 4]], r"inconsistent: \(ranges_i, slices_i, redranges_j\) keep the pair i=2, j=2"),
        (5, [[0, 2], [2, 4], [1, 4]], r"inconsistent: \(ranges_j, slices_j, redranges_i\) keep the pair i=1, j=2"),
    ],
)
def test_bad_ranges_name_their_entry(position, array, message):
    lazy, _ = distances(randn(4, 2), randn(5, 2))
    lazy.ranges = good = tuple(map(torch.tensor, GOOD))
    with pytest.raises(ValueError, match=message):
        lazy.ranges = (*good[:position], torch.tensor(array), *good[position + 1 :])
    assert lazy.ranges is good


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda: torch.ones(N, M, dtype=torch.bool),
            ValueError,
            r"mask of shape \(90, 70\) does not fit .* \(2, 70, 90\)",
        ),
        (lambda: torch.eye(M).to_sparse(), ValueError, r"mask of shape \(70, 70\)"),
        (lambda: masks.segments(torch.zeros(M).long()), ValueError, r"mask of shape \(70, 70\)"),
        (lambda: masks.stack([masks.causal()] * 3), ValueError, r"batch shapes \(2,\) and \(3,\)"),
        (lambda: torch.ones(2, M, N).to_sparse(), ValueError, "masks.stack"),
        (lambda: torch.ones(M, N), TypeError, "must be boolean"),
        (lambda: Vi(randn(M, 1)), TypeError, "must be a condition"),
        (lambda: Vi(randn(M, 2)) > 0, ValueError, "one value for each pair"),
        (lambda: GOOD[:3], ValueError, "six arrays"),
        (lambda: masks.causal() & (Vi(torch.ones(M, 1)) > 0), TypeError, "a call of its own"),
        (lambda: masks.band(-1), ValueError, "No pair"),
        (lambda: masks.radius(randn(M, 2), randn(N, 3), 1), ValueError, "radius needs points"),
        (lambda: masks.radius(randn(M, 2), randn(N, 2), math.nan), ValueError, "not negative"),
        (
            lambda: masks.blocks([[0, 5]], [[0, 99]], [[True]]),
            ValueError,
            r"col_ranges\[0\] = \[0, 99\] is out of bounds",
        ),
        (lambda: masks.blocks([[0, 5]], [[0, 9]], [[True, True]]), ValueError, "keep needs a row"),
        (lambda: torch.sparse_coo_tensor([[1], [N]], [1.0], (M, N)), ValueError, r"Entry 0 .* is at \(1, 90\)"),
    ],
)
def test_bad_masks(make, error, message):
    with pytest.raises(error, match=message):
        distances(randn(2, M, 2))[0].masked(make()).sum(dim=2)


def test_listed_entries_have_derivatives_of_every_kind():
    (lazy, dense), indices, values = distances(), torch.randint(M, (2, 30)), randn(30)

    def found(values):
        return (Vij(values, indices=indices, shape=(M, N)) * lazy)[:60, :].sum(dim=1).square().sum()

    def expected(values):
        return (
            (values.new_zeros(M, N).index_put(tuple(indices), values, accumulate=True) * dense)[:60]
            .sum(1)
            .square()
            .sum()
        )

    assert_close(torch.func.hessian(found)(values), torch.func.hessian(expected)(values))


def test_constant_sparse_matrices_pass_through_transforms():
    x, y, coo = randn(M, 2), randn(N, 2), torch.sparse_coo_tensor(torch.randint(M, (2, 99)), randn(99), (M, N))
    expected = torch.func.grad(lambda x, weights: (weights * distances(x, y)[1]).sum())(x, coo.to_dense())
    for matrix in (coo, coo.to_sparse_csr()):
        found = torch.func.grad(lambda x, a=matrix: (Vij(a) * distances(x, y)[0].masked(a)).sum(dim=1).sum())(x)
        assert_close(found, expected)


def test_formulas_that_keep_zero_walk_the_edges():
    (matrix, weights), (_, other) = graph(), graph()
    for function, is_sparse in (
        (lambda s: (s > 0.5) * 2.0, True),
        (lambda s: (s != 0) * s.abs() ** 1.5, True),
        (lambda s: torch.nn.functional.leaky_relu(s).clamp(0, 1).clamp(max=2), True),
        (lambda s: (s > -0.5) * 2.0, False),
        (lambda s: (s >= 0) * 2.0, False),
        (lambda s: s.clamp(1, 2), False),
        (lambda s: s.abs() ** -1.5, False),
    ):
        lazy = function(Vij(matrix))
        assert (lazy.explain().plan.walk == "edges") == is_sparse
        assert_close(lazy.sum(dim=1)[:, 0], function(weights).sum(1), check_dtype=False)
    assert (Vij(matrix) + Vij(other.T.to_sparse()).t()).explain().plan.walk == "edges"
    assert (Vij(matrix) * 0.0 + 1).explain().plan.walk == "dense"


def test_pairs_off_the_graph_stay_absent_whichever_pattern_is_the_domain():
    numbers = torch.arange(50)[:, None]
    offsets, near = Vi(numbers) - Vj(numbers), torch.ones(50, 50).tril(1).triu(-1)
    assert torch.ones(3)[offsets + 1].masked(near.to_sparse()).sum(dim=1).sum() == 148
    above = Vij(torch.ones(50, 50).triu(1).to_sparse())
    assert (1 / offsets).masked(masks.band(1)).logsumexp(dim=1, weight=above)[:2].tolist() == [[-1], [-1]]


def test_a_dilated_pattern_is_not_repeated_for_each_row():
    count = 3000
    columns = torch.arange(0, count, 2)[:, None] + torch.tensor([0, 1])
    dilated = masks.blocks([[0, count]], columns, torch.ones(1, count // 2, dtype=torch.bool))
    ones, i = Vi(torch.ones(count, 1)) * Vj(torch.ones(count, 1)), torch.arange(count)
    tracemalloc.start()
    either, both = (
        ones.masked(pattern).sum(dim=1)[:, 0] for pattern in (dilated | masks.band(0), dilated & masks.causal())
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close((either, both), (count / 2 + i % 2, i // 2 + 1.0))
    assert peak < count * count
    assert ones.masked(dilated | masks.band(0))[[3, 2], :4].dense().tolist() == [[1, 0, 1, 1], [1, 0, 1, 0]]


def test_points_that_an_optimiser_moves_are_seen():
    x = torch.zeros(20_000, 1, requires_grad=True)
    lazy = Vi(x).masked(masks.radius(x, torch.zeros(1, 1), 0.5))
    assert (lazy.argmin(dim=1) == 0).all()
    x.grad = torch.ones_like(x)
    torch.optim.SGD([x], lr=1, fused=True).step()
    assert (lazy.argmin(dim=1) == -1).all()


def test_arrays_that_change_their_type_or_size_are_refused():
    matrix, labels = scipy.sparse.eye_array(3, format="csr"), torch.zeros(3, dtype=torch.long)
    values, masked = Vij(matrix), Vi(torch.ones(3, 1)).masked(masks.segments(labels))
    matrix.data = matrix.data.astype("float32")
    labels.resize_(2)
    with pytest.raises(TypeError, match="float64 now holds float32"):
        values.sum(dim=1)
    with pytest.raises(ValueError, match=r"now has the shape \(2, 2\)"):
        masked.sum(dim=1)


def test_a_deep_copy_has_a_mask_of_its_own():
    x = randn(M, 2)
    lazy, dense = distances(x)
    copied = copy.deepcopy(lazy.masked(lazy < 2).masked(masks.causal()))
    x += 100
    assert_keeps(copied, dense, (dense < 2) & (OFFSETS <= 0))


def test_stacks_in_both_orders_free_their_parts():
    parts = [graph()[0], graph()[0]]
    stacks = masks.stack(parts), masks.stack(parts[::-1])
    prepared = [weakref.ref(stack._structures(M, N)[0]) for stack in stacks]
    del parts, stacks
    gc.collect()
    assert [each() for each in prepared] == [None, None]


def test_a_placeholder_may_stand_in_the_mask_alone():
    lazy = Vj(torch.ones(3, 1)).masked(Vi(0, 1) < Vj(1, 1))
    for routine in (lazy.sum(dim=1), lazy @ torch.ones(3, 1)):
        assert routine(torch.tensor([[0.5]]), torch.arange(3.0)[:, None]).tolist() == [[2]]


def test_solve_reaches_a_sliced_sparse_matrix():
    values, b = (2 + torch.rand(5).double()).requires_grad_(), randn(3)
    matrix = Vij(torch.sparse_coo_tensor(torch.arange(5).expand(2, 5), values))
    found, expected = matrix[:3, :3].solve(b, alpha=0, eps=1e-12), b / values[:3]
    assert_close(*(torch.autograd.grad(result.sum(), values) for result in (found, expected)))
