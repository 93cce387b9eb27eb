"""Measures the errors of the special functions against mpmath, and prints the table of docs/accuracy.md.

Run it as `python -m tools.special_accuracy [--samples N] [DEVICE ...]`. It gives the worst error on those devices.
"""

import argparse
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np
from numpy.typing import NDArray

import portalazy
from portalazy._compiler.functions.special import polygamma, spherical_bessel_j0
from portalazy._frontend.tensor.elementwise import builder, configured
from portalazy.numpy import LazyTensor, Vi

Real = Any  # mpmath has no annotations.


class Function(NamedTuple):
    operation: Any  # A row of the table of operations, or a function of a node.
    exact: Callable[[Real], Real]
    # Samples lie between 0 and this, for float32 and float64, and on both sides of 0 unless `is_one_sided`.
    reach: tuple[float, float]
    is_one_sided: bool = False
    # Near a zero, errors count in units of the last place of this size, and not of the value itself.
    size: Callable[[float], float] = lambda x: 0


def _amplitude(x: float) -> float:
    return float(np.sqrt(2 / np.pi / abs(x))) if abs(x) > 0.5 else 0


def _one_if_negative(x: float) -> float:
    return x < 0


@cache
def _k(order: int, x: Real) -> Real:
    return mp.besselk(order, x)


def _bessel(n: int) -> dict[str, Function]:
    return {
        f"i{n}": Function(f"bessel_i{n}", partial(mp.besseli, n), (91, 713)),
        f"i{n}e": Function(f"bessel_i{n}e", lambda x: mp.besseli(n, x) * mp.exp(-abs(x)), (1e30, 1e30)),
        f"j{n}": Function(f"bessel_j{n}", partial(mp.besselj, n), (1e30, 1e30), size=_amplitude),
        f"y{n}": Function(f"bessel_y{n}", partial(mp.bessely, n), (1e6, 1e12), True, _amplitude),
        f"k{n}": Function(f"bessel_k{n}", partial(_k, n), (84, 700), True),
        f"k{n}e": Function(f"bessel_k{n}e", lambda x: _k(n, x) * mp.exp(x), (84, 700), True),
    }


def _polygamma(order: int) -> Function:
    def exact(x: Real) -> Real:
        if x > 0:
            return mp.psi(order, x)
        return (-1) ** order * mp.psi(order, 1 - x) - mp.pi * mp.diff(
            lambda t: mp.cot(mp.pi * t), x, order, h=x * 1e-30
        )

    return Function(configured(polygamma, order), exact, (1e4, 1e9), size=lambda x: 16 * (x < 0))


FUNCTIONS = {
    "erfc": Function("erfc", mp.erfc, (9, 26.5)),
    "erfcx": Function("erfcx", lambda x: mp.erfc(x) * mp.exp(x * x), (9, 26.5)),
    "ndtr": Function("ndtr", mp.ncdf, (12.8, 37.4)),
    "log_ndtr": Function("log_ndtr", lambda x: mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x)), (12.8, 37.4)),
    "lgamma": Function("lgamma", lambda x: mp.loggamma(x).real, (1e4, 1e9), size=_one_if_negative),
    "digamma": Function("digamma", mp.digamma, (1e4, 1e9), size=_one_if_negative),
    **{f"polygamma({order})": _polygamma(order) for order in (1, 2)},
    **_bessel(0),
    **_bessel(1),
    "spherical_bessel_j0": Function(spherical_bessel_j0, mp.sinc, (1e30, 1e30)),
}


def _samples(function: Function, dtype: str, count: int) -> NDArray[Any]:
    """Half are below 10, where the methods change. The others are spread evenly, or evenly in their logarithm."""
    random, reach, part = np.random.default_rng(0), function.reach[dtype == "float64"], count // 4
    even = [random.uniform(0, min(reach, end), part) for end in (3, 10, 100)]
    sizes = np.concatenate([*even, np.exp(random.uniform(np.log(1e-8), np.log(reach), part))])
    x = (sizes if function.is_one_sided else sizes * random.choice([-1, 1], len(sizes))).astype(dtype)
    return np.where((x < 0) & (x == np.rint(x)), -x, x)  # No poles.


@cache
def _references(dtype: str, count: int) -> list[tuple[NDArray[Any], list[Real]]]:
    with mp.workprec(80):
        samples = [_samples(function, dtype, count) for function in FUNCTIONS.values()]
        return [
            (x, [f.exact(mp.mpf(float(each))) for each in x]) for f, x in zip(FUNCTIONS.values(), samples, strict=True)
        ]


def largest_errors(dtype: str, count: int) -> dict[str, float]:
    """Each function's largest error in ulp on the current device. They all run in one kernel."""
    references, digits = _references(dtype, count), np.finfo(dtype).nmant + 1
    x_i = Vi(np.stack([x for x, _ in references], 1))
    values = LazyTensor.cat([x_i[k]._map(builder(f.operation)) for k, f in enumerate(FUNCTIONS.values())]).sum(dim=1)
    errors = {}
    for (name, function), (x, exact), found in zip(FUNCTIONS.items(), references, values.T, strict=True):
        sizes = [max(abs(float(y)), function.size(float(each))) for each, y in zip(x, exact, strict=True)]
        differences = [abs(float(y - float(each))) for each, y in zip(found, exact, strict=True)]
        errors[name] = float(np.max(np.ldexp(differences, digits - np.frexp(sizes)[1])))
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("devices", nargs="*", default=["cpu"])
    arguments = parser.parse_args()
    worst = {dtype: dict.fromkeys(FUNCTIONS, 0.0) for dtype in ("float32", "float64")}
    for device in arguments.devices:
        with portalazy.use(device):
            for dtype, errors in worst.items():
                for name, error in largest_errors(dtype, arguments.samples).items():
                    errors[name] = np.maximum(error, errors[name])
    for name in FUNCTIONS:
        print(f"| `{name}` | {worst['float32'][name]:.1f} | {worst['float64'][name]:.1f} |")


if __name__ == "__main__":
    main()
