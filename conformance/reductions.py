"""A record for each reduction. The references reduce axis -2 of a dense (..., kept, reduced, width) tensor."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from portalazy.conformance.records import Input, Reduction


def by_rows(formula: Any, dim: int) -> Any:
    """The formula, transposed if `dim` is its i axis. It is for `@` and `dense`, which take no `dim`."""
    return formula if dim == formula.dim() - 2 else formula.t()


def _logsumexp(values: Tensor, weight: Tensor | float = 1.0) -> Tensor:
    if values.shape[-2] == 0:
        return (weight * values).sum(-2) - math.inf
    shift = values.detach().amax(-2, keepdim=True).nan_to_num(0, 0, 0)
    return (weight * (values - shift).exp()).sum(-2).log() + shift.squeeze(-2)


def _extreme(values: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """The extreme values and their indices. The first of equal values wins, and gets the whole gradient."""
    if values.shape[-2] == 0:
        nothing = values.sum(-2)
        return nothing + (-math.inf if largest else math.inf), torch.full(nothing.shape, -1)
    indices = values.argmax(-2, keepdim=True) if largest else values.argmin(-2, keepdim=True)
    return values.gather(-2, indices).squeeze(-2), indices.squeeze(-2)


def _sorted(values: Tensor, count: int, descending: bool = False) -> tuple[Tensor, Tensor]:
    indices = values.detach().argsort(dim=-2, descending=descending, stable=True)[..., :count, :]
    return values.gather(-2, indices).squeeze(-1), indices.squeeze(-1)


def _method(
    name: str,
    dense: Callable[..., Any],
    weight: Input | None = None,
    count: int = 0,
    is_constant_over_one_column: bool = False,
) -> Reduction:
    """The record of the method called `name`, which may take a `weight`, or a `count` as its K."""

    def keywords(weights: Sequence[Any]) -> dict[str, Any]:
        return {"K": count} if count else {"weight": weights[0]} if weight else {}

    return Reduction(
        f"{name}(weight)" if weight else f"{name}({count})" if count else name,
        lambda k, dim, *weights: getattr(k, name)(dim=dim, **keywords(weights)),
        dense,
        (weight,) if weight else (),
        lambda k, dim, *weights: k.explain(name, dim=dim, **keywords(weights)),
        fewest=count,
        is_constant_over_one_column=is_constant_over_one_column,
    )


SUM = _method("sum", lambda k: k.sum(-2))
DENSE = Reduction("dense", lambda k, dim: by_rows(k, dim).dense(), lambda k: k.squeeze(-1))

_SIGNAL = (Input("reduced", -1, 2, width=2, special=False, lazy=False),)
MATMUL = Reduction("K @ b", lambda k, dim, b: by_rows(k, dim) @ b, lambda k, b: (k * b).sum(-2), _SIGNAL)
RMATMUL = Reduction(
    "a @ K",
    lambda k, dim, a: a.swapaxes(-1, -2) @ by_rows(k, dim).T,
    lambda k, a: (k * a).sum(-2).swapaxes(-1, -2),
    _SIGNAL,
)

LOGSUMEXP = _method("logsumexp", _logsumexp)
WEIGHTED_LOGSUMEXP = _method("logsumexp", _logsumexp, Input("reduced", 0, 3, special=False))
SOFTMAX = _method(
    "sumsoftmaxweight",
    lambda k, w: (k.softmax(-2) * w).sum(-2),
    Input("reduced", width=3, special=False),
    is_constant_over_one_column=True,
)

MIN = _method("min", lambda k: _extreme(k, False)[0])
MAX = _method("max", lambda k: _extreme(k, True)[0])
ARGMIN = _method("argmin", lambda k: _extreme(k, False)[1])
ARGMAX = _method("argmax", lambda k: _extreme(k, True)[1])
MIN_ARGMIN = _method("min_argmin", lambda k: _extreme(k, False))
MAX_ARGMAX = _method("max_argmax", lambda k: _extreme(k, True))

KMIN = _method("Kmin", lambda k: _sorted(k, 3)[0], count=3)
ARGKMIN = _method("argKmin", lambda k: _sorted(k, 40)[1], count=40)
KMIN_ARGKMIN = _method("Kmin_argKmin", lambda k: _sorted(k, 5), count=5)
KMAX_ARGKMAX = _method("Kmax_argKmax", lambda k: _sorted(k, 4, descending=True), count=4)
NEAREST = _method("Kmin_argKmin", lambda k: _sorted(k, 1), count=1)
