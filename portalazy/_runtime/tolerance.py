"""The accuracy that the user asked for, with `tolerance` or PORTALAZY_TOLERANCE."""

import os
from contextlib import AbstractContextManager, nullcontext
from numbers import Real

from portalazy import _scoped
from portalazy._scoped import Choice

_SETTING = _scoped.setting("portalazy.tolerance")
_ALLOWED = "None, 0, or a number between 0 and 1"


def tolerance(value: float | None) -> Choice:
    """Say how accurate a reduction must be.

    With `None`, the default, a large call skips pairs where that is proven to change nothing beyond rounding. With `0`,
    it computes every pair that its masks keep. A number between 0 and 1 lets a sum have that relative error,
    `norm(out - exact) / norm(exact)`. Smooth kernels in up to three dimensions then take linear time. Selections such
    as `argKmin` stay exact.

    A plain call holds for the whole process. A `with` block holds for its own thread, and undoes at its end any choice
    made inside it. Either overrides PORTALAZY_TOLERANCE. A gradient uses the setting of its forward call.

    >>> import numpy as np, portalazy
    >>> from portalazy.numpy import Vi, Vj
    >>> x = np.arange(3.0)[:, None]
    >>> with portalazy.tolerance(0):
    ...     Vi(x).sqdist(Vj(x + 0.5)).min(1).ravel()
    array([0.25, 0.25, 0.25])
    """
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real)):
        raise TypeError(f"tolerance() takes {_ALLOWED}, not {value!r}.")
    if value is not None and not 0 <= value < 1:
        raise ValueError(f"tolerance() takes {_ALLOWED}, not {value!r}.")
    return Choice(_SETTING, None if value is None else float(value))


def current() -> float | None:
    """The tolerance of a call that this thread makes now."""
    if (scope := _SETTING.get()) and (choice := _scoped.latest(scope)):
        return choice.value  # type: ignore[no-any-return]
    text = os.environ.get("PORTALAZY_TOLERANCE")
    return _parsed(text) if text else None


def restored(value: float | None) -> AbstractContextManager[None]:
    """A block with the tolerance that `current` gave earlier, for work that belongs to a call made then."""
    return nullcontext() if current() == value else Choice(_SETTING, value)


def _parsed(text: str) -> float | None:
    if text.strip().lower() == "none":
        return None
    try:
        if 0 <= float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"PORTALAZY_TOLERANCE is {text!r}, and must be {_ALLOWED}.")
