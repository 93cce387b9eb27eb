"""Makes a Program of formulas that depend on one point, to compute them once for each point."""

from functools import cache

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.ops import apply
from portalazy._compiler.ir.program import Fold, Program, program


@cache
def per_point(*nodes: Node) -> Program:
    """Run it with the points as its rows, and one column. Its results have the bits of `exact` in any kernel."""
    values = (graph.transposed([node])[0] if node.axes == COLUMN else node for node in nodes)
    return program(*(Fold(Sum(one_term=True), (apply("exact", value),)) for value in values))
