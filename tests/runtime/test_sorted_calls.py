"""Calls that are sorted for a tree give the user's results in the user's order. The tree is forced at small sizes."""

import _thread
import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from sorted_clouds import hard_clouds
from torch.testing import assert_close

import portalazy
import portalazy.numpy
from portalazy import _progress
from portalazy._compiler.ir.graph import ROW
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.skipping import costs, trees
from portalazy._runtime.sorting import order_cache
from portalazy.torch import Vi, Vij, Vj

FORCED = PlanOverrides(tree=True, leaf=8)
CLOUDS = {name: torch.from_numpy(cloud) for name, cloud in hard_clouds(700).items()}


@cache
def forced(number=0):
    return backend("cpu").variant(overrides=FORCED)


@pytest.fixture(autouse=True)
def walks():
    """Runs the test on a cpu that walks a tree wherever it can, and lists the calls that did."""
    calls = []
    for device in (forced(), forced(1)):
        device.before_launch = lambda call, values, prepared: call.tree and calls.append(call)
    with portalazy.use(forced()):
        yield calls
    assert calls


def every_pair(compute, *inputs):
    with portalazy.tolerance(0):
        return compute(*inputs)


def nearest(x, y):
    return Vi(x).sqdist(Vj(y)).Kmin_argKmin(4, dim=max(x.ndim, y.ndim) - 1)


def gauss(x, y, b):
    return ((Vi(x).sqdist(Vj(y)) * -200).exp() * Vj(b)).sum(dim=max(x.ndim, y.ndim, b.ndim) - 1)


def squares(x, y):
    return (x[..., :, None, :] - y[..., None, :, :]).square().sum(-1)


def dense_gauss(x, y, b):
    return (squares(x, y) * -200).exp() @ b


def inputs(rows=300, columns=700, dtype=torch.float32):
    return torch.rand(rows, 3, dtype=dtype), torch.rand(columns, 3, dtype=dtype), torch.randn(columns, 1, dtype=dtype)


def assert_same_bits(found, expected):
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_rows_are_close(found, x, y, b):
    """Each row is within rounding of its own absolute terms. An exponent of up to 87 is itself rounded in float32."""
    x, y, b = x.double(), y.double(), b.double()
    assert ((found - dense_gauss(x, y, b)).abs() <= 3e-5 * dense_gauss(x, y, b.abs()) + 1e-35).all()


@pytest.mark.parametrize("name", CLOUDS)
def test_hard_clouds_give_the_plain_results(name):
    y, b = CLOUDS[name], torch.randn(700, 1)
    for x in (y, y[::3] + 0.01):
        assert_same_bits(nearest(x, y), every_pair(nearest, x, y))
        found, plain, size = gauss(x, y, b), every_pair(gauss, x, y, b), every_pair(gauss, x, y, b.abs())
        assert torch.equal(found.isnan(), plain.isnan())
        assert not ((found - plain).abs() > 1e-6 * size).any()


def test_an_isolated_point_keeps_its_relative_accuracy():
    x, y, b = inputs()
    x[:5] = torch.tensor([1.45, 0.5, 0.5]) + 0.01 * torch.randn(5, 3)
    found = gauss(x, y, b.abs())
    assert found[:5].min() > 0 and found[:5].max() < 1e-15
    assert_rows_are_close(found, x, y, b.abs())


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("where", range(3))
def test_what_is_not_finite_reaches_the_same_rows(bad, where):
    x, y, b = given = inputs()
    given[where][17, 0] = bad
    found, plain = gauss(x, y, b), every_pair(gauss, x, y, b)
    for test in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(test(found), test(plain))
    assert_same_bits(nearest(x, y), every_pair(nearest, x, y))


