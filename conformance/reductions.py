"""A record for each reduction. The references reduce axis -2 of a dense (..., kept, reduced, width) tensor."""

import math
from typing import Any

import torch
from torch import Tensor

from portalazy.conformance.records import Input, Reduction


def _by_rows(formula: Any, dim: int) -> Any:
    """For the spellings that have no `dim` and always run along the columns."""
    return formula if dim == formula.dim() - 2 else formula.t()


def _logsumexp(values: Tensor, weight: Tensor | float = 1.0) -> Tensor:
    if values.shape[-2] == 0:
        return (weight * values).sum(-2) - math.inf
    shift = values.detach().amax(-2, keepdim=True).nan_to_num(0, 0, 0)
    return (weight * (values - shift).exp()).sum(-2).log() + shift.squeeze(-2)


def _extreme(values: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """Torch's `argmin` takes the first of equals, and gathering sends the whole gradient to it."""
    if values.shape[-2] == 0:
        nothing = values.sum(-2)
        return nothing + (-math.inf if largest else math.inf), torch.full(nothing.shape, -1)
    indices = values.argmax(-2, keepdim=True) if largest else values.argmin(-2, keepdim=True)
    return values.gather(-2, indices).squeeze(-2), indices.squeeze(-2)


def _smallest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    indices = values.detach().argsort(dim=-2, stable=True)[..., :count, :]
    return values.gather(-2, indices).squeeze(-1), indices.squeeze(-1)


SUM = Reduction("sum", lambda k, dim: k.sum(dim=dim), lambda k: k.sum(-2))
DENSE = Reduction("dense", lambda k, dim: _by_rows(k, dim).dense(), lambda k: k.squeeze(-1))
MATMUL = Reduction(
    "@",
    lambda k, dim, b: _by_rows(k, dim) @ b,
    lambda k, b: (k * b).sum(-2),
    (Input("reduced", -1, 2, width=2, special=False, lazy=False),),
)

LOGSUMEXP = Reduction("logsumexp", lambda k, dim: k.logsumexp(dim=dim), _logsumexp)
WEIGHTED_LOGSUMEXP = Reduction(
    "weighted logsumexp",
    lambda k, dim, w: k.logsumexp(dim=dim, weight=w),
    _logsumexp,
    (Input("reduced", 0, 3, special=False),),
)
SOFTMAX = Reduction(
    "sumsoftmaxweight",
    lambda k, dim, w: k.sumsoftmaxweight(w, dim=dim),
    lambda k, w: (k.softmax(-2) * w).sum(-2),
    (Input("reduced", width=3, special=False),),
    flat_at_one=True,
)

MIN = Reduction("min", lambda k, dim: k.min(dim=dim), lambda k: _extreme(k, False)[0])
MAX = Reduction("max", lambda k, dim: k.max(dim=dim), lambda k: _extreme(k, True)[0])
ARGMIN = Reduction("argmin", lambda k, dim: k.argmin(dim=dim), lambda k: _extreme(k, False)[1])
ARGMAX = Reduction("argmax", lambda k, dim: k.argmax(dim=dim), lambda k: _extreme(k, True)[1])
MIN_ARGMIN = Reduction("min_argmin", lambda k, dim: k.min_argmin(dim=dim), lambda k: _extreme(k, False))
MAX_ARGMAX = Reduction("max_argmax", lambda k, dim: k.max_argmax(dim=dim), lambda k: _extreme(k, True))

KMIN = Reduction("Kmin", lambda k, dim: k.Kmin(3, dim=dim), lambda k: _smallest(k, 3)[0], fewest=3)
ARGKMIN = Reduction("argKmin", lambda k, dim: k.argKmin(40, dim=dim), lambda k: _smallest(k, 40)[1], fewest=40)
KMIN_ARGKMIN = Reduction("Kmin_argKmin", lambda k, dim: k.Kmin_argKmin(5, dim=dim), lambda k: _smallest(k, 5), fewest=5)
NEAREST = Reduction("Kmin_argKmin of 1", lambda k, dim: k.Kmin_argKmin(1, dim=dim), lambda k: _smallest(k, 1), fewest=1)
