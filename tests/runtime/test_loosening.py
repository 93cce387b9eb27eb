"""A tolerance lets a walk of a tree drop more: that it does, and that each result still meets the tolerance."""

import math
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from cuda_shim.process import simulated
from cuda_shim.streams import simulated_cuda_tensors
from small_devices import SmallDevice
from sorted_clouds import hard_clouds
from torch.testing import assert_close

import portalazy
import portalazy.numpy
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.launch.runner import traverse
from portalazy._runtime.launch.specialise import prepare
from portalazy._runtime.strategies import far_field, loosening
from portalazy.torch import Pm, Vi, Vj

FORCED = PlanOverrides(tree=True, leaf=8)
POINTS = 1500
CLOUDS = {name: torch.from_numpy(cloud[:, :2].copy()) for name, cloud in hard_clouds(POINTS).items()}
CUBE = CLOUDS["cube"]
SIGNED = torch.randn(POINTS, 2, generator=torch.Generator().manual_seed(0))
WEIGHTS = SIGNED[:, :1].contiguous()


@pytest.fixture(autouse=True)
def no_far_field(monkeypatch):
    monkeypatch.setattr(far_field, "choose", lambda *_: "this test turns it off")


@cache
def forced(device=None):
    return (device or backend("cpu")).variant(overrides=FORCED)


@contextmanager
def asking(tolerance, device=None):
    """Gives a list that gets the call, the values and the Prepared of each walk."""
    device, walks = device or forced(), []
    note = mock.patch.object(device, "before_launch", lambda *given: walks.append(given) if given[0].tree else None)
    with note, portalazy.use(device), portalazy.tolerance(tolerance):
        yield walks


def shares(walks):
    return [call.allowance.share if call.allowance else 0 for call, *_ in walks]


def visits(walks):
    """The mean number of columns that a row computed in the last walk."""
    call, values, prepared = walks[-1]
    call = call._replace(tree=call.tree._replace(counts_visits=True))
    counts = traverse(call, values, prepare(call, values)._replace(known=prepared.known))[-1]
    return call.memory.inspect(counts).mean()


def error(found, expected):
    """The relative error of the finite entries. The others must be the same."""
    is_finite = expected.isfinite()
    assert_close(found.double()[~is_finite], expected[~is_finite], equal_nan=True)
    scale = expected[is_finite].abs().max()
    return float(((found - expected)[is_finite] / scale).norm() / (expected[is_finite] / scale).norm())


def lazy_scores(x, y, rate):
    return -Pm(rate) * Vi(x).sqdist(Vj(y)).sqrt()


def dense_scores(x, y, rate):
    return -rate.double() * (x.double()[..., None, :] - y.double()[..., None, :, :]).square().sum(-1).sqrt()


def laplace(x, y, b, rate=100.0):
    return (lazy_scores(x, y, torch.tensor([rate], dtype=x.dtype)).exp() * Vj(b)).sum(dim=x.ndim - 1)


def dense_laplace(x, y, b, rate=100.0):
    return dense_scores(x, y, torch.tensor([rate], dtype=x.dtype)).exp() @ b.double()


@pytest.mark.parametrize(("dtype", "digits"), [(torch.float32, 4), (torch.float64, 11)])
def test_random_sums_meet_their_tolerances(dtype, digits):
    random, loosened = np.random.default_rng(digits), 0
    names = "cube", "around the origin", "sphere", "plane", "lattice", "sorted", "duplicates", "far away"
    for name in names * 2:
        y, tolerance = CLOUDS[name].to(dtype), 10 ** -random.uniform(0.3, digits)
        x, rate = y[: random.integers(100, 400)], float(10 ** random.uniform(1, 2.5) / y.std(0).max())
        # Positive weights, signed ones, and ones with heavy tails, in any units.
        b = [WEIGHTS.abs(), WEIGHTS, WEIGHTS / SIGNED[:, 1:]][random.integers(3)].to(dtype)
        b = b * float(torch.finfo(dtype).max) ** random.uniform(-0.6, 0.6)
        with asking(tolerance) as walks:
            found = laplace(x, y, b, rate)
        assert error(found, dense_laplace(x, y, b, rate)) <= tolerance, name
        assert max(shares(walks)) <= tolerance / 2
        loosened += shares(walks)[-1] > 0
    assert loosened >= 10


def test_a_looser_tolerance_visits_less_and_compiles_nothing(device):
    x, counts = CUBE[:200] * 0.3, []
    with asking(0.5, forced(device)):
        laplace(x, CUBE, WEIGHTS.abs())
    with mock.patch.object(type(device), "compile", side_effect=AssertionError):
        for tolerance in (None, 1e-3, 0.1):
            with asking(tolerance, forced(device)) as walks:
                found, again = (laplace(x, CUBE, WEIGHTS.abs()) for _ in range(2))
            assert torch.equal(found, again) and len(walks) == 2
            assert error(found, dense_laplace(x, CUBE, WEIGHTS.abs())) <= (tolerance or 1e-6)
            counts.append(visits(walks))
    assert counts[2] < 0.85 * counts[1] < 0.85**2 * counts[0]


