"""Makes the steps of each stage, from what the earlier stages have found."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from tools.gpu_report.pool import ROOT
from tools.gpu_report.steps import Status, Step

Device = dict[str, Any]  # As `jobs.survey.devices` describes it.

# Time limits in seconds, beyond which a step counts as hung. Each allows for a worker's first import of torch.
_SHORT, _LONG = 90, 180

_CALLS = (
    *("sum", "gradient", "logsumexp", "neighbours", "attention", "network"),
    *("lookup", "mask", "graph", "solve", "float64", "host_arrays"),
)
_REPEATS_CONFORMANCE = "test_register_tiles_and_tensor_cores"
_TILED_ROWS = ("attention64", "knn128", "infonce_grad", "sinkhorn64", "cosine_grad", "dense64", "mlp", "mlp_grad")
_PLANNED_ROWS = (
    *("gauss", "gauss_grad", "logsumexp", "knn3", "laplace"),
    *("skinny", "lookup", "mlp", "batched_ranges", "graph_mask"),
)
_TREE_ROWS = ("knn_large", "kde", "lennard_jones", "softmin")  # The reference for chamfer needs SciPy.
_FAR_KERNELS = ("coulomb", "gauss")
_PLANS = [
    {choice: value}
    for choice, values in {"unroll": (1, 2, 4, 8), "group_size": (64, 128, 256), "tile": (32, 128)}.items()
    for value in values
] + [{"stage": False}]


def _step(stage: str, name: str, job: str, *arguments: Any, limit: float = _SHORT, **options: Any) -> Step:
    return Step(stage, name, f"tools.gpu_report.jobs.{job}", list(arguments), limit, **options)


def software() -> Step:
    return _step("devices", "software", "survey:software")


def driver(name: str) -> Step:
    """The step that lists one driver's devices. Each driver has its own, so that one which hangs hides no other."""
    return _step("devices", name, "survey:devices", name)


def calls(devices: Sequence[Device]) -> Iterator[Step]:
    for name in (device["name"] for device in devices):
        for call in _CALLS:
            yield _step("calls", f"{name}: {call}", "calls:check", name, call, device=name)


def conformance(device: Device) -> Iterator[Step]:
    name = device["name"]
    for number, case in enumerate(device["cases"]):
        yield _step("conformance", f"{name}: {case}", "checks:case", name, number, limit=_LONG, device=name)


def hardware(devices: Sequence[Device], packages: dict[str, str]) -> Iterator[Step]:
    path = ROOT / "tests" / "backends/test_cuda_hardware.py"
    on_gpu = any(device["name"].startswith("cuda") and device["tensors"] != "cpu" for device in devices)
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_") and node.name != _REPEATS_CONFORMANCE:
            step = _step("hardware", node.name, "checks:test", f"{path}::{node.name}", limit=_LONG)
            if not on_gpu:
                step.skip("it needs a cuda device, and torch built for CUDA")
            elif "pytest" not in packages:
                step.skip("pytest is not installed")
            yield step


def _tensors(devices: Sequence[Device]) -> str:
    """The torch device for the tensors of all contenders.

    OpenCL copies a GPU's through the host, as it would for a user.
    """
    return next((device["tensors"] for device in devices if device["tensors"] != "cpu"), "cpu")


def rows_and_peers(rows: Sequence[str] | None, peers: Sequence[str] | None, devices: Sequence[Device]) -> Step:
    return _step("devices", "rows and peers", "timings:rows_and_peers", rows, peers, _tensors(devices))


def trees(devices: Sequence[Device], points: int | None) -> Iterator[Step]:
    """The steps that time skipping. The first device has all its rows before the next has any."""
    for device in devices:
        name, inputs = device["name"], {"tensors": device["tensors"], "points": points}
        for row in _TREE_ROWS:
            yield _step("trees", f"{row} on {name}", "timings:tree", row, name, inputs, limit=_LONG, device=name)


def far_fields(devices: Sequence[Device], points: int | None) -> Iterator[Step]:
    """The steps that check and time a large sum under a tolerance."""
    for device in devices:
        name, inputs = device["name"], {"tensors": device["tensors"], "points": points}
        for kernel in _FAR_KERNELS:
            yield _step(
                "far", f"{kernel} on {name}", "timings:far_field", kernel, name, inputs, limit=_LONG, device=name
            )


