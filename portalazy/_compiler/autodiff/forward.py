"""Forward-mode differentiation, from the reverse rules: an operation states its derivative once.

An elementwise Jacobian is diagonal, so its reverse rule is its forward rule too. Any other reverse rule is linear in
the adjoint, and reversing it again gives the forward rule.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace

from portalazy._compiler.autodiff.reverse import adjoints, outer_products_apart
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import NUMBER, UNIFORM, Node
from portalazy._compiler.ir.histogram import Histogram
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.op_facts import Kind
from portalazy._compiler.ir.op_table import op_of
from portalazy._compiler.ir.ops import add
from portalazy._compiler.ir.program import Program, Scatter, Sink, program
from portalazy._compiler.ir.promotion import cast, promote
from portalazy._compiler.ir.vector_ops import concat, expand

_NO_SLOT = -1


def tangents(roots: Iterable[Node], seeds: Mapping[Node, Node]) -> list[Node | None]:
    """How fast each root changes when each node in `seeds` changes at the rate given for it.

    A tangent has its node's type and width, and None stands for zero. A seed may have width 1, for that value in every
    entry; a table's seed is another table.
    """
    roots = list(roots)
    found: dict[Node, Node] = {}
    for node in graph.walk(roots):
        if not node.dtype.is_float:
            continue
        tangent = seeds.get(node)
        if tangent is None and not found.keys().isdisjoint(node.args):
            tangent = _tangent_of(node, [found.get(arg) for arg in node.args])
        if tangent is not None:
            found[node] = expand(cast(promote(tangent, node.dtype), node.dtype, node.promotion_rank), node.width)
    return [found.get(root) for root in roots]


def _tangent_of(node: Node, given: list[Node | None]) -> Node | None:
    """A node's tangent, from those of its arguments."""
    if node.op == "gather":
        return given[0] and graph.with_args(node, (given[0], *node.args[1:]))
    if node.op == "cast":
        return given[0]
    if node.op == "concat":  # The general way would pad each part to the whole width.
        zero = graph.constant(0, node.dtype)
        return concat(*(tangent or expand(zero, arg.width) for arg, tangent in zip(node.args, given, strict=True)))
    rule = op_of(node).derivative
    if rule is None:
        return None
    if op_of(node).kind is Kind.VECTOR:
        probe = _probe(node.dtype, node.width, node.axes)
        pulled = rule(probe, node, *node.args)
        return _transposed_rule(probe, zip(node.args, pulled, given, strict=True))
    terms = [term for k, tangent in enumerate(given) if tangent and (term := rule(tangent, node, *node.args)[k])]
    return functools.reduce(add, terms) if terms else None


def _transposed_rule(probe: Node, args: Iterable[tuple[Node, Node | None, Node | None]]) -> Node | None:
    """A result's tangent, by reversing a reverse rule.

    `args` has each argument of the result, the adjoint that the rule gives it from `probe`, and its tangent.
    """
    seeds = [(expand(adjoint, arg.width), tangent) for arg, adjoint, tangent in args if adjoint and tangent]
    return adjoints(seeds, frozenset([_NO_SLOT])).get(probe)


def _probe(dtype: DType, width: int, axes: int) -> Node:
    """A placeholder input for a result's adjoint."""
    return graph.array_input(_NO_SLOT, dtype.label, width, axes)


@functools.cache
def forward(primal: Program, slot_count: int, seeded: frozenset[int]) -> tuple[Program, tuple[int, ...]]:
    """The Program that computes the results' tangents from those of the `seeded` slots, and each sink's result.

    Several sinks may add to the tangent of one result. The Program reads the primal one's `slot_count` slots, then one
    slot for each of its results, then one for the tangent of each of its slots. Whatever a monoid is, the tangent of
    its result is a sum, or a histogram's another histogram.
    """
    first_tangent = slot_count + len(primal.results)
    leaves = [leaf for leaf in primal.inputs if leaf.attr.slot in seeded and leaf.attr.storage != NUMBER]
    seeds = {leaf: graph.moved_input(leaf, first_tangent + leaf.attr.slot, leaf.axes) for leaf in leaves}
    rates = dict(zip(primal.values, tangents(primal.values, seeds), strict=True))

    sinks: list[tuple[Sink, int]] = []
    number = 0
    for fold in primal.folds:
        layouts = {field.name: (field.slots * fold.channels, fold.keeps) for field in fold.results}
        results = {
            field.name: graph.array_input(slot, field.dtype.label, *layouts[field.name])
            for slot, field in enumerate(fold.results, slot_count + number)
        }
        for field in fold.results:
            if isinstance(fold.monoid, Histogram):
                rate = rates[fold.values[0]]
                sinks += [(replace(fold, values=(rate, *fold.values[1:])), number)] if rate else []
            elif field.differentiable and field.dtype.is_float:
                probe = _probe(field.dtype, *layouts[field.name])
                pulled = fold.monoid.adjoints(fold.values, results, {field.name: probe})
                if term := _transposed_rule(probe, ((value, adjoint, rates[value]) for value, adjoint in pulled)):
                    terms = outer_products_apart(term) if fold.keeps == UNIFORM else [term]
                    sinks += [(replace(fold, monoid=Sum(), values=(part,)), number) for part in terms]
            number += 1
    for result, scatter in enumerate(primal.scatters, number):
        values = [node for target, value in scatter.additions if (rate := rates[value]) for node in (target, rate)]
        sinks += [(Scatter(tuple(values)), result)] if values else []
    return program(*(sink for sink, _ in sinks), conditions=primal.conditions), tuple(result for _, result in sinks)
