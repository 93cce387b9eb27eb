"""Intersections, unions, complements and stacks of patterns. They become intervals only if that takes little memory."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from portalazy._sparsity.block_ranges import BlockRanges, full, stacked
from portalazy._sparsity.csr import Edges, edges
from portalazy._sparsity.radius import Near
from portalazy._sparsity.transposing import Transposable

# A result is stored as intervals if it has up to the first number of them. It may have up to the second, if that is
# no more than one for every `_LEAST_SPARSITY` pairs.
_ALWAYS_WRITTEN = 2**19
_MOST_WRITTEN = 2**24
_LEAST_SPARSITY = 256


@dataclass(frozen=True, eq=False)
class Combination(Transposable):
    """A set that the kernel tests pair by pair, because its intervals would take too much memory."""

    operation: Literal["and", "or", "not"]
    parts: tuple[Any, ...]

    def _transpose(self) -> Combination:
        return Combination(self.operation, tuple(part.transposed for part in self.parts))

    @cached_property
    def intervals(self) -> BlockRanges:
        first, *others = (part if isinstance(part, BlockRanges) else part.intervals for part in self.parts)
        if self.operation == "not":
            return first.complement
        return functools.reduce(operator.and_ if self.operation == "and" else operator.or_, others, first)


Operand = BlockRanges | Near | Combination


def combined(operation: Literal["and", "or"], parts: Sequence[Operand]) -> Operand:
    return parts[0] if len(parts) == 1 else Combination(operation, tuple(parts))


def operands_of(operation: Literal["and", "or"], whole: Operand) -> tuple[Operand, ...]:
    """The inverse of `combined`."""
    return whole.parts if isinstance(whole, Combination) and whole.operation == operation else (whole,)


def complement(whole: Operand) -> Operand:
    if isinstance(whole, BlockRanges):
        return whole.complement
    if isinstance(whole, Combination) and whole.operation == "not":
        return whole.parts[0]  # type: ignore[no-any-return]
    return Combination("not", (whole,))


def leaves_of(whole: Any) -> list[Any]:
    """The patterns that a combination is made of, at any depth."""
    return [leaf for part in whole.parts for leaf in leaves_of(part)] if isinstance(whole, Combination) else [whole]


def compact_intersection(left: BlockRanges, right: BlockRanges) -> BlockRanges | None:
    return _if_compact(operator.and_, left, right)


def compact_union(left: BlockRanges, right: BlockRanges) -> BlockRanges | None:
    return _if_compact(operator.or_, left, right)


def _if_compact(combine: Any, left: BlockRanges, right: BlockRanges) -> BlockRanges | None:
    """`combine(left, right)`, or None if it or its transpose would have too many intervals.

    That happens when a tall block with many intervals is cut into single rows, each of which repeats them.
    """
    sparse = min(_MOST_WRITTEN, left.rows * left.columns // _LEAST_SPARSITY)
    most = max(_ALWAYS_WRITTEN, sparse, 8 * (len(left.lows) * right.entries + len(right.lows) * left.entries))
    if left.size_beside(right) > most:
        return None
    result: BlockRanges = combine(left, right)
    return result if len(result.cuts) * result.columns <= most or result.transposed_size() <= most else None


def stack(parts: Sequence[Operand]) -> Operand:
    """Stack sets of one size along a new first batch axis. Sets of the same structure share one test in the kernel."""
    leaves = [leaf for part in dict.fromkeys(parts) for leaf in leaves_of(part)]
    batch = np.broadcast_shapes(*{leaf.batch for leaf in leaves})
    if len(set(map(_structure, parts))) > 1:  # A union of the structures would skip no pair.
        parts = [with_few_intervals(part) for part in parts]
    by_structure: dict[Hashable, dict[int, Operand]] = defaultdict(dict)
    for entry, part in enumerate(parts):
        by_structure[_structure(part)][entry] = part
    if len(by_structure) == 1:
        return _stack_alike(parts, batch)

    everything, terms = full(batch, leaves[0].rows, leaves[0].columns), []
    for members in by_structure.values():
        filler, entries = next(iter(members.values())), range(len(parts))
        is_member = stacked([everything if entry in members else everything.complement for entry in entries])
        terms.append(combined("and", [is_member, _stack_alike([members.get(k, filler) for k in entries], batch)]))
    return combined("or", terms)


def with_few_intervals(part: Operand) -> Operand:
    """Convert a `Near` to intervals if it has few, so that combinations with it can still skip pairs."""
    return (part.few_intervals or part) if isinstance(part, Near) else part


def _structure(whole: Operand) -> Hashable:
    """A key that is equal for sets which the kernel tests with the same formula."""
    if isinstance(whole, Combination):
        return whole.operation, *map(_structure, whole.parts)
    return (whole.x.shape[-1], whole.x.dtype, whole.are_labels) if isinstance(whole, Near) else None


def _stack_alike(parts: Sequence[Any], batch: tuple[int, ...]) -> Operand:
    if isinstance(parts[0], BlockRanges):
        return stacked([part.expanded(batch) for part in parts])
    if isinstance(parts[0], Combination):
        by_position = zip(*(part.parts for part in parts), strict=True)
        return Combination(parts[0].operation, tuple(_stack_alike(each, batch) for each in by_position))

    def joined(arrays: Sequence[Any], axes: int) -> Any:
        shape = np.broadcast_shapes((1,) * (len(batch) + axes), *{np.shape(array) for array in arrays})
        return np.stack([np.broadcast_to(array, shape) for array in arrays])

    x, y, radii = zip(*((part.x, part.y, part.radius) for part in parts), strict=True)
    return Near(joined(x, 2), joined(y, 2), joined(radii, 0), parts[0].are_labels)


def graph_union(left: Edges, right: Edges) -> Edges:
    sources, targets = np.concatenate((left.sources, right.sources)), np.concatenate((left.targets, right.targets))
    return edges(left.rows, left.columns, sources, targets)[0]
