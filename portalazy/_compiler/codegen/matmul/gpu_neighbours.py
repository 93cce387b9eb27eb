"""Register tiles in which neighbouring work-items share their rows.

A value from local memory should serve several rows, but a work-item has registers for only one long row. So each of a
few neighbours takes a part of the entries of all their rows. That needs the same registers, and far fewer loads.

- In a contraction, two neighbours take the even and the odd entries, and exchange their sums by a shuffle.
- In a wide sum, four neighbours take a quarter of the entries each. Every sum keeps its order.
"""

from portalazy._compiler.analysis import matmul
from portalazy._compiler.codegen.matmul.gpu_local import DeferredScale, LocalTiles, PairBuffer, SumLayout
from portalazy._compiler.codegen.matmul.staging import unrolled_loop
from portalazy._compiler.codegen.tree.arrays import Array, LocalArray, Reader
from portalazy._compiler.codegen.tree.expr import Operand, c
from portalazy._compiler.codegen.tree.statements import Barrier, Code, assign, block, constants, for_, variables
from portalazy._compiler.codegen.values import Step
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import ROW, Node
from portalazy._compiler.planning.gpu_tiles import SPAN, TILE, WideSum

_COLUMNS_AT_ONCE = 8


def _row_of(sum: str) -> str:
    """Which of the group's rows a work-item's running total of a wide sum belongs to."""
    return f"(ITEM_ID & ~3) + {sum} % 4"


def _entry_of(sum: str) -> str:
    """Which entry that total belongs to. A work-item has runs of four, so that one load takes a run."""
    return f"{sum} / 16 * 16 + (ITEM_ID & 3) * 4 + {sum} / 4 % 4"


class NeighbourTiles(LocalTiles):
    def _halves_of_two_rows(self, node: Node) -> Step[Reader]:
        """Load every other entry of the work-item's row and of its neighbour's. The reader gives row `side`'s."""
        code, array = self.code, self.code.registers("own", node.dtype, node.width)
        read = yield self._from_inputs(node)
        load = (
            constants("i64", row_0=f"row_tile * {self.plan.rows_per_group} + (ITEM_ID ^ n % 2)"),
            assign(array("n"), read("(n / 2 * 2 + (ITEM_ID & 1))")),
        )
        code.emit(code.scopes[ROW], unrolled_loop("n", node.width, load))
        return lambda k: array(c("{} + side", k))

    def _contraction(self, node: Node, buffer: PairBuffer, is_wanted: str = "") -> Step[Code]:
        if node not in self.plan.shared:
            return (yield super()._contraction(node, buffer))  # type: ignore[no-any-return]
        (term,), size, rows = node.args, _COLUMNS_AT_ONCE, dict[Node, Reader]()
        vectors = matmul.staged_for_contraction(term)
        span = self._span(term, vectors)
        for vector in matmul.row_vectors(term, matmul.GPU_RULES):
            rows[vector] = yield self._halves_of_two_rows(vector)
        staging, add = yield self._adder(term, vectors, span, True, rows)
        opening, stage, closing = staging.for_contraction()

        def for_columns(*body: Code) -> Code:
            return unrolled_loop("e", size, constants("int", t="block + e"), body)

        def add_span(first: int) -> Code:
            add_entries = (
                constants("int", entry="2 * step + (ITEM_ID & 1)", k="first + 2 * step"),
                for_columns(unrolled_loop("side", 2, assign("sums[side][e]", add("sums[side][e]", "k")))),
            )
            add_block = self.code.unrolled(
                variables(self._type, (f"sums[2][{size}]", None)),
                for_columns(assign("sums[0][e]", buffer("t") if first else 0), assign("sums[1][e]", 0)),
                unrolled_loop("step", min(span, term.width - first) // 2, add_entries),
                for_columns(assign(buffer("t"), "sums[0][e] + __shfl_xor_sync(0xffffffff, sums[1][e], 1)")),
            )
            return block(constants("int", first=first), stage, for_("block", 0, TILE, add_block, step=size, unroll=1))

        return opening, [add_span(first) for first in range(0, term.width, span)], closing

    def _add_parts(self, totals: Array, wide: WideSum, scale: DeferredScale) -> Step[None]:
        if (term := wide.rest) is None or term not in self.plan.shared:
            return (yield super()._add_parts(totals, wide, scale))  # type: ignore[no-any-return]
        code, running = self.code, self._running_totals(term)

        def published(name: str, dtype: DType, own: Operand) -> Operand:
            """Let the neighbours read a value of the work-item's row, and give its value at the row of sum `e`."""
            code.local_arrays[name] = LocalArray(dtype, self.plan.rows_per_group)
            code.after_columns.append(code.unrolled(assign(f"{name}[ITEM_ID]", own)))
            return f"{name}[{_row_of('e')}]"

        start = running("k")
        if scale.of_tile:
            start = c("{} * {}", start, published("row_scales", self.plan.dtype, scale.of_tile))
        kept_bits = published("row_bits", DType.INT32, "kept_bits_@") if code.kept else ""
        span = self._span(term, matmul.staged_for_sum(term))
        size = SPAN if span == SPAN and term.width % SPAN == 0 else TILE if span % TILE == 0 else 16
        layout = SumLayout(size, _entry_of("e"), _row_of("e"), kept_bits)
        load, store = assign("sums_@[e]", start), assign(running("k"), "sums_@[e]")
        code.after_columns += [(yield self._wide_sum(term, 0, term.width, load, store, layout)), Barrier()]
        flush = self._flush(running, term, assign(totals("k"), "value", "+="), _entry_of("i"), _row_of("i"))
        self._flushes[totals].append(flush)
