"""Spends a tolerance on the skipping by bounds: a walk of a tree may then drop more than rounding would lose.

The tolerance limits `norm(out - ref) / norm(ref)`, but a walk's budget is a share of each row's absolute terms. Where
terms cancel, the share must be smaller than the tolerance. So it is chosen from rows that are computed exactly, and the
result is checked on those and on further rows. A result that misses is computed again with the default budget.

The share is chosen once, for the whole call. It holds however the call is then cut, since absolute terms add up.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.analysis.node_bounds import keeps_sums_by_row
from portalazy._compiler.analysis.skipping import analyse
from portalazy._compiler.codegen.sinks.skip_tests import ALLOWED_ERROR
from portalazy._compiler.ir import half_types
from portalazy._compiler.ir.graph import PAIR, ROW
from portalazy._compiler.ir.monoids import LogSumExp, Sum
from portalazy._compiler.ir.program import Fold, Program
from portalazy._runtime.call import Allowance, Call
from portalazy._runtime.launch.specialise import Prepared
from portalazy._runtime.partition.strategy import Description, Launched, RunPart
from portalazy._runtime.skipping import costs, exact_rows
from portalazy._runtime.skipping.exact_rows import ExactRows
from portalazy._runtime.skipping.probe import Walk
from portalazy._runtime.skipping.samples import Indices, spread
from portalazy._runtime.strategies import skipping
from portalazy._sparsity.csr import Edges

LABEL = "loosened"

_FEWEST_ROWS, _MOST_ROWS = 32, 64  # In the random sample,
_MOST_SAMPLING = 0.025  # which may take this share of the call's work.
_MARGIN = 2  # For the error of the sample's estimates.
_MARGIN_FOR_GRADIENTS = 8  # A gradient divides by its call's sum of exponentials, and may magnify the error of that.
_LEAST_LOOSENING = 16  # A share under this many times the default's spares too few pairs to repay the checks.
_UNLUCKY_TOTAL = 1 / 16  # A sum of random signs is seldom smaller than this part of its standard deviation.


class _Sample(NamedTuple):
    """The random rows of one traversal of the call."""

    walk: Walk  # Its call has no domain, and no sums for each column.
    positions: list[int]  # For each fold, where its first result is among those of the whole call.
    rows: Indices
    folds: list[ExactRows]

    @property
    def weight(self) -> float:
        """How many of the call's rows each of these stands for."""
        return self.walk.call.rows / len(self.rows)


class Loosened(NamedTuple):
    """The strategy that runs the call with a larger budget for its walks, and checks the result."""

    call: Call
    values: Sequence[Any]
    prepared: Prepared
    tolerance: float
    share: float  # 0 if the terms cancel too much for any budget but the default.
    samples: list[_Sample]

    def run(self, run_part: RunPart) -> Launched:
        if self.share:
            allowance = Allowance(self.share)
            results, device = run_part(self.call._replace(allowance=allowance), self.values)
            with np.errstate(all="ignore"):
                if not allowance.was_used or all(self._is_within(sample, results) for sample in self.samples):
                    return results, device
            del results
        return run_part(self.call, self.values, self.prepared)

    def describe(self) -> Description:
        if not self.share:
            text = f"no, since the terms cancel too much for a tolerance of {self.tolerance:g} to allow more skipping"
            return Description(LABEL, text, self.call, self.values)
        text = (
            f"for a tolerance of {self.tolerance:g}, a walk may drop terms that add up to {self.share:.1e} of a "
            "row's absolute terms; exact rows check the result"
        )
        return Description(LABEL, text, self.call._replace(allowance=Allowance(self.share)), self.values)

    def _is_within(self, sample: _Sample, results: Sequence[Any]) -> bool:
        """Whether one traversal's results meet the tolerance, going by its random rows and by its weakest ones."""
        call, values, count = sample.walk.call, sample.walk.values, len(sample.rows)
        found = [call.memory.inspect(results[position]) for position in sample.positions]
        by_row = [result for fold, result in zip(call.program.folds, found, strict=True) if fold.keeps == ROW]
        weak = exact_rows.weak_rows(call, values, by_row)
        rows = np.concatenate((sample.rows, weak))
        weights = np.where(np.arange(len(rows)) < count, sample.weight, 1)[:, None]  # A weak row stands for itself.
        parts = zip(call.program.folds, found, sample.folds, _exact_rows(call, values, weak), strict=True)
        for fold, result, *both in parts:
            expected, worst = (np.concatenate(arrays, -2) for arrays in zip(*both, strict=True))
            result = result.sum(fold.added_axes, float, keepdims=True) if fold.added_axes else result
            allowed = self.tolerance * _norm(result)
            if fold.is_total:  # No row of a total is kept to compare, so its worst case must do.
                is_within = self.share * _norm(_total(fold, worst * weights)) <= allowed
            else:
                errors = result[..., rows, :] - expected
                is_within = (
                    np.array_equal(np.isfinite(errors), np.isfinite(expected))
                    and _norm(errors) <= self.tolerance * _norm(expected)
                    and _MARGIN * _norm(errors * np.sqrt(weights)) <= allowed
                )
            if not is_within:
                return False
        return True


