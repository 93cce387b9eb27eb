"""Keeps the orders of recent host arrays, so that a gradient or a solver's loop sorts its points once.

An order is found by a hash of the arrays' contents. It is therefore the order that a new sort would give, no result
depends on the calls before it, and the cache refers to none of the user's arrays.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numpy.typing import NDArray

from portalazy import _memo
from portalazy._runtime import forks
from portalazy._runtime.call import Memory
from portalazy._runtime.host import HOST_MEMORY
from portalazy.backends.digests import digest

_MOST_BYTES = 2**27  # Enough for the rows and the columns of a call on 10**7 points each.
_MOST_ORDERS = 16


def _orders() -> dict[Hashable, NDArray[Any]]:
    """The least recently used comes first."""
    return _memo.remembered(HOST_MEMORY, __name__, dict)


def remembered(memory: Memory, arrays: Sequence[Any], details: Hashable, sort: Callable[[], Any]) -> Any:
    """`sort()`, or what it returned earlier for the same `details` and arrays of the same contents."""
    views = map(memory.on_host, arrays)
    key = details, *((view.shape, view.strides, digest(view)) for view in views)
    with forks.lock_for(__name__):
        orders = _orders()
        if key in orders:
            orders[key] = orders.pop(key)
            return memory.adopt(orders[key])
    found = sort()
    if found.nbytes <= _MOST_BYTES:
        with forks.lock_for(__name__):
            orders[key] = memory.inspect(found)
            while len(orders) > _MOST_ORDERS or sum(order.nbytes for order in orders.values()) > _MOST_BYTES:
                del orders[next(iter(orders))]
    return found
