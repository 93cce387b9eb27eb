"""Runs a large sum by a far field, if its formula is a kernel of two points and that promises to save time."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler.transforms.separation import separated
from portalazy._runtime.call import Call
from portalazy._runtime.devices.device_set import DeviceSet
from portalazy._runtime.far_field import costs, method, problems, reuse
from portalazy._runtime.far_field.launching import Place
from portalazy._runtime.far_field.method import FarField
from portalazy._runtime.far_field.planning import Problem
from portalazy._runtime.far_field.problems import Part
from portalazy._runtime.launch.specialise import Prepared
from portalazy._runtime.partition.strategy import Description, Launched, RunPart
from portalazy._runtime.sorting.kd_order import MOST_POINTS

LABEL = "far field"
TOO_SMALL = "the call is too small to repay a far field"
LEAST_WORK = 4e9  # In operations. Trying a far field in vain would slow a smaller call by over a tenth.

_LEAST_EPSILONS = 16  # A smaller tolerance is lost in rounding.
_HALF_EPSILON = 2.0**-10
_MOST_TRYING = 0.08  # The share of the plain way's time that may be spent to learn that a far field does not pay.


class Approximated(NamedTuple):
    """The strategy that solves each of a call's problems by a far field, or else computes its pairs."""

    call: Call
    values: Sequence[Any]
    place: Place
    parts: list[Part]
    started: list[FarField]  # The first problem, on which the choice was made. It is freed once it has been solved.

    def run(self, run_part: RunPart) -> Launched:
        device = self.call.device if isinstance(self.call.device, DeviceSet) else self.place.backend

        def run(call: Call, values: Sequence[Any]) -> list[Any]:
            return run_part(call._replace(device=device), values)[0]

        def solved(call: Call, values: Sequence[Any]) -> list[Any]:
            field = self.started.pop() if self.started else _started(call, values, self.place, self.call)
            return (None if isinstance(field, str) else field.results(run)) or run(call, values)

        results: dict[int, Any] = {}
        with np.errstate(all="ignore"):
            for part in self.parts:
                found = part.joined(self.place, list(itertools.starmap(solved, part.problems())))
                results.update(zip(part.sinks, found, strict=True))
        return [results[sink] for sink in range(len(results))], device

    def describe(self) -> Description:
        field = self.started[0]
        call, values = field.blocks_call()
        return Description(LABEL, field.summary(), call, values)


def choose(call: Call, values: Sequence[Any], prepared: Prepared) -> Approximated | str:
    """The strategy, or the reason why the call has no far field. The questions come in order of their cost."""
    backend, tolerance = prepared.backend, prepared.policy.tolerance
    is_forced = backend.overrides.far_field
    assert tolerance is not None
    if is_forced is False:
        return "the plan's overrides forbid it"
    if not call.rows * call.columns * math.prod(call.batch) or (prepared.work < LEAST_WORK and not is_forced):
        return TOO_SMALL
    if isinstance(parts := problems.parts_of(call, values), str):
        return parts
    epsilon = max(np.finfo(node.dtype.label).eps for node in call.program.nodes if node.dtype.is_float and node.axes)
    if tolerance < max(_LEAST_EPSILONS * epsilon, _HALF_EPSILON if call.program.half_type else 0):
        return "the tolerance is within the formula's rounding"
    if call.is_sparse:
        return "the mask keeps few pairs"
    if call.memory.is_capturing():
        return "its checks would wait for the GPU, which a CUDA graph forbids"
    # Every pair of the blocks is wanted, and no part approximates by itself.
    place = Place(call.memory, backend, prepared.policy._replace(tolerance=0))
    with np.errstate(all="ignore"):
        field = _started(*next(parts[0].problems()), place, call)
    return field if isinstance(field, str) else Approximated(call, values, place, parts, [field])


def _started(call: Call, values: Sequence[Any], place: Place, whole: Call) -> FarField | str:
    """One problem of the `whole` call, with its order chosen, or the reason to compute its pairs."""
    limits, is_forced = place.backend.limits, place.backend.overrides.far_field
    if isinstance(form := separated(call.program, len(values)), str):
        return form
    estimate = costs.of(form, call.rows, call.columns, call.program.pair_cost, limits)
    if estimate.sorting + estimate.foretelling > _MOST_TRYING * estimate.plain and not is_forced:
        return TOO_SMALL
    if 4 * max(call.rows, call.columns) > MOST_POINTS or not costs.fits(form, call.rows, call.columns, limits):
        return f"{place.backend.name} has no room for one"
    if not problems.labels_number_the_points(place, call, values, form):
        return "the formula compares labels"
    assert whole.policy and whole.policy.tolerance
    return method.started(Problem(call, values, place, form, whole.policy.tolerance, estimate), reuse.current())
