"""Each fast path is taken for what a formula means, however it is spelled. Plans say so; nothing is timed."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import portalazy
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy.torch import Pm, Vi, Vj

WITH_SHORTCUTS = backend("cpu").variant(overrides=PlanOverrides(shortcuts=True))
PLAIN = backend("cpu").variant(overrides=PlanOverrides(shortcuts=False))


def cases(name, table):
    return pytest.mark.parametrize(name, table.values(), ids=table)


def points(width, rows=20, columns=30):
    return Vi(torch.randn(rows, width)), Vj(torch.randn(columns, width))


def explained(lazy, *arguments, **options):
    with portalazy.use(WITH_SHORTCUTS):
        return lazy.explain(*arguments, **options)


def kernel(lazy, reduction="sum"):
    """Its source, without the numbers of the inputs' slots."""
    return re.sub(r"\b([xy])\d", r"\1", lazy.explain(reduction).source)


def difference(square):
    return lambda x, y: square(x - y)


SQUARED_DISTANCES = {
    "power": difference(lambda d: (d**2).sum(-1)),
    "pow": difference(lambda d: d.pow(2.0).sum(-1)),
    "product": difference(lambda d: (d * d).sum(-1)),
    "dot": difference(lambda d: d | d),
    "matrix product": difference(lambda d: d.vecmatmult(d)),
    "abs": difference(lambda d: d.abs().square().sum(-1)),
    "negated": difference(lambda d: (-d).sqnorm2()),
    "added": lambda x, y: (x + -y).sqnorm2(),
}
ROUNDED_DIFFERENTLY = {
    "norm": difference(lambda d: d.norm2() ** 2),
    "norm times itself": difference(lambda d: d.norm2() * d.norm2()),
    "signs": difference(lambda d: -(-(d**2)).sum(-1)),
}


@cases("spelling", SQUARED_DISTANCES | ROUNDED_DIFFERENTLY)
@pytest.mark.parametrize("width", [3, 40])
def test_every_gaussian_has_one_kernel(spelling, width):
    x, y = points(width)
    assert kernel((-spelling(x, y)).exp()) == kernel((-x.sqdist(y)).exp())


@cases("spelling", SQUARED_DISTANCES)
def test_every_search_has_one_kernel(spelling):
    x, y = points(3)
    assert kernel(spelling(x, y), "min") == kernel(x.sqdist(y), "min")


@cases(
    "exponent",
    {
        "sign inside": difference(lambda d: (-(d * d) / 2).sum(-1)),
        "norm over a width": difference(lambda d: -((d.norm2() / Pm(torch.tensor([-0.3]))) ** 2)),
        "reversed": lambda x, y: -0.5 * ((y - x) | (y - x)),
    },
)
def test_an_exponential_of_a_negative_value_needs_no_clamp(exponent):
    assert "exp2_nonpositive" in exponent(*points(3)).exp().explain().source


def scales():
    return Vi(torch.rand(20, 1) + 1), Vj(torch.rand(30, 1) + 1)


SCALED_TERMS = {
    "number": lambda x, y, s, t: x * y / 8,
    "factor first": lambda x, y, s, t: 0.1 * (x * y),
    "column's scale": lambda x, y, s, t: x * y * t,
    "norms": lambda x, y, s, t: x * y / (s * t),
    "distance": lambda x, y, s, t: (x - y) ** 2 / t,
    "column's bandwidth": lambda x, y, s, t: ((x - y) / t) ** 2,
}


@cases("term", SCALED_TERMS)
def test_a_long_sum_of_scaled_terms_takes_a_register_tile(term):
    x, y, s, t = torch.rand(20, 40) / 2, torch.rand(300, 40) / 2, torch.rand(20, 1) + 1, torch.rand(300, 1) + 1
    lazy = term(Vi(x), Vj(y), Vi(s), Vj(t)).sum(-1).neg().exp()
    assert lazy.explain().plan.register_tile
    assert_close(lazy.sum(dim=1)[:, 0], term(x[:, None], y, s[:, None], t).sum(-1).neg().exp().sum(1))


def test_a_long_sum_stays_finite_where_only_its_scale_keeps_it_so():
    x, t = torch.full((3, 40), 1e19), torch.full((3, 1), 1e30)
    assert_close((Vi(x) * Vj(x) / Vj(t)).sum(-1).sum(dim=1), torch.full((3, 1), 1.2e10))


@cases(
    "formula",
    {
        "row's bandwidth": lambda x, y, s, t: ((x - y) / s).sqnorm2(),
        "weighted values": lambda x, y, s, t: (s - t).exp() * y / 3,
        "values over a pair's scalar": lambda x, y, s, t: y / (s + t),
        "differences over a column's": lambda x, y, s, t: (x - y) / t,
    },
)
def test_a_long_vector_over_a_scalar_takes_a_register_tile(formula):
    assert formula(*points(40), *scales()).explain().plan.register_tile


