"""Stores the overrides that `portalazy tune` found in the cache on disk, for later processes to use.

They are keyed by the simplified Program, the class of calls that its kernel serves, and the device. The library's
version is in the key too, since a plan has only been timed and checked with the compiler that it was tuned on.
"""

import json
from dataclasses import asdict, replace

from portalazy import _cache
from portalazy._compiler.ir.fingerprint import fingerprint
from portalazy._compiler.ir.program import Program
from portalazy._compiler.pipeline import Specialisation
from portalazy._compiler.planning.target import Limits, PlanOverrides
from portalazy._version import __version__
from portalazy.backends.interface import Backend


def load(simplified: Program, known: Specialisation, device: Backend, limits: Limits) -> PlanOverrides:
    """The stored overrides, or none. `limits` are those that the kernel is planned for."""
    stored = _cache.load(*_key(simplified, known, device, limits), "plan")
    return PlanOverrides() if stored is None else PlanOverrides(**json.loads(stored))


def store(simplified: Program, known: Specialisation, device: Backend, overrides: PlanOverrides) -> None:
    """Write a kernel's overrides to the cache. This raises OSError if it cannot, so that no tuning is silently lost."""
    _cache.store(*_key(simplified, known, device, device.limits), "plan", json.dumps(asdict(overrides)).encode())


def _key(simplified: Program, known: Specialisation, device: Backend, limits: Limits) -> tuple[str, str, str]:
    # The size classes and the scaling matter only through the simplified Program.
    calls = known._replace(classes=(), scaled=None)
    # These limits only size a launch, and may change with the process's threads and memory.
    kernel_limits = replace(limits, compute_units=0, workers=0, max_allocation=0, memory=0)
    compiler = __version__, list(asdict(PlanOverrides())), device.dialect.name, kernel_limits
    return repr((fingerprint(simplified), calls)), repr(compiler), device.description
