"""Plans a kernel of plain loops: the shape of a group, how far each loop is unrolled, and where the inputs are read."""

from collections.abc import Mapping
from typing import NamedTuple

from portalazy._compiler.analysis import column_sums, matmul
from portalazy._compiler.analysis.layers import layers
from portalazy._compiler.ir.domains import Walk
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, UNIFORM, Node
from portalazy._compiler.ir.histogram import Histogram, is_counting
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.ops import ELEMENTWISE_OPS
from portalazy._compiler.ir.program import Fold, Program, cost
from portalazy._compiler.planning import heuristics, loop_fission
from portalazy._compiler.planning.placement import LONGEST_TILE, Placement, Placer
from portalazy._compiler.planning.plan import PANEL, Plan
from portalazy._compiler.planning.target import Limits, PlanOverrides

_UNROLL_WIDTH = 16
_SHORT_UNROLL = 4  # The vectors of rows in a CPU's work-item, for a short formula.
# The registers that a GPU's kernel needs beside its arrays, for addresses, counters and loads in flight. A network's
# gradient needs far more. These numbers keep the benchmarks out of scratch memory on every compiler of tools/ports.
_SCALAR_REGISTERS = 56
_CROWDED_REGISTERS = 104
_LAYER_TILE = 32  # The registers for the running sums of a layer, with four rows in a work-item.
_MOST_ALLOCATED_NODES = 400  # A longer formula does not repay the time that register promotion takes.
# A longer formula stages nothing. Its loads take no time beside its arithmetic, and code that reads local memory cannot
# be moved into a function: see codegen/passes/outlining.py.
_MOST_SHORT_NODES = 500
_LOCAL_BYTES_FOR_COLUMNS = 6 * 1024  # Staged factors leave this much for a tile of columns, and for sums over rows.
_BLOCK_REGISTERS = 48  # For the values of a block of columns.
_MOST_CACHED_ENTRIES = 512  # Of a row. With more, the arrays of four vectors of rows crowd a CPU's second cache.
_SHARED_PRIVATE_BYTES = 2048  # On a CPU, all the work-items of a group have their private arrays on one stack.


class CallShape(NamedTuple):
    """What the planner knows about the calls that a kernel will serve."""

    walk: Walk
    height: int  # The most rows that a group should take, or 0 for any number.
    # By slot: a bound on the bytes of each input that asks for constant memory, and 0 for any other with batch axes.
    input_bytes: Mapping[int, int]


class SetAside(NamedTuple):
    """The local memory that the caller has shared out already, with room to stage every row's factors at once."""

    local_bytes: int
    placements: Mapping[Node, Placement]


class _Group(NamedTuple):
    """The fields of a Plan that give a group its shape."""

    lanes: int
    unroll: int
    size: int
    per_block: int


