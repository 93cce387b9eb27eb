"""Puts a Program's source together: one `fold`, a `merge` for each kind of state, and `clear` if it is needed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from portalazy._compiler import signature
from portalazy._compiler.codegen import mathlib
from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.fold import FoldKernel
from portalazy._compiler.codegen.gather import FAILED
from portalazy._compiler.codegen.passes import unrolling
from portalazy._compiler.codegen.sinks.context import MergeContext
from portalazy._compiler.codegen.sinks.emitter_table import emitter_of
from portalazy._compiler.codegen.sinks.sum import combine_vectors, merges_in_vectors
from portalazy._compiler.codegen.sinks.writer import OutputGroup
from portalazy._compiler.codegen.table_cache import TableCache
from portalazy._compiler.codegen.tree.printer import printed
from portalazy._compiler.codegen.tree.statements import flatten, if_
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import ROW, UNIFORM
from portalazy._compiler.ir.histogram import Histogram
from portalazy._compiler.ir.op_facts import Trait
from portalazy._compiler.ir.op_table import has_trait
from portalazy._compiler.ir.program import Fold, Program
from portalazy._compiler.planning.dialect import Dialect
from portalazy._compiler.planning.gpu_tiles import TiledPlan
from portalazy._compiler.planning.plan import Plan
from portalazy._compiler.planning.target import Entry, Source
from portalazy._compiler.planning.tensor_layers import TensorLayersPlan
from portalazy._compiler.signature import Signature
from portalazy.templates import render


@dataclass(frozen=True)
class Lowered:
    """The source of a Program's kernels, and what the runtime needs to launch them."""

    source: Source
    signatures: Mapping[str, Signature]  # By the kernel's name.
    output_groups: tuple[tuple[OutputGroup, str], ...]  # Each with the name of its merge. A list of pairs has none.
    exclusive: tuple[bool, ...]  # For each scatter, whether no two work-items add to one entry.
    checks: tuple[DType, ...]  # The type of each index that is checked.
    table_caches: tuple[TableCache, ...]
    items_per_group: int  # Of a merge, or of `clear`.
    workspace_bytes: int  # Per group, ahead of the table caches.
    resumable: Callable[[], "Lowered"]  # Lowers the Program again, to a `fold` that can stop and resume.
    saved_state_bytes: int  # Per group, in such a `fold`.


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
    is_resumable: bool = False,
) -> Lowered:
    """Generate the source of a Program's kernels from its Plan.

    `batch_axes` says which batch axes each array has, by its slot, and which the domain has, under `DOMAIN`.
    """
    fold_kernel = FoldKernel(program, plan, batch_axes, is_resumable)
    code, tables = fold_kernel.code, fold_kernel.tables
    entry, header = _header("fold", fold_kernel.signature, plan, dialect)
    kernels = [_Kernel(entry, fold_kernel.signature, fold_kernel.text(header))]

    # Neighbouring work-items of a GPU take neighbouring entries; a CPU's takes a run of them.
    run_length = 1 if is_gpu else 256
    merges: dict[object, str] = {}
    for fold in () if program.lists_pairs else program.folds:
        if _merge_kind(fold, code) not in merges:
            name = merges[_merge_kind(fold, code)] = f"merge{len(merges)}"
            kernels.append(_merge_kernel(name, fold, code, run_length, dialect))
    if program.scatters or tables.checks or plan.walk == "tree":
        kernels.append(_clear_kernel(plan, run_length, dialect))

    entries = tuple(kernel.entry for kernel in kernels)
    sections = (
        *_definitions(program, fold_kernel, dialect, is_gpu, is_resumable),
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
        tuple((group, merges.get(_merge_kind(group.fold, code), "")) for group in fold_kernel.output_groups),
        fold_kernel.exclusive,
        tuple(tables.checks),
        tuple(tables.caches),
        plan.group_size * plan.groups_per_block * run_length,
        fold_kernel.workspace_bytes,
        partial(lower, program, plan, batch_axes, dialect, is_gpu, is_resumable=True),
        fold_kernel.saved_bytes,
    )


