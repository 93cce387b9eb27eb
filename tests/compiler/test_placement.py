"""Inputs go to the right memory, and a launch works whatever their size and number."""

from dataclasses import replace

import pytest
import torch
from hard_conditions import SMALL_GPU
from torch.testing import assert_close

import portalazy
from portalazy._compiler.planning.target import PlanOverrides
from portalazy.torch import LazyTensor, Pm, Vi, Vj

torch.manual_seed(0)
x, y = torch.rand(9, 1), torch.rand(7, 1)


@pytest.fixture
def gpu(pocl):
    with portalazy.use(device := pocl.variant(limits=SMALL_GPU)):
        yield device


def memory_of(lazy, width):
    (memory,) = {place.memory for leaf, place in lazy.explain().plan.placements.items() if leaf.width == width}
    return memory


def weighted(parameter):
    return (parameter * (Vi(x) + Vj(y))).sin().sum(-1)


def check(weights, **options):
    expected = (weights.double() * (x[:, None] + y)).sin().sum((1, 2))[:, None]
    assert_close(weighted(LazyTensor(weights, **options)).sum(dim=1), expected.float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("length", "memory"),
    [(16, "private"), (17, "local"), (4000, "local"), (4100, "constant"), (16384, "constant"), (16385, "global")],
)
def test_the_planner_follows_the_limits(gpu, length, memory):
    weights = torch.rand(length)
    assert memory_of(weighted(Pm(weights)), length) == memory
    check(weights)


@pytest.mark.parametrize(("memory", "longest"), [("local", 8188), ("constant", 16384)])
def test_a_placement_holds_up_to_the_limit_and_is_refused_beyond(gpu, memory, longest):
    assert memory_of(weighted(Pm(torch.rand(longest), placement=memory)), longest) == memory
    check(torch.rand(longest), placement=memory)
    with pytest.raises(ValueError, match=f"bytes of {memory} memory"):
        check(torch.rand(longest + 1), placement=memory)


@pytest.mark.parametrize("memory", ["private", "local", "constant", "global"])
def test_a_placed_table(gpu, memory):
    table, labels = torch.randn(50, requires_grad=True), torch.randint(25, (9, 1))
    lazy = Pm(table, placement=memory)[Vi(labels) + Vj(labels)]
    assert f"shared, in {memory} memory: {'a table' if memory == 'global' else 'as asked'}" in str(lazy.explain())
    found, expected = lazy.sum(dim=1), table[labels + labels.T].sum(1, keepdim=True)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(result.square().sum(), table) for result in (found, expected)))


def test_constant_arguments_run_out(gpu):
    lazy = sum((Pm(torch.rand(2), placement="constant") for _ in range(SMALL_GPU.constant_arguments + 1)), Vi(x))
    with pytest.raises(ValueError, match="8 arguments"):
        lazy.sum(dim=1)


def test_a_cpu_takes_any_placement():
    with portalazy.use("cpu"):
        assert "no different" in str(weighted(Pm(torch.rand(30), placement="local")).explain())
        check(torch.rand(100_000), placement="private")


@pytest.mark.parametrize("bad", [lambda: Vi(x, placement="shared"), lambda: Pm(1.0, placement="local")])
def test_a_bad_placement(bad):
    with pytest.raises(ValueError, match="placement"):
        bad()


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_more_inputs_than_a_kernel_has_arguments(device, gpu, spy):
    few = replace((spy if device == "cpu" else gpu).limits, argument_bytes=8 * 24)
    arrays = [torch.rand(shape, requires_grad=True) for shape in [(2, 9, 1, 1), (1, 7, 2), (2,), (2, 1, 1, 1)] * 5]

    def formula(parts):
        return sum(part * parts[number - 1] * (0.5 + number) + number for number, part in enumerate(parts)).sqrt()

    with portalazy.use((spy if device == "cpu" else gpu).variant(limits=few)):
        lazy = formula([LazyTensor(array) for array in arrays])
        assert "packed" in str(lazy.explain())
        found, expected = lazy.sum(dim=2), formula(arrays).sum(2)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(result.sum(), arrays) for result in (found, expected)), rtol=1e-5, atol=0)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_vectors_of_ten_thousand(device, gpu):
    a, b = (torch.rand(points, 10_000, requires_grad=True) for points in (9, 7))
    with portalazy.use("cpu" if device == "cpu" else gpu.variant(overrides=PlanOverrides(group_size=8))):
        found = ((Vi(a) - Vj(b)) * Vi(a).sqdist(Vj(b))).sum(dim=1)
    gaps = a.double()[:, None] - b.double()
    expected = (gaps * gaps.square().sum(-1, keepdim=True)).sum(1)
    seed = torch.rand_like(found)
    for got, want in zip(*([out, *torch.autograd.grad(out, (a, b), seed)] for out in (found, expected)), strict=True):
        assert (got - want).norm() < 1e-5 * want.norm()