def test_a_row_drops_nearly_its_whole_share_and_no_more():
    """A leaf of large terms, and then many equal ones, in the same place. They pass for negligible while they can."""
    y, dropped = torch.zeros(8 + 4096, 2), []
    y[8:, 0] = torch.linspace(1e-6, 2e-6, 4096)
    for power in range(-20, -6):
        b = torch.tensor([1.0] * 8 + [2.0**power] * 4096)[:, None]
        with asking(0.1) as walks:
            dropped.append(error(laplace(y[:1], y, b), dense_laplace(y[:1], y, b)) / shares(walks)[0])
    assert 0.3 < max(dropped) < 1


def test_terms_that_cancel_get_a_smaller_share_or_none():
    """On a lattice of alternating charges, a wide kernel leaves almost nothing."""
    y = torch.cartesian_prod(*[torch.arange(40.0)] * 2)
    x, signs, found = y[(y - 19.5).abs().max(1).values < 5] + 0.499, 1 - 2 * (y.sum(1, keepdim=True) % 2), []
    for b in (signs.abs(), signs + 0.01, signs):
        with asking(0.01) as walks:
            assert error(laplace(x, y, b, 2.0), dense_laplace(x, y, b, 2.0)) <= 0.01
            said = repr((lazy_scores(x, y, torch.tensor([2.0])).exp() * Vj(b)).explain())
        found.append((shares(walks)[0], said))
    assert found[0][0] == 2**-8 and "may drop terms that add up to 3.9e-03" in found[0][1]
    assert 0 < found[1][0] < 2**-13
    assert found[2][0] == 0 and "the terms cancel too much" in found[2][1]


def test_rows_that_cancel_in_a_sum_over_both_axes_get_a_smaller_share():
    x, b = CUBE[:200], WEIGHTS.abs()
    rows = dense_laplace(x, CUBE, b)
    u = ((1e-2 + 1 - 2 * (torch.arange(200)[:, None] % 2)) / rows).float()
    terms = lazy_scores(x, CUBE, torch.tensor([100.0])).exp() * Vj(b) * Vi(u)
    with asking(0.1) as walks:
        terms.sum(1)
        assert error(terms.sum((0, 1)), (rows * u).sum()) <= 0.1
    assert 0 < shares(walks)[1] < shares(walks)[0] / 16


def test_one_row_whose_large_terms_cancel_is_found_and_the_call_runs_again():
    """Row 77 lies between two opposite charges. Beside those, all that it really gets from other columns is small."""
    x, y, b = CUBE[:1000].clone(), CUBE.clone(), WEIGHTS.abs() * 1e-3
    x[77], y[:528] = 8.0, 8.0
    y[:8, 0], y[8:16, 0], y[16:528, 0] = 8 - 2**-10, 8 + 2**-10, 8.01
    b[:8], b[8:16], b[16:528] = 2.0**14, -(2.0**14), 0.01
    expected = dense_laplace(x, y, b)
    with asking(0.01) as walks:
        assert error(laplace(x, y, b), expected) <= 0.01
    assert shares(walks) == [2**-8, 0]
    with asking(0.01), mock.patch.object(loosening.Loosened, "_is_within", return_value=True):
        assert error(laplace(x, y, b), expected) > 0.1


def test_nan_and_infinity_reach_the_same_rows():
    for special in (math.nan, math.inf):
        x, y, b = CUBE[:300].clone(), CUBE.clone(), WEIGHTS.clone()
        x[5], x[9], y[11] = math.nan, math.inf, math.inf
        with asking(0.01) as walks:
            assert error(laplace(x, y[12:], b[12:]), dense_laplace(x, y[12:], b[12:])) <= 0.01
            b[700] = special
            with portalazy.tolerance(0):
                expected = laplace(x, y, b)
            assert_close(laplace(x, y, b), expected, equal_nan=True)
        assert shares(walks)[0] > 0 and not expected.isfinite().any()


def test_selections_and_tolerances_near_rounding_keep_the_defaults_bits():
    def nearest():
        return Vi(CUBE).sqdist(Vj(CUBE)).Kmin_argKmin(5, dim=1)

    for compute, tolerance in ((nearest, 0.5), (lambda: laplace(CUBE, CUBE, WEIGHTS.abs()), 16 * 2.0**-23)):
        with asking(None):
            expected = compute()
        with asking(tolerance) as walks:
            assert_close(compute(), expected, rtol=0, atol=0)
        assert shares(walks) == [0]


