"""Selections of hundreds of columns, whose sorting network runs block by block."""

import pytest
import torch

import portalazy
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy.torch import Vi, Vj


def check(device, dtype, **choices):
    """The sizes leave the last buffer full, nearly empty, and in between. Whole numbers make many ties."""
    for columns in (200, 256, 257, 330, 3000):
        x, y = torch.randint(-3, 4, (21, 1)).to(dtype), torch.randint(-40, 40, (columns, 1)).to(dtype)
        if dtype.is_floating_point:
            y[::7], y[1::50], y[2::50] = torch.nan, torch.inf, -torch.inf
        with portalazy.use(device.variant(overrides=PlanOverrides(**choices))):
            values, indices = (Vi(x) * Vj(y)).Kmin_argKmin(200, dim=1)
        expected = (x * y.T).sort(stable=True)
        assert torch.equal(indices, expected.indices[:, :200])
        torch.testing.assert_close(values, expected.values[:, :200], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_the_order_is_that_of_a_stable_sort(dtype):
    check(backend("cpu"), dtype)


def test_on_pocl(pocl):
    check(pocl, torch.float32, lanes=4, unroll=1)
