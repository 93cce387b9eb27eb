"""What each sink writes into the loop nest, and the buffers that its results go to."""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import NamedTuple

from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.codegen.sinks.emitter_table import emitter_of
from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._compiler.ir.monoids import Field
from portalazy._compiler.ir.program import Fold, Program
from portalazy.templates import render

_MOST_SEPARATE_FOLDS = 8


class Writer(ABC):
    """The methods are called in this order, for all sinks in turn."""

    def declarations(self) -> str:
        """C to run in each work-item, in each launch."""
        return ""

    def opening(self) -> str:
        """C to run once in each work-item, however many launches its group takes."""
        return ""

    @abstractmethod
    def identity(self) -> str:
        """C to run before each tile of rows."""

    @abstractmethod
    def lift(self) -> None:
        """Emit the code for one column."""

    def close_tile(self) -> str:
        return ""

    @abstractmethod
    def store(self) -> str:
        """C to run after each tile of rows."""


class OutputGroup(NamedTuple):
    """Folds whose channels lie side by side in one set of buffers. `fold` stands for all of them."""

    fold: Fold
    members: tuple[int, ...]  # Positions among the Program's folds.
    widths: tuple[int, ...]
    channels: int


def output_groups(program: Program) -> list[OutputGroup]:
    """Only sums come in such numbers that a buffer for each would use up the kernel's arguments."""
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
    """Where a fold lies in its bundle's buffers."""

    prefix: str
    start: int
    channels: int
    keeps_batch: bool

    def total(self, channel: str) -> str:
        """The group's partial sum over rows. Across a batch, groups of later launches add to those of earlier ones."""
        place = "group" if self.keeps_batch else "group % places"
        return f"{self.prefix}_sum[{place} * {self.channels} + {self.start} + {channel}]"

    @property
    def is_first(self) -> str:
        """Whether the group is the first to use its partial sum."""
        return "1" if self.keeps_batch else "group < places"


class FoldWriter(Writer):
    def __init__(self, context: FoldContext, output: Output) -> None:
        self.context, self.output = context, output
        self.code, self.fold, self.emitter = context.code, context.fold, emitter_of(context.fold.monoid)

    def opening(self) -> str:
        if self.fold.keeps == ROW:
            return ""
        clear = self.code.repeat(self.fold.channels, lambda k: f"{self.output.total(k)} = 0;", unroll=False)
        return self.code.block(f"if (ITEM_ID == 0 && {self.output.is_first})", clear)

    def identity(self) -> str:
        return self.emitter.identity(self.context)

    def lift(self) -> None:
        self.emitter.lift(self.context)

    def close_tile(self) -> str:
        return self.emitter.close_tile(self.context)

    def store(self) -> str:
        closing = self.code.unrolled(self.emitter.close_rows(self.context))
        return "\n".join(filter(None, (closing, *map(self._store_field, self.fold.state))))

    def _store_field(self, field: Field) -> str:
        code, fold, label, width = self.code, self.fold, field.dtype.label, field.slots * self.output.channels

        def by_row(k: str) -> str:
            first = f"{self.output.prefix}_{field.name} + part * rows * {width} + {self.output.start} + {k}"
            return code.unrolled(
                f"store_{label}({first}, {width}, row_@, rows, {self.emitter.stored(self.context, field, k)});"
            )

        def over_rows(k: str) -> str:
            terms = code.copies(f"sum_rows_{label}(row_@, rows, {self.emitter.stored(self.context, field, k)})")
            names = {"dtype": field.dtype, "terms": terms, "group_size": code.plan.group_size}
            return render("kernels/fold", "total", target=self.output.total(k), **names).strip()

        return code.repeat(field.slots * fold.channels, by_row if fold.keeps == ROW else over_rows)
