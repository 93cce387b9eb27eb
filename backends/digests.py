"""Hashes of host arrays, which show whether one has been edited.

Nothing short of reading an array does. torch's version counter misses collectives, fused optimisers, other processes,
`.data` and `.numpy()`, and both `numpy.add.at` and SciPy's `overwrite_a` write to arrays that are marked read-only.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy.backends.cpu import threads

_CHUNK_BYTES = 2**20
_CHUNKS_PER_THREAD = 8
_cores = cache(threads.allowed_cores)


def digest(array: NDArray[Any]) -> bytes:
    """128 bits for each MB of the array. Only the digests of arrays with the same layout can be compared."""
    from xxhash import xxh3_128_digest

    if not array.flags.c_contiguous:  # In the order of its memory, a transposed array needs no copy.
        array = np.ascontiguousarray(array.transpose(np.argsort(array.strides)[::-1]))
    whole = array.reshape(-1).view(np.uint8)
    starts = range(0, len(whole), _CHUNK_BYTES)
    found, waiting = [b""] * len(starts), iter(starts)

    def hash_chunks() -> None:
        for start in waiting:
            found[start // _CHUNK_BYTES] = xxh3_128_digest(whole[start : start + _CHUNK_BYTES].data)

    threads.run_together(hash_chunks, min(_cores(), 1 + len(starts) // _CHUNKS_PER_THREAD))
    return b"".join(found)
