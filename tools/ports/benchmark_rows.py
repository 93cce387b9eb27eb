"""The benchmark rows as functions, to be run on a device that only records their kernels."""

import importlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from portalazy.torch import LazyTensor

_FOLDER = Path(__file__).parents[2] / "benchmarks"


def _scripts(*names: str) -> list[ModuleType]:
    """Import scripts of benchmarks/, and leave no trace in `sys.modules`.

    They import each other by bare name, and other libraries would take their `sparse` for the package of that name.
    """
    sys.path.insert(0, str(_FOLDER))
    try:
        return [importlib.import_module(name) for name in names]
    finally:
        sys.path.remove(str(_FOLDER))
        for script in _FOLDER.glob("*.py"):
            if getattr(sys.modules.get(script.stem), "__file__", None) == str(script):
                del sys.modules[script.stem]


def rows(sweeps: bool) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each row's name and its work. `sweeps` adds the patterns that benchmarks/sparse.py times at each density."""
    workloads, contenders, races, sparse = _scripts("workloads", "contenders", "races", "sparse")
    for workload in workloads.WORKLOADS:
        # A table is an argument of any size, and the one for a GPU takes seconds to fill.
        data = races.make_data(workload, workload.cpu_size if workload.name == "lookup" else workload.gpu_size, "cpu")
        yield workload.name, partial(contenders._lazy, LazyTensor, workload, data)
    for race in (sparse.batched_ranges, sparse.graph_mask):
        yield race.__name__, race("cpu", []).ours
    x, y, b = (torch.randn(8192, width) for width in (3, 3, 1))
    for density in (0.3, 0.003) if sweeps else ():
        patterns = [pattern for pattern, _ in sparse._patterns(len(x), density, x, y)]
        patterns.append(sparse._random_graph(len(x), round(density * 256) + 8, "cpu"))
        for name, pattern in zip(("blocks", "band", "radius", "graph"), patterns, strict=True):
            yield f"{name} at {density:.1%}", partial(sparse.gauss, LazyTensor, x, y, b, None, pattern)
