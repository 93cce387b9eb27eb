"""Takes a GPU's columns a block at a time, so that a monoid tests its rare branch once for all of them.

The formula's values for the block wait in registers. The ordinary column loop then takes what is left of the tile.
"""

from collections.abc import Callable

from portalazy._compiler.codegen import column_loop
from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.codegen.tree.expr import Operand
from portalazy._compiler.codegen.tree.statements import Code, assign, variables
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN


class ColumnBlock:
    """`values[k][index]` is an entry of the fold's k-th value at the block's column `e`, for use in `over_columns`."""

    def __init__(self, context: FoldContext) -> None:
        """Emit the formula into the column loop, and copy its statements from there for use in a block.

        This must happen before `lift` adds the monoid's own statements to that loop.
        """
        self._code = code = context.code
        self._size = code.plan.column_block
        self._declarations: list[Code] = []
        self._stores: list[Code] = []
        self.values = [
            [self._held(context.element(value, index), value.dtype) for index in range(value.width)]
            for value in context.fold.values
        ]
        self._kept = code.kept and self._held(code.kept, DType.BOOL)
        self._formula = tuple(code.scopes[COLUMN].statements)

    def _held(self, value: Operand, dtype: DType) -> str:
        code, name = self._code, self._code.fresh("held", varying=True)
        self._declarations.append(code.unrolled(variables(dtype.c_name(), (f"{name}[{self._size}]", None))))
        self._stores.append(code.unrolled(assign(f"{name}[e]", value)))
        return f"{name}[e]"

    def over_columns(self, body: Callable[[], Code]) -> Code:
        """An unrolled loop over the block. While `body` runs, `if_kept` and `and_kept` refer to column `e`."""
        current, self._code.kept = self._code.kept, self._kept
        loop = column_loop.each_in_block(self._size, body())
        self._code.kept = current
        return loop

    def loop(self, lift: Code) -> Code:
        """The loop over a tile's whole blocks, which computes the values of each and then runs `lift`."""
        computation = column_loop.each_column_in_block(self._size, self._formula, self._stores)
        return column_loop.each_block(self._size, self._declarations, computation, lift)
