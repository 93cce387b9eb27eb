"""Splits a Program that sums over both rows and columns into the one or two traversals of the pairs that compute it."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from portalazy._compiler.analysis.column_sums import narrow_column_sums
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM
from portalazy._compiler.ir.program import Fold, Program, Sink, program

# Summing a value across the lanes costs a few instructions per pair; beyond this, two traversals are no slower.
_MAX_FUSED_CHANNELS = 16
_MAX_FUSED_FOLDS = 4


class Traversal(NamedTuple):
    """One loop over all pairs, which computes some of a Program's sinks."""

    program: Program
    transposed: bool
    sinks: tuple[int, ...]  # The positions of its sinks in the whole Program. Each sink has one result.


@cache
def traversals_of(whole: Program, may_fuse: bool, may_fuse_wide: bool = False) -> tuple[Traversal, ...]:
    """The traversals that compute `whole`, or none if it runs as it is.

    `may_fuse` says that one kernel can sum along both axes, which needs a work-item that is alone in its group.
    `may_fuse_wide` says that the call is large enough for the sums of analysis/column_sums.py to join that kernel too.
    """
    keeps = [sink.keeps if isinstance(sink, Fold) else UNIFORM for sink in whole.sinks]
    by_column = [fold for fold in whole.folds if fold.keeps == COLUMN]
    counted = narrow_column_sums(whole) if may_fuse_wide else by_column
    is_narrow = len(by_column) <= _MAX_FUSED_FOLDS and sum(fold.channels for fold in counted) <= _MAX_FUSED_CHANNELS
    if not by_column or (may_fuse and is_narrow and ROW in keeps):
        return ()
    # Sums over all pairs go in the traversal by rows if there is one, and else in the transposed one.
    turned = [axes == COLUMN or ROW not in keeps for axes in keeps]
    found = []
    for transposed in sorted(set(turned)):
        numbers = tuple(number for number, is_turned in enumerate(turned) if is_turned == transposed)
        sinks = (_transposed(whole.sinks[number]) if transposed else whole.sinks[number] for number in numbers)
        conditions = graph.transposed(whole.conditions) if transposed else whole.conditions
        found.append(Traversal(program(*sinks, conditions=conditions), transposed, numbers))
    return tuple(found)


def unfused(whole: Program) -> tuple[Traversal, ...]:
    """Traversals of `whole` that have no sums for each column. If it has none itself, it is the only one."""
    return traversals_of(whole, False) or (Traversal(whole, False, tuple(range(len(whole.results)))),)


def _transposed(sink: Sink) -> Sink:
    sink = replace(sink, values=graph.transposed(sink.values))
    return replace(sink, keeps=ROW) if isinstance(sink, Fold) and sink.keeps == COLUMN else sink
