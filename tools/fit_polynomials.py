"""Fits the polynomials of the kernels' math library, and rewrites templates/math/constants.mako.

Run it as `python tools/fit_polynomials.py`. It needs mpmath, and prints each fit's error before rounding.
"""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
    text = "\n".join([header, *map(series, FITS)])
    (Path(__file__).parents[1] / "templates" / "math/constants.mako").write_text(text)


if __name__ == "__main__":
    main()
