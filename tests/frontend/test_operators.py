"""The LinearOperator interface, on which solvers and their derivatives are built."""

import pytest
import torch
from torch.testing import assert_close

from portalazy import masks
from portalazy._compiler.ir.graph import ROW
from portalazy._frontend.evaluation import mask_planning
from portalazy._frontend.linalg import systems
from portalazy._frontend.linalg.formula_operators import Execution, FormulaOperator, with_value
from portalazy._frontend.linalg.operators import Composition, Shifted
from portalazy.torch import LazyTensor, Vi, Vj


def rand(*shape):
    return torch.rand(*shape, dtype=torch.float64)


def kernels(x, y):
    """A Gaussian kernel matrix, lazy and dense."""
    return (-Vi(x).sqdist(Vj(y))).exp(), (-((x[:, None] - y) ** 2).sum(-1)).exp()


def operator_of(lazy):
    unknown = Vj(rand(lazy.shape[-1], 1))
    formula = (lazy * unknown)._formula
    slot = systems.slot_of(unknown._formula.values[0], formula)
    return FormulaOperator(Execution(LazyTensor._library), with_value(formula, slot, None), slot, ROW)


def test_a_shifted_product_and_its_transpose_agree_with_dense_ones():
    (left, dense_left), (right, dense_right) = kernels(rand(5, 2), rand(7, 2)), kernels(rand(7, 2), rand(5, 2))
    operator = Shifted(Composition((operator_of(left), operator_of(right))), 0.5)
    dense, v = dense_left @ dense_right + 0.5 * torch.eye(5), rand(5, 1)
    assert_close(operator.times(v), dense @ v)
    assert_close(operator.adjoint().times(v), dense.T @ v)


def test_a_solve_plans_its_mask_once(monkeypatch):
    planned, plan_mask = [], mask_planning.plan_mask
    monkeypatch.setattr(mask_planning, "plan_mask", lambda *given: planned.append(1) or plan_mask(*given))
    x, b, labels = rand(12, 2), rand(12, 1), torch.arange(12) // 6
    lazy, dense = kernels(x, x)
    found = lazy.masked(masks.segments(labels)).solve(b, alpha=1, eps=1e-10)
    assert_close(found, torch.linalg.solve(dense * (labels[:, None] == labels) + torch.eye(12), b))
    assert len(planned) == 1


@pytest.mark.parametrize("is_product", [False, True])
def test_a_solution_has_the_half_type_of_its_system(is_product):
    x, b = rand(6, 2).bfloat16(), rand(6, 1).bfloat16()
    lazy, dense = kernels(x, x)[0], kernels(x.double(), x.double())[1]
    lazy, dense = (lazy @ lazy, dense @ dense) if is_product else (lazy, dense)
    expected = torch.linalg.solve(dense + torch.eye(6), b.double())
    assert_close(lazy.solve(b, alpha=1), expected.bfloat16())
