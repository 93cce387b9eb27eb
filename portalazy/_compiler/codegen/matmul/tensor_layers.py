"""A network's products on tensor cores: its layers, their transposes, and the sums that give its weights' gradients.

A warp takes the 32 pairs that its rows make with the current column. Each work-item puts a panel of its pair's vector
in its own line of local memory, and the warp reads its fragments from those lines. A layer's results go back the same
way, so everything else in the formula stays as it is in plain loops.

Splitting an infinity gives NaN. So a work-item whose results are not all finite computes them again in a plain loop.
"""

from collections.abc import Callable

from portalazy._compiler.analysis.layers import LinearMap
from portalazy._compiler.analysis.matmul import is_outer_sum
from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.matmul import mma
from portalazy._compiler.codegen.matmul.cpu_registers import RegisterTiles
from portalazy._compiler.codegen.matmul.microkernel import TiledProduct
from portalazy._compiler.codegen.matmul.outer_sums import AcrossGroup, Layout, OuterSum, Side
from portalazy._compiler.codegen.matmul.staging import unrolled_loop
from portalazy._compiler.codegen.tree.arrays import LocalArray
from portalazy._compiler.codegen.tree.expr import Expr, Operand, added, c, scaled
from portalazy._compiler.codegen.tree.statements import (
    Barrier,
    Code,
    assign,
    block,
    constants,
    evaluate,
    for_,
    if_,
    variables,
)
from portalazy._compiler.codegen.values import Step, Values
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, UNIFORM
from portalazy._compiler.ir.program import Fold
from portalazy._compiler.planning.plan import PANEL, Plan
from portalazy._compiler.planning.tensor_layers import LINE, WARP, Panels, TensorLayersPlan, WeightCopy
from portalazy.templates import render

_LINES = "left_float32"  # The sums over all pairs stage their factors here too.
_SYNC_WARP = evaluate("__syncwarp()")

_Weights = Callable[[Operand, Operand], Operand]  # From an output and an input, their weight; 0 past the matrix's edge.


def _plan(code: KernelBuilder) -> TensorLayersPlan:
    assert isinstance(code.plan, TensorLayersPlan)
    return code.plan


def _in_line(item: Operand, place: Operand) -> Expr:
    return c("{}[{} + {}]", _LINES, scaled(item, LINE), place)


def _interleaved(entry: Operand, panels: Panels) -> Expr:
    """The place in a line of entry `8 * block + 2 * q + h`, such that lane `q` of a quad finds its own side by side."""
    return c("(({0}) % 8 / 2 * {1} + ({0}) / 8 * 2 + ({0}) % 2)", entry, 2 * panels.blocks)


def _or_zero(value: Operand, *indices: tuple[Operand, Panels]) -> Operand:
    """`value`, or 0 if one of the indices is past the end of its axis."""
    for index, panels in indices:
        if panels.padded_width > panels.width:
            value = c("({} < {} ? {} : 0)", index, panels.width, value)
    return value


def _weights(code: KernelBuilder, values: Values, product: LinearMap) -> Step[_Weights]:
    """Return a reader of the matrix. If the Plan has a copy of it, the first call emits the code that fills that."""
    plan, copy, read = _plan(code), WeightCopy.of(product), (yield values.array(product.matrix))

    def stored(line: Operand, entry: Operand) -> Operand:
        return _or_zero(read(added(scaled(line, copy.entries.width), entry)), (line, copy.lines), (entry, copy.entries))

    at = stored
    if copy in plan.weight_copies:
        name, length = f"weights{plan.weight_copies.index(copy)}", copy.entries.padded_width

        def at(line: Operand, entry: Operand) -> Operand:
            return c("{}[{} + {}]", name, scaled(line, copy.pitch), entry)

        if name not in code.local_arrays:
            code.local_arrays[name] = LocalArray(DType.FLOAT32, copy.words)
            place = constants("int", line=f"k / {length}", entry=f"k % {length}")
            fill, count = assign(at("line", "entry"), stored("line", "entry")), copy.lines.padded_width * length
            code.emit(code.scopes[UNIFORM], for_("k", "ITEM_ID", count, place, fill, step=plan.group_size), Barrier())
    return (lambda output, k: at(k, output)) if product.is_transposed else at


