"""Random numbers for each pair, as functions of a key of its row, a key of its column, and a counter.

The operation `random_bits` hashes those three, and keeps no state. So a pair has the same number in every kernel,
whichever way that kernel goes through the pairs. _frontend/inputs/random_keys.py draws the keys.

Each entry of a vector has four counters: a leading and a trailing part for each of two uniform numbers.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.functions import complex_dispatch, elementary
from portalazy._compiler.ir.dtypes import HALVES, SIGNIFICANT_BITS, DType
from portalazy._compiler.ir.graph import ARRAY_RANK, Node, constant
from portalazy._compiler.ir.half_types import with_float_type
from portalazy._compiler.ir.ops import add, apply, le, log, mul, sub, where
from portalazy._compiler.ir.promotion import cast
from portalazy._compiler.ir.vector_ops import iota

_BITS = 24  # What `random_bits` gives, and float32 holds exactly.
_PARTS = {"complex64": "float32", "complex128": "float64"}
DTYPES = (*SIGNIFICANT_BITS, *_PARTS)


def _whole_numbers(row_key: Node, column_key: Node, width: int, word: int, dtype: DType) -> Node:
    """Whole numbers below 2^24, as floats. Each `word` from 0 to 3 gives independent ones."""
    first = constant(word * width, DType.INT64)
    counters = first if width == 1 else add(iota(width), first)
    return cast(apply("random_bits", row_key, column_key, counters), dtype, ARRAY_RANK)


def _fractions(row_key: Node, column_key: Node, width: int, word: int, name: str) -> Node:
    """Uniform numbers in [0, 1). A float64 has the 24 bits that a float32 would have, and 24 more."""
    dtype = DType.FLOAT64 if name == "float64" else DType.FLOAT32
    leading = _whole_numbers(row_key, column_key, width, word, dtype)
    if dtype == DType.FLOAT64:
        leading = add(leading, mul(_whole_numbers(row_key, column_key, width, word + 1, dtype), 2.0**-_BITS))
    return mul(leading, 2.0**-_BITS)


def uniform(row_key: Node, column_key: Node, width: int, name: str) -> Node:
    """`width` numbers that are uniform in [0, 1), of the dtype with this name."""
    if name in _PARTS:
        return complex_dispatch.view_as_complex(uniform(row_key, column_key, 2 * width, _PARTS[name]))
    fractions = _fractions(row_key, column_key, width, 0, name)
    if name not in HALVES:
        return fractions
    steps = 2.0 ** SIGNIFICANT_BITS[name]  # Rounding to the nearest could give 1.
    return with_float_type(mul(apply("floor", mul(fractions, steps)), 1 / steps), name)


def normal(row_key: Node, column_key: Node, width: int, name: str, variance: float = 1) -> Node:
    """`width` normal numbers, by Box and Muller's transform. A complex one has half of the variance in each part."""
    if name in _PARTS:
        return complex_dispatch.view_as_complex(normal(row_key, column_key, 2 * width, _PARTS[name], variance / 2))
    area, turn = (_fractions(row_key, column_key, width, word, name) for word in (0, 2))
    numbers = mul(apply("sqrt", mul(log(sub(1, area)), -2.0 * variance)), apply("cos", mul(turn, 2 * math.pi)))
    return elementary.rounded_to_half(numbers, name) if name in HALVES else numbers


@complex_dispatch.takes_complex
def dropout(x: Node, row_key: Node, column_key: Node, probability: Node, scale: Node) -> Node:
    """Each entry times 0 with that probability, and otherwise times `scale`. As in torch, a dropped NaN stays NaN."""
    drawn = _whole_numbers(row_key, column_key, x.width, 0, DType.FLOAT32)
    return complex_dispatch.dispatch(mul, [x, where(le(mul(probability, 2.0**_BITS), drawn), scale, 0)], ())


def random_bits_in_numpy(row_key: NDArray[Any], column_key: NDArray[Any], counter: NDArray[Any]) -> NDArray[Any]:
    """The values of the operation `random_bits`, for int64 arrays. templates/math/random.mako has the kernels' code."""

    def mixed(x: NDArray[Any]) -> NDArray[Any]:
        x = x * np.uint32(0x7FEB352D)
        return np.asarray((x ^ (x >> 15)) * np.uint32(0x846CA68B))

    key = row_key ^ column_key
    low, high, counter = (each.astype(np.uint32) for each in (key, key >> 32, counter))
    x = (mixed(low) + counter * np.uint32(0x9E3779B9)) ^ high
    x = mixed(x ^ (x >> 16))
    return np.asarray((x ^ (x >> 16)) >> (32 - _BITS), np.int64)
