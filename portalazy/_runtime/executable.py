"""From a Program to compiled kernels, remembered for each device."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from portalazy._compiler import planner, rewrite
from portalazy._compiler.lowering.kernels import Lowered, lower
from portalazy._compiler.planner import Plan
from portalazy._compiler.program import Program
from portalazy._compiler.target import Limits, Source
from portalazy.backends.interface import Backend, GroupTooLarge, Kernel


class Specialisation(NamedTuple):
    """All that a kernel knows about a call, beside its Program."""

    batch_axes: tuple[tuple[bool, ...], ...]  # For each of the Program's array slots, the batch axes that it has.
    sign_classes: tuple[int, ...]  # For each of its `rewrite.classed_slots`.
    few_rows: bool


class Executable(NamedTuple):
    plan: Plan
    lowered: Lowered
    kernels: Mapping[str, Kernel]


@dataclass
class _Compiled:
    by_program: dict[tuple[Program, Specialisation], Executable] = field(default_factory=dict)
    by_source: dict[Source, Mapping[str, Kernel]] = field(default_factory=dict)


# Threads that race here compile twice and keep either result; a lock could be inherited, held, by a forked child.
_COMPILED: WeakKeyDictionary[Backend, _Compiled] = WeakKeyDictionary()


def generate(program: Program, known: Specialisation, backend: Backend, limits: Limits) -> tuple[Plan, Lowered]:
    improved = rewrite.rewritten(program, dict(zip(rewrite.classed_slots(program), known.sign_classes, strict=True)))
    forced = replace(backend.forced, lanes=1) if backend.dialect == "cuda" else backend.forced  # It has no vectors.
    plan = planner.plan(improved, limits, forced, known.few_rows)
    batch_axes = dict(zip(program.array_slots, known.batch_axes, strict=True))
    return plan, lower(improved, plan, batch_axes, backend.dialect, limits.is_gpu)


def executable(program: Program, known: Specialisation, backend: Backend) -> Executable:
    compiled = _COMPILED.get(backend) or _COMPILED.setdefault(backend, _Compiled())
    found = compiled.by_program.get((program, known))
    limits = backend.limits
    while found is None:
        plan, lowered = generate(program, known, backend, limits)
        _check_arguments(lowered.source, backend)
        try:
            if lowered.source not in compiled.by_source:
                compiled.by_source[lowered.source] = backend.compile(lowered.source)
        except GroupTooLarge as refusal:
            if not 0 < refusal.largest < plan.group_size:
                raise
            limits = replace(limits, max_group_size=refusal.largest)
        else:
            found = compiled.by_program[program, known] = Executable(plan, lowered, compiled.by_source[lowered.source])
    return found


def _check_arguments(source: Source, backend: Backend) -> None:
    count, most = max(len(entry.parameters) for entry in source.entries), backend.limits.argument_bytes // 8
    if count > most:
        raise ValueError(
            f"This formula needs {count} kernel arguments, and {backend.name} allows {most}. "
            "Gather its numbers or arrays into one array and index that, or call portalazy.use('cpu')."
        )
