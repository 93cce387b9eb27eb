"""Matrix products on tensor cores, in the loop nest and the buffers of `LocalTiles`.

Tensor cores multiply 11 bits and truncate their sums. A float32 is therefore split into a high and a low part, and each
step of eight entries starts from zero and is added outside them. What they cannot be trusted with goes to the register
tiles: values that are not finite, and distances that are small beside the points' own from a common centre.
"""

from typing import NamedTuple

from portalazy._compiler.analysis.bilinear import Bilinear, MatrixProduct
from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.inputs import Inputs
from portalazy._compiler.codegen.matmul import mma
from portalazy._compiler.codegen.matmul.gpu_local import DeferredScale, LocalTiles, PairBuffer, unroll_if
from portalazy._compiler.codegen.matmul.mma import LARGEST_PRODUCT, MmaScheme
from portalazy._compiler.codegen.matmul.staging import Staging, staged, unrolled_loop
from portalazy._compiler.codegen.tree.arrays import Array, LocalArray, Reader
from portalazy._compiler.codegen.tree.expr import Operand, added, c, joined
from portalazy._compiler.codegen.tree.statements import (
    Barrier,
    Code,
    Jump,
    assign,
    block,
    constants,
    for_,
    if_,
    loop,
    variables,
)
from portalazy._compiler.codegen.values import Step, Values
from portalazy._compiler.ir.dtypes import STORAGE, DType
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.planning import gpu_tiles
from portalazy._compiler.planning.gpu_tiles import SPAN, TILE, WideSum, padded
from portalazy._compiler.signature import input_name
from portalazy.templates import render

# A distance has the error of the two squared lengths, so it must be at least this share of their sum.
_LEAST_SHARE = "0.25f"
# No sum of products of two such factors overflows.
_LARGEST_FACTOR = "1e15f"
_LEAST_SCALED = "1e-25f"
_MOST_CHAINED_STEPS = 4


class _Epilogue(NamedTuple):
    """How a contraction's `result` follows from a tensor core's `sums[i]`, at `row` and column `t`."""

    definitions: dict[str, Operand]  # Of floats, in order. The last is `result`.
    is_trusted: str
    column_term: Code  # Adds the staged entries of the work-item's column to `own`, if the result needs that.


