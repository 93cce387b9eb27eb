"""Runs some work on a device that computes nothing, and notes its launches and its waits for results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import portalazy
from portalazy._compiler.pipeline import Generated
from portalazy._compiler.planning.target import Entry, PlanOverrides
from portalazy._runtime.call import Call
from portalazy._runtime.launch.kernel_cache import executable
from portalazy._runtime.launch.launch_plan import LaunchPlan, launch_plan_for
from portalazy._runtime.launch.specialise import Prepared
from portalazy.backends.interface import Queue
from portalazy.torch._library import _DeviceMemory
from tools.ports.gpus import Gpu
from tools.ports.recording import IdleQueue, Recorder


class Launched(NamedTuple):
    kernel: Entry
    groups: int
    arguments: Sequence[Any]


class Traversal(NamedTuple):
    """One pass over the pairs: a `fold`, and the small kernels around it."""

    call: Call
    values: Sequence[Any]
    generated: Generated
    launch_plan: LaunchPlan
    launches: list[Launched]


@dataclass
class Trace:
    traversals: list[Traversal] = field(default_factory=list)
    waits: int = 0


class _TracingQueue(IdleQueue):
    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def launch(self, kernel: Any, groups: int, arguments: Sequence[Any], work: float) -> None:
        self._trace.traversals[-1].launches.append(Launched(kernel, groups, arguments))


class _Tracer(Recorder):
    def __init__(self, gpu: Gpu) -> None:
        # No buffer is too large, so that no call is cut into chunks.
        super().__init__(gpu.dialect, replace(gpu.limits, max_allocation=2**34), PlanOverrides())
        self.trace = Trace()

    def before_launch(self, call: Call, values: Sequence[Any], prepared: Prepared) -> None:
        compiled = executable(call.program, prepared.known, self)
        launch_plan = launch_plan_for(call, values, prepared, compiled)
        self.trace.traversals.append(Traversal(call, values, compiled.generated, launch_plan, []))

    def queue(self) -> Queue:
        return _TracingQueue(self.trace)


def traced(work: Callable[[], object], gpu: Gpu) -> Trace:
    """The trace of the second call, since a first one may prepare a pattern or measure a kernel."""
    tracer = _Tracer(gpu)

    def inspect(_: object, array: Any) -> Any:
        tracer.trace.waits += 1
        return np.asarray(array)

    with portalazy.use(tracer), portalazy.tolerance(0), mock.patch.object(_DeviceMemory, "inspect", inspect):
        work()
        tracer.trace = Trace()
        work()
    return tracer.trace
