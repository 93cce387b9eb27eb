"""Copies the rows of an array into an order, and back."""

import math
from collections.abc import Mapping
from typing import Any

from portalazy._compiler import sorting
from portalazy._runtime.call import Call, Memory
from portalazy._runtime.sorting.launching import Launcher, bits_of, broadcast, compiled, storage_of
from portalazy.backends.interface import Backend

_ELEMENTS_PER_GROUP = 4096
_ROW_COST, _ELEMENT_COST = 200, 10  # A row is a cache miss.


def permute(memory: Memory, backend: Backend, array: Any, order: Any) -> Any:
    """A copy of `array` (..., n, w) whose row p is its row `order[..., p]`. The two batches broadcast."""
    return _copy(memory, backend, array, order, is_inverse=False)


def unpermute(memory: Memory, backend: Backend, array: Any, order: Any) -> Any:
    """The inverse of `permute`: a copy of `array` whose row `order[..., p]` is its row p."""
    return _copy(memory, backend, array, order, is_inverse=True)


def unpermute_results(call: Call, backend: Backend, results: list[Any], orders: Mapping[int, Any]) -> None:
    """Put the results of a call on sorted points back in the user's order. `orders` is by axis: ROW or COLUMN.

    Each result is replaced in the list, so that its sorted form is freed before the next one is copied.
    """
    for number, keeps in enumerate(fold.keeps for fold in call.program.folds for _ in fold.results):
        if keeps in orders:
            results[number] = unpermute(call.memory, backend, results[number], orders[keeps])


def _copy(memory: Memory, backend: Backend, array: Any, order: Any, is_inverse: bool) -> Any:
    points, width = array.shape[-2:]
    if storage_of(order) != "int32":
        raise TypeError(f"An order must be int32, not {storage_of(order)}.")
    if order.shape[-1] != points:
        raise ValueError(f"An order of {order.shape[-1]} points does not fit an array of {points}.")
    batch, rank, given = broadcast(array.shape[:-2], order.shape[:-1])
    kernels = compiled(backend, sorting.for_permuting, rank)
    chunk = max(1, _ELEMENTS_PER_GROUP // max(1, width))
    with memory.queue(backend) as queue:
        target = queue.allocate((*batch, points, width), bits_of(array))
        given |= {"source": queue.read(array), "order": queue.read(order), "target": target}
        given |= {"points": points, "width": width, "chunk": chunk, "is_inverse": int(is_inverse)}
        work = min(chunk, points) * (_ROW_COST + _ELEMENT_COST * width) + 1
        groups = math.prod(batch) * -(-points // chunk)
        Launcher(memory, backend, queue, kernels).launch(f"permute{array.itemsize}", groups, work, given)
        return queue.fetch(target).view(array.dtype)
