"""The report's tables and lists. Each function returns lines of Markdown, or none if it has nothing to show."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from tools.gpu_report.steps import Status, Step

_LEAST_GAIN = 1.05  # A smaller speed-up may be noise.


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in rows]
    return [f"| {' | '.join(titles)} |", f"|{'---|' * len(titles)}", *lines] if lines else []


def _milliseconds(seconds: float | None) -> str:
    return f"{float(f'{1e3 * seconds:.3g}'):g}" if seconds else "-"


def _having(steps: Sequence[Step], stage: str, key: str) -> list[Step]:
    return [step for step in steps if step.stage == stage and step.data.get(key)]


def counts(steps: Sequence[Step]) -> list[str]:
    found: dict[str, Counter[Status]] = defaultdict(Counter)
    for step in steps:
        found[step.stage][step.status] += 1
    return _table(["Stage", *Status], ([stage, *(each[status] for status in Status)] for stage, each in found.items()))


def conformance(steps: Sequence[Step]) -> list[str]:
    families = defaultdict(list)
    for step in _having(steps, "conformance", "family"):
        families[step.device, step.data["family"]].append(step)
    rows = []
    for key, cases in families.items():
        errors = (max(case.data["worst"].get(dtype, 0) for case in cases) for dtype in ("float32", "float64"))
        passed, failed = (sum(case.status == status for case in cases) for status in (Status.PASSED, Status.FAILED))
        rows.append([*key, passed, failed, *(f"{error:.1e}" if error else "-" for error in errors)])
    return _table(["Device", "Family", "passed", "failed", "float32 error", "float64 error"], rows)


def benchmarks(steps: Sequence[Step]) -> list[str]:
    """The table of times. Its ratios are for the first device."""
    races = _having(steps, "benchmarks", "ours")
    ours, peers = (
        list(dict.fromkeys(name for race in races for name in race.data[side])) for side in ("ours", "peers")
    )
    limit = next(iter(_having(steps, "benchmarks", "rate")), None)
    first = limit.device if limit else next(iter(ours), "")
    rows = []
    for race in races:
        data = race.data
        own, times = data["ours"].get(first), data["ours"] | data["peers"]
        least = data["multiply_adds"] / limit.data["rate"] if limit else 0
        rows.append(
            [
                race.name if data["is_right"] else f"{race.name}: WRONG",
                data["size"],
                *(_milliseconds(times.get(name)) for name in ours + peers),
                f"{min(data['peers'].values()) / own:.2f}x" if own and data["peers"] else "-",
                f"{least / own:.0%}" if own and least else "-",
                f"{max(max(data['errors'][name]) for name in data['ours']):.0e}",
            ]
        )
    titles = [
        "Row",
        "Size",
        *(f"{name}, ms" for name in ours + peers),
        f"Best peer / {first}",
        "Of the limit",
        "Our error",
    ]
    footer = ["", f"The limit of {first} is {2e-9 * limit.data['rate']:,.0f} GFLOP/s."] if limit else []
    return _table(titles, rows) + footer


def peers_ways(steps: Sequence[Step]) -> list[str]:
    lines = []
    for race in _having(steps, "benchmarks", "ours"):
        lines += [f"- {race.name}, {peer}: {label}" for peer, label in race.data["chosen"].items()]
        lines += [f"- {race.name}, {who} FAILED: {text.splitlines()[0]}" for who, text in race.data["failures"].items()]
    return ["", "Each peer's fastest way:", "", *lines] if lines else []


def trees(steps: Sequence[Step]) -> list[str]:
    """The times of calls that can skip pairs. That for every pair may be scaled up from some of the rows."""
    rows = []
    for step in _having(steps, "trees", "times"):
        times, error = step.data["times"], f"{step.data['error']:.0e}"
        cells = (_milliseconds(times[label]) for label in ("default", "tree", "every pair"))
        rows.append(
            [step.name, f"{step.data['points']:,}", *cells, f"{times['every pair'] / times['tree']:.1f}x", error]
        )
    titles = ["Row", "Points", "Default, ms", "On a tree, ms", "Every pair, ms", "The tree's gain", "Our error"]
    return _table(titles, rows)


def far_fields(steps: Sequence[Step]) -> list[str]:
    """The times of sums under a tolerance. That for every pair may be scaled up from some of the rows."""
    rows = []
    for step in _having(steps, "far", "times"):
        times, accuracy = step.data["times"], (f"{step.data[key]:.0e}" for key in ("tolerance", "error"))
        cells = (_milliseconds(times[label]) for label in ("default", "far field", "every pair"))
        gain = f"{times['every pair'] / times['far field']:.1f}x"
        rows.append([step.name, f"{step.data['points']:,}", *cells, gain, *accuracy])
    titles = "Default, ms", "By a far field, ms", "Every pair, ms", "The far field's gain", "Tolerance", "Our error"
    return _table(["Kernel", "Points", *titles], rows)


def _gains(race: Step) -> dict[str, float]:
    """Each plan's speed-up over the default."""
    times = race.data["ours"]
    return {
        label: times["default"] / time for label, time in times.items() if label != "default" and "default" in times
    }


def _plan(race: Step, label: str, gain: float) -> str:
    return f"{label}: {gain:.2f}x{' WRONG' * (label in race.data['wrong'])}"


def plans(steps: Sequence[Step]) -> list[str]:
    return _table(
        ["Row", "Default, ms", "The default's time over that of each plan"],
        (
            [
                race.name,
                _milliseconds(race.data["ours"].get("default")),
                "; ".join(_plan(race, *each) for each in _gains(race).items()),
            ]
            for race in _having(steps, "plans", "ours")
        ),
    )


def best_plans(steps: Sequence[Step]) -> list[str]:
    rows = []
    for race in _having(steps, "plans", "ours"):
        label, gain = max(_gains(race).items(), key=lambda each: each[1], default=("", 0))
        rows += [[race.name, _plan(race, label, gain)]] if gain > _LEAST_GAIN else []
    return _table(["Row", "A plan that beats the default"], rows)


def left_out(steps: Sequence[Step]) -> list[str]:
    names = defaultdict(list)
    for step in steps:
        if step.status in (Status.SKIPPED, Status.NOT_RUN):
            reason = step.detail if step.status == Status.SKIPPED else "there was no time"
            names[f"{step.stage}, since {reason}"].append(step.name)
    return [f"- **{reason}**: {'; '.join(each)}" for reason, each in names.items()]
