"""Paths that no GPU has run yet, which users turn on."""

import os

from portalazy._compiler.planning.target import TILES


def tiles() -> str:
    mode = os.environ.get("PORTALAZY_TILES") or "off"
    if mode not in TILES:
        raise ValueError(f"PORTALAZY_TILES is {mode!r}, and must be one of {', '.join(TILES)}.")
    return mode
