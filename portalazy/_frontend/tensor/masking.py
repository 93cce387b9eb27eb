"""A lazy tensor's mask: the patterns and conditions that a pair must meet to take part in a reduction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from portalazy._compiler.ir.dtypes import DType
from portalazy._frontend.inputs import array_cache, formula, pair_arrays
from portalazy._frontend.inputs.arrays import dtype_of, is_sparse
from portalazy._frontend.inputs.clusters import swap_axes
from portalazy._frontend.inputs.formula import Formula, Frame
from portalazy._frontend.inputs.patterns import Pattern, Stack, Structure, as_pattern
from portalazy._frontend.symbolic import Symbolic
from portalazy._sparsity import keops_ranges


class Condition:
    def __init__(self, holds: Formula) -> None:
        self.holds = holds

    def _transposed(self) -> Condition:
        return Condition(formula.transposed(self.holds))


class _Assigned(Pattern):
    """A pattern that was set as `K.ranges`, with what to show there."""

    def __init__(self, pattern: Pattern, shown: Any) -> None:
        self.pattern, self.shown, self._frame = pattern, shown, pattern._frame

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        return self.pattern._structures(rows, columns)

    def _transposed(self) -> Pattern:
        turned = self.pattern._transposed()
        if isinstance(self.shown, Pattern) or is_sparse(self.shown):
            return _Assigned(turned, turned)
        shown = list(map(swap_axes, self.shown)) if _is_per_entry(self.shown) else swap_axes(self.shown)
        return _Assigned(turned, shown)


def _is_per_entry(value: Any) -> bool:
    """A list of six-tuples. The parts of a six-tuple are arrays, or lists of numbers and of pairs."""
    is_sequence = isinstance(value, list | tuple) and len(value) > 0
    return is_sequence and all(isinstance(six, list | tuple) and six and hasattr(six[0], "shape") for six in value)


def _pattern_of(value: Any) -> Pattern:
    return Stack(list(map(as_pattern, value))) if _is_per_entry(value) else as_pattern(value)


class Masking(Symbolic):
    def masked(self, mask: Any) -> Self:
        """The same formula, in which the pairs outside `mask` are absent from every reduction.

        `mask` is a pattern of `portalazy.masks`, a sparse (M, N) matrix, a tuple of ranges, a boolean (..., M, N)
        array or a lazy condition. It stays through later operations, and masks that meet intersect.
        """
        if (isinstance(mask, np.ndarray) or array_cache.is_tensor(mask)) and not is_sparse(mask):
            shape = tuple(mask.shape)
            if not isinstance(mask, self._library.array_type):
                raise TypeError(f"A dense mask must be a {self._library.name} array here, not {type(mask).__name__}.")
            if len(shape) < 2:
                raise ValueError(f"A dense mask needs the shape (..., M, N), not {shape}. For columns, use mask[None].")
            if dtype_of(mask) != "bool":
                raise TypeError(
                    f"A dense mask must be boolean, not {dtype_of(mask)}: write `mask != 0`. "
                    "For a list of edges, pass a sparse matrix, such as torch.sparse_coo_tensor(edge_index, ...)."
                )
            holds = pair_arrays.pair_variable(self._library, mask, vector=False)
        elif isinstance(mask, Symbolic):
            holds = self._operand(mask)
        else:
            return self._with(self._within(self._formula, _pattern_of(mask)))
        node = holds.node
        if node.op == "input" and node.attr.is_sparse:
            matrix = holds.values[node.attr.slot]
            term = matrix._transposed() if node.attr.is_flipped else matrix
        elif node.dtype != DType.BOOL:
            raise TypeError(f"A lazy mask must be a condition, such as `D_ij < r`, not {node.dtype.label}.")
        elif node.width != 1:
            raise ValueError(f"A mask has one value for each pair, not {node.width}. Use .min(-1) or .max(-1) first.")
        else:
            term = Condition(holds._replace(frame=holds.frame._replace(mask=())))
        return self._with(_narrowed(self._formula, holds.frame, term))

    def _within(self, whole: Formula, pattern: Pattern) -> Formula:
        narrowed = _narrowed(whole, pattern._frame, pattern)
        rows, columns = narrowed.frame[1:3]
        if rows is not None and columns is not None and not self._library.is_tracing():
            pattern._check(rows, columns)
        return narrowed

    @property
    def ranges(self) -> Any:
        """PyKeOps's six arrays of block sparsity, or None. A list of such tuples has one for each batch entry.

        Setting them replaces this tensor's ranges, and leaves what `masked` has added.
        """
        frame = self._formula.frame
        assigned = [term for term in frame.mask if isinstance(term, _Assigned)]
        if not assigned or all(term.shown is assigned[0].shown for term in assigned):
            return assigned[0].shown if assigned else None
        both = assigned[0].pattern
        for term in assigned[1:]:
            both &= term.pattern
        if both._frame.batch or frame.rows is None or frame.columns is None:
            return both
        memory = frame.memory or self._library.default_memory()
        return tuple(map(memory.adopt, keops_ranges.to_six(both._intervals(*frame.sizes))))

    @ranges.setter
    def ranges(self, value: Any) -> None:
        frame = self._formula.frame
        others = tuple(term for term in frame.mask if not isinstance(term, _Assigned))
        cleared = self._formula._replace(frame=frame._replace(mask=others))
        self._formula = cleared if value is None else self._within(cleared, _Assigned(_pattern_of(value), value))


def _narrowed(whole: Formula, frame: Frame, term: Pattern | Condition) -> Formula:
    own = whole.frame
    if any(None not in sizes and sizes[0] != sizes[1] for sizes in zip(own[1:3], frame[1:3], strict=True)):
        raise ValueError(
            f"A mask of shape {(*frame.batch, *frame.sizes)} does not fit a lazy tensor of shape "
            f"{(*own.batch, *own.sizes)}: it needs a row for each i and a column for each j."
        )
    return whole._replace(frame=formula.joined(own, frame._replace(mask=(*frame.mask, term))))
