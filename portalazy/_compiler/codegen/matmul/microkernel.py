"""Matrix products as loops over register tiles. The text does not grow with their size."""

from collections.abc import Callable
from dataclasses import dataclass

from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.tree.expr import Operand, added, c, scaled
from portalazy._compiler.codegen.tree.statements import Code, assign, if_, variables
from portalazy._compiler.ir.dtypes import DType


def in_tiles(code: KernelBuilder, length: int, size: int, body: Callable[[Operand, int], Code]) -> Code:
    """`body(start, size)` in a loop over the whole tiles of an axis, and once more for what is left."""
    whole, rest = divmod(length, size)
    full = code.repeat(whole, lambda number: body(scaled(number, size), size), False) if whole else None
    return full, body(whole * size, rest) if rest else None


@dataclass(frozen=True)
class TiledProduct:
    """For each row and column, `store(row, column, the sum over k of left(row, k) * right(k, column))`."""

    code: KernelBuilder
    dtype: DType
    varying: bool  # Whether the terms are vectors.
    copied: bool  # Whether the work-item has one product for each of its vectors of rows.
    inner: Operand
    left: Callable[[Operand, Operand], Operand]
    right: Callable[[Operand, Operand], Operand]
    store: Callable[[Operand, Operand, Operand], Code]
    start: Callable[[Operand, Operand], Operand] | None = None  # Of the sum at a row and a column, in place of 0.

    def loops(self, rows: int, columns: int, row_tile: int, column_tile: int) -> Code:
        def across(row: Operand, height: int) -> Code:
            return in_tiles(self.code, columns, column_tile, lambda first, width: self._tile(row, height, first, width))

        return in_tiles(self.code, rows, row_tile, across)

    def _tile(self, first_row: Operand, height: int, first_column: Operand, width: int) -> Code:
        code, k = self.code, self.code.counter()
        kind, zero = code.type(self.dtype, self.varying), code.literal(0, self.dtype, self.varying)
        ends_block = code.ends_block(k, self.inner, self.dtype)
        starts, steps, moves, stores = [], [], [], []
        for row in (added(first_row, offset) for offset in range(height)):
            for column in (added(first_column, offset) for offset in range(width)):
                total, a, b = code.fresh("s", self.copied), self.left(row, k), self.right(k, column)
                if self.dtype.is_float:
                    steps.append(assign(total, code.function("fma", self.dtype, self.varying)(a, b, total)))
                else:
                    steps.append(assign(total, c("{} * {}", a, b), "+="))
                starts.append(variables(kind, (total, self.start(row, column) if self.start else zero)))
                if ends_block:
                    starts.append(variables(kind, (f"{total}_blocks", zero)))
                    moves.append((assign(f"{total}_blocks", total, "+="), assign(total, zero)))
                    total = f"{total}_blocks + {total}"
                stores.append(self.store(row, column, total))
        move = if_(ends_block, map(code.unrolled, moves)) if ends_block else None
        return (
            [code.unrolled(start) for start in starts],
            code.loop(k, self.inner, map(code.unrolled, steps), move),
            [code.unrolled(store) for store in stores],
        )
