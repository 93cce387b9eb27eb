"""The gradient of a table: values added to the entries that a gather read."""

from portalazy._compiler.codegen.builder import KernelBuilder, added
from portalazy._compiler.codegen.expressions import Expressions, run
from portalazy._compiler.codegen.gather import shelf_entry
from portalazy._compiler.codegen.sinks.writer import Writer
from portalazy._compiler.codegen.table_cache import TableCache, new_shelf
from portalazy._compiler.functions.gather import address
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, Node


class ScatterWriter(Writer):
    """Adds go to a shelf of the rows' lines, or of the whole table, where one pays; else straight to the table."""

    def __init__(
        self, target: Node, value: Node, name: str, is_exclusive: bool, code: KernelBuilder, expressions: Expressions
    ) -> None:
        self._target, self._value, self._is_exclusive = target, value, is_exclusive
        self._name, self._code, self._expressions = name, code, expressions
        self._address = address(self._target)
        self._shelf: TableCache | None = None
        line = self._address.line
        sizes = (line[1],) if line else self._target.args[1 + len(self._target.args) // 2 :]
        is_revisited = not target.attr and all(size.op == "input" for size in sizes)
        if is_revisited and expressions.tables.has_room_for_a_shelf():
            shelves = expressions.tables.table_caches
            self._shelf = new_shelf(shelves, code, DType.FLOAT64, self._target.width, sizes, by_row=bool(line))

    def _text(self, node: Node, varying: bool = False) -> str:
        return run(self._expressions.operand(node, 0, varying))

    def _by_row(self) -> str:
        by_row = self._address.by_row
        return self._text(by_row, True) if by_row else self._code.literal(0, DType.INT64, True)

    def _add_rows(self, start: str, value: str) -> str:
        name, parts = ("place_rows", ["sum"]) if self._is_exclusive else ("scatter_rows", ["sum", "carry"])
        tables = ", ".join(added(f"{self._name}_{part}", start) for part in parts)
        return f"{name}_{self._target.dtype.label}({tables}, {self._by_row()}, row_@, rows, {value});"

    def identity(self) -> str:
        if not self._shelf:
            return ""
        code, shelf, by_row = self._code, self._shelf, bool(self._address.line)
        count = f"{shelf.length} * {self._target.width * (code.plan.unroll if by_row else 1)}"
        return f"for (i64 c = 0; c < {count}; c++)\n    {shelf.name}[c] = {code.literal(0, DType.FLOAT64, by_row)};"

    def lift(self) -> None:
        code, shelf, line, dtype = self._code, self._shelf, self._address.line, self._target.dtype
        for k in code.over(self._target.width, COLUMN):
            value = run(self._expressions.operand(self._value, k, True))
            value = code.if_kept(value, code.literal(0, dtype, True), dtype)
            start = added(self._text(self._address.shared), k)
            text = self._add_rows(start, value)
            if shelf:
                if line:
                    entry = shelf_entry(code, shelf, self._target, self._text(line[0]), k)
                    shelved = f"{entry} += {code.convert(value, dtype, DType.FLOAT64, True)};"
                else:
                    where = f"{added(shelf.name, start)}, {self._by_row()}"
                    shelved = f"shelve_rows_{dtype.label}({where}, row_@, rows, {value});"
                branches = (
                    code.block(f"if ({shelf.length})", code.unrolled(shelved)),
                    code.block("else", code.unrolled(text)),
                )
                text = " ".join(branches)
            code.emit(text, code.scope(k, COLUMN))

    def store(self) -> str:
        code, shelf, line, dtype = self._code, self._shelf, self._address.line, self._target.dtype
        if not shelf:
            return ""
        if not line:
            where = f"{self._name}_sum + c, {self._name}_carry + c"
            add = f"scatter_{dtype.label}({where}, ({dtype.c_name()}){shelf.name}[c]);"
            return f"for (i64 c = 0; c < {shelf.length} * {self._target.width}; c++)\n    {add}"

        def flush(k: str) -> str:
            value = code.convert(shelf_entry(code, shelf, self._target, "c", k), DType.FLOAT64, dtype, True)
            return self._add_rows(added(self._text(line[3]), f"c * {self._text(line[2])}", k), value)

        # One vector of rows at a time: a processor prefetches along only so many lines at once.
        loop = code.block(f"for (i64 c = 0; c < {shelf.length}; c++)", code.repeat(self._target.width, flush, False))
        return code.unrolled(loop)
