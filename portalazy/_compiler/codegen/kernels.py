"""Puts a Program's kernels together: one `fold`, a `merge` for each kind of state, and `clear` if it is needed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from portalazy._compiler import signature
from portalazy._compiler.codegen import column_blocks, mathlib, predicates, resumable, retries
from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.expressions import Expressions
from portalazy._compiler.codegen.gather import FAILED
from portalazy._compiler.codegen.inputs import Inputs, batch_entry
from portalazy._compiler.codegen.matmul import interface
from portalazy._compiler.codegen.passes import outlining, register_promotion
from portalazy._compiler.codegen.sinks import weight_gradient
from portalazy._compiler.codegen.sinks.column_sum import ColumnSumWriter
from portalazy._compiler.codegen.sinks.context import FoldContext, MergeContext
from portalazy._compiler.codegen.sinks.emitter_table import emitter_of
from portalazy._compiler.codegen.sinks.scatter_add import ScatterWriter
from portalazy._compiler.codegen.sinks.writer import Output, OutputGroup, Writer, output_groups
from portalazy._compiler.codegen.table_cache import TableCache
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM
from portalazy._compiler.ir.op_facts import Trait
from portalazy._compiler.ir.op_table import has_trait
from portalazy._compiler.ir.program import Fold, Program
from portalazy._compiler.planning.dialect import Dialect
from portalazy._compiler.planning.gpu_tiles import TiledPlan
from portalazy._compiler.planning.planner import Plan
from portalazy._compiler.planning.target import Entry, Source
from portalazy._compiler.signature import Signature, input_name
from portalazy.templates import render

DOMAIN = -1  # In place of a slot.


@dataclass(frozen=True)
class Lowered:
    """The source of a Program's kernels, and what the runtime needs to launch them."""

    source: Source
    signatures: Mapping[str, Signature]  # By the kernel's name.
    output_groups: tuple[tuple[OutputGroup, str], ...]  # Each with the name of its merge.
    exclusive: tuple[bool, ...]  # For each scatter.
    checks: tuple[DType, ...]
    table_caches: tuple[TableCache, ...]
    items_per_group: int  # Of a merge, or of `clear`.
    workspace_bytes: int  # Per group, ahead of the shelves.
    with_pauses: Callable[[], "Lowered"]
    parking_bytes: int  # Per group, if it pauses.


class _Kernel(NamedTuple):
    entry: Entry
    signature: Signature
    text: str


