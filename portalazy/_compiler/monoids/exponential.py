"""Sums of exponentials, kept as `exp(shift) * total` so that they neither overflow nor vanish.

The shift follows the running maximum lazily: it moves only when a value passes it by more than `SLACK`. That is a
rare branch, and leaves one exponential for each pair. It is -inf before the first column and finite after it.
A GPU adds up a block of columns first, and moves the shift if that sum passes `LARGEST_BLOCK_SUM`.

The value is a `rounded` node, since gradients need it to the bit. The shift is a constant to differentiation,
which is sound because no result depends on its choice.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from portalazy._compiler.dtypes import DType
from portalazy._compiler.graph import PAIR, Node, make
from portalazy._compiler.monoids.base import Field, Monoid
from portalazy._compiler.monoids.summation import close_sum, start_sum, sum_over_parts
from portalazy._compiler.ops import add, apply, both, div, eq, exp, lt, mul, sub, where
from portalazy._compiler.vectors import reduce
from portalazy.templates import render

if TYPE_CHECKING:
    from portalazy._compiler.lowering.blocks import ColumnBlock
    from portalazy._compiler.lowering.code import Index, Reader
    from portalazy._compiler.lowering.sites import FoldSite, MergeSite
    from portalazy._compiler.program import Fold

SLACK = 1.0
LARGEST_BLOCK_SUM = 16.0
_LEAST_WIDE = 8


def _largest(fold: Fold) -> float:
    return float(np.finfo(fold.dtype.label).max)


def _exp(site: FoldSite | MergeSite, argument: str, exp2: str = "exp2") -> str:
    return f"{site.function(exp2)}(({argument}) * {site.literal(math.log2(math.e))})"


def _add_product(site: FoldSite, total: str, term: str, weight: str) -> str:
    """An absent pair's term is 0, but its weight may be NaN."""
    added = f"{site.function('fma')}({term}, {weight}, {total})"
    return f"{total} = {site.if_kept(added, total)};"


def _counted(site: FoldSite, value: str, weight: str) -> str:
    """A pair of weight 0 must not set the shift, or the pairs that count could all round to nothing."""
    return f"{weight} == {site.literal(0)} ? {value} - {site.literal(math.inf)} : {value}"


def _exponential(fold: Fold) -> Node:
    """Stands for `exp(value - shift)`, which only the monoid can compute."""
    return make("term", (), fold.dtype, 1, axes=PAIR)


def _shift_and_total(fold: Fold) -> tuple[Field, Field]:
    shift = Field("shift", fold.dtype, differentiable=False, needed_for_gradient=True)
    return shift, Field("total", fold.dtype, needed_for_gradient=True)


class _Addend(NamedTuple):
    """An entry of the state that takes each column's exponential, times a weight if it has one."""

    field: str
    entry: int
    weight: str = ""


