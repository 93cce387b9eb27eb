"""Finds the contractions and wide sums that are true matrix products, and so can run on tensor cores.

A register tile takes any short term (see matmul.py). Tensor cores only multiply an entry of one matrix by an entry of
another, so the term must first be written in that form.
"""

import functools
from collections.abc import Iterable
from typing import Literal, NamedTuple

from portalazy._compiler.analysis.matmul import GPU_RULES, is_computed_from_inputs, is_wide_sum, leaves
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import HALVES, DType
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, UNIFORM, Node
from portalazy._compiler.ir.op_facts import Care
from portalazy._compiler.ir.ops import ELEMENTWISE_OPS, add, mul, sub


class Bilinear(NamedTuple):
    """A contraction written with the dot product of `first` and `second`, of which one is a row's and one a column's.

    A "dot" is that product. A "distance" is the squared distance between the two. An "offset" is their dot product
    minus the sum of `offset`, which belongs to one point. The two are in the formula's order, which a transposition
    keeps.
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


def _are_row_and_column(first: Node, second: Node, width: int) -> bool:
    fit = all(
        side.width == width and side.dtype == DType.FLOAT32 and is_computed_from_inputs(side)
        for side in (first, second)
    )
    return fit and {first.axes, second.axes} == {ROW, COLUMN}


def is_difference(node: Node) -> bool:
    """Whether the node is a row's vector minus a column's, or the reverse."""
    return node.op == "sub" and _are_row_and_column(node.args[0], node.args[1], node.width)


def _unscaled(node: Node) -> tuple[Node, tuple[Node, ...]]:
    """Split off a scalar factor that all pairs share. The simplifier puts such a factor last."""
    if node.op == "mul" and (node.args[1].axes, node.args[1].width) == (UNIFORM, 1):
        return node.args[0], node.args[1:]
    return node, ()


def form_of(contraction: Node) -> Bilinear | None:
    """The contraction as a matrix product, or None if it is not one."""
    term, scales = _unscaled(contraction.args[0])
    if term.op not in ("mul", "square"):
        return None
    first, second = term.args[0], term.args[-1]
    if first.op == "mul" and second.axes == UNIFORM and _are_row_and_column(first.args[0], first.args[1], term.width):
        first, second = mul(first.args[0], second), first.args[1]
    difference, lengths = _unscaled(first)
    if first is second and is_difference(difference):
        return Bilinear("distance", difference.args[0], difference.args[1], scales=scales + 2 * lengths)
    if _are_row_and_column(first, second, term.width):
        return Bilinear("dot", first, second, scales=scales)
    # Multiplying out a difference costs the rounding of what is subtracted, which an estimate has anyway.
    if (
        is_difference(second)
        and second.args[1].op == "estimate"
        and _are_row_and_column(first, second.args[0], term.width)
    ):
        return Bilinear("offset", first, second.args[0], mul(first, second.args[1]), scales)
    return None


def stored_half(node: Node) -> Node | None:
    """The float16 or bfloat16 input that the node reads, whole or in part, or None if it is anything else."""
    while node.op in ("extract", "cast") and node.args[0].dtype == node.dtype:
        node = node.args[0]
    return node if node.op == "input" and node.attr.storage in HALVES else None


class MatrixProduct(NamedTuple):
    """Part of a wide term: a pair's `weight` times a `vector`, which is a column's or a difference from a column."""

    term: Node
    weight: Node
    vector: Node


def products(term: Node) -> tuple[list[MatrixProduct], Node | None]:
    """Split the term of a wide sum into matrix products, and a remainder or None."""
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
            is_column = node.axes == COLUMN and node.dtype == DType.FLOAT32 and is_computed_from_inputs(node)
            if weight is not None and weight.axes == PAIR and (is_column or is_difference(node)):
                found.append(MatrixProduct(part, weight, node))
            else:
                rest.append(part)
    remainder = functools.reduce(add, rest) if rest else None
    parts = [product.term for product in found] + ([remainder] if remainder else [])
    if not found or any(part.width != term.width or not is_wide_sum(part, GPU_RULES) for part in parts):
        return [], term
    # A "term" node is a softmax's exponential. Only the monoid can compute it, and may rescale it at a later column.
    has_exponential = any(leaf.op == "term" for leaf in leaves(term, GPU_RULES))
    if has_exponential and (
        remainder or len(found) > 1 or found[0].weight.op != "term" or found[0].vector.axes == PAIR
    ):
        return [], term
    return found, remainder


def error_sensitive(conditions: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """The nodes that a mask, a comparison, an index or a rounding depends on. A small error there makes a large one."""
    roots = list(conditions)
    for node in nodes:
        if node.op == "check" or (node.op == "cast" and not node.dtype.is_float):
            roots += node.args
        elif node.op in ELEMENTWISE_OPS:
            roots += [
                arg for arg, care in zip(node.args, ELEMENTWISE_OPS[node.op].care, strict=False) if care == Care.EXACT
            ]
            roots += node.args if node.op == "sign" else ()
    return set(graph.walk(roots))
