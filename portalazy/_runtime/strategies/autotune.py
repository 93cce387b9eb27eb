"""Times other plans for the kernels that a program runs, on its own inputs, and stores those that win."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler import pipeline
from portalazy._compiler.planning.plan import Plan
from portalazy._compiler.planning.target import MATMUL_MODES, Limits, PlanOverrides
from portalazy._runtime.call import Call
from portalazy._runtime.launch import tuned_plans
from portalazy._runtime.launch.runner import traverse
from portalazy._runtime.launch.specialise import Prepared
from portalazy.backends.interface import Backend

_LEAST_WORK = 1e8  # A smaller call's time is mostly overhead.
_LEAST_GAIN = 1.05
_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS_PER_COMPARISON = 3, 15, 0.3
_AGREEMENT = 1e-4


class Finding(NamedTuple):
    """The outcome of tuning one kernel. `gain` is the speed-up over the planner's plan."""

    call: Call
    overrides: PlanOverrides  # Empty if the planner's own choice stands.
    gain: float


def tuning(device: Backend, report: Callable[[Finding], None]) -> Backend:
    """A variant of the device that tunes each large kernel before its first run, and reports what it finds."""
    seen = set()

    def tune(call: Call, values: Sequence[Any], prepared: Prepared) -> None:
        key = call.program, prepared.known
        is_probe = call.tree is not None and call.tree.counts_visits
        if prepared.work >= _LEAST_WORK and not is_probe and key not in seen and not call.memory.is_capturing():
            seen.add(key)
            report(_Search(device, call, values, prepared).run())

    tuner = device.variant()
    tuner.before_launch = tune
    return tuner


def _alternatives(plan: Plan, limits: Limits) -> Iterator[tuple[str, Sequence[Any]]]:
    """The values to try for each choice. No tile exceeds the planner's longest, which bounds a sum's rounding."""
    if limits.is_gpu:
        yield "matmul_mode", MATMUL_MODES if limits.tensor_cores else MATMUL_MODES[:2]
    yield "unroll", (1, 2, 4, 8) if limits.is_gpu else (1, 2, 3, 4, 6)
    if limits.is_gpu:
        yield "group_size", (32, 64, 128, 256)
        yield "stage", (False, True)
    else:
        yield "lanes", (max(1, plan.lanes // 2),)
        yield "register_tile", (0, 4, 6, 8)
    yield "tile", (32, 64, 128)


class _Search:
    """A greedy search, one choice at a time: each alternative is timed against the best plan so far."""

    def __init__(self, device: Backend, call: Call, values: Sequence[Any], prepared: Prepared) -> None:
        self._device, self._call, self._values, self._prepared = device, call, values, prepared

    def run(self) -> Finding:
        device, program, known = self._device, self._call.program, self._prepared.known
        default = pipeline.generate(program, known, device.target._replace(overrides=PlanOverrides()))
        # Overriding any choice, even with the planner's own, keeps a plan that was stored earlier from being used.
        first = best = device.variant(overrides=PlanOverrides(unroll=default.plan.unroll))
        expected, sources = self._results(first), {default.lowered.source}
        for name, choices in _alternatives(default.plan, device.limits):
            for choice in choices:
                candidate = device.variant(overrides=replace(best.overrides, **{name: choice}))
                generated = pipeline.generate(program, known, candidate.target)
                if generated.lowered.source not in sources and not generated.plan.refusal:
                    sources.add(generated.lowered.source)
                    if self._agrees(candidate, expected) and self._gain(best, candidate) > _LEAST_GAIN:
                        best = candidate
        # Compare once more, since the winner of many noisy comparisons may have been lucky.
        gain = 1.0 if best is first else self._gain(first, best)
        found = (
            Finding(self._call, best.overrides, gain)
            if gain > _LEAST_GAIN
            else Finding(self._call, PlanOverrides(), 1.0)
        )
        tuned_plans.store(pipeline.simplified(program, known), known, device, found.overrides)
        return found

    def _results(self, device: Backend) -> list[Any]:
        prepared = self._prepared._replace(backend=device, arrays=dict(self._prepared.arrays))
        return list(map(self._call.memory.inspect, traverse(self._call, self._values, prepared)))

    def _agrees(self, candidate: Backend, expected: list[Any]) -> bool:
        try:
            found = self._results(candidate)
        except (RuntimeError, MemoryError):  # The driver cannot build or hold this plan.
            return False
        compared = zip(self._call.program.results, found, expected, strict=True)
        # A sum of exponentials may be split between its shift and its total in any way.
        return all(_is_close(ours, theirs) for field, ours, theirs in compared if field.name not in ("shift", "total"))

    def _gain(self, current: Backend, candidate: Backend) -> float:
        """How many times faster the candidate is. The two take turns, and the best time of each counts."""
        times, start = [math.inf, math.inf], time.perf_counter()
        for number in range(_MOST_ROUNDS):
            if number >= _LEAST_ROUNDS and time.perf_counter() - start > _SECONDS_PER_COMPARISON:
                break
            for side, device in enumerate((current, candidate)):
                times[side] = min(times[side], self._seconds(device))
        return times[0] / times[1]

    def _seconds(self, device: Backend) -> float:
        start = time.perf_counter()
        self._results(device)
        return time.perf_counter() - start


def _is_close(found: Any, expected: Any) -> bool:
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(found, expected, 0, _AGREEMENT * scale, equal_nan=True))