class TensorTiles(LocalTiles):
    steps_at_once = 1  # Register tiles are the rare way here, and must not cost the usual one its registers.

    def __init__(self, code: KernelBuilder, inputs: Inputs, values: Values) -> None:
        super().__init__(code, inputs, values)
        self._is_too_near: dict[Node, str] = {}  # For a distance, whether some pair of the tile has too small a one.

    def definitions(self) -> str:
        return render("helpers/tensor_cores")

    def _scheme(self, row: Node | None, column: Node | None, is_row_first: bool = True) -> MmaScheme:
        return mma.scheme(mma.encoding(row, self.plan.tf32), mma.encoding(column, self.plan.tf32), is_row_first)

    def _staging(self, read: Reader, width: int) -> Staging:
        return Staging(self.code, [read], width, min(SPAN, padded(width, 16)), by_entry=False)

    def _centred(self, form: Bilinear) -> Step[tuple[Reader, Reader]]:
        """Return readers for the row and the column, less a common centre if the form is centred.

        The centre is midway between the first row and the first column, so a transposed traversal has the same one.
        """
        readers: dict[int, Reader] = {}
        for side in (form.first, form.second):
            readers[side.axes] = yield self._from_inputs(side)
        row, column = readers[ROW], readers[COLUMN]
        if not form.is_centred:
            return row, column
        centre = self.code.fresh("centre")
        middle = c("const float middle = columns ? 0.5f * {} + 0.5f * {} : 0;", row("k"), column("k"))
        if_small = f"return fabsf(middle) < {_LARGEST_FACTOR} ? middle : 0;"
        function = joined(" ", ("[&](int k) { const i64 row_0 = 0, j = 0;", middle, if_small, "}"))
        self.code.emit(self.code.scopes[ROW], constants("auto", (centre, function)))
        return lambda k: c("({} - {}({}))", row(k), centre, k), lambda k: c("({} - {}({}))", column(k), centre, k)

    def _two_to_a_word(self, factor: Node) -> Reader:
        """A vector of halves, as words of 32 bits."""
        leaf, start, width = factor, 0, factor.width
        while leaf.op != "input":
            leaf, start = leaf.args[0], start + (leaf.attr if leaf.op == "extract" else 0)
        point = "j" if leaf.axes == COLUMN else "(row_0 < rows ? row_0 : rows - 1)"

        def word(k: Operand) -> Operand:
            entries = (added(c("2 * {}", k), start + n) for n in (0, 1))
            low, high = (c("{}[{} * {} + {}]", input_name(leaf), point, leaf.width, entry) for entry in entries)
            high = c("(2 * {} + 1 < {} ? {} : 0)", k, width, high) if width % 2 else high
            return c("__int_as_float({} | (uint){} << 16)", low, high)

        return word

    def _factors(self, form: Bilinear) -> Step[tuple[Reader, Reader, MmaScheme]]:
        if half := gpu_tiles.half_type(form):
            is_short = gpu_tiles.words_of(form) <= 8 * _MOST_CHAINED_STEPS
            scheme = MmaScheme(STORAGE[half][0], "stored", "stored", ((0, 0),), is_short)
            return self._two_to_a_word(form.row), self._two_to_a_word(form.column), scheme
        is_row_first = form.first is form.row
        if form.kind == "distance":
            row, column = yield self._centred(form)
            return row, column, self._scheme(None, None, is_row_first)
        row, column = (yield self._from_inputs(form.row)), (yield self._from_inputs(form.column))
        return row, column, self._scheme(form.row, form.column, is_row_first)

    def _row_fragments(self, node: Node, read: Reader, words: int) -> Reader:
        """Load the work-item's words of its warp's rows, once for each row tile."""
        code, is_resident, in_local = self.code, node in self.plan.resident, self.plan.local_words.get(node, 0)
        split = padded(words, 8) - in_local

        def fill(array: Array, start: int, length: int, indexes_registers: bool) -> None:
            load = (
                constants("i64", row_0=f"row_tile * {self.plan.rows_per_group} + FACTOR_ROW(r)"),
                constants("int", k=added("8 * step + r / 2 % 2 * 4 + IN_QUAD", start)),
                assign(array("8 * step + r"), c("k < {} ? {} : 0", words, read("k"))),
            )
            steps = for_("step", 0, length // 8, unrolled_loop("r", 8, load), unroll=unroll_if(indexes_registers))
            code.emit(code.scopes[ROW], steps)

        first = self._own_array("factors", split, is_resident)
        fill(first, 0, split, is_resident)
        if not in_local:
            return first
        rest = code.array("factors", DType.FLOAT32, in_local, True, local=True)
        fill(rest, split, in_local, False)
        # The index is a constant once the loops are unrolled.
        return lambda k: c(
            "({0} < {1} ? {2} : {3})", k, split, first(c("({}) % {}", k, split)), rest(c("{} - {}", k, split))
        )

    def _row_terms(self, next_part: Operand, width: int) -> str:
        """Compute a sum over each row's own entries, once for each row tile, and give its value at `row`."""
        name = self.code.fresh("row_terms")
        self.code.local_arrays[name] = LocalArray(DType.FLOAT32, self.plan.rows_per_group)
        spans = for_("first", 0, width, _add_own_span(next_part, width), step=SPAN, unroll=1)
        self.code.emit(
            self.code.scopes[ROW], block(variables("float", own=0), spans, assign(f"{name}[ITEM_ID]", "own"))
        )
        return f"{name}[row]"

    def _epilogue(self, form: Bilinear, row: Reader, words: int) -> Step[_Epilogue]:
        def column_term(next_part: Operand) -> Code:
            return if_(f"ITEM_ID < {TILE}", _add_own_span(next_part, words))

        definitions: dict[str, Operand] = {"value": "sums[i]"}
        is_trusted, term, own_entry = f"fabsf(value) < {LARGEST_PRODUCT}", None, staged("ITEM_ID", "entry")
        if form.kind == "distance":
            own = self._row_terms(c("fmaf({0}, {0}, part)", row("k")), words)
            term = column_term(c("fmaf({0}, {0}, part)", own_entry))
            definitions = {"lengths": f"{own} + column_terms[t]", "value": "fmaf(-2.0f, sums[i], lengths)"}
            is_trusted = f"(value >= {_LEAST_SHARE} * lengths) & (lengths < {LARGEST_PRODUCT})"
        elif form.offset:
            offset = yield self._from_inputs(form.offset)
            if form.offset.axes == ROW:
                definitions["value"] = f"sums[i] - {self._row_terms(c('part + {}', offset('k')), words)}"
            else:
                term = self._staging(offset, words).between_barriers("first"), column_term(c("part + {}", own_entry))
                definitions["value"] = "sums[i] - column_terms[t]"
        scales = []
        for scale in form.scales:
            scales.append((yield self.values.operand(scale, 0, False)))
        if scales:
            # The formula scales each term, and so may stay within the range of float32 where this does not.
            is_trusted = f"({is_trusted}) & (fabsf(value) > {_LEAST_SCALED}) & (fabsf(result) < {LARGEST_PRODUCT})"
        if term:
            self.code.local_arrays["column_terms"] = LocalArray(DType.FLOAT32, TILE)
        return _Epilogue(definitions | {"result": joined(" * ", ("value", *scales))}, is_trusted, term)

    def _contraction(self, node: Node, buffer: PairBuffer, is_wanted: str = "") -> Step[Code]:
        """The code that computes a contraction on tensor cores, if the Plan has a form for it.

        It leaves NaN for the pairs at which tensor cores could be inaccurate, and register tiles then compute those.
        """
        code, form = self.code, self.plan.contractions[node]
        if form is None:
            return (yield super()._contraction(node, buffer))  # type: ignore[no-any-return]
        row, column, scheme = yield self._factors(form)
        words, is_resident = gpu_tiles.words_of(form), node in self.plan.resident
        fragments = self._row_fragments(node, row, words)
        epilogue: _Epilogue = yield self._epilogue(form, row, words)
        doubt = code.fresh("doubt")  # Whether any pair of the group is not trusted.
        code.declarations.append(variables("int", (doubt, None)))
        if form.difference:
            self._is_too_near[node] = doubt

        # No tile's length is negative, but the assembler cannot know that. Without a branch between unrolled steps, it
        # starts the loads and products of later ones until it has to spill.
        fence = " || tile_length < first + 8 * step - 1024" * is_resident
        step = (
            if_(f"first + 8 * step >= {words}{fence}", Jump("continue")),
            scheme.step(fragments("first + 8 * step + r"), staged("8 * n + QUAD", "8 * step + 4 * h + IN_QUAD")),
        )
        opening, stage, closing = self._staging(column, words).for_contraction()
        add_span = (
            stage,
            for_("step", 0, min(SPAN // 8, -(-words // 8)), step, unroll=unroll_if(is_resident, 2)),
            epilogue.column_term,
        )
        share_column_terms = if_(f"ITEM_ID < {TILE}", assign("column_terms[ITEM_ID]", "own")), Barrier()
        store = (
            constants("int", row="BLOCK_ROW(i)", t="BLOCK_COLUMN(i)"),
            constants("float", *epilogue.definitions.items()),
            constants("int", is_trusted=epilogue.is_trusted),
            assign("is_in_doubt", "!is_trusted & (t < tile_length)", "|="),
            assign(buffer.at("t", "row"), "is_trusted ? result : NAN"),
        )
        on_tensor_cores = code.unrolled(
            variables("float", ("sums[32]", "{0}"), *[("own", 0)] * bool(epilogue.column_term)),
            opening,
            for_("first", 0, words, add_span, step=SPAN, unroll=unroll_if(is_resident)),
            share_column_terms if epilogue.column_term else None,
            variables("int", is_in_doubt=0),
            unrolled_loop("i", 32, store),
            assign(doubt, "__syncthreads_or(is_in_doubt)"),
        )
        find_doubts = code.loop("t", TILE, assign("doubts", c("(uint)({0} != {0}) << t", buffer("t")), "|="))
        again = yield super()._contraction(node, buffer, "doubts >> t & 1")
        return block(on_tensor_cores), if_(doubt, variables("uint", doubts=0), find_doubts, again), closing

    def _add_parts(self, totals: Array, wide: WideSum, scale: DeferredScale) -> Step[None]:
        for product in wide.products:
            yield self._add_product(totals, product, scale)
        yield super()._add_parts(totals, wide, scale)

    def _add_product(self, totals: Array, product: MatrixProduct, scale: DeferredScale) -> Step[None]:
        """Emit a wide sum of weights times vectors, on tensor cores.

        A tile goes to the register tiles in their place if it has a huge factor, a NaN, or a pair that is too near.
        """
        code, term, vector, weights = self.code, product.term, product.vector, self._held[product.weight]
        assert isinstance(weights, PairBuffer)
        if scale.of_tile:
            code.local_arrays["row_scales"] = LocalArray(DType.FLOAT32, self.plan.rows_per_group)
        doubt, width, is_resident = code.fresh("doubt"), term.width, term in self.plan.resident
        code.before_columns.append(variables("int", (doubt, 0)))
        code.emit(code.scopes[COLUMN], assign(doubt, c("!(fabsf({}) < {})", weights("t"), _LARGEST_FACTOR), "|="))
        if vector.axes == COLUMN:
            read, add, reset = (yield self._from_inputs(vector)), assign(totals("k"), "value", "+="), None
            check = assign("is_in_doubt", f"!(fabsf(value) < {_LARGEST_FACTOR})", "|=")
        else:  # Where the distance is trusted, both points are bounded.
            (read, add, reset), check = (yield self._of_differences(totals, vector, weights, doubt)), None

        store = if_(f"k < {width}", assign(totals("k"), "sums_@[e]", "+="))
        in_register_tiles = yield self._wide_sum(
            term, "span_start", f"span_start + {SPAN}", assign("sums_@[e]", 0), store
        )
        running = self._running_totals(term)
        self._flushes[totals].append((self._flush(running, term, add, "BLOCK_COLUMN(i)", "BLOCK_ROW(i)"), reset))

        add_block = self._add_block(self._scheme(None, vector), weights, running, width, bool(scale.of_tile))
        add_span = (
            variables("int", is_in_doubt=doubt),
            Barrier(),
            Staging(code, [read], width, SPAN, False, check).for_wide_sum("span_start"),
            assign("is_in_doubt", "__syncthreads_or(is_in_doubt)"),
            for_("block", 0, SPAN, add_block, step=32, unroll=unroll_if(is_resident)),
            if_("is_in_doubt", scale.catch_up, in_register_tiles),
        )
        whole = code.unrolled(
            for_("t", "tile_length", TILE, assign(weights.at("t", "ITEM_ID"), 0), unroll=1),
            assign("row_scales[ITEM_ID]", scale.of_tile) if scale.of_tile else None,
            for_("span_start", 0, width, add_span, step=SPAN, unroll=unroll_if(is_resident)),
            Barrier(),
        )
        code.after_columns.append(whole)

    def _of_differences(
        self, totals: Array, difference: Node, weights: PairBuffer, doubt: str
    ) -> Step[tuple[Reader, Code, Code]]:
        """The sum of w * (x - y) as x * sum(w) - sum(w * y).

        This gives y, the statement that flushes a `value` of the second sum, and the one that then resets the first.
        """
        code, forms = self.code, self.plan.contractions.items()
        distance, form = next((node, form) for node, form in forms if form and form.difference is difference)
        row, column = yield self._centred(form)
        yield self.values.operand(distance, 0, True)
        total, in_tile = code.array("weights", difference.dtype, 1, False)(0), code.fresh("weights")
        code.identities.append(assign(total, 0))
        code.before_columns.append(variables("float", (in_tile, 0)))
        code.emit(code.scopes[COLUMN], assign(in_tile, weights("t"), "+="))
        code.after_columns.append(assign(doubt, f"__syncthreads_or({doubt} | {self._is_too_near[distance]})"))
        code.after_columns.append(assign(total, f"{doubt} ? 0 : {in_tile}", "+="))
        # A row that is not finite has added nothing here, and must not be multiplied by that.
        own = c("({0} == 0 ? -value : fmaf({1}, {0}, -value))", total, row("k"))
        return column, assign(totals("k"), own, "+=" if difference.args[0].axes == ROW else "-="), assign(total, 0)

    def _add_block(self, scheme: MmaScheme, weights: PairBuffer, running: Array, width: int, rescales: bool) -> Code:
        """Add the tile's columns to 32 entries of the running totals, from `block` on in the staged span."""
        total = running("span_start + block + i")
        # The words of a step are columns 2 * q and 2 * q + 1, which puts a warp's loads in different banks.
        step = scheme.step(
            weights.at("8 * step + 2 * IN_QUAD + r / 2 % 2", "FACTOR_ROW(r)"),
            staged("8 * step + 2 * IN_QUAD + h", "block + 8 * n + QUAD"),
        )
        return (
            if_(f"span_start + block >= {width}", Jump("continue")),
            variables("float", ("sums[32]", None)),
            unrolled_loop("i", 32, assign("sums[i]", c("{} * row_scales[BLOCK_ROW(i)]", total) if rescales else total)),
            loop(variables("int", step=0), f"step < {TILE // 8} && !is_in_doubt", "step++", step, unroll=1),
            unrolled_loop("i", 32, assign(total, "sums[i]")),
        )


def _add_own_span(next_part: Operand, width: int) -> Code:
    """Add a span of a point's entries to `own`, in the same order whether the point is a row or a column.

    `next_part` is `part` with entry `k` added.
    """
    test = f"entry < {SPAN} && first + entry < {width}"
    step = constants("int", k="first + entry"), assign("part", next_part)
    entries = loop(variables("int", entry=0), test, "entry++", step, unroll=4)
    return variables("float", part=0), entries, assign("own", "part", "+=")