def test_rewritten_spellings_have_the_values_and_gradients_of_the_formula():
    x, y, s = (torch.rand(*shape, dtype=torch.float64) + 0.5 for shape in ((9, 20), (11, 20), (11, 1)))
    arrays = [array.requires_grad_() for array in (x, y, s.neg_())]

    def formula(x, y, s, total):
        d = x - y
        return total(-(d * d) / s) + (total(d.abs() ** 2 + 1).sqrt() / s) ** 2 + (total(d**2).sqrt() * s) ** 2

    found = formula(Vi(x), Vj(y), Vj(s), lambda terms: terms.sum(-1)).sum(dim=1)
    expected = formula(x[:, None], y, s, lambda terms: terms.sum(-1, keepdim=True)).sum(1)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), arrays) for each in (found, expected)))


def test_a_squared_root_keeps_its_second_derivative_in_a_factor_of_zero():
    x, y = torch.randn(5, 3), torch.randn(4, 3)

    def total(factor):
        return (((Vi(x) - Vj(y)).norm2() * Pm(factor)) ** 2).sum(dim=1).sum()

    found = torch.autograd.functional.hessian(total, torch.zeros(1))
    assert_close(found[0, 0], 2 * (x[:, None] - y).square().sum())


@pytest.mark.parametrize("size", [1e-44, 1e-30, 3e38])
def test_a_long_vector_over_a_scalar_of_any_size(size):
    y, s = torch.rand(6, 16) * size, torch.full((5, 1), size)
    assert_close((Vj(y) / Vi(s)).sum(dim=1), (y / s[:, None]).sum(1))


def test_a_selection_a_comparison_and_dense_keep_the_rounding_as_written():
    x, y = points(3)
    lazy, squared = x.sqdist(y).sqrt() ** 2, x.sqdist(y).dense()
    dense = squared.double().sqrt().float() ** 2  # torch's own root in float32 is not always correctly rounded.
    assert not dense.equal(squared)
    assert lazy.dense().equal(dense)
    assert lazy.Kmin(30, dim=1).equal(dense.sort().values)
    assert (lazy <= Vi(dense[:, :1])).sum(dim=1)[:, 0].equal((dense <= dense[:, :1]).sum(1))


def bandwidths(x):
    return Vi(torch.linspace(1, 9, x.shape[-3])[:, None])


# Each is the formula, and whether its nearest columns have the largest values.
SEARCHES = {
    "negative terms": (lambda x, y: (-((x - y) ** 2) / 3).sum(-1), True),
    "clamped root": (lambda x, y: x.sqdist(y).clamp(min=1e-12).sqrt(), False),
    "pairwise distance": (F.pairwise_distance, False),
    "scaled differences": (lambda x, y: ((x - y) / bandwidths(x)).sqnorm2(), False),
    "a length for each axis": (lambda x, y: ((x - y) / Pm(torch.linspace(-3, 2, 40))).sqnorm2(), False),
    "weighted": (lambda x, y: x.weightedsqdist(y, Pm(torch.linspace(0.1, 3, 40))), False),
    "gaussian": (lambda x, y: (-x.sqdist(y) / Pm(torch.tensor([40.0]))).exp(), True),
    "cauchy": (lambda x, y: 1 / (1 + x.sqdist(y)), True),
    "unit vectors": (lambda x, y: F.normalize(x, dim=-1).sqdist(F.normalize(y, dim=-1)), False),
    "slices": (lambda x, y: x[:, :, 2:36].sqdist(y[:, :, 2:36]), False),
}


# For these, the plan is enough.
SIMILAR_SEARCHES = {
    "product": (lambda x, y: ((y - x) * (y - x)).sum(-1), False),
    "vector norm": (lambda x, y: torch.linalg.vector_norm(x - y, dim=-1), False),
    "mean": (lambda x, y: (x - y).square().mean(-1).log(), False),
    "negated": (lambda x, y: -x.sqdist(y), True),
    "halved": (lambda x, y: x.sqdist(y) / 2, False),
}


@pytest.mark.parametrize(("formula", "largest"), SIMILAR_SEARCHES.values(), ids=SIMILAR_SEARCHES)
def test_other_spellings_of_a_search_take_the_filter(formula, largest):
    assert "a dot product finds" in repr(explained(formula(*points(40)), "max" if largest else "min"))


def search(lazy, largest, device):
    """The five best columns with their values, and how many rows took a search of the formula over all columns."""
    calls = []
    device.before_launch = lambda call, values, prepared: calls.append(call)
    with portalazy.use(device):
        found = (lazy.Kmax_argKmax if largest else lazy.Kmin_argKmin)(5, dim=1)
    plain = [call for call in calls if call.columns == lazy.shape[1] and call.program.folds[0].state[0].slots == 5]
    return found, sum(call.rows for call in plain)


