"""Writes out the loops over arrays that a GPU keeps in registers, and gives every other loop its pragma.

Iterations are written out one after another, since Intel's compiler ignores a pragma that asks for so many.
"""

from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise

from portalazy._compiler.codegen.passes.register_promotion import Allocation
from portalazy._compiler.codegen.tree.expr import Callee, Counter, Element, Name, Operand, Part, as_expr, c
from portalazy._compiler.codegen.tree.printer import line_count
from portalazy._compiler.codegen.tree.statements import (
    Assign,
    Body,
    Code,
    Decl,
    For,
    If,
    IfDefined,
    Statement,
    Unroll,
    arrays_in,
    assign,
    block,
    constants,
    evaluate,
    flatten,
    references_in,
    substituted,
    transformed,
    walk,
)
from portalazy._compiler.planning.gpu_tiles import TiledPlan
from portalazy._compiler.planning.plan import Plan

_MOST_REORDERED = 32  # Iterations whose loads may all start at once.
_KEEP_ORDER = IfDefined((evaluate("KEEP_ORDER()"),), "KEEP_ORDER")
_MOST_SMALL_LINES = 24


def unroll_for_registers(body: Body, allocation: Allocation, shared_arrays: Collection[str]) -> Body:
    """Make every index into `allocation.in_registers` a constant."""
    in_memory = {*shared_arrays, *allocation.in_workspace}

    def inside(statements: Body, position: str) -> Body:
        return flatten(*[rewritten(statement, position) for statement in statements])

    def rewritten(statement: Statement, position: str) -> Code:
        """`position` is that of the nearest loop over rows or columns, unless a written-out loop is nearer."""
        if not isinstance(statement, For):
            return statement.with_bodies(lambda inner: inside(inner, position))
        is_shifted = statement.counter in allocation.shifted
        if statement.counter in allocation.unrolled or (not is_shifted and _indexes(statement, allocation)):
            return _written_out(replace(statement, body=inside(statement.body, "")), position, in_memory)
        loop = replace(statement, body=inside(statement.body, statement.position or position))
        return _with_shifted_stores(loop, allocation.in_registers) if is_shifted else loop

    return inside(body, "") if allocation.in_registers else body


def choose_pragmas(body: Body, plan: Plan) -> Body:
    """Settle how far each loop is unrolled.

    Left to themselves, drivers unroll whole nests of known length, and take a minute over a small network.
    """
    in_registers = {array.name for array in arrays_in(body) if array.memory == "registers"}
    is_written_out = isinstance(plan, TiledPlan) and plan.is_written_out

    def settled(loop: Statement) -> Code:
        if not isinstance(loop, For) or loop.unroll not in (Unroll.AUTO, Unroll.REQUIRED):
            return loop
        if loop.unroll is Unroll.AUTO and not (in_registers and _uses_any(loop.body, in_registers)):
            return replace(loop, unroll=plan.loop_unroll if plan.loop_unroll > 1 and _is_small(loop.body) else 1)
        if is_written_out and loop.values and loop.counter:
            return [block(constants("int", (loop.counter, value)), loop.body) for value in loop.values]
        return replace(loop, unroll=Unroll.FULL)

    return transformed(body, settled)


def _uses_any(body: Body, arrays: Collection[str]) -> bool:
    return any(isinstance(part, Element) and part.array in arrays for part in references_in(body))


def _is_small(body: Body) -> bool:
    """Whether the statements are few, with no loop, no branch, and no call on floats but to `fma`."""
    if line_count(body) > _MOST_SMALL_LINES or any(isinstance(statement, For | If) for statement in walk(body)):
        return False
    callees = (part for part in references_in(body) if isinstance(part, Callee) and part.dtype.is_float)
    return all(callee.math and callee.math.name == "fma" for callee in callees)


def _indexes(loop: For, allocation: Allocation) -> bool:
    """Whether a loop that the allocation has not seen runs over an array in registers, as saving its state does."""
    if not (isinstance(loop.counter, Counter) and loop.values):
        return False
    elements = (part for part in references_in(loop.body) if isinstance(part, Element))
    return any(each.array in allocation.in_registers and each.index == as_expr(loop.counter) for each in elements)


def _iterations(loop: For, body: Body) -> list[Body]:
    """The statements once for each value of the loop's counter."""
    counter = loop.counter

    def at(value: int) -> Body:
        return substituted(body, lambda part: value if isinstance(part, Name) and part == counter else None)

    return [at(value) for value in loop.values or ()]


def _written_out(loop: For, position: str, in_memory: Collection[str]) -> Code:
    """All the iterations of a loop, one after another.

    Every weight then has a fixed address. Compilers would load them all ahead of the loop around, or once for two
    products, and run out of registers. An offset that they cannot know to be 0 keeps each load in its place.
    """
    assert isinstance(loop.counter, Counter)

    def offset(part: Part) -> Operand | None:
        return c("({} + zero)", part) if isinstance(part, Name) and part in in_memory else None

    body = substituted(loop.body, offset) if position else loop.body
    scoped = (block(body),) if any(isinstance(statement, Decl) for statement in body) else body
    code: list[Code] = []
    for number, iteration in enumerate(_iterations(loop, scoped)):
        code += [_KEEP_ORDER, iteration] if number and number % _MOST_REORDERED == 0 else [iteration]
    if body == loop.body:
        return code
    return block(constants("int", zero=f"(int)(({position} + {loop.counter.number}) >> 62) * 4"), code)


def _with_shifted_stores(loop: For, in_registers: Collection[str]) -> Code:
    """The loop, with each iteration's results stored in the last one's place, after the earlier ones have moved down.

    Writing out a whole layer of a network takes seconds to compile, and only the stores need constant indices. The
    array is cleared first, or what it held for the last column would seem to be needed until now.
    """
    stores, others = [], []
    for statement in loop.body:
        if isinstance(statement, Assign) and statement.is_result and _array_of(statement) in in_registers:
            stores.append(statement)
        else:
            others.append(statement)
    each = [[store for store in body if isinstance(store, Assign)] for body in _iterations(loop, tuple(stores))]
    clears = [assign(store.target, 0) for iteration in each for store in iteration]
    moves = [assign(old.target, new.target) for pair in pairwise(each) for old, new in zip(*pair, strict=True)]
    return clears, replace(loop, body=(*others, *moves, *each[-1]), unroll=1)


def _array_of(store: Assign) -> Part:
    first = store.target.parts[0]
    return first.array if isinstance(first, Element) else first
