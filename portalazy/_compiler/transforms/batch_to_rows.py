"""Rewrites a sum over one column, whose last batch axis and rows span all pairs, into an ordinary loop over pairs.

That is how `dense` and its derivatives are laid out: see _frontend/evaluation/at_pairs.py. Any device can run them so,
but a kernel then shares nothing between batch entries. In the new Program the batch axis is the rows, and the old rows
are the columns:

| Old input or sum | Has the batch axis | Lacks it |
|---|---|---|
| for each row | a value for each pair | for each column |
| for all rows | for each row | for all pairs |
"""

from dataclasses import replace
from functools import cache

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, UNIFORM, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.program import Fold, Program, Sink, program

_NEW_AXES = {(ROW, True): PAIR, (ROW, False): COLUMN, (UNIFORM, True): ROW, (UNIFORM, False): UNIFORM}


@cache
def batch_to_rows(original: Program, batched: frozenset[int], slot: int) -> Program | None:
    """The rewritten Program, or None if the original is no such sum.

    `batched` are the slots whose arrays have the last batch axis. An input with a value for each pair becomes a table.
    To read those, the four slots from `slot` on hold each row's index, each column's, and the two counts.
    """
    axes = {leaf: _NEW_AXES.get((leaf.axes, leaf.attr.slot in batched)) for leaf in original.inputs}
    spans_pairs = {ROW, COLUMN} <= set(axes.values()) and None not in axes.values()
    are_sums = all(isinstance(fold.monoid, Sum) and fold.keeps != COLUMN for fold in original.folds)
    if not (spans_pairs and are_sums) or any(leaf.attr.is_table and leaf.attr.slot in batched for leaf in axes):
        return None
    # A promise that no two pairs add to one entry of a table was made for each batch entry alone.
    if any(target.attr for scatter in original.scatters for target, _ in scatter.additions):
        return None
    indices = graph.array_input(slot, "int64", 1, ROW), graph.array_input(slot + 1, "int64", 1, COLUMN)
    counts = graph.number_input(slot + 2, DType.INT64), graph.number_input(slot + 3, DType.INT64)

    def moved(leaf: Node) -> Node:
        if axes[leaf] != PAIR:
            return graph.moved_input(leaf, leaf.attr.slot, axes[leaf] or UNIFORM)
        table = graph.table_input(leaf.attr.slot, leaf.attr.storage, leaf.width)
        return graph.make("gather", (table, *indices, *counts), leaf.dtype, leaf.width, True)

    turned = program(*map(_turned, original.sinks), conditions=original.conditions)
    return turned.with_roots(graph.replace_inputs(original.roots, moved))


def _turned(sink: Sink) -> Sink:
    if not isinstance(sink, Fold):
        return sink
    keeps = _NEW_AXES[sink.keeps, sink.keeps_batch and -1 not in sink.summed_axes]
    return replace(sink, keeps=keeps, summed_axes=tuple(axis + 1 for axis in sink.summed_axes if axis != -1))
