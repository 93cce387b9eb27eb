"""Runs a Program on sorted copies of its points, and gives the results in the user's order."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.program import Program
from portalazy._frontend.inputs.library import Library
from portalazy._runtime.call import Call
from portalazy._runtime.launch.domain_tables import adopted
from portalazy._sparsity.kd_tree import Reordered


def fold(
    library: Library, order: Reordered, call: Call, values: Sequence[Any], evaluate: Callable[..., Any] | None = None
) -> list[Any]:
    """Like `library.fold`, on copies of the points in the given order.

    `evaluate`, if given, runs the call in its place.
    """
    arrays = order.row_order, order.column_order, order.row_places
    rows, columns, places = adopted(order, "order", call.memory, lambda: arrays)
    moved, leaves = _with_own_slots(call.program, len(values))
    copies = [library.gather(values[leaf.attr.slot], rows if leaf.axes == ROW else columns) for leaf in leaves]
    results = (evaluate or library.fold)(call._replace(program=moved), (*values, *copies))
    return [library.gather(result, places) for result in results]


@cache
def _with_own_slots(original: Program, first: int) -> tuple[Program, list[Node]]:
    """Move each input of rows or columns to a new slot, from `first` on, and return those inputs too.

    One array may serve as both rows and columns, whose orders differ.
    """
    leaves = [leaf for leaf in original.inputs if leaf.axes in (ROW, COLUMN)]
    new = {leaf: graph.moved_input(leaf, slot, leaf.axes) for slot, leaf in enumerate(leaves, first)}
    return original.with_roots(graph.replace_inputs(original.roots, lambda leaf: new.get(leaf, leaf))), leaves
