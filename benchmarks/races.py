"""A race runs portalazy and its peers on the same inputs. It checks their results, and then times them in turns."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from contenders import WAYS, Contender, Ways, in_chunks, lazily, pairs, seconds, timed, warm
from spellings import Data, Spelling
from torch import Tensor
from workloads import Work, Workload

import portalazy

TOLERANCE = 1e-5
PEER_TOLERANCE = 1e-2  # Only to catch a peer that computes something else.
_SAMPLE_ROWS = 64
_TURN_SECONDS, _MOST_CALLS_IN_A_TURN = 0.05, 200
_SECONDS_EACH = 3.0  # A slow contender gets fewer turns, and at least one call.


class Race(NamedTuple):
    """One row of the benchmark, ready to run: our contender, each peer's ways, and the float64 reference."""

    summary: str
    size: str
    ours: Contender
    peers: dict[str, Ways]
    rows: slice  # Of the first axis, on which results are checked.
    reference: Callable[[], Sequence[Tensor]]
    pairs: int = 0  # Where they are known.
    work: Work = Work(0)


class Result(NamedTuple):
    """The outcome of a race, as plain data for JSON. Its dicts are by the names of our devices and of the peers."""

    summary: str
    size: str
    ours: dict[str, float]  # Seconds, by device.
    peers: dict[str, float]
    errors: dict[str, list[float]]  # For each contender, of its result and then of each gradient.
    chosen: dict[str, str]  # The label of each peer's fastest way.
    failures: dict[str, str]  # What went wrong: for a device by its name, for a peer's way as `peer (label)`.
    is_right: bool  # Whether all our devices ran, and were within the tolerance.
    pairs: int
    work: Work


def make_data(workload: Workload, size: tuple[int, int], device: str) -> Data:
    torch.manual_seed(0)
    data = {name: array.to(device) for name, array in workload.make(*size).items()}
    if workload.differentiated:
        data["seed"] = torch.randn(size[0], max(1, data["b"].shape[-1])).to(device)
    return _tracked(workload, data)


def _tracked(workload: Workload, data: Data) -> Data:
    return {name: array.detach().requires_grad_(name in workload.differentiated) for name, array in data.items()}


def sample(count: int) -> slice:
    """The evenly spaced rows on which a result is checked."""
    return slice(None, None, max(1, count // _SAMPLE_ROWS))


def _reference(workload: Workload, data: Data, rows: slice) -> list[Tensor]:
    exact = data | {name: data[name][rows] for name in workload.row_inputs}
    exact = {name: array.double() if array.is_floating_point() else array for name, array in exact.items()}
    plain = Spelling("float64", workload.peers.plain)
    return in_chunks(workload, _tracked(workload, exact), plain, 2**25 if data["x"].is_cuda else 2**20)


def of_workload(workload: Workload, tensors: str, peers: Sequence[str], points: int | None = None) -> Race:
    rows, columns = (points, points) if points else workload.cpu_size if tensors == "cpu" else workload.gpu_size
    data = make_data(workload, (rows, columns), tensors)
    checked = slice(None) if workload.differentiated else sample(len(data["x"]))  # A gradient sums over all the rows.
    return Race(
        workload.summary,
        f"{rows:,}²" if rows == columns else f"{rows:,} x {columns:,}",
        lazily(workload, data),
        {peer: ways for peer in peers if peer in WAYS and (ways := WAYS[peer](workload, data))},
        checked,
        partial(_reference, workload, data, checked),
        pairs(data),
        workload.work,
    )


def errors_of(found: Sequence[Tensor], rows: slice, expected: Sequence[Tensor]) -> list[float]:
    """The relative error of each result, or for indices the share that differ. NaN counts as infinity."""
    errors = []
    for whole, want in zip(found, expected, strict=True):
        got = whole[rows]
        if got.shape != want.shape:
            raise ValueError(f"The result has shape {tuple(got.shape)}, where {tuple(want.shape)} was expected.")
        errors.append((got - want).norm() / want.norm() if want.is_floating_point() else (got != want).float().mean())
    return [float(error.nan_to_num(math.inf, math.inf)) for error in errors]


def medians(contenders: Mapping[str, Contender], rounds: int, known: Mapping[str, float] = {}) -> dict[str, float]:
    """Each contender's median time, in seconds.

    Contenders take turns, so that a slow spell of the machine affects all alike, and quick ones repeat within a turn.
    `known` has the time of an earlier, warm call. A contender that it lacks is first called once to find out.
    """
    first = {name: known.get(name) or seconds(contender) for name, contender in contenders.items()}
    times = {name: [time] if name in known and time > _SECONDS_EACH else [] for name, time in first.items()}
    for turn in range(rounds):
        for name, contender in contenders.items():
            if not times[name] or (turn + 1) * first[name] <= _SECONDS_EACH:
                calls = min(_MOST_CALLS_IN_A_TURN, max(1, int(_TURN_SECONDS / first[name])))
                times[name] += [seconds(contender) for _ in range(calls)]
    return {name: statistics.median(values) for name, values in times.items()}


def on(device: Any, contender: Contender) -> Any:
    """Run it on the device, over every pair that its masks keep: these races measure kernels, and large.py skipping."""
    with portalazy.use(device), portalazy.tolerance(0):
        return contender()


class _Measurement(NamedTuple):
    label: str
    contender: Contender
    seconds: float
    errors: list[float]


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:500]}"


