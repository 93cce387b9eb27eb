"""A `fold` that can stop after any tile of columns, and go on in a later launch with the same bits.

A group's work is a line of positions: one for each tile of columns in its split, for each of its row tiles in turn.
A launch takes the positions from `begin` to `end`. If it stops within a row tile, each work-item saves its private
state in global memory. State in the workspace stays where it is, so the next launch must take the same groups.
"""

from collections.abc import Iterable

from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.domains import DomainWalk
from portalazy._compiler.codegen.loop_nest import LoopNest, Sections
from portalazy._compiler.codegen.memory import aligned
from portalazy._compiler.codegen.tree.arrays import Array
from portalazy._compiler.codegen.tree.expr import Element, Expr, Operand, c
from portalazy._compiler.codegen.tree.statements import (
    Barrier,
    Code,
    assign,
    block,
    constants,
    if_,
    loop,
    references_in,
    variables,
    walk,
)


class ResumableNest(LoopNest):
    """The loop nest of a kernel that can stop and resume.

    The state that it saves is each of the kernel's `arrays` that is private and that the sinks' identities fill.
    """

    def __init__(self, sections: Sections, domain: DomainWalk, code: KernelBuilder, arrays: Iterable[Array]) -> None:
        super().__init__(sections, domain, code.plan)
        self._code = code
        self._saves: list[Code] = []
        self._restores: list[Code] = []
        self.saved_bytes = 0  # For each group.
        code.shared_arrays.add("saved_state")
        filled = {part.array for part in references_in(sections.identities) if isinstance(part, Element)}
        for array in arrays:
            if array.is_private and array.name in filled:
                self._add_to_state(array)

    def _add_to_state(self, array: Array) -> None:
        """Add the code that saves and restores an array. Work-items interleave their elements, as in the workspace."""
        code, items = self._code, self.plan.group_size
        start = f"(GLOBAL {array.type}*)(saved_state + {self.saved_bytes})"

        def saved(k: Operand) -> Expr:
            place = c("({}) * {} + @", k, array.copies) if array.copies else c("({})", k)
            return c("({})[({}) * {} + ITEM_ID]", start, place, items)

        self._saves.append(code.repeat(array.length, lambda k: code.unrolled(assign(saved(k), array(k)))))
        self._restores.append(code.repeat(array.length, lambda k: code.unrolled(assign(array(k), saved(k)))))
        self.saved_bytes += aligned(array.size * items)

    def open(self) -> Code:
        return assign("saved_state", f"GROUP_ID * {self.saved_bytes}", "+="), if_("begin == 0", self.sections.openings)

    def row_tiles(self, *body: Code) -> Code:
        tile = self.plan.tile
        return constants("i64", tiles=f"span / {tile}"), loop(
            variables("i64", turn="begin / tiles", row_tile="strip + turn * strips"),
            f"turn * tiles < end && row_tile * {self.plan.rows_per_group} < rows",
            "turn++, row_tile += strips",
            constants("i64", resume_column=f"first_column + (begin - turn * tiles) * {tile}"),
            constants("i64", pause_column=f"first_column + (end - turn * tiles) * {tile}"),
            *body,
            position="row_tile",
        )

    def start_rows(self) -> Code:
        return if_("resume_column <= first_column", self.sections.identities, otherwise=self._restores)

    def column_tiles(self, start: Operand, end: Operand, *body: Code) -> Code:
        tile = self.plan.tile
        done = c("resume_column > {0} ? (resume_column - {0} + {1}) / {2} * {2} : 0", start, tile - 1, tile)
        first = variables("i64", tile_start=c("{} + ({})", start, done))
        test = c("tile_start < {} && tile_start < pause_column", end)
        return loop(first, test, f"tile_start += {tile}", *body, position="tile_start")

    def finish_rows(self) -> Code:
        """The code after a row tile's columns: store the results if the tile is finished, and else save the state.

        PoCL miscompiles a barrier under that condition. So a store with a barrier, which sums over the rows, always
        runs, and is told that there are no rows if the tile is unfinished.
        """
        with_barrier, without = list[Code](), list[Code]()
        for store in self.sections.stores:
            (with_barrier if Barrier() in walk(store) else without).append(store)
        return (
            constants("i64", finished_rows="pause_column < first_column + span ? 0 : rows"),
            if_("!finished_rows", self._saves, otherwise=(self.sections.before_stores, without)),
            block(constants("i64", rows="finished_rows"), with_barrier),
        )
