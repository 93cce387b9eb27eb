"""Roots, quotients and logarithms take their quick forms where they may, and keep every special value."""

import math
import re

import numpy as np
import pytest
import torch
from cuda_shim.process import simulated
from unit_cases import assert_accurate

import portalazy
from portalazy import masks
from portalazy.torch import Pm, Vi, Vj

D, b = Vi(torch.rand(40, 3)).sqdist(Vj(torch.rand(30, 3))), torch.rand(30, 1)


def calls(lazy, reduction="sum"):
    with portalazy.use("cpu"):
        loop = lazy.explain(reduction).source.split("void fold(")[1].split("store_")[0]
    return set(re.findall(r"\b((?:sqrt|rsqrt|log|div|reciprocal)\w*?)_float", loop))


def test_a_guard_goes_only_where_no_subnormal_number_can_matter():
    assert calls((-D.sqrt() / 0.5).exp()) == calls(1 + D.sqrt()) == calls((D + 0.1).sqrt()) == {"sqrt_flushed"}
    assert calls(D.sqrt()) == calls((-D.sqrt() / 1e-19).exp()) == calls((-D.sqrt() * Vj(b)).exp()) == {"sqrt_estimate"}
    assert calls(1 / (1 + D)) == calls(Vj(b) / (1 + D / 0.3)) == {"reciprocal_flushed"}
    assert calls(1 / D) == calls(1 / (1 - D)) == {"reciprocal_estimate"}
    assert calls(0.5 / D) == calls(Vj(b) / D) == {"div_estimate"}
    assert calls((D + 0.01).rsqrt()) == {"rsqrt_flushed"}
    assert calls(D.rsqrt()) == {"rsqrt_estimate"}


def test_a_logarithm_near_one_may_lose_only_what_its_operand_has_lost():
    assert calls(D.log()) == {"log_of_rounded"}
    assert calls((1 + D).log()) == {"log_flushed"}
    assert calls((Vi(b) * Vj(b)).log()) == calls((Vi(b) - Vj(b)).abs().log()) == {"log_estimate"}


def test_a_value_that_is_ranked_compared_or_floored_takes_no_estimate():
    assert calls(D.sqrt(), "min") == calls(D.sqrt() < 1) == calls((1 - D.sqrt()).relu().floor()) == {"sqrt"}
    assert calls(D.log().sign()) == {"log"}
    assert calls((1 / (1 + D)).round()) == set()


def assert_special_values_are_kept():
    """Each row has one value, as a sum of squares and as it is."""
    tiny = 2.0**-126
    sizes = [0, 2.0**-148, tiny / 4, tiny, 0.25, 1, 4, 9, 2.0**125, 2.25 * 2.0**126, math.inf, math.nan]
    x = torch.tensor([*sizes, *(-size for size in sizes)])[:, None]
    roots = torch.cat([x.abs().double().sqrt().float(), torch.zeros_like(x)], 1)

    def functions(value, square):
        of_any = [value.sqrt(), value.rsqrt(), 1 / value, 2.0**-20 / value, value / (value * 0.5), value.log()]
        return [*of_any, square.log(), 1 / (1 + square), (-square.sqrt()).exp(), (square + 0.5).rsqrt()]

    lazy = functions(Vi(x) * Vj(torch.ones(1, 1)), Vi(roots).sqdist(Vj(torch.zeros(1, 2))))
    expected = torch.cat(functions(x.double(), x.double().abs()), 1).float()
    expected[:, 1][x[:, 0] == 0] = 0
    found = torch.cat(lazy, -1).sum(dim=1)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=2.0**-148)


def test_special_values(device):
    with portalazy.use(device):
        assert_special_values_are_kept()


@simulated
def test_special_values_through_instructions_that_flush(driver):
    with portalazy.use("cuda:0"):
        assert_special_values_are_kept()


@pytest.mark.parametrize("law", ["laplace", "inverse", "spline", "ratio"])
@simulated
def test_random_magnitudes_through_instructions_that_flush(driver, law):
    with portalazy.use("cuda:0"):
        assert_accurate(law, 60, with_gradients=False)


@simulated
def test_a_tile_with_a_subnormal_operand_is_retried(driver):
    """One pair among several tiles has a subnormal distance, and one has none. A mask drops another pair of zeros."""
    x, y, q = torch.rand(150, 3) + 1, torch.rand(700, 3) + 1, torch.rand(700, 1)
    x[7], y[300], y[500], x[9] = 0, 2.0**-65, x[8], y[5]
    D, dense = Vi(x).sqdist(Vj(y)), (x.double()[:, None] - y).square().sum(-1, keepdim=True)
    kept = torch.ones(150, 700, dtype=torch.bool).tril().logical_not()

    def terms(D, q):
        return torch.cat([(D / 16).log() * q, D * 3 / D, 2.0**-30 / D], -1)

    lazy = terms(D, Vj(q)).masked(~masks.causal())
    with portalazy.use("cuda:0"):
        assert "is_guarded" in lazy.explain().source
        found = lazy.sum(dim=1)
    np.testing.assert_allclose(found, terms(dense, q.double()).where(kept[..., None], 0).sum(1), rtol=1e-5)


def test_an_infinity_that_could_be_hidden_keeps_its_guard(opencl_gpu):
    def is_retried(lazy, reduction="sum"):
        with portalazy.use(opencl_gpu):
            return "is_guarded" in lazy.explain(reduction).source

    assert is_retried(D * D.log()) and is_retried(D.xlogx()) and is_retried(Vj(b) / D)
    assert not (is_retried(D.log().exp()) or is_retried((1 / D).tanh() + 1 / D) or is_retried(D.log(), "logsumexp"))


def test_the_gradient_of_a_distance_is_zero_at_zero():
    x = torch.tensor([[0.0, 0.0], [3.0, 4.0]], requires_grad=True)
    distances = Vi(x).sqdist(Vj(torch.zeros(1, 2))).sqrt() * Pm(torch.tensor([2.0]))
    torch.testing.assert_close(
        torch.autograd.grad(distances.sum(dim=1).sum(), x)[0], torch.tensor([[0, 0], [1.2, 1.6]])
    )
