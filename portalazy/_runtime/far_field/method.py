"""The steps of one far field: a sum for each row, or over all pairs, of one batch entry.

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
from portalazy._compiler.ir.graph import UNIFORM
from portalazy._compiler.transforms.interpolation import Floats
from portalazy._compiler.transforms.separation import Separated
from portalazy._runtime.call import Call, Number
from portalazy._runtime.far_field import blocks, checking, clouds, summing
from portalazy._runtime.far_field.blocks import Division, Estimator
from portalazy._runtime.far_field.clouds import Cells
from portalazy._runtime.far_field.costs import Costs
from portalazy._runtime.far_field.launching import Place
from portalazy._runtime.far_field.reuse import Reuse
from portalazy._runtime.far_field.summing import Arrangement
from portalazy._runtime.skipping.samples import spread
from portalazy._runtime.sorting.permuting import unpermute
from portalazy.backends.digests import digest

_NOT_FINITE = "some points, weights or sums are not finite"
_TOO_ROUGH = "the kernel is not smooth enough for a far field to save time at this size"

_FIRST_ROWS, _CHECKED_ROWS, _SAMPLED_LEAVES = 64, 512, 32
_AIM = 0.4  # The share of the tolerance that the estimates are held to,
_AIM_OF_A_TOTAL = 0.1  # or, for a sum over all pairs, that those of its rows are. They may cancel.
_PASS = 0.8  # The share that the check accepts. The rest is for the check's own uncertainty.
_ATTEMPTS, _MARGIN_AFTER_A_MISS = 3, 1.5
_MOST_TIME, _MOST_TIME_FOR_ANY_WEIGHTS = 0.7, 0.2  # As shares of the time of every pair.
_MOST_FORETELLING = 0.05  # As a share of the least time that has been found.
_ORDERS = {1: (4, 24), 2: (4, 20), 3: (3, 16)}  # The least and the greatest, by dimension.
_FINEST_LEAF = 64

Run = Callable[[Call, Sequence[Any]], list[Any]]  # It computes the blocks, on one device or on several.


class Problem(NamedTuple):
    """A call with no batch and no sums for each column, with what has been worked out about its Program."""

    call: Call
    values: Sequence[Any]
    place: Place
    separated: Separated
    tolerance: float
    costs: Costs

    @property
    def totals(self) -> list[bool]:
        return [fold.keeps == UNIFORM for fold in self.call.program.folds]


class Forecast(NamedTuple):
    """The choice of an order, with what a sample of the pairs foretells for it."""

    order: int
    sample: Division
    seconds: float


class Structure(NamedTuple):
    """All that a far field builds. It was fitted to one call's weights, but holds none."""

    order: int
    division: Division
    arrangement: Arrangement


