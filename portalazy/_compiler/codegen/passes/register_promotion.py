"""Which of a work-item's arrays a GPU keeps in registers.

Registers cannot be indexed. A private array lives in them only if every loop over it is unrolled in full, and if there
is room; otherwise the driver puts it in scratch memory, for every work-item that the device can hold. So a kernel with
such loops is written twice: the first text shows how each array is used, and the second follows the choice made here.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from portalazy._compiler.planning.planner import Plan

# Beyond this many statements a kernel takes seconds to compile, and outgrows the instruction cache.
_MOST_UNROLLED = 5000
_STATEMENTS_IN_A_CALL = 20
_GUESSED_TRIPS = 8
_LEAST_GUARDED = 16  # Steps of a product for each result, beside which a test and a move cost little.

STORE = re.compile(r"(\w+)(\[.*\]) = s\d+(?:_\d+)?;")  # Of a sum of `TiledProduct`.
_LOOP = re.compile(r"for \(\w* ?(\w*)(?: = 0; \1 < (\d+); \1\+\+\))?")
_CALL = re.compile(r"\b(?!fma_|fabs_)\w+_(?:float|double)\(|BARRIER")
_NAME = re.compile(r"\b[a-z]\w*")
# The loops of the nest, each with a variable that is never negative, and changes on every trip.
_CLOCKS = {"t": "j", "tile_start": "tile_start", "row_tile": "row_tile"}


class Allocation(NamedTuple):
    in_registers: frozenset[str] = frozenset()  # Of the arrays that loops index.
    in_workspace: frozenset[str] = frozenset()
    unrolled: Mapping[str, str] = {}  # By counter. An outermost one has the clock of the loop around it, if any.
    guarded: frozenset[str] = frozenset()  # Counters of a product's tiles, whose loop stays, and only stores results.


@dataclass(eq=False)
class _Loop:
    counter: str
    trips: int  # 0 if they are not known.
    indent: int
    first: int
    last: int = 0
    longest_inner: int = 0  # The most trips of a loop inside.


class _Line(NamedTuple):
    text: str
    loops: tuple[_Loop, ...]
    is_rare: bool


@dataclass
class _Array:
    words: int
    lines: list[int] = field(default_factory=list)
    counters: set[str] = field(default_factory=set)
    guards: set[str] = field(default_factory=set)
    is_dynamic: bool = False  # Some index is unknown even with every loop unrolled.
    reads: int = 0  # And writes, as the kernel runs.
    is_hot: bool = False  # It is used for every column.


def allocate(kernel: str, private: Mapping[str, int], plan: Plan) -> Allocation:
    """`kernel` has all its arrays in private memory, and `private` gives the bytes of each."""
    if not private:
        return Allocation()
    lines = list(_parse(kernel))
    arrays = _uses(lines, private, plan.tile)
    looped = {name: array for name, array in arrays.items() if array.counters | array.guards and not array.is_dynamic}
    pressure, in_workspace, unrolled = [0] * len(lines), set(), set[str]()

    room = plan.private_bytes
    for name, array in arrays.items():
        if name in looped:
            continue
        if private[name] > room:
            in_workspace.add(name)
            continue
        room -= private[name]
        for number in () if array.is_dynamic else _life(array, lines):
            pressure[number] += array.words

    for name, array in sorted(looped.items(), key=lambda item: -item[1].reads / item[1].words):
        # What is used once in a tile is not worth the work-items that its registers would keep off the device.
        life, budget = _life(array, lines), plan.registers if array.is_hot else plan.registers // 2
        fits = all(pressure[number] + array.words <= budget for number in life)
        if fits and _growth(lines, unrolled | array.counters) <= _MOST_UNROLLED:
            unrolled |= array.counters
            for number in life:
                pressure[number] += array.words
        else:
            in_workspace.add(name)
    in_registers = frozenset(looped.keys() - in_workspace)
    guarded = frozenset(counter for name in in_registers for counter in looped[name].guards)
    return Allocation(in_registers, frozenset(in_workspace), _clocks(lines, unrolled), guarded)


def _parse(kernel: str) -> Iterator[_Line]:
    around: list[_Loop] = []
    rare_indent = math.inf  # Of the outermost rare branch around the line.
    for number, line in enumerate(kernel.splitlines()):
        text = line.lstrip()
        indent = len(line) - len(text)
        if text and not text.startswith("#"):
            around = [loop for loop in around if loop.indent < indent]
            if indent <= rare_indent:
                rare_indent = indent if text.startswith("if (RARELY(") else math.inf
        for loop in around:
            loop.last = number
        yield _Line(text, tuple(around), indent > rare_indent)
        if header := _LOOP.match(text):
            # Only `KernelBuilder.loop` can unroll a loop, and its counters are numbered.
            is_ours = header[2] and header[1][-1].isdigit()
            around.append(_Loop(header[1], int(header[2]) if is_ours else 0, indent, number))
            for loop in around[:-1]:
                loop.longest_inner = max(loop.longest_inner, around[-1].trips)


def _uses(lines: list[_Line], private: Mapping[str, int], tile: int) -> dict[str, _Array]:
    arrays = {name: _Array(-(-size // 4)) for name, size in private.items()}
    mention, declared = re.compile(rf"(&?)\b({'|'.join(private)})\b"), set()
    for number, (text, loops, is_rare) in enumerate(lines):
        for found in mention.finditer(text):
            array = arrays[found[2]]
            if found[2] not in declared:
                declared.add(found[2])
                continue
            indices = _indices(text, found.end())
            names = set(_NAME.findall(indices))
            array.is_dynamic |= bool(found[1] or not indices or names - {loop.counter for loop in loops if loop.trips})
            is_result = not found.start() and STORE.fullmatch(text) and loops and names == {loops[-1].counter}
            (array.guards if is_result and loops[-1].longest_inner >= _LEAST_GUARDED else array.counters).update(names)
            array.lines.append(number)
            columns = 1 if is_rare else tile
            array.reads += math.prod(columns if loop.counter == "t" else loop.trips or _GUESSED_TRIPS for loop in loops)
            array.is_hot |= not is_rare and any(loop.counter == "t" for loop in loops)
    return arrays


def _indices(text: str, start: int) -> str:
    """The brackets that follow a name."""
    depth = 0
    for end in range(start, len(text)):
        if not depth and text[end] != "[":
            return text[start:end]
        depth += (text[end] == "[") - (text[end] == "]")
    return text[start:]


def _life(array: _Array, lines: list[_Line]) -> range:
    """From its first use to its last, and through all of any loop that it enters or leaves."""
    if not array.lines:
        return range(0)
    first, last = array.lines[0], array.lines[-1]
    crossed = set(lines[first].loops) ^ set(lines[last].loops)
    return range(min([first, *(loop.first for loop in crossed)]), max([last, *(loop.last for loop in crossed)]) + 1)


def _growth(lines: list[_Line], unrolled: Collection[str]) -> int:
    """The statements that unrolling these loops adds."""
    return sum(
        (math.prod(loop.trips for loop in loops if loop.counter in unrolled) - 1)
        * (_STATEMENTS_IN_A_CALL if _CALL.search(text) else text.endswith(";"))
        for text, loops, _ in lines
    )


def _clocks(lines: list[_Line], unrolled: Collection[str]) -> dict[str, str]:
    clocks = {}
    for loops in {line.loops for line in lines}:
        clock = ""
        for loop in loops:
            clock = _CLOCKS.get(loop.counter, clock)
            if loop.counter in unrolled:
                clocks[loop.counter], clock = clock, ""
    return clocks
