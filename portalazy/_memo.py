"""Caches that cannot grow without end: their entries are freed with an owner, such as a pattern, or are few."""

from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

_T = TypeVar("_T")
_CACHES: list[MutableMapping[Any, Any]] = []


class Bounded(dict[Hashable, Any]):
    """A dictionary that starts again from nothing once it is full. Reading it calls no Python, and takes no lock."""

    def __init__(self, most: int = 32) -> None:
        self.most = most

    def store(self, key: Hashable, value: _T) -> _T:
        if len(self) >= self.most:
            self.clear()
        self[key] = value
        return value


def bounded(most: int) -> Bounded:
    """A new cache of at most `most` entries, which `clear` empties too. Make it once, at a module's top level."""
    _CACHES.append(cache := Bounded(most))
    return cache


def by_owner() -> WeakKeyDictionary[Any, Any]:
    """A new cache with an entry for each owner, which `clear` empties too. Make it once, at a module's top level."""
    cache: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
    _CACHES.append(cache)
    return cache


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
