"""Compile times and peak memory on `cpu`, each in a new process (Linux or macOS): python benchmarks/resources.py"""

import os
import resource
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial

from contenders import lazily, seconds
from races import make_data, on
from workloads import WORKLOADS

_BY_NAME = {workload.name: workload for workload in WORKLOADS}
_BY_NAME["lookup_grad"] = replace(_BY_NAME["lookup"], differentiated=("A", "x", "y"))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def _measure_here(name: str, rows: int, columns: int) -> None:
    """Print the times of a first call and of the best one, and what the first adds to the peak memory."""
    workload, other = _BY_NAME[name], _BY_NAME["gauss_grad"]
    # Another formula first: loading the templates and starting autograd happen once per process.
    warm = replace(other, lazy=lambda lazy, data: (lazy(data["x"], 0) * lazy(data["y"], 1)).sum(-1).sin() @ data["b"])
    on("cpu", lazily(warm, make_data(warm, (8, 8), "cpu")))
    call = partial(on, "cpu", lazily(workload, make_data(workload, (rows, columns), "cpu")))
    before = peak_megabytes()
    first, added = seconds(call), peak_megabytes() - before
    print(first, min([first, *(seconds(call) for _ in range(min(20, int(3 / first))))]), added)


def _measure(name: str, size: tuple[int, ...], cache: str) -> list[float]:
    command, environment = (
        [sys.executable, __file__, name, *map(str, size)],
        os.environ | {"PORTALAZY_CACHE_DIR": cache},
    )
    return [float(word) for word in subprocess.check_output(command, env=environment, text=True).split()]


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        print("| Row | First call, cold, ms | First call, from the disk cache, ms |\n|---|---|---|")
        for name in ("gauss", "logsumexp", "knn3", "mlp", "lookup"):
            cold, cached = (_measure(name, (16, 16), cache)[0] for _ in range(2))
            print(f"| {name} | {1e3 * cold:.0f} | {1e3 * cached:.0f} |", flush=True)
        print("\n| Row | ns per pair | At 10x the points | MB added | At 10x the points |\n|---|---|---|---|---|")
        for name in ("gauss_grad", "logsumexp", "knn3", "mlp_grad", "lookup", "lookup_grad", "knn128", "attention64"):
            times, memories = [], []
            for factor in (1, 10):
                rows, columns = (factor * points for points in _BY_NAME[name].cpu_size)
                _, best, added = _measure(name, (rows, columns), cache)
                times.append(f"{1e9 * best / (rows * columns):.3g}")
                memories.append(f"{added:.0f}")
            print(f"| {name} | {' | '.join(times + memories)} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        _measure_here(sys.argv[1], *map(int, sys.argv[2:]))
    else:
        main()
