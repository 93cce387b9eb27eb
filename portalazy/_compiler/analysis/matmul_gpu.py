"""The sums that a GPU's group can compute a tile at a time, and those of them that are true matrix products."""

import functools
from collections.abc import Iterable
from typing import Literal, NamedTuple

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import HALVES, DType
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, UNIFORM, Node
from portalazy._compiler.ir.ops import OPS, Care, add, mul, sub

LEAST_WIDTH = 16
_MOST_OPERATIONS = 12
_MOST_COST = 4  # Around a costlier operation, loads take no time that matters.
_MOST_COLUMN_VECTORS = 4
_VIEWS = ("expand", "extract", "cast")


def is_leaf(node: Node) -> bool:
    """Whether a register tile reads the node, and does not compute it for each pair."""
    return node.width == 1 or (node.axes != PAIR and node.op != "expand")


def leaves(term: Node) -> list[Node]:
    return list(dict.fromkeys(arg for node in _inner(term) for arg in node.args if is_leaf(arg)))


def _inner(term: Node) -> list[Node]:
    return graph.walk([term], lambda node: not is_leaf(node))


def _is_short(nodes: list[Node], most_cost: float) -> bool:
    """Whether these nodes, arguments first, make one elementwise expression that is short when written as a tree."""
    sizes: dict[Node, int] = {}
    for node in nodes:
        if not (node.op in _VIEWS or (node.op in OPS and OPS[node.op].cost <= most_cost)):
            return False
        sizes[node] = 1 + sum(sizes.get(arg, 0) for arg in node.args)
    return max(sizes.values(), default=0) <= _MOST_OPERATIONS


def is_read(node: Node) -> bool:
    """Whether an expression of one point ends at this node."""
    return node.op == "input" or node.axes == UNIFORM


def is_pointwise(node: Node) -> bool:
    """Whether any work-item can compute any entry for any point, straight from the inputs."""
    return _is_short(graph.walk([node], lambda each: not is_read(each)), float("inf"))


def _suits(term: Node, staged: list[Node]) -> bool:
    is_wide = term.axes == PAIR and term.dtype.is_float and term.width >= LEAST_WIDTH
    can_stage = all(leaf.dtype == term.dtype and is_pointwise(leaf) for leaf in staged)
    return is_wide and _is_short(_inner(term), _MOST_COST) and can_stage and len(staged) <= _MOST_COLUMN_VECTORS


def staged_for_contraction(term: Node) -> list[Node]:
    return [leaf for leaf in leaves(term) if leaf.axes == COLUMN]


def is_contraction(node: Node) -> bool:
    """Whether the node is a sum over the vector axis that needs nothing else of its pair."""
    if node.op != "reduce" or node.attr != "add":
        return False
    (term,) = node.args
    return _suits(term, staged_for_contraction(term)) and all(leaf.axes != PAIR for leaf in leaves(term))


def staged_for_sum(term: Node) -> list[Node]:
    return [leaf for leaf in leaves(term) if leaf.axes == COLUMN and leaf.width > 1]


def held_for_sum(term: Node) -> list[Node]:
    """The scalars that the column loop leaves for a wide term."""
    return [leaf for leaf in leaves(term) if leaf.axes & COLUMN and leaf.width == 1]


def is_wide_sum(term: Node) -> bool:
    return _suits(term, staged_for_sum(term)) and all(leaf.dtype == term.dtype for leaf in held_for_sum(term))


class Bilinear(NamedTuple):
    """A contraction as the dot product of `first` and `second`, one a row's and the other a column's.

    They are in the order of the formula, which a transposition keeps. A "distance" is that of the two, and an "offset"
    is their dot product less the sum of `offset`, which belongs to one point.
    """

    kind: Literal["dot", "distance", "offset"]
    first: Node
    second: Node
    offset: Node | None = None
    scales: tuple[Node, ...] = ()  # Numbers that multiply the result.
    is_centred: bool = True  # Whether a distance may be taken from a centre that depends on other points.

    @property
    def difference(self) -> Node | None:
        return sub(self.first, self.second) if self.kind == "distance" else None

    @property
    def row(self) -> Node:
        return self.first if self.first.axes == ROW else self.second

    @property
    def column(self) -> Node:
        return self.second if self.first.axes == ROW else self.first


def _are_opposite(first: Node, second: Node, width: int) -> bool:
    fit = all(side.width == width and side.dtype == DType.FLOAT32 and is_pointwise(side) for side in (first, second))
    return fit and {first.axes, second.axes} == {ROW, COLUMN}


