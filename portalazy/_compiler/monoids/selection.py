"""The best few values of each row, with their columns: min, max and Kmin.

Nearly every column loses to the worst value kept, so the loop holds one comparison and a rare branch; on a GPU, one
branch for a block of columns. A selection is not differentiated pair by pair: the front end evaluates the formula again
at the winners.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from portalazy._compiler.dtypes import DType
from portalazy._compiler.monoids.base import Field, Monoid
from portalazy.templates import render

if TYPE_CHECKING:
    from portalazy._compiler.lowering.blocks import ColumnBlock
    from portalazy._compiler.lowering.code import Index
    from portalazy._compiler.lowering.sites import FoldSite, MergeSite
    from portalazy._compiler.program import Fold

_Slots = Callable[[str], str]
_WARP = 32


def _slots(site: FoldSite, channel: object, lane: str | None = None) -> tuple[_Slots, _Slots]:
    """A channel's values and columns by slot, for all rows or in one lane."""

    def at(name: str, slot: str) -> str:
        index = site.index(slot, channel)
        return site.at(name, index) if lane is None else site.in_lane(name, index, lane)

    return partial(at, "best"), partial(at, "column")


@dataclass(frozen=True)
class Select(Monoid):
    """Slots are sorted best first, and ties go to the lowest column. An empty slot has the column -1."""

    count: int = 1
    largest: bool = False
    nan_wins: bool = True  # It does in torch's min and max; in a sort it comes last.

    names_columns = True

    @property
    def shortest_split(self) -> int:
        return 256 * self.count  # Each split starts empty, and inserts often until it has seen many columns.

    def warm_up(self, columns: float) -> float:
        """Column n enters a row with the chance `count / n`, and the row's whole warp then runs the insertion."""
        always = _WARP * self.count
        insertions = min(columns, always) + always * math.log(max(1, columns / always))
        return insertions * (5 * self.count + 32)

    def state(self, fold: Fold) -> tuple[Field, ...]:
        return Field("best", fold.dtype, self.count, False), Field("column", DType.INT64, self.count, False)

    def _worst(self, fold: Fold) -> float:
        if fold.dtype.is_float:
            return -math.inf if self.largest else math.inf
        return -(2**63) if self.largest else 2**63 - 1

    def _empty(self, fold: Fold) -> float:
        """NaN fails every comparison, so the quick test in `lift` lets anything into an empty slot."""
        return math.nan if fold.dtype.is_float else self._worst(fold)

    def _buffer(self, site: FoldSite) -> int:
        """How many candidates wait before they are sorted in, or 0 if each is inserted as it comes.

        An insertion takes a step per slot whenever any lane has a candidate, and in a long list one nearly always has.
        """
        return 1 << (self.count - 1).bit_length() if self.count > site.code.plan.unroll_width else 0

    def identity(self, site: FoldSite) -> str:
        buffer, channels = self._buffer(site), site.fold.channels
        length = (2 * buffer or self.count) * channels
        arrays = [("best", site.fold.dtype, length, self._empty(site.fold)), ("column", DType.INT32, length, -1)]
        arrays += [("filled", DType.INT32, channels, 0)] if buffer else []
        return "\n".join(site.declare(*array) for array in arrays)

    def lift(self, site: FoldSite) -> None:
        for channel in site.over(site.fold.channels):
            self._offer(site, site.element(site.fold.values[0], channel), channel)

    def _may_enter(self, site: FoldSite, value: str, channel: Index) -> str:
        """The quick test, which lets NaN pass."""
        worse, last = "<" if self.largest else ">", _slots(site, channel)[0](str(self.count - 1))
        may_enter = f"!({value} {worse}{'=' if site.fold.dtype.is_float and site.fold.counts_columns else ''} {last})"
        return site.and_kept(site.condition(may_enter))

    def _offer(self, site: FoldSite, value: str, channel: Index) -> None:
        code, (best, columns) = site.code, _slots(site, channel)
        if site.fold.counts_columns:
            column = code.splat("(int)(j - first_column)", DType.INT32)
        else:
            column = code.convert(site.element(site.fold.values[1], 0), DType.INT64, DType.INT32, varying=True)
        entering = self._may_enter(site, value, channel)
        if buffer := self._buffer(site):
            filled, (best, columns) = site.at("filled", channel), _slots(site, channel, "l")
            given = {"values": value, "names": column, "entering": entering, "best": best, "columns": columns}
            append = render("selection", "append", site=site, size=buffer, filled=filled, **given).strip()
            insert = f"{append}\n{code.rarely(site.any_mask(f'({filled} == {buffer})'), self._absorb(site, channel))}"
        else:
            insert = self._insert(site, value, column, best, columns)
        site.emit(code.rarely(site.any_mask(entering), insert), channel)

    def takes_blocks(self, fold: Fold) -> bool:
        return True

    def lift_block(self, site: FoldSite, block: ColumnBlock) -> tuple[str, str]:
        code = site.code
        column = "(int)(tile_start - first_column) + block + e" if site.fold.counts_columns else "(int){}"
        column = column.format(block.values[-1][0])

        def take(channel: int) -> str:
            value, is_hit = block.values[0][channel], code.fresh("is_hit", varying=True)

            def offer() -> str:
                insert = self._insert(site, value, f"({column})", *_slots(site, channel))
                return code.rarely(self._may_enter(site, value, channel), insert)

            test = block.over_columns(lambda: f"{is_hit} |= {self._may_enter(site, value, channel)};")
            return code.unrolled(f"int {is_hit} = 0;\n{test}\n{code.rarely(is_hit, block.over_columns(offer))}")

        return "", "\n".join(map(take, range(site.fold.channels)))

    def _precedes(self, site: FoldSite | MergeSite, value: str, column: str, other: str, other_column: str) -> str:
        """The whole order of the slots."""
        better, is_tie = f"{value} {'>' if self.largest else '<'} {other}", f"{value} == {other}"
        if site.fold.dtype.is_float:
            nan, number = (value, other) if self.nan_wins else (other, value)
            better = f"({better}) | (({nan} != {nan}) & ({number} == {number}))"
            is_tie = f"({is_tie}) | (({value} != {value}) & ({other} != {other}))"
        ranks_first = f"{site.condition(better)} | ({site.condition(is_tie)} & ({column} < {other_column}))"
        return f"({column} >= 0) & (({other_column} < 0) | {ranks_first})"

    def _absorb(self, site: FoldSite, channel: object) -> str:
        precedes = partial(self._precedes, site)
        best, columns = _slots(site, channel)
        given = {"best": best, "columns": columns, "precedes": precedes, "worst": site.literal(self._empty(site.fold))}
        filled = site.at("filled", channel)
        return render("selection", "absorb", site=site, size=self._buffer(site), filled=filled, **given).strip()

    def close_rows(self, site: FoldSite) -> str:
        return site.code.repeat(site.fold.channels, partial(self._absorb, site), False) if self._buffer(site) else ""

    def _insert(self, site: FoldSite, value: str, column: str, best: _Slots, columns: _Slots) -> str:
        """Each lane shifts its worse entries down a slot and takes `value` in the gap, without branching."""
        dtype = site.fold.dtype
        # Where NaN comes last, a number beats all that is not as good, empty slots too. A scalar can branch on that.
        sets_nan_apart = site.code.plan.lanes == 1 and dtype.is_float and site.fold.counts_columns and not self.nan_wins

        def beats(slot: str) -> str:
            kept = best(slot)
            if not site.fold.counts_columns:
                return site.and_kept(self._precedes(site, value, column, kept, columns(slot)))
            # A later column loses every tie, which makes the test shorter.
            better = f"{value} {'>' if self.largest else '<'} {kept}"
            if dtype.is_float:
                not_worse = f"!({value} {'<=' if self.largest else '>='} {kept})"
                if sets_nan_apart:
                    return not_worse
                better = f"{not_worse} & ({kept} == {kept})" if self.nan_wins else f"{not_worse} & ({value} == {value})"
            return site.and_kept(f"{site.condition(better)} | ({columns(slot)} < 0)")

        def place(slots: _Slots, slot: str, new: str, mask: Callable[[str], str]) -> str:
            above = f"{mask('shifts')} ? {slots(f'{slot} - 1')} : " if slot != "0" else ""
            return f"{slots(slot)} = {above}{mask('enters')} ? {new} : {slots(slot)};"

        def settle(slot: str) -> str:
            return f"{place(best, slot, value, site.mask)}\n{place(columns, slot, column, str)}"

        def shift(slot: str) -> str:
            return f"shifts = {beats(f'{slot} - 1')};\n{settle(slot)}\nenters = shifts;"

        steps = [shift(str(slot)) for slot in range(self.count - 1, 0, -1)]
        start = f"{site.mask_type} enters = {beats(str(self.count - 1))}{', shifts' if self.count > 1 else ''};"
        insert = "\n".join((start, *steps, settle("0")))
        if not sets_nan_apart:
            return insert
        is_nan = site.code.rarely(f"{value} != {value}", self._append_nan(column, columns))
        return f"{is_nan}\n{site.code.block('else', insert)}"

    def _append_nan(self, column: str, columns: _Slots) -> str:
        """It takes the first empty slot, whose value is NaN already."""
        steps = []
        for slot in reversed(range(self.count)):
            own = columns(str(slot))
            follows = f" & ({columns(str(slot - 1))} >= 0)" if slot else ""
            steps.append(f"{own} = ({own} < 0){follows} ? {column} : {own};")
        return "\n".join(steps)

    def stored(self, site: FoldSite, field: Field, index: str) -> str:
        column, empty = site.at("column", index), f"{site.at('column', index)} < 0"
        if field.name == "best":
            return f"{site.mask(empty)} ? {site.literal(self._worst(site.fold))} : {site.at('best', index)}"
        wide = site.code.convert(column, DType.INT32, DType.INT64, varying=True)
        return f"{wide} < 0 ? {wide} : {wide} + first_column" if site.fold.counts_columns else wide

    def combine(self, site: MergeSite) -> str:
        def kept(slot: str) -> tuple[str, str]:
            return site.result("best", slot), site.result("column", slot)

        def offered(slot: str) -> tuple[str, str]:
            return site.part("best", slot), site.part("column", slot)

        worst, precedes = site.literal(self._worst(site.fold)), partial(self._precedes, site)
        empty = site.code.repeat(
            self.count, lambda slot: "{} = {worst};\n{} = -1;".format(*kept(slot), worst=worst), False
        )
        merge = render("selection", "merge", count=self.count, kept=kept, offered=offered, precedes=precedes)
        return f"{empty}\n{site.over_parts(merge.strip())}"
