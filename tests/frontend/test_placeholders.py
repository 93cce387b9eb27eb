"""Formulas over the arguments of a later call."""

import pickle

import numpy as np
import pytest
import torch

import portalazy.numpy
from portalazy.torch import Genred, LazyTensor, Pm, Vi, Vj


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_a_routine_computes_in_the_type_of_its_arguments(dtype, tolerance):
    routine = (0.1 * LazyTensor((0, 2, 0)).sqdist(Vj(1, 2)).sinc() * Pm(2, 1)).sum(dim=1)
    x, y, p = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((3, 5, 2), (7, 2), (1,)))
    expected = (0.1 * (x[..., None, :] - y).square().sum(-1).sinc() * p).sum(-1, True)
    found = routine(x, y, p)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), (x, y, p)) for result in (found, expected)))


def test_placeholders_beside_arrays_as_weights_and_transposed():
    x, y, w = np.random.default_rng(0).random((3, 6, 2))
    lib = portalazy.numpy
    scores = (lib.Vi(x[:4].astype(np.float32)) | lib.Vj(0, 2)).t()
    routine = scores.sumsoftmaxweight(lib.Vi(1, 2), dim=0)
    weights = np.exp(x[:4].astype(np.float32) @ y.T)
    np.testing.assert_allclose(routine(y, w), weights @ w / weights.sum(1, keepdims=True), rtol=1e-13)


def test_declared_batch_axes_and_options_at_either_time():
    x_i, y_j = Vi(0, 2), Vj(1, 2)
    x_i.batchdims = y_j.batchdims = (8,)
    routine = (x_i | y_j).argKmin(2, dim=2, backend="CPU")
    x, y, out = torch.randn(3, 5, 2), torch.randn(3, 7, 2), torch.empty(3, 5, 2, dtype=torch.int64)
    assert routine(x, y, out=out) is out
    assert torch.equal(out, (x @ y.mT).argsort(-1)[..., :2])
    assert torch.equal(routine(x[0], y[0]), out[0])


def test_derivatives_and_pickles():
    kernel, spent = Vi(0, 2).sqdist(Vj(1, 2)), Pm(2, 2)
    routine = (kernel.grad(Vi(0, 2), 1) + (Vi(0, 2) * spent).trace_operator(spent)).sum(dim=1)
    x, y = torch.randn(5, 2).double(), torch.randn(7, 2).double()
    expected = (2 * (x[:, None] - y) + x.sum(1)[:, None, None]).sum(1)
    torch.testing.assert_close(pickle.loads(pickle.dumps(routine))(x, y), expected)


def test_a_condition_on_placeholders_masks_each_call():
    scores = Vi(0, 2) | Vj(1, 2)
    x, y, bound = torch.randn(5, 2), torch.randn(7, 2), torch.tensor([0.3])
    expected = (x @ y.T * (x @ y.T < bound)).sum(1, True)
    torch.testing.assert_close(scores.masked(scores < Pm(2, 1)).sum(dim=1)(x, y, bound), expected)


def test_products_from_the_left_and_means():
    scores = Vi(0, 2) | Vj(1, 2)
    x, y, a, out = torch.randn(5, 2), torch.randn(7, 2), torch.randn(3, 5), torch.empty(3, 7)
    assert (a @ scores)(x, y, out=out) is out
    torch.testing.assert_close(out, a @ x @ y.T)
    torch.testing.assert_close((a[0] @ scores)(x, y), out[0])
    torch.testing.assert_close(torch.mean(scores, dim=1)(x, y), (x @ y.T).mean(1, True))
    with pytest.raises(ValueError, match=r"not \(3, 5\) and \(7, 5\)"):
        (a @ scores)(y, x)
    for early in (lambda: torch.max(scores, 1), lambda: torch.mean(scores, 1, keepdim=True)):
        with pytest.raises((TypeError, AttributeError), match="no result until it is called"):
            early()


