"""From a Program to compiled kernels, remembered for each device."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from portalazy._compiler.analysis import underflow
from portalazy._compiler.analysis.ranges import Ranges, classed_inputs
from portalazy._compiler.codegen.kernels import DOMAIN, Lowered, lower
from portalazy._compiler.ir.domains import Walk, free_slot
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning import gpu_tiles
from portalazy._compiler.planning.planner import Plan
from portalazy._compiler.planning.target import Limits, PlanOverrides, Source
from portalazy._compiler.signature import Signature
from portalazy._compiler.transforms import scaling, simplify
from portalazy._compiler.transforms.argument_packing import Packs, packed
from portalazy._compiler.transforms.edge_lists import along_edges
from portalazy._runtime import forks
from portalazy._runtime.launch import tuned_plans
from portalazy.backends.interface import Backend, GroupTooLarge, Kernel


class Specialisation(NamedTuple):
    """All that a kernel knows about a call, beside its Program."""

    batch_axes: tuple[tuple[bool, ...], ...]  # Those of each of the Program's array slots, and last the domain's.
    classes: tuple[int, ...]  # For each of its `classed_inputs`.
    walk: Walk
    height: int  # The most rows that a group should take, or 0.
    constant_bytes: tuple[int, ...]  # A bound for each of its `constant_slots`.
    fixed_order: bool
    scaled: scaling.Scaled | None  # What to compute in the Program's place.


class Generated(NamedTuple):
    plan: Plan
    lowered: Lowered
    packs: Packs
    segments_slot: int  # For a walk along edges.


@dataclass
class LongRuns:
    """What `pacing` keeps of a kernel."""

    speed: float = 0.0  # As last measured.
    pausable: tuple[Kernel | None, Signature, int] | None = None  # With the bytes that a group parks.


class Executable(NamedTuple):
    generated: Generated
    kernels: Mapping[str, Kernel]
    launch_plans: dict[Hashable, Any]  # For the sizes that it has met lately.
    long_runs: LongRuns


@dataclass
class _Compiled:
    by_program: dict[tuple[Program, Specialisation], Executable] = field(default_factory=dict)
    by_source: dict[Source, Mapping[str, Kernel]] = field(default_factory=dict)


_COMPILED: WeakKeyDictionary[Backend, _Compiled] = WeakKeyDictionary()


def generate(program: Program, known: Specialisation, backend: Backend, limits: Limits) -> Generated:
    generated = as_planned(program, known, backend, limits, backend.overrides)
    tuned = (
        tuned_plans.load(generated.lowered.source, backend) if backend.overrides == PlanOverrides() else PlanOverrides()
    )
    return generated if tuned == PlanOverrides() else as_planned(program, known, backend, limits, tuned)


def as_planned(
    program: Program, known: Specialisation, backend: Backend, limits: Limits, overrides: PlanOverrides
) -> Generated:
    ranges = Ranges(dict(zip((leaf.attr.slot for leaf in classed_inputs(program)), known.classes, strict=True)))
    improved = simplify.rewritten(known.scaled.program if known.scaled else program, ranges)
    flushes = backend.dialect.can_flush_subnormals and underflow.may_flush(improved, ranges)
    batch_axes = dict(zip((*program.array_slots, DOMAIN), known.batch_axes, strict=True))
    sizes = {slot: 0 for slot, axes in batch_axes.items() if any(axes)}
    sizes.update(zip(program.constant_slots, known.constant_bytes, strict=True))
    overrides = overrides if backend.dialect.has_vectors else replace(overrides, lanes=1)
    if known.fixed_order:
        overrides = replace(overrides, group_size=1)

    def attempt(candidate: Program, packs: Packs) -> Generated:
        slot = max(free_slot(program), free_slot(candidate))
        if known.walk == "edges":
            candidate = along_edges(candidate, slot)
        plan = gpu_tiles.plan(candidate, limits, overrides, known.walk, known.height, sizes, backend.dialect)
        plan = replace(plan, flushes_subnormals=flushes)
        axes = defaultdict(tuple, batch_axes)
        return Generated(plan, lower(candidate, plan, axes, backend.dialect, limits.is_gpu), packs, slot)

    most = limits.argument_bytes // 8
    if len(improved.inputs) < most and _arguments(generated := attempt(improved, {})) <= most:
        return generated
    joined, packs = packed(improved, batch_axes)
    for slot, (first, *_) in packs.items():
        batch_axes[slot] = batch_axes.get(first.attr.slot, ())
        sizes |= {slot: 0} if any(batch_axes[slot]) else {}
    generated = attempt(joined, packs)
    if _arguments(generated) > most:
        raise ValueError(
            f"This formula, with {len(program.tables)} tables, needs {_arguments(generated)} kernel arguments, and "
            f"{backend.name} allows {most}. Use fewer dtypes, or stack tables of one shape into one."
        )
    return generated


def _arguments(generated: Generated) -> int:
    return max(len(entry.parameters) for entry in generated.lowered.source.entries)


def executable(program: Program, known: Specialisation, backend: Backend) -> Executable:
    compiled = _COMPILED.get(backend) or _COMPILED.setdefault(backend, _Compiled())
    found = compiled.by_program.get((program, known))
    if found is not None:
        return found
    # Of threads that start together, one compiles.
    with forks.lock_for((backend, program, known)):
        return _compile(program, known, backend, compiled)


def _compile(program: Program, known: Specialisation, backend: Backend, compiled: _Compiled) -> Executable:
    found = compiled.by_program.get((program, known))
    limits = backend.limits
    while found is None:
        plan, lowered, *_ = generated = generate(program, known, backend, limits)
        try:
            if lowered.source not in compiled.by_source:
                compiled.by_source[lowered.source] = backend.compile(lowered.source)
        except GroupTooLarge as refusal:
            if not 0 < refusal.largest < plan.group_size * plan.groups_per_block:
                raise
            limits = replace(limits, max_group_size=refusal.largest)
        else:
            found = Executable(generated, compiled.by_source[lowered.source], {}, LongRuns())
            compiled.by_program[program, known] = found
    return found
