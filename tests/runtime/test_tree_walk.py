"""The kernel that walks a tree: what each sink may skip, that it does skip it, and its launches on each device."""

import _thread
import math
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from cuda_shim.process import simulated
from cuda_shim.streams import simulated_cuda_tensors
from hard_conditions import shortest_launches
from sorted_clouds import hard_clouds
from torch.testing import assert_close

import portalazy
from portalazy import _progress
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.launch import time_slicing
from portalazy._runtime.launch.runner import traverse
from portalazy._runtime.launch.specialise import prepare
from portalazy.backends import cpu
from portalazy.torch import LazyTensor, Vi, Vj

FORCED = PlanOverrides(tree=True, leaf=8)
POINTS = 2001
CLOUDS = {name: torch.from_numpy(cloud[:, :2].copy()) for name, cloud in hard_clouds(POINTS).items()}
RANDOM = torch.Generator().manual_seed(0)
WEIGHTS = torch.randn(POINTS, 24, generator=RANDOM)


@cache
def forced(device=None):
    return (device or backend("cpu")).variant(overrides=FORCED)


def walked(compute, *inputs, device=None):
    """What `compute` gives on a tree, and the mean share of the columns that a row computed in its last walk."""
    device, walks = device or forced(), []
    with mock.patch.object(device, "before_launch", lambda *given: walks.append(given)), portalazy.use(device):
        found = compute(*inputs)
    call, values, prepared = [walk for walk in walks if walk[0].tree][-1]
    call = call._replace(tree=call.tree._replace(counts_visits=True))
    visits = traverse(call, values, prepare(call, values)._replace(known=prepared.known))[-1]
    return found, float(visits.mean(dtype=torch.float64 if torch.is_tensor(visits) else float)) / call.columns


def every_pair(compute, *inputs):
    with portalazy.use("cpu"), portalazy.tolerance(0):
        return compute(*inputs)


def assert_same_bits(found, expected):
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def distances(x, y):
    return Vi(x).sqdist(Vj(y))


def nearest(x, y):
    return distances(x, y).Kmin_argKmin(5, dim=1)


def gauss(x, y, b):
    return ((-2000 * distances(x, y)).exp() * Vj(b)).sum(dim=1)


def cells(x):
    return (x * 40).nan_to_num().clamp(-1e6, 1e6).long()


