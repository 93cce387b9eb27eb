"""Finds the rows for which a formula is NaN at every column.

An interval can only say that a value may be NaN, and a row with such bounds would visit the whole of a tree.
"""

from collections.abc import Sequence

from portalazy._compiler.ir import graph, interval
from portalazy._compiler.ir.graph import ROW, Node

# If an entry of an operand is NaN, so is that entry of the result,
_PASSING_IN_PLACE = frozenset(
    {"add", "sub", "mul", "div", "neg", "square", "abs", "sqrt", "rsqrt", "exp", "log"}
    | {"expand", "cast", "exact", "rounded"}
)
_PASSING = _PASSING_IN_PLACE | {"concat", "reduce"}  # or at least some entry.


def inputs_that_spread_nan(value: Node) -> list[Node]:
    """The row inputs in which any NaN makes every entry of the value NaN, at every column."""
    vectors = graph.walk([value], lambda node: node.width > 1 and node.dtype.is_float and node.op in _PASSING_IN_PLACE)
    scalars = [node for node in (value, *(arg for vector in vectors for arg in vector.args)) if node.width == 1]
    reached = graph.walk(scalars, lambda node: node.dtype.is_float and (node.op in _PASSING or node.op == "input"))
    return [node for node in reached if node.op == "input" and node.axes == ROW]


def is_always_nan(scalar: Node) -> Node:
    """A condition on the row: one of its inputs is NaN, and surely makes the scalar NaN too."""
    leaves = inputs_that_spread_nan(scalar)
    return interval.any_of(*(interval.any_entry(interval.differs(leaf, leaf)) for leaf in leaves))


def fails_for_nan(conditions: Sequence[Node]) -> Node:
    """A condition on the row: one of these is false at every column, since it compares NaN."""
    conjunctions = graph.walk(conditions, lambda node: node.op == "and")
    required = (*conditions, *(arg for node in conjunctions for arg in node.args))
    tests = [node for node in required if node.op in ("lt", "le", "eq")]
    return interval.any_of(*(is_always_nan(side) for test in tests for side in test.args))
