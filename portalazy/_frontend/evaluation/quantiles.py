"""Exact quantiles, by a radix selection: each pass over the pairs counts one more digit of the key at some rank.

functions/whole_matrix.py says what a key is. The passes are fixed in number and no key is read on the host, so they
run under vmap and in a traced graph, and never wait for a GPU.
"""

import math
from typing import Any

import numpy as np

from portalazy._compiler.functions import whole_matrix
from portalazy._compiler.ir.dtypes import HALVES
from portalazy._compiler.ir.half_types import half_type
from portalazy._frontend.evaluation import all_pairs, reductions
from portalazy._frontend.evaluation.all_pairs import Axes
from portalazy._frontend.inputs.array_types import dtype_of, is_tensor
from portalazy._frontend.inputs.formula import Formula, of_number
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.scalars import plain_number

_INTERPOLATIONS = ("linear", "lower", "higher", "midpoint", "nearest")
# In bits. Long digits take 3 passes in float32 and 6 in float64, and a GPU can count them in local memory. Short ones
# are for a large batch of small matrices, whose counts would otherwise outgrow their points.
_LONG_DIGIT, _SHORT_DIGIT = 11, 6
_FREE_COUNTS = 2**22
_GREATEST_BITS = {"float32": 0x7F80_0000, "float64": 0x7FF0 << 48, "int64": 2**63 - 1}  # A float's are infinity's.


class Selection:
    """Finds the values at given ranks among a formula's kept pairs. Its arrays have the shape `axes.kept_shape`."""

    def __init__(self, library: Library, name: str, operand: Formula, axes: Axes) -> None:
        self._library, self._axes, self._operand = library, axes, all_pairs.ordered(library, name, operand)
        node = self._operand.node
        self.dtype, self._is_root = node.dtype.label, whole_matrix.is_root(node)
        self._greatest = _GREATEST_BITS[self.dtype]
        self._least = 0 if self._is_root else -self._greatest - (self.dtype == "int64")

        sizes = [library.example_size(size) for size in (*axes.frame.batch, *axes.frame.sizes)]
        entries = math.prod(sizes[:-2]) * axes.width if axes.keeps_batch else 1
        has_room = entries << _LONG_DIGIT <= max(_FREE_COUNTS, 4 * entries * sum(sizes[-2:]))
        self._digit = _LONG_DIGIT if has_room else _SHORT_DIGIT
        self._shifts = [*range(8 * node.dtype.size - self._digit, 0, -self._digit), 0]
        self.count = all_pairs.pair_counts(library, axes)
        if self.dtype == "int64" and not library.is_tracing() and not self.count.all():
            raise ValueError(f"The {name} of no integers does not exist. Convert them to floats, to get NaN.")
        self._first_counts: Any = None

    def first_pass(self) -> reductions.Request:
        """The call that counts the leading digit of every key."""
        zeros = self.count * 0
        return self._pass(zeros + self._least, zeros + self._greatest, self._shifts[0])

    def _pass(self, low: Any, high: Any, shift: int) -> reductions.Request:
        """The call that counts the digit at `shift`, among the keys whose integers are from `low` to `high`."""
        library, axes = self._library, self._axes
        ends = [all_pairs.parameter(library, self._key(bits)) for bits in (low, high)]
        operands = [self._operand, all_pairs.channels(library, axes), *ends, of_number(shift)]
        return all_pairs.request(library, whole_matrix.digit_counts, operands, 1 << self._digit, axes.keeps_batch)

    def _key(self, bits: Any) -> Any:
        """Turn integers back into keys. A float's integer is the bits of its absolute value, with the float's sign."""
        library, bits = self._library, bits.clip(self._least, self._greatest)
        if self.dtype == "int64":
            return bits
        size = library.converted(abs(bits), self.dtype.replace("float", "int")).view(getattr(library.xp, self.dtype))
        return library.xp.where(bits < 0, -size, size)

    def _select(self, rank: Any) -> tuple[Any, Any]:
        """The key at a rank, and whether the next rank has it too."""
        library, half = self._library, 1 << self._digit - 1
        if self._first_counts is None:  # The first digit has a sign, so its upper half comes first.
            found = all_pairs.bin_totals(library, self._axes, self.first_pass())
            self._first_counts = library.xp.roll(found, half, -1)
        counts, low = self._first_counts, None
        for shift, next_shift in zip(self._shifts, [*self._shifts[1:], None], strict=True):
            ends = counts.cumsum(-1)
            is_below = ends <= rank[..., None]
            is_repeated = (is_below == (ends <= rank[..., None] + 1)).all(-1)
            digit, rank = is_below.sum(-1).clip(0, 2 * half - 1), rank - (counts * is_below).sum(-1)
            # The last digit overlaps the one before.
            low = (digit - half) * 2**shift if low is None else low | digit * 2**shift
            if next_shift is not None:
                counts = all_pairs.bin_totals(library, self._axes, self._pass(low, low | 2**shift - 1, next_shift))
        return self._key(low), is_repeated

    def _value(self, key: Any) -> Any:
        """The value that has a key, with its derivatives. It is NaN if some pair's is, or if there is no pair."""
        library, xp = self._library, self._library.xp
        if self.dtype != "int64":  # No pass counts a NaN.
            key = xp.where((self._first_counts.sum(-1) == self.count) & (self.count > 0), key, math.nan)
        return all_pairs.with_gradient(library, self._axes, self._operand, xp.sqrt(key) if self._is_root else key, key)

    def at(self, rank: Any) -> Any:
        """The value at a rank, counted from 0."""
        return self._value(self._select(rank)[0])

    def around(self, rank: Any, is_between: Any) -> tuple[Any, Any]:
        """The value at a rank, and that at the next rank where `is_between` holds, or else the same."""
        library, axes, (key, is_repeated) = self._library, self._axes, self._select(rank)
        following = key
        if 0 not in (axes.entries, axes.frame.sizes[0]):
            operands = [self._operand, all_pairs.parameter(library, key)]
            rows, _ = all_pairs.run(library, all_pairs.request(library, whole_matrix.next_keys, operands))
            following = library.xp.where(is_between & ~is_repeated, axes.over_rows(library.xp.amin, rows), key)
        return self._value(key), self._value(following)