SELECTIONS = {
    "a short list": nearest,
    "a buffered list": lambda x, y: distances(x, y).Kmin_argKmin(20, dim=1),
    "the greatest in each channel": lambda x, y: (Vi(x) - Vj(y)).abs().max_argmax(dim=1),
    "within a radius": lambda x, y: distances(x, y).masked(distances(x, y) < 1e-3).Kmin_argKmin(3, dim=1),
    "integers": lambda x, y: (Vi(cells(x)) - Vj(cells(y))).abs().sum(-1).min_argmin(dim=1),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_selections_have_the_bits_of_the_plain_search(name):
    for cloud, y in CLOUDS.items():
        found, share = walked(SELECTIONS[name], y, y)
        assert_same_bits(found, every_pair(SELECTIONS[name], y, y))
        # Among equal values, only the boxes of the column numbers let a row skip.
        assert share < 0.25 or cloud not in ("cube", "lattice", "duplicates", "one point"), cloud


@pytest.mark.parametrize(
    "compute",
    [nearest, lambda x, y: distances(x, y).min_argmin(dim=1), SELECTIONS["within a radius"]],
    ids=["NaN comes last", "NaN wins", "NaN fails the condition"],
)
def test_rows_of_nan_visit_few_columns(compute):
    x, y = torch.full((40, 2), math.nan), CLOUDS["cube"]
    found, share = walked(compute, x, y)
    assert_same_bits(found, every_pair(compute, x, y))
    assert share < 0.15


def test_a_sum_that_is_nan_visits_no_more():
    found, share = walked(gauss, torch.full((40, 2), math.nan), CLOUDS["cube"], WEIGHTS[:, :1])
    assert found.isnan().all() and share == 8 / POINTS


@pytest.mark.parametrize(("weight", "walks"), [(1.0, 1), (1e30, 2)])
def test_a_scaled_sum_runs_again_for_an_overflow_and_not_for_a_row_of_nan(weight, walks):
    y, b = CLOUDS["cube"], WEIGHTS[:, :1] * weight
    x, calls = y[:200].clone(), []
    x[7, 1] = math.nan
    with mock.patch.object(forced(), "before_launch", lambda call, *_: calls.append(call)), portalazy.use(forced()):
        found = gauss(x, y, b)
    expected = (-2000 * (x[:, None].double() - y).square().sum(-1)).exp() @ b.double()
    assert_close(found, expected.float(), rtol=1e-5, atol=1e-5 * weight, equal_nan=True)
    assert sum(call.tree is not None for call in calls) == walks


@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float32, 2.0**-22), (torch.float64, 2.0**-50)])
def test_all_that_a_sum_drops_stays_within_its_budget(dtype, allowed):
    """Two leaves of large terms cancel exactly, so the result is the sum of the small terms that were not dropped."""
    y = torch.zeros(16 + 4096, 2, dtype=dtype)
    y[16:, 0] = torch.linspace(0.001, 0.002, 4096)
    dropped = []
    for small in (allowed * 2.0**power for power in range(-16, 0)):
        b = torch.tensor([1.0] * 8 + [-1.0] * 8 + [small] * 4096, dtype=dtype)[:, None]
        expected = ((-2000 * y[16:, 0].double() ** 2).exp() * small).sum()
        dropped.append(float(expected - walked(gauss, y[:1], y, b)[0]) / 16 / allowed)
    assert 0.5 < max(map(abs, dropped)) < 1


@pytest.mark.parametrize("channels", [3, 24])
def test_each_channel_has_its_own_budget(channels):
    """The last channel has only far terms, and the second has none."""
    x, y, b = CLOUDS["cube"][:200] * 0.05, CLOUDS["cube"], WEIGHTS[:, :channels].abs()
    b[:, 1], b[y.norm(dim=1) < 0.17, -1] = 0, 0
    found, share = walked(gauss, x, y, b)
    assert found[:, -1].min() > 0 and found[:, -1].max() < 1e-8
    assert_close(found, every_pair(gauss, x, y, b), rtol=1e-6, atol=0)
    assert share < 0.1


def logits(x, y):
    """A potential moves the largest terms away from the row, and every third is -inf, as for a mass of 0."""
    potential = 800 * y[:, :1].nan_to_num(0, 0, 0)
    potential[::3] = -math.inf
    return Vj(potential) - 2000 * distances(x, y)


EXPONENTIALS = {
    "logsumexp": lambda x, y: logits(x, y).logsumexp(dim=1),
    "weights": lambda x, y: (logits(x, y) + Vj(WEIGHTS[:, :2])).logsumexp(dim=1, weight=Vj(WEIGHTS[:, 2:3].relu())),
    "average": lambda x, y: logits(x, y).sumsoftmaxweight(Vj(WEIGHTS[:, :2]), dim=1),
    "wide average": lambda x, y: logits(x, y).sumsoftmaxweight(Vj(WEIGHTS), dim=1),
}


@pytest.mark.parametrize("name", EXPONENTIALS)
def test_sums_of_exponentials(name):
    for cloud in ("cube", "outliers", "not finite"):
        y = CLOUDS[cloud]
        found, share = walked(EXPONENTIALS[name], y, y)
        assert_close(found, every_pair(EXPONENTIALS[name], y, y), rtol=1e-5, atol=1e-4, equal_nan=True)
        assert share < 0.25 or cloud != "cube"


