"""The raw material of a kernel: names, types, arrays, loops and the scopes that statements go to.

A value that varies over rows is a vector of `lanes` rows, and a work-item holds `unroll` of them. Its text has an `@`
where the number of the copy goes, and `KernelBuilder.unrolled` writes a statement out once for each copy.
"""

import itertools
import math
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from portalazy._compiler.codegen.passes import unrolling
from portalazy._compiler.codegen.passes.register_promotion import Allocation
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM, Node
from portalazy._compiler.ir.vector_ops import sum_block
from portalazy._compiler.planning.planner import Plan

_ALIGNMENT = 128
_COSTLY = re.compile(r"\b(?:for|if) \(|\b(?!fma_)\w+_(?:float|double)\w*\(")  # A loop, a branch, or a call but fma.


@dataclass(eq=False)
class Scope:
    """Statements, and the values that they have already computed."""

    stage: int  # UNIFORM: once per work-item. ROW: once per tile of rows. COLUMN: once per column.
    lines: list[str] = field(default_factory=list)
    known: dict[tuple[Node, int], str] = field(default_factory=dict)


class LoopIndex(NamedTuple):
    """A loop's counter plus a constant, on the vector axis."""

    scope: Scope
    counter: str
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.counter} + {self.offset}" if self.offset else self.counter


Index = int | LoopIndex
# Any vector, as a function from the text of an index to the text of that entry.
Reader = Callable[[str], str]


@dataclass(frozen=True)
class Array:
    """A work-item's own array. Call it with an index for the text of that entry."""

    name: str
    space: str  # Its address space's qualifier.
    element: str  # The C type of one lane.
    copies: int  # One for each vector of rows, or 0 if they share the array.
    stride: int  # Between entries, or 0 in private memory.

    def __call__(self, index: str) -> str:
        if not self.stride:
            return f"{self.name}[{scaled(index, 1)}]{'[@]' if self.copies else ''}"
        copy = [scaled("@", self.stride)] if self.copies else []
        return f"{self.name}[{added(scaled(index, (self.copies or 1) * self.stride), *copy)}]"

    def scalar(self, index: str) -> str:
        """One lane, counting through the whole array. Only where a group is one work-item."""
        return f"(({self.space}{self.element}*){self.name})[{index}]"


def stage_of(axes: int) -> int:
    return COLUMN if axes & COLUMN else axes


def scaled(index: object, factor: int) -> str:
    """The text of `index * factor`, kept readable."""
    text = str(index)
    if arithmetic := re.fullmatch(r"(\d+)(?: - (\d+))?", text):
        return str((int(arithmetic[1]) - int(arithmetic[2] or 0)) * factor)
    return text if factor == 1 else f"{text} * {factor}" if text.isidentifier() else f"({text}) * {factor}"


def added(*terms: object) -> str:
    """The text of a sum of indices, kept readable."""
    texts = [str(term) for term in terms]
    offset = sum(int(text) for text in texts if text.isdecimal())
    return " + ".join([text for text in texts if not text.isdecimal()] + ([str(offset)] if offset else [])) or "0"


