"""Sets of pairs as users hold them. A reduction asks one for its structures, so it sees every edit of its arrays."""

from __future__ import annotations

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from portalazy._frontend.inputs import array_cache
from portalazy._frontend.inputs.arrays import integers, is_sparse
from portalazy._frontend.inputs.formula import NO_FRAME, Frame, joined
from portalazy._memo import of_both, remembered
from portalazy._sparsity import keops_ranges, set_operations
from portalazy._sparsity.block_ranges import BlockRanges
from portalazy._sparsity.csr import Edges
from portalazy._sparsity.kd_tree import Reordered
from portalazy._sparsity.radius import Near
from portalazy._sparsity.set_operations import Combination, Operand

Structure = BlockRanges | Edges | Near | Reordered | Combination


class Pattern(ABC):
    """A set of pairs for `K.masked`, made by the functions of `portalazy.masks` and combined with `&`, `|` and `~`.

    The other operand may also be a sparse matrix or a tuple of ranges.
    """

    _frame: Frame = NO_FRAME  # Its batch shape, and its sizes if it has any of its own.
    __array_ufunc__ = None

    @abstractmethod
    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        """What it is the intersection of, in a matrix of this size."""

    def _check(self, rows: int, columns: int) -> None:
        """Raise at the user's line what a reduction would raise later. Looking for edits is left to the reduction."""
        with array_cache.without_comparing():
            self._structures(rows, columns)

    def _operand(self, rows: int, columns: int, prefers_intervals: bool = False) -> Operand:
        """As one set, for `|`, `~` or a stack."""
        parts: list[Operand] = []
        for structure in self._structures(rows, columns):
            assert not isinstance(structure, Reordered), "only a submatrix has one, and no operator takes that"
            part = structure.intervals if isinstance(structure, Edges) else structure
            parts.append(set_operations.with_few_intervals(part) if prefers_intervals else part)
        return set_operations.combined("and", intersected(parts))

    def _intervals(self, rows: int, columns: int) -> BlockRanges:
        """Written out, however much memory that takes."""
        whole = self._operand(rows, columns)
        return whole if isinstance(whole, BlockRanges) else whole.intervals

    def _transposed(self) -> Pattern:
        return _Transposed(self)

    def __and__(self, other: Any) -> Pattern:
        return _Intersection(self, as_pattern(other))

    def __or__(self, other: Any) -> Pattern:
        return _Union(self, as_pattern(other))

    def __invert__(self) -> Pattern:
        return _Complement(self)

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> bool:
        raise TypeError("A pattern has no truth value. Combine patterns with &, | and ~.")

    def __repr__(self) -> str:
        batch, rows, columns = self._frame[:3]
        return f"Pattern(shape=({', '.join(map(str, (*batch, rows or 'M', columns or 'N')))}))"


def _merged(
    parts: Sequence[Operand], combine: Callable[[BlockRanges, BlockRanges], BlockRanges | None]
) -> list[Operand]:
    """The parts, with each set of intervals combined into the first for as long as the result stays small."""
    blocks: list[BlockRanges] = []
    for part in dict.fromkeys(each for each in parts if isinstance(each, BlockRanges)):
        if blocks and (both := of_both(blocks[0], part, combine)):
            blocks[0] = both
        else:
            blocks.append(part)
    return [*blocks, *dict.fromkeys(each for each in parts if not isinstance(each, BlockRanges))]


def intersected(parts: Sequence[Any]) -> list[Any]:
    """Structures with the same intersection, of which as few as possible are intervals."""
    return _merged(parts, set_operations.compact_intersection)


class _Transposed(Pattern):
    def __init__(self, original: Pattern) -> None:
        self._original = original
        self._frame = original._frame._replace(rows=original._frame.columns, columns=original._frame.rows)

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        return [structure.transposed for structure in self._original._structures(columns, rows)]

    def _transposed(self) -> Pattern:
        return self._original


class _Complement(Pattern):
    def __init__(self, original: Pattern) -> None:
        self._original, self._frame = original, original._frame

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        return set_operations.operands_of("and", set_operations.complement(self._original._operand(rows, columns)))


class _Compound(Pattern):
    def __init__(self, *parts: Pattern) -> None:
        # Flat, so that a long chain of one operator does not nest.
        self._parts: list[Pattern] = [
            each for part in parts for each in (part._parts if isinstance(part, type(self)) else [part])
        ]
        self._frame = functools.reduce(joined, (part._frame for part in parts))


class _Intersection(_Compound):
    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        return [structure for part in self._parts for structure in part._structures(rows, columns)]


class _Union(_Compound):
    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        wholes = (part._operand(rows, columns, prefers_intervals=True) for part in self._parts)
        parts = [each for whole in wholes for each in set_operations.operands_of("or", whole)]
        return set_operations.operands_of(
            "and", set_operations.combined("or", _merged(parts, set_operations.compact_union))
        )


class Stack(Pattern):
    def __init__(self, parts: Sequence[Pattern]) -> None:
        self._parts = parts
        inner = functools.reduce(joined, dict.fromkeys(part._frame for part in parts))
        self._frame = inner._replace(batch=(len(parts), *inner.batch))

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        distinct = {part: part._operand(rows, columns) for part in dict.fromkeys(self._parts)}
        parts = [distinct[part] for part in self._parts]
        # Kept with the first part, so that a stack made again of the same patterns is not prepared again.
        last: list[Any] = remembered(set_operations.leaves_of(parts[0])[0], Stack, lambda: [None])
        key = list(map(_identity, parts))
        known = last[0]
        if known is None or known[0] != key:
            known = last[0] = key, set_operations.stack(parts)
        return set_operations.operands_of("and", known[1])


def _identity(whole: Operand) -> Any:
    """Equal for combinations of the same structures, and holds none of them."""
    return (whole.operation, *map(_identity, whole.parts)) if isinstance(whole, Combination) else weakref.ref(whole)


class _Ranges(Pattern):
    def __init__(self, six: Sequence[Any]) -> None:
        self._arrays = [integers(array, name) for array, name in zip(six, keops_ranges.NAMES, strict=True)]

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        key = (_Ranges, rows, columns)
        return [array_cache.prepared(self._arrays, key, lambda *six: keops_ranges.of_six(six, rows, columns))]


def as_pattern(data: Any) -> Pattern:
    from portalazy._frontend.inputs.sparse_matrix import SparseMatrix  # It is a Pattern itself.

    if isinstance(data, Pattern):
        return data
    if is_sparse(data):
        return SparseMatrix(data)
    if not isinstance(data, tuple | list):
        raise TypeError(
            f"Expected a pattern of portalazy.masks, a sparse matrix or a tuple of ranges, not {type(data).__name__}. "
            "`masked` also takes a boolean array or a lazy condition, each in a call of its own."
        )
    if len(data) != len(keops_ranges.NAMES):
        raise ValueError(
            f"Ranges are the six arrays ({', '.join(keops_ranges.NAMES)}) that from_matrix makes, not {len(data)}. "
            "For a pattern in each batch entry, use portalazy.masks.stack; for a list of edges, a sparse matrix."
        )
    return _Ranges(data)
