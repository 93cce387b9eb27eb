"""The operations that move or combine values along the vector axis, and their derivatives."""

import math
from typing import NamedTuple

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node, constant, make
from portalazy._compiler.ir.ops import either, eq, mul, ne, where
from portalazy._compiler.ir.promotion import common_dtype, promote

_LONGEST_PLAIN_SUM = 512
_SHORTEST_SUM_BLOCK = 128  # After each block a register tile goes through memory, which shorter ones would not repay.
NORM = "norm"  # The attribute of a "sqrt" node that is the Euclidean norm of a vector.


class MatmulShape(NamedTuple):
    """A (rows x inner) matrix times an (inner x columns) one. All are flat and row-major, unless flipped."""

    rows: int
    inner: int
    columns: int
    left_flipped: bool = False
    right_flipped: bool = False

    @property
    def left_strides(self) -> tuple[int, int]:
        """The left matrix's strides along its rows, then along the inner axis."""
        return (1, self.rows) if self.left_flipped else (self.inner, 1)

    @property
    def right_strides(self) -> tuple[int, int]:
        """The right matrix's strides along its columns, then along the inner axis."""
        return (self.inner, 1) if self.right_flipped else (1, self.columns)


class Permutation(NamedTuple):
    """Reads a vector as a row-major tensor of `shape`, and lays its axes out in `order`, as NumPy's `transpose`."""

    shape: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def inverse(self) -> "Permutation":
        places = tuple(map(self.order.index, range(len(self.order))))
        return Permutation(tuple(self.shape[axis] for axis in self.order), places)

    @property
    def digits(self) -> list[tuple[int, int, int]]:
        """A `(step, size, stride)` per axis. Entry k comes from the index `sum(k // step % size * stride)`."""
        sizes = self.inverse.shape
        return [
            (math.prod(sizes[place + 1 :]), self.shape[axis], math.prod(self.shape[axis + 1 :]))
            for place, axis in enumerate(self.order)
        ]

    def source(self, index: int) -> int:
        return sum(index // step % size * stride for step, size, stride in self.digits)


def expand(x: Node, width: int) -> Node:
    """A scalar repeated `width` times. A vector of that width is returned as it is."""
    return x if x.width == width else make("expand", (x,), x.dtype, width)


def iota(width: int) -> Node:
    """The vector 0, 1, ..., width - 1."""
    return make("iota", (), DType.INT64, width)


def extract(x: Node, start: int, width: int) -> Node:
    """`x[start : start + width]`."""
    if x.op == "extract":
        x, start = x.args[0], start + x.attr
    return x if width == x.width else make("extract", (x,), x.dtype, width, start)


def concat(*parts: Node) -> Node:
    dtype = common_dtype(parts)
    promoted = [promote(part, dtype) for part in parts]
    # Flattened, or a vector built by repeated concatenation would be copied at each step.
    args = tuple(arg for part in promoted for arg in (part.args if part.op == "concat" else (part,)))
    return args[0] if len(args) == 1 else make("concat", args, dtype, sum(arg.width for arg in args))


def permute(x: Node, shape: tuple[int, ...], order: tuple[int, ...]) -> Node:
    moving = [axis for axis in order if shape[axis] > 1]
    if moving == sorted(moving) or x.width == 1:
        return x
    permutation = Permutation(shape, order)
    if x.op == "permute" and x.attr == permutation.inverse:
        return x.args[0]
    return make("permute", (x,), x.dtype, x.width, permutation)


def reduce(x: Node, combine: str = "add") -> Node:
    """Combine a vector's entries by `add`, `minimum` or `maximum`."""
    x = promote(x, common_dtype([x], DType.INT64))
    return x if x.width == 1 else make("reduce", (x,), x.dtype, 1, combine)


def sum_block(count: int) -> int:
    """The block length, a power of two, in which a long sum is added up to limit its error. 0 for a short sum."""
    return max(_SHORTEST_SUM_BLOCK, 1 << count.bit_length() // 2) if count > _LONGEST_PLAIN_SUM else 0


def position(x: Node, combine: str) -> Node:
    """The first index of a vector's `minimum` or `maximum`. NaN wins, as in torch."""
    wins = either(eq(x, reduce(x, combine)), ne(x, x))
    return reduce(where(wins, iota(x.width), x.width), "minimum")


def contract(left: Node, right: Node, product: MatmulShape) -> Node:
    """The matrix product of two vectors that hold matrices."""
    dtype = common_dtype([left, right], DType.INT64)
    args = (promote(left, dtype), promote(right, dtype))
    if product.inner == 1 and 1 in (product.rows, product.columns):
        return mul(*args)
    return make("contract", args, dtype, product.rows * product.columns, product)


def vector_under_norm(node: Node) -> Node | None:
    """The x of `norm(x)`. Its adjoint is that of the norm times a unit vector, which stays in the range of floats."""
    if (node.op, node.attr) != ("sqrt", NORM):
        return None
    squares = node.args[0].args[0] if node.args[0].op == "reduce" else node.args[0]
    return squares.args[0] if squares.op == "square" else None


def extract_derivative(g: Node, y: Node, x: Node) -> tuple[Node]:
    zero = constant(-0.0, g.dtype)  # Unlike 0.0, this changes no sum, so compilers drop the addition.
    before, after = y.attr, x.width - y.attr - y.width
    return (concat(*(part for part in (expand(zero, before), expand(g, y.width), expand(zero, after)) if part.width)),)


def concat_derivative(g: Node, y: Node, *parts: Node) -> tuple[Node, ...]:
    adjoints, start = [], 0
    for part in parts:
        adjoints.append(g if g.width == 1 else extract(g, start, part.width))
        start += part.width
    return tuple(adjoints)


def reduce_derivative(g: Node, y: Node, x: Node) -> tuple[Node]:
    return (g if y.attr == "add" else where(eq(iota(x.width), position(x, y.attr)), g, 0),)


def contract_derivative(g: Node, y: Node, left: Node, right: Node) -> tuple[Node, Node]:
    rows, inner, columns, left_flipped, right_flipped = y.attr
    g = expand(g, y.width)
    if left_flipped:
        to_left = contract(right, g, MatmulShape(inner, columns, rows, right_flipped, True))
    else:
        to_left = contract(g, right, MatmulShape(rows, columns, inner, False, not right_flipped))
    if right_flipped:
        to_right = contract(g, left, MatmulShape(columns, rows, inner, True, left_flipped))
    else:
        to_right = contract(left, g, MatmulShape(inner, rows, columns, not left_flipped, False))
    return to_left, to_right
