"""Sums to a tolerance, by a far field: each result is compared with dense float64, and must have been approximated."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from cuda_shim.process import simulated
from cuda_shim.streams import simulated_cuda_tensors
from far_fields import CLOUDS, KERNELS, WEIGHTS, error, forced, inverse, sqdist
from hypothesis import given, settings
from hypothesis import strategies as st
from small_devices import SmallDevice

import portalazy
from portalazy import masks
from portalazy._frontend.evaluation import worth_hoisting
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.far_field import method, planning
from portalazy.conformance import far_fields as conformance
from portalazy.torch import LazyTensor, Pm, Vi, Vj


@pytest.fixture(autouse=True)
def few_orders(monkeypatch):
    """Each order compiles kernels of its own."""
    monkeypatch.setattr(planning, "_ORDERS", {1: (8, 8), 2: (6, 6), 3: (4, 4)})


def summed(formula, rows, columns, *others, lazy=True):
    """The sums over j of `formula(*rows, *columns, *others)`, lazily or in dense float64."""
    if lazy:
        sides = [LazyTensor(a.unsqueeze(-2)) for a in rows] + [LazyTensor(a.unsqueeze(-3)) for a in columns]
        return formula(*sides, *map(Pm, others)).sum(rows[0].ndim - 1)
    sides = [a.double().unsqueeze(-2) for a in rows] + [a.double().unsqueeze(-3) for a in columns]
    return formula(*sides, *(a.double() for a in others)).sum(-2)


def check(formula, rows, columns, *others, tolerance=1e-3, least_share=0.3, **options):
    with forced(tolerance, **options) as shares:
        found = summed(formula, rows, columns, *others)
    expected = summed(formula, rows, columns, *others, lazy=False)
    assert found.shape == expected.shape and found.is_contiguous()
    assert error(found, expected) <= tolerance and min(shares) > least_share
    return shares


def cauchy(x, y, b):
    return b / (1 + 30 * sqdist(x, y))


def clouds(rows=900, columns=1100, width=1):
    return [torch.rand(rows, 2)], [torch.rand(columns, 2), torch.randn(columns, width)]


@pytest.mark.parametrize("kernel", ["coulomb", "matern", "two scales", "mirrored"])
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    shapes=st.lists(st.sampled_from(sorted(set(CLOUDS) - {"plane"})), min_size=1, max_size=2),
    weights=st.sampled_from(sorted(WEIGHTS)),
    sizes=st.tuples(st.integers(1, 1500), st.integers(1, 1500)),
    digits=st.floats(1, 5),
    scale=st.floats(0.01, 10),
    seed=st.integers(0, 2**20),
)
def test_the_tolerance_is_kept(kernel, shapes, weights, sizes, digits, scale, seed):
    torch.manual_seed(seed)
    points = [CLOUDS[shape](size, 2) for shape, size in zip(shapes, sizes, strict=False)]
    x, y = points[0], points[-1]
    b, formula = WEIGHTS[weights](len(y), 1), lambda x, y, b: KERNELS[kernel](x, y, scale) * b
    with forced(10**-digits):
        found = summed(formula, [x], [y, b])
    with portalazy.tolerance(0):
        expected = summed(formula, [x], [y, b]).double()
    assert (found - expected).norm() <= 10**-digits * expected.norm()


def test_every_backend_keeps_it(device):
    check(cauchy, *clouds(), device=device)


@simulated
def test_cuda_takes_one_for_host_arrays_and_for_its_own_but_not_in_a_graph(driver):
    case, gpu, arrays = conformance.CASES[-1], backend("cuda:0"), clouds(40, 50)
    assert not conformance.check(replace(case, has_gradient=False), gpu, torch.device("cpu")).failures
    with simulated_cuda_tensors(driver) as cuda:
        assert not conformance.check(case, gpu, torch.device("cpu")).failures
        with forced(1e-2, gpu) as shares, cuda.graph():
            summed(cauchy, *arrays)
    assert not shares


def test_several_devices_share_the_blocks_and_threads_share_nothing():
    arrays, devices = clouds(), {SmallDevice("one"): 1, SmallDevice("two"): 1}

    def found(tolerance):
        with portalazy.use(devices), portalazy.tolerance(tolerance):
            return error(summed(cauchy, *arrays), summed(cauchy, *arrays, lazy=False)) / tolerance

    for device in devices:
        device.overrides = replace(device.overrides, far_field=True, leaf=32)
    with ThreadPoolExecutor(2) as pool:
        assert all(0.01 < ratio <= 1 for ratio in pool.map(found, (1e-2, 1e-3, 1e-4, 1e-2)))
    assert all(device.calls for device in devices)


@pytest.mark.parametrize("free", [25_000, 40_000])
def test_a_device_whose_memory_runs_out_computes_every_pair(free):
    arrays, device = clouds(), SmallDevice(free=free)
    with forced(1e-3, device) as shares:
        found = summed(cauchy, *arrays)
    assert error(found, summed(cauchy, *arrays, lazy=False)) <= 1e-5 and not shares


def test_dipoles_and_weights_of_both_sides_in_three_dimensions():
    def field(x, m, q, y, n):
        r, inverse_r = x - y, inverse(sqdist(x, y))
        return q * (r * (r * n).sum(-1, keepdim=True) * inverse_r**3 + (m - n) * inverse_r)

    x, y = CLOUDS["sphere"](900, 3), CLOUDS["normal"](700, 3) + 1.5
    check(field, [x, torch.randn(900, 3), torch.rand(900, 1)], [y, torch.randn(700, 3)], tolerance=1e-2)


def test_float64_on_a_line_with_many_right_hand_sides(monkeypatch):
    monkeypatch.setattr(planning, "_ORDERS", {1: (18, 18)})
    x, y, b = torch.rand(600, 1).double(), torch.randn(500, 1).double(), torch.randn(500, 20).double()
    check(lambda x, y, b: (x - y).abs().log() * b, [x], [y, b], tolerance=1e-10)


def test_gradients_of_two_orders_in_points_weights_and_parameters():
    (x,), (y, b) = clouds(500, 600)
    inputs = [each.requires_grad_() for each in (x, y, b, torch.tensor([0.2]))]
    seed, direction = torch.randn(500, 1), torch.randn(500, 2)

    def derivatives(lazy):
        out = summed(lambda x, y, b, s: (-sqdist(x, y) / s).exp() * b, [x], [y, b], inputs[3], lazy=lazy)
        first = torch.autograd.grad(out, inputs, seed.to(out.dtype), create_graph=True)
        return *first, *torch.autograd.grad(first[0], x, direction)

    with forced(1e-3) as shares:
        found = derivatives(True)
    assert max(map(error, found, derivatives(False))) <= 1e-3
    assert len(shares) == 5 and min(shares) > 0.3


def test_a_batch_of_clouds_and_a_batch_of_weights():
    (x,), (y, _) = clouds(300, 400)
    assert len(check(cauchy, [torch.rand(2, 1, 300, 2)], [y[None, None], torch.randn(1, 2, 400, 1)])) == 4
    assert (
        len(check(cauchy, [x[None]], [y[None], torch.randn(3, 400, 1) * torch.tensor([1, 1e6, 1e-6])[:, None, None]]))
        == 1
    )


def test_each_cloud_of_a_ragged_batch_has_a_far_field_of_its_own():
    (x,), (y, b) = clouds(1000, 1100)
    of_rows, of_columns = torch.randint(3, (1000,)), torch.randint(1, 4, (1100,))
    y.requires_grad_()
    with forced(1e-3, leaf=16) as shares:
        found = cauchy(Vi(x), Vj(y), Vj(b)).masked(masks.segments(of_rows, of_columns)).sum(1)
        (gradient,) = torch.autograd.grad(found.sum(), y)
    expected = (cauchy(x.double()[:, None], y.double(), b) * (of_rows[:, None] == of_columns)[..., None]).sum(1)
    assert error(found, expected) <= 1e-3 and error(gradient, *torch.autograd.grad(expected.sum(), y)) <= 1e-3
    assert len(shares) == 4 and min(shares) > 0.3


def test_a_sum_over_both_axes_keeps_it_when_its_rows_cancel():
    (x,), (y, b) = clouds()
    u, exact = torch.randn(900, 1), summed(cauchy, [x], [y, b], lazy=False)
    u -= (0.9 * (u * exact).sum() * exact / exact.square().sum()).float()
    with forced(1e-2) as shares:
        found = (cauchy(Vi(x), Vj(y), Vj(b)) * Vi(u)).sum((0, 1))
    assert error(found, (u * exact).sum()) <= 1e-2 and shares


def test_a_gradient_keeps_it_when_the_batch_entries_cancel():
    (x,), (y, b) = clouds(500, 600)
    x = torch.stack([x, (x + 3e-3 * torch.randn(500, 2))])
    seed = torch.randn(500, 1) * torch.tensor([1, -1])[:, None, None]

    def gradient(lazy):
        return torch.autograd.grad(summed(cauchy, [x], [y[None], b.requires_grad_()[None]], lazy=lazy), b, seed)[0]

    with forced(1e-2) as shares:
        found = gradient(True)
    assert error(found, gradient(False)) <= 1e-2 and len(shares) > 4


def test_a_gradient_keeps_it_when_the_uses_of_one_array_cancel():
    """The gradient of a graph's energy is nearly 0 for a nearly constant signal, but two of its three terms are not."""
    x, u = torch.rand(500, 2), (1 + 0.003 * torch.randn(500, 1)).requires_grad_()

    def gradient(rows, columns):
        return torch.autograd.grad(cauchy(rows(x), columns(x), rows(u) * (rows(u) - columns(u))).sum(1).sum(), u)[0]

    with forced(1e-2):
        found = gradient(Vi, Vj)
    assert error(found, gradient(lambda a: a.double()[:, None], torch.Tensor.double)) <= 1e-2


