"""The formulas that users write get bounds that are tight and cheap, and coordinates that suit them."""

import functools
import math

import numpy as np
import pytest
import torch
from boxed_formulas import Boxed, violations

from portalazy._compiler.analysis import bounds, skipping
from portalazy._compiler.analysis.ranges import POSITIVE, Ranges
from portalazy._compiler.autodiff.reverse import Wanted, backward
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.domains import free_slot
from portalazy._compiler.ir.graph import COLUMN, NUMBER, PAIR, ROW
from portalazy._compiler.ir.program import cost
from portalazy._compiler.transforms import scaling
from portalazy._runtime.call import Number
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.strategies import dispatch
from portalazy.torch import Pm, Vi, Vj

torch.manual_seed(0)
X, Y = torch.rand(16, 3), torch.rand(8, 3)
x, y = Vi(X), Vj(Y)
D, r = x.sqdist(y), x - y
b, g = Vj(torch.rand(8, 2)), Vj(torch.rand(8, 1))
i, j = Vi(torch.arange(16)[:, None]), Vj(torch.arange(8)[:, None])
K = (-D / 0.02).exp()
where = torch.where


class Captured(Exception):
    pass


def captured(reduce):
    """The Program over pairs that a reduction would run, and its values."""
    prepare = dispatch.prepare

    def spy(call, values):
        if any(node.axes == PAIR for node in call.program.nodes):
            raise Captured(call.program, values)
        return prepare(call, values)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Captured) as caught:
        patch.setattr(dispatch, "prepare", spy)
        reduce()
    return caught.value.args


def analysed(lazy, reduction="sum"):
    whole, values = captured(lambda: getattr(lazy, reduction)(dim=1))
    return skipping.analyse(whole), values


def joined(formulas):
    return functools.reduce(lambda first, second: first.concat(second), formulas)


def gradient(whole):
    """The Program for the gradients of every array of floats."""
    slots = {leaf.attr.slot for leaf in whole.inputs if leaf.dtype.is_float and leaf.attr.storage != NUMBER}
    seeded = tuple(field.differentiable for field in whole.results)
    return backward(whole, free_slot(whole), tuple(Wanted(slot, False, ()) for slot in sorted(slots)), seeded)[0]


