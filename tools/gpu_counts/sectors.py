"""The memory that a row's lookups touch, found by computing their addresses on the row's own data."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.functions.gather import address
from portalazy._compiler.ir.graph import PAIR
from portalazy._compiler.ir.ops import add
from tools.gpu_counts.branches import at_pairs
from tools.gpu_counts.tracing import Trace

SECTOR_BYTES = 32  # The least that NVIDIA's GPUs move between their caches.
_WARP, _SAMPLED_TILES = 32, 8


class Sectors(NamedTuple):
    per_load: float  # Those that one load of a warp touches: from 1 to 32.
    bytes_per_pair: float  # In those that a group touches for one tile of columns, each counted once.


def touched(trace: Trace) -> list[Sectors]:
    """One for each lookup of scalars that a traversal of all pairs makes for each pair, from a sample of its tiles."""
    found = []
    for call, values, generated, *_ in trace.traversals:
        height, length = generated.plan.rows_per_group, generated.plan.tile
        if call.batch or call.domain or call.rows < height or call.columns < length:
            continue
        random = np.random.default_rng(0)
        firsts = random.integers((call.rows // height, call.columns // length), size=(_SAMPLED_TILES, 2))
        tiles = [(slice(i, i + height), slice(j, j + length)) for i, j in firsts * (height, length)]
        for node in call.program.nodes:
            if node.op == "gather" and node.axes == PAIR and node.width == 1:
                by_row, shared, _ = address(node)
                assert by_row
                offsets = np.stack([at_pairs(call, values, add(by_row, shared), *tile) for tile in tiles])
                sectors = offsets * values[node.args[0].attr.slot].itemsize // SECTOR_BYTES
                loads = sectors.swapaxes(1, 2).reshape(-1, _WARP)
                per_tile = _distinct(sectors.reshape(len(tiles), -1))
                found.append(Sectors(_distinct(loads), per_tile * SECTOR_BYTES / (height * length)))
    return found


def _distinct(sets: NDArray[np.int64]) -> float:
    """The mean number of different entries in a row."""
    return float((np.diff(np.sort(sets)) != 0).sum(1).mean() + 1)
