"""Rewrites a Program to read sorted copies of its points, as a kernel that walks a tree does."""

from dataclasses import replace
from functools import cache

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.program import Fold, Program, program


@cache
def with_own_slots(original: Program, first: int) -> tuple[Program, tuple[Node, ...]]:
    """Move each input of rows or columns to a new slot, from `first` on, and return those inputs as they were too.

    One array may serve as rows, as columns and as a table, each in another order.
    """
    leaves = tuple(leaf for leaf in original.inputs if leaf.axes in (ROW, COLUMN))
    moved = {leaf: graph.moved_input(leaf, slot, leaf.axes) for slot, leaf in enumerate(leaves, first)}
    return original.with_replaced(moved), leaves


@cache
def with_column_numbers(original: Program, slot: int) -> Program:
    """The Program whose selections read each column's number from the int32 array in `slot`, and do not count."""
    numbers = graph.array_input(slot, "int32", 1, COLUMN)
    sinks = (
        replace(sink, values=(*sink.values, numbers)) if isinstance(sink, Fold) and sink.counts_columns else sink
        for sink in original.sinks
    )
    return program(*sinks, conditions=original.conditions)
