"""Moves what is linear, and the same for every column, out of a sum: the sum of `W h + c` is `W` times that of `h`.

A network's last layer and the gradient of its weights then cost once for each row.

Where a factor is moved past a weight, as `W` is in `s * (W h)`, the sum is left with the product `s * h`,
which the formula never forms and which could underflow. So the weight is multiplied by a large power of two, the boost,
and the result is divided by it. That is exact, and keeps every product at least as large as the formula's own.

The two forms then differ beyond rounding only where the factored one is not finite, where the factors exceed the boost,
or where a layer cancels most of the sums, whose rounding then shows. The factored form reports these cases, and the
caller then runs the original.
"""

import functools
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.ops import add, apply, div, mul, sub
from portalazy._compiler.ir.program import Fold, Program, cost, program
from portalazy._compiler.ir.vector_ops import concat, reduce

_MAX_DEPTH = 8
_MAX_COST = 0.8  # The factored form may cost at most this fraction of the original, for each pair.
_BOOSTS = {DType.FLOAT32: 2.0**32, DType.FLOAT64: 2.0**128}
_MAX_CANCELLATION = 256  # Random weights cancel by about the square root of a layer's width.
_WIDEST_ROW_OF_A_TOTAL = 256


class Factored(NamedTuple):
    """A Program in two steps: sums over the pairs, then the linear maps that were moved out of them."""

    inner: Program  # Over the pairs: the sums that are left, and then the original's other sinks.
    # Over one column. It reads those sums from further slots, and ends with totals that are at most 0 if all is well.
    outer: Program
    changed: tuple[int, ...]  # The positions of the original's sinks whose results `outer` gives.


class _Pulled(NamedTuple):
    """A sum over the columns, with some of its linear operations moved outside."""

    outer: Node  # It has a `sum` node for each of the inner sums.
    saving: int  # Instructions saved for each pair, if nothing else needs what was moved.
    gain: Node | None = None  # A bound on how much the factors that were moved past a scale enlarge a term.


# Scalars that may vary with the column, outermost first. Their own product could underflow where the formula does not.
_Scales = tuple[Node, ...]


def _plain_sum(node: Node, scales: _Scales) -> _Pulled:
    """The sum of `node` times the `scales` (and the boost, if there are any), with nothing moved out."""
    boosted = [mul(scale, _BOOSTS[scale.dtype]) for scale in scales[-1:]]
    term = functools.reduce(lambda inner, scale: mul(scale, inner), reversed([*scales[:-1], *boosted]), node)
    return _Pulled(graph.make("sum", (), node.dtype, node.width, term, axes=ROW), 0)


def _unboosted(pulled: _Pulled) -> _Pulled:
    return pulled._replace(outer=mul(pulled.outer, 1 / _BOOSTS[pulled.outer.dtype]))


def _with_gain(gain: Node | None, factor: Node, is_divisor: bool = False, terms: int = 1) -> Node:
    """`gain` times a bound on how much `factor` can enlarge a value. Each result entry adds up `terms` products."""
    size = apply("abs", factor)
    largest = div(1, reduce(size, "minimum")) if is_divisor else mul(reduce(size, "maximum"), terms)
    at_least_one = apply("maximum", largest, graph.constant(1, factor.dtype))
    return at_least_one if gain is None else mul(gain, at_least_one)


def _may_leave(node: Node) -> bool:
    """Whether the node can be computed outside the sum. A lookup cannot: only pairs that use an index may check it."""
    return not node.axes & COLUMN and all(each.op not in ("check", "gather") for each in graph.walk([node]))


def _scalar_apart(product: Node, scales: _Scales) -> tuple[Node, _Scales]:
    """Take a scalar that varies with the column out of a matrix product's operand, and add it to the scales.

    A weight's gradient is the product of `s * g_i` and `h`. Once `s` has moved to `h`, `g_i` can leave the sum.
    """
    for side, operand in enumerate(product.args):
        for scalar, vector in (operand.args, operand.args[::-1]) if operand.op == "mul" else ():
            if scalar.width == 1 < vector.width and scalar.axes & COLUMN and _may_leave(vector):
                args = (vector, product.args[1]) if side == 0 else (product.args[0], vector)
                return graph.with_args(product, args), (*scales, scalar)
    return product, scales


def _pull(node: Node, scales: _Scales, depth: int) -> _Pulled:
    """The sum of `node` times the `scales`, with as many operations moved out as pays, down to `depth` levels."""
    best = _plain_sum(node, scales)
    if not depth:
        return best
    candidates = [(node, scales)]
    if node.op == "contract":
        candidates = [_scalar_apart(node, scales)]
    elif node.op == "mul" and not any(map(_may_leave, node.args)):
        pairs = (node.args, node.args[::-1])
        candidates = [(vector, (*scales, scalar)) for scalar, vector in pairs if scalar.width == 1]
    elif node.op == "div" and node.args[1].width == 1 < node.width and not any(map(_may_leave, node.args)):
        # A reciprocal that overflows spoils the result, which is reported. The smallest one loses only two bits.
        candidates = [(node.args[0], (*scales, div(1, node.args[1])))]
    for part, its_scales in candidates:
        found = _pull(part, its_scales, depth - 1) if part in node.args else _pull_operation(part, its_scales, depth)
        if found and found.saving > best.saving:
            best = _unboosted(found) if its_scales and not scales else found
    return best


