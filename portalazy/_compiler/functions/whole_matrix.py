"""The Programs behind results over all pairs: histograms, the passes of a quantile, and the gradient of an extreme.

Each function takes nodes and then settings. `value` has been promoted to the type of its results.

A *key* is what a kernel compares in the place of a value. It is the value itself, or else the operand of its square
root, which has the same order. A correctly rounded root would take longer than all the rest of a distance.
"""

import math
from typing import Literal

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import UNIFORM, Node, constant
from portalazy._compiler.ir.histogram import ONE, Histogram
from portalazy._compiler.ir.monoids import Sum, TopK
from portalazy._compiler.ir.ops import add, apply, both, either, eq, le, lt, mul, ne, sub, where
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.ir.promotion import cast, promote
from portalazy._compiler.ir.vector_ops import expand, iota, reduce

# A function of the keys under which a histogram's edges are evenly spaced.
Spacing = Literal["linear", "sqrt", "log"]


def is_root(value: Node) -> bool:
    return value.op == "sqrt"


def _key(value: Node) -> Node:
    return apply("exact", value.args[0] if is_root(value) else value)


def _entry(vector: Node, channel: Node) -> Node:
    """One entry of a vector, which may differ between batch entries. A scalar stands for all entries."""
    return vector if vector.width == 1 else reduce(where(eq(iota(vector.width), channel), vector, 0))


def _in_range(
    monoid: Histogram, weight: Node, key: Node, others: tuple[Node, ...], low: Node, high: Node, keeps_batch: bool
) -> Program:
    """The histogram of the keys from `low` to `high`. As a condition, that range lets a tree skip the other pairs."""
    fold = Fold(monoid, (weight, key, *others), UNIFORM, keeps_batch)
    return program(fold, conditions=(both(le(low, key), le(key, high)),))


def histogram(
    value: Node,
    weight: Node,
    channel: Node,
    table: Node,
    count: Node,
    low: Node,
    high: Node,
    scale: Node,
    offset: Node,
    margin: Node,
    capacity: int,
    spacing: Spacing | None,
    keeps_batch: bool,
) -> Program:
    """The sums of `weight` in `count` bins, whose least keys are in `table`.

    With a `spacing`, that function of a key, times `scale` and plus `offset`, estimates its bin: see `Histogram`.
    """
    key, others = _entry(_key(value), channel), [table, count]
    if spacing:
        real = key if key.dtype.is_float else cast(key, DType.FLOAT32)
        position = add(mul(real if spacing == "linear" else apply(spacing, real), scale), offset)
        others += position, promote(margin, position.dtype)
    monoid = Histogram(capacity, "estimate" if spacing else "search")
    return _in_range(monoid, _entry(weight, channel), key, tuple(others), low, high, keeps_batch)


def digit_counts(
    value: Node, channel: Node, low: Node, high: Node, shift: Node, capacity: int, keeps_batch: bool
) -> Program:
    """One pass of a radix selection: among the keys from `low` to `high`, how many have each digit at `shift`."""
    key, low, high = (_entry(each, channel) for each in (_key(value), low, high))
    return _in_range(Histogram(capacity, "digit"), ONE, key, (shift,), low, high, keeps_batch)


def extremes(value: Node, largest: bool) -> Program:
    """Each row's least or greatest value. NaN wins."""
    return program(Fold(TopK(largest=largest), (apply("exact", value),)))


def next_keys(value: Node, bound: Node) -> Program:
    """Each row's least key above `bound`."""
    key = _key(value)
    return extremes(where(lt(bound, key), key, math.inf if key.dtype.is_float else 2**63 - 1), largest=False)


def ties(value: Node, target: Node, origin: Node, by_key: bool) -> Program:
    """For the pairs whose value or key is `target`: each row's sum of `value - origin`, and their number."""
    compared = _key(value) if by_key else apply("exact", value)
    is_tie = either(eq(compared, target), both(ne(compared, compared), ne(target, target)))
    terms = where(is_tie, sub(value, origin), 0), where(is_tie, constant(1, value.dtype), 0)
    some_entry = is_tie if is_tie.width == 1 else lt(0, reduce(is_tie))
    return program(*(Fold(Sum(), (expand(term, value.width),)) for term in terms), conditions=(some_entry,))
