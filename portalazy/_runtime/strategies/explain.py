"""Describes how a call would run, for `LazyTensor.explain`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from portalazy._compiler.ir.graph import COLUMN, NUMBER, ROW
from portalazy._compiler.planning import grids
from portalazy._compiler.planning.gpu_tiles import TiledPlan
from portalazy._compiler.planning.plan import Plan
from portalazy._compiler.planning.tensor_layers import TensorLayersPlan
from portalazy._compiler.signature import input_name
from portalazy._runtime import tolerance
from portalazy._runtime.call import Call
from portalazy._runtime.launch import domain_tables
from portalazy._runtime.launch.kernel_cache import generate
from portalazy._runtime.launch.launch_plan import table_cache_lengths
from portalazy._runtime.launch.specialise import prepare
from portalazy._runtime.partition.multi_device import Shared
from portalazy._runtime.strategies import dispatch, far_field, reordering, skipping
from portalazy._sparsity.submatrices import Shuffled


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it to read the plan. `device` is a name for `portalazy.use`, and `source` is the kernel.

    `plan` is the planner's own record, and may change between releases.
    """

    device: str
    source: str
    plan: Plan
    _summary: str

    def __repr__(self) -> str:
        return self._summary


def explain(call: Call, values: Sequence[Any], title: str, transposed: bool, parts: Sequence[Call]) -> Explanation:
    """Describe the strategies that `dispatch` chooses for the call, and then the kernel of one of its parts.

    `parts` are the calls that run first, to compute some of the inputs.
    """
    heading = f"{title}: {call.rows} rows of {call.columns} columns" + (f", batch {call.batch}" if call.batch else "")
    strategies = []
    if isinstance(call.domain, Shuffled):
        call, values, *_ = reordering.in_order(call, values)
        strategies.append("copies   of the rows and the columns, in the order in which the pattern has blocks")
    prepared, top, device = prepare(call, values), dispatch.APPROXIMATION, None
    call = call._replace(policy=prepared.policy)
    while decision := dispatch.decide(call, values, prepared, top):
        strategy, rung = decision
        label, text, call, values = strategy.describe()
        if text:
            strategies.append(f"{label:<8} {text}")
        if isinstance(strategy, Shared):
            device = strategy.devices
        prepared, top = prepare(call, values), rung + 1
    if tolerance.current() and not any(line.startswith(far_field.LABEL) for line in strategies):
        strategies.insert(0, f"{far_field.LABEL} none, since {far_field.TOO_SMALL}")
    if top <= dispatch.SKIPPING and call.domain is None:
        strategies.append(f"{skipping.LABEL} {skipping.why_not_considered(call, prepared)}")
    backend, known, *_ = prepared
    plan, lowered, packs, _ = generated = generate(call.program, known, backend, backend.limits)
    extent = domain_tables.tables_for(call, plan).extent
    grid = grids.choose(call.program, plan, backend.limits, backend.overrides, extent)
    lines = [
        heading,
        *strategies,
        f"device   {backend.name} ({backend.description})",
        f"rows     {plan.rows_per_group} per group: {plan.group_size} work-items x {plan.unroll} x {plan.lanes} lanes",
        f"columns  tiles of {plan.tile}, in {grid.splits} splits",
        f"groups   {grid.groups}, at about {call.program.pair_cost} operations per pair",
    ]
    if call.domain:
        visited = -(-extent.rows // plan.rows_per_group) * plan.rows_per_group * extent.mean
        lines.append(f"pairs    {call.domain.pairs:.0f} in the pattern; a walk by {plan.walk} computes {visited:.0f}")
    if call.program.conditions:
        lines.append(f"mask     {len(call.program.conditions)} conditions, tested pair by pair")
    cache_lengths, workspace_bytes = table_cache_lengths(
        generated, values, min(grid.span, int(extent.mean)), backend.limits
    )
    if workspace_bytes:
        lines.append(f"         each with {workspace_bytes} bytes of its own arrays, too many for private memory")
    lines += [
        f"table    a tile of rows first copies its lines of {length} entries" for length in cache_lengths if length
    ]
    if isinstance(plan, TiledPlan | TensorLayersPlan):
        lines.append(f"tiles    {plan.summary}")
    for part in parts:
        width = sum(fold.channels for fold in part.program.folds)
        lines.append(f"first    {width} values, once for each of {part.rows} points")
    for slot, members in packs.items():
        lines.append(f"packed   {len(members)} inputs side by side as number {slot}: a kernel has too few arguments")
    roles = {ROW: "by j", COLUMN: "by i"} if transposed else {ROW: "by i", COLUMN: "by j"}
    for leaf, (memory, reason, _) in plan.placements.items():
        kind = leaf.dtype.label if leaf.attr.storage == NUMBER else f"{leaf.attr.storage}[{leaf.width}]"
        lines.append(
            f"input    {input_name(leaf)}: {kind} {roles.get(leaf.axes, 'shared')}, in {memory} memory: {reason}"
        )
    return Explanation((device or backend).name, lowered.source.text, plan, "\n".join(lines))
