"""Shapes, types and array handling. The conformance suite checks the operations' values."""

import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import portalazy.numpy
from portalazy.torch import LazyTensor, Pm, Vi, Vj

torch.manual_seed(0)
x, y = torch.randn(4, 3), torch.randn(5, 3)
X, Y = Vi(x), Vj(y)


def squared(x, y):
    return ((x[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1)


def test_shapes():
    D = X.sqdist(Y)
    assert (X.shape, Y.shape, D.shape, D._shape, D.t().shape) == ((4, 1, 3), (1, 5, 3), (4, 5), (4, 5, 1), (5, 4))
    assert (X.ndim, X.dim(), X.ni, X.nj, X.axis, Y.axis, Pm(2.0).axis, D.axis) == (3, 3, 4, None, 0, 1, 2, None)
    batched = LazyTensor(torch.ones(2, 1, 4, 1, 3)) * Vj(torch.ones(7, 5, 1))
    assert (batched.shape, batched.batchdims, batched.nbatchdims, D.batchdims) == ((2, 7, 4, 5, 3), (2, 7), 2, None)
    assert batched.Kmin(2, dim=2).shape == (2, 7, 5, 2, 3)
    assert D.argKmin(2, dim=1).shape == (4, 2)


@pytest.mark.parametrize("key", [1, -1, slice(1, None), slice(None, None, 2), (..., 0), (slice(None), slice(None), 2)])
def test_indexing(key):
    last = key[-1] if isinstance(key, tuple) else key
    assert_close((X - Y)[key].dense(), (x[:, None] - y)[..., last].squeeze(-1))


@pytest.mark.parametrize("shape", [(5,), (5, 1), (5, 0), (2, 5, 3)])
def test_matrix_product(shape):
    b = torch.randn(shape)
    assert_close(X.sqdist(Y) @ b, squared(x, y) @ b)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_product_from_the_left(shape):
    a = torch.randn(shape)
    assert_close(a @ X.sqdist(Y), a @ squared(x, y))


@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_product_on_the_vector_axis(shape):
    weights = torch.randn(shape)
    assert_close(((X - Y) @ weights).dense(), (x[:, None] - y) @ weights)


OPERANDS = {
    "bool": torch.tensor([True]),
    "int32": torch.tensor([3], dtype=torch.int32),
    "float32": torch.tensor([0.5]),
    "float64": torch.tensor([0.5], dtype=torch.float64),
    "0-d float64": torch.tensor(0.5, dtype=torch.float64),
    "float": 0.5,
    "int": 2,
}


@pytest.mark.parametrize("left", list(OPERANDS)[:5])
@pytest.mark.parametrize("right", OPERANDS)
def test_promotion_is_torchs(left, right):
    a, b = OPERANDS[left], OPERANDS[right]
    product = (a * b).dtype
    assert (Pm(a) * b).dtype == (str(product)[6:] if product.is_floating_point else "int64")
    assert (b / Pm(a)).dtype == str((torch.as_tensor(b) / a).dtype)[6:]


def test_a_0d_tensor_is_firm_once_it_has_met_an_array():
    assert (Vi(x.long()) * torch.tensor(1.3, dtype=torch.float64) + X).dtype == "float64"


def test_copies():
    points = x.clone()
    lazy = Vi(points) * 2.0
    shallow, deep = copy.copy(lazy), copy.deepcopy(lazy)
    points += 1
    assert_close((shallow - deep).sum(dim=1), torch.full((4, 3), 2.0))


def test_numbers_keep_double_precision_beside_float64():
    points = Vi(torch.ones(1, 1, dtype=torch.float64))
    assert (points * (Pm(0.1) / 3)).sum(dim=1).item() == pytest.approx(0.1 / 3, rel=1e-15, abs=0)
    assert ((points > 0) * 0.1 * points).sum(dim=1).item() == 0.1
    assert points.ifelse(0.1, 0.2).sum(dim=1).item() == 0.1


def test_numbers_out_of_range():
    assert (X[0].abs() * 1e300).min(dim=0).item() == float("inf")
    assert_close((Vi(x.double()) * 10**30).sum(dim=1), x.double() * 1e30)


def test_torchs_default_dtype_decides_for_integers():
    torch.set_default_dtype(torch.float64)
    try:
        assert (Vi(torch.ones(1, 1, dtype=torch.int64)) / 3).sum(dim=1).item() == 1 / 3
        odd = Vi(torch.tensor([[2**24 + 1]]))
        assert (odd > 2**24 + 0.5).sum(dim=1).item() == 1
        assert (odd / 1).long().sum(dim=1).item() == 2**24 + 1
        assert ((odd * 0.1 + Y).dtype, (odd * Y + 0.1).dtype) == ("float64", "float32")
    finally:
        torch.set_default_dtype(torch.float32)


def test_one_array_as_rows_and_columns():
    points = x.clone().requires_grad_()
    first = Vi(points)
    found = (first * first.t().exp()).sum(dim=1)
    expected = (points[:, None] * points.exp()).sum(1)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(result.square().sum(), points) for result in (found, expected)))


def test_awkward_numpy_arrays():
    base = np.arange(24.0).reshape(4, 6)
    unaligned = np.frombuffer(b"\0" + base.tobytes(), offset=1).reshape(4, 6)
    for array in (base[::-1, ::2], np.asfortranarray(base), base.astype(">f8"), unaligned, base.view(np.matrix)):
        found = (np.float32(2) * portalazy.numpy.Vj(array)).sum(dim=1)
        assert type(found) is np.ndarray
        np.testing.assert_array_equal(found, 2 * np.asarray(array).sum(0, keepdims=True))


def test_reshaping_an_array_later_does_not_reach_the_kernel():
    points = x.clone()
    lazy = Vi(points)
    points.t_()
    assert_close(lazy.sum(dim=1), x)
    points.data = torch.ones(1, 1, dtype=torch.int8)
    with pytest.raises(RuntimeError, match="Build the formula again"):
        lazy.sum(dim=1)


def test_expanded_batches_are_not_copied(spy):
    many = torch.randn(6, 4, 3)
    assert_close(Vi(many).sqdist(Vj(y.expand(6, 5, 3))).sum(dim=2), squared(many, y).sum(2, keepdim=True))
    assert spy.read == [(6, 4, 3), (1, 5, 3)]


def test_explain_compiles_nothing(spy):
    explained = X.sqdist(Y).explain("Kmin", dim=0, K=2)
    assert explained.device == "cpu"
    assert "Kmin over i: 5 rows of 4 columns" in str(explained)
    assert "private memory" in str(explained)
    assert not spy.sources
    X.sqdist(Y).Kmin(2, dim=0)
    assert [source.text for source in spy.sources] == [explained.source]


def test_augmented_assignment_rebinds_the_name_and_writes_no_array():
    x, y = torch.rand(4, 1) + 1, torch.rand(5, 1) + 1
    before = x.clone()

    def steps(a, b):
        a += b
        a -= 0.5
        a *= b
        a /= 2
        a **= 2
        whole = 7 * b
        whole //= 2
        a %= 64
        return a + whole + 9 // b + y[0] // b

    x_i = Vi(x)
    torch.testing.assert_close(steps(x_i, Vj(y)).dense(), steps(x.repeat(1, 5), y.T))
    assert torch.equal(x, before) and x_i.shape == (4, 1)
    with pytest.raises(ZeroDivisionError):
        Vi(x.long()) // 0
