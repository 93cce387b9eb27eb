"""Large lookups check their indices once for each point, and sort the points by them. That is forced at small sizes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import portalazy
import portalazy.numpy
from portalazy import masks
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy.torch import LazyTensor, Vi, Vj

ROWS, COLUMNS, HEIGHT, WIDTH = 150, 200, 11, 13


def forced(device):
    """A variant of the device that takes the strategy, and lists the calls that it runs in `calls`."""
    device = device.variant(overrides=replace(device.overrides, shortcuts=True))
    device.calls = []
    device.before_launch = lambda call, values, prepared: device.calls.append((call, values))
    return device


CPU = forced(backend("cpu"))


def checks_pairs(device):
    """Whether the last call over pairs had checks of its own."""
    call = next(call for call, _ in reversed(device.calls) if call.columns > 1)
    return any(node.op == "check" for node in call.program.nodes)


def whole(*shape):
    """Small whole floats, whose sums are exact in any order."""
    return torch.randint(-5, 6, shape).float()


def inputs():
    i, j = torch.randint(HEIGHT, (ROWS, 1)), torch.randint(WIDTH, (COLUMNS, 1))
    return whole(HEIGHT, WIDTH), i, j, whole(ROWS, 1), whole(COLUMNS, 1)


def flat(table, i, j):
    return LazyTensor(table.view(-1))[i * WIDTH + j]


def by_axes(table, i, j):
    return table[i, j]


@pytest.mark.parametrize("spelling", [by_axes, flat])
def test_sums_and_gradients_are_those_of_the_dense_formula(device, spelling):
    table, i, j, x, y = inputs()
    leaves, seed = [each.requires_grad_() for each in (table, x, y)], whole(ROWS, 1)
    with portalazy.use(device := forced(device)):
        found = (spelling(table, Vi(i), Vj(j)) * (Vi(x) - Vj(y)) ** 2).sum(dim=1)
        assert not checks_pairs(device)
        call, values = device.calls[-1]
        gradients = torch.autograd.grad(found, leaves, seed)
        assert not checks_pairs(device)
    expected = (table[i, j.T] * (x - y.T) ** 2).sum(1, keepdim=True)
    assert_close((found, *gradients), (expected, *torch.autograd.grad(expected, leaves, seed)), rtol=0, atol=0)
    indices = [values[leaf.attr.slot] for leaf in call.program.inputs if leaf.attr.storage == "int64"]
    assert len(indices) == 2
    assert all((each.diff(dim=0) >= 0).all() for each in indices)


SUMS = {
    "regrouped": lambda i, j: (j - 1) + 1 + WIDTH * i,
    "by the columns' lines": lambda i, j: j * HEIGHT + i,
    "a difference": lambda i, j: 3 * (i - j + WIDTH),
    "a difference of floats": lambda i, j: (j * 4.0 + 20.0) - i * 2.0,
}


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_of_a_row_and_a_column_is_read_by_lines(name):
    table, i, j, *_ = inputs()
    table = table.view(-1).requires_grad_()
    with portalazy.use(CPU):
        entries = LazyTensor(table)[SUMS[name](Vi(i), Vj(j))]
        found = entries.sum(dim=1)
        assert not checks_pairs(CPU)
        assert "copies its lines" in str(entries.explain())
        (gradient,) = torch.autograd.grad(found.sum(), table)
    expected = table[SUMS[name](i, j.T).long()].sum(1, keepdim=True)
    assert_close((found, gradient), (expected, *torch.autograd.grad(expected.sum(), table)), rtol=0, atol=0)


def test_a_sum_may_index_any_axis_beside_other_indices():
    _, i, j, *_ = inputs()
    table = whole(30, 30, 2).requires_grad_()
    for key in (lambda i, j: (i + j, j), lambda i, j: (i + j, i), lambda i, j: (i, i + j)):
        with portalazy.use(CPU):
            found = table[key(Vi(i), Vj(j))].sum(dim=1)
            assert not checks_pairs(CPU)
            (gradient,) = torch.autograd.grad(found.sum(), table)
        expected = table[key(i, j.T)].sum(1)
        assert_close((found, gradient), (expected, *torch.autograd.grad(expected.sum(), table)), rtol=0, atol=0)


def test_sums_that_wrap_are_left_to_the_kernel():
    table, i, j, *_ = inputs()
    with portalazy.use(CPU):
        found = flat(table, Vi(i - 5), Vj(j)).sum(dim=1)
    assert checks_pairs(CPU)
    assert_close(found, table[i - 5, j.T].sum(1, keepdim=True), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("spelling", "row", "column", "message"),
    [
        (by_axes, HEIGHT, 0, "Index 11 is out of range for an axis of size 11"),
        (by_axes, 0, -14, "Index -14 is out of range for an axis of size 13"),
        (flat, HEIGHT - 1, WIDTH, "Index 143 is out of range for an axis of size 143"),
        (flat, 0.0, 0.5, r"Index \d+\.5 into an axis of size 143 is not a whole number"),
        (flat, 0.0, float("nan"), "Index nan is out of range"),
    ],
)
def test_bad_indices_keep_their_messages(spelling, row, column, message):
    table, i, j, *_ = inputs()
    i, j = (i.float(), j.float()) if isinstance(row, float) else (i, j)
    i[7], j[9] = row, column
    with portalazy.use(CPU), pytest.raises(IndexError, match=message):
        spelling(table, Vi(i), Vj(j)).sum(dim=1)


def test_under_a_mask_an_index_is_bad_only_if_a_pair_uses_it():
    table, i, j, *_ = inputs()

    def masked(bound):
        with portalazy.use(CPU):
            return table[Vi(i), Vj(j)].masked(Vj(j) < bound).sum(dim=1)

    assert_close(masked(5), (table[i, j.T] * (j.T < 5)).sum(1, keepdim=True), rtol=0, atol=0)
    assert not checks_pairs(CPU)
    j[3] = 99
    assert_close(masked(5), (table[i, j.T % WIDTH] * (j.T < 5)).sum(1, keepdim=True), rtol=0, atol=0)
    with pytest.raises(IndexError, match="Index 99"):
        masked(100)


def test_a_pattern_keeps_its_order_and_reads_a_flat_table_by_lines():
    table, i, j, *_ = inputs()
    with portalazy.use(CPU):
        assert_close(flat(table, Vi(i), Vj(j)).masked(masks.causal()).sum(dim=1)[:, 0], table[i, j.T].tril().sum(1))
        assert CPU.calls[-1][0].domain
        assert not checks_pairs(CPU)
        j[-1] = 999  # No row reaches this column.
        assert_close(
            flat(table, Vi(i), Vj(j)).masked(masks.causal()).sum(dim=1)[:, 0], table[i, j.T % WIDTH].tril().sum(1)
        )


def test_ties_go_to_the_lowest_column_of_the_users_order(device):
    _, i, j, *_ = inputs()
    table = torch.randint(3, (HEIGHT, WIDTH)).float()
    with portalazy.use(forced(device)):
        values, columns = table[Vi(i), Vj(j)].Kmin_argKmin(4, dim=1)
    expected = table[i, j.T].sort(dim=1, stable=True)
    assert_close((values, columns), (expected.values[:, :4], expected.indices[:, :4]), rtol=0, atol=0)


def test_each_batch_entry_has_its_own_order_in_numpy():
    random = np.random.default_rng(0)
    table, b = random.random((HEIGHT, WIDTH)), random.random((COLUMNS, 1))
    i, j = (
        random.integers(-HEIGHT, HEIGHT, (2, 1, ROWS, 1)),
        random.integers(WIDTH, size=(3, COLUMNS, 1), dtype="int16"),
    )
    lazy = portalazy.numpy
    with portalazy.use(CPU):
        found = (portalazy.lookup(table, lazy.Vi(i), lazy.Vj(j)) * lazy.Vj(b)).sum(axis=3)
    np.testing.assert_allclose(found, table[i, j.swapaxes(1, 2)] @ b)


def test_only_large_calls_on_large_tables_are_sorted():
    def plan(points, side, spelling=by_axes):
        i = torch.zeros(points, 1, dtype=torch.int64)
        with portalazy.use(backend("cpu").variant(overrides=PlanOverrides(tree=False))):
            return str(spelling(torch.empty(side, side), Vi(i), Vj(i)).explain())

    assert "lookups  indices are checked for each point; rows and columns are sorted by them" in plan(5000, 3000)
    assert "lookups  indices are checked for each point\n" in plan(5000, 100, flat)
    assert "lookups " not in plan(5000, 100) + plan(300, 3000) + plan(300, 100, flat)
