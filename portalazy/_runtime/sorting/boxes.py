"""The least and the greatest values under each node of a k-d tree."""

import math
from typing import Any

from portalazy._compiler import sorting
from portalazy._runtime.call import Memory
from portalazy._runtime.sorting.launching import Launcher, bits_of, compiled, storage_of
from portalazy.backends.interface import Backend

_FAN_IN = 16  # One launch makes four levels of the tree, each node straight from up to this many boxes.
_VALUE_COST, _ITEM_COST = 30, 300


def boxes(memory: Memory, backend: Backend, array: Any, leaf: int, storage: str | None = None) -> Any:
    """The boxes (..., 2P, 2w) of a sorted array (..., n, w): for each node, w least values and then w greatest.

    A leaf has `leaf` points, and P is the number of leaves, rounded up to a power of two. Node 1 is the root, node v
    has the children 2v and 2v + 1, and leaf l is node P + l. A NaN under a node makes both of its ends NaN. Nodes past
    the last point repeat that point, and node 0 repeats the root.

    `storage` names the array's dtype, if that holds only its bits.
    """
    if leaf < 1 or leaf & (leaf - 1):
        raise ValueError(f"The size of a leaf must be a power of two, not {leaf}.")
    *batch, points, width = array.shape
    leaves = 1 << max(0, -(-points // leaf) - 1).bit_length()
    kernels = compiled(backend, sorting.for_boxes, storage or storage_of(array))
    per_group = kernels.group_size * (1 if backend.limits.is_gpu else sorting.BOX_RUN)
    with memory.queue(backend) as queue:
        launcher = Launcher(memory, backend, queue, kernels)
        result = queue.allocate((*batch, 2 * leaves, 2 * width), bits_of(array))
        given = {"values": queue.read(array), "boxes": result, "width": width, "leaves": leaves}

        def launch(name: str, nodes: int, values: int, **more: int) -> None:
            items, work = math.prod(batch) * nodes * width, per_group * (_ITEM_COST + _VALUE_COST * values)
            launcher.launch(name, -(-items // per_group), work, {**given, **more, "items": items})

        launch("leaf_boxes", leaves, min(leaf, points), points=points, leaf=leaf)
        base = leaves
        while base:
            first = base // _FAN_IN
            launch("inner_boxes", base - first, 4, first_node=first, base=base)
            base = first
        return queue.fetch(result).view(array.dtype)
