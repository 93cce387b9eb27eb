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
from portalazy.backends.interface import Backend, GroupTooLarge, Kernel, Queue

# The most operations in a GPU's launch: some hundredths of a second on a slow one, far below any watchdog's limit.
_MOST_WORK = 4e9
_LEAST_RANK = 2  # Batches with up to this many axes share their kernels with calls that have none.


class Compiled(NamedTuple):
    kernels: Mapping[str, Kernel]
    signatures: Mapping[str, Signature]
    group_size: int
    is_gpu: bool

    def launch(self, queue: Queue, name: str, groups: int, group_work: float, given: Mapping[str, Any]) -> None:
        """Run `groups` groups of `group_work` operations each. `given` has the arguments by name."""
        step = max(1, min(2**30, int(_MOST_WORK / group_work))) if self.is_gpu else 2**30
        for first in range(0, groups, step):
            count = min(step, groups - first)
            arguments = self.signatures[name].bind({"size": {**given, "first_group": first}, "array": given})
            queue.launch(self.kernels[name], count, arguments, count * group_work)


def compiled(backend: Backend, write: Callable[..., Kernels], *details: Hashable) -> Compiled:
    """The kernels that `write(dialect, limits, *details)` gives for this device."""

    def compile_largest() -> Compiled:
        limits = backend.limits
        while True:
            source, signatures, group_size = write(backend.dialect, limits, *details)
            try:
                return Compiled(backend.compile(source), signatures, group_size, limits.is_gpu)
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
