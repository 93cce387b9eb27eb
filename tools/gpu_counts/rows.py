"""The benchmark rows at their sizes for a GPU, and the instructions that each may take for a pair."""

from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import NamedTuple

import torch

from portalazy.torch import LazyTensor
from portalazy.torch.cluster import from_matrix
from tools.ports.benchmark_rows import _scripts

# On sm_90. Lower a budget when its row gets cheaper, on each NVRTC that a release of torch brings: they differ.
# After a colon comes a value of PORTALAZY_TILES. The other rows have the default plan.
BUDGETS = {
    "gauss": 10,
    "gauss_grad": 42,
    "laplace": 11.1,
    "cauchy": 10.2,
    "spline": 11,
    "logsumexp": 11.5,
    "knn3": 12,
    "skinny": 15,
    "lookup": 11.7,
    "mlp": 1390,
    "mlp:tensor": 850,
    "mlp_grad": 6420,
    "mlp_grad:tensor": 3480,
    "batched_ranges": 14.4,
    "graph_mask": 50,
    "knn128": 205,
    "knn128:plain": 190,
    "knn128:tensor": 108,
    "attention64": 207,
    "attention64:plain": 190,
    "attention64:tensor": 112,
}


class Work(NamedTuple):
    run: Callable[[], object]
    pairs: int  # That the result needs.
    mode: str = "off"  # Of PORTALAZY_TILES.


def names() -> list[str]:
    """Those with a budget, and then the other rows of the benchmarks."""
    return list(dict.fromkeys((*BUDGETS, *(workload.name for workload in _script("workloads").WORKLOADS))))


def work_of(name: str) -> Work:
    torch.manual_seed(0)
    row, _, mode = name.partition(":")
    work = {"batched_ranges": _band, "graph_mask": _graph}.get(row, partial(_dense, row))()
    return work._replace(mode=mode or "off")


@cache
def _script(name: str) -> ModuleType:
    return _scripts(name)[0]


def _dense(name: str) -> Work:
    workload = next(each for each in _script("workloads").WORKLOADS if each.name == name)
    rows, columns = workload.gpu_size
    data = _script("races").make_data(workload, workload.gpu_size, "cpu")
    return Work(_script("contenders").lazily(workload, data), rows * columns)


def _band() -> Work:
    """Its arrays are never read, and filling them would take most of the time."""
    sparse, batch = _script("sparse"), 10_000
    points, block = sparse._POINTS, sparse._BLOCK
    blocks, numbers = sparse._even_blocks(points, block, "cpu"), torch.arange(points // block)
    is_near = (numbers[:, None] - numbers).abs() <= 1
    arrays = (torch.empty(batch, points, width) for width in (3, 3, 1))
    run = partial(sparse.gauss, LazyTensor, *arrays, from_matrix(blocks, blocks, is_near))
    return Work(run, batch * int(is_near.sum()) * block**2)


def _graph() -> Work:
    """A tenth of the benchmark's rows, since a pair costs the same, and sorting all the edges takes seconds."""
    sparse, rows = _script("sparse"), 100_000
    x, y = torch.empty(2, rows, sparse._DIMENSION)
    graph = sparse._random_graph(rows, sparse._DEGREE, "cpu")
    return Work(partial(sparse._over_edges, x, y, graph), rows * sparse._DEGREE)
