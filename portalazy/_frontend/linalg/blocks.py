"""`portalazy.block`: an operator whose blocks are lazy matrices, operators and arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from portalazy._frontend.inputs.pair_arrays import listed_variable
from portalazy._frontend.linalg.lazy_operators import (
    Change,
    LazyOperator,
    LazyProduct,
    as_part,
    is_scalar,
    matrices_of,
    row_sums,
)
from portalazy._frontend.linalg.operators import Block, LinearOperator, concatenated, times_blocks
from portalazy._frontend.symbolic import Symbolic


def block(rows: Sequence[Sequence[Any]]) -> LazyOperator[Any]:
    """An operator made of blocks, given as a list of rows. It has all that a product of lazy matrices has.

    A block is a scalar lazy matrix, an operator, an array (..., M, N), a sparse matrix, or None for zeros. One at least
    is lazy. Batch axes broadcast, and nothing is copied.

    >>> import numpy as np
    >>> from portalazy.numpy import Vi, Vj
    >>> x, ones = np.array([[1.0], [2.0]]), np.ones((2, 1))
    >>> block([[Vi(x) * Vj(x), ones], [ones.T, None]]).dense().tolist()
    [[1.0, 2.0, 1.0], [2.0, 4.0, 1.0], [1.0, 1.0, 0.0]]
    """
    if not isinstance(rows, (list, tuple)) or not all(isinstance(row, (list, tuple)) for row in rows):
        raise TypeError("block takes a list of rows, each a list of blocks, as in block([[A, B], [C, None]]).")
    lazies = [each for row in rows for each in row if isinstance(each, (Symbolic, LazyOperator))]
    if not lazies:
        raise TypeError(
            "block needs a lazy matrix or an operator among its blocks. To make an array one, write Vij(A)."
        )
    made: LazyBlock = matrices_of(lazies[0])[0]._library.operate(_block, lazies[0], rows)
    return made


def _block(lazy: Any, rows: Sequence[Sequence[Any]]) -> LazyBlock:
    model = matrices_of(lazy)[0]
    return LazyBlock(*([None if each is None else as_part(model, each) for each in row] for row in rows))


def _common_size(blocks: Sequence[Any], axis: int, number: int) -> int:
    """The height of the blocks in a row, for `axis` -2, or the width of those in a column, for -1."""
    line, size = ("row", "height") if axis == -2 else ("column", "width")
    present = [each for each in blocks if each is not None]
    if not present:
        raise ValueError(f"Every block in {line} {number} is None, so its {size} is unknown. Give an array of zeros.")
    if any(each.shape[axis] != present[0].shape[axis] for each in present):
        shapes = ", ".join(str(each.shape) for each in present)
        raise ValueError(f"The blocks in {line} {number} must have one {size}, but their shapes are {shapes}.")
    return present[0].shape[axis]  # type: ignore[no-any-return]


class LazyBlock(LazyOperator):
    """What `block` returns. Its `_parts` are the rows, each a list of blocks and Nones."""

    def __init__(self, *rows: Sequence[Any]) -> None:
        if len({len(row) for row in rows}) > 1:
            raise ValueError(
                f"Each row needs the same number of blocks, not {[len(row) for row in rows]}. Write None for zeros."
            )
        self._hold([list(row) for row in rows])
        for part in self._present_parts():
            if not is_scalar(part):
                raise ValueError(f"A block has one number for each pair, and this one has the shape {part.shape}.")
        self._sizes()  # It raises if they disagree.

    def __repr__(self) -> str:
        return f"LazyBlock({len(self._parts)} x {len(self._parts[0])} blocks, shape={self.shape}, dtype={self.dtype})"

    def _heights(self) -> tuple[int, ...]:
        return tuple(_common_size(row, -2, number) for number, row in enumerate(self._parts))

    def _widths(self) -> tuple[int, ...]:
        return tuple(_common_size(column, -1, number) for number, column in enumerate(zip(*self._parts, strict=True)))

    def _places(self) -> tuple[tuple[int, int], ...]:
        """The row and the column of each of `_present_parts`."""
        return tuple((i, j) for i, row in enumerate(self._parts) for j, part in enumerate(row) if part is not None)

    def _present_parts(self) -> Sequence[Any]:
        return [part for row in self._parts for part in row if part is not None]

    @property
    def _xp(self) -> Any:
        return self._matrices()[0]._library.xp

    def _sizes(self) -> tuple[int, int]:
        return sum(self._heights()), sum(self._widths())

    def _with_parts(self, change: Change) -> Self:
        return type(self)(*([None if part is None else change(part) for part in row] for row in self._parts))

    def _transposed(self) -> LazyOperator:
        return LazyBlock(*zip(*self._with_parts_transposed(), strict=True))

    def _with_parts_transposed(self) -> list[list[Any]]:
        return [[None if part is None else part.t() for part in row] for row in self._parts]

    def _times(self, columns: Any, options: dict[str, Any]) -> Any:
        products = [partial(part.matvec, **options) for part in self._present_parts()]
        return times_blocks(self._xp, products, self._places(), self._widths(), columns)

    def _assembled(self, parts: tuple[LinearOperator, ...]) -> LinearOperator:
        return Block(parts, self._places(), self._heights(), self._widths(), self._xp)

    def _identity(self, size: int) -> Any:
        """The identity as a sparse lazy matrix. Its integers leave the dtype of a product as it is."""
        model = self._matrices()[0]
        memories = (each.frame.memory for each in self._formulas())
        memory = next(filter(None, memories), None) or model._library.default_memory()
        ones, indices = memory.adopt(np.ones(size, np.int64)), np.tile(np.arange(size), (2, 1))
        return model._of(listed_variable(model._library, ones, indices, (size, size), vector=False))

    def _submatrix(self, rows: Any, columns: Any) -> LazyOperator:
        # The chosen points may come from any blocks in any order, so they are picked from the whole product.
        height, width = self._sizes()
        return LazyProduct(self._identity(height)[rows, :], self, self._identity(width)[:, columns])

    def _row_sums(self, group: Any) -> Any:
        sums = [sum(row_sums(part, group) for part in row if part is not None) for row in self._parts]
        return concatenated(self._xp, sums, -2)

    def _zeros(self, like: Any, height: int, width: int) -> Any:
        return self._xp.broadcast_to(self._xp.zeros_like(like.reshape(-1)[:1].sum()), (height, width))

    def _dense(self) -> Any:
        found = dict(zip(self._places(), (part.dense() for part in self._present_parts()), strict=True))
        like, rows = next(iter(found.values())), []
        for i, height in enumerate(self._heights()):
            row = [found.get((i, j), self._zeros(like, height, width)) for j, width in enumerate(self._widths())]
            rows.append(concatenated(self._xp, row, -1))
        return concatenated(self._xp, rows, -2)

    def _diagonal(self) -> Any:
        diagonals, top = [], 0
        for row, height in zip(self._parts, self._heights(), strict=True):
            left = 0
            for part, width in zip(row, self._widths(), strict=True):
                start, end = max(top, left), min(top + height, left + width)
                if start < end and part is not None:
                    diagonals.append(part[..., start - top : end - top, start - left : end - left].diagonal())
                elif start < end:
                    diagonals.append(end - start)
                left += width
            top += height
        # The sums of no rows have the batch shape, the dtype and the device that the result needs.
        empty = [row_sums(part[..., :0, :], None) for part in self._present_parts()]
        filled = [each if hasattr(each, "shape") else self._zeros(empty[0], each, 1) for each in diagonals]
        return concatenated(self._xp, [*empty, *filled], -2)
