"""Results are accurate wherever dense torch's are, in any units and at any size of call."""

import math
import os

import pytest
import torch
from hard_conditions import device, opencl_gpu  # noqa: F401 - fixtures
from torch.testing import assert_close
from unit_cases import LAWS, assert_accurate

import portalazy
from portalazy.backends import opencl
from portalazy.torch import Vi, Vj

LENGTH = float(os.environ.get("PORTALAZY_TEST_LENGTH", "1"))
LARGE = (48, 2048)  # Enough work for a CPU to scale its exponentials.


def assert_near(found, expected):
    assert_close(found.double(), expected.double(), rtol=1e-5, atol=0)


def squares(x, y):
    return (x.double()[:, None] - y.double()).square().sum(-1)


@pytest.mark.parametrize("law", LAWS)
def test_formulas_at_random_magnitudes(law):
    with portalazy.use("cpu"):
        assert_accurate(law, math.ceil(80 * LENGTH), with_gradients=LENGTH > 1 or law not in ("numbers", "mixed"))


@pytest.mark.parametrize("law", ["gauss", "narrow"])
def test_large_calls_at_random_magnitudes(law):
    with portalazy.use("cpu"):
        assert_accurate(law, math.ceil(16 * LENGTH), LARGE)


def test_the_math_of_an_opencl_cpu_at_random_magnitudes(opencl_gpu):  # noqa: F811
    with portalazy.use(opencl.discover()[0]):
        assert_accurate("laplace", 12, LARGE, with_gradients=False)


def test_physical_constants_as_tensors(device):  # noqa: F811
    """Their product is 1e-69."""
    planck, mass = torch.tensor(6.626e-34), torch.tensor(1.67e-27)
    speeds, counts = torch.linspace(1e17, 2e17, 9)[:, None], torch.linspace(1e17, 5e17, 11)[:, None]
    with portalazy.use(device):
        found = (Vi(speeds) * Vj(counts) * planck * mass / 3e8).sum(dim=1)
    assert_near(found, speeds.double() * counts.double().sum() * 6.626e-34 * 1.67e-27 / 3e8)


@pytest.mark.parametrize("size", [(5, 7), LARGE])
def test_a_subnormal_product_comes_back(size):
    x, y = torch.rand(size[0], 3), torch.rand(size[1], 3)
    p, q = (8e-20 * (1 + torch.rand(count, 1) / 4) for count in size)
    with portalazy.use("cpu"):
        found = (Vi(p) * Vj(q) * (-Vi(x).sqdist(Vj(y))).exp() * 9e9).sum(dim=1)
    assert_near(found, (-squares(x, y)).exp() @ q.double() * p.double() * 9e9)


@pytest.mark.parametrize("weight", [1e-41, 1e-30, 1e20, 1e33])
def test_a_scaled_sum_keeps_its_whole_range(weight, spy):
    x, y, b = torch.rand(LARGE[0], 3), torch.rand(LARGE[1], 3), torch.full((LARGE[1], 1), weight)
    assert_near((-Vi(x).sqdist(Vj(y))).exp() @ b, (-squares(x, y)).exp() @ b.double())
    assert "scaled_exp2" in spy.sources[0].text
    assert len(spy.sources) == (2 if weight > 1 else 1)  # After an overflow it runs as it was written.


def test_nan_and_infinity_reach_their_own_rows_of_a_scaled_sum():
    x, y, p = torch.rand(LARGE[0], 3), torch.rand(LARGE[1], 3), torch.ones(LARGE[0], 1)
    p[3], p[4] = math.nan, math.inf
    with portalazy.use("cpu"):
        found = ((-Vi(x).sqdist(Vj(y))).exp() * Vi(p)).sum(dim=1)
    assert_close(found, ((-squares(x, y)).exp().sum(1, keepdim=True) * p).float(), equal_nan=True)


def test_subnormal_results_are_flushed_only_where_that_cannot_show():
    x, b = torch.rand(2048, 3), torch.rand(2048, 1)
    D = Vi(x).sqdist(Vj(x))

    def flushes(lazy, reduction="sum"):
        with portalazy.use("cpu"):
            return lazy.explain(reduction).plan.flushes_subnormals

    assert flushes((-D / 0.5).exp() * Vj(b))
    assert flushes((-D.sqrt() / torch.tensor(0.5)).exp())
    assert flushes(Vj(b) - D / 0.05, "logsumexp")
    assert not flushes((-D / 1e-37).exp())
    assert not flushes((-D * Vi(b)).exp())
    assert not flushes((-D).exp() * (Vi(b) * Vj(b)))
    assert not flushes(D)


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda z: torch.std(z, -1, keepdim=True), [1e-35, 1e-22, 1, 1e22, 1e35]),
        (lambda z: z**1.5, [8e-27, 1e25]),
        (lambda z: (z * (0.6 + 0.7j)).sgn().real * z, [1e-35, 1, 1e35]),
    ],
    ids=["std", "pow", "sgn"],
)
def test_functions_whose_parts_would_leave_the_range(function, sizes):
    p = (torch.tensor(sizes)[:, None] * torch.tensor([1.0, 1.5, 2.5])).requires_grad_()
    q, wide = torch.tensor([[1.0, 1.25, 0.75], [0.75, 1.0, 1.25]]), p.detach().double().requires_grad_()
    with portalazy.use("cpu"):
        found, expected = function(Vi(p) * Vj(q)).sum(dim=1), function(wide[:, None] * q).sum(1)
    assert_near(found, expected)
    assert_near(*torch.autograd.grad(found.sum(), p), *torch.autograd.grad(expected.sum(), wide))
