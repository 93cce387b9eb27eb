"""Computes the parts of a formula that depend on one point once for each point, ahead of the loop over pairs.

Layers and lookups are always hoisted. Other work is hoisted only from calls that are large enough to gain.

The gradient of such a part runs over points, and not over the pairs that a mask keeps. A point without any kept pair,
such as padding, gets a gradient of 0, but 0 times NaN would still reach the weights. So those points are masked out of
the part too.
"""

import functools
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM, Node
from portalazy._compiler.ir.monoids import Sum, TopK
from portalazy._compiler.ir.ops import either
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.transforms.hoisting import Hoisted, Part, hoist
from portalazy._compiler.transforms.hoisting_by_cost import point_work
from portalazy._frontend.evaluation.worth_hoisting import worth_hoisting
from portalazy._frontend.inputs.formula import broadcast
from portalazy._frontend.inputs.library import Library
from portalazy._runtime.call import Call

Evaluate = Callable[[Call, Sequence[Any]], Sequence[Any]]
Values = tuple[Any, ...]
CountReads = Callable[[Library, Call, Sequence[Any], bool], Any]  # See `_count_reads`.


def compute_parts(call: Call, values: Values, evaluate: Evaluate) -> tuple[Call, Values]:
    """Compute the layers and lookups at every point with `evaluate`. Returns the call that remains, and its values."""
    found = hoist(call.program, len(values), call.is_masked)
    return (call, values) if found.program is call.program else _computed(found, call, values, evaluate)


def compute_by_cost(library: Library, call: Call, values: Values, evaluate: Evaluate) -> tuple[Call, Values]:
    """Compute any other work on one point that pays at this size. It takes the call that `compute_parts` returned."""
    if point_work(call.program) and (found := worth_hoisting(library, call, values)):
        return _without_unread(call, *_computed(found, call, values, evaluate))
    return call, values


def compute_differentiably(
    library: Library, call: Call, values: Values, is_tracked: bool | None = None, count_reads: CountReads | None = None
) -> tuple[Call, Values]:
    """Like `compute_parts` and `compute_by_cost`, but the parts' gradients leave out points that no kept pair reads.

    A selection skips the second step: its gradient must meet only the winners, since 0 times another column's NaN is
    NaN. `is_tracked`, if given, says whether to plan for a gradient, in place of asking each array. `count_reads`, if
    given, takes the place of `_count_reads`, for a caller that will compute only some of the call's pairs.
    """
    layers = hoist(call.program, len(values), call.is_masked)
    if layers.program is not call.program:
        call, values = _computed_where_read(library, layers, call, values, count_reads or _count_reads)
    may_gain = point_work(call.program) and not isinstance(call.program.folds[0].monoid, TopK)
    if may_gain and (found := worth_hoisting(library, call, values, is_tracked)):
        return _without_unread(call, *_computed_where_read(library, found, call, values, count_reads or _count_reads))
    return call, values


def _computed(found: Hoisted, call: Call, values: Values, evaluate: Evaluate) -> tuple[Call, Values]:
    values += _sliced(found.sections, values)
    values += tuple(result for part in found.parts for result in evaluate(*_at_points(call, part, values)))
    return call._replace(program=found.program), values


