"""Selects rows and columns of a pattern by index arrays, which may repeat and come in any order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from portalazy._sparsity.block_ranges import BlockRanges, intervals
from portalazy._sparsity.csr import Edges, edges
from portalazy._sparsity.ragged import Integers, changes, spread
from portalazy._sparsity.transposing import Transposable

_SUBDIVISIONS = 2**16


@dataclass(frozen=True, eq=False)
class Shuffled(Transposable):
    """The pairs whose places in `pattern` it keeps. As intervals of their own, they would be single pairs."""

    pattern: BlockRanges
    row_places: Integers
    column_places: Integers

    def _transpose(self) -> "Shuffled":
        return Shuffled(self.pattern.transposed, self.column_places, self.row_places)

    @property
    def share(self) -> float:
        """The share of all pairs that are kept."""
        return self.pattern.pairs / max(1, self.pattern.rows * self.pattern.columns)

    @cached_property
    def on_a_line(self) -> tuple[Integers, Integers, Integers]:
        """Each row's centre and radius, and each column's position, on a line that has the columns in their places.

        The radius takes in the columns from the row's first to its last. The centres of different blocks differ
        slightly, so that sorting by them keeps a block's rows together.
        """
        pattern = self.pattern
        real = np.flatnonzero(np.diff(pattern.starts))
        lows, highs = pattern.lows[pattern.starts[real]], pattern.highs[pattern.starts[real + 1] - 1]
        centres, radii = np.zeros((2, len(pattern.cuts) - 1), np.int64)
        centres[real] = (lows + highs - 1) * _SUBDIVISIONS + real % _SUBDIVISIONS
        radii[real] = (highs - lows) * _SUBDIVISIONS
        blocks = pattern.blocks_at(np.arange(pattern.entries)[:, None] * pattern.rows + self.row_places)
        blocks = blocks.reshape(*pattern.batch, pattern.rows, 1)
        return centres[blocks], radii[blocks], 2 * _SUBDIVISIONS * self.column_places[:, None]


def of_intervals(pattern: BlockRanges, rows: Integers, columns: Integers) -> BlockRanges | Shuffled:
    """The selected pattern, as `Shuffled` if the indices are not sorted."""
    row_order, column_order = (np.argsort(chosen, kind="stable") for chosen in (rows, columns))
    entries, positions = np.divmod(np.arange(pattern.entries * len(rows)), max(1, len(rows)))
    blocks = pattern.blocks_at(entries * pattern.rows + rows[row_order][positions])
    firsts = np.flatnonzero(changes(blocks))
    owners, *bounds = pattern.of_blocks(blocks[firsts])
    lows, highs = (np.searchsorted(columns[column_order], bound) for bound in bounds)
    part = intervals(pattern.batch, len(rows), len(columns), np.append(firsts, len(blocks)), owners, lows, highs)
    is_in_order = all((chosen[1:] >= chosen[:-1]).all() for chosen in (rows, columns))
    return part if is_in_order else Shuffled(part, np.argsort(row_order), np.argsort(column_order))


def of_edges(graph: Edges, rows: Integers, columns: Integers) -> tuple[Edges, Integers]:
    """The selected graph, and the position in `graph` of each of its edges."""
    sources, positions = spread(graph.starts[rows], graph.starts[rows + 1])
    order = np.argsort(columns, kind="stable")
    rising, targets = columns[order], graph.targets[positions]
    chosen, places = spread(np.searchsorted(rising, targets), np.searchsorted(rising, targets, "right"))
    part, numbers = edges(len(rows), len(columns), sources[chosen], order[places])
    return part, positions[chosen] if numbers is None else positions[chosen][np.argsort(numbers)]
