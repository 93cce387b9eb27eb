"""Long sums on a GPU, as register tiles over columns that the group stages in local memory.

A contraction leaves a value for each pair in a slot of local memory, ahead of the column loop. That loop is the
monoid's own; it leaves the weights of wide sums in the same slots, and those are added up after it. A wide sum's
running totals stay in registers for many tiles, and only then go to the monoid's state.

A contraction takes its terms in the order that a plain loop would, so it has the same bits.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from portalazy._compiler.analysis import matmul
from portalazy._compiler.codegen.builder import Array, KernelBuilder, Reader, added, scaled
from portalazy._compiler.codegen.inputs import Inputs
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, UNIFORM, Node
from portalazy._compiler.planning import gpu_tiles
from portalazy._compiler.planning.gpu_tiles import PADDING, TiledPlan, padded
from portalazy.templates import render

if TYPE_CHECKING:
    from portalazy._compiler.codegen.expressions import Expressions, Step

_TILES_PER_FLUSH = 16  # This bounds the length of a plain sum, and so its rounding.
_UNROLLED_LOOP = re.compile(
    r"^(?P<indent> *)#pragma unroll *\n"
    r" *for \(int (?P<name>\w+) = 0; \w+ < (?P<end>\d+); \w+(?:\+\+| \+= (?P<step>\d+))\) \{\n"
    r"(?P<body>.*?)^(?P=indent)\}",
    re.MULTILINE | re.DOTALL,
)
Adder = Callable[[str], str]  # From a running total, the total with one more term.


class TiledCode(KernelBuilder):
    def __init__(self, plan: TiledPlan) -> None:
        super().__init__(plan)
        self._in_registers: list[str] = []
        self._is_written_out = plan.is_written_out

    def registers(self, stem: str, dtype: DType, length: int) -> Array:
        """An array for each row that is only ever indexed by constants."""
        array, kind, copies = self.fresh(stem), dtype.c_name(), self.plan.unroll
        self.declarations.append(f"{kind} {array}[{length}][{copies}];")
        self._in_registers.append(f"{array}[")
        self.private_arrays.append((Array(array, "", kind, copies, 0), kind, length, length * copies * dtype.size))
        return self.private_arrays[-1][0]

    def loop(self, counter: str, count: int | str, body: str) -> str:
        if not any(array in body for array in self._in_registers):
            return super().loop(counter, count, body)
        header = f"for (int {counter} = 0; {counter} < {count}; {counter}++)"
        return self.as_planned(f"#pragma unroll\n{self.block(header, body)}")

    def as_planned(self, text: str) -> str:
        """The text, with each loop that is to be wholly unrolled written out, where the Plan asks for that."""

        def trips(loop: re.Match[str]) -> str:
            indent, body, values = (
                loop["indent"],
                self.as_planned(loop["body"]),
                range(0, int(loop["end"]), int(loop["step"] or 1)),
            )
            return "\n".join(f"{indent}{{ const int {loop['name']} = {value};\n{body}{indent}}}" for value in values)

        return _UNROLLED_LOOP.sub(trips, text) if self._is_written_out else text

    def array(
        self, stem: str, dtype: DType, length: int, varying: bool, *, copied: bool = True, local: bool = False
    ) -> Array:
        """A long array is indexed by a loop's counter, which in private memory would put it in scratch."""
        spent = self._private_bytes
        is_long = length > self.plan.unroll_width
        self._private_bytes = self.plan.private_bytes if is_long else spent
        array = super().array(stem, dtype, length, varying, copied=copied, local=local)
        self._private_bytes = spent if is_long else self._private_bytes
        return array


class Scale(NamedTuple):
    """What a softmax has yet to multiply its sums by."""

    of_tile: str = ""
    catch_up: str = ""  # C that brings the monoid's state up to date.


class Slot:
    """A value for each of the tile's columns, for a work-item's own rows."""

    def __init__(self, tiles: LocalTiles, number: int) -> None:
        self._tiles, self.number = tiles, number

    def __call__(self, column: str) -> str:
        plan = self._tiles.plan
        return self._tiles.pair(
            self.number, column, f"@ * {plan.group_size} + ITEM_ID" if plan.unroll > 1 else "ITEM_ID"
        )