class KernelBuilder:
    def __init__(self, plan: Plan, allocation: Allocation | None = None) -> None:
        """Where the Plan has registers, a draft without an `allocation` keeps every array private."""
        self.plan = plan
        self._allocation = allocation
        self.scopes = {stage: Scope(stage) for stage in (UNIFORM, ROW, COLUMN)}
        self.declarations: list[str] = []
        self.local_arrays: dict[str, tuple[str, int]] = {}  # The type and the length, by name.
        self.functions: set[tuple[str, DType, int]] = set()
        self.kept = ""  # The condition that a row keeps the current column, unless all do.
        self.workspace_bytes = 0  # Per work-item.
        self.private_arrays: list[tuple[Array, str, int, int]] = []  # Each with its type, length and bytes.
        self._private_bytes = 0
        self._numbers = itertools.count()

    def lanes(self, varying: bool) -> int:
        return self.plan.lanes if varying else 1

    def type(self, dtype: DType, varying: bool) -> str:
        return dtype.c_name(self.lanes(varying))

    def fresh(self, stem: str, varying: bool = False) -> str:
        return f"{stem}{next(self._numbers)}{'_@' if varying else ''}"

    def function(self, name: str, dtype: DType, varying: bool) -> str:
        self.functions.add((name, dtype, self.lanes(varying)))
        return f"{name}_{self.type(dtype, varying)}"

    def literal(self, value: float, dtype: DType, varying: bool = False) -> str:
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

    def splat(self, scalar: str, dtype: DType) -> str:
        """The same value for every row. A true condition is 1 in a scalar and -1 in a vector."""
        if self.plan.lanes == 1:
            return scalar
        return f"({self.type(dtype, True)})({'-' if dtype == DType.BOOL else ''}{scalar})"

    def convert(self, text: str, source: DType, target: DType, varying: bool) -> str:
        if source == target:
            return text
        if self.lanes(varying) == 1:
            return f"({target.c_name()}){text}"
        return f"convert_{self.type(target, True)}({'-' if source == DType.BOOL else ''}{text})"

    def condition(self, comparison: str, compared: DType, varying: bool) -> str:
        """A comparison as a condition. Between vectors, it has lanes as wide as what it compared."""
        wide = compared.size == 8 and self.lanes(varying) > 1
        return f"convert_{self.type(DType.BOOL, True)}({comparison})" if wide else f"({comparison})"

    def mask(self, condition: str, chosen: DType, varying: bool) -> str:
        """A condition as the test of `?:`, which needs lanes as wide as what it chooses."""
        wide = chosen.size == 8 and self.lanes(varying) > 1
        return f"convert_{self.type(DType.INT64, True)}({condition})" if wide else condition

    def if_kept(self, present: str, absent: str, dtype: DType) -> str:
        """A choice and not a product, since what is computed for an absent pair may be NaN."""
        return f"({self.mask(self.kept, dtype, True)} ? {present} : {absent})" if self.kept else present

    def copies(self, text: str) -> list[str]:
        return [text.replace("@", str(copy)) for copy in range(self.plan.unroll)] if "@" in text else [text]

    def unrolled(self, text: str) -> str:
        return "\n".join(self.copies(text))

    def block(self, header: str, body: str) -> str:
        return f"{header}{' ' if header else ''}{{\n{textwrap.indent(body, '    ')}\n}}"

    def loop(self, counter: str, count: int | str, body: str) -> str:
        """Left to themselves, drivers unroll whole nests of known length, and take a minute over a small network."""
        if self._allocation and (text := unrolling.for_registers(self._allocation, counter, count, body)):
            return text
        is_small = body.count("\n") < 24 and not _COSTLY.search(body)
        header = f"for (int {counter} = 0; {counter} < {count}; {counter}++)"
        return f"#pragma unroll {self.plan.loop_unroll if is_small else 1}\n{self.block(header, body)}"

    def in_blocks(self, counter: object, count: int | str, dtype: DType) -> str:
        """For a sum so long that it needs two levels, the test that ends each block of the lower. Else nothing."""
        if isinstance(count, str) or not sum_block(count) or not dtype.is_float:
            return ""
        mask = sum_block(count) - 1
        return f"({counter} & {mask}) == {mask}"

    def rarely(self, test: str, body: str, for_all_copies: bool = False) -> str:
        if for_all_copies:
            body = self.unrolled(self.block("", body) if self.plan.unroll > 1 else body)
        return self.block(f"if (RARELY({test}))", body)

    def repeat(self, count: int, body: Callable[[str], str], unroll: bool = True) -> str:
        """C for each index below `count`. Short arrays get constant indices, so that they can live in registers."""
        if count == 1 or (unroll and count <= self.plan.unroll_width):
            return "\n".join(body(str(index)) for index in range(count))
        counter = self.fresh("k")
        return self.loop(counter, count, body(counter))

    def over(self, width: int, stage: int) -> Iterator[Index]:
        """The indices of a vector axis: each in turn if it is short, and else the counter of a loop.

        The loop joins its stage only when it closes, so whatever its body hoists out comes before it.
        """
        if width <= self.plan.unroll_width:
            yield from range(width)
            return
        index = LoopIndex(Scope(stage), self.fresh("k"))
        yield index
        self.emit(self.loop(index.counter, width, "\n".join(index.scope.lines)), self.scopes[stage])

    def scope(self, index: Index, stage: int) -> Scope:
        return index.scope if isinstance(index, LoopIndex) else self.scopes[stage]

    def emit(self, text: str, scope: Scope) -> None:
        scope.lines.append(self.unrolled(text))

    def lane(self, vector: str, lane: int, varying: bool = True) -> str:
        return vector if self.lanes(varying) == 1 else f"({vector}).s{lane:x}"

    def any(self, condition: str, varying: bool) -> str:
        return condition if self.lanes(varying) == 1 else f"{self.function('any', DType.BOOL, True)}({condition})"

    def array(
        self, stem: str, dtype: DType, length: int, varying: bool, *, copied: bool = True, local: bool = False
    ) -> Array:
        """A work-item's own array: private while the Plan allows, and then in the workspace."""
        name, kind, items = self.fresh(stem), self.type(dtype, varying), self.plan.group_size
        copies = self.plan.unroll if varying and copied else 0
        size = length * (copies or 1) * dtype.size * self.lanes(varying)
        if not local and self._is_private(name, size):
            self._private_bytes += size
            self.declarations.append(f"{kind} {name}[{length}]{f'[{copies}]' if copies else ''};")
            self.private_arrays.append((Array(name, "", dtype.c_name(), copies, 0), kind, length, size))
            return self.private_arrays[-1][0]
        # A group's work-items interleave their entries, so that a GPU reads them together.
        if local:
            self.local_arrays[f"{name}_all"] = (kind, length * (copies or 1) * items)
            space, start = "IN_LOCAL ", f"{name}_all"
        else:
            space, start = "GLOBAL ", f"(GLOBAL {kind}*)(workspace + {self.workspace_bytes * items})"
            self.workspace_bytes += -(-size // _ALIGNMENT) * _ALIGNMENT
        self.declarations.append(f"{space}{kind}* {name} = {start} + ITEM_ID;")
        return Array(name, space, dtype.c_name(), copies, items)

    def _is_private(self, name: str, size: int) -> bool:
        if not self.plan.registers:
            return self._private_bytes + size <= self.plan.private_bytes
        return not self._allocation or (name not in self._allocation.in_workspace and size <= self.plan.private_bytes)