def lower(
    program: Program,
    plan: Plan,
    batch_axes: Mapping[int, tuple[bool, ...]],
    dialect: Dialect,
    is_gpu: bool,
    can_pause: bool = False,
    allocation: register_promotion.Allocation | None = None,
) -> Lowered:
    """`batch_axes` has those of each array's slot, and those of the domain under `DOMAIN`."""
    code = interface.code_for(plan, allocation)
    inputs = Inputs(program, code, batch_axes)
    expressions = Expressions(program, code, inputs)
    tables, bundled = expressions.tables, output_groups(program)
    exclusive = tuple(scatter.is_exclusive(batch_axes[scatter.table.attr.slot]) for scatter in program.scatters)
    fold_kernel, parking_bytes = _fold_kernel(
        program, bundled, exclusive, code, inputs, expressions, batch_axes[DOMAIN], dialect, can_pause
    )
    text = fold_kernel.text
    if plan.registers and allocation is None:
        allocation = register_promotion.allocate(
            text, {array.name: size for array, *_, size in code.private_arrays}, plan
        )
        if any(allocation):
            return lower(program, plan, batch_axes, dialect, is_gpu, can_pause, allocation)
    kernels = [fold_kernel]

    # Neighbouring work-items of a GPU take neighbouring entries; a CPU's takes a run of them.
    run_length = 1 if is_gpu else 256
    merges: dict[object, str] = {}
    for fold in program.folds:
        if _merge_kind(fold, code) not in merges:
            name = merges[_merge_kind(fold, code)] = f"merge{len(merges)}"
            kernels.append(_merge_kernel(name, fold, code, run_length, dialect))
    if program.scatters or tables.checks:
        kernels.append(_clear_kernel(plan, run_length, dialect))

    entries = tuple(kernel.entry for kernel in kernels)
    stored = sorted({field.dtype for fold in program.folds if fold.keeps == ROW for field in fold.state})
    totals = sorted({fold.dtype for fold in program.folds if fold.keeps == UNIFORM})
    scattered = sorted({scatter.values[0].dtype for scatter in program.scatters})
    software = dialect.uses_software_math(plan.lanes, is_gpu)
    sections = (
        "#define FLUSHES_SUBNORMALS" if plan.flushes_subnormals else "",
        render(
            dialect.template,
            "prelude",
            lanes=plan.lanes,
            float64=program.uses_float64 or bool(tables.table_caches),
        ),
        render("kernels/fold", "packed", plan=plan) if plan.groups_per_block > 1 else "",
        outlining.with_calls(mathlib.definitions(sorted(code.functions), dialect, software), text),
        render("math/halves", halves=inputs.halves, dialect=dialect) if inputs.halves else "",
        render(
            "helpers/row_io", lanes=plan.lanes, loaders=sorted(inputs.row_loaders), stored_types=stored, totals=totals
        ),
        render("sinks/weight_gradient", "shuffles", lanes=plan.lanes) if tables.shuffles else "",
        render("helpers/binary_search", lanes=plan.lanes) if tables.searches else "",
        render("helpers/index_errors", reporters=sorted(tables.reporters), failed=FAILED),
        *(render(dialect.template, "atomics", dtype=dtype) for dtype in scattered),
        *(render("sinks/scatter_add", "helpers", dtype=dtype, plan=plan) for dtype in scattered),
        expressions.panels.definitions,
        *(kernel.text for kernel in kernels),
        render(dialect.template, "epilogue", entries=entries),
    )
    # A selection may meet its columns worst first, and a remainder takes a step for every few bits of a huge quotient.
    is_erratic = any(fold.monoid.names_columns for fold in program.folds) or any(
        has_trait(node, Trait.ERRATIC) for node in program.nodes
    )
    return Lowered(
        Source("\n\n".join(filter(None, (section.strip() for section in sections))) + "\n", entries, is_erratic),
        {kernel.entry.name: kernel.signature for kernel in kernels},
        tuple((bundle, merges[_merge_kind(bundle.fold, code)]) for bundle in bundled),
        exclusive,
        tuple(tables.checks),
        tuple(tables.table_caches),
        plan.group_size * plan.groups_per_block * run_length,
        code.workspace_bytes * plan.group_size,
        partial(lower, program, plan, batch_axes, dialect, is_gpu, can_pause=True, allocation=allocation),
        parking_bytes,
    )