def multiply(code: KernelBuilder, values: Values, product: LinearMap, store: Callable[..., Code]) -> Step[None]:
    """Emit the code that computes a layer's product, and calls `store` with each entry's index and value."""
    plan, vector = _plan(code), (yield values.array(product.vector, True))
    weight: _Weights = yield _weights(code, values, product)
    inputs, outputs = Panels.of(product.vector.width), Panels.of(product.outputs)
    scheme = mma.scheme(mma.encoding(None, plan.tf32), mma.encoding(product.matrix, plan.tf32))
    results = code.array("results", DType.FLOAT32, outputs.size, True)
    code.local_arrays[_LINES] = LocalArray(DType.FLOAT32, plan.group_size * LINE)
    # Whatever read the lines last must be done. The sums over all pairs read those of other warps.
    lines_are_free = Barrier() if plan.outer_tile else _SYNC_WARP
    # Any order of the inner axis gives the same sum. Each of these keeps a warp's loads of weights in different banks.
    own_words = f"{2 * inputs.blocks} * IN_QUAD + 2 * step"
    own_inputs = "8 * step + 2 * IN_QUAD" if product.is_transposed else own_words

    def add_panel(first_output: Operand, first_input: Operand) -> Code:
        k = code.counter()
        entry, place = added(first_input, k), _interleaved(k, inputs) if product.is_transposed else k
        step = scheme.step(
            _in_line("FACTOR_ROW(r)", f"{own_words} + r / 2 % 2"),
            weight(added(first_output, "8 * n + QUAD"), added(first_input, f"{own_inputs} + h")),
            outputs.blocks,
        )
        return (
            lines_are_free,
            code.loop(k, inputs.size, assign(_in_line("ITEM_ID", place), _or_zero(vector(entry), (entry, inputs)))),
            _SYNC_WARP,
            unrolled_loop("step", inputs.blocks, step),
        )

    def own_result(k: Operand) -> Expr:
        return _in_line("ITEM_ID", _interleaved(k, outputs))

    def each_result(body: Callable[[Operand], Code]) -> Code:
        k = code.counter()
        return code.loop(k, outputs.size, body(k))

    def read_results() -> Code:
        return each_result(lambda k: assign(results(k), own_result(k)))

    def output_panel(number: Operand) -> Code:
        first, half = scaled(number, outputs.size), 4 * outputs.blocks
        row = f"WARP_ROW + i / {half} * 16 + i / 2 % 2 * 8 + QUAD"
        place = f"{2 * outputs.blocks} * IN_QUAD + i % {half} / 4 * 2 + i % 2"
        plainly = TiledProduct(
            code,
            DType.FLOAT32,
            varying=True,
            copied=True,
            inner=inputs.width,
            left=lambda output, k: weight(added(first, output), k),
            right=lambda k, _: vector(k),
            store=lambda output, _, total: assign(own_result(output), total),
        )

        def take(k: Operand) -> Code:
            finish = store(added(first, k), results(k))
            is_ragged = outputs.padded_width > outputs.width
            return if_(c("{} < {}", added(first, k), outputs.width), finish) if is_ragged else finish

        return block(
            mma.empty_sums(outputs.blocks),
            code.repeat(inputs.number, lambda panel: add_panel(first, scaled(panel, inputs.size)), unroll=False),
            _SYNC_WARP,
            unrolled_loop("i", 2 * half, assign(_in_line(row, place), "sums[i]")),
            _SYNC_WARP,
            read_results(),
            variables("float", size=0),
            each_result(lambda k: assign("size", c("fabsf({})", results(k)), "+=")),
            _if_not_finite(plainly.loops(outputs.size, 1, 1, 1), read_results()),
            each_result(take),
        )

    code.emit(code.scopes[COLUMN], code.repeat(outputs.number, output_panel, unroll=False))


