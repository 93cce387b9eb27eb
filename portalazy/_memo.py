"""Caches whose entries belong to an object, such as a pattern or a device, and are freed with it."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

_T = TypeVar("_T")
_CACHES: list[WeakKeyDictionary[Any, Any]] = []


def by_owner() -> WeakKeyDictionary[Any, Any]:
    """A new cache with an entry for each owner, which `clear` empties too. Make it once, at a module's top level."""
    _CACHES.append(WeakKeyDictionary())
    return _CACHES[-1]


def clear() -> None:
    """Forget everything that these caches hold, compiled kernels included. It is made again when it is next needed."""
    for cache in _CACHES:
        cache.clear()


_REMEMBERED: WeakKeyDictionary[Any, dict[Hashable, Any]] = by_owner()


def remembered(owner: object, key: Hashable, make: Callable[[], _T]) -> _T:
    """`make()`, computed once for this owner and key. It must not refer to the owner, or neither is ever freed."""
    known = _REMEMBERED.get(owner) or _REMEMBERED.setdefault(owner, {})
    if key not in known:
        known[key] = make()
    return known[key]  # type: ignore[no-any-return]


def of_both(left: Any, right: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """`combine(left, right)`, computed once and kept while both objects live."""
    known: WeakKeyDictionary[Any, Any] = remembered(left, combine, WeakKeyDictionary)
    if right not in known:
        known[right] = combine(left, right)
    return known[right]
