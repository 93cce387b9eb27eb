"""What a call lets tensor cores do, as a variant of its device. Its derivatives run on that, and so have its bits."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from portalazy._runtime.call import Memory
from portalazy.backends.interface import Backend

_TWINS: WeakKeyDictionary[Backend, dict[tuple[bool, bool], Backend]] = WeakKeyDictionary()


def for_call(backend: Backend, memory: Memory) -> Backend:
    limits = backend.limits
    if not limits.tensor_cores:
        return backend
    key = tf32, is_whole = limits.tf32 or memory.allows_tf32(), limits.is_whole or memory.location.name == backend.name
    if key == (limits.tf32, limits.is_whole):
        return backend
    twins = _TWINS.setdefault(backend, {})
    return twins.get(key) or twins.setdefault(key, backend.variant(replace(limits, tf32=tf32, is_whole=is_whole)))
