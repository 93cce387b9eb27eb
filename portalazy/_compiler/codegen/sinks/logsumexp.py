"""Sums of exponentials, kept as `exp(shift) * total` so that they neither overflow nor vanish.

The shift follows the running maximum lazily: it moves only when a value passes it by more than `SLACK`. That is a
rare branch, and leaves one exponential for each pair. It is -inf before the first column and finite after it.
A GPU adds up a block of columns first, and moves the shift if that sum passes `LARGEST_BLOCK_SUM`.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from portalazy._compiler.codegen.sinks.emitter import MonoidEmitter
from portalazy._compiler.codegen.sinks.sum import close_sum, start_sum, sum_over_parts
from portalazy._compiler.ir.monoids import Field, ShiftedSum, exponential_term, largest_float
from portalazy.templates import render

if TYPE_CHECKING:
    from portalazy._compiler.codegen.builder import Index, Reader
    from portalazy._compiler.codegen.column_blocks import ColumnBlock
    from portalazy._compiler.codegen.sinks.context import FoldContext, MergeContext
    from portalazy._compiler.ir.program import Fold

SLACK = 1.0
LARGEST_BLOCK_SUM = 16.0


def _exp(context: FoldContext | MergeContext, argument: str, exp2: str = "exp2") -> str:
    return f"{context.function(exp2)}(({argument}) * {context.literal(math.log2(math.e))})"


def _add_product(context: FoldContext, total: str, term: str, weight: str) -> str:
    """An absent pair's term is 0, but its weight may be NaN."""
    added = f"{context.function('fma')}({term}, {weight}, {total})"
    return f"{total} = {context.if_kept(added, total)};"


def _counted(context: FoldContext, value: str, weight: str) -> str:
    """A pair of weight 0 must not set the shift, or the pairs that count could all round to nothing."""
    return f"{weight} == {context.literal(0)} ? {value} - {context.literal(math.inf)} : {value}"


class _Addend(NamedTuple):
    """An entry of the state that takes each column's exponential, times a weight if it has one."""

    field: str
    entry: int
    weight: str = ""


class _ShiftedSumEmitter(MonoidEmitter[ShiftedSum]):
    _exp2_of_a_term = "exp2"

    def _sums(self, fold: Fold) -> tuple[Field, ...]:
        return fold.state[1:]

    def identity(self, context: FoldContext) -> str:
        channels = context.fold.channels
        sums = (start_sum(context, field.name, field.slots * channels) for field in self._sums(context.fold))
        return "\n".join((context.declare("shift", context.fold.dtype, channels, -math.inf), *sums))

    def _term(self, context: FoldContext, value: str, channel: Index, pending: Reader | None = None) -> str:
        """Emit the test of the shift, and give the name of `exp(value - shift)`.

        `pending` holds the terms of the tile's earlier columns, where those are still to be used.
        """
        code, kind, shift = context.code, context.type, context.at("shift", channel)
        largest, slack = context.literal(largest_float(context.fold.dtype)), context.literal(SLACK)
        gap = code.fresh("gap", varying=True)
        absent = context.literal(-math.inf)
        context.emit(f"{kind} {gap} = {context.if_kept(f'{value} - {shift}', absent)};", channel)

        def rescale(field: Field) -> str:
            def entry(slot: str) -> str:
                index = context.index(slot, channel)
                return f"{context.at(field.name, index)} *= scale;\n{context.at(field.name + '_tile', index)} *= scale;"

            return code.repeat(field.slots, entry)

        rescales = list(map(rescale, self._sums(context.fold)))
        if pending:
            rescales[-1] = context.rescaled(pending, rescales[-1])
        move = [
            f"{kind} moved = {value} > {shift} ? {value} : {shift};",
            f"moved = moved > {largest} ? {largest} : moved < -{largest} ? -{largest} : moved;",
            f"const {kind} scale = {context.if_kept(_exp(context, f'{shift} - moved'), context.literal(1))};",
            *rescales,
            f"{shift} = {context.if_kept('moved', shift)};",
            f"{gap} = {context.if_kept(f'{value} - moved', absent)};",
        ]
        # Written so that NaN passes: -inf minus the identity is NaN.
        context.emit(
            code.rarely(context.any(f"!({gap} <= {slack})", across_unroll=True), "\n".join(move), True), channel
        )
        term = code.fresh("term", varying=True)
        context.emit(f"const {kind} {term} = {_exp(context, gap, self._exp2_of_a_term)};", channel)
        return term

    @abstractmethod
    def _addends(self, context: FoldContext, block: ColumnBlock, channel: int) -> tuple[str, list[_Addend]]:
        """A channel's exponent at a column of the block, and the sums that take its exponential."""

    def lift_block(self, context: FoldContext, block: ColumnBlock) -> tuple[str, str]:
        openings, lifts = [], []
        for channel in range(context.fold.channels):
            value, addends = self._addends(context, block, channel)
            names = {stem: context.code.fresh(stem, varying=True) for stem in ("rate", "offset", "correction")}
            names |= {"shift": context.at("shift", channel), "log2e": context.literal(math.log2(math.e))}
            # The first is the sum of the bare exponentials, which shows whether the shift still serves.
            parts = {addend.weight: "" for addend in (_Addend("", 0), *addends)}
            parts = {weight: context.code.fresh("part", varying=True) for weight in parts}
            sums = [
                (context.at(each, index), context.at(f"{each}_tile", index), parts[by]) for each, index, by in addends
            ]
            given = {"value": value, "parts": parts, "sums": sums, "limit": context.literal(LARGEST_BLOCK_SUM)}
            openings.append(context.code.unrolled(render("sinks/logsumexp", "opening", ctx=context, **names).strip()))
            lifts.append(render("sinks/logsumexp", "lift", ctx=context, block=block, **names, **given).strip())
        return "\n".join(openings), "\n".join(lifts)

    def close_tile(self, context: FoldContext) -> str:
        return "\n".join(close_sum(context, field.name) for field in self._sums(context.fold))

    def combine(self, context: MergeContext) -> str:
        shift = context.part("shift")
        scale = f"({shift} == top ? {context.literal(1)} : {_exp(context, f'{shift} - top')})"

        def joined(field: Field) -> str:
            return context.code.repeat(
                field.slots,
                lambda slot: sum_over_parts(
                    context, context.result(field.name, slot), f"{context.part(field.name, slot)} * {scale}"
                ),
                unroll=False,
            )

        top = f"{context.type} top = {context.literal(-math.inf)};\n"
        top += context.over_parts(f"top = {shift} > top ? {shift} : top;")
        return "\n".join((top, f"{context.result('shift')} = top;", *map(joined, self._sums(context.fold))))


