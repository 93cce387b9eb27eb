"""Counts the pairs that each row keeps, and writes down their columns. _runtime/launch/pair_lists.py runs it twice.

The first run has no `room`, and only counts. The second is told where each row's list starts and how long it is. It
writes nothing beyond that length, whatever it finds.

With one lane, a row writes each column as it meets it. With several, a branch for each lane and column would cost more
than the formula. So the column loop only sets a bit for each pair, and the rows write their columns after the tile.
"""

from portalazy._compiler.codegen.expressions import Expressions
from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.codegen.sinks.writer import Output, Writer
from portalazy._compiler.codegen.tree.expr import Callee, Operand, c
from portalazy._compiler.codegen.tree.statements import (
    Code,
    IfDefined,
    Unroll,
    assign,
    constants,
    evaluate,
    for_,
    if_,
    loop,
    variables,
)
from portalazy._compiler.codegen.values import run
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import ROW


class PairListWriter(Writer):
    def __init__(self, context: FoldContext, output: Output, expressions: Expressions) -> None:
        self._context, self._code, self._expressions, self._prefix = context, context.code, expressions, output.prefix
        self._column_varies = not context.fold.counts_columns and bool(context.fold.values[1].axes & ROW)

    def identity(self) -> Code:
        return self._context.declare("count", DType.INT32, 1, 0)

    def _column(self) -> Operand:
        """The number of the current column. Along edges, each row has another."""
        if self._context.fold.counts_columns:
            return "(int)j"
        number = run(self._expressions.operand(self._context.fold.values[1], 0, self._column_varies))
        return self._code.convert(number, DType.INT64, DType.INT32, self._column_varies)

    def lift(self) -> None:
        context, code, count = self._context, self._code, self._context.at("count", 0)
        kept, column = code.kept or code.literal(1, DType.BOOL, True), self._column()
        if code.plan.lanes == 1:
            write = if_("room && row_@ < rows", _find_list("row_@", count), _write(column))
            context.emit(0, if_(kept, write, assign(count, 1, "+=")))
            return
        self._words = words = -(-code.plan.tile // 32)
        self._hits = hits = code.array("hits", DType.INT32, words, True)
        self._earlier = code.array("earlier", DType.INT32, 1, True)(0)
        self._columns = code.array("columns", DType.INT32, 32 * words, self._column_varies)
        clear = code.repeat(words, lambda word: assign(hits(word), code.literal(0, DType.INT32, True)))
        code.before_columns.append(code.unrolled(clear, assign(self._earlier, count)))
        bit = c("{} & {}", kept, code.splat("(int)(1u << (t & 31))", DType.INT32))
        context.emit(0, assign(self._columns("t"), column))
        # In a vector, a true condition is -1.
        context.emit(0, assign(hits("t >> 5" if words > 1 else 0), bit, "|="), assign(count, kept, "-="))

    def close_tile(self) -> Code:
        code, lanes, count = self._code, self._code.plan.lanes, self._context.at("count", 0)
        if lanes == 1:
            return None
        kind, lowest_bit = code.type(DType.INT32, True), Callee("lowest_bit", DType.INT32)
        t = c("32 * word + {}", lowest_bit("bits"))
        write = _write(self._columns.lane(t, "l") if self._column_varies else self._columns(t))
        each_bit = loop(None, "bits", "bits &= bits - 1, place++", write)
        # The lanes that have something to write are collected without a branch.
        collect = assign("waiting[waiters]", "l"), assign("waiters", "(gained.lane[l] != 0) & (row_@ + l < rows)", "+=")
        return if_(
            c("room && {}", code.any(c("({} != {})", count, self._earlier), True)),
            variables(
                f"union {{ {kind} all; int lane[{lanes}]; }}", (f"hit[{self._words}]", None), before=None, gained=None
            ),
            [assign(f"hit[{word}].all", self._hits(word)) for word in range(self._words)],
            assign("before.all", self._earlier),
            assign("gained.all", c("{} - {}", count, self._earlier)),
            variables("int", (f"waiting[{lanes + 1}]", None), waiters=0),
            for_("l", 0, lanes, collect, unroll=Unroll.FULL),
            for_(
                "waiter",
                0,
                "waiters",
                constants("int", l="waiting[waiter]"),
                _find_list("row_@ + l", "before.lane[l]"),
                for_("word", 0, self._words, variables("uint", bits="hit[word].lane[l]"), self._at_once(), each_bit),
            ),
        )

    def _at_once(self) -> Code:
        """Write all of a word's `bits` with no loop, where they fit and the processor has instructions for that."""
        if self._column_varies or not self._columns.is_private:
            return None
        write = evaluate(c("write_chosen(listed + place, &{}, bits)", self._columns("32 * word")))
        fits = if_("place >= 0 && place + chosen <= limit", write, assign("place", "chosen", "+="), assign("bits", 0))
        return IfDefined((constants("int", chosen="__builtin_popcount(bits)"), fits), "COMPRESSES_COLUMNS")

    def store(self) -> Code:
        counts, store = f"{self._prefix}_count + part * rows", Callee("store_int32", DType.INT32)
        return self._code.unrolled(evaluate(store(counts, 1, "row_@", "rows", self._context.at("count", 0))))


def _find_list(row: str, written: Operand) -> Code:
    """Declare the `place` of a row's next column, and the `limit` of its list within the room."""
    return (
        constants("i64", list_start=f"list_starts[part * rows + {row}] - first_place"),
        constants("i64", list_end=f"list_start + list_lengths[part * rows + {row}]"),
        constants("i64", limit="list_end < room ? list_end : room"),
        variables("i64", place=c("list_start + {}", written)),
    )


def _write(column: Operand) -> Code:
    return if_("place >= 0 && place < limit", assign("listed[place]", column))
