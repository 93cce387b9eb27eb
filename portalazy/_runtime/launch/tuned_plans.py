"""The choices that `portalazy tune` found, kept in the cache under the kernel that the planner would have made."""

import json
from dataclasses import asdict

from portalazy import _cache
from portalazy._compiler.planning.target import PlanOverrides, Source
from portalazy.backends.interface import Backend


def _key(source: Source, device: Backend) -> tuple[str, str, str]:
    return source.text, " ".join(asdict(PlanOverrides())), device.description


def load(source: Source, device: Backend) -> PlanOverrides:
    stored = _cache.load(*_key(source, device), "plan")
    return PlanOverrides() if stored is None else PlanOverrides(**json.loads(stored))


def store(source: Source, device: Backend, overrides: PlanOverrides) -> None:
    """Raises OSError if the cache cannot be written: the time would have been spent for nothing."""
    _cache.store(*_key(source, device), "plan", json.dumps(asdict(overrides)).encode())
