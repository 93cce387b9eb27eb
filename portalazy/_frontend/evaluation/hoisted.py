"""Computes the parts of a formula that depend on one point once for each point, ahead of the loop over pairs.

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
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.ops import apply, either
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.transforms.hoisting import hoist
from portalazy._frontend.evaluation import reordering
from portalazy._frontend.inputs.formula import broadcast
from portalazy._frontend.inputs.library import Library
from portalazy._runtime.call import Call
from portalazy._sparsity.kd_tree import Reordered

Evaluate = Callable[[Call, Sequence[Any]], Sequence[Any]]


def compute_parts(call: Call, values: tuple[Any, ...], evaluate: Evaluate) -> tuple[Call, tuple[Any, ...]]:
    """Compute the hoisted parts at every point with `evaluate`, and return the call that remains and its values."""
    remaining, sections, parts = hoist(call.program, len(values), call.is_masked)
    if remaining is call.program:
        return call, values
    values += _sliced(sections, values)
    values += tuple(evaluate(_at_points(call, node, values), values)[0] for node in parts)
    return call._replace(program=remaining), values


def compute_differentiably(
    library: Library, call: Call, values: tuple[Any, ...], order: Reordered | None = None
) -> tuple[Call, tuple[Any, ...]]:
    """Like `compute_parts`, but the parts' gradients leave out the points that no kept pair reads."""
    remaining, sections, parts = hoist(call.program, len(values), call.is_masked)
    if remaining is call.program:
        return call, values
    values += _sliced(sections, values)
    calls = {slot: _at_points(call, node, values) for slot, node in enumerate(parts, len(values))}
    # For each part that may have such points: a Program that counts the pairs that read each.
    counting = {
        slot: counter
        for slot, part in calls.items()
        if (counter := _read_counter(remaining, slot, call.domain is not None))
        and library.is_tracked([values[own] for own in part.program.array_slots])
    }
    # The mask may read a part too, and needs it at every point.
    everywhere = (calls.keys() - counting.keys()) | _read_by_conditions(remaining)
    found = {slot: library.fold(part, values)[0] if slot in everywhere else None for slot, part in calls.items()}
    known, counts = (*values, *found.values()), {}
    for slot, counter in counting.items():
        part, is_column = calls[slot], parts[slot - len(values)].axes == COLUMN
        if (counter, is_column) not in counts:
            counts[counter, is_column] = _count_reads(library, call._replace(program=counter), known, order, is_column)
        is_read = counts[counter, is_column].sum_to_size(*part.batch, part.rows, 1) > 0
        masked = library.fold(part._replace(program=_where_read(part.program, len(values))), (*values, is_read))[0]
        whole = known[slot]
        found[slot] = masked if whole is None else masked.where(is_read, whole.detach())
    return call._replace(program=remaining), (*values, *found.values())


def _sliced(sections: Sequence[Node], values: Sequence[Any]) -> tuple[Any, ...]:
    """Views of the ranges of input vectors that hoisting has made inputs of their own."""
    return tuple(values[node.args[0].attr.slot][..., node.attr : node.attr + node.width] for node in sections)


def _at_points(call: Call, node: Node, values: Sequence[Any]) -> Call:
    """The call that evaluates a part of `call`'s formula that depends on i alone, on j alone, or on neither."""
    built = _per_point(node)
    batch = functools.reduce(broadcast, [(), *(tuple(values[slot].shape[:-2]) for slot in built.array_slots)])
    points = {ROW: call.rows, COLUMN: call.columns, UNIFORM: 1}[node.axes]
    checks_input = call.checks_input and not call.is_masked
    return call._replace(program=built, batch=batch, rows=points, columns=1, checks_input=checks_input, domain=None)


@cache
def _per_point(node: Node) -> Program:
    (value,) = graph.transposed([node]) if node.axes == COLUMN else (node,)
    return program(Fold(Sum(one_term=True), (apply("exact", value),)))


@cache
def _where_read(part: Program, slot: int) -> Program:
    """The Program of a part, masked by the boolean rows in `slot`."""
    return program(*part.sinks, conditions=(graph.array_input(slot, "bool", 1, ROW),))


@cache
def _read_by_conditions(whole: Program) -> frozenset[int]:
    return frozenset(leaf.attr.slot for leaf in graph.inputs(whole.conditions))


@cache
def _read_counter(whole: Program, slot: int, has_domain: bool) -> Program | None:
    """A Program that counts the pairs whose gradients reach a slot. None if all do, or if the slot has no gradient.

    Beside the mask, a sparse factor stops gradients where it stores nothing: the slot is then read through gates.
    """
    nodes = graph.walk(whole.values)
    leaves = [node for node in nodes if node.op == "input" and node.attr.slot == slot and node.dtype.is_float]
    readers = [node for node in nodes if not set(leaves).isdisjoint(node.args)]
    conditions = whole.conditions
    if readers and all(node.op == "gate" for node in readers) and set(leaves).isdisjoint(whole.values):
        conditions += (functools.reduce(either, dict.fromkeys(node.args[0] for node in readers)),)
    if not leaves or not (conditions or has_domain):
        return None
    return program(Fold(Sum(), (graph.constant(1, DType.FLOAT32),)), conditions=conditions)


def _count_reads(library: Library, call: Call, values: Sequence[Any], order: Reordered | None, by_column: bool) -> Any:
    """Run a `_read_counter`, with one count for each row, or for each column if `by_column`."""
    if by_column:
        transposed = _transposed(call.program)
        domain, order = call.domain and call.domain.transposed, order and order.transposed
        call = call._replace(program=transposed, rows=call.columns, columns=call.rows, domain=domain)
    call = call._replace(checks_input=False)  # The call itself reports a bad index.
    return (library.fold(call, values) if order is None else reordering.fold(library, order, call, values))[0]


@cache
def _transposed(whole: Program) -> Program:
    return whole.with_roots(graph.transposed(whole.roots))
