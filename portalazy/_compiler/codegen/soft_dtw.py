"""The loops of the recurrences. Their text does not grow with the vectors."""

import math
from collections.abc import Sequence

from portalazy._compiler.codegen.builder import KernelBuilder, Reader
from portalazy._compiler.functions.soft_dtw import Sweep
from portalazy._compiler.ir.graph import Node


def loops(code: KernelBuilder, node: Node, varying: bool, result: Reader, operands: Sequence[Reader]) -> str:
    return (_sweep if isinstance(node.attr, Sweep) else _warp)(code, node, varying, result, *operands)


def _sweep(code: KernelBuilder, node: Node, varying: bool, out: Reader, *operands: Reader) -> str:
    (length, offsets, is_backward), (b, *weights) = node.attr, operands
    step, total = code.fresh("k"), code.fresh("s", varying)
    k = f"{length - 1} - {step}" if is_backward else step
    lines = [code.unrolled(f"{code.type(node.dtype, varying)} {total} = {b(k)};")]
    # The nearest entry comes last, since it is the one that has only just been computed.
    for offset, weight in reversed(list(zip(offsets, weights, strict=True))):
        other = f"{k} {'+' if is_backward else '-'} {offset}"
        term = f"{total} += {weight(other if is_backward else k)} * {out(other)};"
        lines.append(code.block(f"if ({step} >= {offset})", code.unrolled(term)))
    return code.loop(step, length, "\n".join([*lines, code.unrolled(f"{out(k)} = {total};")]))


def _warp(code: KernelBuilder, node: Node, varying: bool, out: Reader, *operands: Reader) -> str:
    (rows, columns, keeps_table), (x, y, gamma), dtype = node.attr, operands, node.dtype
    table = out if keeps_table else code.array("a", dtype, 2 * columns, varying)
    kind, i, j = code.type(dtype, varying), code.fresh("k"), code.fresh("k")
    rate, gap, best, low, high, least = (code.fresh("s", varying) for _ in range(6))
    exp2, log = (code.function(name, dtype, varying) for name in ("exp2", "log"))
    zero, one, log2_e = (code.literal(value, dtype, varying) for value in (0, 1, math.log2(math.e)))

    def cell(row: str, column: str) -> str:
        return table(f"({row}){'' if keeps_table else ' % 2'} * {columns} + {column}")

    left, above, corner = cell(i, f"{j} - 1"), cell(f"{i} - 1", j), cell(f"{i} - 1", f"{j} - 1")
    others = f"{exp2}(({least} - {high}) * {rate}) + {exp2}(({least} - ({low} < {left} ? {left} : {low})) * {rate})"
    soft_minimum = (
        f"const {kind} {low} = {above} < {corner} ? {above} : {corner};",
        f"const {kind} {high} = {above} < {corner} ? {corner} : {above};",
        f"const {kind} {least} = {low} < {left} ? {low} : {left};",
        f"{best} = {least} - {gamma('0')} * {log}({one} + {others});",
    )
    body = (
        code.unrolled(f"const {kind} {gap} = {x(i)} - {y(j)};\n{kind} {best} = {zero};"),
        code.block(f"if ({i} > 0 && {j} > 0)", "\n".join(map(code.unrolled, soft_minimum))),
        code.block(f"else if ({i} > 0)", code.unrolled(f"{best} = {above};")),
        code.block(f"else if ({j} > 0)", code.unrolled(f"{best} = {left};")),
        code.unrolled(f"{cell(i, j)} = {gap} * {gap} + {best};"),
    )
    lines = [
        code.unrolled(f"const {kind} {rate} = {log2_e} / {gamma('0')};"),
        code.loop(i, rows, code.loop(j, columns, "\n".join(body))),
    ]
    if not keeps_table:
        lines.append(code.unrolled(f"{out('0')} = {cell(str(rows - 1), str(columns - 1))};"))
    return "\n".join(lines)
