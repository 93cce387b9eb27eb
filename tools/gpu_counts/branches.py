"""How often a warp takes a reduction's rare branch, found by following the reduction's rule on the row's own data."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.codegen.sinks import logsumexp
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.monoids import Sum, TopK
from portalazy._compiler.ir.program import Fold, program
from portalazy._runtime.call import Call
from portalazy._runtime.devices import discovery
from portalazy._runtime.strategies import dispatch

_SAMPLED_ROWS = 512


class RareBranch:
    """A model of the rare branch, from the first rows of a call and the columns of its first split."""

    def __init__(self, call: Call, values: Sequence[Any], columns: int) -> None:
        self._call, self._values, self._columns = call, values, min(columns, call.columns)
        self._fold = next((fold for fold in call.program.folds if not isinstance(fold.monoid, Sum)), None)
        self._taken = cache(self._by_row)

    def chance(self, rows: int, columns: int) -> float:
        """The chance that a test which stands for so many rows and columns succeeds."""
        if self._fold is None:
            return 0.0
        taken = self._taken(columns)
        warps = [taken[first : first + rows].any(axis=0) for first in range(0, len(taken), rows)]
        return float(np.mean(warps))

    def _by_row(self, columns: int) -> NDArray[np.bool_]:
        """(rows, tests): whether the row takes the branch at each test."""
        assert self._fold is not None
        whole = self._matrix[:, : self._columns // columns * columns]
        blocks, monoid = whole.reshape(len(whole), -1, columns), self._fold.monoid
        if isinstance(monoid, TopK):
            return _insertions(-blocks if monoid.largest else blocks, monoid.count)
        return _moves_of_the_shift(blocks)

    @cached_property
    def _matrix(self) -> NDArray[np.float64]:
        """The reduced value at each pair."""
        call = self._call
        assert self._fold is not None
        if call.batch or call.is_masked or self._fold.channels > 1:
            raise ValueError("Rare branches are modelled for one channel, with no batch and no mask.")
        rows, columns = slice(0, min(call.rows, _SAMPLED_ROWS)), slice(0, self._columns)
        return at_pairs(call, self._values, self._fold.values[0], rows, columns).astype(np.float64)


def at_pairs(call: Call, values: Sequence[Any], node: Node, rows: slice, columns: slice) -> NDArray[Any]:
    """A scalar node at these pairs: a sum over one column, in a call that has a batch entry for each column."""
    given = list(values)
    for leaf in call.program.inputs:
        array = values[leaf.attr.slot]
        if leaf.axes in (ROW, COLUMN):
            given[leaf.attr.slot] = array[rows] if leaf.axes == ROW else array[columns, None]
    sizes = (int(columns.stop - columns.start),), int(rows.stop - rows.start), 1
    sample = Call(program(Fold(Sum(), (node,))), *sizes, call.memory, discovery.backend("cpu"))
    return np.asarray(dispatch.launch(sample, given)[0][0])[..., 0].T


def _insertions(blocks: NDArray[np.float64], count: int) -> NDArray[np.bool_]:
    """A block is taken in if it has a value below the worst of the `count` best so far."""
    best, taken = np.full((len(blocks), count), np.inf), np.zeros(blocks.shape[:2], bool)
    for test, least in enumerate(blocks.min(axis=2).T):
        rows = taken[:, test] = least < best[:, -1]
        best[rows] = np.sort(np.hstack((best[rows], blocks[rows, test])))[:, :count]
    return taken


def _moves_of_the_shift(blocks: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The shift moves to a block's maximum if the block's terms add up to more than the monoid allows."""
    shift, taken = np.full(len(blocks), -np.inf), np.zeros(blocks.shape[:2], bool)
    slack = logsumexp.SLACK if blocks.shape[2] == 1 else np.log(logsumexp.LARGEST_BLOCK_SUM)
    for test, (total, top) in enumerate(zip(np.logaddexp.reduce(blocks, axis=2).T, blocks.max(axis=2).T, strict=True)):
        rows = taken[:, test] = total - shift > slack
        shift[rows] = np.maximum(shift, top)[rows]
    return taken
