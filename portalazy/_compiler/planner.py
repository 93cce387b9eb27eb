"""How a Program runs on a device. Pure functions: the Plan fixes the kernel, the Schedule one call's grid."""

from dataclasses import dataclass
from typing import NamedTuple

from portalazy._compiler.graph import COLUMN, NUMBER, ROW, Node
from portalazy._compiler.program import Program, cost
from portalazy._compiler.target import Forced, Limits

# Sums are plain within a tile and compensated across tiles, so this also bounds their rounding error.
_TILE = 128
_SMALLEST_STAGED_TILE = 32
_UNROLL_WIDTH = 16
_GPU_GROUP_SIZE = 128
# Selections count columns in 32 bits from the start of their split.
_LONGEST_SPLIT = 2**30
# Cutting the columns finer than this many operations per group costs more than it gains.
_LEAST_GROUP_WORK = 1e6
_WORKSPACE_BYTES = 2**28


class Placement(NamedTuple):
    memory: str  # private, local or global
    reason: str


@dataclass(frozen=True)
class Plan:
    lanes: int
    unroll: int
    group_size: int
    tile: int
    unroll_width: int
    private_bytes: int
    column_unroll: int
    product_tile: int  # Entries of a matrix product that are accumulated together.
    placements: tuple[tuple[Node, Placement], ...]

    @property
    def rows_per_group(self) -> int:
        return self.lanes * self.unroll * self.group_size

    @property
    def staged(self) -> list[Node]:
        return [leaf for leaf, placement in self.placements if placement.memory == "local"]

    @property
    def stage(self) -> bool:
        return bool(self.staged)


class Schedule(NamedTuple):
    """A group takes one batch entry, one split of the columns, and every `strips`-th tile of rows."""

    strips: int
    splits: int
    span: int  # Columns per split.
    groups: int


def has_few_rows(batch: int, rows: int, columns: int) -> bool:
    """The one size class with a kernel of its own. Small calls stay out of it: they would not repay a compile."""
    return rows <= 32 and batch * columns >= 2**18


def plan(program: Program, limits: Limits, forced: Forced, few_rows: bool) -> Plan:
    unroll_width = forced.unroll_width or _UNROLL_WIDTH
    lanes = forced.lanes or max(1, min(16, limits.simd_bytes // (8 if program.uses_float64 else 4)))
    group_size = forced.group_size or (1 if not limits.is_gpu else 32 if few_rows else _GPU_GROUP_SIZE)
    group_size = min(group_size, limits.max_group_size)
    statements = sum(min(cost(node), 4 * unroll_width) for node in program.nodes)
    unroll = forced.unroll or (1 if few_rows else _unroll(program, limits, unroll_width, statements))

    stage = limits.is_gpu if forced.stage is None else forced.stage
    # Half at most, so that several groups fit on a compute unit; sums over the rows need a word per work-item.
    room = limits.local_bytes // 2 - 8 * group_size if stage else 0
    tile, staged = _column_tile(program, room, forced.tile)
    placements = tuple((leaf, _place(leaf, staged, stage, unroll_width)) for leaf in program.inputs)

    default_private_bytes = 2048 if limits.is_gpu or group_size > 1 else 96 * 1024
    return Plan(
        lanes=lanes,
        unroll=unroll,
        group_size=group_size,
        tile=tile,
        unroll_width=unroll_width,
        private_bytes=default_private_bytes if forced.private_bytes is None else forced.private_bytes,
        column_unroll=4 if limits.is_gpu and statements * unroll <= 200 else 1,
        product_tile=4,
        placements=placements,
    )


def _unroll(program: Program, limits: Limits, unroll_width: int, statements: int) -> int:
    """Several vectors of rows share each column's loads and hide each other's latency, while registers last."""
    if statements > 600:
        return 1  # A long formula has parallelism of its own, and compile time counts.
    widths = [leaf.width for leaf in program.inputs if leaf.axes == ROW]
    widths += [fold.channels * (field.slots if limits.is_gpu else 1) for fold in program.folds for field in fold.state]
    if limits.is_gpu:
        return 4 if sum(widths) <= 12 else 2 if sum(widths) <= 32 else 1
    live = sum(width for width in widths if width <= unroll_width)
    return 4 if limits.simd_bytes >= 64 and live <= 10 and statements <= 300 else 2


def _column_tile(program: Program, room: int, forced_tile: int | None) -> tuple[int, set[Node]]:
    """The tile's length, and the column inputs that fit in local memory at that length, narrowest first."""
    staged, column_bytes = set(), 0
    for leaf in sorted((leaf for leaf in program.inputs if leaf.axes == COLUMN), key=lambda leaf: leaf.width):
        size = leaf.width * leaf.dtype.size
        if (column_bytes + size) * (forced_tile or _SMALLEST_STAGED_TILE) <= room:
            staged.add(leaf)
            column_bytes += size
    tile = forced_tile or _TILE
    while staged and tile * column_bytes > room:
        tile //= 2
    return tile, staged


def _place(leaf: Node, staged: set[Node], stage: bool, unroll_width: int) -> Placement:
    if leaf.attr.storage == NUMBER:
        return Placement("private", "a number, passed by value")
    if leaf.axes == ROW:
        return Placement("private", "each work-item keeps its own rows")
    if leaf in staged:
        return Placement("local", "the group shares a tile of columns")
    if leaf.axes == COLUMN:
        return Placement("global", "a tile does not fit in local memory" if stage else "read in order, through caches")
    if leaf.width <= unroll_width:
        return Placement("private", "a short parameter, read once")
    return Placement("global", "a long parameter, read where it is used")


def schedule(
    program: Program, plan: Plan, limits: Limits, forced: Forced, batch: int, rows: int, columns: int
) -> Schedule:
    if batch == 0:
        return Schedule(1, 1, plan.tile, 0)
    # Enough groups that the last ones to finish leave little of the device idle.
    enough = limits.compute_units * (16 if limits.is_gpu else 8) if limits.compute_units > 1 else 1
    strips = max(1, -(-rows // plan.rows_per_group))
    if program.has_totals:
        # Each group writes a partial sum of every parameter, so their number must not grow with the rows.
        strips = min(strips, forced.strips or -(-4 * enough // batch))

    splits = forced.splits or enough // (batch * strips)
    if splits > 1 and not forced.splits:
        worthwhile = int(columns * program.pair_cost * plan.rows_per_group / _LEAST_GROUP_WORK)
        splits = min(splits, worthwhile, columns // max(fold.monoid.shortest_split for fold in program.folds))
    tiles = max(1, -(-columns // (max(1, splits) * plan.tile)))
    span = min(tiles, _LONGEST_SPLIT // plan.tile) * plan.tile
    splits = max(1, -(-columns // span))
    return Schedule(strips, splits, span, batch * strips * splits)


def groups_per_launch(limits: Limits, workspace_per_group: int) -> int:
    """Launches reuse one workspace, which keeps it bounded."""
    if not workspace_per_group:
        return 2**23  # Times the group size, this stays within a 32-bit grid.
    room = min(_WORKSPACE_BYTES, limits.max_allocation) // workspace_per_group
    return max(1, min(room, 16 * limits.compute_units))
