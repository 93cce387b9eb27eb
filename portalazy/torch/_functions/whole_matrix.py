"""Implements torch's histograms and quantiles of a lazy tensor."""

from typing import Any

import numpy as np
import torch

from portalazy._frontend.evaluation.bin_edges import least_float
from portalazy._frontend.evaluation.histograms import Binning, checked_range
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy
from portalazy.torch._functions.registry import as_lazy, first_lazy, implements


@implements(torch.histogram)
def histogram(input: Any, bins: Any = 100, *, range: Any = None, weight: Any = None, density: bool = False) -> Any:
    return torch.return_types.histogram(as_lazy(input, weight).histogram(bins, range, weight, density))


@implements("histc")
def histc(input: Lazy, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if input._library.is_tracing():
        return input.histogram(bins)[0]
    binning = input._binning()
    with input._on_device("histc", compares_passes=min == max):
        ends = binning.extremes() if min == max else checked_range((min, max))
        return binning.results(_edges_of_histc(binning, bins, *ends), None, density=False)[0]


def _edges_of_histc(binning: Binning, bins: int, low: float, high: float) -> torch.Tensor:
    """`torch.histc` has no edges: it scales each value and rounds down. These edges put each value in the same bin."""
    even = binning.edges(bins, (low - 1, high + 1) if low == high else (low, high))
    count, first, last = len(even) - 1, even[0], even[-1]
    numbers = np.arange(1, count)
    inner = least_float(lambda value: (value - first) * count / (last - first) >= numbers, count - 1, even.dtype)
    return torch.tensor([first, *inner.clip(first, last), last], dtype=getattr(torch, even.dtype.name))


@implements(torch.quantile)
def quantile(input: Any, q: Any, dim: Any = None, keepdim: bool = False, *, interpolation: Any = "linear") -> Any:
    return first_lazy(input).quantile(q, dim, keepdim, interpolation=interpolation)


@implements(torch.median)
def median(input: Lazy, dim: Any = None, keepdim: bool = False) -> Any:
    return input.median(dim, keepdim)
