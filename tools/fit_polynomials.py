"""Fits the polynomials of the kernels' math library, and rewrites the files of constants in templates/math/.

Run it as `python tools/fit_polynomials.py`, or name one file: `constants` or `special_constants`. It needs mpmath, and
prints each fit's error before rounding.
"""

import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np

Real = Any  # mpmath has no annotations.
GRID_POINTS = 800
EXCHANGES = 12


@dataclass(frozen=True)
class Fit:
    """A polynomial that approximates `target` from `low` to `high`, with the least largest weighted error."""

    name: str
    meaning: str
    target: Callable[[Real], Real]
    weight: Callable[[Real], Real]  # Turns an error in the polynomial into a relative error in the final result.
    low: float
    high: tuple[float, ...]  # For float32, then for float64 if that has the polynomial too; likewise the terms.
    terms: tuple[int, ...]
    is_scaled: bool = False  # Whether its function takes a factor too.


def odd_tail(function: Callable[[Real], Real]) -> tuple[Callable[[Real], Real], Callable[[Real], Real]]:
    """The target and the weight for P in function(r) = r + r^3 P(r^2)."""
    return (
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
    )


FITS = (
    Fit("exp2", "(2^x - 1) / x", lambda x: (2**x - 1) / x, lambda x: x / 2**x, 0, (1, 1), (5, 11), is_scaled=True),
    Fit("expm1", "(e^x - 1 - x) / x^2", lambda x: (mp.expm1(x) - x) / x**2, abs, -0.347, (0.347, 0.347), (5, 11)),
    Fit(
        "log",
        "2 (atanh(r) - r) / r^3 at x = r^2",
        *odd_tail(lambda r: 2 * mp.atanh(r) - r),
        0,
        (0.0295, 0.0295),
        (3, 7),
    ),
    Fit("log1p", "log(1 + x) / x", lambda x: mp.log1p(x) / x, lambda x: x / mp.log1p(x), -0.25, (0.5,), (8,)),
    Fit("sin", "(sin(r) - r) / r^3 at x = r^2", *odd_tail(mp.sin), 0, (0.62, 0.62), (3, 6)),
    Fit("cos", "(cos(r) - 1) / r^2 at x = r^2", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, abs, 0, (0.62, 0.62), (4, 7)),
    Fit("asin", "(asin(r) - r) / r^3 at x = r^2", *odd_tail(mp.asin), 0, (0.25, 0.25), (5, 12)),
    Fit("atan", "(atan(r) - r) / r^3 at x = r^2", *odd_tail(mp.atan), 0, (1, 1), (8, 20)),
    Fit("erf", "erf(r) / r - 1 at x = r^2", lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, mp.sign, 0, (1, 1), (7, 12)),
    Fit("erfc", "log2(erfc(1 + x))", lambda x: mp.log(mp.erfc(1 + x), 2), lambda x: mp.erfc(1 + x), 0, (3, 5), (7, 17)),
)


def relative(
    name: str, meaning: str, target: Callable[[Real], Real], low: float, high: float, terms: tuple[int, int]
) -> Fit:
    """A fit with the least relative error, over one range for both types."""
    known = cache(target)
    return Fit(name, meaning, known, lambda x: 1 / known(x), low, (high, high), terms)


def absolute(
    name: str, meaning: str, target: Callable[[Real], Real], low: float, high: float, terms: tuple[int, int]
) -> Fit:
    """A fit with the least absolute error, for a target that is added to larger terms or has a zero."""
    return Fit(name, meaning, cache(target), lambda x: 1, low, (high, high), terms)


def of_root(function: Callable[[Real], Real]) -> Callable[[Real], Real]:
    """A function of r, as one of x = r^2."""
    return lambda x: function(mp.sqrt(x))


def erfcx_slope(x: Real) -> Real:
    r = 3 * (1 + x) / (1 - x)
    return (mp.exp(-r * r) / mp.erfc(r) - 1) / r


def stirling_rest(x: Real) -> Real:
    r = 1 / mp.sqrt(x)
    return r * (mp.loggamma(r) - (r - 0.5) * mp.log(r) + r - mp.log(2 * mp.pi) / 2)


def digamma_rest(x: Real) -> Real:
    r = 1 / mp.sqrt(x)
    return r * r * (mp.log(r) - 1 / (2 * r) - mp.digamma(r))


@cache
def digamma_root() -> Real:
    return mp.findroot(mp.digamma, 1.46)


def far_i(order: int, x: Real) -> Real:
    r = 16 / (x + 1)
    return mp.sqrt(r) * mp.exp(-r) * mp.besseli(order, r)


def far_k(order: int, x: Real) -> Real:
    r = (2 / (x + 1)) ** 2
    return mp.sqrt(r) * mp.exp(r) * mp.besselk(order, r)


@cache
def far_hankel(order: int, x: Real) -> Real:
    """sqrt(r) (J + i Y) / exp(i r), which does not oscillate."""
    r = 4 / (x + 1)
    return mp.sqrt(r) * mp.hankel1(order, r) * mp.expj(-r)


