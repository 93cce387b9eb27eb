"""What every emitter writes with: names, types, literals, arrays, loops, and the scopes that statements go to.

A value that varies over rows is a vector of `lanes` rows, and a work-item holds `unroll` copies of it. Such a value's
name has an `@` for the number of the copy, and `KernelBuilder.unrolled` writes statements out once for each copy.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from portalazy._compiler.codegen.memory import Memory
from portalazy._compiler.codegen.tree.arrays import Array, LocalArray
from portalazy._compiler.codegen.tree.expr import (
    Callee,
    Counter,
    Expr,
    MathFunction,
    Name,
    Operand,
    PerCopy,
    as_expr,
    c,
    in_copy,
)
from portalazy._compiler.codegen.tree.statements import (
    Allocate,
    Body,
    Code,
    For,
    Statement,
    Unroll,
    flatten,
    for_,
    references_in,
    substituted,
)
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM, Node
from portalazy._compiler.ir.vector_ops import sum_block
from portalazy._compiler.planning.plan import Plan


@dataclass(eq=False)
class Scope:
    """A list of statements that is being written, and the values that they have already computed."""

    level: int  # How often they run. UNIFORM: once per work-item. ROW: once per row tile. COLUMN: once per column.
    statements: list[Statement] = field(default_factory=list)
    known: dict[tuple[Node, int], Operand] = field(default_factory=dict)  # By node and index, or offset in a loop.


class SpecialCase(NamedTuple):
    """A condition that usually holds for a tile of columns, and under which its loop can be compiled to less."""

    test: Operand  # It is the same for all of a group's work-items.
    facts: Code  # Statements that tell the device's compiler what follows from it.


class LoopIndex(Expr):
    """An index on the vector axis that is a loop's counter plus a constant. `scope` is the body of that loop."""

    __slots__ = ("counter", "offset", "scope")

    def __init__(self, scope: Scope, counter: Counter, offset: int = 0) -> None:
        super().__init__((counter, " + ", offset) if offset else (counter,))
        self.scope, self.counter, self.offset = scope, counter, offset

    def __add__(self, offset: int) -> "LoopIndex":
        return LoopIndex(self.scope, self.counter, self.offset + offset)


Index = int | LoopIndex


def level_of(axes: int) -> int:
    """The outermost loop level at which a value with these axes can be computed."""
    return COLUMN if axes & COLUMN else axes


