"""NumPy's ufuncs on lazy tensors, against the same calls on dense arrays."""

import operator

import numpy as np
import pytest
import torch

import portalazy.torch
from portalazy.numpy import Vi, Vj
from portalazy.numpy._ufuncs import _OPERATIONS

VALUES = np.array([0, 0.3, -0.7, 1, -1, 2.5, -6.25, np.inf, -np.inf, np.nan])
X, Y = np.random.default_rng(0).random((5, 3)) + 0.5, np.random.default_rng(1).random((7, 3))
H, DENSE = Vi(X) + Vj(Y), X[:, None] + Y


def assert_same(lazy, dense, name=""):
    np.testing.assert_allclose(lazy, dense, rtol=1e-12, atol=0, err_msg=name)


def test_every_ufunc_on_numbers():
    names = {*_OPERATIONS, "power", "positive"}
    ufuncs = [getattr(np, name) for name in sorted(names) if isinstance(getattr(np, name, None), np.ufunc)]
    lazy, dense = (Vi(VALUES[:, None]), Vj(VALUES[:, None])), np.meshgrid(VALUES, VALUES, indexing="ij")
    found = H.cat([ufunc(*lazy[: ufunc.nin]) for ufunc in ufuncs]).dense()
    with np.errstate(all="ignore"):
        for number, ufunc in enumerate(ufuncs):
            assert_same(found[..., number], ufunc(*dense[: ufunc.nin]), ufunc.__name__)


def test_an_array_on_the_left_of_an_operator():
    a = np.array([0.5, 1.5, 2.0])
    operators = [getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "mod", "pow", "lt", "ge", "eq")]
    lazy = [*(apply(a, H) for apply in operators), a | H, (a > 1) & np.invert(H > 1)]
    dense = [*(apply(a, DENSE) for apply in operators), (DENSE @ a)[..., None], (a > 1) & ~(DENSE > 1)]
    assert_same(H.cat(lazy).dense(), np.concatenate(dense, -1))
    assert_same(X.T @ H[0], X.T @ DENSE[..., 0])
    assert_same(np.matmul(H, Y.T).sum(dim=1), (DENSE @ Y.T).sum(1))


def test_functions_that_are_not_ufuncs():
    def results(h, w):
        return [
            *(np.where(h > 1.5, h, 0), np.where(np.floor(h) - 1, 2.0, w), np.where(w > 1, h, -h), np.sinc(h)),
            *(np.clip(h, 1, 2), np.clip(h, None, w), np.clip(w, h, 2), np.cross(h, w), np.cross(w, h * h, axis=-1)),
            *(np.linalg.norm(h, order, axis=-1, keepdims=True) for order in (None, 1, 3, np.inf)),
            *(np.cumsum(h, axis=2), np.cumprod(h, -1)),
        ]

    w = np.array([0.5, 1.5, 2.0])
    dense = results(DENSE, np.broadcast_to(w, DENSE.shape))
    assert_same(H.cat(results(H, w)).dense(), np.concatenate(dense, -1))


@pytest.mark.parametrize("width", [17, 150])
def test_running_totals_of_long_vectors(width):
    x, y = (np.random.default_rng(seed).random((3, width)) + 0.1 for seed in (0, 1))
    h, dense = Vi(x) + Vj(y), x[:, None] + y
    found = H.cat([h.cumsum(), h.cumprod(), (h > 1).cumsum(), (h * 1j).cumsum().imag]).sum(axis=1)
    expected = [dense.cumsum(-1), dense.cumprod(-1), (dense > 1).cumsum(-1), dense.cumsum(-1)]
    assert_same(found, np.concatenate(expected, -1).sum(1))


@pytest.mark.parametrize(
    "mistake", [np.linalg.norm, np.cumsum, lambda h: np.linalg.norm(h, axis=1), lambda h: np.cumsum(h[0], axis=-1)]
)
def test_functions_of_a_vector_need_its_axis(mistake):
    with pytest.raises(ValueError, match="vector axis"):
        mistake(H)


def test_ufuncs_and_numpy_scalars_on_a_torch_formula():
    x = torch.tensor([[0.5], [3.0]], requires_grad=True)
    h = portalazy.torch.Vi(x)
    total = (np.float32(2) * np.exp(h) * (np.float64(1) < h)).sum(dim=1)
    assert total.dtype == torch.float32
    torch.testing.assert_close(torch.autograd.grad(total.sum(), x)[0], 2 * x.exp() * (x > 1))
    with pytest.raises(TypeError, match="cannot mix NumPy and torch"):
        np.ones(1) * h


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: np.cbrt(H), "cbrt is not supported.*power"),
        (lambda: np.add.reduce(H), r"add\.reduce.*K\.sum"),
        (lambda: np.exp(H, dtype=np.float32), "exp takes no dtype"),
        (lambda: np.clip(H, 0, 1, out=DENSE), "np.clip on a lazy tensor takes.*'out'"),
        (lambda: np.exp(H, where=False), "exp takes no where"),
        (lambda: operator.iadd(np.ones(3), H), "add takes no out"),
    ],
)
def test_mistakes_name_the_way_out(mistake, words):
    with pytest.raises(TypeError, match=words):
        mistake()