def test_a_mass_of_zero_does_not_make_its_gradient_visit_every_row():
    def gradient(y, potential):
        potential = potential.clone().requires_grad_()
        return torch.autograd.grad((Vj(potential) - 2000 * distances(y, y)).logsumexp(dim=1).sum(), potential)[0]

    y, potential = CLOUDS["cube"], WEIGHTS[:, :1].clone()
    potential[::3] = -math.inf
    found, share = walked(gradient, y, potential)
    expected = (potential.T.double() - 2000 * torch.cdist(y.double(), y.double()) ** 2).softmax(1).sum(0)
    assert_close(found[:, 0], expected.float(), rtol=1e-4, atol=0)
    assert share < 0.25


def test_columns_of_infinite_padding_are_skipped():
    x, y = CLOUDS["cube"], CLOUDS["cube"].clone()
    y[::2] = math.inf
    found, share = walked(nearest, x, y)
    assert_same_bits(found, every_pair(nearest, x, y))
    assert share < 0.15
    found, share = walked(gauss, x, y, WEIGHTS[:, :1])
    assert_close(found, every_pair(gauss, x, y[1::2], WEIGHTS[1::2, :1]), rtol=1e-5, atol=1e-5)
    assert share < 0.2


def test_a_row_whose_exponents_are_all_minus_infinity_is_not_empty():
    def average(x, y):
        return (Vj(torch.full((POINTS, 1), -math.inf)) - 2000 * distances(x, y)).sumsoftmaxweight(Vj(y), dim=1)

    y = CLOUDS["cube"]
    assert_same_bits(walked(average, y[:40], y)[0], every_pair(average, y[:40], y))


def test_an_integer_sum_skips_only_zeros():
    y = CLOUDS["cube"]
    counts = (Vj(torch.arange(POINTS)[:, None] ** 2) * (distances(y, y) < 2e-3)).sum
    found, share = walked(counts, 1)
    assert torch.equal(found, every_pair(counts, 1)) and share < 0.15


def test_the_gradient_of_a_matrix_skips_by_each_rows_own_sums():
    """The matrix is large enough that over all pairs its gradient would be a matrix product."""

    def gradients(x, y):
        x, matrix = x.clone().requires_grad_(), (WEIGHTS[:32, :2] * 12).flatten().requires_grad_()
        kernel = (-LazyTensor(matrix).matvecmult(Vi(x) - Vj(y)).sqnorm2()).exp()
        return torch.autograd.grad(kernel.sum(dim=1).sum(), (x, matrix))

    y = CLOUDS["cube"]
    found, share = walked(gradients, y, y)
    assert_close(found, every_pair(gradients, y, y), rtol=1e-5, atol=1e-4)
    assert share < 0.09  # Skipping only the terms that are exactly 0 would leave 0.12.


def test_inside_a_loose_cut_off_a_narrow_kernel_still_skips():
    def total(x, y):
        return (-2000 * distances(x, y)).exp().masked(distances(x, y) < 0.5).sum(dim=1)

    y = CLOUDS["cube"]
    found, share = walked(total, y, y)
    assert_close(found, every_pair(total, y, y), rtol=1e-6, atol=0)
    assert share < 0.2


def test_the_bounds_read_packed_arguments():
    def shifted(x, y):
        return sum((Vi(x[:, k % 2, None] + k) - Vj(y[:, k % 2, None] + k)) ** 2 for k in range(8)).argmin(dim=1)

    few, y = forced().variant(replace(forced().limits, argument_bytes=8 * 28)), CLOUDS["cube"]
    found, share = walked(shifted, y, y, device=few)
    assert torch.equal(found, every_pair(shifted, y, y)) and share < 0.15


def assert_pauses_change_nothing(device, compute, *inputs):
    whole, share = walked(compute, *inputs, device=device)
    with portalazy.use(device), shortest_launches() as launches:
        assert_same_bits(compute(*inputs), whole)
    steps = [extra["resumption"] for slicer, *_, extra, _, _ in launches if slicer._call.tree]
    # A launch takes one node, and the last takes all those that no row needs.
    assert steps[0][:2] == (0, 1) and steps[-1][1] - steps[-1][0] > 1
    assert_close(whole, every_pair(compute, *inputs), rtol=1e-4, atol=1e-5)
    assert share < 0.25


