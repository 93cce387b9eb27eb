"""Runs a large sum by a far field, if its formula is a kernel of two points and that promises to save time."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler.analysis.kernel_points import MOST_DIMENSIONS
from portalazy._compiler.ir import half_types
from portalazy._compiler.ir.program import Fold, Program
from portalazy._compiler.transforms import interpolation_error
from portalazy._compiler.transforms.interpolation import Floats
from portalazy._compiler.transforms.separation import separated
from portalazy._runtime.call import Call
from portalazy._runtime.devices.device_set import DeviceSet
from portalazy._runtime.far_field import checking, costs, method, problems, reuse
from portalazy._runtime.far_field.launching import Place
from portalazy._runtime.far_field.method import FarField, Run, Solution
from portalazy._runtime.far_field.planning import Problem
from portalazy._runtime.far_field.problems import Part
from portalazy._runtime.launch.specialise import Prepared
from portalazy._runtime.partition.strategy import Description, Launched, RunPart
from portalazy._runtime.skipping import equal_inputs
from portalazy._runtime.skipping.costs import seconds_per_operation
from portalazy._runtime.sorting.kd_order import MOST_POINTS

LABEL = "far field"
TOO_SMALL = "the call is too small to repay a far field"
LEAST_WORK = 4e9  # In operations. Trying a far field in vain would slow a smaller call by over a tenth.

_LEAST_SECONDS = 0.05  # Of the plain way. No shorter call takes a far field, so none needs to wait for a GPU.
_LEAST_EPSILONS = 16  # A smaller tolerance is lost in rounding.
_ATTEMPTS = 3  # For sums of several problems. After that, every pair is computed.
_MOST_TRYING = 0.08  # The share of the plain way's time that may be spent to learn that a far field does not pay.
_MOST_USES = 10  # Every subset of this many alike gradients is checked. Of more, the pairs and the whole are.


class _Result(NamedTuple):
    fold: Fold
    array: Any
    error: float  # The norm of the estimated errors in the problems that it is made of,
    size: float  # and that of their results.

    def added_up(self, place: Place) -> Floats:
        """The array as the user will get it."""
        return place.memory.inspect(self.array).sum(self.fold.added_axes, float, keepdims=True)  # type: ignore


class Approximated(NamedTuple):
    """The strategy that solves each of a call's problems by a far field, or else computes its pairs."""

    call: Call
    tolerance: float
    time_share: float  # See `choose`.
    place: Place
    parts: list[Part]
    started: list[FarField]  # The first problem, on which the choice was made. It is freed once it has been solved.

    def run(self, run_part: RunPart) -> Launched:
        device = self.call.device if isinstance(self.call.device, DeviceSet) else self.place.backend

        def run(call: Call, values: Sequence[Any]) -> list[Any]:
            return run_part(call._replace(device=device), values)[0]

        tolerance, attempts = self.tolerance, _ATTEMPTS
        with np.errstate(all="ignore"):
            while True:
                found: dict[int, _Result] = {}
                for part in self.parts:
                    found.update(zip(part.sinks, self._results(part, tolerance, run), strict=True))
                results = [found[sink] for sink in range(len(found))]
                # Only a derivative has results that autograd goes on to add to each other.
                needed = None if self.call.checks_input else _tolerance_for_uses(self.place, results, self.tolerance)
                if needed is None:
                    return [result.array for result in results], device
                attempts -= 1
                tolerance = min(needed, tolerance / 2) if attempts else 0

    def _results(self, part: Part, wanted: float, run: Run) -> list[_Result]:
        """A part's results. If sums of several problems cancel, those are solved again, to a smaller tolerance."""
        tolerance, attempts, folds = wanted, _ATTEMPTS, part.call.program.folds
        while True:
            solutions = [self._solved(*problem, tolerance, run) for problem in part.problems()]
            arrays = part.joined(self.place, [solution.results for solution in solutions])
            errors = np.hstack([solution.errors.reshape(len(folds), -1) for solution in solutions])
            sizes = np.hstack([solution.sizes.reshape(len(folds), -1) for solution in solutions])
            results = list(map(_Result, folds, arrays, map(checking.norm, errors), map(checking.norm, sizes)))
            needed = _tolerance_for_sums(self.place, results, wanted)
            if needed is None:
                return results
            attempts -= 1
            tolerance = min(needed, tolerance / 2) if attempts else 0

    def _solved(self, call: Call, values: Sequence[Any], tolerance: float, run: Run) -> Solution:
        field = self.started.pop() if self.started else _started(call, values, self.place, tolerance, self.time_share)
        with _unless_out_of_memory():
            if not isinstance(field, str) and (solution := field.solved(run)):
                return solution
        del field
        return Solution(run(call, values), *np.zeros((2, len(call.program.folds))))

    def describe(self) -> Description:
        field = self.started[0]
        call, values = field.blocks_call()
        return Description(LABEL, field.summary(), call, values)


