"""Cuts a long kernel into short functions, so that compiling it takes time linear in its length.

A C compiler's time grows with the square of a function's length, and of the number of values that are alive at once.
So runs of statements become functions that are never inlined, and a value that leaves its run lives in an array.
The arithmetic is the same, to the bit. A statement that needs a variable which cannot be passed stays where it is.
"""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from portalazy._compiler.codegen.memory import Memory
from portalazy._compiler.codegen.tree.arrays import Array
from portalazy._compiler.codegen.tree.expr import Counter, Element, Expr, Name, Part, c, joined
from portalazy._compiler.codegen.tree.printer import group_start, line_count
from portalazy._compiler.codegen.tree.statements import (
    Allocate,
    Assign,
    Block,
    Body,
    Code,
    Decl,
    Evaluate,
    For,
    Function,
    If,
    Statement,
    arrays_in,
    assign,
    evaluate,
    references_in,
    substituted,
    transformed,
    variables,
    walk,
)
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.planning.plan import Plan

_MOST_VALUES, _MOST_LOOPS = 3000, 250  # In a kernel that stays whole.
_LONGEST_RUN, _SHORTEST_RUN = 128, 8  # In lines.
_MOST_CONSTANTS = 200
_VISIBLE_EVERYWHERE = ("INFINITY", "NAN")


@dataclass(frozen=True)
class _Run(Block):
    """Statements that will become a function."""

    needs: tuple[Name, ...]  # What they take from the kernel, apart from the formula's values.


def outline(body: Body, plan: Plan, passable: Mapping[str, str]) -> tuple[Body, tuple[Function, ...]]:
    """The body, and the functions that it now calls. `passable` declares the variables that those may take."""
    statements = list(walk(body))
    types = {each.variables[0].name: each.type for each in statements if isinstance(each, Decl) and each.is_value}
    if len(types) <= _MOST_VALUES and sum(isinstance(each, For) for each in statements) <= _MOST_LOOPS:
        return body, ()
    # A function that is handed an array in local memory reads other memory on PoCL.
    arrays = {array.name: array for array in arrays_in(body) if array.memory != "local"}
    counters: dict[str, str] = {
        name: f"const int {name}" for each in statements for name in _declared(each) if type(name) is Counter
    }
    passable = {**passable, **counters}
    body = _Grouper(types, {*passable, *arrays}).grouped(body)

    value_arrays, places = _places(_shared_values(body, types), plan, Memory(plan, arrays_in(body)))
    arrays |= {array.name: array for array in value_arrays}
    functions: list[Function] = []

    def stored(statement: Statement) -> Statement:
        if isinstance(statement, Decl) and statement.is_value and statement.variables[0].name in places:
            return assign(*statement.expressions)  # type: ignore[arg-type]
        return statement

    def called(run: Statement) -> Code:
        if not isinstance(run, _Run):
            return run
        used = (name for name in _names_in(run.body) if any(name == array.name for array in value_arrays))
        function, arguments = _function(f"outlined{len(functions)}", run.body, [*run.needs, *used], passable, arrays)
        functions.append(function)
        return evaluate(c(f"NOT_INLINED({function.name})({{}})", joined(", ", arguments)))

    body = substituted(transformed(body, stored), lambda part: places.get(part) if isinstance(part, Name) else None)
    body = transformed(body, called)
    end = max((position + 1 for position, each in enumerate(body) if isinstance(each, Allocate)), default=0)
    return (*body[:end], *map(Allocate, value_arrays), *body[end:]), tuple(functions)


def without_const(body: Body, functions: tuple[Function, ...]) -> tuple[Body, tuple[Function, ...]]:
    """Drop `const` from the formula's values, if there are many.

    clang evaluates a `const` by recursion through those before it, and a long chain overflows the caller's stack.
    """

    def is_constant(statement: Statement) -> bool:
        return isinstance(statement, Decl) and statement.is_value and statement.is_const

    def plain(statement: Statement) -> Statement:
        if isinstance(statement, Decl) and statement.is_value:
            return Decl(statement.type, statement.variables, is_const=False, is_value=True)
        return statement

    if sum(sum(map(is_constant, walk(each))) for each in (body, *(f.body for f in functions))) <= _MOST_CONSTANTS:
        return body, functions
    return transformed(body, plain), tuple(each._replace(body=transformed(each.body, plain)) for each in functions)


