"""Gradients of rows and columns in one pass."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import portalazy
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.ops import mul
from portalazy._compiler.ir.program import Fold, program
from portalazy._compiler.ir.vector_ops import reduce
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._compiler.planning.wide_grids import strips_and_splits
from portalazy._runtime.devices.discovery import backend
from portalazy.torch import Vi, Vj


@pytest.mark.parametrize("name", ["cpu", "opencl:0"])
def test_vectors_of_four_floats_as_on_arm(name, missing):
    if name not in portalazy.devices():
        missing("no OpenCL device: install pocl-opencl-icd")
    if backend(name).limits.is_gpu:
        pytest.skip("a GPU takes two passes")
    for rows, columns in ((1, 1), (9, 2), (70, 7)):
        x, y = torch.randn(rows, 5, requires_grad=True), torch.randn(columns, 5, requires_grad=True)
        with portalazy.use(backend(name).variant(overrides=PlanOverrides(lanes=4, unroll=1))):
            found = torch.autograd.grad(Vi(x).sqdist(Vj(y)).sum(dim=1).sum(), (x, y))
        expected = torch.autograd.grad((x[:, None].double() - y).square().sum(), (x, y))
        assert_close(found, expected, rtol=1e-5, atol=1e-4)


def attention(x, y, values, lazy):
    if lazy:
        return ((Vi(x) | Vj(y)) / 6).sumsoftmaxweight(Vj(values), dim=1)
    return (x @ y.T / 6).softmax(1) @ values


def gaussian(x, y, values, lazy):
    """Its gradients read the columns' vectors too, and one of them is narrow."""
    if lazy:
        return (-Vi(x).sqdist(Vj(y)) / 40).exp() @ values[:, :2]
    return (-(x[:, None] - y).square().sum(-1) / 40).exp() @ values[:, :2]


def gradients(formula, arrays, lazy):
    arrays = [(array if lazy else array.double()).detach().requires_grad_() for array in arrays]
    return torch.autograd.grad(formula(*arrays, lazy).square().sum(), arrays)


def check(formula, rows, columns, width, dtype=torch.float32):
    arrays = [torch.randn(count, width, dtype=dtype) for count in (rows, columns, columns)]
    found = gradients(formula, arrays, lazy=True)
    for ours, exact in zip(found, gradients(formula, arrays, lazy=False), strict=True):
        assert (ours - exact).norm() <= (1e-5 if dtype == torch.float32 else 1e-12) * exact.norm()
    assert all(map(torch.equal, found, gradients(formula, arrays, lazy=True)))


@pytest.mark.parametrize("formula", [attention, gaussian])
def test_a_large_call_takes_one_pass_for_its_wide_gradients(formula, spy):
    with portalazy.use(spy.variant(replace(spy.limits, compute_units=2))):
        check(formula, 600, 259, 37)
    gradient_kernels = [source.text for source in spy.sources if "sum_pending" in source.text]
    assert len(gradient_kernels) == 1
    assert "by_row" in gradient_kernels[0]


@pytest.mark.parametrize(
    ("choices", "dtype"),
    [
        ({"lanes": 1, "unroll": 2, "strips": 1}, torch.float32),
        ({"lanes": 4, "unroll": 1, "tile": 7, "private_bytes": 0, "strips": 2, "splits": 3}, torch.float64),
    ],
)
def test_wide_sums_at_the_edges_of_tiles(choices, dtype):
    """The largest size has enough tiles of rows for the pending sums to be carried."""
    with portalazy.use(backend("cpu").variant(overrides=PlanOverrides(shortcuts=True, **choices))):
        for rows, columns in ((1, 2), (5, 9), (531, 23)):
            check(gaussian, rows, columns, 19, dtype)


def test_wide_sums_on_pocl(pocl):
    with portalazy.use(pocl.variant(overrides=PlanOverrides(shortcuts=True, unroll=1, lanes=8, register_tile=2))):
        check(attention, 150, 21, 21)


def test_a_row_that_is_not_finite_spoils_only_its_own_entries():
    x, y = torch.randn(20, 19, requires_grad=True), torch.randn(9, 19, requires_grad=True)
    x.data[-1, 10] = torch.inf  # In the last row, which the padding repeats, and where two vectors overlap.
    with portalazy.use(backend("cpu").variant(overrides=PlanOverrides(shortcuts=True))):
        found = torch.autograd.grad(Vi(x).sqdist(Vj(y)).sum(dim=1).sum(), (x, y))
    assert_close(found, torch.autograd.grad((x[:, None] - y).square().sum(), (x, y)), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("units", [1, 2, 6, 64])
def test_partial_sums_are_few_and_every_core_has_work(units):
    x, y = (graph.array_input(slot, "float32", 512, axes) for slot, axes in enumerate((graph.ROW, graph.COLUMN)))
    weight = reduce(mul(x, y))
    both = program(Fold(Sum(), (mul(weight, y),)), Fold(Sum(), (mul(weight, x),), graph.COLUMN))
    limits = replace(backend("cpu").limits, compute_units=units)
    strips, splits = strips_and_splits(both, limits, 1, 4096, 4096)
    assert strips * splits % units == 0
    assert (2 * strips + splits) * 4096 * 2048 <= 2**28
    assert strips_and_splits(both, limits, 1, 100, 10**6) is None
    many = strips_and_splits(both, limits, 1, 10**6, 10**6)
    assert many is None if units > 6 else 2 * many[0] + many[1] <= 8
