"""Roots, quotients and logarithms take their quick forms where they may, and keep every special value."""

import itertools
import math
import re
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
import torch
from cuda_shim.process import simulated
from unit_cases import assert_accurate

import portalazy
from portalazy import masks
from portalazy._compiler.planning.dialect import CPU
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy.torch import Pm, Vi, Vj
from tools.ports.recording import Recorder

D, b = Vi(torch.rand(40, 3)).sqdist(Vj(torch.rand(30, 3))), torch.rand(30, 1)
AVX2, NEWTON = (replace(backend("cpu").limits, simd_bytes=size, free_additions=False) for size in (32, 64))


def loop_of(lazy, reduction, limits):
    with portalazy.use(Recorder(CPU, limits, PlanOverrides())):
        return lazy.explain(reduction).source.split("void fold(")[1].split("store_")[0]


def calls(lazy, reduction="sum", limits=AVX2):
    return set(re.findall(r"\b((?:twice|sqrt|rsqrt|log|div|reciprocal)\w*?)_float", loop_of(lazy, reduction, limits)))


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
        quotients = [value / (square * 1.0).sqrt()]
        return [*of_any, square.log(), 1 / (1 + square), (-square.sqrt()).exp(), (square + 0.5).rsqrt(), *quotients]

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


KERNELS = {
    "coulomb": lambda D: D.rsqrt(),
    "softened": lambda D: (3 * (D + 0.25)).rsqrt() / 7 + 0.5 / (D + 0.125),
    "quotient": lambda D: 0.5 / D.sqrt(),
    "cauchy": lambda D: 1 / (1 + D),
    "inverse": lambda D: 1 / (1 + D / 0.5) + 1 / D,
    "matern": lambda D: (lambda r: (1 + r + 5 / 3 * D) * (-r).exp())((5 * D).sqrt()),
}


def test_newton_steps_fold_their_constants_into_their_neighbours():
    assert calls((-D.sqrt() / 0.5).exp(), limits=NEWTON) == {"twice_sqrt", "twice_sqrt_bare"}
    assert calls(D.rsqrt() * Vj(b), limits=NEWTON) == {"twice_rsqrt", "twice_rsqrt_bare"}
    assert calls(D.sqrt() * Vj(b), limits=NEWTON) == {"sqrt_estimate", "sqrt_bare"}
    assert calls(Vj(b) / D.sqrt(), limits=NEWTON) == {"rsqrt_estimate", "rsqrt_bare"}
    assert calls(1 / (D + 0.1).sqrt(), limits=NEWTON) == {"twice_rsqrt", "twice_rsqrt_bare"}
    assert "0.25f" not in loop_of(1 / (1 + D), "sum", NEWTON)
    # The gradient computes a logarithm's terms again, and a clamp could hide the NaN that asks for the guard.
    assert calls(-D.sqrt() / 0.5, "logsumexp", NEWTON) == {"sqrt_estimate"}
    assert not any(name.endswith("bare") for name in calls((1 / D).tanh(), limits=NEWTON))


@pytest.mark.parametrize(("name", "dtype"), [*((name, torch.float32) for name in KERNELS), ("coulomb", torch.float64)])
def test_a_tile_with_a_zero_or_an_infinity_is_retried_on_a_cpu(name, dtype):
    """Special pairs lie in the first tile, in one that is guarded after it, and in later ones. No other row changes."""
    x, y, q = torch.rand(70, 3, dtype=dtype), torch.rand(3000, 3, dtype=dtype), torch.rand(3000, 2, dtype=dtype)
    with portalazy.use(backend("cpu").variant(NEWTON, PlanOverrides(splits=1))):
        lazy = KERNELS[name](Vi(x).sqdist(Vj(y))) * Vj(q)
        assert "_bare" in lazy.explain().source.split("void fold(")[1]
        before = lazy.sum(dim=1)
        x[0], x[1], x[2], x[3], x[4], x[69] = y[5], y[300], y[1500], math.inf, math.nan, y[2999]
        found = lazy.sum(dim=1)
    assert torch.equal(found[5:69], before[5:69])
    squares = (x.double()[:, None] - y).square().sum(-1)
    terms = KERNELS[name](squares)
    expected = (terms.where(squares != 0, 0) if name == "coulomb" else terms) @ q.double()
    np.testing.assert_allclose(found, expected, rtol=2e-6 if dtype == torch.float32 else 1e-14)


def test_a_sum_of_inverse_roots_overflows_no_sooner_than_it_must():
    x, y, q = torch.zeros(1, 1), torch.ones(2000, 1), torch.zeros(2000, 1)
    q[700] = 3e38
    with portalazy.use(backend("cpu").variant(NEWTON, PlanOverrides(splits=1))):
        assert torch.equal(Vi(x).sqdist(Vj(y)).rsqrt() @ q, q[700:701])


@pytest.mark.parametrize("name", ["cpu", "opencl:0"])
def test_a_cpus_retry_under_a_condition(name, missing):
    """The cloud meets itself, so one tile of each row has a zero. Only the condition hides that of `1 / D`."""
    if name not in portalazy.devices():
        missing("no OpenCL driver")
    x = torch.rand(1100, 3)
    D, squares = Vi(x).sqdist(Vj(x)), (x.double()[:, None] - x).square().sum(-1)
    with portalazy.use(backend(name).variant(overrides=PlanOverrides(splits=1))), portalazy.tolerance(0):
        found = torch.cat([(D + 0.5).rsqrt() * D.sqrt(), 1 / D], -1).masked(Vi(x[:, :1]) != Vj(x[:, :1])).sum(dim=1)
    terms = torch.stack([(squares / (squares + 0.5)).sqrt(), 1 / squares], -1)
    np.testing.assert_allclose(found, terms.where((x[:, :1] != x[:, 0])[..., None], 0).sum(1), rtol=1e-5)


STEPS = [
    lambda v, c: v.sqrt(),
    lambda v, c: v.rsqrt(),
    lambda v, c: 1 / v,
    lambda v, c: c / v,
    lambda v, c: v + c,
    lambda v, c: v * c,
]


def test_every_chain_of_estimates_and_constants_keeps_its_value():
    """A rewrite may meet an operand that another has changed, as in `1 / (c + sqrt(D))`."""
    x, y = torch.rand(20, 3), torch.rand(9, 3)
    chains = [
        *itertools.product(STEPS, repeat=3),
        *((STEPS[4], a, b, STEPS[4], STEPS[2]) for a in STEPS for b in STEPS),
    ]

    def values(D):
        """Each chain has numbers of its own, so that no two share a node."""
        starts = (D + (0.5 + n / 64) for n in range(len(chains)))
        return [reduce(lambda v, step: step(v, 1.75), chain, v) for chain, v in zip(chains, starts, strict=True)]

    with portalazy.use(backend("cpu").variant(NEWTON, PlanOverrides(unroll=1))):
        lazy = values(Vi(x).sqdist(Vj(y)))
        found = [torch.cat(lazy[first : first + 63], -1).sum(dim=1) for first in range(0, len(lazy), 63)]
    expected = torch.cat(values((x.double()[:, None] - y).square().sum(-1, keepdim=True)), -1).sum(1)
    np.testing.assert_allclose(torch.cat(found, -1), expected, rtol=1e-6)
