"""Sums of exponentials, kept as `exp(shift) * total` so that they neither overflow nor vanish.

The shift follows the running maximum lazily: it moves only when a value passes it by more than `SLACK`. That is a
rare branch, and leaves one exponential for each pair. It is -inf before the first column and finite after it.
A GPU adds up a block of columns first, and moves the shift if that sum passes `LARGEST_BLOCK_SUM`.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from portalazy._compiler.codegen.builder import Index
from portalazy._compiler.codegen.column_blocks import ColumnBlock
from portalazy._compiler.codegen.sinks.context import Context, FoldContext, MergeContext
from portalazy._compiler.codegen.sinks.emitter import MonoidEmitter
from portalazy._compiler.codegen.sinks.sum import close_sum, start_sum, sum_over_parts
from portalazy._compiler.codegen.tree.arrays import Reader
from portalazy._compiler.codegen.tree.expr import Expr, Operand, c, joined
from portalazy._compiler.codegen.tree.statements import Code, assign, block, constants, if_, rarely, variables
from portalazy._compiler.codegen.values import run
from portalazy._compiler.ir.monoids import Field, ShiftedSum, exponential_term, largest_float
from portalazy._compiler.ir.program import Fold

SLACK = 1.0
LARGEST_BLOCK_SUM = 16.0


def exp(context: Context, argument: Operand, exp2: str = "exp2") -> Expr:
    return context.function(exp2)(c("({}) * {}", argument, context.literal(math.log2(math.e))))


def _add_product(context: FoldContext, total: Operand, term: Operand, weight: Operand) -> Code:
    """Add `term * weight` to a total for the kept rows only. An absent pair's term is 0, but its weight may be NaN."""
    return assign(total, context.if_kept(context.function("fma")(term, weight, total), total))


def _counted(context: FoldContext, value: Operand, weight: Operand) -> Expr:
    """The value, or -inf if its weight is 0.

    Such a pair must not set the shift, since every other term could then underflow to 0.
    """
    return c("{1} == {2} ? {0} - {3} : {0}", value, weight, context.literal(0), context.literal(math.inf))


def _keep_finite(context: FoldContext, name: str) -> Code:
    largest = context.literal(largest_float(context.fold.dtype))
    return assign(name, c("{0} > {1} ? {1} : {0} < -{1} ? -{1} : {0}", name, largest))


def _sums(fold: Fold) -> tuple[Field, ...]:
    """The fields of the state that follow the shift."""
    return fold.state[1:]


class _Addend(NamedTuple):
    """An entry of the state that takes each column's exponential, times a weight if it has one."""

    field: str
    entry: int
    weight: str = ""