REDUCTIONS = {
    "logsumexp": (lambda s, b: s.logsumexp(dim=1, weight=Vj(b)), lambda s, b: (s.exp() @ b).log()),
    "average": (lambda s, b: s.sumsoftmaxweight(Vj(b), dim=1), lambda s, b: s.softmax(1) @ b),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_exponentials_meet_the_tolerance_even_near_zero(name):
    lazy, dense = REDUCTIONS[name]
    x, rate, found = CUBE[:300], torch.tensor([100.0]), []
    scores = dense_scores(x, CUBE, rate)
    near_zero = {  # Weights with which the first row's result is 0.003.
        "logsumexp": torch.full((POINTS, 1), 1.003 / float(scores[0].exp().sum())),
        "average": (WEIGHTS - scores[0].softmax(0) @ WEIGHTS.double() + 0.003).float(),
    }
    for rows, b in ((slice(None), WEIGHTS.abs()), ([0] * 300, near_zero[name])):
        with asking(0.1) as walks:
            assert error(lazy(lazy_scores(x[rows], CUBE, rate), b), dense(scores[rows], b.double())) <= 0.1
        found += shares(walks)
    assert len(found) == 2 and 0 < found[1] < found[0] / 8


def test_each_gradient_measures_its_own_cancellation():
    x, y, rate = (each.clone().requires_grad_() for each in (CUBE[:400] + 1e-3, CUBE, torch.tensor([100.0])))
    expected = torch.autograd.grad(dense_scores(x, y, rate).exp().sum(), (x, y, rate))
    with asking(0.01) as walks:
        total = lazy_scores(x, y, rate).exp().sum(dim=1).sum()
        with portalazy.tolerance(None):
            found = torch.autograd.grad(total, (x, y, rate))
    assert all(error(a, b.double()) <= 0.01 for a, b in zip(found, expected, strict=True))
    forward, by_row, by_column = shares(walks)
    assert 0 < by_row == by_column < forward

    # Seeds that make the total for the rate vanish, which no sample of the rows can show.
    slopes = (dense_scores(x, y, rate).exp() * dense_scores(x, y, rate)).sum(1, keepdim=True).detach()
    seeds = (1 / slopes).float()
    seeds[200:] *= -1
    seeds[0] *= 1.003
    with asking(0.5) as walks:
        (*_, found) = torch.autograd.grad(lazy_scores(x, y, rate).exp().sum(dim=1), (x, y, rate), seeds)
    assert float(found) == pytest.approx(0.003 / 100, rel=0.1)
    assert shares(walks)[1] > 0 and shares(walks)[-1] == 0


def test_a_batch_under_a_mask_in_numpy():
    x, y, b = CUBE[:600].view(2, 300, 2), CUBE[:1400].view(2, 700, 2), WEIGHTS[:1400].view(2, 700, 1)
    rows, columns = np.arange(300) // 100, np.arange(700) // 234
    lazy = portalazy.numpy
    kernel = (-100 * lazy.Vi(x.numpy()).sqdist(lazy.Vj(y.numpy())).sqrt()).exp()
    with asking(0.01) as walks:
        found = kernel.masked(portalazy.masks.segments(rows, columns)) @ b.numpy()
    kept = torch.from_numpy(rows[:, None] == columns)
    assert error(torch.from_numpy(found), (dense_scores(x, y, torch.tensor(100)).exp() * kept) @ b.double()) <= 0.01
    assert len(walks) == 1 and shares(walks)[0] > 0


def test_chunks_and_devices_all_get_the_share_of_the_whole_call():
    small = SmallDevice(largest=16_000)
    small.overrides = FORCED
    with asking(0.01) as whole:
        laplace(CUBE, CUBE, WEIGHTS)
    for devices in (small, {forced(): 1, small: 1}):
        with asking(0.01, small) as walks, portalazy.use(devices):
            assert error(laplace(CUBE, CUBE, WEIGHTS), dense_laplace(CUBE, CUBE, WEIGHTS)) <= 0.01
        assert len(walks) > 1 and set(shares(walks)) == set(shares(whole)) != {0}


@simulated
def test_cuda_loosens_its_walks_but_not_in_a_graph(driver):
    x, y, b = CUBE[:40] * 0.2, CUBE[:200] * 0.2, WEIGHTS[:200].abs()
    with simulated_cuda_tensors(driver) as cuda, asking(0.1, backend("cuda:0").variant(overrides=FORCED)) as walks:
        found = laplace(x, y, b)
        with cuda.graph():
            laplace(x, y, b)
    assert 1e-6 < error(found, dense_laplace(x, y, b)) <= 0.1
    assert shares(walks) == [2**-5, 0]


def test_the_choice_of_a_tree_follows_the_tolerance_and_other_calls_launch_nothing_more():
    cpu = backend("cpu").variant(replace(backend("cpu").limits, compute_units=2, simd_bytes=64))
    x, rate, launched = torch.rand(30_000, 2), torch.tensor([30.0]), []
    with portalazy.use(cpu):
        assert "none, since" in repr(lazy_scores(x, x, rate).exp().explain())
        with portalazy.tolerance(0.1):
            assert "a walk of a tree" in repr(lazy_scores(x, x, rate).exp().explain())
            assert loosening.LABEL not in repr(lazy_scores(x, x, rate * 100).exp().explain())  # It is quick anyway.
            with mock.patch.object(cpu, "before_launch", lambda call, *_: launched.append(call)):
                for points, slope in ((x, rate / 30), (x[:2000], rate * 10)):
                    assert loosening.LABEL not in repr(lazy_scores(points, points, slope).exp().explain())
    assert not launched
