"""Table caches: a work-item's own copy of part of a table, whose size is known only at the call.

A row tile that reads `A[I_i, J_j]` copies its lines of `A` side by side, and each column is then one vector load.
A gradient is summed in a cache in float64, and reaches the table once per row tile. The caller decides whether a cache
pays, and passes a length of 0 if not.
"""

from typing import NamedTuple

from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.tree.expr import Expr, Operand, added, c, scaled
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node


class TableCache(NamedTuple):
    name: str
    type: str
    entry_bytes: int
    sizes: tuple[int, ...]  # The slots of the numbers whose product is its length.
    visits: int  # Accesses to its entries, for each column.

    @property
    def length(self) -> str:
        """The kernel's parameter for its length."""
        return f"{self.name}_length"


def new_cache(code: KernelBuilder, dtype: DType, width: int, sizes: tuple[Node, ...], by_row: bool) -> TableCache:
    """Describe a table cache, and give it a name.

    With `by_row`, each of the work-item's rows has its own value in an entry. Without it, they all share one.
    """
    rows = code.plan.lanes * code.plan.unroll
    slots = tuple(size.attr.slot for size in sizes)
    entry_bytes = dtype.size * width * (rows if by_row else 1)
    return TableCache(code.fresh("cache"), code.type(dtype, by_row), entry_bytes, slots, 1 if by_row else rows // 4 + 1)


def cached_entry(code: KernelBuilder, cache: TableCache, gather: Node, column: Operand, k: Operand) -> Expr:
    """Entry `k` of what the rows gather at `column`, in a cache that is by row."""
    return c("{}[{} + @]", cache.name, scaled(added(scaled(column, gather.width), k), code.plan.unroll))