class LogSumExpEmitter(_ShiftedSumEmitter):
    def lift(self, context: FoldContext) -> None:
        for channel in context.over(context.fold.channels):
            value, *weights = (context.element(node, channel) for node in context.fold.values)
            total = context.at("total_tile", channel)
            if not weights:
                context.emit(f"{total} += {self._term(context, value, channel)};", channel)
                continue
            counted = context.code.fresh("counted", varying=True)
            context.emit(f"const {context.type} {counted} = {_counted(context, value, weights[0])};", channel)
            term = self._term(context, counted, channel)
            context.emit(_add_product(context, total, term, weights[0]), channel)

    def _addends(self, context: FoldContext, block: ColumnBlock, channel: int) -> tuple[str, list[_Addend]]:
        value, *weights = (entries[channel % len(entries)] for entries in block.values)
        return f"({_counted(context, value, *weights)})" if weights else value, [_Addend("total", channel, *weights)]

    def finish(self, context: MergeContext) -> str:
        return f"{context.result('logsumexp')} = top + {context.function('log')}({context.result('total')});"


class SoftmaxAverageEmitter(_ShiftedSumEmitter):
    def lift(self, context: FoldContext) -> None:
        value, weight = context.fold.values
        for product in filter(context.is_deferred, self.monoid.terms(context.fold.values)):
            pending = context.for_each_column()
            term = self._term(context, context.element(value, 0), 0, pending)
            context.emit(f"{context.at('total_tile', 0)} += {term};\n{pending('t')} = {term};", 0)
            context.add_later("average_tile", product, {exponential_term(context.fold.dtype): pending})
            return
        for channel in context.over(value.width):
            term = self._term(context, context.element(value, channel), channel)
            context.emit(f"{context.at('total_tile', channel)} += {term};", channel)
            for entry in context.over(weight.width) if value.width == 1 else [channel]:
                context.emit(
                    _add_product(context, context.at("average_tile", entry), term, context.element(weight, entry)),
                    entry,
                )

    def _addends(self, context: FoldContext, block: ColumnBlock, channel: int) -> tuple[str, list[_Addend]]:
        values, weights = block.values
        entries = range(len(weights)) if len(values) == 1 else [channel]
        return values[channel], [_Addend("total", channel), *(_Addend("average", k, weights[k]) for k in entries)]

    def finish(self, context: MergeContext) -> str:
        divide = context.code.repeat(
            context.fold.results[0].slots,
            lambda slot: f"{context.result('average', slot)} /= {context.result('total')};",
            False,
        )
        return context.code.block(f"if (top != {context.literal(-math.inf)})", divide)


class ScaledSoftmaxAverageEmitter(SoftmaxAverageEmitter):
    _exp2_of_a_term = "scaled_exp2"
