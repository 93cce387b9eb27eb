"""Matrix products as loops over register tiles. The text does not grow with their size."""

from collections.abc import Callable
from dataclasses import dataclass

from portalazy._compiler.codegen.builder import KernelBuilder, added, scaled
from portalazy._compiler.ir.dtypes import DType


@dataclass(frozen=True)
class TiledProduct:
    """For each row and column, `store(row, column, the sum over k of left(row, k) * right(k, column))`."""

    code: KernelBuilder
    dtype: DType
    varying: bool  # Whether the terms are vectors.
    copied: bool  # Whether the work-item has one product for each of its vectors of rows.
    inner: int | str
    left: Callable[[str, str], str]
    right: Callable[[str, str], str]
    store: Callable[[str, str, str], str]

    def loops(self, rows: int, columns: int, row_tile: int, column_tile: int) -> str:
        def across(row: str, height: int) -> str:
            return self._in_tiles(columns, column_tile, lambda column, width: self._tile(row, height, column, width))

        return self._in_tiles(rows, row_tile, across)

    def _in_tiles(self, length: int, size: int, body: Callable[[str, int], str]) -> str:
        whole, rest = divmod(length, size)
        full = [self.code.repeat(whole, lambda number: body(scaled(number, size), size), False)] if whole else []
        return "\n".join(full + ([body(str(whole * size), rest)] if rest else []))

    def _tile(self, first_row: str, height: int, first_column: str, width: int) -> str:
        code, k = self.code, self.code.fresh("k")
        kind, zero = code.type(self.dtype, self.varying), code.literal(0, self.dtype, self.varying)
        ends_block = code.in_blocks(k, self.inner, self.dtype)
        starts, steps, moves, stores = [], [], [], []
        for row in (added(first_row, offset) for offset in range(height)):
            for column in (added(first_column, offset) for offset in range(width)):
                total, a, b = code.fresh("s", self.copied), self.left(row, k), self.right(k, column)
                if self.dtype.is_float:
                    steps.append(f"{total} = {code.function('fma', self.dtype, self.varying)}({a}, {b}, {total});")
                else:
                    steps.append(f"{total} += {a} * {b};")
                starts.append(f"{kind} {total} = {zero};")
                if ends_block:
                    starts.append(f"{kind} {total}_blocks = {zero};")
                    moves.append(f"{total}_blocks += {total};\n{total} = {zero};")
                    total = f"{total}_blocks + {total}"
                stores.append(self.store(row, column, total))
        before, during, move, after = ("\n".join(map(code.unrolled, texts)) for texts in (starts, steps, moves, stores))
        if ends_block:
            during += "\n" + code.block(f"if ({ends_block})", move)
        return "\n".join((before, code.loop(k, self.inner, during), after))
