"""How fast each device of a team has been, and the shares that follow."""

from collections import deque
from collections.abc import Sequence

_UNITS = 256  # Shares are whole numbers of these, so that there are only so many ways to cut a pattern.
_REMEMBERED = 3
_LEAST_GAIN = 1.05
_LONGEST_REST = 64  # Calls without a share, after which a device is timed again.


class Speeds:
    """For one Program at about one size. Devices differ by formula, and a small call is mostly overhead."""

    def __init__(self, count: int) -> None:
        self._seen: list[deque[float]] = [deque(maxlen=_REMEMBERED) for _ in range(count)]
        self._rests = [0] * count
        self.latest: tuple[int, ...] = ()

    @property
    def unknown(self) -> list[int]:
        return [member for member, rests in enumerate(self._rests) if not self._seen[member] or rests >= _LONGEST_REST]

    def record(self, member: int, work: float, seconds: float) -> None:
        self._seen[member].append(work / max(seconds, 1e-9))
        self._rests[member] = 0

    def shares(self) -> tuple[int, ...]:
        """For the next call. They change only for a clear gain."""
        # The best of the last few, since a compile or a busy machine can only slow a device down.
        speeds = [max(seen.copy()) for seen in self._seen]
        best = tuple(round(_UNITS * speed / sum(speeds)) for speed in speeds)
        if not self.latest or _seconds(self.latest, speeds) > _LEAST_GAIN * _seconds(best, speeds):
            self.latest = best
        self._rests = [rests + (not share) for rests, share in zip(self._rests, self.latest, strict=True)]
        return self.latest


def _seconds(shares: Sequence[int], speeds: Sequence[float]) -> float:
    return max(share / speed for share, speed in zip(shares, speeds, strict=True)) / sum(shares)
