"""Caches what is prepared from the arrays of a pattern, for as long as they live and hold the same values.

Each use compares the values themselves. torch's version counter would not do: it misses edits by collectives, fused
optimisers, compiled code, other processes, `.data` and `.numpy()`.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from portalazy._frontend.inputs.array_types import is_tensor
from portalazy._frontend.inputs.foreign import Foreign
from portalazy._frontend.inputs.library import library_named, library_of
from portalazy.backends.digests import digest

_T = TypeVar("_T")
_MOST_PER_ARRAY = 8
_LEAST_HASHED_BYTES = 2**21  # For a graph, comparing with a copy would read as much memory as the kernel does.
_MOST_BYTES_COMPARED_BY_TORCH = 2**16  # Above this, its threads start, and would go on spinning beside our kernel.
_HOW_TO_CAPTURE = "For a mask that changes between replays, use a lazy condition, such as Vi(labels) == Vj(labels)."


class _Entry(NamedTuple):
    copies: list[Any]  # Of each distinct array; for a large one on the host, its digest.
    prepared: Any


_ENTRIES: dict[int, dict[Hashable, _Entry]] = {}
_is_comparing = ContextVar("portalazy.is_comparing", default=True)


def _on_host(array: Any) -> NDArray[Any]:
    if not is_tensor(array):
        return np.asarray(array)
    array = array.cpu()
    return (array.float() if "bfloat16" in str(array.dtype) else array).numpy()  # type: ignore[no-any-return]


def copy_on_host(tensor: Any) -> NDArray[Any]:
    """A NumPy copy of a torch tensor on any device, which stays valid outside torch.func."""
    _refuse_capture([tensor])
    with library_of(tensor).outside_transforms([tensor]) as (plain,):
        return _on_host(plain.detach().clone())


def _owner(array: Any) -> Any:
    """The object that owns the array's memory. A cache entry lives as long as that does."""
    if not isinstance(array, np.ndarray):
        return array if type(array) is Foreign else array.untyped_storage()
    return array.base if isinstance(array.base, np.ndarray) else array


def _view_key(array: Any) -> Hashable:
    """A key that is equal for two views of the same elements."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data, array.shape, array.strides, array.dtype
    if type(array) is Foreign:
        return id(array), array.shape, array.dtype
    return array.data_ptr(), array.shape, array.stride(), array.dtype, array.is_neg()


def _as_numpy(array: Any) -> NDArray[Any] | None:
    """A NumPy view of the array, or None unless it is on the host and NumPy has its dtype."""
    if not is_tensor(array):
        return array  # type: ignore[no-any-return]
    return np.from_dlpack(array.detach().resolve_neg()) if array.is_cpu and "bfloat" not in str(array.dtype) else None


def _digest(array: Any) -> bytes | None:
    """A hash of the values of a large array on the host. None for any other array."""
    view = _as_numpy(array) if array.nbytes >= _LEAST_HASHED_BYTES else None
    return None if view is None else digest(np.ascontiguousarray(view))  # A copy may have another layout.


def _equal_or_both_nan(array: Any, copy: Any) -> Any:
    return (array == copy) | ((array != array) & (copy != copy))


def _refuse_capture(arrays: Sequence[Any]) -> None:
    if any(library_of(array).is_capturing(array) for array in arrays):
        raise RuntimeError(
            "A pattern is prepared on the host, which cannot read CUDA tensors while a graph is captured. Make the "
            f"pattern's arrays, slice its lazy tensor and reduce it once before the capture. {_HOW_TO_CAPTURE}"
        )


def _is_same(array: Any, copy: Any) -> bool:
    """Whether the array still equals its cached copy or digest.

    On a GPU this waits for the device. During a capture it cannot, so the graph compares them at each replay.
    """
    library = library_of(array)
    if library.is_capturing(array):
        memory = library.admit(array)[2]
        memory.keep([copy])
        message = f"portalazy: the arrays of a pattern have changed since its graph was captured. {_HOW_TO_CAPTURE}"
        memory.require(_equal_or_both_nan(array, copy), message)
        return True
    if isinstance(copy, bytes):
        return _digest(array) == copy
    is_torch = library.name == "torch"
    if is_torch and array.nbytes > _MOST_BYTES_COMPARED_BY_TORCH and (view := _as_numpy(array)) is not None:
        array, copy, is_torch = view, copy.numpy(), False
    is_equal = array.equal(copy) if is_torch else np.array_equal(array, copy)
    return is_equal or bool(_equal_or_both_nan(array, copy).all())


def without_comparing(function: Callable[..., object], *arguments: Any) -> None:
    """Call a function for the errors that it may raise. Meanwhile, `prepared` does not look for edits."""
    token = _is_comparing.set(False)
    try:
        function(*arguments)
    finally:
        _is_comparing.reset(token)


def prepared(arrays: Sequence[Any], settings: Hashable, prepare: Callable[..., _T]) -> _T:
    """Return `prepare(*arrays)`, which gets NumPy copies and may keep them.

    The result is cached under `settings`, and is computed again only after an edit of the arrays.
    """
    if any(map(is_tensor, arrays)):
        with library_named("torch").outside_transforms(arrays) as plain:
            return _prepared(plain, settings, prepare)
    return _prepared(arrays, settings, prepare)


def _prepared(arrays: Sequence[Any], settings: Hashable, prepare: Callable[..., _T]) -> _T:
    owner = _owner(arrays[0])
    entries = _ENTRIES.get(id(owner))
    if entries is None:
        entries = _ENTRIES[id(owner)] = {}
        weakref.finalize(owner, _ENTRIES.pop, id(owner), None).atexit = False
    views = list(map(_view_key, arrays))
    key, distinct = (settings, *views), dict(zip(views, arrays, strict=True))
    if Foreign in map(type, arrays):
        distinct = {view: each.read() if type(each) is Foreign else each for view, each in distinct.items()}
    entry = entries.pop(key, None)  # It goes back in last, so that the oldest is the one that was used least recently.
    if entry is None or (_is_comparing.get() and not all(map(_is_same, distinct.values(), entry.copies))):
        _refuse_capture(arrays)
        copies = {view: each.detach().clone() if is_tensor(each) else each.copy() for view, each in distinct.items()}
        on_host = {view: _on_host(copy) for view, copy in copies.items()}
        entry = _Entry([_digest(copy) or copy for copy in copies.values()], prepare(*map(on_host.get, views)))
        for oldest in list(entries)[: 1 - _MOST_PER_ARRAY]:
            entries.pop(oldest, None)
    entries[key] = entry
    return entry.prepared  # type: ignore[no-any-return]
