"""Reads from tables, and the checks on their indices."""

import numpy as np

from portalazy._compiler.codegen import shuffles
from portalazy._compiler.codegen.builder import Index, KernelBuilder, SpecialCase, level_of
from portalazy._compiler.codegen.inputs import widened
from portalazy._compiler.codegen.table_cache import TableCache, cached_entry, new_cache
from portalazy._compiler.codegen.tree.arrays import Reader
from portalazy._compiler.codegen.tree.expr import Callee, Operand, added, c, joined, scaled
from portalazy._compiler.codegen.tree.statements import (
    Code,
    IfDefined,
    assign,
    block,
    evaluate,
    loop,
    rarely,
    variables,
)
from portalazy._compiler.codegen.values import Step, Values
from portalazy._compiler.functions.gather import address
from portalazy._compiler.ir.domains import COLUMN_STEPS_AHEAD, STEPS_AHEAD
from portalazy._compiler.ir.dtypes import HALVES, STORAGE, DType
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, Node
from portalazy._compiler.signature import input_name

_MOST_CACHES = 8
_CACHE_LINE = 64
_WIDE_LOAD = 16  # In bytes.
_PREFETCHED_LINES = 2  # Of a longer entry, the processor finds the rest by itself.
REPORT_WORDS = 3  # For each check: whether it failed, the index, and the bound.
FAILED = 0x1D3F_0BAD


def prefetch(place: Operand) -> Code:
    return evaluate(c("PREFETCH({})", place))


