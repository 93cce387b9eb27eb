"""Results are accurate wherever dense torch's are, in any units and at any size of call."""

import math
import os
from functools import partial
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from unit_cases import LAWS, assert_accurate

import portalazy
from portalazy.backends import opencl
from portalazy.torch import Pm, Vi, Vj
from portalazy.torch._autograd import launching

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


def test_the_math_of_an_opencl_cpu_at_random_magnitudes(opencl_gpu):
    with portalazy.use(opencl.discover()[0]):
        assert_accurate("laplace", 12, LARGE, with_gradients=False)


def test_physical_constants_as_tensors(device):
    """Their product is 1e-69."""
    planck, mass = torch.tensor(6.626e-34), torch.tensor(1.67e-27)
    speeds, counts = torch.linspace(1e17, 2e17, 9)[:, None], torch.linspace(1e17, 5e17, 11)[:, None]
    with portalazy.use(device):
        found = (Vi(speeds) * Vj(counts) * planck * mass / 3e8).sum(dim=1)
    assert_near(found, speeds.double() * counts.double().sum() * 6.626e-34 * 1.67e-27 / 3e8)


@pytest.mark.parametrize("size", [(5, 7), LARGE])
def test_a_later_factor_restores_a_subnormal_product(size):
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


@pytest.mark.parametrize("weight", [1e-36, 1, 1e30])
def test_a_scaled_softmax_keeps_its_whole_range(weight, spy):
    x, y, b = torch.rand(LARGE[0], 3), torch.rand(LARGE[1], 3), (1 + torch.rand(LARGE[1], 2)) * weight
    wide = b.double().requires_grad_()
    found = (-Vi(x).sqdist(Vj(y))).sumsoftmaxweight(Vj(b.requires_grad_()), dim=1)
    assert "scaled_exp2" in spy.sources[0].text
    assert_near(found, expected := (-squares(x, y)).softmax(1) @ wide)
    assert_near(*torch.autograd.grad(found.sum(), b), *torch.autograd.grad(expected.sum(), wide))


def test_a_scaled_product_of_exponentials_is_zero_only_where_it_underflows():
    """The weights bring back products of 2^-140, which are subnormal but exact."""
    exponents = torch.arange(LARGE[0] * 4.0)[:, None] % 100
    logs, ones = exponents * -math.log(2), torch.ones(LARGE[1], 1)
    lazy = (Vi(logs) * Vj(ones)).exp() * (Vi(logs) / Vj(ones)).exp() * (Vi(torch.ones_like(logs)) * Vj(ones * 2.0**60))
    with portalazy.use("cpu"):
        assert "unless_vanishing" in lazy.explain().source and not lazy.explain().plan.flushes_subnormals
        found = lazy.sum(dim=1)
    expected = LARGE[1] * 2.0**60 * (2 * logs.double()).exp()
    assert_close(found.double()[exponents < 75], expected[exponents < 75], rtol=3e-5, atol=0)
    assert not found[exponents > 75].any()


def test_other_terms_are_scaled_with_an_exponential():
    x, y, b = torch.rand(LARGE[0], 3), torch.rand(LARGE[1], 3), torch.rand(LARGE[1], 1)
    D, dense = Vi(x).sqdist(Vj(y)), squares(x, y)
    lazy = (-D).exp() ** 2 * Vj(b) + D * 0.01
    with portalazy.use("cpu"):
        assert "unless_vanishing" in lazy.explain().source
        assert_near(lazy.sum(dim=1), (-2 * dense).exp() @ b.double() + dense.sum(1, keepdim=True) * 0.01)