def in_boxes(whole, values, rows, columns):
    """The values, with these points in place of `X` and `Y`. Slots that a gradient adds hold ones."""
    filled = [None] * free_slot(whole)
    for leaf in whole.inputs:
        slot, points = leaf.attr.slot, {ROW: len(X), COLUMN: len(Y)}.get(leaf.axes, 1)
        value = values[slot] if slot < len(values) else torch.ones(points, leaf.width)
        if not isinstance(value, Number):
            value = {X.data_ptr(): rows, Y.data_ptr(): columns}.get(value.data_ptr(), value.numpy())
            shape = len(rows), -1 if leaf.attr.is_table else points, leaf.width
            value = np.tile(value.reshape(-1, *value.shape[-2:]), (len(rows) // math.prod(value.shape[:-2]), 1, 1))
            value = value.reshape(shape).astype(leaf.attr.storage)
        filled[slot] = value
    return filled


def clusters(count, side, spread):
    generator = np.random.default_rng(0)
    rows = generator.random((count, len(X), 3)) * side
    return rows, generator.random((count, 1, 3)) * (side - spread) + generator.random((count, len(Y), 3)) * spread


def test_periodic_distances_get_the_distance_to_the_nearest_image_of_the_box():
    side, sides = 2.7, Pm(torch.full((3,), 2.7))
    wrapped = where(r > side / 2, r - side, r)
    spellings = {
        "round": r - side * (r / side).round(),
        "vector": r - sides * (r / sides).round(),
        "reciprocal": r - (r * (1 / side)).round() * side,
        "floor": r - side * (r / side + 0.5).floor(),
        "ceil": r - side * (r / side - 0.5).ceil(),
        "fractional": (r / side - (r / side).round()) * side,
        "remainder": (r + side / 2) % side - side / 2,
        "mod": r.mod(side, -side / 2),
        "minimum": torch.minimum(r.abs(), side - r.abs()),
        "minimum of remainders": torch.minimum(r % side, side - r % side),
        "where": where(wrapped < -side / 2, wrapped + side, wrapped),
        "nested where": where(r > side / 2, r - side, where(r < -side / 2, r + side, r)),
        "where of abs": where(r.abs() > side / 2, side - r.abs(), r.abs()),
        "indicators": r - side * (r > side / 2) + side * (r < -side / 2),
        "by axis": joined([r[k] - side * (r[k] / side).round() for k in range(3)]),
    }
    whole, values = captured(lambda: joined([(each**2).sum(-1) for each in spellings.values()]).sum(dim=1))
    rows, columns = clusters(200, side, spread=0.5)
    boxed, values = Boxed(whole, len(values), backend("cpu")), in_boxes(whole, values, rows, columns)
    (bound,), (value,) = boxed.of_values(values), boxed.at_pairs(whole.values, values)
    assert not violations(value, bound)
    assert not bound.unknown.any()

    images = rows + side * np.array([-1, 0, 1])[:, None, None, None]
    gaps = np.maximum(columns.min(1, keepdims=True) - images, images - columns.max(1, keepdims=True)).clip(0)
    nearest = (gaps.min(0) ** 2).sum(-1)
    for number, name in enumerate(spellings):
        np.testing.assert_allclose(bound.low[:, 0, :, number], nearest, atol=1e-4, err_msg=name)


def far_bounds(whole, values):
    """The bounds for boxes that lie at least 3 from the rows along the first axis, and are about them on the others."""
    rows, columns = clusters(20, 1.0, spread=0.5)
    values = in_boxes(whole, values, rows, columns + np.array([4, 0, 0]))
    return Boxed(whole, len(values), backend("cpu")).of_values(values)


def compact_kernels():
    distance, inverse = r.norm(-1), (0.1 / D) ** 3
    first, second = Pm(torch.randn(12)), Pm(torch.randn(4))
    periodic = ((r - 10 * (r / 10).round()) ** 2).sum(-1)
    return [
        (1 - distance).relu() ** 4 * (4 * distance + 1),
        (1 - D).clamp(min=0) ** 2.5,
        where((D < 1) & (i != j), inverse**2 - inverse, 0),
        where((periodic > 0) & (periodic < 1), periodic**-6 - periodic**-3, 0.0),
        (D < 1) * (second | first.matvecmult(r).tanh()),
        where(distance < 1, (math.pi * distance).cos() + 1, 0) * first.matvecmult(r).relu().sum(-1),
    ]


def decaying_kernels():
    distance = D.sqrt()
    return [
        K * b,
        (-r.norm(-1) / 0.05).exp(),
        (-r.abs().sum(-1) / Pm(torch.tensor([0.05]))).exp(),
        (1 + 20 * distance + 400 / 3 * D) * (-20 * distance).exp(),
        (-D / (0.1 + 0.1 * g) ** 2).exp(),
        (-((r.mod(10, -5)) ** 2).sum(-1) * 10).exp(),
    ]


def test_compact_kernels_and_their_gradients_are_surely_zero_far_away():
    whole, values = captured(lambda: joined(compact_kernels()).sum(dim=1))
    assert all(bound.zero.all() for bound in far_bounds(gradient(whole), values))
    whole, values = captured(lambda: joined([*compact_kernels(), where(D < 1, (1 - D).sqrt(), 0)]).sum(dim=1))
    assert all(bound.zero.all() for bound in far_bounds(whole, values))


def test_the_gradients_of_decaying_kernels_are_negligible_far_away():
    whole, values = captured(lambda: joined(decaying_kernels()).sum(dim=1))
    for bound in far_bounds(gradient(whole), values):
        assert not bound.nonfinite.any()
        assert bound.peak.max() < 1e-18


def test_second_derivatives_of_a_logsumexp_with_potentials_are_negligible_far_away():
    whole, values = captured(lambda: (g + (g + 1).log() - D / 0.1).logsumexp(dim=1))
    for bound in far_bounds(gradient(gradient(whole)), values):
        assert not bound.nonfinite.any()
        assert bound.peak.max() < 1e-25


def test_conditions_exclude_far_boxes_but_not_nan_or_a_bad_index():
    radii, labels = Pm(torch.tensor([1.0, 1.5])), torch.zeros(8, 1, dtype=torch.int64)
    whole, values = captured(lambda: K.masked((radii[Vj(labels)] > D) & (i != j)).sum(dim=1))
    rows, columns = clusters(4, 1.0, spread=0.1)
    columns[1:] += 4
    columns[2, 5, 1] = math.nan
    (slot,) = (
        slot for slot, value in enumerate(values) if torch.is_tensor(value) and value.data_ptr() == labels.data_ptr()
    )
    values = in_boxes(whole, values, rows * 0.1, columns * 0.5)
    values[slot][3, 2] = 2
    boxed = Boxed(whole, len(values), backend("cpu"))
    (excluded,) = boxed.at_boxes([boxed.bounds.excluded], values)
    assert excluded.reshape(4, -1).mean(1).tolist() == [0, 1, 0, 0]


def row_instructions(roots):
    """A comparison and the choice that it makes are one instruction, a minimum or a maximum; so are `a * a + b`."""
    nodes = graph.walk(roots, lambda node: node.axes == PAIR)
    fused = {arg for node in nodes for arg in node.args[:1] if node.op in ("where", "reduce")}
    return sum(cost(node) for node in nodes if node not in fused)


def bounds_of(reduce, ranges=None):
    whole, values = captured(reduce)
    features = skipping.analyse(whole).features
    return bounds.of(whole, features, bounds.box_tables(features, len(values)), ranges).values[0]


def test_the_lower_end_of_a_distance_takes_five_instructions_an_axis():
    bound = bounds_of(lambda: D.argmin(dim=1))
    assert row_instructions([bound.low, bound.unknown]) <= 5 * 3 + 1


def test_a_gaussian_of_known_sign_needs_one_end_and_its_weights_one_product():
    wide = K * Vj(torch.rand(8, 64))
    bound = bounds_of(lambda: wide.sum(dim=1), Ranges({2: POSITIVE}))
    nodes = graph.walk([bound.peak, bound.unknown], lambda node: node.axes == PAIR)
    assert [node.op for node in nodes if node.op in ("square", "exp")] == ["square", "exp"]
    assert max(node.width for node in nodes) == 3


def test_a_scaled_program_is_bounded_by_the_originals_features():
    whole, values = captured(lambda: (K * (-D).exp() * b + K * g).sum(dim=1))
    features = skipping.analyse(whole).features
    found = bounds.of(scaling.scaled(whole).program, features, bounds.box_tables(features, len(values)))
    assert not found.unbounded


def test_features_are_the_largest_parts_that_depend_on_the_column():
    found, _ = analysed((g + g.log() - x.sqdist(2 * y) * (1 / g**2)), "logsumexp")
    assert sorted((node.op, node.width) for node in found.features) == [("add", 1), ("div", 1), ("mul", 3)]
    assert [node.op for node in analysed(r[0] ** 2 + (x[1] + -y[1]) ** 2, "min")[0].features] == ["input"]


def arrays_under(nodes, values):
    return [values[leaf.attr.slot].data_ptr() for leaf in graph.inputs(nodes) if leaf.attr.storage != NUMBER]


@pytest.mark.parametrize(
    "lazy",
    [
        K * b,
        K * (b - Vi(torch.rand(16, 2))),
        (g + Vi(torch.rand(16, 1)) - D).exp(),
        where(i == j, 0, K),
        where((i != j) & (D < 1), 1 / D, 0),
        (D < 1) * Pm(torch.rand(4)).matvecmult(b - Vi(torch.rand(16, 2))).relu(),
        (-r.weightedsqnorm(Pm(torch.rand(9)))).exp(),
        (x | y).exp() * b,
        (-((x**2).sum(-1) + (y**2).sum(-1) - 2 * (x | y))).exp(),
        (-(r - 3 * (r / 3).round()).sqnorm2()).exp(),
        K.masked(D < 1),
    ],
)
def test_points_are_sorted_by_the_coordinates_that_decide(lazy):
    whole, values = captured(lambda: lazy.sum(dim=1))
    for found in map(skipping.analyse, (whole, gradient(whole))):
        assert found.reason is None
        assert arrays_under(found.coordinates.rows, values) == [X.data_ptr()]
        assert arrays_under(found.coordinates.columns, values) == [Y.data_ptr()]
        assert sum(node.width for node in found.coordinates.columns) == 3
        assert not found.coordinates.column_keys


@pytest.mark.parametrize(
    ("lazy", "reduction", "is_key"),
    [
        (D.masked(i == j), "min", True),
        (D.masked(~(i != j) & (D < 1)), "min", True),
        (where(i == j, D, math.inf), "min", True),
        (where(i != j, math.inf, D), "min", True),
        (D + 1e9 * (i != j), "min", True),
        ((i == j) * K * b, "sum", True),
        (D.masked(i != j), "min", False),
        (D.masked((i == j) | (D < 1)), "min", False),
        (where(i == j, math.inf, D), "min", False),
        (D + 1e9 * (i == j), "min", False),
        ((1 - (i == j).float()) * K, "sum", False),
        (K + 0.1 * (i == j), "sum", False),
        (K * (1 + (i != j)), "sum", False),
    ],
)
def test_labels_lead_the_order_only_if_unequal_ones_switch_a_pair_off(lazy, reduction, is_key):
    found = analysed(lazy, reduction)[0].coordinates
    assert [len(found.row_keys), len(found.column_keys), len(found.columns)] == [is_key, is_key, 1]


def test_the_verdict_names_what_prevents_skipping():
    assert analysed(K * Pm(torch.rand(32))[i + j])[0].reason is None
    assert "its whole table" in analysed(Pm(torch.rand(32))[i + j])[0].reason
    looked_up = K * Pm(torch.rand(32), placement="local")[i + j]
    assert "no bound for a table" in analysed(looked_up)[0].reason
    assert analysed(looked_up.masked(D < 1))[0].reason is None
    assert analysed(where(D < 1, looked_up, 0))[0].reason is None
    assert "a table" in analysed(where(D < 1, looked_up, 0))[0].unbounded[0]
    assert "64 dimensions" in analysed(Vi(torch.rand(16, 64)).sqdist(Vj(torch.rand(8, 64))), "min")[0].reason
    assert "2003 values" in analysed(K * Vj(torch.rand(8, 2000)))[0].reason
    assert "too long" in analysed(functools.reduce(lambda each, _: each.sin(), range(400), r))[0].reason
    assert "too long" in analysed(functools.reduce(lambda each, _: each.sin(), range(2000), D))[0].reason


@pytest.mark.parametrize(
    ("condition", "width", "is_bounded"),
    [(D < 1, 8, True), (D < 1, 200, False), (i != j, 200, True), (D > 0, 200, True), (i == j, 2000, False)],
)
def test_costly_values_are_bounded_only_if_the_conditions_may_rule_out_little(condition, width, is_bounded):
    found, _ = analysed((K * Vj(torch.rand(8, width))).masked(condition))
    assert found.reason is None
    assert (width in [node.width for node in found.features]) == is_bounded
