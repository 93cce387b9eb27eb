"""Adds up the instructions of all the launches in a benchmark row."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from portalazy._compiler.ir.domains import FULL_RANGE
from portalazy._compiler.planning.plan import Plan
from portalazy._compiler.signature import input_name
from tools.gpu_counts import flow, source, weights
from tools.gpu_counts.branches import RareBranch
from tools.gpu_counts.listings import listings
from tools.gpu_counts.rows import Work
from tools.gpu_counts.tracing import Copy, Launched, Traversal, traced
from tools.ports.gpus import Gpu, Usage

# One multiprocessor of compute capability 9.0.
_REGISTERS, _SHARED_BYTES, _RESERVED_BYTES, _MOST_WARPS, _MOST_GROUPS = 65536, 228 * 1024, 1024, 64, 32


class LoopCount(NamedTuple):
    kernel: str
    header: str  # Its text in the source, indented by its depth.
    size: int  # Of its own machine code.
    per_pair: float


class Count(NamedTuple):
    per_pair: float  # Everything that the launches run, for each pair that the result needs.
    in_column_loops: float  # The part of it inside the loops over columns.
    registers: list[int]  # Of each `fold` over pairs,
    waves: list[float]  # and how many times its groups would fill an H100.
    launches: int
    waits: int
    loops: list[LoopCount]


def count(work: Work, gpu: Gpu) -> Count:
    trace, loops, registers, waves, in_column_loops = traced(work.run, gpu, work.mode), [], [], [], 0.0
    for traversal in trace.traversals:
        for launched in traversal.launches:
            for loop, instructions in _by_loop(traversal, launched, gpu):
                header = "  " * len(loop.source) + loop.source[-1].text if loop.source else "outside loops"
                size = sum(len(block.instructions) for block in loop.blocks)
                loops.append(LoopCount(launched.kernel.name, header, size, instructions / work.pairs))
                if any(each.counter in ("t", "block") for each in loop.source):
                    in_column_loops += instructions / work.pairs
        if traversal.call.columns == 1:
            continue
        usage = listings(traversal.generated.lowered.source.text, gpu)["fold"].usage
        groups = sum(launched.groups for launched in traversal.launches if launched.kernel.name == "fold")
        registers.append(usage.registers)
        waves.append(groups / gpu.limits.compute_units / _resident_groups(usage, traversal.generated.plan))
    loops += [LoopCount(copy.kernel.name, "all", 0, _in_copy(copy, gpu) / work.pairs) for copy in trace.copies]
    launches = len(trace.copies) + sum(len(traversal.launches) for traversal in trace.traversals)
    return Count(sum(loop.per_pair for loop in loops), in_column_loops, registers, waves, launches, trace.waits, loops)


def _by_loop(traversal: Traversal, launched: Launched, gpu: Gpu) -> Iterator[tuple[flow.Loop, float]]:
    """The instructions of each loop, times the lanes that run them. An idle lane costs what a busy one does."""
    text, kernel = traversal.generated.lowered.source.text, launched.kernel
    warp = 64 if gpu.name.startswith("gfx9") else 32
    parameters = traversal.generated.lowered.signatures[kernel.name].parameters
    named = zip((parameter.name for parameter in parameters), launched.arguments, strict=True)
    values = {name: value for name, value in named if isinstance(value, int)} | {"ITEM_ID": 0}
    more_values, iterations = _fold_sizes(traversal) if kernel.name == "fold" else _merge_sizes(traversal, values)
    branch = RareBranch(traversal.call, traversal.values, traversal.launch_plan.grid.span)
    launch = weights.Launch(
        values | more_values,
        iterations,
        warp,
        kernel.group_size,
        lambda rows, columns: branch.chance(rows * warp, columns),
        *_special_cases(traversal),
    )
    lanes = launched.groups * math.ceil(kernel.group_size / warp) * warp
    root, nests = _structure(text, kernel.name, gpu)
    for loop, instructions in weights.executed(root, 1, launch, nests):
        yield loop, instructions * lanes


def _in_copy(copy: Copy, gpu: Gpu) -> float:
    """All the instructions of a launch that permutes an array, times the lanes that run them."""
    values = {"ITEM_ID": 0, "width": copy.sizes["width"], "rows": min(copy.sizes["chunk"], copy.sizes["points"])}
    launch = weights.Launch(values, {}, 32, copy.kernel.group_size, lambda rows, columns: 0)
    root, nests = _structure(copy.text, copy.kernel.name, gpu)
    return sum(count for _, count in weights.executed(root, 1, launch, nests)) * copy.groups * copy.kernel.group_size


def _special_cases(traversal: Traversal) -> tuple[dict[str, float], dict[int, int]]:
    """A Launch's `shares` and `tile_lengths`, from the call's own addresses and its pattern's own ranges."""
    plan, tables = traversal.generated.plan, traversal.launch_plan.domain.tables
    shares: dict[str, float] = {
        f"(i64){input_name(leaf)} % 16 == 0": traversal.values[leaf.attr.slot].data_ptr() % 16 == 0
        for leaf in plan.placements
        if leaf.attr.is_table
    }
    if plan.walk != "block_sparse":
        return shares, {}
    ranges = [tables["ranges"][slice(*each)].tolist() for each in tables["lists"].reshape(-1, 2).tolist()]
    lengths = [(end - start, position == FULL_RANGE) for own in ranges for start, end, position, _ in own]
    shares[f"range[2] == {FULL_RANGE}"] = sum(n for n, is_full in lengths if is_full) / sum(n for n, _ in lengths)
    tiles = Counter(min(plan.tile, n - start) for n, _ in lengths for start in range(0, n, plan.tile))
    return shares, tiles if traversal.launch_plan.grid.splits == 1 else {}


