"""Where a formula of sparse matrices is sure to be zero."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import NUMBER, PAIR, Node

# A formula is zero unless, in each of these sets of sparse leaves, one has a stored value.
Support = frozenset[frozenset[Node]]

_ANYWHERE: Support = frozenset()
_NOWHERE: Support = frozenset([frozenset()])
_MOST_SETS = 8  # Leaving a set out only makes the support larger than it need be.
_SMALLEST = 1e-30  # Nearer to zero, a number might round to it.

_PRODUCTS = ("mul", "contract", "and")
_SUMS = ("add", "sub", "concat", "or", "minimum", "maximum")
_ZERO_AT_ZERO = (
    *("div", "neg", "square", "abs", "sign", "relu", "floor", "rint", "sqrt", "rsqrt", "expm1", "log1p", "sin"),
    *("asin", "atan", "tanh", "erf", "cast", "expand", "extract", "permute", "reduce", "exact", "rounded"),
)
# Whether these are zero, between zeros and numbers, depends on the numbers' signs alone.
_BY_SIGN: dict[str, Callable[..., object]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "minimum": min,
    "maximum": max,
    "clamp": lambda x, low, high: min(max(x, low), high),
    "pow": lambda base, exponent: base or exponent <= 0,
}


def zeroed_by(node: Node) -> tuple[tuple[Node, ...], bool]:
    """The operands whose being zero makes the node zero, and whether one of them is enough."""
    if node.op in _PRODUCTS or node.op in _SUMS:
        return node.args, node.op in _PRODUCTS
    if node.op == "where":
        is_product = node.args[2].op == "constant" and float(node.args[2].attr) == 0
        return (node.args[:2], True) if is_product else (node.args[1:], False)
    return node.args[:1] if node.op in _ZERO_AT_ZERO else (), True


def sign_of(number: float) -> int | None:
    return 0 if number == 0 else 1 if number > _SMALLEST else -1 if number < -_SMALLEST else None


@cache
def support(root: Node, signs: tuple[int | None, ...]) -> Support:
    """`signs` has the `sign_of` the number in each slot."""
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
            found[node] = _of_node(node, [found[arg] for arg in node.args], list(map(known.get, node.args))) - _NOWHERE
    return found[root] - _NOWHERE


def _of_node(node: Node, below: list[Support], signs: list[int | None]) -> Support:
    if node.op == "input":
        return frozenset([frozenset([node])]) if node.attr.is_sparse else _ANYWHERE
    if node.op in _BY_SIGN:
        is_zero = not _BY_SIGN[node.op](*(sign or 0 for sign in signs))
        return (
            _either([each for each, sign in zip(below, signs, strict=True) if sign is None]) if is_zero else _ANYWHERE
        )
    if node.op == "where":
        return _fewest(_either(below[1:]) | _either(below[::2]))
    operands, one_is_enough = zeroed_by(node)
    return _fewest(itertools.chain(*below[: len(operands)])) if one_is_enough else _either(below)


def _either(supports: Sequence[Support]) -> Support:
    choices = itertools.islice(itertools.product(*supports), _MOST_SETS)
    return _fewest(frozenset().union(*chosen) for chosen in choices)


def _fewest(sets: Iterable[frozenset[Node]]) -> Support:
    return frozenset(sorted(set(sets), key=len)[:_MOST_SETS])
