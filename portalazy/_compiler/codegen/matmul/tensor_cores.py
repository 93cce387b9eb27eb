"""Matrix products on tensor cores, in the loop nest and the slots of `LocalTiles`.

Tensor cores multiply 11 bits and truncate their sums. A float32 is therefore split into two pieces, and each step of
eight entries starts from zero and is added outside them. What they cannot be trusted with goes to the register tiles:
values that are not finite, and distances that are small beside the points' own from a common centre.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

from portalazy._compiler.analysis.bilinear import Bilinear, MatrixProduct, stored_half
from portalazy._compiler.codegen.builder import Reader, added
from portalazy._compiler.codegen.inputs import Inputs
from portalazy._compiler.codegen.matmul.gpu_local import Adder, LocalTiles, Scale, Slot, TiledCode
from portalazy._compiler.ir.dtypes import STORAGE
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.planning import gpu_tiles
from portalazy._compiler.planning.gpu_tiles import WideSum, padded
from portalazy._compiler.signature import input_name
from portalazy.templates import render

if TYPE_CHECKING:
    from portalazy._compiler.codegen.expressions import Expressions, Step

# A distance has the error of the two squared lengths, so it must be at least this share of their sum.
_LEAST_SHARE = "0.25f"
# No sum of products of two such factors overflows.
_LARGEST_FACTOR, _LARGEST_PRODUCT = "1e15f", "1e30f"
_LEAST_SCALED = "1e-25f"
_MOST_CHAINED_STEPS = 4

_Way = Literal["stored", "rounded", "split"]


class Recipe(NamedTuple):
    instruction: str
    rows: _Way
    columns: _Way
    passes: tuple[tuple[int, int], ...]  # A piece of the row and a piece of the column, the smallest products first.
    is_chained: bool  # Whether the sums of all steps stay inside the tensor cores.


class _ColumnTerm(NamedTuple):
    staging: str
    add: Adder


class TensorTiles(LocalTiles):
    steps_at_once = 1  # Register tiles are the rare way here, and must not cost the usual one its registers.

    def __init__(self, code: TiledCode, inputs: Inputs, expressions: Expressions) -> None:
        super().__init__(code, inputs, expressions)
        self.definitions = render("matmul/tensor_cores", "helpers")
        self._near: dict[Node, str] = {}  # For a distance, whether some pair of the tile has too small a one.

    def _way(self, factor: Node | None) -> _Way:
        """A half is a TF32 already. None stands for a value that the kernel has computed."""
        return "stored" if factor and stored_half(factor) else "rounded" if self.plan.tf32 else "split"

    def _recipe(self, rows: _Way, columns: _Way, is_row_first: bool = True) -> Recipe:
        """The order of the passes follows the formula and not the axes, so a transposed kernel has the same bits."""
        rests = [(1, 0)] * (rows == "split") + [(0, 1)] * (columns == "split")
        passes = (*(rests if is_row_first else reversed(rests)), (0, 0))
        return Recipe("tf32", rows, columns, passes, "rounded" in (rows, columns))

    def _tensor(self, definition: str, **names: object) -> str:
        return self.code.unrolled(self._render(definition, "matmul/tensor_cores", **names))

    def _stage(self, read: Reader, width: int) -> str:
        span = min(self.SPAN, padded(width, 16))
        return self._render("stage", readers=[read], width=width, span=span, by_entry=False)

    def _centred(self, form: Bilinear) -> Step[tuple[Reader, Reader]]:
        """The row and the column, less the middle of the first row and the first column: one point for either pass."""
        readers: dict[int, Reader] = {}
        for side in (form.first, form.second):
            readers[side.axes] = yield self._from_inputs(side)
        if not form.is_centred:
            return readers[ROW], readers[COLUMN]
        name = self.code.fresh("centre")
        lines = (
            "const i64 row_0 = 0, j = 0;",
            f"const float middle = columns ? 0.5f * {readers[ROW]('k')} + 0.5f * {readers[COLUMN]('k')} : 0;",
            f"return fabsf(middle) < {_LARGEST_FACTOR} ? middle : 0;",
        )
        centre = self.code.block(f"const auto {name} = [&](int k)", "\n".join(lines))
        self.code.emit(f"{centre};", self.code.scopes[ROW])
        return lambda k: f"({readers[ROW](k)} - {name}({k}))", lambda k: f"({readers[COLUMN](k)} - {name}({k}))"

    def _two_to_a_word(self, factor: Node) -> Reader:
        leaf, start, width = factor, 0, factor.width
        while leaf.op != "input":
            leaf, start = leaf.args[0], start + (leaf.attr if leaf.op == "extract" else 0)
        point = "j" if leaf.axes == COLUMN else "(row_0 < rows ? row_0 : rows - 1)"

        def word(k: str) -> str:
            low, high = (f"{input_name(leaf)}[{point} * {leaf.width} + {added(f'2 * {k}', start + n)}]" for n in (0, 1))
            high = f"(2 * {k} + 1 < {width} ? {high} : 0)" if width % 2 else high
            return f"__int_as_float({low} | (uint){high} << 16)"

        return word

    def _factors(self, form: Bilinear) -> Step[tuple[Reader, Reader, Recipe]]:
        if half := gpu_tiles.half_type(form):
            is_short = gpu_tiles.words_of(form) <= 8 * _MOST_CHAINED_STEPS
            recipe = Recipe(STORAGE[half][0], "stored", "stored", ((0, 0),), is_short)
            return self._two_to_a_word(form.row), self._two_to_a_word(form.column), recipe
        is_row_first = form.first is form.row
        if form.kind == "distance":
            row, column = yield self._centred(form)
            return row, column, self._recipe(self._way(None), self._way(None), is_row_first)
        row, column = (yield self._from_inputs(form.row)), (yield self._from_inputs(form.column))
        return row, column, self._recipe(self._way(form.row), self._way(form.column), is_row_first)

    def _row_terms(self, add: Adder, width: int) -> str:
        name = self.code.fresh("row_terms")
        self.code.local_arrays[name] = ("float", self.plan.rows_per_group)
        self.code.emit(
            self.code.block("", self._tensor("row_term", target=name, add=add, width=width)), self.code.scopes[ROW]
        )
        return f"{name}[row]"

    def _contraction(self, node: Node, slot: Slot, wanted: str = "") -> Step[str]:
        code, form = self.code, self.plan.contractions[node]
        if form is None:
            return (yield super()._contraction(node, slot))  # type: ignore[no-any-return]
        row, column, recipe = yield self._factors(form)
        words, is_resident = gpu_tiles.words_of(form), node in self.plan.resident
        array = self._own("factors", padded(words, 8), is_resident)
        code.emit(
            self._tensor("fragments", array=array, read=row, words=words, is_resident=is_resident), code.scopes[ROW]
        )

        value, trusted, column_term = "value = sums[i]", f"fabsf(value) < {_LARGEST_PRODUCT}", None
        staged = self.staged("ITEM_ID", "entry", False)
        if form.kind == "distance":
            own = self._row_terms(lambda total: f"fmaf({row('k')}, {row('k')}, {total})", words)
            column_term = _ColumnTerm("", lambda total: f"fmaf({staged}, {staged}, {total})")
            value = f"lengths = {own} + column_terms[t], value = fmaf(-2.0f, sums[i], lengths)"
            trusted = f"(value >= {_LEAST_SHARE} * lengths) & (lengths < {_LARGEST_PRODUCT})"
        elif form.offset:
            offset = yield self._from_inputs(form.offset)
            if form.offset.axes == ROW:
                value += " - " + self._row_terms(lambda total: f"{total} + {offset('k')}", words)
            else:
                column_term = _ColumnTerm(self._stage(offset, words), lambda total: f"{total} + {staged}")
                value += " - column_terms[t]"
        scales = []
        for scale in form.scales:
            scales.append((yield self._expressions.operand(scale, 0, False)))
        if scales:
            # The formula scales each term, and so may stay within the range of float32 where this does not.
            trusted = f"({trusted}) & (fabsf(value) > {_LEAST_SCALED}) & (fabsf(result) < {_LARGEST_PRODUCT})"
        value += f", result = {' * '.join(('value', *scales))}"
        if column_term:
            code.local_arrays["column_terms"] = ("float", self.TILE)

        doubt = code.fresh("doubt")
        code.declarations.append(f"int {doubt};")
        if form.difference:
            self._near[node] = doubt
        names = {"recipe": recipe, "words": words, "array": array, "is_resident": is_resident, "doubt": doubt}
        names |= {"staging": self._stage(column, words), "column_term": column_term, "value": value, "trusted": trusted}
        marks = f"doubts |= (uint)({slot('t')} != {slot('t')}) << t;"
        again = yield super()._contraction(node, slot, "doubts >> t & 1")
        otherwise = "\n".join(("uint doubts = 0;", code.loop("t", self.TILE, marks), again))
        quick = code.block("", self._tensor("contraction", slot=slot.number, **names))
        return f"{quick}\n{code.block(f'if ({doubt})', otherwise)}"

    def _add_parts(self, totals: Reader, wide: WideSum, scale: Scale) -> Step[None]:
        for product in wide.products:
            yield self._add_product(totals, product, scale)
        yield super()._add_parts(totals, wide, scale)

    def _add_product(self, totals: Reader, product: MatrixProduct, scale: Scale) -> Step[None]:
        code, term, vector, slot = self.code, product.term, product.vector, self._held[product.weight]
        assert isinstance(slot, Slot)
        if scale.of_tile:
            code.local_arrays["row_scales"] = ("float", self.plan.rows_per_group)
        doubt, width = code.fresh("doubt"), term.width
        self.before.append(f"int {doubt} = 0;")
        code.emit(f"{doubt} |= !(fabsf({slot('t')}) < {_LARGEST_FACTOR});", code.scopes[COLUMN])
        add, reset = f"{totals('k')} += value;", ""
        if vector.axes == COLUMN:
            read, limit = (yield self._from_inputs(vector)), _LARGEST_FACTOR
        else:
            # The sum of w * (x - y) is x * sum(w) - sum(w * y). Where the distance is trusted, both points are bounded.
            distance, form = self._distance_of(vector)
            (row, read), limit = (yield self._centred(form)), ""
            yield self._expressions.operand(distance, 0, True)
            weights, in_tile = code.array("weights", term.dtype, 1, False)("0"), code.fresh("weights")
            self.identities.append(f"{weights} = 0;")
            self.before.append(f"float {in_tile} = 0;")
            code.emit(f"{in_tile} += {slot('t')};", code.scopes[COLUMN])
            self.after.append(f"{doubt} = __syncthreads_or({doubt} | {self._near[distance]});")
            self.after.append(f"{weights} += {doubt} ? 0 : {in_tile};")
            # A row that is not finite has added nothing here, and must not be multiplied by that.
            own = f"({weights} == 0 ? -value : fmaf({row('k')}, {weights}, -value))"
            add, reset = f"{totals('k')} {'+' if vector.args[0].axes == ROW else '-'}= {own};", f"\n{weights} = 0;"

        end = f"piece + {self.SPAN}"
        otherwise = yield self._wide_sum(
            term, "piece", end, "sums_@[e] = 0;", f"if (k < {width}) {totals('k')} += sums_@[e];"
        )
        recipe = self._recipe(self._way(None), self._way(vector))
        names = {"width": width, "array": self._running_sums(term), "is_resident": term in self.plan.resident}
        self._flushes[totals].append(self._tensor("flush", add=add, **names) + reset)
        names |= {
            "recipe": recipe,
            "read": read,
            "limit": limit,
            "doubt": doubt,
            "scale": scale.of_tile,
            "otherwise": f"{scale.catch_up}\n{otherwise}".strip(),
        }
        each_entry = self._render("each_entry", span=self.SPAN, first="piece")
        self.after.append(self._tensor("wide_sum", slot=slot.number, each_entry=each_entry, **names))

    def _distance_of(self, difference: Node) -> tuple[Node, Bilinear]:
        forms = self.plan.contractions.items()
        return next((node, form) for node, form in forms if form and form.difference is difference)