def test_the_gradient_for_a_layer_on_each_point_stays_exact(monkeypatch):
    """A large call hoists the layer. Its gradient then adds up those for the points, which no check can foresee."""
    monkeypatch.setattr(worth_hoisting, "_HOST_CALL_WORK", 0)
    (x,), (y, b) = clouds(300, 400)
    layer = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))

    def gradient():
        return torch.autograd.grad(cauchy(layer(Vi(x)), layer(Vj(y)), Vj(b)).sum(1).sum(), layer[0].bias)[0]

    with forced(1e-2) as shares:
        found = gradient()
    assert len(shares) == 1 and error(found, gradient().double()) <= 1e-4


def test_a_length_that_scales_each_point_keeps_the_far_field_of_its_gradient(monkeypatch):
    monkeypatch.setattr(worth_hoisting, "_HOST_CALL_WORK", 0)
    monkeypatch.setattr(worth_hoisting.far_field, "LEAST_WORK", 0)
    (x,), (y, b) = clouds(500, 600)
    length = torch.tensor([2.0, 3.0], requires_grad=True)

    def gradient(lazy):
        out = summed(lambda x, y, b, length: cauchy(x / length, y / length, b), [x], [y, b], length, lazy=lazy)
        return torch.autograd.grad(out.square().sum(), length)[0]

    with forced(1e-2) as shares:
        found = gradient(True)
    assert len(shares) == 2 and error(found, gradient(False).double()) <= 1e-2


