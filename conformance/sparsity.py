"""Records for masks and for pair values.

Under a mask, the reference reduces each row over the columns that it keeps.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

import portalazy.numpy
import portalazy.torch
from portalazy import masks
from portalazy.conformance import reductions
from portalazy.conformance.operations import column, row, sqdist
from portalazy.conformance.records import Formula, Input, Reduction
from portalazy.numpy.cluster import from_matrix

# From the lengths of the kept and the reduced axis to what `masked` takes, and the same mask as a boolean matrix.
Mask = Callable[[int, int], tuple[Any, Any]]


def _random(*sizes: int) -> np.random.Generator:
    return np.random.default_rng(sizes)


def _blocks(random: np.random.Generator, size: int) -> Any:
    """Consecutive ranges that cover `size` points. Their lengths run from 0 to more than a SIMD vector's."""
    cuts = np.minimum(np.cumsum([0, *random.choice([0, 1, 2, 2, 3, 9, 40], size), size]), size)
    cuts = cuts[: np.searchsorted(cuts, size) + 1]
    return np.stack((cuts[:-1], cuts[1:]), 1)


def _block_pattern(kept: int, reduced: int, batch: tuple[int, ...]) -> tuple[tuple[Any, Any, Any], Any]:
    random = _random(kept, reduced)
    rows, columns = _blocks(random, kept), _blocks(random, reduced)
    keep = random.random((*batch, len(rows), len(columns))) < 0.6
    return (rows, columns, keep), keep.repeat(np.diff(rows)[:, 0], -2).repeat(np.diff(columns)[:, 0], -1)


@cache
def ranges(kept: int, reduced: int) -> tuple[Any, Any]:
    parts, matrix = _block_pattern(kept, reduced, ())
    return from_matrix(*parts), matrix


@cache
def graph(kept: int, reduced: int) -> tuple[Any, Any]:
    """A random graph. Its second row is full, so with many columns it is split into row segments."""
    matrix = _random(kept, reduced, 1).random((kept, reduced)) < 0.4
    matrix[1:2] = True
    return torch.from_numpy(matrix).to_sparse(), matrix


@cache
def radius_and_ranges(kept: int, reduced: int) -> tuple[Any, Any]:
    """Two patterns at once. The kernel iterates over one, in another order than the user's, and searches the other."""
    x, y = (
        _random(size, axis).integers(0, 64, (size, 2)).astype("float32") for axis, size in enumerate((kept, reduced))
    )
    six, matrix = ranges(kept, reduced)
    return masks.radius(x, y, 30) & six, matrix & (np.square(x[:, None] - y).sum(-1) < 900)


