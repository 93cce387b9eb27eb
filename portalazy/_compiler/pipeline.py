"""The whole compiler, from a Program to the source of its kernels. It needs no device.

1. Simplify the formulas, with what is known about the sizes of their parameters. For a tree, bound them too.
2. Pack inputs side by side, if there are more than a kernel can take as arguments.
3. Rewrite the Program to follow a graph's edges, if that is its walk.
4. Plan the kernel for the target.
5. Generate its source.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from portalazy._compiler.analysis import node_bounds, underflow
from portalazy._compiler.analysis.bilinear import Bilinear
from portalazy._compiler.analysis.node_bounds import NodeBounds, TreeKey
from portalazy._compiler.analysis.ranges import Ranges, classed_inputs
from portalazy._compiler.codegen.fold import DOMAIN
from portalazy._compiler.codegen.kernels import Lowered, lower
from portalazy._compiler.ir.domains import Walk, free_slot
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning import gpu_tiles, heuristics, planner
from portalazy._compiler.planning.loops import CallShape
from portalazy._compiler.planning.plan import Plan
from portalazy._compiler.planning.target import Limits, PlanOverrides, Policy, Target
from portalazy._compiler.transforms import argument_packing, estimate_folding, quotients, scaling, simplify
from portalazy._compiler.transforms.argument_packing import Packs
from portalazy._compiler.transforms.edge_lists import along_edges


class Specialisation(NamedTuple):
    """Everything about a call, apart from its Program and its device, that its kernel depends on."""

    # For each of the Program's `array_slots`, and last for the domain: which of the call's batch axes it has.
    batch_axes: tuple[tuple[bool, ...], ...]
    classes: tuple[int, ...]  # The size class of each of the Program's `classed_inputs`.
    walk: Walk
    height: int  # The most rows that a group should take, or 0 for any number.
    constant_bytes: tuple[int, ...]  # A bound on the bytes in each of the Program's `constant_slots`.
    fixed_order: bool  # Whether additions to a table must come in the same order on every run.
    scaled: scaling.Scaled | None  # A Program to compute in this one's place, which avoids subnormal numbers.
    policy: Policy
    tree: TreeKey | None = None  # If the walk is "tree". `batch_axes` then has its boxes ahead of the domain.


class Generated(NamedTuple):
    plan: Plan
    lowered: Lowered
    packs: Packs  # The inputs that the runtime must join, by the new slot that they share.
    segments_slot: int  # The slot in which a walk along edges expects the table of row segments.


def generate(
    program: Program,
    known: Specialisation,
    target: Target,
    find_tuned: Callable[[Program], PlanOverrides] | None = None,
) -> Generated:
    """Compile a Program to source.

    `find_tuned` takes the simplified Program, and returns the overrides to use in place of the target's.
    """
    simple = simplified(program, known)
    if find_tuned:
        target = target._replace(overrides=find_tuned(simple))
    if known.fixed_order:
        target = target._replace(overrides=replace(target.overrides, group_size=1))
    flushes = target.dialect.can_flush_subnormals and underflow.may_flush(simple, _ranges(program, known))
    if heuristics.of(target.limits).takes_newton_steps and not known.tree:
        simple = estimate_folding.folded(simple, _ranges(program, known))
    if target.limits.is_gpu and not known.tree:
        simple = quotients.with_halved_differences(simple)
    box_slots = node_bounds.box_slots(program, known.tree.first_slot) if known.tree else ()
    own_axes = dict(zip((*program.array_slots, *box_slots, DOMAIN), known.batch_axes, strict=True))
    bounds = None
    if known.tree:
        bounds = _bounds(program, known, known.tree)
        numbers = node_bounds.column_numbers(program, known.tree.first_slot)
        own_axes |= {slot: own_axes[leaf.attr.slot] for slot, leaf in numbers.items()}
        simple = bounds.beside(simple)

    def plan_and_lower(packed: Program, packs: Packs) -> Generated:
        batch_axes = own_axes | {slot: own_axes.get(first.attr.slot, ()) for slot, (first, *_) in packs.items()}
        segments_slot = max(free_slot(program), free_slot(packed))
        shape = _call_shape(program, known, batch_axes)
        if known.tree and bounds:
            final, packed_bounds = bounds.apart_from(packed)
            plan = planner.plan_for_tree(final, packed_bounds, known.tree.leaf, target, shape)
        else:
            final = along_edges(packed, segments_slot) if known.walk == "edges" else packed
            plan = planner.plan(final, target, known.policy, shape)
        has_shuffles, aligns_loads = target.dialect.has_shuffles, target.dialect.aligns_loads
        plan = replace(plan, flushes_subnormals=flushes, has_shuffles=has_shuffles, aligns_loads=aligns_loads)
        lowered = lower(final, plan, defaultdict(tuple, batch_axes), target.dialect, target.limits.is_gpu)
        return Generated(plan, lowered, packs, segments_slot)

    # Only the generated signature tells exactly how many arguments there are.
    most = target.limits.argument_bytes // 8
    if len(simple.inputs) < most and _arguments(generated := plan_and_lower(simple, {})) <= most:
        return generated
    generated = plan_and_lower(*argument_packing.packed(simple, own_axes))
    if _arguments(generated) > most:
        raise ValueError(
            f"This formula, with {len(program.tables)} tables, needs {_arguments(generated)} kernel arguments, and "
            f"{target.name} allows {most}. Use fewer dtypes, or stack tables of one shape into one."
        )
    return generated


def simplified(program: Program, known: Specialisation) -> Program:
    return simplify.simplified(known.scaled.program if known.scaled else program, _ranges(program, known))


def pinned_forms(program: Program, known: Specialisation, limits: Limits) -> tuple[Bilinear, ...]:
    """The contractions that tensor cores must compute alike in a call and its derivatives: see gpu_tiles.py."""
    return _pinned_forms(program, known) if gpu_tiles.may_pin(limits, known.policy) else ()


@cache
def _pinned_forms(program: Program, known: Specialisation) -> tuple[Bilinear, ...]:
    return tuple(gpu_tiles.pinned_forms(simplified(program, known), known.policy).values())


def _bounds(program: Program, known: Specialisation, key: TreeKey) -> NodeBounds:
    """They are simplified by themselves, or their need for exact values would spread to the formula's own nodes."""
    ranges = _ranges(program, known)
    bounds = node_bounds.of(program, known.scaled.program if known.scaled else program, key, ranges)
    return bounds.with_roots(simplify.simplified(bounds.as_program, ranges).roots)


def _ranges(program: Program, known: Specialisation) -> Ranges:
    return Ranges(dict(zip((leaf.attr.slot for leaf in classed_inputs(program)), known.classes, strict=True)))


def _call_shape(program: Program, known: Specialisation, batch_axes: dict[int, tuple[bool, ...]]) -> CallShape:
    input_bytes = {slot: 0 for slot, axes in batch_axes.items() if any(axes)}
    input_bytes.update(zip(program.constant_slots, known.constant_bytes, strict=True))
    return CallShape(known.walk, known.height, input_bytes)


def _arguments(generated: Generated) -> int:
    return max(len(signature.parameters) for signature in generated.lowered.signatures.values())
