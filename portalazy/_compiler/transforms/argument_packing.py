"""Joins inputs side by side, for a Program that has more of them than a kernel can have arguments."""

from collections import defaultdict
from collections.abc import Mapping

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.domains import free_slot
from portalazy._compiler.ir.graph import NUMBER, Node
from portalazy._compiler.ir.program import Program
from portalazy._compiler.ir.vector_ops import extract

Packs = dict[int, tuple[Node, ...]]  # A new slot, and the inputs that it holds, in order.


def packed(original: Program, batch_axes: Mapping[int, tuple[bool, ...]]) -> tuple[Program, Packs]:
    """The Program with inputs of one type, axis and batch shape read from one array, and what each new array holds."""
    alike = defaultdict(list)
    for leaf in original.inputs:
        if not leaf.attr.is_table and leaf not in original.tables:
            alike[leaf.attr.storage, leaf.dtype, leaf.axes, batch_axes.get(leaf.attr.slot)].append(leaf)

    packs: Packs = {}
    views = {}
    first_slot = free_slot(original)
    for slot, leaves in enumerate((leaves for leaves in alike.values() if len(leaves) > 1), first_slot):
        storage = leaves[0].dtype.label if leaves[0].attr.storage == NUMBER else leaves[0].attr.storage
        whole, start = graph.array_input(slot, storage, sum(leaf.width for leaf in leaves), leaves[0].axes), 0
        packs[slot] = tuple(leaves)
        for leaf in leaves:
            views[leaf] = extract(whole, start, leaf.width)
            start += leaf.width

    return original.with_replaced(views), packs
