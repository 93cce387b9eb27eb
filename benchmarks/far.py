"""Times sums under a tolerance, on `cpu`, and prints Markdown tables (Linux or macOS): python benchmarks/far.py"""

import argparse
import importlib.util
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product as every_combination
from itertools import takewhile
from typing import Any, NamedTuple

import far_libraries
import large_rows
import picture
import torch
from contenders import Contender, timed, warm
from far_rows import ROWS, FarRow, coulomb, error_of, fastest_fmm3d, gauss, inputs, product
from large import heading, print_tables
from races import errors_of, medians
from torch import Tensor

import portalazy
from portalazy.backends.cpu.threads import allowed_cores
from portalazy.torch import Vi, Vj

_ROUNDS = 3
_LONG_SECONDS = 0.5  # A call that takes longer is timed once.
# For each dtype: the points of the sweep, and its tolerances.
_SWEEPS = {torch.float32: (200_000, (1e-2, 1e-3, 1e-4, 1e-5)), torch.float64: (100_000, (1e-4, 1e-6, 1e-8, 1e-10))}
_SIZES = 10_000, 30_000, 100_000, 300_000, 1_000_000
_ASKED = 1e-3  # Where a table has one tolerance.

# What the tables `tolerances` and `sizes` have measured, for the picture: errors, seconds, and seconds by size.
_CURVES: list[dict[str, dict[float, float]]] = [defaultdict(dict) for _ in range(3)]


class _Measured(NamedTuple):
    row: FarRow
    expected: Sequence[Tensor]
    seconds: float
    error: float
    every_pair: float


def _timed_warm(contender: Contender) -> tuple[float, Sequence[Tensor]]:
    time, results = timed(warm(contender))
    return time if time > _LONG_SECONDS else medians({"": contender}, _ROUNDS, {"": time})[""], results


def _error_cell(error: float, tolerance: float) -> str:
    return f"{error:.1e}" if error <= tolerance else f"{error:.1e}: MISSED"


def _under(tolerance: float | None, contender: Contender) -> Sequence[Tensor]:
    with portalazy.tolerance(tolerance):
        return large_rows.afresh(contender)


def _capped(points: int, options: argparse.Namespace) -> int:
    return min(points, options.points or points)


@cache
def _measured(name: str, points: int) -> _Measured:
    far = ROWS[name](points)
    expected, (time, results) = far.row.reference(), _timed_warm(far.ours)
    return _Measured(far, expected, time, error_of(results, expected), _every_pair_seconds(far.row))


