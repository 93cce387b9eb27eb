"""Saves a GPU one instruction for each pair in a quotient by `offset + |x - y|²`, as in Cauchy's kernel."""

from collections import Counter

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, UNIFORM, Node
from portalazy._compiler.ir.ops import apply, mul
from portalazy._compiler.ir.program import Program
from portalazy._compiler.ir.vector_ops import extract

_LONGEST = 8


def with_halved_differences(program: Program) -> Program:
    """The Program with each such divisor as one chain of multiply-adds, which starts from the offset.

    estimates.py takes a quarter of a divisor, to keep its reciprocal in range. Halving the differences does the same,
    and costs nothing where a multiply-add is as quick as a subtraction. That is not so on every CPU.
    """
    if all(node.op != "reciprocal_flushed" for node in program.nodes):
        return program
    uses = Counter([*program.roots, *(arg for node in program.nodes for arg in node.args)])
    # A gradient has other uses for the differences, and must compute these nodes with the forward kernel's bits.
    recomputed = set(graph.walk([node for node in program.nodes if node.op == "rounded"]))

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        is_free = node.op == "reciprocal_flushed" and node not in recomputed
        if is_free and (parts := _parts(node.args[0])) and all(uses[part] == 1 for part in parts):
            return apply(node.op, _chain(parts[-1], node.args[0].args[2]))
        return graph.with_args(node, args)

    return program.rewritten(rule)


def _parts(divisor: Node) -> list[Node]:
    """The nodes from `distance / 4 + offset` down to the short difference of a row and a column, or none."""
    if divisor.op != "fma" or divisor.args[1] is not graph.constant(0.25, divisor.dtype):
        return []
    distance, _, offset = divisor.args
    parts = [divisor, distance]
    if (distance.op, distance.attr) == ("reduce", "add"):
        parts.append(distance.args[0])
    if parts[-1].op != "square" or divisor.width > 1 or (offset.axes, distance.axes) != (UNIFORM, PAIR):
        return []
    (difference,) = parts[-1].args
    is_of_points = difference.op == "sub" and {arg.axes for arg in difference.args} == {ROW, COLUMN}
    return [*parts, difference] if is_of_points and difference.width <= _LONGEST else []


def _chain(difference: Node, offset: Node) -> Node:
    row, column = sorted(difference.args, key=lambda arg: arg.axes == COLUMN)
    halves, total = apply("fma", column, -0.5, mul(row, 0.5)), offset
    for k in range(halves.width):
        total = apply("fma", extract(halves, k, 1), extract(halves, k, 1), total)
    return total
