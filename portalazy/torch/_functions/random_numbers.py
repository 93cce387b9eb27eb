"""Implements torch's random functions, and the layers that draw numbers in training mode."""

from typing import Any

import torch
import torch.nn.functional as F

from portalazy._compiler.functions import activations
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy
from portalazy._frontend.tensor.random_numbers import checked_probability
from portalazy.torch._functions.conversions import to
from portalazy.torch._functions.registry import combine, implements

_SELU_FLOOR = 1.7580993408473766  # -selu(-inf), the value that alpha dropout gives to what it drops, but for its sign.


@implements(torch.rand_like)
def rand_like(input: Lazy, *, generator: Any = None, dtype: Any = None, device: Any = None) -> Lazy:
    to(input, device=device)
    return input.rand_like(dtype=dtype, generator=generator)


@implements(torch.randn_like)
def randn_like(input: Lazy, *, generator: Any = None, dtype: Any = None, device: Any = None) -> Lazy:
    to(input, device=device)
    return input.randn_like(dtype=dtype, generator=generator)


@implements(F.dropout)
def dropout(input: Lazy, p: float = 0.5, training: bool = True) -> Lazy:
    return input.dropout(p, training)


implements("dropout")(lambda input, p, train: input.dropout(p, train))


@implements(F.alpha_dropout)
def alpha_dropout(input: Lazy, p: float = 0.5, training: bool = False) -> Lazy:
    p = checked_probability(p)
    if not training or p == 0 or p == 1:
        return input.dropout(p, training)
    kept, scale = to(input.rand_like(dtype="float32") >= p, input), ((1 + p * _SELU_FLOOR**2) * (1 - p)) ** -0.5
    result: Lazy = (input * kept + (kept - (1 - p)) * _SELU_FLOOR) * scale
    return result


@implements(F.dropout1d, F.dropout2d, F.dropout3d, F.feature_alpha_dropout)
def channel_dropout(input: Lazy, p: float = 0.5, training: bool = True) -> Lazy:
    if checked_probability(p) > 0 and training:
        raise ValueError(
            "In training mode, this dropout drops whole channels along an axis that is not a lazy tensor's vector "
            "axis. Use nn.Dropout, which drops single entries, or multiply by F.dropout(torch.ones(D), p) to drop the "
            "same channels at every pair."
        )
    return input


@implements(F.rrelu, "rrelu")
def rrelu(input: Lazy, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Lazy:
    if lower > upper:
        raise ValueError(f"rrelu needs lower <= upper, not {lower} and {upper}.")
    slope = input.rand_like() * (upper - lower) + lower if training else (lower + upper) / 2
    return combine(activations.leaky_relu, input, slope)
