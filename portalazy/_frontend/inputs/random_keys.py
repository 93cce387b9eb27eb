"""The keys from which kernels compute a random number for each pair: 64 bits for each row and each column.

They are ordinary inputs. So they follow their points through transposes, slices, chunks, sorting and pickles, and a
new draw compiles nothing. All of them come from one seed, as the outputs of the counter-based generator SplitMix64.
"""

import math
from typing import Any

import numpy as np

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._frontend.inputs.arrays import of_array
from portalazy._frontend.inputs.formula import NO_FRAME, Formula
from portalazy._frontend.inputs.library import SEEDS, Library
from portalazy._frontend.inputs.placeholders import has_placeholders

_NO_KEY = Formula(graph.constant(0, DType.INT64).handle, (), NO_FRAME)


def scrambled(counters: Any) -> Any:
    """SplitMix64's outputs at these counters, an int64 array of either library. Products wrap round."""

    def folded(bits: Any, shift: int) -> Any:
        return bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))  # The mask undoes the shift's copies of the sign.

    bits = counters * (0x9E3779B97F4A7C15 - 2**64)
    bits = folded(bits, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = folded(bits, 27) * (0x94D049BB133111EB - 2**64)
    return folded(bits, 31)


def drawn_for(library: Library, model: Formula, generator: Any) -> list[Formula]:
    """New keys for the rows and the columns of `model`. The numbers depend only on the seed and on its shape."""
    if has_placeholders(model):
        raise TypeError(
            "Random numbers need the sizes of the formula, and a placeholder has none yet. "
            "Build the formula from the arrays themselves."
        )
    frame = model.frame
    memory = frame.memory or library.default_memory()
    if isinstance(generator, int | np.integer):
        seed = int(np.random.default_rng(generator).integers(SEEDS))
    else:
        seed = library.draw_seed(generator, memory)
    rows, columns = frame.sizes
    # Not a sum: torch's inductor would fold that with the products, in integers that do not wrap round.
    keys = scrambled(library.arange(math.prod(frame.batch) * (rows + columns), memory) ^ seed)
    first_column = math.prod(frame.batch) * rows
    row_keys = keys[:first_column].reshape((*frame.batch, rows, 1))
    column_keys = keys[first_column:].reshape((*frame.batch, columns, 1))
    if frame.rows is not None and frame.columns is not None:
        return [of_array(library, row_keys, 0), of_array(library, column_keys, 1)]
    # Kernels use only the xor of the two keys. As one input, it is still a value of one point, which can be hoisted.
    axis = 0 if frame.rows is not None else 1 if frame.columns is not None else 2
    return [of_array(library, row_keys ^ column_keys, axis), _NO_KEY]
