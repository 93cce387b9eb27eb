"""Sums of products and matrices of blocks, and the indefinite and Hermitian systems that they make."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

import portalazy
import portalazy.numpy
from portalazy import masks
from portalazy.torch import Vi, Vij, Vj

pytestmark = pytest.mark.filterwarnings("error:solve")


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


def kernels(x, y):
    """A Gaussian kernel matrix, lazy and dense."""
    return (-Vi(x).sqdist(Vj(y))).exp(), (-(x[..., None, :] - y[..., None, :, :]).square().sum(-1)).exp()


def assert_acts_as(lazy, dense):
    v, u = rand(dense.shape[-1], 1), rand(1, dense.shape[-2])
    assert (lazy.shape, lazy.dtype) == (dense.shape, "float64")
    assert_close(lazy.dense(), dense)
    assert_close(lazy @ v[:, 0], dense @ v[:, 0])
    assert_close(u @ lazy, u @ dense)
    assert_close(lazy.sum(dim=dense.ndim - 2)[..., 0], dense.sum(-2))
    assert_close(lazy.diagonal()[..., 0], dense.diagonal(0, -2, -1))
    assert_close(lazy.T[..., [3, 1], 2:].dense(), dense.mT[..., [3, 1], 2:])
    assert_close(pickle.loads(pickle.dumps(lazy)) @ v, dense @ v)
    assert_close(copy.deepcopy(lazy) @ v, dense @ v)


def test_sums_of_products():
    x, y, lam, array = rand(9, 2), rand(2, 5, 2), torch.tensor(0.3).double(), rand(5, 5)
    (wide, dense_wide), (small, dense_small) = kernels(x, y), kernels(y, y)
    product, gram = wide.T @ wide, dense_wide.mT @ dense_wide
    assert_acts_as(product + lam * small, gram + lam * dense_small)
    v = rand(5, 1)
    for lazy, dense in (
        (small - lam * product, dense_small - lam * gram),
        (small + product - array, dense_small + gram - array),
        (array - (product - small) / 2, array - (gram - dense_small) / 2),
        (sum([product, product, -small]), 2 * gram - dense_small),
        (wide @ (product + small) @ small, dense_wide @ (gram + dense_small) @ dense_small),
    ):
        assert_close(lazy @ v, dense @ v)


def test_each_term_keeps_its_own_mask():
    x, v = rand(5, 2), rand(5, 1)
    lazy, dense = kernels(x, x)
    assert_close((lazy @ lazy + lazy.masked(masks.causal())) @ v, (dense @ dense + dense.tril()) @ v)


def test_blocks():
    x, y, side, ones = rand(2, 5, 2), rand(3, 2), rand(5, 4), torch.ones(1, 3).double()
    (across, dense_across), (own, dense_own) = kernels(x, y), kernels(y, y)
    lazy = portalazy.block([[across, side], [own @ own, None], [ones, None]])
    dense = torch.zeros(2, 9, 7).double()
    dense[:, :5, :3], dense[:, :5, 3:], dense[:, 5:8, :3], dense[:, 8, :3] = (
        dense_across,
        side,
        dense_own @ dense_own,
        1,
    )
    assert_acts_as(lazy, dense)
    v = rand(9, 1)
    assert_close(
        (2 * portalazy.block([[lazy @ lazy.T], [lazy.T]])) @ v, 2 * torch.cat([dense @ dense.mT, dense.mT], 1) @ v
    )


def test_nystrom_ridge_regression_and_its_derivatives():
    inputs = x, y, b, lam = [each.requires_grad_() for each in (rand(20, 2), rand(6, 2), rand(20, 1), rand().exp())]
    (wide, dense_wide), (small, dense_small) = kernels(x, y), kernels(y, y)
    found = (wide.T @ wide + lam * small).solve(wide.T @ b, alpha=0, eps=1e-13)
    expected = torch.linalg.solve(dense_wide.T @ dense_wide + lam * dense_small, dense_wide.T @ b)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each.sin().sum(), inputs) for each in (found, expected)))


def test_a_thin_plate_spline():
    """The plain method would take thousands of steps."""
    generator = np.random.default_rng(0)
    x = generator.random((400, 2))
    b, affine = np.r_[np.sin(4 * x).prod(1), np.zeros(3)], np.c_[np.ones(400), x]
    kernel = portalazy.numpy.Vi(x).sqdist(portalazy.numpy.Vj(x)).xlogx() / 2
    system = portalazy.block([[kernel, affine], [scipy.sparse.csr_array(affine.T), None]])
    found = system.solve(b, alpha=0, eps=1e-9, max_iter=400)
    dense = np.block([[kernel.dense(), affine], [affine.T, np.zeros((3, 3))]])
    assert np.linalg.norm(dense @ found - b) <= 1e-9 * np.linalg.norm(b)

    x[1], affine[1] = x[0], affine[0]  # One point now has two values.
    with pytest.raises(RuntimeError, match=r"after \d{1,3} iterations .* seems singular"):
        portalazy.block([[kernel, affine], [affine.T, None]]).solve(b, alpha=0)


def test_a_saddle_point_and_its_derivatives():
    """The first direction has no curvature at all."""
    inputs = x, side, g = [each.requires_grad_() for each in (rand(7, 2), rand(7, 2), rand(2, 1))]
    (lazy, dense), b = kernels(x, x), torch.cat([torch.zeros(7, 1), g])
    found = portalazy.block([[lazy, side], [side.T, None]]).solve(b, alpha=0, eps=1e-12)
    whole = torch.cat([torch.cat([dense, side], 1), torch.cat([side.T, torch.zeros(2, 2)], 1)])
    expected = torch.linalg.solve(whole, b)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each.sin().sum(), inputs, retain_graph=True) for each in (found, expected)))


def test_definite_and_indefinite_systems_in_one_batch():
    x, b, alpha = rand(30, 2), rand(3, 30, 2), torch.tensor([0.5, -0.7, -40]).double()[:, None, None]
    (lazy, dense), b[1, :, 0] = kernels(x, x), 0
    assert_close(lazy.solve(b, alpha=alpha, eps=1e-12), torch.linalg.solve(dense + alpha * torch.eye(30), b))


@pytest.mark.parametrize("alpha", [0.5, -0.7])
def test_a_hermitian_system_and_its_derivatives(alpha):
    inputs = x, b = rand(12, 1).requires_grad_(), torch.complex(rand(12, 1), rand(12, 1)).requires_grad_()
    gap, dense_gap = Vi(x) - Vj(x), x - x.T
    found = (1j * gap - gap**2).exp().solve(b, alpha=alpha, eps=1e-12)
    expected = torch.linalg.solve((1j * dense_gap - dense_gap**2).exp() + alpha * torch.eye(12).double(), b)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each.sin().imag.sum(), inputs) for each in (found, expected)))


def test_complex_systems_of_other_forms():
    x, b, matrix = rand(8, 2), torch.complex(rand(8), rand(8)), torch.complex(rand(8, 8), rand(8, 8))
    (lazy, dense), stored, one = kernels(x, x), Vij(matrix), torch.eye(8)
    assert_close(lazy.solve(b.conj(), alpha=1, eps=1e-12), torch.linalg.solve(dense + one + 0j, b.conj()))
    found = (stored.conj().T @ stored).solve(b.real, alpha=1, eps=1e-12)
    assert_close(found, torch.linalg.solve(matrix.mH @ matrix + one, b.real + 0j))
    with pytest.raises(RuntimeError, match="seems not to be Hermitian"):
        (stored.T @ stored).solve(b)
    with pytest.raises(TypeError, match="needs a scalar formula K"):
        (stored * Vj(0, 1)).solve(b, var=Vj(0, 1))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda K: K @ K + K[:3, :], ValueError, r"one shape .* not \(5, 5\) and \(3, 5\)"),
        (lambda K: K @ K + K.concat(K), ValueError, "scalar matrices"),
        (lambda K: K @ K + 1, TypeError, "give solve an alpha"),
        (lambda K: K @ K + np.ones((5, 5)), TypeError, "or a torch array"),
        (lambda K: K @ K + portalazy.numpy.Vij(np.ones((5, 5))), TypeError, "cannot mix"),
        (lambda K: (K @ K + K) @ rand(4), ValueError, "needs 5 rows in b"),
        (lambda K: portalazy.block([K, K]), TypeError, "list of rows"),
        (lambda K: portalazy.block([[rand(2, 2)]]), TypeError, r"write Vij\(A\)"),
        (lambda K: portalazy.block([[K, K], [K]]), ValueError, r"not \[2, 1\]"),
        (lambda K: portalazy.block([[K, rand(4, 2)]]), ValueError, r"row 0 must have one height.*\(5, 5\), \(4, 2\)"),
        (lambda K: portalazy.block([[K, None]]), ValueError, "column 1 is None"),
        (lambda K: portalazy.block([[K, rand(5)]]), TypeError, r"not the shape \(5,\)"),
        (lambda K: portalazy.block([[K, 0]]), TypeError, "not int"),
        (lambda K: portalazy.block([[K.concat(K)]]), ValueError, "one number for each pair"),
        (lambda K: portalazy.block([[K, K]]).solve(rand(5)), ValueError, "not 5 x 10 and 5"),
        (torch.logdet, TypeError, r"as_linear_operator\(K\).add_jitter\(alpha\).logdet\(\)"),
        (lambda K: torch.linalg.slogdet(K @ K), TypeError, r"as_linear_operator\(K\)"),
        (lambda K: torch.linalg.solve(K, rand(5)), TypeError, r"Write K.solve\(b"),
        (lambda K: torch.linalg.solve(K @ K + K, rand(5)), TypeError, r"Write K.solve\(b"),
        (torch.linalg.eigh, TypeError, "diagonalization.*eigsh"),
        (torch.linalg.cholesky, TypeError, "zero_mean_mvn_samples"),
    ],
)
def test_mistakes(mistake, error, message):
    x = rand(5, 2)
    with pytest.raises(error, match=message):
        mistake(kernels(x, x)[0])
