"""The terms of a mask, as lazy tensors hold them: patterns, which are sets of pairs, and conditions.

A pattern holds the user's arrays. Each reduction asks it for its prepared structures, and so sees every edit.
"""

from __future__ import annotations

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from portalazy._frontend.inputs import array_cache
from portalazy._frontend.inputs.array_types import as_array, dtype_of, integers, is_sparse, is_tensor
from portalazy._frontend.inputs.foreign import is_array_like
from portalazy._frontend.inputs.formula import NO_FRAME, Formula, Frame, joined, transposed
from portalazy._frontend.inputs.library import Library, library_of
from portalazy._memo import of_both, remembered
from portalazy._sparsity import keops_ranges, set_operations
from portalazy._sparsity.block_ranges import BlockRanges, of_booleans
from portalazy._sparsity.csr import Edges, edges
from portalazy._sparsity.radius import Near
from portalazy._sparsity.ragged import Integers, owners_of
from portalazy._sparsity.set_operations import Combination, Operand
from portalazy._sparsity.submatrices import Shuffled

# A set of pairs in a matrix of a known size, prepared for kernels.
Structure = BlockRanges | Edges | Near | Shuffled | Combination

_MOST_PRINTED = 4  # Parts of one stack, union or intersection.


class Pattern(ABC):
    """A set of pairs for `K.masked`, made by the functions of `portalazy.masks` and combined with `&`, `|` and `~`.

    The other operand may also be a sparse matrix, a tuple of ranges, or a boolean array (..., M, N) in which an axis of
    size 1 broadcasts, such as `is_key[:, None, :]` for padded keys.
    """

    _frame: Frame = NO_FRAME  # Its batch shape, and its sizes if it has any of its own.
    __array_ufunc__ = None
    __pandas_priority__ = 5000  # Above a DataFrame's, so that `frame & pattern` comes here.

    @abstractmethod
    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        """The structures whose intersection is this pattern, in a matrix of this size."""

    def _check(self, rows: int, columns: int) -> None:
        """Raise now, at the user's line, any error that a reduction would raise later. It does not look for edits."""
        array_cache.without_comparing(self._structures, rows, columns)

    def _operand(self, rows: int, columns: int, prefers_intervals: bool = False) -> Operand:
        """The pattern as a single structure, which `|`, `~` and a stack need."""
        parts: list[Operand] = []
        for structure in self._structures(rows, columns):
            assert not isinstance(structure, Shuffled), "only a submatrix has one, and no operator takes that"
            part = structure.intervals if isinstance(structure, Edges) else structure
            parts.append(set_operations.with_few_intervals(part) if prefers_intervals else part)
        return set_operations.combined("and", intersected(parts))

    def _intervals(self, rows: int, columns: int) -> BlockRanges:
        """The pattern as explicit block ranges, however much memory they take."""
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

    def _drawn_sizes(self) -> tuple[int, int]:
        """The rows and columns that a picture needs, along an axis that has no size of its own."""
        return 16, 16


def array_text(array: Any) -> str:
    """An array as a pattern's `repr` shows it. It reads no values, which may be many or on a GPU."""
    return f"<{dtype_of(array)} {tuple(array.shape)}>"


def operand_text(pattern: Pattern) -> str:
    """A pattern's `repr`, in brackets if it needs them beside an operator."""
    return f"({pattern!r})" if isinstance(pattern, _Compound) else repr(pattern)


def _first_few(parts: Sequence[Pattern], text: Callable[[Pattern], str]) -> list[str]:
    return [*map(text, parts[:_MOST_PRINTED]), *[f"<{len(parts) - _MOST_PRINTED} more>"] * (len(parts) > _MOST_PRINTED)]


def _largest_drawn(parts: Sequence[Pattern]) -> tuple[int, int]:
    rows, columns = zip(*(part._drawn_sizes() for part in dict.fromkeys(parts)), strict=True)
    return max(rows), max(columns)


def end_of(ranges: Any) -> int:
    """The number of points that an array of [start, end) ranges reaches."""
    return int(ranges.max()) if len(ranges) else 0


class Condition:
    """The other kind of term in a mask: a boolean formula, which keeps the pairs at which it is true."""

    def __init__(self, holds: Formula) -> None:
        self.holds = holds

    def _transposed(self) -> Condition:
        return Condition(transposed(self.holds))


def conditions_of(formulas: Sequence[Formula]) -> list[Condition]:
    return [term for formula in formulas for term in formula.frame.mask if isinstance(term, Condition)]


def all_values(formula: Formula) -> list[Any]:
    """The values in the slots of a formula, and then in those of each condition in its mask."""
    return [*formula.values, *(value for term in conditions_of([formula]) for value in term.holds.values)]


def with_values(formula: Formula, values: Iterator[Any]) -> Formula:
    """The formula with the next of `values` in the place of each of its `all_values`."""
    own = tuple(islice(values, len(formula.values)))
    mask = tuple(
        Condition(with_values(term.holds, values)) if isinstance(term, Condition) else term
        for term in formula.frame.mask
    )
    return Formula(formula.handle, own, formula.frame._replace(mask=mask))


