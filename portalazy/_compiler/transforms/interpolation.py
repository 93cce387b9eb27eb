"""Polynomial interpolation in a box, as Programs.

A box has a centre and a half-side for each axis. Its *proxies* are a grid with `order` knots along an axis. A smooth
function anywhere in the box is nearly a fixed combination of its values at the proxies. Used one way, that turns sums
at the proxies into sums at the box's points. Used the other way, it moves the points' weights to the proxies.
"""

import functools
import itertools
from functools import cache

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.ops import div, mul, sub
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.ir.promotion import cast
from portalazy._compiler.ir.vector_ops import MatmulShape, concat, contract, extract, reduce

Orders = tuple[int, ...]  # The number of knots along each axis.
Floats = NDArray[np.float64]


def denominator(order: int) -> int:
    """The power of two of whose inverse each knot is a multiple."""
    return 2 << (order**2 - 1).bit_length()


@cache
def knots(order: int) -> Floats:
    """Chebyshev's nodes in [-1, 1], rounded to a few bits.

    A box can then be chosen so that its proxies are floats. Rounded proxies would spoil a box far from the origin.
    """
    nodes = -np.cos(np.pi * (np.arange(order) + 0.5) / order)
    return np.asarray(np.round(nodes * denominator(order)) / denominator(order))


@cache
def barycentric_weights(order: int) -> Floats:
    gaps = knots(order)[:, None] - knots(order) + np.eye(order)
    return 1 / gaps.prod(1)  # type: ignore[no-any-return]


@cache
def grid(orders: Orders, length: int) -> Floats:
    """The proxies of the box [-1, 1], with the last axis varying fastest. The last is repeated up to `length`."""
    points = np.array(list(itertools.product(*map(knots, orders))))
    return np.pad(points, ((0, length - len(points)), (0, 0)), "edge")


@cache
def lines(orders: Orders) -> Floats:
    """A row for each line of proxies along the last axis, which picks its knots on the other axes for `transfer`."""
    picks = itertools.product(*(np.diag(barycentric_weights(order)) for order in orders[:-1]))
    return np.array([np.concatenate([[], *each]) for each in picks])


@cache
def transfer(orders: Orders, coordinates: DType, dtype: DType, width: int, to_proxies: bool) -> Program:
    """The Program that moves `width` values between points and the proxies of their box. Each batch entry is a box.

    Its pairs are those of a point and a line of proxies, whose values make one vector. Its inputs are the points, the
    box, the `lines`, and the values: weights at the points if `to_proxies`, and else sums at the proxies.
    """
    dimensions, (of_points, of_lines) = len(orders), (COLUMN, ROW) if to_proxies else (ROW, COLUMN)
    points = graph.array_input(0, coordinates.label, dimensions, of_points)
    box = graph.array_input(1, coordinates.label, 2 * dimensions, UNIFORM)
    picks = graph.array_input(2, dtype.label, sum(orders[:-1]), of_lines)
    centre, half = extract(box, 0, dimensions), extract(box, dimensions, dimensions)
    scaled = mul(cast(sub(points, centre), dtype), div(1, cast(half, dtype)))
    *across, along = (_products_but_one(extract(scaled, axis, 1), order) for axis, order in enumerate(orders))
    along = mul(along, concat(*(graph.constant(weight, dtype) for weight in barycentric_weights(orders[-1]))))
    if to_proxies:
        value = contract(along, graph.array_input(3, dtype.label, width, COLUMN), MatmulShape(along.width, 1, width))
    else:
        sums = graph.array_input(3, dtype.label, along.width * width, COLUMN)
        value = contract(along, sums, MatmulShape(1, along.width, width))
    factors = [reduce(mul(each, extract(picks, sum(orders[:axis]), each.width))) for axis, each in enumerate(across)]
    return program(Fold(Sum(), (functools.reduce(mul, [*factors, value]),)))


def _products_but_one(t: Node, order: int) -> Node:
    """For each knot, the product of `t`'s distances from all the others: Lagrange's polynomial, but for its scale."""
    gaps = [sub(t, float(knot)) for knot in knots(order)]
    if order == 1:
        return graph.constant(1, t.dtype)
    before, after = list(itertools.accumulate(gaps[:-1], mul)), list(itertools.accumulate(gaps[:0:-1], mul))[::-1]
    return concat(after[0], *map(mul, before[:-1], after[1:]), before[-1])
