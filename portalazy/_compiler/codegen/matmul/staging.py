"""Copies a tile's columns to local memory, a span of entries at a time, for register tiles and tensor cores.

A plain copy waits for its loads between two barriers, while the whole group stands idle. So where registers allow, a
work-item fetches its share of a span into them well ahead, and the loads are under way during other work.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.column_loop import COLUMN_NUMBER
from portalazy._compiler.codegen.tree.arrays import Reader
from portalazy._compiler.codegen.tree.expr import Expr, Operand, c, scaled
from portalazy._compiler.codegen.tree.statements import (
    Barrier,
    Code,
    Unroll,
    assign,
    block,
    constants,
    flatten,
    for_,
    if_,
    variables,
)
from portalazy._compiler.planning.gpu_tiles import PADDING, SPAN, TILE, TiledPlan


def staged(column: Operand, entry: Operand, by_entry: bool = False) -> Expr:
    """The expression for one entry of a column in local memory.

    Values that a register tile reads together are adjacent, so that one load takes four.
    """
    line, place, length = (entry, column, TILE) if by_entry else (column, entry, SPAN)
    return c("staged[{} + {}]", scaled(line, length + PADDING), place)


def entry_of_vector(number: int, span: int) -> str:
    """Where `entry` of one of several vectors is staged."""
    return f"{number * span} + entry" if number else "entry"


def unrolled_loop(counter: str, count: int, *body: Code) -> Code:
    """A loop whose counter indexes registers."""
    return for_(counter, 0, count, *body, unroll=Unroll.REQUIRED)


class SpanCode(NamedTuple):
    """The code that stages a contraction's columns, around a loop over spans whose counter is `first`."""

    opening: Code
    each_span: Code  # With its barriers.
    closing: Code


@dataclass(frozen=True)
class Staging:
    """The code that stages some vectors of `width` entries, with zeros past their end.

    Each reader gives entry `k` of column `j`. `copy` and `for_wide_sum` leave the barriers to the caller.
    """

    code: KernelBuilder
    readers: Sequence[Reader]
    width: int
    span: int
    by_entry: bool
    check: Code = None  # Sees each `value` that is staged.

    def copy(self, first: str) -> Code:
        """Stage the span that begins at entry `first`."""
        items, span, k = self.code.plan.group_size, self.span, f"{first} + entry"
        copies = [self._store(number, self._entry(read, "tile_length")) for number, read in enumerate(self.readers)]
        # Where a work-item keeps to one entry, its addresses are a constant apart.
        if self._is_even:
            place = constants("int", t=f"n + (uint)ITEM_ID / {span}", entry=f"(uint)ITEM_ID % {span}", k=k)
            return for_("n", 0, TILE, place, COLUMN_NUMBER, copies, step=items // span, unroll=4)
        place = constants("int", t=f"n / {span}", entry=f"n % {span}", k=k)
        return for_("n", "ITEM_ID", TILE * span, place, COLUMN_NUMBER, copies, step=items, unroll=4)

    def between_barriers(self, first: str) -> Code:
        return Barrier(), self.copy(first), Barrier()

    def for_contraction(self) -> SpanCode:
        """Fetch each span as far ahead as the Plan has registers for. Columns past the tile's end may be staged too.

        The domain may not go on to the next tile, so each tile checks that what was fetched is its own.
        """
        if not self._can_fetch:
            return SpanCode(None, self.between_barriers("first"), None)
        code, words, is_last = self.code, self.code.fresh("fetched"), f"first + {self.span} >= {self.width}"
        store = Barrier(), self._store_fetched(words), Barrier()

        def fetch(first_column: str, first: str) -> Code:
            return block(
                constants("i64", first_fetched=first_column, rest="columns - first_fetched"),
                constants("int", length=f"rest < {TILE} ? (int)rest : {TILE}"),
                self._fetch(words, "first_fetched", "length", first),
            )

        if not self._plan.fetches_during_products and self._plan.sums:
            return SpanCode(self._declare(words), (fetch("tile_start", "first"), store), None)
        start = code.fresh("fetched_start")
        code.declarations += flatten(self._declare(words), variables("i64", (start, -1)))
        opening = if_(f"{start} != tile_start", fetch("tile_start", "0")), assign(start, f"tile_start + {TILE}")
        if not self._plan.fetches_during_products:
            return SpanCode(opening, (if_("first != 0", fetch("tile_start", "first")), store), fetch(start, "0"))
        following = fetch(f"{is_last} ? {start} : tile_start", f"({is_last} ? 0 : first + {self.span})")
        return SpanCode(opening, (store, following), None)

    def for_wide_sum(self, first: str) -> Code:
        """As `copy`, but the first span is fetched before the tile's column loop, which has registers to spare."""
        if not self._can_fetch:
            return self.copy(first)
        words = self.code.fresh("fetched")
        self.code.before_columns.append((self._declare(words), self._fetch(words, "tile_start", "tile_length", "0")))
        if self.width <= self.span:
            return self._store_fetched(words)
        return if_(f"{first} != 0", self._fetch(words, "tile_start", "tile_length", first)), self._store_fetched(words)

    @property
    def _plan(self) -> TiledPlan:
        assert isinstance(self.code.plan, TiledPlan)
        return self.code.plan

    @property
    def _is_even(self) -> bool:
        items = self.code.plan.group_size
        return items % self.span == 0 and TILE * self.span % items == 0

    @property
    def _share(self) -> int:
        """The columns of which a work-item stages one entry."""
        return TILE * self.span // self.code.plan.group_size

    @property
    def _can_fetch(self) -> bool:
        return self._is_even and 0 < self._share * len(self.readers) <= self._plan.fetched_words

    def _declare(self, words: str) -> Code:
        return variables(self._plan.dtype.c_name(), (f"{words}[{len(self.readers) * self._share}]", "{0}"))

    def _each_fetched(self, *body: Code) -> Code:
        """A work-item's columns are neighbours, so that it stores four at once where they are staged by entry."""
        place = constants("int", t=f"(uint)ITEM_ID / {self.span} * {self._share} + n")
        return unrolled_loop("n", self._share, place, constants("int", entry=f"(uint)ITEM_ID % {self.span}"), *body)

    def _fetch(self, words: str, first_column: str, length: str, first: str) -> Code:
        loads = [
            assign(f"{words}[{number * self._share} + n]", self._entry(read, length))
            for number, read in enumerate(self.readers)
        ]
        return self._each_fetched(
            constants("int", k=f"{first} + entry"), constants("i64", j=f"{first_column} + t"), loads
        )

    def _store_fetched(self, words: str) -> Code:
        numbers = range(len(self.readers))
        return self._each_fetched([self._store(number, f"{words}[{number * self._share} + n]") for number in numbers])

    def _entry(self, read: Reader, length: str) -> Operand:
        return c("t < {} && k < {} ? {} : 0", length, self.width, read("k"))

    def _store(self, number: int, value: Operand) -> Code:
        target = staged("t", entry_of_vector(number, self.span), self.by_entry)
        if self.check is None:
            return assign(target, value)
        return block(constants("float", value=value), self.check, assign(target, "value"))
