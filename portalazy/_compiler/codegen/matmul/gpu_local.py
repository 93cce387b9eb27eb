"""Matrix-shaped sums on a GPU, as register tiles over columns that the group stages in local memory.

A contraction leaves a value for each pair in a buffer in local memory, ahead of the column loop. That loop is the
monoid's own; it leaves the weights of wide sums in the same buffers, and those are added up after it. A wide sum's
running totals stay in registers for many tiles, and only then are flushed to the monoid's state.

A contraction here takes its terms in the order that a plain loop would, so it has the same bits.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from portalazy._compiler.analysis import matmul
from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.compensation import every_few_tiles
from portalazy._compiler.codegen.inputs import Inputs
from portalazy._compiler.codegen.matmul.interface import Adder, Matmul
from portalazy._compiler.codegen.matmul.staging import SpanCode, Staging, entry_of_vector, staged, unrolled_loop
from portalazy._compiler.codegen.tree.arrays import Array, LocalArray, Reader
from portalazy._compiler.codegen.tree.expr import Expr, Operand, added, c, scaled
from portalazy._compiler.codegen.tree.statements import (
    Barrier,
    Code,
    Unroll,
    assign,
    block,
    constants,
    for_,
    formula_value,
    if_,
    loop,
    variables,
)
from portalazy._compiler.codegen.values import Step, Values
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM, Node
from portalazy._compiler.planning.gpu_tiles import PADDING, SPAN, STAGED_LENGTH, TILE, TiledPlan, WideSum, padded

_TILES_PER_FLUSH = 16  # This bounds the length of a plain sum, and so its rounding.
_ENTRIES_AT_ONCE = 16
_SUMS_BESIDE_ROWS = 16  # Of a contraction whose rows are in registers. Its code has this many for each entry.


class DeferredScale(NamedTuple):
    """The rescaling that a softmax's sums still need after its shift has moved."""

    of_tile: str = ""  # The variable with the factor for the running totals.
    catch_up: Code = None  # Brings the monoid's state up to date.


class SumLayout(NamedTuple):
    """Which `size` sums of a block of a wide sum a work-item computes. The expressions are for its sum `e`."""

    size: int
    entry: str = "e"  # Counted from the start of the block.
    row: str = ""  # In the group. It is empty for the work-item's own.
    kept_bits: Operand = "kept_bits_@"  # Those of that row, with a bit for each column of the tile.


@dataclass(frozen=True, eq=False)
class PairBuffer:
    """A value for each pair of a tile, in local memory. Call it with a column for the work-item's own row's value."""

    plan: TiledPlan
    number: int

    def __call__(self, column: Operand) -> Expr:
        return self.at(column, f"@ * {self.plan.group_size} + ITEM_ID" if self.plan.unroll > 1 else "ITEM_ID")

    def at(self, column: Operand, row: Operand) -> Expr:
        pitch = self.plan.rows_per_group + PADDING
        return c("pairs[{} + {}]", scaled(added(column, self.number * TILE), pitch), row)


def unroll_if(indexes_registers: bool, otherwise: int = 1) -> int | Unroll:
    return Unroll.REQUIRED if indexes_registers else otherwise


