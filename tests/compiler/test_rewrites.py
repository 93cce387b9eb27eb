"""Rewrites apply where they pay, and never where their rounding would show."""

import math

import pytest
import torch
from torch.testing import assert_close

import portalazy
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy.backends.cpu import CpuBackend
from portalazy.torch import Pm, Vi, Vj

torch.manual_seed(0)
x, y = torch.randn(40, 3), torch.randn(30, 3)
D, DENSE = Vi(x).sqdist(Vj(y)), ((x[:, None].double() - y) ** 2).sum(-1)
ONE = Vj(torch.ones(1, 1))


def column_loop(lazy, reduction="sum"):
    return lazy.explain(reduction).source.split("const i64 j =", 1)[1].split("store_")[0]


def test_constants_fold_into_one_factor():
    def products(lazy):
        return column_loop(lazy).count(" * (float")

    assert products((-D / 2.0 / 3.0 * 0.5).exp()) == products((-D).exp())
    assert " / " not in column_loop((-D / 2.0).exp())


def test_the_clamp_goes_only_when_the_sign_is_known():
    assert "exp2_nonpositive" in column_loop((-D / 2.0).exp())
    assert "exp2_nonpositive" in column_loop((D.sqrt() * -3).exp())
    for lazy in (-D / -2.0, -D / torch.tensor(2.0), 1 - D, -D / 0.0):
        assert "exp2_nonpositive" not in column_loop(lazy.exp())


@pytest.mark.parametrize("bandwidth", [0.5, -4.0, -1e-3, 1e-20, 1e20, 0.0, -0.0, math.inf, math.nan, 2, -5])
def test_a_gaussian_is_right_at_any_bandwidth(bandwidth):
    # On the narrowest vectors, where an exponential without its clamp goes wrong.
    with portalazy.use(CpuBackend("x86-64") if "sse2" in CpuBackend()._toolchain.features else "cpu"):
        found = (-D / bandwidth).exp().sum(dim=1)
    assert_close(found, (-DENSE / bandwidth).exp().sum(1, keepdim=True).float(), equal_nan=True, rtol=1e-5, atol=0)


def test_factors_that_would_overflow_together_stay_apart():
    tiny = torch.full((1, 1), 1e-30)
    assert_close((Vi(tiny) * ONE * 1e25 * 1e25).sum(dim=1), tiny * 1e25 * 1e25)
    assert_close((Vi(tiny) * ONE * 1e9 * 1e9 * 1e9 * 1e9 * 1e9).sum(dim=1), tiny * 1e25 * 1e20)
    small, large = torch.tensor([1e-10]), torch.tensor([50.0])
    assert_close((Vi(tiny) * ONE / Pm(small) ** 2 / Pm(small) ** 2).sum(dim=1), tiny / small**2 / small**2)
    assert_close(
        (Vi(tiny) * ONE * Pm(large).exp() * Pm(large).exp()).sum(dim=1),
        tiny * large.exp() * large.exp(),
        rtol=1e-5,
        atol=0,
    )


def test_division_stays_exact_before_an_edge():
    for radius in map(float, range(1, 200)):
        ratio = Vi(torch.tensor([[radius]])) * ONE / radius
        edges = (ratio.floor(), ratio == 1, 1 + (1 - ratio).sqrt(), 1 + ratio.acos(), ratio.long())
        assert ratio.cat(edges).sum(dim=1).tolist() == [[1] * 5]
        assert ratio.min(dim=1).item() == ratio.dense().item() == 1


def test_equal_products_cancel():
    assert not (Vi(x) * Vj(y) - Vj(y) * Vi(x)).abs().sum(dim=1).any()


@pytest.mark.parametrize("device", ["cpu", "opencl:0"])
def test_gradient_kernels_round_as_the_forward_kernel_did(device, missing):
    if device not in portalazy.devices():
        missing("no OpenCL driver")
    points = x.clone().requires_grad_()
    with portalazy.use(device):
        (Vi(points).sqdist(Vj(y)) * -1.3e9).logsumexp(dim=1).sum().backward()
    assert_close(points.grad, -2.6e9 * (x - y[DENSE.argmin(1)]), rtol=1e-5, atol=0)


def test_a_pair_of_weight_zero_does_not_hide_the_others():
    values = torch.tensor([[500.0], [1.0]], requires_grad=True)
    result = Vj(values).logsumexp(dim=1, weight=Vj(torch.eye(2)))
    assert result.tolist() == [[500, 1]]
    assert torch.autograd.grad(result[0, 1], values)[0].tolist() == [[0], [1]]


def test_a_value_that_is_both_tested_and_used_is_computed_once():
    wave = (D / 3.0 + 1).sin()
    assert column_loop((wave > 0) * wave).count("sin_float") == column_loop(wave).count("sin_float")


def test_long_sums_round_alike_in_the_gradient():
    points, others = torch.randn(20, 32, requires_grad=True), torch.randn(30, 32)

    def gradient(gaps, reduce):
        terms = gaps.tanh() * others[0]
        return torch.autograd.grad(reduce((terms.abs().sum(-1) + terms.sum(-1)) * 1e7).sum(), points)[0]

    found = gradient(Vi(points) - Vj(others), lambda lazy: lazy.logsumexp(dim=1))
    expected = gradient(points.double()[:, None] - others, lambda dense: dense.logsumexp(1))
    assert (found - expected).norm() < 1e-5 * expected.norm()


def test_a_very_long_distance_has_the_same_bits_in_a_register_tile():
    x, y = torch.randn(5, 1100), torch.randn(21, 1100)
    results = []
    for register_tile in (0, 8):
        with portalazy.use(backend("cpu").variant(overrides=PlanOverrides(register_tile=register_tile))):
            results.append(Vi(x).sqdist(Vj(y)).Kmin(16, dim=1))
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], (x[:, None] - y).square().sum(2).sort().values[:, :16])
