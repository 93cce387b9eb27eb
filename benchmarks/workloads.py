"""The benchmark rows. Each is written once for lazy tensors, ours and PyKeOps's alike, and once for dense torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Data = dict[str, Tensor]
Distance = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Workload:
    """`dense` is given some of the rows: torch runs in chunks, and the check runs on a sample."""

    name: str
    cpu_size: tuple[int, int]
    gpu_size: tuple[int, int]
    cpu_target: float
    gpu_target: float
    make: Callable[[int, int], Data]
    lazy: Callable[[Any, Data], Tensor]
    dense: Callable[[Data, Distance], Tensor]
    row_inputs: tuple[str, ...] = ("x",)
    differentiated: tuple[str, ...] = ()
    width: int = 1  # Values per pair in the dense version's largest temporary.


def unrolled(x: Tensor, y: Tensor) -> Tensor:
    """Coordinate by coordinate, which is what `torch.compile` vectorises best."""
    total = (x[:, None, 0] - y[None, :, 0]) ** 2
    for axis in range(1, x.shape[1]):
        total = total + (x[:, None, axis] - y[None, :, axis]) ** 2
    return total


def expanded(x: Tensor, y: Tensor) -> Tensor:
    """By a matrix product, which is eager torch's fastest, though it loses accuracy far from the origin."""
    return torch.addmm((y * y).sum(1), x, y.T, alpha=-2).add_((x * x).sum(1, keepdim=True))


def _clouds(rows: int, columns: int) -> Data:
    return {"x": torch.randn(rows, 3), "y": torch.randn(columns, 3), "b": torch.randn(columns, 1)}


def _distances(lazy: Any, data: Data) -> Any:
    return ((lazy(data["x"][:, None, :]) - lazy(data["y"][None, :, :])) ** 2).sum(-1)


_BANDWIDTH, _EPSILON, _NEIGHBOURS = 0.5, 0.05, 10


def _lazy_gauss(lazy: Any, data: Data) -> Tensor:
    return (-_distances(lazy, data) / _BANDWIDTH).exp() @ data["b"]


def _dense_gauss(data: Data, distance: Distance) -> Tensor:
    kernel = (distance(data["x"], data["y"]) * (-1 / _BANDWIDTH)).exp()
    # The compiler fuses a product and a sum, but not a matrix product.
    return (kernel * data["b"].T).sum(1, keepdim=True) if distance is unrolled else kernel @ data["b"]


def _lazy_logsumexp(lazy: Any, data: Data) -> Tensor:
    return (lazy(data["b"][None, :, :]) - _distances(lazy, data) / _EPSILON).logsumexp(dim=1)


def _dense_logsumexp(data: Data, distance: Distance) -> Tensor:
    return (data["b"].T - distance(data["x"], data["y"]) * (1 / _EPSILON)).logsumexp(1, keepdim=True)


def _lazy_neighbours(lazy: Any, data: Data) -> Tensor:
    return _distances(lazy, data).argKmin(_NEIGHBOURS, dim=1)


def _dense_neighbours(data: Data, distance: Distance) -> Tensor:
    return distance(data["x"], data["y"]).topk(_NEIGHBOURS, 1, largest=False).indices


def _square(points: int) -> tuple[int, int]:
    return points, points


_LARGE = _square(100_000)
_GAUSS = (_clouds, _lazy_gauss, _dense_gauss)
WORKLOADS = [
    Workload("gauss", _square(10_000), _LARGE, 3, 1.5, *_GAUSS),
    Workload("gauss_grad", _square(7_000), _LARGE, 20, 1.8, *_GAUSS, differentiated=("x", "y", "b")),
    Workload("logsumexp", _square(10_000), _LARGE, 4, 2, _clouds, _lazy_logsumexp, _dense_logsumexp),
    Workload("knn3", _square(15_000), _LARGE, 6, 1.5, _clouds, _lazy_neighbours, _dense_neighbours),
    Workload("skinny", (100, 1_000_000), (100, 1_000_000), 3, 3, *_GAUSS),
    Workload("tiny", _square(100), _square(100), 5, 2, *_GAUSS),
]