def test_edited_points_meet_no_old_box_and_no_call_depends_on_those_before(monkeypatch):
    x, y, b = inputs()
    formula = (Vi(x).sqdist(Vj(y)) * -200).exp() * Vj(b)
    formula.sum(dim=1)
    y[5] = x[0] = 7.0
    b[100:] *= 1e6
    found = formula.sum(dim=1)
    assert_rows_are_close(found, x, y, b)
    gauss(y, x, b[:300])
    assert_same_bits(formula.sum(dim=1), found)
    monkeypatch.setattr(order_cache, "_orders", dict)
    assert_same_bits(formula.sum(dim=1), found)


def test_gradients_of_the_second_order_walk_trees_too(walks):
    given = [each.requires_grad_() for each in inputs(150, 200, torch.float64)]

    def derivatives(function):
        first = torch.autograd.grad(function(*given).sin().sum(), given, create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), given[1])

    assert_close(derivatives(gauss), derivatives(dense_gauss), rtol=1e-9, atol=1e-9)
    assert {(call.rows, call.columns) for call in walks} == {(150, 200), (200, 150)}


@pytest.mark.parametrize("batches", [((3,), (), ()), ((), (3,), ()), ((), (), (3,)), ((2, 1), (1, 3), (2, 1))], ids=str)
def test_batches_broadcast(batches):
    rank = max(map(len, batches))
    x, y, b = (
        torch.rand(*(batch or (1,) * rank), points, width)
        for batch, points, width in zip(batches, (100, 200, 200), (3, 3, 1), strict=True)
    )
    assert_rows_are_close(gauss(x, y, b), x, y, b)


def test_vmap_and_an_expanded_batch():
    x, y, _ = inputs(100, 200)
    clouds = torch.stack([x, x + 0.5, x * 2])
    expected = squares(clouds, y).argsort(stable=True)[..., :4]
    assert torch.equal(torch.vmap(lambda x: nearest(x, y)[1])(clouds), expected)
    assert torch.equal(nearest(clouds, y.expand(3, -1, -1))[1], expected)


def test_a_compiled_graph_follows_the_tolerance_at_run_time(walks):
    x, y, b = inputs()
    compiled = torch.compile(gauss, backend="aot_eager", fullgraph=True)
    assert_same_bits(every_pair(compiled, x, y, b), every_pair(gauss, x, y, b))
    assert not walks
    assert_same_bits(compiled(x, y, b), gauss(x, y, b))
    assert len(walks) == 2


@pytest.mark.parametrize("shape", [(700, 300), (5, 700)], ids=["by rows", "by columns"])
def test_each_device_of_a_set_walks_its_own_tree(walks, shape):
    x, y, _ = (each.mul(8).round() for each in inputs(*shape))
    with portalazy.use({forced(): 1, forced(1): 2}):
        found = nearest(x, y)
    assert len(walks) == 2
    assert_same_bits(found, every_pair(nearest, x, y))


def test_chunks_walk_trees_and_leave_room_for_them(walks, monkeypatch):
    x, y, _ = inputs(1500, 2500)
    small = forced().variant(replace(forced().limits, max_allocation=2**15 + 2**13, memory=2**22))
    small.before_launch = forced().before_launch
    with portalazy.use(small):
        found = Vi(x).sqdist(Vj(y.repeat(2, 1))).argmin(dim=1)
        assert len(walks) > 1
    assert torch.equal(found[:, 0], squares(x, y).argmin(1))
    # The sort's records take 16 bytes for each point, where the columns themselves take 12.
    monkeypatch.setattr(costs, "LEAST_WORK", 0)
    with portalazy.use(small):
        Vi(x).sqdist(Vj(torch.rand(3000, 3))).argmin(dim=1)
    assert walks[-1].columns == 1500


