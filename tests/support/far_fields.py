"""Random kernels and clouds for far fields, and a device that takes one at any size and notes what it computed."""

from contextlib import contextmanager
from dataclasses import replace

import torch

import portalazy
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.far_field.method import FarField


def sqdist(x, y):
    return ((x - y) ** 2).sum(-1, keepdim=True)


def inverse(squares):
    """1 / r, and 0 at r = 0."""
    return torch.where(squares > 0, (squares + (squares == 0)).rsqrt(), 0)


def matern(x, y, s):
    r = (sqdist(x, y) / s).clamp(min=1e-20).sqrt()
    return (1 + r) * (-r).exp()


# Each takes lazy or dense points, and a scale. None is known to the library by name.
KERNELS = {
    "gauss": lambda x, y, s: (-sqdist(x, y) / s).exp(),
    "cauchy": lambda x, y, s: 1 / (1 + sqdist(x, y) / s),
    "coulomb": lambda x, y, s: s * inverse(sqdist(x, y)),
    "matern": matern,
    "logarithm": lambda x, y, s: (sqdist(x, y) + s / 1000).log(),
    "force": lambda x, y, s: (x - y) * (sqdist(x, y) + s / 1000) ** -1.5,
    "waves": lambda x, y, s: (sqdist(x, y) + s).sqrt().cos() * (x * y).sum(-1, keepdim=True).tanh(),
    "two scales": lambda x, y, s: (-sqdist(x, y) / 9).exp() + 30 * (-sqdist(x, y) * 3000 / s).exp(),
    "cut off": lambda x, y, s: (sqdist(x, y) < s) * (1 + sqdist(x, y)).rsqrt(),
    "shifted": lambda x, y, s: (sqdist(x - y, 0.7) + s / 1000).rsqrt(),
    "mirrored": lambda x, y, s: (
        (-sqdist(x, y) / 9).exp() + 5 * (-((x + y - 1) ** 2).sum(-1, keepdim=True) * 300 / s).exp()
    ),
    "ring": lambda x, y, s: 1 + 3 * (-(((sqdist(x, y).sqrt() - 0.9) * 300) ** 2) / s).exp(),
    "periodic": lambda x, y, s: 1 / (s / 100 + (((x - y) * 1.5).sin() ** 2).sum(-1, keepdim=True)),
}


def clusters(n, d):
    sizes = 10 ** (-3 * torch.rand(8, 1))
    chosen = torch.randint(8, (n,))
    return torch.randn(8, d)[chosen] + sizes[chosen] * torch.randn(n, d)


def lattice(n, d):
    """It has many equal coordinates, and some equal points."""
    side = round(n ** (1 / d))
    return torch.randint(side, (n, d)) / side


CLOUDS = {
    "uniform": lambda n, d: torch.rand(n, d),
    "normal": lambda n, d: torch.randn(n, d),
    "sphere": lambda n, d: torch.nn.functional.normalize(torch.randn(n, d), dim=1),
    "clusters": clusters,
    "outliers": lambda n, d: torch.randn(n, d) / (0.003 + torch.rand(n, 1)),
    "lattice": lattice,
    "plane": lambda n, d: torch.rand(n, d) * (torch.arange(d) != 1),
    "offset": lambda n, d: torch.rand(n, d) + 300,
}

WEIGHTS = {
    "signed": lambda n, e: torch.randn(n, e),
    "positive": lambda n, e: torch.rand(n, e),
    "heavy tails": lambda n, e: torch.randn(n, e) / torch.rand(n, 1) ** 2,
    "one": lambda n, e: torch.zeros(n, e).index_fill(0, torch.randint(n, (1,)), 1),
}


def error(found, expected):
    return float((found.detach().double() - expected.detach()).norm() / expected.detach().norm())


@contextmanager
def forced(tolerance, device=None, leaf=32):
    """A block in which every sum that can takes a far field. It gives a list of those that passed their checks.

    Each entry is the share of the pairs that was not computed point by point.
    """
    device, shares, checked = device or backend("cpu"), [], FarField._checked

    def noting(self, structure, *others):
        results, misses = checked(self, structure, *others)
        if (misses <= 1).all():
            rows, columns, (a, b, *_), is_computed, *_ = structure.division
            is_near = is_computed & (a >= rows.leaves) & (b >= columns.leaves)
            shares.append(1 - (is_near * rows.counts[a]) @ columns.counts[b] / rows.counts[1] / columns.counts[1])
        return results, misses

    FarField._checked = noting
    try:
        variant = device.variant(overrides=replace(device.overrides, far_field=True, leaf=leaf))
        with portalazy.use(variant), portalazy.tolerance(tolerance):
            yield shares
    finally:
        FarField._checked = checked