def _computed_where_read(
    library: Library, found: Hoisted, call: Call, values: Values, count_reads: CountReads
) -> tuple[Call, Values]:
    """Like `_computed`, but a part that needs a gradient is masked to the points that some kept pair reads."""
    remaining, sections, parts = found
    known = [*values, *_sliced(sections, values)]
    # Each part that may have points which no pair reads, with its results' slots and a Program that counts the pairs.
    counted: list[tuple[Part, range, Program]] = []
    for part in parts:
        at_points, inputs = _at_points(call, part, known)
        # The gradient for a part's parameters is a sum of those for its points, which may cancel.
        parameters = [inputs[leaf.attr.slot] for leaf in part.program.inputs if not leaf.axes]
        if part.axes != UNIFORM and library.is_tracked(parameters):
            call = call._replace(has_exact_gradient=True)
        slots = range(len(known), len(known) + len(part.program.folds))
        counter = _read_counter(remaining, slots, call.domain is not None)
        if counter and library.is_tracked(inputs):
            counted.append((part, slots, counter))
            # The mask may read a part too, and needs it at every point.
            if _read_by_conditions(remaining).isdisjoint(slots):
                known += [None] * len(slots)
                continue
        known += library.fold(at_points, inputs)

    results, counts = list(known), {}
    for part, slots, counter in counted:
        (at_points, inputs), is_column = _at_points(call, part, known), part.axes == COLUMN
        if (counter, is_column) not in counts:
            counts[counter, is_column] = count_reads(library, call._replace(program=counter), known, is_column)
        is_read = counts[counter, is_column].sum_to_size(*at_points.batch, at_points.rows, 1) > 0
        where_read = at_points._replace(program=_where_read(part.program, len(inputs)))
        for slot, masked in zip(slots, library.fold(where_read, (*inputs, is_read)), strict=True):
            results[slot] = masked if known[slot] is None else masked.where(is_read, known[slot].detach())
    return call._replace(program=remaining), tuple(results)


def _without_unread(original: Call, call: Call, values: Values) -> tuple[Call, Values]:
    """Drop the arrays that only the parts read. Each would get a gradient of zeros, as large as itself."""
    unread = set(original.program.array_slots).difference(call.program.array_slots)
    return call, tuple(None if slot in unread else value for slot, value in enumerate(values))


def _sliced(sections: Sequence[Node], values: Sequence[Any]) -> Values:
    """Views of the ranges of input vectors that hoisting has made inputs of their own."""
    return tuple(values[node.args[0].attr.slot][..., node.attr : node.attr + node.width] for node in sections)


def _at_points(call: Call, part: Part, values: Sequence[Any]) -> tuple[Call, Values]:
    """The call that evaluates a part of `call`'s formula at each of its points, and the values of that call."""
    inputs = tuple([values[slot] for slot in part.slots])
    batch = functools.reduce(broadcast, [(), *(tuple(inputs[slot].shape[:-2]) for slot in part.program.array_slots)])
    points = {ROW: call.rows, COLUMN: call.columns, UNIFORM: 1}[part.axes]
    checks_input = call.checks_input and not call.is_masked
    return Call(part.program, batch, points, 1, call.memory, call.device, checks_input), inputs


@cache
def _where_read(part: Program, slot: int) -> Program:
    """The Program of a part, masked by the boolean rows in `slot`."""
    return program(*part.sinks, conditions=(graph.array_input(slot, "bool", 1, ROW),))


@cache
def _read_by_conditions(whole: Program) -> frozenset[int]:
    return frozenset(leaf.attr.slot for leaf in graph.inputs(whole.conditions))


@cache
def _read_counter(whole: Program, slots: range, has_domain: bool) -> Program | None:
    """A Program that counts the pairs whose gradients reach some slots. None if all do, or if they have no gradient.

    Beside the mask, a sparse factor stops gradients where it stores nothing: the slots are then read through gates.
    """
    nodes = graph.walk(whole.values)
    leaves = [node for node in nodes if node.op == "input" and node.attr.slot in slots and node.dtype.is_float]
    readers = [node for node in nodes if not set(leaves).isdisjoint(node.args)]
    conditions = whole.conditions
    if readers and all(node.op == "gate" for node in readers) and set(leaves).isdisjoint(whole.values):
        conditions += (functools.reduce(either, dict.fromkeys(node.args[0] for node in readers)),)
    if not leaves or not (conditions or has_domain):
        return None
    return program(Fold(Sum(), (graph.constant(1, DType.FLOAT32),)), conditions=conditions)


def _count_reads(library: Library, call: Call, values: Sequence[Any], by_column: bool) -> Any:
    """Run a `_read_counter`, with one count for each row, or for each column if `by_column`."""
    if by_column:
        transposed = _transposed(call.program)
        domain = call.domain and call.domain.transposed
        call = call._replace(program=transposed, rows=call.columns, columns=call.rows, domain=domain)
    call = call._replace(checks_input=False)  # The call itself reports a bad index.
    return library.fold(call, values)[0]


@cache
def _transposed(whole: Program) -> Program:
    return whole.with_roots(graph.transposed(whole.roots))
