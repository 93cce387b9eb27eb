"""Several devices, named together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from numbers import Real
from typing import Any, Self

from portalazy._compiler.planning.target import Limits, PlanOverrides
from portalazy.backends.interface import Backend


@dataclass(frozen=True, repr=False)
class DeviceSet:
    """Devices that share each large call. `partition/multi_device.py` gives each member its part.

    A shared call returns a copy with `shares` and `axis` set, so that its gradient meets each pair on the same device.
    """

    members: tuple[Backend, ...]
    shares: tuple[float, ...] | None = None  # By default they follow the measured speeds.
    axis: int | None = None  # Counted from the end: -1 for the columns, -2 for the rows, and then the batch.
    speeds: dict[Any, Any] = field(default_factory=dict, compare=False)  # A `Speeds` for each Program and size.

    @property
    def name(self) -> str:
        return ",".join(member.name for member in self.members)

    def variant(self, limits: Limits | None = None, overrides: PlanOverrides | None = None) -> Self:
        """The set with each member replaced by its `Backend.variant`."""
        members = tuple(member.variant(limits, overrides) for member in self.members)
        return replace(self, members=members, speeds={})


Device = Backend | DeviceSet  # What a user can name.


def members_of(device: Device) -> tuple[Backend, ...]:
    return device.members if isinstance(device, DeviceSet) else (device,)


def device_set_of(devices: Sequence[Device], shares: Mapping[Any, Any] | None = None) -> Device:
    """Check a user's list of devices. `shares` has a value for each, under the name that the user gave."""
    if not devices:
        raise ValueError("A list of devices needs at least one. For the automatic choice, call portalazy.use(None).")
    members: list[Backend] = []
    for device in devices:
        if device in members or isinstance(device, DeviceSet):
            raise ValueError(f"{device.name} is named twice, or is a list itself. Name each device once.")
        members.append(device)
    for name, share in (shares or {}).items():
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 < float(share) < math.inf:
            raise ValueError(f"A device's share must be a positive number, but that of {name!r} is {share!r}.")
    fixed = tuple(map(float, shares.values())) if shares else None
    return members[0] if len(members) == 1 else _cached_set(tuple(members), fixed)


_cached_set = lru_cache(maxsize=32)(DeviceSet)  # A list that is named again keeps its measurements.
