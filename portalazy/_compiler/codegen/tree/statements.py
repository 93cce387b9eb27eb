"""The statements of a kernel, as an immutable tree.

Emitters build statements with the lower-case functions, which take any `Operand` and any nesting of statements. Passes
match on the classes, and go through a tree with `walk`, `references_in`, `substituted` and `transformed`. These recurse
only as deep as blocks are nested, which does not grow with the formula.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, TypeAlias

from portalazy._compiler.codegen.tree.arrays import Array
from portalazy._compiler.codegen.tree.expr import Expr, Name, Operand, Part, Replacement, as_expr, c


class Statement:
    __slots__ = ()

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """Its own expressions, without those of the statements inside it."""
        return ()

    @property
    def bodies(self) -> tuple[Body, ...]:
        return ()

    def substituted(self, replacement: Replacement) -> Self:
        """The statement with `Expr.substituted` applied to its own expressions."""
        return self

    def with_bodies(self, change: Callable[[Body], Body]) -> Self:
        return self


Body = tuple[Statement, ...]
# Statements in any nesting of lists. None stands for no statement.
Code: TypeAlias = "Statement | Iterable[Code] | None"


class Variable(NamedTuple):
    declarator: Expr  # A name, perhaps followed by the lengths of an array.
    value: Expr | None

    @property
    def name(self) -> Name:
        name = self.declarator.parts[0]
        assert isinstance(name, Name)
        return name


@dataclass(frozen=True, slots=True)
class Decl(Statement):
    type: str
    variables: tuple[Variable, ...]
    is_const: bool = False
    is_value: bool = False  # Whether it declares one value of the formula. Outlining may keep those in an array.

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple([each for variable in self.variables for each in variable if each is not None])

    def substituted(self, replacement: Replacement) -> Decl:
        variables = [
            Variable(declarator.substituted(replacement), value and value.substituted(replacement))
            for declarator, value in self.variables
        ]
        return Decl(self.type, tuple(variables), self.is_const, self.is_value)


@dataclass(frozen=True, slots=True)
class Allocate(Statement):
    """Declares one of the work-item's arrays."""

    array: Array


@dataclass(frozen=True, slots=True)
class Assign(Statement):
    target: Expr
    value: Expr
    operator: str = "="
    # Whether it stores a finished sum of a matrix product, into an array that the product does not read.
    is_result: bool = False

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.target, self.value

    def substituted(self, replacement: Replacement) -> Assign:
        target, value = self.target.substituted(replacement), self.value.substituted(replacement)
        return Assign(target, value, self.operator, self.is_result)


@dataclass(frozen=True, slots=True)
class Evaluate(Statement):
    """An expression that is evaluated for its effect, such as a call."""

    expression: Expr

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.expression,)

    def substituted(self, replacement: Replacement) -> Evaluate:
        return Evaluate(self.expression.substituted(replacement))


@dataclass(frozen=True, slots=True)
class Barrier(Statement):
    """Waits for the group's other work-items, and for what they have written to local memory."""


@dataclass(frozen=True, slots=True)
class Jump(Statement):
    keyword: Literal["break", "continue"]


@dataclass(frozen=True, slots=True)
class _Compound(Statement):
    body: Body

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)

    def with_bodies(self, change: Callable[[Body], Body]) -> Self:
        return replace(self, body=change(self.body))


@dataclass(frozen=True, slots=True)
class Block(_Compound):
    """A scope for the variables that its body declares."""


@dataclass(frozen=True, slots=True)
class IfDefined(_Compound):
    """Statements that exist only where the dialect defines a macro."""

    macro: str


@dataclass(frozen=True, slots=True)
class If(_Compound):
    test: Expr
    otherwise: Body = ()
    is_rare: bool = False  # Whether the test seldom holds.

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.test,)

    @property
    def bodies(self) -> tuple[Body, ...]:
        return self.body, self.otherwise

    def substituted(self, replacement: Replacement) -> If:
        return replace(self, test=self.test.substituted(replacement))

    def with_bodies(self, change: Callable[[Body], Body]) -> If:
        return replace(self, body=change(self.body), otherwise=change(self.otherwise))


class Unroll(enum.Enum):
    """How far to unroll a loop, where a number does not say it."""

    AUTO = "the unrolling passes choose"
    FULL = "a pragma asks for all iterations"
    REQUIRED = "all iterations, since the loop indexes registers; some compilers need them written out"


