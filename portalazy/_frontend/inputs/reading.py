"""Every array is read at the reduction, and never when a formula is built.

Most slots hold a view, which shows each edit by itself. This file is for the others:

- A value that needs a copy, such as a flattened weight with gaps, is `Deferred`, and each reduction makes the copy.
- A view of a tensor has an `_anchor`, which notices when `tensor.data = other` leaves the view on the old memory.
- A NumPy array of the other byte order is converted for each reduction.
- An array of uint64 is checked by each reduction, which reads it as int64.
- A `Foreign` array, such as a DataFrame, is converted for each reduction.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from portalazy._frontend.inputs.array_types import is_tensor
from portalazy._frontend.inputs.foreign import Foreign, accepted, kept
from portalazy._frontend.inputs.formula import Formula
from portalazy._frontend.inputs.library import Library, library_of
from portalazy._frontend.inputs.patterns import Condition
from portalazy._runtime.call import Number

Step = tuple[Callable[..., Any], tuple[Any, ...]]  # A function of an array, and its other arguments.
_UINT64 = np.dtype(np.uint64)


class Deferred(NamedTuple):
    """What a slot holds for a value that needs a copy: `source`, and the steps that each reduction applies to it."""

    source: Any
    steps: tuple[Step, ...]


def deferred(value: Any, function: Callable[..., Any], *arguments: Any) -> Deferred:
    """A slot's value with one more step, `function(value, *arguments)`, put off until a reduction since it may copy."""
    source, steps = value if type(value) is Deferred else (value, ())
    return Deferred(source, (*steps, (function, arguments)))


def viewed(library: Library, value: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Apply `function(value, *arguments)`, which returns a view, to a slot's value: now, unless that is deferred."""
    if type(value) is Deferred:
        return deferred(value, function, *arguments)
    return library.anchored(function(value, *arguments), value)


def following(library: Library, data: Any, requirement: str, build: Callable[[Any], Formula]) -> Formula:
    """`build(array)`, for anything that the library accepts as an array. For `requirement`, see `foreign.accepted`.

    The slots that view a foreign array are deferred: each reduction converts it, and builds their values again.
    """
    array = accepted(library, data, requirement)
    built, source = build(array), kept(data, array)
    if source is array:
        return built

    def followed(slot: int, value: Any) -> Any:
        inner = _array_in(value)
        viewed = inner.source if type(inner) is Deferred else inner
        if type(viewed) is not np.ndarray or not np.may_share_memory(viewed, array):
            return value
        again = deferred(source, _built_again, build, built.handle, slot)
        return again if inner is value else value.with_array(again)

    return built._replace(values=tuple(starmap(followed, enumerate(built.values))))


def _array_in(value: Any) -> Any:
    return value.array if hasattr(type(value), "with_array") else value


def _built_again(array: Any, build: Callable[[Any], Formula], handle: int, slot: int) -> Any:
    built = build(array)
    if built.handle != handle:  # A table's axes are read in the order of their strides, for example.
        raise ValueError("An array has changed its order in memory since this formula was built. Build it again.")
    return current_value(_array_in(built.values[slot]))


def reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    return array.reshape(shape)


def can_merge(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether neighbouring axes with these sizes and strides can be reshaped into one without a copy."""
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size != 1]
    return all(outer == size * stride for (_, outer), (size, stride) in pairwise(axes))


def current(formulas: Sequence[Formula]) -> Sequence[Formula]:
    """The formulas with every value brought up to date, in their conditions too.

    The slots keep their order, and those that shared a value still do.
    """
    for _, values, frame in formulas:
        if _may_be_stale(values) or (frame.mask and Condition in map(type, frame.mask)):
            return list(map(_Reader().formula, formulas))
    return formulas


def current_value(value: Any) -> Any:
    """One slot's value, brought up to date."""
    return _Reader().value(value)


def _may_be_stale(values: Sequence[Any]) -> bool:
    """Whether any value needs `_Reader`. Every reduction asks this, so it makes no Python call of its own."""
    for value in values:
        anchor = getattr(value, "_anchor", None)
        if anchor is not None:
            for tensor, address, _, _ in anchor:
                if tensor.data_ptr() != address:
                    return True
            if not value.dtype.is_signed and value.dtype.itemsize == 8:
                return True
        elif type(value) is np.ndarray:
            if not value.dtype.isnative or value.dtype == _UINT64:
                return True
        elif type(value) is not Number:
            return True
    return False


class _Reader:
    """Brings values up to date, each once, so that a value which several slots share stays shared."""

    def __init__(self) -> None:
        self._done: dict[int, Any] = {}

    def formula(self, whole: Formula) -> Formula:
        handle, values, frame = whole
        if Condition in map(type, frame.mask):
            frame = frame._replace(mask=tuple(map(self._term, frame.mask)))
        return Formula(handle, tuple(map(self.value, values)), frame)

    def _term(self, term: Any) -> Any:
        if not isinstance(term, Condition):
            return term
        if id(term) not in self._done:
            self._done[id(term)] = Condition(self.formula(term.holds))
        return self._done[id(term)]

    def value(self, value: Any) -> Any:
        if id(value) not in self._done:
            self._done[id(value)] = self._read(value)
        return self._done[id(value)]

    def _read(self, value: Any) -> Any:
        if type(value) is Deferred:
            array = self.value(value.source)
            for function, arguments in value.steps:
                array = function(array, *arguments)
            return array
        if type(value) is np.ndarray:
            return _of_numpy(value)
        if is_tensor(value):
            return _of_torch(value)
        if type(value) is Foreign:
            return value.read()
        if hasattr(value, "with_array"):  # Pair values, dense or sparse.
            array = self.value(value.array)
            return value if array is value.array else value.with_array(array)
        return value


def _of_numpy(array: Any) -> Any:
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    return library_of(array).as_signed(array) if array.dtype == _UINT64 else array


def _of_torch(tensor: Any) -> Any:
    if (anchor := getattr(tensor, "_anchor", None)) is not None:
        tensor = anchor.followed(tensor)
    if tensor.dtype.is_signed or tensor.dtype.itemsize < 8:
        return tensor
    return library_of(tensor).as_signed(tensor)
