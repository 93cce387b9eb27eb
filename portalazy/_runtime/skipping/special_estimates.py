"""Rough forms of the special functions that NumPy lacks, for sampled_values.py.

They come from the leading terms of each function at 0 and at infinity. That is enough to guess how many pairs matter,
and no result is computed from them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np


def _erfc(x: Any) -> Any:
    return np.vectorize(math.erfc, [x.dtype])(x)


def _erfcx(x: Any) -> Any:
    of_size = 2 / math.sqrt(math.pi) / (abs(x) + np.hypot(x, 2 / math.sqrt(math.pi)))
    return np.where(x < 0, 2 * np.exp(x * x) - of_size, of_size)


def _log_ndtr(x: Any) -> Any:
    log_tail = np.log(_erfcx(abs(x) * math.sqrt(0.5)) / 2) - x * x / 2
    return np.where(x < 0, log_tail, np.log1p(-np.exp(log_tail)))


def _lgamma(x: Any) -> Any:
    """Stirling's series one step further on, and the reflection formula below 0."""
    z = np.where(x < 0, 1 - x, x)
    value = (z + 0.5) * np.log1p(z) - (z + 1) + math.log(math.tau) / 2 + 1 / (12 * (z + 1)) - np.log(z)
    return np.where(x < 0, np.log(math.pi / abs(np.sin(math.pi * x))) - value, value)


def _digamma(x: Any) -> Any:
    z = np.where(x < 0, 1 - x, x)
    return np.log(z + 0.5) - 1 / z - np.where(x < 0, math.pi / np.tan(math.pi * x), 0)


def _scaled_i(order: Any, x: Any) -> Any:
    """Debye's expansion, kept finite at 0."""
    radius = np.hypot(order, x)
    ratio = np.where(radius == 0, 1, x / (order + radius))
    return np.exp(radius - abs(x)) * ratio**order / np.sqrt(np.hypot(math.tau * radius, 1))


def _i(order: Any, x: Any) -> Any:
    return _scaled_i(order, x) * np.exp(abs(x))


def _wave(order: Any, x: Any) -> Any:
    """What Bessel's J tends to. Y is the same wave, one order later."""
    return np.cos(abs(x) - math.pi / 2 * (order + 0.5)) / np.sqrt(math.pi / 2 * abs(x))


def _j(order: Any, x: Any) -> Any:
    near_zero = (x / 2) ** order * np.exp(-x * x / (4 * order + 4) - _lgamma(order + 1))
    return np.where(abs(x) < order + 1, near_zero, _wave(order, x) * np.sign(x) ** order)


def _scaled_k0(x: Any) -> Any:
    return np.log1p(np.sqrt(math.pi / 2 / x) + 1 / x)


def _scaled_k1(x: Any) -> Any:
    return np.hypot(np.sqrt(math.pi / 2 / x), 1 / x)


ESTIMATES: dict[str, Callable[..., Any]] = {
    "erf": lambda x: np.tanh(1.2 * x),
    "erfc": _erfc,
    "erfcx": _erfcx,
    "ndtr": lambda x: _erfc(x * -math.sqrt(0.5)) / 2,
    "log_ndtr": _log_ndtr,
    "lgamma": _lgamma,
    "digamma": _digamma,
    "zeta": lambda order, x: x**-order + (x + 0.5) ** (1 - order) / (order - 1),
    "bessel_iv": _i,
    "bessel_ive": _scaled_i,
    "bessel_jv": _j,
    **{f"bessel_i{order}": partial(_i, order) for order in (0, 1)},
    **{f"bessel_i{order}e": partial(_scaled_i, order) for order in (0, 1)},
    **{f"bessel_j{order}": partial(_j, order) for order in (0, 1)},
    "bessel_y0": lambda x: np.where(x < 0.5, 2 / math.pi * (np.log(x / 2) + np.euler_gamma), _wave(1, x)),
    "bessel_y1": lambda x: np.where(x < 1, -2 / math.pi / x, _wave(2, x)),
    "bessel_k0": lambda x: _scaled_k0(x) * np.exp(-x),
    "bessel_k1": lambda x: _scaled_k1(x) * np.exp(-x),
    "bessel_k0e": _scaled_k0,
    "bessel_k1e": _scaled_k1,
}