def plan(
    program: Program, limits: Limits, overrides: PlanOverrides, shape: CallShape, set_aside: SetAside | None = None
) -> Plan:
    preferred, walk = heuristics.of(limits), shape.walk
    unroll_width = overrides.unroll_width or _UNROLL_WIDTH
    statements = sum(_statements(node, unroll_width, limits.is_gpu) for node in program.nodes)
    is_short = len(program.nodes) <= _MOST_SHORT_NODES

    register_tile = 0
    if walk != "edges" and _has_tileable_sums(program, unroll_width):
        register_tile = preferred.register_tile if overrides.register_tile is None else overrides.register_tile
    if walk == "edges" and not _has_long_products(program, unroll_width):
        unroll = 1  # Along edges, rows have no column in common, and only a matrix of weights is worth sharing.
    elif register_tile and statements <= 600:
        unroll = 3
    else:
        unroll = _unroll(program, limits, unroll_width, statements)
        is_plain = walk == "dense" and not (limits.is_gpu or _has_long_products(program, unroll_width))
        if shape.height and is_plain and unroll == _SHORT_UNROLL:
            unroll = _fitted_unroll(program, limits, shape.height)
    lanes, unroll, group_size, groups_per_block = _group(program, limits, overrides, shape, unroll)

    outer_tile, outer_bytes = _outer_tile(program, limits, group_size) if lanes == 1 < group_size else (0, 0)
    if set_aside:
        outer_tile, outer_bytes = group_size * any(map(matmul.is_outer_sum, program.folds)), set_aside.local_bytes
    # A sum over the rows passes through local memory, with a float32 and a float64 for each work-item.
    reserved = outer_bytes + (12 * group_size + 32 if program.has_totals else 0)
    bin_bytes = sum(8 * fold.channels for fold in program.folds if is_counting(fold))
    shares_bins = lanes == 1 < group_size and 0 < bin_bytes <= limits.local_bytes // 2
    reserved += bin_bytes * shares_bins
    stage = preferred.stages_inputs and is_short if overrides.stage is None else overrides.stage
    rows = lanes * unroll * group_size
    placer = Placer(limits, reserved, rows, stage and groups_per_block == 1, unroll_width, shape.input_bytes)
    # Registers already limit these kernels to a few groups on a compute unit.
    may_take_all = program.has_totals or set_aside is not None
    given = set_aside.placements if set_aside else {}
    tile, placements = placer.place(program, overrides.tile or _short_tile(program), given, may_take_all)

    # A GPU's tile is short where local memory has no room for more columns.
    has_short_tiles = limits.is_gpu and tile < LONGEST_TILE and not register_tile
    # A CPU's long vectors lie beyond its first cache, where compensating them takes as long as several columns do.
    plain_columns = LONGEST_TILE if has_short_tiles else 0 if limits.is_gpu else 2 * LONGEST_TILE

    is_straight_line = not program.scatters and all(node.width <= unroll_width for node in program.nodes)
    may_unroll_columns = preferred.unrolls_columns and is_straight_line and statements <= 200
    column_unroll = 1
    if may_unroll_columns and statements * unroll <= 200:
        # Each edge's vectors wait in registers of their own, which leaves no room for a wide result as well.
        is_crowded = walk == "edges" and program.row_bytes > 16
        column_unroll = 8 if statements * unroll <= 120 and not is_crowded else 4
    has_blocks = column_unroll > 1 and lanes == 1 and walk != "edges" and not register_tile
    column_block = _column_block(program, limits, walk, unroll, unroll_width, statements) if has_blocks else 0
    # A condition may spare a column all of its work, which a loop ahead of the test would have done already.
    may_fission = preferred.fissions_loops and is_straight_line and lanes > 1 and statements <= 300
    fissions = may_fission and not (register_tile or program.conditions or walk == "edges")
    fissioned = loop_fission.early_values(program, unroll_width) if fissions else ()
    tile = overrides.tile or loop_fission.fitted_tile(fissioned, lanes * unroll, tile)
    # A guard is one instruction, which shows only in a short formula. Under a pattern, zeros may be in every tile.
    is_short_and_dense = is_straight_line and statements <= 100 and walk == "dense" and not program.has_totals
    retries_in_vectors = preferred.takes_newton_steps and is_short_and_dense and group_size == 1

    private_bytes = preferred.private_bytes if group_size == 1 else _SHARED_PRIVATE_BYTES
    allocates = lanes == 1 and overrides.private_bytes is None and len(program.nodes) <= _MOST_ALLOCATED_NODES
    # With one row in a work-item, AMD's compiler adds more moves than the additions that this saves.
    from_biases = unroll > 1 or limits.tensor_cores
    return Plan(
        walk=walk,
        lanes=lanes,
        unroll=unroll,
        group_size=group_size,
        groups_per_block=groups_per_block,
        tile=tile,
        tiles_per_carry=max(1, plain_columns // tile) if walk == "dense" and not overrides.tile else 1,
        unroll_width=unroll_width,
        private_bytes=private_bytes if overrides.private_bytes is None else overrides.private_bytes,
        registers=_array_registers(program, limits) if allocates else 0,
        column_unroll=1 if column_block else column_unroll,
        column_block=column_block,
        unrolls_copies=column_unroll > 1 and limits.registers > Limits.registers,
        may_retry=(may_unroll_columns if lanes == 1 else retries_in_vectors) and not register_tile,
        loop_unroll=preferred.loop_unroll if is_short else 1,
        accumulators=preferred.accumulators,
        register_tile=register_tile,
        fissioned=fissioned,
        layers=layers(program, unroll_width, from_biases) if limits.is_gpu and lanes == 1 else {},
        outer_tile=outer_tile,
        staged_sums=_staged_sums(program, unroll_width) if outer_tile else (),
        caches_tables=preferred.caches_tables and group_size == 1,
        placements=placements,
        shares_bins=shares_bins,
    )


def _group(program: Program, limits: Limits, overrides: PlanOverrides, shape: CallShape, unroll: int) -> _Group:
    """The shape of a group. It has the `unroll` that the formula would like, unless that makes it too tall."""
    preferred, height = heuristics.of(limits), shape.height or 2**30
    lanes = overrides.lanes or max(1, min(16, height, limits.simd_bytes // (8 if program.uses_float64 else 4)))
    # Some of AMD's GPUs run two warps' work-items together. Under a pattern, the cost of its mask words counts more.
    full_group = preferred.lockstep_items * (2 if limits.is_gpu and shape.walk == "dense" else 1)
    unroll = overrides.unroll or max(1, min(unroll, height // (lanes * full_group)))
    # Groups that share a block can use no barrier, and so no local memory.
    may_share = not program.has_totals and all(leaf.attr.placement != "local" for leaf in program.inputs)
    fitting = min(max(1 if may_share else preferred.lockstep_items, height // (lanes * unroll)), preferred.group_size)
    size = min(overrides.group_size or fitting, limits.max_group_size)
    is_small = size < preferred.lockstep_items and not overrides.group_size
    per_block = overrides.groups_per_block or (preferred.group_size // size if is_small else 1)
    return _Group(lanes, unroll, size, min(per_block, limits.max_group_size // size) if may_share else 1)


def _unroll(program: Program, limits: Limits, unroll_width: int, statements: int) -> int:
    """The vectors of rows in a work-item: as many as fit in registers.

    Several share each column's loads, and hide each other's latency.
    """
    if any(node.op == "recurrence" and node.width > 1 for node in program.nodes):
        return 1  # Each row has whole tables of its own, and waits for memory.
    if _has_long_products(program, unroll_width) and statements <= 1200:
        return _unroll_for_network(program, limits, unroll_width)
    if statements > 600:
        return 1  # A long formula has parallelism of its own, and unrolling it would take long to compile.
    widths = [leaf.width for leaf in program.inputs if leaf.axes == ROW]
    folds = [fold for fold in program.folds if not (fold.keeps & COLUMN or isinstance(fold.monoid, Histogram))]
    widths += [fold.channels * (field.slots if limits.is_gpu else 1) for fold in folds for field in fold.state]
    if limits.is_gpu:
        return 4 if sum(widths) <= 12 else 2 if sum(widths) <= 32 else 1
    if sum(widths) > _MOST_CACHED_ENTRIES:
        return 2
    live = sum(width for width in widths if width <= unroll_width)
    return _SHORT_UNROLL if live <= 10 and statements <= 300 else 2


def _fitted_unroll(program: Program, limits: Limits, rows: int) -> int:
    """For a short formula on a CPU with this many rows: the `unroll` that leaves the fewest vectors of them empty."""
    vectors = -(-rows * (8 if program.uses_float64 else 4) // max(8, limits.simd_bytes))
    inputs = sum(leaf.width for leaf in program.inputs if leaf.axes == ROW)
    is_sum = all(isinstance(fold.monoid, Sum) and fold.keeps == ROW for fold in program.folds)
    is_light = inputs + sum(fold.channels for fold in program.folds) <= 4 and is_sum
    most = 7 if is_light and limits.simd_bytes >= 64 else _SHORT_UNROLL
    # Going through the columns once more costs about a third of a vector's work.
    return min(range(1, most + 1), key=lambda unroll: -(-vectors // unroll) * (3 * unroll + 1))


def _unroll_for_network(program: Program, limits: Limits, unroll_width: int) -> int:
    """The vectors of rows in a work-item for a network, where each weight is loaded once for all of them."""
    if not limits.is_gpu:
        return 4 if limits.simd_bytes >= 64 else 3
    if program.has_totals:
        return 1  # A gradient keeps the values of every layer.
    alive, registers = _entries_alive(program, unroll_width), _array_registers(program, limits)
    held = sum(leaf.width for leaf in program.inputs if leaf.axes == ROW) + 2 * sum(f.channels for f in program.folds)
    if 4 * (alive + held) * (1 + program.uses_float64) <= registers - _LAYER_TILE:
        return 4
    return 2 if 2 * alive * (1 + program.uses_float64) <= registers - _LAYER_TILE else 1


def _entries_alive(program: Program, unroll_width: int) -> int:
    """The most entries of a network's layers that a row needs at once: usually those of one input and one output."""
    products = [node for node in program.nodes if node.op == "contract" and node.axes == PAIR]
    # An activation that is applied after the product is whole needs a second array.
    alive = {node: node.width + max(node.attr.inner, node.width) for node in products}
    for layer in layers(program, unroll_width).values():
        if layer.output:
            alive |= {layer.product: layer.product.attr.inner + layer.output.width, layer.output: 0}
        elif any(layer.value in product.args for product in products):
            alive[layer.product] = layer.product.attr.inner + layer.product.width
    return max(alive.values())


def _column_block(program: Program, limits: Limits, walk: Walk, unroll: int, unroll_width: int, statements: int) -> int:
    """The most columns in a block that keep the code short and their values in registers, or 0 for no blocks."""
    fold, *others = program.folds
    if others or not fold.monoid.takes_blocks(fold.values) or any(field.slots > unroll_width for field in fold.state):
        return 0
    words = sum(value.width * value.dtype.size // 4 * (unroll if value.axes & ROW else 1) for value in fold.values)
    words += unroll if program.conditions or walk == "block_sparse" else 0
    state = unroll * fold.channels * sum(field.slots for field in fold.state)
    # Most of the other half goes to the columns' inputs and to differences, which compilers compute far ahead.
    room = min(_BLOCK_REGISTERS, _array_registers(program, limits) // 2 - state)
    fitting = (size for size in (8, 4) if size * words <= room and size * statements * unroll <= 1000)
    return next(fitting, 0)


def _array_registers(program: Program, limits: Limits) -> int:
    """The registers that a GPU's work-item can spend on arrays. A CPU leaves that to its compiler."""
    is_crowded = any(map(matmul.is_outer_sum, program.folds))
    return max(8, limits.registers - (_CROWDED_REGISTERS if is_crowded else _SCALAR_REGISTERS)) if limits.is_gpu else 0


def _outer_tile(program: Program, limits: Limits, group_size: int) -> tuple[int, int]:
    """`Plan.outer_tile`, and the bytes of local memory that it takes for a panel of both factors."""
    word = sum(dtype.size for dtype in {fold.dtype for fold in program.folds if matmul.is_outer_sum(fold)})
    room = limits.local_bytes // 2
    # A compute unit with tensor cores has local memory for two groups that take all they may. Placed inputs go first.
    if limits.tensor_cores and all(leaf.attr.placement != "local" for leaf in program.inputs):
        weights = sum(leaf.width * leaf.dtype.size for leaf in program.inputs if leaf.axes == UNIFORM)
        room = max(room, limits.local_bytes - weights - _LOCAL_BYTES_FOR_COLUMNS)
    for rounds in (1, 2, 4, 8) if word else ():
        rows = group_size // rounds
        if group_size % rounds == 0 and (size := 2 * (PANEL + 4) * rows * word) <= room:
            return rows, size
    return 0, 0


def _staged_sums(program: Program, unroll_width: int) -> tuple[Fold, ...]:
    """The outer sums, and the long sums over all pairs that can use the same local memory, as for a bias."""
    outer = tuple(filter(matmul.is_outer_sum, program.folds))
    totals = (fold for fold in program.folds if fold.keeps == UNIFORM and fold not in outer)
    dtypes = {fold.dtype for fold in outer}
    return outer + tuple(fold for fold in totals if fold.dtype in dtypes and fold.channels > unroll_width)


def _short_tile(program: Program) -> int | None:
    """A short tile if some sinks keep vectors for each of its columns, which should stay in the L1 cache."""
    if stored := sum(fold.channels for fold in program.folds if fold.keeps == PAIR):
        return max(1, 128 >> (stored - 1).bit_length(), 16 if stored <= 16 else 1)
    summed = sum(fold.channels * fold.dtype.size for fold in column_sums.narrow_column_sums(program))
    return None if not summed else 64 if summed <= 16 else 32


def _statements(node: Node, unroll_width: int, is_gpu: bool) -> int:
    """Roughly the number of instructions in a node's code. A long vector is a loop, and so counts only once."""
    if node.op == "contract":
        return 8 if max(node.width, node.attr.inner) > unroll_width else cost(node)
    if node.op in ELEMENTWISE_OPS:
        return ELEMENTWISE_OPS[node.op].cost if node.width > unroll_width else cost(node)
    if node.op == "gather":  # A CPU reads a table one lane at a time.
        return 4 + min(node.width, unroll_width) if is_gpu else 64
    return 32 if node.op == "check" and is_gpu else min(cost(node), 4 * unroll_width)


def _has_tileable_sums(program: Program, unroll_width: int) -> bool:
    rules = matmul.cpu_rules(unroll_width)
    terms = [term for fold in program.folds if not fold.keeps & COLUMN for term in fold.monoid.terms(fold.values)]
    has_wide_sum = any(matmul.is_wide_sum(term, rules) for term in terms) or bool(column_sums.wide_column_sums(program))
    return has_wide_sum or any(matmul.is_contraction(node, rules) for node in program.nodes)


def _has_long_products(program: Program, unroll_width: int) -> bool:
    """Whether each pair has a matrix product that is too long to write out, such as a layer of a network."""
    products = [node for node in program.nodes if node.op == "contract" and node.axes == PAIR]
    return any(max(node.width, node.attr.inner) > unroll_width for node in products)
