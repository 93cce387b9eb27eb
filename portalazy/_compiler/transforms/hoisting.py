"""Takes out of a Program what is better done once per point than once per pair.

Each part becomes an input, which the front end computes first. Its gradient is then summed over the pairs before it
goes back through the part, so the backward pass gains as much as the forward one.

This file takes layers and lookups, which pay in a call of any size. hoisting_by_cost.py takes other work.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import ARRAY_RANK, COLUMN, PAIR, ROW, UNIFORM, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.ops import apply, le
from portalazy._compiler.ir.program import Fold, Program, cost, program
from portalazy._compiler.transforms.normal_form import normal_form

# A product is worth a launch and an array if it has this many terms, and several for each value that it stores.
_MIN_COST = 64
_MIN_COST_PER_VALUE = 2
_LONGEST_WHOLE_PARAMETER = 16


class Part(NamedTuple):
    """Subformulas of one point, as a Program over the points and one column, with a result for each subformula."""

    program: Program
    axes: int  # Whose points they are: the rows', the columns', or UNIFORM for a single one.
    slots: tuple[int, ...]  # For each slot of `program`, the slot of the whole formula that it reads.


class Hoisted(NamedTuple):
    """A Program with new inputs after the original's: first the `sections`, then the results of the `parts`."""

    program: Program
    sections: tuple[Node, ...]  # Slices of long parameters, which are views of their arrays.
    parts: tuple[Part, ...]  # They may read the sections.


@cache
def hoist(original: Program, slot_count: int, is_masked: bool) -> Hoisted:
    """The Program's normal form, with new inputs for slices of long parameters and costly subformulas of one point.

    If `is_masked`, the parts may hold bad indices that no pair uses. The Program still reports those that a pair does
    use.
    """
    original = normal_form(original)
    # Read as a slice, one layer of flat weights would have a gradient as long as all of them, for every pair.
    sections = [node for node in original.nodes if node.op == "extract" and _is_long_parameter(node.args[0])]
    views = {
        node: graph.array_input(slot, leaf.attr.storage, node.width, UNIFORM, leaf.promotion_rank, leaf.attr.placement)
        for slot, node in enumerate(sections, slot_count)
        for leaf in node.args
    }
    sectioned = original.with_replaced(views)
    costly = _costly_parts(sectioned)
    remaining = with_stored(sectioned, costly, slot_count + len(sections))
    remaining = _with_checks(remaining, sectioned, costly) if is_masked else remaining
    return Hoisted(remaining, tuple(sections), tuple(part_of([node]) for node in costly))


def with_stored(whole: Program, nodes: Sequence[Node], first_slot: int) -> Program:
    """The Program that reads these nodes' values from consecutive slots."""
    stored = {
        node: graph.array_input(slot, node.dtype.label, node.width, node.axes, node.promotion_rank)
        for slot, node in enumerate(nodes, first_slot)
    }
    return whole.with_replaced(stored)


def part_of(nodes: Sequence[Node]) -> Part:
    """The Part that computes nodes of the same axes, with the bits that they have under a selection.

    It numbers its own slots, so that one function of the rows and of the columns compiles once.
    """
    slots = {slot: own for own, slot in enumerate(dict.fromkeys(leaf.attr.slot for leaf in graph.inputs(nodes)))}
    values = graph.replace_inputs(
        nodes, lambda leaf: graph.moved_input(leaf, slots[leaf.attr.slot], ROW if leaf.axes else UNIFORM)
    )
    folds = (Fold(Sum(one_term=True), (apply("exact", value),)) for value in values)
    return Part(program(*folds), nodes[0].axes, tuple(slots))


def _with_checks(remaining: Program, whole: Program, parts: list[Node]) -> Program:
    """`remaining`, with the parts' index checks put back as conditions that always hold, ahead of their users."""
    gone = {node for node in graph.walk(parts) if node.op == "check"}

    def guards(roots: Iterable[Node]) -> list[Node]:
        return [le(0, node) for node in graph.walk(roots) if node in gone]

    before = zip(whole.conditions, remaining.conditions, strict=True)
    conditions = [each for old, new in before for each in (*guards([old]), new)] + guards(whole.values)
    return program(*remaining.sinks, conditions=tuple(dict.fromkeys(conditions)))


def _is_long_parameter(node: Node) -> bool:
    return node.op == "input" and node.axes == UNIFORM and node.width > _LONGEST_WHOLE_PARAMETER


def _costly_parts(whole: Program) -> list[Node]:
    """The largest subformulas of one point that hold a lookup or a sizeable product, or that compute weights.

    A value that a sparse factor gates is taken too, however cheap: only then can its gradient leave out points with no
    entry.
    """
    gated = {node.args[1] for node in whole.nodes if node.op == "gate" and node.args[1].axes in (ROW, COLUMN)}
    heaviest: dict[Node, int] = {}
    for node in whole.nodes:
        own = cost(node) if node.op == "contract" else 0
        if node.op == "gather" or (node.axes == UNIFORM and node.op not in ("input", "expand", "iota")):
            own = _MIN_COST * node.width if node.op == "gather" or _holds_long_parameter(node, heaviest) else own
        elif node in gated and node.op != "input":
            own = _MIN_COST * node.width
        heaviest[node] = max([own, *(heaviest[arg] for arg in node.args)])

    parts: list[Node] = []

    def enter(node: Node) -> bool:
        is_costly = heaviest[node] >= max(_MIN_COST, _MIN_COST_PER_VALUE * node.width)
        if node.axes != PAIR and is_costly and node.dtype != DType.BOOL and node.op not in ("exact", "check"):
            if node not in parts:
                parts.append(node)
            return False
        return heaviest[node] > 0

    graph.walk(whole.roots, enter)
    return parts


def _holds_long_parameter(node: Node, heaviest: dict[Node, int]) -> bool:
    """Whether the node is computed from a long parameter, as normalised weights are."""
    return node.promotion_rank == ARRAY_RANK and any(
        arg.width >= _MIN_COST and (arg.op == "input" or heaviest[arg]) for arg in node.args
    )
