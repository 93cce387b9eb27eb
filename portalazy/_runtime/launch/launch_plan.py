"""Works out a call's buffers and launches from its sizes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from portalazy._compiler.codegen.sinks.writer import OutputGroup
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW
from portalazy._compiler.ir.monoids import Field
from portalazy._compiler.ir.program import Fold
from portalazy._compiler.pipeline import Generated
from portalazy._compiler.planning import grids
from portalazy._compiler.planning.grids import Grid
from portalazy._compiler.planning.target import Limits
from portalazy._compiler.signature import Values
from portalazy._runtime.call import Call
from portalazy._runtime.launch import domain_tables
from portalazy._runtime.launch.domain_tables import DomainTables
from portalazy._runtime.launch.kernel_cache import Executable
from portalazy._runtime.launch.specialise import Prepared

_MERGE_COST = 100  # A merge is scalar code, so each entry costs what many vectorised operations do.
_SURELY_SHORT = 5e8  # No device takes a second over this many operations, padding included.

Shapes = list[tuple[tuple[int, ...], str]]  # The shape and the dtype of each of several buffers.


class Merge(NamedTuple):
    """A launch that combines the parts of an output group's state into its results."""

    name: str  # The kernel's.
    sizes: dict[str, int]  # By their names in `signature.MERGE_SIZES`.
    cost: int  # The operations for one item.
    results: Shapes
    by_row: Any  # See `DomainTables`.
    earlier: "Merge | None" = None  # A first merge, which combines runs of parts. This one then combines the runs.
    state: tuple[int, ...] = ()  # The positions of the state's fields among the results.


class LaunchPlan(NamedTuple):
    domain: DomainTables
    sizes: Values  # The values of the roles that depend only on the call's sizes,
    arguments: list[Any]  # and the arguments of `fold` with just those bound.
    launches: list[tuple[int, int, int, float]]  # For each: its range of groups, its work-groups and its operations.
    output_groups: list[tuple[Shapes, Merge | None]]  # Each one's state, and its merge if it needs one.
    workspace: tuple[int, int] | None  # Its bytes in all, and for each group.
    grid: Grid
    visits: float  # The number of times that a tile of rows meets a column.
    may_be_long: bool  # If so, time_slicing.py may cut its launches shorter.


def launch_plan_for(call: Call, values: Sequence[Any], prepared: Prepared, compiled: Executable) -> LaunchPlan:
    """Equal calls share their launch plan, unless it has table caches. So only those may read the `values`."""
    generated = compiled.generated
    backend, plan, lowered = prepared.backend, generated.plan, generated.lowered
    domain = domain_tables.tables_for(call, plan)
    grid = grids.choose(call.program, plan, backend.limits, backend.overrides, domain.extent)
    cache_lengths, workspace_bytes = table_cache_lengths(
        generated, values, min(grid.span, int(domain.extent.mean)), backend.limits
    )
    step, workspaces = grids.launches(backend.limits, grid, workspace_bytes)
    step = 1 if prepared.known.fixed_order else step
    counts = {first: min(step, grid.groups - first) for first in range(0, grid.groups, step)}
    row_tiles = domain.extent.batch * -(-domain.extent.rows // plan.rows_per_group)
    visits, work = row_tiles * domain.extent.mean, prepared.work
    if call.tree:  # A walk may meet every column, whatever was expected. Its progress counts those that it skips too.
        visits = row_tiles * call.columns
        work = max(work, visits * plan.rows_per_group * call.program.pair_cost)
    sizes: Values = {
        "size": {"rows": domain.extent.rows, "columns": domain.extent.columns, **grid._asdict()},
        "batch_size": prepared.batch_sizes,
        "cache_length": cache_lengths,
    }
    return LaunchPlan(
        domain,
        sizes,
        lowered.signatures["fold"].bind(sizes),
        [(first, first + n, -(-n // plan.groups_per_block), work * n / grid.groups) for first, n in counts.items()],
        [_buffers(call, backend.limits, grid, domain, *group) for group in lowered.output_groups],
        (workspaces * workspace_bytes, workspace_bytes) if lowered.workspace_bytes or cache_lengths else None,
        grid,
        visits,
        max(work, visits * plan.rows_per_group * call.program.pair_cost) > _SURELY_SHORT,
    )


def table_cache_lengths(
    generated: Generated, values: Sequence[Any], columns: int, limits: Limits
) -> tuple[list[int], int]:
    """Returns each table cache's length, 0 if it would not pay or not fit, and a group's workspace bytes with them."""
    lengths, size = [], generated.lowered.workspace_bytes
    for cache in generated.lowered.table_caches:
        entries = math.prod(values[slot].value for slot in cache.sizes)
        fits = (size + entries * cache.entry_bytes + 256) * max(1, limits.workers) <= limits.largest_scratch
        pays = grids.repays_a_table_cache(entries, cache.entry_bytes, columns * cache.visits)
        lengths.append(entries if fits and pays else 0)
        size += -(-lengths[-1] * cache.entry_bytes // 128) * 128
    return lengths, size


def merge_sizes(entries: int, rows: int, channels: int, parts: int, runs: int = 1) -> dict[str, int]:
    """The sizes that a merge takes. It has an item for each batch entry, row, channel and run of parts."""
    return {"items": entries * rows * channels * runs, "rows": rows, "channels": channels, "parts": parts, "runs": runs}


def merge_cost(fold: Fold, parts: int) -> int:
    """The operations that a merge spends on one row and channel."""
    return parts * fold.state[-1].slots * _MERGE_COST


def _buffers(
    call: Call, limits: Limits, grid: Grid, domain: DomainTables, group: OutputGroup, merge: str
) -> tuple[Shapes, Merge | None]:
    """The buffers of an output group's state, and its merge unless the state is the result already."""
    fold, by_row = group.fold, None
    assert not fold.summed_axes, "a kernel writes a result for every batch entry that its fold keeps"
    *batch, points = fold.leading_shape(call.batch, call.rows, call.columns)
    # The results have `points` points. The state has `parts` partial results for each, and `stored` in all.
    if fold.keeps == ROW:
        parts, by_row = grid.splits, domain.by_row
    elif fold.keeps == COLUMN:
        parts = 2 * grid.strips
    elif fold.keeps == PAIR:
        parts = 1
    elif fold.keeps_batch:
        parts = grid.splits * grid.strips
    else:
        parts = grid.places
    stored = parts * points if by_row is None else domain.extent.rows

    def shapes(fields: Sequence[Field], length: int) -> Shapes:
        return [field.buffer((*batch, length), group.channels) for field in fields]

    state = shapes(fold.state, stored)
    if call.program.lists_pairs or (
        parts == 1 and fold.results == fold.state and (by_row is None or domain.keeps_rows)
    ):
        return state, None
    items = math.prod(batch) * points * group.channels

    def merge_of(parts: int, runs: int, earlier: Merge | None = None) -> Merge:
        sizes = merge_sizes(math.prod(batch), points, group.channels, parts if by_row is None else stored, runs)
        cost, positions = merge_cost(fold, -(-parts // runs)), tuple(map(fold.results.index, fold.state))
        return Merge(merge, sizes, cost, shapes(fold.results, runs * points), by_row, earlier, positions)

    runs = grids.merge_runs(limits, items, parts, fold.state[-1].slots)
    return state, merge_of(runs, 1, merge_of(parts, runs)) if runs > 1 else merge_of(parts, 1)
