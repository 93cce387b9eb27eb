"""Submatrices of a lazy matrix. Its arrays, its `Vij` values and its mask are each sliced."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, Node
from portalazy._frontend.inputs import array_cache, reading
from portalazy._frontend.inputs.array_types import dtype_of, is_tensor
from portalazy._frontend.inputs.foreign import is_array_like, to_numpy
from portalazy._frontend.inputs.formula import Formula, Frame
from portalazy._frontend.inputs.library import Library, library_of
from portalazy._frontend.inputs.pair_arrays import PairArray
from portalazy._frontend.inputs.patterns import Condition, Pattern, Structure, operand_text
from portalazy._frontend.inputs.sparse_matrix import SparseMatrix
from portalazy._memo import of_both
from portalazy._runtime.call import Memory
from portalazy._sparsity import submatrices
from portalazy._sparsity.block_ranges import BlockRanges
from portalazy._sparsity.csr import Edges
from portalazy._sparsity.radius import Near
from portalazy._sparsity.ragged import Integers
from portalazy._sparsity.set_operations import Combination


class Chosen(NamedTuple):
    """The points that a key chooses along an axis of `size`."""

    size: int
    # A slice has a positive step, and so gives views. A tensor is on a GPU, and may hold negative or bad indices.
    key: Any

    def on_host(self) -> Chosen:
        """The same choice, with a key that is a slice or a NumPy array of valid indices."""
        return _from_host(self.key, self.size, "points") if is_tensor(self.key) else self

    @property
    def numbers(self) -> Integers:
        return np.arange(*self.key.indices(self.size)) if isinstance(self.key, slice) else self.key

    @property
    def length(self) -> int:
        return len(range(self.size)[self.key] if isinstance(self.key, slice) else self.key)

    @property
    def is_all(self) -> bool:
        return isinstance(self.key, slice) and self.length == self.size

    @property
    def text(self) -> str:
        """The key, as a `repr` shows it."""
        if not isinstance(self.key, slice):
            return f"<{self.length} indices>"
        start, stop, step = self.key.indices(self.size)
        return ":" if self.is_all else f"{start}:{stop}" + f":{step}" * (step > 1)

    def of(self, value: Any, axis: int, library: Library, memory: Memory) -> Any:
        """These points of a slot's value."""
        if isinstance(self.key, slice):
            return reading.viewed(library, value, _along, self.key, axis)
        is_there = is_tensor(self.key) and str(self.key.device) == str(memory)
        indices = self.key if is_there else memory.adopt(self.on_host().key)
        return reading.deferred(value, _picked, indices, axis, type(library))


def _along(array: Any, key: Any, axis: int) -> Any:
    return array[(..., key, *[slice(None)] * (-1 - axis))]


def _picked(array: Any, indices: Any, axis: int, kind: type[Library]) -> Any:
    """Index one axis of an array. An expanded axis stays expanded, unless a gradient needs its full size."""
    library = kind()
    memory = library.admit(array)[2]
    memory.keep([indices])
    strides = memory.strides(array)[:-1]
    if 0 not in strides or 0 in array.shape or library.is_tracked([array]):
        return _along(array, indices, axis)
    shape = list(array.shape)
    shape[axis] = len(indices)
    once = array[tuple(slice(None if stride else 1) for stride in strides)]
    return library.xp.broadcast_to(_along(once, indices, axis) if strides[axis + 1] else once, shape)


def chosen(key: Any, size: int, name: str) -> Chosen:
    """Check the user's key for an axis of `size`. `name` is "rows" or "columns", for errors."""
    if isinstance(key, slice):
        points = range(size)[key]
        return Chosen(size, slice(*key.indices(size)) if points.step > 0 else np.array(points, np.int64))
    if not is_array_like(key) or isinstance(key, tuple | np.generic):
        raise IndexError(
            f"The {name} of a lazy tensor are chosen by a slice or an array of indices, not by {type(key).__name__}. "
            "For a single one, write k : k + 1."
        )
    is_integer_tensor = is_tensor(key) and key.ndim == 1 and dtype_of(key).startswith("int")
    if is_integer_tensor and (indices := library_of(key).indices_on_gpu(key)) is not None:
        return Chosen(size, indices)  # Checking them here would wait for the GPU. torch's indexing checks them there.
    return _from_host(key, size, name)


def _from_host(key: Any, size: int, name: str) -> Chosen:
    numbers = array_cache.copy_on_host(key) if is_tensor(key) else to_numpy(key, "Indices must be an array")
    if numbers.dtype == bool and numbers.shape == (size,):
        return Chosen(size, np.flatnonzero(numbers))
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise IndexError(
            f"The {name} are chosen by a vector of integers, or of {size} booleans, "
            f"not by {numbers.dtype} of shape {numbers.shape}."
        )
    if (outside := (numbers < -size) | (numbers >= size)).any():
        raise IndexError(f"Index {numbers[outside][0]} is out of range for {size} {name}.")
    return Chosen(size, numbers.astype(np.int64) % max(1, size))


def submatrix(library: Library, whole: Formula, rows: Chosen, columns: Chosen) -> Formula:
    if rows.is_all and columns.is_all:
        return whole
    return _Slicer(library, whole.frame.memory or library.default_memory(), rows, columns).formula(whole)


