"""Records for the results that are lists of pairs: `nonzero`, `to_sparse` and `K[rows, cols]`.

A list is compared as the dense matrix of each pair's place in it. That has the same shape whatever the kernel finds,
as the tools need that compile kernels and run none.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from portalazy.conformance import sparsity
from portalazy.conformance.records import Reduction
from portalazy.conformance.reductions import by_rows


def _below_one(k: Any, dim: int) -> Any:
    return by_rows(k, dim) < 1


def _places(indices: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Each listed pair's place, counted from 1, and 0 for the other pairs."""
    places = torch.arange(1, len(indices[0]) + 1, device=indices[0].device)
    return places.new_zeros(shape).index_put_(tuple(indices), places, accumulate=True)


def _row_major_places(kept: Tensor) -> Tensor:
    return kept.flatten().cumsum(0).view(kept.shape) * kept


def _nonzero(k: Any, dim: int) -> Any:
    condition = _below_one(k, dim)
    found = condition.nonzero()
    if isinstance(found, Tensor):
        return _places(found.unbind(1), condition.shape)
    return _places(list(map(torch.from_numpy, found)), condition.shape).numpy()


NONZERO = Reduction(
    "nonzero",
    _nonzero,
    lambda k: _row_major_places(k.squeeze(-1) < 1),
    explain=lambda k, dim: _below_one(k, dim).explain("nonzero"),
)


def sparse_under(mask: sparsity.Mask) -> Reduction:
    """The record of `to_sparse` under a mask, for torch. Its results are the values and the places."""

    def masked(k: Any, dim: int) -> Any:
        matrix = by_rows(k, dim)
        return matrix.masked(mask(*matrix._shape[-3:-1])[0])

    def lazy(k: Any, dim: int) -> tuple[Tensor, Tensor]:
        matrix = masked(k, dim).to_sparse()
        indices, values = matrix.indices().unbind(), matrix.values()
        return values.new_zeros(matrix.shape).index_put(indices, values), _places(indices, matrix.shape)

    def dense(k: Tensor) -> tuple[Tensor, Tensor]:
        kept = torch.from_numpy(mask(*k.shape[-3:-1])[1]).expand(k.shape[:-1])
        return k.squeeze(-1).where(kept, 0), _row_major_places(kept)

    name = f"to_sparse under {getattr(mask, '__name__', '')}"
    return Reduction(name, lazy, dense, explain=lambda k, dim: masked(k, dim).explain("to_sparse"))


def _some_pairs(rows: int, columns: int) -> tuple[Any, Any]:
    """Indices that repeat, and of which half count from the end."""
    random, count = np.random.default_rng(0), (rows + columns) * bool(rows * columns)
    return tuple(random.integers(-size, max(1, size), count) for size in (rows, columns))  # type: ignore[return-value]


def _at_pairs(k: Any, dim: int) -> Any:
    matrix = by_rows(k, dim)
    return matrix[(..., *_some_pairs(*matrix._shape[-3:-1]))]


AT_PAIRS = Reduction(
    "K[rows, cols]", _at_pairs, lambda k: k[(..., *_some_pairs(*k.shape[-3:-1]), slice(None))].squeeze(-1)
)