def _fastest(peer: str, ways: Ways, check: Callable[..., list[float]], failures: dict[str, str]) -> _Measurement | None:
    """The fastest of a peer's ways that gives the right result. Those that fail are added to `failures`."""
    best = None
    for label, make in ways.items():
        try:
            contender = make()
            time, results = timed(contender)
            errors = check(results)
            if max(errors) > PEER_TOLERANCE:
                raise ValueError(f"Its result is off by {max(errors):.1e}.")
            if len(ways) > 1 and time < _SECONDS_EACH:
                time = min(time, seconds(contender))  # The first call may have had to get its memory.
                if best is None or time < 1.5 * best.seconds:
                    time = min(time, medians({label: contender}, 1, {label: time})[label])
        except Exception as error:  # One way that fails must not cost the others their figures.
            failures[f"{peer} ({label})"] = describe(error)
        else:
            best = best if best and best.seconds <= time else _Measurement(label, contender, time, errors)
    return best


def run_race(race: Race, devices: Mapping[str, Any], rounds: int) -> Result:
    """Check and time every contender. `devices` maps the names for the result to what `portalazy.use` takes."""
    torch.compiler.reset()  # Rows share functions, and the compiler keeps only a few versions of each.
    check = partial(errors_of, rows=race.rows, expected=race.reference())
    ours, peers, failures = {}, {}, {}
    for name, device in devices.items():
        try:
            contender = warm(partial(on, device, race.ours))
            time, results = timed(contender)
            ours[name] = _Measurement(name, contender, time, check(results))
        except Exception as error:  # As for a peer.
            failures[name] = describe(error)
    for peer, ways in race.peers.items():
        if measurement := _fastest(peer, ways, check, failures):
            peers[peer] = measurement
    measurements = ours | peers
    contenders = {name: measurement.contender for name, measurement in measurements.items()}
    times = medians(contenders, rounds, {name: measurement.seconds for name, measurement in measurements.items()})
    return Result(
        race.summary,
        race.size,
        {name: times[name] for name in ours},
        {name: times[name] for name in peers},
        {name: measurement.errors for name, measurement in measurements.items()},
        {name: measurement.label for name, measurement in peers.items()},
        failures,
        len(ours) == len(devices) and all(max(measurement.errors) <= TOLERANCE for measurement in ours.values()),
        race.pairs,
        race.work,
    )


def default_devices(tensors: str) -> list[str]:
    first = "cpu" if tensors == "cpu" else f"cuda:{torch.device(tensors).index or 0}"
    return [first, *(name for name in portalazy.devices() if name.startswith("opencl"))]
