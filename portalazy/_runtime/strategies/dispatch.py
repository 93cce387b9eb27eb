"""Where the front ends hand in a call. It runs whole, in pieces, or on several devices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from portalazy._runtime.call import Call
from portalazy._runtime.devices import discovery
from portalazy._runtime.devices.device_set import DeviceSet
from portalazy._runtime.launch.specialise import prepare, ready_for_cutting
from portalazy._runtime.partition import multi_device, out_of_core
from portalazy._runtime.strategies import one_device
from portalazy.backends.interface import Backend


def launch(call: Call, values: Sequence[Any]) -> tuple[list[Any], Backend]:
    """The results that `one_device.run` describes, and the device that the call's gradients must name."""
    prepared = prepare(call, values)
    backend = prepared.backend
    if prepared.copied + prepared.work < backend.limits.surely_fitting:
        return one_device.run(call, values, prepared), backend
    call = ready_for_cutting(call, values)
    if isinstance(backend, DeviceSet):
        return multi_device.run(call, values, prepared, backend)
    return out_of_core.run(call, values, prepared)


class Outline(NamedTuple):
    device: Backend
    lines: list[str]  # For `explain`, which goes on to describe
    call: Call  # this part of the call.
    values: Sequence[Any]


def outline(call: Call, values: Sequence[Any]) -> Outline:
    """What `launch` would do, as far as that is known before anything is timed."""
    prepared = prepare(call, values)
    device = prepared.backend
    if isinstance(device, DeviceSet):
        alone = multi_device.sole_member(call, prepared, device)
        first = outline(call._replace(device=alone or device.members[0]), values)
        line = (
            f"{device.name} would gain nothing on so small a call"
            if alone
            else multi_device.summary(call, prepared, device)
        )
        return first._replace(device=alone or device, lines=[f"sharing  {line}", *first.lines])
    try:
        fit, _ = out_of_core.planned(call, values, prepared)
        is_left = fit is not None and not out_of_core.is_worthwhile(fit, prepared)
    except MemoryError:
        if call.device is not None:
            raise
        is_left = True
    if is_left:
        return outline(call._replace(device=discovery.backend("cpu")), values)
    if fit is None or not (boxes := fit.cut.pieces):
        return Outline(device, [], call, values)
    piece = fit.cutter.piece(boxes[0])
    sizes = " x ".join(map(str, (*piece.call.batch, piece.call.rows, piece.call.columns)))
    line = f"pieces   {len(boxes)} of about {sizes} pairs, to fit {device.name}; the rest describes one"
    return Outline(device, [line], piece.call._replace(device=device), piece.values)
