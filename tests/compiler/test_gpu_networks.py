"""Networks in a GPU's plans: layers that are finished in registers, and weight gradients that a group sums."""

import itertools
from dataclasses import replace

import pytest
import torch
from cuda_shim.process import simulated
from hard_conditions import shortest_launches

import portalazy
from portalazy._compiler.planning.dialect import CUDA
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy.backends.cuda import H100
from portalazy.conformance.checks import error
from portalazy.torch import LazyTensor, Vi, Vj
from tools.ports.recording import kernels_of


def weights_for(*widths, dtype=torch.float32):
    shapes = [shape for inputs, outputs in itertools.pairwise(widths) for shape in ((outputs, inputs), (outputs,))]
    return [(torch.randn(shape, dtype=dtype) / shape[-1] ** 0.5).requires_grad_() for shape in shapes]


def network(h, weights, activation="relu"):
    for number, (matrix, bias) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
        h = getattr(h, activation)() if number else h
        is_lazy = isinstance(h, LazyTensor)
        h = LazyTensor(matrix.view(-1)).matvecmult(h) + LazyTensor(bias) if is_lazy else h @ matrix.T + bias
    return h


def check_network(widths, rows=150, is_masked=False, dtype=torch.float32):
    """Under the mask, the last column is NaN and no row keeps it. Returns the result and the gradients."""
    torch.manual_seed(0)
    x, y = torch.randn(rows, widths[0], dtype=dtype), torch.randn(9, widths[0], dtype=dtype)
    weights, limits, places = weights_for(*widths, dtype=dtype), torch.arange(rows)[:, None] % 9, torch.arange(9)
    kept = places < limits if is_masked else torch.ones(rows, 9, dtype=bool)
    wide = [each.detach().double().requires_grad_() for each in weights]
    dense = (network((x[:, None] - y).double(), wide) * kept[..., None]).sum(1)
    y[-1] += torch.nan if is_masked else 0
    lazy = network(Vi(x) - Vj(y), weights)
    result = (lazy.masked(Vj(places[:, None]) < Vi(limits)) if is_masked else lazy).sum(dim=1)
    found = result.detach(), *torch.autograd.grad(result.square().sum(), weights)
    assert max(map(error, found, (dense.detach(), *torch.autograd.grad(dense.square().sum(), wide)))) < 1e-5
    return found


@simulated
def test_a_network_on_cuda_whole_and_resumed(driver):
    driver.uses_nvrtc = False
    with portalazy.use(backend("cuda:0").variant(overrides=PlanOverrides(tile=4, splits=1))):
        whole = check_network((3, 24, 20, 1))
        with shortest_launches():
            assert all(map(torch.equal, check_network((3, 24, 20, 1)), whole))


@pytest.mark.parametrize(("group_size", "unroll", "local_bytes"), [(48, 2, 2**13), (4, 1, 2**15)])
def test_ragged_panels_under_a_mask_on_opencl(missing, group_size, unroll, local_bytes):
    """The first group stages its rows in turns and has idle work-items. In the second, each has several blocks."""
    names = [name for name in portalazy.devices() if name.startswith("opencl:")]
    device = backend(names[0] if names else missing("no OpenCL driver"))
    limits = replace(device.limits, is_gpu=True, simd_bytes=0, local_bytes=local_bytes)
    with portalazy.use(device.variant(limits, PlanOverrides(group_size=group_size, unroll=unroll))):
        check_network((2, 35, 2), rows=100, is_masked=True)


@simulated
def test_a_layer_keeps_nan_and_has_the_bits_of_plain_loops(driver):
    """A second use of each product keeps it from being a layer."""
    driver.uses_nvrtc = False
    x, y, (first, bias, last, _) = torch.randn(40, 3), torch.randn(1, 3), weights_for(3, 21, 2)
    x[7, 0] = torch.nan
    with portalazy.use("cuda:0"), torch.no_grad():
        product = LazyTensor(first.view(-1)).matvecmult(Vi(x) - Vj(y))
        output = LazyTensor(last.view(-1)).matvecmult((product + LazyTensor(bias)).relu())
        both = output.concat(product)
        assert output.explain().plan.layers and not both.explain().plan.layers
        fused, plain = output.sum(dim=1), both.sum(dim=1)[:, :2]
    torch.testing.assert_close(fused, plain, rtol=0, atol=0, equal_nan=True)
    assert fused.isnan().all(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize(
    ("widths", "activation", "unroll"),
    [
        ((3, 32, 32, 1), "relu", 4),
        ((3, 128, 1), "relu", 4),
        ((3, 32, 1), "tanh", 2),
        ((3, 64, 64, 1), "relu", 2),
        ((3, 64, 64, 64, 1), "relu", 1),
    ],
)
def test_a_work_item_takes_as_many_rows_as_keep_its_layers_in_registers(widths, activation, unroll):
    points = torch.zeros(600, 3)
    lazy = network(Vi(points) - Vj(points), weights_for(*widths), activation)
    (kernel,) = kernels_of(lambda: lazy.sum(dim=1), CUDA, H100)
    assert kernel.plan.unroll == unroll and not kernel.lowered.workspace_bytes


@pytest.mark.parametrize(("width", "staged_rows"), [(32, 128), (64, 64)])
def test_staged_factors_leave_local_memory_for_the_weights(width, staged_rows):
    points, weights = torch.zeros(600, 3), weights_for(3, width, width, 1)
    _, kernel = kernels_of(lambda: network(Vi(points) - Vj(points), weights).sum(dim=1).sum().backward(), CUDA, H100)
    assert kernel.plan.outer_tile == staged_rows
    assert {place.memory for leaf, place in kernel.plan.placements.items() if leaf.width > 16} == {"local"}
