"""Puts listed pairs in row-major order, on the host."""

import math

import numpy as np

from portalazy._compiler import sorting
from portalazy._runtime.devices import discovery
from portalazy._runtime.host import HOST_MEMORY
from portalazy._runtime.sorting.launching import Launcher, compiled
from portalazy._sparsity.ragged import Integers, starts_of

_PAIRS_PER_GROUP = 8192
_LIST_COST, _PAIR_COST = 1000, 100


def row_major(counts: Integers, starts: Integers, listed: Integers, columns: int) -> Integers:
    """The int64 indices (batch axes + 2, pairs) of the pairs in the results of a `PairList` over `columns` columns."""
    *batch, rows, _ = counts.shape
    lists, pairs, bounds = counts.size, len(listed), starts_of(counts.ravel())
    if not pairs:
        return np.empty((len(batch) + 2, 0), np.int64)
    backend, chunk = discovery.backend("cpu"), max(1, _PAIRS_PER_GROUP * lists // (pairs + lists))
    kernels = compiled(backend, sorting.for_pair_order)
    with backend.queue() as queue:
        result = queue.allocate((len(batch) + 2, pairs), "int64")
        given = {"starts": queue.read(starts), "bounds": queue.read(bounds), "listed": queue.read(listed)}
        given |= {"indices": result, "row_axis": len(batch), "pairs": pairs, "lists": lists, "points": rows}
        given |= {"chunk": chunk, "digits": -(-(columns - 1).bit_length() // 8)}
        work = chunk * (_LIST_COST + _PAIR_COST * pairs / lists)
        Launcher(HOST_MEMORY, backend, queue, kernels).launch("order_pairs", -(-lists // chunk), work, given)
        indices: Integers = queue.fetch(result)
    if batch:
        by_entry = np.diff(bounds[::rows])
        for axis, numbers in enumerate(np.unravel_index(np.arange(math.prod(batch)), batch)):
            indices[axis] = numbers.repeat(by_entry)
    return indices
