"""Puts a Program's kernels together: one `fold`, and a `merge` for each kind of state."""

from collections.abc import Mapping
from dataclasses import dataclass

from portalazy._compiler.dtypes import DType
from portalazy._compiler.graph import COLUMN, ROW, UNIFORM, Node
from portalazy._compiler.lowering import mathlib
from portalazy._compiler.lowering.arguments import Inputs, Parameter, size_parameter
from portalazy._compiler.lowering.code import Code
from portalazy._compiler.lowering.expressions import Expressions
from portalazy._compiler.lowering.sites import FoldSite, MergeSite
from portalazy._compiler.monoids.base import Field
from portalazy._compiler.planner import Plan
from portalazy._compiler.program import Fold, Program
from portalazy._compiler.target import Entry, Source
from portalazy.templates import render

_GRID = ("first_group", "rows", "columns", "strips", "splits", "span")


@dataclass(frozen=True)
class Lowered:
    """The source, and how to call it.

    `fold` takes the sizes in `_GRID`, the size of each batch axis, `leaves`, every fold's state and, if
    `workspace_bytes` is not 0, the workspace. A merge takes its item count, rows, channels and parts, then one fold's
    state and results.
    """

    source: Source
    leaves: tuple[Node, ...]
    merges: tuple[str, ...]  # For each fold.
    merge_items: int  # Per group.
    workspace_bytes: int  # Per group.


def lower(
    program: Program, plan: Plan, batch_axes: Mapping[int, tuple[bool, ...]], dialect: str, is_gpu: bool
) -> Lowered:
    code = Code(plan)
    inputs = Inputs(program, code, batch_axes)
    fold_entry, fold_text = _fold_kernel(program, code, inputs, max(map(len, batch_axes.values()), default=0), dialect)

    # Neighbouring work-items of a GPU take neighbouring entries; a CPU's takes a run of them.
    run_length = 1 if is_gpu else 256
    merges: dict[object, tuple[Entry, str]] = {}
    for fold in program.folds:
        if (fold.monoid, fold.state) not in merges:
            merges[fold.monoid, fold.state] = _merge_kernel(f"merge{len(merges)}", fold, code, run_length, dialect)

    entries = (fold_entry, *(entry for entry, _ in merges.values()))
    stored = sorted({field.dtype for fold in program.folds for field in fold.state})
    totals = sorted({fold.dtype for fold in program.folds if not fold.keeps_rows})
    # A driver's vector functions are slower than ours, and PoCL's sine is wrong beside a huge lane.
    software = dialect == "cpu" or (dialect == "opencl" and (plan.lanes > 1 or not is_gpu))
    sections = (
        render(dialect, "prelude", lanes=plan.lanes, float64=program.uses_float64),
        mathlib.definitions(sorted(code.functions), dialect, software),
        render("rows", lanes=plan.lanes, loaders=sorted(inputs.row_loaders), stored_types=stored, totals=totals),
        fold_text,
        *(text for _, text in merges.values()),
        render(dialect, "epilogue", entries=entries),
    )
    return Lowered(
        Source("\n\n".join(filter(None, (section.strip() for section in sections))) + "\n", entries),
        tuple(inputs.leaves),
        tuple(merges[fold.monoid, fold.state][0].name for fold in program.folds),
        plan.group_size * run_length,
        code.workspace_bytes * plan.group_size,
    )