def test_a_logit_has_the_same_bits_where_its_parameter_becomes_a_factor():
    """`s` is a factor only in the gradient. The logits are 1e7, where one bit would multiply a weight by e."""
    x, y, q = torch.rand(40, 3), torch.rand(9, 3), (1e7 + 1e7 * torch.rand(9, 1)).requires_grad_()
    s, offsets = torch.tensor([0.7], requires_grad=True), torch.zeros(9, 1, requires_grad=True)
    with portalazy.use("cpu"):
        found = (Vj(q) / (Vi(x).sqdist(Vj(y)) + Pm(s) ** 2) + Vj(offsets)).logsumexp(dim=1)
    assert_near(torch.autograd.grad(found.sum(), (offsets, s))[0].sum(), torch.tensor(40))


def test_a_logit_has_the_same_bits_in_any_part_of_a_batch():
    """The gradient of a shared array runs a few entries at a time, and only the first of those holds the 0."""
    x, y = torch.rand(30, 3), torch.rand(9, 3)
    offsets, s = torch.zeros(9, 1, requires_grad=True), torch.linspace(0, 1e8, 8).view(8, 1, 1)
    with (
        portalazy.use("cpu"),
        mock.patch.object(launching, "_launch_in_chunks", partial(one_by_one, launching._launch_in_chunks)),
    ):
        found = (Vj(offsets) - Vi(x).sqdist(Vj(y)) * Pm(s) * 0.3).logsumexp(dim=2)
        assert_near(torch.autograd.grad(found.sum(), offsets)[0].sum(), torch.tensor(8 * 30))


def one_by_one(in_parts, call, values, lowered, most):
    return in_parts(call, values, lowered, 1)


@pytest.mark.parametrize(
    ("function", "sizes", "seeds"),
    [
        (lambda z: (z * (0.6 + 0.7j)).abs(), [1e-30, 1e-12, 1e20, 1e30], [1e-30, 1e-12, 1e20, 1e30]),
        (lambda z: torch.atan2(z, z.sum(-1, keepdim=True)), [1e-15, 1e15], [1e15, 1e-15]),
        (lambda z: z * z.square().sum(-1, keepdim=True).rsqrt(), [1e-16, 1e16], [1, 1]),
    ],
    ids=["abs", "atan2", "normalize"],
)
def test_an_adjoint_stays_in_range_on_its_way(function, sizes, seeds):
    p = (torch.tensor(sizes)[:, None] * torch.tensor([1.0, 1.5, 2.5])).requires_grad_()
    q, wide = torch.tensor([[1.0, 1.25, 0.75], [0.75, 1.0, 1.25]]), p.detach().double().requires_grad_()
    given = torch.tensor(seeds)[:, None] * torch.tensor([1.0, -2.0, 0.25])
    with portalazy.use("cpu"):
        found = torch.autograd.grad(function(Vi(p) * Vj(q)).sum(dim=1), p, given)
    assert_near(*found, *torch.autograd.grad(function(wide[:, None] * q).sum(1), wide, given.double()))


def test_subnormal_results_are_flushed_only_where_that_cannot_show():
    x, b = torch.rand(2048, 3), torch.rand(2048, 1)
    D = Vi(x).sqdist(Vj(x))

    def flushes(lazy, reduction="sum"):
        with portalazy.use("cpu"):
            return lazy.explain(reduction).plan.flushes_subnormals

    assert flushes((-D / 0.5).exp() * Vj(b))
    assert flushes((-D.sqrt() / torch.tensor(0.5)).exp())
    assert flushes((-D).exp() * (-D * 3).exp()) and flushes((-D).exp() ** 2)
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


@pytest.mark.parametrize("length", [1e-16, 1, 1e16])
def test_the_gradient_of_an_inverse_distance(length):
    """The adjoint of the squared distance would be out of range at either end."""
    x, y = (torch.rand(5, 3) * length).requires_grad_(), (torch.rand(7, 3) + 2) * length
    wide = x.detach().double().requires_grad_()
    with portalazy.use("cpu"):
        found = (1 / (Vi(x) - Vj(y)).norm2()).sum(dim=1)
    expected = (1 / (wide[:, None] - y).norm(dim=-1)).sum(1)
    assert_near(*torch.autograd.grad(found.sum(), x), *torch.autograd.grad(expected.sum(), wide))
