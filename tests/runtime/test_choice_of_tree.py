"""Which calls walk a tree, and what the decision costs. Most tests run the probe, and not the call."""

import math
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
import scipy.special
import torch
from cuda_shim.process import simulated
from cuda_shim.streams import simulated_cuda_tensors
from sorted_clouds import hard_clouds

import portalazy
import portalazy.torch
from portalazy._compiler.ir import ops
from portalazy._compiler.planning.dialect import CUDA
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._frontend.evaluation import reductions
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.devices.location import Location
from portalazy._runtime.host import HostMemory
from portalazy._runtime.launch.specialise import prepare
from portalazy._runtime.skipping import costs, probe, sampled_values, samples, special_estimates
from portalazy._runtime.strategies import dispatch, skipping
from portalazy.backends.cuda import H100
from portalazy.numpy import Vi, Vj
from tools.ports.recording import Recorder

POINTS = 20_000
RANDOM = np.random.default_rng(0)


@cache
def cpu():
    """The choice depends on the cores and on their vectors, so the tests fix those."""
    return backend("cpu").variant(replace(backend("cpu").limits, compute_units=2, simd_bytes=64))


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def request(formula, name, count=None):
    return reductions.request(formula._library, name, [formula._formula], formula.nbatchdims + 1, count)[:2]


def decision(formula, name="sum", count=None, device=None, **changes):
    """The reason for computing every pair, or "" for a tree; and the calls that the decision launched."""
    call, values = request(formula, name, count)
    device, launched = device or cpu(), []
    call = call._replace(device=device, **changes)
    with mock.patch.object(device, "before_launch", lambda call, *_: launched.append(call)):
        found = dispatch.decide(call, values, prepare(call, values), dispatch.SKIPPING)
    return (getattr(found[0], "reason", "") if found else probe.TOO_SMALL), launched


def distances(x, y=None):
    return Vi(x).sqdist(Vj(x if y is None else y))


def gauss(x, y, width):
    return (distances(x, y) / (-2 * width**2)).exp()


def pairs_of(calls):
    return sum(math.prod(call.batch) * call.rows * call.columns for call in calls)


@pytest.mark.parametrize(("name", "cloud"), hard_clouds(POINTS).items(), ids=hard_clouds(8))
def test_clouds_of_every_kind_gain(name, cloud):
    assert decision(distances(cloud), "argKmin", 10)[0] == ""
    assert (decision(gauss(cloud, cloud, 0.003))[0] == "") == (name != "one point")


def test_the_gain_is_found_from_ten_thousand_points_and_in_a_low_intrinsic_dimension():
    assert decision(distances(normal(10**4, 3), normal(10**4, 3)), "argKmin", 10)[0] == ""
    assert decision(distances(normal(10**4, 3), normal(10**4, 3)), "argmin")[0] == ""
    assert decision(gauss(normal(10**4, 3), normal(10**4, 3), 0.02) * Vj(normal(10**4, 1)))[0] == ""
    assert decision(distances(normal(POINTS, 3) @ normal(3, 12)), "argKmin", 10)[0] == ""


def test_a_call_that_cannot_gain_compiles_and_launches_nothing_more():
    x, y = normal(POINTS, 3), normal(POINTS, 3)
    refused = {
        "pairs matter": [(gauss(x, y, 1),), (-distances(x, y), "logsumexp"), (distances(x, y).rsqrt(),)],
        "too many dimensions": [(distances(normal(POINTS, 12)), "argKmin", 10), (gauss(*normal(2, POINTS, 16), 0.1),)],
        "have 40 dimensions": [(distances(normal(POINTS, 40)), "argmin")],
        "too small": [
            (distances(x[:2000]), "argmin"),
            (distances(x[:200], normal(10**6, 3)), "argKmin", 10),
            (distances(normal(10**6, 3), y[:200]), "argmin"),
            (distances(normal(4000, 200, 3)), "argmin"),
        ],
    }
    with mock.patch.object(type(cpu()), "compile", side_effect=AssertionError):
        for reason, cases in refused.items():
            for case in cases:
                found, launched = decision(*case)
                assert reason in found and not launched


def test_loose_bounds_are_found_out_by_a_small_probe():
    """Far from the origin, the three terms of an expanded square cancel, and their intervals do not."""
    x, y = Vi(normal(POINTS, 3) + 300), Vj(normal(POINTS, 3) + 300)
    reason, launched = decision((x | x) - 2 * (x | y) + (y | y), "argmin")
    assert "the bounds leave about 100%" in reason and 0 < pairs_of(launched) < 0.01 * POINTS**2


