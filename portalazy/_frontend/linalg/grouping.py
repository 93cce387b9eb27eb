"""Lays out the arrays of a solve so that the right-hand sides which share a matrix are the columns of one system."""

import math
from typing import Any

from portalazy._frontend.linalg.operators import LinearOperator


class Grouping:
    """Converts between arrays (..., N, E) and arrays (B, n, C), for B distinct matrices of n unknowns each.

    The B matrices have the shape `shape`: first the E columns if each has a matrix of its own, and then the batch.
    """

    def __init__(self, xp: Any, operator: LinearOperator, b: Any) -> None:
        self._xp, self.batch = xp, operator.batch
        points, width = b.shape[-2:]
        by_column = not operator.takes_any_width and not operator.couples_columns
        self.shape = (width if by_column else 1, *self.batch)
        self.count: int = math.prod(self.shape)
        self.unknowns: int = points * (width if operator.couples_columns else 1)
        batch_axes = [axis for axis, size in enumerate(self.batch, -2 - len(self.batch)) if size != 1]
        self._leading = (*[-1] * by_column, *batch_axes, -2, *[-1] * operator.couples_columns)

    def fits(self, array: Any) -> bool:
        """Whether the array has a vector for each of the matrices. One of an earlier vmap may have had more axes."""
        sizes = zip(reversed(self.batch), reversed(array.shape[:-2]), strict=False)
        return len(self.batch) <= array.ndim - 2 and all(own in (1, size) for own, size in sizes)

    def _moved(self, array: Any) -> Any:
        return self._xp.moveaxis(array, self._leading, tuple(range(len(self._leading))))

    def grouped(self, array: Any) -> Any:
        return self._moved(array).reshape((self.count, self.unknowns, -1))

    def ungrouped(self, grouped: Any, shape: tuple[int, ...]) -> Any:
        """The array of this shape for which the method `grouped` gives this one."""
        others = [size for axis, size in enumerate(shape, -len(shape)) if axis not in self._leading]
        moved = grouped.reshape((*(shape[axis] for axis in self._leading), *others))
        return self._xp.moveaxis(moved, tuple(range(len(self._leading))), self._leading)
