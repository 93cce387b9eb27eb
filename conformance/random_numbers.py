"""The record for random numbers and dropout. The reference computes each pair's bits in NumPy."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from portalazy._compiler.functions.random_numbers import random_bits_in_numpy
from portalazy._frontend.inputs.library import SEEDS
from portalazy._frontend.inputs.random_keys import scrambled
from portalazy.conformance.records import Formula, Input, Reduction
from portalazy.conformance.reductions import by_rows


def _uniform(shape: torch.Size, seed: int, word: int = 0) -> Tensor:
    """The float32 numbers that a lazy tensor of shape (..., M, N, D) draws from this seed."""
    *batch, rows, columns, width = shape
    entries, seed = math.prod(batch), int(np.random.default_rng(seed).integers(SEEDS))
    row_keys, column_keys = np.split(scrambled(seed ^ np.arange(entries * (rows + columns))), [entries * rows])
    keys = row_keys.reshape(*batch, rows, 1, 1), column_keys.reshape(*batch, 1, columns, 1)
    return torch.from_numpy(random_bits_in_numpy(*keys, word * width + np.arange(width)) / 2**24)


def _noisy(k: Any, dim: int) -> Any:
    """The numbers are drawn with the kept axis as the rows, since that is all that the reference sees."""
    kept = by_rows(k, dim)
    return by_rows(kept.dropout(0.25, generator=1) * kept.rand_like(generator=2) + kept.randn_like(generator=3), dim)


def _dense_sum(k: Tensor) -> Tensor:
    area, turn = (_uniform(k.shape, 3, word) for word in (0, 2))
    normal = (-2 * (1 - area).log()).sqrt() * (2 * math.pi * turn).cos()
    return (k * (_uniform(k.shape, 1) >= 0.25) / 0.75 * _uniform(k.shape, 2) + normal).sum(-2)


NOISY_SUM = Reduction(
    "sum with dropout and random numbers",
    lambda k, dim: _noisy(k, dim).sum(dim=dim),
    _dense_sum,
    explain=lambda k, dim: _noisy(k, dim).explain("sum", dim=dim),
)
# Numbers in float64 have more bits, and the reference is not told the dtype. Positive terms keep the sums large.
PRODUCTS = Formula(
    "float32 products",
    (Input("row", 2, 4, 2, "float32"), Input("column", 2, 4, 2, "float32")),
    lambda x, y: x * y,
    dtype="float32",
)
