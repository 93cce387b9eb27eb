"""Calls that are cut, to fit a device or for several, give what dense torch does. tools/cut_conformance.py has more."""

import math

import numpy as np
import pytest
import torch
from small_devices import SmallDevice

import portalazy
from portalazy import masks
from portalazy._runtime.devices import automatic
from portalazy.numpy import Pm as NumpyPm
from portalazy.numpy import Vi as NumpyVi
from portalazy.numpy import Vj as NumpyVj
from portalazy.torch import LazyTensor, Pm, Vi, Vij, Vj


def points(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def lazy_distances(x, y):
    return Vi(x).sqdist(Vj(y))


def distances(x, y):
    return (x[..., :, None, :] - y[..., None, :, :]).square().sum(-1)


def derivatives(result, inputs, order):
    """The result, and then each order's gradients of a weighted sum of squares of the one before."""
    found = last = [result]
    for level in range(order):
        loss = sum(
            (each.nan_to_num(0, 0, 0).flatten().square() * torch.arange(each.numel()).cos()).sum() for each in last
        )
        last = torch.autograd.grad(loss, inputs, create_graph=level + 1 < order)
        found = [*found, *last]
    return found


class Arrangement:
    """`check` runs a function on devices whose largest allocation is so many bytes, and compares it with torch."""

    def __init__(self, kind):
        self._kind = kind

    def check(self, largest, lazy, dense, inputs=(), order=0):
        small = SmallDevice("small", largest, 16 * largest)
        members = {small: 1} if self._kind == "chunked" else {SmallDevice("a"): 2, SmallDevice("b"): 1, small: 4}
        with portalazy.use(members):
            result = lazy()
        # Outside the block: gradients run where their call did.
        found, expected = derivatives(result, inputs, order), derivatives(dense(), inputs, order)
        for ours, theirs in zip(found, expected, strict=True):
            scale = float(theirs.detach().double().nan_to_num(0, 0, 0).abs().max())
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12 * scale, equal_nan=True)
        assert all(member.calls for member in members) and not small.refusals
        assert self._kind == "shared" or len(small.calls) > 2 * (order + 1)


@pytest.fixture(params=["chunked", "shared"])
def cut(request):
    return Arrangement(request.param)


@pytest.mark.parametrize("batches", [((), ()), ((70, 1), (3,))], ids=["points", "batches"])
def test_sums_and_their_second_derivatives(cut, batches):
    sizes = (150, 131) if batches == ((), ()) else (5, 7)
    x, y, scale = points(*batches[0], sizes[0], 2), points(*batches[1], sizes[1], 2), points(1)
    cut.check(
        1024,
        lambda: (lazy_distances(x, y) * Pm(scale)).sum(dim=len(batches[0]) + 1),
        lambda: (distances(x, y) * scale).sum(-1, keepdim=True),
        (x, y, scale),
        order=2 if batches == ((), ()) else 1,
    )


def test_logsumexp_over_i_of_one_array_as_rows_and_columns(cut):
    x = points(150, 2)
    x_i = Vi(x)
    cut.check(
        1024,
        lambda: (30 * x_i.sqdist(x_i.t())).logsumexp(dim=0),
        lambda: (30 * distances(x, x)).logsumexp(0)[:, None],
        (x,),
        order=1,
    )


def test_softmax_where_whole_chunks_are_minus_infinity(cut):
    x, y, v = points(20, 1), points(400, 1), points(400, 2)
    bias = torch.where(torch.arange(400) < 300, -math.inf, 500.0).double()[:, None]
    cut.check(
        1024,
        lambda: (Vi(x) * Vj(y) + Vj(bias)).sumsoftmaxweight(Vj(v), dim=1),
        lambda: (x * y.T + bias.T).softmax(1) @ v,
        (x, v),
        order=1,
    )


def test_indices_are_global_and_ties_go_to_the_lowest(cut):
    x, y = torch.randint(4, (9, 8)).double(), torch.randint(2, (200, 8)).double()
    y[[3, 150]] = math.nan
    # K is more than a chunk has columns.
    cut.check(
        512,
        lambda: lazy_distances(x, y).argKmin(12, dim=1),
        lambda: distances(x, y).argsort(dim=1, stable=True)[:, :12],
    )


@pytest.mark.parametrize("dim", [0, 1])
def test_stored_pair_values(cut, dim):
    w, y = points(60, 45), points(45, 1)
    cut.check(2048, lambda: (Vij(w) * Vj(y)).sum(dim=dim), lambda: (w * y.T).sum(dim)[:, None], (w, y), order=2 * dim)