def bessel_fits(n: int) -> list[Fit]:
    """The regular parts near 0, and the slowly varying factors far from it, of the Bessel functions of order 0 or 1."""
    i, j, k, y = (partial(function, n) for function in (mp.besseli, mp.besselj, mp.besselk, mp.bessely))
    near_i = of_root(lambda r: (i(r) / r**n - 0.5**n) / r**2)
    near_j = of_root(lambda r: (j(r) / r**n - 0.5**n) / r**2)
    near_k = of_root(lambda r: (k(r) + (-1) ** n * mp.log(r) * i(r) - n / r) / r**n)
    near_y = of_root(lambda r: (y(r) - 2 / mp.pi * (mp.log(r) * j(r) - n / r)) / r**n)
    pole, over_r, first, at = " - 1/r" * n, " / r" * n, ("1", "1/2")[n], " at x = r^2"
    hankel = f"part of sqrt(r) (J{n}(r) + i Y{n}(r)) / e^(i r) at x = 4/r - 1"
    return [
        relative(f"near_i{n}", f"(I{n}(r){over_r} - {first}) / r^2{at}", near_i, 0, 64, (9, 15)),
        relative(f"near_j{n}", f"(J{n}(r){over_r} - {first}) / r^2{at}", near_j, 0, 4, (5, 9)),
        absolute(f"near_k{n}", f"(K{n}(r) {'+-'[n]} log(r) I{n}(r){pole}){over_r}{at}", near_k, 0, 1, (5, 8)),
        absolute(f"near_y{n}", f"(Y{n}(r) - 2/pi (log(r) J{n}(r){pole})){over_r}{at}", near_y, 0, 4, (6, 10)),
        relative(f"far_i{n}", f"sqrt(r) I{n}(r) / e^r at x = 16/r - 1", partial(far_i, n), -1, 1, (6, 23)),
        relative(f"far_k{n}", f"sqrt(r) K{n}(r) e^r at x = 2/sqrt(r) - 1", partial(far_k, n), -1, 1, (10, 26)),
        absolute(f"real_h{n}", f"The real {hankel}", lambda x: far_hankel(n, x).real, -1, 1, (9, 27)),
        absolute(f"imag_h{n}", f"The imaginary {hankel}", lambda x: far_hankel(n, x).imag, -1, 1, (9, 27)),
    ]


SPECIAL_FITS = (
    relative("erfcx", "(1 / erfcx(r) - 1) / r at x = (r - 3) / (r + 3)", erfcx_slope, -1, 1, (12, 27)),
    relative("lgamma", "lgamma(2 + x) / x", lambda x: mp.loggamma(2 + x) / x, -0.5, 0.5, (9, 18)),
    absolute("stirling", "r times the error of Stirling's formula, at x = 1 / r^2", stirling_rest, 0, 1 / 64, (2, 5)),
    relative(
        "digamma",
        "digamma(r) / (r - its root) at x = r - 3/2",
        lambda x: mp.digamma(x + 1.5) / (x + 1.5 - digamma_root()),
        -0.5,
        0.5,
        (11, 22),
    ),
    absolute("far_digamma", "r^2 (log(r) - 1 / (2 r) - digamma(r)) at x = 1 / r^2", digamma_rest, 0, 1 / 64, (2, 6)),
    *bessel_fits(0),
    *bessel_fits(1),
)
FILES = {"constants": FITS, "special_constants": SPECIAL_FITS}


def minimax(fit: Fit, high: float, terms: int) -> tuple[list[Real], Real]:
    """Remez's exchange on a Chebyshev grid. Returns the coefficients, highest power first, and the largest error."""
    grid = [fit.low + (high - fit.low) * mp.sinpi((n + 0.5) / mp.mpf(2 * GRID_POINTS)) ** 2 for n in range(GRID_POINTS)]
    targets, weights = [fit.target(x) for x in grid], [fit.weight(x) for x in grid]
    peaks = [(4 * n + 1) * GRID_POINTS // (4 * terms + 4) for n in range(terms + 1)]
    for _ in range(EXCHANGES):
        rows = [[grid[n] ** p for p in range(terms)] + [(-1) ** k / weights[n]] for k, n in enumerate(peaks)]
        coefficients = list(mp.lu_solve(rows, [targets[n] for n in peaks]))[:terms][::-1]
        errors = [(mp.polyval(coefficients, x) - y) * w for x, y, w in zip(grid, targets, weights, strict=True)]
        peaks = alternating_peaks(errors, terms + 1)
    return coefficients, max(map(abs, errors))


def alternating_peaks(errors: Sequence[Real], count: int) -> list[int]:
    """The positions of `count` largest errors of alternating sign, which are the next points of Remez's algorithm."""
    runs = groupby(range(len(errors)), key=lambda n: errors[n] > 0)
    peaks = [max(run, key=lambda n: abs(errors[n])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def wrapped(text: str) -> str:
    return textwrap.fill(text, 116, initial_indent="    ", subsequent_indent="     ", break_on_hyphens=False)


def series(fit: Fit) -> str:
    """The Mako definition that holds a fit's coefficients."""
    lines = []
    for real, high, terms in zip((np.float32, np.float64), fit.high, fit.terms, strict=False):
        coefficients, error = minimax(fit, high, terms)
        print(f"{fit.name:13} {real.__name__} {terms:2} terms, error {float(error):.1e}")
        lines.append(wrapped(f"({', '.join(str(real(float(c))) for c in coefficients)}),"))
    lines += ["    is_scaled=True,"] * fit.is_scaled
    return f'<%def name="{fit.name}_series()">${{series(\n    "{fit.name}", "{fit.meaning}",\n' + (
        "\n".join(lines) + "\n)}</%def>\n"
    )


def main() -> None:
    mp.mp.dps = 60
    header = "## Written by tools/fit_polynomials.py. Coefficients for float32, then float64, highest power first.\n"
    for name in sys.argv[1:] or FILES:
        text = "\n".join([header, *map(series, FILES[name])])
        (Path(__file__).parents[1] / "templates" / "math" / f"{name}.mako").write_text(text)


if __name__ == "__main__":
    main()
