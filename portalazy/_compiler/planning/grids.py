"""Divides a call's pairs among a kernel's groups, and the groups among launches. Nothing here changes the kernel."""

import math
from dataclasses import replace
from typing import NamedTuple

from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning import heuristics, wide_grids
from portalazy._compiler.planning.plan import Plan
from portalazy._compiler.planning.target import Limits, PlanOverrides
from portalazy._compiler.planning.tree_walk import padded_leaves

# Selections count columns in 32 bits from the start of their split.
_LONGEST_SPLIT = 2**30
# Splitting the columns so that a group has fewer operations than this costs more than it gains. On a GPU, a group of
# under 128 work-items needs less, in proportion.
_LEAST_GROUP_WORK = 1e6
_LEAST_STATE_WORK = 128  # The same for each row, since its state is stored and merged once for every split.
_WORKSPACE_BYTES = 2**28
_PARTIAL_SUM_BYTES = 2**28
_CACHED_BYTES = 2**20
_LARGEST_TABLE_CACHE = 2**24
_LONGEST_TOTAL = 256  # Tiles of rows in one partial sum of a parameter's gradient, which bounds its rounding error.
_BUSY_ITEMS = 512  # The work-items that a GPU's compute unit needs to hide its latencies.
_SHORT_ROW_TILE = 4000  # In operations of one work-item. Starting a group takes about 150.
_GROUPS_TO_BALANCE = 256  # For each compute unit: eight times the most that it runs at once.
_LONGEST_MERGE = 128  # This many steps of one work-item take about as long as another launch.
_LARGEST_LAUNCH = 2**23  # Times the group size, this stays within a 32-bit grid.


class Grid(NamedTuple):
    """How a call is divided. Each group takes one batch entry, one strip of the rows and one split of the columns."""

    strips: int  # A strip is every `strips`-th tile of rows. Usually each tile of rows is a strip of its own.
    splits: int  # A split is a range of columns. The splits' partial results are merged afterwards.
    span: int  # The columns in one split.
    groups: int
    # The partial sums that a sum over the whole batch has. Each group of a launch adds to its own, so this is also the
    # most groups in one launch.
    places: int


class Extent(NamedTuple):
    """The size of a call, as its kernel sees it. Along edges, the rows are segments of the graph's rows."""

    batch: int
    rows: int
    columns: int
    mean: float  # The columns that a tile of rows visits, on average.
    longest: int  # The most columns that any tile of rows visits.


