"""One device against two, the cost of chunks, and a solver with and without `resident`.

python benchmarks/scaling.py --devices cuda:0,cuda:1
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

import portalazy
from portalazy._runtime.devices.discovery import backend
from portalazy.backends import device_copies
from portalazy.backends.interface import Backend
from portalazy.numpy import Vi, Vij, Vj

_RANDOM = np.random.default_rng(0)
_STEPS = 20


def _race(runs: Mapping[str, tuple[Any, Callable[[], Any]]], rounds: int) -> dict[str, float]:
    """Median seconds of each function on its devices. They take turns, and must agree."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    expected = None
    for _ in range(rounds + 2):
        for name, (choice, run) in runs.items():
            with portalazy.use(choice):
                start, found = time.perf_counter(), run()
                times[name].append(time.perf_counter() - start)
            expected = found if expected is None else expected
            if not np.linalg.norm(found - expected) <= 1e-4 * np.linalg.norm(expected):
                raise RuntimeError(f"The result of '{name}' differs.")
    return {name: statistics.median(each[2:]) for name, each in times.items()}  # The first ones compile and measure.


def _gauss(size: int) -> Callable[[], Any]:
    x, y, b = (_RANDOM.standard_normal((size, width), np.float32) for width in (3, 3, 1))
    return lambda: (-Vi(x).sqdist(Vj(y))).exp() @ b


def _print(title: str, times: Mapping[str, float], notes: Mapping[str, str]) -> None:
    for name, seconds in times.items():
        print(f"| {title} | {name} | {1e3 * seconds:.1f} ms | {notes.get(name, '')} |", flush=True)


def sharing(names: list[str], size: int, rounds: int) -> None:
    run, both = _gauss(size), " and ".join(names)
    times = _race({**{name: (name, run) for name in names}, both: (names, run)}, rounds)
    ideal = 1 / sum(1 / times[name] for name in names)
    _print(f"Gaussian product, {size}²", times, {both: f"{ideal / times[both]:.0%} of their summed speeds"})


def _with_own_memory(name: str, **limits: int) -> Backend:
    """An OpenCL device that shares the host's memory is made to copy, as a discrete GPU does."""
    device = backend(name).variant(replace(backend(name).limits, **limits))
    vars(device)["zero_copy"] = False
    return device


def out_of_core(name: str, size: int, rounds: int) -> None:
    side = size // 8
    matrix, b = _RANDOM.random((side, side), np.float32), _RANDOM.random((side, 1), np.float32)
    for title, run, largest in (
        (f"Gaussian product, {size}²", _gauss(size), 12 * size),
        (f"stored matrix, {side}²", lambda: (Vij(matrix) * Vj(b)).sum(dim=1), matrix.nbytes),
    ):
        runs = {f"{name}, whole": (_with_own_memory(name), run)}
        for part in (4, 16):
            runs[f"1/{part} of the largest array fits"] = (
                _with_own_memory(name, max_allocation=largest // part + 64),
                run,
            )
        times = _race(runs, rounds)
        _print(title, times, {key: f"{seconds / times[f'{name}, whole']:.2f}x" for key, seconds in times.items()})


def solver(name: str, size: int, rounds: int) -> None:
    side, device = size // 8, _with_own_memory(name)
    matrix = _RANDOM.random((side, side), np.float32)

    def power_iteration(keep: Callable[[Any], Any]) -> Any:
        stored, vector = Vij(keep(matrix)), np.ones((side, 1), np.float32)
        for _ in range(_STEPS):
            vector = (stored * Vj(vector)).sum(dim=1)
            vector /= np.linalg.norm(vector)
        return vector

    runs = {"plain": lambda: power_iteration(np.asarray), "resident": lambda: power_iteration(portalazy.resident)}
    notes = {key: f"{_bytes_copied(device, run) / 1e6:,.0f} MB copied to {name}" for key, run in runs.items()}
    _print(
        f"{_STEPS} power iterations, {side}²", _race({key: (device, run) for key, run in runs.items()}, rounds), notes
    )


def _bytes_copied(device: Backend, run: Callable[[], Any]) -> int:
    """The bytes that `run` copies to the device.

    They can be counted since a queue first asks for a resident copy of each.
    """
    sizes, kept = [], device_copies.kept

    def counted(array: Any, device: Backend, upload: Callable[[Any], Any]) -> Any:
        found = kept(array, device, lambda array: sizes.append(array.nbytes) or upload(array))
        sizes.append(0 if found else array.nbytes)
        return found

    with mock.patch.object(device_copies, "kept", counted), portalazy.use(device):
        run()
    return sum(sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", help="two or more, with commas; default: the last two. The last runs chunks")
    parser.add_argument("--size", type=int, default=40_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    names = options.devices.split(",") if options.devices else portalazy.devices()[-2:]
    if len(names) < 2 or names[-1] == "cpu":
        parser.error("this needs two devices, and the last must not be cpu: see `portalazy devices`")
    portalazy.tolerance(0)
    print("| Workload | Run | Time | |\n|---|---|---|---|")
    sharing(names, options.size, options.rounds)
    out_of_core(names[-1], options.size, options.rounds)
    solver(names[-1], options.size, options.rounds)


if __name__ == "__main__":
    main()