def test_a_gpus_plan_pauses_anywhere(opencl_gpu):
    y = CLOUDS["cube"]
    assert_pauses_change_nothing(forced(opencl_gpu), gauss, y[:150], y, WEIGHTS[:, :1])


def test_a_drivers_cpu_pauses_anywhere(pocl):
    assert_pauses_change_nothing(forced(pocl), nearest, CLOUDS["cube"][:150] * 0.2, CLOUDS["cube"])


def test_a_sum_over_all_pairs_pauses_in_each_tile_of_rows():
    def gradient(x, y):
        scale = torch.tensor([-2000.0], requires_grad=True)
        return torch.autograd.grad((distances(x, y) * scale).exp().sum(dim=1).sum(), scale)

    one_group = forced().variant(overrides=replace(FORCED, strips=1))
    assert_pauses_change_nothing(one_group, gradient, CLOUDS["cube"][:100] * 0.2, CLOUDS["cube"])


@simulated
def test_cuda_walks_in_short_launches_and_in_a_graph(driver):
    x, y = CLOUDS["cube"][:70].clone(), CLOUDS["cube"][:500].clone()
    gpu = backend("cuda:0").variant(overrides=FORCED)
    assert_pauses_change_nothing(gpu, nearest, x, y)
    gpu.has_watchdog = True
    with simulated_cuda_tensors(driver) as cuda, portalazy.use(gpu), shortest_launches() as launches:
        with cuda.graph() as replay:
            found = nearest(x, y)
        # The recording cannot know how far a row will go, so it has launches for every node.
        assert sum(slicer._call.tree is not None for slicer, *_ in launches) == 2 * 64
        y.copy_(CLOUDS["not finite"][:500])
        replay()
        assert not cuda.waits
    assert_same_bits(found, every_pair(nearest, x, y))


def test_a_launch_is_short_even_if_no_row_skips(monkeypatch):
    """The call expects 20 columns for a row, and a wide kernel visits all."""
    y, launch, launches = CLOUDS["cube"] * 1e-3, time_slicing._Slicer._launch, []
    walks = []
    with mock.patch.object(forced(), "before_launch", lambda *given: walks.append(given)), portalazy.use(forced()):
        expected = gauss(y, y, WEIGHTS[:, :1]).sum()
    call, values, _ = walks[-1]
    call = call._replace(tree=call.tree._replace(visits=20))
    monkeypatch.setattr(time_slicing._Slicer, "_launch", lambda *given: (launches.append(given), launch(*given)))
    monkeypatch.setattr("portalazy._runtime.launch.launch_plan._SURELY_SHORT", 0)
    monkeypatch.setattr(cpu.CpuBackend, "assumed_speed", 1e6)
    (found,) = traverse(call, values, prepare(call, values))
    assert_close(found.sum(), expected, rtol=1e-5, atol=0, check_dtype=False)
    slicer = launches[0][0]
    column_work = slicer._compiled.generated.plan.rows_per_group * call.program.pair_cost
    for *_, groups, extra, _, _ in launches:
        begin, end, _ = extra["resumption"]
        seconds = groups * (end - begin) * FORCED.leaf * column_work / forced().limits.compute_units / 1e6
        assert seconds < 1 or end == slicer._tiles


def test_ctrl_c_stops_a_walk_that_was_expected_to_be_short(monkeypatch):
    shares = []

    def interrupt(progress, under_way):
        shares.append(under_way / progress._total)
        _thread.interrupt_main()

    monkeypatch.setattr(_progress.Progress, "show", interrupt)
    y = torch.zeros(10**6, 2)
    with portalazy.use(forced()), pytest.raises(KeyboardInterrupt):
        gauss(y, y, torch.ones(10**6, 1))
    assert 0 < shares[0] < 0.05