def median(library: Library, operand: Formula, axes: Axes) -> Any:
    """The median of the kept pairs. Of two middle values, torch takes the lower and NumPy their mean."""
    selection = Selection(library, "median", operand, axes)
    dtype, rank = half_type([operand.node]) or selection.dtype, (selection.count - 1).clip(0) // 2
    if library.name == "torch":
        return axes.final(library.converted(selection.at(rank), dtype))
    dtype = "float64" if dtype == "int64" else dtype
    low, high = (library.converted(each, dtype) for each in selection.around(rank, selection.count % 2 == 0))
    with np.errstate(all="ignore"):
        return axes.final(np.where(low == high, low, np.mean([low, high], 0)))


def quantile(library: Library, operand: Formula, axes: Axes, q: Any, interpolation: str) -> Any:
    """The quantiles `q`, a number or a vector, whose axis then comes first."""
    if interpolation not in _INTERPOLATIONS:
        raise ValueError(f"interpolation must be one of {', '.join(_INTERPOLATIONS)}, not {interpolation!r}.")
    shares, is_vector = _shares(library, q)
    selection = Selection(library, "quantile", operand, axes)
    dtype = half_type([operand.node]) or selection.dtype
    if library.name == "numpy":  # Its dtype depends on that of `q`, and on the release.
        dtype = dtype_of(library.xp.quantile(np.zeros(2, dtype), q, method=interpolation))
    elif dtype == "int64" and interpolation in ("linear", "midpoint"):
        dtype = "float64"
    with np.errstate(all="ignore"):
        found = [library.converted(_quantile(library, selection, each, interpolation, dtype), dtype) for each in shares]
    return library.xp.stack([each.reshape(axes.shape) for each in found]) if is_vector else axes.final(found[0])


def _shares(library: Library, q: Any) -> tuple[list[Any], bool]:
    """Each of the quantiles that `q` asks for, and whether it is a vector."""
    if is_tensor(q) and library.name == "torch":
        shares, rank = list(q.reshape(-1)), q.ndim
        if library.is_tracing():
            library.leave_out("Checking q")
            numbers = [0] * len(shares)
        else:
            numbers = all_pairs.on_host(q.reshape(-1), "all entries share `q`. For several quantiles, pass a vector")
    elif library.is_tracing() and not hasattr(q, "__len__"):
        shares, rank, numbers = [q], 0, [q]
    else:
        array = np.asarray(q)
        shares, rank = [plain_number(each) for each in array.ravel()], array.ndim
        numbers = shares
    if rank > 1 or not numbers or not all(number is not None and 0 <= number <= 1 for number in numbers):
        raise ValueError(f"q must be a number from 0 to 1, or a vector of one or more such numbers, not {q!r}.")
    return shares, rank == 1


def _quantile(library: Library, selection: Selection, share: Any, interpolation: str, dtype: str) -> Any:
    xp, last = library.xp, (selection.count - 1).clip(0)
    position = library.converted(last, "float64") * share
    if library.name == "torch" and selection.dtype == "float32":
        # torch rounds the position to the values' dtype, and refuses more values than that can count.
        narrow = library.converted(library.converted(last, "float32") * share, "float32")
        position = xp.where(last < 2**24, library.converted(narrow, "float64"), position)

    def rank(rounded: Any) -> Any:
        return xp.minimum(library.converted(rounded, "int64"), last)

    if rounding := {"lower": xp.floor, "higher": xp.ceil, "nearest": xp.round}.get(interpolation):
        return selection.at(rank(rounding(position)))
    below = rank(xp.floor(position))
    real = "float32" if dtype in (*HALVES, "float32") else "float64"
    low, high = (library.converted(each, real) for each in selection.around(below, position > below))
    weight = library.converted(position - below if interpolation == "linear" else xp.full_like(position, 0.5), real)
    # From the nearer end, as both libraries do.
    return xp.where(weight < 0.5, low + (high - low) * weight, high - (high - low) * (1 - weight))
