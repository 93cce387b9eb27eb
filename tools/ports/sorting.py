"""The covering set's part for the kernels that sort points and make a tree's boxes. They hold no formula."""

import numpy as np

from portalazy._compiler import sorting
from portalazy._compiler.planning.dialect import CPU, Dialect
from portalazy._compiler.planning.target import Limits
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.host import HOST_MEMORY
from portalazy._runtime.sorting.boxes import boxes
from portalazy._runtime.sorting.kd_order import order
from portalazy._runtime.sorting.permuting import permute, unpermute
from portalazy.backends.interface import Backend


def source_texts(dialect: Dialect, limits: Limits) -> list[str]:
    """One source of each kind, with the widest types that the device has."""
    storage = "float64" if limits.float64 else "float16"
    kernels = (
        sorting.for_order(dialect, limits, sorting.Layout(storage, 3, "int64", 1), 2),
        sorting.for_permuting(dialect, limits, 2),
        sorting.for_boxes(dialect, limits, storage),
        *([sorting.for_pair_order(dialect, limits)] if dialect == CPU else []),
    )
    return [each.source.text for each in kernels]


def failures(device: Backend) -> list[str]:
    """Make a tree with cells of several groups. Returns a line for each result that is not the same as on cpu."""
    points = 2 * min(256, device.limits.max_group_size) + 21
    cloud = np.random.default_rng(0).integers(-9, 9, (points, 2)).astype(np.float32)
    cloud[3, 1] = np.nan

    def tree_on(device: Backend) -> dict[str, bytes]:
        found = order(HOST_MEMORY, device, cloud)
        ordered = permute(HOST_MEMORY, device, cloud, found)
        back, tree = unpermute(HOST_MEMORY, device, ordered, found), boxes(HOST_MEMORY, device, ordered, 2)
        return {"order": found.tobytes(), "copies": ordered.tobytes() + back.tobytes(), "boxes": tree.tobytes()}

    ours, expected = tree_on(device), tree_on(backend("cpu"))
    return [f"sorting: wrong {name}" for name in ours if ours[name] != expected[name]]
