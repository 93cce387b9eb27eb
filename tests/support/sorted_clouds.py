"""Clouds that are hard to sort, and checks of an order and of its boxes that use only NumPy."""

import numpy as np

from portalazy._runtime.host import HOST_MEMORY
from portalazy._runtime.sorting.boxes import boxes
from portalazy._runtime.sorting.kd_order import order
from portalazy._runtime.sorting.permuting import permute, unpermute


def hard_clouds(points):
    """Clouds of float32 in three dimensions, by name."""
    random = np.random.default_rng(points)
    cube, normal, index = random.random((points, 3)), random.normal(size=(points, 3)), np.arange(points)
    side = round(points ** (1 / 3)) + 1
    clouds = {
        "cube": cube,
        "around the origin": normal,
        "sphere": normal / np.linalg.norm(normal, axis=1, keepdims=True),
        "plane": cube * [0, 1, 1],
        "lattice": np.stack(np.unravel_index(index, (side,) * 3), 1) - 2.0,
        "sorted": cube[np.argsort(cube[:, 0])],
        "reversed line": -index[:, None] * [1.0, 2, 3],
        "duplicates": cube[index % 5],
        "one point": np.where(cube < 0.5, 0.0, -0.0),
        "outliers": np.where(random.random((points, 3)) < 0.003, np.sign(normal) * 3e38, cube),
        "far away": cube + 1e4,
        "every size": normal * 10.0 ** random.uniform(-30, 30, (points, 1)),
        "not finite": np.where(cube < 0.03, random.choice([np.nan, -np.nan, np.inf, -np.inf], (points, 3)), normal),
    }
    return {name: cloud.astype(np.float32) for name, cloud in clouds.items()}


def assert_is_kd_order(found, coordinates, labels=None):
    """Each cell's left half is below its right half in the order of (labels, some one coordinate, index)."""
    points, width = coordinates.shape
    assert found.dtype == np.int32 and np.array_equal(np.sort(found), np.arange(points))
    is_bad = ~np.isfinite(coordinates).all(1)
    leading = () if labels is None else labels.T[::-1]
    axes = np.where(is_bad[:, None], np.zeros_like(coordinates), coordinates).T if width else [is_bad]
    ranks = np.stack([np.argsort(np.lexsort((axis, is_bad, *leading)))[found] for axis in axes])
    for level in range(4, (points - 1).bit_length() + 1):
        cells = np.pad(ranks, ((0, 0), (0, -points % 2**level)), constant_values=points).reshape(
            len(ranks), -1, 2, 2 ** (level - 1)
        )
        is_split = (cells[:, :, 0].max(-1) <= cells[:, :, 1].min(-1)).any(0)
        assert is_split.all(), f"cell {np.argmin(is_split)} of {2**level} positions"
    leaves = np.pad(found, (0, -points % 8), constant_values=points).reshape(-1, 8)
    assert (np.diff(leaves) >= 0).all()


def expected_boxes(array, leaf):
    """For at least one point. NumPy's `min` and `max` give NaN if any value is NaN."""
    *batch, points, width = array.shape
    leaves = 1 << (-(-points // leaf) - 1).bit_length()
    padded = array[..., np.minimum(np.arange(leaves * leaf), points - 1), :]
    levels = [padded.reshape(*batch, count, -1, width) for count in (1, *2 ** np.arange(leaves.bit_length()))]
    return np.concatenate([np.concatenate([level.min(-2), level.max(-2)], -1) for level in levels], -2)


def check_whole_tree(device, cloud, labels=None):
    """Sort a batch of clouds, copy it both ways, and make its boxes. Returns the order."""
    found = order(HOST_MEMORY, device, cloud, labels)
    for entry in np.ndindex(cloud.shape[:-2]):
        assert_is_kd_order(found[entry], cloud[entry], labels)
    ordered = permute(HOST_MEMORY, device, cloud, found)
    assert ordered.tobytes() == np.take_along_axis(cloud, found[..., None], -2).tobytes()
    assert unpermute(HOST_MEMORY, device, ordered, found).tobytes() == cloud.tobytes()
    np.testing.assert_array_equal(boxes(HOST_MEMORY, device, ordered, 4), expected_boxes(ordered, 4), strict=True)
    return found
