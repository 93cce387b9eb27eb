"""Reverse-mode differentiation. The derivative of a Program is at most two Programs."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from portalazy._compiler import graph
from portalazy._compiler.graph import COLUMN, NUMBER, ROW, UNIFORM, Node
from portalazy._compiler.monoids.summation import Sum
from portalazy._compiler.ops import OPS, add
from portalazy._compiler.program import Fold, Program, program
from portalazy._compiler.vectors import ELEMENTWISE_DERIVATIVES, STRUCTURAL_DERIVATIVES, expand, reduce


def adjoints(seeds: Iterable[tuple[Node, Node]], slots: frozenset[int]) -> dict[Node, Node]:
    """The adjoint of each input read from `slots`, given the adjoints of some nodes. Zeros are left out."""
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
        if node not in found or not node.args:
            continue
        elementwise = node.op not in STRUCTURAL_DERIVATIVES
        rule = OPS[node.op].derivative if node.op in OPS else _OTHER_RULES[node.op]
        if rule is None:
            continue
        for arg, adjoint in zip(node.args, rule(found[node], node, *node.args), strict=True):
            if adjoint is not None and arg in active:
                was_broadcast = elementwise and arg.width < node.width
                accumulate(arg, reduce(expand(adjoint, node.width)) if was_broadcast else adjoint)
    return {node: expand(adjoint, node.width) for node, adjoint in found.items() if node.op == "input"}


_OTHER_RULES = ELEMENTWISE_DERIVATIVES | STRUCTURAL_DERIVATIVES


@dataclass(frozen=True)
class Pass:
    """One traversal of the pairs. Each of its folds adds to the gradient of one slot."""

    program: Program
    transposed: bool
    slots: tuple[int, ...]


@cache
def backward(forward: Program, slot_count: int, wanted: frozenset[int], seeded: tuple[bool, ...]) -> tuple[Pass, ...]:
    """The passes that give the gradients of the `wanted` slots, when the `seeded` results have adjoints.

    They read the forward Program's `slot_count` slots, then one slot for each of its results, then one for each
    result's adjoint.
    """
    seeds: list[tuple[Node, Node]] = []
    number = 0
    for fold in forward.folds:
        results: dict[str, Node] = {}
        given: dict[str, Node] = {}
        for field in fold.results:
            layout = (field.dtype.label, field.slots * fold.channels, ROW if fold.keeps_rows else UNIFORM)
            results[field.name] = graph.array_input(slot_count + number, *layout)
            if seeded[number]:
                given[field.name] = graph.array_input(slot_count + len(seeded) + number, *layout)
            number += 1
        if given:
            seeds += fold.monoid.adjoints(fold, results, given)

    found = adjoints(seeds, wanted)
    rows, columns, totals = ([leaf for leaf in found if leaf.axes == axes] for axes in (ROW, COLUMN, UNIFORM))
    # A parameter's gradient sums over every pair, so it rides along with whichever pass there is.
    (columns if columns and not rows else rows).extend(totals)

    passes = []
    for leaves, transposed in ((rows, False), (columns, True)):
        if leaves:
            values = tuple(found[leaf] for leaf in leaves)
            values = graph.transposed(values) if transposed else values
            folds = (Fold(Sum(), (value,), leaf.axes != UNIFORM) for leaf, value in zip(leaves, values, strict=True))
            passes.append(Pass(program(*folds), transposed, tuple(leaf.attr.slot for leaf in leaves)))
    return tuple(passes)
