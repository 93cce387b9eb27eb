"""Compiles each Program once for each device and Specialisation, and keeps the kernels in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from portalazy import _memo
from portalazy._compiler import pipeline
from portalazy._compiler.ir.program import Program
from portalazy._compiler.pipeline import Generated, Specialisation
from portalazy._compiler.planning.target import Limits, PlanOverrides, Source
from portalazy._compiler.signature import Signature
from portalazy._runtime import forks
from portalazy._runtime.launch import tuned_plans
from portalazy.backends.interface import Backend, GroupTooLarge, Kernel


class Resumable(NamedTuple):
    """The version of a `fold` that can stop after any tile of columns, and go on in a later launch."""

    kernel: Kernel | None  # None if the device cannot run it.
    signature: Signature
    saved_bytes: int  # The state that each group saves when it stops.


@dataclass
class LongRuns:
    """What time_slicing.py remembers about a kernel."""

    speed: float = 0.0  # As last measured, in operations a second for each compute unit.
    resumable: Resumable | None = None  # Compiled when it is first needed.


class Executable(NamedTuple):
    generated: Generated
    kernels: Mapping[str, Kernel]
    long_runs: LongRuns


@dataclass
class _Compiled:
    """One device's kernels. Different Programs often have the same source, which is then compiled only once."""

    by_program: dict[tuple[Program, Specialisation], Executable] = field(default_factory=dict)
    by_source: dict[Source, Mapping[str, Kernel]] = field(default_factory=dict)


_COMPILED: WeakKeyDictionary[Backend, _Compiled] = _memo.by_owner()


def executable(program: Program, known: Specialisation, backend: Backend) -> Executable:
    compiled = _COMPILED.get(backend) or _COMPILED.setdefault(backend, _Compiled())
    found = compiled.by_program.get((program, known))
    if found is not None:
        return found
    # If several threads need the kernel at once, one compiles it and the others wait.
    with forks.lock_for((backend, program, known)):
        return _compile(program, known, backend, compiled)


def generate(program: Program, known: Specialisation, backend: Backend, limits: Limits) -> Generated:
    """The source for a device with these limits. It follows the device's overrides, or else a tuned plan if any."""
    find_tuned = partial(tuned_plans.load, known=known, device=backend, limits=limits)
    target = backend.target._replace(limits=limits)
    return pipeline.generate(program, known, target, find_tuned if backend.overrides == PlanOverrides() else None)


def _compile(program: Program, known: Specialisation, backend: Backend, compiled: _Compiled) -> Executable:
    """Generate and compile a Program's kernels, and remember them.

    Only a compiled kernel shows how large its groups can be, so this plans again until the driver accepts one.
    """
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
            found = Executable(generated, compiled.by_source[lowered.source], LongRuns())
            compiled.by_program[program, known] = found
    return found
