"""Runs a case on a device, and compares each result with its reference."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from portalazy._runtime.devices.device_set import Device, members_of
from portalazy._runtime.devices.explicit import use
from portalazy.backends.interface import Backend
from portalazy.conformance import skipping
from portalazy.conformance.cases import Case
from portalazy.conformance.observations import Observation, inputs_of, lazy_formula, observe
from portalazy.conformance.outcomes import Failure, Outcome
from portalazy.conformance.samples import draw
from portalazy.conformance.trials import Trial, trials

TOLERANCE = {"float32": 1e-5, "float64": 1e-12}

# Sometimes random terms cancel, so that no float sum is accurate. The reference is then far smaller than for other
# random inputs. Only in that case is a result that misses the tolerance judged together with further draws.
_DRAWS = 8
_CANCELLED = 0.2


def error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """`|got - expected| / |expected|`. It is infinite if an integer, a NaN or an infinity differs."""
    ours, theirs = got.numpy(), expected.numpy()
    if not expected.is_floating_point():
        return 0.0 if np.array_equal(ours, theirs) else math.inf
    finite = np.isfinite(theirs)
    if not finite.all():
        if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            return math.inf
        ours, theirs = ours[finite], theirs[finite]
    if np.array_equal(ours, theirs):
        return 0.0
    distance, size = math.sqrt(np.square(ours - theirs).sum()), math.sqrt(np.square(theirs).sum())
    return distance / size if size and math.isfinite(distance) else math.inf


def _passes(seen: Observation, found: float) -> bool:
    return found <= TOLERANCE.get(seen.precision, 0)


def _describe(seen: Observation, found: float) -> str:
    """The error, and the entry that is furthest from its reference."""
    got, expected = seen.got.flatten(), seen.expected.flatten()
    same = (got == expected) | (got.isnan() & expected.isnan())
    k = int(torch.where(same, -1, (got.double() - expected.double()).abs().nan_to_num(math.inf)).argmax())
    example = f"entry {k} of {len(got)} is {got[k].item()!r}, not {expected[k].item()!r}"
    return f"error {found:.1e}; {example}" if math.isfinite(found) else example


def _pooled_if_cancelled(seen: Observation, others: Sequence[Observation]) -> Observation:
    """The observation stacked with those of other draws if its terms have cancelled, and otherwise unchanged."""
    draws = (seen, *others)
    got, expected = torch.stack([one.got for one in draws]), torch.stack([one.expected for one in draws])
    squares = expected.nan_to_num(0, 0, 0).square()
    cancelled = squares[0].mean() < _CANCELLED**2 * squares[1:].mean()
    return replace(seen, got=got, expected=expected) if cancelled else seen


def _judge(case: Case, trial: Trial, device: torch.device, seed: int, outcome: Outcome) -> None:
    """Run one trial, and add its checks, failures and largest errors to `outcome`."""
    further: list[list[Observation]] = []
    for position, seen in enumerate(observe(case, trial, device, seed)):
        found = error(seen.got, seen.expected)
        if not _passes(seen, found) and seen.expected.is_floating_point():
            further = further or [list(observe(case, trial, device, seed + k)) for k in range(1, _DRAWS)]
            seen = _pooled_if_cancelled(seen, [other[position] for other in further])
            found = error(seen.got, seen.expected)
        outcome.checks += 1
        if not _passes(seen, found):
            outcome.failures.append(Failure(seen.record, seen.check, str(trial), _describe(seen, found)))
        elif seen.expected.is_floating_point():
            outcome.worst[seen.precision] = max(found, outcome.worst.get(seen.precision, 0))


def _judge_skipping(case: Case, trial: Trial, backend: Backend, device: torch.device, outcome: Outcome) -> None:
    """Check that the trial and its derivatives skip pairs: a walk that skips none would pass every other check."""
    with use(backend), skipping.recorded(backend) as walks:
        list(observe(case, trial, device, 0))
    outcome.checks += 1
    if detail := skipping.fault(walks):
        outcome.failures.append(Failure(case.subject.name, "skips pairs", str(trial), detail))


def _tile_edges(case: Case, backend: Device) -> tuple[int, int]:
    """The rows in a group and the columns in a tile, as planned for the case. Trials take sizes around these."""
    random = np.random.default_rng(0)
    arrays = [torch.tensor(draw(spec, case, Trial(64, 64, 0), random)) for _, _, spec in inputs_of(case)]
    formula, dim, extras = lazy_formula(case, arrays, "Vi")
    with use(backend.variant(overrides=case.overrides)):
        plan = case.subject.reduction.explain(formula, dim, *extras).plan
    return plan.lanes * plan.unroll * plan.group_size, plan.tile


def _run(case: Case, backend: Device, device: torch.device) -> tuple[Outcome, bool]:
    """Run the case's trials. Returns the outcome, and whether an exception cut it short."""
    outcome = Outcome(backend.name, case.subject.family, str(case))
    doing = "planning"
    # Kernels are loaded once for each Device object, so trials share these.
    variant = cache(
        lambda splits, strips: backend.variant(overrides=replace(case.overrides, splits=splits, strips=strips))
    )
    try:
        for number, trial in enumerate(trials(case, *_tile_edges(case, backend))):
            doing = str(trial)
            with use(chosen := variant(trial.splits, trial.strips)):
                _judge(case, trial, device, number * _DRAWS, outcome)
            if trial.must_skip and isinstance(chosen, Backend):
                _judge_skipping(case, trial, chosen, device, outcome)
    except Exception as exception:  # One case that a driver cannot build must not hide the others.
        outcome.failures.append(Failure(case.subject.name, "runs", doing, f"{type(exception).__name__}: {exception}"))
        return outcome, True
    return outcome, False


def check(case: Case, backend: Device, device: torch.device | None = None) -> Outcome:
    """Run every trial of the case, with its tensors on `device` (by default, the host)."""
    subject, device = case.subject, device or torch.device("cpu")
    if subject.needs_float64 and not all(member.limits.float64 for member in members_of(backend)):
        return Outcome(backend.name, subject.family, str(case), skipped="the device has no float64")
    outcome, raised = _run(case, backend, device)
    if raised and len(subject.formulas) > 1:
        # An exception does not say which formula of a shared kernel caused it.
        for formula in subject.formulas:
            alone = replace(case, subject=replace(subject, name=formula.name, formulas=(formula,)))
            outcome.failures += [f for f in _run(alone, backend, device)[0].failures if f.check == "runs"]
    return outcome