def _if_not_finite(*body: Code) -> Code:
    """Run `body` unless `size`, the sum of the results' sizes, is far from overflowing."""
    return constants("int", is_in_doubt=f"!(size < {mma.LARGEST_PRODUCT})"), if_("is_in_doubt", body)


class TensorLayers(RegisterTiles):
    """Takes a network's large outer sums, and leaves every other long sum to plain loops."""

    def definitions(self) -> str:
        return render("helpers/tensor_cores")

    def outer_sum(self, fold: Fold) -> OuterSum | None:
        if is_outer_sum(fold) and fold.values[0] in _plan(self.code).products:
            return _OuterSumOnCores(self.code, self.values, fold.values[0])
        return super().outer_sum(fold)


class _OuterSumOnCores(AcrossGroup):
    """An outer sum in which each warp takes its own 32 rows as the inner axis, and holds a whole panel as fragments.

    A lane reads neighbouring entries of each factor, so that one load gives it up to four.
    """

    @staticmethod
    def _layout(plan: Plan, left_width: int, right_width: int, dtype: DType) -> Layout:
        right = Panels.of(right_width)
        sides = Side(left_width, -(-left_width // PANEL), 1, PANEL), Side(right_width, right.number, 1, right.size)
        return Layout(sides, WARP, right.size)

    @property
    def _fragments(self) -> int:
        """The blocks of eight in a panel of the right factor."""
        return self._block_size // 8

    def _find_block(self, own: Operand) -> Code:
        return constants("int", share=f"ITEM_ID / {WARP}", p="4 * QUAD", q=f"{2 * self._fragments} * IN_QUAD")

    def _in_block(self, k: Operand) -> tuple[Operand, Operand]:
        count = self._fragments
        return c("{0} / {1} % 2 * 2 + {0} / 2 % 2", k, 4 * count), c("{0} % 2 * {1} + {0} / 4 % {1}", k, count)

    def _multiply(self, panel: Operand, own: Operand) -> Code:
        size, tf32 = self._block_size, _plan(self._code).tf32
        left, right = map(self._staged_factor, (0, 1))
        step = mma.scheme(mma.encoding(None, tf32), mma.encoding(None, tf32)).step(
            left("8 * step + 2 * IN_QUAD + r / 2 % 2", "p + r / 4 * 2 + r % 2"),
            right("8 * step + 2 * IN_QUAD + h", f"{self._fragments} * QUAD + n"),
            self._fragments,
        )
        line, entry = self._in_block("i")
        plain_term = c("fmaf({}, {}, sums[i])", left("pair", added("p", line)), right("pair", added("q", entry)))
        return block(
            self._find_block(own),
            mma.empty_sums(self._fragments),
            unrolled_loop("step", WARP // 8, step),
            variables("float", size=0),
            unrolled_loop("i", size, assign("size", "fabsf(sums[i])", "+=")),
            _if_not_finite(
                unrolled_loop("i", size, assign("sums[i]", 0)),
                for_("pair", 0, WARP, unrolled_loop("i", size, assign("sums[i]", plain_term)), unroll=1),
            ),
            [assign(self._pending(added(scaled(panel, size), k)), f"sums[{k}]", "+=") for k in range(size)],
        )

    def _staged_factor(self, number: int) -> Callable[[Operand, Operand], Operand]:
        """A reader of a factor, from a pair of the warp and an entry of the panel."""
        name, pitch = self._staged[number], self._sides[number].pitch
        return lambda pair, entry: c("{}[(WARP_ROW + {}) * {} + {}]", name, pair, pitch, entry)
