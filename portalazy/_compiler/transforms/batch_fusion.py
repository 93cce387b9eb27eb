"""Computes several batch entries in one traversal, so that they share work: `K` in `K @ b`, for a batch of `b`."""

from dataclasses import replace
from functools import cache

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import ROW
from portalazy._compiler.ir.program import Fold, Program, program

_MAX_ENTRIES = 8
_MAX_COST = 0.6  # Fused, an entry may cost at most this fraction of what it costs alone.
_MAX_INPUTS, _MAX_NODES = 64, 1000


@cache
def with_fused_entries(original: Program, batched: tuple[int, ...], slot: int, count: int) -> Program:
    """The Program with `count` copies of each fold.

    Copy k reads the arrays of the `batched` slots from the slots that start at `slot + k * len(batched)`.
    """

    def copy_of(fold: Fold, copy: int) -> Fold:
        first = slot + copy * len(batched)
        leaves = (leaf for leaf in original.inputs if leaf.attr.slot in batched)
        moved = {leaf: graph.moved_input(leaf, first + batched.index(leaf.attr.slot), leaf.axes) for leaf in leaves}
        return replace(fold, values=graph.substitute(fold.values, moved))

    copies = (copy_of(fold, copy) for fold in original.folds for copy in range(count))
    return program(*copies, conditions=original.conditions)


@cache
def entries_to_fuse(original: Program, batched: tuple[int, ...], slot: int) -> int:
    """How many batch entries are worth computing in one traversal; 1 if they share too little work."""
    if original.scatters or original.lists_pairs or any(fold.keeps != ROW for fold in original.folds):
        return 1
    if any(leaf.attr.slot in batched for leaf in graph.inputs(original.conditions)):
        return 1
    if any(leaf.attr.placement for leaf in original.inputs if leaf.attr.slot in batched):
        return 1
    two = with_fused_entries(original, batched, slot, 2)
    own_cost, own_nodes = two.pair_cost - original.pair_cost, len(two.nodes) - len(original.nodes)
    count = min(_MAX_ENTRIES // len(original.folds), _MAX_INPUTS // len(batched), _MAX_NODES // max(1, own_nodes))
    is_worthwhile = count > 1 and original.pair_cost + (count - 1) * own_cost <= _MAX_COST * count * original.pair_cost
    return count if is_worthwhile else 1
