"""The steps of one far field: sums for each row, or over all pairs, of one batch entry.

1. Sort both clouds, and compute a few rows exactly. Their size says what error the tolerance allows.
2. For a few orders, divide a sample of the pairs into blocks, and take the order that promises the least time.
3. Divide all of the pairs, and compute the sums.
4. Compare some rows with exact ones. On a miss, go back to step 2 with a smaller budget.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import ROW
from portalazy._compiler.transforms.interpolation import Floats
from portalazy._runtime.call import Call, Number
from portalazy._runtime.far_field import checking, summing
from portalazy._runtime.far_field.clouds import Cloud, sorted_cloud
from portalazy._runtime.far_field.costs import LEAST_LEAF
from portalazy._runtime.far_field.planning import Forecast, Planner, Problem, Structure
from portalazy._runtime.far_field.reuse import Reuse
from portalazy._runtime.far_field.summing import Arrangement
from portalazy._runtime.sorting.permuting import unpermute
from portalazy.backends.digests import digest

_NOT_FINITE = "some points, weights or sums are not finite"
TOO_ROUGH = "the kernel is not smooth enough for a far field to save time at this size"
NARROW = "few pairs matter, so skipping the others is faster"

_FIRST_ROWS, _CHECKED_ROWS = 64, 512
_AIM = 0.4  # The share of the tolerance that the estimates are held to,
_AIM_OF_A_TOTAL = 0.1  # or, for a sum over all pairs, that those of its rows are. They may cancel.
_PASS = 0.8  # The share that the check accepts. The rest is for the check's own uncertainty.
_ATTEMPTS, _MARGIN_AFTER_A_MISS = 3, 1.5
_MOST_TIME, _MOST_TIME_FOR_ANY_WEIGHTS = 0.7, 0.2  # As shares of the time of every pair.
# A kernel is narrow if its blocks cover at most the first share of the pairs. A tree's walk has finer leaves, and then
# takes about the second share of the time that the covered pairs would.
_MOST_COVERED_IF_NARROW, _TIME_OF_A_WALK = 0.2, 0.28
_LOWERING = 2  # For the result that a total is compared with. Errors of odd and even orders cancel in different ways.

Run = Callable[[Call, Sequence[Any]], list[Any]]  # It computes the blocks, on one device or on several.


class Solution(NamedTuple):
    """A problem's results. For each, the norm of its estimated error and its own, with a total's rows added up."""

    results: list[Any]
    errors: Floats
    sizes: Floats


class FarField(NamedTuple):
    """A problem whose clouds are sorted and whose order is chosen. `solved` takes steps 3 and 4."""

    planner: Planner
    forecast: Forecast | None  # None if an earlier product of the solve has left a structure in `kept`.
    importance: Floats  # Of each sorted row, for drawing exact ones.
    floors: Floats  # The error in each result is measured against this norm, if its own is smaller.
    kept: dict[Hashable, Structure | None]  # A solve's structures. None marks a far field that has failed.
    key: Hashable  # This problem's place in `kept`.

    def summary(self) -> str:
        """A line for `explain`."""
        assert self.forecast
        (order, sample, _), problem = self.forecast, self.planner.problem
        pairs = math.ceil(float(f"{sample.pairs / problem.call.rows:.2g}"))
        return (
            f"interpolation of order {order}, with {sample.columns.proxies} proxies in a box and {sample.rows.leaf} "
            f"points in a leaf, computes about {pairs} pairs for each point; {_CHECKED_ROWS} exact rows check it "
            f"against the tolerance of {problem.tolerance:g}"
        )

    def blocks_call(self) -> tuple[Call, Sequence[Any]]:
        """For `explain`: the call that would compute the blocks."""
        assert self.forecast
        structure = self.planner._replace(seconds=math.inf).structure(self.forecast)
        assert structure
        return self._over_blocks(structure.arrangement)

    def solved(self, run: Run) -> Solution | None:
        """The call's results, or None if they could not be had to the tolerance in less time than every pair takes."""
        planner, forecast, structure = self.planner, self.forecast, self.kept.get(self.key)
        self.kept[self.key] = None
        for attempt in range(_ATTEMPTS + (forecast is None)):
            if attempt:
                forecast = planner.best_order()
            if attempt or forecast:
                structure = forecast and planner.structure(forecast, structure)
            if structure is None:
                break
            solution, misses = self._checked(structure, run, attempt + 1)
            if (misses <= 1).all():
                self.kept[self.key] = structure
                return solution
            if not np.isfinite(misses).all():
                break
            if forecast:  # A kept structure was built for other goals, so its miss says nothing of these.
                goals = planner.goals / np.where(misses > 1, _MARGIN_AFTER_A_MISS * misses, 1)
                planner = planner._replace(goals=goals, seconds=planner.seconds - forecast.seconds)
        return None

    def _over_blocks(self, arrangement: Arrangement) -> tuple[Call, list[Any]]:
        _, values, place, separated, *_ = self.planner.problem
        return summing.over_blocks(place, separated, values, self.planner.clouds, arrangement)

    def _by_row(self, arrangement: Arrangement, run: Run) -> list[Any]:
        """Each result for the sorted rows. A sum over all pairs has not been added up yet."""
        (call, values, place, separated, *_), rows = self.planner.problem, self.planner.clouds[0]
        (sums,) = run(*self._over_blocks(arrangement))
        sums = summing.downwards(place, rows, arrangement.rows, sums, separated.dtype)
        if separated.by_row is None:
            return [sums]
        return place.run(place.call(separated.by_row, call.rows, 1), [*values, sums, rows.weights])

    def _checked(self, structure: Structure, run: Run, seed: int) -> tuple[Solution, Floats]:
        """Compute the sums, and check them. Also returns each error over the largest that passes, so above 1 is a miss.

        That ratio is not finite if the result is not.
        """
        problem, clouds, *_ = self.planner
        (call, values, place, *_), rows = problem, clouds[0]
        by_row = rough = self._by_row(structure.arrangement, run)
        if any(problem.totals):
            rough = self._by_row(summing.arranged(place, clouds, structure.division, _LOWERING), run)
        on_host = list(map(place.memory.inspect, by_row))
        importance = self.importance + checking.by_error(structure.division, rows.size) + checking.by_size(on_host)
        exact = checking.exact_rows(place, call, values, rows, importance, _CHECKED_ROWS, seed)
        results, errors, sizes = [], np.zeros(len(by_row)), np.zeros(len(by_row))
        for number, (fold, found) in enumerate(zip(call.program.folds, on_host, strict=True)):
            if fold.is_total:
                errors[number] = exact.error_of_total(number, found, place.memory.inspect(rough[number]))
                found = found.sum(0, float, keepdims=True)
            else:
                errors[number] = exact.error(number, found)
            sizes[number] = checking.norm(found)
            if fold.keeps == ROW:
                results.append(unpermute(place.memory, place.backend, by_row[number], rows.order))
            else:
                results.append(place.adopt(found, fold.dtype))
        misses = np.where(errors == 0, 0, errors / np.maximum(sizes, self.floors)) / (_PASS * problem.tolerance)
        return Solution(results, errors, sizes), np.where(np.isfinite(sizes), misses, math.nan)


