"""Long sums that have the shape of a matrix product, and so can be computed for a whole tile of columns at once.

A dot product or a distance sums over the vector axis for each pair. A wide result, as in `K @ B`, sums over the columns
for each entry. Either way the term is a few cheap operations on a row's entries and a column's, and a register tile
uses each value that it loads many times.
"""

import itertools

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, Node
from portalazy._compiler.ir.ops import OPS

_LEAST_WIDTH = 8
_MOST_OPERATIONS = 8
_MOST_COST = 4  # Around a costlier operation, loads take no time that matters.


def is_leaf(node: Node) -> bool:
    """Whether a panel reads the node, and does not compute it."""
    return node.width == 1 or not node.axes & COLUMN or node.op == "input"


def scalars_of(term: Node) -> list[Node] | None:
    """The values that a wide term needs once for each pair or column, or None if it does not suit a panel."""
    visits = itertools.count()  # A long chain is left early, since each of its links may ask.
    inner = graph.walk([term], lambda node: not is_leaf(node) and next(visits) <= _MOST_OPERATIONS)
    sizes: dict[Node, int] = {}  # As a tree, which is how it is written out.
    for node in inner:
        if not (node.op in ("expand", "extract", "cast") or (node.op in OPS and OPS[node.op].cost <= _MOST_COST)):
            return None
        sizes[node] = 1 + sum(sizes.get(arg, 0) for arg in node.args)
    if term.axes != PAIR or not term.dtype.is_float or not 0 < sizes.get(term, 0) <= _MOST_OPERATIONS:
        return None
    return list(dict.fromkeys(arg for node in inner for arg in node.args if arg.width == 1 and arg.axes & COLUMN))


def columns_of(term: Node) -> list[Node]:
    inner = graph.walk([term], lambda node: not is_leaf(node))
    return list(dict.fromkeys(arg for node in inner for arg in node.args if arg.op == "input" and arg.axes == COLUMN))


def rows_in(term: Node) -> int:
    """How many of the vectors that it reads depend on the row."""
    inner = graph.walk([term], lambda node: not is_leaf(node))
    return len({arg for node in inner for arg in node.args if arg.width > 1 and arg.axes == ROW})


def _is_long(node: Node, unroll_width: int) -> bool:
    return node.width >= min(_LEAST_WIDTH, unroll_width + 1)


def is_contraction(node: Node, unroll_width: int) -> bool:
    """Whether the node is a sum over the vector axis that needs nothing else of its pair."""
    is_long_sum = node.op == "reduce" and node.attr == "add" and _is_long(node.args[0], unroll_width)
    return is_long_sum and scalars_of(node.args[0]) == []


def is_wide_term(node: Node, unroll_width: int) -> bool:
    return _is_long(node, unroll_width) and scalars_of(node) is not None
