"""Nearest neighbours in many dimensions: a dot product finds a few candidates, and the formula itself ranks them.

`|y|²/2 - x·y` orders a row's columns as the distance does, in half the instructions, but rounds far worse. So each row
gets a proof that no other column could have won. See `_runtime/strategies/knn_prefilter.py`.

The formula may be any function of one Euclidean distance, of the row and of parameters. The dot product gives a least
squared distance for the columns that are not candidates, and interval arithmetic turns that into a bound on the
formula. Values and ties are therefore those of the formula as written.
"""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from portalazy._compiler.analysis.bounds import Intervals
from portalazy._compiler.analysis.ranges import Ranges, classed_inputs
from portalazy._compiler.functions.composites import dot, sqnorm
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.domains import unchecked_gather
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, Node
from portalazy._compiler.ir.interval import Interval, any_of, negation
from portalazy._compiler.ir.monoids import Sum, TopK
from portalazy._compiler.ir.op_facts import Kind
from portalazy._compiler.ir.op_table import op_of
from portalazy._compiler.ir.ops import add, apply, both, lt, mul, square, sub, where
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.ir.vector_ops import sum_block
from portalazy._compiler.transforms.hoisting import Part, part_of
from portalazy._compiler.transforms.normal_form import Scaling, unscaled

_MIN_WIDTH = 32
_MIN_SPARE_CANDIDATES = 4
FIRST_OTHER_SLOT = 5  # The Programs read x and y from slots 0 and 1, and the filter's own arrays from the next three.


class Filter(NamedTuple):
    """The Programs of a search for the nearest columns `y` to each row `x`."""

    x: Node
    y: Node
    parts: tuple[Part | None, Part | None]  # How to compute x and y, where they are not inputs.
    others: tuple[Node, ...]  # The formula's other inputs, which the Programs read from `FIRST_OTHER_SLOT` on.
    largest: bool  # Whether the search is for the formula's largest values.
    candidates: int  # How many are kept for each row.
    plain: Program  # The original search.
    norms: tuple[Program, Program]  # The squared norms of x and of y, each read as the rows in slot 0.
    scores: Program  # Finds the candidates. It reads x, y and y's squared norms.
    # Ranks the candidates. It reads x, y, the table of candidates, each row's start in that table, and as its columns
    # the numbers 0, 1, ... of a row's candidates.
    ranking: Program
    # From a least squared distance for each row, in slot 2: the best value that the formula can have, or NaN if that is
    # not known. None if the formula is the squared distance itself.
    bound: Program | None
    is_monotone: bool  # Whether the formula is known never to get better with the distance, whatever its inputs are.
    # `error * (|x| + |y|)²` bounds the sum of all rounding errors: in a score, in centring, and in the formula.
    error: float


class _Distance(NamedTuple):
    """A sum of squared differences between a row and a column, perhaps scaled before and after they are squared."""

    total: Node
    x: Node
    y: Node
    offset: Node | None  # A scalar that is first added to each difference, as `F.pairwise_distance` does.
    before: list[Scaling]
    after: list[Scaling]


