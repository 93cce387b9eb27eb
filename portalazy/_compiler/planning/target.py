"""What the compiler knows about a device, and what it hands to the device's backend."""

import sys
from dataclasses import dataclass
from functools import cached_property

# How a GPU computes long sums: in plain loops, in register tiles, or on tensor cores where it can. See `tile_plans`.
TILES = ("off", "plain", "tensor")


@dataclass(frozen=True)
class Limits:
    """A device as the planner sees it. Made-up limits let a GPU's plans run on a CPU driver."""

    is_gpu: bool
    compute_units: int
    simd_bytes: int  # The width of a vector register; 0 on a GPU, whose kernels are scalar.
    max_group_size: int
    local_bytes: int
    argument_bytes: int  # For all of a kernel's arguments together.
    max_allocation: int
    float64: bool
    constant_bytes: int = 0  # For all of a kernel's arguments in constant memory; 0 where there is no such thing.
    constant_arguments: int = 0
    workers: int = 0  # If not 0, groups run on this many threads, and those of one thread share a workspace.
    registers: int = 128  # Of 32 bits, that a GPU's work-item can have. Intel's have the fewest.
    tensor_cores: bool = False
    tiles: str = "off"  # One of `TILES`, for every kernel.
    tf32: bool = False  # Whether tensor cores may round float32 factors to 11 bits.
    is_whole: bool = False  # Whether the arrays are on the device, so that no call on them is cut into pieces.
    free_additions: bool = (
        False  # Whether it has adders beside its multipliers, so that a distance costs a dot product.
    )
    memory: int = sys.maxsize  # For all buffers together.

    @cached_property
    def largest_scratch(self) -> int:
        """Of each of the few buffers whose size is ours to choose: partial sums, and workspaces."""
        return min(self.max_allocation, self.memory // 16)

    @cached_property
    def room(self) -> int:
        """For a call's inputs and results. The rest is for its scratch, and for the driver and the display."""
        return self.memory - min(self.memory // 2, self.memory // 8 + 5 * 2**28)

    @cached_property
    def surely_fitting(self) -> int:
        """No call fails to fit whose bytes of data and operations add up to less."""
        return min(self.max_allocation, self.room) // 32


@dataclass(frozen=True)
class PlanOverrides:
    """Choices taken away from the planner, so that tests can reach any plan. None leaves a choice free."""

    lanes: int | None = None  # Rows in one vector: 1, 2, 4, 8 or 16. CUDA has only 1.
    unroll: int | None = None  # Vectors of rows per work-item.
    group_size: int | None = None
    groups_per_block: int | None = None  # Groups that a driver runs as one work-group.
    tile: int | None = None  # Columns per tile.
    stage: bool | None = None  # Whether column tiles are copied to local memory.
    splits: int | None = None  # Pieces that the columns are cut into.
    strips: int | None = None  # Groups that share out the row tiles of a sum over all pairs.
    unroll_width: int | None = None  # Longer vector axes become loops.
    register_tile: int | None = None  # Columns, or entries, in a register tile of a long sum; 0 for plain loops.
    tiles: str | None = None  # One of `TILES`, where other kernels do not need the same bits.
    shortcuts: bool | None = None  # Whether to take those of `_runtime/strategies/shortcuts.py`, at any size.
    private_bytes: int | None = None  # A work-item's arrays beyond this go to a workspace in global memory.


@dataclass(frozen=True)
class Entry:
    """One kernel of a source text."""

    name: str
    parameters: str  # A letter each, as in `struct`: P a buffer, q an int64, f a float, d a double.
    group_size: int


@dataclass(frozen=True)
class Source:
    text: str
    entries: tuple[Entry, ...]
    is_erratic: bool = False  # Whether some data makes it many times slower than usual.
