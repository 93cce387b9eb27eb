"""A lazy matrix as a `LinearOperator` of the library `linear_operator`, which is an optional dependency.

That library takes an operator apart into its tensors, and builds it again from others, such as detached ones. So the
tensors are the arguments of `LazyLinearOperator`, and all the rest of the lazy matrix is its `structure`.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

try:
    from linear_operator import LinearOperator
except ModuleNotFoundError as error:
    if error.name == "linear_operator":
        error.add_note("as_linear_operator needs that library: pip install portalazy[linalg]")
    raise

from portalazy._frontend.inputs import reading, snapshots
from portalazy._frontend.inputs.formula import Formula
from portalazy._frontend.inputs.pair_arrays import PairArray
from portalazy._frontend.inputs.patterns import Condition, all_values, with_values
from portalazy._frontend.inputs.placeholders import placeholders_in
from portalazy._frontend.linalg.lazy_operators import LazyOperator, is_scalar, matrices_of, with_formulas
from portalazy._frontend.symbolic import Symbolic
from portalazy.torch._autograd.recomputing import unpacked

_PAIRS_AT_ONCE = 1024  # When scattered entries are read from the submatrix of their rows and their columns.
_ALL = slice(None)


def wrapped(matrix: Any) -> "LazyLinearOperator":
    """Check the argument of `as_linear_operator`, and return its result."""
    if not isinstance(matrix, Symbolic | LazyOperator) or matrices_of(matrix)[0]._library.name != "torch":
        raise TypeError(
            f"as_linear_operator takes a lazy matrix of portalazy.torch, or an operator made of them, not "
            f"{type(matrix).__module__}.{type(matrix).__name__}."
        )
    if not is_scalar(matrix):
        raise ValueError(f"as_linear_operator needs one number for each pair, but the shape is {matrix.shape}.")
    formulas = _formulas_of(matrix)
    if placeholders_in(*formulas):
        raise TypeError("as_linear_operator takes no placeholder. Build the formula from tensors.")
    if not matrix.dtype.startswith(("float", "bfloat")):
        raise TypeError(f"linear_operator takes matrices of real floats, not of {matrix.dtype}.")
    # The library's gradients run the products again, and must meet the same pairs.
    return _of(with_formulas(matrix, map(snapshots.of_formula, reading.current(formulas))))


def _formulas_of(matrix: Any) -> list[Formula]:
    return [each._formula for each in matrices_of(matrix)]


def _of(matrix: Any) -> "LazyLinearOperator":
    formulas = reading.current(_formulas_of(matrix))
    values = [unpacked(value) for formula in formulas for value in all_values(formula)]
    tensors = [inner for inner, _ in values if isinstance(inner, Tensor)]
    return LazyLinearOperator(*tensors, structure=_Structure(with_formulas(matrix, iter(formulas)), values))


class _Structure:
    """A lazy matrix or an operator, with its tensors taken out."""

    def __init__(self, matrix: Any, values: Sequence[tuple[Any, Callable[[Any], Any] | None]]) -> None:
        self.shape, self.dtype = torch.Size(matrix.shape), getattr(torch, matrix.dtype)
        self._kinds = [_kind_of(inner) for inner, _ in values if isinstance(inner, Tensor)]
        self.device = self._kinds[0][-1] if self._kinds else torch.get_default_device()
        # For each slot: whether it holds a tensor, and then how to pack one, or else the value itself.
        self._slots = [
            (True, pack) if isinstance(inner, Tensor) else (False, inner if pack is None else pack(inner))
            for inner, pack in values
        ]
        emptied = (with_values(formula, iter([None] * len(values))) for formula in _formulas_of(matrix))
        self._emptied = with_formulas(matrix, emptied)

    def check(self, tensors: Sequence[Tensor]) -> None:
        """Raise unless kernels can read these tensors in the place of the first ones."""
        if list(map(_kind_of, tensors)) != self._kinds:
            raise TypeError(
                "The tensors of a lazy matrix cannot change their shape, dtype or device. Convert them first, and then "
                "build the formula and call as_linear_operator again."
            )

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        values = (
            (held(next(remaining)) if held else next(remaining)) if is_tensor else held
            for is_tensor, held in self._slots
        )
        return with_formulas(self._emptied, (with_values(formula, values) for formula in _formulas_of(self._emptied)))


def _kind_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _with_new_batch(formula: Formula, batch: torch.Size, change: Callable[[Tensor], Tensor]) -> Formula:
    """Apply `change`, which rearranges the leading axes of a tensor with this batch shape, to a formula's arrays."""

    def changed(value: Any) -> Any:
        array, axes = (value.array, 3) if isinstance(value, PairArray) else (value, 2)
        if not isinstance(array, Tensor) or array.ndim <= axes:
            return value
        array = change(array.expand(*batch, *array.shape[-axes:]))
        return PairArray(array) if axes == 3 else array

    def changed_term(term: Any) -> Any:
        if isinstance(term, Condition):
            return Condition(_with_new_batch(term.holds, batch, change))
        if term._frame.batch:
            raise NotImplementedError(
                "The batch axes of a pattern cannot be indexed or moved. Do that to the pattern's arrays, or mask with "
                "a lazy condition."
            )
        return term

    new_batch = tuple(change(torch.empty(*batch, 0, 0)).shape[:-2])
    frame = formula.frame._replace(batch=new_batch, mask=tuple(map(changed_term, formula.frame.mask)))
    return Formula(formula.handle, tuple(map(changed, formula.values)), frame)


