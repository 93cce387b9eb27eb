"""A first look at whether a tree could help, from the formula's values at a few pairs. It compiles nothing.

A wide kernel or a cloud of many dimensions is turned away here, for much less than the probe would cost.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from portalazy._compiler.analysis import skipping
from portalazy._compiler.analysis.bounds import bounded_values
from portalazy._compiler.codegen.sinks.skip_tests import ALLOWED_ERROR
from portalazy._compiler.ir.monoids import LogSumExp, TopK
from portalazy._compiler.ir.program import Fold, Program, Sink
from portalazy._compiler.ir.vector_ops import concat
from portalazy._runtime.call import Call
from portalazy._runtime.skipping.sampled_values import Sample, Values
from portalazy._runtime.skipping.samples import spread

_ROWS, _COLUMNS = 12, 64
# A term might be dropped if it is under this many times its even share of the row's budget. That is generous, so that
# the estimate errs towards the probe.
_GENEROSITY = 8
_MOST_SURE_DIMENSIONS = 4  # With no more, a tree always tells a point's neighbours from the rest.
_CENTRES, _FEWEST_OTHERS, _MOST_OTHERS = 8, 64, 8192


def has_tests(program: Program) -> bool:
    """False for a selection in few dimensions, of which a sample's values would say nothing."""
    return not selects(program) or _may_be_crowded(program)


def selects(program: Program) -> bool:
    return any(isinstance(fold.monoid, TopK) for fold in program.folds)


def _may_be_crowded(program: Program) -> bool:
    coordinates = skipping.analyse(program).coordinates
    return not coordinates.column_keys and sum(node.width for node in coordinates.columns) > _MOST_SURE_DIMENSIONS


def share_that_matters(call: Call, values: Sequence[Any], enough: float, may_compute_terms: bool) -> float | None:
    """Roughly, the share of the pairs that even perfect bounds could not skip. It is None where only a probe can tell.

    If the conditions alone bring it below `enough`, the terms are not computed. All that the conditions keep is taken
    to matter if the terms may not be computed, or have a part with no bound.
    """
    program = call.program
    if selects(program):
        return None  # Few of a selection's pairs ever matter.
    sample = Sample(call, values, spread(call.rows, _ROWS, 1), spread(call.columns, _COLUMNS, 2))
    with np.errstate(all="ignore"):
        if (conditions := sample(*program.conditions)) is None:
            return None
        kept = functools.reduce(np.logical_and, conditions, np.ones((1, 1, 1), bool))
        share = np.count_nonzero(kept) / kept.size
        if share < enough or not may_compute_terms:
            return share
        matters = np.zeros((1, 1), bool)
        for sink in program.sinks:
            if (found := _term_sizes(sink, sample, kept)) is None:
                return share if skipping.analyse(program).unbounded else None
            budget = max(ALLOWED_ERROR.get(sink.values[-1].dtype, 0), call.allowance.share if call.allowance else 0)
            for sizes in found:
                sizes = np.where(kept, sizes, 0) if conditions else sizes
                least = min(_GENEROSITY * budget, 0.5) / sizes.shape[2] * sizes.sum(2, keepdims=True)
                matters = matters | (sizes > least).any(0)  # No term changes a sum that is NaN.
        return np.count_nonzero(matters) / matters.size


def _term_sizes(sink: Sink, sample: Sample, kept: Values) -> list[Values] | None:
    """The absolute values of the terms that a sink adds up, or None if NumPy cannot compute them."""
    if not (isinstance(sink, Fold) and sink.monoid.exponentiates):
        found = sample(*filter(None, bounded_values(sink)))
        return found and list(map(np.abs, found))
    # An average's sum of weights has no other factor, and its terms matter whatever the averaged values are.
    found = sample(*sink.values[: 2 if isinstance(sink.monoid, LogSumExp) else 1])
    if found is None:
        return None
    exponents = np.where(kept, found[0] + np.log(np.abs(found[1])) if found[1:] else found[0], -np.inf)
    return [np.where(exponents == -np.inf, 0, np.exp(exponents - exponents.max(2, keepdims=True)))]


def share_in_reach(call: Call, values: Sequence[Any], leaf: int) -> float:
    """Roughly, the share of the columns that lie within twice a leaf's radius of one. It is 0 where that is not known.

    A walk visits about twice as many. They are few in a cloud of low intrinsic dimension, and all in one of high.
    """
    if not _may_be_crowded(call.program):
        return 0
    coordinates = skipping.analyse(call.program).coordinates
    # One sampled column stands for a leaf, so its nearest neighbour in the sample is about a leaf's radius away.
    columns = spread(call.columns, min(max(call.columns // leaf, _FEWEST_OTHERS), _MOST_OTHERS), 2)
    with np.errstate(all="ignore"):
        found = Sample(call, values, spread(1, 1), columns)(concat(*coordinates.columns))
        if found is None:
            return 0
        points = found[0].astype(np.promote_types(found[0].dtype, np.float32), copy=False)
        gaps = points[:, 0, spread(len(columns), _CENTRES), None] - points
        squares = np.einsum("kij,kij->ij", gaps, gaps)
        nearest = np.where(squares > 0, squares, np.inf).min(1, keepdims=True)
        return float(np.mean((squares <= 4 * nearest) & (squares > 0) & (squares < np.inf)))
