"""Collects the kernels that some work would compile for a device, without the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import portalazy
from portalazy._compiler.pipeline import Generated
from portalazy._compiler.planning.dialect import CPU, CUDA, Dialect
from portalazy._compiler.planning.target import Entry, Limits, PlanOverrides, Policy, Source
from portalazy._runtime.call import Call
from portalazy._runtime.launch.kernel_cache import executable
from portalazy._runtime.launch.specialise import Prepared
from portalazy.backends.cpu import CpuBackend
from portalazy.backends.cuda.driver import CudaBackend
from portalazy.backends.interface import Backend, Queue

_FREE, _DEFAULT = PlanOverrides(), Policy()


class IdleQueue(Queue):
    """A queue that runs nothing. Its results are zeros, which are valid indices for the gradient of a minimum."""

    def read(self, array: Any) -> Any:
        return array

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Any:
        return np.zeros(shape, dtype)

    def scratch(self, size: int) -> None:
        return None

    def launch(self, kernel: Any, groups: int, arguments: Sequence[Any], work: float) -> None:
        pass

    def fetch(self, buffer: Any) -> Any:
        return buffer


class Recorder(Backend):
    """A device that compiles and runs nothing, and keeps the kernel of each call in `generated`."""

    description = "a device that is not there"

    def __init__(self, dialect: Dialect, limits: Limits, overrides: PlanOverrides, policy: Policy = _DEFAULT) -> None:
        self.policy = policy
        self.name, self.dialect, self.limits, self.overrides = f"{dialect.name}:0", dialect, limits, overrides
        real = {CPU: CpuBackend, CUDA: CudaBackend}.get(dialect, Backend)
        self.assumed_speed, self.runs_in_process = real.assumed_speed, real.runs_in_process
        self.generated: dict[Source, Generated] = {}

    def before_launch(self, call: Call, values: Sequence[Any], prepared: Prepared) -> None:
        generated = executable(call.program, prepared.known, self).generated
        self.generated[generated.lowered.source] = generated

    def compile(self, source: Source) -> Mapping[str, Entry]:
        return {entry.name: entry for entry in source.entries}

    def queue(self) -> Queue:
        return IdleQueue()


def kernels_of(
    work: Callable[[], object],
    dialect: Dialect,
    limits: Limits,
    overrides: PlanOverrides = _FREE,
    policy: Policy = _DEFAULT,
) -> list[Generated]:
    """The kernels that `work()` would compile on a device of this dialect and these limits.

    They walk a tree only if the overrides say so, since the probe that would decide it cannot run.
    """
    recorder = Recorder(dialect, limits, replace(overrides, tree=bool(overrides.tree)), policy)
    with portalazy.use(recorder):
        work()
    return list(recorder.generated.values())
