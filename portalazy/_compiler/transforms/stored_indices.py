"""Rewrites a Program to read its lookups' indices from arrays that have been checked, so that it checks none itself."""

from functools import cache

from portalazy._compiler.analysis import lookups
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.ops import add, mul
from portalazy._compiler.ir.program import Program


@cache
def with_stored_indices(original: Program, slot: int, sums: tuple[Node, ...]) -> Program:
    """The Program with new inputs from `slot` on: one for each index of one point, then four for each of the `sums`.

    The four are `start` for each row, `place` for each column, and the numbers `length` and `step`. The index is
    `start + place * step`, where 0 <= place < length. It must be in range for every such place, whether or not a column
    has it, since a table cache copies them all.
    """
    found = lookups.analyse(original)
    assert found

    def read(number: int, axes: int) -> Node:
        return graph.array_input(number, "int64", 1, axes)

    stored = {index: read(number, index.axes) for number, index in enumerate(found.of_one_point, slot)}
    lines: dict[Node, tuple[Node, ...]] = {}
    for number, index in enumerate(sums):
        first = slot + len(found.of_one_point) + 4 * number
        start, place = read(first, ROW), read(first + 1, COLUMN)
        length, step = graph.number_input(first + 2, DType.INT64), graph.number_input(first + 3, DType.INT64)
        stored[index], lines[index] = add(start, mul(place, step)), (place, start, length, step)

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        rebuilt = graph.with_args(node, args)
        if node.op != "gather" or node.args[1] not in lines:
            return rebuilt
        (_, *others), (_, *sizes) = lookups.indices_and_sizes(rebuilt)
        if any(index.axes & COLUMN for index in others):
            return rebuilt
        # As two axes, whose strides are `step` and 1, each row reads one line of the table: see `gather.Address`.
        place, start, length, step = lines[node.args[1]]
        return graph.with_args(node, (args[0], place, start, *others, length, step, *sizes))

    return original.with_roots(graph.rewrite(original.roots, rule, done=stored))
