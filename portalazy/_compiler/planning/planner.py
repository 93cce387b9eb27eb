"""The Plan, which fixes a Program's kernel for a device. It is a pure function of the two."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from portalazy._compiler.analysis.matmul import cpu_rules, is_contraction, is_outer_sum, is_wide_sum
from portalazy._compiler.ir.domains import Walk
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, Node
from portalazy._compiler.ir.ops import OPS
from portalazy._compiler.ir.program import Program, cost
from portalazy._compiler.planning.loop_fission import ahead
from portalazy._compiler.planning.placement import Placement, Placer
from portalazy._compiler.planning.target import Limits, PlanOverrides

_UNROLL_WIDTH = 16
_GPU_GROUP_SIZE = 128
_WARP = 32
# What a GPU's kernel needs beside its arrays, for addresses, counters and loads in flight. A network's gradient has far
# more of those. Both are what keeps the benchmarks out of scratch memory on every compiler of tools/ports.
_SCALAR_REGISTERS = 56
_CROWDED_REGISTERS = 144
_MOST_ALLOCATED_NODES = 400  # A longer formula is not worth lowering twice.
# Beside more, loads take no time, and what reads local memory cannot move to a function: see passes/outlining.py.
_MOST_SHORT_NODES = 500
_LEAST_HEIGHT = 8
_HELD_WORDS = 48  # Registers for the values of a block of columns.


@dataclass(frozen=True)
class Plan:
    walk: Walk
    lanes: int
    unroll: int
    group_size: int
    groups_per_block: int  # Groups too small to fill a warp share a work-group. They have no barriers.
    tile: int
    unroll_width: int
    private_bytes: int
    registers: int  # Words for the arrays that a GPU keeps in registers by unrolling their loops; 0 to unroll none.
    column_unroll: int
    column_block: int  # Columns that share one test of a monoid's rare branch, or 0; see codegen/column_blocks.py.
    unrolls_copies: bool  # Of a tile of columns to local memory. Their addresses then stay in registers.
    may_retry: bool  # Whether a tile of columns may run twice: see codegen/retries.py.
    loop_unroll: int  # Of the innermost loops over a vector axis.
    accumulators: int  # Vectors that a matrix product keeps in registers.
    register_tile: int  # The columns, or the entries, in a register tile of a long sum; 0 for plain loops.
    fissioned: tuple[Node, ...]  # Computed for a tile of columns in a loop of their own.
    outer_tile: int  # The side of the blocks in which a group sums outer products through local memory, or 0.
    caches_tables: bool  # Whether a work-item may keep its own copy of the part of a table that it reads or adds to.
    placements: Mapping[Node, Placement]
    flushes_subnormals: bool = False  # Whether an x86 takes subnormal results for zero: see analysis/underflow.py.

    @property
    def rows_per_group(self) -> int:
        return self.lanes * self.unroll * self.group_size

    @property
    def bits_per_item(self) -> int:
        """A power of two, so that no vector of rows has its bits in two words."""
        return 1 << (self.lanes * self.unroll - 1).bit_length()

    @cached_property
    def row_bits(self) -> tuple[int, ...]:
        """For each of a group's rows, its bit in a mask. A work-item's lie together, and one load brings them."""
        return tuple(
            item * self.bits_per_item + copy * self.lanes + lane
            for copy in range(self.unroll)
            for item in range(self.group_size)
            for lane in range(self.lanes)
        )

    @cached_property
    def refusal(self) -> str:
        """Why some input is not where the user asked for it, if one is not."""
        return next((placement.reason for placement in self.placements.values() if placement.refused), "")

    @property
    def stage(self) -> bool:
        return any(placement.memory == "local" for placement in self.placements.values())


def dense_height(limits: Limits, batch: int, rows: int, columns: int) -> int:
    """The most rows that a group should take, or 0 for any number. Small calls would not repay another kernel."""
    if batch * columns < 2**18:
        return 0
    if rows > _WARP:
        return tiled_height(limits, lambda height: -(-rows // height)) if limits.is_gpu else 0
    one_vector = _WARP if limits.is_gpu else limits.simd_bytes // 4
    return _LEAST_HEIGHT if rows <= _LEAST_HEIGHT else max(_LEAST_HEIGHT, one_vector)


def tiled_height(limits: Limits, visits: Callable[[int], float]) -> int:
    """As `dense_height`, given the columns that tiles of some height would visit. Low tiles fit a pattern closely,
    and tall ones share each column's loads."""
    lanes = max(1, limits.simd_bytes // 4)
    tallest, overhead = (4 * _GPU_GROUP_SIZE, 12) if limits.is_gpu else (max(_LEAST_HEIGHT, 4 * lanes), lanes / 2)
    heights = [tallest >> halvings for halvings in range((tallest // _LEAST_HEIGHT).bit_length())]
    best = min(heights, key=lambda height: visits(height) * (max(height, lanes) + height / 16 + overhead))
    return 0 if best == tallest else best


def can_keep_columns(limits: Limits, overrides: PlanOverrides) -> bool:
    return not limits.is_gpu and min(overrides.group_size or 1, limits.max_group_size) == 1


def _shape(
    program: Program, limits: Limits, overrides: PlanOverrides, walk: Walk, height: int, unroll: int
) -> tuple[int, int, int, int]:
    """Lanes, unroll, group size and pack."""
    height = height or 2**30
    lanes = overrides.lanes or max(1, min(16, height, limits.simd_bytes // (8 if program.uses_float64 else 4)))
    least_group = _WARP if limits.is_gpu else 1
    # Some of AMD's GPUs run 64 work-items together. A pattern's mask words count for more than that.
    full_group = 2 * least_group if limits.is_gpu and walk == "dense" else least_group
    unroll = overrides.unroll or max(1, min(unroll, height // (lanes * full_group)))
    may_pack = not program.has_totals and all(leaf.attr.placement != "local" for leaf in program.inputs)
    fitting = min(max(1 if may_pack else _WARP, height // (lanes * unroll)), _GPU_GROUP_SIZE)
    group_size = min(overrides.group_size or (fitting if limits.is_gpu else 1), limits.max_group_size)
    groups_per_block = overrides.groups_per_block or (
        _GPU_GROUP_SIZE // group_size if group_size < least_group and not overrides.group_size else 1
    )
    return lanes, unroll, group_size, min(groups_per_block, limits.max_group_size // group_size) if may_pack else 1


def plan(
    program: Program, limits: Limits, overrides: PlanOverrides, walk: Walk, height: int, sizes: Mapping[int, int]
) -> Plan:
    unroll_width = overrides.unroll_width or _UNROLL_WIDTH
    statements = sum(_statements(node, unroll_width) for node in program.nodes)
    # Along edges, rows have no column to share, and only weights are worth a register tile.
    unroll = 1 if walk == "edges" and not _has_long_products(program, unroll_width) else 0
    panel = _panel(program, limits, overrides, unroll_width) if walk != "edges" else 0
    unroll = unroll or (3 if panel and statements <= 600 else _unroll(program, limits, unroll_width, statements))
    lanes, unroll, group_size, groups_per_block = _shape(program, limits, overrides, walk, height, unroll)

    outer_tile, outer_bytes = _outer_tile(program, limits, group_size) if lanes == 1 < group_size else (0, 0)
    # A sum over the rows passes through a word of each float type per work-item.
    reserved = outer_bytes + (12 * group_size + 32 if program.has_totals else 0)
    is_short_on_gpu = limits.is_gpu and len(program.nodes) <= _MOST_SHORT_NODES
    stage = groups_per_block == 1 and (is_short_on_gpu if overrides.stage is None else overrides.stage)
    placer = Placer(limits, reserved, lanes * unroll * group_size, stage, unroll_width, sizes)
    tile, placements = placer.place(program, overrides.tile or _tile_for_column_sums(program))

    is_straight = not program.scatters and all(node.width <= unroll_width for node in program.nodes)
    is_light = limits.is_gpu and is_straight and statements <= 200
    is_allocated = lanes == 1 and overrides.private_bytes is None and len(program.nodes) <= _MOST_ALLOCATED_NODES
    default_private_bytes = 2048 if limits.is_gpu or group_size > 1 else 96 * 1024
    # A GPU hides latency with other warps, and a condition may spare a column all of its work.
    in_stages = is_straight and lanes > 1 and not (limits.is_gpu or panel or program.conditions or walk == "edges")
    column_unroll = (8 if statements * unroll <= 120 else 4 if statements * unroll <= 200 else 1) if is_light else 1
    has_blocks = column_unroll > 1 and lanes == 1 and walk != "edges" and not panel
    column_block = _column_block(program, limits, walk, unroll, unroll_width, statements) if has_blocks else 0
    return Plan(
        walk=walk,
        lanes=lanes,
        unroll=unroll,
        group_size=group_size,
        groups_per_block=groups_per_block,
        tile=tile,
        unroll_width=unroll_width,
        private_bytes=default_private_bytes if overrides.private_bytes is None else overrides.private_bytes,
        registers=_array_registers(program, limits) if is_allocated else 0,
        column_unroll=1 if column_block else column_unroll,
        column_block=column_block,
        unrolls_copies=column_unroll > 1 and limits.registers > Limits.registers,
        may_retry=is_light and lanes == 1 and not panel,
        loop_unroll=4 if is_short_on_gpu else 1,
        accumulators=16 if limits.is_gpu or limits.simd_bytes >= 64 else 12,
        register_tile=panel,
        fissioned=ahead(program, unroll_width) if in_stages and statements <= 300 else (),
        outer_tile=outer_tile,
        caches_tables=not limits.is_gpu and limits.float64 and group_size == 1,
        placements=placements,
    )


def _column_block(program: Program, limits: Limits, walk: Walk, unroll: int, unroll_width: int, statements: int) -> int:
    """As many columns as keep the code short, and their values in registers."""
    fold, *others = program.folds
    if others or not fold.monoid.takes_blocks(fold.values) or any(field.slots > unroll_width for field in fold.state):
        return 0
    words = sum(value.width * value.dtype.size // 4 * (unroll if value.axes & ROW else 1) for value in fold.values)
    words += unroll if program.conditions or walk == "block_sparse" else 0
    state = unroll * fold.channels * sum(field.slots for field in fold.state)
    # Most of the rest goes to the columns' inputs and to differences, which compilers compute far ahead.
    room = min(_HELD_WORDS, _array_registers(program, limits) // 2 - state)
    fitting = (size for size in (8, 4) if size * words <= room and size * statements * unroll <= 1000)
    return next(fitting, 0)


def _array_registers(program: Program, limits: Limits) -> int:
    is_crowded = any(is_outer_sum(fold) for fold in program.folds)
    return max(8, limits.registers - (_CROWDED_REGISTERS if is_crowded else _SCALAR_REGISTERS)) if limits.is_gpu else 0


def _panel(program: Program, limits: Limits, overrides: PlanOverrides, unroll_width: int) -> int:
    """Times three vectors of rows, this fills the registers. No GPU has run a panel, so there only `overrides` asks."""
    terms = [term for fold in program.folds if fold.keeps != COLUMN for term in fold.monoid.terms(fold.values)]
    is_wanted = any(is_wide_sum(term, cpu_rules(unroll_width)) for term in terms)
    if not (is_wanted or any(is_contraction(node, cpu_rules(unroll_width)) for node in program.nodes)):
        return 0
    return (
        overrides.register_tile
        if overrides.register_tile is not None
        else 0
        if limits.is_gpu
        else 8
        if limits.simd_bytes >= 64
        else 4
    )


def _tile_for_column_sums(program: Program) -> int | None:
    """Each value of each column leaves a vector until the tile ends, and those should stay in the first cache."""
    return None if not program.column_bytes else 64 if program.column_bytes <= 16 else 32


def _statements(node: Node, unroll_width: int) -> int:
    """Roughly, the instructions in a node's text, where a long vector is a loop."""
    if node.op == "contract":
        return 8 if max(node.width, node.attr.inner) > unroll_width else cost(node)
    if node.op in OPS:
        return OPS[node.op].cost if node.width > unroll_width else cost(node)
    return 64 if node.op == "gather" else min(cost(node), 4 * unroll_width)


def _has_long_products(program: Program, unroll_width: int) -> bool:
    products = [node for node in program.nodes if node.op == "contract" and node.axes == PAIR]
    return any(max(node.width, node.attr.inner) > unroll_width for node in products)


def _unroll(program: Program, limits: Limits, unroll_width: int, statements: int) -> int:
    """Several vectors of rows share each column's loads and hide each other's latency, while registers last."""
    if any(node.op == "recurrence" and node.width > 1 for node in program.nodes):
        return 1  # Each row has whole tables of its own, and waits for memory.
    if _has_long_products(program, unroll_width) and statements <= 1200:
        # Each weight is then loaded once for all of a register tile's rows.
        if not limits.is_gpu:
            return 4 if limits.simd_bytes >= 64 else 3
        # A gradient keeps every layer of a network, and else one layer's input and output are alive at a time.
        layers = [node.width + node.attr.inner for node in program.nodes if node.op == "contract" and node.axes == PAIR]
        return 2 if not program.has_totals and 2 * max(layers) <= _array_registers(program, limits) else 1
    if statements > 600:
        return 1  # A long formula has parallelism of its own, and compile time counts.
    widths = [leaf.width for leaf in program.inputs if leaf.axes == ROW]
    folds = [fold for fold in program.folds if fold.keeps != COLUMN]
    widths += [fold.channels * (field.slots if limits.is_gpu else 1) for fold in folds for field in fold.state]
    if limits.is_gpu:
        return 4 if sum(widths) <= 12 else 2 if sum(widths) <= 32 else 1
    live = sum(width for width in widths if width <= unroll_width)
    return 4 if live <= 10 and statements <= 300 else 2


def _outer_tile(program: Program, limits: Limits, group_size: int) -> tuple[int, int]:
    """The block's side, and the local memory for both factors of every row of the group."""
    word = sum(dtype.size for dtype in {fold.dtype for fold in program.folds if is_outer_sum(fold)})
    for side in (16, 8, 4) if word else ():
        size = 2 * (side + 1) * group_size * word
        if size <= limits.local_bytes // 2:
            return side, size
    return 0, 0
