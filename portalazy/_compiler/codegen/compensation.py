"""The step of compensated summation, which keeps a sum's error from growing with the number of terms."""

from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.tree.expr import Operand, c
from portalazy._compiler.codegen.tree.statements import Code, assign, block, constants
from portalazy._compiler.ir.dtypes import DType


def carry(code: KernelBuilder, dtype: DType, total: Operand, pending: Operand, varying: bool = True) -> Code:
    """Move `pending` into `total`, and leave in it what rounding lost. An infinite total has nothing to lose."""
    kind, zero = code.type(dtype, varying), code.literal(0, dtype, varying)
    if not dtype.is_float:
        return assign(total, pending, "+="), assign(pending, zero)
    return block(
        constants(kind, next=c("{} + {}", total, pending)),
        constants(kind, lost=c("{} - (next - {})", pending, total)),
        assign(pending, c("lost - lost == {0} ? lost : {0}", zero)),
        assign(total, "next"),
    )


def every_few_tiles(code: KernelBuilder, count: int) -> Operand:
    """Count the tiles of columns that the rows have met, and return a test that holds in every `count`-th."""
    done = code.array("tiles_done", DType.INT32, 1, False)(0)
    code.identities.append(assign(done, -1))
    code.before_columns.append(assign(done, c("({} + 1) % {}", done, count)))
    return c("{} == {}", done, count - 1)