def _pull_operation(node: Node, scales: _Scales, depth: int) -> _Pulled | None:
    """As `_pull`, with the node's own operation moved out. None unless it is linear in the one operand that varies."""
    fixed = list(map(_may_leave, node.args))
    if fixed.count(False) != 1:
        return None
    varying = node.args[fixed.index(False)]
    factor = node.args[fixed.index(True)] if any(fixed) else None
    if node.op in ("mul", "contract", "neg", "expand") or (node.op == "div" and fixed[1]):
        outer, saving, gain = _pull(varying, scales, depth - 1)
        # Adding a product to a sum is one instruction, whatever its sign.
        saving += (0 if node.op in ("mul", "neg") else cost(node)) + node.width - varying.width
        outer = graph.with_args(node, tuple(outer if arg is varying else arg for arg in node.args))
    elif node.op in ("add", "sub") and factor and varying.op == "contract":
        # Only a layer's bias: the sums of x_i and of -y_j, taken apart, would cancel far from the origin.
        outer, saving, gain = _pull(varying, scales, depth - 1)
        if not saving:
            return None
        count = _plain_sum(graph.constant(1, node.dtype), scales).outer
        outer = apply(node.op, *(outer if arg is varying else mul(factor, count) for arg in node.args))
        saving += node.width
    else:
        return None
    if scales and factor:
        gain = _with_gain(gain, factor, node.op == "div", node.attr.inner if node.op == "contract" else 1)
    return _Pulled(outer, saving, gain)


@cache
def factored(original: Program, slot: int) -> Factored | None:
    """The Program with linear maps moved after its sums, or None if that saves little. New inputs start at `slot`."""
    if original.column_bytes or any(len(fold.results) > 1 for fold in original.folds):
        return None
    pulled = {
        number: found
        for number, fold in enumerate(original.folds)
        if fold.monoid == Sum() and fold.dtype.is_float and (found := _pull(fold.values[0], (), _MAX_DEPTH)).saving
        if not _stores_much(fold, found.outer)
    }
    if not pulled:
        return None
    new: dict[Node, Node] = {}
    sums: list[Fold] = []

    def read_sum(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op != "sum":
            return graph.with_args(node, args)
        sums.append(Fold(Sum(), (node.attr,)))
        return graph.array_input(slot + len(sums) - 1, node.dtype.label, node.width, ROW)

    graph.rewrite((found.outer for found in pulled.values()), read_sum, done=new)
    others = [sink for number, sink in enumerate(original.sinks) if number not in pulled]
    inner = program(*sums, *others, conditions=original.conditions)
    if _work(inner) > _MAX_COST * _work(original):
        return None
    finished = [replace(original.folds[number], values=(new[found.outer],)) for number, found in pulled.items()]
    # Each of these is 0 if all is well, and else positive or NaN.
    signs = [reduce(mul(fold.values[0], 0)) for fold in finished]
    signs += [apply("relu", sub(gain, _BOOSTS[gain.dtype])) for _, _, gain in pulled.values() if gain]
    excesses = [_excess_cancellation(found.outer, new) for found in pulled.values() if _may_cancel(found.outer)]
    failure_signs = concat(functools.reduce(add, signs), *excesses)
    return Factored(inner, program(*finished, Fold(Sum(), (failure_signs,), UNIFORM, keeps_batch=False)), tuple(pulled))


def _after_sums(outers: list[Node]) -> list[Node]:
    """The `sum` nodes, and the nodes computed from them. Any other operand of these is a factor."""
    found: dict[Node, None] = {}
    for node in graph.walk(outers):
        if node.op == "sum" or any(arg in found for arg in node.args):
            found[node] = None
    return list(found)


def _stores_much(fold: Fold, outer: Node) -> bool:
    """Whether a long parameter's gradient would be stored for each row."""
    widest = max(node.width for node in _after_sums([outer]) if node.op == "sum")
    return fold.keeps == UNIFORM and widest >= fold.channels > _WIDEST_ROW_OF_A_TOTAL


def _may_cancel(outer: Node) -> bool:
    """Whether the operations after the sums add terms, which could cancel."""
    nodes = _after_sums([outer])
    return any(node.op in ("add", "sub") or (node.op == "contract" and node.attr.inner > 1) for node in nodes)


def _excess_cancellation(outer: Node, new: dict[Node, Node]) -> Node:
    """A value that is positive if the operations after the sums cancel too much.

    Only its total over all rows is judged, since a few entries always cancel by chance.
    """
    after_sums = set(_after_sums([outer]))

    def magnitude(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "sum":
            return apply("abs", new[node])
        args = tuple(arg if old in after_sums else apply("abs", old) for old, arg in zip(node.args, args, strict=True))
        return args[0] if node.op == "neg" else add(*args) if node.op == "sub" else graph.with_args(node, args)

    (size,) = graph.rewrite([outer], magnitude, after_sums.__contains__)
    return sub(div(reduce(size), _MAX_CANCELLATION), reduce(apply("abs", new[outer])))


def _work(whole: Program) -> int:
    """The Program's `pair_cost`, less the products that fuse with their sums."""
    return whole.pair_cost - sum(value.width for value in whole.values if value.op == "mul" and value.axes & COLUMN)
