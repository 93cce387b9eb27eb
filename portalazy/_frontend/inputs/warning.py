"""Warnings that point at the user's line."""

import sys
import warnings


def warn(message: str) -> None:
    """Issue a RuntimeWarning at the first caller outside portalazy and torch."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("portalazy", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
