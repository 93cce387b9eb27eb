"""How a kernel receives and reads its inputs."""

from collections.abc import Mapping
from typing import NamedTuple

from portalazy._compiler.dtypes import STORAGE, DType
from portalazy._compiler.graph import COLUMN, NUMBER, ROW, Node
from portalazy._compiler.lowering.code import Array, Code, added, scaled
from portalazy._compiler.program import Program

_NUMBER_LETTERS = {DType.BOOL: "q", DType.INT64: "q", DType.FLOAT32: "f", DType.FLOAT64: "d"}
_C_TYPES = {"q": "i64", "f": "float", "d": "double"}


class Parameter(NamedTuple):
    declaration: str
    letter: str


def size_parameter(name: str) -> Parameter:
    return Parameter(f"const i64 {name}", "q")


class StagedTile(NamedTuple):
    name: str
    type: str
    width: int
    source: str  # Entry `k` of the current tile, in global memory.


def input_name(leaf: Node) -> str:
    if leaf.attr.storage == NUMBER:
        return f"number{leaf.attr.slot}{_NUMBER_LETTERS[leaf.dtype]}"
    return f"{('p', 'x', 'y')[leaf.axes]}{leaf.attr.slot}"


class Inputs:
    """`batch_axes` says, for each array's slot, which of the batch axes the array has."""

    def __init__(self, program: Program, code: Code, batch_axes: Mapping[int, tuple[bool, ...]]) -> None:
        self._code = code
        self._batch_axes = batch_axes
        self._staged = code.plan.staged
        self.leaves = list({input_name(leaf): leaf for leaf in program.inputs}.values())
        self.row_loaders: set[tuple[str, DType]] = set()

    def parameters(self) -> list[Parameter]:
        parameters = []
        for leaf in self.leaves:
            if leaf.attr.storage == NUMBER:
                letter = _NUMBER_LETTERS[leaf.dtype]
                parameters.append(Parameter(f"const {_C_TYPES[letter]} {input_name(leaf)}", letter))
            else:
                pointer = f"GLOBAL const {STORAGE[leaf.attr.storage][0]}* RESTRICT"
                parameters.append(Parameter(f"{pointer} {input_name(leaf)}", "P"))
        return parameters

    def batch_offsets(self) -> list[tuple[str, str]]:
        """Each batched array's name, and where this group's batch entry starts in it."""
        offsets = []
        for leaf in self.leaves:
            entry = ""
            for axis, present in enumerate(self._batch_axes.get(leaf.attr.slot, ())):
                if present:
                    entry = f"({entry} * batch_size{axis} + batch{axis})" if entry else f"batch{axis}"
            if entry:
                points = {ROW: " * rows", COLUMN: " * columns"}.get(leaf.axes, "")
                offsets.append((input_name(leaf), f"{entry}{points} * {leaf.width}"))
        return offsets

    def staged_tiles(self) -> list[StagedTile]:
        tiles = []
        for leaf in self._staged:
            source = _computed(leaf, f"{input_name(leaf)}[{scaled('tile_start', leaf.width)} + k]")
            tiles.append(StagedTile(f"{input_name(leaf)}_tile", leaf.dtype.c_name(), leaf.width, source))
        return tiles

    def array(self, leaf: Node) -> Array:
        """The input's entries, for the current rows or column."""
        name = input_name(leaf)
        if leaf.attr.storage == NUMBER:
            return lambda index: f"(int){name}" if leaf.dtype == DType.BOOL else name
        if leaf.axes == ROW:
            stored = STORAGE[leaf.attr.storage][0]
            self.row_loaders.add((stored, leaf.dtype))
            loader = f"load_{stored}_as_{leaf.dtype.label}"
            return lambda index: f"{loader}({added(name, index)}, {leaf.width}, row_@, rows)"
        if leaf in self._staged:
            return lambda index: f"{name}_tile[{added(scaled('t', leaf.width), index)}]"
        start = scaled("j", leaf.width) if leaf.axes == COLUMN else 0
        return lambda index: _computed(leaf, f"{name}[{added(start, index)}]")


def _computed(leaf: Node, stored: str) -> str:
    if leaf.dtype == DType.BOOL:
        return f"({stored} != 0)"
    return stored if leaf.attr.storage == leaf.dtype.label else f"(i64){stored}"
