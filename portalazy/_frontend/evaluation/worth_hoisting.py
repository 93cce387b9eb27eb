"""Weighs what hoisting some work on one point would save a call, against a further call and its memory."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM
from portalazy._compiler.ir.monoids import TopK
from portalazy._compiler.transforms.hoisting import Hoisted
from portalazy._compiler.transforms.hoisting_by_cost import Candidate, Usage, candidates, hoist_chosen, point_cost
from portalazy._compiler.transforms.separation import separated
from portalazy._frontend.inputs.library import Library
from portalazy._runtime import tolerance
from portalazy._runtime.call import Call
from portalazy._runtime.devices.location import HOST
from portalazy._runtime.strategies import far_field
from portalazy._sparsity.csr import Edges

# The operations that a CPU and a GPU do while Python makes one more call, with a margin for compiling its kernel.
_HOST_CALL_WORK, _GPU_CALL_WORK = 3e7, 3e9
_COUNTING_WORK = 8  # For each pair, in the pass that finds the points which a mask leaves without one.
# A part may store `_MOST_GROWTH` times the bytes of the call's arrays, clamped between these two sizes.
_FREE_BYTES, _MOST_BYTES = 2**24, 2**31
_MOST_GROWTH = 4


class _Sizes(NamedTuple):
    """A call's sizes as plain ints, also while torch.compile traces symbolic ones."""

    pairs: float
    points: dict[int, int]  # By axes.
    batches: dict[int, list[int]]  # Each array's batch shape, by slot.
    room: int  # The most bytes that one part may store.


def worth_hoisting(
    library: Library, call: Call, values: Sequence[Any], is_tracked: bool | None = None
) -> Hoisted | None:
    """The call's Program without the work that pays to hoist at this size, or None if there is none.

    `is_tracked`, if given, says for all of the arrays whether they will need gradients.
    """
    whole, domain = call.program, call.domain
    pairs: float = library.example_size(math.prod(call.batch, start=1 if domain else call.rows * call.columns))
    pairs *= domain.pairs if domain else 1
    call_work = _HOST_CALL_WORK if call.memory.location == HOST else _GPU_CALL_WORK
    if 2 * pairs * point_cost(whole) < call_work:
        return None

    sizes = _sizes_of(library, call, values, pairs)
    tracked = whole.array_slots if is_tracked else ()
    if is_tracked is None:
        tracked = tuple(slot for slot in whole.array_slots if library.is_tracked([values[slot]]))
    # Integers have no gradient, and in a selection only the winners have one.
    has_pair_gradients = whole.results[0].dtype.is_float and not isinstance(whole.folds[0].monoid, TopK)
    usage = Usage(
        frozenset(tracked if has_pair_gradients else ()),
        frozenset(slot for slot, batch in sizes.batches.items() if math.prod(batch) > 1),
        not isinstance(domain, Edges),
    )
    found = candidates(whole, usage, False)
    if not all(_fits(candidate, sizes) for candidate in found):
        # A norm may still fit where the normalised vectors do not.
        crowded = {candidate.part.axes for candidate in found if not _fits(candidate, sizes)}
        short = [each for each in candidates(whole, usage, True) if each.part.axes in crowded and _fits(each, sizes)]
        found = (*(candidate for candidate in found if candidate.part.axes not in crowded), *short)
    chosen = tuple(candidate for candidate in found if _pays(candidate, sizes, call.is_masked, call_work))
    if chosen and _may_take_far_field(call, len(values), pairs):
        # A far field can check the gradient for a parameter only if the parameter stays in the formula.
        learned = {leaf.attr.slot for leaf in whole.inputs if not leaf.axes} & usage.tracked
        chosen = tuple(candidate for candidate in chosen if learned.isdisjoint(candidate.part.slots))
    return hoist_chosen(whole, len(values), chosen) if chosen else None


def _may_take_far_field(call: Call, slots: int, pairs: float) -> bool:
    is_large = pairs * call.program.pair_cost >= far_field.LEAST_WORK
    return is_large and bool(tolerance.current()) and not isinstance(separated(call.program, slots), str)


def _sizes_of(library: Library, call: Call, values: Sequence[Any], pairs: float) -> _Sizes:
    def ints(sizes: Iterable[Any]) -> list[int]:
        return [library.example_size(size) for size in sizes]

    rows, columns, entries = ints((call.rows, call.columns, math.prod(call.batch)))
    held, batches = entries * rows * call.program.row_bytes, {}
    for slot, leaf in {leaf.attr.slot: leaf for leaf in call.program.inputs}.items():
        if slot in call.program.array_slots:
            shape, strides = ints(values[slot].shape), ints(call.memory.strides(values[slot]))
            batches[slot] = shape[:-2]
            # An expanded axis takes no memory.
            held += leaf.dtype.size * math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)
    room = max(_FREE_BYTES, min(_MOST_BYTES, _MOST_GROWTH * held))
    return _Sizes(pairs, {ROW: rows, COLUMN: columns, UNIFORM: 1}, batches, room)


def _points_of(candidate: Candidate, sizes: _Sizes) -> int:
    """The points of a part, in all of its batch entries."""
    batches = (reversed(sizes.batches.get(slot, ())) for slot in candidate.part.slots)
    return math.prod(map(max, itertools.zip_longest(*batches, fillvalue=1)), start=sizes.points[candidate.part.axes])


def _fits(candidate: Candidate, sizes: _Sizes) -> bool:
    return _points_of(candidate, sizes) * candidate.part.program.row_bytes <= sizes.room


def _pays(candidate: Candidate, sizes: _Sizes, is_masked: bool, call_work: float) -> bool:
    """Whether the part saves more operations over all pairs than its own calls cost."""
    own = call_work + _points_of(candidate, sizes) * candidate.part.program.row_cost
    if candidate.is_tracked:
        # The gradient computes the part again, and goes back through it.
        own = 3 * own + (call_work + _COUNTING_WORK * sizes.pairs if is_masked else 0)
    return sizes.pairs * candidate.saving > own
