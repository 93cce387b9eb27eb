"""Chooses how a large call makes use of a tolerance between 0 and 1."""

from collections.abc import Sequence
from typing import Any

from portalazy._runtime.call import Call
from portalazy._runtime.launch.specialise import Prepared
from portalazy._runtime.partition.strategy import Strategy
from portalazy._runtime.strategies import loosening


def choose(call: Call, values: Sequence[Any], prepared: Prepared) -> Strategy | None:
    """The strategy that spends the tolerance, if there is one."""
    return loosening.choose(call, values, prepared)
