"""The Plan: every choice that, together with a Program, fixes the text of a kernel.

A kernel runs as groups of work-items. A group takes a tile of rows at a time, and goes through the columns a tile at a
time. Each work-item has `unroll` vectors of `lanes` rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from portalazy._compiler.analysis.layers import Layer
from portalazy._compiler.ir.domains import Walk
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.program import Fold
from portalazy._compiler.planning.placement import Placement

PANEL = 32  # The most entries of each factor of an outer product that a group stages at once.


@dataclass(frozen=True)
class Plan:
    walk: Walk
    lanes: int  # Rows in one vector.
    unroll: int  # Vectors of rows in one work-item.
    group_size: int  # Work-items in one group.
    groups_per_block: int  # Groups too small to fill a warp share one of the driver's work-groups, and use no barrier.
    tile: int  # Columns in one tile.
    tiles_per_carry: int  # The tiles over which a long vector's sums are plain, before they join the compensated ones.
    unroll_width: int  # A vector axis up to this long is written out entry by entry, and a longer one becomes a loop.
    private_bytes: int  # A work-item's arrays beyond this size go to a workspace in global memory.
    registers: int  # Words for the arrays that a GPU keeps in registers by unrolling their loops; 0 to unroll none.
    column_unroll: int  # Columns in one iteration of the column loop.
    column_block: int  # Columns that share one test of a monoid's rare branch, or 0; see codegen/column_blocks.py.
    unrolls_copies: bool  # Whether to unroll the copy of a tile to local memory. Its addresses then stay in registers.
    may_retry: bool  # Whether a tile of columns may be computed twice; see codegen/retries.py.
    loop_unroll: int  # How far to unroll the innermost loops over a vector axis.
    accumulators: int  # Vectors that a matrix product keeps in registers.
    register_tile: int  # The columns, or the entries, in a register tile of a long sum; 0 for plain loops.
    fissioned: tuple[Node, ...]  # Values that a loop of their own computes for a tile of columns; see loop_fission.py.
    layers: Mapping[Node, Layer]  # Those of a network that are finished in registers; see analysis/layers.py.
    outer_tile: int  # The rows whose factors a group stages at once to sum an outer product, or 0.
    staged_sums: tuple[Fold, ...]  # The sums over all pairs that it takes that way.
    caches_tables: bool  # Whether a work-item may keep its own copy of the part of a table that it reads or adds to.
    placements: Mapping[Node, Placement]  # The memory that each input is read from.
    shares_bins: bool = False  # Whether a group counts a histogram in local memory; see codegen/sinks/histogram.py.
    flushes_subnormals: bool = False  # Whether an x86 rounds subnormal results to zero; see analysis/underflow.py.
    has_shuffles: bool = False  # Whether a warp's work-items can read each other's registers.
    aligns_loads: bool = False  # Whether a table that turns out to be aligned is read 16 bytes at a time.

    @property
    def rows_per_group(self) -> int:
        return self.lanes * self.unroll * self.group_size

    @property
    def bits_per_item(self) -> int:
        """A work-item's share of a mask. It is a power of two, so that no vector of rows has bits in two words."""
        return 1 << (self.lanes * self.unroll - 1).bit_length()

    @cached_property
    def row_bits(self) -> tuple[int, ...]:
        """The position of each of a group's rows in a mask. A work-item's bits are adjacent, to take one load."""
        return tuple(
            item * self.bits_per_item + copy * self.lanes + lane
            for copy in range(self.unroll)
            for item in range(self.group_size)
            for lane in range(self.lanes)
        )

    @cached_property
    def refusal(self) -> str:
        """Why an input is not in the memory that the user asked for, or "" if all are."""
        return next((placement.reason for placement in self.placements.values() if placement.refused), "")

    @property
    def stage(self) -> bool:
        """Whether the group copies any input to local memory."""
        return any(placement.memory == "local" for placement in self.placements.values())
