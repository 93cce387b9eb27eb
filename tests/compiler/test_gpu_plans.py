"""What only a GPU's plans do: blocks of columns, groups that fit few rows, and merges in two launches.

Most cases run the `cpu` compiler under a GPU's limits, which is quick. The hardest also run on PoCL and on the
stand-in CUDA driver.
"""

import math
from dataclasses import replace

import pytest
import torch
from cuda_shim.process import simulated
from small_devices import SmallDevice

import portalazy
from portalazy import masks
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy.backends.cuda import H100
from portalazy.torch import LazyTensor, Vi, Vj
from tools.gpu_counts.tracing import traced
from tools.ports import gpus

INF, NAN, LARGEST = math.inf, math.nan, torch.finfo().max
COLUMNS = 301  # Two whole tiles, five blocks and five columns.
OFFSETS = [0, 1e3, 1e6, 1e7, 3e7, 1e8, 1e9, 4.2e9, 2.0**32, 1e12, 1e30, 3e38]


def as_a_gpu(name, overrides=None):
    device = backend(name)
    group = 1 if name == "cpu" else 256
    return device.variant(
        replace(device.limits, is_gpu=True, simd_bytes=0, max_group_size=group, registers=255), overrides
    )


@pytest.fixture(scope="module")
def pocl(missing):
    found = [name for name in portalazy.devices() if name.startswith("opencl:") and not backend(name).limits.is_gpu]
    return found[0] if found else missing("no OpenCL driver for the CPU: install pocl-opencl-icd")


