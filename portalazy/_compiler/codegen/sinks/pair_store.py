"""Stores a value for every pair, as `dense` does. The result has each row's values side by side.

The column loop leaves a vector of rows for each column and entry. After a tile, squares of those are transposed, so
that each store writes a whole vector of one row's values.
"""

import math

from portalazy._compiler.codegen import shuffles
from portalazy._compiler.codegen.gather import prefetch
from portalazy._compiler.codegen.matmul.cpu_registers import RegisterTiles
from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.codegen.sinks.sum import has_signed_zero
from portalazy._compiler.codegen.sinks.writer import Output, Writer
from portalazy._compiler.codegen.tree.expr import Operand, added, c, scaled
from portalazy._compiler.codegen.tree.statements import Code, assign, block, constants, evaluate, for_, loop, variables

_CACHE_LINE = 64


def _power_of_two_from(least: float) -> int:
    return 1 << (math.ceil(least) - 1).bit_length()


class PairStoreWriter(Writer):
    def __init__(self, context: FoldContext, output: Output) -> None:
        self._context, self._code, self._width = context, context.code, context.fold.channels
        self._name = f"{output.prefix}_sum"
        self._values = self._code.array("pairs", context.fold.dtype, self._code.plan.tile * self._width, True)

    def lift(self) -> None:
        code, context, (value,) = self._code, self._context, self._context.fold.values
        # Each value is added to the zero that its sum starts from, so that even a zero's sign is as in that sum.
        start, absent = context.literal(-0.0 if has_signed_zero(context.fold) else 0), context.literal(0)
        if isinstance(context.matmul, RegisterTiles) and code.plan.lanes > 1 and code.plan.group_size == 1:
            context.matmul.sink_prefetches.append(self._prefetch)
        if code.kept:  # The column loop may skip a column that no row keeps.
            clear = code.repeat(self._values.length, lambda k: assign(self._values(k), absent), unroll=False)
            code.before_columns.append(code.unrolled(clear))
        for channel in context.over(self._width):
            place = self._values(added(scaled("t", self._width), channel))
            context.emit(channel, assign(place, context.if_kept(context.plus(start, value, channel), absent)))

    def _prefetch(self, first: Operand, columns: int, step: Operand) -> Code:
        """Fetch the lines that the tile will be stored to. Each register tile takes a few rows, a line in each step."""
        plan, per_line = self._code.plan, _CACHE_LINE // self._context.fold.dtype.size
        lines = _power_of_two_from(plan.tile * self._width / per_line)
        rows = _power_of_two_from(plan.rows_per_group * columns / plan.tile)
        row = c("row_0 + {} * {} / {} + ({} / {} & {})", first, plan.rows_per_group, plan.tile, step, lines, rows - 1)
        return prefetch(c("{} + ({} & {}) * {}", self._start_of(row), step, lines - 1, per_line))

    def _start_of(self, row: Operand) -> Operand:
        """Where a row's values for the current tile go."""
        return c("{} + ((part / splits * rows + {}) * columns + tile_start) * {}", self._name, row, self._width)

    def close_tile(self) -> Code:
        lanes, dtype = self._code.plan.lanes, self._context.fold.dtype
        one_by_one = for_("rest", "k", "length", assign("line[r * stride + rest]", self._values.lane("rest", "r")))
        return block(
            constants("i64", stride=f"columns * {self._width}"),
            constants("int", length=f"tile_length * {self._width}"),
            constants("int", height=f"rows - row_@ < {lanes} ? (rows < row_@ ? 0 : (int)(rows - row_@)) : {lanes}"),
            variables(f"GLOBAL {dtype.c_name()}*", line=self._start_of("row_@")),
            variables("int", k=0),
            self._in_squares() if lanes > 1 and dtype.is_float else None,
            for_("r", 0, "height", one_by_one),
        )

    def _in_squares(self) -> Code:
        """Store the tile's values as far as they fill whole vectors, if all of the lanes have a row."""
        lanes, kind = self._code.plan.lanes, self._context.type
        sources = [self._values(added("k", lane)) for lane in range(lanes)]
        targets = [f"by_row{lane}" for lane in range(lanes)]
        return loop(
            None,
            f"height == {lanes} && k + {lanes} <= length",
            f"k += {lanes}",
            variables(kind, *((target, None) for target in targets)),
            shuffles.transpose(self._code, self._context.fold.dtype, sources, targets),
            [evaluate(c(f"vstore{lanes}({{}}, 0, line + {{}} * stride + k)", row, n)) for n, row in enumerate(targets)],
        )
