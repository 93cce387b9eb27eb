"""Finds the work on one point, other than layers and lookups, that a large call should do once for each point.

A kernel does a row's work once, but repeats a column's for every few vectors of rows. A gradient goes back through
either at every pair. The saving is measured by building the Programs that would run, with and without each part.
The front end weighs it against a further call and its memory: see _frontend/evaluation/hoisted.py.
"""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

from portalazy._compiler.autodiff.reverse import Wanted, backward
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.domains import free_slot
from portalazy._compiler.ir.graph import COLUMN, NUMBER, PAIR, UNIFORM, Node
from portalazy._compiler.ir.op_facts import Kind
from portalazy._compiler.ir.op_table import op_of
from portalazy._compiler.ir.program import Program, cost
from portalazy._compiler.transforms.hoisting import Hoisted, Part, part_of, with_stored
from portalazy._compiler.transforms.simplify import LEAST_LONG_WIDTH, is_long_over_scalar
from portalazy._compiler.transforms.traversals import traversals_of

_LEAST_SHARE = 0.1  # Of the work that no hoisting can save. A smaller saving is within the error of these estimates.
_VECTORS_OF_ROWS = 4  # How many share a column's scalar work.
_MOST_RESULTS = 8  # Of one part. Each adds arguments to the kernels.
_MARKS = ("exact", "rounded", "expand", "concat", "cast")  # Their operands are hoisted in their place.


class Usage(NamedTuple):
    """What the savings depend on, besides the Program."""

    tracked: frozenset[int]  # The slots that will need a gradient at every pair.
    batched: frozenset[int]  # The slots whose arrays have more than one batch entry.
    shares_columns: bool  # Whether neighbouring rows visit the same columns. Along a graph's edges they do not.


class Candidate(NamedTuple):
    """A part that would save a fair share of the work on each pair."""

    nodes: tuple[Node, ...]
    part: Part
    is_tracked: bool
    saving: float  # Roughly, in instructions for each pair, forward and backward.


@cache
def point_work(whole: Program, only_short: bool = False) -> tuple[Node, ...]:
    """The subformulas that could be hoisted: the largest that compute floats from arrays, and do not vary by pair.

    With `only_short`, a long vector is passed over for the short ones inside it, such as its norm. Two kinds stay in
    the kernel: a lookup, whose bad index is an error only if a pair uses it, and an input with a user's `placement`.
    """
    pinned: set[Node] = set()
    reads_array: set[Node] = set()
    computes: set[Node] = set()
    for node in graph.walk(whole.roots):
        is_input = node.op == "input"
        if op_of(node).kind is Kind.LOOKUP or (is_input and node.attr.placement) or not pinned.isdisjoint(node.args):
            pinned.add(node)
        if (is_input and node.attr.storage != NUMBER) or not reads_array.isdisjoint(node.args):
            reads_array.add(node)
        if node in reads_array and (cost(node) or not computes.isdisjoint(node.args)):
            computes.add(node)

    found: dict[Node, None] = {}

    def enter(node: Node) -> bool:
        # The slices of a short vector share one array. Those of a long one would each have a long gradient.
        is_view = node.op in _MARKS or (node.op == "extract" and node.args[0].width <= LEAST_LONG_WIDTH)
        is_storable = node.dtype.is_float and not is_view and not (only_short and node.width >= LEAST_LONG_WIDTH)
        if node.axes != PAIR and is_storable and node in computes and node not in pinned:
            found[node] = None
        return node in computes and node not in found and node.op != "gate"

    graph.walk(whole.roots, enter)
    return tuple(found)


@cache
def point_cost(whole: Program) -> int:
    """The instructions in all of the `point_work`. Roughly, that is the most that hoisting can save for each pair."""
    return sum(map(cost, graph.walk(point_work(whole))))


@cache
def candidates(whole: Program, usage: Usage, only_short: bool) -> tuple[Candidate, ...]:
    """The parts that are worth hoisting from a call that is large enough.

    Subformulas are computed together, as one part, if they agree in their axes, in being batched, and in needing a
    gradient.
    """
    groups: dict[tuple[int, bool, bool], list[Node]] = defaultdict(list)
    for node in point_work(whole, only_short):
        slots = _slots_of(node)
        groups[node.axes, bool(slots & usage.tracked), bool(slots & usage.batched)].append(node)
    chosen = {key: tuple(_costliest(nodes)) for key, nodes in groups.items()}
    before = _work_without(whole, usage, ())
    least = _LEAST_SHARE * _work_without(whole, usage, sum(chosen.values(), ()))
    return tuple(
        Candidate(nodes, part_of(nodes), is_tracked, saving)
        for (_, is_tracked, _), nodes in chosen.items()
        if (saving := before - _work_without(whole, usage, nodes)) >= least
    )


@cache
def hoist_chosen(whole: Program, slot_count: int, chosen: tuple[Candidate, ...]) -> Hoisted:
    nodes = [node for candidate in chosen for node in candidate.nodes]
    return Hoisted(with_stored(whole, nodes, slot_count), (), tuple(candidate.part for candidate in chosen))


def _slots_of(node: Node) -> set[int]:
    return {leaf.attr.slot for leaf in graph.inputs([node])}


def _costliest(nodes: list[Node]) -> list[Node]:
    if len(nodes) <= _MOST_RESULTS:
        return nodes
    return sorted(nodes, key=lambda node: -sum(map(cost, graph.walk([node]))))[:_MOST_RESULTS]


def _work_without(whole: Program, usage: Usage, nodes: tuple[Node, ...]) -> float:
    """The instructions for each pair, in the Program and in its gradient, once these nodes are hoisted."""
    first = free_slot(whole)
    remaining = with_stored(whole, nodes, first)
    programs = [remaining]
    if usage.tracked:
        stored = {slot for slot, node in enumerate(nodes, first) if _slots_of(node) & usage.tracked}
        wanted = tuple(Wanted(slot, False, ()) for slot in sorted(usage.tracked | stored))
        seeded = tuple(number == 0 for number in range(len(whole.results)))
        gradient, _ = backward(remaining, first + len(nodes), wanted, seeded)
        programs += [traversal.program for traversal in traversals_of(gradient, True)] or [gradient]
    return sum(_pair_work(each, usage.shares_columns) for each in programs)


def _pair_work(whole: Program, shares_columns: bool) -> float:
    """The instructions for each pair.

    Unlike `Program.pair_cost`, it knows that rows share a column's work, and that a common divisor becomes a factor.
    """
    total: float = sum(fold.monoid.cost * max(value.width for value in fold.values) for fold in whole.folds)
    for node in graph.walk(whole.roots, lambda node: bool(node.axes & COLUMN)):
        becomes_product = node.op == "div" and (node.args[1].axes == UNIFORM or is_long_over_scalar(node))
        own = node.width if becomes_product else cost(node)
        # Work on a column's long vector is a serial loop, or keeps a sum out of the register tiles.
        is_short = all(each.width < LEAST_LONG_WIDTH for each in (node, *node.args))
        total += own / _VECTORS_OF_ROWS if node.axes == COLUMN and shares_columns and is_short else own
    return total
