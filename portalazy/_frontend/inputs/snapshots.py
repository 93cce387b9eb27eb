"""Freezes a formula's patterns and sparse matrices, for work that reads them several times, such as a solve.

Those that users hold read their arrays again at each reduction, so a gradient could otherwise see a later edit.
"""

from collections.abc import Sequence
from typing import Any

from portalazy._frontend.inputs.array_types import is_tensor
from portalazy._frontend.inputs.formula import Formula, Frame
from portalazy._frontend.inputs.patterns import Condition, Pattern, Structure
from portalazy._frontend.inputs.sparse_matrix import SparseMatrix
from portalazy._runtime.call import Memory
from portalazy._sparsity.csr import Edges


class _FixedPattern(Pattern):
    def __init__(self, structures: Sequence[Structure], frame: Frame) -> None:
        self._fixed, self._frame = structures, frame

    def _structures(self, rows: int, columns: int) -> Sequence[Structure]:
        return self._fixed


class _FixedMatrix(SparseMatrix):
    """A sparse matrix that is already prepared: its edges, and their values as (edges, D)."""

    def __init__(self, structure: Edges, values: Any, frame: Frame) -> None:
        self._structure, self._values = structure, values
        self._frame, self.width = frame, values.shape[-1]

    @property
    def identity(self) -> tuple[int, ...]:
        return id(self._structure), id(self._values)

    @property
    def array(self) -> Any:
        return self._values if is_tensor(self._values) else None

    def with_array(self, array: Any) -> SparseMatrix:
        return _FixedMatrix(self._structure, array, self._frame)

    def entries(self, memory: Memory) -> tuple[Edges, Any]:
        return self._structure, self._values


def of_formula(formula: Formula) -> Formula:
    """The formula with its patterns and sparse matrices frozen as they are now."""
    handle, values, frame = formula
    mask = tuple(of_mask_term(term, frame) for term in frame.mask)
    return Formula(handle, of_values(values, frame), frame._replace(mask=mask))


def of_mask_term(term: Pattern | Condition, frame: Frame) -> Pattern | Condition:
    if isinstance(term, Condition):
        return Condition(term.holds._replace(values=of_values(term.holds.values, frame)))
    return _FixedPattern(term._structures(*frame.sizes), term._frame)


def of_values(values: Sequence[Any], frame: Frame) -> tuple[Any, ...]:
    """Freeze the sparse matrices among the values. Arrays need nothing: autograd raises if a saved one is edited."""
    return tuple(_of_matrix(value, frame) if isinstance(value, SparseMatrix) else value for value in values)


def _of_matrix(matrix: SparseMatrix, frame: Frame) -> SparseMatrix:
    assert frame.memory is not None
    structure, values = matrix.entries(frame.memory)
    # Autograd would not see an edit of the array that the sparse matrix was made from.
    return _FixedMatrix(structure, values.clone() if is_tensor(values) else values, matrix._frame)
