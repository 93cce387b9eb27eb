"""Soft dynamic time warping, whose table is filled cell by cell in loops of its own.

Its derivative is a linear recurrence over the table, and that of a linear recurrence is one in the other direction.
These two nodes therefore give derivatives of every order.
"""

import functools
from typing import NamedTuple

from portalazy._compiler.functions.composites import matvecmult, outer_difference, padded, vecmatmult
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node, constant, make
from portalazy._compiler.ir.ops import add, apply, both, div, exp, le, log, lt, mul, ne, sub, where
from portalazy._compiler.ir.promotion import common_dtype, promote
from portalazy._compiler.ir.vector_ops import expand, extract, iota, reduce


def soft_dtw(x: Node, y: Node, gamma: Node) -> Node:
    if gamma.width != 1:
        raise ValueError(f"softdtw_sqdist needs a scalar gamma, not a vector of length {gamma.width}.")
    return _recurrence(DtwShape(x.width, y.width, keeps_table=False), 1, x, y, gamma)


class DtwShape(NamedTuple):
    """The table of soft DTW. Cell (i, j) is `(x[i] - y[j]) ** 2` plus the soft minimum of the three cells before it."""

    rows: int
    columns: int
    keeps_table: bool  # If not, the result is the last cell alone, and two rows of memory are enough.

    @property
    def cost(self) -> int:
        return 50 * self.rows * self.columns

    def adjoints(self, g: Node, result: Node, x: Node, y: Node, gamma: Node) -> tuple[Node, ...]:
        cells, offsets = self.rows * self.columns, (1, self.columns, self.columns + 1)
        table = result if self.keeps_table else _recurrence(self._replace(keeps_table=True), cells, x, y, gamma)
        has_left, has_above = ne(apply("fmod", iota(cells), self.columns), 0), le(self.columns, iota(cells))
        exists = has_left, has_above, both(has_left, has_above)
        shares, entropy = _softmin_slopes(_delayed(table, offsets), exists, gamma)
        seed = expand(g, cells) if self.keeps_table else padded(g, cells - 1, cells)
        to_cells = _recurrence(Sweep(cells, offsets, is_backward=True), cells, seed, *shares)
        to_differences, two = mul(to_cells, outer_difference(x, y)), constant(2, result.dtype)
        to_x, to_y = matvecmult(to_differences, expand(two, y.width)), vecmatmult(expand(two, x.width), to_differences)
        return to_x, mul(to_y, -1), mul(reduce(mul(to_cells, entropy)), -1)


class Sweep(NamedTuple):
    """A linear recurrence: `out[k] = b[k] + sum(weights[d][k] * out[k - offsets[d]])`, or its transpose if backward."""

    length: int
    offsets: tuple[int, ...]
    is_backward: bool

    @property
    def cost(self) -> int:
        return 2 * len(self.offsets) * self.length

    def adjoints(self, g: Node, result: Node, b: Node, *weights: Node) -> tuple[Node, ...]:
        opposite = self._replace(is_backward=not self.is_backward)
        to_b = _recurrence(opposite, self.length, expand(g, self.length), *weights)
        forward, backward = (to_b, result) if self.is_backward else (result, to_b)
        return to_b, *(mul(backward, earlier) for earlier in _delayed(forward, self.offsets))


def _recurrence(kind: DtwShape | Sweep, width: int, *operands: Node) -> Node:
    dtype = common_dtype(operands, DType.FLOAT32)
    return make("recurrence", tuple(promote(operand, dtype) for operand in operands), dtype, width, kind)


def _delayed(x: Node, offsets: tuple[int, ...]) -> list[Node]:
    """For each offset, the vector of `x[k - offset]`, with 0 before the start."""
    longest = max(offsets)
    whole = padded(x, longest, longest + x.width)
    return [extract(whole, longest - offset, x.width) for offset in offsets]


def _softmin_slopes(predecessors: list[Node], exists: tuple[Node, ...], gamma: Node) -> tuple[list[Node], Node]:
    """The derivatives of a soft minimum: each predecessor's share, and the shares' entropy (minus that in gamma)."""
    least = constant(float("inf"), gamma.dtype)
    for value, is_there in zip(predecessors, exists, strict=True):
        least = where(both(is_there, lt(value, least)), value, least)
    least = apply("frozen", least)
    logits = [
        mul(where(is_there, sub(least, value), 0), div(1, gamma))
        for value, is_there in zip(predecessors, exists, strict=True)
    ]
    terms = [where(is_there, exp(logit), 0) for logit, is_there in zip(logits, exists, strict=True)]
    total = functools.reduce(add, terms)
    shares = [mul(term, apply("reciprocal_or_zero", total)) for term in terms]
    return shares, sub(log(where(ne(total, 0), total, 1)), functools.reduce(add, map(mul, shares, logits)))
