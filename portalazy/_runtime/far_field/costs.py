"""Estimates of the time and the memory that a far field takes. They depend on no timing, so a choice never varies."""

import math
from typing import NamedTuple

from portalazy._compiler.planning.target import Limits
from portalazy._compiler.transforms import interpolation_error
from portalazy._compiler.transforms.separation import Separated
from portalazy._runtime.far_field.blocks import Division
from portalazy._runtime.far_field.clouds import Cells
from portalazy._runtime.skipping.costs import seconds_per_operation

_HOST_PER_ESTIMATE = 5e-7  # Seconds of NumPy for each block that is considered.
_CPU_LAUNCH, _GPU_LAUNCH = 2.5e-4, 4e-4  # One round of splitting, or one level of a tree, whatever its size.
_CPU_PER_POINT, _GPU_PER_POINT = 1.2e-7, 2e-8  # To sort a point, and to copy and add up what belongs to it.
_BLOCK_SLOWDOWN = 1.2  # Of a pair in a block, against one in a call over all pairs.
LEAST_LEAF = 64
_SCALAR_WORK = 64  # A point's own work in a transfer, as the number of lines of proxies that take as long.


class Costs(NamedTuple):
    """In seconds."""

    plain: float  # Computing every pair.
    sorting: float
    foretelling: float  # Dividing a sample of the pairs, for one order.
    pair: float
    estimate: float  # Of one block's error.
    operation: float

    def leaf(self, proxies: int) -> int:
        """The points in a leaf: about as many as a box has proxies, but enough that a block outweighs its estimate."""
        least = max(proxies, LEAST_LEAF, math.sqrt(self.estimate / self.pair))
        return 1 << round(math.log2(least))

    def transfers(self, separated: Separated, rows: Cells, columns: Cells) -> float:
        """Moving weights to the proxies, and sums back."""

        def of(cells: Cells, width: int) -> float:
            moved = cells.counts[1] * (1 + cells.proxies / cells.leaf)
            *across, along = cells.orders
            return float(moved * (math.prod(across) + _SCALAR_WORK) * 2 * (sum(across) + along * width))

        sums, weights = separated.over_pairs.folds[0].channels, separated.columns.weights.width
        return self.operation * (of(rows, sums) + of(columns, weights))

    def running(self, separated: Separated, division: Division) -> float:
        """All that is left to do once the order has been chosen."""
        blocks = division.pairs * self.pair + division.estimated * self.estimate
        return blocks + self.transfers(separated, division.rows, division.columns) + self.foretelling


def of(separated: Separated, rows: int, columns: int, pair_cost: float, limits: Limits) -> Costs:
    """`pair_cost` is that of the original Program."""
    operation = seconds_per_operation(separated.over_pairs, limits)
    launch, point = (_GPU_LAUNCH, _GPU_PER_POINT) if limits.is_gpu else (_CPU_LAUNCH, _CPU_PER_POINT)
    probes = interpolation_error.probes(separated)
    estimate = _HOST_PER_ESTIMATE + operation * probes.pair_cost * 100
    foretelling = launch * 4 * math.log2(max(rows, columns))
    pair = _BLOCK_SLOWDOWN * operation * separated.over_pairs.pair_cost
    return Costs(
        operation * pair_cost * rows * columns, point * (rows + columns), foretelling, pair, estimate, operation
    )


def fits(separated: Separated, rows: int, columns: int, limits: Limits) -> bool:
    """Whether the device can hold a side's points and proxies at once, with their values."""
    sums = separated.over_pairs.folds[0].channels
    widths = max(sums, separated.rows.weights.width), separated.columns.weights.width
    sizes = [3 * n * (width + 4) * separated.dtype.size for n, width in zip((rows, columns), widths, strict=True)]
    return max(sizes) <= limits.max_allocation and 2 * sum(sizes) <= limits.room
