"""Moves a formula's inputs to other slots, without visiting the parts that have been moved that way before.

Two chains that feed each other, like the position and the speed in an integrator, are renumbered at every step.
"""

import itertools
from collections.abc import Sequence

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import Node

_SLOTS_READ: dict[Node, int] = {}  # One more than the node's highest slot.
# A number for each list of new slots, by that of the list without its last slot. The empty list has 0.
_LISTS: dict[tuple[int, int], int] = {}
_NUMBERS = itertools.count(1)
_MOVED: dict[tuple[Node, int], Node] = {}


def renumbered(root: Node, slots: Sequence[int]) -> Node:
    """The formula that reads `slots[k]` where `root` reads slot k."""
    for node in graph.walk([root], lambda node: node not in _SLOTS_READ):
        below = (_SLOTS_READ[arg] for arg in node.args)
        _SLOTS_READ[node] = node.attr.slot + 1 if node.op == "input" else max(below, default=0)
    lists = [0]
    for slot in slots:
        step = (lists[-1], slot)
        lists.append(_LISTS.get(step) or _LISTS.setdefault(step, next(_NUMBERS)))

    def key(node: Node) -> tuple[Node, int]:
        return node, lists[_SLOTS_READ[node]]

    for node in graph.walk([root], lambda node: key(node) not in _MOVED):
        if node.op == "input":
            _MOVED[key(node)] = graph.moved(node, slots[node.attr.slot], node.axes)
        else:
            _MOVED[key(node)] = graph.with_args(node, tuple(_MOVED[key(arg)] for arg in node.args))
    return _MOVED[key(root)]