@cache
def band_or_segments(kept: int, reduced: int) -> tuple[Any, Any]:
    i, j = np.arange(kept), np.arange(reduced)
    offsets = j - i[:, None]
    matrix = ((offsets >= -1) & (offsets <= 20)) | ((i[:, None] // 50 == j // 3) & (offsets <= 0))
    return masks.band(1, 20) | (masks.segments(i // 50, j // 3) & masks.causal()), matrix


def _apply(k: Any, dim: int, mask: Any) -> Any:
    """Mask `k` with a mask whose rows are the kept axis."""
    return k.masked(mask) if dim == k.dim() - 2 else k.t().masked(mask).t()


def _sizes(k: Any, dim: int) -> tuple[int, int]:
    """The lengths of the kept axis and of the reduced one."""
    rows, columns = k._shape[-3:-1]
    return (rows, columns) if dim == k.dim() - 2 else (columns, rows)


def with_mask(mask: Mask, reduction: Reduction) -> Reduction:
    """The record of `reduction` under a mask."""

    def one_row(values: Tensor, columns: Tensor, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        chosen = [array.index_select(-2, columns) for array in (values, *inputs)]
        # A selection of more values than the row keeps ends in padding.
        missing = max(0, reduction.fewest - len(columns))
        chosen[0] = torch.nn.functional.pad(chosen[0], (0, 0, 0, missing), value=math.nan)
        names = torch.cat((columns, torch.full((missing + 1,), -1)))
        results = reduction.dense(*chosen)
        if not isinstance(results, tuple):
            return [results]
        return [results[0].where(names[results[1]] >= 0, math.inf) if missing else results[0], names[results[1]]]

    def dense(k: Tensor, *inputs: Tensor) -> Any:
        matrix = torch.from_numpy(mask(*k.shape[-3:-1])[1])
        if reduction is reductions.SUM or not len(matrix):
            return reduction.dense(k.where(matrix[..., None], 0), *inputs)
        rows = [
            one_row(values, kept.nonzero()[:, 0], inputs)
            for values, kept in zip(torch.split(k, 1, -3), matrix, strict=True)
        ]
        return tuple(torch.cat(parts, k.ndim - 3) for parts in zip(*rows, strict=True))

    def masking(call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda k, dim, *inputs: call(_apply(k, dim, mask(*_sizes(k, dim))[0]), dim, *inputs)

    name = f"{reduction.name} under {getattr(mask, '__name__', '').replace('_', ' ')}"
    return replace(reduction, name=name, lazy=masking(reduction.lazy), dense=dense, explain=masking(reduction.explain))


def _sum_by_entry(k: Any, dim: int) -> Any:
    return _apply(k, dim, masks.blocks(*_block_pattern(*_sizes(k, dim), k.batchdims or ())[0])).sum(dim=dim)


def _dense_sum_by_entry(k: Tensor) -> Tensor:
    matrix = _block_pattern(k.shape[-3], k.shape[-2], tuple(k.shape[:-3]))[1]
    return k.where(torch.from_numpy(matrix)[..., None], 0).sum(-2)


SUM_BY_ENTRY = Reduction("sum under blocks for each batch entry", _sum_by_entry, _dense_sum_by_entry)


def _packed_sequences(kept: int, reduced: int, batch: tuple[int, ...]) -> tuple[Any, Any]:
    """Attention's masks at once: documents in each batch entry, a cache of keys, and padding. Also as booleans."""
    random, offset = _random(kept, reduced, 2), max(0, reduced - kept)
    rows, columns = (-np.sort(random.integers(0, 3, (*batch, size))) for size in (kept, reduced))
    is_key = random.random((*batch, 1, reduced)) < 0.8
    matrix = (rows[..., None] == columns[..., None, :]) & np.tri(kept, reduced, offset, bool) & is_key
    return masks.segments(rows, columns) & masks.causal(offset) & is_key, matrix


def _dense_sum_of_packed(k: Tensor) -> Tensor:
    matrix = _packed_sequences(k.shape[-3], k.shape[-2], tuple(k.shape[:-3]))[1]
    return k.where(torch.from_numpy(matrix)[..., None], 0).sum(-2)


SUM_OF_PACKED = Reduction(
    "sum under packed and padded causal sequences",
    lambda k, dim: _apply(k, dim, _packed_sequences(*_sizes(k, dim), k.batchdims or ())[0]).sum(dim=dim),
    _dense_sum_of_packed,
)

_WEIGHTS = Input("parameter", 0.5, 2, width=7, special=False, lazy=False)


def _edge_values(weights: Tensor, kept: int, reduced: int) -> tuple[Tensor, Tensor]:
    """The graph's indices in reverse order, and values for them that cycle through the weights."""
    indices = graph(kept, reduced)[0].indices().flip(1).to(weights.device)
    return indices, weights.reshape(-1)[torch.arange(indices.shape[1], device=weights.device) % _WEIGHTS.width]


def _with_graph(name: str, then: Callable[[Any], Any]) -> Reduction:
    """The record of the sum of `then(K * A)`, for a sparse matrix A."""

    def product(k: Any, dim: int, weights: Tensor) -> Any:
        sizes = _sizes(k, dim)
        matrix = portalazy.torch.Vij(
            torch.sparse_coo_tensor(*_edge_values(weights, *sizes), sizes, check_invariants=True)
        )
        return then(k * (matrix if dim == k.dim() - 2 else matrix.t()))

    def dense(k: Tensor, weights: Tensor) -> Tensor:
        indices, values = _edge_values(weights, k.shape[-3], k.shape[-2])
        matrix = values.new_zeros(k.shape[-3:-1]).index_put(tuple(indices), values)[..., None]
        return then(k.where(matrix != 0, 0) * matrix).sum(-2)  # type: ignore[no-any-return]

    return Reduction(
        name,
        lambda k, dim, weights: product(k, dim, weights).sum(dim=dim),
        dense,
        (_WEIGHTS,),
        lambda k, dim, weights: product(k, dim, weights).explain("sum", dim=dim),
    )


SPARSE_PRODUCT = _with_graph("sum of a product with a sparse matrix", lambda product: product)
OFF_THE_EDGES = _with_graph("sum of the cosine of a product with a sparse matrix", lambda product: product.cos())


def _stored(x: Any, y: Any, u: Any, v: Any) -> Any:
    pairs = portalazy.numpy.Vij if isinstance(u, np.ndarray) else portalazy.torch.Vij
    table = u * v.swapaxes(-1, -2)
    return (x.sqdist(y) * pairs(table)).masked(table > 1).masked(x[0] <= y[1])


def _dense_stored(x: Tensor, y: Tensor, u: Tensor, v: Tensor) -> Tensor:
    return (sqdist(x, y) * u * v).where((u * v > 1) & (x[..., :1] <= y[..., 1:2]), 0)


_PLAIN = (Input(role, 0.5, 2, coarse=True, special=False, lazy=False) for role in ("row", "column"))
STORED = Formula(
    "stored pair values and conditions", (row(-1, 1, 3), column(-1, 1, 3), *_PLAIN), _stored, _dense_stored
)
