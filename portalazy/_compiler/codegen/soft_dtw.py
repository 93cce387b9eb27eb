"""The loops of soft dynamic time warping and of its derivatives. Their text does not grow with the vectors."""

import math
from collections.abc import Sequence

from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.tree.arrays import Reader
from portalazy._compiler.codegen.tree.expr import Operand, c
from portalazy._compiler.codegen.tree.statements import Code, assign, constants, if_, variables
from portalazy._compiler.functions.soft_dtw import Sweep
from portalazy._compiler.ir.graph import Node


def loops(code: KernelBuilder, node: Node, varying: bool, result: Reader, operands: Sequence[Reader]) -> Code:
    """Fill `result` with the value of a "recurrence" node."""
    return (_sweep if isinstance(node.attr, Sweep) else _cost_table)(code, node, varying, result, *operands)


def _sweep(code: KernelBuilder, node: Node, varying: bool, out: Reader, *operands: Reader) -> Code:
    """A linear recurrence: each entry is that of `b`, plus a weighted sum of the entries some `offsets` before it."""
    (length, offsets, is_backward), (b, *weights) = node.attr, operands
    step, total = code.counter(), code.fresh("s", varying)
    k = f"{length - 1} - {step}" if is_backward else step
    body: list[Code] = [code.unrolled(variables(code.type(node.dtype, varying), (total, b(k))))]
    # The nearest entry comes last, since it is the one that has only just been computed.
    for offset, weight in reversed(list(zip(offsets, weights, strict=True))):
        other = f"{k} {'+' if is_backward else '-'} {offset}"
        term = c("{} * {}", weight(other if is_backward else k), out(other))
        body.append(if_(f"{step} >= {offset}", code.unrolled(assign(total, term, "+="))))
    return code.loop(step, length, body, code.unrolled(assign(out(k), total)))


def _cost_table(code: KernelBuilder, node: Node, varying: bool, out: Reader, *operands: Reader) -> Code:
    """The table of costs. If only its last cell is wanted, two of its rows are kept at a time."""
    (rows, columns, keeps_table), (x, y, gamma), dtype = node.attr, operands, node.dtype
    table = out if keeps_table else code.array("a", dtype, 2 * columns, varying)
    kind, i, j = code.type(dtype, varying), code.counter(), code.counter()
    rate, gap, best, low, high, least = (code.fresh("s", varying) for _ in range(6))
    exp2, log = (code.function(name, dtype, varying) for name in ("exp2", "log"))
    zero, one, log2_e = (code.literal(value, dtype, varying) for value in (0, 1, math.log2(math.e)))

    def cell(row: str | int, column: str | int) -> Operand:
        return table(f"({row}){'' if keeps_table else ' % 2'} * {columns} + {column}")

    def weight(cost: Operand) -> Operand:
        return exp2(c("({} - {}) * {}", least, cost, rate))

    left, above, corner = cell(i, f"{j} - 1"), cell(f"{i} - 1", j), cell(f"{i} - 1", f"{j} - 1")
    weights = c("{} + {} + {}", one, weight(high), weight(c("({0} < {1} ? {1} : {0})", low, left)))
    soft_minimum = (
        constants(kind, (low, c("{0} < {1} ? {0} : {1}", above, corner))),
        constants(kind, (high, c("{0} < {1} ? {1} : {0}", above, corner))),
        constants(kind, (least, c("{0} < {1} ? {0} : {1}", low, left))),
        assign(best, c("{} - {} * {}", least, gamma(0), log(weights))),
    )
    in_first_row = if_(f"{j} > 0", code.unrolled(assign(best, left)))
    on_edge = if_(f"{i} > 0", code.unrolled(assign(best, above)), otherwise=in_first_row)
    body = (
        code.unrolled(constants(kind, (gap, c("{} - {}", x(i), y(j)))), variables(kind, (best, zero))),
        if_(f"{i} > 0 && {j} > 0", map(code.unrolled, soft_minimum), otherwise=on_edge),
        code.unrolled(assign(cell(i, j), f"{gap} * {gap} + {best}")),
    )
    return (
        code.unrolled(constants(kind, (rate, c("{} / {}", log2_e, gamma(0))))),
        code.loop(i, rows, code.loop(j, columns, body)),
        None if keeps_table else code.unrolled(assign(out(0), cell(rows - 1, columns - 1))),
    )
