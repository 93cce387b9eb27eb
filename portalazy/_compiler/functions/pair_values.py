"""Inputs with a value for each pair: dense and sparse matrices.

While a formula is built, such an input is a leaf that varies over both axes. A reduction replaces the leaf with a read
from memory.
"""

import functools
from functools import cache

from portalazy._compiler.analysis.zero_support import zeroed_by
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.domains import EDGE, unchecked_gather
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import PAIR, SCALAR_RANK, Node, constant, make
from portalazy._compiler.ir.ops import add, apply, both, either, eq, le, lt, where
from portalazy._compiler.ir.vector_ops import extract

ALWAYS = constant(1, DType.BOOL)


@cache
def pair_leaves(root: Node) -> tuple[Node, ...]:
    """The formula's inputs that have a value for each pair."""
    return tuple(node for node in graph.walk([root], lambda node: node.axes == PAIR) if node.op == "input")


def substituted(root: Node, *parts: Node) -> Node:
    """The formula with reads in place of its `pair_leaves`.

    `parts` has two nodes for each leaf: its value, then the condition that a value is stored at this pair.
    """
    leaves = pair_leaves(root)
    stored = {leaf: part for leaf, part in zip(leaves, parts[1::2], strict=True) if part is not ALWAYS}

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        operands, one_is_enough = zeroed_by(node)
        known = list(dict.fromkeys(stored[operand] for operand in operands if operand in stored))
        if known and (one_is_enough or all(operand in stored for operand in operands)):
            stored[node] = functools.reduce(both if one_is_enough else either, known)
        if node in stored and node.op in ("mul", "div", "contract") and node.dtype.is_float:
            # A value that is not stored makes the product and its gradients 0, even if the other factor is NaN.
            gated = [
                arg if stored.get(old) is stored[node] else _gated(arg, stored[node])
                for old, arg in zip(node.args, args, strict=True)
            ]
            return where(stored[node], graph.with_args(node, tuple(gated)), 0)
        return graph.with_args(node, args)

    return graph.rewrite([root], rule, lambda node: node.axes == PAIR, dict(zip(leaves, parts[::2], strict=True)))[0]


def _gated(root: Node, condition: Node) -> Node:
    """The same value, whose adjoint reaches the inputs only where the condition holds."""
    new: dict[Node, Node] = {}

    def gate(node: Node) -> Node:
        is_differentiable = node.dtype.is_float and node.promotion_rank > SCALAR_RANK
        return new.get(node) or (apply("gate", condition, node) if is_differentiable else node)

    def is_inner(node: Node) -> bool:
        return node.axes == PAIR and node.dtype.is_float and node.op != "gather"

    graph.rewrite([root], lambda node, _: graph.with_args(node, tuple(map(gate, node.args))), is_inner, new)
    return gate(root)


def at_pair(table: Node, row: Node, column: Node, rows: Node, columns: Node) -> Node:
    """A dense matrix's value at the pair."""
    return make("gather", (table, row, column, rows, columns), table.dtype, table.width, True)


def at_edge(values: Node) -> Node:
    """A sparse matrix's value at the current edge, in a kernel that follows the matrix's own edges."""
    return unchecked_gather(values, EDGE, values.width, distinct=True)


def _rank(span: Node, column: Node, bounds: Node) -> Node:
    """A binary search: the first position in the row's `span` of the sorted `bounds` whose value is above `column`."""
    return make("rank", (bounds, extract(span, 0, 1), extract(span, 1, 1), column), DType.INT64, 1)


def is_listed(span: Node, column: Node, bounds: Node | None = None) -> Node:
    """Whether a pattern keeps the pair; see `BlockRanges.listing`."""
    if bounds is None:
        return both(le(extract(span, 0, 1), column), lt(column, extract(span, 1, 1)))
    return eq(apply("bitand", _rank(span, column, bounds), 1), 1)


def searched_value(values: Node, span: Node, column: Node, bounds: Node) -> Node:
    """A sparse matrix's value at the pair, found by binary search, or 0 if none is stored."""
    is_stored = is_listed(span, column, bounds)
    position = where(is_stored, apply("halve", add(_rank(span, column, bounds), -1)), 0)
    value = unchecked_gather(values, position, values.width, distinct=True)
    return both(is_stored, value) if values.dtype == DType.BOOL else where(is_stored, value, 0)
