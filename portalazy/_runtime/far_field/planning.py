"""Chooses a far field's order, and builds its blocks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler.transforms.interpolation import Floats
from portalazy._compiler.transforms.separation import Separated
from portalazy._runtime.call import Call
from portalazy._runtime.far_field import blocks, summing
from portalazy._runtime.far_field.blocks import Division, Estimator
from portalazy._runtime.far_field.clouds import Cells, Cloud, added_up, cells_of
from portalazy._runtime.far_field.costs import Costs
from portalazy._runtime.far_field.launching import Place
from portalazy._runtime.far_field.summing import Arrangement
from portalazy._runtime.skipping.samples import spread

_ORDERS = {1: (4, 24), 2: (4, 24), 3: (3, 24)}  # The least and the greatest, by dimension.
_SAMPLED_LEAVES = 32
_MOST_FORETELLING = 0.05  # As a share of the least time that has been found.
_MOST_SURPRISE = 2  # A division may take this many times what its sample foretold, whatever time is left.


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
        """For each result, whether it is a sum over all pairs."""
        return [fold.is_total for fold in self.call.program.folds]


class Forecast(NamedTuple):
    """An order, with what a sample of the pairs foretells for it."""

    order: int
    sample: Division
    seconds: float


class Structure(NamedTuple):
    """All that a far field builds. It was fitted to one call's weights, but holds none."""

    order: int
    division: Division
    arrangement: Arrangement


class Planner(NamedTuple):
    problem: Problem
    clouds: tuple[Cloud, Cloud]
    goals: Floats  # For each result, the norm that its estimated error may have.
    seconds: float  # The most that the far field may take.

    def best_order(self) -> Forecast | None:
        """The order that promises the least time, or None if none is quick enough."""
        dimensions = max(sum(order > 1 for order in cloud.orders(2)) for cloud in self.clouds) or 1
        (least, most), costs = _ORDERS[dimensions], self.problem.costs
        best, tried = None, list[int]()

        def consider(*orders: float) -> None:
            nonlocal best
            for order in (min(most, max(least, round(each))) for each in orders):
                allowed = _MOST_FORETELLING * (best.seconds if best else costs.plain)
                if order not in tried and len(tried) * costs.foretelling <= allowed:
                    tried.append(order)
                    best = self._foretold(order, best.seconds if best else self.seconds) or best

        # A kernel with a pole does best near the first order. One without gains from large boxes and a high order.
        digits = -math.log10(self.problem.tolerance)
        first = round(digits + 1 if dimensions == 3 else 1.5 * digits + 3)
        consider(first, 2.2 * first, 1.5 * first)
        for _ in range(2):
            if best:
                consider(1.17 * best.order, best.order / 1.17)
        return best

    def structure(self, forecast: Forecast, earlier: Structure | None = None) -> Structure | None:
        """Divide all of the pairs. An earlier division of the same order is refined, so that none of it is lost."""
        costs, estimator = self.problem.costs, self._estimator((forecast.sample.rows, forecast.sample.columns))
        start = earlier.division.blocks if earlier and earlier.order == forecast.order else None
        most_pairs = max(self.seconds, _MOST_SURPRISE * forecast.seconds) / costs.pair
        if division := blocks.divide(estimator, most_pairs, costs.estimate / costs.pair, start=start):
            return Structure(forecast.order, division, summing.arranged(self.problem.place, self.clouds, division))
        return None

    def _estimator(self, cells: tuple[Cells, Cells]) -> Estimator:
        _, values, place, separated, *_ = self.problem
        return Estimator(place, separated, values, self.clouds, cells, self.goals)

    def _foretold(self, order: int, limit: float) -> Forecast | None:
        """What a sample foretells for this order, unless that is over `limit` seconds."""
        call, _, place, separated, _, costs = self.problem
        proxies = max(math.prod(cloud.orders(order)) for cloud in self.clouds)
        rows, columns = (cells_of(c, order, place.backend.overrides.leaf or costs.leaf(proxies)) for c in self.clouds)
        most_pairs = (limit - costs.transfers(separated, rows, columns) - costs.foretelling) / costs.pair
        if most_pairs <= 0:
            return None
        drawn = spread(call.rows, _SAMPLED_LEAVES)
        hits = added_up(np.bincount(drawn // rows.leaf), rows.leaves)
        shares = hits * call.rows / len(drawn) / np.maximum(1, rows.counts)
        sample = blocks.divide(self._estimator((rows, columns)), most_pairs, costs.estimate / costs.pair, shares)
        return sample and Forecast(order, sample, costs.running(separated, sample))
