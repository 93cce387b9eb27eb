"""Records for the results that are lists of pairs: `nonzero`, `to_sparse` and `K[rows, cols]`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from portalazy.conformance import sparsity
from portalazy.conformance.records import Reduction
from portalazy.conformance.reductions import by_rows


def _below_one(k: Any, dim: int) -> Any:
    return by_rows(k, dim) < 1


def _nonzero(k: Any, dim: int) -> Any:
    found = _below_one(k, dim).nonzero()
    return np.stack(found, 1) if isinstance(found, tuple) else found


NONZERO = Reduction(
    "nonzero",
    _nonzero,
    lambda k: (k.squeeze(-1) < 1).nonzero(),
    explain=lambda k, dim: _below_one(k, dim).explain("nonzero"),
)


def sparse_under(mask: sparsity.Mask) -> Reduction:
    """The record of `to_sparse` under a mask, for torch. Its results are the values and their indices."""

    def masked(k: Any, dim: int) -> Any:
        matrix = by_rows(k, dim)
        return matrix.masked(mask(*matrix._shape[-3:-1])[0])

    def lazy(k: Any, dim: int) -> tuple[Tensor, Tensor]:
        matrix = masked(k, dim).to_sparse()
        return matrix.values(), matrix.indices()

    def dense(k: Tensor) -> tuple[Tensor, Tensor]:
        kept = torch.from_numpy(mask(*k.shape[-3:-1])[1]).expand(k.shape[:-1])
        return k.squeeze(-1)[kept], kept.nonzero().T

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