class FarField:
    """One problem, after steps 1 and 2. If it has a `refusal`, it must be computed in some other way."""

    def __init__(self, problem: Problem, reuse: Reuse | None) -> None:
        call, values, place, separated, tolerance, costs = self._problem = problem
        overrides = place.backend.overrides
        self._leaf, self._time_left = overrides.leaf, math.inf if overrides.far_field else _MOST_TIME * costs.plain
        rows, columns = (
            clouds.sorted_cloud(place, side, size, values, self._leaf or _FINEST_LEAF, call.checks_input)
            for side, size in ((separated.rows, call.rows), (separated.columns, call.columns))
        )
        self._clouds, self.refusal = (rows, columns), _NOT_FINITE
        if not (rows.is_finite and columns.is_finite):
            return
        self._importance = checking.by_weight(place, rows)
        self._kept, self._key = (reuse.structures, self._identity()) if reuse else ({}, None)
        channels = np.array([fold.channels for fold in call.program.folds])
        self._floors = (reuse.added if reuse else 0) * np.sqrt(call.rows * channels)
        sizes = np.maximum(self._exact(self._importance, _FIRST_ROWS, 0).norms, self._floors)
        aims = np.where(problem.totals, _AIM_OF_A_TOTAL, _AIM) * tolerance
        self._goals, self._forecast = aims * sizes, None
        if not np.isfinite(self._goals).all():
            return
        if self._key not in self._kept:
            self._forecast = self._for_any_weights(aims * self._floors) or self._best_order()
        self.refusal = "" if self._forecast or self._kept.setdefault(self._key, None) else _TOO_ROUGH

    def _for_any_weights(self, goals: Floats) -> Forecast | None:
        """Adopt the `goals` of a solver's hardest products, whose sums cancel to nothing, if that is affordable."""
        earlier = self._goals, self._clouds, self._time_left
        if goals.all():
            rows, columns = self._clouds
            self._goals, self._clouds = goals, (rows, columns._replace(sums=0 * columns.sums))
            self._time_left *= _MOST_TIME_FOR_ANY_WEIGHTS / _MOST_TIME
            if found := self._best_order():
                self._time_left = earlier[2]
                return found
        self._goals, self._clouds, self._time_left = earlier
        return None

    def _identity(self) -> Hashable:
        """What a structure is built for: the kernels, with their parameters, and the points."""
        _, values, place, separated, *_ = self._problem
        leaves = (leaf for leaf in graph.inputs([separated.kernels]) if not leaf.axes)
        given = (values[leaf.attr.slot] for leaf in leaves)
        parameters = (v.value if isinstance(v, Number) else digest(place.memory.on_host(v)) for v in given)
        return separated, *parameters, *(digest(place.memory.inspect(cloud.points)) for cloud in self._clouds)

    def is_narrow(self, most_ratio: float) -> bool:
        """Whether the blocks that are computed stand for hardly more pairs than they have."""
        sample = self._forecast and self._forecast.sample
        return bool(sample and 0 < sample.covered <= most_ratio * sample.pairs)

    def summary(self) -> str:
        """A line for `explain`."""
        assert self._forecast
        (order, sample, _), call = self._forecast, self._problem.call
        return (
            f"interpolation of order {order}, with {sample.columns.proxies} proxies in a box and {sample.rows.leaf} "
            f"points in a leaf, computes about {float(f'{sample.pairs / call.rows:.2g}'):.0f} pairs for each point; "
            f"{_CHECKED_ROWS} exact rows check it against the tolerance of {self._problem.tolerance:g}"
        )

    def blocks_call(self) -> tuple[Call, Sequence[Any]]:
        """For `explain`: the call that would compute the blocks."""
        _, values, place, separated, *_ = self._problem
        assert self._forecast
        structure = self._structure(self._forecast, None, math.inf)
        assert structure
        return summing.over_blocks(place, separated, values, self._clouds, structure.arrangement)

    def results(self, run: Run) -> list[Any] | None:
        """The call's results, or None if they could not be had to the tolerance in less time than every pair takes."""
        structure, forecast = self._kept.get(self._key), self._forecast
        self._kept[self._key] = None  # Unless one serves. A solver then stops trying.
        for attempt in range(_ATTEMPTS + (forecast is None)):
            if attempt:
                forecast = self._best_order()
            if attempt or forecast:
                structure = forecast and self._structure(forecast, structure, self._time_left)
            if structure is None:
                break
            results, misses = self._checked(structure, run, attempt + 1)
            if (misses <= 1).all():
                self._kept[self._key] = structure
                return results
            if not np.isfinite(misses).all():
                break
            if forecast:  # A kept structure was built for other goals, so its miss says nothing of these.
                self._goals /= np.where(misses > 1, _MARGIN_AFTER_A_MISS * misses, 1)
            self._time_left -= self._problem.costs.running(self._problem.separated, structure.division)
        return None

    def _best_order(self) -> Forecast | None:
        """The order that promises the least time, or None if none would save any."""
        dimensions = max(sum(order > 1 for order in cloud.orders(2)) for cloud in self._clouds) or 1
        least, most = _ORDERS[dimensions]
        costs, digits = self._problem.costs, -math.log10(self._problem.tolerance)
        first = min(most, max(least, round(digits + 1 if dimensions == 3 else 1.5 * digits + 3)))
        best, tried = None, list[int]()

        def consider(*orders: float) -> None:
            nonlocal best
            for order in (min(most, max(least, round(each))) for each in orders):
                allowed = _MOST_FORETELLING * (best.seconds if best else costs.plain)
                if order not in tried and len(tried) * costs.foretelling <= allowed:
                    tried.append(order)
                    best = self._foretold(order, best.seconds if best else self._time_left) or best

        # A kernel with a pole does best near the first order. One without gains from large boxes and a high order.
        consider(first, 2.2 * first, 1.5 * first)
        for _ in range(2):
            if best:
                consider(1.17 * best.order, best.order / 1.17)
        return best

    def _cells(self, order: int) -> tuple[Cells, Cells]:
        proxies = max(math.prod(cloud.orders(order)) for cloud in self._clouds)
        rows, columns = (
            clouds.cells_of(c, order, self._leaf or self._problem.costs.leaf(proxies)) for c in self._clouds
        )
        return rows, columns

    def _estimator(self, cells: tuple[Cells, Cells]) -> Estimator:
        _, values, place, separated, *_ = self._problem
        return Estimator(place, separated, values, self._clouds, cells, self._goals)

    def _foretold(self, order: int, limit: float) -> Forecast | None:
        """What a sample foretells for this order, unless that is over `limit` seconds."""
        costs, separated, (rows, columns) = self._problem.costs, self._problem.separated, self._cells(order)
        size = self._clouds[0].size
        drawn = spread(size, _SAMPLED_LEAVES)
        hits = clouds.added_up(np.bincount(drawn // rows.leaf), rows.leaves)
        shares = hits * size / len(drawn) / np.maximum(1, rows.counts)
        most_pairs = (limit - costs.transfers(separated, rows, columns) - costs.foretelling) / costs.pair
        if most_pairs <= 0:
            return None
        sample = blocks.divide(self._estimator((rows, columns)), most_pairs, costs.estimate / costs.pair, shares)
        return sample and Forecast(order, sample, costs.running(separated, sample))

    def _structure(self, forecast: Forecast, earlier: Structure | None, seconds: float) -> Structure | None:
        """Divide all of the pairs. An earlier division of the same order is refined, so that none of it is lost."""
        costs, cells = self._problem.costs, (forecast.sample.rows, forecast.sample.columns)
        start = earlier.division.blocks if earlier and earlier.order == forecast.order else None
        most_pairs = max(seconds, 2 * forecast.seconds) / costs.pair
        division = blocks.divide(self._estimator(cells), most_pairs, costs.estimate / costs.pair, start=start)
        return division and Structure(
            forecast.order, division, summing.arranged(self._problem.place, self._clouds, division)
        )

    def _by_row(self, arrangement: Arrangement, run: Run) -> list[Any]:
        """Each result for the sorted rows. A sum over all pairs has not been added up yet."""
        call, values, place, separated, *_ = self._problem
        (sums,) = run(*summing.over_blocks(place, separated, values, self._clouds, arrangement))
        sums = summing.downwards(place, self._clouds[0], arrangement.rows, sums, separated.dtype)
        if separated.by_row is None:
            return [sums]
        return place.run(place.call(separated.by_row, call.rows, 1), [*values, sums, self._clouds[0].weights])

    def _exact(self, importance: Floats, count: int, seed: int) -> checking.ExactRows:
        call, values, place, *_ = self._problem
        return checking.exact_rows(place, call, values, self._clouds[0], importance, count, seed)

    def _checked(self, structure: Structure, run: Run, seed: int) -> tuple[list[Any], Floats]:
        """The results, and the ratio of each one's error to what passes. That is not finite if a result is not."""
        place, rows, totals = self._problem.place, self._clouds[0], self._problem.totals
        division, by_row = structure.division, self._by_row(structure.arrangement, run)
        importance = checking.by_error(division, rows.size) + checking.by_size(list(map(place.memory.inspect, by_row)))
        exact = self._exact(self._importance + importance, _CHECKED_ROWS, seed)
        rough = (
            self._by_row(summing.arranged(place, self._clouds, division, lowering=2), run) if any(totals) else by_row
        )
        results, misses = [], []
        for number, (found, is_total) in enumerate(zip(by_row, totals, strict=True)):
            on_host = place.memory.inspect(found)
            if is_total:
                total = on_host.sum(0, float, keepdims=True)
                results.append(place.adopt(total, self._problem.call.program.folds[number].dtype))
                error = exact.error_of_total(number, on_host, place.memory.inspect(rough[number]))
            else:
                results.append(unpermute(place.memory, place.backend, found, rows.order))
                total, error = on_host, exact.error(number, on_host)
            size = checking.norm(total)
            misses.append(math.nan if not math.isfinite(size) else error and error / max(size, self._floors[number]))
        return results, np.array(misses) / (_PASS * self._problem.tolerance)
