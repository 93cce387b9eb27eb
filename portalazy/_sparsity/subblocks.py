"""The part of a pattern within a range of rows and a range of columns, renumbered to start at 0."""

import numpy as np

from portalazy._sparsity.block_ranges import BlockRanges, intervals
from portalazy._sparsity.csr import Edges
from portalazy._sparsity.ragged import Integers, spread


def intervals_within(pattern: BlockRanges, batch: tuple[slice, ...], rows: range, columns: range) -> BlockRanges:
    chosen = np.arange(pattern.entries).reshape(pattern.batch)[batch]
    firsts = chosen.ravel() * pattern.rows + rows.start
    entries, blocks = spread(pattern.blocks_at(firsts), pattern.blocks_at(firsts + len(rows) - 1) + 1)
    cuts = (pattern.cuts[blocks] - firsts[entries]).clip(0) + entries * len(rows)
    owners, *bounds = pattern.of_blocks(blocks)
    lows, highs = ((bound - columns.start).clip(0, len(columns)) for bound in bounds)
    return intervals(
        chosen.shape, len(rows), len(columns), np.append(cuts, chosen.size * len(rows)), owners, lows, highs
    )


def edges_within(graph: Edges, rows: range, columns: range) -> tuple[Edges, slice | Integers]:
    """The subgraph, and the numbers that its edges have in `graph`."""
    starts = graph.starts[rows.start : rows.stop + 1]
    first, end = int(starts[0]), int(starts[-1])
    positions: slice | Integers = slice(first, end)
    if len(columns) < graph.columns:
        targets = graph.targets[first:end]
        positions = np.flatnonzero((targets >= columns.start) & (targets < columns.stop)) + first
        starts = np.searchsorted(positions, starts)
    part = Edges(len(rows), len(columns), starts - starts[0], graph.targets[positions] - np.int32(columns.start))
    return part, positions if graph.numbers is None else graph.numbers[positions]


def pairs_before(pattern: BlockRanges | Edges) -> Integers:
    """For each row, the number of pairs in the rows above it over all batch entries, followed by the total."""
    if isinstance(pattern, Edges):
        return pattern.starts
    widths = np.bincount(pattern.owners, pattern.highs - pattern.lows, len(pattern.cuts) - 1)
    by_row = np.repeat(widths, np.diff(pattern.cuts)).reshape(pattern.entries, pattern.rows).sum(0)
    return np.concatenate(([0], np.cumsum(by_row)))