@dataclass(frozen=True, slots=True)
class For(_Compound):
    """Any loop. One that has only a test is a `while`."""

    start: Decl | None
    test: Expr
    step: Expr | None
    unroll: int | Unroll | None = None  # None leaves it to the device's compiler.
    values: range | None = None  # Those of its counter, if they are constants.
    # For a loop over rows or columns, the variable that says where it is. That is never negative, and never repeats.
    position: str = ""

    @property
    def counter(self) -> Name | None:
        return self.start.variables[0].name if self.start else None

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return *(self.start.expressions if self.start else ()), self.test, *([self.step] if self.step else ())

    def substituted(self, replacement: Replacement) -> For:
        start, step = (each and each.substituted(replacement) for each in (self.start, self.step))
        return replace(self, start=start, test=self.test.substituted(replacement), step=step)  # type: ignore[arg-type]


class Function(NamedTuple):
    """A function that is never inlined, and returns nothing."""

    name: str
    parameters: tuple[str, ...]  # Their declarations.
    body: Body


def flatten(*code: Code) -> Body:
    found: list[Statement] = []
    for each in code:
        if isinstance(each, Statement):
            found.append(each)
        elif each is not None:
            found += flatten(*each)
    return tuple(found)


def variables(type: str, *pairs: tuple[str, Operand | None], **values: Operand | None) -> Decl:
    """Declare variables, each given as a keyword or as a name with its first value. None leaves one without."""
    return Decl(type, _variables((*pairs, *values.items())))


def constants(type: str, *pairs: tuple[str, Operand], **values: Operand) -> Decl:
    return Decl(type, _variables((*pairs, *values.items())), is_const=True)


def formula_value(type: str, name: str, value: Operand, is_const: bool = True) -> Decl:
    return Decl(type, (Variable(as_expr(name), as_expr(value)),), is_const, is_value=True)


def _variables(pairs: Iterable[tuple[str, Operand | None]]) -> tuple[Variable, ...]:
    return tuple(Variable(as_expr(name), None if value is None else as_expr(value)) for name, value in pairs)


def assign(target: Operand, value: Operand, operator: str = "=", *, is_result: bool = False) -> Assign:
    return Assign(as_expr(target), as_expr(value), operator, is_result)


def evaluate(expression: Operand) -> Evaluate:
    return Evaluate(as_expr(expression))


def block(*body: Code) -> Block:
    return Block(flatten(*body))


def if_(test: Operand, *body: Code, otherwise: Code = None) -> If:
    return If(flatten(*body), as_expr(test), flatten(otherwise))


def rarely(test: Operand, *body: Code, otherwise: Code = None) -> If:
    return If(flatten(*body), as_expr(test), flatten(otherwise), is_rare=True)


def for_(
    counter: str,
    start: Operand,
    end: Operand,
    *body: Code,
    step: Operand | None = None,
    type: str = "int",
    unroll: int | Unroll | None = None,
    position: str = "",
) -> For:
    """A loop that counts from `start` up to `end`, which it leaves out."""
    values = None
    if isinstance(start, int) and isinstance(end, int) and isinstance(step, int | None):
        values = range(start, end, step or 1)
    advance = c("{}++", counter) if step is None else c("{} += {}", counter, step)
    test = c("{} < {}", counter, end)
    return For(flatten(*body), variables(type, (counter, start)), test, advance, unroll, values, position)


def loop(
    start: Decl | None, test: Operand, step: Operand, *body: Code, unroll: int | None = None, position: str = ""
) -> For:
    """A `for` with any header."""
    return For(flatten(*body), start, as_expr(test), as_expr(step), unroll, position=position)


def while_(test: Operand, *body: Code) -> For:
    return For(flatten(*body), None, as_expr(test), None)


def walk(body: Body) -> list[Statement]:
    """Every statement of the tree, in the order in which they are printed."""
    found = []
    for statement in body:
        found.append(statement)
        for inner in statement.bodies:
            found += walk(inner)
    return found


def references_in(body: Body) -> list[Part]:
    """The `references` of every expression in the tree."""
    return [part for statement in walk(body) for expression in statement.expressions for part in expression.references]


def arrays_in(body: Body) -> list[Array]:
    """The arrays that a kernel's body declares. They are all at its top level."""
    return [statement.array for statement in body if isinstance(statement, Allocate)]


def substituted(body: Body, replacement: Replacement) -> Body:
    """The tree with `Expr.substituted` applied to all of its expressions."""

    def inside(inner: Body) -> Body:
        return tuple([statement.substituted(replacement).with_bodies(inside) for statement in inner])

    return inside(body)


def transformed(body: Body, rule: Callable[[Statement], Code]) -> Body:
    """The tree with each statement replaced by what `rule` makes of it, from the inside out."""

    def inside(inner: Body) -> Body:
        return flatten(*[rule(statement.with_bodies(inside)) for statement in inner])

    return inside(body)
