"""Builds the `fold` kernel: asks each sink for its code, nests the loops around that, and runs the passes."""

from collections.abc import Callable, Mapping

from portalazy._compiler import signature
from portalazy._compiler.analysis.column_sums import wide_column_sums
from portalazy._compiler.codegen import predicates, retries
from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.domains import walk_for
from portalazy._compiler.codegen.expressions import Expressions
from portalazy._compiler.codegen.inputs import Inputs, batch_entry
from portalazy._compiler.codegen.loop_nest import LoopNest, Sections
from portalazy._compiler.codegen.memory import Memory
from portalazy._compiler.codegen.passes import register_promotion
from portalazy._compiler.codegen.passes.order import run_passes
from portalazy._compiler.codegen.resumable import ResumableNest
from portalazy._compiler.codegen.sinks import weight_gradient
from portalazy._compiler.codegen.sinks.column_sum import ColumnSumWriter
from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.codegen.sinks.histogram import histogram_writer
from portalazy._compiler.codegen.sinks.pair_list import PairListWriter
from portalazy._compiler.codegen.sinks.pair_store import PairStoreWriter
from portalazy._compiler.codegen.sinks.scatter_add import ScatterWriter
from portalazy._compiler.codegen.sinks.wide_column_sum import WideColumnSumWriter
from portalazy._compiler.codegen.sinks.writer import Output, Writer, output_groups
from portalazy._compiler.codegen.tree.arrays import LocalArray
from portalazy._compiler.codegen.tree.printer import printed, printed_function
from portalazy._compiler.codegen.tree.statements import Code, arrays_in, flatten
from portalazy._compiler.codegen.tree_walk import TreeWalk
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, UNIFORM
from portalazy._compiler.ir.histogram import Histogram
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning.plan import Plan
from portalazy._compiler.planning.tree_walk import TreePlan
from portalazy._compiler.signature import Signature, input_name
from portalazy.templates import render

DOMAIN = -1  # In `batch_axes`, in place of a slot.


