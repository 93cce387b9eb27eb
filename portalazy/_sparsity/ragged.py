"""Ragged arrays: lists of different lengths, stored end to end in one array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[Any]

# Kernels hold a column's number in 32 bits, and a list's number times a column's must fit in 64.
MOST_POINTS = 2**31 - 1


def check_sizes(*sizes: int) -> None:
    if max(sizes) > MOST_POINTS:
        raise ValueError(f"A sparsity pattern can have {MOST_POINTS} rows, columns and edges, not {max(sizes)}.")


def starts_of(counts: Integers) -> Integers:
    """The offset of each list, followed by the total length."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def owners_of(counts: Integers) -> Integers:
    """For each element, the number of the list that it belongs to."""
    return np.repeat(np.arange(len(counts)), counts)


def spread(firsts: Integers, ends: Integers) -> tuple[Integers, Integers]:
    """Expand the ranges [first, end) into their integers. Returns the number of each one's range, and the integers."""
    counts = np.maximum(ends - firsts, 0)
    owners = owners_of(counts)
    return owners, np.arange(len(owners)) + (firsts - starts_of(counts)[:-1])[owners]


def changes(values: Integers) -> NDArray[np.bool_]:
    """Whether each value differs from the one before. The first does."""
    found = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=found[1:])
    return found


def distinct(*arrays: Integers) -> Integers:
    """The arrays' values, sorted and without repeats. `np.unique` hashes, which is many times slower here."""
    values = np.sort(np.concatenate(arrays))
    return values[changes(values)]


def joined(owners: Integers, lows: Integers, highs: Integers, limit: int) -> tuple[Integers, Integers, Integers]:
    """Sort each owner's intervals, which lie within [0, limit], and merge those that touch or overlap."""
    real = lows < highs
    if not real.all():
        owners, lows, highs = owners[real], lows[real], highs[real]
    base = owners * (limit + 1)
    # A union depends only on where intervals begin and end, and not on which end belongs to which beginning.
    lows, highs = _in_order(base + lows), _in_order(base + highs)
    gaps = np.flatnonzero(lows[1:] > highs[:-1])
    lows, highs = np.concatenate((lows[:1], lows[gaps + 1])), np.concatenate((highs[gaps], highs[-1:]))
    owners, lows = np.divmod(lows, limit + 1)
    return owners, lows, highs - owners * (limit + 1)


def _in_order(values: Integers) -> Integers:
    return values if (values[1:] >= values[:-1]).all() else np.sort(values)
