"""Hashes of host arrays, which show whether an array has been edited.

Only reading the whole array can show that. torch's version counter misses collectives, fused optimisers, other
processes, `.data` and `.numpy()`. Both `numpy.add.at` and SciPy's `overwrite_a` write to arrays marked read-only.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy.backends.cpu import threads

_BLOCK_BYTES = 2**20
_BLOCKS_PER_THREAD = 8
_cores = cache(threads.allowed_cores)


def digest(array: NDArray[Any]) -> bytes:
    """A hash of 128 bits for each MB of the array. Digests can be compared only between arrays of the same layout."""
    from xxhash import xxh3_128_digest

    if not array.flags.c_contiguous:  # In the order of its memory, a transposed array needs no copy.
        array = np.ascontiguousarray(array.transpose(np.argsort(array.strides)[::-1]))
    whole = array.reshape(-1).view(np.uint8)
    starts = range(0, len(whole), _BLOCK_BYTES)
    found, waiting = [b""] * len(starts), iter(starts)

    def hash_blocks() -> None:
        for start in waiting:
            found[start // _BLOCK_BYTES] = xxh3_128_digest(whole[start : start + _BLOCK_BYTES].data)

    threads.run_together(hash_blocks, min(_cores(), 1 + len(starts) // _BLOCKS_PER_THREAD))
    return b"".join(found)
