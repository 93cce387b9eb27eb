"""Runs a call on one device: whole if it fits, and else a piece at a time."""

import contextlib
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from portalazy._progress import Progress
from portalazy._runtime.call import Call
from portalazy._runtime.devices import automatic, discovery
from portalazy._runtime.devices.location import HOST
from portalazy._runtime.launch.specialise import Prepared
from portalazy._runtime.partition import memory_fit
from portalazy._runtime.partition.chunks import Chunker
from portalazy._runtime.partition.combine import Assembly, Outcome
from portalazy._runtime.partition.memory_fit import Fit, Room
from portalazy._runtime.partition.region import Region
from portalazy._runtime.strategies import one_device
from portalazy.backends import device_copies
from portalazy.backends.interface import Backend

# Other programs hold some of a device's memory, and only an attempt shows how much. Later ones take these parts of it.
_SHRINKAGES = (2, 4, 16)
_MOST_UNASKED_REPEATS = 8


def run(call: Call, values: Sequence[Any], prepared: Prepared) -> tuple[list[Any], Backend]:
    """Also gives the device: cpu, in place of a GPU that we had chosen, if the pieces would not fit or not pay."""
    backend = prepared.backend
    if not _may_stream(call, prepared):
        return one_device.run(call, values, prepared), backend
    if 0 in (*call.batch, call.rows, call.columns):  # There is no pair to compute, and so none to cut at.
        return one_device.run(call._replace(device=discovery.backend("cpu")), values), backend
    try:
        fit, room = planned(call, values, prepared)
        if fit is None or is_worthwhile(fit, prepared):
            return _persisting(call, values, prepared, fit, room), backend
    except MemoryError:
        if call.device is not None:
            raise
    host = discovery.backend("cpu")  # No sooner: a machine that runs only GPU kernels need not have its compiler.
    return one_device.run(call._replace(device=host), values), host


def _may_stream(call: Call, prepared: Prepared) -> bool:
    """Not where the arrays are in the device's memory already, nor where the host could not hold the results."""
    limits = prepared.backend.limits
    if prepared.copied + prepared.work < limits.surely_fitting:
        return False
    is_host = min(limits.max_allocation, limits.memory) >= sys.maxsize
    if is_host or prepared.backend.name == call.memory.location.name or call.memory.is_capturing():
        return False
    sizes = call.rows * call.program.row_bytes + call.columns * call.program.column_bytes
    try:
        np.empty(math.prod(call.batch) * sizes, np.uint8)  # This touches no page.
    except (MemoryError, ValueError):
        return False
    return True


def is_worthwhile(fit: Fit, prepared: Prepared) -> bool:
    if fit.cutter.call.device is not None:
        return True
    return fit.repeats <= _MOST_UNASKED_REPEATS and automatic.repays_the_copy(prepared.work, fit.traffic)


def on_host(call: Call, values: Sequence[Any], prepared: Prepared) -> list[Any]:
    """The values with NumPy arrays, which any thread can slice whatever torch's modes are."""
    read = {slot: call.memory.on_host(prepared.arrays[slot]) for slot in call.program.array_slots}
    return [read.get(slot, value) for slot, value in enumerate(values)]


def planned(call: Call, values: Sequence[Any], prepared: Prepared) -> tuple[Fit | None, Room]:
    """The pieces, or None if the call runs whole, and the room that it takes."""
    backend, limits = prepared.backend, prepared.backend.limits
    room = Room(limits.max_allocation, limits.room)
    if not _may_stream(call, prepared) or 0 in (*call.batch, call.rows, call.columns):
        return None, room
    # Sizes are all that this needs, so tensors on another GPU are not fetched for it.
    whole = Chunker(call, [prepared.arrays.get(slot, value) for slot, value in enumerate(values)], large=None)
    sizes = memory_fit.footprint(whole, whole.whole)
    arrays = []
    if device_copies.SNAPSHOTS and call.memory.location == HOST:
        arrays = [call.memory.on_host(prepared.arrays[slot]) for slot in call.program.array_slots]
    others, allowance = device_copies.kept_bytes(backend, apart_from=arrays), device_copies.allowance(backend)
    staying = sum({array.ctypes.data: array.nbytes for array in arrays if device_copies.is_resident(array)}.values())
    if staying <= allowance and not room._replace(total=room.total - others).excess(sizes):
        return None, Room(max(sizes), sum(sizes))
    arrays = on_host(call, values, prepared)
    # Not what is kept just now: each step of a loop must cut alike, to find its pieces again.
    if reserved := allowance if staying else others:
        with contextlib.suppress(MemoryError):  # The snapshots will then have to give way.
            return memory_fit.fitted(call, arrays, room._replace(total=room.total - reserved), backend), room
    return memory_fit.fitted(call, arrays, room, backend), room


def _persisting(call: Call, values: Sequence[Any], prepared: Prepared, fit: Fit | None, room: Room) -> list[Any]:
    backend = prepared.backend
    try:
        return one_device.run(call, values, prepared) if fit is None else _in_pieces(fit, backend)
    except MemoryError as error:
        # Without its traceback, which would keep the failed attempt's arrays.
        refusal = error.with_traceback(None)
    had_residents = bool(device_copies.kept_bytes(backend))
    with device_copies.evicted(backend):
        if had_residents:
            return _persisting(call, values, prepared, fit, room)
        arrays, taken = on_host(call, values, prepared), room if fit is None else _taken(fit)
        for shrinkage in _SHRINKAGES:
            try:
                smaller = Room(min(room.largest, taken.total // shrinkage), taken.total // shrinkage)
                return _in_pieces(memory_fit.fitted(call, arrays, smaller, backend), backend)
            except MemoryError:
                continue
    raise refusal


def _taken(fit: Fit) -> Room:
    sizes = max((memory_fit.footprint(fit.cutter, box) for box in fit.cut.pieces), key=sum, default=[0])
    return Room(max(sizes), sum(sizes))


def _in_pieces(fit: Fit, backend: Backend) -> list[Any]:
    assembly = Assembly(*fit)

    def outcome(box: Region) -> Outcome:
        call, values, places = assembly.piece(box)
        with progress.part(_pairs(box)):
            return one_device.run(call._replace(device=backend), values), places

    with Progress(backend.name, sum(map(_pairs, fit.cut.pieces))) as progress:
        return assembly.results(outcome)


def _pairs(box: Region) -> int:
    return math.prod(map(len, box.runs[: box.rank + 2]))
