"""Converts block-sparse patterns from and to the arrays that users write, and checks every entry of those."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy._sparsity.block_ranges import BlockRanges, intervals
from portalazy._sparsity.ragged import Integers, distinct, owners_of

NAMES = ("ranges_i", "slices_i", "redranges_j", "ranges_j", "slices_j", "redranges_i")


def of_six(arrays: Sequence[Integers], rows: int, columns: int) -> BlockRanges:
    """Read PyKeOps's six `ranges` arrays.

    The first three are the blocks of rows, the end of each block's list, and those lists of column ranges. The last
    three say the same of the transpose.
    """
    pattern = _of_three(arrays[:3], NAMES[:3], (rows, "rows"), (columns, "columns"))
    claimed = _of_three(arrays[3:], NAMES[3:], (columns, "columns"), (rows, "rows"))
    if difference := _first_difference(pattern.transposed, claimed):
        column, row, is_in_first = difference
        halves = [", ".join(NAMES[:3]), ", ".join(NAMES[3:])]
        keeps, drops = halves if is_in_first else reversed(halves)
        raise ValueError(
            f"The ranges are inconsistent: ({keeps}) keep the pair i={row}, j={column}, and ({drops}) do not. "
            "The last three arrays must describe the transpose of the first three, as from_matrix makes them."
        )
    return pattern


def to_six(pattern: BlockRanges) -> tuple[Integers, ...]:
    """Write a pattern as PyKeOps's six `ranges` arrays."""

    def three(half: BlockRanges) -> tuple[Integers, ...]:
        return np.stack((half.cuts[:-1], half.cuts[1:]), 1), half.starts[1:], np.stack((half.lows, half.highs), 1)

    return tuple(array.astype(np.int32) for array in (*three(pattern), *three(pattern.transposed)))


def of_blocks(row_ranges: Integers, col_ranges: Integers, keep: NDArray[Any], rows: int, columns: int) -> BlockRanges:
    """The pattern that keeps the rows `row_ranges[a]` and the columns `col_ranges[b]` wherever `keep[..., a, b]`."""
    row_ranges, col_ranges = (
        _checked_ranges(row_ranges, "row_ranges", rows, "rows"),
        _checked_ranges(col_ranges, "col_ranges", columns, "columns"),
    )
    _check_disjoint(row_ranges, "row_ranges", rows)
    _check_disjoint(col_ranges, "col_ranges", columns)
    batch = keep.shape[:-2]
    every_entry = row_ranges + rows * np.arange(math.prod(batch))[:, None, None]
    owners, chosen = np.nonzero(keep.reshape(math.prod(keep.shape[:-1]), keep.shape[-1]))
    return _assembled(batch, rows, columns, every_entry.reshape(-1, 2), owners, col_ranges[chosen])


def _of_three(
    arrays: Sequence[Integers], names: Sequence[str], kept: tuple[int, str], other: tuple[int, str]
) -> BlockRanges:
    """Read one half of the six arrays. `kept` and `other` give the size and the name of each axis, for errors."""
    blocks, lists = _checked_ranges(arrays[0], names[0], *kept), _checked_ranges(arrays[2], names[2], *other)
    if arrays[1].shape != (len(blocks),):
        raise ValueError(f"{names[1]} needs one entry for each of the {len(blocks)} {names[0]}, not {arrays[1].shape}.")
    ends = arrays[1].astype(np.int64)
    counts = np.diff(ends, prepend=0)
    if (wrong := _first(counts < 0)) is not None:
        raise ValueError(
            f"{names[1]}[{wrong}] = {ends[wrong]} is below {ends[wrong] - counts[wrong]}: each entry is where a "
            f"block's intervals end in {names[2]}, so they cannot fall."
        )
    if counts.sum() != len(lists):
        raise ValueError(f"{names[1]}[-1] = {counts.sum()} must be the number of {names[2]}, {len(lists)}.")
    owners = owners_of(counts)
    _check_disjoint(blocks, names[0], kept[0])
    _check_disjoint(lists, names[2], other[0], owners)
    return _assembled((), kept[0], other[0], blocks, owners, lists)


def _assembled(
    batch: tuple[int, ...], rows: int, columns: int, blocks: Integers, owners: Integers, lists: Integers
) -> BlockRanges:
    cuts = distinct(blocks.ravel(), np.arange(math.prod(batch) + 1) * rows)
    has_rows = blocks[:, 0] < blocks[:, 1]
    if not has_rows.all():
        owners, lists = owners[has_rows[owners]], lists[has_rows[owners]]
    return intervals(batch, rows, columns, cuts, np.searchsorted(cuts, blocks[:, 0])[owners], lists[:, 0], lists[:, 1])


def _first(wrong: NDArray[np.bool_]) -> int | None:
    """The position of the first true entry, if there is one."""
    return int(wrong.argmax()) if wrong.any() else None


def _checked_ranges(ranges: Integers, name: str, size: int, axis: str) -> Integers:
    if ranges.size and (ranges.ndim != 2 or ranges.shape[1] != 2):
        raise ValueError(f"{name} must have the shape (count, 2), a start and an end in each row, not {ranges.shape}.")
    ranges = ranges.reshape(-1, 2).astype(np.int64)
    if (wrong := _first(ranges[:, 0] > ranges[:, 1])) is not None:
        raise ValueError(f"{name}[{wrong}] = {ranges[wrong].tolist()} is reversed: it must be [start, end).")
    if (wrong := _first((ranges[:, 0] < 0) | (ranges[:, 1] > size))) is not None:
        raise ValueError(f"{name}[{wrong}] = {ranges[wrong].tolist()} is out of bounds for {size} {axis}.")
    return ranges


def _check_disjoint(ranges: Integers, name: str, size: int, owners: Integers | None = None) -> None:
    """Refuse ranges of one owner that overlap, since PyKeOps would count their shared pairs twice."""
    base = 0 if owners is None else owners * (size + 1)
    lows, highs = base + ranges[:, 0], base + ranges[:, 1]
    if (lows[1:] >= highs[:-1]).all():
        return
    real = np.flatnonzero(lows < highs)
    order = real[np.argsort(lows[real], kind="stable")]
    if (wrong := _first(lows[order[1:]] < highs[order[:-1]])) is not None:
        a, b = sorted(order[wrong : wrong + 2])
        raise ValueError(f"{name}[{a}] = {ranges[a].tolist()} and {name}[{b}] = {ranges[b].tolist()} overlap.")


def _first_difference(left: BlockRanges, right: BlockRanges) -> tuple[int, int, bool] | None:
    """A row and a column that only one pattern keeps, and whether that is `left`. None if they are equal."""
    if all(np.array_equal(getattr(left, name), getattr(right, name)) for name in ("cuts", "starts", "lows", "highs")):
        return None
    rows = distinct(left.cuts, right.cuts)[:-1]
    bounds = []
    for side in (left, right):
        owners, lows, highs = side.of_blocks(side.blocks_at(rows))
        bounds.append((owners[:, None] * (left.columns + 1) + np.stack((lows, highs), 1)).ravel())
    key = np.setxor1d(*bounds)[0]
    block, column = divmod(int(key), left.columns + 1)
    return int(rows[block]), column, bool(np.searchsorted(bounds[0], key, "right") % 2)