@pytest.mark.parametrize(("formula", "largest"), SEARCHES.values(), ids=SEARCHES)
def test_the_filter_finds_the_bits_of_any_monotone_function_of_a_distance(formula, largest):
    x, y = torch.randn(70, 40), torch.randn(300, 40)
    lazy = formula(Vi(x), Vj(y))
    assert "a dot product finds" in repr(explained(lazy, "Kmax" if largest else "Kmin", K=5))
    found, searched = search(lazy, largest, WITH_SHORTCUTS)
    assert searched == 0
    assert_close(found, search(lazy, largest, PLAIN)[0], rtol=0, atol=0)

    x[3, 0], x[4, 1], y[7, 2], y[8, 1], y[9, 5] = math.nan, math.inf, math.nan, math.inf, -math.inf
    y[100:200] = x[5:15].repeat(10, 1) + 1e-6 * y[100:200]
    for unit in (1, 1e-21, 1e-19, 1e18):
        lazy = formula(Vi(x * unit), Vj(y * unit))
        found, expected = (search(lazy, largest, device)[0] for device in (WITH_SHORTCUTS, PLAIN))
        assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@cases(
    "formula",
    {
        "absorbed by a large term": lambda D: D + 1e8,
        "a sign that only a row knows": lambda D: D * Vi(torch.linspace(-1, 9, 70)[:, None]),
        "farthest, by a parameter's sign": lambda D: D * Pm(torch.tensor([-1.0])),
        "a ring": lambda D: (D - 60) ** 2,
        "hidden NaN": lambda D: D.nan_to_num(),
    },
)
def test_the_filter_keeps_the_ties_and_winners_of_a_function_that_is_not_strictly_increasing(formula):
    x, y = torch.randn(70, 40), torch.randn(300, 40)
    y[200, 0] = math.nan
    lazy = formula(Vi(x).sqdist(Vj(y)))
    assert_close(*(search(lazy, False, device)[0] for device in (WITH_SHORTCUTS, PLAIN)), rtol=0, atol=0)


def test_the_filter_allows_for_the_rounding_of_weighted_points_far_from_the_origin():
    x, y = (torch.randint(4, (count, 40)) + 2.0**23 for count in (70, 300))
    lazy = ((Vi(x) - Vj(y)) / Pm(torch.linspace(0.51, 0.99, 40))).sqnorm2()
    assert_close(*(search(lazy, False, device)[0] for device in (WITH_SHORTCUTS, PLAIN)), rtol=0, atol=0)


def test_the_filter_allows_for_an_offset_that_changes_the_neighbours():
    lazy = F.pairwise_distance(*points(40, 70, 300), eps=0.3)
    assert_close(*(search(lazy, False, device)[0] for device in (WITH_SHORTCUTS, PLAIN)), rtol=0, atol=0)


@cases(
    "formula",
    {
        "farthest": lambda x, y: -x.sqdist(y),
        "farthest by a number": lambda x, y: x.sqdist(y) * -2,
        "a column's offset": lambda x, y: x.sqdist(y) + y[:, :, 0],
        "another metric": lambda x, y: (x - y).abs().sum(-1),
    },
)
def test_other_searches_take_no_filter(formula):
    assert "shortcut" not in repr(explained(formula(*points(40)), "min"))


@cases(
    "formula",
    {
        "weight first": lambda K, h, W, c: K * (h @ W + c),
        "weight last": lambda K, h, W, c: (h @ W) * K / 2,
        "divided": lambda K, h, W, c: (h @ W - c) / K,
        "subtracted from": lambda K, h, W, c: -K * (c - h @ W),
    },
)
def test_a_last_layer_leaves_the_sum(formula):
    x, y, W, c = (torch.randn(shape, dtype=torch.float64) for shape in ((9, 4), (40, 4), (4, 24), (24,)))
    lazy = formula(1 + Vi(x).sqdist(Vj(y)), (Vi(x) - Vj(y)).relu(), W, c)
    assert "linear maps are applied after the sum" in repr(explained(lazy))
    d = x[:, None] - y
    with portalazy.use(WITH_SHORTCUTS):
        assert_close(lazy.sum(dim=1), formula(1 + d.square().sum(2, keepdim=True), d.relu(), W, c).sum(1))


@cases(
    "product",
    {
        "plain": lambda d, b: (-d.sqnorm2()).exp() * b,
        "values first": lambda d, b: b * (-(d * d).sum(-1)).exp() / 2,
        "quotient": lambda d, b: b / (d | d).exp(),
    },
)
def test_batch_entries_share_a_kernel_matrix(product):
    x, y = points(3)
    assert "batch entries share" in repr(explained(product(x - y, Vj(torch.randn(8, 30, 1)))))
