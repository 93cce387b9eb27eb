"""The ways in which a kernel goes through its pairs, and the rewrite that follows a graph's edges."""

from dataclasses import replace
from typing import Literal

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, Node, constant, make
from portalazy._compiler.ir.ops import lt
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.ir.vector_ops import extract

# "dense": every row meets every column. "block_sparse": a tile of rows meets some ranges of columns, with a bit for
# each pair. "edges": each row goes through a list of its own.
Walk = Literal["dense", "block_sparse", "edges"]

# Entries of the lists that a walk along edges reads. An edge's number does not change in a transpose.
EDGE, _TARGET = (make("listed", (), DType.INT64, 1, name, axes=PAIR) for name in ("numbers", "targets"))
_STEP = make("step", (), DType.INT64, 1, axes=COLUMN)
# How far ahead a CPU asks for a column, and for what it reads in order. The lists are longer by the greater.
COLUMN_STEPS_AHEAD, STEPS_AHEAD = 3, 32


def entry(table: Node, index: Node, width: int, distinct: bool = False) -> Node:
    """A read at an index that is known to be good. `distinct` promises that no two pairs read one entry."""
    return make("gather", (table, index, constant(0, DType.INT64)), table.dtype, width, distinct or None)


def free_slot(original: Program) -> int:
    return 1 + max((leaf.attr.slot for leaf in original.inputs), default=0)


def along_edges(original: Program, slot: int) -> Program:
    """The Program whose rows are a graph's pieces, and whose columns are the steps along each piece.

    Rows and columns of the original become tables, and `slot` has each piece's row and length.
    """
    piece = graph.array_input(slot, "int32", 2, ROW)
    row, is_edge = extract(piece, 0, 1), lt(_STEP, extract(piece, 1, 1))
    new: dict[Node, Node] = {}
    for node in original.nodes:
        if node.op == "input" and node.axes in (ROW, COLUMN):
            table = graph.table_input(node.attr.slot, node.attr.storage, node.width)
            new[node] = entry(table, row if node.axes == ROW else _TARGET, node.width)
        else:
            new[node] = graph.with_args(node, tuple(new[arg] for arg in node.args))
    moved = original.with_roots(new[root] for root in original.roots)
    sinks = (
        replace(sink, values=(*sink.values, _TARGET)) if isinstance(sink, Fold) and sink.counts_columns else sink
        for sink in moved.sinks
    )
    return program(*sinks, conditions=(is_edge, *moved.conditions))
