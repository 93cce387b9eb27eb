"""For each tile of rows, the ranges of columns that it visits, and which of its rows keep each column."""

from typing import NamedTuple

import numpy as np

from portalazy._compiler.ir.domains import FULL_RANGE
from portalazy._sparsity.block_ranges import BlockRanges
from portalazy._sparsity.ragged import Integers, changes, distinct, joined, spread, starts_of

# Columns that the same rows keep share one set of bits, if there are enough of them to repay a loop of their own.
_LEAST_SHARED = 16
_SAMPLED_TILES = 24


class TileLists(NamedTuple):
    """The tables by which a kernel walks a block-sparse pattern."""

    lists: Integers  # (..., tiles, 2): each tile's start and end in the table of column ranges.
    # (ranges, 4): the first column, the end, the position of the first word, and the stride in words from one column
    # to the next. The stride is 0 if all of the range's columns share their bits. The position is `FULL_RANGE` if
    # every row keeps them.
    column_ranges: Integers
    words: Integers  # Bit masks, with a bit for each row of a tile that says whether it keeps the column.
    mean: float  # The mean number of columns that a tile visits,
    longest: int  # and the greatest.


def _tiles(pattern: BlockRanges, height: int, chosen: Integers) -> tuple[Integers, Integers]:
    """The first row and the end of each chosen tile. Each batch entry starts a new tile."""
    entries, tiles = np.divmod(chosen, max(1, -(-pattern.rows // height)))
    firsts = entries * pattern.rows + tiles * height
    return firsts, np.minimum(firsts + height, (entries + 1) * pattern.rows)


def visits(pattern: BlockRanges, height: int) -> float:
    """Estimate from a sample how many columns all tiles of `height` rows visit together, in one batch entry."""
    count = -(-pattern.rows // height)
    total = pattern.entries * count
    # Multiples of the golden ratio do not line up with any period that the pattern may have.
    scattered = (np.arange(_SAMPLED_TILES) * 0.6180339887 % 1 * total).astype(np.int64)
    firsts, ends = _tiles(pattern, height, scattered if total > _SAMPLED_TILES else np.arange(total))
    tiles, chosen = spread(pattern.starts[pattern.blocks_at(firsts)], pattern.starts[pattern.blocks_at(ends - 1) + 1])
    _, lows, highs = joined(tiles, pattern.lows[chosen], pattern.highs[chosen], pattern.columns)
    return float((highs - lows).sum()) / max(1, len(firsts)) * count


def for_pattern(pattern: BlockRanges, bits: Integers) -> TileLists:
    """Build the tables for tiles of `len(bits)` rows. `bits[r]` is the position of row r's bit in a column's words."""
    height = len(bits)
    count = -(-pattern.rows // height)
    firsts, ends = _tiles(pattern, height, np.arange(pattern.entries * count))
    # The tiles inside one tall block share a list.
    top = pattern.blocks_at(firsts)
    is_inside = (top == pattern.blocks_at(ends - 1)) & (ends - firsts == height)
    is_own = changes(top) | ~is_inside | ~np.roll(is_inside, 1)
    tiles, lows, highs, words = _constant_ranges(pattern, firsts[is_own], ends[is_own], bits)

    is_short = highs - lows < _LEAST_SHARED
    opens = changes(tiles)
    opens[1:] |= (lows[1:] != highs[:-1]) | ~is_short[1:] | ~is_short[:-1]
    closes = np.roll(opens, -1)
    is_shared = opens & closes
    repeats, width = np.where(is_shared, 1, highs - lows), words.shape[1]
    all_rows = _first_rows(bits)[-1]
    positions = np.where(is_shared & (words == all_rows).all(1), FULL_RANGE, (starts_of(repeats)[:-1] + 1) * width)
    table = (lows[opens], highs[closes], positions[opens], ~is_shared[opens] * width)

    own = np.cumsum(is_own) - 1
    starts = starts_of(np.bincount(tiles[opens], minlength=int(is_own.sum())))
    lengths = np.diff(starts_of(table[1] - table[0])[starts])[own]
    return TileLists(
        np.stack((starts[own], starts[own + 1]), 1).reshape((*pattern.batch, count, 2)),
        np.stack(table, 1),
        np.vstack((all_rows, np.repeat(words, repeats, 0))).view(np.int32),
        float(lengths.sum()) / max(1, len(lengths)),
        int(lengths.max(initial=0)),
    )


def _first_rows(bits: Integers) -> Integers:
    """For each n from 0 to the height of a tile, the words in which the bits of its first n rows are set."""
    words = np.zeros((len(bits) + 1, bits.max() // 32 + 1), np.uint32)
    words[np.arange(len(bits)) + 1, bits // 32] = 1 << bits % 32
    return np.bitwise_xor.accumulate(words, out=words)


def _constant_ranges(pattern: BlockRanges, firsts: Integers, ends: Integers, bits: Integers) -> tuple[Integers, ...]:
    """The longest ranges of columns that the same rows of a tile keep: their tiles, lows, highs and words."""
    before = _first_rows(bits)
    tiles, blocks = spread(pattern.blocks_at(firsts), pattern.blocks_at(ends - 1) + 1)
    top, bottom = (pattern.cuts[blocks + k].clip(firsts[tiles], ends[tiles]) - firsts[tiles] for k in (0, 1))
    parts, lows, highs = pattern.of_blocks(blocks)
    base = tiles[parts] * (pattern.columns + 1)
    # Each end of an interval flips the bits of its rows, and a tile's flips cancel.
    keys = np.stack((base + lows, base + highs), 1).ravel()
    order = np.argsort(keys, kind="stable")
    words = np.bitwise_xor.accumulate((before[top] ^ before[bottom])[parts[order // 2]])
    words = words[np.roll(changes(keys[order]), -1)]
    tiles, columns = np.divmod(distinct(keys), pattern.columns + 1)
    kept = np.flatnonzero(words.any(1))
    return tiles[kept], columns[kept], columns[kept + 1], words[kept]
