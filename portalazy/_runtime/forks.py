"""Locks that a forked child gets afresh, since a thread that held one at the fork does not exist in the child."""

import functools
import os
import sys
import threading
from collections.abc import Hashable
from weakref import WeakValueDictionary

_LOCKS: "WeakValueDictionary[Hashable, threading.RLock]" = WeakValueDictionary()
_guard = threading.RLock()  # A weak dictionary's `setdefault` is not atomic.


def lock_for(key: Hashable) -> "threading.RLock":
    """The lock that all threads share for this key. It is never held in a newly forked child."""
    with _guard:
        return _LOCKS.setdefault(key, threading.RLock())


def _renew_locks() -> None:
    global _guard
    _guard = threading.RLock()
    _LOCKS.clear()


def _renew_property_locks() -> None:
    """Replace the lock of each `cached_property`. In Python 3.11 all instances share one, held while it computes."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("portalazy.") and module]
    for owner in {value for module in modules for value in vars(module).values() if issubclass(type(value), type)}:
        for attribute in vars(owner).values():
            if type(attribute) is functools.cached_property:
                vars(attribute)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
    if sys.version_info < (3, 12):
        os.register_at_fork(after_in_child=_renew_property_locks)
