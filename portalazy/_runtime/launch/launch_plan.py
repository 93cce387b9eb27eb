"""A call's buffers and launches, as far as they follow from its sizes. Calls that repeat work this out once."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from portalazy._compiler.codegen.sinks.writer import OutputGroup
from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._compiler.ir.monoids import Field
from portalazy._compiler.ir.program import Fold
from portalazy._compiler.planning import grids
from portalazy._compiler.planning.grids import Grid
from portalazy._compiler.planning.target import Limits
from portalazy._compiler.signature import Values
from portalazy._runtime.call import Call
from portalazy._runtime.launch import domain_tables
from portalazy._runtime.launch.domain_tables import DomainTables
from portalazy._runtime.launch.kernel_cache import Executable, Generated
from portalazy._runtime.launch.specialise import Prepared

_MERGE_COST = 100  # A merge is scalar code, so each entry costs what many vectorised operations do.
_MOST_REMEMBERED = 32
_SURELY_SHORT = 5e8  # Operations, padding included, that take no device a second.

Shapes = list[tuple[tuple[int, ...], str]]  # Of buffers, each with its dtype.


class Merge(NamedTuple):
    name: str
    sizes: dict[str, int]  # By their names in `signature.MERGE_SIZES`.
    cost: int  # Of one item.
    results: Shapes
    by_row: Any  # See `DomainTables`.
    earlier: "Merge | None" = None  # It joins runs of parts, and this one then joins the runs.
    state: tuple[int, ...] = ()  # The positions of the state's fields among the results.


class LaunchPlan(NamedTuple):
    route: DomainTables
    sizes: Values  # The values of the roles that depend only on the call's sizes,
    arguments: list[Any]  # and the arguments of `fold` with just those bound.
    launches: list[tuple[int, int, int, float]]  # The first group, the end, the work-groups and the work.
    output_groups: list[tuple[Shapes, Merge | None]]  # The state, and its merge unless it is the result already.
    workspace: tuple[int, int] | None  # All of its bytes, and each group's.
    grid: Grid
    visits: float  # Of a tile of rows to a column, in all.
    may_be_long: bool  # If so, its launches are left to `pacing`.


def itinerary(call: Call, values: Sequence[Any], prepared: Prepared, compiled: Executable) -> LaunchPlan:
    if call.domain is not None or compiled.generated.lowered.table_caches:
        return _worked_out(call, values, prepared, compiled.generated)
    key = call.batch, call.rows, call.columns, prepared.batch_sizes
    found: LaunchPlan | None = compiled.launch_plans.get(key)
    if found is None:
        if len(compiled.launch_plans) >= _MOST_REMEMBERED:
            compiled.launch_plans.clear()
        found = compiled.launch_plans[key] = _worked_out(call, values, prepared, compiled.generated)
    return found


def _worked_out(call: Call, values: Sequence[Any], prepared: Prepared, generated: Generated) -> LaunchPlan:
    backend, plan, lowered = prepared.backend, generated.plan, generated.lowered
    route = domain_tables.route(call, plan)
    grid = grids.schedule(call.program, plan, backend.limits, backend.overrides, route.extent)
    shelves, workspace_bytes = table_cache_lengths(
        generated, values, min(grid.span, int(route.extent.mean)), backend.limits
    )
    step, workspaces = grids.launches(backend.limits, grid, workspace_bytes)
    step = 1 if prepared.known.fixed_order else step
    counts = {first: min(step, grid.groups - first) for first in range(0, grid.groups, step)}
    visits = route.extent.batch * -(-route.extent.rows // plan.rows_per_group) * route.extent.mean
    sizes: Values = {
        "size": {"rows": route.extent.rows, "columns": route.extent.columns, **grid._asdict()},
        "batch_size": prepared.batch_sizes,
        "cache_length": shelves,
    }
    return LaunchPlan(
        route,
        sizes,
        lowered.signatures["fold"].bind(sizes),
        [
            (first, first + n, -(-n // plan.groups_per_block), prepared.work * n / grid.groups)
            for first, n in counts.items()
        ],
        [_buffers(call, backend.limits, grid, route, *bundle) for bundle in lowered.output_groups],
        (workspaces * workspace_bytes, workspace_bytes) if lowered.workspace_bytes or shelves else None,
        grid,
        visits,
        max(prepared.work, visits * plan.rows_per_group * call.program.pair_cost) > _SURELY_SHORT,
    )


def table_cache_lengths(
    generated: Generated, values: Sequence[Any], columns: int, limits: Limits
) -> tuple[list[int], int]:
    """The length of each shelf, 0 where it would not pay or not fit, and a group's whole workspace with them."""
    lengths, size = [], generated.lowered.workspace_bytes
    for shelf in generated.lowered.table_caches:
        entries = math.prod(values[slot].value for slot in shelf.sizes)
        fits = (size + entries * shelf.entry_bytes + 256) * max(1, limits.workers) <= limits.largest_scratch
        pays = grids.repays_a_table_cache(entries, shelf.entry_bytes, columns * shelf.visits)
        lengths.append(entries if fits and pays else 0)
        size += -(-lengths[-1] * shelf.entry_bytes // 128) * 128
    return lengths, size


def merge_sizes(entries: int, rows: int, channels: int, parts: int, runs: int = 1) -> dict[str, int]:
    """The sizes that a merge takes. It has an item for each batch entry, row, channel and run of parts."""
    return {"items": entries * rows * channels * runs, "rows": rows, "channels": channels, "parts": parts, "runs": runs}


def merge_cost(fold: Fold, parts: int) -> int:
    """Of one row and channel."""
    return parts * fold.state[-1].slots * _MERGE_COST


def _buffers(
    call: Call, limits: Limits, grid: Grid, route: DomainTables, bundle: OutputGroup, merge: str
) -> tuple[Shapes, Merge | None]:
    fold, batch, by_row = bundle.fold, call.batch, None
    # The points of the results, the parts that the state has for each, and all of the state's.
    if fold.keeps == ROW:
        points, parts, by_row = call.rows, grid.splits, route.by_row
    elif fold.keeps == COLUMN:
        points, parts = call.columns, 2 * grid.strips
    elif fold.keeps_batch:
        points, parts = 1, grid.splits * grid.strips
    else:
        batch, points, parts = (1,) * len(batch), 1, grid.places
    stored = parts * points if by_row is None else route.extent.rows

    def shapes(fields: Sequence[Field], length: int) -> Shapes:
        return [((*batch, length, field.slots * bundle.channels), field.dtype.label) for field in fields]

    state = shapes(fold.state, stored)
    if parts == 1 and fold.results == fold.state and (by_row is None or route.keeps_rows):
        return state, None
    items = math.prod(batch) * points * bundle.channels

    def joining(parts: int, runs: int, earlier: Merge | None = None) -> Merge:
        sizes = merge_sizes(math.prod(batch), points, bundle.channels, parts if by_row is None else stored, runs)
        cost, positions = merge_cost(fold, -(-parts // runs)), tuple(map(fold.results.index, fold.state))
        return Merge(merge, sizes, cost, shapes(fold.results, runs * points), by_row, earlier, positions)

    runs = grids.merge_runs(limits, items, parts, fold.state[-1].slots)
    return state, joining(runs, 1, joining(parts, runs)) if runs > 1 else joining(parts, 1)
