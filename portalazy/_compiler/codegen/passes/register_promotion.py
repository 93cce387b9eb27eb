"""Chooses which of a work-item's arrays a GPU keeps in registers, and moves the others to the workspace.

Registers cannot be indexed. A private array lives in them only if every loop over it is unrolled in full, and if there
is room. Otherwise the driver puts it in scratch memory, for every work-item that the device can hold.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from portalazy._compiler.codegen.column_loop import COLUMN_COUNTER
from portalazy._compiler.codegen.memory import Memory
from portalazy._compiler.codegen.tree.arrays import Array
from portalazy._compiler.codegen.tree.expr import Callee, Counter, Element, LaneCast, Name, Operand, Part
from portalazy._compiler.codegen.tree.statements import (
    Allocate,
    Assign,
    Barrier,
    Body,
    For,
    If,
    Statement,
    arrays_in,
    substituted,
)
from portalazy._compiler.planning.plan import Plan

# Beyond this many statements a kernel takes seconds to compile, and outgrows the instruction cache.
_MOST_UNROLLED = 5000
_STATEMENTS_IN_A_CALL = 20
_GUESSED_ITERATIONS = 8
# Beside a sum of so many terms, a few moves of its result cost little: see `Allocation.shifted`.
_LEAST_SHIFTED = 16


class Allocation(NamedTuple):
    in_registers: frozenset[str] = frozenset()  # The arrays that loops index, and that stay in registers even so.
    in_workspace: frozenset[str] = frozenset()
    unrolled: frozenset[str] = frozenset()  # The counters of the loops to write out.
    # The counters of loops over a matrix product's tiles. Such a loop stays, and shifts its results into place.
    shifted: frozenset[str] = frozenset()


@dataclass(eq=False)
class _Loop:
    counter: str | None
    iterations: int  # 0 if the loop cannot be written out.
    first: int  # The position of its header among all statements.
    last: int = 0
    longest_inner: int = 0  # The most iterations of a loop inside it.


class _Located(NamedTuple):
    statement: Statement
    loops: tuple[_Loop, ...]  # Around it, outermost first.
    is_rare: bool


@dataclass
class _Usage:
    """How a kernel uses one array."""

    words: int
    positions: list[int] = field(default_factory=list)  # Of the statements that use it.
    counters: set[str] = field(default_factory=set)  # Of the loops that must be written out for it.
    shifts: set[str] = field(default_factory=set)  # Of the loops that only store a product's results in it.
    is_dynamic: bool = False  # Whether some index is unknown even with every loop unrolled.
    accesses: int = 0  # An estimate, as the kernel runs.
    is_hot: bool = False  # Whether it is used for every column.


def allocate(body: Body, plan: Plan) -> Allocation:
    """Give the Plan's registers to the arrays that are used most often for their size."""
    sizes = {array.name: array.size for array in arrays_in(body) if array.is_private}
    if not (plan.registers and sizes):
        return Allocation()
    statements: list[_Located] = []
    _locate(body, (), False, statements)
    usages = {name: _Usage(-(-size // 4)) for name, size in sizes.items()}
    for position, located in enumerate(statements):
        _note_uses(located, position, usages, plan.tile)
    looped = {name: usage for name, usage in usages.items() if usage.counters | usage.shifts and not usage.is_dynamic}
    pressure, in_workspace, unrolled = [0] * len(statements), set(), set[str]()

    room = plan.private_bytes
    for name, usage in usages.items():
        if name in looped:
            continue
        if sizes[name] > room:
            in_workspace.add(name)
            continue
        room -= sizes[name]
        for position in () if usage.is_dynamic else _live_range(usage, statements):
            pressure[position] += usage.words

    for name, usage in sorted(looped.items(), key=lambda item: -item[1].accesses / item[1].words):
        # Registers limit how many work-items run at once, and an array that is used once in a tile is worth fewer.
        live, budget = _live_range(usage, statements), plan.registers if usage.is_hot else plan.registers // 2
        fits = all(pressure[position] + usage.words <= budget for position in live)
        if fits and _growth(statements, unrolled | usage.counters) <= _MOST_UNROLLED:
            unrolled |= usage.counters
            for position in live:
                pressure[position] += usage.words
        else:
            in_workspace.add(name)
    in_registers = frozenset(looped.keys() - in_workspace)
    shifted = frozenset(counter for name in in_registers for counter in looped[name].shifts)
    return Allocation(in_registers, frozenset(in_workspace), frozenset(unrolled), shifted)


def placed_arrays(body: Body, allocation: Allocation, plan: Plan) -> list[Array]:
    """The arrays of a body, each in the place that `spill` gives it."""
    if not plan.registers:
        return arrays_in(body)
    memory = Memory(plan)
    return [
        (memory.spill if array.name in allocation.in_workspace else memory.place)(array) if array.is_private else array
        for array in arrays_in(body)
    ]


def spill(body: Body, allocation: Allocation, plan: Plan) -> Body:
    """Move the arrays that do not stay in private memory to the workspace."""
    pairs = zip(arrays_in(body), placed_arrays(body, allocation, plan), strict=True)
    moved = {new.name: new for old, new in pairs if new != old}

    def redirect(part: Part) -> Operand | None:
        if isinstance(part, Element) and part.array in moved:
            return moved[part.array](part.index, part.copy or 0)
        return moved[part.array].lane_cast() if isinstance(part, LaneCast) and part.array in moved else None

    if not moved:
        return body
    return tuple(
        Allocate(moved.get(statement.array.name, statement.array)) if isinstance(statement, Allocate) else statement
        for statement in substituted(body, redirect)
    )


def _locate(body: Body, around: tuple[_Loop, ...], is_rare: bool, found: list[_Located]) -> None:
    """Add every statement to `found`, with the loops and rare branches around it."""
    for statement in body:
        found.append(_Located(statement, around, is_rare))
        if isinstance(statement, For):
            iterations = len(statement.values or ()) if isinstance(statement.counter, Counter) else 0
            loop = _Loop(statement.counter, iterations, len(found) - 1)
            for outer in around:
                outer.longest_inner = max(outer.longest_inner, iterations)
            _locate(statement.body, (*around, loop), is_rare, found)
            loop.last = len(found) - 1
        elif isinstance(statement, If):
            _locate(statement.body, around, is_rare or statement.is_rare, found)
            _locate(statement.otherwise, around, is_rare, found)
        else:
            for inner in statement.bodies:
                _locate(inner, around, is_rare, found)


def _own_references(statement: Statement) -> list[Part]:
    return [part for expression in statement.expressions for part in expression.references]


def _note_uses(located: _Located, position: int, usages: dict[Name, _Usage], tile: int) -> None:
    statement, loops, is_rare = located
    result = statement.target.parts[0] if isinstance(statement, Assign) and statement.is_result else None
    for part in _own_references(statement):
        if isinstance(part, LaneCast):
            usages[part.array].is_dynamic = True
        if not isinstance(part, Element):
            continue
        usage, names = usages[part.array], {each for each in part.index.references if isinstance(each, Name)}
        usage.is_dynamic |= bool(names - {loop.counter for loop in loops if loop.iterations})
        is_shifted = (
            part is result and loops and names == {loops[-1].counter} and loops[-1].longest_inner >= _LEAST_SHIFTED
        )
        (usage.shifts if is_shifted else usage.counters).update(names)
        usage.positions.append(position)
        columns = 1 if is_rare else tile
        usage.accesses += math.prod(
            columns if loop.counter == COLUMN_COUNTER else loop.iterations or _GUESSED_ITERATIONS for loop in loops
        )
        usage.is_hot |= not is_rare and any(loop.counter == COLUMN_COUNTER for loop in loops)


def _live_range(usage: _Usage, statements: list[_Located]) -> range:
    """From an array's first use to its last, and through the whole of any loop that lies around only one of the two."""
    if not usage.positions:
        return range(0)
    first, last = usage.positions[0], usage.positions[-1]
    crossed = set(statements[first].loops) ^ set(statements[last].loops)
    return range(min([first, *(loop.first for loop in crossed)]), max([last, *(loop.last for loop in crossed)]) + 1)


def _growth(statements: list[_Located], unrolled: Collection[str]) -> int:
    """The number of statements that writing out these loops adds."""
    growth = 0
    for statement, loops, _ in statements:
        if copies := math.prod(loop.iterations for loop in loops if loop.counter in unrolled) - 1:
            growth += copies * _size(statement)
    return growth


def _size(statement: Statement) -> int:
    called = (part.math for part in _own_references(statement) if isinstance(part, Callee) and part.dtype.is_float)
    if isinstance(statement, Barrier) or any(each and each.name not in ("fma", "fabs", "relu") for each in called):
        return _STATEMENTS_IN_A_CALL
    return 0 if statement.bodies else 1
