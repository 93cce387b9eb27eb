"""Turns a histogram's edges into what its kernel needs: each bin's least key, and an estimate of any key's bin.

This is NumPy on the host. functions/whole_matrix.py says what a key is.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.functions.whole_matrix import Spacing

Array = NDArray[Any]

_ROUNDINGS = 8  # A bound on a kernel's error in a position, in units of the last place. An estimated root may take 3.
_MOST_ERROR = 0.2  # In bins. Up to a quarter, a position is never two bins off, and 0.5 is far from every edge.
_FUNCTIONS: dict[Spacing, Callable[[Array], Array]] = {"linear": np.asarray, "sqrt": np.sqrt, "log": np.log}


class Estimate(NamedTuple):
    """`spacing(key) * scale + offset` lies in the key's bin, or less than `margin` into the next."""

    spacing: Spacing | None = None  # None if the edges are not evenly spaced under any.
    scale: float = 0.0
    offset: float = 0.0
    margin: float = 0.0


class Bins(NamedTuple):
    least: Array  # Each bin's least key.
    greatest: float  # The last bin's greatest key. If no key is in range, it is under `least[0]`, or NaN.
    estimate: Estimate


def least_float(holds: Callable[[Array], Array], count: int, dtype: Any) -> Array:
    """Run `count` bisections at once. Each finds the least float that passes a test, or NaN if none does.

    `holds` takes one float for each test, and says which passed. A test that a float passes, every greater one must
    pass too. The search runs on the floats' bits, which are ordered as the floats are.
    """
    integer = np.dtype(f"int{8 * np.dtype(dtype).itemsize}")
    infinity = np.array(np.inf, dtype).view(integer)

    def as_floats(bits: Array) -> Array:
        size: Array = np.abs(bits).view(dtype)
        return np.where(bits < 0, -size, size)

    low, high = np.full(count, -infinity, integer), np.full(count, infinity + 1, integer)
    with np.errstate(all="ignore"):
        while (is_open := low < high).any():
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            is_enough = holds(as_floats(middle)) | ~is_open
            low, high = np.where(is_enough, low, middle + 1), np.where(is_enough, middle, high)
        return as_floats(low) + 0  # The addition makes a signalling NaN quiet.


def bins_between(edges: Array, dtype: str, is_root: bool) -> Bins:
    """The bins of keys of that dtype. As in NumPy and torch, a bin has its lower edge, and the last has both."""
    if dtype == "int64":
        return _integer_bins(edges.tolist())
    edges = edges.astype(np.float64)
    with np.errstate(all="ignore"):
        if is_root:
            is_last = np.arange(len(edges)) == len(edges) - 1
            keys = least_float(
                lambda key: np.where(is_last, np.sqrt(key) > edges, np.sqrt(key) >= edges), len(edges), dtype
            )
            least, greatest = (
                keys[:-1],
                np.inf if np.isnan(keys[-1]) else np.nextafter(keys[-1], keys.dtype.type(-np.inf)),
            )
        else:
            keys, infinity = edges.astype(dtype), np.array(np.inf, dtype)
            least = np.where(keys < edges, np.nextafter(keys, infinity), keys)[:-1]
            greatest = np.where(keys > edges, np.nextafter(keys, -infinity), keys)[-1]
    return Bins(least, float(greatest), _estimate(np.append(least.astype(np.float64), greatest), dtype))


def part_of(bins: Bins, start: int, stop: int) -> Bins:
    """The bins from `start` to `stop`. Unless that is all of them, they get no estimate, and the kernel searches."""
    least = bins.least
    if stop - start >= len(least):
        return bins
    if stop >= len(least):
        return Bins(least[start:], bins.greatest, Estimate())
    below = (
        least[stop].item() - 1
        if least.dtype == np.int64
        else np.nextafter(least[stop], least.dtype.type(-np.inf)).item()
    )
    return Bins(least[start:stop], min(below, bins.greatest), Estimate())


def _integer_bins(edges: list[float]) -> Bins:
    """`bins_between` for int64 keys. It works in Python's integers, which compare exactly with floats."""
    smallest, largest = -(2**63), 2**63 - 1
    *starts, end = (min(max(edge, 2 * smallest), 2 * largest) for edge in edges)
    least, greatest = [max(-int(-start // 1), smallest) for start in starts], min(int(end // 1), largest)
    if least[0] > greatest:
        return Bins(np.ones(len(least), np.int64), 0, Estimate())
    # Between the integers, so that a key which equals an edge is not close to one.
    estimate = _estimate(np.array([*(key - 0.5 for key in least), greatest + 0.5]), "float32")
    return Bins(np.array([min(key, largest) for key in least], np.int64), greatest, estimate)


def _estimate(edges: Array, dtype: str) -> Estimate:
    """Fit a line to these edges of the keys under each spacing, until one is close enough in that dtype."""
    limits, numbers = np.finfo(dtype), np.arange(len(edges))
    for spacing, function in _FUNCTIONS.items():
        with np.errstate(all="ignore"):
            points = function(edges)
            scale = numbers[-1] / (points[-1] - points[0])
            size = np.abs(points).max() + (spacing == "log")  # Near 1, a logarithm's error may be absolute.
            error = np.abs((points - points[0]) * scale - numbers).max() + _ROUNDINGS * limits.eps * size * scale
        # The kernel multiplies the scale into the formula's own factors, and must stay far from overflow.
        if error <= _MOST_ERROR and np.sqrt(limits.tiny) < scale < np.sqrt(limits.max):
            return Estimate(spacing, float(scale), float(error - points[0] * scale), float(2 * error))
    return Estimate()
