"""Unifies the ranks' graphs, which may differ only where a shard of one point was taken for a parameter.

If such a shard is read both as rows and as columns, two nodes even become one. So the graphs are walked side by side,
and not compared node by node.
"""

import json
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import UNIFORM, Node


class JointInput(NamedTuple):
    """An input of the joint graph."""

    slots: tuple[int, ...]  # In each of the graphs.
    seen_as: tuple[int, ...]  # The axes that each has given it.

    @property
    def axes(self) -> int:
        return max(self.seen_as)


class JointGraph(NamedTuple):
    roots: tuple[Node, ...]
    inputs: tuple[JointInput, ...]  # One for each slot.


class Mismatch(NamedTuple):
    """The first of the graphs differs from the one at `position`."""

    position: int


@cache
def serialised(roots: tuple[Node, ...]) -> str:
    """A graph as text that means the same in every process."""
    places = {node: place for place, node in enumerate(graph.walk(roots))}

    def row(node: Node) -> list[Any]:
        is_input = node.op == "input"
        attr = (node.attr.storage, node.attr.is_table, node.promotion_rank) if is_input else node.attr
        kind = f"{node.op} {attr!r} {node.dtype.label} {node.width} {len(node.args)}"
        return [kind, [places[arg] for arg in node.args], (node.attr.slot, node.axes) if is_input else None]

    return json.dumps([list(map(row, places)), [places[root] for root in roots]])


@lru_cache(maxsize=256)
def unify(texts: tuple[str, ...], own_roots: tuple[Node, ...]) -> JointGraph | Mismatch:
    """Unify the serialised graphs `texts`, which have equally many roots. `own_roots` is this rank's among them.

    The joint graph's slots come in the same order on every rank.
    """
    rows, roots = zip(*map(json.loads, texts), strict=True)
    own, own_nodes = texts.index(serialised(own_roots)), graph.walk(own_roots)
    slots: dict[JointInput, int] = {}
    new: dict[tuple[int, ...], Node] = {}
    stack = list(zip(*roots, strict=True))
    while stack:
        places = stack[-1]
        kinds, operands, leaves = zip(*(each[place] for each, place in zip(rows, places, strict=True)), strict=True)
        if (position := _first_different(kinds)) is not None:
            return Mismatch(position)
        args = list(zip(*operands, strict=True))
        if waiting := [arg for arg in args if arg not in new]:
            stack += waiting
            continue
        node = own_nodes[stack.pop()[own]]
        if node.op != "input":
            new[places] = graph.with_args(node, tuple(new[arg] for arg in args))
            continue
        joint_input = JointInput(*zip(*leaves, strict=True))
        known = next((axes for axes in joint_input.seen_as if axes != UNIFORM), UNIFORM)
        if (position := _first_different([axes or known for axes in joint_input.seen_as])) is not None:
            return Mismatch(position)
        new[places] = graph.moved_input(node, slots.setdefault(joint_input, len(slots)), known)
    return JointGraph(tuple(new[places] for places in zip(*roots, strict=True)), tuple(slots))


def _first_different(items: Sequence[Any]) -> int | None:
    return next((position for position, item in enumerate(items) if item != items[0]), None)
