"""Runs a call on host arrays that may not fit its device's memory, one chunk at a time if need be."""

import contextlib
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from portalazy._progress import Progress
from portalazy._runtime.call import Call
from portalazy._runtime.devices import automatic, discovery
from portalazy._runtime.devices.location import HOST
from portalazy._runtime.launch.specialise import Prepared, ready_for_cutting
from portalazy._runtime.partition import memory_fit
from portalazy._runtime.partition.chunks import Chunker
from portalazy._runtime.partition.combine import ChunkResults
from portalazy._runtime.partition.memory_fit import Fit, Room
from portalazy._runtime.partition.pair_lists import combiner_for
from portalazy._runtime.partition.region import Region
from portalazy._runtime.partition.strategy import Description, Launched, Redirect, RunPart, Strategy
from portalazy.backends import device_copies
from portalazy.backends.interface import Backend

# Other programs hold some of a device's memory, and only an attempt shows how much. After a failure, the chunks shrink
# by each of these factors in turn.
_SHRINKAGES = (2, 4, 16)
_MOST_UNASKED_REPEATS = 8  # The automatic choice keeps a GPU only if it traverses each pair at most this often.


class OutOfCore(NamedTuple):
    """The strategy for host arrays on a device with a memory of its own, which may run out."""

    call: Call
    values: Sequence[Any]
    prepared: Prepared
    fit: Fit | None  # None if the call is expected to fit whole.
    room: Room

    def run(self, run_part: RunPart) -> Launched:
        try:
            return self._with_retries(run_part), self.prepared.backend
        except MemoryError:
            if self.call.device is not None:
                raise
        return _on_cpu(self.call, self.values, "the device ran out of memory").run(run_part)

    def describe(self) -> Description:
        backend = self.prepared.backend
        if self.fit is None or not (regions := self.fit.partition.chunks):
            return Description("chunks", "", self.call, self.values)
        call, values, _ = self.fit.chunker.chunk(regions[0])
        sizes = " x ".join(map(str, (*call.batch, call.rows, call.columns)))
        text = f"{len(regions)} of about {sizes} pairs, to fit {backend.name}; the rest describes one"
        return Description("chunks", text, call._replace(device=backend), values)

    def _with_retries(self, run_part: RunPart) -> list[Any]:
        """If an allocation fails, evict the resident arrays and try again, and after that try smaller chunks."""
        call, values, prepared, fit, room = self
        backend = prepared.backend
        try:
            return run_part(call, values, prepared)[0] if fit is None else _in_chunks(fit, backend, run_part)
        except MemoryError as error:
            # The traceback would keep the failed attempt's arrays alive.
            refusal = error.with_traceback(None)
        had_copies = bool(device_copies.kept_bytes(backend))
        with device_copies.evicted(backend):
            if had_copies:
                return self._with_retries(run_part)
            arrays, taken = on_host(call, values, prepared), room if fit is None else _largest_chunk(fit)
            for shrinkage in _SHRINKAGES:
                try:
                    smaller = Room(min(room.largest, taken.total // shrinkage), taken.total // shrinkage)
                    return _in_chunks(memory_fit.cut_to_fit(call, arrays, smaller, backend), backend, run_part)
                except MemoryError:
                    continue
        raise refusal


def choose(call: Call, values: Sequence[Any], prepared: Prepared) -> Strategy | None:
    """None if chunks cannot help. A call for which no device was named moves to cpu if its chunks would not pay."""
    if not _may_be_cut(call, prepared):
        return None
    if 0 in (*call.batch, call.rows, call.columns):
        return _on_cpu(call, values, "there is no pair to compute")
    call = ready_for_cutting(call, prepared.known.classes)
    try:
        fit, room = plan_chunks(call, values, prepared)
    except MemoryError:
        if call.device is not None:
            raise
        return _on_cpu(call, values, f"the call cannot be cut to fit {prepared.backend.name}")
    if fit is not None and call.device is None and not _repays_its_copies(fit, prepared):
        return _on_cpu(call, values, f"chunks that fit {prepared.backend.name} would take longer")
    return OutOfCore(call, values, prepared, fit, room)


def _on_cpu(call: Call, values: Sequence[Any], reason: str) -> Redirect:
    # cpu is looked up only now, because a machine that runs only GPU kernels need not have its compiler.
    return Redirect(call, values, discovery.backend("cpu"), reason)


def _may_be_cut(call: Call, prepared: Prepared) -> bool:
    """False if the arrays are in the device's memory already, or if the host could not hold the results either."""
    limits = prepared.backend.limits
    is_host = min(limits.max_allocation, limits.memory) >= sys.maxsize
    if is_host or prepared.backend.name == call.memory.location.name or call.memory.is_capturing():
        return False
    sizes = call.rows * call.program.row_bytes + call.columns * call.program.column_bytes
    try:
        np.empty(math.prod(call.batch) * sizes, np.uint8)  # This touches no page.
    except (MemoryError, ValueError):
        return False
    return True


def _repays_its_copies(fit: Fit, prepared: Prepared) -> bool:
    return fit.repeats <= _MOST_UNASKED_REPEATS and automatic.repays_the_copy(prepared.work, fit.traffic)


def on_host(call: Call, values: Sequence[Any], prepared: Prepared) -> list[Any]:
    """The call's values with NumPy arrays in them, which any thread can slice whatever torch's modes are."""
    read = {slot: call.memory.on_host(prepared.arrays[slot]) for slot in call.program.array_slots}
    return [read.get(slot, value) for slot, value in enumerate(values)]


def plan_chunks(call: Call, values: Sequence[Any], prepared: Prepared) -> tuple[Fit | None, Room]:
    """The partition into chunks, or None if the call fits whole, and the room that it may take."""
    backend, limits = prepared.backend, prepared.backend.limits
    room = Room(limits.max_allocation, limits.room)
    # Sizes are all that this needs, so tensors on another GPU are not fetched for it.
    whole = Chunker(call, [prepared.arrays.get(slot, value) for slot, value in enumerate(values)], large=None)
    sizes = memory_fit.footprint(whole, whole.whole)
    arrays = []
    if device_copies.SNAPSHOTS and call.memory.location == HOST:
        arrays = [call.memory.on_host(prepared.arrays[slot]) for slot in call.program.array_slots]
    others, allowance = device_copies.kept_bytes(backend, apart_from=arrays), device_copies.allowance(backend)
    resident_bytes = sum(
        {array.ctypes.data: array.nbytes for array in arrays if device_copies.is_resident(array)}.values()
    )
    if resident_bytes <= allowance and not room._replace(total=room.total - others).excess(sizes):
        return None, Room(max(sizes), sum(sizes))
    arrays = on_host(call, values, prepared)
    # Reserve the whole allowance, and not just what is on the device now. Each step of a loop is then cut in the same
    # way, and finds its chunks' copies again.
    if reserved := allowance if resident_bytes else others:
        with contextlib.suppress(MemoryError):  # The resident arrays will then be evicted.
            return memory_fit.cut_to_fit(call, arrays, room._replace(total=room.total - reserved), backend), room
    return memory_fit.cut_to_fit(call, arrays, room, backend), room


def _largest_chunk(fit: Fit) -> Room:
    sizes = max((memory_fit.footprint(fit.chunker, region) for region in fit.partition.chunks), key=sum, default=[0])
    return Room(max(sizes), sum(sizes))


def _in_chunks(fit: Fit, backend: Backend, run_part: RunPart) -> list[Any]:
    combiner = combiner_for(*fit)

    def run_chunk(region: Region) -> ChunkResults:
        call, values, table_parts = combiner.chunk(region)
        with progress.part(_pairs(region)):
            return run_part(call._replace(device=backend), values)[0], table_parts

    with Progress(backend.name, sum(map(_pairs, fit.partition.chunks))) as progress:
        return combiner.results(run_chunk)


def _pairs(region: Region) -> int:
    return math.prod(map(len, region.ranges[: region.rank + 2]))
