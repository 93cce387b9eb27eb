"""Looks for sudden slowdowns: varies one size at a time, against the best of torch.

python benchmarks/sweeps.py --help
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import races
import spellings
import torch
from spellings import Data
from workloads import Work, Workload, attention, points, product

_GRADIENTS = ("x", "y", "b")


def _case(name: object, rows: int, columns: int, *rest: object, **options: object) -> Workload:
    return Workload(str(name), "", (rows, columns), (rows, columns), Work(0), *rest, **options)


def _gauss(
    name: object, rows: int = 3000, columns: int = 3000, width: int = 3, outputs: int = 1, gradients: bool = False
) -> Workload:
    ours = product(lambda squares: (-squares / width).exp())
    peers = spellings.gauss(width, width, fuses=outputs == 1 and not gradients)
    return _case(
        name, rows, columns, partial(points, width, outputs), ours, peers, differentiated=_GRADIENTS * gradients
    )


def _batch(side: int) -> Workload:
    entries = 2**23 // side**2

    def make(rows: int, columns: int) -> Data:
        flat = points(3, 1, entries * rows, entries * columns)
        return {name: array.unflatten(0, (entries, -1)) for name, array in flat.items()}

    return replace(_gauss(f"{entries} of {side}²", side, side), make=make, row_inputs=("x", "y", "b"))


def _attention(width: int) -> Workload:
    make = partial(points, width, width)
    return _case(width, 2048, 2048, make, attention, spellings.ATTENTION, differentiated=_GRADIENTS)


def _nearest(count: int) -> Workload:
    def ours(lazy: type, data: Data) -> torch.Tensor:
        return lazy(data["x"][:, None]).sqdist(lazy(data["y"][None])).Kmin(count, dim=1)

    return _case(count, 1000, 20_000, partial(points, 3, 0), ours, spellings.nearest(count, 3, "values"))


SWEEPS: dict[str, tuple[str, Callable[[], Iterator[Workload]]]] = {
    "dimension": (
        "D of a Gaussian product",
        lambda: (_gauss(d, width=d) for d in (1, 3, 8, 12, 16, 17, 32, 128, 512, 4096)),
    ),
    "outputs": ("Columns of `B` in `K @ B`", lambda: (_gauss(e, outputs=e) for e in (1, 4, 8, 12, 16, 17, 64, 512))),
    "gradient": (
        "D, with three gradients",
        lambda: (_gauss(d, 2048, 2048, d, gradients=True) for d in (3, 8, 16, 64, 512)),
    ),
    "attention": ("D of attention, with three gradients", lambda: map(_attention, (8, 16, 64, 256))),
    "K": ("K of `Kmin`", lambda: map(_nearest, (1, 10, 16, 17, 100, 1000))),
    "batch": ("Batch", lambda: map(_batch, (7, 16, 40, 100, 1000))),
    "shape": (
        "M x N",
        lambda: (_gauss(f"{m} x {2**23 // m}", m, 2**23 // m) for m in (1, 8, 100, 2**16, 2**20, 2**23)),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", help=f"default: all of {', '.join(SWEEPS)}")
    parser.add_argument("--tensors", default="cuda" if torch.cuda.is_available() else "cpu", help="torch's device")
    parser.add_argument("--peers", nargs="+", choices=["torch", "compile"], default=["torch", "compile"])
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.sweeps) - set(SWEEPS):
        parser.error(f"no such sweep: {', '.join(sorted(unknown))}")
    torch.set_default_dtype(torch.float64 if options.float64 else torch.float32)
    device = races.default_devices(options.tensors)[0]
    print("| What varies | Value: ns per pair (best peer / ours) |\n|---|---|")
    for sweep in options.sweeps or SWEEPS:
        (title, cases), cells = SWEEPS[sweep], []
        for case in cases():
            result = races.run_race(
                races.of_workload(case, options.tensors, options.peers), {device: device}, options.rounds
            )
            if result.failures or not result.is_right:
                raise RuntimeError(f"{sweep} = {case.name} went wrong: {result.failures or result.errors}")
            ours = result.ours[device]
            cells.append(f"{case.name}: {1e9 * ours / result.pairs:.3g} ({min(result.peers.values()) / ours:.1f}x)")
        print(f"| {title}{', float64' * options.float64} | {'; '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