def test_computed_coordinates_features_and_other_dtypes():
    """The points are scaled inside the formula, each column has its own bandwidth, and the labels are sorted by."""
    x, y, _ = inputs()
    x, y, width = x.bfloat16(), y.half().float(), torch.rand(700, 1) * 0.1 + 0.01
    rows, columns = torch.arange(300, dtype=torch.int32)[:, None] % 3, torch.arange(700)[:, None] % 4
    exponent = -(Vi(x) * 2 - Vj(y) * 2).square().sum(-1) / Vj(width) ** 2
    found = exponent.masked(Vi(rows) == Vj(columns)).logsumexp(dim=1)
    dense = (-4 * squares(x.double(), y.double()) / width.T**2).masked_fill(rows != columns.T, -math.inf)
    assert_close(found[:, 0], dense.logsumexp(1).float(), rtol=1e-5, atol=1e-5)


def test_tables_stored_pairs_and_parameters_get_their_gradients():
    x, y, _ = inputs(100, 120, torch.float64)
    table, stored, scale = (
        torch.randn(*shape, dtype=x.dtype, requires_grad=True) for shape in ((3, 4), (100, 120), (1,))
    )
    rows, columns = torch.arange(100)[:, None] % 3, torch.arange(120)[:, None] % 4
    distance = Vi(x).sqdist(Vj(y))
    terms = portalazy.lookup(table, Vi(rows), Vj(columns)) * Vij(stored) * (distance * scale).exp()
    dense = (table[rows, columns.T] * stored * (squares(x, y) * scale).exp()) * (squares(x, y) < 0.05)
    found, expected = terms.masked(distance < 0.05).sum(dim=1)[:, 0], dense.sum(1)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each.sin().sum(), (table, stored, scale)) for each in (found, expected)))


def test_points_are_sorted_by_few_of_many_labels(walks):
    rows, columns = torch.randint(50, (40, 60)), torch.arange(50)[:, None]
    found = torch.where(Vi(rows) == Vj(columns), Vj(columns * 1.5), 0).sum(dim=1)
    assert torch.equal(found, rows * 1.5) and trees.sorted_by(walks[0].program)[ROW][1].width == 4


def test_a_bad_index_is_reported_with_its_value_unless_a_mask_drops_it():
    x, y, _ = inputs()
    labels, table, distance = torch.zeros(700, 1, dtype=torch.int64), torch.ones(5), Vi(x).sqdist(Vj(y))
    terms = portalazy.lookup(table, Vi(labels[:300]) + Vj(labels)).masked(distance < 0.05)
    labels[650], y[650] = 77, 9.0
    assert torch.equal(terms.sum(dim=1)[:, 0], (squares(x, y) < 0.05).sum(1).float())
    y[650] = x[3]
    with pytest.raises(IndexError, match="Index 77 is out of range for an axis of size 5"):
        terms.sum(dim=1)


def test_a_far_divisor_of_zero_is_reported():
    x, y, _ = inputs()
    divisors, y[9] = torch.ones(700, 1, dtype=torch.int64), 50.0
    divisors[9] = 0
    with pytest.raises(ZeroDivisionError):
        ((Vi(x).sqdist(Vj(y)) * -200).exp() * (Vi(divisors[:300] + 1) // Vj(divisors))).sum(dim=1)


def test_numpy_arrays_of_any_layout_and_a_reduction_over_i():
    x, y, _ = (np.asfortranarray(each.numpy())[::-1] for each in inputs())
    found = portalazy.numpy.Vj(x).sqdist(portalazy.numpy.Vi(y)).Kmin_argKmin(4, dim=0)[1]
    assert np.array_equal(found, np.square(x[:, None] - y).sum(-1).argsort(stable=True)[:, :4])


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_a_walk_that_skips_nothing(monkeypatch):
    x, y, b = inputs(10**5, 10**6)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_progress.Progress, "show", lambda *_: _thread.interrupt_main())
        gauss(x / 100, y / 100, b)
    assert_rows_are_close(gauss(*(given := inputs())), *given)


def test_a_call_with_edge_lists_keeps_its_own_walk(walks):
    x, y, _ = inputs()
    Vi(x).sqdist(Vj(y)).masked(torch.eye(300, 700).to_sparse()).min(dim=1)
    assert not walks
    nearest(x, y)
