"""Histograms, quantiles, reductions over both axes and products, against dense torch and NumPy."""

import itertools
import math
import re
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from cuda_shim.process import simulated
from far_fields import error, forced
from hard_conditions import shortest_launches
from small_devices import SmallDevice
from torch.testing import assert_close

import portalazy
import portalazy.numpy as lazy_numpy
from portalazy import masks
from portalazy._compiler.codegen.sinks import histogram
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._frontend.evaluation import histograms, worth_hoisting
from portalazy._runtime.devices import automatic
from portalazy._runtime.devices.discovery import backend
from portalazy.torch import Vi, Vj


def sums(x, y):
    """The lazy and the dense matrix of `x_i + y_j`, which have the same bits."""
    rows, columns = (Vi, Vj) if isinstance(x, torch.Tensor) else (lazy_numpy.Vi, lazy_numpy.Vj)
    return rows(x[..., None]) + columns(y[..., None]), x[..., :, None] + y[..., None, :]


def around(edges, dtype="float32"):
    """Each edge in that dtype, the three floats on either side of it, and the special values."""
    below = above = np.asarray(edges, dtype)
    found = [below, np.array([np.nan, np.inf, -np.inf, 0.0, -0.0], dtype)]
    for _ in range(3):
        below, above = np.nextafter(below, -np.inf, dtype=dtype), np.nextafter(above, np.inf, dtype=dtype)
        found += below, above
    return np.concatenate(found)


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


