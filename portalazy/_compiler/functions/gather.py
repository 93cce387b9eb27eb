"""Reading a table at indices that the formula computes."""

from typing import NamedTuple

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, Node, constant, make
from portalazy._compiler.ir.ops import add, apply, both, eq, le, lt, mul, neg, where
from portalazy._compiler.ir.promotion import cast
from portalazy._compiler.ir.vector_ops import concat, extract, iota, reduce


def checked(index: Node, size: Node, wraps: bool = True) -> Node:
    """`index` as an int64 in [0, size), with negative ones counted from the end if it `wraps`.

    Any other value is reported by the kernel, and the call raises. Entry 0 stands in for it until then.
    """
    bound = cast(size, index.dtype)
    valid = both(le(neg(bound) if wraps else 0, index), lt(index, bound))
    if index.dtype.is_float:
        valid = both(valid, eq(apply("floor", index), index))
    whole = cast(where(valid, index, 0), DType.INT64)
    return make("check", (where(lt(whole, 0), add(whole, size), whole), valid, index, size), DType.INT64, 1)


def look_up(table: Node, *operands: Node, width: int, wraps: bool) -> Node:
    """Read entries of `width` values from a table. `operands` are an index for each axis, then the axes' sizes.

    An index that is a vector reads several entries, which are concatenated.
    """
    indices, sizes = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    entries = []
    for k in range(max(index.width for index in indices)):
        scalars = (extract(index, k, 1) if index.width > 1 else index for index in indices)
        good = (checked(scalar, size, wraps) for scalar, size in zip(scalars, sizes, strict=True))
        entries.append(make("gather", (table, *good, *sizes), table.dtype, width))
    return concat(*entries)


def pick(vector: Node, index: Node, size: Node) -> Node:
    """`vector[index]`, by comparing with every position: for a vector that is computed or differs between points."""
    chosen = (eq(iota(vector.width), checked(extract(index, k, 1), size)) for k in range(index.width))
    picked = concat(*(reduce(where(mask, vector, 0)) for mask in chosen))
    return apply("ne", picked, 0) if vector.dtype == DType.BOOL else picked


class Address(NamedTuple):
    """The offset of a gather's entry, as `by_row + shared`. Only `by_row` differs between a work-item's rows."""

    by_row: Node | None
    shared: Node
    # Set where the columns choose along one axis alone, so that each row reads within one line of the table:
    # the index, the axis's size, its stride, and the part of `shared` that is left.
    line: tuple[Node, Node, Node, Node] | None


def address(gather: Node) -> Address:
    count = len(gather.args) // 2
    axes = []
    stride = constant(gather.width, DType.INT64)
    for index, size in reversed(list(zip(gather.args[1 : 1 + count], gather.args[1 + count :], strict=True))):
        axes.append((index, size, stride))
        stride = mul(stride, size)

    def offset(*varying: int) -> Node:
        # In this order, each partial sum is computed in the outermost loop that it can be.
        terms = [mul(index, stride) for each in varying for index, _, stride in axes if index.axes == each]
        total = terms[0] if terms else constant(0, DType.INT64)
        for term in terms[1:]:
            total = add(total, term)
        return total

    by_column = [axis for axis in axes if axis[0].axes & COLUMN]
    is_line = gather.axes == PAIR and len(by_column) == 1 and by_column[0][0].axes == COLUMN
    line = (*by_column[0], offset(0)) if is_line else None
    return Address(offset(ROW, PAIR) if gather.axes & ROW else None, offset(0, COLUMN), line)
