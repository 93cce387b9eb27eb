"""A sum over the rows for each column, taken in the same traversal as the sums for each row.

Each column leaves a vector, summed over the work-item's copies. After a tile, the vectors' lanes are summed many at
a time, and join the strip's partial sums in memory. Those are compensated, so a strip has two parts to merge.
"""

from portalazy._compiler.codegen import shuffles
from portalazy._compiler.codegen.compensation import carry
from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.codegen.sinks.writer import Output, Writer
from portalazy._compiler.codegen.tree.expr import added, c, scaled
from portalazy._compiler.codegen.tree.statements import (
    Code,
    Jump,
    assign,
    block,
    constants,
    evaluate,
    for_,
    if_,
    loop,
    variables,
)
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import ROW


class StripSumWriter(Writer):
    """Finds the strip's running and pending sums for each column, and clears them."""

    def __init__(self, context: FoldContext, output: Output) -> None:
        self._context, self._code, self._width = context, context.code, context.fold.channels
        self._lanes = self._code.plan.lanes
        self._name = f"{output.prefix}_sum"
        self._running, self._pending = f"{self._name}_running", f"{self._name}_pending"
        self._pointer_type = f"GLOBAL {context.fold.dtype.c_name()}*"

    def declarations(self) -> Code:
        width = self._width
        start = f"{self._name} + (part / splits * strips + strip) * 2 * columns * {width}"
        return (
            variables(self._pointer_type, (self._running, start)),
            variables(self._pointer_type, (self._pending, f"{self._running} + columns * {width}")),
        )

    def opening(self) -> Code:
        lanes, end, zero = self._lanes, f"end_column * {self._width}", self._context.literal(0)
        vectors = [evaluate(c(f"vstore{lanes}({{}}, 0, {sums} + k)", zero)) for sums in (self._running, self._pending)]
        return block(
            variables("i64", k=f"first_column * {self._width}"),
            loop(None, f"k + {lanes} <= {end}", f"k += {lanes}", vectors) if lanes > 1 else None,
            loop(None, f"k < {end}", "k++", assign(f"{self._running}[k]", f"{self._pending}[k] = 0")),
        )


class ColumnSumWriter(StripSumWriter):
    def __init__(self, context: FoldContext, output: Output) -> None:
        super().__init__(context, output)
        length = -(-self._code.plan.tile * self._width // self._lanes) * self._lanes
        self._vectors = self._code.array("by_column", context.fold.dtype, length, True, copied=False)

    def declarations(self) -> Code:
        zero = self._context.literal(0)
        clear = self._code.repeat(self._vectors.length, lambda k: assign(self._vectors(k), zero), unroll=False)
        return super().declarations(), clear

    def lift(self) -> None:
        code, context, lanes = self._code, self._context, self._lanes
        counts, kind = code.fresh("counts", True), code.type(DType.BOOL, True)  # Whether a lane has a row of its own.
        numbers = f"({kind})({', '.join(map(str, range(lanes)))})"
        left = f"(int)(rows - row_@ < {lanes} ? rows - row_@ : {lanes})"
        code.emit(code.scopes[ROW], constants(kind, (counts, f"{numbers} < {left}")))
        for channel in context.over(self._width):
            total = code.fresh("total")
            added_to = context.plus(total, context.fold.values[0], channel)
            context.emit(channel, variables(context.type, (total, context.literal(0))))
            is_counted = context.mask(context.and_kept(counts))
            context.emit(channel, assign(total, c("{} ? {} : {}", is_counted, added_to, total)))
            context.emit(channel, assign(self._vectors(added(scaled("t", self._width), channel)), total))

    def close_tile(self) -> Code:
        width, lanes = self._width, self._lanes
        summing, sums = shuffles.sum_lanes(self._context.type, [self._vectors(f"k + {n}") for n in range(lanes)])
        body = (
            summing,
            variables(self._pointer_type, sums=f"{self._running} + tile_start * {width} + k"),
            variables(self._pointer_type, rests=f"{self._pending} + tile_start * {width} + k"),
            self._add_to_memory(sums),
        )
        return for_("k", 0, f"tile_length * {width}", body, step=lanes, unroll=1)

    def _add_to_memory(self, vector: str) -> Code:
        """Add the lanes of `vector` to the compensated sums at `sums` and `rests`, as far as the tile goes."""
        kind, lanes, length = self._context.type, self._lanes, f"tile_length * {self._width}"
        compensate = carry(self._code, self._context.fold.dtype, "running", "pending")
        if lanes == 1:
            loads = variables(kind, running="*sums", pending=f"*rests + {vector}")
            return loads, compensate, assign("*sums", "running"), assign("*rests", "pending")
        whole = if_(
            f"k + {lanes} <= {length}",
            variables(kind, running=f"vload{lanes}(0, sums)", pending=f"vload{lanes}(0, rests) + {vector}"),
            compensate,
            evaluate(f"vstore{lanes}(running, 0, sums)"),
            evaluate(f"vstore{lanes}(pending, 0, rests)"),
            Jump("continue"),
        )

        # Lane by lane, since PoCL loses what a loop copies into a union of four floats.
        def loaded(array: str) -> str:
            return f"({kind})({', '.join(f'{lane} < left ? {array}[{lane}] : 0' for lane in range(lanes))})"

        def stored(lane: int) -> Code:
            stores = assign(f"sums[{lane}]", f"running.s{lane:x}"), assign(f"rests[{lane}]", f"pending.s{lane:x}")
            return if_(f"{lane} < left", stores)

        return (
            whole,
            constants("int", left=f"{length} - k"),
            variables(kind, running=loaded("sums")),
            variables(kind, pending=f"{loaded('rests')} + {vector}"),
            compensate,
            [stored(lane) for lane in range(lanes - 1)],
        )
