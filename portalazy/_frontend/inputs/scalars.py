"""Reads the numbers that users pass as operands and as settings."""

import operator
from typing import Any

import numpy as np


def plain_number(value: Any) -> float | None:
    """`value` as a bool, an int or a float, if it is a real scalar of Python or NumPy. Otherwise None."""
    if type(value) in (float, int, bool):
        return value  # type: ignore[no-any-return]
    for kinds, convert in (((np.bool_,), bool), ((int, np.integer), int), ((float, np.floating), float)):
        if isinstance(value, kinds):
            return convert(value)
    return None


def whole_number(value: Any, name: str) -> int:
    if type(value) is int:  # Under torch.compile, `operator.index` would compile again for each value.
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
