"""Large calls take cheaper ways. Each is forced here at a small size, and must change nothing beyond rounding."""

import math
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import portalazy
import portalazy.numpy
from portalazy import masks
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy.torch import Pm, Vi, Vj


@cache
def device_with(shortcuts):
    return backend("cpu").variant(overrides=PlanOverrides(shortcuts=shortcuts))


def traversals(compute, shortcuts=True):
    """What `compute` returns, and the calls that reached a kernel."""
    device, calls = device_with(shortcuts), []
    device.before_launch = lambda call, values, prepared: calls.append(call)
    with portalazy.use(device):
        return compute(), calls


def pair_operations(calls):
    return sum(math.prod(call.batch) * call.rows * call.columns * call.program.pair_cost for call in calls)


def clouds(kind):
    x, y = torch.randn(70, 40), torch.randn(300, 40)
    if kind == "far":
        return x + 1e4, y + 1e4
    if kind == "two far clusters":
        return tuple(points + 3e3 * (-1) ** torch.arange(len(points))[:, None] for points in (x, y))
    if kind == "near-duplicates":
        return x, x[:10].repeat(30, 1) + 1e-6 * y
    if kind == "ties":
        return (x > 0).float(), (y > 0).float()
    if kind == "not finite":
        x[3, 0], x[4, 1], y[7, 2], y[8, 1], y[9, 5] = math.nan, math.inf, math.nan, math.inf, -math.inf
    return {"huge": (1e18 * x, 1e18 * y), "minute": (1e-22 * x, 1e-22 * y)}.get(kind, (x, y))


SEARCHES = {
    "five": lambda x, y: Vi(x).sqdist(Vj(y)).Kmin_argKmin(5, dim=x.ndim - 1),
    "one, by the norm, over i": lambda x, y: (Vi(y) - Vj(x)).norm2().min_argmin(dim=x.ndim - 2),
}


@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
@pytest.mark.parametrize(
    "kind", ["normal", "far", "two far clusters", "near-duplicates", "ties", "not finite", "huge", "minute"]
)
def test_the_filter_changes_no_neighbour_and_no_bit(search, kind):
    x, y = clouds(kind)
    (found, calls), (expected, _) = traversals(lambda: search(x, y)), traversals(lambda: search(x, y), False)
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    # Two norms, the scores, the ranking and the bound on a root; then the rows that need the plain search.
    steps = 4 if search is SEARCHES["five"] else 5
    if kind in ("normal", "far"):
        assert len(calls) == steps
    if kind in ("two far clusters", "near-duplicates"):
        assert len(calls) == steps + 1


def test_the_filter_changes_no_bit_in_any_units():
    x, y = clouds("normal")
    for power in range(-84, 72, 3):
        for offset in (0, 1e3):
            search = partial(SEARCHES["five"], (x + offset) * 2.0**power, (y + offset) * 2.0**power)
            assert_close(traversals(search)[0], traversals(search, False)[0], rtol=0, atol=0, equal_nan=True)


def test_the_filter_with_batches_one_cloud_and_other_types():
    x = torch.randn(2, 3, 60, 40)
    x[1, 2, :20] = x[1, 2, 0]
    for rows, columns in ((x, x), (x, x[0, 0]), (x[:, :1] + 50, x[:1] + 50), (x.bfloat16(), x.bfloat16())):
        found, calls = traversals(lambda: SEARCHES["five"](rows, columns))  # noqa: B023
        assert_close(found, SEARCHES["five"](rows, columns), rtol=0, atol=0)
        assert len(calls) >= 4
    points = x[1, 2].double().numpy() + 9
    D_ij = portalazy.numpy.Vi(points).sqdist(portalazy.numpy.Vj(points))
    found, calls = traversals(lambda: D_ij.argKmin(3, dim=1))
    assert len(calls) == 5
    np.testing.assert_array_equal(found, ((points[:, None] - points) ** 2).sum(2).argsort(kind="stable")[:, :3])


def messages(x_i, y_j, first, last):
    return (-((x_i - y_j) ** 2).sum(-1)[..., None]).exp() * last(first(x_i - y_j).relu())


@pytest.mark.parametrize("band", [None, 3])
def test_a_last_layer_and_its_gradient_leave_the_sum(band):
    x, y = torch.randn(2, 50, 3, requires_grad=True), torch.randn(2, 40, 3)
    first, last, seed = torch.nn.Linear(3, 8), torch.nn.Linear(8, 24), torch.randn(2, 50, 24)
    inputs = [x, *first.parameters(), *last.parameters()]

    def lazy():
        terms = (-Vi(x).sqdist(Vj(y))).exp() * last(first(Vi(x) - Vj(y)).relu())
        result = (terms if band is None else terms.masked(masks.band(band))).sum(dim=2)
        return result, *torch.autograd.grad(result, inputs, seed)

    kept = (torch.arange(50)[:, None] - torch.arange(40)).abs()[..., None] <= (band or 50)
    result = (messages(x[:, :, None], y[:, None], first, last) * kept).sum(2)
    found, calls = traversals(lazy)
    assert_close(found, (result, *torch.autograd.grad(result, inputs, seed)), rtol=1e-5, atol=1e-4)
    assert [call.columns for call in calls] == [40, 1, 40, 1]