class _Slicer:
    """Slices a formula and the conditions in its mask."""

    def __init__(self, library: Library, memory: Memory, rows: Chosen, columns: Chosen) -> None:
        self._library_and_memory, self._axes = (library, memory), {ROW: rows, COLUMN: columns}
        self._sliced_axes = sum(axis for axis, points in self._axes.items() if not points.is_all)
        self._done: dict[tuple[int, int, bool], Any] = {}  # So that a formula and its conditions still share slots.

    def formula(self, whole: Formula) -> Formula:
        node, uses = _with_a_slot_per_use(whole.node, self._sliced_axes)
        values = tuple(self._value(whole.values[slot], axes, is_flipped) for slot, axes, is_flipped in uses)
        rows, columns = self._axes.values()
        # An axis that nothing depends on stays open to broadcasting, unless a pattern has now been cut to its size.
        is_fixed = any(isinstance(term, Pattern) for term in whole.frame.mask)
        height = whole.frame.rows if rows.is_all and not is_fixed else rows.length
        width = whole.frame.columns if columns.is_all and not is_fixed else columns.length
        mask = tuple(
            Condition(self.formula(term.holds)) if isinstance(term, Condition) else _sliced(term, rows, columns)
            for term in whole.frame.mask
        )
        return Formula(node.handle, values, whole.frame._replace(rows=height, columns=width, mask=mask))

    def _value(self, value: Any, axes: int, is_flipped: bool) -> Any:
        key = id(value), axes, is_flipped
        if axes and key not in self._done:
            first, second = (self._axes[axis] for axis in ((COLUMN, ROW) if is_flipped else (ROW, COLUMN)))
            if axes != PAIR:
                self._done[key] = self._axes[axes].of(value, -2, *self._library_and_memory)
            elif isinstance(value, PairArray):
                self._done[key] = PairArray(
                    second.of(first.of(value.array, -3, *self._library_and_memory), -2, *self._library_and_memory)
                )
            else:
                self._done[key] = _SparseSubmatrix(value, first, second)
        return self._done.get(key, value)


@cache
def _with_a_slot_per_use(root: Node, sliced_axes: int) -> tuple[Node, list[tuple[int, int, bool]]]:
    """Give each use of a slot its own, since one array may be read both as rows and as columns.

    It returns the new graph, and for each new slot: the old slot, the axes to slice, and whether it is read transposed.
    """
    slots: dict[tuple[int, int, bool], int] = {}

    def moved(leaf: Node) -> Node:
        use = leaf.attr.slot, leaf.axes if leaf.axes & sliced_axes else 0, leaf.attr.is_flipped
        return graph.moved_input(leaf, slots.setdefault(use, len(slots)), leaf.axes)

    return graph.replace_inputs([root], moved)[0], list(slots)


def _sliced(pattern: Pattern, rows: Chosen, columns: Chosen) -> Pattern:
    if not isinstance(pattern, _Subpattern):
        return _Subpattern(pattern, rows, columns)
    axes = (pattern.rows, rows), (pattern.columns, columns)
    return _Subpattern(pattern.whole, *(Chosen(old.size, old.numbers[new.on_host().key]) for old, new in axes))


class _Subpattern(Pattern):
    """Some rows and columns of a pattern. Only a mask holds one, so it is never an operand of `|`."""

    def __init__(self, whole: Pattern, rows: Chosen, columns: Chosen) -> None:
        self.whole, self.rows, self.columns = whole, rows.on_host(), columns.on_host()
        self._frame = Frame(whole._frame.batch, rows.length, columns.length)

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        structures = self.whole._structures(self.rows.size, self.columns.size)
        return list(map(self._sliced, structures))

    def _sliced(self, structure: Structure) -> Structure:
        if isinstance(structure, Combination):
            return Combination(structure.operation, tuple(map(self._sliced, structure.parts)))
        return of_both(structure, self, _part_of)[0]  # type: ignore[no-any-return]

    def _transposed(self) -> Pattern:
        return _Subpattern(self.whole._transposed(), self.columns, self.rows)

    def __repr__(self) -> str:
        return f"{operand_text(self.whole)}[{self.rows.text}, {self.columns.text}]"


def _part_of(structure: Structure, part: _Subpattern) -> tuple[Any, Integers | None]:
    """The submatrix of a structure, and for edges also the position that each kept one had in the whole."""
    rows, columns = part.rows.numbers, part.columns.numbers
    if isinstance(structure, Edges):
        return submatrices.of_edges(structure, rows, columns)
    if isinstance(structure, Near):
        return replace(structure, x=structure.x.take(rows, -2), y=structure.y.take(columns, -2)), None
    assert isinstance(structure, BlockRanges)
    return submatrices.of_intervals(structure, rows, columns), None


class _SparseSubmatrix(SparseMatrix):
    """Some rows and columns of a sparse matrix, with their values."""

    def __init__(self, whole: SparseMatrix, rows: Chosen, columns: Chosen) -> None:
        self._whole, self._part = whole, _Subpattern(whole, rows, columns)
        self._frame, self.width = self._part._frame, whole.width

    @property
    def identity(self) -> tuple[int, ...]:
        return (id(self._part),)

    @property
    def array(self) -> Any:
        return self._whole.array

    def with_array(self, array: Any) -> SparseMatrix:
        other = copy.copy(self)
        other._whole = self._whole.with_array(array)
        other._part = copy.copy(self._part)
        return other

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        return self._part._structures(rows, columns)

    def entries(self, memory: Memory) -> tuple[Edges, Any]:
        whole, values = self._whole.entries(memory)
        part, positions = of_both(whole, self._part, _part_of)
        return part, values[memory.adopt(positions)] if len(positions) else values[:1]
