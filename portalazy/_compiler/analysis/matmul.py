"""Finds the sums that have the shape of a matrix product, and so can be computed in register tiles.

A register tile keeps several running sums in registers, so that each value it loads is used many times. Three kinds of
sum suit one:

- A contraction, such as a dot product or a distance, sums over the vector axis for each pair.
- A wide sum, as in `K @ B`, sums over the columns for each entry of a long vector.
- An outer sum, such as the gradient of a matrix of weights, sums an outer product over all pairs.

In the first two, the term must be a few cheap operations on a row's entries and a column's. The tile computes those
operations itself, and reads their operands, which are called the term's leaves.
"""

import math
from typing import NamedTuple

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, UNIFORM, Node
from portalazy._compiler.ir.ops import ELEMENTWISE_OPS
from portalazy._compiler.ir.program import Fold

_MOST_COST = 4  # Of one operation in a term. Beside a costlier one, the loads that a tile saves do not matter.
_MOST_STAGED_VECTORS = 4
_LEAST_OUTER_WIDTH = 64
_VIEWS = ("expand", "extract", "cast")


class TileRules(NamedTuple):
    """Which terms suit the register tiles of one kind of device."""

    least_width: int
    most_operations: int  # Counted as a tree, which is how a term is written out.
    # Whether a group computes each column's vectors once, into local memory. If not, a tile reads only the columns'
    # inputs, and computes the rest.
    stages_columns: bool

    def is_leaf(self, node: Node) -> bool:
        """Whether a tile reads the node, and does not compute it."""
        if self.stages_columns:
            return node.width == 1 or (node.axes != PAIR and node.op != "expand")
        return node.width == 1 or not node.axes & COLUMN or node.op == "input"


GPU_RULES = TileRules(least_width=16, most_operations=12, stages_columns=True)


def cpu_rules(unroll_width: int) -> TileRules:
    """The rules of `Plan.register_tile`. A vector that is too long to unroll is always long enough."""
    return TileRules(least_width=min(8, unroll_width + 1), most_operations=8, stages_columns=False)


def is_contraction(node: Node, rules: TileRules) -> bool:
    """Whether the node is a sum over the vector axis that a tile can compute ahead of the column loop."""
    if node.op != "reduce" or node.attr != "add" or not _suits_a_tile(term := node.args[0], rules):
        return False
    if not rules.stages_columns:
        return all(map(_is_made_of_scalars, column_scalars(term, rules)))
    staged = staged_for_contraction(term)
    return _can_stage(staged, term) and all(scalar in staged for scalar in column_scalars(term, rules))


def _is_made_of_scalars(scalar: Node) -> bool:
    """Whether elementwise operations on scalars give the node, so that a short loop can compute it ahead of a tile."""
    parts = graph.walk([scalar], lambda node: bool(node.axes & COLUMN))
    return all(node.width == 1 and (node.op in ELEMENTWISE_OPS or node.op in ("input", "cast")) for node in parts)


def is_wide_sum(term: Node, rules: TileRules) -> bool:
    """Whether a tile can add up this term of a fold after the column loop."""
    if not _suits_a_tile(term, rules):
        return False
    if not rules.stages_columns:
        return True
    # The scalars wait in local memory too, whose buffers have one type.
    is_one_type = all(scalar.dtype == term.dtype for scalar in column_scalars(term, rules))
    return is_one_type and _can_stage(staged_for_sum(term), term)


def is_outer_product(node: Node) -> bool:
    """Whether the node is an outer product that is large enough to be worth summing as a matrix product."""
    return node.op == "contract" and node.attr.inner == 1 and node.width >= _LEAST_OUTER_WIDTH


def is_outer_sum(fold: Fold) -> bool:
    """Whether the fold sums an outer product over all pairs. The rows of a tile are then the inner axis."""
    return fold.keeps == UNIFORM and is_outer_product(fold.values[0])


def leaves(term: Node, rules: TileRules) -> list[Node]:
    inner = graph.walk([term], lambda node: not rules.is_leaf(node))
    return list(dict.fromkeys(arg for node in inner for arg in node.args if rules.is_leaf(arg)))


def column_scalars(term: Node, rules: TileRules) -> list[Node]:
    """The term's scalars that change with the column. For a wide sum, the column loop computes and stores them."""
    return [leaf for leaf in leaves(term, rules) if leaf.width == 1 and leaf.axes & COLUMN]


def column_inputs(term: Node, rules: TileRules) -> list[Node]:
    return [leaf for leaf in leaves(term, rules) if leaf.op == "input" and leaf.axes == COLUMN]


def row_vectors(term: Node, rules: TileRules) -> list[Node]:
    return [leaf for leaf in leaves(term, rules) if leaf.width > 1 and leaf.axes == ROW]


def staged_for_contraction(term: Node) -> list[Node]:
    """The values of each column that a GPU's group puts in local memory for a contraction of this term."""
    return [leaf for leaf in leaves(term, GPU_RULES) if leaf.axes == COLUMN]


def staged_for_sum(term: Node) -> list[Node]:
    """The vectors of each column that a GPU's group puts in local memory for a wide sum of this term."""
    return [leaf for leaf in staged_for_contraction(term) if leaf.width > 1]


def is_read(node: Node) -> bool:
    """Whether an expression of one row or one column reads the node, and does not compute it."""
    return node.op == "input" or node.axes == UNIFORM


def is_computed_from_inputs(node: Node) -> bool:
    """Whether any work-item can compute any entry of the node for any point, in a short expression of the inputs."""
    return _is_short(graph.walk([node], lambda each: not is_read(each)), GPU_RULES.most_operations, math.inf)


def _suits_a_tile(term: Node, rules: TileRules) -> bool:
    if term.axes != PAIR or not term.dtype.is_float or term.width < rules.least_width:
        return False
    entered: set[Node] = set()

    def enters(node: Node) -> bool:
        # The walk stops once the term is known to be too long, since each link of a long chain may be asked about.
        if not rules.is_leaf(node) and len(entered) <= rules.most_operations:
            entered.add(node)
        return node in entered

    inner = graph.walk([term], enters)
    return bool(inner) and _is_short(inner, rules.most_operations, _MOST_COST)


def _can_stage(staged: list[Node], term: Node) -> bool:
    is_each_simple = all(leaf.dtype == term.dtype and is_computed_from_inputs(leaf) for leaf in staged)
    return is_each_simple and len(staged) <= _MOST_STAGED_VECTORS


def _is_short(nodes: list[Node], most_operations: int, most_cost: float) -> bool:
    """Whether these nodes, arguments first, make one elementwise expression that is short when written as a tree."""
    sizes: dict[Node, int] = {}
    for node in nodes:
        if not (node.op in _VIEWS or (node.op in ELEMENTWISE_OPS and ELEMENTWISE_OPS[node.op].cost <= most_cost)):
            return False
        sizes[node] = 1 + sum(sizes.get(arg, 0) for arg in node.args)
    return max(sizes.values(), default=0) <= most_operations
