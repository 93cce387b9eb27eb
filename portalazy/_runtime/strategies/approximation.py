"""Chooses how a call makes use of a tolerance between 0 and 1: by a far field, or else by skipping more pairs."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from portalazy._runtime.call import Call
from portalazy._runtime.far_field import reuse
from portalazy._runtime.launch.specialise import Prepared
from portalazy._runtime.partition.strategy import Description, Launched, RunPart, Strategy
from portalazy._runtime.strategies import far_field, loosening, skipping


class WithoutFarField(NamedTuple):
    """The decision against a far field, with its reason."""

    call: Call
    values: Sequence[Any]
    prepared: Prepared
    reason: str
    loosened: Strategy | None

    def run(self, run_part: RunPart) -> Launched:
        return self.loosened.run(run_part) if self.loosened else run_part(self.call, self.values, self.prepared)

    def describe(self) -> Description:
        own = Description(far_field.LABEL, f"none, since {self.reason}", self.call, self.values)
        if not self.loosened:
            return own
        label, text, call, values = self.loosened.describe()
        return Description(own.label, f"{own.text}\n{label} {text}", call, values)


def choose(call: Call, values: Sequence[Any], prepared: Prepared) -> Strategy:
    # Either way must repay its trials against what the call would take without a tolerance, which may skip most pairs.
    time_share = cache(partial(skipping.time_share, call, values, prepared))
    found = far_field.choose(call, values, prepared, time_share)
    if not isinstance(found, str):
        return found
    # What a loosened walk drops depends on the weights, and a solver needs products with one fixed matrix.
    loosened = None if reuse.current() else loosening.choose(call, values, prepared, time_share)
    return WithoutFarField(call, values, prepared, found, loosened)