def test_a_batch_is_judged_by_several_entries():
    x, widths = normal(16, 4096, 3), np.full((16, 1, 1, 1), 0.02, np.float32)
    for wide, expected in ((0, ""), (14, "pairs matter")):
        widths[:wide] = 1
        reason, launched = decision(gauss(x, x, portalazy.numpy.LazyTensor(widths)))
        assert expected in reason and bool(reason) == bool(wide) and pairs_of(launched) < 0.02 * 16 * 4096**2


def test_a_large_array_is_not_copied_for_each_entry_of_a_batch():
    x, shared = normal(64, 8192, 3), np.zeros((1, 8192, 64), np.float32)
    assert "own sorted copy" in decision(gauss(x[:, :6000], x, 0.01) * (Vi(shared[:, :6000]) | Vj(shared)))[0]


class DeviceMemory(HostMemory):
    location = Location("cuda", 0)

    def __init__(self, is_capturing):
        self.is_capturing = lambda: is_capturing

    def inspect(self, array):
        raise AssertionError("The host waited for the GPU.")

    on_host = inspect


def test_a_gpu_is_not_waited_for_in_a_graph_or_a_short_call_and_a_hint_needs_no_wait():
    gpu = Recorder(CUDA, H100, PlanOverrides())
    for points, is_capturing, reason in ((10**6, True, "CUDA graph"), (90_000, False, "too short to wait")):
        distance, memory = distances(np.zeros((points, 3), np.float32)), DeviceMemory(is_capturing)
        formula = distance.masked(distance < 1)
        assert reason in decision(formula, device=gpu, memory=memory)[0]
        assert decision(formula, device=gpu, memory=memory, is_sparse=True) == ("", [])


@simulated
def test_a_probe_of_tensors_on_a_gpu_waits_and_a_graph_of_a_sparse_call_sorts_at_each_replay(driver):
    """The sizes are far below a GPU's, so the model of the costs is replaced."""
    x, y = torch.rand(2, 300, 2), torch.rand(1, 500, 2)
    free = costs.Costs(1, 1, 1, 0, 0, most_share=0.9, copied_bytes=0, fits=True)

    def counts(is_sparse):
        distance = portalazy.torch.Vi(x).sqdist(portalazy.torch.Vj(y))
        call, values = request(distance.masked(distance < 0.01), "sum")
        call = call._replace(device=backend("cuda:0"), is_sparse=is_sparse)
        strategy = skipping.choose(call, values, prepare(call, values))
        assert isinstance(strategy, skipping.Skipping)
        return strategy.run(None)[0][0][..., 0]

    def expected():
        squares = (x[:, :, None] - y[:, None]).square().sum(-1)
        return (squares * (squares < 0.01)).sum(-1)

    with (
        mock.patch.object(costs, "of", return_value=free),
        mock.patch.object(probe, "_FEWEST_SAMPLED_POINTS", 140),
        simulated_cuda_tensors(driver) as cuda,
    ):
        probed, waits = counts(False), cuda.waits
        with cuda.graph() as replay:
            captured = counts(True)
        assert cuda.waits == waits > 0
        before = expected()
        y.copy_(y.flip(1) * 0.7)
        replay()
    torch.testing.assert_close((probed, captured), (before, expected()))


@pytest.mark.parametrize(("share", "walks"), [(0.09, True), (0.11, False)])
def test_a_gpu_must_be_spared_nine_pairs_in_ten(share, walks):
    formula = distances(np.zeros((3 * 10**6, 1), np.float32))
    with mock.patch.object(probe, "share_visited", return_value=share):
        assert (decision(formula, "argmin", device=Recorder(CUDA, H100, PlanOverrides()))[0] == "") == walks


def test_a_device_without_room_for_the_sort_computes_every_pair():
    small = cpu().variant(replace(cpu().limits, max_allocation=14 * POINTS))
    assert "no room" in decision(distances(normal(POINTS, 3)), "argKmin", 10, small)[0]


def test_tolerance_0_skips_only_what_a_sparse_mask_drops():
    x = normal(POINTS, 3)
    formula = gauss(x, x, 0.01).masked(distances(x) < 0.25)
    call, values = request(formula, "sum")
    with portalazy.tolerance(0):
        assert decision(formula) == ("the tolerance is 0", [])
        call = call._replace(device=cpu(), is_sparse=True)
        masked = skipping.choose(call, values, prepare(call, values)).walks[0][0].sorted_call()
    narrow = masked.with_tree(only_conditions=False)
    assert 0.2 > probe.share_visited(masked) > 2 * probe.share_visited(narrow)


