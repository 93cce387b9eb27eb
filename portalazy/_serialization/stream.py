"""Connects the table of kinds to pickle: what an object reduces to, and `load`, which makes it again."""

import copy
import pickle
from collections.abc import Callable, Collection
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

VERSION = 4

Data = dict[str, Any]


class Kind(NamedTuple):
    """How the objects of one class are stored."""

    tag: str
    fields: Callable[..., Data]  # From an object to its fields.
    build: Callable[..., Any]  # From the fields, as keywords, to an object.


_BY_TAG: dict[str, Kind] = {}
_BY_CLASS: dict[type, Kind] = {}


def register(tag: str, cls: type, fields: Callable[..., Data], build: Callable[..., Any]) -> None:
    """Add a kind to the table. It also serves the subclasses of `cls` that have no kind of their own."""
    _BY_TAG[tag] = _BY_CLASS[cls] = Kind(tag, fields, build)


def load(version: int, data: Data) -> Any:
    """The object that `data` describes in that version of the format."""
    if version > VERSION:
        raise pickle.UnpicklingError(
            f"This object was pickled in format {version}, and this portalazy reads up to {VERSION}. Upgrade it."
        )
    fields = dict(data)
    return _BY_TAG[fields.pop("kind")].build(**fields)


load.__module__ = "portalazy._serialization"  # The name that streams use, which must not depend on this file's.


def _reduced(value: Any, cls: type, *context: Any) -> tuple[Any, ...]:
    kind = next((_BY_CLASS[base] for base in cls.__mro__ if base in _BY_CLASS), None)
    if kind is None:
        raise pickle.PicklingError(f"portalazy has no stored form for {cls.__name__}.")
    return load, (VERSION, {"kind": kind.tag, **kind.fields(value, *context)})


class _Proxy:
    """Takes the place of an object in a field, and is pickled as that object's kind."""

    def __init__(self, value: Any, cls: type, context: tuple[Any, ...]) -> None:
        self.value, self.cls, self.context = value, cls, context

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduced(self.value, self.cls, *self.context)


# A pickler holds all that it has stored. So an object has one proxy throughout a stream, and is stored once.
_PROXIES: WeakValueDictionary[int, _Proxy] = WeakValueDictionary()


def proxy(value: Any, cls: type, *context: Any) -> Any:
    """What a field holds for an internal object, to be stored as a `cls`. The kind's `fields` gets `context` too."""
    return _PROXIES.setdefault(id(value), _Proxy(value, cls, context))


def make_picklable(cls: Any, own_attributes: Collection[str], *, keeps_private: bool = True) -> None:
    """Make pickle use the table for a class that users hold. Unlike `copyreg.pickle`, this covers subclasses.

    Attributes other than `own_attributes` are a user's and are stored as they are, the private ones if `keeps_private`.
    A subclass can leave some of them out with `__getstate__`.
    """

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        reduced, state = _reduced(self, type(self)), self.__getstate__()
        # Where the class has slots, the default state is not a dict.
        attributes = state if isinstance(state, dict) else vars(self)
        added = [
            name for name in attributes if name not in own_attributes and (keeps_private or not name.startswith("_"))
        ]
        return *reduced, {name: attributes[name] for name in added} or None

    cls.__reduce_ex__ = reduce
    # The `copy` module would otherwise take the way through the stored form, which is slower and drops caches.
    if not hasattr(cls, "__copy__"):
        cls.__copy__, cls.__deepcopy__ = _copy, _deepcopy


def _copy(self: Any) -> Any:
    other = object.__new__(type(self))
    vars(other).update(vars(self))
    return other


def _deepcopy(self: Any, memo: dict[int, Any]) -> Any:
    other = memo[id(self)] = object.__new__(type(self))
    vars(other).update(copy.deepcopy(vars(self), memo))
    return other
