"""PyKeOps's keyword options, its other spellings of the reductions, and SciPy's solvers."""

import numpy as np
import pytest
import torch
from scipy.sparse.linalg import aslinearoperator, cg, eigsh

import portalazy
import portalazy.numpy
from portalazy._runtime.devices import automatic, discovery
from portalazy.torch import Vi, Vj


@pytest.fixture
def points():
    return torch.randn(7, 3, requires_grad=True), torch.randn(9, 3)


def test_options_that_change_nothing_are_taken(points):
    x, y = points
    hints = {"backend": "GPU_1D", "device_id": 0, "sum_scheme": "kahan_scheme", "dtype_acc": "float32", "ranges": None}
    hints |= {"enable_chunks": False, "rec_multVar_highdim": None, "use_fast_math": False}
    torch.testing.assert_close((Vi(x) | Vj(y)).sum(dim=1, **hints), (x @ y.T).sum(1, keepdim=True))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dim": 1, "bakend": "CPU"}, TypeError, "no option 'bakend'"),
        ({"dim": -1, "bakend": "CPU"}, TypeError, "no option 'bakend'"),
        ({"dim": -1, "out": torch.ones(1)}, TypeError, "takes no out"),
        ({"dim": 1, "backend": "TPU"}, ValueError, "backend must be one of"),
        ({"dim": 1, "sum_scheme": "pairwise"}, ValueError, "sum_scheme must be one of"),
        ({"dim": 1, "device_id": "0"}, TypeError, "device_id must be an integer"),
        ({"dim": 1, "use_double_acc": True, "dtype_acc": "float32"}, ValueError, "give one"),
        ({"dim": 1, "out": torch.ones(8)}, ValueError, r"shape \(7, 1\)"),
        ({"dim": 1, "out": torch.ones(7, 1).double()}, ValueError, "float32"),
        ({"dim": 1, "out": np.ones((7, 1))}, TypeError, "must be a Tensor"),
    ],
)
def test_bad_options(points, options, error, message):
    with pytest.raises(error, match=message):
        (Vi(points[0]) | Vj(points[1])).sum(**options)


def test_one_buffer_takes_result_after_result_with_their_gradients(points):
    x, y = points
    out = torch.empty(7, 1)
    for _ in range(2):
        assert (Vi(x) | Vj(y)).sum(dim=1, out=out) is out
        torch.testing.assert_close(out, (x @ y.T).sum(1, keepdim=True))
        torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], y.sum(0).expand(7, 3))
    with torch.inference_mode():
        (Vi(2 * x) | Vj(y)).sum(dim=1, out=out)
    torch.testing.assert_close(out, 2 * (x @ y.T).sum(1, keepdim=True))


def test_out_for_pairs_and_products(points):
    x, y = points[0].detach(), points[1]
    lazy, dense, v = Vi(x) | Vj(y), x @ y.T, torch.randn(9)
    pair = torch.empty(7, 1), torch.empty(7, 1, dtype=torch.int64)
    lazy.min_argmin(dim=1, out=pair)
    torch.testing.assert_close(pair, tuple(dense.min(1, keepdim=True)))
    for out in torch.empty(7), torch.empty(7, 1):
        torch.testing.assert_close(lazy.__matmul__(v, out=out), dense @ v)
        torch.testing.assert_close(out.ravel(), dense @ v)


@pytest.mark.parametrize("options", [{"dtype_acc": "float64"}, {"use_double_acc": True}])
def test_a_float64_accumulator_survives_cancellation(options):
    terms = np.tile(np.float32([[1e8], [1], [-1e8]]), (50, 1))
    for total in Vj(torch.from_numpy(terms)).sum(1, **options).numpy(), portalazy.numpy.Vj(terms).sum(1, **options):
        assert (total.dtype, total.item()) == (np.float32, 50)


def test_backend_cpu_overrides_the_automatic_choice_but_not_a_named_device(points, monkeypatch, spy):
    lazy, asked = Vi(points[0]) | Vj(points[1]), []
    choose = automatic.choose
    monkeypatch.setattr(automatic, "choose", lambda named, *rest: asked.append(named) or choose(named, *rest))
    lazy.sum(dim=1, backend="CPU")
    assert asked[-1] is spy
    with portalazy.use(None):
        lazy.backend = "CPU"
        lazy.max(dim=0)
    assert asked[-1] is discovery.backend("cpu")


def test_other_spellings(points):
    x, y = points[0].detach(), points[1]
    lazy, dense = Vi(x) | Vj(y), x @ y.T
    for total in lazy.sum_reduction(1), lazy.reduction("Sum", axis=1), lazy.sum(1, call=False)(backend="CPU"):
        torch.testing.assert_close(total, dense.sum(1, keepdim=True))
    for nearest in lazy.argKmin_reduction(K=2, dim=1), lazy.reduction("ArgKMin", opt_arg=2, dim=1):
        assert torch.equal(nearest, dense.topk(2, largest=False).indices)
    with pytest.raises(ValueError, match="needs dim=0"):
        lazy.sum_reduction(-1)
    with pytest.raises(ValueError, match="Unknown reduction 'sum'"):
        lazy.reduction("sum", axis=1)
    with pytest.raises(TypeError, match="call=False"):
        lazy()


def test_scipy_takes_a_lazy_matrix():
    x, b = np.random.default_rng(0).normal(size=(2, 30, 2))
    lazy = (-portalazy.numpy.Vi(x).sqdist(portalazy.numpy.Vj(x))).exp()
    dense = np.exp(-((x[:, None] - x) ** 2).sum(-1))
    np.testing.assert_allclose(eigsh(lazy, k=3)[0], np.linalg.eigvalsh(dense)[-3:])
    ridge = aslinearoperator(lazy) + aslinearoperator(np.eye(30))
    np.testing.assert_allclose(cg(ridge, b[:, 0], rtol=1e-12)[0], np.linalg.solve(dense + np.eye(30), b[:, 0]))
    wide = aslinearoperator((-portalazy.numpy.Vi(x[:4]).sqdist(portalazy.numpy.Vj(x))).exp())
    np.testing.assert_allclose(wide @ b, dense[:4] @ b)
    np.testing.assert_allclose(wide.T @ b[:4], dense[:4].T @ b[:4])