class _Grouper:
    """Finds the runs of statements that can move to a function."""

    def __init__(self, values: Mapping[Name, str], passable: set[str]) -> None:
        self._values, self._passable = values, passable

    def grouped(self, body: Body) -> Body:
        found: list[Statement] = []
        start = 0
        while start < len(body):
            end, lines, needs = start, 0, dict[Name, None]()
            while lines < _LONGEST_RUN and end < len(body) and (more := self._needs(body[end])) is not None:
                end, lines, needs = end + 1, lines + line_count((body[end],)), needs | more
            if end == start:  # It cannot move as a whole, but parts of its body may.
                found.append(body[start].with_bodies(self.grouped))
            else:
                found += [_Run(body[start:end], tuple(needs))] if lines >= _SHORTEST_RUN else body[start:end]
            start = max(end, start + 1)
        return tuple(found)

    def _needs(self, statement: Statement) -> dict[Name, None] | None:
        """The arguments that a function would need for the statement, in order, or None if it cannot move."""
        if not self._may_move(statement):
            return None
        names = [name for name in _free_names((statement,), set()) if name not in self._values]
        needs = dict.fromkeys(name for name in names if name not in _VISIBLE_EVERYWHERE)
        return needs if self._passable.issuperset(needs) else None

    def _may_move(self, statement: Statement) -> bool:
        if isinstance(statement, Decl):
            return statement.is_value  # Later statements would miss any other variable.
        if isinstance(statement, Assign | Evaluate):
            return any(name in self._values for name in _names_in((statement,)))
        if not (isinstance(statement, For) or (isinstance(statement, If) and not statement.otherwise)):
            return False
        is_short = line_count(statement.body) + 2 <= _LONGEST_RUN
        return is_short and all(
            isinstance(each, Decl | Assign | Evaluate | Block | For | If) for each in walk(statement.body)
        )


def _declared(statement: Statement) -> list[Name]:
    declaration = statement.start if isinstance(statement, For) else statement
    return [variable.name for variable in declaration.variables] if isinstance(declaration, Decl) else []


def _name(part: Part) -> Name | None:
    return part.array if isinstance(part, Element) else part if isinstance(part, Name) else None


def _names_in(body: Body) -> Iterator[Name]:
    return filter(None, map(_name, references_in(body)))


def _own_names(statement: Statement) -> Iterator[Name]:
    return filter(None, (_name(part) for expression in statement.expressions for part in expression.references))


def _free_names(body: Body, declared: set[Name]) -> Iterator[Name]:
    """The names that the statements use and do not declare themselves."""
    declared = set(declared)
    for statement in body:
        visible = set(declared) if isinstance(statement, For) else declared
        visible.update(_declared(statement))
        yield from (name for name in _own_names(statement) if name not in visible)
        for inner in statement.bodies:
            yield from _free_names(inner, visible)


def _shared_values(body: Body, types: Mapping[Name, str]) -> dict[str, list[Name]]:
    """By type, the values that do not stay inside one run."""
    mentions = collections.Counter[Name]()

    def count(statements: Body) -> None:
        for statement in statements:
            if isinstance(statement, _Run):
                mentions.update(set(_names_in(statement.body)))
                continue
            mentions.update(_own_names(statement))
            for inner in statement.bodies:
                count(inner)

    count(body)
    by_type = collections.defaultdict(list)
    for name, kind in types.items():
        if mentions[name] > 1:
            by_type[kind].append(name)
    return by_type


def _places(by_type: Mapping[str, list[Name]], plan: Plan, memory: Memory) -> tuple[list[Array], dict[Name, Expr]]:
    """An array for each type, and the element that holds each value."""
    meanings = {dtype.c_name(lanes): (dtype, lanes) for lanes in (plan.lanes, 1) for dtype in DType}
    arrays, places = list[Array](), dict[Name, Expr]()
    for kind, names in by_type.items():
        arrays.append(memory.place(Array(Name(f"values_{kind}"), *meanings[kind], len(names))))
        places |= {name: arrays[-1](index) for index, name in enumerate(names)}
    return arrays, places


def _function(
    name: str, body: Body, needs: list[Name], passable: Mapping[str, str], arrays: Mapping[Name, Array]
) -> tuple[Function, list[str]]:
    """The function, and the arguments to call it with."""
    parameters: dict[str, str] = {}
    addresses = []
    for needed in dict.fromkeys(needs):
        array = arrays.get(needed)
        if array is None or array.is_private:
            parameters[needed] = array.declarator if array else passable[needed]
        else:  # As arguments, the addresses of thousands of arrays would all be alive at once.
            addresses.append(variables(f"GLOBAL {array.type}*", (needed, f"{group_start(array)} + item")))
    if addresses:
        parameters |= {"workspace": "GLOBAL uchar* workspace", "ITEM_ID": "const int item"}
    return Function(name, tuple(parameters.values()), (*addresses, *body)), list(parameters)
