"""The rows of benchmarks/: compiling their kernels into the caches, and timing them."""

import contextlib
import gc
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

import portalazy
from portalazy._runtime.devices.discovery import backend
from portalazy.backends.interface import Backend
from portalazy.conformance import tiles
from tools.gpu_report.pool import ROOT

# The scripts import each other by bare name, and so does the process that they start for geomloss.
sys.path.insert(0, str(ROOT / "benchmarks"))
contenders, far_rows, large_rows, limits, races, rows = map(
    importlib.import_module, ("contenders", "far_rows", "large_rows", "limit", "races", "rows")
)
del sys.modules["sparse"]  # SciPy would take that script for the package of its name.

_ROUNDS = 5
_TIMED_PAIRS = 10**9, 10**11  # On a CPU and a GPU, for a time over every pair. Fewer would not fill the device.
_FAR_POINTS, _FAR_TOLERANCE, _FAR_ROUNDS = (100_000, 1_000_000), 1e-3, 2  # The points are for a CPU and a GPU.
# These have the least to tell about a GPU, so they are the first to go when time is short.
_LAST_ROWS = ("coulomb", "matern", "tiny", "infonce_grad", "cosine_grad", "dense64")


def rows_and_peers(named_rows: Sequence[str] | None, named_peers: Sequence[str] | None, tensors: str) -> dict[str, Any]:
    """The rows and the peers that can run here, with a note on each that cannot."""
    for kind, named, known in (("row", named_rows, rows.ROWS), ("peer", named_peers, contenders.PEERS)):
        if unknown := [name for name in named or () if name not in known]:
            return {"status": "failed", "detail": f"There is no {kind} {unknown[0]}. Choose from {', '.join(known)}."}
    wanted_rows = dict.fromkeys(named_rows or sorted(rows.default_rows(tensors), key=_LAST_ROWS.__contains__))
    wanted_peers = dict.fromkeys(contenders.PEERS if named_peers is None else named_peers)
    absent_rows = [row for row in wanted_rows if row in rows.NEEDS and not importlib.util.find_spec(rows.NEEDS[row])]
    absent_peers = [peer for peer in wanted_peers if not contenders.is_installed(peer)]
    notes = [f"The row {row} is left out: {rows.NEEDS[row]} is not installed." for row in absent_rows]
    notes += [f"The peer {contenders.PEERS[peer]} is left out: it is not installed." for peer in absent_peers]
    if tensors == "cpu":
        notes.append(
            "torch has no GPU here for these devices, so the peers run on the CPU, and rows have a CPU's sizes."
        )
    return {
        "rows": [row for row in wanted_rows if row not in absent_rows],
        "peers": [peer for peer in wanted_peers if peer not in absent_peers],
        "notes": notes,
    }


def _planned(name: str, plan: dict[str, Any]) -> Backend:
    """The device with a plan applied. `plan` has either a mode for "tiles", or fields of `PlanOverrides`."""
    device = backend(name)
    if "tiles" in plan:
        return next(variant for variant in tiles.variants(device) if variant.policy.matmul_mode == plan["tiles"])
    return device.variant(overrides=replace(device.overrides, **plan)) if plan else device


@contextlib.contextmanager
def _memory_shared(tensors: str, workers: int) -> Iterator[None]:
    """Limit this worker to its share of the GPU's memory. One that took it all would make the others' checks fail."""
    if tensors != "cpu":
        torch.cuda.set_per_process_memory_fraction(min(1.0, 1.2 / workers), tensors)
    yield
    gc.collect()
    if tensors != "cpu":
        torch.cuda.synchronize(tensors)  # A kernel's fault belongs to the step that launched it.
        torch.cuda.set_per_process_memory_fraction(1.0, tensors)
        torch.cuda.empty_cache()


def compile_ours(row: str, inputs: dict[str, Any], device: Sequence[Any], workers: int) -> None:
    """Run a row once to compile its kernels. Running out of memory is no fault here: the timed step has all of it."""
    with _memory_shared(inputs["tensors"], workers), contextlib.suppress(torch.cuda.OutOfMemoryError, MemoryError):
        races.on(_planned(*device), rows.race(row, peers=[], **inputs).ours)