def started(problem: Problem, reuse: Reuse | None) -> FarField | str:
    """Take steps 1 and 2, or return the reason why the problem must be computed in some other way."""
    call, values, place, separated, tolerance, costs = problem
    overrides = place.backend.overrides
    rows, columns = (
        sorted_cloud(place, side, size, values, overrides.leaf or LEAST_LEAF, call.checks_input)
        for side, size in ((separated.rows, call.rows), (separated.columns, call.columns))
    )
    if not (rows.is_finite and columns.is_finite):
        return _NOT_FINITE
    importance = checking.by_weight(place, rows)
    sizes = checking.exact_rows(place, call, values, rows, importance, _FIRST_ROWS, 0).norms
    if not np.isfinite(sizes).all():
        return _NOT_FINITE
    floors = (reuse.added if reuse else 0) * np.sqrt([call.rows * fold.channels for fold in call.program.folds])
    aims = np.where(problem.totals, _AIM_OF_A_TOTAL, _AIM) * tolerance
    plain = math.inf if overrides.far_field else costs.plain
    planners = [Planner(problem, (rows, columns), aims * np.maximum(sizes, floors), _MOST_TIME * plain)]
    kept, key = (reuse.structures, _identity(problem, rows, columns)) if reuse else ({}, None)
    if key in kept:
        return FarField(planners[0], None, importance, floors, kept, key) if kept[key] else TOO_ROUGH
    if floors.all():  # A solver's hardest products have weights of mixed signs, whose sums cancel to nothing.
        mixed = rows, columns._replace(sums=0 * columns.sums)
        planners.insert(0, Planner(problem, mixed, aims * floors, _MOST_TIME_FOR_ANY_WEIGHTS * plain))
    kept[key] = None
    for planner in planners:
        if forecast := planner.best_order():
            is_narrow = 0 < forecast.sample.covered <= _MOST_COVERED_IF_NARROW * call.rows * call.columns
            walking = _TIME_OF_A_WALK * forecast.sample.covered * costs.pair
            if is_narrow and walking < forecast.seconds and not overrides.far_field:
                return NARROW
            return FarField(planner._replace(seconds=_MOST_TIME * plain), forecast, importance, floors, kept, key)
    return TOO_ROUGH


def _identity(problem: Problem, *clouds: Cloud) -> Hashable:
    """A key that is equal for problems which can share a structure: same kernels, parameters and points."""
    _, values, (memory, *_), separated, *_ = problem
    given = (values[leaf.attr.slot] for leaf in graph.inputs([separated.kernels]) if not leaf.axes)
    parameters = (each.value if isinstance(each, Number) else digest(memory.on_host(each)) for each in given)
    return separated, *parameters, *(digest(memory.inspect(cloud.points)) for cloud in clouds)
