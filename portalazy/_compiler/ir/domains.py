"""The ways in which a kernel goes through its pairs, and the rewrite that follows a graph's edges."""

from typing import Literal

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import PAIR, Node, constant, make
from portalazy._compiler.ir.program import Program

# "dense": every row meets every column. "block_sparse": a tile of rows meets some ranges of columns, with a bit for
# each pair. "edges": each row goes through a list of its own.
Walk = Literal["dense", "block_sparse", "edges"]

# Entries of the lists that a walk along edges reads. An edge's number does not change in a transpose.
EDGE, EDGE_TARGET = (make("listed", (), DType.INT64, 1, name, axes=PAIR) for name in ("numbers", "targets"))
# How far ahead a CPU asks for a column, and for what it reads in order. The lists are longer by the greater.
COLUMN_STEPS_AHEAD, STEPS_AHEAD = 3, 32


def entry(table: Node, index: Node, width: int, distinct: bool = False) -> Node:
    """A read at an index that is known to be good. `distinct` promises that no two pairs read one entry."""
    return make("gather", (table, index, constant(0, DType.INT64)), table.dtype, width, distinct or None)


def free_slot(original: Program) -> int:
    return 1 + max((leaf.attr.slot for leaf in original.inputs), default=0)
