"""Keeps device copies of the host arrays that `portalazy.resident` returns, which are called snapshots here.

A snapshot is known by its range of addresses, so every view of it counts too. A copy is used only while its view has
the digest that it had when the copy was made. Nothing here takes a lock, because the garbage collector may remove a
snapshot in any thread and in the middle of any function.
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
    held: Any  # The buffer, which frees its memory when it is dropped. A queue that uses it holds it too.
    size: int
    digest: bytes


@dataclass(eq=False)
class _Snapshot:
    end: int
    copies: dict[str, dict[Hashable, _Copy]] = field(default_factory=dict)  # By device, oldest first.


SNAPSHOTS: dict[int, _Snapshot] = {}  # By their first address.
_STARTS: list[int] = []
_INHERITED: list[object] = []  # In a forked child, the parent's copies, which must never be freed.
_is_keeping = ContextVar("portalazy.is_keeping", default=True)


def register(owner: object, start: int, size: int) -> None:
    """Declare the `size` bytes at the address `start` a snapshot, for as long as `owner` lives."""
    snapshot = SNAPSHOTS[start] = _Snapshot(start + size)
    bisect.insort(_STARTS, start)
    weakref.finalize(owner, _remove, start, snapshot).atexit = False


def _remove(start: int, snapshot: _Snapshot) -> None:
    _STARTS.remove(start)
    snapshot.copies.clear()
    if SNAPSHOTS.get(start) is snapshot:
        del SNAPSHOTS[start]


def _snapshot_at(address: int) -> tuple[_Snapshot, int] | None:
    """The snapshot that contains this address and its size in bytes, if there is one."""
    position = bisect.bisect_right(_STARTS, address)
    for start in _STARTS[max(0, position - 1) : position]:
        snapshot = SNAPSHOTS.get(start)
        if snapshot and start <= address < snapshot.end:
            return snapshot, snapshot.end - start
    return None


def is_resident(array: NDArray[Any]) -> bool:
    return _snapshot_at(array.ctypes.data) is not None


def _view_key(array: NDArray[Any]) -> Hashable:
    layout = () if array.flags.c_contiguous else (array.shape, array.strides)
    return array.ctypes.data, array.nbytes, *layout


def allowance(backend: Backend) -> int:
    """The most bytes of copies that stay on a device. The rest of its room is for the other arrays of a call."""
    return backend.limits.room * 3 // 4


def kept_bytes(backend: Backend, apart_from: Iterable[NDArray[Any]] = ()) -> int:
    """The bytes that the copies on a device take, not counting those of the arrays `apart_from`."""
    skipped = set(map(_view_key, apart_from))
    views = (snapshot.copies.get(backend.name, {}).copy() for snapshot in SNAPSHOTS.copy().values())
    return sum(copy.size for copies in views for view, copy in copies.items() if view not in skipped)


def kept(array: NDArray[Any], backend: Backend, upload: Callable[[NDArray[Any]], _T]) -> _T | None:
    """The array's copy on the device, which is uploaded on first use and after each edit.

    Returns None if the array is not part of a snapshot, or if the device has no room to keep it.
    """
    found = SNAPSHOTS and _is_keeping.get() and _snapshot_at(array.ctypes.data)
    if not found or array.nbytes > found[1]:
        return None
    copies, view = found[0].copies.setdefault(backend.name, {}), _view_key(array)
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
        # Earlier copies are never evicted for later ones. In a loop over more data than fits, the oldest copy is always
        # the one that is needed next.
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


def _abandon_copies() -> None:
    """Forget the copies without freeing them, since a forked child must not call a driver."""
    for snapshot in SNAPSHOTS.values():
        _INHERITED.append(snapshot.copies)
        snapshot.copies = {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_copies)
