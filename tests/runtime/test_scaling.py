"""What must not grow: the number of kernels, memory, and the stack."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import portalazy
from portalazy._compiler.planning.target import PlanOverrides
from portalazy.backends.cpu import threads
from portalazy.backends.interface import GroupTooLarge
from portalazy.torch import Pm, Vi, Vj


def test_new_sizes_and_numbers_compile_nothing(spy):
    for rows, columns, bandwidth, offset in [
        (3, 5, 0.5, 1),
        (1000, 2, 7.0, -2),
        (70, 100_000, 0.01, 0),
        (0, 0, 2.0, 9),
    ]:
        distances = Vi(torch.randn(rows, 3)).sqdist(Vj(torch.randn(columns, 3)))
        ((-distances / bandwidth).exp() + offset).sum(dim=1)
    assert len(spy.sources) == 1


def test_memory_is_linear(spy):
    def allocated(points):
        spy.allocated.clear()
        x, y, scale = (torch.randn(shape, requires_grad=True) for shape in [(points, 3), (points, 3), (1,)])
        lazy = Vi(x).sqdist(Vj(y)) * Pm(scale)
        (lazy.logsumexp(dim=1).sum() + lazy.Kmin(3, dim=0).sum()).backward()
        return sum(spy.allocated)

    # One (M, N) array of float32 would take 80,000 bytes for each point.
    assert allocated(20_000) < 20_000 * 2000


def test_a_parameters_partial_sums_do_not_grow_with_the_rows(spy):
    def largest(rows):
        weights = torch.randn(64, requires_grad=True)
        result = (Vi(torch.randn(rows, 1)) * Pm(weights)).sin().sum(-1).sum(dim=1)
        spy.allocated.clear()
        result.sum().backward()
        return max(spy.allocated)

    enough = 64 * 64 * spy.limits.compute_units
    assert largest(4 * enough) == largest(enough)


def test_few_rows_split_along_the_columns(spy):
    x, y = torch.randn(5, 3), torch.randn(300_000, 3)
    with portalazy.use(spy.variant(limits=replace(spy.limits, compute_units=4))):
        found = Vi(x).sqdist(Vj(y)).argKmin(3, dim=1)
    assert spy.launches[0] > 4
    assert_close(found, ((x[:, None] - y) ** 2).sum(-1).topk(3, largest=False).indices)


def test_a_chain_deeper_than_the_stack():
    x = torch.rand(5, 1, dtype=torch.float64, requires_grad=True)
    found, expected, step = Vi(x), x, Pm(1e-3)
    for _ in range(sys.getrecursionlimit() // 2 + 50):
        found, expected = found - step * found * found, expected - 1e-3 * expected * expected
    found = found.sum(dim=1)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(result.sum(), x) for result in (found, expected)))


def test_shared_subexpressions_appear_once():
    lazy = Vi(torch.rand(5, 1)) * 0.5
    for _ in range(40):
        lazy = (lazy + lazy) * 0.5
    assert lazy.explain().source.count("\n") < 1000


def test_text_does_not_grow_with_the_vector_axis():
    def lines(width):
        return Vi(torch.ones(2, width)).sqdist(Vj(torch.ones(2, width))).explain().source.count("\n")

    assert lines(100_000) == lines(1000)


def test_a_kernel_that_needs_smaller_groups_is_planned_again(spy):
    picky = spy.variant(limits=replace(spy.limits, max_group_size=64), overrides=PlanOverrides(group_size=64))
    compile_ = picky.compile

    def compile_small(source):
        if source.entries[0].group_size > 1:
            raise GroupTooLarge(1)
        return compile_(source)

    picky.compile = compile_small
    with portalazy.use(picky):
        assert Vi(torch.ones(300, 1)).sum(dim=1).sum() == 300


def test_threads_share_the_engine():
    def task(seed):
        x = np.random.default_rng(seed).normal(size=(1500, 2))
        found = Vi(torch.from_numpy(x)).sqdist(Vj(torch.from_numpy(x))).tanh().sum(dim=1)
        np.testing.assert_allclose(found[:, 0], np.tanh(((x[:, None] - x) ** 2).sum(-1)).sum(1), rtol=1e-12)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(task, range(8)))


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_containers_quota(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads._quota(tmp_path) == cores


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_computes():
    script = """
import os, numpy as np
from portalazy.numpy import Vi, Vj
total = lambda: (Vi(np.ones((3000, 1))) * Vj(np.ones((3000, 1)))).sum(dim=1).sum()
total()
child = os.fork()
if not child:
    os._exit(int(total() != 9e6))
raise SystemExit(os.waitpid(child, 0)[1])
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_long_vectors_are_summed_in_blocks():
    """Equal terms are the worst case: every addition to a running sum rounds the same way."""
    tenths = Vi(torch.full((2, 50_000), 0.1)) * Vj(torch.ones(2, 1))
    found = tenths.sum(-1).concat(tenths.vecmatmult(torch.ones(100_000))).dense()
    assert_close(found, torch.full((2, 2, 3), 5000.0), rtol=1e-5, atol=0)


@pytest.mark.parametrize("count", [1, 3])
def test_the_gradient_of_a_wide_selection_is_linear_in_the_width(spy, count):
    x, y = (torch.randn(points, 500, dtype=torch.float64, requires_grad=True) for points in (6, 9))
    found = (Vi(x) * Vj(y)).Kmin(count, dim=1)
    expected = (x[:, None] * y).topk(count, 1, largest=False).values
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(result.sin().sum(), (x, y)) for result in (found, expected)))
    assert max(spy.allocated) < x.nbytes * 500 / 4  # A copy of the winners for each channel is 500 times x.
