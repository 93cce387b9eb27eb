"""Finds the sums over the rows, for each column, that a CPU can compute in register tiles beside the sums for each row.

Such a tile has the entries of a vector in its lanes, where the rest of a kernel has rows: see
codegen/sinks/wide_column_sum.py.
"""

from functools import cache

from portalazy._compiler.analysis import matmul
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, Node
from portalazy._compiler.ir.program import Fold, Program

_LEAST_WIDTH = 16  # A term must fill a vector of any number of lanes.
_RULES = matmul.cpu_rules(_LEAST_WIDTH)._replace(least_width=_LEAST_WIDTH)


def is_leaf(node: Node) -> bool:
    """Whether the tile reads the node, and does not compute it."""
    return _RULES.is_leaf(node) and (node.op != "expand" or node.width == 1)


def reads_column_vectors(term: Node) -> bool:
    return any(leaf.width > 1 for leaf in matmul.column_inputs(term, _RULES))


@cache
def wide_column_sums(program: Program) -> tuple[Fold, ...]:
    """The folds that suit the tiles. Under conditions none does, since a tile cannot leave out single pairs."""
    if program.conditions:
        return ()
    return tuple(fold for fold in program.folds if fold.keeps == COLUMN and _suits_a_tile(fold.values[0]))


def narrow_column_sums(program: Program) -> list[Fold]:
    """The other sums for each column, which add up the lanes of a vector of rows for each of their entries."""
    return [fold for fold in program.folds if fold.keeps == COLUMN and fold not in wide_column_sums(program)]


def _suits_a_tile(term: Node) -> bool:
    if not matmul.is_wide_sum(term, _RULES):
        return False
    # The rows' vectors are cut into whole registers in advance, so only a column's input can be read at an offset.
    inner = graph.walk([term], lambda node: not is_leaf(node))
    return all(node.op != "extract" or node.args[0].op == "input" for node in inner)
