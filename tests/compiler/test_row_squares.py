"""A CPU loads, stores and merges the long vectors of rows in whole registers, up to their ragged edges."""

import numpy as np
import pytest

import portalazy
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy.numpy import Vi, Vj


@pytest.mark.parametrize(("dtype", "lanes"), [("float32", 16), ("float64", 4)])
def test_each_entry_of_each_row_keeps_its_place(dtype, lanes):
    """The width is no multiple of the lanes, and the rows end before, in and after a vector of them."""
    with portalazy.use(backend("cpu").variant(overrides=PlanOverrides(lanes=lanes))):
        for rows in (1, lanes, 5 * lanes + 3):
            x = np.arange(rows * 37, dtype=dtype).reshape(rows, 37)
            lazy = Vi(x) * Vj(np.array([[1], [2]], dtype))
            np.testing.assert_array_equal(lazy.sum(axis=1), 3 * x)
        assert all(
            f"{move}_square_{dtype}(" in lazy.explain().source.split("void fold(")[1] for move in ("load", "store")
        )


def test_wide_softmax_averages_of_several_splits_are_merged():
    random = np.random.default_rng(0)
    x, y, v = (random.standard_normal(shape, "float32") for shape in ((70, 20), (700, 20), (700, 37)))
    weights = np.exp(x.astype("float64") @ y.T)
    with portalazy.use(backend("cpu").variant(overrides=PlanOverrides(splits=3))):
        found = (Vi(x) | Vj(y)).sumsoftmaxweight(Vj(v), axis=1)
    np.testing.assert_allclose(found, weights @ v / weights.sum(1, keepdims=True), atol=1e-5)