class _ShiftedSums(Monoid):
    cost = 12
    exponentiates = True
    _exp2_of_a_term = "exp2"

    def _sums(self, fold: Fold) -> tuple[Field, ...]:
        return self.state(fold)[1:]

    def identity(self, site: FoldSite) -> str:
        channels = site.fold.channels
        sums = (start_sum(site, field.name, field.slots * channels) for field in self._sums(site.fold))
        return "\n".join((site.declare("shift", site.fold.dtype, channels, -math.inf), *sums))

    def _term(self, site: FoldSite, value: str, channel: Index, pending: Reader | None = None) -> str:
        """Emit the test of the shift, and give the name of `exp(value - shift)`.

        `pending` holds the terms of the tile's earlier columns, where those are still to be used.
        """
        code, kind, shift = site.code, site.type, site.at("shift", channel)
        largest, slack = site.literal(_largest(site.fold)), site.literal(SLACK)
        gap = code.fresh("gap", varying=True)
        absent = site.literal(-math.inf)
        site.emit(f"{kind} {gap} = {site.if_kept(f'{value} - {shift}', absent)};", channel)

        def rescale(field: Field) -> str:
            def entry(slot: str) -> str:
                index = site.index(slot, channel)
                return f"{site.at(field.name, index)} *= scale;\n{site.at(field.name + '_tile', index)} *= scale;"

            return code.repeat(field.slots, entry)

        rescales = list(map(rescale, self._sums(site.fold)))
        if pending:
            rescales[-1] = site.rescaled(pending, rescales[-1])
        move = [
            f"{kind} moved = {value} > {shift} ? {value} : {shift};",
            f"moved = moved > {largest} ? {largest} : moved < -{largest} ? -{largest} : moved;",
            f"const {kind} scale = {site.if_kept(_exp(site, f'{shift} - moved'), site.literal(1))};",
            *rescales,
            f"{shift} = {site.if_kept('moved', shift)};",
            f"{gap} = {site.if_kept(f'{value} - moved', absent)};",
        ]
        # Written so that NaN passes: -inf minus the identity is NaN.
        site.emit(code.rarely(site.any(f"!({gap} <= {slack})", across_unroll=True), "\n".join(move), True), channel)
        term = code.fresh("term", varying=True)
        site.emit(f"const {kind} {term} = {_exp(site, gap, self._exp2_of_a_term)};", channel)
        return term

    def takes_blocks(self, fold: Fold) -> bool:
        return fold.dtype == DType.FLOAT32  # Beside an exponential in float64, a test costs nothing.

    @abstractmethod
    def _addends(self, site: FoldSite, block: ColumnBlock, channel: int) -> tuple[str, list[_Addend]]:
        """A channel's exponent at a column of the block, and the sums that take its exponential."""

    def lift_block(self, site: FoldSite, block: ColumnBlock) -> tuple[str, str]:
        openings, lifts = [], []
        for channel in range(site.fold.channels):
            value, addends = self._addends(site, block, channel)
            names = {stem: site.code.fresh(stem, varying=True) for stem in ("rate", "offset", "correction")}
            names |= {"shift": site.at("shift", channel), "log2e": site.literal(math.log2(math.e))}
            # The first is the sum of the bare exponentials, which shows whether the shift still serves.
            parts = {addend.weight: "" for addend in (_Addend("", 0), *addends)}
            parts = {weight: site.code.fresh("part", varying=True) for weight in parts}
            sums = [(site.at(each, index), site.at(f"{each}_tile", index), parts[by]) for each, index, by in addends]
            given = {"value": value, "parts": parts, "sums": sums, "limit": site.literal(LARGEST_BLOCK_SUM)}
            openings.append(site.code.unrolled(render("exponential", "opening", site=site, **names).strip()))
            lifts.append(render("exponential", "lift", site=site, block=block, **names, **given).strip())
        return "\n".join(openings), "\n".join(lifts)

    def close_tile(self, site: FoldSite) -> str:
        return "\n".join(close_sum(site, field.name) for field in self._sums(site.fold))

    def combine(self, site: MergeSite) -> str:
        shift = site.part("shift")
        scale = f"({shift} == top ? {site.literal(1)} : {_exp(site, f'{shift} - top')})"

        def joined(field: Field) -> str:
            return site.code.repeat(
                field.slots,
                lambda slot: sum_over_parts(
                    site, site.result(field.name, slot), f"{site.part(field.name, slot)} * {scale}"
                ),
                unroll=False,
            )

        top = (
            f"{site.type} top = {site.literal(-math.inf)};\n{site.over_parts(f'top = {shift} > top ? {shift} : top;')}"
        )
        return "\n".join((top, f"{site.result('shift')} = top;", *map(joined, self._sums(site.fold))))


@dataclass(frozen=True)
class LogSumExp(_ShiftedSums):
    """`log(sum(exp(value) * weight))`. The weight is optional, and has the value's width or width 1."""

    def state(self, fold: Fold) -> tuple[Field, ...]:
        return _shift_and_total(fold)

    def results(self, fold: Fold) -> tuple[Field, ...]:
        return Field("logsumexp", fold.dtype), *self.state(fold)

    def lift(self, site: FoldSite) -> None:
        for channel in site.over(site.fold.channels):
            value, *weights = (site.element(node, channel) for node in site.fold.values)
            total = site.at("total_tile", channel)
            if not weights:
                site.emit(f"{total} += {self._term(site, value, channel)};", channel)
                continue
            counted = site.code.fresh("counted", varying=True)
            site.emit(f"const {site.type} {counted} = {_counted(site, value, weights[0])};", channel)
            term = self._term(site, counted, channel)
            site.emit(_add_product(site, total, term, weights[0]), channel)

    def _addends(self, site: FoldSite, block: ColumnBlock, channel: int) -> tuple[str, list[_Addend]]:
        value, *weights = (entries[channel % len(entries)] for entries in block.values)
        return f"({_counted(site, value, *weights)})" if weights else value, [_Addend("total", channel, *weights)]

    def finish(self, site: MergeSite) -> str:
        return f"{site.result('logsumexp')} = top + {site.function('log')}({site.result('total')});"

    def adjoints(self, fold: Fold, results: Mapping[str, Node], given: Mapping[str, Node]) -> list[tuple[Node, Node]]:
        value, *weights = fold.values
        to_total = [div(given["logsumexp"], results["total"])] if "logsumexp" in given else []
        to_total += [given["total"]] if "total" in given else []
        gap = sub(value, results["shift"])
        if not weights:
            return [(value, mul(_added(to_total), exp(gap)))]
        (weight,) = weights
        # Far above the shift, a pair of weight 0 would give 0 * inf.
        overflows = both(eq(weight, 0), lt(math.log(_largest(fold)) / 2, gap))
        to_value = mul(mul(_added(to_total), exp(where(overflows, 0, gap))), weight)
        to_weight = mul(_added(to_total), exp(gap))
        return [(value, to_value), (weight, reduce(to_weight) if weight.width == 1 else to_weight)]


