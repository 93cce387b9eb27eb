"""The best few values of each row, with their columns: min, max and Kmin.

Nearly every column loses to the worst value kept, so the loop holds one comparison and a rare branch; on a GPU, one
branch for a block of columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from portalazy._compiler.codegen.sinks.emitter import MonoidEmitter
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.monoids import Field, TopK
from portalazy.templates import render

if TYPE_CHECKING:
    from portalazy._compiler.codegen.builder import Index
    from portalazy._compiler.codegen.column_blocks import ColumnBlock
    from portalazy._compiler.codegen.sinks.context import FoldContext, MergeContext
    from portalazy._compiler.ir.program import Fold

_Slots = Callable[[str], str]


def _slots(context: FoldContext, channel: object, lane: str | None = None) -> tuple[_Slots, _Slots]:
    """A channel's values and columns by slot, for all rows or in one lane."""

    def at(name: str, slot: str) -> str:
        index = context.index(slot, channel)
        return context.at(name, index) if lane is None else context.in_lane(name, index, lane)

    return partial(at, "best"), partial(at, "column")


class TopKEmitter(MonoidEmitter[TopK]):
    def _worst(self, fold: Fold) -> float:
        if fold.dtype.is_float:
            return -math.inf if self.monoid.largest else math.inf
        return -(2**63) if self.monoid.largest else 2**63 - 1

    def _empty(self, fold: Fold) -> float:
        """NaN fails every comparison, so the quick test in `lift` lets anything into an empty slot."""
        return math.nan if fold.dtype.is_float else self._worst(fold)

    def _buffer(self, context: FoldContext) -> int:
        """How many candidates wait before they are sorted in, or 0 if each is inserted as it comes.

        An insertion takes a step per slot whenever any lane has a candidate, and in a long list one nearly always has.
        """
        return 1 << (self.monoid.count - 1).bit_length() if self.monoid.count > context.code.plan.unroll_width else 0

    def identity(self, context: FoldContext) -> str:
        buffer, channels = self._buffer(context), context.fold.channels
        length = (2 * buffer or self.monoid.count) * channels
        arrays = [("best", context.fold.dtype, length, self._empty(context.fold)), ("column", DType.INT32, length, -1)]
        arrays += [("filled", DType.INT32, channels, 0)] if buffer else []
        return "\n".join(context.declare(*array) for array in arrays)

    def lift(self, context: FoldContext) -> None:
        for channel in context.over(context.fold.channels):
            self._offer(context, context.element(context.fold.values[0], channel), channel)

    def _may_enter(self, context: FoldContext, value: str, channel: Index) -> str:
        """The quick test, which lets NaN pass."""
        worse, last = "<" if self.monoid.largest else ">", _slots(context, channel)[0](str(self.monoid.count - 1))
        may_enter = (
            f"!({value} {worse}{'=' if context.fold.dtype.is_float and context.fold.counts_columns else ''} {last})"
        )
        return context.and_kept(context.condition(may_enter))

    def _offer(self, context: FoldContext, value: str, channel: Index) -> None:
        code, (best, columns) = context.code, _slots(context, channel)
        if context.fold.counts_columns:
            column = code.splat("(int)(j - first_column)", DType.INT32)
        else:
            column = code.convert(context.element(context.fold.values[1], 0), DType.INT64, DType.INT32, varying=True)
        entering = self._may_enter(context, value, channel)
        if buffer := self._buffer(context):
            filled, (best, columns) = context.at("filled", channel), _slots(context, channel, "l")
            given = {"values": value, "names": column, "entering": entering, "best": best, "columns": columns}
            append = render("sinks/top_k", "append", ctx=context, size=buffer, filled=filled, **given).strip()
            insert = (
                f"{append}\n{code.rarely(context.any_mask(f'({filled} == {buffer})'), self._absorb(context, channel))}"
            )
        else:
            insert = self._insert(context, value, column, best, columns)
        context.emit(code.rarely(context.any_mask(entering), insert), channel)

    def lift_block(self, context: FoldContext, block: ColumnBlock) -> tuple[str, str]:
        code = context.code
        column = "(int)(tile_start - first_column) + block + e" if context.fold.counts_columns else "(int){}"
        column = column.format(block.values[-1][0])

        def take(channel: int) -> str:
            value, is_hit = block.values[0][channel], code.fresh("is_hit", varying=True)

            def offer() -> str:
                insert = self._insert(context, value, f"({column})", *_slots(context, channel))
                return code.rarely(self._may_enter(context, value, channel), insert)

            test = block.over_columns(lambda: f"{is_hit} |= {self._may_enter(context, value, channel)};")
            return code.unrolled(f"int {is_hit} = 0;\n{test}\n{code.rarely(is_hit, block.over_columns(offer))}")

        return "", "\n".join(map(take, range(context.fold.channels)))

    def _precedes(
        self, context: FoldContext | MergeContext, value: str, column: str, other: str, other_column: str
    ) -> str:
        """The whole order of the slots."""
        better, is_tie = f"{value} {'>' if self.monoid.largest else '<'} {other}", f"{value} == {other}"
        if context.fold.dtype.is_float:
            nan, number = (value, other) if self.monoid.nan_wins else (other, value)
            better = f"({better}) | (({nan} != {nan}) & ({number} == {number}))"
            is_tie = f"({is_tie}) | (({value} != {value}) & ({other} != {other}))"
        ranks_first = f"{context.condition(better)} | ({context.condition(is_tie)} & ({column} < {other_column}))"
        return f"({column} >= 0) & (({other_column} < 0) | {ranks_first})"

    def _absorb(self, context: FoldContext, channel: object) -> str:
        precedes = partial(self._precedes, context)
        best, columns = _slots(context, channel)
        given = {
            "best": best,
            "columns": columns,
            "precedes": precedes,
            "worst": context.literal(self._empty(context.fold)),
        }
        filled = context.at("filled", channel)
        return render("sinks/top_k", "absorb", ctx=context, size=self._buffer(context), filled=filled, **given).strip()

    def close_rows(self, context: FoldContext) -> str:
        return (
            context.code.repeat(context.fold.channels, partial(self._absorb, context), False)
            if self._buffer(context)
            else ""
        )

    def _insert(self, context: FoldContext, value: str, column: str, best: _Slots, columns: _Slots) -> str:
        """Each lane shifts its worse entries down a slot and takes `value` in the gap, without branching."""
        dtype = context.fold.dtype
        # Where NaN comes last, a number beats all that is not as good, empty slots too. A scalar can branch on that.
        sets_nan_apart = (
            context.code.plan.lanes == 1 and dtype.is_float and context.fold.counts_columns and not self.monoid.nan_wins
        )

        def beats(slot: str) -> str:
            kept = best(slot)
            if not context.fold.counts_columns:
                return context.and_kept(self._precedes(context, value, column, kept, columns(slot)))
            # A later column loses every tie, which makes the test shorter.
            better = f"{value} {'>' if self.monoid.largest else '<'} {kept}"
            if dtype.is_float:
                not_worse = f"!({value} {'<=' if self.monoid.largest else '>='} {kept})"
                if sets_nan_apart:
                    return not_worse
                better = (
                    f"{not_worse} & ({kept} == {kept})"
                    if self.monoid.nan_wins
                    else f"{not_worse} & ({value} == {value})"
                )
            return context.and_kept(f"{context.condition(better)} | ({columns(slot)} < 0)")

        def place(slots: _Slots, slot: str, new: str, mask: Callable[[str], str]) -> str:
            above = f"{mask('shifts')} ? {slots(f'{slot} - 1')} : " if slot != "0" else ""
            return f"{slots(slot)} = {above}{mask('enters')} ? {new} : {slots(slot)};"

        def settle(slot: str) -> str:
            return f"{place(best, slot, value, context.mask)}\n{place(columns, slot, column, str)}"

        def shift(slot: str) -> str:
            return f"shifts = {beats(f'{slot} - 1')};\n{settle(slot)}\nenters = shifts;"

        last = self.monoid.count - 1
        steps = [shift(str(slot)) for slot in range(last, 0, -1)]
        start = f"{context.mask_type} enters = {beats(str(last))}{', shifts' if last else ''};"
        insert = "\n".join((start, *steps, settle("0")))
        if not sets_nan_apart:
            return insert
        is_nan = context.code.rarely(f"{value} != {value}", self._append_nan(column, columns))
        return f"{is_nan}\n{context.code.block('else', insert)}"

    def _append_nan(self, column: str, columns: _Slots) -> str:
        """It takes the first empty slot, whose value is NaN already."""
        steps = []
        for slot in reversed(range(self.monoid.count)):
            own = columns(str(slot))
            follows = f" & ({columns(str(slot - 1))} >= 0)" if slot else ""
            steps.append(f"{own} = ({own} < 0){follows} ? {column} : {own};")
        return "\n".join(steps)

    def stored(self, context: FoldContext, field: Field, index: str) -> str:
        column, empty = context.at("column", index), f"{context.at('column', index)} < 0"
        if field.name == "best":
            return f"{context.mask(empty)} ? {context.literal(self._worst(context.fold))} : {context.at('best', index)}"
        wide = context.code.convert(column, DType.INT32, DType.INT64, varying=True)
        return f"{wide} < 0 ? {wide} : {wide} + first_column" if context.fold.counts_columns else wide

    def combine(self, context: MergeContext) -> str:
        def kept(slot: str) -> tuple[str, str]:
            return context.result("best", slot), context.result("column", slot)

        def offered(slot: str) -> tuple[str, str]:
            return context.part("best", slot), context.part("column", slot)

        worst, precedes = context.literal(self._worst(context.fold)), partial(self._precedes, context)
        empty = context.code.repeat(
            self.monoid.count, lambda slot: "{} = {worst};\n{} = -1;".format(*kept(slot), worst=worst), False
        )
        merge = render("sinks/top_k", "merge", count=self.monoid.count, kept=kept, offered=offered, precedes=precedes)
        return f"{empty}\n{context.over_parts(merge.strip())}"
