"""C expressions: text in which the variables, array elements and calls stay recognisable.

An expression is a flat sequence of parts, and knows nothing of precedence: its author writes the parentheses. Build one
with `c`, from a pattern and the operands for its holes:

    c("{} * tile_length + {}", array(k), 3)

An operand is an `Expr`, an integer, or a `str` of hand-written C. An `Expr` cannot go into an f-string, because the
passes would lose sight of what it reads.

A work-item holds `Plan.unroll` vectors of rows, and most statements are written once for each of these copies. Until
then, `@` stands for the number of the copy, alone or inside a name such as `row_@`.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple, NoReturn

from portalazy._compiler.ir.dtypes import DType

_HOLE = re.compile(r"\{(\w*)\}")
# Not a member after a dot, the suffix of a number, or a function that is being called.
_WORD = re.compile(r"(?<![\w.@])([A-Za-z_@][\w@]*+)(?!\()")
_TYPE_WORD = re.compile(r"(?:u?int|i64|long|float|double)\d*|const")


class Name(str):
    """A variable, a pointer, or a macro that stands for a value."""

    __slots__ = ()


class Counter(Name):
    """A loop counter whose name no other variable has, so that a pass may replace it by a constant."""

    number: int

    def __new__(cls, number: int) -> Counter:
        counter = super().__new__(cls, f"k{number}")
        counter.number = number
        return counter


class PerCopy(str):
    """A name with `@` in it, or `@` alone."""

    __slots__ = ()


class MathFunction(NamedTuple):
    """A function of the math library."""

    name: str
    dtype: DType
    lanes: int


@dataclass(frozen=True, slots=True)
class Callee:
    """A function of the math library, or a helper. Call it with operands for the expression that calls it."""

    text: str
    dtype: DType  # Of the values that it works on.
    math: MathFunction | None = None

    def __call__(self, *arguments: Operand) -> Expr:
        return Expr((self, "(", *joined(", ", arguments).parts, ")"))


class Element(NamedTuple):
    """An element of a private array. Its indices are kept apart, so that a pass can move the array elsewhere."""

    array: Name
    index: Expr  # type: ignore[assignment]  # It hides a method of tuples that nothing needs.
    copy: Expr | None  # The second index, if the array has an element for each copy.


@dataclass(frozen=True, slots=True)
class LaneCast:
    """The cast of an address in a private array to a pointer to single lanes."""

    array: Name
    lane_type: str


# A plain `str` is text that no pass cares about: operators, types and literals.
Part = str | int | Callee | Element | LaneCast


class Expr:
    """`references` has the names, elements, casts and callees among its `parts`, from left to right.

    The references of an element's indices follow the element.
    """

    __slots__ = ("parts", "references")

    def __init__(self, parts: tuple[Part, ...]) -> None:
        self.parts = parts
        references: list[Part] = []
        for part in parts:
            if type(part) is Element:
                references += (part, *part.index.references, *(part.copy.references if part.copy else ()))
            elif type(part) is not str and type(part) is not int:
                references.append(part)
        self.references: tuple[Part, ...] = tuple(references)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.parts == other.parts

    def __hash__(self) -> int:
        return hash(self.parts)

    def __repr__(self) -> str:
        return f"Expr{self.parts}"

    def __format__(self, specification: str) -> NoReturn:
        raise TypeError("An expression does not go into a string. Pass it to `c`, or print it with `printer.text`.")

    def substituted(self, replace: Replacement) -> Expr:
        """The expression with each reference that `replace` gives an operand for replaced by it, indices first."""
        if not self.references:
            return self
        parts: list[Part] = []
        for part in self.parts:
            if type(part) is str:
                parts.append(part)
                continue
            if type(part) is Element:
                part = Element(
                    part.array, part.index.substituted(replace), part.copy and part.copy.substituted(replace)
                )
            new = replace(part)
            if new is None or type(new) is Name:
                parts.append(new or part)
            else:
                parts += _parts(new)
        return Expr(tuple(parts))


Operand = Expr | str | int
Replacement = Callable[[Part], Operand | None]


def as_expr(operand: Operand) -> Expr:
    return operand if isinstance(operand, Expr) else _leaf(operand)


def c(pattern: str, /, *operands: Operand | Callee, **named: Operand | Callee) -> Expr:
    """The C expression `pattern`, with its holes filled as `str.format` would: `{}`, `{0}` or `{name}`."""
    first, rest = _split_at_holes(pattern)
    parts = list(first)
    for hole, after in rest:
        parts += _parts(operands[hole] if isinstance(hole, int) else named[hole])
        parts += after
    return Expr(tuple(parts))


def joined(separator: str, operands: Iterable[Operand]) -> Expr:
    parts: list[Part] = []
    for operand in operands:
        parts += (separator, *_parts(operand))
    return Expr(tuple(parts[1:]))


def is_variable(operand: Operand) -> bool:
    parts = _parts(operand)
    return len(parts) == 1 and isinstance(parts[0], Name | PerCopy)


def scaled(index: Operand, factor: int) -> Operand:
    """`index * factor`, worked out if the index is a constant."""
    match _parts(index):
        case (int(constant),):
            return constant * factor
        case _ if factor == 1:
            return index
        case (Name(),):
            return c("{} * {}", index, factor)
    return c("({}) * {}", index, factor)


def added(*terms: Operand) -> Operand:
    """The sum of some indices, with the constants among them added up and put last."""
    offset, others = 0, []
    for term in terms:
        match _parts(term):
            case (int(constant),):
                offset += constant
            case _:
                others.append(term)
    return joined(" + ", [*others, offset] if offset else others) if others else offset


@cache
def in_copy(copy: int) -> Replacement:
    """The replacement that fills in the number of a copy."""
    number = Expr((str(copy),))

    def replace(part: Part) -> Operand | None:
        if type(part) is not PerCopy:
            return None
        return number if part == "@" else Name(part.replace("@", str(copy)))

    return replace


def _parts(operand: Operand | Callee) -> tuple[Part, ...]:
    if isinstance(operand, Expr):
        return operand.parts
    return _hand_written(operand) if type(operand) is str else (operand,)


@lru_cache(maxsize=4096, typed=True)
def _leaf(operand: str | int) -> Expr:
    return Expr(_parts(operand))


@lru_cache(maxsize=4096)
def _hand_written(text: str) -> tuple[Part, ...]:
    if text.isdecimal():
        return (int(text),)
    parts: list[Part] = []
    for position, word in enumerate(_WORD.split(text)):
        if position % 2 and not _TYPE_WORD.fullmatch(word):
            parts.append(PerCopy(word) if "@" in word else Name(word))
        elif word:
            parts.append(word)
    return tuple(parts)


@lru_cache(maxsize=4096)
def _split_at_holes(pattern: str) -> tuple[tuple[Part, ...], list[tuple[int | str, tuple[Part, ...]]]]:
    """The parts before the first hole, and each hole with the parts after it."""
    first, *rest = _HOLE.split(pattern)
    positions = itertools.count()
    holes = [int(hole) if hole.isdecimal() else hole or next(positions) for hole in rest[::2]]
    return _hand_written(first), list(zip(holes, map(_hand_written, rest[1::2]), strict=True))