@dataclass(frozen=True)
class SoftmaxAverage(_ShiftedSums):
    """`sum(softmax(value) * weight)`. The weight has the value's width, or any width beside a scalar value."""

    def state(self, fold: Fold) -> tuple[Field, ...]:
        average = Field("average", fold.dtype, fold.values[1].width // fold.channels, needed_for_gradient=True)
        return *_shift_and_total(fold), average

    def results(self, fold: Fold) -> tuple[Field, ...]:
        shift, total, average = self.state(fold)
        return average, shift, total

    def terms(self, fold: Fold) -> tuple[Node, ...]:
        return (mul(_exponential(fold), fold.values[1]),) if fold.channels == 1 else ()

    def lift(self, site: FoldSite) -> None:
        value, weight = site.fold.values
        for product in filter(site.is_deferred, self.terms(site.fold)):
            pending = site.for_each_column()
            term = self._term(site, site.element(value, 0), 0, pending)
            site.emit(f"{site.at('total_tile', 0)} += {term};\n{pending('t')} = {term};", 0)
            site.add_later("average_tile", product, {_exponential(site.fold): pending})
            return
        for channel in site.over(value.width):
            term = self._term(site, site.element(value, channel), channel)
            site.emit(f"{site.at('total_tile', channel)} += {term};", channel)
            for entry in site.over(weight.width) if value.width == 1 else [channel]:
                site.emit(_add_product(site, site.at("average_tile", entry), term, site.element(weight, entry)), entry)

    def _addends(self, site: FoldSite, block: ColumnBlock, channel: int) -> tuple[str, list[_Addend]]:
        values, weights = block.values
        entries = range(len(weights)) if len(values) == 1 else [channel]
        return values[channel], [_Addend("total", channel), *(_Addend("average", k, weights[k]) for k in entries)]

    def finish(self, site: MergeSite) -> str:
        divide = site.code.repeat(
            site.fold.results[0].slots, lambda slot: f"{site.result('average', slot)} /= {site.result('total')};", False
        )
        return site.code.block(f"if (top != {site.literal(-math.inf)})", divide)

    def adjoints(self, fold: Fold, results: Mapping[str, Node], given: Mapping[str, Node]) -> list[tuple[Node, Node]]:
        value, weight = fold.values
        term = exp(sub(value, results["shift"]))
        to_term = [given["total"]] if "total" in given else []
        seeds = []
        if "average" in given:
            spread = sub(weight, apply("estimate", results["average"]))
            if value.width == 1 and weight.width >= _LEAST_WIDE:
                # Dividing the scalars leaves the vectors as they lie in memory, where a panel can read them.
                inverse = div(1, results["total"])
                to_term.append(mul(reduce(mul(given["average"], spread)), inverse))
                seeds.append((weight, mul(given["average"], mul(term, inverse))))
            else:
                scaled = div(given["average"], results["total"])
                to_term.append(reduce(mul(scaled, spread)) if value.width == 1 else mul(scaled, spread))
                seeds.append((weight, mul(scaled, term)))
        return [(value, mul(_added(to_term), term)), *seeds]


class ScaledSoftmaxAverage(SoftmaxAverage):
    """Its sums are `SCALE` times too large, which cancels in the average: see scaling.py."""

    _exp2_of_a_term = "scaled_exp2"


def _added(terms: list[Node]) -> Node:
    return terms[0] if len(terms) == 1 else add(*terms)