def test_integer_arguments_are_compared_and_subtracted_before_they_become_floats():
    a, b = torch.tensor([[1], [2]]) + 2**40, torch.tensor([[0], [1], [4]]) + 2**40
    s, t = Vi(0, 1), Vj(1, 1)
    expected = (100 * (a == b.T) + 10 * (a > b.T) + (a - b.T)).sum(1, True).float()
    assert torch.equal((100 * (s == t) + 10 * (s > t) + (s - t)).sum(dim=1)(a, b), expected)
    string = Genred("100 * (s == t) + 10 * (s > t) + (s - t)", ["s = Vi(1)", "t = Vj(1)"], axis=1)
    assert torch.equal(string(a, b), expected)


def test_an_argument_that_drops_out_still_sets_its_size():
    x_i, y_j, (x, y) = Vi(0, 2), Vj(1, 2), torch.randn(2, 5, 2).double()
    torch.testing.assert_close((x_i * y_j).grad(x_i, 1).t().sum(dim=1)(x, y), 5 * y)
    torch.testing.assert_close((x_i * y_j * 1j).grad(x_i, 1).t().sum(dim=1)(x[:3], y), 3j * y)
    torch.testing.assert_close((x_i * x_i.t()).grad(x_i, 1).sum(dim=1)(x), x.sum(0).expand(5, 2))
    with pytest.raises(ValueError, match="Argument 0 has dropped out"):
        (1j * x_i + y_j).real.t().sum(dim=1)(x, y)


def test_a_complex_placeholder_takes_pairs():
    z, w = torch.randn(5, 2, dtype=torch.complex64), torch.randn(7, 2, dtype=torch.complex64)
    routine = (LazyTensor((0, 4, 0), is_complex=True) * Vj(w)).sum(dim=1)
    torch.testing.assert_close(routine(torch.view_as_real(z).flatten(1)), z * w.sum(0))


def test_a_product_with_placeholders_waits_too():
    x, y, b = torch.randn(5, 2), torch.randn(7, 2), torch.randn(7)
    torch.testing.assert_close(((Vi(0, 2) | Vj(1, 2)) @ b)(x, y), x @ y.T @ b)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: Vi(-1, 2), ValueError, "a position from 0"),
        (lambda: Vi(torch.ones(3, 2), 2), ValueError, "a position from 0"),
        (lambda: Vi(0, 2).sum(dim=3), ValueError, "needs dim=0"),
        (lambda: Vi(0, 2).dense(), TypeError, "has no values yet"),
        (lambda: Vi(0, 2).explain(), TypeError, "has no values yet"),
        (lambda: Vi(1, 2).sum(dim=0)(torch.ones(3, 2)), TypeError, "takes 2 arrays, not 1"),
        (lambda: Vi(0, 2).sum(dim=0)(torch.ones(3, 1)), ValueError, "declared as rows"),
        (lambda: (Vi(0, 1) + Vi(torch.ones(4, 1))).sum(dim=0)(torch.ones(3, 1)), ValueError, "Cannot combine 4 rows"),
        (lambda: setattr(Vi(torch.ones(4, 1)), "batchdims", (2,)), AttributeError, "comes from the arrays"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_a_routine_that_is_called_again_reads_its_new_arguments_and_checks_them():
    routine = (Vi(0, 2).sqdist(Vj(1, 2)) * Pm(2, 1)).sum(dim=1)
    for rows, dtype in ((5, torch.float32), (5, torch.float32), (5, torch.float64), (6, torch.float32)):
        x, y, p = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((rows, 2), (7, 2), (1,)))
        found, expected = routine(x, y, p), ((x[:, None] - y).square().sum(-1) * p).sum(-1, True)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), (x, y, p)) for result in (found, expected)))
    with pytest.raises(ValueError, match="Argument 1 is declared as columns"):
        routine(x, torch.randn(7, 3), p)
