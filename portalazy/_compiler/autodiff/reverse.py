"""Reverse-mode differentiation. The derivative of a Program is a Program."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from portalazy._compiler.analysis.matmul import is_outer_product
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import NUMBER, UNIFORM, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.op_facts import Kind
from portalazy._compiler.ir.op_table import op_of
from portalazy._compiler.ir.ops import add, apply, mul
from portalazy._compiler.ir.program import Fold, Program, Scatter, Sink, program
from portalazy._compiler.ir.vector_ops import expand, reduce, vector_under_norm


def adjoints(seeds: Iterable[tuple[Node, Node]], slots: frozenset[int]) -> dict[Node, Node]:
    """The adjoint of each input and each gather that reads one of `slots`, given those of some nodes.

    Zeros are left out.
    """
    seeds = list(seeds)
    order = graph.walk(node for node, _ in seeds)
    active: set[Node] = set()
    for node in order:
        is_wanted = node.op == "input" and node.attr.storage != NUMBER and node.attr.slot in slots
        if node.dtype.is_float and (is_wanted or not active.isdisjoint(node.args)):
            active.add(node)

    found: dict[Node, Node] = {}

    def accumulate(node: Node, adjoint: Node) -> None:
        found[node] = add(found[node], adjoint) if node in found else adjoint

    for node, seed in seeds:
        if node in active:
            accumulate(node, seed)
    for node in reversed(order):
        if node not in found or node.op in ("input", "gather"):
            continue
        if (vector := vector_under_norm(node)) is not None:
            accumulate(vector, mul(found[node], mul(vector, apply("reciprocal_or_zero", node))))
            continue
        elementwise = op_of(node).kind is not Kind.VECTOR
        rule = op_of(node).derivative
        if rule is None:
            continue
        for arg, adjoint in zip(node.args, rule(found[node], node, *node.args), strict=True):
            if adjoint is not None and arg in active:
                was_broadcast = elementwise and arg.width < node.width
                accumulate(arg, reduce(expand(adjoint, node.width)) if was_broadcast else adjoint)
    return {node: expand(adjoint, node.width) for node, adjoint in found.items() if node.op in ("input", "gather")}


class Wanted(NamedTuple):
    """A slot whose gradient is asked for."""

    slot: int
    is_batched: bool  # Whether its array has more than one batch entry.
    shared_axes: tuple[int, ...]  # The call's batch axes that its array lacks, counted from the last.


@cache
def backward(
    forward: Program, slot_count: int, wanted: tuple[Wanted, ...], seeded: tuple[bool, ...]
) -> tuple[Program, tuple[int, ...]]:
    """The Program that computes the `wanted` gradients from the adjoints of the `seeded` results, and each sink's slot.

    Several sinks may add to the gradient of one slot. The Program reads the forward one's `slot_count` slots, then one
    slot for each of its results, then one for each result's adjoint. How an input is read decides its sink: a sum keeps
    the input's own axis, and a table scatters.
    """
    folds: list[tuple[Sink, int]] = []
    by_table: dict[Node, list[Node]] = defaultdict(list)
    by_slot = {each.slot: each for each in wanted}
    for node, adjoint in adjoints(_seeds(forward, slot_count, seeded), frozenset(by_slot)).items():
        if node.op == "gather":
            by_table[node.args[0]] += [node, adjoint]
        else:
            terms = outer_products_apart(adjoint) if node.axes == UNIFORM else [adjoint]
            slot, is_batched, shared_axes = by_slot[node.attr.slot]
            keeps_batch = node.axes != UNIFORM or is_batched
            summed = shared_axes if keeps_batch else ()
            folds += [(Fold(Sum(), (term,), node.axes, keeps_batch, summed_axes=summed), slot) for term in terms]
    scatters = [(Scatter(tuple(values)), table.attr.slot) for table, values in by_table.items()]
    derivative = program(*(sink for sink, _ in folds + scatters), conditions=forward.conditions)
    return derivative, tuple(slot for _, slot in folds + scatters)


def _seeds(forward: Program, slot_count: int, seeded: tuple[bool, ...]) -> list[tuple[Node, Node]]:
    """Each value of the forward Program's sinks, with its adjoint at one pair."""
    seeds: list[tuple[Node, Node]] = []
    number = 0
    for fold in forward.folds:
        results: dict[str, Node] = {}
        given: dict[str, Node] = {}
        for field in fold.results:
            layout = (field.dtype.label, field.slots * fold.channels, fold.keeps)
            results[field.name] = graph.array_input(slot_count + number, *layout)
            if seeded[number]:
                given[field.name] = graph.array_input(slot_count + len(seeded) + number, *layout)
            number += 1
        if given:
            seeds += fold.monoid.adjoints(fold.values, results, given)
    for result, scatter in enumerate(forward.scatters, number):
        if seeded[result]:
            for target, value in scatter.additions:
                table = graph.table_input(slot_count + len(seeded) + result, target.dtype.label, target.width)
                seeds.append((value, graph.with_args(target, (table, *target.args[1:]))))
    return seeds


def outer_products_apart(total: Node) -> list[Node]:
    """Split a sum into its outer products and the rest, since those have a faster way to be summed over the pairs."""
    outer, others, stack = [], [], [total]
    with_outer: set[Node] = set()
    for node in graph.walk([total], lambda node: node.op in ("add", "contract") and node.width == total.width):
        if is_outer_product(node) or (node.op == "add" and not with_outer.isdisjoint(node.args)):
            with_outer.add(node)
    while stack:
        node = stack.pop()
        if node not in with_outer:
            others.append(expand(node, total.width))
        elif node.op == "add":
            stack += node.args
        else:
            outer.append(node)
        with_outer.discard(node)  # A term that is shared is taken apart once, or a DAG would unfold into a tree.
    return outer + ([functools.reduce(add, others)] if others else [])
