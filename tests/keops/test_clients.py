"""Unmodified libraries that are built on PyKeOps give, on this library, what their own dense code gives."""

import importlib

import numpy as np
import pytest
import torch

import portalazy
from portalazy._frontend.evaluation import reductions


def client(name):
    portalazy.install_as_pykeops()
    return importlib.import_module(name)


@pytest.fixture
def ran(monkeypatch):
    """A list of the reductions that have reached us, since these libraries fall back to dense code in silence."""
    names, reduce = [], reductions.reduce
    monkeypatch.setattr(
        reductions, "reduce", lambda library, name, *rest: names.append(name) or reduce(library, name, *rest)
    )
    return names


def clouds(*batch):
    x, y = (torch.rand(*batch, count, 2, dtype=torch.float64).requires_grad_() for count in (150, 170))
    return x, y


def loss_and_gradients(x, y, *arguments, **options):
    loss = client("geomloss").SamplesLoss(*arguments, **options)(x, y)
    return loss, *torch.autograd.grad(loss.sum(), (x, y))


@pytest.mark.parametrize(
    ("loss", "options", "batch"),
    [
        ("sinkhorn", {"p": 2}, ()),
        ("sinkhorn", {"p": 2, "reach": 0.5}, (2,)),
        ("gaussian", {}, (2,)),
    ],
)
def test_geomloss_online(loss, options, batch, ran):
    x, y = clouds(*batch)
    expected = loss_and_gradients(x, y, loss, blur=0.1, backend="tensorized", **options)
    assert not ran
    found = loss_and_gradients(x, y, loss, blur=0.1, backend="online", **options)
    assert set(ran) == {"logsumexp" if loss == "sinkhorn" else "sum"}
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("loss", ["sinkhorn", "gaussian"])
def test_geomloss_multiscale(loss, monkeypatch):
    """The multiscale Sinkhorn has an answer of its own, so it is checked against itself on dense reductions."""
    x, y = clouds()
    options = {"blur": 0.02, "truncate": 8, "cluster_scale": 0.05, "backend": "multiscale"}
    shares, request = [], reductions.request

    def spied(*arguments):
        made = request(*arguments)
        shares.append(made.call.domain.pairs / (made.call.rows * made.call.columns) if made.call.domain else 1)
        return made

    monkeypatch.setattr(reductions, "request", spied)
    found = loss_and_gradients(x, y, loss, **options)
    assert 0 < min(shares) < 0.6
    shares.clear()
    if loss == "sinkhorn":
        monkeypatch.setattr(client("geomloss._legacy.sinkhorn_samples"), "keops_lse", lambda *_, **__: dense_softmin)
        torch.testing.assert_close(found, loss_and_gradients(x, y, loss, **options))
        converged = loss_and_gradients(x, y, loss, blur=0.02, scaling=0.9, backend="tensorized")[0]
        assert not shares
        torch.testing.assert_close(
            loss_and_gradients(x, y, loss, scaling=0.9, **options)[0], converged, rtol=0.02, atol=0
        )
    else:
        torch.testing.assert_close(found, loss_and_gradients(x, y, loss, blur=0.02, backend="tensorized"))
        assert not shares


def dense_softmin(x, y, h, scale, ranges=None):
    keep = np.full((len(x), len(y)), ranges is None)
    if ranges is not None:
        rows, ends, columns = (part.numpy() for part in ranges[:3])
        for (top, bottom), kept in zip(rows, np.split(columns, ends[:-1]), strict=True):
            for left, right in kept:
                keep[top:bottom, left:right] = True
    scores = h.T - scale * (x[:, None] - y).square().sum(-1) / 2
    return scores.masked_fill(torch.from_numpy(~keep), -torch.inf).logsumexp(1, keepdim=True)


def test_geomloss_on_numpy_arrays(ran, monkeypatch):
    x, y = (cloud.detach().numpy() for cloud in clouds())
    ot = client("geomloss.ot")
    found = ot.solve_sample(x, y, reg=0.05, max_iter=20).lazy_plan @ y
    assert "logsumexp" in ran
    monkeypatch.setattr(client("geomloss._backends"), "keops_available", False)
    ran.clear()
    expected = ot.solve_sample(x, y, reg=0.05, max_iter=20).plan @ y
    assert not ran
    np.testing.assert_allclose(found, expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("name", "options"), [("RBFKernel", {}), ("MaternKernel", {"nu": 2.5}), ("PeriodicKernel", {})]
)
def test_gpytorch_kernels(name, options, ran):
    try:
        gpytorch = client("gpytorch")
    except AttributeError as error:
        if error.obj is not torch.jit:
            raise
        pytest.skip(f"this GPyTorch cannot be imported with torch {torch.__version__}: {error}")
    x, y = (cloud.detach() for cloud in clouds(2))
    columns = torch.randn(2, 170, 11, dtype=torch.float64)
    results = []
    for family in gpytorch.kernels, gpytorch.kernels.keops:
        assert not ran
        kernel = getattr(family, name)(ard_num_dims=2, batch_shape=torch.Size([2]), **options).double()
        kernel.lengthscale = torch.tensor([[[0.3, 0.5]], [[0.7, 0.4]]])
        with gpytorch.settings.max_cholesky_size(10):
            product = kernel(x, y) @ columns
            results.append((product, torch.autograd.grad(product.square().sum(), list(kernel.parameters()))))
    assert "sum" in ran
    torch.testing.assert_close(*results)
