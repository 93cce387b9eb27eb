"""The fastest ways that we know to write each workload for a peer. Where several may win, all are timed.

Every one of them computes every pair. Dense ones take arrays with any batch axes, unless they say otherwise.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Data = dict[str, Tensor]

BANDWIDTH, EPSILON, TEMPERATURE = 0.5, 0.05, 0.07
LAYERS = ((3, 32), (32, 32), (32, 1))
_NARROW = 16  # Up to this dimension, a compiled loop over the coordinates can beat a matrix product.
_LEAST_SQUARE = 1e-6  # A distance from a matrix product can round to zero, or below.
_LEAST_EXPONENT = -80.0  # On a CPU, torch's exponential is several times slower where it underflows.


class Spelling(NamedTuple):
    """One way to write a workload in dense torch.

    `prepare` runs once in each call, and then `compute` on each chunk.
    """

    label: str
    compute: Callable[[Data], Tensor]
    prepare: Callable[[Data], Data] = dict
    is_chunked: bool = True  # Whether it has temporaries with an entry for each pair.
    by_coordinate: bool = False  # Whether it wants the points stored as contiguous (D, N) arrays.
    is_for_cpu: bool = False  # Whether it can only win there, so that a GPU need not compile it.


class Spellings(NamedTuple):
    """All the ways to write one workload for the peers."""

    plain: Callable[[Data], Tensor]  # The definition, which gives the reference in float64.
    eager: tuple[Spelling, ...]
    compiled: tuple[Spelling, ...]
    keops: Callable[..., Tensor] | None = None  # Takes PyKeOps's LazyTensor, the data and options of the reduction.
    is_sum: bool = False  # Whether the result is a plain sum over the columns, which can be cut into chunks too.


def _squares(data: Data) -> Tensor:
    """Squared distances. Coordinate by coordinate is what `torch.compile` vectorises best."""
    x, y = data["x"], data["y"]
    if x.shape[-1] > _NARROW:
        return _products(_lifted(data))
    total = (x[..., :, None, 0] - y[..., None, :, 0]) ** 2
    for axis in range(1, x.shape[-1]):
        total = total + (x[..., :, None, axis] - y[..., None, :, axis]) ** 2
    return total


def _lifted(data: Data, scale: float = 1, offset: Tensor | float = 0) -> Data:
    """Points with two more coordinates, whose dot products are `offset + scale * |x - y|²`.

    One matrix product is eager torch's fastest way to distances, though it loses accuracy far from the origin.
    """
    x, y = data["x"], data["y"]
    rows, columns = (torch.linalg.vecdot(points, points)[..., None] for points in (x, y))
    return data | {
        "x": torch.cat((x * (-2 * scale), rows * scale, torch.ones_like(rows)), -1),
        "y": torch.cat((y.mT, torch.ones_like(columns).mT, (columns * scale + offset).mT), -2).mT,
    }


def _products(data: Data) -> Tensor:
    return data["x"] @ data["y"].mT


def _by_products(compute: Callable[[Data], Tensor], prepare: Callable[[Data], Data] = _lifted) -> Spelling:
    return Spelling("matrix product", compute, prepare, by_coordinate=True)


def _fused(compute: Callable[[Data], Tensor], is_chunked: bool = False) -> Spelling:
    return Spelling("by coordinate", compute, is_chunked=is_chunked, by_coordinate=True)


def _lazy_squares(lazy: Any, data: Data) -> Any:
    return lazy(data["x"][..., :, None, :]).sqdist(lazy(data["y"][..., None, :, :]))


def _lazy_products(lazy: Any, data: Data) -> Any:
    """On a CPU, PyKeOps's `|` goes through float64, and is three times slower than a matrix of one row."""
    x_i, y_j = lazy(data["x"][..., :, None, :]), lazy(data["y"][..., None, :, :])
    return x_i | y_j if data["x"].is_cuda else x_i.matvecmult(y_j)


def matern(squares: Any) -> Any:
    """Of order 5/2 and length 1."""
    r = (5 * squares).sqrt()
    return (1 + r + (5 / 3) * squares) * (-r).exp()


def _matern_in_place(squares: Tensor) -> Tensor:
    r = squares.clamp_min_(0).sqrt()
    return torch.add(r, squares, alpha=1 / 3, out=squares).add_(1).mul_(r.neg_().exp_())


