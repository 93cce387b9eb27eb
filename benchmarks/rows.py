"""Every row of the benchmark, by name."""

from collections.abc import Callable, Sequence
from functools import partial

import races
import sinkhorn
import sparse
import torch
from races import Race
from workloads import WORKLOADS

_MAKERS: dict[str, Callable[..., Race]] = {
    **{workload.name: partial(races.of_workload, workload) for workload in WORKLOADS},
    "batched_ranges": sparse.batched_ranges,
    "graph_mask": sparse.graph_mask,
    "sinkhorn": partial(sinkhorn.race, 3),
    "sinkhorn64": partial(sinkhorn.race, 64),
}
ROWS = list(_MAKERS)
NEEDS = {"sinkhorn": "geomloss", "sinkhorn64": "geomloss"}  # The package without which a row cannot run.


def default_rows(tensors: str) -> list[str]:
    """The rows that run unless some are named.

    On a CPU that leaves out `sinkhorn64`, where PyKeOps would take minutes.
    """
    return [name for name in ROWS if name != "sinkhorn64" or tensors != "cpu"]


def race(name: str, tensors: str, peers: Sequence[str], points: int | None = None) -> Race:
    """The race for one row. `tensors` is torch's device, and `points` replaces the row's own size."""
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")
    if torch.device(tensors).index is not None:
        torch.cuda.set_device(tensors)  # It is the current GPU that the clock waits for.
    return _MAKERS[name](tensors, peers, points)