def choose(program: Program, plan: Plan, limits: Limits, overrides: PlanOverrides, extent: Extent) -> Grid:
    """A grid with enough groups to keep the device busy, whose partial results still take little memory."""
    batch, rows, columns, mean, longest = extent
    if batch == 0:
        return Grid(1, 1, plan.tile, 0, 0)
    enough = limits.compute_units * heuristics.of(limits).groups_per_unit if limits.compute_units > 1 else 1
    enough *= plan.groups_per_block
    affordable = min(_PARTIAL_SUM_BYTES, limits.largest_scratch)
    strips = row_tiles = max(1, -(-rows // plan.rows_per_group))
    if wide := program.column_bytes and wide_grids.strips_and_splits(program, limits, batch, rows, columns):
        overrides = replace(overrides, splits=overrides.splits or wide[1])
        strips = min(strips, overrides.strips or wide[0])
    elif program.column_bytes:
        # Each strip has partial sums for every column, and each split for every row. Balancing them makes the fewest.
        # With tables, strips are better, since each split would fill the table caches again.
        balanced = enough if program.tables else math.isqrt(enough * rows // max(1, batch * columns))
        most = min(balanced, -(-enough // batch), affordable // max(1, 2 * batch * columns * program.column_bytes))
        strips = min(strips, overrides.strips or max(1, most))
    if program.tables and plan.caches_tables and not limits.workers:
        # A group that takes many tiles of rows finds the memory of its table cache still warm.
        strips = min(strips, overrides.strips or -(-4 * limits.compute_units // batch))
        enough //= 2
    if limits.is_gpu and plan.walk != "tree" and longest * program.pair_cost * plan.unroll < _SHORT_ROW_TILE:
        # Finding its batch entry and its arrays would be much of a group's work, so each takes several tiles of rows.
        plenty = _GROUPS_TO_BALANCE * limits.compute_units * plan.groups_per_block
        strips = min(strips, overrides.strips or -(-plenty // batch))
    places = _LARGEST_LAUNCH
    if program.has_totals:
        # Each group writes a partial sum for every parameter, which calls for few groups. But a partial sum is not
        # compensated, so it must not take too many tiles.
        most = max(1, min(max(4 * enough, batch * row_tiles // _LONGEST_TOTAL), affordable // program.total_bytes))
        strips, enough = min(strips, overrides.strips or -(-most // batch)), min(enough, most)
        places = overrides.strips or max(most, min(_CACHED_BYTES, affordable) // program.total_bytes)

    if plan.walk == "tree":
        # A split would hide from a row the columns that let it skip. A resumable kernel counts a tile for each node.
        span = 2 * padded_leaves(columns, plan.tile) * plan.tile
        return Grid(strips, 1, span, batch * strips, min(batch * strips, places))
    # Split until the longest tile of rows is no more than a group's fair share. A graph's rows are already segments.
    splits = 1 if plan.walk == "edges" else overrides.splits or int(enough * longest / max(1, mean) / (batch * strips))
    if splits > 1 and not overrides.splits:
        group_work = longest * program.pair_cost * plan.rows_per_group * plan.groups_per_block * (row_tiles // strips)
        least_work = _LEAST_GROUP_WORK * (min(1, plan.group_size * plan.groups_per_block / 128) if limits.is_gpu else 1)
        worthwhile = int(min(group_work / least_work, mean * program.pair_cost / _LEAST_STATE_WORK))
        shortest = max((fold.monoid.shortest_split for fold in program.folds), default=plan.tile)
        splits = min(splits, worthwhile, columns // shortest, affordable // max(1, batch * rows * program.row_bytes))
        if limits.is_gpu and plan.walk == "dense" and any(fold.monoid.warm_up(longest) for fold in program.folds):
            splits = _quickest_splits(program, plan, limits, batch * strips, longest, splits)
    tiles = max(1, -(-columns // (max(1, splits) * plan.tile)))
    span = min(tiles, _LONGEST_SPLIT // plan.tile) * plan.tile
    splits = max(1, -(-columns // span))
    groups = batch * strips * splits
    return Grid(strips, splits, span, groups, min(groups, places))


def _quickest_splits(program: Program, plan: Plan, limits: Limits, strips: int, columns: int, most: int) -> int:
    """For a monoid that is slow at the start of each split: fewer splits may be faster, if every unit stays busy."""
    least = -(-_BUSY_ITEMS * limits.compute_units // (strips * plan.group_size))

    def time(splits: int) -> float:
        span, turns = columns / splits, math.ceil(strips * splits / plan.groups_per_block / limits.compute_units)
        warm_up = sum(fold.channels * fold.monoid.warm_up(span) for fold in program.folds)
        return turns * (span * program.pair_cost + warm_up)

    return min(range(least, most + 1, max(1, (most - least) // 16)), key=time, default=most)


def merge_runs(limits: Limits, items: int, parts: int, slots: int) -> int:
    """How many runs of parts a first merge should combine in parallel, or 1 if a single merge should take them all."""
    is_long = parts >= 16 and parts * slots >= _LONGEST_MERGE
    return math.isqrt(parts) if limits.is_gpu and is_long and items < _BUSY_ITEMS * limits.compute_units else 1


def repays_a_table_cache(entries: int, entry_bytes: int, visits: int) -> bool:
    """Whether to copy `entries` of a table for a tile of rows that will make `visits` to them."""
    return entries <= visits and entries * entry_bytes <= _LARGEST_TABLE_CACHE


def launches(limits: Limits, grid: Grid, workspace_per_group: int) -> tuple[int, int]:
    """Returns the groups in one launch, and the number of workspaces. Launches reuse those, which bounds the memory."""
    step = max(1, grid.places)
    if not workspace_per_group:
        return step, 0
    if not limits.workers:
        room = min(_WORKSPACE_BYTES, limits.largest_scratch) // workspace_per_group
        step = max(1, min(step, room, heuristics.of(limits).workspaces_per_unit * limits.compute_units))
    return step, min(grid.groups, limits.workers or step)
