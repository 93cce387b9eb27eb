"""Prints and draws the results that `run.py --save` has stored: python benchmarks/table.py results.json"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# A run is {"setup": ..., "rows": {name: row}}. A row is a `races.Result` as a dict, with "least" seconds beside it.
Run = dict[str, Any]
Row = dict[str, Any]


def _milliseconds(seconds: float | None) -> str:
    return f"{float(f'{1e3 * seconds:.3g}'):g}" if seconds else "-"


def _first_device(setup: dict[str, Any]) -> str:
    return next(iter(setup["devices"]))


def heading(setup: dict[str, Any]) -> Iterator[str]:
    yield f"Processor: {setup['processor']}. Tensors are on {setup['tensors']}, and times are in ms.\n"
    yield from (f"- `{name}`: {description}" for name, description in setup["devices"].items())
    yield f"- {', '.join(f'{package} {version}' for package, version in setup['versions'].items())}\n"
    devices = ["PoCL" if "Portable Computing" in text else f"`{name}`" for name, text in setup["devices"].items()]
    titles = ["Row", "Work", "Size", *devices, *setup["peers"].values(), f"Best peer / {devices[0]}", "Of the limit"]
    yield f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}"


def line(setup: dict[str, Any], name: str, row: Row) -> str:
    times, ours = row["ours"] | row["peers"], row["ours"].get(_first_device(setup))
    ratio = min(row["peers"].values()) / ours if ours and row["peers"] else None
    cells = [
        name if row["is_right"] else f"{name}: WRONG",
        row["summary"],
        row["size"],
        *(_milliseconds(times.get(who)) for who in (*setup["devices"], *setup["peers"])),
        "-" if ratio is None else f"{ratio:.1f}x" if ratio >= 0.1 else f"{ratio:.2f}x",
        f"{row['least'] / ours:.0%}" if ours and row["least"] else "-",
    ]
    return f"| {' | '.join(cells)} |"


def notes(run: Run) -> Iterator[str]:
    rows = run["rows"]
    errors = {
        name: max(max(row["errors"][device]) for device in row["ours"]) for name, row in rows.items() if row["ours"]
    }
    if errors:
        worst = max(errors, key=errors.__getitem__)
        yield f"\nOur relative error against float64 was at most {errors[worst]:.0e}, on {worst}."
    if rates := [2e-9 * row["rate"] for row in rows.values()]:
        yield f"The limit was {' to '.join(dict.fromkeys(f'{rate:.0f}' for rate in (min(rates), max(rates))))} GFLOP/s."
    yield "\nEach peer's fastest way:\n"
    for name, row in rows.items():
        yield f"- {name}: {'; '.join(f'{peer}: {label}' for peer, label in row['chosen'].items()) or 'no peer ran'}"
    for name, row in rows.items():
        yield from (f"\nOn {name}, {who} failed: {failure}" for who, failure in row["failures"].items())


def draw(run: Run, path: str) -> None:
    import picture

    first = _first_device(run["setup"])
    ratios = {
        name: {peer: seconds / row["ours"][first] for peer, seconds in row["peers"].items()}
        for name, row in run["rows"].items()
        if first in row["ours"]
    }
    title = run["setup"]["processor"] if first == "cpu" else run["setup"]["devices"][first]
    picture.draw(ratios, run["setup"]["peers"], title, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--picture", help="the file to draw in")
    options = parser.parse_args()
    run = json.loads(options.results.read_text())
    lines = (line(run["setup"], name, row) for name, row in run["rows"].items())
    print(*heading(run["setup"]), *lines, *notes(run), sep="\n")
    if options.picture:
        draw(run, options.picture)


if __name__ == "__main__":
    main()