def _merged(
    parts: Sequence[Operand], combine: Callable[[BlockRanges, BlockRanges], BlockRanges | None]
) -> list[Operand]:
    """Merge the block ranges among the parts into the first, wherever `combine` finds the result small enough."""
    blocks: list[BlockRanges] = []
    for part in dict.fromkeys(each for each in parts if isinstance(each, BlockRanges)):
        if blocks and (both := of_both(blocks[0], part, combine)):
            blocks[0] = both
        else:
            blocks.append(part)
    return [*blocks, *dict.fromkeys(each for each in parts if not isinstance(each, BlockRanges))]


def intersected(parts: Sequence[Any]) -> list[Any]:
    """Structures with the same intersection as the parts, with their block ranges merged where that is cheap."""
    return _merged(parts, set_operations.compact_intersection)


class _Transposed(Pattern):
    def __init__(self, original: Pattern) -> None:
        self._original = original
        self._frame = original._frame._replace(rows=original._frame.columns, columns=original._frame.rows)

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        return [structure.transposed for structure in self._original._structures(columns, rows)]

    def _transposed(self) -> Pattern:
        return self._original

    def __repr__(self) -> str:
        return f"transposed({self._original!r})"

    def _drawn_sizes(self) -> tuple[int, int]:
        return self._original._drawn_sizes()[::-1]


class _Complement(Pattern):
    def __init__(self, original: Pattern) -> None:
        self._original, self._frame = original, original._frame

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        return set_operations.operands_of("and", set_operations.complement(self._original._operand(rows, columns)))

    def __repr__(self) -> str:
        return f"~{operand_text(self._original)}"

    def _drawn_sizes(self) -> tuple[int, int]:
        return self._original._drawn_sizes()


class _Compound(Pattern):
    def __init__(self, *parts: Pattern) -> None:
        # Flat, so that a long chain of one operator does not nest.
        self._parts: list[Pattern] = [
            each for part in parts for each in (part._parts if isinstance(part, type(self)) else [part])
        ]
        self._frame = functools.reduce(joined, (part._frame for part in parts))

    def _drawn_sizes(self) -> tuple[int, int]:
        return _largest_drawn(self._parts)


class _Intersection(_Compound):
    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        return [structure for part in self._parts for structure in part._structures(rows, columns)]

    def __repr__(self) -> str:
        return " & ".join(_first_few(self._parts, operand_text))


class _Union(_Compound):
    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        wholes = (part._operand(rows, columns, prefers_intervals=True) for part in self._parts)
        parts = [each for whole in wholes for each in set_operations.operands_of("or", whole)]
        return set_operations.operands_of(
            "and", set_operations.combined("or", _merged(parts, set_operations.compact_union))
        )

    def __repr__(self) -> str:
        return " | ".join(_first_few(self._parts, operand_text))


class Stack(Pattern):
    """A pattern for each entry of a new first batch axis."""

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

    def __repr__(self) -> str:
        return f"stack([{', '.join(_first_few(self._parts, repr))}])"

    def _drawn_sizes(self) -> tuple[int, int]:
        return _largest_drawn(self._parts)


def _identity(whole: Operand) -> Any:
    """A key that is equal for combinations of the same structures, and keeps none of them alive."""
    return (whole.operation, *map(_identity, whole.parts)) if isinstance(whole, Combination) else weakref.ref(whole)


class _Ranges(Pattern):
    """PyKeOps's six arrays of block ranges."""

    def __init__(self, six: Sequence[Any]) -> None:
        self._arrays = [integers(array, name) for array, name in zip(six, keops_ranges.NAMES, strict=True)]

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        key = (_Ranges, rows, columns)
        return [array_cache.prepared(self._arrays, key, lambda *six: keops_ranges.of_six(six, rows, columns))]

    def __repr__(self) -> str:
        return f"<ranges of {len(self._arrays[0])} x {len(self._arrays[3])} clusters>"

    def _drawn_sizes(self) -> tuple[int, int]:
        return end_of(self._arrays[0]), end_of(self._arrays[3])


def is_dense_mask(data: Any) -> bool:
    """Whether this is a dense array of any library, or nested lists of booleans. Other lists are ranges."""
    if is_tensor(data):
        return not is_sparse(data)
    if not isinstance(data, list | tuple):
        return is_array_like(data)
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return isinstance(data, bool | np.bool_)


def check_dense_mask(mask: Any) -> None:
    if mask.ndim < 2:
        raise ValueError(
            f"A dense mask needs the shape (..., M, N), not {tuple(mask.shape)}. For columns, use mask[None]."
        )
    if dtype_of(mask) != "bool":
        raise TypeError(
            f"A dense mask must be boolean, not {dtype_of(mask)}: write `mask != 0`. "
            "For a list of edges, pass a sparse matrix, such as torch.sparse_coo_tensor(edge_index, ...)."
        )