def test_the_whole_way_gives_the_plain_results_and_its_probe_shares_its_kernel():
    x, y = torch.randn(12_000, 3, requires_grad=True), torch.randn(11_000, 3, requires_grad=True)

    def softmin():
        found = (portalazy.torch.Vi(x).sqdist(portalazy.torch.Vj(y)) * -300).logsumexp(dim=1)
        return found, *torch.autograd.grad(found.sum(), (x, y))

    walks = []
    watch = mock.patch.object(cpu(), "before_launch", lambda call, _, prepared: walks.append((call, prepared.known)))
    with portalazy.use(cpu()):
        with portalazy.tolerance(0):
            expected = softmin()
        with watch:
            found = softmin()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)
    probes, calls = (
        {(c.program, known) for c, known in walks if c.tree and c.tree.counts_visits == kind} for kind in (1, 0)
    )
    assert len(calls) == 3 and probes == calls


def test_explain_counts_the_pairs_of_a_walk_on_the_true_values_of_hoisted_parts():
    x = normal(POINTS, 3)
    looked_up = portalazy.lookup(x, Vi(np.arange(POINTS)[:, None]))
    with portalazy.use(cpu()):
        for rows in (Vi(x), looked_up):
            distance = rows.sqdist(Vj(x))
            explained = distance.masked(distance < 0.25).explain()
            kept = POINTS * (np.square(x[:200, None] - x).sum(-1) < 0.25).sum(1).mean()
            assert kept < int(str(explained).partition("a tree computes ")[2].split()[0]) < 8 * kept
            assert explained.plan.walk == "tree" and ("first" in str(explained)) == (rows is looked_up)


def test_explain_says_why_no_pair_is_skipped_and_compiles_nothing_for_that():
    x = normal(POINTS, 3)
    paired = portalazy.numpy.Vij(normal(100, POINTS)) * gauss(x[:100], x, 0.01)
    reasons = {
        "there is no bound for a table": paired,
        "about 100% of the pairs matter": gauss(x, x, 9),
        "the call is too small": gauss(x[:50], x[:50], 0.01),
    }
    with portalazy.use(cpu()), mock.patch.object(type(cpu()), "compile", side_effect=AssertionError):
        for reason, formula in reasons.items():
            assert f"skipping none, since {reason}" in str(formula.explain())
        with portalazy.tolerance(0):
            assert "skipping none, since the tolerance is 0" in str(gauss(x, x, 0.01).explain())


def test_samples_are_spread_and_follow_no_lattice():
    picked = samples.spread(64 * 1000, 1000)
    assert np.array_equal(picked // 64, np.arange(1000))
    assert np.bincount(picked % 8).min() > 90 and len(set(picked % 64)) == 64
    assert np.array_equal(samples.spread(5, 9), np.arange(5))


def test_numpy_gives_the_kernels_values():
    x, y, w = torch.rand(2, 5, 2), torch.rand(1, 7, 2).bfloat16(), torch.rand(3, 2)
    u = portalazy.torch.Vi(x) - portalazy.torch.Vj(y)
    parts = [u.sigmoid(), u.relu().rsqrt(), u.clamp(-0.1, 0.2), u.atan2(u[0]), (u > 0) * u.max(-1), u % 0.3, u @ w.T]
    formula = torch.cat(parts, -1)
    call, values = request(formula, "sum")
    with np.errstate(all="ignore"):
        (found,) = sampled_values.Sample(call, values, np.array([1, 4]), np.arange(7))(*call.program.values)
    np.testing.assert_allclose(found.transpose(1, 2, 0), formula.dense()[[0, 1], [1, 4]], rtol=1e-4, atol=1e-6)


def test_estimates_of_special_functions_have_the_right_size():
    x, renamed = np.array([0.01, 0.3, 1.9, 5.0, 24.0]), {"lgamma": "gammaln"}
    for name, estimate in special_estimates.ESTIMATES.items():
        operands = (np.full(1, 3.0), x) if name.endswith(("v", "ve", "zeta")) else (x,)
        expected = getattr(scipy.special, renamed.get(name, name.removeprefix("bessel_")))(*operands)
        oscillates = name.startswith(("bessel_j", "bessel_y"))
        np.testing.assert_allclose(estimate(*operands), expected, rtol=0.4, atol=0.25 * oscillates, err_msg=name)


def test_numpy_has_every_operation_that_a_user_can_differentiate():
    known = sampled_values._ELEMENTWISE
    missing = [name for name, op in ops.ELEMENTWISE_OPS.items() if op.derivative and not callable(op.code)]
    assert set(missing) <= known.keys() <= ops.ELEMENTWISE_OPS.keys()
