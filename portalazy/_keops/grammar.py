"""Parses formula strings and aliases into trees. No text is ever run as Python, and nothing recurses."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from portalazy._compiler.ir.size_limits import MOST_CHARACTERS

# Python's precedence, which is what PyKeOps's strings have: `x|y + 1` is `x|(y + 1)`.
_GRAMMAR = r"""
    ?formula: dot | dot COMPARISON dot -> infix
    ?dot: sum | dot BAR sum -> infix
    ?sum: product | sum (PLUS | MINUS) product -> infix
    ?product: signed | product (STAR | SLASH) signed -> infix
    ?signed: power | (PLUS | MINUS) signed -> prefix
    ?power: atom | atom POWER signed -> infix
    ?atom: NUMBER -> number
        | NAME -> name
        | NAME "(" _items? ")" -> call
        | "(" formula ")"
        | "(" (formula "," _items?)? ")" -> sequence
        | "[" _items? "]" -> sequence
    _items: formula ("," formula)* ","?

    alias: [NAME "="] formula

    COMPARISON: /[<>]=?|[=!]=/
    BAR: "|"
    PLUS: "+"
    MINUS: "-"
    STAR: "*"
    SLASH: "/"
    POWER: "**"
    NAME: /[^\W\d]\w*/
    NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?/
    %ignore /\s+/
"""
_SHOWN = 60  # Characters on either side of a mistake.
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": math.pow,  # Not on integers, where 9**9**9 would never end.
}


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """A function or an operator with its operands, which are Terms, numbers and tuples.

    A bare name has None for its operands. `offset` is its position in the text.
    """

    name: str
    operands: tuple[Any, ...] | None
    offset: int


def syntax_error(text: str, offset: int, problem: str) -> ValueError:
    """An error whose message quotes the text and points at `offset`."""
    start = text.rfind("\n", 0, offset) + 1
    before, after = text[start:offset], text[offset:].partition("\n")[0]
    place = f"column {len(before) + 1}"
    if "\n" in text:
        place = f"line {len(text[:start].splitlines()) + 1}, {place}"
    before = before if len(before) <= _SHOWN else "..." + before[-_SHOWN:]
    after = after if len(after) <= _SHOWN else after[:_SHOWN] + "..."
    shown = (before + after).replace("\t", " ")
    return ValueError(f"At {place}: {problem}\n    {shown}\n    {' ' * len(before)}^")


def parse_formula(text: str) -> Any:
    return _parse(text, "formula")


def parse_alias(text: str) -> tuple[str | None, Any]:
    """The name and the value of `name = value`."""
    name, value = _parse(text, "alias")
    return name, value


def _parse(text: str, start: str) -> Any:
    import lark

    if len(text) > MOST_CHARACTERS:
        advice = "A lazy tensor can name a part, and use it many times."
        raise syntax_error(text, MOST_CHARACTERS, f"a string can have at most {MOST_CHARACTERS:,} characters. {advice}")
    try:
        return _parser().parse(text, start=start)
    except lark.UnexpectedToken as error:
        if error.token.type != "$END":
            raise syntax_error(text, error.token.start_pos or 0, f"{error.token.value!r} cannot come here.") from None
        missing = "a bracket is still open" if text.count("(") > text.count(")") else "something must follow"
        raise syntax_error(text, len(text.rstrip()), f"the {start} ends, but {missing}.") from None
    except lark.UnexpectedCharacters as error:
        advice = " Write a power as x**2." if error.char == "^" else ""
        raise syntax_error(text, error.pos_in_stream or 0, f"{error.char!r} has no meaning here.{advice}") from None


@cache
def _parser() -> Any:
    import lark

    return lark.Lark(_GRAMMAR, parser="lalr", start=["formula", "alias"], transformer=_Terms())


class _Terms:
    """What the parser calls as it finishes each rule. Arithmetic on numbers is done here, for sizes such as `3*2`."""

    def number(self, parts: list[Any]) -> float:
        (digits,) = parts
        return int(digits) if digits.isdigit() and len(digits) < 19 else float(digits)

    def name(self, parts: list[Any]) -> Any:
        return None if parts[0] == "None" else Term(str(parts[0]), None, parts[0].start_pos)

    def call(self, parts: list[Any]) -> Term:
        return Term(str(parts[0]), tuple(parts[1:]), parts[0].start_pos)

    def sequence(self, parts: list[Any]) -> tuple[Any, ...]:
        return tuple(parts)

    def prefix(self, parts: list[Any]) -> Any:
        sign, operand = parts
        if sign == "+":
            return operand
        return -operand if isinstance(operand, int | float) else Term("Minus", (operand,), sign.start_pos)

    def infix(self, parts: list[Any]) -> Any:
        left, symbol, right = parts
        term = Term(str(symbol), (left, right), symbol.start_pos)
        if symbol not in _ARITHMETIC or not isinstance(left, int | float) or not isinstance(right, int | float):
            return term
        try:
            value = _ARITHMETIC[symbol](left, right)
        except (ArithmeticError, ValueError):
            return term  # A kernel gives infinity or NaN.
        return value if abs(value) < 2**63 else float(value)  # A product of integers could outgrow every float.

    def alias(self, parts: list[Any]) -> tuple[str | None, Any]:
        return parts[0] and str(parts[0]), parts[1]
