"""Several devices, named together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from numbers import Real
from typing import Any, NoReturn, Self

from portalazy._compiler.planning.target import Limits, PlanOverrides, Source
from portalazy.backends.interface import Backend


@dataclass(unsafe_hash=True, repr=False)
class DeviceSet(Backend):
    """It stands wherever a named device does, and `sharing` hands its calls to the members.

    A call that it has run leaves one with `shares` and `axis`, so that the gradient meets each pair on the same device.
    """

    members: tuple[Backend, ...]
    shares: tuple[float, ...] | None = None  # By default they follow the measured speeds.
    axis: int | None = None  # Counted from the end: -1 for the columns, -2 for the rows, and then the batch.
    records: dict[Any, Any] = field(default_factory=dict, compare=False)  # See `speeds`.

    def __post_init__(self) -> None:
        self.name = ",".join(member.name for member in self.members)
        self.description = "; ".join(member.description for member in self.members)
        self.dialect = self.members[0].dialect
        float64 = all(member.limits.float64 for member in self.members)
        # With no memory of its own, it fits no call whole.
        self.limits = replace(self.members[0].limits, memory=0, tiles="off", float64=float64)

    def compile(self, source: Source) -> NoReturn:
        self.queue()

    def queue(self) -> NoReturn:
        raise ValueError(f"This needs one device, and {self.name} are {len(self.members)}. Name one of them.")

    def variant(self, limits: Limits | None = None, overrides: PlanOverrides | None = None) -> Self:
        members = tuple(member.variant(limits, overrides) for member in self.members)
        return replace(self, members=members, records={})


def device_set_of(members: Sequence[Backend], shares: Mapping[Any, Any] | None = None) -> Backend:
    """`shares` has a value for each member, under the name that the user gave."""
    if not members:
        raise ValueError("A list of devices needs at least one. For the automatic choice, call portalazy.use(None).")
    for number, member in enumerate(members):
        if member in members[:number] or isinstance(member, DeviceSet):
            raise ValueError(f"{member.name} is named twice, or is a list itself. Name each device once.")
    for name, share in (shares or {}).items():
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 < float(share) < math.inf:
            raise ValueError(f"A device's share must be a positive number, but that of {name!r} is {share!r}.")
    fixed = tuple(map(float, shares.values())) if shares else None
    return members[0] if len(members) == 1 else _team(tuple(members), fixed)


_team = lru_cache(maxsize=32)(DeviceSet)  # A list that is named again keeps its measurements.