def is_difference(node: Node) -> bool:
    return node.op == "sub" and _are_opposite(node.args[0], node.args[1], node.width)


def _unscaled(node: Node) -> tuple[Node, tuple[Node, ...]]:
    """The rewrites put a factor that all pairs share last."""
    if node.op == "mul" and (node.args[1].axes, node.args[1].width) == (UNIFORM, 1):
        return node.args[0], node.args[1:]
    return node, ()


def bilinear(contraction: Node) -> Bilinear | None:
    term, scales = _unscaled(contraction.args[0])
    if term.op not in ("mul", "square"):
        return None
    first, second = term.args[0], term.args[-1]
    if first.op == "mul" and second.axes == UNIFORM and _are_opposite(first.args[0], first.args[1], term.width):
        first, second = mul(first.args[0], second), first.args[1]
    difference, lengths = _unscaled(first)
    if first is second and is_difference(difference):
        return Bilinear("distance", difference.args[0], difference.args[1], scales=scales + 2 * lengths)
    if _are_opposite(first, second, term.width):
        return Bilinear("dot", first, second, scales=scales)
    # Multiplying out a difference costs the rounding of what is subtracted, which an estimate has anyway.
    if is_difference(second) and second.args[1].op == "estimate" and _are_opposite(first, second.args[0], term.width):
        return Bilinear("offset", first, second.args[0], mul(first, second.args[1]), scales)
    return None


def stored_half(node: Node) -> Node | None:
    """The array of float16 or bfloat16 whose entries these are, or a slice of which."""
    while node.op in ("extract", "cast") and node.args[0].dtype == node.dtype:
        node = node.args[0]
    return node if node.op == "input" and node.attr.storage in HALVES else None


class MatmulShape(NamedTuple):
    """Part of a wide term: a pair's `weight` times a `vector`, which is a column's or a difference from a column."""

    term: Node
    weight: Node
    vector: Node


def products(term: Node) -> tuple[list[MatmulShape], Node | None]:
    """A wide term as matrix products, and the rest of it if there is any."""
    found, rest = [], []
    stack: list[tuple[tuple[Node, ...], Node]] = [((), term)]
    while stack:
        factors, node = stack.pop()
        args = [arg.args[0] if arg.op == "expand" and arg.args[0].width == 1 else arg for arg in node.args]
        scalars, vectors = [arg for arg in args if arg.width == 1], [arg for arg in args if arg.width > 1]
        minus = graph.constant(-1, node.dtype)
        if node.axes == PAIR and node.op == "mul" and len(scalars) == len(vectors) == 1:
            stack.append(((*factors, *scalars), vectors[0]))
        elif node.axes == PAIR and node.op == "neg":
            stack.append(((*factors, minus), node.args[0]))
        elif node.op in ("add", "sub") and not scalars and all(arg.axes == PAIR for arg in vectors):
            stack += [(factors, vectors[0]), ((*factors, minus) if node.op == "sub" else factors, vectors[1])]
        elif node.op == "fma" and (args[0].axes | args[1].axes) == args[2].axes == PAIR and len(scalars) <= 1:
            stack += [(factors, mul(*args[:2])), (factors, node.args[2])]
        else:
            weight = functools.reduce(mul, factors) if factors else None
            part = node if weight is None else mul(weight, node)
            is_column = node.axes == COLUMN and node.dtype == DType.FLOAT32 and is_pointwise(node)
            if weight is not None and weight.axes == PAIR and (is_column or is_difference(node)):
                found.append(MatmulShape(part, weight, node))
            else:
                rest.append(part)
    remainder = functools.reduce(add, rest) if rest else None
    parts = [product.term for product in found] + ([remainder] if remainder else [])
    if not found or any(part.width != term.width or not is_wide_sum(part) for part in parts):
        return [], term
    # Only the monoid can compute its exponential, and may still change it after the column has passed.
    is_monoids = any(leaf.op == "term" for leaf in leaves(term))
    if is_monoids and (remainder or len(found) > 1 or found[0].weight.op != "term" or found[0].vector.axes == PAIR):
        return [], term
    return found, remainder


def deciding(conditions: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """What a mask, a comparison, an index or a rounding depends on, where a small error can make a large one."""
    roots = list(conditions)
    for node in nodes:
        if node.op == "check" or (node.op == "cast" and not node.dtype.is_float):
            roots += node.args
        elif node.op in OPS:
            roots += [arg for arg, care in zip(node.args, OPS[node.op].care, strict=False) if care == Care.EXACT]
            roots += node.args if node.op == "sign" else ()
    return set(graph.walk(roots))
