"""What the compiler is told about a device and a call, and what it hands back to the device's backend."""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from portalazy._compiler.planning.dialect import Dialect

# How a GPU computes long sums: in plain loops, in register tiles, or on tensor cores where it can. See gpu_tiles.py.
MATMUL_MODES = ("off", "plain", "tensor")


@dataclass(frozen=True)
class Limits:
    """The facts about a device that the planner uses. With made-up limits, a GPU's plans run on a CPU's driver."""

    is_gpu: bool
    compute_units: int
    simd_bytes: int  # The width of a vector register; 0 on a GPU, whose kernels are scalar.
    max_group_size: int
    local_bytes: int
    argument_bytes: int  # For all of a kernel's arguments together.
    max_allocation: int
    float64: bool
    constant_bytes: int = 0  # For all of a kernel's arguments in constant memory; 0 where there is no such memory.
    constant_arguments: int = 0
    workers: int = 0  # If not 0, groups run on this many threads, and the groups of one thread share a workspace.
    registers: int = 128  # The 32-bit registers that a GPU's work-item can have. The default is Intel's, the fewest.
    # The work-items that the planner assumes to run in lockstep. It affects speed only, and no driver is asked for it.
    # 32 is exact for NVIDIA. Intel's GPUs run 8 to 32 together. Some of AMD's run 64, which loops.py allows for.
    warp_size: int = 32
    tensor_cores: bool = False
    # Whether the processor has adders beside its multipliers, so that a distance costs no more than a dot product.
    free_additions: bool = False
    memory: int = sys.maxsize  # For all buffers together.

    @cached_property
    def largest_scratch(self) -> int:
        """The most bytes in any one buffer whose size we choose, such as partial sums or a workspace."""
        return min(self.max_allocation, self.memory // 16)

    @cached_property
    def room(self) -> int:
        """The bytes for a call's inputs and results. The rest is for its scratch, the driver and the display."""
        return self.memory - min(self.memory // 2, self.memory // 8 + 5 * 2**28)

    @cached_property
    def surely_fitting(self) -> int:
        """A call is sure to fit in memory if its bytes of data and its operations add up to less than this."""
        return min(self.max_allocation, self.room) // 32


class Policy(NamedTuple):
    """The choices that belong to a call and not to its device. They may change the bits of its results.

    A policy is part of a kernel's key, but for its tolerance, which only the runtime reads. A call's derivatives keep
    its policy, since the gradient of a `logsumexp` computes the formula again and needs the same bits.
    """

    matmul_mode: str = "off"  # One of `MATMUL_MODES`.
    tf32: bool = False  # Whether tensor cores may round float32 factors to 11 bits.
    is_never_cut: bool = False  # Whether the arrays are on the device, so that no call on them is cut into chunks.
    tolerance: float | None = None  # See `portalazy.tolerance`.


@dataclass(frozen=True)
class PlanOverrides:
    """Choices that tuning or a test makes in the planner's place. None leaves a choice to the planner.

    `Plan` and `Grid` describe the fields of the same names.
    """

    lanes: int | None = None  # 1, 2, 4, 8 or 16. A dialect without vectors has only 1.
    unroll: int | None = None
    group_size: int | None = None
    groups_per_block: int | None = None
    tile: int | None = None
    stage: bool | None = None  # Whether tiles of columns, and weights, are copied to local memory.
    splits: int | None = None
    strips: int | None = None
    unroll_width: int | None = None
    register_tile: int | None = None
    # In place of the Policy's, for each value that no other kernel must compute with the same bits.
    matmul_mode: str | None = None
    shortcuts: bool | None = None  # Whether to take those of `_runtime/strategies/shortcuts.py`, at any size.
    private_bytes: int | None = None
    tree: bool | None = None  # Whether to walk a tree of the columns, at any size, wherever the formula has bounds.
    leaf: int | None = None  # The points in a leaf of that tree, or of a far field's: a power of two.
    far_field: bool | None = None  # Whether a sum under a tolerance takes a far field, at any size, wherever it can.


class Target(NamedTuple):
    """A device as the compiler sees it."""

    name: str  # For messages.
    dialect: Dialect
    limits: Limits
    overrides: PlanOverrides


@dataclass(frozen=True)
class Entry:
    """One kernel of a source text, as a backend needs to know it."""

    name: str
    parameters: str  # A letter each, as in `struct`: P a buffer, q an int64, f a float, d a double.
    group_size: int


@dataclass(frozen=True)
class Source:
    text: str
    entries: tuple[Entry, ...]
    is_erratic: bool = False  # Whether some data makes its kernels many times slower than usual.
