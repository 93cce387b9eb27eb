"""What a monoid sees of the kernel that it writes into."""

from collections.abc import Iterator, Mapping

from portalazy._compiler.codegen.builder import Array, Index, KernelBuilder, Reader, added, scaled
from portalazy._compiler.codegen.expressions import Expressions, run
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.program import Fold


class _Context:
    """C in the fold's own type."""

    in_registers: bool  # Whether values are vectors of rows in a work-item's memory, or scalars in global memory.

    def __init__(self, fold: Fold, code: KernelBuilder) -> None:
        self.fold = fold
        self.code = code
        self.type = code.type(fold.dtype, self.in_registers)
        self.mask_type = code.type(DType.BOOL, self.in_registers)

    def literal(self, value: float) -> str:
        return self.code.literal(value, self.fold.dtype, self.in_registers)

    def function(self, name: str) -> str:
        return self.code.function(name, self.fold.dtype, self.in_registers)

    def condition(self, comparison: str) -> str:
        return self.code.condition(comparison, self.fold.dtype, self.in_registers)

    def mask(self, condition: str) -> str:
        return self.code.mask(condition, self.fold.dtype, self.in_registers)

    def any_mask(self, condition: str) -> str:
        return self.code.any(condition, self.in_registers)

    def and_kept(self, condition: str) -> str:
        return f"(({condition}) & {self.code.kept})" if self.in_registers and self.code.kept else condition


class FoldContext(_Context):
    """One fold in the kernel that walks the columns."""

    in_registers = True

    def __init__(self, fold: Fold, code: KernelBuilder, expressions: Expressions) -> None:
        super().__init__(fold, code)
        self._expressions = expressions
        self._arrays: dict[str, tuple[Array, int]] = {}

    def declare(self, name: str, dtype: DType, length: int, initial: float) -> str:
        """Make an array of state, and give the C that fills it."""
        array = self.code.array(name, dtype, length, varying=True)
        self._arrays[name] = (array, length)
        return self.code.repeat(length, lambda k: f"{array(k)} = {self.code.literal(initial, dtype, True)};")

    def at(self, name: str, index: object) -> str:
        return self._arrays[name][0](str(index))

    def in_lane(self, name: str, index: object, lane: str) -> str:
        array = self._arrays[name][0]
        return f"(({array.space}{array.element}*)&{array(str(index))})[{lane}]"

    def length(self, name: str) -> int:
        return self._arrays[name][1]

    def index(self, slot: str, channel: object) -> str:
        return added(scaled(slot, self.fold.channels), channel)

    def over(self, width: int) -> Iterator[Index]:
        return self.code.over(width, COLUMN)

    def emit(self, text: str, index: Index) -> None:
        """Add a statement to the column loop, inside the loop of `index` if it has one."""
        self.code.emit(text, self.code.scope(index, COLUMN))

    def element(self, node: Node, index: Index) -> str:
        return run(self._expressions.operand(node, index, varying=True))

    def array(self, node: Node) -> Reader:
        """The whole of a vector, for code that indexes it in loops of its own."""
        return run(self._expressions.array(node, varying=True))

    def plus(self, total: str, node: Node, index: Index) -> str:
        return run(self._expressions.plus(total, node, index, varying=True))

    def is_deferred(self, term: Node) -> bool:
        """Whether a term is better added after the column loop, by `add_later`."""
        return self._expressions.panels.defers(term)

    def for_each_column(self) -> Reader:
        return self._expressions.panels.for_each_column(self.fold.dtype)

    def rescaled(self, pending: Reader, text: str) -> str:
        """C that multiplies a sum of `add_later` by `scale`: its state, as `text` does, and its `pending` terms."""
        return self._expressions.panels.rescaled(pending, text)

    def closing(self, name: str, text: str) -> str:
        """`text` for the end of a tile, once `add_later` has added to `name`."""
        return self._expressions.panels.closing(self._arrays[name][0], text)

    def add_later(self, name: str, term: Node, held: Mapping[Node, Reader]) -> None:
        run(self._expressions.panels.accumulate(self._arrays[name][0], term, held))

    def if_kept(self, present: str, absent: str) -> str:
        return self.code.if_kept(present, absent, self.fold.dtype)

    def any(self, comparison: str, across_unroll: bool = False) -> str:
        """Whether a comparison holds in any lane: of one vector of rows, or of all the work-item's."""
        if across_unroll:
            comparison = " | ".join(f"({copy})" for copy in self.code.copies(comparison))
        return self.any_mask(self.condition(comparison))


class MergeContext(_Context):
    """One row and channel of a fold, in the kernel that joins its splits."""

    in_registers = False

    def __init__(self, fold: Fold, code: KernelBuilder) -> None:
        super().__init__(fold, code)
        # Then a row's parts are its pieces, and `by_row` lists them; see `RowSegments`.
        self.is_segmented = code.plan.walk == "edges" and fold.keeps == ROW

    def part(self, name: str, slot: str = "0") -> str:
        """An entry of the state of split `part`."""
        slots = next(field.slots for field in self.fold.state if field.name == name)
        row = "(first + by_row[part])" if self.is_segmented else "(first + part * rows)"
        return f"{name}_parts[{_entry(scaled(row, slots), slot)}]"

    def result(self, name: str, slot: str = "0") -> str:
        slots = next(field.slots for field in self.fold.results if field.name == name)
        return f"{name}_result[{_entry(scaled('row', slots), slot)}]"

    def over_parts(self, body: str) -> str:
        first, end = ("by_row[own]", "by_row[own + 1]") if self.is_segmented else ("first_part", "end_part")
        return self.code.block(f"for (i64 part = {first}; part < {end}; part++)", body)


def _entry(row: str, slot: str) -> str:
    return f"({added(row, slot)}) * channels + channel"
