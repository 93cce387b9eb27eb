"""Divides work among several devices in proportion to their measured speeds."""

from collections import deque
from collections.abc import Sequence

_UNITS = 256  # Shares are whole numbers of these, so that there are only so many ways to cut a pattern.
_REMEMBERED = 3  # The measurements that are kept for each device.
_LEAST_GAIN = 1.05
_MOST_IDLE_CALLS = 64  # Calls without a share, after which a device is timed again.


class Speeds:
    """The devices' speeds for one Program at about one size.

    They are kept apart like this because speeds differ by formula, and a small call is mostly overhead.
    """

    def __init__(self, count: int) -> None:
        self._measured: list[deque[float]] = [deque(maxlen=_REMEMBERED) for _ in range(count)]
        self._idle_calls = [0] * count
        self.latest: tuple[int, ...] = ()

    @property
    def unknown(self) -> list[int]:
        """The devices that need timing: those never measured, and those that have long been idle."""
        return [
            member
            for member, idle in enumerate(self._idle_calls)
            if not self._measured[member] or idle >= _MOST_IDLE_CALLS
        ]

    def record(self, member: int, work: float, seconds: float) -> None:
        self._measured[member].append(work / max(seconds, 1e-9))
        self._idle_calls[member] = 0

    def shares(self) -> tuple[int, ...]:
        """The shares for the next call. They differ from the last ones only if that is clearly faster."""
        # The best of the last few, since a compile or a busy machine can only slow a device down.
        speeds = [max(measured.copy()) for measured in self._measured]
        best = tuple(round(_UNITS * speed / sum(speeds)) for speed in speeds)
        if not self.latest or _seconds(self.latest, speeds) > _LEAST_GAIN * _seconds(best, speeds):
            self.latest = best
        self._idle_calls = [idle + (not share) for idle, share in zip(self._idle_calls, self.latest, strict=True)]
        return self.latest


def _seconds(shares: Sequence[int], speeds: Sequence[float]) -> float:
    """The time that a unit of work takes with these shares, which is that of the last device to finish."""
    return max(share / speed for share, speed in zip(shares, speeds, strict=True)) / sum(shares)
