"""The ways in which a kernel visits its pairs, and the nodes that read a sparse graph's edge lists."""

from typing import Literal

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import PAIR, Node, constant, make
from portalazy._compiler.ir.program import Program

# "dense": every row meets every column.
# "block_sparse": a tile of rows meets some ranges of columns, and a bit says whether each pair is kept.
# "edges": each row has its own list of columns.
# "tree": each work-item goes down a k-d tree of the columns, and meets the leaves that may matter to its rows.
Walk = Literal["dense", "block_sparse", "edges", "tree"]

# The current edge's number, which a transpose does not change, and its column.
EDGE, EDGE_TARGET = (make("listed", (), DType.INT64, 1, name, axes=PAIR) for name in ("numbers", "targets"))
# How many edges ahead a CPU prefetches a column's data, and data that it reads in edge order. The edge lists are
# padded by the greater.
COLUMN_STEPS_AHEAD, STEPS_AHEAD = 3, 32
# Where the mask words of a range of columns start if every row of the tile keeps them all.
FULL_RANGE = 0


def unchecked_gather(table: Node, index: Node, width: int, distinct: bool = False) -> Node:
    """A table's entry, at an index that needs no check. `distinct` promises that no two pairs read one entry."""
    return make("gather", (table, index, constant(0, DType.INT64)), table.dtype, width, distinct or None)


def free_slot(original: Program) -> int:
    """The first slot after all that the Program reads."""
    return 1 + max((leaf.attr.slot for leaf in original.inputs), default=0)