class Tables:
    """Emits the nodes that read tables, and notes the caches, reports and helper functions that they need."""

    def __init__(self, code: KernelBuilder, values: Values) -> None:
        self._code = code
        self._values = values
        self._cache_of: dict[Node, TableCache] = {}
        self._prefetched: set[Node] = set()
        self._row_starts: dict[tuple[Node, Node | None], str] = {}  # By table and offset.
        self.caches: list[TableCache] = []
        self.checks: list[DType] = []  # The type of each index that is checked.
        self.needs_search = False
        self.reporters: set[tuple[DType, int]] = set()  # The type and lanes of each `report` function.

    def has_room_for_a_cache(self) -> bool:
        """Whether the kernel may have one more table cache.

        Their number is limited, since each takes a kernel argument and together they should fit in the processor's
        cache.
        """
        return self._code.plan.caches_tables and len(self.caches) < _MOST_CACHES

    def check(self, node: Node) -> Step[Operand]:
        """Report an index that is out of range, and give one that is safe to use."""
        # Under a mask an index is bad only if some pair uses it, which is known pair by pair.
        code, axes = self._code, PAIR if self._code.kept else node.axes
        varying, operands = bool(axes & ROW), list[Operand]()
        for arg, is_vector in zip(node.args, (False, varying, varying, False), strict=True):
            operands.append((yield self._values.operand(arg, 0, is_vector)))
        wrapped, valid, index, size = operands
        valid = c("({} | !{})", valid, code.kept) if code.kept else valid
        dtype = node.args[2].dtype
        cell = added("reports", REPORT_WORDS * len(self.checks))
        self.checks.append(dtype)
        self.reporters.add((dtype, code.lanes(varying)))
        report = Callee(f"report_{code.type(dtype, varying)}", dtype)(cell, valid, index, size)
        code.emit(code.scopes[level_of(axes)], rarely(code.any(c("!{}", valid), varying), evaluate(report)))
        return wrapped

    def rank(self, node: Node) -> Step[Operand]:
        """The position of a key in a sorted list: see helpers/binary_search.mako."""
        code, operands = self._code, []
        for arg in node.args[1:]:
            operands.append((yield self._values.operand(arg, 0, True)))
        first, end, key = operands
        key, found = code.convert(key, DType.INT64, DType.INT32, True), code.fresh("found", True)
        self.needs_search = True
        # What was found holds for as long as the list stays the same.
        forget = assign(f"{found}.low.all", c("{}.high.all = {}", found, code.literal(0, DType.INT32, True)))
        code.emit(code.scopes[max(ROW, level_of(node.args[1].axes))], variables("search_result", (found, None)), forget)
        is_stale = code.any(c("(({0} < {1}.low.all) | ({0} >= {1}.high.all))", key, found), True)
        search = c("search({}, {}, {}, {}, &{})", input_name(node.args[0]), first, end, key, found)
        code.emit(code.scopes[level_of(node.axes)], rarely(is_stale, evaluate(search)))
        return f"{found}.rank.all"

    def loads_whole_entries(self, node: Node) -> bool:
        """Whether to read each row's entry of a gather by vector loads, and then transpose those into lanes."""
        where = address(node)
        is_wide = min(node.width, self._code.plan.lanes) >= 4
        return _is_float_table(node) and is_wide and bool(where.by_row) and not where.line

    def load_whole_entries(self, node: Node, array: Reader) -> Step[None]:
        code, table = self._code, input_name(node.args[0])
        shared = yield self._values.operand(address(node).shared, 0, False)
        entries = [added(table, offset, shared) for offset in (yield self._lane_offsets(node))]
        scope, lanes = code.scopes[level_of(node.axes)], code.plan.lanes

        def four(start: Operand) -> Code:
            addresses, targets = [added(entry, start) for entry in entries], [array(added(start, k)) for k in range(4)]
            return code.unrolled(shuffles.load_fours(code, node.dtype, addresses, targets))

        def square(start: Operand) -> Code:
            sources = [c(f"vload{lanes}(0, {{}})", added(entry, start)) for entry in entries]
            targets = [array(added(start, k)) for k in range(lanes)]
            return code.unrolled(shuffles.transpose(code, node.dtype, sources, targets))

        # Given the shuffles of a row's entry in full, clang moves them into the column loop.
        is_unrolled = node.width <= code.plan.unroll_width and node.axes == PAIR
        # A whole register from each entry takes a quarter of the loads.
        squares = node.width // lanes if lanes * node.dtype.size == _CACHE_LINE and node.axes == PAIR else 0
        done = squares * lanes
        if squares:
            code.emit(scope, code.repeat(squares, lambda k: square(scaled(k, lanes)), is_unrolled))
        if fours := (node.width - done) // 4:
            code.emit(scope, code.repeat(fours, lambda k: four(added(scaled(k, 4), done)), is_unrolled))
        if node.width % 4:
            code.emit(scope, four(node.width - 4))

    def gather(self, node: Node, index: Index) -> Step[Operand]:
        code, where, operand = self._code, address(node), self._values.operand
        table: Reader = yield self._values.array(node.args[0])
        shared = added((yield operand(where.shared, 0, False)), index)
        self._expect_alignment(node)
        if where.by_row is None:
            return table(shared)
        by_row = yield self._lane_offsets(node)
        if code.unrolls_columns and code.plan.lanes == 1 and _starts_by_row(node):
            return widened(node.args[0], c("{}[{}]", self._row_start(node, by_row[0]), shared))
        direct = self._by_lane(node, table, by_row, shared)
        if not (where.line and where.line[1].op == "input" and (node in self._cache_of or self.has_room_for_a_cache())):
            return direct

        column, size, stride, rest = where.line
        if node not in self._cache_of:
            self._cache_of[node] = new_cache(code, node.dtype, node.width, (size,), by_row=True)
            self.caches.append(self._cache_of[node])
            first, step = (yield operand(rest, 0, False)), (yield operand(stride, 0, False))
            code.emit(code.scopes[ROW], self._fill_cache(node, table, by_row, first, step))
        cache = self._cache_of[node]
        cached = cached_entry(code, cache, node, (yield operand(column, 0, False)), index)
        return c("{} ? {} : {}", cache.length, cached, direct)

    def _row_start(self, gather: Node, offset: Operand) -> str:
        """A pointer to where each row's entries start. Without one, compilers work that out again for each pair."""
        code, table = self._code, gather.args[0]
        if (table, by_row := address(gather).by_row) not in self._row_starts:
            name = self._row_starts[table, by_row] = code.fresh("start", varying=True)
            kind = f"GLOBAL const {STORAGE[table.attr.storage][0]}*"
            hide = IfDefined((evaluate(c("HIDE_ORIGIN({})", name)),), "HIDE_ORIGIN")
            code.emit(code.scopes[ROW], variables(kind, (name, added(input_name(table), offset))), hide)
        return self._row_starts[table, by_row]

    def _expect_alignment(self, gather: Node) -> None:
        """Let a table be read 16 bytes at a time, where it starts on a multiple of 16. A user's view may not."""
        table = gather.args[0]
        if not (self._code.plan.aligns_loads and table.attr.is_table and gather.axes & COLUMN):
            return
        size = 2 if table.attr.storage in HALVES else np.dtype(table.attr.storage).itemsize
        if gather.width * size % _WIDE_LOAD == 0:
            name = input_name(table)
            test, fact = c("(i64){} % {} == 0", name, _WIDE_LOAD), c("ASSUME_ALIGNED({}, {})", name, _WIDE_LOAD)
            self._code.special_cases[name] = SpecialCase(test, evaluate(fact))

    def listed(self, node: Node, steps_ahead: int = 0) -> list[Operand]:
        """Each lane's entry in one of the lists of a walk along edges."""
        plan = self._code.plan
        step, copy = scaled(added("j", steps_ahead), plan.rows_per_group), scaled("@", plan.group_size * plan.lanes)
        return [c("(i64){}[{}]", node.attr, added(step, copy, lane)) for lane in range(plan.lanes)]

    def _lane_offsets(self, gather: Node) -> Step[list[Operand]]:
        """Where each lane's entry starts, apart from what the lanes share."""
        code, index = self._code, gather.args[1]
        if index.op != "listed":
            by_row = address(gather).by_row
            assert by_row
            vector = yield self._values.operand(by_row, 0, True)
            return [code.lane(vector, lane) for lane in range(code.plan.lanes)]
        if code.plan.lanes > 1 and gather not in self._prefetched:
            self._prefetched.add(gather)
            code.emit(code.scopes[COLUMN], map(prefetch, self._read_soon(gather)))
        # Read again from the list, which is quicker than taking a vector apart.
        return [scaled(entry, gather.width) for entry in self.listed(index)]

    def _read_soon(self, gather: Node) -> list[Operand]:
        """The addresses to prefetch for later edges. Without that, each edge would wait for memory in turn."""
        plan, (table, index) = self._code.plan, gather.args[:2]
        later = f"{index.attr} + (j + {STEPS_AHEAD}) * {plan.rows_per_group} + @ * {plan.group_size * plan.lanes}"
        entries: list[Operand]
        if index.attr == "numbers":  # A row's values lie together, so its lanes can take turns.
            entries = [f"(i64)({later})[j % {plan.lanes}]"]
        else:
            entries = self.listed(index, COLUMN_STEPS_AHEAD)
        starts = range(0, gather.width, _CACHE_LINE // gather.dtype.size)[:_PREFETCHED_LINES]
        reads = [added(input_name(table), scaled(entry, gather.width), start) for entry in entries for start in starts]
        return [f"{later} + {STEPS_AHEAD * plan.rows_per_group}", *reads]

    def _fill_cache(self, node: Node, table: Reader, by_row: list[Operand], first: Operand, step: Operand) -> Code:
        """Copy each row's line of the table, whose entry `c` is at `first + c * step`."""
        code, cache, start = self._code, self._cache_of[node], added(first, c("c * {}", step))

        def copy(k: Operand) -> Code:
            entries = self._by_lane(node, table, by_row, added(start, k))
            return code.unrolled(assign(cached_entry(code, cache, node, "c", k), entries))

        has_vector_loads = node.width == 1 and _is_float_table(node) and code.plan.lanes > 1
        return block(
            variables("i64", c=0),
            self._copy_in_squares(node, table, by_row, first, step) if has_vector_loads else None,
            loop(None, f"c < {cache.length}", "c++", code.repeat(node.width, copy, False)),
        )

    def _copy_in_squares(self, node: Node, table: Reader, by_row: list[Operand], first: Operand, step: Operand) -> Code:
        """The loop that fills a table cache by loading a vector from each row's line, and transposing those.

        It runs only where the lines are contiguous, and is faster there than reading their entries one by one.
        """
        code, cache, lanes = self._code, self._cache_of[node], self._code.plan.lanes
        sources = [c(f"vload{lanes}(0, &{{}})", table(added(offset, first, "c"))) for offset in by_row]
        targets = [cached_entry(code, cache, node, added("c", lane), 0) for lane in range(lanes)]
        # These are more lines side by side than a processor follows by itself.
        ahead = 2 * _CACHE_LINE // node.dtype.size
        prefetches = [prefetch(c("&{}", table(added(offset, first, "c", ahead)))) for offset in by_row]
        body = code.unrolled(prefetches, shuffles.transpose(code, node.dtype, sources, targets))
        return loop(None, c("{} == 1 && c + {} <= {}", step, lanes, cache.length), f"c += {lanes}", body)

    def _by_lane(self, node: Node, table: Reader, by_row: list[Operand], shared: Operand) -> Operand:
        """A vector that is read from the table one lane at a time."""
        reads = [table(added(offset, shared)) for offset in by_row]
        if len(reads) == 1:
            return reads[0]
        vector = c("({})({})", self._code.type(node.dtype, True), joined(", ", reads))
        return c("-{}", vector) if node.dtype == DType.BOOL else vector


def _starts_by_row(gather: Node) -> bool:
    """Whether a gather reads a table for each pair, at an offset for the row plus one for the column."""
    by_row = address(gather).by_row
    return gather.axes == PAIR and gather.args[0].attr.is_table and by_row is not None and by_row.axes == ROW


def _is_float_table(gather: Node) -> bool:
    """Whether a gather reads floats that lie in memory as the formula uses them."""
    table = gather.args[0].attr
    return bool(gather.dtype.is_float and table.is_table and table.storage == gather.dtype.label)
