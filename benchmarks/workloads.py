"""The benchmark rows. Each is written once for lazy tensors, ours and PyKeOps's alike, and once for dense torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import portalazy

Data = dict[str, Tensor]
Distance = Callable[[Tensor, Tensor], Tensor]


class Work(NamedTuple):
    """What one pair needs at least. Additions, comparisons and reads are left out."""

    products: int
    exponentials: int = 0


@dataclass(frozen=True)
class Workload:
    """`dense` is given some of the rows: torch runs in chunks, and the check runs on a sample."""

    name: str
    cpu_size: tuple[int, int]
    gpu_size: tuple[int, int]
    cpu_target: float
    gpu_target: float
    work: Work
    make: Callable[[int, int], Data]
    lazy: Callable[[Any, Data], Tensor]
    dense: Callable[[Data, Distance], Tensor]
    row_inputs: tuple[str, ...] = ("x",)
    differentiated: tuple[str, ...] = ()
    width: int = 1  # Values per pair in the dense version's largest temporary.
    unable: tuple[str, ...] = ()  # Peers that cannot run it.
    is_wide: bool = False  # Then the compiler, too, does best with a matrix product.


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


def _matern(squares: Any) -> Any:
    """Of order 5/2 and length 1."""
    r = (5 * squares).sqrt()
    return (1 + r + (5 / 3) * squares) * (-r).exp()


# Functions of the squared distance, for lazy and dense tensors alike.
KERNELS: dict[str, Callable[[Any], Any]] = {
    "gauss": lambda squares: (-squares / _BANDWIDTH).exp(),
    "coulomb": lambda squares: squares.rsqrt(),
    "cauchy": lambda squares: 1 / (1 + squares),
    "laplace": lambda squares: (-squares.sqrt() / _BANDWIDTH).exp(),
    "matern": _matern,
    "spline": lambda squares: squares * squares.log(),
}


def _product(name: str) -> tuple[Any, ...]:
    """The data, the lazy form and the dense form of a kernel's product with a vector."""

    def lazy_product(lazy: Any, data: Data) -> Tensor:
        return KERNELS[name](_distances(lazy, data)) @ data["b"]

    def dense_product(data: Data, distance: Distance) -> Tensor:
        if distance is unrolled:  # The compiler fuses a product and a sum, but not a matrix product.
            return (KERNELS[name](distance(data["x"], data["y"])) * data["b"].T).sum(1, keepdim=True)
        return KERNELS[name](distance(data["x"], data["y"]).clamp_min(1e-6)) @ data["b"]

    return _clouds, lazy_product, dense_product


def _lazy_logsumexp(lazy: Any, data: Data) -> Tensor:
    return (lazy(data["b"][None, :, :]) - _distances(lazy, data) / _EPSILON).logsumexp(dim=1)


def _dense_logsumexp(data: Data, distance: Distance) -> Tensor:
    return (data["b"].T - distance(data["x"], data["y"]) * (1 / _EPSILON)).logsumexp(1, keepdim=True)


def _lazy_neighbours(lazy: Any, data: Data) -> Tensor:
    return _distances(lazy, data).argKmin(_NEIGHBOURS, dim=1)


def _dense_neighbours(data: Data, distance: Distance) -> Tensor:
    return distance(data["x"], data["y"]).topk(_NEIGHBOURS, 1, largest=False).indices


def _embeddings(rows: int, columns: int) -> Data:
    return {"x": torch.randn(rows, 128), "y": torch.randn(columns, 128)}


_HEAD = 64


def _tokens(rows: int, columns: int) -> Data:
    return {"x": torch.randn(rows, _HEAD), "y": torch.randn(columns, _HEAD), "b": torch.randn(columns, _HEAD)}


def _lazy_attention(lazy: Any, data: Data) -> Tensor:
    scores = (lazy(data["x"][:, None, :]) | lazy(data["y"][None, :, :])) / _HEAD**0.5
    return scores.sumsoftmaxweight(lazy(data["b"][None, :, :]), dim=1)


def _dense_attention(data: Data, distance: Distance) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(*(data[name][None, None] for name in "xyb"))[0, 0]


_LAYERS = ((3, 32), (32, 32), (32, 1))
_WEIGHTS = tuple(f"{kind}{layer}" for layer in range(len(_LAYERS)) for kind in "wc")


def _network(rows: int, columns: int) -> Data:
    data = _clouds(rows, columns)
    for layer, (inputs, outputs) in enumerate(_LAYERS):
        linear = torch.nn.Linear(inputs, outputs)
        data |= {f"w{layer}": linear.weight, f"c{layer}": linear.bias}
    return data


