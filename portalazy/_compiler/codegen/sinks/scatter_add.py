"""The gradient of a table: values added to the entries that a gather read. See also helpers/scatter_add.mako."""

from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.expressions import Expressions
from portalazy._compiler.codegen.sinks.writer import Writer
from portalazy._compiler.codegen.table_cache import TableCache, cached_entry, new_cache
from portalazy._compiler.codegen.tree.expr import Callee, Operand, added, c
from portalazy._compiler.codegen.tree.statements import Code, assign, evaluate, for_, if_
from portalazy._compiler.codegen.values import run
from portalazy._compiler.functions.gather import address
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, Node

_WIDEST_RUN = 4  # The most values in an entry that each row sums in registers.


class ScatterWriter(Writer):
    """Writes the additions to a table's gradient.

    They go to a cache of the rows' lines or of the whole table where that pays, and otherwise straight to the table.
    Without caches, a row first sums its values for consecutive columns that have the same index, as sorted ones do.
    """

    def __init__(
        self, target: Node, value: Node, name: str, is_exclusive: bool, code: KernelBuilder, expressions: Expressions
    ) -> None:
        self._target, self._value, self._is_exclusive = target, value, is_exclusive
        self._name, self._code, self._expressions = name, code, expressions
        self._address = address(self._target)
        self._cache: TableCache | None = None
        line = self._address.line
        sizes = (line[1],) if line else self._target.args[1 + len(self._target.args) // 2 :]
        is_revisited = not target.attr and all(size.op == "input" for size in sizes)
        if is_revisited and expressions.tables.has_room_for_a_cache():
            self._cache = new_cache(code, DType.FLOAT64, self._target.width, sizes, by_row=bool(line))
            expressions.tables.caches.append(self._cache)

    def _scalar(self, node: Node) -> Operand:
        return run(self._expressions.operand(node, 0, varying=False))

    def _row_offsets(self) -> Operand:
        by_row = self._address.by_row
        return run(self._expressions.operand(by_row, 0, True)) if by_row else self._code.literal(0, DType.INT64, True)

    def _call(self, helper: str, *arguments: Operand) -> Code:
        return evaluate(Callee(f"{helper}_{self._target.dtype.label}", self._target.dtype)(*arguments))

    def _add_rows(self, start: Operand, value: Operand) -> Code:
        helper, parts = ("place_rows", ["sum"]) if self._is_exclusive else ("scatter_rows", ["sum", "carry"])
        tables = [added(f"{self._name}_{part}", start) for part in parts]
        return self._call(helper, *tables, self._row_offsets(), "row_@", "rows", value)

    def identity(self) -> Code:
        if not self._cache:
            return None
        code, cache, by_row = self._code, self._cache, bool(self._address.line)
        count = f"{cache.length} * {self._target.width * (code.plan.unroll if by_row else 1)}"
        return for_("c", 0, count, assign(f"{cache.name}[c]", code.literal(0, DType.FLOAT64, by_row)), type="i64")

    def lift(self) -> None:
        code, cache, line, dtype = self._code, self._cache, self._address.line, self._target.dtype
        is_short = self._target.width <= min(_WIDEST_RUN, code.plan.unroll_width)
        if line and is_short and not (code.plan.caches_tables or self._target.attr):
            self._lift_runs()
            return
        for k in code.over(self._target.width, COLUMN):
            value = run(self._expressions.operand(self._value, k, True))
            value = code.if_kept(value, code.literal(0, dtype, True), dtype)
            start = added(self._scalar(self._address.shared), k)
            addition = self._add_rows(start, value)
            if cache:
                cached: Code
                if line:
                    entry = cached_entry(code, cache, self._target, self._scalar(line[0]), k)
                    cached = assign(entry, code.convert(value, dtype, DType.FLOAT64, True), "+=")
                else:
                    where = added(cache.name, start), self._row_offsets()
                    cached = self._call("cache_rows", *where, "row_@", "rows", value)
                addition = if_(cache.length, code.unrolled(cached), otherwise=code.unrolled(addition))
            code.emit(code.scope(k, COLUMN), addition)

    def _lift_runs(self) -> None:
        """Add to the table only where the columns' index changes, and after each tile, to bound the rounding."""
        code, dtype, width = self._code, self._target.dtype, self._target.width
        zero, start = code.literal(0, dtype, True), self._scalar(self._address.shared)
        values = [code.if_kept(run(self._expressions.operand(self._value, k, True)), zero, dtype) for k in range(width)]
        sums, run_start = code.array("run_sum", dtype, width, True), code.array("run_start", DType.INT64, 1, False)(0)
        clear = code.unrolled(assign(sums(k), zero) for k in range(width))
        flush = code.unrolled(self._add_rows(added(run_start, k), sums(k)) for k in range(width))
        code.before_columns.append((assign(run_start, 0), clear))  # Adding a zero touches no memory.
        next_run = if_(c("{} != {}", start, run_start), flush, clear, assign(run_start, start))
        code.emit(code.scopes[COLUMN], next_run)
        code.emit(code.scopes[COLUMN], (assign(sums(k), value, "+=") for k, value in enumerate(values)))
        code.after_columns.append(flush)

    def store(self) -> Code:
        code, cache, line, dtype = self._code, self._cache, self._address.line, self._target.dtype
        if not cache:
            return None
        if not line:
            where = f"{self._name}_sum + c", f"{self._name}_carry + c"
            add = self._call("scatter", *where, f"({dtype.c_name()}){cache.name}[c]")
            return for_("c", 0, f"{cache.length} * {self._target.width}", add, type="i64")

        def flush(k: Operand) -> Code:
            value = code.convert(cached_entry(code, cache, self._target, "c", k), DType.FLOAT64, dtype, True)
            return self._add_rows(added(self._scalar(line[3]), c("c * {}", self._scalar(line[2])), k), value)

        # One vector of rows at a time: a processor prefetches along only so many lines at once.
        return code.unrolled(for_("c", 0, cache.length, code.repeat(self._target.width, flush, False), type="i64"))
