"""Scales a linear map to a size near 1, so that no product or square in a solve leaves the range of floats."""

from typing import Any

from portalazy._frontend.linalg.krylov import Space
from portalazy._frontend.linalg.operators import Matvec

_HEADROOM = 2.0**40  # More than the number of terms in any sum.


class Normalised:
    """A linear map times `shrink` squared, a power of two for each system, which the first call measures.

    One factor is applied before the map and one after, which keeps both in range.
    """

    def __init__(self, space: Space, function: Matvec) -> None:
        self._space, self._function = space, function
        self.shrink: Any = None
        self.is_finite: Any = None  # For each system, whether the first result was.

    def __call__(self, vector: Any) -> Any:
        if self.shrink is not None:
            return self._function(vector * self.shrink) * self.shrink
        xp, image = self._space.xp, self._function(vector)
        gain = self._space.largest(image)
        headroom = xp.where(xp.isfinite(gain), xp.ones_like(gain), _HEADROOM)
        if not xp.isfinite(gain).all():  # The entries may be finite, and only their sums too large.
            image = self._function(vector / headroom)
            gain = self._space.largest(image)
        self.is_finite = xp.isfinite(gain)
        self.shrink = 2.0 ** -xp.round((xp.log2(xp.where(self.is_finite, gain, 1)) + xp.log2(headroom)) / 2)
        return image * self.shrink * (headroom * self.shrink)