class _BlockSum:
    """One channel's sums over a block of columns in float32, at one multiply-add and one `exp2` for each pair.

    A term is `exp2(fma(value, rate, -offset)) * correction`, where `offset` is `shift * rate`, rounded. The product
    inside the `fma` is exact, so that rounding scales all terms alike, and `correction` undoes it. If it is too large
    to undo, or there is no shift yet, the offset is NaN, which sends each block the exact way.
    """

    def __init__(
        self, context: FoldContext, columns: ColumnBlock, channel: int, value: Operand, addends: list[_Addend]
    ) -> None:
        self._context, self._columns, self._value, self._addends = context, columns, value, addends
        self._shift = context.at("shift", channel)
        self._fma, self._exp2 = context.function("fma"), context.function("exp2")
        fresh = context.code.fresh
        self._rate, self._offset, self._correction = (fresh(stem, True) for stem in ("rate", "offset", "correction"))
        # The block's sum for each weight. That of the bare exponentials shows whether the shift still serves.
        weights = dict.fromkeys(("", *(addend.weight for addend in addends)))
        self._parts = {weight: fresh("part", True) for weight in weights}

    def opening(self) -> Code:
        names = self._rate, self._offset, self._correction
        return self._context.code.unrolled(variables("float", *((name, None) for name in names)), self._rebase())

    def lift(self) -> Code:
        code = self._context.code
        term = self._exp2(self._fma(self._value, self._rate, f"-{self._offset}"))
        # Written so that NaN passes.
        overflows = c("!({} <= {})", self._parts[""], self._context.literal(LARGEST_BLOCK_SUM))
        move = rarely(overflows, self._move_shift()) if code.plan.unroll > 1 else self._move_shift()
        return (
            # Adding to -0 is free, and adding to 0 is not.
            code.unrolled(variables("float", *((part, "-0.0f") for part in self._parts.values()))),
            code.unrolled(self._columns.over_columns(lambda: self._add(term, self._parts.items()))),
            rarely(joined(" | ", code.copies(overflows)), code.unrolled(move)),
            [
                code.unrolled(assign(total, self._fma(self._parts[weight], self._correction, total)))
                for weight, total in self._tile_sums()
            ],
        )

    def _tile_sums(self) -> list[tuple[str, Expr]]:
        return [(weight, self._context.at(f"{field}_tile", entry)) for field, entry, weight in self._addends]

    def _add(self, term: Operand, totals: Iterable[tuple[str, Operand]]) -> Code:
        """Add `term` to each total, times the weight that comes with it."""
        additions = [
            (total, self._fma("term", weight, total) if weight else c("{} + term", total)) for weight, total in totals
        ]
        return constants("float", term=term), [assign(old, self._context.if_kept(new, old)) for old, new in additions]

    def _rebase(self) -> Code:
        """The code that converts a new shift to base 2, as an offset and a correction for its rounding.

        A shift beyond 2^32 is left unconverted. Any other float32 differs from it by 256 or more, so each term is 0, 1
        or infinite in either base.
        """
        fabs, shift, rate = self._context.function("fabs"), self._shift, self._rate
        return block(
            assign(rate, c("{} < 4294967296.0f ? {} : 1.0f", fabs(shift), self._context.literal(math.log2(math.e)))),
            constants("float", product=c("{} * {}", shift, rate), lost=self._fma(shift, rate, "-product")),
            assign(self._offset, c("{} <= 1.0f ? product : NAN", fabs("lost"))),
            assign(self._correction, c("{} <= 1.0f ? {} : 0.0f", fabs("lost"), self._exp2("-lost"))),
        )

    def _move_shift(self) -> Code:
        """Move the shift to the block's maximum, and add the block again without the shortcut."""
        context, value = self._context, self._value

        def maximum() -> Code:
            return assign("moved", c("{} ? {} : moved", context.and_kept(c("{} > moved", value)), value))

        rescales = [
            (
                assign(context.at(field, entry), "scale", "*="),
                assign(context.at(f"{field}_tile", entry), "scale", "*="),
                assign(self._parts[weight], "0.0f"),
            )
            for field, entry, weight in self._addends
        ]
        return (
            variables("float", moved=self._shift),
            self._columns.over_columns(maximum),
            _keep_finite(context, "moved"),
            constants("float", scale=exp(context, c("{} - moved", self._shift))),
            rescales,
            self._columns.over_columns(lambda: self._add(exp(context, c("{} - moved", value)), self._tile_sums())),
            assign(self._shift, "moved"),
            self._rebase(),
        )


class _ShiftedSumEmitter(MonoidEmitter[ShiftedSum]):
    _exp2_of_a_term = "exp2"

    def identity(self, context: FoldContext) -> Code:
        fold = context.fold
        shift = context.declare("shift", fold.dtype, fold.channels, -math.inf)
        return shift, [start_sum(context, field.name, field.slots * fold.channels) for field in _sums(fold)]

    def _term(self, context: FoldContext, value: Operand, channel: Index, pending: Reader | None = None) -> str:
        """Emit the test of the shift, and give the name of `exp(value - shift)`.

        `pending` holds the terms of the tile's earlier columns, where those are still to be used.
        """
        code, kind, shift = context.code, context.type, context.at("shift", channel)
        gap, absent = code.fresh("gap", varying=True), context.literal(-math.inf)
        context.emit(channel, variables(kind, (gap, context.if_kept(c("{} - {}", value, shift), absent))))

        def rescale(field: Field) -> Code:
            names = field.name, f"{field.name}_tile"
            return code.repeat(
                field.slots,
                lambda slot: [assign(context.at(name, context.index(slot, channel)), "scale", "*=") for name in names],
            )

        rescales = [rescale(field) for field in _sums(context.fold)]
        if pending:
            rescales[-1] = context.matmul.rescaled(pending, rescales[-1])
        move = (
            variables(kind, moved=c("{0} > {1} ? {0} : {1}", value, shift)),
            _keep_finite(context, "moved"),
            constants(kind, scale=context.if_kept(exp(context, c("{} - moved", shift)), context.literal(1))),
            rescales,
            assign(shift, context.if_kept("moved", shift)),
            assign(gap, context.if_kept(c("{} - moved", value), absent)),
        )
        # Written so that NaN passes: -inf minus the identity is NaN.
        passes_shift = c("!({} <= {})", gap, context.literal(SLACK))
        own_move: Code = block(move) if code.plan.unroll > 1 else move
        if pending and code.plan.unroll > 1 and code.plan.lanes > 1:  # Wide sums take long to rescale.
            own_move = if_(context.in_any_lane(context.condition(passes_shift)), move)
        context.emit(channel, rarely(context.in_any_row(passes_shift), code.unrolled(own_move)))
        term = code.fresh("term", varying=True)
        context.emit(channel, constants(kind, (term, exp(context, gap, self._exp2_of_a_term))))
        return term

    @abstractmethod
    def _addends(self, context: FoldContext, block: ColumnBlock, channel: int) -> tuple[Operand, list[_Addend]]:
        """A channel's exponent at a column of the block, and the sums that take its exponential."""

    def lift_block(self, context: FoldContext, block: ColumnBlock) -> tuple[Code, Code]:
        channels = range(context.fold.channels)
        sums = [_BlockSum(context, block, channel, *self._addends(context, block, channel)) for channel in channels]
        return [each.opening() for each in sums], [each.lift() for each in sums]

    def close_tile(self, context: FoldContext) -> Code:
        return [close_sum(context, field.name) for field in _sums(context.fold)]

    def combine(self, context: MergeContext) -> Code:
        shift = context.part("shift")
        scale = c("({} == top ? {} : {})", shift, context.literal(1), exp(context, c("{} - top", shift)))

        def combined(field: Field) -> Code:
            def entry(slot: Operand, in_vector: bool) -> Code:
                term = c("{} * {}", context.loaded(context.part(field.name, slot), in_vector), scale)
                return sum_over_parts(context, context.result(field.name, slot), term, in_vector)

            return context.over_slots(field.slots, entry)

        return (
            variables(context.type, top=context.literal(-math.inf)),
            context.over_parts(assign("top", c("{0} > top ? {0} : top", shift))),
            assign(context.result("shift"), "top"),
            [combined(field) for field in _sums(context.fold)],
        )


