"""Turns anything that users may give as a mask into a Pattern or a Condition, and adds it to a formula's mask."""

import functools
import operator
from typing import Any

from portalazy._compiler.ir.dtypes import DType
from portalazy._frontend.inputs import formula, pair_arrays
from portalazy._frontend.inputs.foreign import accepted
from portalazy._frontend.inputs.formula import Formula, Frame, new_tuple
from portalazy._frontend.inputs.library import MIXED_LIBRARIES, Library
from portalazy._frontend.inputs.patterns import (
    Condition,
    DensePattern,
    Pattern,
    Stack,
    as_pattern,
    check_dense_mask,
    factors_of,
    is_dense_mask,
)
from portalazy._frontend.symbolic import Symbolic


def masked(library: Library, whole: Formula, mask: Any) -> Formula:
    """The formula with one more term in its mask. `mask` is anything that `LazyTensor.masked` takes."""
    if isinstance(mask, Symbolic):
        if mask._library is not library:
            raise TypeError(MIXED_LIBRARIES)
        holds = mask._formula
    elif not isinstance(mask, Pattern) and is_dense_mask(mask):
        check_dense_mask(accepted(library, mask, "A dense mask must be a {} array here"))
        holds = pair_arrays.pair_variable(library, mask, vector=False)
    else:
        return _under_pattern(library, whole, pattern_of(mask))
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
    return _narrowed(whole, holds.frame, term)


def _under_pattern(library: Library, whole: Formula, pattern: Pattern) -> Formula:
    """`within`, except that the array in `pattern & array` becomes a condition if the kernel can read it in place.

    Testing an entry is quicker than searching the intervals of a scattered mask, and needs no work on the host.
    """
    factors, memory = factors_of(pattern), whole.frame.memory
    arrays = [
        factor
        for factor in factors
        if isinstance(factor, DensePattern)
        and isinstance(factor._keep, library.array_type)
        and library.admit(factor._keep)[2] is memory
    ]
    if not arrays:
        return within(library, whole, pattern)
    whole = _narrowed(whole, pattern._frame)
    for factor in arrays:
        whole = masked(library, whole, factor._keep)
    others = [factor for factor in factors if factor not in arrays]
    return within(library, whole, functools.reduce(operator.and_, others)) if others else whole


def within(library: Library, whole: Formula, pattern: Pattern) -> Formula:
    """The formula with `pattern` in its mask. The pattern is checked now, if the formula's sizes are known."""
    narrowed = _narrowed(whole, pattern._frame, pattern)
    rows, columns = narrowed.frame[1:3]
    if rows is not None and columns is not None and not library.is_tracing():
        pattern._check(rows, columns)
    return narrowed


def is_per_entry(value: Any) -> bool:
    """Whether the value is a list of six-tuples of ranges, one for each batch entry.

    The parts of a single six-tuple are arrays, or lists of numbers and of pairs.
    """
    is_sequence = isinstance(value, list | tuple) and len(value) > 0
    return is_sequence and all(isinstance(six, list | tuple) and six and hasattr(six[0], "shape") for six in value)


def pattern_of(value: Any) -> Pattern:
    """Like `as_pattern`, but it also takes a six-tuple of ranges for each batch entry."""
    return Stack(list(map(as_pattern, value))) if is_per_entry(value) else as_pattern(value)


def _narrowed(whole: Formula, frame: Frame, *terms: Pattern | Condition) -> Formula:
    """The formula with `terms` added to its mask. `frame` has their shape, which must fit the formula's."""
    own, (batch, rows, columns, memory, mask) = whole.frame, frame
    rows_differ = rows is not None and own.rows is not None and rows != own.rows
    if rows_differ or (columns is not None and own.columns is not None and columns != own.columns):
        raise ValueError(
            f"A mask of shape {(*frame.batch, *frame.sizes)} does not fit a lazy tensor of shape "
            f"{(*own.batch, *own.sizes)}: it needs a row for each i and a column for each j."
        )
    joint = formula.joined(own, new_tuple(Frame, (batch, rows, columns, memory, (*mask, *terms))))
    return new_tuple(Formula, (whole.handle, whole.values, joint))
