"""B-splines and soft dynamic time warping, against their textbook recursions."""

from functools import cache

import pytest
import torch

from portalazy.torch import Pm, Vi, Vj


def rand(*shape):
    return torch.rand(*shape, dtype=torch.float64, requires_grad=True)


def dense_soft_dtw(x, y, gamma):
    xs, ys, table = x[..., None, :].unbind(-1), y.unbind(-1), {}
    for i, a in enumerate(xs):
        for j, b in enumerate(ys):
            ways = [table[cell] for cell in ((i - 1, j), (i, j - 1), (i - 1, j - 1)) if cell in table]
            table[i, j] = (a - b) ** 2 + (-gamma * (-torch.stack(ways) / gamma).logsumexp(0) if ways else 0)
    return table[len(xs) - 1, len(ys) - 1]


def derivatives(value, inputs, order):
    found = [value]
    for _ in range(order):
        value = torch.cat(
            [part.flatten() for part in torch.autograd.grad(value.sin().sum(), inputs, create_graph=True)]
        )
        found.append(value)
    return found


@pytest.mark.parametrize(("n", "m", "order"), [(1, 3, 1), (4, 1, 1), (7, 5, 2)])
def test_soft_dtw_and_its_derivatives(n, m, order):
    x, y, gamma = rand(2, 5, n), rand(6, m), rand(1)
    lazy = (-Vi(x).softdtw_sqdist(Vj(y), gamma + 0.1)).logsumexp(dim=2)[..., 0]
    dense = (-dense_soft_dtw(x, y, gamma + 0.1)).logsumexp(2) + 0 * gamma
    torch.testing.assert_close(*(derivatives(value, (x, y, gamma), order) for value in (lazy, dense)))


def test_soft_dtw_of_long_series_is_accurate_and_its_kernel_is_short():
    x, y = (torch.randn(3, 60) + 100).requires_grad_(), torch.randn(4, 50) + 100
    lazy = Vi(x).softdtw_sqdist(Vj(y), 0.5)
    values = lazy.sum(dim=1)[:, 0], dense_soft_dtw(x.double(), y.double(), 0.5).sum(1)
    for got, want in (values, [torch.autograd.grad(value.sum(), x)[0] for value in values]):
        assert (got - want).norm() < 1e-5 * want.norm()
    longer = Vi(torch.ones(3, 600)).softdtw_sqdist(Vj(torch.ones(4, 500)), 0.5)
    assert len(longer.explain().source) < 1.2 * len(lazy.explain().source)


@pytest.mark.parametrize(("count", "degree"), [(5, 0), (30, 3)])
def test_bspline_with_repeated_knots(count, degree):
    knots = torch.cat([torch.zeros(2), torch.linspace(0, 1, count - 4), torch.ones(2)]).double().requires_grad_()
    x = torch.cat([rand(20, 1) * 1.2 - 0.1, knots.detach()[:, None]])

    @cache
    def basis(i, k):
        if k == 0:
            return ((knots[i] <= x) & (x < knots[i + 1])).double() + 0 * x * knots[i]
        ends = (knots[i], knots[i + k], i), (knots[i + k + 1], knots[i + 1], i + 1)
        return sum(((x - a) / (b - a) * basis(first, k - 1) for a, b, first in ends if a != b), 0 * x)

    dense = torch.cat([basis(i, degree) for i in range(count - degree - 1)], 1)
    lazy = Pm(knots).bspline(Vi(x), degree).sum(dim=1)
    torch.testing.assert_close(*(derivatives(value, (x, knots), degree > 0) for value in (lazy, dense)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x.bspline(x, 1), "at a scalar"),
        (lambda x: x.bspline(0.5, 2), "from 0 to 1, not 2"),
        (lambda x: x.softdtw_sqdist(x, x), "scalar gamma"),
        (lambda x: x.softdtw_sqdist(x, 0), "gamma must be positive"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build(Vi(torch.ones(2, 3)))
