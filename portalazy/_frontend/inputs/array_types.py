"""Tells what kind of array the user has passed, without importing torch or SciPy."""

from typing import TYPE_CHECKING, Any, TypeVar

# The type of a library's arrays, and so of the results of its lazy tensors. Code that serves both leaves it out.
if TYPE_CHECKING:
    import typing_extensions

    Array = typing_extensions.TypeVar("Array", default=Any)
else:
    Array = TypeVar("Array")  # It takes a default from Python 3.13 on.

import numpy as np

from portalazy._frontend.inputs import foreign


def is_tensor(array: Any) -> bool:
    """Whether this is a torch tensor. It looks for a method that only those have, so that torch is not imported."""
    return hasattr(type(array), "untyped_storage")


def is_sparse(data: Any) -> bool:
    """Whether this is a sparse matrix of torch or SciPy."""
    if hasattr(type(data), "untyped_storage"):  # `is_tensor`, without a Python call: each new variable comes here.
        return "sparse" in str(data.layout)
    return hasattr(data, "tocsr")


def dtype_of(array: Any) -> str:
    """The name of an array's dtype, such as "float32", for either library."""
    return str(array.dtype).removeprefix("torch.") if is_tensor(array) else str(array.dtype.name)


def as_array(data: Any, name: str) -> Any:
    """A pattern's array. One of either library stays, lists become NumPy's, and any other becomes a `Foreign`."""
    if isinstance(data, np.ndarray) or (is_tensor(data) and not is_sparse(data)):
        return data
    if is_sparse(data) or not foreign.is_array_like(data):
        raise TypeError(f"{name} must be a dense array or a list, not {type(data).__name__}.")
    array = foreign.to_numpy(data, f"{name} must be a dense array or a list")
    return foreign.kept(data, array) if array.size else array.astype(np.int64)


def integers(data: Any, name: str) -> Any:
    """Like `as_array`, and check that the array holds integers. `name` is the argument's name, for errors."""
    array = as_array(data, name)
    if "int" not in dtype_of(array) and 0 not in array.shape:
        raise ValueError(f"{name} must hold integers, not {dtype_of(array)}.")
    return array
