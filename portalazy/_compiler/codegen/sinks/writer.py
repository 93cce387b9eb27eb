"""What each sink writes into the loop nest, and the buffers that its results go to."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from functools import partial
from typing import NamedTuple

from portalazy._compiler.codegen import row_squares
from portalazy._compiler.codegen.column_blocks import ColumnBlock
from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.codegen.sinks.emitter_table import emitter_of
from portalazy._compiler.codegen.tree.expr import Callee, Expr, Operand, c, joined
from portalazy._compiler.codegen.tree.statements import Barrier, Code, assign, block, evaluate, for_, if_, variables
from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._compiler.ir.monoids import Field
from portalazy._compiler.ir.program import Fold, Program

_MOST_SEPARATE_FOLDS = 8
_WARP = 32


class Writer(ABC):
    """One sink's share of the loop nest's `Sections`. The methods are called in this order, for all sinks in turn."""

    def declarations(self) -> Code:
        """The code to run in each work-item, in each launch."""
        return None

    def opening(self) -> Code:
        """The code to run once in each work-item, however many launches its group takes."""
        return None

    def identity(self) -> Code:
        """The code to run before each row tile."""
        return None

    def lift_blocks(self) -> Code:
        """The code for a tile's whole blocks of columns. It is asked for only if the Plan has a `column_block`."""
        return None

    @abstractmethod
    def lift(self) -> None:
        """Emit the code for one column."""

    def close_tile(self) -> Code:
        """The code to run after each tile of columns."""
        return None

    def store(self) -> Code:
        """The code to run after each row tile."""
        return None


class OutputGroup(NamedTuple):
    """Folds whose channels lie side by side in one set of buffers. `fold` stands for all of them."""

    fold: Fold
    members: tuple[int, ...]  # Positions among the Program's folds.
    widths: tuple[int, ...]
    channels: int


def output_groups(program: Program) -> list[OutputGroup]:
    """The folds, grouped where a buffer for each would use up the kernel's arguments. Only sums are so many."""
    together = defaultdict(list)
    for number, fold in enumerate(program.folds):
        shares = len(program.folds) > _MOST_SEPARATE_FOLDS and fold.keeps != COLUMN
        together[(fold.dtype, fold.keeps, fold.keeps_batch) if shares else number].append(number)
    found = []
    for members in together.values():
        widths = tuple(program.folds[number].channels for number in members)
        found.append(OutputGroup(program.folds[members[0]], tuple(members), widths, sum(widths)))
    return found


class Output(NamedTuple):
    """Where a fold lies in the buffers of its output group."""

    prefix: str
    start: int
    channels: int
    keeps_batch: bool

    def total(self, channel: Operand) -> Expr:
        """The group's partial sum over rows. Across a batch, groups of later launches add to those of earlier ones."""
        place = "group" if self.keeps_batch else "group % places"
        return c("{}[{} * {} + {} + {}]", f"{self.prefix}_sum", place, self.channels, self.start, channel)

    @property
    def is_first(self) -> str:
        """Whether the group is the first to use its partial sum."""
        return "1" if self.keeps_batch else "group < places"


class FoldWriter(Writer):
    """A monoid over the columns, with a result for each row or one sum for all of them."""

    def __init__(self, context: FoldContext, output: Output) -> None:
        self.context, self.output = context, output
        self.code, self.fold, self.emitter = context.code, context.fold, emitter_of(context.fold.monoid)

    def opening(self) -> Code:
        if self.fold.keeps == ROW:
            return None
        clear = self.code.repeat(self.fold.channels, lambda k: assign(self.output.total(k), 0), unroll=False)
        return if_(f"ITEM_ID == 0 && {self.output.is_first}", clear)

    def identity(self) -> Code:
        return self.emitter.identity(self.context)

    def lift_blocks(self) -> Code:
        block = ColumnBlock(self.context)
        opening, lift = self.emitter.lift_block(self.context, block)
        return opening, block.loop(lift)

    def lift(self) -> None:
        self.emitter.lift(self.context)

    def close_tile(self) -> Code:
        return self.emitter.close_tile(self.context)

    def store(self) -> Code:
        closing = self.code.unrolled(self.emitter.close_rows(self.context))
        return closing, [self._store_field(field) for field in self.fold.state]

    def _store_field(self, field: Field) -> Code:
        code, output, width = self.code, self.output, field.slots * self.output.channels
        store, sum_rows = (Callee(f"{name}_{field.dtype.label}", field.dtype) for name in ("store", "sum_rows"))
        start = c("{} + part * rows * {} + {}", f"{output.prefix}_{field.name}", width, output.start)
        count, value = field.slots * self.fold.channels, partial(self.emitter.stored, self.context, field)

        def by_row(k: Operand) -> Code:
            return code.unrolled(evaluate(store(c("{} + {}", start, k), width, "row_@", "rows", value(k))))

        def over_rows(k: Operand) -> Code:
            own = joined(" + ", code.copies(sum_rows("row_@", "rows", value(k))))
            return self._add_across_group(field, output.total(k), own)

        if self.fold.keeps == ROW and row_squares.fits(code.plan, field.dtype, count):
            return code.unrolled(row_squares.store(code, field.dtype, start, width, count, value))
        return code.repeat(count, by_row if self.fold.keeps == ROW else over_rows)

    def _add_across_group(self, field: Field, target: Operand, own: Operand) -> Code:
        """Add every work-item's `own` to `target`. There are no atomics, so the result is the same on every run."""
        items, shared = self.code.plan.group_size, f"shared_{field.dtype.label}"
        if items == 1:
            return assign(target, own, "+=")
        kind = field.dtype.c_name()

        def sum_of(count: int, step: int) -> Code:
            """Add up every `step`-th of the first `count` words, from the work-item's own on."""
            add = assign("sum", f"{shared}[item]", "+=")
            return variables(kind, sum=0), for_("item", "ITEM_ID", count, add, step=step)

        if self.code.plan.has_shuffles and items % _WARP == 0:
            parts, distances = items // _WARP, (_WARP >> level for level in range(1, _WARP.bit_length()))
            halvings = [assign("sum", f"__shfl_xor_sync(0xffffffff, sum, {each})", "+=") for each in distances]
            publish = if_(f"ITEM_ID % {_WARP} == 0", assign(f"{shared}[ITEM_ID / {_WARP}]", "sum"))
            in_parts: Code = block(variables(kind, sum=own), halvings, publish)
        else:  # A tree of two levels.
            parts = math.isqrt(items)
            first_level = if_(f"ITEM_ID < {parts}", sum_of(items, parts), assign(f"{shared}[ITEM_ID]", "sum"))
            in_parts = assign(f"{shared}[ITEM_ID]", own), Barrier(), first_level
        return in_parts, Barrier(), if_("ITEM_ID == 0", sum_of(parts, 1), assign(target, "sum", "+=")), Barrier()
