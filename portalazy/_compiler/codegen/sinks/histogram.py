"""The sinks of a histogram. Their helper functions are in helpers/histogram.mako.

No vector instruction adds to several bins at once, so that step takes most of the time. There is one writer for each
way to do it. All of them give the same bits on every run.
"""

from portalazy._compiler.codegen.compensation import carry
from portalazy._compiler.codegen.expressions import Expressions
from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.codegen.sinks.writer import FoldWriter, Output
from portalazy._compiler.codegen.tree.arrays import Array, LocalArray
from portalazy._compiler.codegen.tree.expr import Callee, Operand, c, joined
from portalazy._compiler.codegen.tree.statements import (
    Barrier,
    Code,
    assign,
    block,
    constants,
    evaluate,
    for_,
    if_,
    rarely,
    variables,
)
from portalazy._compiler.codegen.values import run
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.histogram import Histogram, is_counting
from portalazy._compiler.signature import input_name

_QUEUE_LENGTH = 1024  # Long enough to hide the branches around emptying it, and short beside the L1 cache.
_MOST_SQUARED_BINS = 128  # The square of more would not stay in that cache.
_FILLS_BEFORE_SQUARE = 16  # Rows with fewer pairs would not repay clearing the square and adding it up.
_MOST_FILLS = 2**16  # Then the square is added up, long before its 32 bits could overflow.
_BIN, _COUNTED = "bin_@", "counted_@"  # Each row's bin, which means something only if the row counts this column.


def histogram_writer(context: FoldContext, output: Output, expressions: Expressions) -> FoldWriter:
    plan = context.code.plan
    if plan.shares_bins:
        return _SharedCounts(context, output, expressions)
    if plan.group_size > 1 or not is_counting(context.fold):
        return _OwnSums(context, output, expressions)
    return (_QueuedCounts if plan.lanes > 1 else _OwnCounts)(context, output, expressions)


class _HistogramWriter(FoldWriter):
    """Finds each pair's bin. Subclasses add to it."""

    def __init__(self, context: FoldContext, output: Output, expressions: Expressions) -> None:
        super().__init__(context, output)
        assert isinstance(self.fold.monoid, Histogram)
        self._method, self._capacity, self._expressions = self.fold.monoid.method, self.fold.channels, expressions
        self._integers = self.code.type(DType.INT32, True)

    def identity(self) -> Code:
        return None

    def close_tile(self) -> Code:
        return None

    def _add(self) -> Code:
        """The code that adds the current column's pairs to their bins."""
        raise NotImplementedError

    def lift(self) -> None:
        code, lanes = self.code, self.code.plan.lanes
        left = f"(int)(rows - row_@ < {lanes} ? rows - row_@ : {lanes})"
        has_row = "row_@ < rows" if lanes == 1 else f"{self._lane_numbers()} < {left}"
        code.emit(code.scopes[ROW], constants(self._integers, ("has_row_@", has_row)))
        counted = code.unrolled(constants(self._integers, (_COUNTED, self.context.and_kept("has_row_@"))))
        work = self._locate(), self._add()
        # An estimate costs less than a mispredicted branch.
        is_cheap = self._method == "estimate" and is_counting(self.fold)
        code.emit(code.scopes[COLUMN], block(counted, work if is_cheap else if_(self._in_any_row(_COUNTED), work)))

    def _lane_numbers(self) -> str:
        return f"({self._integers})({', '.join(map(str, range(self.code.plan.lanes)))})"

    def _in_any_row(self, condition: Operand) -> Operand:
        return self.code.any(c("({})", joined(" | ", self.code.copies(condition))), varying=True)

    def _integer(self, node: Node) -> Operand:
        return c("(int){}", run(self._expressions.operand(node, 0, varying=False)))

    def _locate(self) -> Code:
        """The code that declares `_BIN`."""
        code, (_, key, *rest) = self.code, self.fold.values
        keys = self.context.element(key, 0)
        if self._method == "digit":
            found = c("{} & {}", Callee("shifted_bits", key.dtype)(keys, self._integer(rest[0])), self._capacity - 1)
            return code.unrolled(constants(self._integers, (_BIN, found)))
        table = input_name(rest[0]), self._integer(rest[1])
        if self._method == "search":
            return code.unrolled(constants(self._integers, (_BIN, Callee("search_bin", key.dtype)(*table, keys))))

        dtype, position, margin = rest[2].dtype, self.context.element(rest[2], 0), self.context.element(rest[3], 0)
        # A pair that is not counted may have any position, even NaN. It gets one far from every edge.
        safe = c("{} ? {} : {}", code.mask(_COUNTED, dtype, True), position, code.literal(0.5, dtype, True))
        is_close = c("position_@ - {} < {}", code.convert(_BIN, DType.INT32, dtype, True), margin)
        return (
            code.unrolled(
                constants(code.type(dtype, True), ("position_@", safe)),
                variables(self._integers, (_BIN, code.convert("position_@", dtype, DType.INT32, True))),
            ),
            rarely(
                self._in_any_row(code.condition(is_close, dtype, True)),
                code.unrolled(assign(_BIN, Callee("checked_bin", key.dtype)(*table, keys, _BIN))),
            ),
        )


