"""Times calls that skip pairs, on `cpu`, and prints Markdown tables (Linux or macOS): python benchmarks/large.py"""

import argparse
import multiprocessing
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import picture
import torch
from contenders import Contender, keops_tensor, timed, warm
from large_rows import NEIGHBOURS, ROWS, Row, afresh, clouds, knn_large, sample
from races import PEER_TOLERANCE, TOLERANCE, errors_of, medians, on
from resources import peak_megabytes
from run import processor
from torch import Tensor

import portalazy
from portalazy.backends.cpu.threads import allowed_cores
from portalazy.torch import Vi, Vj

_ROUNDS = 5
_GROWTH = 10**5, 10**6, 10**7
_PICTURED = 1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000
_MOST_QUADRATIC_SECONDS = 1.0  # The picture gives no larger size to a method over all pairs that has taken this long.


def heading(*titles: str) -> str:
    return f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}"


def _checked(row: Row, name: str, contender: Contender, expected: Sequence[Tensor]) -> tuple[float, float]:
    """The time of one call, and its error. A wrong result ends the run."""
    time, results = timed(contender)
    error = max(errors_of(row.by_point(results), sample(row.points), expected))
    if error > (TOLERANCE if name.startswith("portalazy") else PEER_TOLERANCE):
        raise RuntimeError(f"{name} is off by {error:.1e} on {row.summary}, at {row.points:,} points.")
    return time, error


def _race(row: Row, contenders: dict[str, Contender]) -> tuple[dict[str, float], float]:
    """Each contender's time, and the error of the first."""
    expected = row.reference()
    first = {name: _checked(row, name, contender, expected) for name, contender in contenders.items()}
    times = medians(contenders, _ROUNDS, {name: time for name, (time, _) in first.items()})
    return times, next(iter(first.values()))[1]


def _rows(options: argparse.Namespace) -> Iterator[str]:
    titles = "Row", "Work", "Points", "portalazy, s", "Every pair, s", "Gain", "Best peer, s", "Peer / ours", "Error"
    yield heading(*titles)
    notes = []
    for name in options.rows:
        row = ROWS[name](options.points) if options.points else ROWS[name]()
        peers, error = _race(row, {"portalazy": warm(row.ours), **row.peers})
        ours, plain, best = peers.pop("portalazy"), row.every_pair_seconds(), min(peers.values(), default=0)
        ratios = f"{plain:.3g} | {plain / ours:.0f}x | " + (f"{best:.3g} | {best / ours:.1f}x" if peers else "- | -")
        yield f"| {name} | {row.summary} | {row.points:,} | {ours:.3g} | {ratios} | {error:.0e} |"
        notes += [f"- {name}: {'; '.join(f'{peer}: {time:.3g} s' for peer, time in peers.items())}"] * bool(peers)
    yield from ("", *notes)


