"""Matrix-shaped sums on a CPU, as register tiles: rows by columns for a contraction, rows by entries for a wide sum.

Each sum takes its terms in the order that a plain loop would, so a value has the same bits with or without them.
"""

from collections.abc import Callable, Mapping

from portalazy._compiler.analysis import matmul
from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.column_loop import at_column, each_column
from portalazy._compiler.codegen.gather import prefetch
from portalazy._compiler.codegen.inputs import Inputs
from portalazy._compiler.codegen.matmul.interface import Adder, Matmul
from portalazy._compiler.codegen.matmul.microkernel import in_tiles
from portalazy._compiler.codegen.tree.arrays import Array, Reader
from portalazy._compiler.codegen.tree.expr import Operand, added, c, scaled
from portalazy._compiler.codegen.tree.statements import Code, Unroll, assign, block, constants, for_, loop, variables
from portalazy._compiler.codegen.values import Step, Values
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, Node
from portalazy._compiler.ir.vector_ops import sum_block
from portalazy._compiler.signature import input_name

_LEAST_PREFETCHED_WIDTH = 32
_COLUMNS_AHEAD = 6
_LONGEST_PART = 512


class RegisterTiles(Matmul):
    """A CPU's `Matmul`. It leaves contractions and wide sums to plain loops if the Plan has no `register_tile`."""

    def __init__(self, code: KernelBuilder, inputs: Inputs, values: Values) -> None:
        super().__init__(code, inputs, values)
        self._rules = matmul.cpu_rules(code.plan.unroll_width)
        self._kept: Reader | None = None
        self._contracted: set[Node] = set()  # The column inputs that a contraction has brought into the cache.
        # A sink's prefetches, which a contraction overlaps with its arithmetic. Each function takes the place of a
        # register tile's first column, the number of its columns, and the step of its sum.
        self.sink_prefetches: list[Callable[[Operand, int, Operand], Code]] = []

    def takes_contraction(self, node: Node) -> bool:
        return bool(self.code.plan.register_tile) and matmul.is_contraction(node, self._rules)

    def takes_wide_sum(self, term: Node) -> bool:
        return bool(self.code.plan.register_tile) and matmul.is_wide_sum(term, self._rules)

    def per_column_array(self, dtype: DType) -> Reader:
        return self.code.array("held", dtype, self.code.plan.tile, True)

    def rescaled(self, pending: Reader, rescale_totals: Code) -> Code:
        return rescale_totals, self.code.loop("earlier", "t", assign(pending("earlier"), "scale", "*="))

    def _adder(self, term: Node, held: Mapping[Node, Reader]) -> Step[Adder]:
        """Return the function that adds one entry of the term, at column `t`, to a sum."""

        def is_column_input(node: Node) -> bool:
            return node.op == "input" and node.axes == COLUMN

        def is_leaf(node: Node) -> bool:
            return node in held or is_column_input(node) or node.width == 1 or self._rules.is_leaf(node)

        def leaf(node: Node) -> Step[Reader]:
            if node in held:
                return lambda k: held[node]("t")
            if is_column_input(node):
                return lambda k: self.code.splat(self.inputs.reader(node)(k), node.dtype)
            if node.width == 1:
                value = yield self.values.operand(node, 0, True)
                return lambda k: value
            return (yield self.values.array(node, True))  # type: ignore[no-any-return]

        return self.adder(term, is_leaf, leaf)

    def contraction(self, node: Node) -> Step[Operand]:
        code, (term,), size = self.code, node.args, self.code.plan.register_tile
        # Each of the rows' vectors takes a register for every copy, and the sums must leave room for them.
        size = size if len(matmul.row_vectors(term, self._rules)) < 2 else max(1, size * 3 // 4)
        scalars = matmul.column_scalars(term, self._rules)
        self._contracted.update(matmul.column_inputs(term, self._rules))
        held = (yield self.values.computed_ahead([(scalar, 0) for scalar in scalars])) if scalars else []
        add: Adder = yield self._adder(term, dict(zip(scalars, held, strict=True)))
        kind, zero = code.type(node.dtype, True), code.literal(0, node.dtype, True)
        sums = code.array("contracted", node.dtype, code.plan.tile, True)
        block_length = sum_block(term.width) if node.dtype.is_float else 0  # Not 0 if the sum has two levels.

        def columns_at_once(count: int) -> Code:
            k, totals = code.counter(), [code.fresh("s", True) for _ in range(count)]
            entry, columns = added("start", k) if block_length else k, [added("first", n) for n in range(count)]
            steps: list[Code] = [
                block(at_column(column), code.unrolled(assign(total, add(total, entry))))
                for column, total in zip(columns, totals, strict=True)
            ]
            if count > 1 and block_length:
                steps += self._prefetches(term, f"first + {size} + {k} % {size}", entry)
            elif count > 1:
                steps += self._prefetches(term, added("first", size), scaled(k, size))
                steps += [prefetches("first", size, k) for prefetches in self.sink_prefetches]
            body: Code = (
                [code.unrolled(variables(kind, (total, zero))) for total in totals],
                code.loop(k, "length" if block_length else term.width, steps),
                [
                    code.unrolled(assign(sums(column), total, "+=" if block_length else "="))
                    for column, total in zip(columns, totals, strict=True)
                ],
            )
            if block_length:
                length = constants("int", length=f"end - start < {block_length} ? end - start : {block_length}")
                body = for_("start", "part", "end", length, body, step=block_length)
            return loop(None, f"first + {count} <= tile_length", f"first += {count}", body)

        all_columns = variables("int", first=0), [columns_at_once(count) for count in dict.fromkeys((size, 1))]
        if not block_length:
            code.before_columns.append(block(all_columns))
            return sums("t")
        # Each part of a very long sum serves the whole tile, while the rows' share of it is in cache.
        step = max(block_length, _LONGEST_PART)
        end = constants("int", end=f"part + {step} < {term.width} ? part + {step} : {term.width}")
        code.before_columns.append(code.loop("t", "tile_length", code.unrolled(assign(sums("t"), zero))))
        code.before_columns.append(for_("part", 0, term.width, end, all_columns, step=step))
        return sums("t")

    def _prefetches(self, term: Node, column: Operand, offset: Operand) -> list[Code]:
        """The statements that prefetch the term's long column inputs.

        Columns lie one after another in memory, but a register tile reads several at once, and the processor's own
        prefetcher does not follow that.
        """
        leaves = matmul.column_inputs(term, self._rules) if self.code.plan.lanes > 1 else []
        return [
            prefetch(c("{} + (tile_start + {}) * {} + {}", input_name(leaf), column, leaf.width, offset))
            for leaf in leaves
            if self.inputs.memory(leaf) == "global" and leaf.width >= _LEAST_PREFETCHED_WIDTH
        ]

    def _hold(self, value: Operand, dtype: DType) -> Reader:
        """Keep a value of the current pair, for use after the column loop."""
        array = self.per_column_array(dtype)
        self.code.emit(self.code.scopes[COLUMN], assign(array("t"), value))
        return array

    def add_wide_sum(self, totals: Array, term: Node, given: Mapping[Node, Reader]) -> Step[None]:
        code, tile, held = self.code, self.code.plan.tile, dict(given)
        # An entry of each of the rows' vectors stays in a register beside its sum.
        size = max(1, code.plan.register_tile // (1 + len(matmul.row_vectors(term, self._rules))))
        for scalar in matmul.column_scalars(term, self._rules):
            if scalar not in held:
                held[scalar] = self._hold((yield self.values.operand(scalar, 0, True)), scalar.dtype)
        if code.kept and not self._kept:
            self._kept = self._hold(code.kept, DType.BOOL)
        add: Adder = yield self._adder(term, held)
        kind, kept = code.type(term.dtype, True), self._kept and code.mask(self._kept("t"), term.dtype, True)
        is_cached = self._contracted.issuperset(matmul.column_inputs(term, self._rules))

        def entries_at_once(first: Operand, count: int) -> Code:
            entries = {code.fresh("s", True): added(first, offset) for offset in range(count)}
            steps = [
                code.unrolled(assign(total, c("{} ? {} : {}", kept, add(total, k), total) if kept else add(total, k)))
                for total, k in entries.items()
            ]
            prefetches = (
                [] if is_cached else self._prefetches(term, tile, added(scaled(first, tile), scaled("t", size)))
            )
            # A few entries of each column are a cache line each, and far too many lines to stay in the L1 cache.
            prefetches += self._prefetches(term, f"t + {_COLUMNS_AHEAD}", first)
            return (
                [code.unrolled(variables(kind, (total, totals(k)))) for total, k in entries.items()],
                each_column(steps, prefetches, unroll=Unroll.AUTO),
                [code.unrolled(assign(totals(k), total)) for total, k in entries.items()],
            )

        code.after_columns.append(in_tiles(code, term.width, size, entries_at_once))
