"""One graph from those that the ranks have built, which may differ only where a shard of one point was misread.

Such a shard looks like a parameter. Read both as rows and as columns, it even makes one node of two, so the graphs are
walked side by side, and not compared node by node.
"""

import json
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import UNIFORM, Node


class Reading(NamedTuple):
    """An input of the joint graph."""

    slots: tuple[int, ...]  # In each of the graphs.
    seen_as: tuple[int, ...]  # The axes that each has given it.

    @property
    def axes(self) -> int:
        return max(self.seen_as)


class Joint(NamedTuple):
    roots: tuple[Node, ...]
    readings: tuple[Reading, ...]  # One for each slot.


class Mismatch(NamedTuple):
    """The first of the graphs differs from the one at `position`."""

    position: int


@cache
def written(roots: tuple[Node, ...]) -> str:
    """A graph as text that means the same in every process."""
    places = {node: place for place, node in enumerate(graph.walk(roots))}

    def row(node: Node) -> list[Any]:
        is_input = node.op == "input"
        attr = (node.attr.storage, node.attr.is_table, node.promotion_rank) if is_input else node.attr
        kind = f"{node.op} {attr!r} {node.dtype.label} {node.width} {len(node.args)}"
        return [kind, [places[arg] for arg in node.args], (node.attr.slot, node.axes) if is_input else None]

    return json.dumps([list(map(row, places)), [places[root] for root in roots]])


@lru_cache(maxsize=256)
def joined(texts: tuple[str, ...], own_roots: tuple[Node, ...]) -> Joint | Mismatch:
    """`texts` are the graphs, each with as many roots. Its slots come in the same order whichever is this rank's."""
    rows, roots = zip(*map(json.loads, texts), strict=True)
    own, own_nodes = texts.index(written(own_roots)), graph.walk(own_roots)
    slots: dict[Reading, int] = {}
    new: dict[tuple[int, ...], Node] = {}
    stack = list(zip(*roots, strict=True))
    while stack:
        places = stack[-1]
        kinds, operands, leaves = zip(*(each[place] for each, place in zip(rows, places, strict=True)), strict=True)
        if (position := _first_other(kinds)) is not None:
            return Mismatch(position)
        args = list(zip(*operands, strict=True))
        if waiting := [arg for arg in args if arg not in new]:
            stack += waiting
            continue
        node = own_nodes[stack.pop()[own]]
        if node.op != "input":
            new[places] = graph.with_args(node, tuple(new[arg] for arg in args))
            continue
        reading = Reading(*zip(*leaves, strict=True))
        known = next((axes for axes in reading.seen_as if axes != UNIFORM), UNIFORM)
        if (position := _first_other([axes or known for axes in reading.seen_as])) is not None:
            return Mismatch(position)
        new[places] = graph.moved_input(node, slots.setdefault(reading, len(slots)), known)
    return Joint(tuple(new[places] for places in zip(*roots, strict=True)), tuple(slots))


def _first_other(items: Sequence[Any]) -> int | None:
    return next((position for position, item in enumerate(items) if item != items[0]), None)
