"""Reads chosen entries of a system's matrix, which is how its preconditioner is made without any product."""

from functools import cache
from typing import Any

import numpy as np

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._frontend.evaluation import at_pairs, mask_planning
from portalazy._frontend.inputs.arrays import dtype_of_formula
from portalazy._frontend.inputs.formula import Formula, Frame, apply
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.patterns import Condition
from portalazy._frontend.inputs.variables import variable
from portalazy._frontend.linalg.formula_operators import TIMES
from portalazy._frontend.linalg.grouping import Grouping

_ROUNDINGS = 32  # The error of an entry, once a factor of low rank has been subtracted from it.


class Entries:
    """The B matrices S K S of a Grouping, for a scalar formula K, and diagonal matrices S made of `scales` (B, N).

    Indices are NumPy arrays. Everything else is on the device of the formula, and in the dtype of the solve.
    """

    def __init__(self, library: Library, matrix: Formula, grouping: Grouping, scales: Any, dtype: str) -> None:
        self.library, self.count, self.size, self.dtype = library, grouping.count, grouping.unknowns, dtype
        self.shape, self.memory = grouping.shape, library.admit(scales)[2]
        is_wide = dtype_of_formula(library, matrix) in ("float64", "complex128")
        self.rounding = _ROUNDINGS * float(np.finfo(np.float64 if is_wide else np.float32).eps)
        scales = scales.reshape((*self.shape, self.size, 1))
        by_row, by_column = (variable(library, scales, axis) for axis in (0, 1))
        self.formula = apply(TIMES, [apply(TIMES, [matrix, by_row]), by_column])
        # Once its patterns are conditions, and its stored values are tables, only arrays of points need picking from.
        planned = mask_planning.plan_mask(library, [self.formula], self.formula.frame, None)
        (self._value,), self._conditions, *_ = planned

    def diagonal(self) -> Any:
        """The real parts of the diagonal, as (B, N)."""
        return self._dense(self.shape, None, None, 1, self.size)[..., 0, :].real

    def rows(self, chosen: Any) -> Any:
        """Whole rows, as (B, k, N), for indices (B, k)."""
        rows = self.memory.adopt(chosen.reshape((*self.shape, -1)))
        return self._dense(self.shape, rows, None, chosen.shape[-1], self.size)

    def blocks(self, chosen: Any) -> Any:
        """Square blocks, as (c, B, k, k), for indices (c, B, k) that choose both their rows and their columns."""
        points, width = self.memory.adopt(chosen.reshape((len(chosen), *self.shape, -1))), chosen.shape[-1]
        return self._dense((len(chosen), *self.shape), points, points, width, width).reshape((*chosen.shape, width))

    def _dense(self, batch: tuple[int, ...], rows: Any, columns: Any, height: int, width: int) -> Any:
        """The entries at these indices. Columns of None are all of them, and rows of None are those of the columns."""
        frame = Frame(batch, height, width, self.memory)

        def picked(whole: Formula) -> Formula:
            node, leaves = _with_a_slot_per_leaf(whole.node, rows is None)
            values = []
            for leaf in leaves:
                value, chosen = whole.values[leaf.attr.slot], {ROW: rows, COLUMN: columns}.get(leaf.axes)
                values.append(value if chosen is None else self.library.gather(value, chosen))
            return Formula(node.handle, tuple(values), frame)

        mask = tuple(Condition(picked(holds)) for holds in self._conditions)
        found = at_pairs.dense(self.library, picked(self._value)._replace(frame=frame._replace(mask=mask)))
        found = found if self.library.admit(found)[1] == self.dtype else self.library.converted(found, self.dtype)
        return found.reshape((-1, height, width))


@cache
def _with_a_slot_per_leaf(root: Node, rows_are_columns: bool) -> tuple[Node, list[Node]]:
    """A graph in which no two inputs share a slot, and the old input of each slot."""
    leaves = graph.inputs([root])
    slots = {leaf: slot for slot, leaf in enumerate(leaves)}

    def moved(leaf: Node) -> Node:
        return graph.moved_input(leaf, slots[leaf], COLUMN if rows_are_columns and leaf.axes == ROW else leaf.axes)

    return graph.replace_inputs([root], moved)[0], leaves
