"""A CPU's plans fit the call's rows and the processor's caches."""

from dataclasses import replace

import numpy as np
import pytest

import portalazy
from portalazy._compiler.planning.dialect import CPU
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy.numpy import Vi, Vj
from tools.ports.recording import Recorder

MANY = 2**18


def distances(rows, columns, width=3):
    random = np.random.default_rng(0)
    x, y = (random.random((count, width), "float32") for count in (rows, columns))
    return Vi(x).sqdist(Vj(y)), x, y


def planned(lazy):
    with portalazy.use(Recorder(CPU, replace(backend("cpu").limits, simd_bytes=64), PlanOverrides())):
        return lazy.explain().plan


@pytest.mark.parametrize(("rows", "width", "unroll"), [(40, 3, 3), (100, 3, 7), (140, 3, 3), (128, 3, 4), (90, 8, 3)])
def test_few_rows_leave_no_vector_empty(rows, width, unroll):
    assert planned((-distances(rows, MANY, width)[0]).exp()).unroll == unroll


def test_a_small_call_shares_its_kernel_with_other_sizes():
    assert planned((-distances(100, 1000)[0]).exp()).unroll == 4


def test_a_tile_that_is_fitted_to_the_rows_computes_them_all():
    D, x, y = distances(100, MANY)
    with portalazy.use("cpu"), portalazy.tolerance(0):
        found = (-D).exp().sum(axis=1)[::11, 0]
    np.testing.assert_allclose(found, np.exp(-((x[::11, None] - y.astype("float64")) ** 2).sum(-1)).sum(1), rtol=1e-6)


def test_two_fissioned_values_take_half_a_tile():
    D = distances(500, 500)[0]
    assert planned((-D).exp()).tile == 2 * planned(D * (-D.sqrt()).exp() + D.sqrt()).tile == 128


def test_a_wide_sum_of_many_equal_terms_is_accurate():
    """Equal terms round alike, which is the worst case for the plain sums between two compensations."""
    values = np.broadcast_to(np.linspace(1, 2, 40, dtype="float32"), (20_001, 40))
    with portalazy.use("cpu"):
        found = (Vi(np.ones((3, 1), "float32")) * Vj(values)).sum(axis=1)
    np.testing.assert_allclose(found[0], 20_001 * values[0].astype("float64"), rtol=5e-6)
