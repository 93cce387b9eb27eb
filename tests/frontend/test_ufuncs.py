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
    names = {*_OPERATIONS, "power", "positive"} - {"bitwise_and", "bitwise_or", "invert"}
    ufuncs = [getattr(np, name) for name in sorted(names) if hasattr(np, name)]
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
        (lambda: np.exp(H, where=False), "exp takes no where"),
        (lambda: operator.iadd(np.ones(3), H), "add takes no out"),
    ],
)
def test_mistakes_name_the_way_out(mistake, words):
    with pytest.raises(TypeError, match=words):
        mistake()