def compile_peer(row: str, inputs: dict[str, Any], peer: str, workers: int) -> dict[str, Any]:
    """Compile each of a peer's ways to run a row. The step fails only if none of them works."""
    ways, failures = {}, []
    with _memory_shared(inputs["tensors"], workers), contextlib.suppress(torch.cuda.OutOfMemoryError):
        torch.compiler.reset()
        ways = rows.race(row, peers=[peer], **inputs).peers.get(peer, {})
        for label in ways:
            try:
                ways[label]()
            except torch.cuda.OutOfMemoryError:
                pass
            except Exception as error:
                failures.append(f"{label}: {races.describe(error)}")
        has_failed, ways = bool(ways) and len(failures) == len(ways), {}
        if has_failed:
            return {"status": "failed", "detail": "\n".join(failures)}
    return {"detail": "\n".join(failures)}


def limit(name: str, inputs: dict[str, Any]) -> dict[str, Any]:
    return {"rate": limits.multiply_adds_per_second(name, **inputs)}


def race(row: str, inputs: dict[str, Any], ours: dict[str, Sequence[Any]], peers: Sequence[str]) -> dict[str, Any]:
    """Check and time one row. `ours` maps each label to a device's name and its plan."""
    devices = {label: _planned(*device) for label, device in ours.items()}
    with _memory_shared(inputs["tensors"], 1):
        result = races.run_race(rows.race(row, peers=peers, **inputs), devices, _ROUNDS)
    wrong = {label: error for label in result.ours if (error := max(result.errors[label])) > races.TOLERANCE}
    faults = [f"{label} is off by {error:.1e}." for label, error in wrong.items()]
    faults += [f"{label}: {result.failures[label]}" for label in ours if label in result.failures]
    return result._asdict() | {
        "status": "passed" if result.is_right else "failed",
        "detail": "\n".join(faults),
        "wrong": list(wrong),
        "multiply_adds": result.pairs * limits.multiply_adds(result.work, inputs["tensors"] != "cpu"),
    }


def tree(row: str, name: str, inputs: dict[str, Any]) -> dict[str, Any]:
    """Check and time a row of benchmarks/large.py: as the device chooses, with a tree forced, and over every pair."""
    sized = {"points": inputs["points"]} if inputs["points"] else {}
    with _memory_shared(inputs["tensors"], 1):
        work, times, errors = large_rows.ROWS[row](device=inputs["tensors"], **sized), {}, []
        expected = work.reference()
        for label, plan in (("default", {}), ("tree", {"tree": True})):
            with portalazy.use(_planned(name, plan)):
                errors += races.errors_of(work.ours(), large_rows.sample(work.points), expected)
                times |= races.medians({label: work.ours}, _ROUNDS)
        with portalazy.use(name):
            pairs = _TIMED_PAIRS[backend(name).limits.is_gpu]
            times["every pair"] = work.every_pair_seconds(-(-(work.points**2) // pairs))
    found = {"points": work.points, "times": times, "error": max(errors)}
    is_right = max(errors) <= races.TOLERANCE
    return found if is_right else found | {"status": "failed", "detail": f"The result is off by {max(errors):.1e}."}


def far_field(kernel: str, name: str, inputs: dict[str, Any]) -> dict[str, Any]:
    """Check and time a kernel of benchmarks/far_rows.py under a tolerance.

    It runs as the device chooses, with a far field forced, and over every pair.
    """
    is_gpu = backend(name).limits.is_gpu
    points = inputs["points"] or _FAR_POINTS[is_gpu]
    with _memory_shared(inputs["tensors"], 1):
        arrays = (each.to(inputs["tensors"]) for each in far_rows.inputs(points))
        work = far_rows.FarRow(far_rows.product(kernel, getattr(far_rows, kernel), *arrays), _FAR_TOLERANCE)
        expected, times, errors = work.row.reference(), {}, []
        for label, plan in (("default", {}), ("far field", {"far_field": True})):
            with portalazy.use(_planned(name, plan)):
                errors.append(far_rows.error_of(work.ours(), expected))
                times |= races.medians({label: work.ours}, _FAR_ROUNDS)
        with portalazy.use(name):
            times["every pair"] = work.row.every_pair_seconds(-(-(points**2) // _TIMED_PAIRS[is_gpu]))
    found = {"points": points, "times": times, "tolerance": _FAR_TOLERANCE, "error": max(errors)}
    is_right = max(errors) <= _FAR_TOLERANCE
    return found if is_right else found | {"status": "failed", "detail": f"The result is off by {max(errors):.1e}."}
