"""The dense rows of the benchmark: their sizes, their data, and their formulas as a user of portalazy writes them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import spellings
import torch
from spellings import BANDWIDTH, EPSILON, LAYERS, TEMPERATURE, Data, Spellings
from torch import Tensor

import portalazy

Formula = Callable[[Any, Data], Tensor]  # Takes the LazyTensor class and the data.


class Work(NamedTuple):
    """The least arithmetic that one pair needs. Additions, comparisons and reads are not counted."""

    products: int
    exponentials: int = 0  # And logarithms.
    roots: int = 0  # And quotients.


@dataclass(frozen=True)
class Workload:
    name: str
    summary: str
    cpu_size: tuple[int, int]
    gpu_size: tuple[int, int]
    work: Work
    make: Callable[[int, int], Data]
    lazy: Formula
    peers: Spellings
    row_inputs: tuple[str, ...] = ("x",)  # Those whose first axis is the result's.
    differentiated: tuple[str, ...] = ()
    width: int = 1  # Values per pair in dense torch's largest temporary.


def points(width: int, outputs: int, rows: int, columns: int) -> Data:
    """Rows `x`, columns `y`, and for each column some values `b`."""
    return {"x": torch.randn(rows, width), "y": torch.randn(columns, width), "b": torch.randn(columns, outputs)}


_clouds = partial(points, 3, 1)


def _pair(lazy: Any, data: Data) -> tuple[Any, Any]:
    return lazy(data["x"][..., :, None, :]), lazy(data["y"][..., None, :, :])


def _distances(lazy: Any, data: Data) -> Any:
    x_i, y_j = _pair(lazy, data)
    return ((x_i - y_j) ** 2).sum(-1)


def product(kernel: Callable[[Any], Any]) -> Formula:
    """The formula `K @ b`, where K is `kernel` of the squared distances."""
    return lambda lazy, data: kernel(_distances(lazy, data)) @ data["b"]


def _logsumexp(lazy: Any, data: Data) -> Tensor:
    return (lazy(data["b"][None, :, :]) - _distances(lazy, data) / EPSILON).logsumexp(dim=1)


_NEIGHBOURS = 10


def _neighbours(lazy: Any, data: Data) -> Tensor:
    return _distances(lazy, data).argKmin(_NEIGHBOURS, dim=1)


def _scores(lazy: Any, data: Data) -> Any:
    x_i, y_j = _pair(lazy, data)
    return (x_i | y_j) / data["x"].shape[-1] ** 0.5


def attention(lazy: Any, data: Data) -> Tensor:
    return _scores(lazy, data).sumsoftmaxweight(lazy(data["b"][None, :, :]), dim=1)


def _infonce(lazy: Any, data: Data) -> Tensor:
    return _scores(lazy, data).logsumexp(dim=1)


def _cosine(lazy: Any, data: Data) -> Tensor:
    return (torch.nn.functional.cosine_similarity(*_pair(lazy, data), dim=-1) / TEMPERATURE).logsumexp(dim=1)


def _matrix(lazy: Any, data: Data) -> Tensor:
    return _distances(lazy, data).dense()


_WEIGHTS = tuple(f"{kind}{layer}" for layer in range(len(LAYERS)) for kind in "wc")


def _layers(rows: int, columns: int) -> Data:
    data = _clouds(rows, columns)
    for layer, (inputs, outputs) in enumerate(LAYERS):
        linear = torch.nn.Linear(inputs, outputs)
        data |= {f"w{layer}": linear.weight, f"c{layer}": linear.bias}
    return data


def _network(lazy: Any, data: Data) -> Tensor:
    """A small network on each pair, with flat weights. An `nn.Linear` builds the same formula."""
    x_i, y_j = _pair(lazy, data)
    h = (x_i - y_j).abs()
    for layer in range(len(LAYERS)):
        h = lazy(data[f"w{layer}"].view(-1)).matvecmult(h.relu() if layer else h) + lazy(data[f"c{layer}"])
    return h.sum(dim=1)


def _table(rows: int, columns: int) -> Data:
    side = 2000 if rows <= 10_000 else 10_000
    indices = {"I": torch.randint(side, (rows,)), "J": torch.randint(side, (columns,))}
    return _clouds(rows, columns) | indices | {"A": torch.randn(side, side)}


def _lookup(lazy: Any, data: Data) -> Tensor:
    entries = portalazy.lookup(data["A"], lazy(data["I"][:, None, None]), lazy(data["J"][None, :, None]))
    return (_distances(lazy, data) * entries).sum(dim=1)


def _square(side: int) -> tuple[int, int]:
    return side, side


_LARGE = _square(100_000)


def _kernel_row(name: str, summary: str, work: Work, kernel: Callable[[Any], Any], peers: Spellings) -> Workload:
    return Workload(name, summary, _square(10_000), _LARGE, work, _clouds, product(kernel), peers)


def _gaussian(squares: Any) -> Any:
    return (-squares / BANDWIDTH).exp()


GAUSS_WORK = Work(5, 1)  # The distance, the scale and the weight.
_GAUSS = (_clouds, product(_gaussian))
_NETWORK = (_layers, _network, spellings.NETWORK)
_SKINNY = (100, 1_000_000)

# A gradient computes the formula again, and then goes back through it.
WORKLOADS = [
    _kernel_row("gauss", "`exp(-D / s) @ b`, 3-D", GAUSS_WORK, _gaussian, spellings.gauss()),
    Workload(
        "gauss_grad",
        "the same, and gradients to x, y, b",
        _square(7_000),
        _LARGE,
        Work(5 + 12, 2),
        *_GAUSS,
        spellings.gauss(fuses=False),
        differentiated=("x", "y", "b"),
    ),
    _kernel_row("coulomb", "`rsqrt(D) @ b`", Work(4, 0, 1), lambda d: d.rsqrt(), spellings.COULOMB),
    _kernel_row("cauchy", "`1 / (1 + D) @ b`", Work(4, 0, 1), lambda d: 1 / (1 + d), spellings.CAUCHY),
    _kernel_row(
        "laplace",
        "`exp(-sqrt(D) / s) @ b`",
        Work(5, 1, 1),
        lambda d: (-d.sqrt() / BANDWIDTH).exp(),
        spellings.LAPLACE,
    ),
    _kernel_row("matern", "Matérn 5/2 `@ b`", Work(7, 1, 1), spellings.matern, spellings.MATERN),
    _kernel_row("spline", "`(D * log(D)) @ b`", Work(5, 1), lambda d: d * d.log(), spellings.SPLINE),
    Workload(
        "logsumexp",
        "of `g_j - D / eps`",
        _square(10_000),
        _LARGE,
        Work(4, 1),
        _clouds,
        _logsumexp,
        spellings.LOGSUMEXP,
    ),
    Workload(
        "knn3",
        "10 nearest, 3-D",
        _square(15_000),
        _LARGE,
        Work(3),
        _clouds,
        _neighbours,
        spellings.nearest(_NEIGHBOURS, 3),
    ),
    Workload(
        "mlp", "a 3-32-32-1 ReLU network, summed", _square(1_000), _square(10_000), Work(1152), *_NETWORK, width=32
    ),
    Workload(
        "mlp_grad",
        "the same, and weight gradients",
        _square(1_000),
        _square(10_000),
        Work(1152 + 1120 + 2176),
        *_NETWORK,
        differentiated=_WEIGHTS,
        width=32,
    ),
    Workload(
        "lookup",
        "`(D * A[I_i, J_j]).sum`",
        _square(10_000),
        _LARGE,
        Work(4),
        _table,
        _lookup,
        spellings.LOOKUP,
        row_inputs=("x", "I"),
    ),
    Workload(
        "knn128",
        "10 nearest, 128-D",
        (2_000, 20_000),
        (10_000, 100_000),
        Work(128),
        partial(points, 128, 0),
        _neighbours,
        spellings.nearest(_NEIGHBOURS, 128),
    ),
    Workload(
        "attention64",
        "64-D keys and values",
        _square(4096),
        _square(32_768),
        Work(129, 1),
        partial(points, 64, 64),
        attention,
        spellings.ATTENTION,
    ),
    Workload(
        "cosine_grad",
        "`logsumexp` of `F.cosine_similarity`, 784-D, with gradients",
        (1_000, 4_000),
        (4_000, 16_000),
        Work(3 * 784, 1),
        partial(points, 784, 0),
        _cosine,
        spellings.COSINE,
        differentiated=("x", "y"),
    ),
    Workload(
        "infonce_grad",
        "`logsumexp` of dot products, 512-D, with gradients",
        _square(4096),
        _square(16_384),
        Work(3 * 512, 1),
        partial(points, 512, 0),
        _infonce,
        spellings.INFONCE,
        differentiated=("x", "y"),
    ),
    Workload(
        "dense64",
        "`D.dense()`, 64-D",
        _square(4096),
        _square(8192),
        Work(64),
        partial(points, 64, 0),
        _matrix,
        spellings.DISTANCES,
    ),
    Workload("skinny", "gauss with few rows", _SKINNY, _SKINNY, GAUSS_WORK, *_GAUSS, spellings.gauss()),
    Workload("tiny", "gauss, all overhead", _square(100), _square(100), GAUSS_WORK, *_GAUSS, spellings.TINY),
]