def _fold_kernel(
    program: Program,
    bundled: list[OutputGroup],
    exclusive: tuple[bool, ...],
    code: KernelBuilder,
    inputs: Inputs,
    expressions: Expressions,
    domain_axes: tuple[bool, ...],
    dialect: Dialect,
    can_pause: bool,
) -> tuple[_Kernel, int]:
    plan, tables, batch_rank = code.plan, expressions.tables, len(domain_axes)
    offsets = [(input_name(leaf), inputs.batch_offset(leaf)) for leaf in inputs.leaves]
    if entry_of_domain := batch_entry(domain_axes):
        offsets.append(
            ("lists", f"{entry_of_domain} * ((rows + {plan.rows_per_group - 1}) / {plan.rows_per_group} * 2)")
        )
    predicates.narrow(program, code, expressions)
    writers: list[Writer] = []
    sites = [FoldContext(fold, code, expressions) for fold in program.folds]
    for number, bundle in enumerate(bundled):
        for position, member in enumerate(bundle.members):
            output = Output(f"out{number}", sum(bundle.widths[:position]), bundle.channels, bundle.fold.keeps_batch)
            make = ColumnSumWriter if bundle.fold.keeps == COLUMN else weight_gradient.writer_for
            writers.append(make(sites[member], output))
    for number, scatter in enumerate(program.scatters):
        for name in (f"table{number}_sum", f"table{number}_carry")[: 2 - exclusive[number]]:
            offsets.append((name, inputs.batch_offset(scatter.table)))
        writers += [
            ScatterWriter(*addition, f"table{number}", exclusive[number], code, expressions)
            for addition in scatter.additions
        ]

    declarations = [writer.declarations() for writer in writers]
    openings = [writer.opening() for writer in writers]
    identities = [code.unrolled(writer.identity()) for writer in writers]
    in_blocks = [
        column_blocks.loop(context, emitter_of(context.fold.monoid).lift_block)
        for context in sites
        if plan.column_block
    ]
    for writer in writers:
        writer.lift()
    closings = [code.unrolled(writer.close_tile()) for writer in writers]
    beginnings = expressions.panels.before
    if expressions.retried:
        sums = [(partial(context.at, "sum_tile"), context.fold.dtype, context.fold.channels) for context in sites]
        before, after = retries.around_the_loop(code, sums)
        beginnings, closings = [*beginnings, before], [after, *closings]
    stores = [*expressions.panels.ending, *(writer.store() for writer in writers)]
    identities += expressions.panels.identities

    if plan.group_size > 1:
        for dtype in sorted({fold.dtype for fold in program.folds if fold.keeps == UNIFORM}):
            code.local_arrays[f"shared_{dtype.label}"] = (dtype.c_name(), plan.group_size)
    parking = resumable.parking(code, identities) if can_pause else None

    def written() -> _Kernel:
        has_workspace = bool(code.workspace_bytes or tables.table_caches)
        parameters = signature.of_fold(
            plan,
            batch_rank=batch_rank,
            inputs=inputs.leaves,
            batched_tables=inputs.batched_tables,
            outputs=[group.fold for group in bundled],
            scatters=[(each.table.dtype, not alone) for each, alone in zip(program.scatters, exclusive, strict=True)],
            has_reports=bool(tables.checks),
            cache_lengths=[cache.length for cache in tables.table_caches],
            has_workspace=has_workspace,
            is_resumable=can_pause,
        )
        entry, header = _header("fold", parameters, plan, dialect)
        text = render(
            "kernels/fold",
            signature=header,
            plan=plan,
            batch_rank=batch_rank,
            batch_offsets=[(name, offset) for name, offset in offsets if offset],
            parameter_copies=inputs.local_copies(UNIFORM),
            tile_copies=inputs.local_copies(COLUMN),
            local_arrays=code.local_arrays,
            has_workspace=has_workspace,
            array_bytes=code.workspace_bytes * plan.group_size,
            shelves=tables.table_caches,
            uniform=[*code.declarations, *code.scopes[UNIFORM].lines, *declarations],
            openings=openings,
            row=code.scopes[ROW].lines,
            identities=identities,
            parking=parking,
            blocks=in_blocks,
            pair=code.scopes[COLUMN].lines,
            panels=beginnings,
            closings=[*expressions.panels.after, *closings],
            stores=stores,
        )
        return _Kernel(entry, parameters, text)

    kernel = written()
    if outlining.is_long(kernel.text):
        passed = [each for each in kernel.signature.parameters if each.role not in ("workspace", "resumption")]
        outline = outlining.Outline(kernel.text, passed, code)
        kernel = written()
        kernel = kernel._replace(text=outline.cut(kernel.text))
    return kernel._replace(text=outlining.without_constants(kernel.text)), parking.size if parking else 0


def _merge_kind(fold: Fold, code: KernelBuilder) -> object:
    return fold.monoid, fold.state, fold.finishes, MergeContext(fold, code).is_segmented


def _merge_kernel(name: str, fold: Fold, code: KernelBuilder, run_length: int, dialect: Dialect) -> _Kernel:
    context = MergeContext(fold, code)
    parameters = signature.of_merge(fold, context.is_segmented)
    emitter = emitter_of(fold.monoid)
    steps = {"combine": emitter.combine(context), "finish": emitter.finish(context) if fold.finishes else ""}
    entry, header = _header(name, parameters, code.plan, dialect)
    names = {"group_size": code.plan.group_size, "run_length": run_length, "is_in_pieces": context.is_segmented}
    return _Kernel(entry, parameters, render("kernels/merge", signature=header, **steps, **names))


def _clear_kernel(plan: Plan, run_length: int, dialect: Dialect) -> _Kernel:
    parameters = signature.of_clear()
    entry, header = _header("clear", parameters, plan, dialect)
    text = render("sinks/scatter_add", "clear", signature=header, plan=plan, run_length=run_length)
    return _Kernel(entry, parameters, text)


def _header(name: str, parameters: Signature, plan: Plan, dialect: Dialect) -> tuple[Entry, str]:
    """A kernel's entry for the backend, and the text of its declaration."""
    entry = Entry(name, parameters.letters, plan.group_size * plan.groups_per_block)
    declarations = [parameter.declaration for parameter in parameters.parameters]
    is_crowded = name != "fold" or plan.outer_tile > 0 or isinstance(plan, TiledPlan)
    return entry, render(dialect.template, "kernel", entry=entry, parameters=declarations, is_crowded=is_crowded)
