"""Cuts a long kernel into short functions, so that compiling it takes time linear in its length.

A C compiler's time grows with the square of a function's length, and of the number of values that are alive at once.
So runs of statements become functions that are never inlined, and a value that leaves its run lives in an array.
The arithmetic is the same, to the bit.

This works on the finished text, whose blocks are indented. A statement that mentions anything unknown stays in place.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.signature import Parameter

_MOST_VALUES, _MOST_LOOPS = 3000, 250  # In a kernel that stays whole.
_LONGEST_RUN, _SHORTEST_RUN = 128, 8  # In lines.
_MOST_INLINED_CALLS = 160
_MOST_CONSTANTS = 200

_VALUE = re.compile(r"\bv\d+(?:_\d+)?\b")
_DEFINITION = re.compile(rf"( *)(?:const )?(\w+) ({_VALUE.pattern}) = (.*)")
_TYPE = r"(?:int|i64|long|float|double)\d*"
_DECLARED = re.compile(rf"\b{_TYPE} (\w+)")
_ARRAY = re.compile(r"((?:\w+ )?\w+\*? (\w+)(?:\[\d+\])*)(?:;| = .*)")
_VARIABLE = re.compile(r"(?<![\w.])(?:[A-Za-z_]\w*\b(?!\()|BARRIER)")
_FREE = re.compile(rf"{_VALUE.pattern}|{_TYPE}|const|for|if|pragma|unroll|INFINITY|NAN")
_POSITION = re.compile(r"(t|k\d+)|j|tile_start|row_\d+")  # The first kind are ints.
_LONG_FUNCTION = re.compile(r"\b((?:sin|cos|log\w*|expm1|tanh|erf|fmod|pow|asin|acos|atan2?)_(?:float|double)\d*)\(")


def with_calls(definitions: str, kernel: str) -> str:
    """The math library's `definitions`, with one copy of each long function if the kernel calls many."""
    calls = Counter(_LONG_FUNCTION.findall(kernel))
    if calls.total() <= _MOST_INLINED_CALLS:
        return definitions
    return re.sub(rf"(?:INLINE|static) (?=\w+ (?:{'|'.join(calls)})\()", "NOINLINE ", definitions)


def without_constants(kernel: str) -> str:
    """clang evaluates a `const` by recursion through those before it, and a long chain overflows the caller's stack."""
    plain, count = re.subn(rf"const (?=\w+ {_VALUE.pattern})", "", kernel)
    return plain if count > _MOST_CONSTANTS else kernel


def is_long(kernel: str) -> bool:
    return kernel.count("for (") > _MOST_LOOPS or len(set(_VALUE.findall(kernel))) > _MOST_VALUES


class _Run(NamedTuple):
    lines: list[str]
    needs: dict[str, str] | None  # The declarations of what it reads from the kernel, or None if it stays there.