def _every_pair_seconds(row: large_rows.Row) -> float:
    """Scaled up from a fiftieth of the rows, or from 5,000 if that is more: fewer would leave the cores idle."""
    return row.every_pair_seconds(min(50, max(1, row.points // 5000)))


def _rows(options: argparse.Namespace) -> Iterator[str]:
    titles = "Row", "Work", "Points", "Tolerance", "Error", "portalazy, s", "Every pair, s", "Gain"
    yield heading(*titles, "fmm3dpy, s", "Peer / ours")
    notes = []
    for name in options.rows:
        far, expected, ours, error, plain = _measured(name, options.points or _SIZES[-1])
        peer = "- | -"
        if name == "coulomb_far" and importlib.util.find_spec("fmm3dpy"):
            time, its_error, precision = fastest_fmm3d(far.row.points, far.tolerance, expected)
            peer = f"{time:.3g} | {time / ours:.1f}x"
            notes.append(f"- {name}: fmm3dpy has `eps={precision:g}`, and an error of {its_error:.1e}.")
        accuracy = f"{far.tolerance:.0e} | {_error_cell(error, far.tolerance)}"
        times = f"{ours:.3g} | {plain:.3g} | {plain / ours:.0f}x | {peer}"
        yield f"| {name} | {far.row.summary} | {far.row.points:,} | {accuracy} | {times} |"
    yield from ("", *notes)


def _tolerances(options: argparse.Namespace) -> Iterator[str]:
    yield heading("`rsqrt(D) @ b`", "Points", "Tolerance", "Error", "portalazy, s", "Every pair, s", "Gain")
    for (dtype, (points, tolerances)), width in every_combination(_SWEEPS.items(), (2, 3)):
        label = f"{width}-D, {str(dtype).removeprefix('torch.')}"
        row = product(label, coulomb, *inputs(_capped(points, options), width, dtype))
        expected, plain = row.reference(), _every_pair_seconds(row)
        for tolerance in tolerances:
            time, results = _timed_warm(FarRow(row, tolerance).ours)
            error = error_of(results, expected)
            _CURVES[0][label][tolerance], _CURVES[1][label][tolerance] = error, time
            accuracy = f"{tolerance:.0e} | {_error_cell(error, tolerance)}"
            yield f"| {label} | {row.points:,} | {accuracy} | {time:.3g} | {plain:.3g} | {plain / time:.1f}x |"


def _sizes(options: argparse.Namespace) -> Iterator[str]:
    yield heading("Points in coulomb_far", "Error", "portalazy, s", "Microseconds a point", "Every pair, s", "Gain")
    for points in sorted({_capped(size, options) for size in _SIZES}):
        far, _, ours, error, plain = _measured("coulomb_far", points)
        _CURVES[2][f"3-D, to {far.tolerance:.0e}"][points], _CURVES[2]["every pair"][points] = ours, plain
        times = f"{ours:.3g} | {1e6 * ours / points:.1f} | {plain:.3g} | {plain / ours:.1f}x"
        yield f"| {points:,} | {_error_cell(error, far.tolerance)} | {times} |"


def _summed(kernel: Callable[[Any], Any], x: Tensor, y: Tensor, b: Tensor) -> Any:
    return kernel(Vi(x).sqdist(Vj(y))) * Vj(b)


def _exact(options: argparse.Namespace) -> Iterator[str]:
    """What it costs to ask for a tolerance that the call cannot use."""
    yield heading("Work", "Points", "Default, ms", f"`tolerance({_ASKED:g})`, ms", "Added", "What `explain` says")
    for title, kernel, points, width in (
        ("`cos(100 sqrt(D)) @ b`", lambda squares: (100 * squares.sqrt()).cos(), 50_000, 3),
        ("`sign(D - 4) @ b`", lambda squares: (squares - 4).sign(), 50_000, 3),
        ("`exp(-D / 2) @ b` in 8-D", gauss, 50_000, 8),
        *(("`rsqrt(D) @ b`", coulomb, points, 3) for points in (100, 1000, 5000)),
    ):
        formula = partial(_summed, kernel, *inputs(points := _capped(points, options), width))
        runs = {str(each): warm(partial(_under, each, lambda f=formula: [f().sum(dim=1)])) for each in (None, _ASKED)}
        default, asked = medians(runs, _ROUNDS if points > 10_000 else 5 * _ROUNDS).values()
        with portalazy.tolerance(_ASKED):
            lines = repr(formula().explain()).splitlines()[1:]
        said = "; ".join(takewhile(lambda line: not line.startswith(("skipping", "device")), lines)) or "-"
        times = f"{1e3 * default:.3g} | {1e3 * asked:.3g} | {asked / default - 1:+.0%}"
        yield f"| {title} | {points:,} | {times} | {' '.join(said.split())} |"


def _bounds(options: argparse.Namespace) -> Iterator[str]:
    """Narrow kernels, which skip pairs by default too."""
    yield heading("Row", "Work", "Points", "Tolerance", "Error", "portalazy, s", "By default, s", "Gain")
    for make in (large_rows.kde, large_rows.softmin):
        row, tolerances = make(_capped(300_000, options)), (1e-2, 1e-4)
        expected, runs = row.reference(), {str(each): partial(_under, each, row.ours) for each in (None, *tolerances)}
        errors = {name: max(errors_of(run(), large_rows.sample(row.points), expected)) for name, run in runs.items()}
        default, *times = medians(runs, _ROUNDS).values()
        for tolerance, time in zip(tolerances, times, strict=True):
            accuracy = f"{tolerance:.0e} | {_error_cell(errors[str(tolerance)], tolerance)}"
            gain = f"{time:.3g} | {default:.3g} | {default / time:.1f}x"
            yield f"| {make.__name__} | {row.summary} | {row.points:,} | {accuracy} | {gain} |"


def _libraries(options: argparse.Namespace) -> Iterator[str]:
    """The differences are from the run without a tolerance. A library's own sums of our results may cancel further."""
    asked = f"`PORTALAZY_TOLERANCE={_ASKED:g}`, s"
    yield heading("Work", "Points", "Default, s", asked, "Gain", "The result differs by", "Its gradient by")
    points = _capped(options.library_points, options)
    with far_libraries.process(None) as exactly, far_libraries.process(_ASKED) as approximately:
        for job in far_libraries.JOBS:
            (default, expected), (time, results) = exactly(job, points), approximately(job, points)
            errors = " | ".join(f"{error:.1e}" for error in errors_of(results, slice(None), expected))
            yield f"| {job} | {points:,} | {default:.3g} | {time:.3g} | {default / time:.1f}x | {errors} |"


_TABLES = {table.__name__[1:]: table for table in (_rows, _tolerances, _sizes, _exact, _bounds, _libraries)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(_TABLES), default=list(_TABLES))
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS), help="for the table `rows`")
    parser.add_argument("--points", type=int, help="for a short run: the size of each row, and the largest of the rest")
    parser.add_argument("--library-points", type=int, default=200_000, help="the size of the table `libraries`")
    parser.add_argument("--picture", default="far.png", help="the file in which to draw `tolerances` and `sizes`")
    options = parser.parse_args()
    print_tables(_TABLES, options)
    if all(_CURVES):
        title = f"Coulomb sums of normal charges, on {allowed_cores()} CPU cores"
        picture.draw_against_tolerance(*_CURVES, title, options.picture)


if __name__ == "__main__":
    main()