class _OwnCounts(_HistogramWriter):
    """Counts in a group of one work-item with one lane, straight into the group's partial result."""

    def declarations(self) -> Code:
        return variables("GLOBAL i64*", counts=c("&{}", self.output.total(0)))

    def _add(self) -> Code:
        return self.code.unrolled(if_(_COUNTED, evaluate(f"counts[{_BIN}]++")))

    def store(self) -> Code:
        return None


class _QueuedCounts(_OwnCounts):
    """Counts on a CPU with vectors. The bins of the counted lanes go into a queue, which a scalar loop empties.

    That loop has no branch to mispredict, and spends nothing on pairs that are out of range. If the bins are few, it
    takes two at a time: one increment of a square table counts for both the entry's row and its column.
    """

    def __init__(self, context: FoldContext, output: Output, expressions: Expressions) -> None:
        super().__init__(context, output, expressions)
        code, self._lanes = self.code, self.code.plan.lanes

        def vectors(name: str, entries: int) -> Array:
            return code.array(name, DType.INT32, entries // self._lanes, True, copied=False)

        self._queue = vectors("queue", _QUEUE_LENGTH + code.plan.rows_per_group)
        self._square = vectors("square", self._capacity**2) if self._capacity <= _MOST_SQUARED_BINS else None
        # In an array, so that a resumable kernel saves them. `_fills` counts the times that the queue was full.
        self._queued, self._fills = map(code.array("queue_state", DType.INT32, 2, False), range(2))
        self._zeros = code.literal(0, DType.INT32, True)

    def identity(self) -> Code:
        # A resumable kernel saves the arrays that are written here, so each gets its first entry.
        firsts = [assign(array(0), self._zeros) for array in (self._queue, self._square) if array]
        return assign(self._queued, 0), assign(self._fills, 0), firsts

    def _add(self) -> Code:
        append = c("APPEND_BINS(&{}, {}, {}, {})", self._queue.scalar(self._queued), self._queued, _BIN, _COUNTED)
        is_full = c("{} > {}", self._queued, _QUEUE_LENGTH)
        return self.code.unrolled(evaluate(append)), rarely(is_full, self._empty_full_queue())

    def _empty_one_by_one(self) -> Code:
        count = evaluate(c("counts[{}]++", self._queue.scalar("q")))
        return for_("q", 0, self._queued, count, unroll=8), assign(self._queued, 0)

    def _empty_full_queue(self) -> Code:
        queue, square, fills = self._queue, self._square, self._fills
        if not square:
            return self._empty_one_by_one()
        half = _QUEUE_LENGTH // 2 // self._lanes  # In vectors.
        two_at_a_time = (
            if_(
                c("{} == {}", fills, _FILLS_BEFORE_SQUARE),
                for_("q", 0, square.length, assign(square("q"), self._zeros)),
            ),
            for_("q", 0, half, assign(queue("q"), c("{} * {}", queue(f"q + {half}"), self._capacity), "+="), unroll=4),
            for_("q", 0, _QUEUE_LENGTH // 2, evaluate(c("{}++", square.scalar(queue.scalar("q")))), unroll=8),
            [assign(queue(left), queue(2 * half + left)) for left in range(self.code.plan.unroll)],
            assign(self._queued, _QUEUE_LENGTH, "-="),
        )
        return (
            if_(c("{} < {}", fills, _FILLS_BEFORE_SQUARE), self._empty_one_by_one(), otherwise=two_at_a_time),
            assign(fills, 1, "+="),
            if_(c("{} == {}", fills, _MOST_FILLS), self._add_square(), assign(fills, _FILLS_BEFORE_SQUARE)),
        )

    def _add_square(self) -> Code:
        """Add the sums of the square's rows and of its columns to the counts."""
        assert self._square
        width, lanes = self._capacity // self._lanes, [self.code.lane("total", lane) for lane in range(self._lanes)]
        start, add = (
            variables(self._integers, total=self._zeros),
            assign("total", self._square(f"a * {width} + b"), "+="),
        )
        of_row = assign("counts[a]", joined(" + ", lanes), "+=")
        of_columns = [assign(f"counts[b * {self._lanes} + {lane}]", total, "+=") for lane, total in enumerate(lanes)]
        return (
            for_("a", 0, self._capacity, start, for_("b", 0, width, add), of_row),
            for_("b", 0, width, start, for_("a", 0, self._capacity, add), of_columns),
        )

    def store(self) -> Code:
        is_used = c("{} > {}", self._fills, _FILLS_BEFORE_SQUARE)
        return self._empty_one_by_one(), if_(is_used, self._add_square()) if self._square else None


class _SharedCounts(_HistogramWriter):
    """Counts in local memory, with atomic additions. Those have 32 bits, so a second word counts their overflows."""

    def _each_own_bin(self, *body: Code) -> Code:
        """A loop over the bins `b` that this work-item clears and stores."""
        return for_("b", "ITEM_ID", self._capacity, *body, step=self.code.plan.group_size)

    def _clear(self) -> Code:
        return assign("low_counts[b]", 0), assign("high_counts[b]", 0)

    def declarations(self) -> Code:
        self.code.local_arrays |= dict.fromkeys(("low_counts", "high_counts"), LocalArray(DType.INT32, self._capacity))
        return self._each_own_bin(self._clear()), Barrier()

    def opening(self) -> Code:
        return if_(self.output.is_first, self._each_own_bin(assign(self.output.total("b"), 0)))

    def _add(self) -> Code:
        overflows = f"INCREMENT(low_counts + {_BIN}) == -1"
        return self.code.unrolled(if_(_COUNTED, rarely(overflows, evaluate(f"INCREMENT(high_counts + {_BIN})"))))

    def store(self) -> Code:
        """With its barriers, this also runs when a resumable kernel pauses, so local memory need not be saved."""
        add = assign(self.output.total("b"), "((i64)high_counts[b] << 32) + (uint)low_counts[b]", "+=")
        return Barrier(), self._each_own_bin(add, self._clear()), Barrier()


class _OwnSums(_HistogramWriter):
    """Gives each work-item bins of its own.

    One bin may get all of the pairs, so a plain sum would lose digits. A CPU adds float32 in float64, which is quicker
    than compensating each addition, as other sums of floats do.
    """

    def __init__(self, context: FoldContext, output: Output, expressions: Expressions) -> None:
        super().__init__(context, output, expressions)
        code, dtype = self.code, self.fold.dtype
        is_widened = dtype == DType.FLOAT32 and code.plan.caches_tables  # A table cache needs float64 too.
        self._sums = code.array("bin_sum", DType.FLOAT64 if is_widened else dtype, self._capacity, False)
        self._rests = (
            code.array("bin_rest", dtype, self._capacity, False) if dtype.is_float and not is_widened else None
        )

    def identity(self) -> Code:
        return for_("b", 0, self._capacity, [assign(array("b"), 0) for array in (self._sums, self._rests) if array])

    def _add_one(self, index: Operand, weight: Operand) -> Code:
        dtype = self.fold.dtype
        if not self._rests:
            return assign(self._sums(index), weight, "+=")
        return (
            constants("int", b=index),
            variables(dtype.c_name(), running=self._sums("b"), pending=c("{} + {}", self._rests("b"), weight)),
            carry(self.code, dtype, "running", "pending", varying=False),
            assign(self._sums("b"), "running"),
            assign(self._rests("b"), "pending"),
        )

    def _add(self) -> Code:
        code, context, lanes = self.code, self.context, self.code.plan.lanes
        weight = context.element(self.fold.values[0], 0)
        if lanes == 1:
            return code.unrolled(if_(_COUNTED, self._add_one(_BIN, weight)))
        bins = code.array("bins", DType.INT32, 1, True, copied=False)
        weights = code.array("weights", self.fold.dtype, 1, True, copied=False)
        # A branch for each lane would be mispredicted, so each idle lane adds 0 to a bin of its own.
        return code.unrolled(
            assign(bins(0), c("{} ? {} : {}", _COUNTED, _BIN, self._lane_numbers())),
            assign(weights(0), c("{} ? {} : {}", context.mask(_COUNTED), weight, context.literal(0))),
            for_("lane", 0, lanes, self._add_one(bins.lane(0, "lane"), weights.lane(0, "lane")), unroll=4),
        )

    def store(self) -> Code:
        # A resumable kernel that pauses runs this too, with no rows.
        own = c("(rows ? {} + {} : 0)", self._sums("b"), self._rests("b") if self._rests else 0)
        add = self._add_across_group(self.fold.state[0], self.output.total("b"), own)
        return for_("b", 0, self._capacity, add, unroll=1)
