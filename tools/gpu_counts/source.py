"""The loops and branches of a generated kernel, by line number, since that is how machine code refers to them."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

# A second test can only end a loop sooner, and is left out.
_COUNTED_LOOP = re.compile(r"for \(\w+ (\w+) = (.+); \1 < (.+?)(?: && .+)?; \1(?:\+\+| \+= (.+))\)")


class Statement(NamedTuple):
    """A `for`, a `while` or an `if`. An `else` is an `if` of the opposite test."""

    line: int
    text: str
    unroll: int  # What a pragma above it asks for, or 0.

    @property
    def is_loop(self) -> bool:
        return not self.text.startswith("if")

    @property
    def counter(self) -> str:
        found = _COUNTED_LOOP.match(self.text)
        return found[1] if found else ""

    def step(self, values: Mapping[str, float]) -> float:
        found = _COUNTED_LOOP.match(self.text)
        return _evaluated(found[4], values) if found and found[4] else 1

    def iterations(self, values: Mapping[str, float]) -> int:
        """How often a loop with a counter runs, given the values of the names in its bounds."""
        found = _COUNTED_LOOP.match(self.text)
        if not found:
            raise ValueError(f"Cannot tell how often this loop runs: {self.text}")
        length = _evaluated(found[3], values) - _evaluated(found[2], values)
        return max(0, math.ceil(length / self.step(values)))


Nest = tuple[Statement, ...]  # Outermost first.


def nests(text: str) -> dict[int, Nest]:
    """The statements around each line, by its number. A loop's header is inside the loop, and a test is outside."""
    found: dict[int, Nest] = {}
    around: list[tuple[int, Statement]] = []
    unroll = 0
    for number, line in enumerate(text.splitlines(), 1):
        code = line.lstrip()
        indent = len(line) - len(code)
        if code == "} else {":
            test = next(each for depth, each in around if depth == indent).text.removeprefix("if ").removesuffix(" {")
            code = f"if (!{test}) {{"
        if code and not code.startswith("#"):
            around = [(depth, each) for depth, each in around if depth < indent or (depth, code) == (indent, "}")]
        found[number] = tuple(each for _, each in around)
        if code.startswith(("for (", "while (", "if (")):
            statement = Statement(number, code, unroll)
            around.append((indent, statement))
            found[number] += (statement,) * statement.is_loop
        pragma = re.fullmatch(r"#pragma unroll (\d+)", code)
        unroll = int(pragma[1]) if pragma else 0
    return found


def _evaluated(expression: str, values: Mapping[str, float]) -> float:
    """Our own kernels' bounds are integer arithmetic, which Python spells as C does."""
    return float(eval(expression.replace("/", "//"), {"__builtins__": {}}, dict(values)))
