"""Matrix products along the vector axis, as loops over register tiles. The text does not grow with their size."""

from collections.abc import Callable

from portalazy._compiler.graph import ROW, Node
from portalazy._compiler.lowering.code import Array, Code, added, scaled


def product_loops(code: Code, node: Node, left: Array, right: Array, result: Array, spell: Callable[..., str]) -> str:
    product, varying = node.attr, bool(node.axes & ROW)
    kind, zero = code.type(node.dtype, varying), code.literal(0, node.dtype, varying)
    (row_stride, left_step), (column_stride, right_step) = product.left_strides, product.right_strides
    along_rows = product.rows > product.columns
    tiled, other = (product.rows, product.columns) if along_rows else (product.columns, product.rows)

    def tile(outer: str, first: str, size: int) -> str:
        inner = code.fresh("k")
        starts, steps, stores = [], [], []
        for offset in range(size):
            row, column = (added(first, offset), outer) if along_rows else (outer, added(first, offset))
            total = code.fresh("s", varying)
            a = left(added(scaled(row, row_stride), scaled(inner, left_step)))
            b = right(added(scaled(column, column_stride), scaled(inner, right_step)))
            starts.append(f"{kind} {total} = {zero};")
            steps.append(f"{total} = {spell('fma', node.dtype, varying, a, b, total)};")
            stores.append(f"{result(added(scaled(row, product.columns), column))} = {total};")
        loop = code.block(f"for (int {inner} = 0; {inner} < {product.inner}; {inner}++)", _lines(code, steps))
        return "\n".join((_lines(code, starts), loop, _lines(code, stores)))

    def tiles(outer: str) -> str:
        size = code.plan.product_tile
        whole, rest = divmod(tiled, size)
        full = [code.repeat(whole, lambda number: tile(outer, scaled(number, size), size), False)] if whole else []
        return "\n".join(full + ([tile(outer, str(whole * size), rest)] if rest else []))

    return code.repeat(other, tiles, unroll=False)


def _lines(code: Code, statements: list[str]) -> str:
    return "\n".join(map(code.unrolled, statements))
