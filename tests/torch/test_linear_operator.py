"""`as_linear_operator`: what the library linear_operator computes from a lazy matrix."""

import copy
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import portalazy
import portalazy.numpy
from portalazy import masks
from portalazy.torch import Vi, Vij, Vj, as_linear_operator

linear_operator = pytest.importorskip("linear_operator")
settings = linear_operator.settings


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def kernels(x, y):
    """A Gaussian kernel matrix, lazy and dense."""
    return (-Vi(x).sqdist(Vj(y))).exp(), (-(x[..., None, :] - y[..., None, :, :]).square().sum(-1)).exp()


def test_the_stochastic_log_determinant_and_its_gradient_match_those_of_the_dense_matrix():
    """Both take the same random probes, the same pivots and the same steps."""
    inputs = x, length, noise = [each.requires_grad_() for each in (rand(60, 2), rand(), rand(60) + 0.1)]
    b, results = rand(60, 1), []
    lazy, dense = kernels(x / (length + 0.3), x / (length + 0.3))
    for operator in (as_linear_operator(lazy), linear_operator.to_linear_operator(dense)):
        torch.manual_seed(0)
        with settings.max_cholesky_size(0), settings.min_preconditioning_size(0), settings.cg_tolerance(1e-6):
            fit, logdet = operator.add_diagonal(noise).inv_quad_logdet(b, logdet=True)
            results.append((fit, logdet, *torch.autograd.grad(fit + logdet, inputs, retain_graph=True)))
    assert_close(*results, rtol=1e-4, atol=1e-4)
    assert_close(results[0][1], torch.logdet(dense + noise.diag()), rtol=0.02, atol=0)


def test_lanczos_and_sampling():
    x = 2 * rand(40, 2)
    lazy, dense = kernels(x, x)
    operator, dense = as_linear_operator(lazy).add_jitter(0.1), dense + 0.1 * torch.eye(40)
    with settings.max_cholesky_size(0):
        values = operator.diagonalization("lanczos")[0]
        samples = operator.zero_mean_mvn_samples(20_000)
    assert_close(values.max(), torch.linalg.eigvalsh(dense).max(), rtol=1e-4, atol=0)
    assert_close(samples.T.cov(), dense, rtol=0, atol=0.1)


@pytest.mark.parametrize("kind", ["formula", "operator"])
def test_batches_and_indexing(kind):
    x, y, side = rand(2, 3, 5, 2), rand(3, 4, 2), rand(5, 2)
    lazy, dense = kernels(x, y)
    if kind == "operator":
        lazy, dense = portalazy.block([[lazy, side]]), torch.cat([dense, side.expand(2, 3, 5, 2)], -1)
    operator, some = as_linear_operator(lazy), torch.tensor([1, 0, -1])
    for change in (
        lambda K: K.mT,
        lambda K: K[1, :, 1:4, some],
        lambda K: K[some, 0],
        lambda K: K[some, 2, some, some],
        lambda K: K[..., 2, :],
        lambda K: K.unsqueeze(1).permute(2, 0, 1, 3, 4),
        lambda K: K.unsqueeze(0).expand(4, *K.shape),
        lambda K: K[..., :4, :4].diagonal(dim1=-2, dim2=-1),
        lambda K: copy.deepcopy(K.detach().clone().to(torch.float64)),
    ):
        assert_close(linear_operator.to_dense(change(operator)), change(dense))


def test_scattered_entries_need_no_large_submatrix(monkeypatch):
    monkeypatch.setattr("portalazy.torch._linear_operator._PAIRS_AT_ONCE", 4)
    x, (rows, columns) = rand(30, 2), torch.randint(30, (2, 21))
    lazy, dense = kernels(x, x)
    assert_close(as_linear_operator(lazy)[rows, columns], dense[rows, columns])


def test_masks_and_stored_values_are_differentiated_as_they_were_wrapped():
    inputs = x, stored = rand(6, 2).requires_grad_(), rand(6, 6).requires_grad_()
    (lazy, dense), labels, v = kernels(x, x), torch.arange(6) // 3, rand(6, 1)
    operator = as_linear_operator((lazy * Vij(stored)).masked(masks.segments(labels)))
    found, expected = operator @ v, (dense * stored * (labels[:, None] == labels)) @ v
    labels.zero_()
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (found, expected)))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda K: as_linear_operator(K.dense()), TypeError, "takes a lazy matrix"),
        (lambda K: as_linear_operator(portalazy.numpy.Vij(np.eye(2))), TypeError, "of portalazy.torch"),
        (lambda K: as_linear_operator(K.concat(K)), ValueError, "one number for each pair"),
        (lambda K: as_linear_operator(K * Vj(0, 1)), TypeError, "no placeholder"),
        (lambda K: as_linear_operator(1j * K), TypeError, "not of complex128"),
        (lambda K: as_linear_operator(K).float(), TypeError, "cannot change their shape, dtype or device"),
        (lambda K: as_linear_operator(K).to(torch.float32), TypeError, "cannot change their shape, dtype or device"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(kernels(rand(5, 2), rand(5, 2))[0])


def test_without_the_library_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "linear_operator", None)
    monkeypatch.delitem(sys.modules, "portalazy.torch._linear_operator", raising=False)
    with pytest.raises(ModuleNotFoundError) as caught:
        as_linear_operator(Vi(rand(2, 1)))
    assert "portalazy[linalg]" in caught.value.__notes__[0]
