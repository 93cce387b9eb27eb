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

from portalazy._compiler.analysis.ranges import Ranges, classed_inputs
from portalazy._compiler.functions.composites import dot, sqnorm
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.domains import unchecked_gather
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, Node
from portalazy._compiler.ir.monoids import Sum, TopK
from portalazy._compiler.ir.op_facts import Kind
from portalazy._compiler.ir.op_table import op_of
from portalazy._compiler.ir.ops import add, apply, mul, sub, where
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.ir.vector_ops import sum_block
from portalazy._compiler.transforms.distances import only_distance, values_beyond
from portalazy._compiler.transforms.hoisting import Part, part_of

_MIN_WIDTH = 32
_MIN_SPARE_CANDIDATES = 4
FIRST_OTHER_SLOT = 5  # The Programs read x and y from slots 0 and 1, and the filter's own arrays from the next three.


class Filter(NamedTuple):
    """The Programs of a search for the nearest columns `y` to each row `x`."""

    x: Node
    y: Node
    parts: tuple[Part | None, Part | None]  # How to compute x and y, where they are not inputs.
    weighted: tuple[Part, ...]  # If the distance has weights: how to compute the two points that the dot product reads.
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


@cache
def filter_for(original: Program, on_tensor_cores: bool, classes: tuple[int, ...]) -> Filter | None:
    """The Filter for a Program, or None unless that is a search by a function of a distance between long vectors.

    `classes` are those of its `classed_inputs`. Their signs can show that the search is for the farthest columns.
    """
    fold = original.sinks[0]
    if len(original.sinks) > 1 or original.conditions or not isinstance(fold, Fold) or not fold.counts_columns:
        return None
    if any(op_of(node).kind is Kind.LOOKUP or (node.op == "input" and node.attr.placement) for node in original.nodes):
        return None
    monoid, distance = fold.monoid, only_distance(original)
    if not (isinstance(monoid, TopK) and fold.channels == 1 and fold.dtype.is_float and distance):
        return None
    total, x, y, _, weights, _, _ = distance
    if x.width < _MIN_WIDTH:
        return None
    # A placeholder. As a pair's value it gets true quotients from the interval rules, which allow infinite divisors.
    least = graph.array_input(-1, total.dtype.label, 1, PAIR)
    ranges = Ranges(dict(zip((leaf.attr.slot for leaf in classed_inputs(original)), classes, strict=True)))
    far = values_beyond(least, fold.values[0], distance, ranges)
    best, worst = far.ends[::-1] if monoid.largest else far.ends
    if least not in graph.inputs([best]):
        return None  # The best value is at an infinite distance.
    bound = apply("exact", where(far.unknown, math.nan, best))

    row, column = _as_input(x, 0), _as_input(y, 1)
    rest = graph.walk([*fold.values], lambda node: node is not total.args[0])
    rest += graph.inputs(distance.parameters)
    others = tuple(dict.fromkeys(node for node in rest if node.op == "input"))
    moved = {leaf: graph.moved_input(leaf, slot, leaf.axes) for slot, leaf in enumerate(others, FIRST_OTHER_SLOT)}
    moved |= {x: row, least: graph.moved_input(least, 2, ROW)}
    place = add(graph.array_input(3, "int64", 1, ROW), graph.array_input(4, "int64", 1, COLUMN))
    name = unchecked_gather(graph.table_input(2, "int64", 1), place, 1)
    candidate = unchecked_gather(graph.table_input(1, column.attr.storage, y.width), name, y.width)
    is_bare = fold.values[0].args == (total,) and not (distance.parameters or distance.after)

    count = monoid.count + max(_MIN_SPARE_CANDIDATES, monoid.count // 8)
    weighted = [weights.applied_to(point) for point in (x, y) if weights]
    near = [_as_input(point, slot) for slot, point in enumerate(weighted)] or [row, column]
    score = sub(mul(graph.array_input(2, x.dtype.label, 1, COLUMN), 0.5), apply("estimate", dot(*near)))
    # A comparison can turn a distance of NaN into any value, so such columns must be candidates.
    hides_nan = any(node.axes == PAIR and (node.op == "sign" or not node.dtype.is_float) for node in rest)
    of_x, of_y = (program(Fold(Sum(), (sqnorm(graph.moved_input(leaf, 0, ROW)),))) for leaf in near)
    block = sum_block(x.width) or x.width
    # On tensor cores, a product of high and low parts loses 10 eps of |x| |y|, and the longest chain of truncated sums
    # loses 96. A score counts half of that.
    truncation = 53 + x.width // 32 if on_tensor_cores and x.dtype == DType.FLOAT32 else 0
    return Filter(
        x,
        y,
        (None if x.op == "input" else part_of([x]), None if y.op == "input" else part_of([y])),
        tuple(part_of([point]) for point in weighted),
        others,
        monoid.largest,
        count,
        program(replace(fold, values=graph.substitute(fold.values, moved | {y: column}))),
        (of_x, of_y),
        program(Fold(TopK(count, nan_wins=monoid.nan_wins or hides_nan), (score,))),
        program(replace(fold, values=(*graph.substitute(fold.values, moved | {y: candidate}), name))),
        None if is_bare else program(Fold(Sum(one_term=True), graph.substitute([bound], moved))),
        least not in graph.inputs([worst]) and not weights,
        (block + x.width // block + 16 + truncation) * float(np.finfo(x.dtype.label).eps),
    )


def _as_input(operand: Node, slot: int) -> Node:
    if operand.op == "input":
        return graph.moved_input(operand, slot, operand.axes)
    return graph.array_input(slot, operand.dtype.label, operand.width, operand.axes)
