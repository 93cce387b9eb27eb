"""A lazy matrix as a list of pairs: its nonzeros, its sparse form, and its values at given pairs."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from portalazy._frontend.evaluation import at_indices, pair_lists
from portalazy._frontend.inputs import array_cache, reading
from portalazy._frontend.inputs.array_types import Array, dtype_of, is_tensor
from portalazy._frontend.inputs.formula import Formula
from portalazy._frontend.inputs.placeholders import has_placeholders
from portalazy._frontend.symbolic import Symbolic

_Index: TypeAlias = Array | int | Sequence[int]
PairedKey: TypeAlias = (
    tuple[_Index[Array], _Index[Array], *tuple[_Index[Array], ...]]
    | tuple[EllipsisType | slice, _Index[Array], _Index[Array]]
    | tuple[_Index[Array], _Index[Array], EllipsisType | slice]
    | tuple[Array, ...]
)


def _with_values(lazy: Symbolic, caller: str) -> Formula:
    if has_placeholders(lazy._formula):
        raise TypeError(f"{caller} needs arrays, and a placeholder has none yet. Build the formula from the arrays.")
    return lazy._formula


def nonzero(lazy: Symbolic) -> Any:
    """The int64 indices of the nonzeros, with one row for each axis of `lazy.shape`."""
    return pair_lists.nonzero(lazy._library, _with_values(lazy, "nonzero"))


def entries(lazy: Symbolic) -> tuple[Any, Any]:
    """The indices (batch axes + 2, P) and the values (P, D) that `to_sparse` stores."""
    return pair_lists.entries(lazy._library, _with_values(lazy, "to_sparse"))


def paired_keys(key: tuple[Any, ...], rank: int) -> Sequence[Any] | None:
    """The indices in `key`, if it chooses single pairs of a matrix with `rank` batch axes. Otherwise None.

    Two indices are those of the rows and the columns. Any more start at the first batch axis.
    """
    if len(key) < 2:
        return None
    if len(key) == rank + 3 and key[0] is not Ellipsis and (key[-1] is Ellipsis or _is_whole(key[-1])):
        key = key[:-1]
    if rank and len(key) == rank + 2 and all(map(_is_whole, key[:rank])):
        key = (Ellipsis, *key[rank:])
    keys = key[1:] if key[0] is Ellipsis else key
    if any(part is Ellipsis or isinstance(part, slice) for part in keys):
        return None
    return keys if len(keys) in ((2,) if key[0] is Ellipsis else (rank + 2, rank + 3)) else None


def _is_whole(key: Any) -> bool:
    return isinstance(key, slice) and key.start is key.stop is key.step is None


def at_pairs(lazy: Symbolic, keys: Sequence[Any]) -> Any:
    """The values at the pairs that `paired_keys` found, as an array."""
    formula, xp = _with_values(lazy, "K[rows, cols]"), lazy._library.xp
    sizes = formula.shape[-3:-1] if len(keys) == 2 else formula.shape[: len(keys)]
    indices = [_as_indices(lazy, key, size) for key, size in zip(keys, sizes, strict=True)]
    try:
        indices = (xp.broadcast_tensors if is_tensor(indices[0]) else xp.broadcast_arrays)(*indices)
    except (ValueError, RuntimeError):
        raise IndexError(
            f"Indices of shapes {', '.join(str(tuple(each.shape)) for each in indices)} cannot be paired. "
            "For a submatrix, write K[rows, :][:, cols]."
        ) from None
    shape, flat = indices[0].shape, [each.reshape(-1) for each in indices]
    places = flat.pop() if len(flat) == len(formula.shape) else None
    values = at_indices.values_at(lazy._library, formula, flat)
    if places is not None:
        return values[xp.ones_like(places).cumsum(0) - 1, places].reshape(shape)
    return values.reshape((*values.shape[:-2], *shape, *lazy.shape[len(formula.shape) - 1 :]))


def _as_indices(lazy: Symbolic, key: Any, size: int) -> Any:
    """One key, as an int64 array in the formula's memory. A vector of booleans gives the positions of its true ones."""
    library = lazy._library
    memory = lazy._formula.frame.memory or library.default_memory()
    if isinstance(key, Symbolic):
        raise IndexError("Pairs are chosen by arrays, not by lazy tensors. For lazy indices, see portalazy.lookup.")
    if not (is_tensor(key) and isinstance(key, library.array_type)):
        key = array_cache.copy_on_host(key) if is_tensor(key) else np.array(key)
    if dtype_of(key) == "bool" and tuple(key.shape) == (size,):
        (key,) = key.nonzero(as_tuple=True) if is_tensor(key) else key.nonzero()
    if "int" not in dtype_of(key) and 0 not in key.shape:
        raise IndexError(
            f"Pairs are chosen by integers, or by a vector of {size} booleans, "
            f"not by {dtype_of(key)} of shape {tuple(key.shape)}."
        )
    key = reading.current_value(key)
    return key.long().to(str(memory)) if is_tensor(key) else memory.adopt(key.astype(np.int64, copy=False))
