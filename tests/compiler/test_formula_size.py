"""Long formulas: their values, the work that they take, and the limits."""

import re
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import portalazy
from portalazy._compiler.codegen.passes import inlining, outlining
from portalazy._compiler.ir import graph, size_limits
from portalazy._compiler.planning.dialect import CUDA
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy.backends.cuda import H100, nvrtc
from portalazy.torch import Genred, Pm, Vi, Vj


def sines(k, y, steps):
    for _ in range(steps):
        k = k.sin()
    return k


def integrator(k, y, steps):
    """Two chains that feed each other, each with numbers of its own."""
    position, speed = k, k * y
    for _ in range(steps):
        position, speed = position + 0.002 * speed, speed - 0.003 * position
    return position


def rescaled(k, y, steps):
    for _ in range(steps):
        factor = (k * y).sum(-1).tanh()
        k = k + y * (factor[..., None] if isinstance(k, torch.Tensor) else factor) / 100
    return k


def assert_like_torch(chain, steps, width):
    x, y = (torch.rand(points, width, dtype=torch.float64, requires_grad=True) for points in (11, 7))
    found, expected = chain(Vi(x) - Vj(y), Vj(y), steps).sum(dim=1), chain(x[:, None] - y, y, steps).sum(1)
    assert_close(found, expected, rtol=1e-11, atol=1e-11)
    assert_close(*(torch.autograd.grad(each.sum(), (x, y)) for each in (found, expected)), rtol=1e-10, atol=1e-10)


def function_lengths(source):
    return [body.count("\n") for body in re.findall(r"^\{\n.*?^\}", source, re.M | re.S)]


@pytest.mark.parametrize(("chain", "steps", "width"), [(sines, 1100, 1), (rescaled, 50, 20)])
def test_a_long_chain_compiles_as_short_functions(spy, chain, steps, width):
    """The C compiler's time is quadratic in the length of a function, with all that is inlined into it."""
    assert_like_torch(chain, steps, width)
    gradient = spy.sources[-1].text
    kernel, *others = sorted(function_lengths(gradient), reverse=True)
    assert max(others) <= 256
    assert kernel < sum(others) / 3
    assert chain is not sines or not re.search(r"^INLINE \w+ (sin|cos)_double", gradient, re.M)


@pytest.fixture
def small_outlined_functions(monkeypatch):
    monkeypatch.setattr(inlining, "_MOST_INLINED_CALLS", 0)
    for name, value in {"_MOST_VALUES": 0, "_LONGEST_RUN": 12, "_SHORTEST_RUN": 1}.items():
        monkeypatch.setattr(outlining, name, value)


def test_chains_that_feed_each_other(small_outlined_functions, spy):
    assert_like_torch(integrator, 20, 1)


@pytest.fixture
def opencl(missing):
    names = [name for name in portalazy.devices() if name.startswith("opencl")]
    return backend(names[0]) if names else missing("no OpenCL device")


def test_a_chain_too_short_to_be_outlined_does_not_overflow_the_drivers_stack(opencl):
    x = torch.rand(3, 1, dtype=torch.float64)
    with portalazy.use(opencl):
        assert_close(sines(Vi(x), None, 2800).sum(dim=1), sines(x, None, 2800))


def test_an_outlined_kernel_runs_in_work_groups(small_outlined_functions, opencl):
    plan = PlanOverrides(lanes=1, unroll=2, group_size=4, stage=True, unroll_width=2, private_bytes=64)
    with portalazy.use(opencl.variant(overrides=plan)):
        assert_like_torch(rescaled, 2, 3)


def test_a_kernel_is_outlined_after_register_promotion(small_outlined_functions, opencl):
    gpu = opencl.variant(limits=replace(opencl.limits, is_gpu=True, simd_bytes=0))
    x, y = Vi(torch.ones(2, 20)), Vj(torch.ones(2, 20))
    with portalazy.use(gpu):
        explained = rescaled(x - y, y, 1).explain()
        assert explained.plan.registers and "void outlined0(" in explained.source
        assert_like_torch(rescaled, 1, 20)


def test_an_outlined_kernel_compiles_for_cuda(small_outlined_functions, missing):
    gpu = backend("cpu").variant(limits=H100)
    gpu.dialect = CUDA
    with portalazy.use(gpu):
        source = rescaled(Vi(torch.ones(2, 20)), Vj(torch.ones(2, 20)), 3).explain().source
    assert "NOINLINE void outlined1(" in source
    try:
        nvrtc.version()
    except Exception as error:
        missing(f"no NVRTC: {error}")
    assert nvrtc.compile_source(source, 90).startswith(b"\x7fELF")


@pytest.mark.parametrize(("chain", "width"), [(integrator, 2), (rescaled, 21)])
def test_the_nodes_visited_are_linear_in_the_length(monkeypatch, chain, width):
    walk, visited = graph.walk, []
    monkeypatch.setattr(graph, "walk", lambda *given: visited.append(len(found := walk(*given))) or found)

    def visits(steps, dtype):
        visited.clear()
        x, y = Vi(torch.ones(2, width, dtype=dtype)), Vj(torch.ones(3, width, dtype=dtype))
        with portalazy.use("cpu"):
            chain(x - y, y, steps).grad(x, 1).explain()
        return sum(visited)

    assert visits(120, torch.float32) < 4.4 * visits(30, torch.float64)


def test_refusals(spy, monkeypatch):
    x = Vi(torch.ones(2, 16))
    for name in ("MOST_OPERATIONS", "MOST_DEPTH"):
        monkeypatch.setattr(size_limits, name, getattr(size_limits, name) // 100)
    with pytest.raises(ValueError, match="about 3,216 operations"):
        sines(x, None, 200).sum(dim=1)
    with pytest.raises(ValueError, match="nested at most 500 "):
        sines(x, None, 500)
    with pytest.raises(ValueError, match="at most 10,000 arrays and numbers"):
        Pm([0.5] * 10_001) * x.sum(-1)
    with pytest.raises(ValueError, match="2,500,000,000"):
        x[0].sumT(50_000).tensorprod(x[0].sumT(50_000))
    assert not spy.sources


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("x" + "+x" * 100_000, "at most 200,000 characters"),
        ("GradMatrix(Sin(z) * Sum(z), z)", "operations"),
        ("Laplacian(z, z)", "operations"),
        ("Divergence(Concat(Extract(z, 1, 999999), Elem(z, 0)), z)", "operations"),
        ("Zero(9999999999)", "entries"),
    ],
    ids=lambda text: text[:12],
)
def test_refusals_of_strings(text, problem):
    with pytest.raises(ValueError, match=f"At column .*{problem}"):
        Genred(text, ["x = Vi(1)", "z = Vj(1000000)"])


def test_nested_derivatives_are_refused_before_they_explode(monkeypatch):
    monkeypatch.setattr(size_limits, "MOST_OPERATIONS", 2000)
    with pytest.raises(ValueError, match=r"Grad: .* operations"):
        Genred("Grad(" * 60 + "Exp(Sin(x) * x)" + ", x, x)" * 60, ["x = Vi(1)"])


def test_no_text_of_the_user_reaches_a_kernel(spy):
    def source(a, b, padding):
        spy.sources.clear()
        with portalazy.use(spy.variant()):
            text = f"Exp({padding}{a} * {b}) + 0.5{'0' * len(padding)}"
            Genred(text, [f"{a} = Vi(1)", f"{b} = Vj(1)"])(torch.ones(2, 1), torch.ones(3, 1))
        return spy.sources[0].text

    assert source("x", "y", "") == source("float", "größe", "\n\t") == source("__kernel", "v0_0", " ")