def _kernel_product(
    kernel: Callable[[Any], Any], in_place: Callable[[Tensor], Tensor], scale: float = 1, offset: float = 0
) -> Spellings:
    """The spellings of `K @ b`. `kernel` takes squared distances, and `in_place` takes `offset + scale` times them."""

    def plain(data: Data) -> Tensor:
        values, b = kernel(_squares(data)), data["b"]
        # The compiler fuses a product and a sum, but not a matrix product.
        return (values * b.mT).sum(-1, keepdim=True) if b.shape[-1] == 1 else values @ b

    def transposed(data: Data) -> Tensor:
        return (kernel(_squares({"x": data["y"], "y": data["x"]})) * data["b"]).sum(-2)[..., None]

    def keops(lazy: Any, data: Data, **options: str) -> Tensor:
        return (kernel(_lazy_squares(lazy, data)) * lazy(data["b"][None, :, :])).sum(dim=1, **options)

    eager = _by_products(
        lambda data: in_place(_products(data)) @ data["b"], partial(_lifted, scale=scale, offset=offset)
    )
    fused = _fused(plain), _fused(transposed)._replace(label="by coordinate, rows in vectors", is_for_cpu=True)
    return Spellings(plain, (eager,), fused, keops, is_sum=True)


def gauss(bandwidth: float = BANDWIDTH, width: int = 3, fuses: bool = True) -> Spellings:
    """The spellings of a Gaussian product.

    `fuses` is false where the compiler stores the kernel's values: with gradients, or several columns of `b`.
    """
    found = _kernel_product(lambda squares: (squares * (-1 / bandwidth)).exp(), Tensor.exp_, -1 / bandwidth)
    if width > _NARROW:
        return found._replace(compiled=found.eager)
    return found if fuses else found._replace(compiled=(_fused(found.plain, is_chunked=True), *found.eager))


COULOMB = _kernel_product(lambda squares: squares.rsqrt(), lambda d: d.clamp_min_(_LEAST_SQUARE).rsqrt_())
CAUCHY = _kernel_product(lambda squares: 1 / (1 + squares), Tensor.reciprocal_, offset=1)
LAPLACE = _kernel_product(
    lambda squares: (squares.sqrt() * (-1 / BANDWIDTH)).exp(),
    lambda d: d.clamp_min_(0).sqrt_().neg_().exp_(),
    BANDWIDTH**-2,
)
MATERN = _kernel_product(matern, _matern_in_place, 5)
SPLINE = _kernel_product(lambda squares: squares * squares.log(), lambda d: d.clamp_min_(_LEAST_SQUARE).log().mul_(d))


def _tiny_gauss(data: Data) -> Tensor:
    """A Gaussian product in the fewest torch calls, for a size at which only their number counts."""
    return torch.cdist(data["x"], data["y"]).square_().mul_(-1 / BANDWIDTH).exp_() @ data["b"]


TINY = gauss()._replace(eager=(*gauss().eager, Spelling("cdist", _tiny_gauss)))


def _scores(data: Data) -> Tensor:
    return data["b"].mT - _squares(data) * (1 / EPSILON)


def _logsumexp_in_place(data: Data) -> Tensor:
    scores = _products(data)
    largest = scores.amax(-1, keepdim=True)
    return scores.sub_(largest).clamp_min_(_LEAST_EXPONENT).exp_().sum(-1, keepdim=True).log_().add_(largest)


def _logsumexp(data: Data) -> Tensor:
    return _scores(data).logsumexp(-1, keepdim=True)


def _logsumexp_clamped(data: Data) -> Tensor:
    scores = _scores(data)
    largest = scores.amax(-1, keepdim=True)
    return (scores - largest).clamp_min(_LEAST_EXPONENT).exp().sum(-1, keepdim=True).log() + largest


def _keops_logsumexp(lazy: Any, data: Data) -> Tensor:
    return (lazy(data["b"][None, :, :]) - _lazy_squares(lazy, data) * (1 / EPSILON)).logsumexp(dim=1)


LOGSUMEXP = Spellings(
    _logsumexp,
    (_by_products(_logsumexp_in_place, lambda data: _lifted(data, -1 / EPSILON, data["b"])),),
    (
        _fused(_logsumexp),
        _fused(_logsumexp_clamped)._replace(label="by coordinate, clamped", is_for_cpu=True),
    ),
    _keops_logsumexp,
)


