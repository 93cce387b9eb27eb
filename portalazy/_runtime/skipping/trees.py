"""Turns a call into one that walks a tree: sorts its points, copies its inputs in that order, and makes the boxes."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler.analysis import skipping
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.program import Program
from portalazy._compiler.ir.promotion import common_dtype, promote
from portalazy._compiler.ir.vector_ops import concat, extract
from portalazy._compiler.transforms import scaling
from portalazy._compiler.transforms.per_point import per_point
from portalazy._compiler.transforms.sorted_inputs import with_column_numbers
from portalazy._runtime.call import Call, Memory, Tree
from portalazy._runtime.launch.runner import traverse
from portalazy._runtime.launch.specialise import prepare
from portalazy._runtime.sorting.boxes import boxes
from portalazy._runtime.sorting.kd_order import order
from portalazy._runtime.sorting.permuting import permute, unpermute_results
from portalazy.backends.interface import Backend

_UNSORTED_ROWS = 8  # So few rows are one cell of a tree, in any order.
_MOST_BOXED_TABLE, _TABLE_LEAF = 2**20, 128  # In values, and in entries.
# Any order is correct, so further values are left out. A sort by dozens of labels takes minutes to compile.
_MOST_AXES, _MOST_LABELS = 32, 4


class SortedCall(NamedTuple):
    """A call with a tree, ready to run."""

    call: Call
    values: list[Any]
    row_order: Any  # None if the rows are in the user's order.
    is_scaled: bool  # Whether it computes a multiple of its sums: see transforms/scaling.py.

    def with_tree(self, **changes: Any) -> "SortedCall":
        assert self.call.tree is not None
        return self._replace(call=self.call._replace(tree=self.call.tree._replace(**changes)))

    def sorted_results(self) -> list[Any]:
        """Walk the tree. Scaling does not depend on this call's size, so a probe and its call share one kernel."""
        prepared = prepare(self.call, self.values)
        known = prepared.known._replace(scaled=scaling.scaled(self.call.program) if self.is_scaled else None)
        return traverse(self.call, self.values, prepared._replace(known=known))

    def results(self) -> list[Any]:
        """Walk the tree, and return the results in the user's order."""
        results, call = self.sorted_results(), self.call
        if self.row_order is not None:
            assert isinstance(call.device, Backend)
            unpermute_results(call, call.device, results, {ROW: self.row_order})
        return results


def sorted_call(call: Call, values: Sequence[Any], leaf: int, is_scaled: bool) -> SortedCall:
    """Build the tree of a call that names one device, has bounds, and has no sums for each column.

    Each of its inputs of rows or columns must have a slot of its own.
    """
    memory, backend = call.memory, call.device
    assert isinstance(backend, Backend)
    orders, given = _orders(call, values, backend), list(values)
    copies: dict[tuple[int, int], Any] = {}  # An array that is both rows and columns is often copied once.
    for each in call.program.inputs:
        if (by := orders.get(each.axes)) is not None:
            array = values[each.attr.slot]
            if (id(array), id(by)) not in copies:
                copies[id(array), id(by)] = permute(memory, backend, array, by)
            given[each.attr.slot] = copies[id(array), id(by)]
    program = with_column_numbers(call.program, len(given))
    given.append(orders[COLUMN][..., None])
    features, tree = skipping.analyse(program).features, Tree(len(given), leaf, call.columns)
    by_column = iter(_at_points(call, given, [each for each in features if each.axes]))
    given += [
        boxes(memory, backend, next(by_column), leaf)
        if each.axes
        else _table_box(memory, backend, given[each.attr.slot], each.attr.storage)
        for each in features
    ]
    return SortedCall(call._replace(program=program, tree=tree), given, orders[ROW], is_scaled)