class LogSumExpEmitter(_ShiftedSumEmitter):
    def lift(self, context: FoldContext) -> None:
        for channel in context.over(context.fold.channels):
            value, *weights = (context.element(node, channel) for node in context.fold.values)
            total = context.at("total_tile", channel)
            if not weights:
                context.emit(channel, assign(total, self._term(context, value, channel), "+="))
                continue
            counted = context.code.fresh("counted", varying=True)
            context.emit(channel, constants(context.type, (counted, _counted(context, value, weights[0]))))
            term = self._term(context, counted, channel)
            context.emit(channel, _add_product(context, total, term, weights[0]))

    def _addends(self, context: FoldContext, block: ColumnBlock, channel: int) -> tuple[Operand, list[_Addend]]:
        value, *weights = (entries[channel % len(entries)] for entries in block.values)
        exponent = c("({})", _counted(context, value, *weights)) if weights else value
        return exponent, [_Addend("total", channel, *weights)]

    def finish(self, context: MergeContext) -> Code:
        return assign(context.result("logsumexp"), c("top + {}", context.function("log")(context.result("total"))))


class SoftmaxAverageEmitter(_ShiftedSumEmitter):
    def lift(self, context: FoldContext) -> None:
        (value, weight), matmul = context.fold.values, context.matmul
        for product in filter(matmul.takes_wide_sum, self.monoid.terms(context.fold.values)):
            pending = matmul.per_column_array(context.fold.dtype)
            term = self._term(context, context.element(value, 0), 0, pending)
            context.emit(0, assign(context.at("total_tile", 0), term, "+="), assign(pending("t"), term))
            run(matmul.add_wide_sum(context.state["average_tile"], product, {exponential_term(value.dtype): pending}))
            return
        for channel in context.over(value.width):
            term = self._term(context, context.element(value, channel), channel)
            context.emit(channel, assign(context.at("total_tile", channel), term, "+="))
            for entry in context.over(weight.width) if value.width == 1 else [channel]:
                average = context.at("average_tile", entry)
                context.emit(entry, _add_product(context, average, term, context.element(weight, entry)))

    def _addends(self, context: FoldContext, block: ColumnBlock, channel: int) -> tuple[Operand, list[_Addend]]:
        values, weights = block.values
        entries = range(len(weights)) if len(values) == 1 else [channel]
        return values[channel], [_Addend("total", channel), *(_Addend("average", k, weights[k]) for k in entries)]

    def finish(self, context: MergeContext) -> Code:
        def divide(slot: Operand, in_vector: bool) -> Code:
            average = context.result("average", slot)
            quotient = c("{} / {}", context.loaded(average, in_vector), context.result("total"))
            return context.store(average, quotient, in_vector)

        divisions = context.over_slots(context.fold.results[0].slots, divide)
        return if_(c("top != {}", context.literal(-math.inf)), divisions)


class ScaledSoftmaxAverageEmitter(SoftmaxAverageEmitter):
    _exp2_of_a_term = "scaled_exp2"
