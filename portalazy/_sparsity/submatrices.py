"""Selects rows and columns of a pattern by index arrays, which may repeat and come in any order."""

import numpy as np

from portalazy._sparsity.block_ranges import BlockRanges, intervals
from portalazy._sparsity.csr import Edges, edges
from portalazy._sparsity.kd_tree import Reordered
from portalazy._sparsity.ragged import Integers, changes, spread


def of_intervals(pattern: BlockRanges, rows: Integers, columns: Integers) -> BlockRanges | Reordered:
    """The selected pattern, as `Reordered` if the indices are not sorted.

    Shuffled points would break every interval into single pairs, so they are taken in order and put back later.
    """
    row_order, column_order = (np.argsort(chosen, kind="stable") for chosen in (rows, columns))
    entries, positions = np.divmod(np.arange(pattern.entries * len(rows)), max(1, len(rows)))
    blocks = pattern.blocks_at(entries * pattern.rows + rows[row_order][positions])
    firsts = np.flatnonzero(changes(blocks))
    owners, *bounds = pattern.of_blocks(blocks[firsts])
    lows, highs = (np.searchsorted(columns[column_order], bound) for bound in bounds)
    part = intervals(pattern.batch, len(rows), len(columns), np.append(firsts, len(blocks)), owners, lows, highs)
    is_in_order = all((chosen[1:] >= chosen[:-1]).all() for chosen in (rows, columns))
    return part if is_in_order else Reordered(part, row_order, column_order)


def of_edges(graph: Edges, rows: Integers, columns: Integers) -> tuple[Edges, Integers]:
    """The selected graph, and the position in `graph` of each of its edges."""
    sources, positions = spread(graph.starts[rows], graph.starts[rows + 1])
    order = np.argsort(columns, kind="stable")
    rising, targets = columns[order], graph.targets[positions]
    chosen, places = spread(np.searchsorted(rising, targets), np.searchsorted(rising, targets, "right"))
    part, numbers = edges(len(rows), len(columns), sources[chosen], order[places])
    return part, positions[chosen] if numbers is None else positions[chosen][np.argsort(numbers)]
