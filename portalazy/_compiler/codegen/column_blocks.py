"""Takes a GPU's columns a block at a time, so that a monoid tests its rare branch once for all of them.

The formula's values for the block wait in registers. The ordinary column loop then takes what is left of the tile.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN


class ColumnBlock:
    """`values[k][index]` is an entry of the fold's k-th value at the block's column `e`, for use in `over_columns`."""

    def __init__(self, context: FoldContext) -> None:
        """Emits the formula into the column loop, and copies it from there. So make this before the monoid's `lift`."""
        self._code = code = context.code
        self._declarations: list[str] = []
        self._stores: list[str] = []
        self.values = [
            [self._held(context.element(value, index), value.dtype) for index in range(value.width)]
            for value in context.fold.values
        ]
        self._kept = code.kept and self._held(code.kept, DType.BOOL)
        self._formula = list(code.scopes[COLUMN].lines)

    def _held(self, text: str, dtype: DType) -> str:
        code, name = self._code, self._code.fresh("held", varying=True)
        self._declarations.append(code.unrolled(f"{dtype.c_name()} {name}[{code.plan.column_block}];"))
        self._stores.append(code.unrolled(f"{name}[e] = {text};"))
        return f"{name}[e]"

    @property
    def computation(self) -> str:
        """C that fills the registers."""
        body = "\n".join(("const int t = block + e;", "const i64 j = tile_start + t;", *self._formula, *self._stores))
        return "\n".join((*self._declarations, self.over_columns(lambda: body)))

    def over_columns(self, body: Callable[[], str]) -> str:
        """An unrolled loop. While `body` writes its text, the site's `if_kept` and `and_kept` speak of column `e`."""
        with self._at_held_column():
            loop = self._code.block(f"for (int e = 0; e < {self._code.plan.column_block}; e++)", body())
        return f"#pragma unroll\n{loop}"

    @contextmanager
    def _at_held_column(self) -> Iterator[None]:
        current, self._code.kept = self._code.kept, self._kept
        yield
        self._code.kept = current


def loop(context: FoldContext, lift_block: Callable[[FoldContext, ColumnBlock], tuple[str, str]]) -> str:
    """C for all the whole blocks of a tile."""
    code, block = context.code, ColumnBlock(context)
    opening, lift = lift_block(context, block)
    size = code.plan.column_block
    header = f"for (int block = 0; block < tile_length / {size} * {size}; block += {size})"
    return "\n".join(filter(None, (opening, "#pragma unroll 1", code.block(header, f"{block.computation}\n{lift}"))))
