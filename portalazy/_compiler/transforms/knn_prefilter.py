"""Nearest neighbours in many dimensions: a dot product finds a few candidates, and the formula itself ranks them.

`|y|²/2 - x·y` orders a row's columns as the distance does, in half the instructions, but rounds far worse. So each row
gets a proof that no other column could have won. See `_runtime/strategies/knn_prefilter.py`.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from portalazy._compiler.functions.composites import dot, sqnorm
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.domains import unchecked_gather
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.monoids import Sum, TopK
from portalazy._compiler.ir.ops import add, apply, mul, sub
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.ir.vector_ops import sum_block

_MIN_WIDTH = 32
_MIN_SPARE_CANDIDATES = 4


class Filter(NamedTuple):
    """The Programs of a search for the nearest columns `y` to each row `x`."""

    x: Node
    y: Node
    is_root: bool  # Whether the formula is the distance, and not its square.
    candidates: int  # How many are kept for each row.
    plain: Program  # The original search, which reads x and y.
    norms: tuple[Program, Program]  # The squared norms of x and of y, each read as the rows in slot 0.
    scores: Program  # Finds the candidates. It reads x, y and y's squared norms.
    # Ranks the candidates. It reads x, y, the table of candidates, each row's start in that table, and as its columns
    # the numbers 0, 1, ... of a row's candidates.
    ranking: Program
    # `error * (|x| + |y|)²` bounds the sum of all rounding errors: in a score, in centring, and in the formula.
    error: float


@cache
def filter_for(original: Program, on_tensor_cores: bool = False) -> Filter | None:
    """The Filter for a Program, or None unless that is a search by Euclidean distance between long vectors."""
    fold = original.sinks[0]
    if len(original.sinks) > 1 or original.conditions or not isinstance(fold, Fold) or not fold.counts_columns:
        return None
    monoid, nodes = fold.monoid, [node for node in original.nodes if node.op not in ("input", "exact")]
    is_root = [node.op for node in nodes[3:]] == ["sqrt"]
    if [node.op for node in nodes[: -1 if is_root else None]] != ["sub", "square", "reduce"] or nodes[2].attr != "add":
        return None
    x, y = sorted(nodes[0].args, key=lambda leaf: leaf.axes)
    is_plain = all(leaf.op == "input" and not leaf.attr.placement and leaf.width >= _MIN_WIDTH for leaf in (x, y))
    if not (is_plain and (x.axes, y.axes) == (ROW, COLUMN) and x.dtype.is_float and isinstance(monoid, TopK)):
        return None
    if monoid.largest:
        return None

    count = monoid.count + max(_MIN_SPARE_CANDIDATES, monoid.count // 8)
    row, column = graph.moved_input(x, 0, ROW), graph.moved_input(y, 1, COLUMN)
    score = sub(mul(graph.array_input(2, x.dtype.label, 1, COLUMN), 0.5), apply("estimate", dot(row, column)))
    place = add(graph.array_input(3, "int64", 1, ROW), graph.array_input(4, "int64", 1, COLUMN))
    name = unchecked_gather(graph.table_input(2, "int64", 1), place, 1)
    candidate = unchecked_gather(graph.table_input(1, y.attr.storage, y.width), name, y.width)
    (value,) = graph.replace_inputs(fold.values, lambda leaf: row if leaf is x else candidate)
    of_x, of_y = (program(Fold(Sum(), (sqnorm(graph.moved_input(leaf, 0, ROW)),))) for leaf in (x, y))
    block = sum_block(x.width) or x.width
    # On tensor cores, a product of high and low parts loses 10 eps of |x| |y|, and the longest chain of truncated sums
    # loses 96. A score counts half of that.
    truncation = 53 + x.width // 32 if on_tensor_cores and x.dtype == DType.FLOAT32 else 0
    return Filter(
        x,
        y,
        is_root,
        count,
        program(replace(fold, values=graph.replace_inputs(fold.values, lambda leaf: row if leaf is x else column))),
        (of_x, of_y),
        program(Fold(replace(monoid, count=count), (score,))),
        program(replace(fold, values=(value, name))),
        (block + x.width // block + 16 + truncation) * float(np.finfo(x.dtype.label).eps),
    )
