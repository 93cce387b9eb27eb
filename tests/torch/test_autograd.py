"""How lazy reductions sit in torch's autograd. The conformance suite checks the derivatives' values."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

from portalazy.torch import Pm, Vi, Vj

pytestmark = pytest.mark.torch_release


def points(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("reduction", ["sum", "logsumexp", "min"])
def test_third_derivatives(reduction):
    x, y, scale = points(4, 1), points(5, 1), points(1)
    found = getattr(((Vi(x) - Vj(y)) * Pm(scale)).sin(), reduction)(dim=1)
    expected = getattr(((x[:, None] - y) * scale).sin(), reduction.replace("min", "amin"))(1)
    for _ in range(3):
        found, expected = (
            torch.cat(
                [part.flatten() for part in torch.autograd.grad(out.sin().sum(), (x, y, scale), create_graph=True)]
            )
            for out in (found, expected)
        )
    assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("reduction", ["sum", "logsumexp", "min"])
def test_an_edit_before_backward_is_caught(reduction):
    x, y = points(4, 2), torch.randn(5, 2, dtype=torch.float64)
    edited = x * 1
    result = getattr(Vi(edited).sqdist(Vj(y)), reduction)(dim=1)
    edited += 1
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


@pytest.mark.parametrize("reduction", ["sum", "logsumexp", "min"])
def test_results_can_be_edited_in_place(reduction):
    x, y = points(4, 2), points(5, 2)
    lazy = getattr(Vi(x).sqdist(Vj(y)), reduction)
    (expected,) = torch.autograd.grad(2 * lazy(dim=1).sum(), x)
    assert_close(torch.autograd.grad(lazy(dim=1).mul_(2).sum(), x)[0], expected)


def test_a_lazy_tensor_follows_an_optimiser():
    x, y = points(4, 2), points(5, 2)
    lazy, optimiser = Vi(x).sqdist(Vj(y)), torch.optim.SGD([x], lr=0.01)
    for _ in range(3):
        optimiser.zero_grad()
        lazy.sum(dim=1).sum().backward()
        assert_close(x.grad, 2 * (x[:, None] - y).sum(1))
        optimiser.step()


def test_a_piecewise_constant_formula_has_zero_gradient():
    x = points(4, 2)
    assert_close(torch.autograd.grad(Vi(x).sign().sum(dim=0).sum(), x)[0], torch.zeros_like(x))


def test_backward_takes_one_kernel_or_two(spy):
    x, y, weights = points(4, 2), points(5, 2), [points(1) for _ in range(3)]
    result = (Vi(x).sqdist(Vj(y)) * weights[0] + weights[1]).sin() * weights[2]
    result.sum(dim=1).sum().backward()
    assert len(spy.sources) == 1 + 1
    Vi(points(4, 40)).sqdist(Vj(points(5, 40)) * weights[0]).sum(dim=1).sum().backward()
    assert len(spy.sources) == 2 + 1 + 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    x, y = points(4, 2), points(5, 2)
    with mode():
        result = Vi(x).sqdist(Vj(y)).min(dim=1)
    assert not result.requires_grad
    assert_close(result, ((x[:, None] - y) ** 2).sum(-1).amin(1, keepdim=True))


def test_no_cache_holds_an_input():
    x = points(4, 2)
    alive = weakref.ref(x)
    gc.disable()
    try:
        Vi(x).sqdist(Vj(x)).logsumexp(dim=1).sum().backward()
        del x
        assert alive() is None
    finally:
        gc.enable()