class LocalTiles:
    """In the place of `RegisterTiles`."""

    TILE, SPAN = gpu_tiles.TILE, gpu_tiles.SPAN
    steps_at_once = 2

    def __init__(self, code: TiledCode, inputs: Inputs, expressions: Expressions) -> None:
        assert isinstance(code.plan, TiledPlan)
        self.code, self.plan, self._inputs, self._expressions = code, code.plan, inputs, expressions
        self.definitions = ""
        self._tiles_done = code.array("tiles_done", DType.INT32, 1, False)("0")
        self.before = [f"{self._tiles_done} = ({self._tiles_done} + 1) % {_TILES_PER_FLUSH};"]
        self.after: list[str] = []
        self.identities = [f"{self._tiles_done} = 0;"]
        self.ending: list[str] = []
        self._slots_taken = 0
        self._held: dict[Node, Reader] = {}
        self._scales: dict[Reader, Scale] = {}
        self._flushes: dict[Reader, list[str]] = defaultdict(list)
        self._has_kept_bits = False
        kind, pitch = self.plan.dtype.c_name(), self.plan.rows_per_group + PADDING
        code.local_arrays["pairs"] = (kind, self.plan.local_buffers * self.TILE * pitch)
        code.local_arrays["staged"] = (kind, gpu_tiles.STAGED_LENGTH)

    def pair(self, slot: int, column: str, row: str) -> str:
        return f"pairs[{scaled(added(column, slot * self.TILE), self.plan.rows_per_group + PADDING)} + {row}]"

    def staged(self, column: str, entry: str, by_entry: bool) -> str:
        """What a register tile reads together lies together, so that one load brings four."""
        line, place, length = (entry, column, self.TILE) if by_entry else (column, entry, self.SPAN)
        return f"staged[{scaled(line.removeprefix('0 + '), length + PADDING)} + {place.removeprefix('0 + ')}]"

    def _spelled(self, node: Node, leaf: Callable[[Node], Step[Reader]], ends: Callable[[Node], bool]) -> Step[Reader]:
        """The node's entries as one expression each, down to the nodes where it `ends`."""
        if ends(node):
            read: Reader = yield leaf(node)
            return read if node.width > 1 else lambda k: read("0")
        args: list[Reader] = []
        for arg in node.args:
            args.append((yield self._spelled(arg, leaf, ends)))
        if node.op in ("expand", "extract"):
            return lambda k: args[0](added(k if node.width > 1 else 0, node.attr or 0))
        if node.op == "cast":
            return lambda k: self.code.convert(args[0](k), node.args[0].dtype, node.dtype, True)
        return lambda k: f"({self._expressions.spell(node.op, node.args[-1].dtype, True, *(arg(k) for arg in args))})"

    def _at_hand(self, node: Node) -> Step[Reader]:
        """A value that does not depend on the column."""
        if node.width > 1:
            return (yield self._expressions.array(node))  # type: ignore[no-any-return]
        text: str = yield self._expressions.operand(node, 0, False)
        return lambda k: text

    def _from_inputs(self, node: Node) -> Step[Reader]:
        """An expression of one point, for whichever `row_@` or `j` is in scope."""

        def leaf(each: Node) -> Step[Reader]:
            return (yield self._at_hand(each)) if each.axes == UNIFORM else self._inputs.in_global_memory(each)

        return self._spelled(node, leaf, matmul.is_read)

    def _adder(self, term: Node, staged: list[Node], span: int, by_entry: bool) -> Step[tuple[list[Reader], Adder]]:
        """What to stage, and the addition of entry `k`, which is staged as `entry`, for column `t`."""

        def leaf(node: Node) -> Step[Reader]:
            if node in staged:
                return lambda k: self.staged("t", f"{staged.index(node) * span} + entry", by_entry)
            if node.axes & COLUMN:
                return lambda k: self._held[node]("t")
            return (yield self._at_hand(node))  # type: ignore[no-any-return]

        sign, parts = self._expressions.summands(term, True)
        factors: list[Reader] = []
        for part in parts:
            factors.append((yield self._spelled(part, leaf, matmul.GPU_RULES.is_leaf)))
        readers: list[Reader] = []
        for node in staged:
            readers.append((yield self._from_inputs(node)))
        texts = [read("k") for read in factors]
        return readers, lambda total: self._expressions.add_to(total, sign, texts, term.dtype, True)

    def _span(self, staged: list[Node]) -> int:
        return self.SPAN // max(1, len(staged)) // 16 * 16

    def takes(self, contraction: Node) -> bool:
        return contraction in self.plan.contractions

    def contraction(self, node: Node) -> Step[str]:
        code, number = self.code, list(self.plan.contractions).index(node)
        slot = Slot(self, number if number < self.plan.local_buffers else 0)
        text, values = code.block("", (yield self._contraction(node, slot))), slot("t")
        if number < self.plan.local_buffers:
            self.before.append(text)
        else:  # It borrows a slot before that is filled.
            values = code.array("spare", node.dtype, self.TILE, True)("t")
            self.before[:0] = [text, code.loop("t", self.TILE, code.unrolled(f"{values} = {slot('t')};"))]
        # First of all, since the column loop reuses the slot.
        name = code.fresh("v", True)
        code.scopes[COLUMN].lines.insert(0, code.unrolled(f"const {node.dtype.c_name()} {name} = {values};"))
        return name

    def _contraction(self, node: Node, slot: Slot, wanted: str = "") -> Step[str]:
        (term,) = node.args
        staged = matmul.staged_for_contraction(term)
        span = min(self._span(staged), padded(term.width, 16))
        readers, add = yield self._adder(term, staged, span, by_entry=True)
        names = {"add": add, "slot": slot, "ends_block": self.code.in_blocks("k", term.width, node.dtype)}
        return self._render("contraction", readers=readers, width=term.width, span=span, wanted=wanted, **names)

    def _render(self, definition: str, template: str = "matmul/gpu_local", **names: object) -> str:
        return self.code.as_planned(render(template, definition, tiles=self, **names).strip())

    def defers(self, term: Node) -> bool:
        return term in self.plan.sums

    def for_each_column(self, dtype: DType) -> Reader:
        self._slots_taken += 1
        assert self._slots_taken <= self.plan.local_buffers
        return Slot(self, self._slots_taken - 1)

    def rescaled(self, pending: Reader, text: str) -> str:
        """The running totals wait for the end of the tile, and the state for its next use."""
        code, kind = self.code, self.plan.dtype.c_name()
        of_tile, of_state = code.fresh("scale", True), code.array("scale", self.plan.dtype, 1, True)("0")
        self.before.append(code.unrolled(f"{kind} {of_tile} = 1;"))
        self.identities.append(code.unrolled(f"{of_state} = 1;"))
        catch_up = code.block(f"if ({of_state} != 1)", f"const {kind} scale = {of_state};\n{text}\n{of_state} = 1;")
        self._scales[pending] = Scale(of_tile, catch_up)
        earlier = code.loop("earlier", "t", f"{pending('earlier')} *= scale;")
        return f"{earlier}\n{of_tile} *= scale;\n{of_state} *= scale;"

    def accumulate(self, totals: Reader, term: Node, given: Mapping[Node, Reader]) -> Step[None]:
        """Add the term of every kept column of the tile to `totals`, by the next flush. `given` is held already."""
        code, wide = self.code, self.plan.sums[term]
        self._held |= given
        if code.kept and not self._has_kept_bits:
            self._has_kept_bits = True
            self.before.append(code.unrolled("uint kept_bits_@ = 0;"))
            code.emit(f"kept_bits_@ |= (uint)({code.kept} != 0) << t;", code.scopes[COLUMN])
        scalars = (scalar for part in wide.terms for scalar in matmul.column_scalars(part, matmul.GPU_RULES))
        for scalar in dict.fromkeys(scalars):
            if scalar not in self._held:
                value = code.if_kept((yield self._expressions.operand(scalar, 0, True)), "0", scalar.dtype)
                self._held[scalar] = self.for_each_column(scalar.dtype)
                code.emit(f"{self._held[scalar]('t')} = {value};", code.scopes[COLUMN])
        scale = next((self._scales[each] for each in given.values()), Scale())
        self._flushes[totals] += filter(None, [scale.catch_up])
        yield self._add_parts(totals, wide, scale)

    def _add_parts(self, totals: Reader, wide: gpu_tiles.WideSum, scale: Scale) -> Step[None]:
        if (term := wide.rest) is None:
            return
        sums = self._running_sums(term)
        before = f"sums_@[e] = {sums('k')}{scale.of_tile and f' * {scale.of_tile}'};"
        self.after.append((yield self._wide_sum(term, "0", str(term.width), before, f"{sums('k')} = sums_@[e];")))
        self._flushes[totals].append(
            self.code.loop("k", term.width, f"{totals('k')} += {sums('k')};\n{sums('k')} = 0;")
        )

    def _wide_sum(self, term: Node, start: str, end: str, before: str, after: str) -> Step[str]:
        staged = matmul.staged_for_sum(term)
        span = min(self._span(staged), padded(term.width, 16))
        readers, add = yield self._adder(term, staged, span, by_entry=False)
        names = {"start": start, "end": end, "before": before, "after": after, "add": add, "size": 16}
        is_unrolled = start == "0" and term in self.plan.resident
        return self._render("wide_sum", readers=readers, width=term.width, span=span, is_unrolled=is_unrolled, **names)

    def _own(self, stem: str, length: int, is_resident: bool) -> Array:
        if is_resident:
            return self.code.registers(stem, self.plan.dtype, length)
        return self.code.array(stem, self.plan.dtype, max(length, self.plan.unroll_width + 1), True)

    def _running_sums(self, term: Node) -> Array:
        length = padded(term.width, self.TILE)
        sums = self._own("running", length, term in self.plan.resident)
        self.identities.append(self.code.loop("k", length, self.code.unrolled(f"{sums('k')} = 0;")))
        return sums

    def closing(self, totals: Reader, text: str) -> str:
        """A sum's `text` for the end of a tile, as seldom as its running totals leave the registers."""
        if totals not in self._flushes:
            return text
        text = "\n".join((*self._flushes[totals], text))
        self.ending.append(self.code.unrolled(self.code.block("", text)))
        return self.code.block(f"if ({self._tiles_done} == 0)", text)
