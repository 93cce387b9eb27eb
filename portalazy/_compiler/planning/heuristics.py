"""The planner's preferences, as one table for CPUs and one for GPUs."""

from typing import NamedTuple

from portalazy._compiler.planning.target import Limits


class Heuristics(NamedTuple):
    # The shape of a group.
    group_size: int  # The most work-items that a group gets unless it is told otherwise.
    lockstep_items: int  # Work-items that execute together. Smaller groups share one of the driver's work-groups.
    lockstep_rows: int  # The rows that one instruction computes in float32.
    tallest_tile: int  # The most rows in a group.
    column_overhead: float  # What a group pays to visit a column, as the number of rows that would cost the same.
    # The loops of a work-item.
    private_bytes: int  # See `Plan`, for this and the next three.
    loop_unroll: int
    accumulators: int
    register_tile: int
    stages_inputs: bool  # Whether columns and weights are copied to local memory unasked.
    unrolls_columns: bool
    fissions_loops: bool  # A GPU needs no fission, since it hides latency with other warps.
    caches_tables: bool
    takes_newton_steps: bool  # Whether roots and reciprocals are AVX-512's estimates, refined.
    # The size of a launch, for each compute unit.
    groups_per_unit: int  # Enough that the last groups to finish leave little of the device idle.
    workspaces_per_unit: int


def of(limits: Limits) -> Heuristics:
    return _gpu(limits) if limits.is_gpu else _cpu(limits)


def _cpu(limits: Limits) -> Heuristics:
    lanes, has_32_registers = max(1, limits.simd_bytes // 4), limits.simd_bytes >= 64
    return Heuristics(
        group_size=1,
        lockstep_items=1,
        lockstep_rows=lanes,
        tallest_tile=4 * lanes,
        column_overhead=lanes / 2,
        private_bytes=96 * 1024,
        loop_unroll=1,
        accumulators=16 if has_32_registers else 12,
        register_tile=8 if has_32_registers else 4,  # Times three vectors of rows, this fills the registers.
        stages_inputs=False,
        unrolls_columns=False,
        fissions_loops=True,
        caches_tables=limits.float64,  # A cache of a gradient holds its sums in float64.
        takes_newton_steps=has_32_registers and not limits.free_additions,  # Zen has those, and a quick divider.
        groups_per_unit=8,
        workspaces_per_unit=4,
    )


def _gpu(limits: Limits) -> Heuristics:
    return Heuristics(
        group_size=128,
        lockstep_items=limits.warp_size,
        lockstep_rows=limits.warp_size,
        tallest_tile=512,
        column_overhead=12,
        private_bytes=2048,
        loop_unroll=4,
        accumulators=32 if limits.registers > Limits.registers else 16,
        register_tile=0,  # No GPU has run the CPU's kind of register tile. See gpu_tiles.py for a GPU's own.
        stages_inputs=True,
        unrolls_columns=True,
        fissions_loops=False,
        caches_tables=False,
        takes_newton_steps=False,
        groups_per_unit=16,
        workspaces_per_unit=16,
    )