@cache
def _structure(text: str, kernel: str, gpu: Gpu) -> tuple[flow.Loop, dict[int, source.Nest]]:
    nests = source.nests(text)
    return flow.outermost_loop(listings(text, gpu)[kernel], nests), nests


def _fold_sizes(traversal: Traversal) -> tuple[dict[str, float], dict[str, float]]:
    """Names' values and loops' iterations, for the average group."""
    plan, grid, domain = traversal.generated.plan, traversal.launch_plan.grid, traversal.launch_plan.domain
    ranges = (
        float((domain.tables["lists"][..., 1] - domain.tables["lists"][..., 0]).double().mean())
        if plan.walk == "block_sparse"
        else 1
    )
    columns = domain.extent.mean / grid.splits / ranges
    tiles = max(1, columns / plan.tile)
    if lengths := _special_cases(traversal)[1]:
        tiles = columns / statistics.fmean(lengths, list(lengths.values()))
    iterations = {
        "for (i64 row_tile": math.ceil(domain.extent.rows / plan.rows_per_group) / grid.strips,
        "for (i64 number": ranges,
        "for (i64 tile_start": tiles,
    }
    # A loop from another's counter is as long wherever it starts. One up to the column `t` takes half a tile.
    starts = dict.fromkeys(("block", "span_start"), 0)
    return {"tile_length": round(columns / tiles), "t": (columns / tiles - 1) / 2, **starts}, iterations


def _merge_sizes(traversal: Traversal, values: dict[str, int]) -> tuple[dict[str, float], dict[str, float]]:
    """A selection's merge takes at most a step for each slot, and is charged for all of them."""
    slots = max((field.slots for fold in traversal.call.program.folds for field in fold.state), default=1)
    parts = values.get("parts", 1) / values.get("runs", 1)
    if traversal.generated.plan.walk == "edges" and "rows" in values:
        parts /= values["rows"]
    return {}, {"for (i64 item": 1, "for (i64 part": parts, "while": slots}


def _resident_groups(usage: Usage, plan: Plan) -> int:
    """Registers are given out eight at a time, from four equal files."""
    warps = math.ceil(plan.group_size * plan.groups_per_block / 32)
    by_registers = _REGISTERS // 4 // (math.ceil(usage.registers / 8) * 8 * 32) * 4 // warps
    return min(_MOST_GROUPS, _MOST_WARPS // warps, by_registers, _SHARED_BYTES // (usage.local + _RESERVED_BYTES))