def hard_columns():
    """A batch of sequences: at several scales, rising, falling, tied, and with values that are not finite."""
    noise, ramp = torch.randn(COLUMNS), torch.arange(COLUMNS).float()
    finite = [noise, 30 * noise, 1e3 * noise, ramp, ramp / 5, -ramp, noise.round(), 0 * noise]
    places = (slice(200), slice(3, None, 7), [20], [COLUMNS - 1], slice(5, None), slice(None))
    special = [noise.clone() for _ in range(3 * len(places))]
    for number, sequence in enumerate(special):
        sequence[places[number // 3]] = (-INF, INF, NAN)[number % 3]
    return torch.stack(finite + special)


def hard_values(rows, columns, is_masked):
    """The lazy and the dense (batch, rows, columns), and the pairs that are kept. The first row keeps none."""
    lazy, dense = (
        LazyTensor(rows[None, :, None, None]) + LazyTensor(columns[:, None, :, None]),
        rows[:, None] + columns[:, None],
    )
    starts, places = torch.linspace(COLUMNS, 0, len(rows))[:, None].round(), torch.arange(COLUMNS)[:, None].float()
    if not is_masked:
        return lazy, dense, torch.ones_like(dense, dtype=bool)
    return lazy.masked(Vi(starts) <= Vj(places)), dense, (starts <= places.T).expand_as(dense)


def assert_close(found, expected, tolerance=2e-6):
    torch.testing.assert_close(found.double(), expected.double(), rtol=tolerance, atol=tolerance, equal_nan=True)


def check_exponentials(is_masked):
    rows = torch.tensor([0, -LARGEST, -INF, *OFFSETS, *(-offset for offset in OFFSETS)])
    columns = hard_columns()
    lazy, dense, kept = hard_values(rows, columns, is_masked)
    logits, weights = dense.double().masked_fill(~kept, -INF), torch.rand(COLUMNS, 2)
    assert lazy.explain("logsumexp", dim=2).plan.column_block
    assert_close(lazy.logsumexp(dim=2)[..., 0], logits.logsumexp(2))
    # Beside a large offset, only an average shows an error in the terms.
    averages = torch.where(kept.any(2, keepdim=True), logits.softmax(2) @ weights.double(), 0)
    assert_close(lazy.sumsoftmaxweight(Vj(weights), dim=2), averages)


def check_selection(is_masked, count=10, largest=False):
    lazy, dense, kept = hard_values(torch.tensor([0, 0, 0, 0, 1e7, -INF, INF] * 6), hard_columns(), is_masked)
    assert lazy.explain("Kmin", dim=2, K=count).plan.column_block
    values, indices = (lazy.Kmax_argKmax if largest else lazy.Kmin_argKmin)(count, dim=2)
    order = dense.argsort(dim=2, descending=largest, stable=True)
    order = order.gather(2, (~kept).gather(2, order).argsort(dim=2, stable=True))[..., :count]
    is_filled = kept.gather(2, order)
    assert torch.equal(indices, order.where(is_filled, -1))
    assert_close(values, dense.gather(2, order).where(is_filled, -INF if largest else INF), 0)


@pytest.mark.parametrize("is_masked", [False, True])
def test_exponentials_in_blocks_are_accurate_at_any_magnitude(is_masked):
    with portalazy.use(as_a_gpu("cpu")):
        check_exponentials(is_masked)


@pytest.mark.parametrize(("is_masked", "count", "largest"), [(False, 10, False), (True, 16, True), (True, 1, False)])
def test_selections_in_blocks_keep_the_order_of_a_stable_sort(is_masked, count, largest):
    with portalazy.use(as_a_gpu("cpu")):
        check_selection(is_masked, count, largest)


def test_blocks_in_a_call_that_is_cut_into_chunks():
    """The chunks' states are merged on the host."""
    device = SmallDevice(largest=1000, is_gpu=True, simd_bytes=0, max_group_size=1, registers=255)
    with portalazy.use(device):
        check_exponentials(is_masked=True)
    assert 1 < max(shape[-2] for shapes in device.calls for shape in shapes if len(shape) > 1) < COLUMNS


def test_blocks_on_opencl(pocl):
    with portalazy.use(as_a_gpu(pocl, PlanOverrides(splits=2))):
        check_exponentials(is_masked=True)
        check_selection(is_masked=False, count=4)


@simulated
def test_blocks_on_cuda(driver):
    check = portalazy.use(backend("cuda:0").variant(overrides=PlanOverrides(splits=2)))
    with check:
        check_exponentials(is_masked=False)
        check_selection(is_masked=True, count=4)


def test_nan_wins_a_minimum_in_blocks():
    lazy, dense, _ = hard_values(torch.tensor([0, INF]), hard_columns(), is_masked=False)
    with portalazy.use(as_a_gpu("cpu")):
        values, indices = lazy.min_argmin(dim=2)
    assert_close(values[..., 0], dense.min(2).values, 0)
    assert torch.equal(indices[..., 0], dense.argmin(2))


def test_gradients_agree_with_a_forward_kernel_in_blocks():
    """There are two channels, and some weights are 0 where the value is far above the others."""
    rows, columns = torch.tensor([[0, 1e4], [-1e6, 3e7], [1e9, -1e12]]), 5 * torch.randn(COLUMNS, 2)
    weights = torch.rand(COLUMNS, 1).where(columns[:, :1] < 8, 0)
    columns[weights[:, 0] == 0] += 500
    columns.requires_grad_()
    with portalazy.use(as_a_gpu("cpu", PlanOverrides(unroll=2))):
        found = (Vi(rows) + Vj(columns)).logsumexp(dim=1, weight=Vj(weights))
        (gradient,) = torch.autograd.grad(found.sum(), columns)
    logits = (rows[:, None] + columns).detach().double()
    relative = logits - rows[:, None] + weights.double().log()
    assert_close(found, relative.logsumexp(1) + rows)
    assert_close(gradient, relative.softmax(1).sum(0))


def test_blocks_under_a_pattern_and_a_radius():
    x, y = torch.rand(700, 2), torch.rand(900, 2)
    lazy, dense = Vi(x).sqdist(Vj(y)), (x[:, None] - y).double().square().sum(-1)
    with portalazy.use(as_a_gpu("cpu")):
        causal = (-30 * lazy).masked(masks.causal()).logsumexp(dim=1)
        nearest = lazy.masked(masks.radius(x, y, 0.3)).argKmin(3, dim=1)
    with portalazy.use("cpu"):
        assert_close(causal, (-30 * lazy).masked(masks.causal()).logsumexp(dim=1))
    assert torch.equal(nearest, dense.topk(3, largest=False).indices)


def check_merges(device):
    """There are 131 parts, which cannot be divided equally among the runs of a first merge."""
    x, y, scale = torch.randn(2, 5, 1, 3), torch.randn(2, 1, 131 * 8 - 3, 3).round(), torch.ones(1, requires_grad=True)
    lazy, dense = ((LazyTensor(x) - LazyTensor(y)) ** 2).sum(-1), (x - y).double().square().sum(-1)
    with portalazy.use(device.variant(overrides=PlanOverrides(splits=131, tile=8))):
        averages = (-lazy).sumsoftmaxweight(LazyTensor(y), dim=2)
        indices = lazy.argKmin(4, dim=2)
        sums = (lazy * LazyTensor(scale)).sum(dim=2)
        (gradient,) = torch.autograd.grad(sums.sum(), scale)
    assert_close(averages, (-dense).softmax(2) @ y[:, 0].double())
    assert torch.equal(indices, dense.argsort(dim=2, stable=True)[..., :4])
    assert_close(sums[..., 0], dense.sum(2))
    assert_close(gradient[0], dense.sum())


def test_merges_in_two_launches():
    check_merges(as_a_gpu("cpu"))


@simulated
def test_merges_in_two_launches_on_cuda(driver):
    check_merges(backend("cuda:0"))


@pytest.mark.parametrize(("rows", "height"), [(40, 64), (100, 128), (600, 128), (1000, 512), (100_000, 512)])
def test_groups_fit_the_rows_and_no_work_item_merges_many_parts(rows, height):
    x, y = torch.zeros(rows, 3), torch.zeros(10**6, 3)
    (traversal,) = traced(lambda: Vi(x).sqdist(Vj(y)).sum(dim=1), gpus.NVIDIA).traversals
    assert traversal.generated.plan.rows_per_group == height
    assert traversal.launch_plan.grid.groups >= 8 * H100.compute_units
    for kernel, _, arguments in (each for each in traversal.launches if each.kernel.name != "fold"):
        parameters = traversal.generated.lowered.signatures[kernel.name].parameters
        sizes = {parameter.key: value for parameter, value in zip(parameters, arguments, strict=True)}
        assert sizes["parts"] / sizes["runs"] < 128
