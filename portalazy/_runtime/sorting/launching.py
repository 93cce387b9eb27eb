"""Compiles the sorting kernels once for each device, and launches them."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from portalazy import _memo
from portalazy._compiler.signature import Signature
from portalazy._compiler.sorting import Kernels
from portalazy._runtime import forks
from portalazy._runtime.call import Memory
from portalazy.backends.interface import Backend, GroupTooLarge, Kernel, Queue

# The most operations in a launch through a driver: about a tenth of a second on a slow device.
_MOST_WORK = 4e9
_MOST_GROUPS = 2**30
_LEAST_RANK = 2  # Batches with up to this many axes share their kernels with calls that have none.


class Compiled(NamedTuple):
    kernels: Mapping[str, Kernel]
    signatures: Mapping[str, Signature]
    group_size: int


class Launcher:
    """Runs one source's kernels in a queue, in launches that are short enough for a watchdog and for Ctrl-C."""

    def __init__(self, memory: Memory, backend: Backend, queue: Queue, kernels: Compiled) -> None:
        self._backend, self._queue, self._kernels = backend, queue, kernels
        # A call on a GPU's own arrays never waits. Any other would wait once, at its end, and be deaf to Ctrl-C.
        self._may_wait = not backend.runs_in_process and memory.location.name != backend.name
        self._queued_work = 0.0

    def launch(self, name: str, groups: int, group_work: float, given: Mapping[str, Any]) -> None:
        """Run `groups` groups of `group_work` operations each. `given` has the arguments by name."""
        step = _MOST_GROUPS
        if not self._backend.runs_in_process:
            step = min(step, max(self._backend.limits.compute_units, int(_MOST_WORK / group_work)))
        for first in range(0, groups, step):
            if self._may_wait and self._queued_work >= _MOST_WORK:
                self._queue.fetch(self._queue.allocate((1,), "int32"))
                self._queued_work = 0
            count = min(step, groups - first)
            arguments = self._kernels.signatures[name].bind({"size": {**given, "first_group": first}, "array": given})
            self._queue.launch(self._kernels.kernels[name], count, arguments, count * group_work)
            self._queued_work += count * group_work


def compiled(backend: Backend, write: Callable[..., Kernels], *details: Hashable) -> Compiled:
    """The kernels that `write(dialect, limits, *details)` gives for this device."""

    def compile_largest() -> Compiled:
        limits = backend.limits
        while True:
            source, signatures, group_size = write(backend.dialect, limits, *details)
            try:
                return Compiled(backend.compile(source), signatures, group_size)
            except GroupTooLarge as refusal:
                if not 0 < refusal.largest < group_size:
                    raise
                limits = replace(limits, max_group_size=refusal.largest)

    with forks.lock_for((backend, write, details)):
        return _memo.remembered(backend, (write, details), compile_largest)


class Broadcast(NamedTuple):
    """The batch of two arrays together, and the arguments by which a kernel finds each one's entry."""

    batch: tuple[int, ...]
    rank: int
    arguments: dict[str, int]


def broadcast(a: Sequence[int], b: Sequence[int]) -> Broadcast:
    batch = np.broadcast_shapes(tuple(a), tuple(b))
    axes = [axis for axis, size in enumerate(batch, -len(batch)) if size != 1]

    def step(shape: Sequence[int], axis: int) -> int:
        return math.prod(shape[axis:][1:]) if len(shape) >= -axis and shape[axis] != 1 else 0

    found = [(batch[axis], step(a, axis), step(b, axis)) for axis in axes] + [(1, 0, 0)] * (_LEAST_RANK - len(axes))
    names = "batch_size", "step_a", "step_b"
    arguments = {f"{name}{axis}": n for axis, each in enumerate(found) for name, n in zip(names, each, strict=True)}
    return Broadcast(batch, len(found), arguments)


def storage_of(array: Any) -> str:
    """The name of an array's dtype, in NumPy or in torch."""
    return str(array.dtype).rpartition(".")[2]


def bits_of(array: Any) -> str:
    """An integer type of the size of the array's elements. Queues can allocate those, and not all have bfloat16."""
    return f"int{8 * array.itemsize}"