class DensePattern(Pattern):
    """The pairs at which a boolean array (..., M, N) is true. An axis of size 1 broadcasts.

    `_keep` has size 1 along any axis that was expanded, since preparing a pattern copies its array.
    """

    def __init__(self, keep: Any, shape: Sequence[int]) -> None:
        strides = keep.stride() if is_tensor(keep) else keep.strides
        self._keep = keep[tuple([slice(None if stride else 1) for stride in strides])] if 0 in strides else keep
        *batch, rows, columns = shape
        self._frame = Frame(tuple(batch), None if rows == 1 else rows, None if columns == 1 else columns)

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        shape = tuple(self._keep.shape)
        if len(shape) < 2 or shape[-2] not in (1, rows) or shape[-1] not in (1, columns):
            raise ValueError(f"A mask now has the shape {shape}, and its formula {rows} rows and {columns} columns.")
        prepare = functools.partial(of_booleans, rows=rows, columns=columns)
        return [array_cache.prepared([self._keep], (DensePattern, rows, columns), prepare)]

    def __repr__(self) -> str:
        return array_text(self._keep)


def factors_of(pattern: Pattern) -> list[Pattern]:
    """The patterns that `&` has joined into this one, or else itself."""
    return pattern._parts if isinstance(pattern, _Intersection) else [pattern]


class SparsePattern(Pattern):
    """The pairs that a sparse matrix of torch or SciPy stores, whatever their values."""

    def __init__(self, matrix: Any) -> None:
        self.matrix, shape = matrix, tuple(matrix.shape)
        self.is_tensor = is_tensor(matrix)
        with library_of(matrix).unless_transformed(matrix):
            entry_axes = matrix.dense_dim() if self.is_tensor else 0
        if len(shape) - entry_axes != 2 or entry_axes > 1:
            raise ValueError(
                f"A sparse matrix needs the shape (M, N), or (M, N, D) with a dense last axis, not {shape}. "
                "One matrix serves every batch entry; for a mask in each, use portalazy.masks.stack."
            )
        self.width = shape[2] if entry_axes else 1
        self._frame = Frame((), *shape[:2])

    def _check(self, rows: int, columns: int) -> None:
        pass  # Its shape has been checked, and comparing its indices a second time would show in the time of a call.

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        library = library_of(self.matrix)
        with library.unless_transformed(self.matrix):
            return [self._prepared(library)[1]]

    def _prepared(self, library: Library) -> tuple[Any, Edges, Integers | None]:
        """The matrix in a layout that we read, its edges, and the number of each stored entry's edge."""
        (matrix, layout, arrays), sizes = library.sparse_indices(self.matrix), self._frame.sizes
        if tuple(matrix.shape[:2]) != sizes:
            raise ValueError(f"The sparse matrix was resized from {sizes} to {tuple(matrix.shape)}.")
        return matrix, *array_cache.prepared(arrays, (layout, *sizes), functools.partial(parse_indices, layout, *sizes))

    def __repr__(self) -> str:
        return f"<sparse {self._frame.sizes}>"


def parse_indices(
    layout: str, rows: int, columns: int, first: Integers, second: Integers
) -> tuple[Edges, Integers | None]:
    """The edges of a sparse matrix, and each stored entry's edge, from the arrays of `Library.sparse_indices`."""
    if layout == "coo":
        return edges(rows, columns, first, second)
    counts, lines = np.diff(second.astype(np.int64)), rows if layout == "csr" else columns
    if len(counts) != lines or second[0] != 0 or (counts < 0).any() or second[-1] > len(first):
        raise ValueError(
            f"The sparse matrix's compressed indices must be {lines + 1} numbers that rise from 0 to its "
            f"{len(first)} entries, not {np.array2string(second, threshold=8)}."
        )
    compressed, plain = owners_of(counts), first[: second[-1]]
    return edges(rows, columns, *((compressed, plain) if layout == "csr" else (plain, compressed)))


def as_pattern(data: Any) -> Pattern:
    """Return a pattern unchanged, and make one of a sparse matrix, a boolean array or a six-tuple of ranges."""
    if isinstance(data, Pattern):
        return data
    if is_sparse(data):
        return SparsePattern(data)
    if is_dense_mask(data):
        check_dense_mask(keep := as_array(data, "A dense mask"))
        return DensePattern(keep, keep.shape)
    if not isinstance(data, tuple | list):
        raise TypeError(
            "Expected a pattern of portalazy.masks, a boolean array, a sparse matrix or a tuple of ranges, not "
            f"{type(data).__name__}. `masked` also takes a lazy condition, in a call of its own."
        )
    if len(data) != len(keops_ranges.NAMES):
        raise ValueError(
            f"Ranges are the six arrays ({', '.join(keops_ranges.NAMES)}) that from_matrix makes, not {len(data)}. "
            "For a pattern in each batch entry, use portalazy.masks.stack; for a list of edges, a sparse matrix."
        )
    return _Ranges(data)