class LazyLinearOperator(LinearOperator):  # type: ignore[misc]
    """What `as_linear_operator` returns. The methods are those that the library asks of a new kind of operator."""

    def __init__(self, *tensors: Tensor, structure: _Structure) -> None:
        structure.check(tensors)
        super().__init__(*tensors, structure=structure)
        self._structure = structure

    @cached_property
    def _matrix(self) -> Any:
        return self._structure.filled(self._args)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("A result of as_linear_operator cannot be pickled. Pickle the lazy matrix, and wrap it again.")

    def __copy__(self) -> "LazyLinearOperator":
        return LazyLinearOperator(*self._args, structure=self._structure)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LazyLinearOperator":
        copies = (each.detach().clone().requires_grad_(each.requires_grad) for each in self._args)
        return LazyLinearOperator(*copies, structure=self._structure)

    @property
    def dtype(self) -> torch.dtype:
        return self._structure.dtype  # type: ignore[no-any-return]

    @property
    def device(self) -> torch.device:
        return self._structure.device

    def to(self, *arguments: Any, **options: Any) -> "LazyLinearOperator":
        # The library's own method would convert integer labels to the new dtype too.
        wanted = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **options)
        if (wanted.dtype, wanted.device) != (self.dtype, self.device):
            self._structure.check([wanted])
        return self

    def _size(self) -> torch.Size:
        return self._structure.shape

    def _matmul(self, rhs: Tensor) -> Any:
        return self._matrix @ rhs

    def _transpose_nonbatch(self) -> "LazyLinearOperator":
        return _of(self._matrix.t())

    def _diagonal(self) -> Any:
        return self._matrix.diagonal()[..., 0]

    def to_dense(self) -> Any:
        return self._matrix.dense()

    def _rebatched(self, change: Callable[[Tensor], Tensor]) -> Any:
        formulas = (_with_new_batch(formula, self.batch_shape, change) for formula in _formulas_of(self._matrix))
        return with_formulas(self._matrix, formulas)

    def _expand_batch(self, batch_shape: Sequence[int]) -> "LazyLinearOperator":
        formulas = _formulas_of(self._matrix)
        expanded = (each._replace(frame=each.frame._replace(batch=tuple(batch_shape))) for each in formulas)
        return _of(with_formulas(self._matrix, expanded))

    def _unsqueeze_batch(self, dim: int) -> "LazyLinearOperator":
        if dim == 0:
            return self._expand_batch((1, *self.batch_shape))
        return _of(self._rebatched(lambda array: array.unsqueeze(dim)))

    def _permute_batch(self, *dims: int) -> "LazyLinearOperator":
        return _of(self._rebatched(lambda array: array.permute(*dims, *range(len(dims), array.ndim))))

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> "LazyLinearOperator":
        is_whole = all(isinstance(index, slice) and index == _ALL for index in batch_indices)
        matrix = self._matrix if is_whole else self._rebatched(lambda array: array[batch_indices])
        return _of(matrix[..., row_index, :][..., :, col_index])

    def _get_indices(self, row_index: Tensor, col_index: Tensor, *batch_indices: Tensor) -> Tensor:
        """The entries at some pairs. Pivoted Cholesky asks for a few whole rows, which make one submatrix."""
        indices = torch.broadcast_tensors(*batch_indices, row_index, col_index)  # type: ignore[no-untyped-call]
        flat = [index.reshape(-1) for index in indices]
        found = self._from_submatrix(flat, most=4 * self.batch_shape.numel() * len(flat[0]) + _PAIRS_AT_ONCE**2)
        if found is None:
            chunks = zip(*(index.split(_PAIRS_AT_ONCE) for index in flat), strict=True)
            found = torch.cat([self._from_submatrix(chunk, most=_PAIRS_AT_ONCE**2) for chunk in chunks])  # type: ignore[misc]
        return found.reshape(indices[0].shape)

    def _from_submatrix(self, indices: Sequence[Tensor], most: int) -> Tensor | None:
        """The entries at flat indices, or None if their rows and columns span more than `most` entries."""
        *batch, rows, columns = indices
        (rows, row_places), (columns, column_places) = map(_distinct, (rows, columns), self.shape[-2:])
        if len(rows) * len(columns) > most:
            return None
        return self._matrix[..., rows, :][..., :, columns].dense()[(*batch, row_places, column_places)]  # type: ignore[no-any-return]


def _distinct(indices: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The distinct indices in increasing order, and the place of each given one among them. It needs no sort."""
    is_chosen = torch.zeros(size, dtype=torch.bool, device=indices.device)
    is_chosen[indices] = True
    return is_chosen.nonzero()[:, 0], (is_chosen.cumsum(0) - 1)[indices]
