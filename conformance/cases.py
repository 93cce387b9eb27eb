"""Cases, which vary the settings that need a kernel of their own, and the sets of cases that the suite runs."""

import itertools
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from portalazy._compiler.planning.target import PlanOverrides
from portalazy.backends.interface import Backend
from portalazy.conformance import skipping
from portalazy.conformance.subjects import LONG, ONE_PASS, ROUNDING, SUBJECTS, Subject

# The batch axes of rows, columns and parameters.
BATCHES: Mapping[str, Mapping[str, tuple[int, ...]]] = {
    "unbatched": {"row": (), "column": (), "parameter": ()},
    "batched": {"row": (2,), "column": (2,), "parameter": (2,)},
    "broadcast": {"row": (2, 1), "column": (1, 3), "parameter": ()},
}

# The planner reduces an override to what the device allows, so every plan runs everywhere.
PLANS: Mapping[str, PlanOverrides] = {
    "planned": PlanOverrides(),
    "scalar": PlanOverrides(lanes=1, unroll=1, group_size=8, groups_per_block=2, tile=5, stage=False),
    "staged": PlanOverrides(lanes=4, unroll=2, group_size=4, tile=12, stage=True),
    "looped": PlanOverrides(lanes=8, unroll=1, group_size=2, tile=16, unroll_width=1, register_tile=3),
    "workspace": PlanOverrides(
        lanes=2, unroll=3, group_size=4, tile=8, unroll_width=1, private_bytes=0, register_tile=0
    ),
    "one pass": PlanOverrides(lanes=8, unroll=2, group_size=1, tile=12, shortcuts=True),
    "sorted": PlanOverrides(shortcuts=True),
}
# The last two make a small call run as large ones do. That matters only to the subjects of `_as_large_calls`.
_CROSSED_PLANS = tuple(name for name, plan in PLANS.items() if not plan.shortcuts)

AXES = ("i", "j")


@dataclass(frozen=True)
class Case:
    """A subject with all the settings that decide its kernel. `batch` and `plan` are keys of BATCHES and PLANS."""

    subject: Subject
    dtype: str
    batch: str
    axis: str  # The reduced one.
    plan: str
    order: int  # The highest derivative to check.
    forward: bool = False  # Whether to check forward mode too, where the order is 2.

    @property
    def overrides(self) -> PlanOverrides:
        """Its plan. A tree never pays on so few points, so the subjects that check one force it."""
        plan = PLANS[self.plan]
        return replace(plan, tree=True, leaf=skipping.LEAF) if self.subject.walks_a_tree else plan

    def __str__(self) -> str:
        return f"{self.subject.name} [{self.dtype}, {self.batch}, over {self.axis}, {self.plan}]"


_Setting = tuple[str, str, str, str]


def _settings(float64: bool) -> list[_Setting]:
    dtypes = ("float32", "float64") if float64 else ("float32",)
    return list(itertools.product(dtypes, BATCHES, AXES, _CROSSED_PLANS))


def _pairs(family: str, setting: _Setting) -> set[tuple[str, str]]:
    """Every two values among a family and its settings. A pairwise cover must hold each such pair in some case."""
    return set(itertools.combinations((family, *setting), 2))


def _long(dtype: str) -> Iterator[Case]:
    """The cases that reduce very many terms."""
    return (Case(subject, dtype, "unbatched", "j", "planned", 1) for subject in LONG)


def _as_large_calls(float64: bool) -> Iterator[Case]:
    """The cases in which `dense` stores tiles of pairs, one traversal makes wide gradients, and a lookup is sorted."""
    typed = zip(ONE_PASS, ("float32", "float64" if float64 else "float32"), strict=True)
    yield from (Case(subject, dtype, "broadcast", "j", "one pass", 1) for subject, dtype in typed)
    lookup = next(subject for subject in SUBJECTS if subject.family == "tables")
    yield Case(lookup, "float32", "broadcast", "j", "sorted", 1)


def pairwise(float64: bool, seed: int = 0) -> list[Case]:
    """A small set of cases that has every subject, and every two values of family, dtype, batch, axis and plan.

    All operations are checked to second derivatives, and so is the first subject of each other family. Another seed
    gives another such set.
    """
    settings = _settings(float64)
    random.Random(seed).shuffle(settings)
    families = {subject.family for subject in SUBJECTS}
    wanted = {pair for family in families for setting in settings for pair in _pairs(family, setting)}
    cases: list[Case] = []
    for number, subject in enumerate(itertools.cycle(SUBJECTS)):
        again = number >= len(SUBJECTS)
        if again and not wanted:
            break
        allowed = [setting for setting in settings if again or subject not in ROUNDING or setting[0] == "float32"]
        best = max(allowed, key=lambda setting: len(_pairs(subject.family, setting) & wanted))
        covered = _pairs(subject.family, best) & wanted
        if covered or not again:
            first = all(case.subject.family != subject.family for case in cases)
            cases.append(Case(subject, *best, order=2 if first or subject.family == "operations" else 1, forward=first))
            wanted -= covered
            # Among equally good settings, the next subject then prefers another.
            settings.append(settings.pop(settings.index(best)))
    return [*cases, *_as_large_calls(float64), *_long("float32")]


def brief(float64: bool) -> list[Case]:
    """For a slow compiler: the values of every operation and of one case in each other family, and one gradient."""
    firsts: dict[object, Case] = {}
    for case in pairwise(float64):
        family = case.subject.family
        # One scalar row per work-item is the shortest text that an operation can have.
        plan = "scalar" if family == "operations" else case.plan
        firsts.setdefault(case.subject if family == "operations" else family, replace(case, plan=plan))
    return [replace(case, order=int(case.subject.family == "sum")) for case in firsts.values()]


def quick(device: Backend) -> list[Case]:
    """The cases that `portalazy conformance` runs.

    OpenCL on a CPU compiles ten times as slowly, so it gets fewer.
    """
    is_slow = not (device.runs_in_process or device.limits.is_gpu)
    return (brief if is_slow else pairwise)(device.limits.float64)


def full(float64: bool) -> list[Case]:
    """Every subject under every combination of settings, with second derivatives and forward mode."""
    cases = [Case(subject, *setting, order=2, forward=True) for setting in _settings(float64) for subject in SUBJECTS]
    return [*cases, *_as_large_calls(float64), *_long("float32"), *(_long("float64") if float64 else ())]
