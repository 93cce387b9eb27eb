"""Block-sparse patterns as users write them, checked entry by entry."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy._sparsity.block_ranges import BlockRanges, intervals
from portalazy._sparsity.ragged import Integers, distinct, owners_of

NAMES = ("ranges_i", "slices_i", "redranges_j", "ranges_j", "slices_j", "redranges_i")


def of_six(arrays: Sequence[Integers], rows: int, columns: int) -> BlockRanges:
    """PyKeOps's format: blocks of rows, the end of each one's list, and the lists; then the same for the transpose."""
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
    def three(half: BlockRanges) -> tuple[Integers, ...]:
        return np.stack((half.cuts[:-1], half.cuts[1:]), 1), half.starts[1:], np.stack((half.lows, half.highs), 1)

    return tuple(array.astype(np.int32) for array in (*three(pattern), *three(pattern.transposed)))


def of_blocks(row_ranges: Integers, col_ranges: Integers, keep: NDArray[Any], rows: int, columns: int) -> BlockRanges:
    row_ranges, col_ranges = (
        _bounded(row_ranges, "row_ranges", rows, "rows"),
        _bounded(col_ranges, "col_ranges", columns, "columns"),
    )
    _check_apart(row_ranges, "row_ranges", rows)
    _check_apart(col_ranges, "col_ranges", columns)
    batch = keep.shape[:-2]
    every_entry = row_ranges + rows * np.arange(math.prod(batch))[:, None, None]
    owners, chosen = np.nonzero(keep.reshape(math.prod(keep.shape[:-1]), keep.shape[-1]))
    return _assembled(batch, rows, columns, every_entry.reshape(-1, 2), owners, col_ranges[chosen])


def _of_three(
    arrays: Sequence[Integers], names: Sequence[str], kept: tuple[int, str], other: tuple[int, str]
) -> BlockRanges:
    blocks, lists = _bounded(arrays[0], names[0], *kept), _bounded(arrays[2], names[2], *other)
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
    _check_apart(blocks, names[0], kept[0])
    _check_apart(lists, names[2], other[0], owners)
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
    return int(wrong.argmax()) if wrong.any() else None


def _bounded(ranges: Integers, name: str, size: int, axis: str) -> Integers:
    if ranges.size and (ranges.ndim != 2 or ranges.shape[1] != 2):
        raise ValueError(f"{name} must have the shape (count, 2), a start and an end in each row, not {ranges.shape}.")
    ranges = ranges.reshape(-1, 2).astype(np.int64)
    if (wrong := _first(ranges[:, 0] > ranges[:, 1])) is not None:
        raise ValueError(f"{name}[{wrong}] = {ranges[wrong].tolist()} is reversed: it must be [start, end).")
    if (wrong := _first((ranges[:, 0] < 0) | (ranges[:, 1] > size))) is not None:
        raise ValueError(f"{name}[{wrong}] = {ranges[wrong].tolist()} is out of bounds for {size} {axis}.")
    return ranges


def _check_apart(ranges: Integers, name: str, size: int, owners: Integers | None = None) -> None:
    """Ranges of one owner may come in any order, but PyKeOps would count twice what they share."""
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
    """A row and a column that only one side keeps, and whether that is the left."""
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
