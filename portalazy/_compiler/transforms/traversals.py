"""A Program with sums for both rows and columns, as the one or two traversals of the pairs that compute it."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM
from portalazy._compiler.ir.program import Fold, Program, Sink, program

# Summing a value across the lanes costs a few instructions per pair; beyond this, a second pass is no slower.
_MOST_FUSED_CHANNELS = 16
_MOST_FUSED_FOLDS = 4


class Traversal(NamedTuple):
    program: Program
    transposed: bool
    sinks: tuple[int, ...]  # The positions of its sinks in the whole Program, all of which have one result.


@cache
def passes(whole: Program, may_fuse: bool) -> tuple[Traversal, ...]:
    """Nothing, if `whole` runs as it is. A work-item can sum over its own rows only if it is alone in its group."""
    keeps = [sink.keeps if isinstance(sink, Fold) else UNIFORM for sink in whole.sinks]
    by_column = [fold for fold in whole.folds if fold.keeps == COLUMN]
    is_narrow = len(by_column) <= _MOST_FUSED_FOLDS and sum(fold.channels for fold in by_column) <= _MOST_FUSED_CHANNELS
    if not by_column or (may_fuse and is_narrow and ROW in keeps):
        return ()
    # The sums over every pair ride along with whichever pass there is.
    turned = [axes == COLUMN or ROW not in keeps for axes in keeps]
    found = []
    for transposed in sorted(set(turned)):
        numbers = tuple(number for number, is_turned in enumerate(turned) if is_turned == transposed)
        sinks = (_transposed(whole.sinks[number]) if transposed else whole.sinks[number] for number in numbers)
        conditions = graph.transposed(whole.conditions) if transposed else whole.conditions
        found.append(Traversal(program(*sinks, conditions=conditions), transposed, numbers))
    return tuple(found)


def _transposed(sink: Sink) -> Sink:
    sink = replace(sink, values=graph.transposed(sink.values))
    return replace(sink, keeps=ROW) if isinstance(sink, Fold) and sink.keeps == COLUMN else sink