class KernelBuilder:
    """Collects the statements of `fold`, for `loop_nest.py` to put together, and what they need defined."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.declarations: list[Statement] = []
        self.scopes = {level: Scope(level) for level in (UNIFORM, ROW, COLUMN)}
        # What runs beside the sinks' own code: around each tile's column loop, and around each row tile.
        self.before_columns: list[Code] = []
        self.after_columns: list[Code] = []
        self.identities: list[Code] = []
        self.before_stores: list[Code] = []
        self.special_cases: dict[str, SpecialCase] = {}  # By the name of the variable that each one tests.
        self.kept = ""  # The variable that says whether a row keeps the current column. Empty if all do.
        self.local_arrays: dict[str, LocalArray] = {}
        self.shared_arrays: set[str] = set()  # The memory whose addresses may be the same for every row and column.
        self.functions: set[MathFunction] = set()
        self.needs_shuffles = False  # Whether the statements use the macros of helpers/shuffles.mako.
        self.square_transposes: dict[DType, str] = {}  # For the helper functions of row_squares.py, by their type.
        self._memory = Memory(plan)
        self._numbers = itertools.count()

    @property
    def unrolls_columns(self) -> bool:
        """Whether an iteration takes several columns, which is so for a short formula on a GPU."""
        return self.plan.column_unroll > 1 or self.plan.column_block > 0

    def lanes(self, varying: bool) -> int:
        return self.plan.lanes if varying else 1

    def type(self, dtype: DType, varying: bool) -> str:
        return dtype.c_name(self.lanes(varying))

    def fresh(self, stem: str, varying: bool = False) -> str:
        """Return a name that nothing else has. A `varying` name stands for one variable in each vector of rows."""
        return PerCopy(f"{stem}{next(self._numbers)}_@") if varying else Name(f"{stem}{next(self._numbers)}")

    def counter(self) -> Counter:
        return Counter(next(self._numbers))

    def function(self, name: str, dtype: DType, varying: bool) -> Callee:
        """A function of the math library, which the source will then define."""
        function = MathFunction(name, dtype, self.lanes(varying))
        self.functions.add(function)
        return Callee(f"{name}_{self.type(dtype, varying)}", dtype, function)

    def literal(self, value: float, dtype: DType, varying: bool = False) -> Operand:
        if not dtype.is_float:
            text = "(-9223372036854775807 - 1)" if value == -(2**63) else str(value)
            text = f"(i64){text}" if dtype == DType.INT64 else text
        else:
            with np.errstate(over="ignore"):
                rounded = np.dtype(dtype.label).type(value)
            if math.isfinite(rounded):
                text = f"{rounded!s}{'f' if dtype == DType.FLOAT32 else ''}"
            else:
                special = "NAN" if math.isnan(rounded) else "INFINITY" if rounded > 0 else "-INFINITY"
                text = special if dtype == DType.FLOAT32 else f"(double){special}"
        text = f"({text})" if text.startswith("-") else text
        return self.splat(text, dtype) if varying else text

    def splat(self, scalar: Operand, dtype: DType) -> Operand:
        """The same value for every row. A true condition is 1 in a scalar and -1 in a vector."""
        if self.plan.lanes == 1:
            return scalar
        return c("({})(-{})" if dtype == DType.BOOL else "({})({})", self.type(dtype, True), scalar)

    def convert(self, value: Operand, source: DType, target: DType, varying: bool) -> Operand:
        if source == target:
            return value
        if self.lanes(varying) == 1:
            return c("({}){}", target.c_name(), value)
        return self._converted(c("-{}", value) if source == DType.BOOL else value, target)

    def _converted(self, vector: Operand, target: DType) -> Expr:
        return Callee(f"convert_{self.type(target, True)}", target)(vector)

    def condition(self, comparison: Operand, compared: DType, varying: bool) -> Expr:
        """Convert the result of a comparison to a condition, whose lanes always have 32 bits.

        Comparing vectors of 64-bit values gives lanes of 64 bits, which must be narrowed.
        """
        wide = compared.size == 8 and self.lanes(varying) > 1
        return self._converted(comparison, DType.BOOL) if wide else c("({})", comparison)

    def mask(self, condition: Operand, chosen: DType, varying: bool) -> Operand:
        """Convert a condition to the test of a `?:`, whose lanes must be as wide as the values that it chooses."""
        wide = chosen.size == 8 and self.lanes(varying) > 1
        return self._converted(condition, DType.INT64) if wide else condition

    def if_kept(self, present: Operand, absent: Operand, dtype: DType) -> Operand:
        """The expression that is `present` for the rows that keep the current column, and `absent` for the others.

        It is a choice and not a product with 0 or 1, since an absent pair's value may be NaN.
        """
        return c("({} ? {} : {})", self.mask(self.kept, dtype, True), present, absent) if self.kept else present

    def lane(self, vector: Operand, lane: int) -> Operand:
        return vector if self.plan.lanes == 1 else c(f"({{}}).s{lane:x}", vector)

    def any(self, condition: Operand, varying: bool) -> Operand:
        """Whether a condition holds in some lane."""
        return condition if self.lanes(varying) == 1 else self.function("any", DType.BOOL, True)(condition)

    def copies(self, operand: Operand) -> list[Expr]:
        """The operand for each of a work-item's vectors of rows, or just once if it is the same for all."""
        expression = as_expr(operand)
        if PerCopy not in map(type, expression.references):
            return [expression]
        return [expression.substituted(in_copy(copy)) for copy in range(self.plan.unroll)]

    def unrolled(self, *code: Code) -> Body:
        """Repeat the statements for each of a work-item's vectors of rows, unless they are the same for all.

        All of the statements for the first vector come first, then all for the next.
        """
        body = flatten(*code)
        if PerCopy not in map(type, references_in(body)):
            return body
        return tuple([each for copy in range(self.plan.unroll) for each in substituted(body, in_copy(copy))])

    def loop(self, counter: str, count: Operand, *body: Code) -> For:
        """A loop from 0 to `count`, which the passes unroll as they see fit."""
        return for_(counter, 0, count, *body, unroll=Unroll.AUTO)

    def repeat(self, count: int, body: Callable[[Operand], Code], unroll: bool = True) -> Body:
        """`body` for each index below `count`. A short array gets constant indices, so it can live in registers."""
        if count == 1 or (unroll and count <= self.plan.unroll_width):
            return flatten(map(body, range(count)))
        counter = self.counter()
        return (self.loop(counter, count, body(counter)),)

    def ends_block(self, counter: Operand, count: Operand, dtype: DType) -> Expr | None:
        """The test that ends each block of terms, in a sum so long that it is added up in two levels."""
        if not (isinstance(count, int) and sum_block(count) and dtype.is_float):
            return None
        return c("({0} & {1}) == {1}", counter, sum_block(count) - 1)

    def over(self, width: int, level: int) -> Iterator[Index]:
        """The indices of a vector axis: each in turn if it is short, and else the counter of a loop.

        The loop joins its level only when it closes, so whatever its body hoists out comes before it.
        """
        if width <= self.plan.unroll_width:
            yield from range(width)
            return
        index = LoopIndex(Scope(level), self.counter())
        yield index
        self.scopes[level].statements.append(self.loop(index.counter, width, index.scope.statements))

    def scope(self, index: Index, level: int) -> Scope:
        """Where the statements for an index go: in its loop if it has one."""
        return index.scope if isinstance(index, LoopIndex) else self.scopes[level]

    def emit(self, scope: Scope, *code: Code) -> None:
        scope.statements += self.unrolled(*code)

    def array(
        self, stem: str, dtype: DType, length: int, varying: bool, *, copied: bool = True, local: bool = False
    ) -> Array:
        """Declare an array for each work-item. If it is `varying` and `copied`, each copy has elements of its own."""
        copies = self.plan.unroll if varying and copied else 0
        array = Array(Name(self.fresh(stem)), dtype, self.lanes(varying), length, copies)
        if local:
            in_group = length * (copies or 1) * self.plan.group_size
            self.local_arrays[f"{array.name}_all"] = LocalArray(dtype, in_group, array.lanes)
            array = replace(array, memory="local", stride=self.plan.group_size)
        elif not self.plan.registers:  # Otherwise register promotion places it, once it has seen how it is used.
            array = self._memory.place(array)
        self.declarations.append(Allocate(array))
        return array

    def registers(self, stem: str, dtype: DType, length: int) -> Array:
        """Declare an array for each row that stays in registers: every loop over it is unrolled in full."""
        array = Array(Name(self.fresh(stem)), dtype, 1, length, self.plan.unroll, "registers")
        self.declarations.append(Allocate(array))
        return array
