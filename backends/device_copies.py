"""Snapshots of host arrays, and their copies on devices.

A snapshot is known by its addresses, so that every view of it counts too. A copy is used only while the view has the
digest that it had when the copy was made. Nothing here takes a lock: a snapshot may die, and so be removed, in any
thread and in the middle of any function.
"""

import bisect
import contextlib
import os
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from portalazy.backends.digests import digest
from portalazy.backends.interface import Backend

_T = TypeVar("_T")
_MOST_VIEWS = 2  # The copies of a snapshot's views on one device take at most this many times its size.


class _Copy(NamedTuple):
    held: Any  # Frees the device's memory when it is dropped. A queue that uses it holds it too.
    size: int
    digest: bytes


@dataclass(eq=False)
class _Snapshot:
    end: int
    copies: dict[str, dict[Hashable, _Copy]] = field(default_factory=dict)  # By device, oldest first.


SNAPSHOTS: dict[int, _Snapshot] = {}  # By their first address.
_STARTS: list[int] = []
_INHERITED: list[object] = []
_is_keeping = ContextVar("portalazy.is_keeping", default=True)


def register(owner: object, start: int, size: int) -> None:
    """The `size` bytes from the address `start` are a snapshot, for as long as `owner` lives."""
    snapshot = SNAPSHOTS[start] = _Snapshot(start + size)
    bisect.insort(_STARTS, start)
    weakref.finalize(owner, _remove, start, snapshot).atexit = False


def _remove(start: int, snapshot: _Snapshot) -> None:
    _STARTS.remove(start)
    snapshot.copies.clear()
    if SNAPSHOTS.get(start) is snapshot:
        del SNAPSHOTS[start]


def _holding(address: int) -> tuple[_Snapshot, int] | None:
    """With its size."""
    position = bisect.bisect_right(_STARTS, address)
    for start in _STARTS[max(0, position - 1) : position]:
        snapshot = SNAPSHOTS.get(start)
        if snapshot and start <= address < snapshot.end:
            return snapshot, snapshot.end - start
    return None


def is_resident(array: NDArray[Any]) -> bool:
    return _holding(array.ctypes.data) is not None


def _view(array: NDArray[Any]) -> Hashable:
    layout = () if array.flags.c_contiguous else (array.shape, array.strides)
    return array.ctypes.data, array.nbytes, *layout


def allowance(backend: Backend) -> int:
    """The most that stays on a device. The rest of its room is for other arrays to stream through."""
    return backend.limits.room * 3 // 4


def kept_bytes(backend: Backend, apart_from: Iterable[NDArray[Any]] = ()) -> int:
    skipped = set(map(_view, apart_from))
    views = (snapshot.copies.get(backend.name, {}).copy() for snapshot in SNAPSHOTS.copy().values())
    return sum(copy.size for copies in views for view, copy in copies.items() if view not in skipped)


def kept(array: NDArray[Any], backend: Backend, upload: Callable[[NDArray[Any]], _T]) -> _T | None:
    """The array's copy on the device, made again only after an edit. None if it is no snapshot's, or has no room."""
    found = SNAPSHOTS and _is_keeping.get() and _holding(array.ctypes.data)
    if not found or array.nbytes > found[1]:
        return None
    copies, view = found[0].copies.setdefault(backend.name, {}), _view(array)
    copy = copies.get(view)
    if copy is not None and copy.digest != digest(array):
        copy = None
        copies.pop(view, None)
    if copy is None:
        older = list(copies.copy().items())
        excess = array.nbytes + sum(each.size for _, each in older) - _MOST_VIEWS * found[1]
        while excess > 0:
            oldest, (_, size, _) = older.pop(0)
            copies.pop(oldest, None)
            excess -= size
        # What came first stays. In a loop over more than fits, evicting the oldest would always evict the next.
        if kept_bytes(backend) + array.nbytes > allowance(backend):
            return None
        copy = copies[view] = _Copy(upload(array), array.nbytes, digest(array))
    return copy.held  # type: ignore[no-any-return]


@contextlib.contextmanager
def evicted(backend: Backend) -> Iterator[None]:
    """Free the device of all copies, and make no new ones inside the block."""
    for snapshot in SNAPSHOTS.copy().values():
        snapshot.copies.pop(backend.name, None)
    token = _is_keeping.set(False)
    try:
        yield
    finally:
        _is_keeping.reset(token)


def _disown() -> None:
    """A forked child must not call a driver, even to free a buffer."""
    for snapshot in SNAPSHOTS.values():
        _INHERITED.append(snapshot.copies)
        snapshot.copies = {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
