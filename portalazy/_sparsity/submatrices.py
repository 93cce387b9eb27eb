"""Selects rows and columns of a pattern by index arrays, which may repeat and come in any order."""

from dataclasses import dataclass

import numpy as np

from portalazy._sparsity.block_ranges import BlockRanges, intervals
from portalazy._sparsity.csr import Edges, edges
from portalazy._sparsity.ragged import Integers, changes, spread
from portalazy._sparsity.transposing import Transposable


@dataclass(frozen=True, eq=False)
class Shuffled(Transposable):
    """Block ranges in another order: row k of `pattern` is the user's row `row_order[k]`, and likewise for columns.

    As intervals in the user's order, its pairs would be single ones.
    """

    pattern: BlockRanges
    row_order: Integers
    column_order: Integers

    def _transpose(self) -> "Shuffled":
        return Shuffled(self.pattern.transposed, self.column_order, self.row_order)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.pattern.batch

    @property
    def pairs(self) -> float:
        return self.pattern.pairs

    def sample(self, count: int) -> tuple[Integers, Integers]:
        """`BlockRanges.sample`, in the user's numbers."""
        rows, columns = self.pattern.sample(count)
        return self.row_order[rows], self.column_order[columns]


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
    return part if is_in_order or part.is_full else Shuffled(part, row_order, column_order)


def of_edges(graph: Edges, rows: Integers, columns: Integers) -> tuple[Edges, Integers]:
    """The selected graph, and the position in `graph` of each of its edges."""
    sources, positions = spread(graph.starts[rows], graph.starts[rows + 1])
    order = np.argsort(columns, kind="stable")
    rising, targets = columns[order], graph.targets[positions]
    chosen, places = spread(np.searchsorted(rising, targets), np.searchsorted(rising, targets, "right"))
    part, numbers = edges(len(rows), len(columns), sources[chosen], order[places])
    return part, positions[chosen] if numbers is None else positions[chosen][np.argsort(numbers)]
