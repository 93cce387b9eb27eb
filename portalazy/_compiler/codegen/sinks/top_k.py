"""The best few values of each row, with their columns: min, max and Kmin.

Nearly every column loses to the worst value kept, so the loop holds one comparison and a rare branch; on a GPU, one
branch for a block of columns. A short list takes each candidate by insertion. A long one has as many places again in
which candidates wait, and sorts them in together.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from portalazy._compiler.codegen.builder import Index
from portalazy._compiler.codegen.column_blocks import ColumnBlock
from portalazy._compiler.codegen.sinks import bitonic
from portalazy._compiler.codegen.sinks.context import Context, FoldContext, MergeContext
from portalazy._compiler.codegen.sinks.emitter import MonoidEmitter
from portalazy._compiler.codegen.tree.expr import Expr, Operand, c
from portalazy._compiler.codegen.tree.statements import (
    Code,
    Unroll,
    assign,
    constants,
    evaluate,
    for_,
    if_,
    rarely,
    variables,
    while_,
)
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.monoids import Field, TopK
from portalazy._compiler.ir.program import Fold


class _Entry(NamedTuple):
    value: Operand
    column: Operand


def _entry(context: FoldContext, channel: Operand, rank: Operand) -> _Entry:
    """The entry of the state that has this rank in a channel. Rank 0 is the best."""
    index = context.index(rank, channel)
    return _Entry(context.at("best", index), context.at("column", index))


class TopKEmitter(MonoidEmitter[TopK]):
    def _worst(self, fold: Fold) -> float:
        if fold.dtype.is_float:
            return -math.inf if self.monoid.largest else math.inf
        return -(2**63) if self.monoid.largest else 2**63 - 1

    def _empty(self, fold: Fold) -> float:
        """The value of an empty entry. NaN fails every comparison, so `_may_enter` lets anything replace it."""
        return math.nan if fold.dtype.is_float else self._worst(fold)

    def _buffer(self, context: FoldContext) -> int:
        """How many candidates wait before they are sorted in, or 0 if each is inserted as it comes.

        An insertion takes a step per rank whenever any lane has a candidate, and in a long list one nearly always has.
        """
        count = self.monoid.count
        return 1 << (count - 1).bit_length() if count > context.code.plan.unroll_width else 0

    def identity(self, context: FoldContext) -> Code:
        buffer, channels = self._buffer(context), context.fold.channels
        length = (2 * buffer or self.monoid.count) * channels
        return (
            context.declare("best", context.fold.dtype, length, self._empty(context.fold)),
            context.declare("column", DType.INT32, length, -1),
            context.declare("filled", DType.INT32, channels, 0) if buffer else None,
        )

    def lift(self, context: FoldContext) -> None:
        code, fold = context.code, context.fold
        for channel in context.over(fold.channels):
            value = context.element(fold.values[0], channel)
            if fold.counts_columns:
                column = code.splat("(int)(j - first_column)", DType.INT32)
            else:
                column = code.convert(context.element(fold.values[1], 0), DType.INT64, DType.INT32, varying=True)
            entering = self._may_enter(context, value, channel)
            if buffer := self._buffer(context):
                is_full = context.in_any_lane(c("({} == {})", context.at("filled", channel), buffer))
                append = self._append(context, _Entry(value, column), entering, channel)
                take: Code = append, rarely(is_full, self._sort_in(context, channel))
            else:
                take = self._insert(context, _Entry(value, column), channel)
            context.emit(channel, rarely(context.in_any_lane(entering), take))

    def _may_enter(self, context: FoldContext, value: Operand, channel: Index) -> Operand:
        """The quick test of a value against the worst that is kept. NaN passes it."""
        loses_ties = context.fold.dtype.is_float and context.fold.counts_columns
        worse = ("<" if self.monoid.largest else ">") + "=" * loses_ties
        last = _entry(context, channel, self.monoid.count - 1).value
        return context.and_kept(context.condition(c("!({} {} {})", value, worse, last)))

    def lift_block(self, context: FoldContext, block: ColumnBlock) -> tuple[Code, Code]:
        code, counts_columns = context.code, context.fold.counts_columns
        column = "((int)(tile_start - first_column) + block + e)" if counts_columns else f"((int){block.values[-1][0]})"

        def take(channel: int) -> Code:
            value, is_hit = block.values[0][channel], code.fresh("is_hit", varying=True)

            def offer() -> Code:
                insert = self._insert(context, _Entry(value, column), channel)
                return rarely(self._may_enter(context, value, channel), insert)

            test = block.over_columns(lambda: assign(is_hit, self._may_enter(context, value, channel), "|="))
            return code.unrolled(variables("int", (is_hit, 0)), test, rarely(is_hit, block.over_columns(offer)))

        return None, [take(channel) for channel in range(context.fold.channels)]

    def _precedes(self, context: Context, entry: _Entry, other: _Entry) -> Expr:
        """Whether `entry` ranks before `other`, in the whole order with NaN, ties and empty entries."""
        better = c("{} > {}" if self.monoid.largest else "{} < {}", entry.value, other.value)
        is_tie = c("{} == {}", entry.value, other.value)
        if context.fold.dtype.is_float:
            nan, number = (entry.value, other.value) if self.monoid.nan_wins else (other.value, entry.value)
            better = c("({0}) | (({1} != {1}) & ({2} == {2}))", better, nan, number)
            is_tie = c("({0}) | (({1} != {1}) & ({2} != {2}))", is_tie, entry.value, other.value)
        return c(
            "({0} >= 0) & (({1} < 0) | {better} | ({is_tie} & ({0} < {1})))",
            entry.column,
            other.column,
            better=context.condition(better),
            is_tie=context.condition(is_tie),
        )

    def _precedes_with_nan_last(self, context: Context, entry: _Entry, other: _Entry) -> Expr:
        """As `_precedes`, in half the comparisons, for a state whose empty entries are NaN at the column -1."""
        a, b = entry.value, other.value
        return c(
            "{better} | ({is_tie} & {earlier}) | ({other_is_nan} & ({is_number} | {earlier}))",
            better=context.condition(c("{} > {}" if self.monoid.largest else "{} < {}", a, b)),
            is_tie=context.condition(c("{} == {}", a, b)),
            other_is_nan=context.condition(c("{0} != {0}", b)),
            is_number=context.condition(c("{0} == {0}", a)),
            # As unsigned numbers, so that -1 comes last.
            earlier=c("(({} ^ (-2147483647 - 1)) < ({} ^ (-2147483647 - 1)))", entry.column, other.column),
        )

    def _append(self, context: FoldContext, candidate: _Entry, entering: Operand, channel: Index) -> Code:
        """Put the candidate in the buffer of each lane in which it is `entering`."""
        lanes, filled = context.code.plan.lanes, context.at("filled", channel)
        best, column = (context.state[name].lane(context.index("rank", channel), "l") for name in ("best", "column"))
        lane_type = context.fold.dtype.c_name()
        return (
            variables(f"union {{ {context.type} all; {lane_type} lane[{lanes}]; }}", offered=None),
            variables(f"union {{ {context.mask_type} all; int lane[{lanes}]; }}", named=None, enters=None, ranks=None),
            assign("offered.all", candidate.value),
            assign("named.all", candidate.column),
            assign("enters.all", entering),
            assign("ranks.all", c("{} + {}", filled, self._buffer(context))),
            assign(filled, "enters.all & 1", "+="),
            variables("int", (f"waiting[{lanes + 1}]", None), count=0),
            for_(
                "l",
                0,
                lanes,
                assign("waiting[count]", "l"),
                assign("count", "enters.lane[l] & 1", "+="),
                unroll=Unroll.FULL,
            ),
            for_(
                "k",
                0,
                "count",
                constants("int", l="waiting[k]", rank="ranks.lane[l]"),
                assign(best, "offered.lane[l]"),
                assign(column, "named.lane[l]"),
            ),
        )

    def _sort_in(self, context: FoldContext, channel: Operand) -> Code:
        """Empty the buffer by a bitonic network, in all lanes at once.

        It sorts the candidates worst first, and merges them into the best.
        """
        size, entry = self._buffer(context), partial(_entry, context, channel)
        a, b, swaps = entry("a"), entry("b"), context.mask("swaps")
        is_cpu = context.code.plan.lanes > 1
        has_nan_last = context.fold.dtype.is_float and not self.monoid.nan_wins
        precedes = self._precedes_with_nan_last if is_cpu and has_nan_last else self._precedes
        is_out_of_order = precedes(context, _Entry("second", "second_name"), _Entry("first", "first_name"))
        exchange = (
            constants("int", low="pair + (pair & -gap)", is_rising=f"run > {size} || (low & run)"),
            constants("int", start=f"run > {size} ? low : low + {size}"),
            constants("int", a="is_rising ? start : start + gap", b="is_rising ? start + gap : start"),
            constants(context.type, first=a.value, second=b.value),
            constants(context.mask_type, first_name=a.column, second_name=b.column),
            constants(context.mask_type, swaps=is_out_of_order),
            assign(a.value, c("{} ? second : first", swaps)),
            assign(b.value, c("{} ? first : second", swaps)),
            assign(a.column, "swaps ? second_name : first_name"),
            assign(b.column, "swaps ? first_name : second_name"),
        )
        if is_cpu and size > bitonic.BLOCK:
            is_used = context.in_any_lane(c("({} > base)", context.at("filled", channel)))
            network = bitonic.depth_first(size, exchange, is_used)
        else:
            network = bitonic.pass_by_pass(size, exchange)
        clear = (
            assign(entry("rank").value, context.literal(self._empty(context.fold))),
            assign(entry("rank").column, -1),
        )
        return (
            network,
            for_("rank", size, 2 * size, clear, unroll=1),
            assign(context.at("filled", channel), 0),
        )

    def close_rows(self, context: FoldContext) -> Code:
        if not self._buffer(context):
            return None
        return context.code.repeat(context.fold.channels, partial(self._sort_in, context), False)

    def _insert(self, context: FoldContext, candidate: _Entry, channel: Index) -> Code:
        fold, monoid, value, entry = context.fold, self.monoid, candidate.value, partial(_entry, context, channel)
        # Where NaN comes last, a number beats all that is not as good, empty entries too. A scalar can branch on that.
        is_scalar = context.code.plan.lanes == 1
        sets_nan_apart = is_scalar and fold.dtype.is_float and fold.counts_columns and not monoid.nan_wins

        def beats(rank: int) -> Operand:
            kept = entry(rank)
            if not fold.counts_columns:
                return context.and_kept(self._precedes(context, candidate, kept))
            # A later column loses every tie, which makes the test shorter.
            better = c("{} > {}" if monoid.largest else "{} < {}", value, kept.value)
            if fold.dtype.is_float:
                not_worse = c("!({} <= {})" if monoid.largest else "!({} >= {})", value, kept.value)
                if sets_nan_apart:
                    return not_worse
                better = c("{0} & ({1} == {1})", not_worse, kept.value if monoid.nan_wins else value)
            return context.and_kept(c("{} | ({} < 0)", context.condition(better), kept.column))

        def number_beats(rank: int) -> Operand:
            """The same for a named candidate that is not NaN, where NaN comes last. An empty entry is NaN."""
            kept = entry(rank)
            not_worse = context.condition(c("!({} < {})" if monoid.largest else "!({} > {})", value, kept.value))
            differs = context.condition(c("{} != {}", value, kept.value))
            return context.and_kept(c("{} & ({} | ({} < {}))", not_worse, differs, candidate.column, kept.column))

        insert = self._shift_down(context, candidate, channel, beats)
        if sets_nan_apart:
            return rarely(
                c("{0} != {0}", value), self._append_nan(context, candidate.column, channel), otherwise=insert
            )
        # In a tree most of the columns that a row meets are inserted, so a second, shorter form pays.
        if context.code.plan.walk == "tree" and fold.dtype.is_float and not monoid.nan_wins:
            has_nan = context.in_any_lane(context.and_kept(context.condition(c("{0} != {0}", value))))
            return rarely(has_nan, insert, otherwise=self._shift_down(context, candidate, channel, number_beats))
        return insert

    def _shift_down(
        self, context: FoldContext, candidate: _Entry, channel: Index, beats: Callable[[int], Operand]
    ) -> Code:
        """Without branching, each lane shifts the entries that the candidate `beats` down, and takes it in the gap."""
        entry = partial(_entry, context, channel)

        def settle(rank: int) -> Code:
            """The entry takes the one above it if that `shifts`, or else the candidate if that `enters` here."""
            masks: list[Callable[[Operand], Operand]] = [context.mask, lambda condition: condition]
            statements = []
            for field, mask in enumerate(masks):
                new = c("{} ? {} : {}", mask("enters"), candidate[field], entry(rank)[field])
                new = c("{} ? {} : {}", mask("shifts"), entry(rank - 1)[field], new) if rank else new
                statements.append(assign(entry(rank)[field], new))
            return statements

        last = self.monoid.count - 1
        return (
            variables(context.mask_type, ("enters", beats(last)), *[("shifts", None)] * (last > 0)),
            [(assign("shifts", beats(n - 1)), settle(n), assign("enters", "shifts")) for n in range(last, 0, -1)],
            settle(0),
        )

    def _append_nan(self, context: FoldContext, column: Operand, channel: Index) -> Code:
        """Record a NaN's column in the first empty entry. That entry's value is NaN already."""
        steps = []
        for rank in reversed(range(self.monoid.count)):
            own = _entry(context, channel, rank).column
            is_first_empty = c("({} < 0)", own)
            if rank:
                is_first_empty = c("{} & ({} >= 0)", is_first_empty, _entry(context, channel, rank - 1).column)
            steps.append(assign(own, c("{} ? {} : {}", is_first_empty, column, own)))
        return steps

    def stored(self, context: FoldContext, field: Field, index: Operand) -> Operand:
        column = context.at("column", index)
        if field.name == "best":
            worst = context.literal(self._worst(context.fold))
            return c("{} ? {} : {}", context.mask(c("{} < 0", column)), worst, context.at("best", index))
        wide = context.code.convert(column, DType.INT32, DType.INT64, varying=True)
        return c("{0} < 0 ? {0} : {0} + first_column", wide) if context.fold.counts_columns else wide

    def combine(self, context: MergeContext) -> Code:
        """Merge each part into the results, in place: count what stays of each list, and then fill from the end."""

        def kept(rank: Operand) -> _Entry:
            return _Entry(context.result("best", rank), context.result("column", rank))

        def offered(rank: Operand) -> _Entry:
            return _Entry(context.part("best", rank), context.part("column", rank))

        count, empty = self.monoid.count, _Entry(context.literal(self._worst(context.fold)), -1)
        old, new = kept("own - 1"), offered("theirs - 1")
        is_theirs = self._precedes(context, offered("theirs"), kept("own"))
        return context.code.repeat(count, lambda rank: map(assign, kept(rank), empty), False), context.over_parts(
            variables("int", own=0, theirs=0),
            while_(f"own + theirs < {count}", if_(is_theirs, evaluate("theirs++"), otherwise=evaluate("own++"))),
            while_(
                "theirs > 0",
                constants("int", stays=c("own > 0 && ({})", self._precedes(context, new, old))),
                map(assign, kept("own + theirs - 1"), map(partial(c, "stays ? {} : {}"), old, new)),
                assign("own", "stays", "-="),
                assign("theirs", "!stays", "-="),
            ),
        )