class Races:
    """The steps for the benchmark's rows.

    Many workers compile their kernels into the caches, and then one times them.
    """

    def __init__(self, devices: Sequence[Device], rows: Sequence[str], points: int | None, jobs: int) -> None:
        self._devices, self._rows, self._jobs = devices, rows, jobs
        self._inputs = {"tensors": _tensors(devices), "points": points}
        self._compiles: dict[tuple[str, str], Step] = {}

    def _compile(self, row: str, who: str, job: str, argument: Any, **options: Any) -> Step:
        arguments = row, self._inputs, argument, self._jobs
        step = _step("compiles", f"{row}: {who}", f"timings:{job}", *arguments, limit=_LONG, **options)
        self._compiles[row, who] = step
        return step

    def compiles(self, peers: Sequence[str]) -> Iterator[Step]:
        first = None  # PyKeOps builds a library of its own when it is first imported, and takes no lock.
        for row in self._rows:
            for name in (device["name"] for device in self._devices):
                yield self._compile(row, name, "compile_ours", [name, {}], device=name)
            for peer in peers:
                after = first if peer == "pykeops" else None
                step = self._compile(row, peer, "compile_peer", peer, is_peer=True, after=after)
                first = first or (step if peer == "pykeops" else None)
                yield step

    def _may_run(self, row: str, who: str) -> bool:
        """Whether to time this contender: its compile has passed, or has not run, unless it is a peer that was too
        slow.
        """
        step = self._compiles[row, who]
        is_slow_peer = step.is_peer and step.seconds > 0  # If it has not run, it was stopped.
        return step.status == Status.PASSED or (step.status == Status.NOT_RUN and not is_slow_peer)

    def timings(self, peers: Sequence[str]) -> Iterator[Step]:
        """A timing step for each row.

        A contender whose compile went wrong is left out, so that it cannot fail the row.
        """
        first = self._devices[0]["name"]
        yield _step("benchmarks", "limit", "timings:limit", first, self._inputs, device=first)
        for row in self._rows:
            ours = {each["name"]: [each["name"], {}] for each in self._devices if self._may_run(row, each["name"])}
            others = [peer for peer in peers if self._may_run(row, peer)]
            step = _step("benchmarks", row, "timings:race", row, self._inputs, ours, others)
            yield step if ours else step.skip("it ran on none of our devices")

    def without_peers(self, timings: Sequence[Step]) -> Iterator[Step]:
        """A second try at each row that gave no figure at all, since a peer may have been the cause."""
        for step in timings:
            if step.went_wrong and not step.data and step.name in self._rows and step.arguments[-1]:
                yield _step("benchmarks", f"{step.name}, alone", "timings:race", *step.arguments[:-1], [])

    def _other_plans(self) -> Iterator[tuple[str, str, dict[str, dict[str, Any]]]]:
        """Yields a row, a device, and the plans to time against its default, by label.

        Tiles may gain most, so they go first.
        """
        tiles = [
            (row, device, [{"tiles": mode} for mode in device["tiles"]])
            for device in self._devices
            for row in _TILED_ROWS
        ]
        for row, device, plans in [*tiles, *((row, self._devices[0], _PLANS) for row in _PLANNED_ROWS)]:
            if row in self._rows and plans:
                yield row, device["name"], {"{}={}".format(*next(iter(plan.items()))): plan for plan in plans}

    def plan_compiles(self) -> Iterator[Step]:
        for row, name, plans in self._other_plans():
            for label, plan in plans.items():
                yield self._compile(row, f"{name}, {label}", "compile_ours", [name, plan], device=name)

    def plan_timings(self) -> Iterator[Step]:
        """Timing steps for the plans that are compiled by now.

        One worker alone would take too long to compile the others.
        """
        for row, name, plans in self._other_plans():
            statuses = {label: self._compiles[row, f"{name}, {label}"].status for label in plans}
            ready = {label: [name, plan] for label, plan in plans.items() if statuses[label] == Status.PASSED}
            ours = {"default": [name, {}]} | ready
            step = _step("plans", f"{row} on {name}", "timings:race", row, self._inputs, ours, [], device=name)
            yield step if ready else step.skip("none of its other plans was compiled")
