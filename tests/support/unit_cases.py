"""Formulas with inputs of any magnitude, and the check that they are accurate wherever dense torch is."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from portalazy.torch import LazyTensor

SHAPES = {"x": "i3", "y": "j3", "p": "i1", "q": "j1", "s": "1", "t": "1", "w": "3"}  # `a` and `c` are Python numbers.


class Law(NamedTuple):
    """A formula and its units.

    `units(u, v, w)` turns three free exponents of 2 into one for each input, keeping it in range.
    """

    formula: Callable
    units: Callable
    reduction: str = "sum"


def squared(x, y):
    squares = (x - y) ** 2
    return squares.sum(-1) if isinstance(squares, LazyTensor) else squares.sum(-1, keepdim=True)


def _lengths(u, **others):
    return {"x": u / 2, "y": u / 2, **others}


LAWS = {
    "arrays": Law(lambda p, q, s, t: p * q * s / t, lambda u, v, w: {"p": u / 2, "q": u / 2, "s": v, "t": w}),
    "numbers": Law(lambda p, q, a, c: -(p * q) * a / c, lambda u, v, w: {"p": u / 2, "q": u / 2, "a": v, "c": w}),
    "mixed": Law(lambda p, q, a, s: (p + q) * a / s**2 * 3, lambda u, v, w: {"p": u, "q": u, "a": v, "s": w / 2}),
    "gauss": Law(lambda x, y, a, q: (-squared(x, y) / a).exp() * q, lambda u, v, w: _lengths(u, a=u, q=v)),
    "narrow": Law(
        lambda x, y, s, q, p: (-squared(x, y) / s).exp() * q * p, lambda u, v, w: _lengths(u, s=u - 6, q=v, p=w)
    ),
    "lengths": Law(lambda x, y, w: (-squared((x - y) / w, 0)).exp(), lambda u, v, w: {"x": u, "y": u, "w": u}),
    "laplace": Law(lambda x, y, a, q: (-squared(x, y).sqrt() / a).exp() * q, lambda u, v, w: _lengths(u, a=u / 2, q=v)),
    "coulomb": Law(
        lambda x, y, p, q, a: p * q * a / squared(x, y).sqrt(), lambda u, v, w: _lengths(u, p=v / 2, q=v / 2, a=w)
    ),
    "inverse": Law(lambda x, y, q: squared(x, y).rsqrt() * q, lambda u, v, w: _lengths(u, q=v)),
    "cauchy": Law(lambda x, y, a, q: 1 / (a + squared(x, y)) * q, lambda u, v, w: _lengths(u, a=0, q=v)),
    "spline": Law(lambda x, y, q: squared(x, y) * squared(x, y).log() * q, lambda u, v, w: _lengths(u, q=v)),
    "ratio": Law(lambda p, q, s: s / (p + q) + q / p, lambda u, v, w: {"p": u, "q": v, "s": w}),
    "softmin": Law(lambda x, y, s, q: q - squared(x, y) / s, lambda u, v, w: _lengths(u, s=u, q=0), "logsumexp"),
}


def inputs(random, law, rows, columns):
    """Random inputs, all positive so that nothing cancels.

    A third of the exponents are near the ends of float32's range.
    """
    info = np.finfo(np.float32)
    low, high = info.minexp - 12, info.maxexp - 2
    spans = [(low, high), (low, high), (-30, 30), (-3, 3), (low, low + 16), (high - 6, high)]
    exponents = law.units(*(random.uniform(*spans[random.integers(len(spans))]) for _ in range(3)))
    shapes = {"i": (rows, 1), "j": (1, columns), "1": (1, 1), "3": (1, 1)}
    found = {}
    for name, exponent in exponents.items():
        if name in SHAPES:
            values = random.uniform(0.25, 2, (*shapes[SHAPES[name][0]], int(SHAPES[name][-1]))) * 2.0**exponent
            found[name] = torch.from_numpy(values.astype(np.float32))
        else:
            found[name] = float(np.float32(2.0**exponent))
    return found


def _outcomes(law, values, is_lazy, seed):
    """The result, and unless `seed` is 0 the gradients of `seed` times its sum."""
    values = {name: value.clone() if torch.is_tensor(value) else value for name, value in values.items()}
    leaves = [value.requires_grad_(bool(seed)) for value in values.values() if torch.is_tensor(value)]
    if is_lazy:
        values = {name: _lazy(name, value) if torch.is_tensor(value) else value for name, value in values.items()}
    result = getattr(law.formula(**values), law.reduction)(1)
    return [result.detach(), *(torch.autograd.grad(result.sum() * seed, leaves) if seed else ())]


def _lazy(name, value):
    return LazyTensor(value if len(SHAPES[name]) == 2 else value.view(-1))


def _error(found, exact):
    size = exact.abs().max()
    return float(((found.double() - exact) / size).norm() / (exact / size).norm())


def misses(law, values, with_gradients=True):
    """How many results dense torch has right in float32, and a line for each of those that we have wrong.

    A derivative's constants, such as the 2 of a square, come in another order than torch's. So a gradient counts if
    dense torch can also compute four times as much.
    """
    wide = {name: value.double() if torch.is_tensor(value) else value for name, value in values.items()}
    ways = ((values, True, 1), (values, False, 1), (values, False, 4), (wide, False, 1))
    outcomes = (_outcomes(law, given, is_lazy, seed * with_gradients) for given, is_lazy, seed in ways)
    compared, lines = 0, []
    for number, (ours, dense, larger, exact) in enumerate(zip(*outcomes, strict=True)):
        if _error(dense, exact) < 1e-6 and larger.isfinite().all():
            compared += 1
            if not (error := _error(ours, exact)) < 1e-5:
                sizes = {name: f"{float(torch.as_tensor(value).max()):.1e}" for name, value in values.items()}
                lines.append(f"result {number} is off by {error:.1e} at {sizes}")
    return compared, lines


def assert_accurate(name, draws, size=(5, 7), with_gradients=True, seed=0):
    law, random = LAWS[name], np.random.default_rng(seed)
    found = [misses(law, inputs(random, law, *size), with_gradients) for _ in range(draws)]
    assert not (lines := [line for _, lines in found for line in lines]), "\n".join(lines)
    assert sum(compared for compared, _ in found) >= draws / 3
