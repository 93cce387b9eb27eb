"""Rewrites sums as weights of the row, times kernels of the two points, times weights of the column.

    result[i, c] = sum over the terms of c:  u[i, a] * (sum over j:  K_k(x[i], y[j]) * w[j, d])

Only the inner sums are over pairs, and they read nothing of a row but its point. So they can be computed at other
points than the user's, and interpolated. A gradient's Program separates as any other does: its adjoints are weights.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeVar

from portalazy._compiler.analysis import kernel_points
from portalazy._compiler.analysis.kernel_points import MOST_DIMENSIONS, Points
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.op_facts import Kind
from portalazy._compiler.ir.op_table import op_of
from portalazy._compiler.ir.ops import add, apply, eq, mul, ne
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.ir.promotion import cast
from portalazy._compiler.ir.vector_ops import concat, expand, extract, reduce
from portalazy._compiler.transforms.weight_polynomials import (
    Expansion,
    Monomial,
    Polynomial,
    TooManyTerms,
    values_of,
    vector_of,
)

_MOST_KERNELS = 64
_MOST_GROWTH = 8  # Of the sums for each row, over the widest vector of the formula itself.
_TOO_MANY_TERMS = "its weights multiply out into too many terms"

_Item = TypeVar("_Item")
_InnerSum = tuple[tuple[Node, Monomial], ...]  # Kernels, each with a weight of the column.


class Side(NamedTuple):
    """What the rows, or the columns, bring to the sums. These are formulas of the original inputs."""

    coordinates: Node
    weights: Node
    label: Node | None  # An integer that the formula compares with the other side's, as in `i != j`.


class Terms(NamedTuple):
    """The terms of one result that have one kernel."""

    result: int
    kernel: int
    row_weights: tuple[int, ...]  # Positions in the rows' weights,
    column_weights: tuple[int, ...]  # and in the columns'.
    number: int  # Not every combination of those is a term.


@dataclass(frozen=True, eq=False)
class Separated:
    """A Program in separated form. Its new inputs have the slots from `first` on, in the order given here."""

    first: int
    rows: Side
    columns: Side
    x: Node  # The input for the rows' coordinates,
    y: Node  # and that for the columns'.
    kernels: Node  # A vector of functions of `x`, `y` and the parameters. It takes equal points to have equal labels.
    terms: tuple[Terms, ...]
    # The inner sums. It reads `x`, `y`, the columns' weights and, if there are labels, an int32 label for each side.
    over_pairs: Program
    # The original's results, for each row. It reads the inner sums and the rows' weights. None if they are those sums.
    by_row: Program | None

    @property
    def dtype(self) -> DType:
        return self.kernels.dtype


@cache
def separated(original: Program, first: int) -> Separated | str:
    """The separated form of a Program with no sums for each column, or the reason why it has none."""
    if original.scatters or any(fold.monoid != Sum() or not fold.dtype.is_float for fold in original.folds):
        return "only sums of floats have a far field"
    if any(node.axes == PAIR and op_of(node).kind in (Kind.LOOKUP, Kind.LEAF) for node in original.nodes):
        return "the formula looks up a value for each pair"
    if all(value.op == "constant" for value in original.values):
        return "the sum only counts pairs"  # Callers test whether a count is 0, which an estimate cannot tell.
    values, conditions = original.values, _conjuncts(original.conditions)
    labels = _label_test([*conditions, *values])
    # Until the kernels are known, a parameter stands for the test.
    same_label = graph.array_input(first, "bool", 1, graph.UNIFORM)
    roots = graph.substitute([*values, *conditions], _label_tests([*values, *conditions], labels, same_label))
    values, conditions = list(roots[: len(values)]), list(roots[len(values) :])

    points = kernel_points.find(values, conditions)
    if points.dimensions > MOST_DIMENSIONS:
        rewritten = list(kernel_points.with_weights_outside(values))
        if (fewer := kernel_points.find(rewritten, conditions)).dimensions < points.dimensions:
            values, points = rewritten, fewer
    if not points.rows or not points.columns:
        return "the formula is no kernel of two points"
    if not all(node.dtype.is_float for node in (*points.rows, *points.columns)):
        return "the formula depends on integers or conditions of the two points"
    if points.dimensions > MOST_DIMENSIONS:
        return f"the kernel depends on {points.dimensions} values of a point, and a far field takes {MOST_DIMENSIONS}"

    dtype = max(fold.dtype for fold in original.folds)
    expansion = Expansion(points.in_kernel, dtype)
    try:
        results = [expansion.of(value) for value in values]
        for condition in conditions:
            results = [expansion.only_where(condition, result) for result in results]
    except TooManyTerms:
        return _TOO_MANY_TERMS
    return _assembled(original, first, points, results, labels, same_label)


def _conjuncts(conditions: Sequence[Node]) -> list[Node]:
    joints = graph.walk(conditions, lambda node: node.op == "and" and node.axes == PAIR)
    reached = (*conditions, *(arg for node in joints for arg in node.args))
    return [node for node in dict.fromkeys(reached) if node not in joints]


def _label_test(roots: Sequence[Node]) -> tuple[Node, Node] | None:
    """The row's integer and the column's, of the first test in which the formulas compare two."""
    for node in graph.walk(roots, lambda node: node.axes == PAIR):
        if node.op in ("eq", "ne") and node.width == 1 and node.args[0].dtype == DType.INT64:
            row, column = sorted(node.args, key=lambda arg: arg.axes)
            if (row.axes, column.axes) == (ROW, COLUMN):
                return row, column
    return None


def _label_tests(roots: Sequence[Node], labels: tuple[Node, Node] | None, same: Node) -> dict[Node, Node]:
    tests = (node for node in graph.walk(roots) if node.op in ("eq", "ne") and set(node.args) == set(labels or ()))
    return {node: same if node.op == "eq" else apply("not", same) for node in tests}


def _assembled(
    original: Program,
    first: int,
    points: Points,
    results: list[list[Polynomial]],
    labels: tuple[Node, Node] | None,
    same_label: Node,
) -> Separated | str:
    dtype = max(fold.dtype for fold in original.folds)
    # For each channel of each result: the inner sum that each weight of the row multiplies.
    channels = [[_by_row_weight(polynomial) for polynomial in result] for result in results]
    alike: dict[tuple[Node, ...], dict[_InnerSum, None]] = defaultdict(dict)
    for inner in (inner for result in channels for channel in result for inner in channel.values()):
        alike[tuple(kernel for kernel, _ in inner)][inner] = None
    sums = _numbered(inner for group in alike.values() for inner in group)
    kernels = _numbered(kernel for group in alike for kernel in group)
    if not sums:
        return "the formula is 0"
    if len(kernels) > _MOST_KERNELS or len(sums) > _MOST_GROWTH * max(node.width for node in original.nodes):
        return _TOO_MANY_TERMS

    # Sums with the same kernels make a vector, for which the columns' weights are laid side by side.
    starts: dict[tuple[Monomial, ...], int] = {}
    layout: list[Monomial] = []
    products = []
    for own, group in alike.items():
        slices = [tuple(inner[k][1] for inner in group) for k in range(len(own))]
        for each in slices:
            if each not in starts:
                starts[each] = len(layout)
                layout += each
        products.append([(kernel, starts[each], len(each)) for kernel, each in zip(own, slices, strict=True)])
    row_weights = _numbered(weight for result in channels for channel in result for weight in channel)

    precision = max(node.dtype for node in (*points.rows, *points.columns))
    row_points, column_points = (concat(*(cast(node, precision) for node in side)) for side in points[:2])
    x = graph.array_input(first, precision.label, row_points.width, ROW)
    y = graph.array_input(first + 1, precision.label, column_points.width, COLUMN)
    w = graph.array_input(first + 2, dtype.label, len(layout), COLUMN)
    moved = _read_from(x, points.rows) | _read_from(y, points.columns)
    inner_sums = concat(
        *(functools.reduce(add, (mul(kernel, extract(w, *where)) for kernel, *where in each)) for each in products)
    )
    i, j = graph.array_input(first + 3, "int32", 1, ROW), graph.array_input(first + 4, "int32", 1, COLUMN)
    over_pairs = program(Fold(Sum(), graph.substitute([inner_sums], moved | {same_label: eq(i, j)})))
    if labels and x.width != y.width:
        return "the formula depends on integers or conditions of the two points"
    coincide = {same_label: eq(reduce(ne(x, y)), 0)} if labels else {}
    (vector,) = graph.substitute([concat(*kernels)], moved | coincide)

    column_weights = {monomial: position for position, monomial in enumerate(layout)}
    terms = tuple(
        Terms(number, kernels[kernel], _distinct(found, 0), _distinct(found, 1), len(found))
        for number, result in enumerate(results)
        for kernel, found in _by_kernel(result, row_weights, column_weights).items()
    )
    pairs = [[[(row_weights[u], sums[inner]) for u, inner in each.items()] for each in result] for result in channels]
    is_plain = list(row_weights) == [()] and pairs == [[[(0, k)] for k in range(len(sums))]]
    by_row = None if is_plain else _by_row(original, pairs, first, len(sums), len(row_weights))
    rows = Side(row_points, values_of(row_weights, dtype), labels[0] if labels else None)
    columns = Side(column_points, values_of(layout, dtype), labels[1] if labels else None)
    return Separated(first, rows, columns, x, y, vector, terms, over_pairs, by_row)


def _numbered(items: Iterable[_Item]) -> dict[_Item, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}


def _distinct(pairs: list[tuple[int, int]], side: int) -> tuple[int, ...]:
    return tuple(sorted({pair[side] for pair in pairs}))


def _by_row_weight(polynomial: Polynomial) -> dict[Monomial, _InnerSum]:
    found: dict[Monomial, _InnerSum] = defaultdict(tuple)
    for (of_row, of_column), kernel in polynomial.items():
        found[of_row] += ((kernel, of_column),)
    return found


def _by_kernel(
    result: list[Polynomial], row_weights: dict[Monomial, int], column_weights: dict[Monomial, int]
) -> dict[Node, list[tuple[int, int]]]:
    found = defaultdict(list)
    for (of_row, of_column), kernel in (term for polynomial in result for term in polynomial.items()):
        found[kernel].append((row_weights[of_row], column_weights[of_column]))
    return found


def _read_from(joined: Node, coordinates: Sequence[Node]) -> dict[Node, Node]:
    """Each coordinate as a slice of the input that holds them all."""
    found, start = {}, 0
    for node in coordinates:
        found[node] = cast(extract(joined, start, node.width), node.dtype)
        start += node.width
    return found


def _by_row(
    original: Program, results: list[list[list[tuple[int, int]]]], first: int, sums: int, weights: int
) -> Program:
    """The Program that weighs the inner sums. Each channel of `results` lists pairs of a row's weight and a sum."""
    dtype = max(fold.dtype for fold in original.folds)
    inner = graph.array_input(first, dtype.label, sums, ROW)
    u = graph.array_input(first + 1, dtype.label, weights, ROW)
    zero = graph.constant(0, dtype)

    def products(pairs: Sequence[tuple[int, int] | None]) -> Node:
        sides = ([(vector, pair[k]) if pair else (zero, 0) for pair in pairs] for k, vector in enumerate((u, inner)))
        return mul(*map(vector_of, sides))

    folds = []
    for fold, channels in zip(original.folds, results, strict=True):
        longest = max(map(len, channels))
        if longest > len(channels):
            value = concat(*(reduce(products(pairs)) if pairs else zero for pairs in channels))
        else:
            layers = ([pairs[k] if k < len(pairs) else None for pairs in channels] for k in range(longest))
            value = functools.reduce(add, map(products, layers)) if longest else expand(zero, len(channels))
        folds.append(Fold(Sum(), (cast(value, fold.dtype),)))
    return program(*folds)
