"""Implements torch's functions on lazy tensors. Importing a module of handlers registers them."""

from portalazy.torch._functions import (
    axes,
    bits,
    complexes,
    conversions,
    elementwise,
    layers,
    losses,
    random_numbers,
    special,
    whole_matrix,
)

__all__ = [
    "axes",
    "bits",
    "complexes",
    "conversions",
    "elementwise",
    "layers",
    "losses",
    "random_numbers",
    "special",
    "whole_matrix",
]
