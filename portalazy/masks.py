"""Ready patterns for `K.masked(...)`. They are exact to the pair, skip empty tiles, and combine by `&`, `|`, `~`.

A pattern holds its arrays and not copies, so it follows their edits. It serves torch and NumPy formulas alike.

>>> import numpy as np
>>> from portalazy.numpy import Vi, Vj
>>> K = Vi(np.ones((4, 1))) * Vj(np.ones((4, 1)))
>>> K.masked(causal() & band(1)).sum(dim=1)[:, 0].tolist()
[1.0, 2.0, 2.0, 2.0]
"""

from collections.abc import Iterable as _Iterable
from typing import Any as _Any

from portalazy._frontend.inputs import builtin_patterns as _ready
from portalazy._frontend.inputs.patterns import Pattern
from portalazy._frontend.inputs.patterns import Stack as _Stack
from portalazy._frontend.inputs.patterns import as_pattern as _as_pattern
from portalazy._frontend.inputs.scalars import whole_number as _whole_number
from portalazy._frontend.tensor import picture as _picture

__all__ = ["Pattern", "band", "blocks", "causal", "radius", "segments", "stack"]

# Drawing a pattern takes a kernel, and the module of patterns lies below those that run one.
Pattern._repr_html_ = _picture.of_pattern  # type: ignore[attr-defined]


def band(below: int, above: int | None = None) -> Pattern:
    """The pairs with `-below <= j - i <= above`, in a matrix of any size. `above` is `below` by default."""
    return _ready.Band(below, below if above is None else above)


def causal(offset: int = 0) -> Pattern:
    """The pairs with `j <= i + offset`, in a matrix of any size.

    `offset` is the number of keys that come before the first query. When the M queries are the last of N cached keys,
    it is N - M. For a different one in each batch entry, use `stack`.
    """
    return _ready.Band(_ready.ANY_DISTANCE, _whole_number(offset, "offset"))


def blocks(row_ranges: _Any, col_ranges: _Any, keep: _Any) -> Pattern:
    """The rows `row_ranges[a]` against the columns `col_ranges[b]`, wherever `keep[..., a, b]` holds.

    Ranges are (A, 2) and (B, 2) integers [start, end), which do not overlap. `keep` is boolean, and its leading axes
    are batch axes.
    """
    return _ready.Blocks(row_ranges, col_ranges, keep)


def segments(batch_i: _Any, batch_j: _Any = None) -> Pattern:
    """The pairs with `batch_i[i] == batch_j[j]`: ragged batches laid end to end, as in PyTorch Geometric.

    The labels are integers of shapes (..., M) and (..., N), and `batch_j` is `batch_i` by default. Their leading axes
    are batch axes, as for sequences that each pack several documents. It is quickest if equal labels are adjacent.
    """
    return _ready.Segments(batch_i, batch_i if batch_j is None else batch_j)


def radius(x: _Any, y: _Any, r: float) -> Pattern:
    """The pairs with `|x_i - y_j| < r`, for points (..., M, D) and (..., N, D) in any order. It has no gradient."""
    return _ready.Radius(x, y, r)


def stack(patterns: _Iterable[_Any]) -> Pattern:
    """A pattern for each entry of a new first batch axis. Each may be anything that `&` takes."""
    parts = list(patterns)
    if not parts:
        raise ValueError("stack needs at least one pattern.")
    distinct = {id(part): part for part in parts}
    made = {key: _as_pattern(part) for key, part in distinct.items()}
    return _Stack([made[id(part)] for part in parts])