def _lazy_network(lazy: Any, data: Data) -> Tensor:
    """With flat weights, the one spelling that PyKeOps has. Our `nn.Linear` builds the same formula."""
    h = (lazy(data["x"][:, None, :]) - lazy(data["y"][None, :, :])).abs()
    for layer in range(len(_LAYERS)):
        h = lazy(data[f"w{layer}"].view(-1)).matvecmult(h.relu() if layer else h) + lazy(data[f"c{layer}"])
    return h.sum(dim=1)


def _dense_network(data: Data, distance: Distance) -> Tensor:
    h = (data["x"][:, None] - data["y"]).abs()
    for layer in range(len(_LAYERS)):
        h = torch.nn.functional.linear(h.relu_() if layer else h, data[f"w{layer}"], data[f"c{layer}"])
    return h.sum(1)


def _table(rows: int, columns: int) -> Data:
    side = 2000 if rows <= 10_000 else 10_000
    indices = {"I": torch.randint(side, (rows,)), "J": torch.randint(side, (columns,))}
    return _clouds(rows, columns) | indices | {"A": torch.randn(side, side)}


def _lazy_lookup(lazy: Any, data: Data) -> Tensor:
    entries = portalazy.lookup(data["A"], lazy(data["I"][:, None, None]), lazy(data["J"][None, :, None]))
    return (_distances(lazy, data) * entries).sum(dim=1)


def _dense_lookup(data: Data, distance: Distance) -> Tensor:
    table, rows, columns = data["A"], data["I"], data["J"]
    if distance is unrolled:
        return (distance(data["x"], data["y"]) * table[rows[:, None], columns]).sum(1, keepdim=True)
    # Eager torch gathers whole rows, and then within them, far faster than it takes both indices at once.
    entries = table.index_select(0, rows).gather(1, columns.expand(len(rows), -1))
    return (distance(data["x"], data["y"]) * entries).sum(1, keepdim=True)


def _square(points: int) -> tuple[int, int]:
    return points, points


GAUSS_WORK = Work(5, 1)  # The distance, the scale and the weight.
_LARGE = _square(100_000)
_GAUSS = _product("gauss")
_NETWORK = (_network, _lazy_network, _dense_network)
_LOOKUP = (_table, _lazy_lookup, _dense_lookup)
_WIDE_NEIGHBOURS = (_embeddings, _lazy_neighbours, _dense_neighbours)
_ATTENTION = (_tokens, _lazy_attention, _dense_attention)
# A gradient computes the formula again, and then goes back through it.
WORKLOADS = [
    Workload("gauss", _square(10_000), _LARGE, 3, 1.5, GAUSS_WORK, *_GAUSS),
    Workload("gauss_grad", _square(7_000), _LARGE, 20, 1.8, Work(5 + 12, 2), *_GAUSS, differentiated=("x", "y", "b")),
    Workload("coulomb", _square(10_000), _LARGE, 2.5, 1, Work(4), *_product("coulomb")),
    Workload("cauchy", _square(10_000), _LARGE, 2, 1.1, Work(4), *_product("cauchy")),
    Workload("laplace", _square(10_000), _LARGE, 2.5, 1, Work(5, 1), *_product("laplace")),
    Workload("matern", _square(10_000), _LARGE, 2.5, 1, Work(7, 1), *_product("matern")),
    Workload("spline", _square(10_000), _LARGE, 3, 1.1, Work(5, 1), *_product("spline")),
    Workload("logsumexp", _square(10_000), _LARGE, 4, 2, Work(4, 1), _clouds, _lazy_logsumexp, _dense_logsumexp),
    Workload("knn3", _square(15_000), _LARGE, 6, 1.5, Work(3), _clouds, _lazy_neighbours, _dense_neighbours),
    Workload("mlp", _square(1_000), _square(10_000), 2, 3, Work(1152), *_NETWORK, width=32),
    Workload(
        "mlp_grad",
        _square(1_000),
        _square(10_000),
        2,
        2,
        Work(1152 + 1120 + 2176),
        *_NETWORK,
        differentiated=_WEIGHTS,
        width=32,
    ),
    Workload("lookup", _square(10_000), _LARGE, 8, 3, Work(4), *_LOOKUP, row_inputs=("x", "I"), unable=("pykeops",)),
    Workload("knn128", (2_000, 20_000), (10_000, 100_000), 2, 1.5, Work(128), *_WIDE_NEIGHBOURS, is_wide=True),
    Workload("attention64", _square(4096), _square(32_768), 1, 1, Work(129, 1), *_ATTENTION, is_wide=True),
    Workload("skinny", (100, 1_000_000), (100, 1_000_000), 3, 3, GAUSS_WORK, *_GAUSS),
    Workload("tiny", _square(100), _square(100), 5, 2, GAUSS_WORK, *_GAUSS),
]
