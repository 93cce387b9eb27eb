"""A sum over the rows for each column, taken in the same traversal as the sums for each row.

Each column leaves a vector, summed over the work-item's copies. After a tile, the vectors' lanes are summed many at
a time, and join the strip's partial sums in memory. Those are compensated, so a strip has two parts to merge.
"""

from portalazy._compiler.codegen.builder import added, scaled
from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.codegen.sinks.sum import carry
from portalazy._compiler.codegen.sinks.writer import Output, Writer
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import ROW
from portalazy.templates import render


class ColumnSumWriter(Writer):
    def __init__(self, context: FoldContext, output: Output) -> None:
        self._context, self._code, self._width = context, context.code, context.fold.channels
        lanes = self._code.plan.lanes
        self._length = -(-self._code.plan.tile * self._width // lanes) * lanes
        self._vectors = self._code.array("by_column", context.fold.dtype, self._length, True, copied=False)
        self._names = {
            "ctx": context,
            "width": self._width,
            "name": f"{output.prefix}_sum",
            "vectors": self._vectors,
        }

    def declarations(self) -> str:
        name, width, zero = self._names["name"], self._width, self._context.literal(0)
        kind = self._context.fold.dtype.c_name()
        return (
            f"GLOBAL {kind}* {name}_running = {name} + (part / splits * strips + strip) * 2 * columns * {width};\n"
            f"GLOBAL {kind}* {name}_pending = {name}_running + columns * {width};\n"
            + self._code.repeat(self._length, lambda k: f"{self._vectors(k)} = {zero};", unroll=False)
        )

    def opening(self) -> str:
        name, width = self._names["name"], self._width
        header = f"for (i64 k = first_column * {width}; k < end_column * {width}; k++)"
        return self._code.block(header, f"{name}_running[k] = {name}_pending[k] = 0;")

    def identity(self) -> str:
        return ""

    def lift(self) -> None:
        code, context, lanes = self._code, self._context, self._code.plan.lanes
        counts, kind = code.fresh("counts", True), code.type(DType.BOOL, True)
        numbers = f"({kind})({', '.join(map(str, range(lanes)))})"
        left = f"(int)(rows - row_@ < {lanes} ? rows - row_@ : {lanes})"
        code.emit(f"const {kind} {counts} = {numbers} < {left};", code.scopes[ROW])
        for channel in context.over(self._width):
            total = code.fresh("total")
            added_to = context.plus(total, context.fold.values[0], channel)
            context.emit(f"{context.type} {total} = {context.literal(0)};", channel)
            context.emit(f"{total} = {context.mask(context.and_kept(counts))} ? {added_to} : {total};", channel)
            context.emit(f"{self._vectors(added(scaled('t', self._width), channel))} = {total};", channel)

    def close_tile(self) -> str:
        return render(
            "sinks/column_sum", "close_tile", carry=carry(self._context, "running", "pending"), **self._names
        ).strip()

    def store(self) -> str:
        return ""
