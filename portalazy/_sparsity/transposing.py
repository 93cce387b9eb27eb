"""Caches a pattern's transpose."""

import weakref
from abc import ABC, abstractmethod
from typing import Self


class Transposable(ABC):
    """A pattern whose `transposed` is computed once, and leads back to the pattern while that is alive."""

    @abstractmethod
    def _transpose(self) -> Self: ...

    @property
    def transposed(self) -> Self:
        known = vars(self)
        found: Self | None = known.get("_turned") or ("_origin" in known and known["_origin"]()) or None
        if found is None:
            found = known["_turned"] = self._transpose()
            # Weak, since a cycle would keep large arrays until the next collection.
            vars(found)["_origin"] = weakref.ref(self)
        return found