def _grow(name: str, sizes: Sequence[int]) -> list[tuple[float, float]]:
    """In a new process: the seconds at each of these rising sizes, and the MB that each adds to the process's peak."""
    portalazy.use("cpu")
    ROWS[name](sizes[0] // 4).ours()  # For the compiler's own memory.
    idle, found, checks = peak_megabytes(), [], []
    for points in sizes:
        row = ROWS[name](points)
        time, results = timed(warm(row.ours) if points < sizes[-1] else row.ours)
        checks.append([result[sample(points)].clone() for result in results])
        del results
        if points < sizes[-1]:
            time = medians({name: row.ours}, _ROUNDS, {name: time})[name]
        found.append((time, peak_megabytes() - idle))
    for points, results in zip(sizes, checks, strict=True):  # Last, since the references take memory too.
        if (error := max(errors_of(results, slice(None), ROWS[name](points).reference()))) > TOLERANCE:
            raise RuntimeError(f"{name} is off by {error:.1e} at {points:,} points.")
    return found


def _growth(options: argparse.Namespace) -> Iterator[str]:
    sizes = [points * (options.points or _GROWTH[-1]) // _GROWTH[-1] for points in _GROWTH]
    yield heading("Row", "Points", "Seconds", "Over the size before", "Peak MB", "Bytes a point")
    for name in ("knn_large", "kde"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            found, before = worker.submit(_grow, name, sizes).result(), None
        for points, (time, added) in zip(sizes, found, strict=True):
            growth, before = f"{time / before:.1f}x" if before else "-", time
            yield f"| {name} | {points:,} | {time:.3g} | {growth} | {added:.0f} | {1e6 * added / points:.0f} |"


def _wide(x: Tensor, y: Tensor) -> Any:
    return (-Vi(x).sqdist(Vj(y)) / 2).exp(), "sum", {}


def _neighbours(x: Tensor, y: Tensor) -> Any:
    return Vi(x).sqdist(Vj(y)), "argKmin", {"K": NEIGHBOURS}


def _reduced(call: Callable[[], Any]) -> list[Tensor]:
    formula, reduction, keywords = call()
    return [getattr(formula, reduction)(dim=1, **keywords)]


def _decision(options: argparse.Namespace) -> Iterator[str]:
    yield heading("Work", "Points", "Default, ms", "`tolerance(0)`, ms", "Added", "What `explain` says of skipping")
    for title, make, points, width in (
        ("a Gaussian with s = 1", _wide, 3000, 3),
        ("the same", _wide, 10_000, 3),
        ("the same", _wide, 30_000, 3),
        ("the 10 nearest in 16-D", _neighbours, 20_000, 16),
        ("the 10 nearest in 128-D", _neighbours, 7000, 128),
    ):
        points = min(points, options.points or points)
        call = partial(make, torch.randn(points, width), torch.randn(points, width))
        run = partial(_reduced, call)
        default, plain = medians({"default": warm(partial(afresh, run)), "0": partial(on, "cpu", run)}, 15).values()
        formula, reduction, keywords = call()
        said = re.findall("skipping (.*)", repr(formula.explain(reduction, dim=1, **keywords)))[0]
        times = f"{1e3 * default:.3g} | {1e3 * plain:.3g} | {default / plain - 1:+.0%}"
        yield f"| {title} | {points:,} | {times} | {said} |"


def _by_keops(x: Tensor, y: Tensor) -> Sequence[Tensor]:
    lazy = keops_tensor()
    return lazy(x[:, None]).sqdist(lazy(y[None])).Kmin_argKmin(NEIGHBOURS, dim=1)


def _sizes(options: argparse.Namespace) -> Iterator[str]:
    ours, every_pair, tree, keops = labels = "portalazy", "portalazy, every pair", "k-d tree (pykdtree)", "PyKeOps"
    times: dict[str, dict[int, float]] = {label: {} for label in labels}
    _by_keops(*clouds(64, "cpu"))
    yield heading("Points", *(f"{label}, s" for label in labels))
    for points in (size for size in _PICTURED if size <= (options.points or size)):
        row = knn_large(points)
        quadratic = {every_pair: partial(on, "cpu", row.ours), keops: partial(_by_keops, *clouds(points, "cpu"))}
        contenders = {k: v for k, v in quadratic.items() if max(times[k].values(), default=0) < _MOST_QUADRATIC_SECONDS}
        ways = ["pykdtree"] * (points < 10**6) + ["pykdtree, clouds sorted"]  # From there on, sorting always wins.
        found = _race(row, {ours: warm(row.ours), **contenders, **{way: row.peers[way] for way in ways}})[0]
        found[tree] = min(found.pop(way) for way in ways)
        for label, time in found.items():
            times[label][points] = time
        yield f"| {points:,} | {' | '.join(f'{found[label]:.3g}' if label in found else '-' for label in labels)} |"
    title = f"The {NEIGHBOURS} nearest neighbours in 3-D, on {allowed_cores()} CPU cores"
    picture.draw_against_size(times, title, options.picture)


# Growth goes first, since a new process starts with its parent's peak of memory.
_TABLES = {"growth": _growth, "rows": _rows, "decision": _decision, "sizes": _sizes}


def print_tables(tables: Mapping[str, Callable[..., Iterator[str]]], options: argparse.Namespace) -> None:
    """Run the tables that the options name on `cpu`, and print each line as it comes."""
    portalazy.use("cpu")
    print(f"{processor()}, {allowed_cores()} cores.")
    for name in (name for name in tables if name in options.tables):
        print(f"\n{name}:\n")
        for line in tables[name](options):
            print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(_TABLES), default=list(_TABLES))
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS), help="for the table `rows`")
    parser.add_argument("--points", type=int, help="for a short run: the size of each row, and the largest of the rest")
    parser.add_argument("--picture", default="large.png", help="the file in which to draw the table `sizes`")
    print_tables(_TABLES, parser.parse_args())


if __name__ == "__main__":
    main()