@cache
def filter_for(original: Program, on_tensor_cores: bool, classes: tuple[int, ...]) -> Filter | None:
    """The Filter for a Program, or None unless that is a search by a function of a distance between long vectors.

    `classes` are those of its `classed_inputs`. Their signs can show that the search is for the farthest columns.
    """
    fold = original.sinks[0]
    if len(original.sinks) > 1 or original.conditions or not isinstance(fold, Fold) or not fold.counts_columns:
        return None
    monoid, distance = fold.monoid, _only_distance(original)
    if not (isinstance(monoid, TopK) and fold.channels == 1 and fold.dtype.is_float and distance):
        return None
    total, x, y, offset, before, after = distance
    # A placeholder. As a pair's value it gets true quotients from the interval rules, which allow infinite divisors.
    least = graph.array_input(-1, total.dtype.label, 1, PAIR)
    ranges = Ranges(dict(zip((leaf.attr.slot for leaf in classed_inputs(original)), classes, strict=True)))
    far = _values_beyond(least, fold.values[0], distance, ranges)
    best, worst = far.ends[::-1] if monoid.largest else far.ends
    if least not in graph.inputs([best]):
        return None  # The best value is at an infinite distance.
    bound = apply("exact", where(far.unknown, math.nan, best))

    row, column = _as_input(x, 0), _as_input(y, 1)
    rest = graph.walk([*fold.values], lambda node: node is not total.args[0])
    rest += graph.inputs(filter(None, [offset, *(step.scalar for step in before + after)]))
    others = tuple(dict.fromkeys(node for node in rest if node.op == "input"))
    moved = {leaf: graph.moved_input(leaf, slot, leaf.axes) for slot, leaf in enumerate(others, FIRST_OTHER_SLOT)}
    moved |= {x: row, least: graph.moved_input(least, 2, ROW)}
    place = add(graph.array_input(3, "int64", 1, ROW), graph.array_input(4, "int64", 1, COLUMN))
    name = unchecked_gather(graph.table_input(2, "int64", 1), place, 1)
    candidate = unchecked_gather(graph.table_input(1, column.attr.storage, y.width), name, y.width)
    is_bare = fold.values[0].args == (total,) and not (offset or before or after)

    count = monoid.count + max(_MIN_SPARE_CANDIDATES, monoid.count // 8)
    score = sub(mul(graph.array_input(2, x.dtype.label, 1, COLUMN), 0.5), apply("estimate", dot(row, column)))
    # A comparison can turn a distance of NaN into any value, so such columns must be candidates.
    hides_nan = any(node.axes == PAIR and (node.op == "sign" or not node.dtype.is_float) for node in rest)
    of_x, of_y = (program(Fold(Sum(), (sqnorm(graph.moved_input(leaf, 0, ROW)),))) for leaf in (row, column))
    block = sum_block(x.width) or x.width
    # On tensor cores, a product of high and low parts loses 10 eps of |x| |y|, and the longest chain of truncated sums
    # loses 96. A score counts half of that.
    truncation = 53 + x.width // 32 if on_tensor_cores and x.dtype == DType.FLOAT32 else 0
    return Filter(
        x,
        y,
        (None if x.op == "input" else part_of([x]), None if y.op == "input" else part_of([y])),
        others,
        monoid.largest,
        count,
        program(replace(fold, values=graph.substitute(fold.values, moved | {y: column}))),
        (of_x, of_y),
        program(Fold(TopK(count, nan_wins=monoid.nan_wins or hides_nan), (score,))),
        program(replace(fold, values=(*graph.substitute(fold.values, moved | {y: candidate}), name))),
        None if is_bare else program(Fold(Sum(one_term=True), graph.substitute([bound], moved))),
        least not in graph.inputs([worst]),
        (block + x.width // block + 16 + truncation) * float(np.finfo(x.dtype.label).eps),
    )


def _as_input(operand: Node, slot: int) -> Node:
    if operand.op == "input":
        return graph.moved_input(operand, slot, operand.axes)
    return graph.array_input(slot, operand.dtype.label, operand.width, operand.axes)


def _only_distance(search: Program) -> _Distance | None:
    """The one long distance through which the formula depends on the column, if there is one."""
    if any(op_of(node).kind is Kind.LOOKUP or (node.op == "input" and node.attr.placement) for node in search.nodes):
        return None
    total = next((node for node in search.nodes if node.op == "reduce" and node.axes == PAIR), None)
    if total is None or total.attr != "add" or not total.dtype.is_float:
        return None
    squares, after = unscaled(total.args[0], lambda scalar: not scalar.axes & COLUMN)
    if squares.op != "square":
        return None
    difference, before = unscaled(squares.args[0], lambda scalar: not scalar.axes & COLUMN)
    offset = None
    if difference.op == "add" and difference.args[1].width == 1 and not difference.args[1].axes & COLUMN:
        difference, offset = difference.args
    if difference.op != "sub":
        return None
    x, y = sorted(difference.args, key=lambda operand: operand.axes)
    if (x.axes, y.axes) != (ROW, COLUMN) or min(x.width, y.width) < _MIN_WIDTH:
        return None
    if any(node.axes & COLUMN and not node.args for node in graph.walk(search.roots, lambda node: node is not total)):
        return None
    return _Distance(total, x, y, offset, before, after)


def _values_beyond(least: Node, value: Node, distance: _Distance, ranges: Ranges) -> Interval:
    """Bounds on the formula's value at a squared distance of `least` or more."""
    total, x, _, offset, before, after = distance
    infinity = graph.constant(math.inf, total.dtype)
    # The sum is a size, which is bounded here, times the signs of the factors that follow the square.
    size = graph.make("sum", (), total.dtype, 1, axes=PAIR)
    signed = size
    for op, scalar in after:
        signed = mul(signed, apply("sign", scalar)) if scalar else apply(op, signed)
    steps = [step for step in before for _ in range(2)] + after
    factors = [(op, apply("abs", scalar)) for op, scalar in steps if scalar]
    may_be_nan = any_of(*(negation(both(lt(0, factor), lt(factor, infinity))) for _, factor in factors))
    if offset:
        least = _least_with_offset(least, offset, x.width)
        may_be_nan = any_of(may_be_nan, negation(lt(apply("abs", offset), infinity)))
    intervals = Intervals((), (), ranges)
    intervals.assume(size, Interval(_least_size(least, factors, x.width), infinity, may_be_nan, sign=1))
    return intervals.of(*graph.substitute([value], {total: signed}))


def _least_with_offset(least: Node, offset: Node, width: int) -> Node:
    """A lower bound on a squared norm after `offset` is added to each entry, by the triangle inequality."""
    limits = np.finfo(least.dtype.label)
    margin = 8 * float(limits.eps)
    length = sub(mul(apply("sqrt", least), 1 - margin), mul(apply("abs", offset), math.sqrt(width) * (1 + margin)))
    return apply("relu", sub(mul(square(apply("relu", length)), 1 - margin), 8 * width * float(limits.tiny)))


def _least_size(least: Node, factors: list[tuple[str, Node]], width: int) -> Node:
    """A lower bound on a sum of squares whose terms are multiplied or divided by these, given one on the plain sum."""
    limits = np.finfo(least.dtype.label)
    for op, factor in factors:
        # The sum can overflow where its terms do not. Each term is rounded, and may underflow.
        scaled = apply("minimum", apply(op, least, factor), float(limits.max) / 2)
        least = apply("relu", sub(mul(scaled, 1 - 8 * float(limits.eps)), 8 * width * float(limits.tiny)))
    return least