def _table_box(memory: Memory, backend: Backend, table: Any, storage: str) -> Any:
    """Boxes whose root holds all of the table's values. One that is too large to read gets a box that says nothing."""
    entries, width = table.shape[-2:]
    if entries * width <= _MOST_BOXED_TABLE:
        return boxes(memory, backend, table, _TABLE_LEAF, storage)
    is_float = "float" in storage
    limits = np.iinfo(f"i{table.itemsize}" if is_float else storage)  # The greatest integer's bits are a NaN's.
    ends = np.array([limits.max if is_float else limits.min, limits.max], limits.dtype)
    return memory.adopt(np.tile(ends.repeat(width), (2, 1))).view(table.dtype)


def _orders(call: Call, values: Sequence[Any], backend: Backend) -> dict[int, Any]:
    """The order of the rows, or None if they stay as they are, and that of the columns."""
    found: dict[int, Any] = {}
    known: dict[Any, Any] = {}
    for axes, (coordinates, labels) in sorted_by(call.program).items():
        nodes = [node for node in (coordinates, labels) if node and (axes == COLUMN or call.rows > _UNSORTED_ROWS)]
        key = _pattern(coordinates), _pattern(labels), *(id(values[leaf.attr.slot]) for leaf in graph.inputs(nodes))
        if nodes and key not in known:
            storage = coordinates.attr.storage if coordinates and coordinates.op == "input" else None
            keys = _at_points(call, values, [labels])[0] if labels else None
            if coordinates is None:
                points = keys[..., :0]  # type: ignore[index]
            elif storage is None:
                (points,) = _at_points(call, values, [coordinates])
            else:
                points = values[coordinates.attr.slot]
            known[key] = order(call.memory, backend, points, keys, storage)
        found[axes] = known.get(key)
    return found


@cache
def sorted_by(program: Program) -> dict[int, tuple[Node | None, Node | None]]:
    """For the rows and for the columns: their coordinates as one vector, and their labels as another."""
    rows, columns, row_keys, column_keys = skipping.analyse(program).coordinates

    def joined(nodes: Sequence[Node], most: int) -> Node | None:
        return extract(whole := _as_numbers(concat(*nodes)), 0, min(whole.width, most)) if nodes else None

    sides = {ROW: (rows, row_keys), COLUMN: (columns, column_keys)}
    return {axes: (joined(at, _MOST_AXES), joined(keys, _MOST_LABELS)) for axes, (at, keys) in sides.items()}


def _as_numbers(node: Node) -> Node:
    return promote(node, common_dtype([node], DType.INT64))


@cache
def _pattern(node: Node | None) -> Node | None:
    """The formula of one point with its inputs renumbered, so that it is the same for rows and for columns."""
    if node is None:
        return None
    leaves = enumerate(graph.inputs([node]))
    return graph.substitute([node], {leaf: graph.moved_input(leaf, k, leaf.axes and ROW) for k, leaf in leaves})[0]


def _at_points(call: Call, values: Sequence[Any], nodes: Sequence[Node]) -> list[Any]:
    """The values of formulas that depend on the row alone, or all on the column alone, each in its own dtype."""
    found: dict[Node, Any] = {}
    by_batch: dict[tuple[int, ...], list[Node]] = defaultdict(list)
    for node in nodes:
        if node.op == "input" and node.attr.storage == node.dtype.label:
            found[node] = values[node.attr.slot]
        else:
            by_batch[_batch_of([node], values)].append(node)
    for batch, group in by_batch.items():
        points = call.rows if group[0].axes == ROW else call.columns
        part = call._replace(program=per_point(*group), batch=batch, rows=points, columns=1, checks_input=False)
        found.update(zip(group, traverse(part, values, prepare(part, values)), strict=True))
    return [found[node] for node in nodes]


def _batch_of(nodes: Sequence[Node], values: Sequence[Any]) -> tuple[int, ...]:
    """The batch axes of the arrays that these formulas read, broadcast together."""
    shapes = {tuple(values[slot].shape[:-2]) for slot in _array_slots(*nodes)}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


@cache
def _array_slots(*nodes: Node) -> list[int]:
    return [leaf.attr.slot for leaf in graph.inputs(nodes) if leaf.attr.storage != graph.NUMBER]
