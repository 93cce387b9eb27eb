"""The cuda:N devices."""

from portalazy.backends.interface import Backend


def discover() -> list[Backend]:
    return []


def advice() -> list[str]:
    return []
