"""Tells what kind of array the user has passed, without importing torch or SciPy."""

from typing import Any

import numpy as np


def is_tensor(array: Any) -> bool:
    """By its looks, so that NumPy's users need no torch."""
    return hasattr(type(array), "untyped_storage")


def is_sparse(data: Any) -> bool:
    if is_tensor(data):
        return "sparse" in str(data.layout)
    return hasattr(data, "tocsr")


def dtype_of(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.") if is_tensor(array) else str(array.dtype.name)


def as_array(data: Any, name: str) -> Any:
    """An array of either library as it is, and nested lists as one of NumPy's."""
    if isinstance(data, np.ndarray) or (is_tensor(data) and not is_sparse(data)):
        return data
    if not isinstance(data, list | tuple):
        raise TypeError(f"{name} must be a dense array or a list, not {type(data).__name__}.")
    array = np.array(data)
    return array if array.size else array.astype(np.int64)


def integers(data: Any, name: str) -> Any:
    array = as_array(data, name)
    if "int" not in dtype_of(array) and 0 not in array.shape:
        raise ValueError(f"{name} must hold integers, not {dtype_of(array)}.")
    return array
