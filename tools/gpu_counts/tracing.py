"""Runs some work on a device that computes nothing, and notes its launches and its waits for results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import portalazy
from portalazy._compiler.pipeline import Generated
from portalazy._compiler.planning.target import Entry, PlanOverrides, Policy, Source
from portalazy._runtime.call import Call, Memory
from portalazy._runtime.devices import discovery
from portalazy._runtime.launch.kernel_cache import executable
from portalazy._runtime.launch.launch_plan import LaunchPlan, launch_plan_for
from portalazy._runtime.launch.runner import traverse
from portalazy._runtime.launch.specialise import Prepared, prepare
from portalazy._runtime.sorting.launching import Launcher
from portalazy._runtime.sorting.permuting import permute
from portalazy._runtime.strategies import knn_prefilter, lookups
from portalazy.backends.interface import Backend, Queue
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


class Copy(NamedTuple):
    """A launch that copies an array into an order, or back."""

    text: str
    kernel: Entry
    groups: int
    sizes: Mapping[str, Any]  # Its arguments, by name.


@dataclass
class Trace:
    traversals: list[Traversal] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    waits: int = 0


class _TracingQueue(IdleQueue):
    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def launch(self, kernel: Any, groups: int, arguments: Sequence[Any], work: float) -> None:
        self._trace.traversals[-1].launches.append(Launched(kernel, groups, arguments))


class _Tracer(Recorder):
    def __init__(self, gpu: Gpu, overrides: PlanOverrides, policy: Policy) -> None:
        # No buffer is too large, so that no call is cut into chunks.
        super().__init__(gpu.dialect, replace(gpu.limits, max_allocation=2**34), overrides, policy)
        self.trace = Trace()
        self.sources: dict[str, tuple[str, Entry]] = {}  # The latest of each kernel's name.

    def compile(self, source: Source) -> Mapping[str, Entry]:
        self.sources |= {entry.name: (source.text, entry) for entry in source.entries}
        return super().compile(source)

    def before_launch(self, call: Call, values: Sequence[Any], prepared: Prepared) -> None:
        compiled = executable(call.program, prepared.known, self)
        launch_plan = launch_plan_for(call, values, prepared, compiled)
        self.trace.traversals.append(Traversal(call, values, compiled.generated, launch_plan, []))

    def queue(self) -> Queue:
        return _TracingQueue(self.trace)


def traced(work: Callable[[], object], gpu: Gpu, mode: str = "off", **overrides: Any) -> Trace:
    """The trace of the second call, since a first one may prepare a pattern or measure a kernel.

    The indices of lookups, and the copies in their order, are also computed on the CPU. The addresses in the traced
    calls are therefore those that a GPU would read. `mode` is a value of PORTALAZY_TILES.
    """
    tracer, cpu = _Tracer(gpu, PlanOverrides(**overrides), Policy(mode)), discovery.backend("cpu")

    def inspect(_: object, array: Any) -> Any:
        tracer.trace.waits += 1
        return np.asarray(array)

    def at_points(call: Call, values: Sequence[Any], prepared: Prepared) -> list[Any]:
        traverse(call, values, prepared)
        call = call._replace(device=cpu, checks_input=False)
        return traverse(call, values, prepare(call, values))

    def permuted(memory: Memory, backend: Backend, array: Any, order: Any) -> Any:
        permute(memory, backend, array, order)
        return permute(memory, cpu, array, order)

    def launch(launcher: Launcher, name: str, groups: int, work: float, given: Mapping[str, Any]) -> None:
        if launcher._backend is not tracer:
            return real_launch(launcher, name, groups, work, given)
        return tracer.trace.copies.append(Copy(*tracer.sources[name], groups, given))

    real_launch = Launcher.launch
    with (
        portalazy.use(tracer),
        portalazy.tolerance(0),  # The counts are for every pair, and this device could not run a probe.
        mock.patch.object(_DeviceMemory, "inspect", inspect),
        mock.patch.object(Launcher, "launch", launch),
        mock.patch.multiple(lookups, traverse=at_points, permute=permuted),
        # This device's scores are all 0, and prove nothing. On the benchmark's data every row gets its proof.
        mock.patch.object(knn_prefilter, "_least_distance", lambda plan, norms, scores: scores + np.inf),
    ):
        work()
        tracer.trace = Trace()
        work()
    return tracer.trace
