"""Finds the pairs at which a formula of sparse matrices is sure to be zero, so that a reduction can skip them."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cache

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import NUMBER, PAIR, Node
from portalazy._compiler.ir.op_facts import Zero
from portalazy._compiler.ir.op_table import op_of

# A formula is zero unless, in each of these sets of sparse leaves, one has a stored value.
Support = frozenset[frozenset[Node]]

_ANYWHERE: Support = frozenset()
_NOWHERE: Support = frozenset([frozenset()])
_MAX_SETS = 8  # Leaving a set out only makes the support larger than it need be.
_SMALLEST = 1e-30  # Nearer to zero, a number might round to it.


def zeroed_by(node: Node) -> tuple[tuple[Node, ...], bool]:
    """The operands whose being zero makes the node zero, and whether one of them is enough."""
    zero = op_of(node).zero
    if zero in (Zero.ANY, Zero.ALL):
        return node.args, zero is Zero.ANY
    if node.op == "where":
        is_product = node.args[2].op == "constant" and float(node.args[2].attr) == 0
        return (node.args[:2], True) if is_product else (node.args[1:], False)
    return node.args[:1] if zero is Zero.FIRST else (), True


def sign_of(number: float) -> int | None:
    """-1, 0 or 1, or None for NaN and for a number so small that it might round to zero."""
    return 0 if number == 0 else 1 if number > _SMALLEST else -1 if number < -_SMALLEST else None


@cache
def support(root: Node, signs: tuple[int | None, ...]) -> Support:
    """Where the formula may be nonzero. `signs` has the `sign_of` the number in each slot."""
    found: dict[Node, Support] = {}
    known: dict[Node, int | None] = {}
    for node in graph.walk([root]):
        if node.op == "constant":
            known[node] = sign_of(float(node.attr))
        elif node.op == "input" and node.attr.storage == NUMBER:
            known[node] = signs[node.attr.slot]
        elif node.op == "expand" or (node.op == "cast" and node.dtype >= node.args[0].dtype):
            known[node] = known.get(node.args[0])
        elif node.op == "ne" and node.args[0] is node.args[1] and known.get(node.args[0]) is not None:
            known[node] = 0
        if node.axes != PAIR:
            found[node] = _NOWHERE if known.get(node) == 0 else _ANYWHERE
        else:
            # A product with the number 0 may be NaN, so only what is not stored counts as empty.
            found[node] = (
                _node_support(node, [found[arg] for arg in node.args], list(map(known.get, node.args))) - _NOWHERE
            )
    return found[root] - _NOWHERE


def _node_support(node: Node, below: list[Support], signs: list[int | None]) -> Support:
    """A node's support, from the supports of its operands and the signs of those that are numbers."""
    if node.op == "input":
        return frozenset([frozenset([node])]) if node.attr.is_sparse else _ANYWHERE
    if is_nonzero := op_of(node).nonzero_by_sign:
        is_zero = not is_nonzero(*(sign or 0 for sign in signs))
        return _union([each for each, sign in zip(below, signs, strict=True) if sign is None]) if is_zero else _ANYWHERE
    if node.op == "where":
        return _pruned(_union(below[1:]) | _union(below[::2]))
    operands, one_is_enough = zeroed_by(node)
    return _pruned(itertools.chain(*below[: len(operands)])) if one_is_enough else _union(below)


def _union(supports: Sequence[Support]) -> Support:
    """A support that covers the union of these."""
    choices = itertools.islice(itertools.product(*supports), _MAX_SETS)
    return _pruned(frozenset().union(*chosen) for chosen in choices)


def _pruned(sets: Iterable[frozenset[Node]]) -> Support:
    """The support made of the smallest few of these sets, which say the most."""
    return frozenset(sorted(set(sets), key=len)[:_MAX_SETS])
