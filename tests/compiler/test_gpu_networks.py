"""Networks in a GPU's plans: layers that are finished in registers, and weight gradients that a group sums."""

import itertools
from dataclasses import replace

import pytest
import torch
from cuda_shim.process import simulated
from hard_conditions import shortest_launches

import portalazy
from portalazy._compiler.planning.dialect import CUDA
from portalazy._compiler.planning.target import PlanOverrides, Policy
from portalazy._runtime.devices.discovery import backend
from portalazy.backends.cuda import H100
from portalazy.conformance.checks import error
from portalazy.torch import LazyTensor, Vi, Vj
from tools.ports.recording import Recorder, kernels_of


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
def test_a_layer_keeps_nan_and_decides_with_the_bits_of_plain_loops(driver):
    """A second use of each product keeps it from being a layer. Under a selection, no sum starts from its bias."""
    driver.uses_nvrtc = False
    x, y, (first, bias, last, _) = torch.randn(40, 3), torch.randn(1, 3), weights_for(3, 21, 2)
    x[7, 0] = torch.nan
    with portalazy.use("cuda:0"), torch.no_grad():
        product = LazyTensor(first.view(-1)).matvecmult(Vi(x) - Vj(y))
        output = LazyTensor(last.view(-1)).matvecmult((product + LazyTensor(bias)).relu())
        both = output.concat(product)
        assert output.explain().plan.layers and not both.explain().plan.layers
        fused, plain = output.max(dim=1), both.max(dim=1)[:, :2]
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


def on_tensor_cores(driver, overrides=None, **limits):
    driver.uses_nvrtc = False
    device = backend("cuda:0")
    return portalazy.use(device.variant(replace(device.limits, **limits), overrides, Policy("tensor")))


def products_on_cores(work, mode="tensor", **limits):
    """For each kernel, the (outputs, inner) of its products on tensor cores."""
    plans = [kernel.plan for kernel in kernels_of(work, CUDA, replace(H100, **limits), policy=Policy(mode))]
    return [sorted((node.width, node.attr.inner) for node in getattr(plan, "products", ())) for plan in plans]


def test_which_products_of_a_network_take_tensor_cores():
    points, weights = torch.zeros(600, 3), weights_for(3, 40, 24, 1)
    lazy, layer, transposed, outer = network(Vi(points) - Vj(points), weights), (24, 40), (40, 24), (24 * 40, 1)

    def train(reduction="sum"):
        getattr(lazy, reduction)(dim=1).sum().backward()

    assert products_on_cores(train) == [[layer], [layer, transposed, outer]]
    assert products_on_cores(train, "off") == products_on_cores(train, tensor_cores=False) == [[], []]
    # Its gradient needs the bits of the forward kernel.
    assert products_on_cores(lambda: train("logsumexp")) == [[], [transposed, outer]]
    for decided in (lambda: lazy.argmin(dim=1), lambda: lazy.floor().sum(dim=1), lambda: lazy.masked(lazy > 0).sum(1)):
        assert not any(products_on_cores(decided))
    with portalazy.use(Recorder(CUDA, H100, PlanOverrides(matmul_mode="tensor"))):
        assert "products on tensor cores: 1 of a layer" in str(lazy.explain())


@simulated
def test_tensor_cores_under_a_mask_whole_and_resumed(driver):
    """Local memory has no room for a copy of the weights, and the second layer has two panels."""
    with on_tensor_cores(driver, PlanOverrides(tile=4, splits=1, group_size=64), local_bytes=23_000):
        whole = check_network((3, 20, 36, 1), rows=70, is_masked=True)
        assert driver.products
        with shortest_launches():
            assert all(map(torch.equal, check_network((3, 20, 36, 1), rows=70, is_masked=True), whole))


@simulated
def test_tensor_cores_along_edges_with_half_weights_on_the_right(driver):
    """The rows of a warp have lists of different lengths. A stored half needs no low part, so there are two passes."""
    torch.manual_seed(0)
    x, y, matrix = torch.randn(70, 16), torch.randn(900, 16), torch.randn(16, 32).bfloat16()
    graph = (torch.rand(70, 900) < torch.rand(70, 1) / 200).float()
    with on_tensor_cores(driver):
        lazy = (Vi(x) * Vj(y)).vecmatmult(LazyTensor(matrix.view(-1))).tanh() * LazyTensor(graph.to_sparse())
        assert lazy.explain().plan.walk == "edges" and "mma_tf32(c, a[0] + 4 * m, b[1])" not in lazy.explain().source
        found = lazy.sum(dim=1)
    assert driver.products
    assert error(found, (((x[:, None] * y).double() @ matrix.double()).tanh() * graph[..., None]).sum(1)) < 1e-5