def doubles(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def gradients(result, inputs, order=1):
    """The result and its derivatives up to that order, each of a fixed mixture of the order before."""
    found = last = [result]
    for _ in range(order):
        loss = sum((each.flatten() * torch.arange(1, each.numel() + 1).cos()).sum() for each in last)
        last = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
        found = [*found, *last]
    return found


EDGES = {
    "even": np.linspace(0.1, 7.3, 101),
    "far from 0": np.linspace(1000, 1001, 101),
    "narrower than floats": np.linspace(1000, 1000.001, 101),
    "geometric": np.geomspace(1e-3, 1e3, 101),
    "uneven": np.r_[-np.inf, -1, -1, 0, np.arange(1, 120) ** 3 / 7, np.inf],
}


@pytest.mark.parametrize("is_root", [False, True])
@pytest.mark.parametrize("name", EDGES)
def test_values_at_and_beside_the_edges_fall_where_numpy_puts_them(name, is_root):
    edges = EDGES[name]
    lazy, dense = sums(around(edges**2 if is_root else edges), np.zeros(2, "float32"))
    with np.errstate(invalid="ignore"):
        lazy, dense = (lazy.sqrt(), np.sqrt(dense)) if is_root else (lazy, dense)
    assert_same(np.histogram(lazy, edges)[0], np.histogram(dense[~np.isnan(dense)], edges)[0])


@pytest.mark.parametrize("bounds", [(0.1, 7.3), (-3, 1e-3), (2, 2)])
def test_a_number_of_bins_gives_the_edges_and_counts_of_each_library(bounds):
    x, y = around(np.linspace(*bounds, 78)), np.zeros(2, "float32")
    lazy, dense = sums(x, y)
    for got, expected in zip(lazy.histogram(77, bounds), np.histogram(dense, 77, bounds), strict=True):
        assert_same(got, expected)
    lazy, dense = sums(torch.from_numpy(x), torch.from_numpy(y))
    got, expected = (torch.histogram(each, 77, range=bounds) for each in (lazy, dense))
    assert_same(got.hist, expected.hist.long())
    assert_same(got.bin_edges, expected.bin_edges)
    if bounds[0] < bounds[1]:
        assert_same(torch.histc(lazy, 77, *bounds), torch.histc(dense, 77, *bounds).long())


def test_the_range_is_by_default_that_of_the_values():
    lazy, dense = sums(torch.randn(70), torch.randn(50))
    assert_close(*(tuple(torch.histogram(each, density=True)) for each in (lazy, dense)))
    assert_same(torch.histc(lazy), torch.histc(dense).long())


def test_integers_are_binned_and_ranked_exactly():
    lazy, dense = sums(np.arange(-20, 50), np.arange(9) ** 2)
    for bins in (np.arange(-3, 99), np.linspace(-0.5, 60.2, 90)):
        assert_same(lazy.histogram(bins)[0], np.histogram(dense, bins)[0])
    lazy, dense = sums(torch.arange(-20, 50) + 2**60, torch.arange(9) ** 2)
    assert_same(lazy.median(), dense.median())
    assert lazy.histogram([2**60 - 20, 2**60 - 19, 2**60 + 113])[0].tolist() == [1, 629]


def test_very_many_bins_take_several_passes(monkeypatch):
    monkeypatch.setattr(histograms, "_MOST_BINS_IN_A_PASS", 128)
    edges = np.linspace(0, 1, 384)
    lazy, dense = sums(around(edges)[5:], np.zeros(2, "float32"))
    assert_same(lazy.histogram(edges)[0], np.histogram(dense[~np.isnan(dense)], edges)[0])


def test_a_weight_has_derivatives_in_each_batch_entry():
    inputs = x, y, w = doubles(2, 30), doubles(2, 21), doubles(2, 21)
    lazy, dense = sums(x, y)
    is_inside = torch.bucketize(dense.detach(), edges := torch.linspace(-1, 2, 8).double())[..., None] == torch.arange(
        1, 8
    )
    got = lazy.histogram(edges, weight=(lazy * Vj(w[..., None])).sin(), dim=(-2, -1))[0]
    expected = ((dense * w[:, None]).sin()[..., None] * is_inside).sum((1, 2))
    assert_close(gradients(got**2, inputs, 2), gradients(expected**2, inputs, 2), rtol=1e-11, atol=1e-11)


def test_equal_weights_in_one_bin_add_up_accurately():
    lazy, _ = sums(torch.zeros(70), torch.zeros(100_000))
    assert lazy.histogram(1, (-1, 1), weight=0.1)[0].item() == pytest.approx(700_000, rel=1e-6)


def test_a_number_as_a_weight_has_the_values_precision():
    lazy, _ = sums(torch.zeros(3).double(), torch.zeros(1).double())
    assert_close(
        lazy.histogram(1, (-1, 1), weight=0.1)[0], torch.tensor([0.3], dtype=torch.float64), atol=1e-15, rtol=0
    )


def test_integer_results_of_a_large_formula_that_has_gradients(monkeypatch):
    """To choose what to compute once for each point, a large call prices its gradient. These calls have none."""
    monkeypatch.setattr(worth_hoisting, "_HOST_CALL_WORK", 0)
    lazy = Vi(doubles(30, 1)).sin() + Vj(doubles(20, 1)).sin()
    dense = lazy.dense()
    assert_close(lazy.median(), dense.median())
    assert_close((lazy > -1).prod(1)[:, 0], (dense > -1).prod(1))


def test_a_narrow_range_skips_pairs_and_matches_a_tree_of_scipy():
    from scipy.spatial import cKDTree

    x = np.random.default_rng(0).integers(0, 1024, (30_000, 3)).astype("float32")
    offsets = lazy_numpy.Vi(x) - lazy_numpy.Vj(x)
    distances, edges = (offsets - 1024 * (offsets / 1024).round()).norm(), np.arange(41) + 0.01
    assert "a walk of a tree" in repr(distances.explain("histogram", bins=edges))
    tree = cKDTree(x, boxsize=1024)
    assert_same(distances.histogram(edges)[0], np.diff(tree.count_neighbors(tree, edges)))


def check_each_way_to_count():
    """Counts with an estimate, weights with a search, and the digits of a quantile, in a batch under a mask."""
    random = np.random.default_rng(0)
    lazy, dense = sums(random.normal(size=(2, 150)).astype("float32"), random.normal(size=140).astype("float32"))
    lazy, kept = lazy.masked(masks.causal()), dense[:, np.tri(150, 140, dtype=bool)]
    assert_same(lazy.histogram(40, (-2, 1))[0], np.histogram(kept, 40, (-2, 1))[0])
    edges = [-1, 0, 0.1, 3]
    weighted = lazy.histogram(edges, weight=lazy, dim=(1, 2))[0]
    expected = [np.histogram(each, edges, weights=each.astype(float))[0] for each in kept]
    np.testing.assert_allclose(weighted, expected, rtol=1e-5)
    assert_same(lazy.quantile(0.3, interpolation="lower"), np.quantile(kept, 0.3, method="lower"))


def test_a_gpus_plans_count_alike_when_they_pause(opencl_gpu):
    lazy, dense = sums(around(EDGES["even"]), np.arange(300, dtype="float32") % 5)
    with portalazy.use(opencl_gpu), shortest_launches():
        counts = lazy.histogram(16, (0.1, 7.3))[0]
        doubled = lazy.histogram(16, (0.1, 7.3), weight=2.0)[0]
    assert_same(counts, np.histogram(dense, 16, (0.1, 7.3))[0])
    assert_same(doubled, 2 * counts.astype("float32"))


@simulated
def test_cuda_counts_alike(driver):
    with portalazy.use("cuda:0"):
        check_each_way_to_count()
        lazy, _ = sums(np.float32([0, 0.5]), np.float32([1e30, 1e30, 1e-30, 3e-30, 0.5]))
        np.testing.assert_allclose(lazy.prod(1)[:, 0], np.float32([1.5, np.inf]), rtol=1e-6)


@pytest.mark.parametrize("lanes", [1, 4, 8, 16])
def test_each_width_of_vector_counts_alike(lanes, monkeypatch):
    monkeypatch.setattr(histogram, "_MOST_FILLS", 40)
    lazy, dense = sums(around(EDGES["even"]), np.arange(12_000, dtype="float32") % 5)
    device = backend("cpu").variant(overrides=PlanOverrides(lanes=lanes, splits=2))
    with portalazy.use(device), shortest_launches() if lanes == 16 else nullcontext():
        assert_same(lazy.histogram(100, (0.1, 7.3))[0], np.histogram(dense, 100, (0.1, 7.3))[0])


def test_chunks_on_several_devices_give_the_same():
    lazy, dense = sums(torch.randn(100, 30), torch.randn(100, 25))
    members = {SmallDevice("large"): 1, SmallDevice("small", 4096, 2**16): 1}
    with portalazy.use(members):
        assert_same(lazy.histogram(99, (-1, 1))[0], dense.histogram(99, range=(-1, 1)).hist.long())
        lazy, dense = sums(torch.tensor([1.0, 1.001]), torch.randn(2500) / 300)
        assert_close(lazy.prod(1)[:, 0], dense.double().prod(1).float())
    assert all(len(member.calls) > 1 for member in members)


@pytest.mark.parametrize(
    "result", [torch.median, torch.max, lambda k: k.quantile(0.3), lambda k: k.histogram(9), torch.histc]
)
def test_passes_that_compare_values_share_a_kind_of_device(result, monkeypatch):
    """Another device may round a value differently, and a pass that looks for that value would then find no pair."""
    lazy = sums(doubles(30), doubles(21))[0]
    cpu, gpu, twin = backend("cpu"), SmallDevice("gpu"), SmallDevice("twin")
    turns, chosen, choose = itertools.cycle((gpu, cpu)), set(), automatic.choose

    def by_turns(named, *sizes):
        chosen.add(device := choose(named or next(turns), *sizes))
        return device

    monkeypatch.setattr(automatic, "choose", by_turns)
    result(lazy)
    assert chosen == {gpu}
    monkeypatch.setattr(automatic, "repays_sharing", lambda *sizes: True)
    other = SmallDevice("other")
    other.description = "another model"
    with portalazy.use([gpu, other, twin]):
        result(lazy)
    assert twin.calls and not other.calls


def test_a_tolerance_holds_for_a_total_whose_rows_cancel():
    x, charges = torch.rand(2, 1000, 1, dtype=torch.float64)
    dense = charges.T / (1 + 30 * (x - x.T).square())
    signs = x - (x * dense).sum() / dense.sum() + 1e-5
    lazy = Vi(signs) * Vj(charges) / (1 + 30 * Vi(x).sqdist(Vj(x)))
    with forced(1e-2):
        by_rows, whole = (error(each, (signs * dense).sum()) for each in (lazy.sum(1).sum(), lazy.sum((0, 1))))
    assert whole < 1e-2 < by_rows


@pytest.mark.parametrize("dim", [(1, 2), (0, 1, 2), (1, 2, 3)])
def test_totals_keep_their_shapes_under_a_tolerance(dim):
    inputs = x, y = doubles(2, 9, 3), doubles(7, 3)
    lazy, dense = Vi(x) * Vj(y), x[:, :, None] * y
    with portalazy.tolerance(1e-3):
        assert_close(gradients(lazy.mean(dim), inputs), gradients(dense.mean(dim), inputs))
        assert_close((lazy * (1 + 2j)).sum(dim), (dense * (1 + 2j)).sum(dim))


SAMPLES = {
    "normal": lambda: torch.randn(41),
    "ties": lambda: torch.randint(-2, 3, (41,)).float(),
    "every scale": lambda: torch.randn(41) * 10 ** torch.linspace(-44, 37, 41),
    "neighbours": lambda: 1 + torch.randperm(41) * 2.0**-23,
    "infinities": lambda: torch.cat([torch.randn(31), torch.full((10,), math.inf)]) * torch.randn(41).sign(),
    "a NaN": lambda: torch.cat([torch.randn(40), torch.tensor([math.nan])]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", SAMPLES)
def test_quantiles_are_those_of_each_library(name, dtype):
    x, y = SAMPLES[name]().to(dtype), torch.tensor([0, -0.0], dtype=dtype)
    lazy, dense = sums(x, y)
    q = torch.tensor([0, 0.1, 1 / 3, 0.5, 0.9, 1], dtype=dtype)
    assert_same(torch.median(lazy), dense.median())
    for how in ("lower", "higher", "nearest"):
        assert_same(torch.quantile(lazy, q, interpolation=how), dense.quantile(q, interpolation=how))
    for how in ("linear", "midpoint"):
        got, expected = (each.quantile(q, interpolation=how) for each in (lazy, dense))
        assert_close(got, expected, atol=0, rtol=4 * torch.finfo(dtype).eps, equal_nan=True)
    lazy, dense = sums(x[1:].numpy(), y[:1].numpy().repeat(3))
    with np.errstate(invalid="ignore"):
        assert_same(np.median(lazy), np.median(dense))
        assert_close(np.percentile(lazy, [41, 55]), np.percentile(dense, [41, 55]), atol=0, rtol=1e-6, equal_nan=True)


def test_the_median_of_large_halves_does_not_overflow():
    lazy, dense = sums(np.float16([40_000, 50_000]), np.float16([0]))
    assert_same(lazy.median(axis=(0, 1)), np.median(dense))


def test_the_median_distance_has_the_gradient_of_torch():
    x = doubles(2, 30, 3)
    lazy, is_kept = (Vi(x) - Vj(x)).norm(), ~torch.eye(30, dtype=torch.bool)
    dense = (x[:, :, None] - x[:, None])[:, is_kept].norm(dim=-1)
    got = lazy.masked(lazy > 0).quantile([0.5, 0.77], dim=(1, 2))
    assert_close(gradients(got, [x]), gradients(dense.quantile(x.new_tensor([0.5, 0.77]), 1), [x]))


@pytest.mark.parametrize("dim", [(1, 2), (-2, -3, 0), (1, 2, -1), (0, 1, 2, 3)])
@pytest.mark.parametrize("name", ["sum", "mean", "logsumexp", "amin", "amax"])
def test_both_axes_give_dense_values_shapes_and_gradients(name, dim):
    inputs = x, y = [torch.randint(4, shape).double().requires_grad_() for shape in ((2, 9, 3), (7, 3))]
    lazy, dense = Vi(x) * Vj(y), x[:, :, None] * y
    function = getattr(torch, name)
    for keepdim in (False, True):
        got, expected = function(lazy, dim, keepdim), function(dense, dim, keepdim)
        assert_close(gradients(got, inputs), gradients(expected, inputs))


def test_methods_and_numpys_functions_take_both_axes():
    lazy, dense = sums(np.float32([1, 2, -np.inf]), np.float32([3, 5]))
    for name in ("sum", "mean", "min", "max"):
        assert_same(getattr(lazy, name)(dim=(0, 1)), getattr(dense, name)())
        assert_same(getattr(np, name)(lazy, keepdims=True), getattr(dense, name)(keepdims=True))
    assert lazy.logsumexp((-2, -1)) == pytest.approx(np.log(np.exp(dense).sum()))
    signs = lazy_numpy.Vi(np.float32([[-1], [1], [1]]))  # The first row's total is negative, and the whole one is not.
    assert lazy.logsumexp((0, 1), weight=signs) == pytest.approx(
        np.log(np.exp(dense[1]).sum() - np.exp(dense[0]).sum())
    )


def test_no_pairs():
    lazy = sums(torch.ones(3), torch.ones(2))[0]
    lazy = lazy.masked(lazy < 0)
    found = [lazy.sum((0, 1)), lazy.mean((0, 1)), lazy.min((0, 1)), lazy.logsumexp((0, 1)), lazy.median()]
    assert_same(torch.stack(found), torch.tensor([0, math.nan, math.inf, -math.inf, math.nan]))
    assert_close(tuple(lazy.histogram(2)), (torch.tensor([0, 0]), torch.tensor([0, 0.5, 1])))


def test_a_product_has_three_derivatives_at_any_number_of_zeros():
    x = torch.tensor([0.5, -1, -2, -3, -4], dtype=torch.float64, requires_grad=True)
    y = torch.tensor([1, 2, 2, 3, 3, 3, 4, 4, 4, 4], dtype=torch.float64, requires_grad=True)
    lazy, dense = sums(x, y)
    assert_close(gradients(lazy.prod(1)[:, 0], [x, y], 3), gradients(math.prod(dense.T), [x, y], 3))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_overflows_only_if_its_value_does(dtype):
    limits = np.finfo(dtype)
    large, small = 2.0 ** (limits.maxexp - 1), float(limits.smallest_subnormal)
    balanced = np.r_[[large] * 700, [small] * 9, [1 / large] * 700, [large] * 9, [1 / (large * small)] * 9, -3]
    cases = [
        (balanced, -3),
        ([large, large], np.inf),
        ([small, 0.25], 0),
        ([large] * 5 + [0], 0),
        ([np.inf, 0], np.nan),
    ]
    cases += [([small, 4, 0.25], small), ([-0.0, 2], -0.0), ([], 1), ([np.inf, small, small, small], np.inf)]
    for splits in (1, 5):
        with portalazy.use(backend("cpu").variant(overrides=PlanOverrides(splits=splits))):
            for factors, expected in cases:
                got = np.prod(lazy_numpy.Vj(np.array(factors, dtype)[:, None]), 1)
                assert repr(got.item()) == repr(float(expected))


def test_vmap_forward_mode_and_compile():
    def results(x, y):
        lazy = sums(x, y)[0]
        weighted = lazy.histogram(5, (-1, 1), weight=lazy)[0]
        return torch.cat([weighted, lazy.quantile([0.3]), lazy.max((0, 1))[None], lazy.prod(1)[:, 0]])

    x, y = doubles(2, 6), doubles(5)
    expected = torch.stack([results(each, y) for each in x])
    assert_close(torch.vmap(results, (0, None))(x, y), expected)
    assert_close(torch.func.jacfwd(results, 1)(x[0], y), torch.func.jacrev(results, 1)(x[0], y))
    compiled = torch.compile(results, backend="aot_eager", fullgraph=True)(x[0].detach(), y)
    assert_close(*(torch.autograd.grad(each.square().sum(), y) for each in (compiled, expected[0])))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: k.histogram(0), "at least 1"),
        (lambda k: k.histogram("auto"), "a number or the edges"),
        (lambda k: k.histogram([1, 0]), "rising order"),
        (lambda k: k.histogram(3, (1, 0)), "the lower one first"),
        (lambda k: k.histogram([0, 1], (0, 1)), "leave it out"),
        (lambda k: k.histogram(3), "not finite"),
        (lambda k: k.histogram(3, (-3e38, 3e38)), "too wide"),
        (lambda k: k.histogram(3, (0, 1), weight=torch.ones(3)), r"Vj\(w\[:, None\]\)"),
        (lambda k: (k * 1j).median(), "no complex values"),
        (lambda k: k.quantile(1.5), "from 0 to 1"),
        (lambda k: k.quantile(0.5, interpolation="cubic"), "must be one of"),
        (lambda k: k.median(1), r"both i and j, dim=\(0, 1\)"),
        (lambda k: k.sum((0, 1, 1)), "once"),
        (lambda k: k.explain("sum", (0, 5)), "both i and j"),
        (lambda k: k.prod((0, 1)), "one axis"),
        (lambda k: k.sum((0, 1), call=False), "no group, call"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(sums(torch.tensor([1, math.inf]), torch.ones(3))[0])


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    ("function", "options"),
    [(torch.var, {"correction": 0}), (torch.std, {"correction": 0}), (torch.linalg.norm, {}), (torch.prod, {})],
)
def test_the_advice_for_a_reduction_over_every_axis_gives_its_value(function, options, batch):
    lazy, dense = sums(torch.rand(*batch, 5), torch.rand(*batch, 4))
    with pytest.raises(ValueError, match="one axis") as raised:
        function(lazy)
    spelling = re.search(r"write (.*?)(, which| for the|\.$)", str(raised.value))[1]
    assert_close(eval(spelling, {"K": lazy}), function(dense, **options))
