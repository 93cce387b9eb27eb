"""How a kernel reads its inputs."""

from collections.abc import Mapping

from portalazy._compiler.codegen import row_squares
from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.tree.arrays import LocalArray, Reader
from portalazy._compiler.codegen.tree.expr import Callee, Expr, Operand, added, c, scaled
from portalazy._compiler.codegen.tree.statements import Barrier, Code, Unroll, assign, block, constants, for_, if_
from portalazy._compiler.ir.dtypes import HALVES, STORAGE, DType
from portalazy._compiler.ir.graph import COLUMN, NUMBER, ROW, UNIFORM, Node
from portalazy._compiler.ir.program import Program
from portalazy._compiler.signature import input_name

_MOST_UNROLLED_COPIES = 8
_MOST_COPIED_ENTRIES = (
    6  # Of a column that one work-item copies. Longer ones would be too far apart for a warp's loads.
)


def batch_entry(axes: tuple[bool, ...]) -> str:
    """The group's entry in an array that has these of the batch axes. It is empty if the array has none."""
    entry = ""
    for axis, present in enumerate(axes):
        if present:
            entry = f"({entry} * batch_size{axis} + batch{axis})" if entry else f"batch{axis}"
    return entry


class Inputs:
    """Writes the code that reads a kernel's inputs, from the memories that the Plan has chosen.

    `batch_axes` says, for each array's slot, which of the batch axes the array has.
    """

    def __init__(self, program: Program, code: KernelBuilder, batch_axes: Mapping[int, tuple[bool, ...]]) -> None:
        self._code = code
        self._batch_axes = batch_axes
        self.leaves = list({input_name(leaf): leaf for leaf in program.inputs}.values())
        # How far apart their batch entries are is known only at the call.
        self.batched_tables = [leaf for leaf in self.leaves if leaf.attr.is_table and any(batch_axes[leaf.attr.slot])]
        self.halves = [name for name in HALVES if any(leaf.attr.storage == name for leaf in self.leaves)]
        self.row_loaders: set[tuple[str, str, DType]] = set()  # The helpers that are needed: see helpers/row_io.mako.
        shared = [input_name(leaf) for leaf in self.leaves if leaf.axes != ROW and leaf.attr.storage != NUMBER]
        code.shared_arrays.update(shared, (f"{name}_local" for name in shared))

    def memory(self, leaf: Node) -> str:
        return self._code.plan.placements[leaf].memory

    def batch_offset(self, leaf: Node) -> str:
        """Where this group's batch entry starts in the input's array. It is empty if that has no batch axis."""
        entry = batch_entry(self._batch_axes.get(leaf.attr.slot, ()))
        if leaf.attr.is_table:
            return entry and f"{entry} * {input_name(leaf)}_size"
        return entry and f"{entry}{ {ROW: ' * rows', COLUMN: ' * columns'}.get(leaf.axes, '') } * {leaf.width}"

    def stage_parameters(self) -> Code:
        """Copy to local memory the parameters that the Plan puts there."""
        items = self._code.plan.group_size
        loops = [for_("k", "ITEM_ID", leaf.width, self._copy(leaf), step=items) for leaf in self._staged(UNIFORM)]
        return loops, self._barrier() if loops else None

    def stage_tile(self) -> Code:
        """Copy to local memory the current tile of each column input that the Plan puts there."""
        plan, loops = self._code.plan, []
        leaves = self._staged(COLUMN)
        is_small = plan.unrolls_copies and 1 < plan.tile // plan.group_size <= _MOST_UNROLLED_COPIES
        if is_small and 0 < sum(leaf.width for leaf in leaves) <= _MOST_COPIED_ENTRIES:
            return self._barrier(), self._copy_by_column(leaves), self._barrier()
        for leaf in leaves:
            steps, length = -(-plan.tile * leaf.width // plan.group_size), f"tile_length * {leaf.width}"
            # A loop of unknown length would cost more to enter than a few copies do.
            if plan.unrolls_copies and steps <= _MOST_UNROLLED_COPIES:
                k = constants("int", k=f"step * {plan.group_size} + ITEM_ID")
                loops.append(for_("step", 0, steps, k, if_(f"k < {length}", self._copy(leaf)), unroll=Unroll.FULL))
            else:
                loops.append(for_("k", "ITEM_ID", length, self._copy(leaf), step=plan.group_size))
        return (self._barrier(), loops, self._barrier()) if loops else None

    def _copy_by_column(self, leaves: list[Node]) -> Code:
        """Each work-item of a small group copies several whole columns, with one test for each."""
        plan = self._code.plan
        entries = [(leaf, added(scaled("t", leaf.width), k)) for leaf in leaves for k in range(leaf.width)]
        copies = if_("t < tile_length", [block(constants("int", k=k), self._copy(leaf)) for leaf, k in entries])
        t = constants("int", t=f"step * {plan.group_size} + ITEM_ID")
        return for_("step", 0, -(-plan.tile // plan.group_size), t, copies, unroll=Unroll.FULL)

    def _staged(self, axes: int) -> list[Node]:
        return [leaf for leaf in self.leaves if leaf.axes == axes and self.memory(leaf) == "local"]

    def _barrier(self) -> Code:
        """A barrier, or nothing if the group has one work-item.

        Such a group needs none, and PoCL's compiler aborts the process on some kernels that have one.
        """
        return Barrier() if self._code.plan.group_size > 1 else None

    def _copy(self, leaf: Node) -> Code:
        """Declare an input's array in local memory, and give the statement that copies its entry `k`."""
        name, points = input_name(leaf), self._code.plan.tile if leaf.axes == COLUMN else 1
        self._code.local_arrays[f"{name}_local"] = LocalArray(leaf.dtype, points * leaf.width)
        entry = added(scaled("tile_start", leaf.width) if leaf.axes == COLUMN else 0, "k")
        return assign(f"{name}_local[k]", widened(leaf, c("{}[{}]", name, entry)))

    def is_copied(self, leaf: Node) -> bool:
        """Whether a work-item that loops over the input's entries reads them from an array of its own."""
        if leaf.attr.storage == NUMBER:
            return False
        return self.memory(leaf) == "private" or (leaf.axes == ROW and self.memory(leaf) == "local")

    def loads_in_squares(self, leaf: Node) -> bool:
        """Whether `row_squares.load` can fill a work-item's copy of the input."""
        is_plain = leaf.axes == ROW and leaf.attr.storage == leaf.dtype.label and self.memory(leaf) != "constant"
        return is_plain and row_squares.fits(self._code.plan, leaf.dtype, leaf.width)

    def reader(self, leaf: Node) -> Reader:
        """The input's entries, for the current rows or column."""
        name = input_name(leaf)
        if leaf.attr.storage == NUMBER:
            return lambda index: f"(int){name}" if leaf.dtype == DType.BOOL else name
        if leaf.axes == ROW:
            space, stored = "CONSTANT" if self.memory(leaf) == "constant" else "GLOBAL", STORAGE[leaf.attr.storage][0]
            self.row_loaders.add((space, stored, leaf.dtype))
            load = Callee(f"load_{space.lower()}_{stored}_as_{leaf.dtype.label}", leaf.dtype)
            return lambda index: load(added(name, index), leaf.width, "row_@", "rows")
        if self.memory(leaf) == "local":
            start = scaled("t", leaf.width) if leaf.axes == COLUMN else 0
            return lambda index: c("{}[{}]", f"{name}_local", added(start, index))
        return self.in_global_memory(leaf)

    def in_global_memory(self, leaf: Node) -> Reader:
        """As `reader`, but never from a copy."""
        if leaf.axes == ROW:
            return self.reader(leaf)
        start = scaled("j", leaf.width) if leaf.axes == COLUMN else 0
        return lambda index: widened(leaf, c("{}[{}]", input_name(leaf), added(start, index)))


def widened(leaf: Node, stored: Expr) -> Operand:
    """An entry as it lies in memory, in the type that the formula computes with."""
    if leaf.dtype == DType.BOOL:
        return c("({} != 0)", stored)
    if leaf.attr.storage in HALVES:
        return c(f"widen_{STORAGE[leaf.attr.storage][0]}({{}})", stored)
    return stored if leaf.attr.storage == leaf.dtype.label else c("(i64){}", stored)