class Outline:
    """Adds its arrays to `code`. The kernel must then be written again, with them, and go through `cut`."""

    def __init__(self, kernel: str, parameters: Sequence[Parameter], code: KernelBuilder) -> None:
        self._known = {
            each.name: each.declaration.replace(" RESTRICT", "").replace("*", "* const") for each in parameters
        }
        self._in_workspace: dict[str, str] = {}  # The line that finds each array there.
        self._learn_arrays(code)
        mentions: Counter[str] = Counter()
        for lines, needs in self._runs(kernel):
            names = _VALUE.findall("\n".join(lines))
            mentions.update(names if needs is None else set(names))
        by_type: dict[str, dict[str, None]] = defaultdict(dict)
        for definition in map(_DEFINITION.fullmatch, kernel.split("\n")):
            if definition and mentions[definition[3]] > 1:
                by_type[definition[2]][definition[3]] = None

        meanings = {code.type(dtype, varying): (dtype, varying) for varying in (True, False) for dtype in DType}
        self._places: dict[str, str] = {}
        for kind, held in by_type.items():
            dtype, varying = meanings[kind]
            array = code.array("values", dtype, len(held), varying, copied=False)
            self._places.update((name, array(str(place))) for place, name in enumerate(held))
        self._learn_arrays(code)

    def _learn_arrays(self, code: KernelBuilder) -> None:
        """Not those in local memory: a function that is handed one reads other memory on PoCL."""
        arrays = (_ARRAY.fullmatch(line) for line in code.declarations if not line.startswith("IN_LOCAL"))
        for array in filter(None, arrays):
            self._known[array[2]] = array[1]
            if "(workspace + " in array[0]:
                self._in_workspace[array[2]] = array[0].replace("ITEM_ID", "item")

    def cut(self, kernel: str) -> str:
        functions: list[str] = []
        remaining: list[str] = []
        for lines, needs in self._runs(kernel):
            lines = list(map(self._placed, lines))
            if needs is None:
                remaining += lines
                continue
            needs |= {name: self._known[name] for name in re.findall(r"\bvalues\d+", "\n".join(lines))}
            name, indent = f"piece{len(functions)}", _indent(lines[0])
            # As arguments, the addresses of thousands of arrays would all be alive at once.
            found = [self._in_workspace[array] for array in needs if array in self._in_workspace]
            needs = {each: text for each, text in needs.items() if each not in self._in_workspace}
            needs |= {"workspace": "GLOBAL uchar* workspace", "ITEM_ID": "const int item"} if found else {}
            body = "".join(f"    {line}\n" for line in (*found, *(line[indent:] for line in lines)))
            functions.append(f"NOINLINE void {name}({', '.join(needs.values())})\n{{\n{body}}}\n")
            remaining.append(f"{' ' * indent}APART({name})({', '.join(needs)});")
        return "\n".join(functions + remaining)

    def _placed(self, line: str) -> str:
        if (definition := _DEFINITION.fullmatch(line)) and definition[3] in self._places:
            line = f"{definition[1]}{definition[3]} = {definition[4]}"
        return _VALUE.sub(lambda name: self._places.get(name[0], name[0]), line)

    def _runs(self, kernel: str) -> Iterator[_Run]:
        """All of the kernel's lines, in order."""
        lines = kernel.split("\n")
        start = 0
        while start < len(lines):
            end, needs = start, dict[str, str]()
            while end - start < _LONGEST_RUN and (after := _end_of_statement(lines, end, _indent(lines[start]))):
                if (more := self._needs(lines[end:after])) is None:
                    break
                end, needs = after, needs | more
            # A block that cannot move as a whole is entered.
            yield _Run(lines[start : max(end, start + 1)], needs if end - start >= _SHORTEST_RUN else None)
            start = max(end, start + 1)

    def _needs(self, statement: list[str]) -> dict[str, str] | None:
        text = "\n".join(statement)
        own = set(_DECLARED.findall(text))
        if len(statement) == 1 and not all(map(_VALUE.fullmatch, own)):
            return None  # Later statements would miss its variable.
        needs = {}
        for name in _VARIABLE.findall(text):
            if name in own or _FREE.fullmatch(name):
                continue
            if position := _POSITION.fullmatch(name):
                needs[name] = f"const {'int' if position[1] else 'i64'} {name}"
            elif name in self._known:
                needs[name] = self._known[name]
            else:
                return None
        return needs


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" "))


def _end_of_statement(lines: list[str], start: int, indent: int) -> int | None:
    """The line after a short statement that computes a value or is a block, if one starts here with this indent."""
    if start == len(lines) or _indent(lines[start]) != indent or not lines[start - 1].endswith((";", "{", "}")):
        return None
    first = start + lines[start].startswith("#pragma", indent)
    if lines[first].endswith(";"):
        return first + 1 if first == start and _VALUE.search(lines[first]) else None
    if not (lines[first].endswith("{") and lines[first].startswith(("for (", "if ("), indent)):
        return None
    for last in range(first + 1, min(first + _LONGEST_RUN, len(lines))):
        if _indent(lines[last]) <= indent:
            return last + 1 if lines[last][indent:] == "}" and "else" not in lines[last + 1] else None
    return None