def _fold_kernel(program: Program, code: Code, inputs: Inputs, batch_rank: int, dialect: str) -> tuple[Entry, str]:
    expressions = Expressions(program, code, inputs)
    sites = [FoldSite(fold, code, expressions) for fold in program.folds]
    identities = [site.fold.monoid.identity(site) for site in sites]
    for site in sites:
        site.fold.monoid.lift(site)
    closings = [site.fold.monoid.close_tile(site) for site in sites]

    parameters = [size_parameter(name) for name in (*_GRID, *(f"batch_size{axis}" for axis in range(batch_rank)))]
    parameters += inputs.parameters()
    openings, stores = [], []
    for number, site in enumerate(sites):
        for field in site.fold.state:
            pointer = f"out{number}_{field.name}"
            parameters.append(_pointer(field.dtype, pointer))
            stores.append(_store(site, field, pointer))
            if not site.fold.keeps_rows:
                openings.append(_clear_total(site, pointer))
    if code.workspace_bytes:
        parameters.append(Parameter("GLOBAL uchar* workspace", "P"))

    entry, signature = _signature("fold", parameters, code.plan, dialect)
    text = render(
        "fold",
        signature=signature,
        plan=code.plan,
        batch_rank=batch_rank,
        batch_offsets=inputs.batch_offsets(),
        staged=inputs.staged_tiles(),
        shared_sums=sorted({fold.dtype for fold in program.folds if not fold.keeps_rows and code.plan.group_size > 1}),
        workspace_bytes=code.workspace_bytes * code.plan.group_size,
        declarations=code.declarations,
        uniform=code.scopes[UNIFORM].lines,
        openings=openings,
        row=code.scopes[ROW].lines,
        identities=[code.unrolled(text) for text in identities],
        pair=code.scopes[COLUMN].lines,
        closings=[code.unrolled(text) for text in closings if text],
        stores=stores,
    )
    return entry, text


def _total(site: FoldSite, pointer: str, channel: str) -> str:
    """The group's own partial sum over rows, which only its first work-item touches."""
    return f"{pointer}[(part * strips + strip) * {site.fold.channels} + {channel}]"


def _clear_total(site: FoldSite, pointer: str) -> str:
    clear = site.code.repeat(site.fold.channels, lambda k: f"{_total(site, pointer, k)} = 0;", unroll=False)
    return site.code.block("if (ITEM_ID == 0)", clear)


def _store(site: FoldSite, field: Field, pointer: str) -> str:
    code, fold, length = site.code, site.fold, field.slots * site.fold.channels

    def store_rows(k: str) -> str:
        start = f"{pointer} + part * rows * {length} + {k}"
        return code.unrolled(
            f"store_{field.dtype.label}({start}, {length}, row_@, rows, {fold.monoid.stored(site, field, k)});"
        )

    def store_total(k: str) -> str:
        terms = code.copies(f"sum_rows_{field.dtype.label}(row_@, rows, {fold.monoid.stored(site, field, k)})")
        target = _total(site, pointer, k)
        return render(
            "fold", "total", dtype=field.dtype, terms=terms, target=target, group_size=code.plan.group_size
        ).strip()

    return code.repeat(length, store_rows if fold.keeps_rows else store_total)


def _merge_kernel(name: str, fold: Fold, code: Code, run_length: int, dialect: str) -> tuple[Entry, str]:
    parameters = [size_parameter(size) for size in ("items", "rows", "channels", "parts")]
    parameters += [_pointer(field.dtype, f"{field.name}_parts", "const ") for field in fold.state]
    parameters += [_pointer(field.dtype, f"{field.name}_result") for field in fold.results]
    site = MergeSite(fold, code)
    body = [text for text in (fold.monoid.combine(site), fold.monoid.finish(site)) if text]
    entry, signature = _signature(name, parameters, code.plan, dialect)
    return entry, render("merge", signature=signature, group_size=entry.group_size, run_length=run_length, body=body)


def _pointer(dtype: DType, name: str, qualifier: str = "") -> Parameter:
    return Parameter(f"GLOBAL {qualifier}{dtype.c_name()}* RESTRICT {name}", "P")


def _signature(name: str, parameters: list[Parameter], plan: Plan, dialect: str) -> tuple[Entry, str]:
    entry = Entry(name, "".join(parameter.letter for parameter in parameters), plan.group_size)
    return entry, render(dialect, "kernel", entry=entry, parameters=[parameter.declaration for parameter in parameters])
