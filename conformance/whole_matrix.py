"""Records for products, and for results over both i and j. Those have one result for each batch entry and channel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from portalazy.conformance.operations import column, row, sqdist
from portalazy.conformance.records import Formula, Input, Reduction

# Squared distances are exact in float32, and many lie on an edge or tie for a rank.
_POINTS = row(-1, 1, 3, coarse=True), column(-1, 1, 3, coarse=True)
_DISTANCES = Formula("exact distances", _POINTS, lambda x, y: (x - y).norm(), lambda x, y: sqdist(x, y).sqrt(), order=0)
_SQUARES = Formula("exact squared distances", _POINTS, lambda x, y: x.sqdist(y), sqdist)
_VECTORS = Formula("exact sums of vectors", _POINTS, lambda x, y: x + y, order=1)
_FACTORS = Formula(
    "factors near 1", (row(0.875, 1.125, 2), column(0.875, 1.125, 2)), lambda x, y: x * y * (x != y), order=2
)


def _both(k: Any) -> tuple[int, int]:
    return k.nbatchdims, k.nbatchdims + 1


def _over_both(name: str, dense: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Reduction:
    """The record of a method whose reference `dense` reduces the last axis, into which i and j are flattened."""

    def lazy(k: Any, dim: int) -> Any:
        found = getattr(k, name)(*arguments, dim=_both(k), **options)
        return found if k.ndim > 1 else found[..., None]

    return Reduction(
        f"{name} over both axes",
        lazy,
        lambda k: dense(k.flatten(-3, -2).mT),
        explain=lambda k, dim: k.explain(name, dim=_both(k)),
    )


def _at_rank(values: Tensor, rank: int) -> Tensor:
    """The value at a rank, or NaN if any value is. Equal values share its gradient."""
    if not values.shape[-1]:
        return values.sum(-1) + math.nan
    is_chosen = values == values.detach().sort().values[..., rank, None]
    return (values.where(is_chosen, 0).sum(-1) / is_chosen.sum(-1)).where(~values.isnan().any(-1), math.nan)


def _histogram(edges: Sequence[float], weight: Input | None = None) -> Reduction:
    def lazy(k: Any, dim: int, *weights: Any) -> Any:
        return k.histogram(edges, None, *weights, dim=_both(k))[0]

    def dense(k: Tensor, *weights: Tensor) -> Tensor:
        ends = torch.tensor(edges, dtype=k.dtype)
        is_inside = (ends[:-1] <= k) & ((k < ends[1:]) | ((k == ends[-1]) & (ends[1:] == ends[-1])))
        return (weights[0] * is_inside if weights else is_inside).sum((-3, -2))

    def explain(k: Any, dim: int, *weights: Any) -> Any:
        return k.explain("histogram", dim=_both(k), bins=edges, weight=weights[0] if weights else None)

    name = f"{'weighted ' * bool(weight)}histogram of {len(edges) - 1} bins"
    return Reduction(name, lazy, dense, (weight,) if weight else (), explain)


_PRODUCT = Reduction(
    "prod", lambda k, dim: k.prod(dim), lambda k: k.prod(-2), explain=lambda k, dim: k.explain("prod", dim=dim)
)

PAIRINGS = (
    (_histogram([k / 8 for k in range(2, 22)]), _DISTANCES),
    (_histogram([0, 0.25, 0.5, 2, 2.125, 7], Input("reduced", 1, 2, special=False)), _SQUARES),
    (
        _over_both(
            "quantile", lambda values: _at_rank(values, (values.shape[-1] - 1) // 4), 0.25, interpolation="lower"
        ),
        _VECTORS,
    ),
    # NumPy's median is the mean of the two middle values.
    (
        _over_both("median", lambda values: _at_rank(values, (values.shape[-1] - 1) // 2)),
        replace(_SQUARES, order=1, torch_only=True),
    ),
    (_over_both("logsumexp", lambda values: values.logsumexp(-1)), _VECTORS),
    (_PRODUCT, _FACTORS),
)