def test_the_gradient_of_a_minimum_of_stored_values(cut):
    w = points(40, 70)
    cut.check(2048, lambda: Vij(w).min(dim=1), lambda: w.amin(1, keepdim=True), (w,), order=1)


def test_a_dense_matrix_larger_than_the_device(cut):
    x, y = points(40, 1), points(30, 1)
    cut.check(2048, lambda: (Vi(x) * Vj(y)).dense(), lambda: x * y.T)


def random_graph(rows, columns, density):
    keep = torch.rand(rows, columns) < density
    keep[: rows // 3] = False
    indices = keep.nonzero().T
    values = points(indices.shape[1])
    return indices, values, lambda: torch.zeros(rows, columns, dtype=torch.float64).index_put((*indices,), values)


def test_two_sparse_matrices_of_which_one_is_walked_and_one_searched(cut):
    (first, a, dense_a), (second, b, dense_b) = random_graph(300, 200, 0.2), random_graph(300, 200, 0.3)
    x = points(300, 1)
    cut.check(
        16384,
        lambda: (Vij(a, indices=first, shape=(300, 200)) * Vij(b, indices=second, shape=(300, 200)) * Vi(x)).sum(dim=0),
        lambda: (dense_a() * dense_b() * x).sum(0)[:, None],
        (a, b, x),
        order=1,
    )


def test_a_pattern_for_each_batch_entry_with_rows_that_keep_nothing(cut):
    x, y = points(2, 300, 4).detach().round(), points(260, 4).detach().round()
    offsets = torch.arange(260) - torch.arange(300)[:, None]
    keep = torch.stack([offsets.abs() <= 9, offsets <= 0])

    def dense():
        found = distances(x, y).where(keep, math.inf).argmin(-1)
        return found.where(keep.any(-1), -1)[..., None]

    pattern = masks.stack([masks.band(9), masks.causal()])
    cut.check(4096, lambda: lazy_distances(x, y).masked(pattern).argmin(dim=2), dense)


def test_a_band_skips_the_chunks_that_it_does_not_touch():
    x, small = np.arange(4000.0)[:, None], SmallDevice(largest=8192)
    with portalazy.use(small):
        found = (NumpyVi(x) * NumpyVj(x)).masked(masks.band(1)).sum(dim=1)
    np.testing.assert_array_equal(found.ravel(), x.ravel() * np.convolve(x.ravel(), np.ones(3), "same"))
    rows, columns = np.array([[shape[0] for shape in shapes[-2:]] for shapes in small.calls]).T
    assert len(rows) > 4 and rows @ columns < 4000**2 / 2


def test_a_table_larger_than_the_device_gives_each_chunk_its_lines(cut):
    table, i, j = points(70, 80), torch.randint(-70, 70, (50, 1)), torch.randint(80, (40, 1))
    cut.check(
        4096, lambda: table[Vi(i), Vj(j)].sum(dim=1), lambda: table[i, j.T].sum(1, keepdim=True), (table,), order=1
    )


def test_a_table_that_pairs_index_goes_through_in_windows(cut):
    table, i, j = points(2000), torch.randint(1000, (30, 1)), torch.randint(1000, (20, 1))
    cut.check(
        4096, lambda: table[Vi(i) + Vj(j)].sum(dim=1), lambda: table[i + j.T].sum(1, keepdim=True), (table,), order=1
    )


def test_a_mask_still_guards_the_indices_of_a_table_in_windows():
    table, i, j = torch.randint(5, (2000,)).double(), torch.randint(60, (30, 1)), torch.randint(60, (20, 1))
    index, small = Vi(i) * Vj(j), SmallDevice(largest=4096)
    with portalazy.use(small):
        found = table[index].masked(index < 2000).argmax(dim=1)
    expected = table[(i * j.T).clamp(max=1999)].where(i * j.T < 2000, -1).argmax(1, keepdim=True)
    assert (i * j.T).max() >= 2000 and len(small.calls) == 4 and torch.equal(found, expected)


def test_bad_indices_are_reported_from_any_chunk():
    table, i, j = points(70, 80).detach(), torch.randint(70, (50, 1)), torch.randint(80, (40, 1))
    i[-1] = 70
    for choice in (SmallDevice(largest=8192), {SmallDevice("a"): 1, SmallDevice("b"): 1}):
        with portalazy.use(choice), pytest.raises(IndexError, match="Index 70 is out of range for an axis of size 70"):
            table[Vi(i), Vj(j)].sum(dim=1)


def test_a_network_and_the_gradients_of_its_weights(cut):
    layers = torch.nn.Linear(2, 3), torch.nn.ReLU(), torch.nn.Linear(3, 1)
    network, x, y = torch.nn.Sequential(*layers).double(), points(150, 2).detach(), points(90, 2).detach()
    cut.check(
        1024,
        lambda: network(Vi(x) - Vj(y)).sum(dim=1),
        lambda: network(x[:, None] - y).sum(1),
        list(network.parameters()),
        order=1,
    )


def test_forward_mode_under_vmap(cut):
    x, y, directions = points(150, 1).detach(), points(140, 1).detach(), points(2, 150, 1).detach()

    def rates(function):
        return torch.func.vmap(lambda direction: torch.func.jvp(function, (x,), (direction,))[1])(directions)

    cut.check(
        1024,
        lambda: rates(lambda x: (Vi(x) * Vj(y)).sum(dim=1)),
        lambda: rates(lambda x: (x * y.T).sum(1, keepdim=True)),
    )


def products(x, y):
    return (NumpyVi(x) * NumpyVj(y)).sum(dim=1)


X, Y = np.arange(3000.0)[:, None], np.arange(2000.0)[:, None]


def test_the_whole_memory_limits_a_call_whose_arrays_each_fit():
    small = SmallDevice(largest=2**15, memory=2**15)
    with portalazy.use(small):
        np.testing.assert_array_equal(products(X, Y), X * Y.sum())
        plan = (NumpyVi(X) * NumpyVj(Y)).explain()
    assert len(small.calls) > 1 and not small.refusals
    assert f"chunks   {len(small.calls)} of about" in str(plan) and plan.device == "small"


def test_a_call_that_fits_is_not_cut():
    small = SmallDevice(largest=X.nbytes, memory=8 * X.nbytes)
    with portalazy.use(small):
        products(X, Y)
    assert small.calls == [[X.shape, Y.shape]]


def test_memory_that_others_hold_is_found_out_by_trying():
    busy = SmallDevice(memory=2**20, free=10_000)
    with portalazy.use(busy):
        np.testing.assert_array_equal(products(X, Y), X * Y.sum())
    assert busy.refusals
    with portalazy.use(SmallDevice(memory=2**20, free=8)), pytest.raises(MemoryError, match=r"needs 64\.0 kB"):
        products(X, Y)


def test_no_pairs_need_no_room():
    with portalazy.use(SmallDevice(largest=1024)):
        assert products(X[:0], Y).shape == (0, 1)
        np.testing.assert_array_equal(products(X, Y[:0]), 0 * X)


def test_what_cannot_be_cut_says_how_much_it_needs():
    table = torch.zeros(10**5)
    with portalazy.use(SmallDevice(largest=1000)):
        with pytest.raises(MemoryError, match=r"fit small\. One pair.* largest array 1\.6 kB.* 1\.0 kB in one.*'cpu'"):
            (NumpyVi(X) * NumpyVj(Y) * NumpyPm(np.ones(200))).sum(-1).sum(dim=1)
        with pytest.raises(MemoryError, match=r"tables in 256 parts.* largest array 1\.6 kB"):
            LazyTensor(table)[Vi(torch.arange(9)[:, None]) + Vj(torch.arange(9)[:, None])].sum(dim=1)


def test_a_gpu_that_is_too_small_is_chosen_if_its_chunks_repay_their_copies(monkeypatch):
    gpu = SmallDevice(largest=8192)
    monkeypatch.setattr(automatic, "_gpus", lambda float64: iter([gpu]))
    monkeypatch.setattr(automatic, "SMALL_WORK", 0)
    # Whole, the call copies 64 kB, and in chunks over 150 kB.
    for most_bytes, is_chosen in ((100_000, False), (10**6, True)):
        monkeypatch.setattr(automatic, "repays_the_copy", lambda work, size, most=most_bytes: size < most)
        plan = (NumpyVi(X) * NumpyVj(Y)).explain()
        assert plan.device == ("small" if is_chosen else "cpu")
        assert ("moved    to cpu, since chunks that fit small would take longer" in str(plan)) != is_chosen
        np.testing.assert_array_equal(products(X, Y), X * Y.sum())
        assert bool(gpu.calls) == is_chosen
    gpu.calls.clear()
    wide = (NumpyVi(X[:9]) * NumpyVj(Y[:9]) * NumpyPm(np.ones(2000))).sum(-1).sum(dim=1)
    np.testing.assert_array_equal(wide, 2000 * X[:9] * Y[:9].sum())
    assert not gpu.calls
