"""Lets the products of a solver share one far field.

Apart from the time that it saves, that makes them products with one fixed matrix, as a Krylov method assumes. Each is
still checked, and a miss refines the structure for all later ones. Outside a solver nothing is kept, so that no result
depends on the calls before it.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Reuse(NamedTuple):
    structures: dict[Hashable, Any]  # By the formula and the boxes that each was built for.
    # The root mean square of a term that the caller adds to each result. An error far below that is harmless.
    added: float = 0


_CURRENT: ContextVar[Reuse | None] = ContextVar("portalazy.far_field", default=None)
current = _CURRENT.get


@contextmanager
def sharing(reuse: Reuse) -> Iterator[None]:
    """A block whose far fields are found in, and added to, these structures."""
    token = _CURRENT.set(reuse)
    try:
        yield
    finally:
        _CURRENT.reset(token)
