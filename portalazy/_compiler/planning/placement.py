"""Chooses the memory that each input is read from, by its size, the way it is read, and the device's limits."""

from collections.abc import Mapping
from typing import NamedTuple

from portalazy._compiler.ir.graph import COLUMN, NUMBER, ROW, UNIFORM, Node
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning.target import Limits

MEMORIES = ("private", "local", "constant", "global")
# Sums are plain within a tile and compensated across tiles, so this also bounds their rounding error.
LONGEST_TILE = 128
_SMALLEST_STAGED_TILE = 32
_ALIGNMENT = 16


class Placement(NamedTuple):
    memory: str
    reason: str
    refused: bool = False  # Whether the user asked for another memory, in which the input does not fit.


class Placer:
    """Shares out a kernel's local and constant memory: first as the user asked, then to columns, then to weights."""

    def __init__(
        self, limits: Limits, reserved: int, rows: int, stage: bool, unroll_width: int, sizes: Mapping[int, int]
    ) -> None:
        """`reserved` is the local memory that is already taken, and `rows` is the number of rows in a group.

        `stage` lets inputs go to local memory unasked. `sizes` is `CallShape.input_bytes`.
        """
        self._limits, self._rows, self._stage = limits, rows, stage
        self._unroll_width, self._sizes = unroll_width, sizes
        self._local = limits.local_bytes - reserved
        self._constant, self._constant_arguments = limits.constant_bytes, limits.constant_arguments
        self._column_bytes = 0

    def place(
        self, program: Program, given_tile: int | None, given: Mapping[Node, Placement], may_take_all: bool
    ) -> tuple[int, dict[Node, Placement]]:
        """Returns the number of columns in a tile, and each input's placement. Those that are `given` stay."""
        self._shortest_tile = given_tile or _SMALLEST_STAGED_TILE
        placed = {leaf: self._as_asked(leaf) for leaf in program.inputs if leaf.attr.placement} | dict(given)
        # Unasked, a kernel takes at most half of it, so that several groups fit on a compute unit.
        self._local = self._local if may_take_all else max(0, self._local - self._limits.local_bytes // 2)
        for leaf in sorted(program.inputs, key=lambda leaf: (leaf.axes != COLUMN, leaf.width)):
            if leaf not in placed:
                placed[leaf] = self._by_default(leaf)
        tile = self._shortest_tile
        while not given_tile and tile < LONGEST_TILE and self._take_local(tile * self._column_bytes, 0):
            tile *= 2
        return tile, {leaf: placed[leaf] for leaf in program.inputs}

    def _as_asked(self, leaf: Node) -> Placement:
        memory = leaf.attr.placement
        capacity = {"local": self._limits.local_bytes, "constant": self._limits.constant_bytes}.get(memory)
        if capacity == 0:
            return Placement("global", f"asked for {memory} memory, which on this device is no different")
        if capacity is None or (self._fits_local(leaf) if memory == "local" else self._fits_constant(leaf)):
            return Placement(memory, "as asked")
        needed = self._local_bytes(leaf) if memory == "local" else self._bytes(leaf)
        arguments = f" in {self._limits.constant_arguments} arguments" if memory == "constant" else ""
        reason = f"it needs up to {needed} bytes of {memory} memory, and a whole kernel has {capacity}{arguments}"
        return Placement("global", reason, refused=True)

    def _by_default(self, leaf: Node) -> Placement:
        if leaf.attr.storage == NUMBER:
            return Placement("private", "a number, passed by value")
        if leaf.attr.is_table:
            return Placement("global", "a table, read where the indices point")
        if leaf.axes == ROW:
            return Placement("private", "each work-item keeps its own rows")
        if leaf.axes == UNIFORM and leaf.width <= self._unroll_width:
            return Placement("private", "a short parameter, read once")
        if not self._stage:
            return Placement("global", "read in order, through caches")
        if self._fits_local(leaf):
            shared = "a tile of columns" if leaf.axes == COLUMN else f"one copy of its {self._local_bytes(leaf)} bytes"
            return Placement("local", f"the group shares {shared}")
        if leaf.axes == COLUMN:
            return Placement("global", "a tile does not fit in local memory")
        if leaf.attr.slot not in self._sizes and self._fits_constant(leaf):
            return Placement("constant", "too long for local memory, and every work-item reads the same entry")
        return Placement("global", f"its {self._local_bytes(leaf)} bytes fit in neither local nor constant memory")

    def _local_bytes(self, leaf: Node) -> int:
        return leaf.width * leaf.dtype.size * {ROW: self._rows, COLUMN: self._shortest_tile, UNIFORM: 1}[leaf.axes]

    def _bytes(self, leaf: Node) -> int:
        return self._sizes.get(leaf.attr.slot) or leaf.width * leaf.dtype.size

    def _fits_local(self, leaf: Node) -> bool:
        fits = self._take_local(self._local_bytes(leaf), 128 if leaf.axes == ROW else _ALIGNMENT)
        if fits and leaf.axes == COLUMN:
            self._column_bytes += leaf.width * leaf.dtype.size
        return fits

    def _take_local(self, size: int, padding: int) -> bool:
        fits = size == 0 or size + padding <= self._local
        self._local -= (size + padding) * fits
        return fits

    def _fits_constant(self, leaf: Node) -> bool:
        fits = self._constant_arguments > 0 and self._bytes(leaf) <= self._constant
        self._constant -= self._bytes(leaf) * fits
        self._constant_arguments -= fits
        return fits