class LocalTiles(Matmul):
    steps_at_once = 4  # The most that a contraction's loop over entries is unrolled. Wide sums leave room for less.

    def __init__(self, code: KernelBuilder, inputs: Inputs, values: Values) -> None:
        super().__init__(code, inputs, values)
        assert isinstance(code.plan, TiledPlan)
        self.plan, self._type = code.plan, code.plan.dtype.c_name()
        self._is_flushing = every_few_tiles(code, _TILES_PER_FLUSH)
        self._buffers_taken = 0
        self._held: dict[Node, Reader] = {}
        self._scales: dict[Reader, DeferredScale] = {}
        self._flushes: dict[Array, list[Code]] = defaultdict(list)
        self._has_kept_bits = False
        pitch = self.plan.rows_per_group + PADDING
        code.local_arrays["pairs"] = LocalArray(code.plan.dtype, self.plan.local_buffers * TILE * pitch)
        code.local_arrays["staged"] = LocalArray(code.plan.dtype, STAGED_LENGTH)

    def _at_hand(self, node: Node) -> Step[Reader]:
        """Return a reader for a value that does not depend on the column, and so is computed before the tile."""
        if node.width > 1:
            return (yield self.values.array(node))  # type: ignore[no-any-return]
        value = yield self.values.operand(node, 0, False)
        return lambda k: value

    def _from_inputs(self, node: Node) -> Step[Reader]:
        """Return a reader that computes a node of one point straight from the inputs in global memory.

        The point is whichever `row_@` or `j` is in scope where the expression is used.
        """

        def leaf(each: Node) -> Step[Reader]:
            return (yield self._at_hand(each)) if each.axes == UNIFORM else self.inputs.in_global_memory(each)

        return self.inlined(node, matmul.is_read, leaf)

    def _in_registers(self, node: Node) -> Step[Reader]:
        """Copy a row's vector to registers, once for each row tile."""
        code, array = self.code, self.code.registers("own", node.dtype, node.width)
        read = yield (self._from_inputs if matmul.is_computed_from_inputs(node) else self._at_hand)(node)
        code.emit(code.scopes[ROW], unrolled_loop("k", node.width, assign(array("k"), read("k"))))
        return array

    def _adder(
        self, term: Node, vectors: list[Node], span: int, by_entry: bool, rows: Mapping[Node, Reader], row: str = ""
    ) -> Step[tuple[Staging, Adder]]:
        """Return the staging of the columns' `vectors`, and the function that adds an entry of the term.

        That function reads the staged vectors at column `t` and position `entry`. `rows` has the vectors in registers.
        It takes a pair's scalars from the group's `row`, if that is given, and else from the work-item's own.
        """

        def leaf(node: Node) -> Step[Reader]:
            if node in vectors:
                return lambda k: staged("t", entry_of_vector(vectors.index(node), span), by_entry)
            if node.axes & COLUMN:
                held = self._held[node]
                return lambda k: held.at("t", row) if row and isinstance(held, PairBuffer) else held("t")
            return rows.get(node) or (yield self._at_hand(node))

        add = yield self.adder(term, matmul.GPU_RULES.is_leaf, leaf)
        readers: list[Reader] = []
        for node in vectors:
            readers.append((yield self._from_inputs(node)))
        return Staging(self.code, readers, term.width, span, by_entry), add

    def _span(self, term: Node, vectors: list[Node]) -> int:
        """The entries of each vector that are staged at once."""
        return min(SPAN // max(1, len(vectors)) // 16 * 16, padded(term.width, 16))

    def takes_contraction(self, node: Node) -> bool:
        return node in self.plan.contractions

    def contraction(self, node: Node) -> Step[Operand]:
        code, number = self.code, list(self.plan.contractions).index(node)
        buffer = PairBuffer(self.plan, number if number < self.plan.local_buffers else 0)
        computation, value = block((yield self._contraction(node, buffer))), buffer("t")
        if number < self.plan.local_buffers:
            code.before_columns.append(computation)
        else:  # It borrows a buffer before that is filled.
            value = code.array("spare", node.dtype, TILE, True)("t")
            code.before_columns[:0] = [computation, code.loop("t", TILE, code.unrolled(assign(value, buffer("t"))))]
        # First of all, since the column loop reuses the buffer.
        name = code.fresh("v", True)
        code.scopes[COLUMN].statements[:0] = code.unrolled(formula_value(node.dtype.c_name(), name, value))
        return name

    def _contraction(self, node: Node, buffer: PairBuffer, is_wanted: str = "") -> Step[Code]:
        """The code that computes a contraction of each row with all of the tile's columns, into `buffer`.

        If `is_wanted` is given, it is a test of the column `t`, and only the pairs that pass it are stored.
        """
        (term,), each, width = node.args, self.code.unrolled, node.args[0].width
        vectors = matmul.staged_for_contraction(term)
        span = self._span(term, vectors)
        rows: dict[Node, Reader] = {}
        if node in self.plan.resident and not is_wanted:
            for vector in matmul.row_vectors(term, matmul.GPU_RULES):
                rows[vector] = yield self._in_registers(vector)
        staging, add = yield self._adder(term, vectors, span, True, rows)
        # The pairs that tensor cores leave over are too rare to be worth registers for fetching.
        plainly = SpanCode(None, staging.between_barriers("first"), None)
        opening, stage, closing = plainly if is_wanted else staging.for_contraction()
        if rows:
            return opening, self._over_rows_in_registers(stage, add, buffer, width, span), closing

        def store(value: Operand, operator: str) -> Code:
            statement = assign(buffer("t"), value, operator)
            return if_(is_wanted, statement) if is_wanted else statement

        add_entry = [
            constants("int", k="first + entry"),
            unrolled_loop("t", TILE, each(assign("sums_@[t]", add("sums_@[t]", "k")))),
        ]
        if ends_block := self.code.ends_block("k", width, node.dtype):
            move = each(store("sums_@[t]", "+="), assign("sums_@[t]", 0))
            add_entry.append(if_(ends_block, unrolled_loop("t", TILE, move)))
        last = width % span
        count = span if not last else width if width < span else f"(first + {span} < {width} ? {span} : {last})"
        is_short = width <= 16
        at_once = math.gcd(self.steps_at_once, 2 if self.plan.sums else 4, span, last)
        entries = unrolled_loop("n", at_once, constants("int", entry="step + n"), add_entry)
        add_span = stage, for_("step", 0, count, entries, step=at_once, unroll=unroll_if(is_short))
        return (
            opening,
            each(variables(self._type, (f"sums_@[{TILE}]", "{0}"))),
            for_("t", 0, TILE, each(store(0, "=")), unroll=1) if ends_block else None,
            for_("first", 0, width, add_span, step=span, unroll=unroll_if(is_short)),
            unrolled_loop("t", TILE, each(store("sums_@[t]", "+=" if ends_block else "="))),
            closing,
        )

    def _over_rows_in_registers(self, stage: Code, add: Adder, buffer: PairBuffer, width: int, span: int) -> Code:
        """A contraction with its entries written out, a few columns at a time. Between spans, sums wait in `buffer`."""
        each, size = self.code.unrolled, _SUMS_BESIDE_ROWS // self.plan.unroll

        def for_columns(statement: Code) -> Code:
            return unrolled_loop("e", size, constants("int", t="block + e"), each(statement))

        def add_span(first: int) -> Code:
            add_entry = constants("int", k="first + entry"), for_columns(assign("sums_@[e]", add("sums_@[e]", "k")))
            add_block = (
                each(variables(self._type, (f"sums_@[{size}]", None))),
                for_columns(assign("sums_@[e]", buffer("t") if first else 0)),
                unrolled_loop("entry", min(span, width - first), add_entry),
                for_columns(assign(buffer("t"), "sums_@[e]")),
            )
            return block(constants("int", first=first), stage, for_("block", 0, TILE, add_block, step=size, unroll=1))

        return [add_span(first) for first in range(0, width, span)]

    def takes_wide_sum(self, term: Node) -> bool:
        return term in self.plan.sums

    def per_column_array(self, dtype: DType) -> Reader:
        self._buffers_taken += 1
        assert self._buffers_taken <= self.plan.local_buffers
        return PairBuffer(self.plan, self._buffers_taken - 1)

    def rescaled(self, pending: Reader, rescale_totals: Code) -> Code:
        """The running totals are rescaled at the end of the tile, and the monoid's state when it is next used."""
        code = self.code
        of_tile, of_state = code.fresh("scale", True), code.array("scale", self.plan.dtype, 1, True)(0)
        code.before_columns.append(code.unrolled(variables(self._type, (of_tile, 1))))
        code.identities.append(code.unrolled(assign(of_state, 1)))
        catch_up = constants(self._type, scale=of_state), rescale_totals, assign(of_state, 1)
        self._scales[pending] = DeferredScale(of_tile, if_(c("{} != 1", of_state), catch_up))
        earlier = code.loop("earlier", "t", assign(pending("earlier"), "scale", "*="))
        return earlier, assign(of_tile, "scale", "*="), assign(of_state, "scale", "*=")

    def add_wide_sum(self, totals: Array, term: Node, given: Mapping[Node, Reader]) -> Step[None]:
        code, wide = self.code, self.plan.sums[term]
        self._held |= given
        if code.kept and not self._has_kept_bits:
            self._has_kept_bits = True
            code.before_columns.append(code.unrolled(variables("uint", ("kept_bits_@", 0))))
            code.emit(code.scopes[COLUMN], assign("kept_bits_@", f"(uint)({code.kept} != 0) << t", "|="))
        scalars = (scalar for part in wide.terms for scalar in matmul.column_scalars(part, matmul.GPU_RULES))
        for scalar in dict.fromkeys(scalars):
            if scalar not in self._held:
                value = code.if_kept((yield self.values.operand(scalar, 0, True)), 0, scalar.dtype)
                self._held[scalar] = self.per_column_array(scalar.dtype)
                code.emit(code.scopes[COLUMN], assign(self._held[scalar]("t"), value))
        scale = next((self._scales[each] for each in given.values()), DeferredScale())
        self._flushes[totals].append(scale.catch_up)
        yield self._add_parts(totals, wide, scale)

    def _add_parts(self, totals: Array, wide: WideSum, scale: DeferredScale) -> Step[None]:
        if (term := wide.rest) is None:
            return
        running = self._running_totals(term)("k")
        load = assign("sums_@[e]", c("{} * {}", running, scale.of_tile) if scale.of_tile else running)
        self.code.after_columns.append((yield self._wide_sum(term, 0, term.width, load, assign(running, "sums_@[e]"))))
        flush = self.code.loop("k", term.width, assign(totals("k"), running, "+="), assign(running, 0))
        self._flushes[totals].append(flush)

    def _wide_sum(
        self, term: Node, start: Operand, end: Operand, load: Code, store: Code, layout: SumLayout | None = None
    ) -> Step[Code]:
        """Entries `start` to `end` of a wide sum. `load` and `store` move entry `k` to and from `sums_@[e]`."""
        vectors, each, width = matmul.staged_for_sum(term), self.code.unrolled, term.width
        is_resident = start == 0 and term in self.plan.resident
        span = self._span(term, vectors)
        # Where the sums are in registers anyway, each weight can serve more of them.
        size, entry, row, kept_bits = layout or SumLayout(
            TILE if is_resident and span % TILE == 0 else _ENTRIES_AT_ONCE
        )
        staging, add = yield self._adder(term, vectors, span, False, {}, row)
        total = add("sums_@[e]", "k")
        total = c("({} >> t & 1) ? {} : sums_@[e]", kept_bits, total) if self.code.kept else total
        within_width = "first + entry" if width % size == 0 else f"first + entry < {width} ? first + entry : 0"
        add_entry = constants("int", entry=f"block + {entry}", k=within_width), each(assign("sums_@[e]", total))
        k = constants("int", k="first + block + e")
        add_block = if_(
            f"first + block < {width}",
            each(variables(self._type, (f"sums_@[{size}]", None))),
            unrolled_loop("e", size, k, each(load)),
            self._over_columns(unrolled_loop("e", size, add_entry)),
            unrolled_loop("e", size, k, each(store)),
        )
        unroll = unroll_if(is_resident)
        copy = staging.for_wide_sum("first") if start == 0 else staging.copy("first")
        stage = (Barrier(), copy, Barrier()) if vectors else None
        blocks = for_("block", 0, span, add_block, step=size, unroll=unroll)
        return for_("first", start, end, stage, blocks, step=span, unroll=unroll)

    def _over_columns(self, body: Code) -> Code:
        """The loop over a tile's columns `t`, in which one column's loads overlap the products of the one before."""
        if self.steps_at_once == 1:
            return for_("t", 0, "tile_length", body, unroll=1)
        both, whole = unrolled_loop("n", 2, constants("int", t="pair + n"), body), "tile_length / 2 * 2"
        return for_("pair", 0, whole, both, step=2, unroll=1), for_("t", whole, "tile_length", body, unroll=1)

    def _own_array(self, stem: str, length: int, is_resident: bool) -> Array:
        """An array for each row: in registers if it `is_resident`, and else in the workspace."""
        if is_resident:
            return self.code.registers(stem, self.plan.dtype, length)
        return self.code.array(stem, self.plan.dtype, max(length, self.plan.unroll_width + 1), True)

    def _running_totals(self, term: Node) -> Array:
        length = padded(term.width, TILE)
        totals = self._own_array("running", length, term in self.plan.resident)
        self.code.identities.append(self.code.loop("k", length, self.code.unrolled(assign(totals("k"), 0))))
        return totals

    def _flush(self, running: Array, term: Node, add: Code, entry: str, row: str) -> Code:
        """Give each row its running totals, where other work-items hold them. `add` takes `value`, which is entry `k`.

        `entry` and `row` say whose total a work-item has at place `i` of a block of 32.
        """
        buffer, total, width = PairBuffer(self.plan, 0), running("block + i"), term.width
        share = assign(buffer.at(entry, row), total), assign(total, 0)
        take = constants(self._type, value=buffer.at("k - block", "ITEM_ID")), add
        body = (
            Barrier(),
            unrolled_loop("i", 32, share),
            Barrier(),
            loop(variables("int", k="block"), f"k < block + 32 && k < {width}", "k++", take, unroll=4),
        )
        return self.code.unrolled(for_("block", 0, width, body, step=32, unroll=unroll_if(term in self.plan.resident)))

    def close_tile(self, totals: Array, closing: Code) -> Code:
        """A wide sum is closed only when its running totals are flushed: every few tiles, and after the last."""
        if totals not in self._flushes:
            return closing
        flush = block(self._flushes[totals], closing)
        self.code.before_stores.append(self.code.unrolled(flush))
        return if_(self._is_flushing, flush.body)
