"""Finds the indices of a Program's lookups that can be computed, and checked, once for each point."""

from functools import cache
from typing import NamedTuple

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, NUMBER, PAIR, ROW, Node
from portalazy._compiler.ir.ops import add, mul, neg, sub
from portalazy._compiler.ir.program import Program

_ZERO = graph.constant(0, DType.INT64)


class Parts(NamedTuple):
    """An index that is `row + column`, such as `I_i * n + J_j` into a flat table."""

    row: Node
    column: Node
    size: Node  # That of the indexed axis: a Python number's input.


class Lookups(NamedTuple):
    """The gathers that are read for each pair, and that have an index of either of these two kinds."""

    gathers: tuple[Node, ...]
    of_one_point: tuple[Node, ...]  # The indices that depend on the row alone, or on the column alone.
    sums: dict[Node, Parts]  # The checked indices that are a row's part plus a column's part.

    def key(self, gather: Node, axes: int) -> Node | None:
        """A formula of the rows, or of the columns, in whose order they read the gather's table from start to end."""
        key = None
        for index, size in zip(*indices_and_sizes(gather), strict=True):
            if index in self.sums:
                index = self.sums[index].row if axes == ROW else self.sums[index].column
            if index.axes == axes:
                key = index if key is None else add(mul(key, size), index)
        return key


def indices_and_sizes(gather: Node) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """A gather's index for each axis of its table, and the sizes of those axes."""
    count = len(gather.args) // 2
    return gather.args[1 : 1 + count], gather.args[1 + count :]


@cache
def analyse(program: Program) -> Lookups | None:
    """None if the Program has no such lookup."""
    gathers = [node for node in program.nodes if node.op == "gather" and node.axes == PAIR and not node.attr]
    indices = dict.fromkeys(index for gather in gathers for index in indices_and_sizes(gather)[0])
    of_one_point = tuple(index for index in indices if index.axes in (ROW, COLUMN))
    sums = {index: parts for index in indices if index.op == "check" and (parts := _parts(*index.args[2:]))}
    found = {*of_one_point, *sums}
    gathers = [gather for gather in gathers if not found.isdisjoint(indices_and_sizes(gather)[0])]
    return Lookups(tuple(gathers), of_one_point, sums) if gathers else None


def _parts(index: Node, size: Node) -> Parts | None:
    """Integers may be regrouped at will, since they wrap. Floats may not, so they must be one sum or difference."""
    if index.axes != PAIR or size.op != "input" or size.attr.storage != NUMBER:
        return None
    if index.dtype.is_float:
        if index.op not in ("add", "sub") or {arg.axes for arg in index.args} != {ROW, COLUMN}:
            return None
        first, second = index.args[0], neg(index.args[1]) if index.op == "sub" else index.args[1]
        return Parts(first, second, size) if first.axes == ROW else Parts(second, first, size)
    split: dict[Node, tuple[Node, Node]] = {}

    def sides(node: Node) -> tuple[Node, Node]:
        return split[node] if node.axes == PAIR else (_ZERO, node) if node.axes == COLUMN else (node, _ZERO)

    for node in graph.walk([index], lambda node: node.axes == PAIR):
        if node.dtype != DType.INT64 or node.width > 1:
            return None
        if node.op in ("add", "sub", "neg"):
            operation = {"add": add, "sub": sub, "neg": neg}[node.op]
            row, column = (operation(*side) for side in zip(*map(sides, node.args), strict=True))
        elif node.op == "mul" and not all(arg.axes for arg in node.args):
            factor, term = sorted(node.args, key=lambda arg: arg.axes)
            row, column = (mul(side, factor) for side in sides(term))
        else:
            return None
        split[node] = row, column
    return Parts(*split[index], size)
