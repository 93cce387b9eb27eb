"""Lets a formula read one array of points where it has several equal ones.

`masks.radius(x, y, r)` holds copies of x and y, and `Vi(x)` makes a new input each time that it is written. Without
this, each pair's distance would be computed twice, and the points would be sorted and boxed twice.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import numpy as np

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.program import Program
from portalazy._runtime.call import Call
from portalazy._runtime.devices.location import HOST
from portalazy.backends.digests import digest


def merged(call: Call, values: Sequence[Any]) -> Call:
    """The call with its conditions' inputs replaced by any of the formula's that have the same bits."""
    if call.memory.location != HOST:  # To compare arrays on a GPU would mean waiting for it.
        return call

    def bits(leaf: Node) -> Any:
        return call.memory.on_host(values[leaf.attr.slot]).view(f"u{leaf.dtype.size}")

    equal = tuple(pair for pair in _candidates(call.program) if np.array_equal(*map(bits, pair)))
    return call._replace(program=_replaced(call.program, equal))


def all_merged(call: Call, values: Sequence[Any], widest: int) -> Call:
    """The call with one input for all the equal arrays of a side, up to this width. It waits for those on a GPU."""
    alike: dict[Node, list[Node]] = defaultdict(list)
    for leaf in call.program.inputs:
        if leaf.axes in (ROW, COLUMN) and leaf.dtype.is_float and leaf.width <= widest:
            alike[graph.moved_input(leaf, 0, leaf.axes)].append(leaf)
    equal = []
    for leaves in (leaves for leaves in alike.values() if len(leaves) > 1):
        firsts: dict[Hashable, Node] = {}
        for leaf in leaves:
            array = np.ascontiguousarray(call.memory.on_host(values[leaf.attr.slot]))
            if (first := firsts.setdefault((array.shape, digest(array)), leaf)) is not leaf:
                equal.append((leaf, first))
    return call._replace(program=_replaced(call.program, tuple(equal))) if equal else call


@cache
def _candidates(whole: Program) -> list[tuple[Node, Node]]:
    """Each input that only the conditions read, with each of the values' that has its axis, width and type."""
    own = [leaf for leaf in graph.inputs(whole.values) if leaf.axes and leaf.attr.storage == leaf.dtype.label]
    copies = [leaf for leaf in graph.inputs(whole.conditions) if leaf not in own and leaf.dtype.is_float]
    return [
        (copy, leaf) for copy in copies for leaf in own if graph.moved_input(copy, leaf.attr.slot, copy.axes) is leaf
    ]


@cache
def _replaced(whole: Program, pairs: tuple[tuple[Node, Node], ...]) -> Program:
    return whole.with_replaced(dict(pairs))
