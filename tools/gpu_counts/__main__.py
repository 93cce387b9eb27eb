"""Prints the instructions that a GPU would run for each pair of a benchmark row, and fails above the row's budget."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from tools.gpu_counts import rows, sectors, tiles
from tools.gpu_counts.counting import Count, count
from tools.gpu_counts.tracing import traced
from tools.ports import gpus

_AMD = {gpu.name: gpu for gpu in gpus.OPENCL if gpu.name.startswith("gfx")}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_counts", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: every row that has a budget")
    parser.add_argument("--amd", choices=(*_AMD, "none"), default="gfx90a", help="the AMD GPU to count beside sm_90")
    parser.add_argument("--loops", action="store_true", help="also print what each loop contributes")
    parser.add_argument("--sectors", action="store_true", help="instead, print the memory that lookups touch")
    parser.add_argument(
        "--tiles",
        nargs="*",
        choices=tiles.GPUS,
        metavar="GPU",
        help="instead, print what the kernels with tiles use on these GPUs (default: sm_80 sm_90)",
    )
    return parser


def _number(value: float) -> str:
    return f"{value:,.{2 if value < 100 else 0}f}"


def _line(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _print_loops(title: str, counted: Count) -> None:
    print(f"\n{title}: kernel, instructions a pair, instructions in the code, loop")
    for kernel, header, size, per_pair in counted.loops:
        print(f"{kernel:8}{per_pair:10.3f}{size:7}  {header}")


def _print_sectors(names: Sequence[str]) -> None:
    _line("Row", "Points", "Sectors for a warp's load", "Bytes a pair")
    print("|---" * 4 + "|")
    for name in names:
        for order, shortcuts in (("as given", False), ("by default", None)):
            for found in sectors.touched(traced(rows.work_of(name).run, gpus.NVIDIA, shortcuts=shortcuts)):
                _line(name, order, *map(_number, found))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    known = rows.names() if options.tiles is None else list(tiles.WORKLOADS)
    if unknown := [name for name in options.rows if name not in known]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(map(repr, known))}")
    if options.tiles is not None:
        tiles.print_table(options.rows or known, options.tiles or ["sm_80", "sm_90"])
        return 0
    if options.sectors:
        _print_sectors(options.rows or ["lookup"])
        return 0
    amd = _AMD.get(options.amd)
    if amd and (absent := {"rocm-device-libs", "libclang-common-14-dev"}.intersection(gpus.absent_packages())):
        print(f"AMD's counts need the Debian packages {', '.join(sorted(absent))}.", file=sys.stderr)
        amd = None

    _line("Row", "sm_90", "Budget", "In column loops", "Registers", "Waves", "Launches", "Host waits", options.amd)
    print("|---" * 9 + "|")
    counts, over = {}, []
    for name in options.rows or rows.BUDGETS:
        work, budget = rows.work_of(name), rows.BUDGETS.get(name)
        found = counts[f"{name} on sm_90"] = count(work, gpus.NVIDIA)
        if amd and work.mode != "tensor":
            counts[f"{name} on {amd.name}"] = count(work, amd)
        _line(
            name,
            _number(found.per_pair),
            f"{budget:,}" if budget else "",
            _number(found.in_column_loops) if work.mode == "off" else "",
            ", ".join(map(str, found.registers)),
            ", ".join(f"{waves:.2f}" for waves in found.waves),
            found.launches,
            found.waits,
            _number(counts[f"{name} on {amd.name}"].per_pair) if amd and work.mode != "tensor" else "",
        )
        if budget and found.per_pair > budget:
            over.append(f"{name} takes {_number(found.per_pair)} instructions a pair, and its budget is {budget:,}.")
    for title, found in counts.items() if options.loops else ():
        _print_loops(title, found)
    for message in over:
        print(message, file=sys.stderr)
    return 1 if over else 0


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Sparse")
    sys.exit(main())
