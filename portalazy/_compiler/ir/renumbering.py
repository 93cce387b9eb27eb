"""Moves a formula's inputs to other slots, remembering the result for every subformula.

Two chains that feed each other, like the position and the speed in an integrator, are renumbered at every step. Without
the memo, building them would take quadratic time.
"""

import itertools
from collections.abc import Sequence

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import Node

_SLOTS_READ: dict[Node, int] = {}  # One more than the node's highest slot.
# A trie that numbers lists of slots: (the number of a list, a further slot) -> the number of the longer list.
# The empty list has 0.
_PREFIXES: dict[tuple[int, int], int] = {}
_NUMBERS = itertools.count(1)
_MOVED: dict[tuple[Node, int], Node] = {}  # By node, and the number of the list of new slots that it can read.


def renumbered(root: Node, slots: Sequence[int]) -> Node:
    """The formula that reads `slots[k]` where `root` reads slot k."""
    for node in graph.walk([root], lambda node: node not in _SLOTS_READ):
        below = (_SLOTS_READ[arg] for arg in node.args)
        _SLOTS_READ[node] = node.attr.slot + 1 if node.op == "input" else max(below, default=0)
    prefixes = [0]
    for slot in slots:
        step = (prefixes[-1], slot)
        prefixes.append(_PREFIXES.get(step) or _PREFIXES.setdefault(step, next(_NUMBERS)))

    def key(node: Node) -> tuple[Node, int]:
        return node, prefixes[_SLOTS_READ[node]]

    for node in graph.walk([root], lambda node: key(node) not in _MOVED):
        if node.op == "input":
            _MOVED[key(node)] = graph.moved_input(node, slots[node.attr.slot], node.axes)
        else:
            _MOVED[key(node)] = graph.with_args(node, tuple(_MOVED[key(arg)] for arg in node.args))
    return _MOVED[key(root)]