class FoldKernel:
    """The finished tree of `fold`, and what was learnt while building it.

    `batch_axes` says which batch axes each array has, by its slot, and which the domain has, under `DOMAIN`.
    """

    def __init__(
        self, program: Program, plan: Plan, batch_axes: Mapping[int, tuple[bool, ...]], is_resumable: bool
    ) -> None:
        self._program, self._plan, self._domain_axes = program, plan, batch_axes[DOMAIN]
        self.code = code = KernelBuilder(plan)
        self.inputs = Inputs(plan.bounds.beside(program) if isinstance(plan, TreePlan) else program, code, batch_axes)
        self.expressions = Expressions(program, code, self.inputs)
        self.tables = self.expressions.tables
        self.output_groups = output_groups(program)
        self.exclusive = tuple(each.is_exclusive(batch_axes[each.table.attr.slot]) for each in program.scatters)
        is_tree = isinstance(plan, TreePlan)
        self._domain = TreeWalk(program, code, self.expressions, is_resumable) if is_tree else walk_for(code)

        sections = self._sections()
        body = LoopNest(sections, self._domain, plan).body()
        # From the plain nest, so that the resumable kernel keeps the same arrays in the same places.
        allocation = register_promotion.allocate(body, plan)
        self.saved_bytes = 0  # For each group.
        if is_resumable:
            nest = ResumableNest(sections, self._domain, code, register_promotion.placed_arrays(body, allocation, plan))
            body, self.saved_bytes = nest.body(), nest.saved_bytes
        self.finished = run_passes(body, plan, allocation, code.shared_arrays, self._passable())
        self.workspace_bytes = Memory(plan, arrays_in(self.finished.body)).workspace_bytes * plan.group_size
        self._has_workspace = bool(self.workspace_bytes or self.tables.caches)
        self.signature = self._signature(self._has_workspace, is_resumable)

    def text(self, header: str) -> str:
        """The outlined functions, and then the kernel under its `header`."""
        kernel = render(
            "kernels/fold",
            signature=header,
            plan=self._plan,
            batch_rank=len(self._domain_axes),
            batch_offsets=self._batch_offsets(),
            local_arrays=self.code.local_arrays,
            has_workspace=self._has_workspace,
            array_bytes=self.workspace_bytes,
            table_caches=self.tables.caches,
            body=printed(self.finished.body, 1),
        )
        return "\n\n".join((*map(printed_function, self.finished.functions), kernel))

    def _sections(self) -> Sections:
        code, program = self.code, self._program
        predicates.emit_kept(program, code, self._domain, self.expressions)
        contexts = [FoldContext(fold, code, self.expressions) for fold in program.folds]
        writers = self._writers(contexts)

        declarations = [flatten(writer.declarations()) for writer in writers]
        openings = flatten(writer.opening() for writer in writers)
        identities = [code.unrolled(writer.identity()) for writer in writers]
        column_blocks = flatten(writer.lift_blocks() for writer in writers if code.plan.column_block)
        for writer in writers:
            writer.lift()
        closings = [code.unrolled(writer.close_tile()) for writer in writers]
        watching = self._domain.watch(contexts)
        save = retry = None
        around_loops: Callable[[Code], Code] = flatten
        if self.expressions.retried:
            sums = [context.state["sum_tile"] for context in contexts]
            if code.plan.lanes > 1:
                around_loops = retries.either_way(code, program.folds, sums)
            else:
                save, retry = retries.around_the_loop(code, sums)
        stores = tuple(flatten(writer.store()) for writer in writers)

        if code.plan.group_size > 1:
            for dtype in sorted({fold.dtype for fold in program.folds if fold.keeps == UNIFORM}):
                code.local_arrays[f"shared_{dtype.label}"] = LocalArray(dtype, code.plan.group_size)
        uniform = code.scopes[UNIFORM].statements
        return Sections(
            prologue=flatten(self.inputs.stage_parameters(), code.declarations, uniform, declarations),
            openings=openings,
            per_row_tile=tuple(code.scopes[ROW].statements),
            identities=flatten(identities, code.identities),
            before_columns=flatten(self.inputs.stage_tile(), code.before_columns, save),
            column_blocks=column_blocks,
            per_column=tuple(code.scopes[COLUMN].statements),
            special_cases=tuple(code.special_cases.values()),
            around_loops=around_loops,
            after_columns=flatten(code.after_columns, retry, watching, closings),
            before_stores=flatten(code.before_stores),
            stores=stores,
        )

    def _writers(self, contexts: list[FoldContext]) -> list[Writer]:
        writers: list[Writer] = []
        for number, group in enumerate(self.output_groups):
            for position, member in enumerate(group.members):
                output = Output(f"out{number}", sum(group.widths[:position]), group.channels, group.fold.keeps_batch)
                writers.append(self._writer(contexts[member], output))
        for number, scatter in enumerate(self._program.scatters):
            for target, value in scatter.additions:
                name, is_exclusive = f"table{number}", self.exclusive[number]
                writers.append(ScatterWriter(target, value, name, is_exclusive, self.code, self.expressions))
        return writers

    def _writer(self, context: FoldContext, output: Output) -> Writer:
        if self._program.lists_pairs:
            return PairListWriter(context, output, self.expressions)
        if isinstance(context.fold.monoid, Histogram):
            return histogram_writer(context, output, self.expressions)
        if context.fold.keeps == PAIR:
            return PairStoreWriter(context, output)
        if context.fold.keeps != COLUMN:
            return weight_gradient.writer_for(context, output)
        is_wide = context.fold in wide_column_sums(self._program)
        return (WideColumnSumWriter if is_wide else ColumnSumWriter)(context, output)

    def _batch_offsets(self) -> list[tuple[str, str]]:
        """The pointers that move to the group's batch entry, each with its offset."""
        offsets = [(input_name(leaf), self.inputs.batch_offset(leaf)) for leaf in self.inputs.leaves]
        if entry := batch_entry(self._domain_axes):
            offsets += self._domain.batch_offsets(entry)
        for parameter in self.signature.parameters:
            if parameter.role in ("scatter_sum", "scatter_carry"):
                offsets.append((parameter.name, self.inputs.batch_offset(self._program.scatters[parameter.key].table)))
        return [(name, offset) for name, offset in offsets if offset]

    def _signature(self, has_workspace: bool, is_resumable: bool) -> Signature:
        scatters = zip(self._program.scatters, self.exclusive, strict=True)
        return signature.of_fold(
            self._plan,
            batch_rank=len(self._domain_axes),
            inputs=self.inputs.leaves,
            batched_tables=self.inputs.batched_tables,
            outputs=[group.fold for group in self.output_groups],
            scatters=[(scatter.table.dtype, not is_exclusive) for scatter, is_exclusive in scatters],
            has_reports=bool(self.tables.checks),
            cache_lengths=[cache.length for cache in self.tables.caches],
            has_workspace=has_workspace,
            is_resumable=is_resumable,
        )

    def _passable(self) -> dict[str, str]:
        """The declarations of the variables that an outlined function may take: parameters, and places in the nest."""
        parameters = self._signature(has_workspace=False, is_resumable=False).parameters
        positions = ["j", "tile_start", *(f"row_{copy}" for copy in range(self._plan.unroll))]
        return {
            **{each.name: each.declaration.replace(" RESTRICT", "").replace("*", "* const") for each in parameters},
            **{name: f"const i64 {name}" for name in positions},
            "t": "const int t",
        }
