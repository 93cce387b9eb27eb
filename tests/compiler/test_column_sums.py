"""Gradients of rows and columns in one pass, where a tile's sums end in the middle of a vector."""

import pytest
import torch
from torch.testing import assert_close

import portalazy
from portalazy._compiler.planning.target import PlanOverrides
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