def nearest(count: int, width: int, result: str = "indices") -> Spellings:
    """The spellings of a search for the `count` nearest neighbours. `result` is `indices` or `values`."""

    def smallest(distances: Callable[[Data], Tensor]) -> Callable[[Data], Tensor]:
        return lambda data: getattr(distances(data).topk(count, -1, largest=False), result)

    def keops(lazy: Any, data: Data) -> Tensor:
        distances = _lazy_products(lazy, _lifted(data)) if width > _NARROW else _lazy_squares(lazy, data)
        return (distances.argKmin if result == "indices" else distances.Kmin)(count, dim=1)

    plain, eager = smallest(_squares), _by_products(smallest(_products))
    compiled = eager if width > _NARROW else _fused(plain, is_chunked=True)
    if count == 1 and result == "values":  # The compiler fuses a minimum, but not `topk`.
        compiled = _fused(lambda data: _squares(data).amin(-1, keepdim=True))
    return Spellings(plain, (eager,), (compiled,), keops)


def _sdpa(data: Data) -> Tensor:
    """torch's fused attention, for inputs without batch axes."""
    return functional.scaled_dot_product_attention(*(data[name][None, None] for name in "xyb"))[0, 0]


def _scaled_rows(data: Data) -> Data:
    return data | {"x": data["x"] * data["x"].shape[-1] ** -0.5}


def _softmax_times_values(data: Data) -> Tensor:
    return _products(data).softmax(-1) @ data["b"]


_SDPA = Spelling("SDPA", _sdpa, is_chunked=False)
ATTENTION = Spellings(
    lambda data: _softmax_times_values(_scaled_rows(data)),
    (_SDPA, Spelling("softmax", _softmax_times_values, _scaled_rows)),
    (_SDPA,),
    lambda lazy, data: _lazy_products(lazy, _scaled_rows(data)).sumsoftmaxweight(lazy(data["b"][None, :, :]), dim=1),
)


def _contrastive(prepare: Callable[[Data], Data]) -> Spellings:
    """The `logsumexp` of the dot products of the prepared points."""

    def compute(data: Data) -> Tensor:
        return _products(data).logsumexp(-1, keepdim=True)

    dense = (Spelling("matrix product", compute, prepare),)
    return Spellings(
        lambda data: compute(prepare(data)),
        dense,
        dense,
        lambda lazy, data: _lazy_products(lazy, prepare(data)).logsumexp(dim=1),
    )


def _normalised(data: Data) -> Data:
    return data | {"x": functional.normalize(data["x"], dim=-1) / TEMPERATURE, "y": functional.normalize(data["y"])}


COSINE, INFONCE = _contrastive(_normalised), _contrastive(_scaled_rows)

_WHOLE_MATRIX = (Spelling("matrix product", _products, _lifted, is_chunked=False),)
DISTANCES = Spellings(_squares, _WHOLE_MATRIX, _WHOLE_MATRIX)


def _network(data: Data) -> Tensor:
    h = (data["x"][:, None] - data["y"]).abs()
    for layer in range(len(LAYERS) - 1):
        h = functional.linear(h, data[f"w{layer}"], data[f"c{layer}"]).relu_()
    return _last_layer(data, h.sum(1))


def _last_layer(data: Data, totals: Tensor) -> Tensor:
    """The network's last layer. It is linear, so it can be applied after the sum over the columns."""
    last = len(LAYERS) - 1
    return functional.linear(totals, data[f"w{last}"], data[f"c{last}"] * len(data["y"]))


def _keops_network(lazy: Any, data: Data, **options: str) -> Tensor:
    h = (lazy(data["x"][:, None, :]) - lazy(data["y"][None, :, :])).abs()
    for layer in range(len(LAYERS) - 1):
        h = (lazy(data[f"w{layer}"].view(-1)).matvecmult(h) + lazy(data[f"c{layer}"])).relu()
    return _last_layer(data, h.sum(dim=1, **options))


_LAYERS = (Spelling("layers", _network),)
NETWORK = Spellings(_network, _LAYERS, _LAYERS, _keops_network, is_sum=True)


def _lookup(data: Data) -> Tensor:
    return (_squares(data) * data["A"][data["I"][:, None], data["J"]]).sum(1, keepdim=True)


def _lookup_by_rows(data: Data) -> Tensor:
    """Eager torch gathers whole rows, and then within them, far faster than it takes both indices at once."""
    entries = data["A"].index_select(0, data["I"]).gather(1, data["J"].expand(len(data["I"]), -1))
    return _products(data).mul_(entries).sum(1, keepdim=True)


LOOKUP = Spellings(_lookup, (_by_products(_lookup_by_rows),), (_fused(_lookup),))
