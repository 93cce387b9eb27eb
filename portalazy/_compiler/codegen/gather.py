"""Reads from tables, and the checks on their indices."""

from __future__ import annotations

from typing import TYPE_CHECKING

from portalazy._compiler.codegen.builder import Index, KernelBuilder, Reader, added, scaled, stage_of
from portalazy._compiler.codegen.table_cache import TableCache, new_shelf
from portalazy._compiler.functions.gather import address
from portalazy._compiler.ir.domains import COLUMN_STEPS_AHEAD, STEPS_AHEAD
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, Node
from portalazy._compiler.signature import input_name
from portalazy.templates import render

if TYPE_CHECKING:
    from portalazy._compiler.codegen.expressions import Expressions, Step

_MOST_SHELVES = 8
_CACHE_LINE = 64
_REQUESTED_LINES = 2  # Of a longer entry, the processor finds the rest by itself.
REPORT_WORDS = 3  # For each check: whether it failed, the index, and the bound.
FAILED = 0x1D3F_0BAD


class Tables:
    def __init__(self, code: KernelBuilder, expressions: Expressions) -> None:
        self._code = code
        self._expressions = expressions
        self._shelved: dict[Node, TableCache] = {}
        self._requested: set[Node] = set()
        self.table_caches: list[TableCache] = []
        self.checks: list[DType] = []  # The type of each index that is checked.
        self.searches = self.shuffles = False  # Whether the kernel needs these helpers.
        self.reporters: set[tuple[DType, int]] = set()

    def has_room_for_a_shelf(self) -> bool:
        """Each takes a kernel argument, and together they should stay in cache."""
        return self._code.plan.caches_tables and len(self.table_caches) < _MOST_SHELVES

    def check(self, node: Node) -> Step[str]:
        # Under a mask an index is bad only if some pair uses it, which is known pair by pair.
        code, axes = self._code, PAIR if self._code.kept else node.axes
        varying, texts = bool(axes & ROW), []
        for arg, is_vector in zip(node.args, (False, varying, varying, False), strict=True):
            texts.append((yield self._expressions.operand(arg, 0, is_vector)))
        wrapped, valid, index, size = texts
        valid = f"({valid} | !{code.kept})" if code.kept else valid
        dtype = node.args[2].dtype
        cell = added("reports", REPORT_WORDS * len(self.checks))
        self.checks.append(dtype)
        self.reporters.add((dtype, code.lanes(varying)))
        report = f"report_{code.type(dtype, varying)}({cell}, {valid}, {index}, {size});"
        code.emit(code.rarely(code.any(f"!{valid}", varying), report), code.scopes[stage_of(axes)])
        return str(wrapped)

    def rank(self, node: Node) -> Step[str]:
        code, texts = self._code, []
        for arg in node.args[1:]:
            texts.append((yield self._expressions.operand(arg, 0, True)))
        first, end, key = texts
        key, found = code.convert(key, DType.INT64, DType.INT32, True), code.fresh("found", True)
        self.searches = True
        # What was found holds for as long as the list stays the same.
        forget = f"finding {found};\n{found}.low.all = {found}.high.all = {code.literal(0, DType.INT32, True)};"
        code.emit(forget, code.scopes[max(ROW, stage_of(node.args[1].axes))])
        is_stale = code.any(f"(({key} < {found}.low.all) | ({key} >= {found}.high.all))", True)
        search = f"search({input_name(node.args[0])}, {first}, {end}, {key}, &{found});"
        code.emit(code.rarely(is_stale, search), code.scopes[stage_of(node.axes)])
        return f"{found}.rank.all"

    def comes_in_fours(self, node: Node) -> bool:
        """Whether to read a gather's long entries whole, by short vectors that are then dealt out to the lanes."""
        table, where = node.args[0], address(node)
        is_plain = node.dtype.is_float and table.attr.is_table and table.attr.storage == node.dtype.label
        return is_plain and min(node.width, self._code.plan.lanes) >= 4 and bool(where.by_row) and not where.line

    def fill_in_fours(self, node: Node, array: Reader) -> Step[None]:
        code, start, self.shuffles = self._code, input_name(node.args[0]), True
        shared = yield self._expressions.operand(address(node).shared, 0, False)
        entries = [added(start, offset, shared) for offset in (yield self._lane_offsets(node))]

        def four(start: str) -> str:
            names = {"kind": code.type(node.dtype, True), "sources": [added(entry, start) for entry in entries]}
            return code.unrolled(
                render(
                    "sinks/weight_gradient", "fours", targets=[array(added(start, k)) for k in range(4)], **names
                ).strip()
            )

        def square(start: str) -> str:
            sources = [f"vload{lanes}(0, {added(entry, start)})" for entry in entries]
            targets = [array(added(start, k)) for k in range(lanes)]
            names = {"kind": code.type(node.dtype, True), "sources": sources, "targets": targets}
            return code.unrolled(render("sinks/weight_gradient", "transpose", **names).strip())

        scope, lanes = code.scopes[stage_of(node.axes)], code.plan.lanes
        # Given the shuffles of a row's entry in full, clang moves them into the column loop.
        is_unrolled = node.width <= code.plan.unroll_width and node.axes == PAIR
        # A whole register from each entry takes a quarter of the loads.
        squares = node.width // lanes if lanes * node.dtype.size == _CACHE_LINE and node.axes == PAIR else 0
        done = squares * lanes
        if squares:
            code.emit(code.repeat(squares, lambda k: square(scaled(k, lanes)), is_unrolled), scope)
        if fours := (node.width - done) // 4:
            code.emit(code.repeat(fours, lambda k: four(added(scaled(k, 4), done)), is_unrolled), scope)
        if node.width % 4:
            code.emit(four(str(node.width - 4)), scope)

    def gather(self, node: Node, index: Index) -> Step[str]:
        code, where, operand = self._code, address(node), self._expressions.operand
        table = yield self._expressions.array(node.args[0])
        shared = added((yield operand(where.shared, 0, False)), index)
        if where.by_row is None:
            return str(table(shared))
        by_row = yield self._lane_offsets(node)
        direct = self._by_lane(node, table, by_row, shared)
        if not (where.line and where.line[1].op == "input" and (node in self._shelved or self.has_room_for_a_shelf())):
            return direct

        column, size, stride, rest = where.line
        if node not in self._shelved:
            shelf = self._shelved[node] = new_shelf(self.table_caches, code, node.dtype, node.width, (size,), True)
            first, step = (yield operand(rest, 0, False)), (yield operand(stride, 0, False))
            start = added(first, f"c * {step}")

            def copy(k: str) -> str:
                entry = shelf_entry(code, shelf, node, "c", k)
                return code.unrolled(f"{entry} = {self._by_lane(node, table, by_row, added(start, k))};")

            loops = [self._copy_in_squares(node, table, by_row, first, step)] if self._has_vector_loads(node) else []
            loops.append(code.block(f"for (; c < {shelf.length}; c++)", code.repeat(node.width, copy, False)))
            code.emit(code.block("", "\n".join(("i64 c = 0;", *loops))), code.scopes[ROW])
        shelf = self._shelved[node]
        return f"{shelf.length} ? {shelf_entry(code, shelf, node, (yield operand(column, 0, False)), index)} : {direct}"

    def listed(self, node: Node, steps_ahead: int = 0) -> list[str]:
        """Each lane's entry in one of the lists of a walk along edges."""
        plan = self._code.plan
        step, copy = scaled(added("j", steps_ahead), plan.rows_per_group), scaled("@", plan.group_size * plan.lanes)
        return [f"(i64){node.attr}[{added(step, copy, lane)}]" for lane in range(plan.lanes)]

    def _lane_offsets(self, gather: Node) -> Step[list[str]]:
        """Where each lane's entry starts, apart from what the lanes share."""
        code, index = self._code, gather.args[1]
        if index.op != "listed":
            by_row = address(gather).by_row
            assert by_row
            vector = yield self._expressions.operand(by_row, 0, True)
            return [code.lane(vector, lane) for lane in range(code.plan.lanes)]
        if code.plan.lanes > 1 and gather not in self._requested:
            self._requested.add(gather)
            requests = (f"PREFETCH({place});" for place in self._read_soon(gather))
            code.emit(" ".join(requests), code.scopes[COLUMN])
        # Read again from the list, which is quicker than taking a vector apart.
        return [scaled(entry, gather.width) for entry in self.listed(index)]

    def _read_soon(self, gather: Node) -> list[str]:
        """Addresses that later steps along the edges will read. Each step would otherwise wait for memory in turn."""
        plan, (table, index) = self._code.plan, gather.args[:2]
        later = f"{index.attr} + (j + {STEPS_AHEAD}) * {plan.rows_per_group} + @ * {plan.group_size * plan.lanes}"
        if index.attr == "numbers":  # A row's values lie together, so its lanes can take turns.
            entries = [f"(i64)({later})[j % {plan.lanes}]"]
        else:
            entries = self.listed(index, COLUMN_STEPS_AHEAD)
        starts = range(0, gather.width, _CACHE_LINE // gather.dtype.size)[:_REQUESTED_LINES]
        reads = [added(input_name(table), scaled(entry, gather.width), start) for entry in entries for start in starts]
        return [f"{later} + {STEPS_AHEAD * plan.rows_per_group}", *reads]

    def _has_vector_loads(self, node: Node) -> bool:
        table = node.args[0].attr
        is_plain = node.dtype.is_float and table.is_table and table.storage == node.dtype.label
        return node.width == 1 and is_plain and self._code.plan.lanes > 1

    def _copy_in_squares(self, node: Node, table: Reader, by_row: list[str], first: str, step: str) -> str:
        """Where lines are contiguous, a vector from each and a transpose beat reading their entries one by one."""
        code, shelf, lanes = self._code, self._shelved[node], self._code.plan.lanes
        sources = [f"vload{lanes}(0, &{table(added(offset, first, 'c'))})" for offset in by_row]
        targets = [shelf_entry(code, shelf, node, added("c", lane), 0) for lane in range(lanes)]
        square = render(
            "sinks/weight_gradient", "transpose", kind=code.type(node.dtype, True), sources=sources, targets=targets
        )
        header = f"for (; {step} == 1 && c + {lanes} <= {shelf.length}; c += {lanes})"
        # These are more lines side by side than a processor follows by itself.
        ahead = 2 * _CACHE_LINE // node.dtype.size
        requests = " ".join(f"PREFETCH(&{table(added(offset, first, 'c', ahead))});" for offset in by_row)
        return code.block(header, code.unrolled(f"{requests}\n{square.strip()}"))

    def _by_lane(self, node: Node, table: Reader, by_row: list[str], shared: str) -> str:
        code = self._code
        reads = [table(added(offset, shared)) for offset in by_row]
        if len(reads) == 1:
            return reads[0]
        return f"{'-' if node.dtype == DType.BOOL else ''}({code.type(node.dtype, True)})({', '.join(reads)})"


def shelf_entry(code: KernelBuilder, shelf: TableCache, gather: Node, column: str, k: object) -> str:
    return f"{shelf.name}[{scaled(added(scaled(column, gather.width), k), code.plan.unroll)} + @]"
