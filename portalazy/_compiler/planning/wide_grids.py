"""Divides the pairs of a traversal that has wide sums for both its rows and its columns.

Each strip of rows has two partial sums for every column, and each split of the columns has one for every row. Wide ones
take long to clear and to merge, so there are only as many groups as keep every core busy, and they are of equal size.
"""

from functools import lru_cache

from portalazy._compiler.analysis.column_sums import wide_column_sums
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning.target import Limits

# For each entry of the partial sums, the multiply-adds of the column sums that make it negligible, and that repay it.
# A second traversal would cost at least as many multiply-adds again.
_AMPLE_WORK, _LEAST_WORK = 1024, 128
_PARTIAL_SUM_BYTES = 2**28  # They may also take `_COPIES_OF_RESULTS` times the size of the results.
_COPIES_OF_RESULTS = 4
_SHORTEST_SIDE = 128
_LONGEST_STRIP_OF_A_TOTAL = 2**14  # Rows. A sum over all pairs is not compensated within a strip.


@lru_cache(maxsize=256)
def strips_and_splits(program: Program, limits: Limits, batch: int, rows: int, columns: int) -> tuple[int, int] | None:
    """None if the Program has no wide sums for each column, or if two traversals would be better at this size."""
    if not (batch and wide_column_sums(program)):
        return None
    by_row, by_column = batch * rows * program.row_bytes, batch * columns * program.column_bytes
    budget = min(limits.largest_scratch, max(_PARTIAL_SUM_BYTES, _COPIES_OF_RESULTS * (by_row + by_column)))

    def partial_bytes(grid: tuple[int, int]) -> int:
        strips, splits = grid
        return 2 * strips * by_column + (splits * by_row if splits > 1 else 0)

    def is_possible(strips: int, splits: int) -> bool:
        if splits > 1 and (program.tables or columns < splits * _SHORTEST_SIDE):  # A table's cache needs whole rows.
            return False
        is_accurate = not program.has_totals or rows <= strips * _LONGEST_STRIP_OF_A_TOTAL
        return is_accurate and rows >= strips * _SHORTEST_SIDE and partial_bytes((strips, splits)) <= budget

    # More groups than cores let a fast core take over from a slow one.
    for groups_per_unit in (8, 4, 2, 1) if limits.compute_units > 1 else (1,):
        groups = -(-groups_per_unit * limits.compute_units // batch)
        grids = [(strips, groups // strips) for strips in range(1, groups + 1) if groups % strips == 0]
        best = min((grid for grid in grids if is_possible(*grid)), key=partial_bytes, default=None)
        if best and partial_bytes(best) * (_AMPLE_WORK if groups_per_unit > 1 else _LEAST_WORK) <= rows * by_column:
            return best
    return None
