"""Splits a CPU's column loop in two, so that a first loop computes some values for the whole tile of columns.

A distance followed by an exponential is a chain of some fifty dependent cycles. A processor does not look far enough
ahead to fill those with other columns' work, but two loops with shorter chains keep it busy.
"""

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, PAIR, Node
from portalazy._compiler.ir.op_facts import Trait
from portalazy._compiler.ir.op_table import has_trait
from portalazy._compiler.ir.ops import ELEMENTWISE_OPS
from portalazy._compiler.ir.program import Program, cost

_STRUCTURAL = frozenset({"input", "constant", "extract", "expand", "concat", "cast", "reduce"})
_LEAST_COST = 5
_MOST_VALUES = 2  # A tile of each takes a quarter or more of the L1 cache.
_MOST_BYTES = 32 * 1024  # For a tile of all of them.


def early_values(program: Program, unroll_width: int) -> tuple[Node, ...]:
    """The values that the first loop stores for the second, or none if the loop should stay whole.

    They are the operands of the first polynomials (exp, log, sin and so on), and any intermediate value that the
    second loop also needs and that would be costly to compute again.
    """
    operands = [node.args[0] for node in program.nodes if has_trait(node, Trait.POLYNOMIAL)]
    operands += [fold.values[0] for fold in program.folds if fold.monoid.exponentiates]
    plain: set[Node] = set()
    for node in program.nodes:
        is_simple = node.op in _STRUCTURAL or (
            node.op in ELEMENTWISE_OPS and not (has_trait(node, Trait.POLYNOMIAL) and node.axes & COLUMN)
        )
        if is_simple and node.width <= unroll_width and plain.issuperset(node.args):
            plain.add(node)
    roots = [node for node in dict.fromkeys(operands) if node in plain and (node.axes, node.width) == (PAIR, 1)]
    early = graph.walk(roots, lambda node: node.axes == PAIR)
    if sum(map(cost, early)) < _LEAST_COST:
        return ()

    inside, held = set(early), dict.fromkeys(roots)
    later = graph.walk(program.roots, lambda node: node not in inside)
    for node in (*program.roots, *(arg for user in later for arg in user.args)):
        if node in inside and (cost(node) > node.width or any(arg.axes == PAIR for arg in node.args)):
            held[node] = None
    # If those are too many, leave out any that a single instruction can compute again from the others.
    fewer = [node for node in held if cost(node) > 1 or any(arg.axes == PAIR and arg not in held for arg in node.args)]
    return next((tuple(each) for each in (held, fewer) if sum(node.width for node in each) <= _MOST_VALUES), ())


def fitted_tile(values: tuple[Node, ...], rows: int, tile: int) -> int:
    """The tile of columns, halved until these values of `rows` rows stay in the L1 cache."""
    while tile > 1 and tile * rows * sum(node.width * node.dtype.size for node in values) > _MOST_BYTES:
        tile //= 2
    return tile
