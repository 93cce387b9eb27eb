"""What a monoid's emitter sees of the kernel that it writes into."""

from collections.abc import Callable, Iterator

from portalazy._compiler.codegen.builder import Index, KernelBuilder
from portalazy._compiler.codegen.expressions import Expressions
from portalazy._compiler.codegen.tree.arrays import Array
from portalazy._compiler.codegen.tree.expr import Callee, Expr, Operand, added, c, joined, scaled
from portalazy._compiler.codegen.tree.statements import Code, assign, evaluate, for_
from portalazy._compiler.codegen.values import run
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.program import Fold


class Context:
    """The methods of `KernelBuilder`, for the fold's own type."""

    varying: bool  # Whether values are vectors of rows in a work-item's memory, and not scalars in global memory.

    def __init__(self, fold: Fold, code: KernelBuilder) -> None:
        self.fold = fold
        self.code = code
        self.type = code.type(fold.dtype, self.varying)
        self.mask_type = code.type(DType.BOOL, self.varying)

    def literal(self, value: float) -> Operand:
        return self.code.literal(value, self.fold.dtype, self.varying)

    def function(self, name: str) -> Callee:
        return self.code.function(name, self.fold.dtype, self.varying)

    def condition(self, comparison: Operand) -> Operand:
        return self.code.condition(comparison, self.fold.dtype, self.varying)

    def mask(self, condition: Operand) -> Operand:
        return self.code.mask(condition, self.fold.dtype, self.varying)


class FoldContext(Context):
    """One fold in the kernel that loops over the columns."""

    varying = True

    def __init__(self, fold: Fold, code: KernelBuilder, expressions: Expressions) -> None:
        super().__init__(fold, code)
        self._expressions = expressions
        self.matmul = expressions.matmul
        self.state: dict[str, Array] = {}

    def declare(self, name: str, dtype: DType, length: int, initial: float) -> Code:
        """Add an array to `state`, and give the code that fills it."""
        array = self.state[name] = self.code.array(name, dtype, length, varying=True)
        return self.code.repeat(length, lambda k: assign(array(k), self.code.literal(initial, dtype, True)))

    def at(self, name: str, index: Operand) -> Expr:
        return self.state[name](index)

    def index(self, slot: Operand, channel: Operand) -> Operand:
        """Where one of a channel's values lies in an array of `state`: see `Field.slots`."""
        return added(scaled(slot, self.fold.channels), channel)

    def over(self, width: int) -> Iterator[Index]:
        return self.code.over(width, COLUMN)

    def emit(self, index: Index, *code: Code) -> None:
        """Add statements to the column loop, inside the loop of `index` if it has one."""
        self.code.emit(self.code.scope(index, COLUMN), *code)

    def element(self, node: Node, index: Index) -> Operand:
        return run(self._expressions.operand(node, index, varying=True))

    def plus(self, total: Operand, node: Node, index: Index) -> Operand:
        return run(self._expressions.plus(total, node, index, varying=True))

    def if_kept(self, present: Operand, absent: Operand) -> Operand:
        return self.code.if_kept(present, absent, self.fold.dtype)

    def and_kept(self, condition: Operand) -> Operand:
        return c("(({}) & {})", condition, self.code.kept) if self.code.kept else condition

    def in_any_lane(self, condition: Operand) -> Operand:
        return self.code.any(condition, varying=True)

    def in_any_row(self, comparison: Operand) -> Operand:
        """Whether a comparison holds in some lane of some copy."""
        return self.in_any_lane(
            self.condition(joined(" | ", (c("({})", each) for each in self.code.copies(comparison))))
        )


class MergeContext(Context):
    """One row and channel of a fold, in the kernel that joins its partial states."""

    varying = False

    def __init__(self, fold: Fold, code: KernelBuilder) -> None:
        super().__init__(fold, code)
        # Then a row's parts are its segments, and `by_row` lists them: see `RowSegments`.
        self.is_segmented = code.plan.walk == "edges" and fold.keeps == ROW

    def part(self, name: str, slot: Operand = 0) -> Expr:
        """An entry of the partial state numbered `part`."""
        slots = next(field.slots for field in self.fold.state if field.name == name)
        row = "(first + by_row[part])" if self.is_segmented else "(first + part * rows)"
        return _entry(f"{name}_parts", scaled(row, slots), slot)

    def result(self, name: str, slot: Operand = 0) -> Expr:
        slots = next(field.slots for field in self.fold.results if field.name == name)
        return _entry(f"{name}_result", scaled("row", slots), slot)

    def over_slots(self, count: int, body: Callable[[Operand, bool], Code]) -> Code:
        """`body(slot, in_vector)` for `count` slots of floats. A CPU takes whole vectors of them as far as it can.

        That needs a fold with one channel, whose slots lie side by side.
        """
        code, lanes = self.code, self.code.plan.lanes
        vectors = count // lanes if lanes > 1 and self.fold.channels == 1 else 0
        done = vectors * lanes
        return (
            code.repeat(vectors, lambda k: body(scaled(k, lanes), True), unroll=False) if vectors else None,
            code.repeat(count - done, lambda k: body(added(k, done), False), unroll=False) if count > done else None,
        )

    def loaded(self, entry: Operand, in_vector: bool) -> Operand:
        """An entry of `part` or `result`, or the vector that starts there."""
        return c(f"vload{self.code.plan.lanes}(0, &{{}})", entry) if in_vector else entry

    def store(self, entry: Operand, value: Operand, in_vector: bool) -> Code:
        if in_vector:
            return evaluate(c(f"vstore{self.code.plan.lanes}({{}}, 0, &{{}})", value, entry))
        return assign(entry, value)

    def over_parts(self, *body: Code) -> Code:
        first, end = ("by_row[own]", "by_row[own + 1]") if self.is_segmented else ("first_part", "end_part")
        return for_("part", first, end, *body, type="i64")


def _entry(array: str, row: Operand, slot: Operand) -> Expr:
    return c("{}[({}) * channels + channel]", array, added(row, slot))
