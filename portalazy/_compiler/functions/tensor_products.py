"""Vectors read as small row-major tensors: their contractions and Kronecker products."""

import math

from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.vector_ops import MatmulShape, contract, permute

Sizes = tuple[int, ...]


def tensordot(
    a: Node, b: Node, a_shape: Sizes, b_shape: Sizes, a_summed: Sizes, b_summed: Sizes, places: Sizes | None = None
) -> Node:
    """NumPy's `tensordot`. The result has the remaining axes of `a`, then those of `b`; axis k moves to `places[k]`."""
    a_kept, b_kept = _kept_axes(a, a_shape, a_summed), _kept_axes(b, b_shape, b_summed)
    inner = _picked(a_shape, a_summed)
    if inner != _picked(b_shape, b_summed):
        raise ValueError(f"Axes of sizes {inner} cannot be contracted with axes of sizes {_picked(b_shape, b_summed)}.")
    rows, columns = _picked(a_shape, a_kept), _picked(b_shape, b_kept)
    left, left_flipped = _as_matrix(a, a_shape, a_kept, a_summed)
    right, right_flipped = _as_matrix(b, b_shape, b_summed, b_kept)
    sizes = MatmulShape(math.prod(rows), math.prod(inner), math.prod(columns), left_flipped, right_flipped)
    product = contract(left, right, sizes)
    if places is None:
        return product
    axes = range(len(rows + columns))
    if sorted(places) != list(axes):
        raise ValueError(f"{places} is not a permutation of the result's {len(axes)} axes.")
    return permute(product, rows + columns, tuple(map(places.index, axes)))


def kron(a: Node, b: Node, a_shape: Sizes, b_shape: Sizes) -> Node:
    if len(a_shape) != len(b_shape):
        raise ValueError(
            f"A Kronecker product needs shapes with as many axes, not {a_shape} and {b_shape}: pad with 1."
        )
    count = 2 * len(a_shape)
    return tensordot(a, b, a_shape, b_shape, (), (), (*range(0, count, 2), *range(1, count, 2)))


def _picked(shape: Sizes, axes: Sizes) -> Sizes:
    return tuple(shape[axis] for axis in axes)


def _kept_axes(x: Node, shape: Sizes, summed: Sizes) -> Sizes:
    if math.prod(shape) != x.width or any(size < 1 for size in shape):
        raise ValueError(f"A vector of length {x.width} is not a tensor of shape {shape}.")
    kept = tuple(axis for axis in range(len(shape)) if axis not in summed)
    if len(kept) + len(summed) != len(shape):
        raise ValueError(f"{summed} are not distinct axes of a tensor of shape {shape}, counted from 0.")
    return kept


def _as_matrix(x: Node, shape: Sizes, rows: Sizes, columns: Sizes) -> tuple[Node, bool]:
    """The tensor as a matrix, and whether that is column-major, which a product can read without a copy."""
    straight = permute(x, shape, rows + columns)
    return (x, True) if straight is not x and permute(x, shape, columns + rows) is x else (straight, False)
