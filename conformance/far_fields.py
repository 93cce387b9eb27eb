"""Sums under a tolerance. Only large calls take a far field by themselves, so these cases force one on small clouds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from portalazy._runtime.call import Call
from portalazy._runtime.devices.explicit import use
from portalazy._runtime.tolerance import tolerance
from portalazy.backends.interface import Backend
from portalazy.conformance.checks import error
from portalazy.conformance.outcomes import Failure, Outcome
from portalazy.torch import Pm, Vi, Vj

FAMILY = "far field"

_ROWS, _COLUMNS, _LEAF = 601, 701, 32
_MOST_SHARE = 0.9  # Of the pairs, for blocks that count as a far field. Each pair of proxies counts as a pair.


@dataclass(frozen=True)
class FarCase:
    """The sum over j of `formula(x - y, scale) * b`. The formula takes lazy tensors and dense ones."""

    name: str
    formula: Callable[[Any, Any], Any]
    dimensions: int
    tolerance: float
    dtype: torch.dtype = torch.float32
    has_gradient: bool = False  # For the columns' points and the scale, which is a sum over all pairs.

    def __str__(self) -> str:
        return f"{self.name} [{self.dimensions}-D, to {self.tolerance:g}]"


def _squares(offsets: Any) -> Any:
    return (offsets**2).sum(-1, keepdim=True)


CASES = (
    FarCase("a logarithm", lambda r, s: (s * r).abs().log(), 1, 1e-9, torch.float64),
    FarCase("Coulomb's law", lambda r, s: s * _squares(r).rsqrt(), 3, 3e-2),
    FarCase("a Cauchy kernel", lambda r, s: 1 / (1 + s * _squares(r)), 2, 1e-2, has_gradient=True),
)


def cases(device: Backend, is_full: bool = False) -> tuple[FarCase, ...]:
    """Each takes about ten compiles, so OpenCL on a CPU, which compiles slowly, has just one in the quick set."""
    return CASES if is_full or device.runs_in_process or device.limits.is_gpu else CASES[1:2]


def _results(case: FarCase, is_lazy: bool, device: torch.device) -> list[Tensor]:
    random = torch.Generator().manual_seed(0)
    x, y = (torch.rand(size, case.dimensions, generator=random, dtype=case.dtype) for size in (_ROWS, _COLUMNS))
    b, scale = torch.randn(_COLUMNS, 1, generator=random), torch.tensor([3.0])
    x, y, b, scale = (each.to(device, case.dtype if is_lazy else torch.float64) for each in (x, y, b, scale))
    wanted = [each.requires_grad_(case.has_gradient) for each in (y, scale)]
    if is_lazy:
        sums = (case.formula(Vi(x) - Vj(y), Pm(scale)) * Vj(b)).sum(dim=1)
    else:
        sums = (case.formula(x[:, None] - y, scale) * b).sum(1)
    gradients = torch.autograd.grad(sums.sum(), wanted) if case.has_gradient else ()
    return [each.detach().cpu().double() for each in (sums, *gradients)]


def check(case: FarCase, backend: Backend, device: torch.device) -> Outcome:
    """Run one case, with its tensors on `device`.

    A far field that fails its own check computes every pair, which would hide a faulty kernel. So that fails here too.
    """
    outcome = Outcome(backend.name, FAMILY, str(case))
    if case.dtype is torch.float64 and not backend.limits.float64:
        return replace(outcome, skipped="the device has no float64")
    trial, launched = f"{_ROWS} kept x {_COLUMNS} reduced", list[Call]()
    forced = backend.variant(overrides=replace(backend.overrides, far_field=True, leaf=_LEAF))
    forced.before_launch = lambda call, *_: launched.append(call)
    try:
        with use(forced), tolerance(case.tolerance):
            found = _results(case, True, device)
    except Exception as exception:  # One case that a driver cannot build must not hide the others.
        outcome.failures.append(Failure(case.name, "runs", trial, f"{type(exception).__name__}: {exception}"))
        return outcome
    names, expected = ("values", "gradient for y", "gradient for the scale"), _results(case, False, torch.device("cpu"))
    for name, off_by in zip(names, map(error, found, expected), strict=False):
        if not off_by <= case.tolerance:
            outcome.failures.append(Failure(case.name, name, trial, f"error {off_by:.1e}"))
    pairs = (call.domain.pairs if call.domain else call.rows * call.columns for call in filter(_is_a_sum, launched))
    if (share := max(pairs) / (_ROWS * _COLUMNS)) > _MOST_SHARE:
        outcome.failures.append(Failure(case.name, "takes a far field", trial, f"it computed {share:.0%} of the pairs"))
    outcome.checks = len(found) + 1
    return outcome


def _is_a_sum(call: Call) -> bool:
    """Whether a launch is that of a far field's blocks, or of every pair."""
    return call.domain is not None or {call.rows, call.columns} == {_ROWS, _COLUMNS}