def choose(
    call: Call, values: Sequence[Any], prepared: Prepared, time_share: Callable[[], float]
) -> Approximated | str:
    """The strategy, or the reason why the call has no far field. The questions come in order of their cost.

    `time_share` gives the share of the plain way's time that the call takes without a tolerance.
    """
    backend, tolerance = prepared.backend, prepared.policy.tolerance
    is_forced = backend.overrides.far_field
    assert tolerance is not None
    if is_forced is False:
        return "the plan's overrides forbid it"
    if not call.rows * call.columns * math.prod(call.batch) or (prepared.work < LEAST_WORK and not is_forced):
        return TOO_SMALL
    if call.is_sparse:
        return "the mask keeps few pairs"
    if call.memory.is_capturing():
        return "its checks would wait for the GPU, which a CUDA graph forbids"
    if prepared.work * seconds_per_operation(call.program, backend.limits) < _LEAST_SECONDS and not is_forced:
        return TOO_SMALL
    if isinstance(parts := problems.parts_of(equal_inputs.all_merged(call, values, MOST_DIMENSIONS), values), str):
        return parts
    # Every pair of the blocks is wanted, and no part approximates by itself.
    place = Place(call.memory, backend, prepared.policy._replace(tolerance=0))
    share = 1 if is_forced else time_share()
    with np.errstate(all="ignore"):
        field = _started(*next(parts[0].problems()), place, tolerance, share)
    if isinstance(field, str):
        return method.NARROW if share < 1 and field in (TOO_SMALL, method.TOO_ROUGH) else field
    return Approximated(call, tolerance, share, place, parts, [field])


def _started(call: Call, values: Sequence[Any], place: Place, tolerance: float, time_share: float) -> FarField | str:
    """One problem with its order chosen, or the reason to compute its pairs."""
    limits, is_forced = place.backend.limits, place.backend.overrides.far_field
    if isinstance(form := separated(call.program, len(values)), str):
        return form
    if tolerance < _least_tolerance(call.program):
        return "the tolerance is within the formula's rounding"
    estimate = costs.of(form, call.rows, call.columns, time_share * call.program.pair_cost, limits)
    if estimate.sorting + estimate.foretelling > _MOST_TRYING * estimate.plain and not is_forced:
        return TOO_SMALL
    if not interpolation_error.has_bounds(form):
        return "an operation of the kernel has no bounds"
    if 4 * max(call.rows, call.columns) <= MOST_POINTS and costs.fits(form, call.rows, call.columns, limits):
        with _unless_out_of_memory():
            try:
                if not problems.labels_number_the_points(place, call, values, form):
                    return "the formula compares labels"
                return method.started(Problem(call, values, place, form, tolerance, estimate), reuse.current())
            except (IndexError, ZeroDivisionError):  # It is an error only if the mask keeps a pair that uses it.
                return "an index is out of range, or an integer divisor is 0"
    return f"{place.backend.name} has no room for one"


@contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    """A block that is abandoned if memory runs out. Computing every pair takes less, and can run in chunks."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and type(error).__name__ != "OutOfMemoryError":  # That is torch's.
            raise


def _least_tolerance(whole: Program) -> float:
    epsilon = max(np.finfo(node.dtype.label).eps for node in whole.nodes if node.dtype.is_float and node.axes)
    return max(_LEAST_EPSILONS * float(epsilon), half_types.EPSILONS[whole.half_type])


def _tolerance_for_sums(place: Place, results: Sequence[_Result], tolerance: float) -> float | None:
    """The tolerance that the problems need, if their own has not been enough for the sums that are made of them.

    Those are sums over batch entries, segments or channels. The errors of their terms are taken to be independent.
    """
    needed = []
    for result in results:
        if (result.fold.is_total or result.fold.added_axes) and result.error:
            sums = result.added_up(place)
            if result.error > (allowed := tolerance * checking.norm(sums[np.isfinite(sums)])):
                needed.append(float(allowed / result.size))
    return min(needed, default=None)


def _tolerance_for_uses(place: Place, results: Sequence[_Result], tolerance: float) -> float | None:
    """The same for the gradient of an array that the formula uses more than once, as in `Vi(u) - Vj(u)`.

    Each use has a result of its own, and nothing here says which are of one array. So any of one shape may be added.
    """
    alike = defaultdict(list)
    for result in (result for result in results if not result.fold.is_total):
        sizes = enumerate(result.array.shape, -result.array.ndim)
        alike[tuple(size for axis, size in sizes if size > 1 and axis not in result.fold.added_axes)].append(result)
    needed = []
    for uses in alike.values():
        if len(uses) < 2 or not any(use.error for use in uses):
            continue
        unit = max(use.size for use in uses) or 1
        terms = np.stack([use.added_up(place).ravel() for use in uses]) / unit
        products = np.einsum("ap,bp->ab", terms, terms)
        for count in range(2, len(uses) + 1) if len(uses) <= _MOST_USES else (2, len(uses)):
            for chosen in itertools.combinations(range(len(uses)), count):
                allowed = tolerance * unit * np.sqrt(products[np.ix_(chosen, chosen)].sum().clip(0))
                if math.hypot(*(uses[k].error for k in chosen)) > allowed:
                    needed.append(float(allowed / math.hypot(*(uses[k].size or unit for k in chosen))))
    return min(needed, default=None)
