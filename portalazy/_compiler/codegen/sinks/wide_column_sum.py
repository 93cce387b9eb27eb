"""A wide sum over the rows for each column, as a matrix product in the same traversal as the sums for each row.

The rest of the kernel has rows in the lanes of its vectors. This product sums over the rows, so it has entries there:

- Each tile of rows first transposes the vectors that the term needs of its rows.
- The column loop stores the term's scalars, such as the weights of a softmax, which the product then broadcasts.
- After that loop, a register tile of columns by entries sums over the rows, and is added to the strip's sums in memory.

As in column_sum.py, a strip has running sums and pending ones. A tile of rows touches only the pending sums, which
halves its traffic to memory, and every few tiles those are carried into the running ones.
"""

from portalazy._compiler.analysis import column_sums
from portalazy._compiler.codegen import shuffles
from portalazy._compiler.codegen.column_loop import at_column
from portalazy._compiler.codegen.compensation import carry
from portalazy._compiler.codegen.gather import prefetch
from portalazy._compiler.codegen.matmul.interface import Adder
from portalazy._compiler.codegen.matmul.microkernel import in_tiles
from portalazy._compiler.codegen.sinks.column_sum import StripSumWriter
from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.codegen.sinks.writer import Output
from portalazy._compiler.codegen.tree.arrays import Reader
from portalazy._compiler.codegen.tree.expr import Operand, added, c, joined, scaled
from portalazy._compiler.codegen.tree.statements import (
    Code,
    assign,
    block,
    constants,
    evaluate,
    for_,
    if_,
    loop,
    variables,
)
from portalazy._compiler.codegen.values import Step, run
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM, Node

_ROW_TILES_PER_CARRY = 64  # Each adds one term to the pending sums.