@pytest.mark.parametrize("factor", [2.0, 0.0, math.inf, math.nan, 1e-30])
def test_a_factor_that_is_not_finite_or_a_sum_that_overflows_takes_the_plain_way(factor):
    x, y, c = torch.randn(9, 1), torch.randn(6, 1), torch.full((9, 40), factor)
    y = y.abs().clamp(2, 3) * 1e38 if factor == 1e-30 else y
    # The last rows have no pairs, and so no factor can spoil their 0.
    found, calls = traversals(lambda: ((Vi(x) - Vj(y)) * Vi(c)).masked(masks.band(1)).sum(dim=1))
    kept = (torch.arange(9)[:, None] - torch.arange(6)).abs()[..., None] <= 1
    assert_close(found, ((x[:, None] - y) * c[:, None]).where(kept, 0).sum(1), equal_nan=True)
    assert len(calls) == (2 if factor in (0, 2) else 3)


@pytest.mark.parametrize(("dtype", "tiny"), [(torch.float32, 1e-25), (torch.float64, 1e-200)])
@pytest.mark.parametrize("scale", [torch.mul, lambda K, u: K / u], ids=["factor", "divisor"])
def test_a_huge_factor_still_keeps_tiny_terms_from_underflowing(dtype, tiny, scale):
    x, y, v = (torch.rand(size, 1, dtype=dtype) + 1 for size in (9, 30, 30))
    u = torch.full((9, 40), 1 / tiny if scale is torch.mul else tiny, dtype=dtype)
    found, calls = traversals(lambda: (scale(Vi(x) * Vj(y * tiny), Vi(u)) * Vj(v * tiny)).sum(dim=1))
    assert_close(found, (x * (y * v).sum() * tiny).expand(9, 40), rtol=1e-5, atol=0)
    assert len(calls) == 3