def test_points_that_are_written_twice_count_once():
    (x,), (y, b) = clouds()
    x.requires_grad_()

    def results(rows, columns):
        out = (cauchy(rows(x), columns(y), columns(b)) * cauchy(rows(x), columns(y.clone()), 1)).sum(1)
        return out, *torch.autograd.grad(out.square().sum(), x)

    with forced(1e-3) as shares:
        found = results(Vi, Vj)
    assert max(map(error, found, results(lambda a: a.double()[:, None], torch.Tensor.double))) <= 1e-3
    assert len(shares) == 2


def test_a_bad_index_or_divisor_is_an_error_just_where_it_is_without_a_tolerance():
    (x,), (y, b) = clouds()
    K, numbers = cauchy(Vi(x), Vj(y), 1), Vj(torch.arange(1101)[1:, None])
    weighted = K * portalazy.lookup(b, numbers)
    with forced(1e-3):
        found = weighted.masked(numbers < 1100).sum(1)
        with pytest.raises(IndexError):
            weighted.sum(1)
        with pytest.raises(ZeroDivisionError):
            (K * (1 // Pm(torch.tensor([0])))).sum(1)
    assert error(found, summed(cauchy, [x], [y[:-1], b[1:]], lazy=False)) <= 1e-3


def test_a_weight_may_be_in_an_exponent_or_a_divisor():
    x, y = torch.rand(500, 3), torch.rand(600, 3)
    formula = lambda x, f, y, g, m: (f - (sqdist(x, y) - g) / 2).exp() / (m * (1 + sqdist(x, y)))  # noqa: E731
    check(formula, [x, torch.rand(500, 1)], [y, torch.randn(600, 1), 1 + torch.rand(600, 1)], tolerance=1e-2)


def test_a_point_may_be_kept_from_itself():
    x, b = torch.rand(700, 2), torch.randn(700, 1)
    x[1] = x[0]  # Equal points that are not the same one do meet.
    K, numbers = 1 / (1e-4 + Vi(x).sqdist(Vj(x))), torch.arange(700)[:, None]
    expected = (1 / (1e-4 + sqdist(x.double()[:, None], x.double()))[..., 0]).fill_diagonal_(0) @ b.double()
    for mask in (~masks.band(0), Vi(numbers) != Vj(numbers)):
        with forced(1e-3, leaf=16) as shares:
            assert error(K.masked(mask) @ b, expected) <= 1e-3
        assert min(shares) > 0.3
    with forced(1e-4):
        K = 1 / (1e-4 + Vi(x.requires_grad_()).sqdist(Vj(x)))
        assert "compares labels" in str(K.masked(Vi(numbers // 2) != Vj(numbers // 2)).explain())


@pytest.mark.parametrize(("length", "weight"), [(1e-12, 1e20), (1e12, 1e-25)])
def test_units_and_offsets_do_not_matter(length, weight):
    (x,), (y, b) = clouds()
    formula = lambda x, y, b: b / (1 + sqdist(x, y) * (30 / length**2))  # noqa: E731
    check(formula, [(x + 500) * length], [(y + 500) * length, b * weight], tolerance=1e-4)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("spoilt", range(3))
def test_nan_and_infinity_reach_the_same_rows(spoilt, value):
    (x,), (y, b) = clouds()
    (x, y, b)[spoilt][77, 0] = value
    with forced(1e-2):
        found = summed(cauchy, [x], [y, b])
    torch.testing.assert_close(found, summed(cauchy, [x], [y, b]), equal_nan=True, rtol=0, atol=0)


def test_a_pole_that_one_pair_meets_is_not_smoothed_over():
    (x,), (y, b) = clouds()
    x[5] = y[9]
    with forced(0.1):
        found = summed(lambda x, y, b: b * (1 + 1e-20 / sqdist(x, y)), [x], [y, b])
    assert found.isinf().nonzero().tolist() == [[5, 0]]


def test_a_narrow_peak_away_from_equal_points_is_not_smoothed_over(monkeypatch):
    """One pair is on the peak, so only the bounds can find it: neither a probe nor a checked row meets it."""
    monkeypatch.setattr(method, "_CHECKED_ROWS", 1)
    (x,), (y, b) = clouds()
    x[5], b[9] = 1 - y[9], 1
    check(lambda x, y, b: KERNELS["mirrored"](x, y, 1e-6) * b, [x], [y, b], tolerance=1e-4)


FEATURES = "ring", "hat", "shell", "slope", "cut"


@pytest.mark.parametrize("feature", FEATURES)
def test_a_narrow_feature_on_a_background_is_not_smoothed_over(feature, monkeypatch):
    """One pair meets it, so only the bounds can find it. All features are in one formula, which is compiled once."""
    monkeypatch.setattr(method, "_CHECKED_ROWS", 1)
    (x,), (y, _) = clouds(300, 200)
    if feature == "slope":  # It is 0 at the nearest points. In a flat cloud, some probes never leave those.
        x[:, 1], y[:, 1] = 0, 0
        x[5, 0] = y[9, 0] + 1e-4
    if feature == "cut":
        x[5], y[9] = 0, 1

    def formula(x, y, b, shift, scales, heights):
        u = (sqdist(x, y).sqrt() + shift) * 1e4
        ring, hat = (-((u * scales) ** 2)).exp().sum(-1, keepdim=True), (1 - u.abs()).relu()
        shell = (4 * u + 4).sigmoid() - (4 * u - 4).sigmoid()
        slope = 3e4 * (x - y).sum(-1, keepdim=True) * (-1e8 * sqdist(x, y)).exp()
        cut = torch.atan2(1.99 - sqdist(x, y), 9 - 18 * heights[4:])
        return b * (1000 + sum(heights[k : k + 1] * each for k, each in enumerate((ring, hat, shell, slope, cut))))

    heights = torch.tensor([feature == each for each in FEATURES]).float()
    b, scales = (torch.arange(200) == 9).float()[:, None], torch.tensor([1, 1e-5])  # A wide ring is beside the other.
    check(formula, [x], [y, b], -sqdist(x[5], y[9]).sqrt(), scales, heights, tolerance=1e-5)


@pytest.mark.parametrize(
    "feature",
    [
        lambda u: (u + 1).relu() - 2 * u.relu() + (u - 1).relu(),
        lambda u: (u * u + 1).sqrt() - u.abs(),
        lambda u: 9 * torch.special.i1e(u + 1),
    ],
    ids=["kinks", "root", "bessel"],
)
def test_a_narrow_feature_with_no_peak_or_step_among_its_parts_is_found_too(feature, monkeypatch):
    """Each has a formula of its own, since another feature's parts would give it away."""
    monkeypatch.setattr(method, "_CHECKED_ROWS", 1)
    x, y = torch.rand(300, 2).double(), torch.rand(200, 2).double()
    b, radius = (torch.arange(200) == 9).double()[:, None], sqdist(x[5], y[9]).sqrt()
    check(lambda x, y, b, r: b * (1000 + feature((sqdist(x, y).sqrt() - r) * 1e4)), [x], [y, b], radius, tolerance=3e-6)


def test_a_miss_is_refined_and_at_last_computed_exactly(monkeypatch):
    arrays = clouds()
    monkeypatch.setattr(method, "_AIM", 30)
    check(cauchy, *arrays, tolerance=1e-4)
    monkeypatch.setattr(method, "_ATTEMPTS", 1)
    with forced(1e-4) as shares:
        found = summed(cauchy, *arrays)
    assert not shares and torch.equal(found, summed(cauchy, *arrays))


def test_a_solve_builds_its_structure_once_and_converges(monkeypatch):
    built, build = [], planning.Planner.structure
    monkeypatch.setattr(planning.Planner, "structure", lambda *given: built.append(1) or build(*given))
    x, b = torch.rand(800, 2), torch.rand(800, 1, requires_grad=True)
    with forced(1e-3) as shares:
        a = cauchy(Vi(x), Vj(x), 1).solve(b, alpha=3.0, preconditioner=None)
        assert len(built) == 1 and len(shares) > 10
        (gradient,) = torch.autograd.grad(a, b, seed := torch.randn(800, 1))
    matrix = cauchy(x.double()[:, None], x.double(), 1)[..., 0] + 3 * torch.eye(800)
    assert error(matrix @ a.double(), b) <= 1e-3 and error(matrix @ gradient.double(), seed) <= 1e-3
    assert len(built) == 2 and min(shares) > 0.3  # The gradient's matrix is the transpose.


def test_a_solve_keeps_it_whatever_the_scale_of_each_system_or_factor():
    x, b, scales = torch.rand(600, 2), torch.randn(2, 600, 1), torch.tensor([1, 1e-12])[:, None, None]
    points = torch.stack([x, x.flip(1)])
    dense = cauchy(points.double()[:, :, None], points.double()[:, None], 1)[..., 0]
    shift = 3 * torch.eye(600)
    K = cauchy(Vi(points), Vj(points), 1)
    with forced(1e-3) as shares:
        a = (K * Pm(scales)).solve(b, alpha=3 * scales, eps=1e-4, preconditioner=None)
        product = cauchy(Vi(x), Vj(x), 1e6) @ cauchy(Vi(x), Vj(x), 1e-8)
        factored = product.solve(b[0], alpha=3.0, eps=1e-4, preconditioner=None)
    assert max(map(error, (dense + shift) @ (scales * a).double(), b)) <= 1.1e-3 and max(shares) > 0.3
    assert error((dense[0] @ dense[0] / 100 + shift) @ factored.double(), b[0]) <= 1.1e-3


def reason(formula, tolerance=1e-3, reduction="sum"):
    with portalazy.use("cpu"), portalazy.tolerance(tolerance):
        lines = str(formula.explain(reduction)).splitlines()
    return next(line for line in lines if line.startswith("far field"))


def test_explain_gives_the_method_or_the_reason_against_it():
    x, b, wide = torch.rand(200_000, 2), torch.randn(200_000, 1), torch.rand(200_000, 8)
    K, D = cauchy(Vi(x), Vj(x), Vj(b)), Vi(x).sqdist(Vj(x))
    assert "order 6, with 36 proxies" in reason(K) and "pairs for each point" in reason(K)
    assert "within the formula's rounding" in reason(K, 1e-7)
    assert "too small" in reason(K[:100, :100]) and "too small" in reason(K[:5000, :5000])
    assert "8 values of a point" in reason(cauchy(Vi(wide), Vj(wide), Vj(b)))
    assert "not smooth enough" in reason((D * 3000).cos() * Vj(b))
    assert "rounding" in reason(cauchy(Vi(x.bfloat16()), Vj(x.bfloat16()), 1))
    assert "depends on integers" in reason(K.dropout(0.1))
    assert "has no bounds" in reason(K * (1 + (8 * D).long() ^ 5))
    assert "skipping the others is faster" in reason((-3e4 * D).exp() * Vj(b))
    assert "only sums" in reason(D, reduction="min")
    assert "a pattern" in reason(K.masked(masks.causal()))
    with portalazy.use(SmallDevice(memory=2**24)), portalazy.tolerance(1e-3):
        assert "no room" in str(K.explain())


def test_a_large_call_takes_a_far_field_unasked_and_repeats_its_bits(monkeypatch):
    monkeypatch.setenv("PORTALAZY_TOLERANCE", "1e-3")
    random = np.random.default_rng(0)
    x, b = random.random((100_000, 2), "float32"), random.standard_normal((100_000, 1), "float32")
    K = 1 / (1 + 30 * portalazy.numpy.Vi(x).sqdist(portalazy.numpy.Vj(x)))
    found = K @ b
    expected = summed(cauchy, [torch.tensor(x[:50])], [torch.tensor(x), torch.tensor(b)], lazy=False)
    assert 3e-6 < error(torch.tensor(found[:50]), expected) <= 1e-3 and found.flags.owndata
    assert np.array_equal(found, K @ b)
