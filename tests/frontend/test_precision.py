"""Half types, autocast and inference mode. The conformance suite reads half arrays on every backend."""

import platform

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import portalazy
import portalazy.numpy
from portalazy.backends.cpu import CpuBackend
from portalazy.torch import Pm, Vi, Vj

pytestmark = pytest.mark.torch_release

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


@pytest.fixture(autouse=True)
def on_the_cpu():
    with portalazy.use("cpu"):
        yield


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]


@pytest.mark.parametrize("processor", ["native", "nehalem"])  # The second has no instruction for it.
def test_every_float16_is_read_exactly(processor):
    if processor != "native" and platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("not an x86 processor")
    x = every_value(torch.float16)
    with portalazy.use(CpuBackend(processor)):
        assert_close(Vi(x).float().sum(dim=1), x.float(), rtol=0, atol=0, equal_nan=True)


@halves
def test_conversion_rounds_as_in_torch(dtype):
    exact = every_value(dtype).double()
    ties = ((exact[1:] + exact[:-1]) / 2).float()
    x = torch.cat([exact.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), torch.tensor([[65520.0]])])
    assert_close(Vi(x[:, None]).to(dtype).float().sum(dim=1)[:, 0], x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@halves
def test_promotion_is_torchs(dtype):
    other = torch.bfloat16 if dtype == torch.float16 else torch.float16
    x, labels = torch.ones(3, 1, dtype=dtype), torch.ones(3, 1, dtype=torch.int64)
    for operand in (
        2.5,
        torch.tensor(2.5),
        torch.tensor(2.5).double(),
        labels[0],
        *(x[0].to(kind) for kind in (dtype, other, torch.float32, torch.float64)),
    ):
        assert getattr(torch, (Vi(x) * operand).exp().dtype) == (x * operand).exp().dtype
    for function in (
        lambda x, n: (x > 0) * 1.5,
        lambda x, n: torch.ones_like(x),
        lambda x, n: torch.where(n > 0, x, 0.5),
        lambda x, n: x.float(),
        lambda x, n: n.to(other) + 1,
        lambda x, n: x.double().float() * x,
        lambda x, n: torch.linalg.vector_norm(x, 0, -1),
    ):
        assert getattr(torch, function(Vi(x), Vi(labels)).dtype) == function(x, labels).dtype
    assert Vi(x).step().dtype == Vi(x).one_hot(2).dtype == Vi(x).ifelse(1, 2.5).dtype == Vi(x).dtype


@pytest.mark.parametrize(
    ("dtype", "lazy", "dense"),
    [
        (torch.bfloat16, lambda K: K.sum(dim=1), lambda K: K.sum(1, keepdim=True)),
        (torch.float16, lambda K: K.logsumexp(dim=1), lambda K: K.logsumexp(1, keepdim=True)),
        (torch.bfloat16, lambda K: K.max(dim=0), lambda K: K.amax(0)[:, None]),
        (torch.float16, lambda K: K.dense(), lambda K: K),
    ],
)
def test_results_and_gradients_are_rounded_once(dtype, lazy, dense):
    """3000 terms: a bfloat16 sum would stop growing after 256."""
    x, y = torch.tensor([[0.5], [1.5]], dtype=dtype), (torch.rand(3000, 1) + 0.5).to(dtype)
    narrow, wide = (
        [x.requires_grad_(), y.requires_grad_()],
        [each.detach().double().requires_grad_() for each in (x, y)],
    )
    found, expected = lazy(Vi(x) * Vj(y)), dense(wide[0] * wide[1].T)
    tolerance = {"rtol": torch.finfo(dtype).eps, "atol": 2.0**-24}
    assert_close(found, expected.to(dtype), **tolerance)
    gradients = [each.to(dtype) for each in torch.autograd.grad(expected.sum(), wide)]
    assert_close(torch.autograd.grad(found.sum(), narrow), gradients, **tolerance)


def test_a_half_table_is_read_in_place(spy):
    table, labels = torch.rand(300, 40).bfloat16().requires_grad_(), torch.randint(0, 40, (700, 1))
    rows = torch.tensor([[299], [3], [3]])
    found = table[Vi(rows), Vj(labels)].sum(dim=1)
    assert "const bf16*" in spy.sources[0].text
    assert max(spy.allocated) < table.nbytes
    wide = table.detach().double().requires_grad_()
    expected = wide[rows, labels.T].sum(1, keepdim=True)
    assert_close(found, expected.bfloat16())
    assert_close(torch.autograd.grad(found.sum(), table)[0], torch.autograd.grad(expected.sum(), wide)[0].bfloat16())
    with pytest.raises(ValueError, match="bfloat16 cannot count exactly to 300"):
        table[Vi(rows.bfloat16())]


def test_numpy_float16():
    x, y = np.full((2, 1), 0.5, "float16"), np.ones((5000, 1), "float16")
    found = (portalazy.numpy.Vi(x) * portalazy.numpy.Vj(y)).sum(dim=1)
    np.testing.assert_array_equal(found, np.full((2, 1), 2500, "float16"), strict=True)


def test_forward_under_autocast_and_backward_outside():
    encoder, network = nn.Linear(3, 2), nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    x, y, weights = torch.randn(4, 3), torch.randn(5, 3), [*network.parameters(), encoder.weight]
    with torch.autocast("cpu", torch.bfloat16):
        a, b = encoder(x), encoder(y)
        found = network(Vi(a) - Vj(b)).sum(dim=1)
    expected = network(a.float()[:, None] - b.float()).sum(1)
    assert a.dtype == torch.bfloat16
    assert_close(found, expected)
    ours, theirs = (torch.autograd.grad(out.sum(), weights, retain_graph=True) for out in (found, expected))
    assert_close(ours, theirs)


def test_inference_mode():
    table, y = torch.rand(4, 3, requires_grad=True), torch.rand(5, 1)
    early = Vj(y) * Pm(table[0, :1])
    with torch.inference_mode():
        labels = torch.tensor([[2], [0]])
        lazy = table[Vi(labels), Vj(torch.zeros(5, 1, dtype=torch.int64))] * early
        found = lazy.sum(dim=1)
    assert found.is_inference()
    with torch.no_grad():
        assert_close(found, table[labels, 0] * y.sum() * table[0, 0])
        assert_close(lazy.sum(dim=1), found)