# Of a pair's scalar `h`, the scalars `s` and `t` of a column, and the vectors `u` and `v` of a row.
FACTORED = {
    "no weight": lambda h, s, t, u, v: h * u * v,
    "a weight": lambda h, s, t, u, v: s * (h * u * v),
    "two weights and a divisor": lambda h, s, t, u, v: s * (t * (h / u)) * v,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("formula", FACTORED.values(), ids=FACTORED)
def test_a_factored_sum_is_accurate_in_any_units(formula, dtype):
    """Each entry must be accurate wherever that of dense torch is."""
    random, limits = np.random.default_rng(0), torch.finfo(dtype)
    x, y, s, t, u, v = (1 + torch.rand(shape, dtype=dtype) for shape in [(3, 1), *[(20, 1)] * 3, (3, 24), (3, 24)])
    unscaled = formula(x.double()[:, None] + y, s.double(), t.double(), u.double()[:, None], v.double()[:, None]).sum(1)
    top, factored = int(math.log2(limits.max)) - 2, 0
    for trial in range(300):
        # Small weights of a small term, and factors that make up for them, are where a sum would underflow.
        lows, highs = (
            ((-top,) * 5, (top,) * 5) if trial % 2 else ((-top,) * 3 + (-top // 3,) * 2, (0,) * 3 + (top // 3,) * 2)
        )
        units = [torch.tensor(2.0 ** float(power), dtype=dtype) for power in random.integers(lows, highs)]
        a, b, c, d, e = units
        dense = formula((x * a)[:, None] + y * a, s * b, t * c, (u * d)[:, None], (v * e)[:, None]).sum(1)
        expected = unscaled * formula(*(unit.double() for unit in units))
        if not ((dense - expected).abs() < 20 * limits.eps * expected).all() or expected.min() < 32 * limits.tiny:
            continue
        lazy = formula(Vi(x * a) + Vj(y * a), Vj(s * b), Vj(t * c), Vi(u * d), Vi(v * e))
        found, calls = traversals(lambda: lazy.sum(dim=1))  # noqa: B023
        assert_close(found.double(), expected, rtol=40 * limits.eps, atol=0, msg=f"in the units {units}")
        factored += len(calls) == 2
    assert factored > 10  # The others took the plain way, which proves nothing.


def test_rows_with_nothing_to_sum_do_not_take_the_plain_way():
    x, y, u = torch.randn(9, 1), torch.randn(6, 1), torch.full((9, 40), 1e5)
    found, calls = traversals(lambda: (Vj(y) * ((Vi(x) - Vj(y)) * Vi(u))).masked(masks.band(1)).sum(dim=1))
    assert len(calls) == 2 and not found[-1].any()


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_layer_that_cancels_an_offset_stays_inside_the_sum(offset):
    x, y = torch.ones(9, 2), torch.randn(20_000, 2) + offset
    weight, bias = torch.tensor([[1.0, -1], [1, 0]]).repeat(12, 1), torch.tensor([0.0, -offset]).repeat(12)
    found, calls = traversals(lambda: torch.nn.functional.linear(Vi(x) * Vj(y), weight, bias).sum(dim=1))
    expected = (y.double() @ weight.double().T + bias).sum(0).expand(9, 24)
    assert_close(found.double(), expected, rtol=0, atol=1e-3)
    assert len(calls) == (3 if offset else 2)


def test_a_long_parameters_gradient_is_not_stored_for_each_row():
    x, y, w = torch.randn(9, 17), torch.randn(6, 17), torch.randn(17 * 17, requires_grad=True)
    t = torch.rand(9, 1) + 1

    def lazy():
        return torch.autograd.grad((Pm(w) / Vi(t)).matvecmult(Vi(x) * Vj(y)).square().sum(dim=1).sum(), w)

    found, calls = traversals(lazy)
    dense = ((x[:, None] * y).double() @ w.double().view(17, 17).T / t[..., None]).square().sum()
    assert_close(found, torch.autograd.grad(dense, w), rtol=1e-4, atol=1e-3)
    assert max(call.program.row_bytes for call in calls) < w.nbytes


def test_a_difference_stays_whole():
    x, y, c = torch.randn(9, 1) + 1e6, torch.randn(500, 1) + 1e6, torch.randn(40)
    found, calls = traversals(lambda: ((Vi(x) - Vj(y)) * c).sum(dim=1))
    assert len(calls) == 2
    assert_close(found.double(), (x.double() - y.double().T).sum(1, keepdim=True) * c, rtol=1e-6, atol=0)


@pytest.mark.parametrize("batch", [(2,), (11,), (4, 4)])
def test_batch_entries_share_a_kernel_matrix(batch):
    x, y, b = torch.randn(30, 3), torch.randn(40, 3), torch.randn(*batch, 40, 2, requires_grad=True)

    def lazy():
        result = (-Vi(x).sqdist(Vj(y))).exp().masked(masks.causal()) @ b
        return result, *torch.autograd.grad(result.square().sum(), b)

    found, calls = traversals(lazy)
    result = (-torch.cdist(x.double(), y.double()).square()).exp().tril().float() @ b
    assert_close(found, (result, *torch.autograd.grad(result.square().sum(), b)))
    assert pair_operations(calls) < 0.6 * pair_operations(traversals(lazy, False)[1])


def test_shared_entries_keep_each_result_of_a_selection_apart():
    x, y, b = torch.randn(30, 3), torch.randn(40, 3), torch.randn(3, 40, 1)
    found, calls = traversals(lambda: (Vi(x).sqdist(Vj(y)).sin() + Vj(b)).Kmin_argKmin(2, dim=2))
    expected = ((x[:, None] - y).square().sum(2).sin() + b.mT).topk(2, largest=False)
    assert_close(found, tuple(expected))
    assert [call.batch for call in calls] == [(1,)]


def test_a_large_call_takes_a_shortcut_by_itself_and_says_so():
    def plan(points):
        x = torch.randn(points, 3)
        return repr((Vi(x).sqdist(Vj(x)).exp() * Vj(torch.randn(8, points, 1))).explain())

    assert "shortcut up to 8 batch entries" in plan(2000)
    assert "shortcut" not in plan(50)


def test_two_tiny_weights_of_a_huge_vector_do_not_vanish():
    h, weights = 1e30 * torch.rand(20, 8), torch.rand(24, 8)
    a, b = 1e-25 * (1 + torch.rand(5, 1)), 1e-25 * (1 + torch.rand(20, 1))
    layer = torch.nn.functional.linear(Vj(h) + Vi(torch.zeros(5, 8)), weights)
    found, calls = traversals(lambda: ((Vi(a) + Vj(b)) * (Vj(b) * layer)).sum(dim=1))
    a, b = a.double(), b.double()
    assert_close(found.double(), ((a + b.T) * b.T) @ h.double() @ weights.double().T, rtol=1e-5, atol=0)
    assert [call.columns for call in calls] == [20, 1]


def test_a_sign_alone_is_not_worth_a_second_traversal():
    x, y = torch.randn(9, 40), torch.randn(8, 40, requires_grad=True)
    _, calls = traversals(lambda: torch.autograd.grad(Vi(x).sqdist(Vj(y)).sin().sum(dim=1).sum(), y))
    assert len(calls) == 2