def choose(call: Call, values: Sequence[Any], prepared: Prepared, time_share: Callable[[], float]) -> Loosened | None:
    """None if the call would skip no more pairs for its tolerance. The questions come in order of their cost.

    `time_share` gives the share of the plain way's time that the call takes without a tolerance.
    """
    tolerance, is_forced = prepared.policy.tolerance, prepared.backend.overrides.tree
    assert tolerance is not None
    if prepared.work < costs.LEAST_LOOSENED_WORK and not is_forced:
        return None
    least = _least_share(call.program)
    if tolerance < max(_MARGIN * least, half_types.EPSILONS[call.program.half_type]):
        return None
    # A sum within a radius keeps all of its terms, and a CUDA graph cannot wait for a check.
    if not prepared.may_skip or type(call.domain) is Edges or call.is_sparse or call.memory.is_capturing():
        return None
    work = prepared.work * time_share()
    seconds = work * costs.seconds_per_operation(call.program, prepared.backend.limits)
    if time_share() < 1 and seconds < costs.LEAST_LOOSENED_SECONDS:
        return None
    hoped = skipping.choose(call._replace(allowance=Allowance(tolerance / _MARGIN)), values, prepared, may_probe=False)
    if isinstance(hoped, skipping.EveryPair) or any(analyse(w.call.program).only_conditions for w, _ in hoped.walks):
        return None
    row_work = sum(w.call.columns * exact_rows.with_absolute_terms(w.call.program).pair_cost for w, _ in hoped.walks)
    count = _MOST_ROWS if is_forced else int(_MOST_SAMPLING * work / (math.prod(call.batch) * row_work))
    if count < _FEWEST_ROWS:
        return None
    with np.errstate(all="ignore"):
        samples = [_sample(*each, _MOST_ROWS if count >= _MOST_ROWS else _FEWEST_ROWS) for each in hoped.walks]
        share = tolerance / (_MARGIN * max(map(_magnification, samples)))
    # With a power of two, the steps of a loop repeat one call, which is prepared once.
    share = 2.0 ** math.floor(math.log2(share)) if share >= least else 0
    return Loosened(call, values, prepared, tolerance, share, samples)


@cache
def _least_share(whole: Program) -> float:
    """The smallest share that is worth asking for. It is infinite if a sink must have every term that is not 0."""

    def has_budget(fold: Fold) -> bool:
        is_sum = isinstance(fold.monoid, Sum) and fold.keeps != PAIR and keeps_sums_by_row(fold)
        return fold.dtype.is_float and (is_sum or (fold.monoid.exponentiates and fold.finishes))

    if not all(isinstance(sink, Fold) and has_budget(sink) for sink in whole.sinks):
        return math.inf
    return _LEAST_LOOSENING * max(ALLOWED_ERROR[fold.dtype] for fold in whole.folds)


def _sample(walk: Walk, positions: Sequence[int], count: int) -> _Sample:
    call = walk.call._replace(allowance=None)
    owners = [fold.results[0] == field for fold in call.program.folds for field in fold.results]
    firsts = [position for position, is_first in zip(positions, owners, strict=True) if is_first]
    rows = spread(call.rows, count, 4)
    return _Sample(walk._replace(call=call), firsts, rows, _exact_rows(call, walk.values, rows))


def _exact_rows(call: Call, values: Sequence[Any], rows: Indices) -> list[ExactRows]:
    """Each fold at these rows, summed over the batch axes and the channels that the caller will add up."""
    return [
        ExactRows(*(array.sum(tuple(set(fold.added_axes) - {-2}), keepdims=True) for array in found))
        for fold, found in zip(call.program.folds, exact_rows.compute(call, values, rows), strict=True)
    ]


def _magnification(sample: _Sample) -> float:
    """The greatest relative error that a result could have, over the share that a walk drops. It is at least 1."""
    ratios = [1.0]
    for fold, (values, worst) in zip(sample.walk.call.program.folds, sample.folds, strict=True):
        if not fold.is_total:
            ratios.append(_ratio(_norm(worst), _norm(values)))
        else:
            size = _size_of_total(fold, values, sample.weight)
            ratios.append(_ratio(sample.weight * _norm(_total(fold, worst)), size))
        if isinstance(fold.monoid, LogSumExp):  # The absolute error of a logarithm is the relative error of its sum.
            ratios.append(_MARGIN_FOR_GRADIENTS * _ratio(_norm(worst), math.sqrt(np.isfinite(worst).sum())))
        elif fold.monoid.exponentiates:
            ratios.append(_MARGIN_FOR_GRADIENTS)
    return max(ratios)


def _size_of_total(fold: Fold, values: NDArray[Any], weight: float) -> float:
    """A low estimate of the norm of a total, from some rows' parts of it, each of which stands for `weight` rows.

    If their sum stands out from its own noise, it tells. Otherwise their signs are taken to be random.
    """
    noise = _norm(values)
    return max(weight * (_norm(_total(fold, values)) - 3 * noise), _UNLUCKY_TOTAL * math.sqrt(weight) * noise)


def _total(fold: Fold, by_row: NDArray[Any]) -> NDArray[Any]:
    return by_row.sum(-2 if fold.keeps_batch else tuple(range(by_row.ndim - 1)))  # type: ignore[no-any-return]


def _ratio(worst: float, size: float) -> float:
    return worst / size if size else math.inf if worst else 0


def _norm(array: NDArray[Any]) -> float:
    """The Euclidean norm of the finite entries, at any scale. The others are the same with any budget."""
    sizes = np.abs(array[np.isfinite(array)])
    largest = sizes.max(initial=0)
    return float(largest) * math.sqrt(np.square(sizes / largest).sum()) if largest else 0.0
