"""The loop nest of every reduction: row tiles, then the domain's ranges of columns, column tiles, and columns.

Rows past the end repeat the last row and are never stored, so that every work-item reaches every barrier.
"""

from collections.abc import Callable
from dataclasses import dataclass

from portalazy._compiler.codegen import column_loop
from portalazy._compiler.codegen.builder import SpecialCase
from portalazy._compiler.codegen.domains import DomainWalk
from portalazy._compiler.codegen.tree.expr import Operand, c, joined
from portalazy._compiler.codegen.tree.statements import (
    Barrier,
    Body,
    Code,
    IfDefined,
    constants,
    evaluate,
    flatten,
    for_,
    if_,
    loop,
    variables,
    walk,
)
from portalazy._compiler.planning.plan import Plan

# Lets the host of a CPU's kernel see its progress, and stop it.
_REPORT_PROGRESS = IfDefined((evaluate("REPORT_PROGRESS(tile_length)"),), "REPORT_PROGRESS")
_MOST_REPEATED_STATEMENTS = 300  # A longer column loop would gain little from a second copy, and be slow to compile.


@dataclass(frozen=True, kw_only=True)
class Sections:
    """The statements at each place in the nest, in the order in which they run."""

    prologue: Body  # In each work-item, in each launch.
    openings: Body  # Once in each work-item, however many launches its group takes.
    per_row_tile: Body  # The values that depend on the row alone.
    identities: Body  # The sinks' state for no columns.
    before_columns: Body  # In each column tile.
    column_blocks: Body  # For the whole blocks of the tile, if the Plan has a `column_block`.
    per_column: Body
    special_cases: tuple[SpecialCase, ...]  # A tile for which all of these hold takes a copy of those two loops.
    around_loops: Callable[[Code], Code]  # Wraps all from `before_columns` to here; see retries.py.
    after_columns: Body
    before_stores: Body
    stores: tuple[Body, ...]  # For each sink.


class LoopNest:
    """Puts the sections together. `ResumableNest` overrides the public methods that follow `body`."""

    def __init__(self, sections: Sections, domain: DomainWalk, plan: Plan) -> None:
        self.sections, self.plan, self._domain = sections, plan, domain

    def body(self) -> Body:
        plan = self.plan
        first = f"row_tile * {plan.rows_per_group}"
        first_rows = [
            constants("i64", (f"row_{copy}", f"{first} + ({copy * plan.group_size} + ITEM_ID) * {plan.lanes}"))
            for copy in range(plan.unroll)
        ]
        each = first_rows, self.sections.per_row_tile, self.start_rows(), self._domain.visit(self._columns)
        return flatten(self.sections.prologue, self.open(), self.row_tiles(each, self.finish_rows()))

    def open(self) -> Code:
        return self.sections.openings

    def row_tiles(self, *body: Code) -> Code:
        start, test = variables("i64", row_tile="strip"), f"row_tile * {self.plan.rows_per_group} < rows"
        return loop(start, test, "row_tile += strips", *body, position="row_tile")

    def start_rows(self) -> Code:
        return self.sections.identities

    def column_tiles(self, start: Operand, end: Operand, *body: Code) -> Code:
        return for_("tile_start", start, end, *body, step=self.plan.tile, type="i64", position="tile_start")

    def finish_rows(self) -> Code:
        return self.sections.before_stores, self.sections.stores

    def _columns(self, start: Operand, end: Operand, *, each_tile: Code = None, is_one_tile: bool = False) -> Code:
        sections, plan = self.sections, self.plan
        length = c("{end} - tile_start < {tile} ? (int)({end} - tile_start) : {tile}", end=end, tile=plan.tile)
        body = (
            constants("int", tile_length=length),
            each_tile,
            sections.around_loops((sections.before_columns, self._column_loops())),
            sections.after_columns,
            _REPORT_PROGRESS,
        )
        return (constants("i64", tile_start=start), body) if is_one_tile else self.column_tiles(start, end, body)

    def _column_loops(self) -> Code:
        sections, size = self.sections, self.plan.column_unroll
        # As a loop over blocks, this takes fewer instructions than under a pragma alone.
        unrolled = column_loop.each_block(size, column_loop.each_column_in_block(size, sections.per_column))
        loops = flatten(
            sections.column_blocks,
            unrolled if size > 1 else None,
            column_loop.each_column(sections.per_column, after_blocks_of=self.plan.column_block or size),
        )
        cases, statements = sections.special_cases, walk(sections.per_column)
        # PoCL miscompiles a barrier under a condition.
        if not cases or len(statements) > _MOST_REPEATED_STATEMENTS or Barrier() in statements:
            return loops
        return if_(
            joined(" && ", (case.test for case in cases)), [case.facts for case in cases], loops, otherwise=loops
        )
