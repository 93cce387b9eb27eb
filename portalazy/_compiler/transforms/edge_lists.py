"""Rewrites a Program over all pairs into one that visits only the edges of a sparse graph."""

from dataclasses import replace

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.domains import EDGE_TARGET, unchecked_gather
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.ops import lt
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.ir.vector_ops import extract

_STEP = graph.make("step", (), DType.INT64, 1, axes=COLUMN)


def along_edges(original: Program, slot: int) -> Program:
    """The Program whose rows are the graph's row segments, and whose columns are the steps along a segment.

    The original's row and column inputs become tables. The input in `slot` holds each segment's row and length.
    """
    segment = graph.array_input(slot, "int32", 2, ROW)
    row, is_edge = extract(segment, 0, 1), lt(_STEP, extract(segment, 1, 1))

    def from_table(leaf: Node) -> Node:
        if leaf.axes not in (ROW, COLUMN):
            return leaf
        table = graph.table_input(leaf.attr.slot, leaf.attr.storage, leaf.width)
        return unchecked_gather(table, row if leaf.axes == ROW else EDGE_TARGET, leaf.width)

    moved = original.with_replaced({leaf: from_table(leaf) for leaf in original.inputs})
    sinks = (
        replace(sink, values=(*sink.values, EDGE_TARGET)) if isinstance(sink, Fold) and sink.counts_columns else sink
        for sink in moved.sinks
    )
    return program(*sinks, conditions=(is_edge, *moved.conditions))