class WideColumnSumWriter(StripSumWriter):
    """In its code, `r` is a row's place in the tile of rows, and `height` is the number of rows that exist there."""

    def __init__(self, context: FoldContext, output: Output) -> None:
        super().__init__(context, output)
        self._term, self._rows = context.fold.values[0], self._code.plan.rows_per_group
        # The entries are cut into vectors. If the last would be short, it starts earlier and overlaps the one before.
        self._vectors, self._overlap = -(-self._width // self._lanes), -self._width % self._lanes
        self._readers: dict[Node, Reader] = {}

    def lift(self) -> None:
        add: Adder = run(self._context.matmul.adder(self._term, column_sums.is_leaf, self._leaf))
        columns, vectors = self._tile_shape()

        def columns_at_once(count: int) -> Code:
            def tile(first: Operand, size: int) -> Code:
                starts = [scaled(added(first, n), self._lanes) for n in range(size)]
                return self._register_tile(add, count, starts, 0)

            whole = in_tiles(self._code, self._width // self._lanes, vectors, tile)
            last = self._overlap and self._register_tile(add, count, [self._width - self._lanes], self._overlap)
            return loop(None, f"first + {count} <= tile_length", f"first += {count}", whole, last or None)

        height = constants("int", height=f"rows - row_0 < {self._rows} ? (int)(rows - row_0) : {self._rows}")
        loops = [columns_at_once(count) for count in dict.fromkeys((columns, 1))]
        self._code.after_columns.append(block(height, variables("int", first=0), loops))

    def close_tile(self) -> Code:
        code, dtype, lanes = self._code, self._term.dtype, self._lanes
        running, pending = f"{self._running} + k", f"{self._pending} + k"

        def carry_at_k(varying: bool) -> Code:
            kind = code.type(dtype, varying)
            return (
                variables(kind, running=self._loaded(running, varying), pending=self._loaded(pending, varying)),
                carry(code, dtype, "running", "pending", varying),
                self._stored(running, "running", varying),
                self._stored(pending, "pending", varying),
            )

        return if_(
            f"row_tile / strips % {_ROW_TILES_PER_CARRY} == {_ROW_TILES_PER_CARRY - 1}",
            variables("i64", k=f"tile_start * {self._width}", stop=f"(tile_start + tile_length) * {self._width}"),
            loop(None, f"k + {lanes} <= stop", f"k += {lanes}", carry_at_k(True)),
            loop(None, "k < stop", "k++", carry_at_k(False)),
        )

    def _tile_shape(self) -> tuple[int, int]:
        """The columns and the vectors of a register tile. It has as many sums as the kernel's other tiles."""
        sums = 3 * (self._code.plan.register_tile or 4)
        if column_sums.reads_column_vectors(self._term):  # Those take a register beside each sum.
            sums //= 2
        whole = self._width // self._lanes
        vectors = whole if whole <= 4 else 4 if sums >= 24 else 3
        return max(1, min(8, sums // vectors)), vectors

    def _register_tile(self, add: Adder, columns: int, starts: list[Operand], overlap: int) -> Code:
        """Sum over the rows for some columns from `first` on, and for the vectors of entries at `starts`.

        The first `overlap` lanes belong to another vector, and add nothing.
        """
        code, kind, zero, width = self._code, self._context.type, self._context.literal(0), self._width
        totals = [[code.fresh("s") for _ in starts] for _ in range(columns)]
        steps, stores = [], []
        for number, own in enumerate(totals):
            column, sums = at_column(added("first", number)), list(zip(own, starts, strict=True))
            steps.append(block(column, (assign(total, add(total, start)) for total, start in sums)))
            stores.append(block(column, (self._add_to_pending(total, start, overlap) for total, start in sums)))
        # The next columns' sums lie end to end. Each step fetches its share of them, long before they are needed.
        share = -(-columns * len(starts) * self._lanes // self._rows)
        ahead = c("(tile_start + first + {0}) * {1} + ({2}) * {0} + r * {3}", columns, width, starts[0], share)
        return block(
            [variables(kind, (total, zero)) for own in totals for total in own],
            for_("r", 0, "height", steps, prefetch(added(self._pending, ahead)) if self._lanes > 1 else None, unroll=1),
            stores,
        )

    def _add_to_pending(self, total: Operand, start: Operand, overlap: int) -> Code:
        if overlap:
            lanes = (self._code.lane(total, lane) if lane >= overlap else 0 for lane in range(self._lanes))
            total = c("({})({})", self._context.type, joined(", ", lanes))
        place = added(self._pending, scaled("j", self._width), start)
        return self._stored(place, c("{} + {}", self._loaded(place), total))

    def _loaded(self, place: Operand, varying: bool = True) -> Operand:
        return c(f"vload{self._lanes}(0, {{}})" if self._code.lanes(varying) > 1 else "*({})", place)

    def _stored(self, place: Operand, value: Operand, varying: bool = True) -> Code:
        if self._code.lanes(varying) == 1:
            return assign(c("*({})", place), value)
        return evaluate(c(f"vstore{self._lanes}({{}}, 0, {{}})", value, place))

    def _leaf(self, node: Node) -> Step[Reader]:
        """A reader of the vector of a leaf's entries that starts at an index, for row `r` and column `t`."""
        if node not in self._readers:
            if node.width == 1:
                self._readers[node] = yield self._scalar(node)
            elif node.axes == COLUMN:
                self._readers[node] = self._column_vector(node)
            else:
                self._readers[node] = yield self._row_vector(node)
        return self._readers[node]

    def _scalar(self, node: Node) -> Step[Reader]:
        code, by_column = self._code, bool(node.axes & COLUMN)
        value = yield self._context.matmul.values.operand(node, 0, True)
        if node.axes == UNIFORM:
            return lambda start: value
        held = code.array("held", node.dtype, code.plan.tile if by_column else 1, True)
        code.emit(code.scopes[COLUMN if by_column else ROW], assign(held("t" if by_column else 0), value))
        lane = held.scalar(f"t * {self._rows} + r" if by_column else "r")
        return lambda start: c("({})({})", code.type(node.dtype, True), lane)

    def _column_vector(self, leaf: Node) -> Reader:
        code, read = self._code, self._context.matmul.inputs.in_global_memory(leaf)
        if self._lanes == 1:
            return read
        if leaf.dtype.is_float and leaf.attr.storage == leaf.dtype.label:
            return lambda start: self._loaded(c("&{}", read(start)))
        # A true condition is 1 in a scalar and -1 in a vector.
        kind, pattern = code.type(leaf.dtype, True), "(-({})({}))" if leaf.dtype == DType.BOOL else "({})({})"
        return lambda start: c(pattern, kind, joined(", ", (read(added(start, n)) for n in range(self._lanes))))

    def _row_vector(self, node: Node) -> Step[Reader]:
        code, lanes, rows = self._code, self._lanes, self._rows
        by_entry = yield self._context.matmul.values.array(node, True)
        by_row = code.array("by_row", node.dtype, self._vectors * rows, True, copied=False)

        def transpose(number: Operand) -> Code:
            start, last = scaled(number, lanes), self._width - lanes
            sources = [by_entry(added("start", lane)) for lane in range(lanes)]
            targets = [by_row(added(scaled(number, rows), f"@ * {lanes}", lane)) for lane in range(lanes)]
            return block(
                constants("int", start=c("{0} < {1} ? {0} : {1}", start, last)),
                shuffles.transpose(code, node.dtype, sources, targets),
            )

        code.emit(code.scopes[ROW], code.repeat(self._vectors, transpose, unroll=False))
        return lambda start: by_row(c("({} + {}) / {} * {} + r", start, lanes - 1, lanes, rows))
