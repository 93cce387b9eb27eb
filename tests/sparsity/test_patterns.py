"""The algebra of patterns and the tables that kernels walk, against boolean matrices. No kernel runs here."""

import numpy as np
import pytest

from portalazy._sparsity import csr, keops_ranges, tile_lists
from portalazy._sparsity.block_ranges import intervals, stacked
from portalazy._sparsity.cell_lists import CellLists
from portalazy._sparsity.radius import Near


def random_mask(random, batch, rows, columns):
    """A random mask in which neighbouring rows and columns are often equal, as in real patterns."""
    coarse = random.random((*batch, rows, columns)) < random.choice([0, 0.05, 0.5, 0.95, 1])
    i, j = (np.sort(random.integers(0, max(1, n // random.choice([1, 3, 40])), n)) for n in (rows, columns))
    return coarse[..., i, :][..., j]


def of_mask(mask):
    *batch, rows, columns = mask.shape
    count = int(np.prod(batch, dtype=int)) * rows
    owners, lows = np.nonzero(mask.reshape(count, columns))
    return intervals(tuple(batch), rows, columns, np.arange(count + 1), owners, lows, lows + 1)


def to_mask(pattern):
    mask = np.zeros((pattern.entries * pattern.rows, pattern.columns), bool)
    for block, low, high in zip(pattern.owners, pattern.lows, pattern.highs, strict=True):
        mask[pattern.cuts[block] : pattern.cuts[block + 1], low:high] = True
    return mask.reshape((*pattern.batch, pattern.rows, pattern.columns))


def assert_is(pattern, mask):
    """Equal sets have equal arrays, so nothing that could be merged is left."""
    np.testing.assert_array_equal(to_mask(pattern), mask, strict=True)
    for name in ("cuts", "starts", "lows", "highs"):
        np.testing.assert_array_equal(getattr(pattern, name), getattr(of_mask(mask), name))


def test_set_operations():
    random = np.random.default_rng(0)
    for _ in range(300):
        sizes = random.choice([0, 1, 2, 9, 40], 2)
        a, b = (random_mask(random, [(), (2,), (3, 1), (0, 1)][random.integers(4) % n], *sizes) for n in (4, 2))
        assert_is(of_mask(a) & of_mask(b), a & b)
        assert_is(of_mask(b) | of_mask(a), a | b)
        assert_is(of_mask(a).complement, ~a)
        assert_is(of_mask(a).transposed, a.swapaxes(-1, -2))
        assert_is(stacked([of_mask(a), of_mask(b)]), np.stack(np.broadcast_arrays(a, b)))
        assert of_mask(a).is_full == a.all() or a.size == 0
        assert of_mask(b).pairs * of_mask(b).entries == b.sum()
        if b.ndim == 2:
            assert_is(keops_ranges.of_six(keops_ranges.to_six(of_mask(b)), *sizes), b)


@pytest.mark.parametrize("bits", [np.arange(8), np.arange(64), np.arange(24) // 3 * 4 + np.arange(24) % 3])
def test_column_ranges_hold_each_pair_once(bits):
    random = np.random.default_rng(1)
    for _ in range(60):
        mask = random_mask(random, (2,), *random.choice([1, 7, 64, 150], 2))
        found, seen = tile_lists.for_pattern(of_mask(mask), bits), np.zeros(mask.shape, int)
        words, visited = found.words.ravel(), []
        for entry, tile in np.ndindex(found.lists.shape[:2]):
            own = found.column_ranges[slice(*found.lists[entry, tile])]
            assert (own[1:, 0] >= own[:-1, 1]).all()
            visited.append((own[:, 1] - own[:, 0]).sum())
            rows = seen[entry, tile * len(bits) :][: len(bits)]
            for low, high, first, step in own:
                kept = words[first + step * np.arange(high - low) + bits[:, None] // 32] >> bits[:, None] % 32 & 1
                assert kept.any(0).all() and not kept[len(rows) :].any()
                rows[:, low:high] += kept[: len(rows)]
        np.testing.assert_array_equal(seen, mask)
        assert (found.mean, found.longest) == (np.mean(visited), max(visited))


def test_a_triangle_takes_linear_memory():
    count = 200_000
    numbers = np.arange(count + 1)
    lower = intervals((), count, count, numbers, numbers[:-1], 0 * numbers[:-1], numbers[1:])
    np.testing.assert_array_equal(lower.transposed.lows, numbers[:-1])
    assert sum(table.nbytes for table in tile_lists.for_pattern(lower.transposed, np.arange(64))[:3]) < 16 * count


def test_segments_cover_each_row_in_order():
    degrees = np.array([3, 0, 1000, 257, 256, *[2] * 70])
    sources, targets = np.nonzero(np.arange(1000) < degrees[:, None])
    graph, _ = csr.edges(len(degrees), 1000, sources, targets)
    table, by_row, are_rows = graph.segments
    assert not are_rows and table[:, 2].max() <= csr.LONGEST_SEGMENT
    for row in range(len(degrees)):
        own = table[by_row[by_row[row] : by_row[row + 1]]]
        assert (own[:, 0] == row).all()
        covered = [edge for _, first, length in own for edge in range(first, first + length)]
        assert covered == list(range(*graph.starts[row : row + 2]))
    assert graph.transposed.transposed is graph


def test_nearness_finds_every_close_pair():
    random = np.random.default_rng(2)
    for _ in range(100):
        width, radius = random.choice([1, 2, 3, 7]), random.choice([0, 0.3, 1.5, np.inf])
        x, y = (random.normal(size=(*batch, random.choice([0, 1, 17, 130]), width)) for batch in ((2,), ()))
        x[..., 3:4, 0], y[5:6], y[8:9, 0] = np.nan, np.inf, 1e200
        with np.errstate(all="ignore"):
            expected = np.square(x[..., None, :] - y).sum(-1) < radius**2
        assert_is(Near(x, y, radius).intervals, expected)


def test_writing_out_a_radius_tests_few_other_pairs_even_beside_an_outlier():
    x = np.random.default_rng(3).random((5000, 2))
    x[0] = 1e30
    # Nine cells have 9 / pi times the area of the disc.
    assert CellLists(x, x, 0.05, ()).pairs < 3 * Near(x, x, 0.05).intervals.pairs


def test_diagonal_blocks_and_samples_hold_the_kept_pairs():
    labels = np.repeat([0, 1, 2, 3], [3, 1, 4, 2])
    mask = (labels[:, None] == labels) & ~np.eye(10, dtype=bool)
    rows, columns = np.nonzero(mask)
    pattern = intervals((), 10, 10, np.arange(11), rows, columns, columns + 1)
    assert np.transpose(pattern.diagonal_blocks).tolist() == [[0, 3, 0, 3], [4, 8, 4, 8], [8, 10, 8, 10]]
    counts = np.zeros((10, 10))
    np.add.at(counts, pattern.sample(2000), 1)
    np.testing.assert_allclose(counts, 100 * mask, rtol=0.1)
