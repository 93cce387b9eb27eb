"""How a kernel reads its inputs."""

from collections.abc import Mapping
from typing import NamedTuple

from portalazy._compiler.codegen.builder import KernelBuilder, Reader, added, scaled
from portalazy._compiler.ir.dtypes import HALVES, STORAGE, DType
from portalazy._compiler.ir.graph import COLUMN, NUMBER, ROW, Node
from portalazy._compiler.ir.program import Program
from portalazy._compiler.signature import input_name


class LocalCopy(NamedTuple):
    """A tile of columns, or a whole parameter, that the group copies to local memory."""

    name: str
    width: int
    source: str  # Its entry `k`, in global memory.


def batch_entry(axes: tuple[bool, ...]) -> str:
    """The group's entry in an array with these of the batch axes, or nothing if it has none."""
    entry = ""
    for axis, present in enumerate(axes):
        if present:
            entry = f"({entry} * batch_size{axis} + batch{axis})" if entry else f"batch{axis}"
    return entry


class Inputs:
    """`batch_axes` says, for each array's slot, which of the batch axes the array has."""

    def __init__(self, program: Program, code: KernelBuilder, batch_axes: Mapping[int, tuple[bool, ...]]) -> None:
        self._code = code
        self._batch_axes = batch_axes
        self.leaves = list({input_name(leaf): leaf for leaf in program.inputs}.values())
        # How far apart their batch entries are is known only at the call.
        self.batched_tables = [leaf for leaf in self.leaves if leaf.attr.is_table and any(batch_axes[leaf.attr.slot])]
        self.halves = [name for name in HALVES if any(leaf.attr.storage == name for leaf in self.leaves)]
        self.row_loaders: set[tuple[str, str, DType]] = set()

    def memory(self, leaf: Node) -> str:
        return self._code.plan.placements[leaf].memory

    def _space(self, leaf: Node) -> str:
        return "CONSTANT" if self.memory(leaf) == "constant" else "GLOBAL"

    def batch_offset(self, leaf: Node) -> str:
        """Where this group's batch entry starts in the input's array, or nothing if it has no batch axis."""
        entry = batch_entry(self._batch_axes.get(leaf.attr.slot, ()))
        if leaf.attr.is_table:
            return entry and f"{entry} * {input_name(leaf)}_size"
        return entry and f"{entry}{ {ROW: ' * rows', COLUMN: ' * columns'}.get(leaf.axes, '') } * {leaf.width}"

    def local_copies(self, axes: int) -> list[LocalCopy]:
        copies = []
        for leaf in self.leaves:
            if leaf.axes == axes and self.memory(leaf) == "local":
                name, points = f"{input_name(leaf)}_local", self._code.plan.tile if axes == COLUMN else 1
                self._code.local_arrays[name] = (leaf.dtype.c_name(), points * leaf.width)
                entry = added(scaled("tile_start", leaf.width) if axes == COLUMN else 0, "k")
                copies.append(LocalCopy(name, leaf.width, _computed(leaf, f"{input_name(leaf)}[{entry}]")))
        return copies

    def is_copied(self, leaf: Node) -> bool:
        """Whether a work-item that loops over the input's entries reads them from an array of its own."""
        if leaf.attr.storage == NUMBER:
            return False
        return self.memory(leaf) == "private" or (leaf.axes == ROW and self.memory(leaf) == "local")

    def reader(self, leaf: Node) -> Reader:
        """The input's entries, for the current rows or column."""
        name = input_name(leaf)
        if leaf.attr.storage == NUMBER:
            return lambda index: f"(int){name}" if leaf.dtype == DType.BOOL else name
        if leaf.axes == ROW:
            space, stored = self._space(leaf), STORAGE[leaf.attr.storage][0]
            self.row_loaders.add((space, stored, leaf.dtype))
            loader = f"load_{space.lower()}_{stored}_as_{leaf.dtype.label}"
            return lambda index: f"{loader}({added(name, index)}, {leaf.width}, row_@, rows)"
        if self.memory(leaf) == "local":
            start = scaled("t", leaf.width) if leaf.axes == COLUMN else 0
            return lambda index: f"{name}_local[{added(start, index)}]"
        return self.in_global_memory(leaf)

    def in_global_memory(self, leaf: Node) -> Reader:
        """As `reader`, whatever copy there may be."""
        if leaf.axes == ROW:
            return self.reader(leaf)
        start = scaled("j", leaf.width) if leaf.axes == COLUMN else 0
        return lambda index: _computed(leaf, f"{input_name(leaf)}[{added(start, index)}]")


def _computed(leaf: Node, stored: str) -> str:
    if leaf.dtype == DType.BOOL:
        return f"({stored} != 0)"
    if leaf.attr.storage in HALVES:
        return f"widen_{STORAGE[leaf.attr.storage][0]}({stored})"
    return stored if leaf.attr.storage == leaf.dtype.label else f"(i64){stored}"