def _definitions(
    program: Program, fold_kernel: FoldKernel, dialect: Dialect, is_gpu: bool, is_resumable: bool
) -> Iterator[str]:
    """The macros and the functions that the kernels use."""
    plan, inputs, tables = fold_kernel.code.plan, fold_kernel.inputs, fold_kernel.tables
    if plan.flushes_subnormals:
        yield "#define FLUSHES_SUBNORMALS"
    yield render(dialect.template, "prelude", lanes=plan.lanes, float64=program.uses_float64 or bool(tables.caches))
    if plan.groups_per_block > 1:
        yield render("kernels/fold", "packed", plan=plan)
    software = dialect.uses_software_math(plan.lanes, is_gpu)
    yield mathlib.definitions(fold_kernel.code.functions, dialect, software, fold_kernel.finished.not_inlined)
    if inputs.halves:
        yield render("math/halves", halves=inputs.halves, dialect=dialect)
    stored = sorted({field.dtype for fold in program.folds if fold.keeps == ROW for field in fold.state})
    totals = sorted({fold.dtype for fold in program.folds if fold.keeps == UNIFORM})
    loaders = sorted(inputs.row_loaders)
    yield render("helpers/row_io", lanes=plan.lanes, loaders=loaders, stored_types=stored, totals=totals)
    if fold_kernel.code.needs_shuffles:
        yield render("helpers/shuffles", lanes=plan.lanes)
    for dtype, transpose in sorted(fold_kernel.code.square_transposes.items()):
        yield render("helpers/row_squares", dtype=dtype, lanes=plan.lanes, transpose=transpose)
    if plan.walk == "tree" or program.lists_pairs:
        yield render("helpers/lowest_bit", dialect=dialect)
    if program.lists_pairs and not dialect.has_math_builtins:
        yield render("helpers/pair_list")
    if plan.walk == "tree":
        yield render("helpers/tree_walk", lanes=plan.lanes, dialect=dialect, is_resumable=is_resumable)
    for fold in program.folds:
        if isinstance(fold.monoid, Histogram):
            names = {"method": fold.monoid.method, "dtype": fold.values[1].dtype, "lanes": plan.lanes}
            yield render("helpers/histogram", plan=plan, dialect=dialect, **names)
    if tables.needs_search:
        yield render("helpers/binary_search", lanes=plan.lanes)
    yield render("helpers/index_errors", reporters=sorted(tables.reporters), failed=FAILED)
    scattered = sorted({scatter.values[0].dtype for scatter in program.scatters})
    yield from (render(dialect.template, "atomics", dtype=dtype) for dtype in scattered)
    yield from (render("helpers/scatter_add", dtype=dtype, plan=plan) for dtype in scattered)
    yield fold_kernel.expressions.matmul.definitions()


def _merge_kind(fold: Fold, code: KernelBuilder) -> object:
    """A key that is equal for folds that can share a merge kernel."""
    in_vectors = merges_in_vectors(fold, code.plan)
    return fold.monoid, fold.state, fold.finishes, MergeContext(fold, code).is_segmented, in_vectors


def _merge_kernel(name: str, fold: Fold, code: KernelBuilder, run_length: int, dialect: Dialect) -> _Kernel:
    context, emitter = MergeContext(fold, code), emitter_of(fold.monoid)
    parameters = signature.of_merge(fold, context.is_segmented)
    combine, finish = flatten(emitter.combine(context)), flatten(emitter.finish(context) if fold.finishes else None)
    body = unrolling.choose_pragmas(flatten(combine, if_("runs == 1", finish) if finish else None), code.plan)
    entry, header = _header(name, parameters, code.plan, dialect)
    names = {"group_size": code.plan.group_size, "run_length": run_length, "is_segmented": context.is_segmented}
    in_vectors = run_length > 1 and merges_in_vectors(fold, code.plan)
    vector_body = printed(flatten(combine_vectors(code, fold.dtype)), 3) if in_vectors else ""
    texts = {"signature": header, "body": printed(body, 2), "vector_body": vector_body}
    return _Kernel(entry, parameters, render("kernels/merge", lanes=code.plan.lanes, **texts, **names))


def _clear_kernel(plan: Plan, run_length: int, dialect: Dialect) -> _Kernel:
    parameters = signature.of_clear()
    entry, header = _header("clear", parameters, plan, dialect)
    return _Kernel(entry, parameters, render("kernels/clear", signature=header, plan=plan, run_length=run_length))


def _header(name: str, parameters: Signature, plan: Plan, dialect: Dialect) -> tuple[Entry, str]:
    """A kernel's entry for the backend, and the text of its declaration."""
    entry = Entry(name, parameters.letters, plan.group_size * plan.groups_per_block)
    declarations = [parameter.declaration for parameter in parameters.parameters]
    is_crowded = name != "fold" or plan.outer_tile > 0 or isinstance(plan, TiledPlan | TensorLayersPlan)
    return entry, render(dialect.template, "kernel", entry=entry, parameters=declarations, is_crowded=is_crowded)
