"""The interface of a strategy: a way to compute a call's results by running other calls, which are its parts.

`strategies/dispatch.py` chooses among the strategies. It hands each one the function that runs a part, so a strategy
knows nothing of the others.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from portalazy._runtime.call import Call
from portalazy._runtime.devices.device_set import Device
from portalazy._runtime.launch.specialise import Prepared
from portalazy.backends.interface import Backend

# A call's results, and the device that the calls of its gradients must name.
Launched = tuple[list[Any], Device]


class RunPart(Protocol):
    def __call__(self, call: Call, values: Sequence[Any], prepared: Prepared | None = None, /) -> Launched:
        """Run one part. A caller that already has `prepare(call, values)` may pass it."""


class Description(NamedTuple):
    """What `explain` says about a strategy, and the part that it goes on to describe."""

    label: str
    text: str  # Empty if there is nothing to say.
    call: Call
    values: Sequence[Any]


class Strategy(Protocol):
    def run(self, run_part: RunPart) -> Launched: ...

    def describe(self) -> Description:
        """This times nothing, and runs no kernel over more than a sample of the call's pairs."""


class Redirect(NamedTuple):
    """The strategy that runs the whole call on another device than the one it was prepared for."""

    call: Call
    values: Sequence[Any]
    device: Backend
    reason: str

    def run(self, run_part: RunPart) -> Launched:
        return run_part(self.call._replace(device=self.device), self.values)

    def describe(self) -> Description:
        text = f"to {self.device.name}, since {self.reason}"
        return Description("moved", text, self.call._replace(device=self.device), self.values)
