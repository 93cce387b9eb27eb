"""How each sink tells, from its own state and the bounds on a node of a tree, whether it can do without that node.

A selection can if no value under the node can win or tie.

A sum can if the terms are negligible. Each row has one budget for all that it drops, which is `ALLOWED_ERROR` times the
sum of the absolute values of its terms. That sum is not known until the end, but the absolute values of the leaves'
sums add up to a lower bound on it, here called its *size*. A sum only says what share of the budget the node would
cost. The walk decides whether the row can afford that. Under a tolerance, the kernel's argument `strictness` takes the
place of `1 / ALLOWED_ERROR`, so that a new tolerance compiles nothing.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping

from portalazy._compiler.analysis.node_bounds import SinkBounds
from portalazy._compiler.analysis.ranges import FORMATS
from portalazy._compiler.codegen.builder import Index, KernelBuilder
from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.codegen.sinks.logsumexp import exp
from portalazy._compiler.codegen.tree.expr import Operand, c
from portalazy._compiler.codegen.tree.statements import Code, assign, block, constants, variables
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, Node
from portalazy._compiler.ir.monoids import LogSumExp, ScaledSoftmaxAverage, TopK

ALLOWED_ERROR = {DType.FLOAT32: 2.0**-22, DType.FLOAT64: 2.0**-50}
_MANY_CHANNELS = 8


class NodeContext:
    """The code for one node, as the tests see it. They emit into the builder's COLUMN scope, which is then the node's.

    They report in two variables, with a value for each row: `matters`, if the row needs the node at any price, and
    `cost`, the greatest share of the budget that one dropped column could take.
    """

    matters, cost = "matters_@", "cost_@"

    def __init__(self, code: KernelBuilder, element: Callable[[Node, Index], Operand], has_checks: bool) -> None:
        """`element` gives an entry of a bound. `has_checks` says that a pair may have a bad index to report."""
        self.code, self.element, self.has_checks = code, element, has_checks

    def over(self, width: int) -> Iterator[Index]:
        return self.code.over(width, COLUMN)

    def emit(self, index: Index, *code: Code) -> None:
        self.code.emit(self.code.scope(index, COLUMN), *code)

    def require(self, index: Index, condition: Operand) -> None:
        """The rows in which the condition holds need the node."""
        self.emit(index, assign(self.matters, condition, "|="))


class SkipTest(ABC):
    """The methods are called in this order, after the fold's own `identity`."""

    spends_budget = False

    def __init__(self, context: FoldContext, bounds: SinkBounds) -> None:
        self.context, self.bounds, self.code, self.fold = context, bounds, context.code, context.fold

    def identity(self) -> Code:
        """Declare any state of its own, and give the code that sets it before a row's walk."""
        return None

    def close_leaf(self) -> Code:
        """The code to run after each leaf, ahead of the fold's `close_tile`."""
        return None

    def emit_first_channel(self, node: NodeContext) -> bool:
        """If the sink has many channels, update `node.cost` for the first alone, and return True.

        That is enough to show of most nodes that they are needed.
        """
        return False

    @abstractmethod
    def emit(self, node: NodeContext) -> None:
        """Emit the code that updates `node.matters` and `node.cost`."""


class _Selection(SkipTest):
    def emit(self, node: NodeContext) -> None:
        context, monoid, (best_bound, least_column, is_nan) = self.context, self.fold.monoid, self.bounds.values
        assert isinstance(monoid, TopK)
        doubt = node.element(self.bounds.doubt, 0)
        first = self.code.convert(node.element(least_column, 0), DType.INT64, DType.INT32, varying=True)
        for channel in node.over(self.fold.channels):
            last = context.index(monoid.count - 1, channel)
            best, kept, column = node.element(best_bound, channel), context.at("best", last), context.at("column", last)
            is_worse = context.condition(c("{} < {}" if monoid.largest else "{} > {}", best, kept))
            loses_ties = c("(({0} >= 0) & ({1} > {0}))", column, first)
            loses = c("({} | ({} & {}))", is_worse, context.condition(c("{} == {}", best, kept)), loses_ties)
            matters = c("({} | !{})", doubt, loses)
            if monoid.nan_wins and self.fold.dtype.is_float:
                # Only a NaN in an earlier column beats a NaN.
                holds_nan = c("({} & ({} >= 0))", context.condition(c("{0} != {0}", kept)), column)
                may_have_one = doubt if node.has_checks else c("({} & !{})", doubt, loses_ties)
                matters = c("{} ? {} : {}", holds_nan, may_have_one, matters)
            elif not node.has_checks:
                matters = c("{} ? !{} : {}", node.element(is_nan, 0), loses_ties, matters)
            node.require(channel, matters)


class _Sum(SkipTest):
    """The test for a sum: it compares the bound on a node's terms with the sum's size so far.

    A NaN in a sum stays, and makes its size NaN too. The sum then needs no more nodes.
    """

    spends_budget = True

    def _fields(self) -> list[str]:
        """The fields of the state that are sums."""
        return ["sum"]

    def identity(self) -> Code:
        state, dtype = self.context.state, self.fold.dtype
        return [self.context.declare(f"{name}_size", dtype, state[name].length, 0) for name in self._fields()]

    def close_leaf(self) -> Code:
        return self.code.repeat(self.fold.channels, lambda channel: self._grow("sum", channel))

    def _grow(self, name: str, entry: Operand, scale: Operand | None = None) -> Code:
        """Add the leaf to an entry's size, which is first multiplied by `scale`.

        The size shrinks by a few roundings each time, so that it stays a lower bound however many leaves there are.
        It stays finite, since the sum may.
        """
        context, (digits, largest) = self.context, FORMATS[self.fold.dtype]
        size, limit = context.at(f"{name}_size", entry), context.literal(2.0 ** (largest - 1))
        leaf = context.function("fabs")(context.at(f"{name}_tile", entry))
        earlier = c("{} * {}", size, scale) if scale else size
        grown = context.function("fma")(earlier, context.literal(1 - 2.0 ** (2 - digits)), leaf)
        return assign(size, grown), assign(size, c("{0} > {1} ? {1} : {0}", size, limit))

    def emit_first_channel(self, node: NodeContext) -> bool:
        if self.context.state[self._fields()[-1]].length < _MANY_CHANNELS:
            return False
        self._open(node)
        self._compare_first(node)
        self._close(node)
        return True

    def _compare_first(self, node: NodeContext) -> None:
        self._compare(node, "sum", 0, node.element(self.bounds.values[0], 0))

    def emit(self, node: NodeContext) -> None:
        self._open(node)
        for channel in node.over(self.fold.channels):
            self._compare(node, "sum", channel, node.element(self.bounds.values[0], channel))
        self._close(node)
        self._heed_doubt(node)

    def _open(self, node: NodeContext) -> None:
        code, context = self.code, self.context
        self._ratio, self._is_open = code.fresh("ratio", True), code.fresh("is_open", True)
        node.emit(0, variables(context.type, (self._ratio, context.literal(0))))
        node.emit(0, variables(context.mask_type, (self._is_open, code.literal(0, DType.BOOL, True))))

    def _compare(self, node: NodeContext, name: str, entry: Index, term: Operand) -> None:
        """Keep the greatest ratio of a term to its sum's size. It is NaN, and ignored, for 0 / 0 and for a NaN sum."""
        context, own = self.context, self.code.fresh("ratio", True)
        size = context.at(f"{name}_size", entry)
        node.emit(
            entry,
            constants(context.type, (own, c("{} * {}", term, context.function("reciprocal_estimate")(size)))),
            assign(self._ratio, c("{0} > {1} ? {0} : {1}", own, self._ratio)),
            assign(self._is_open, context.condition(c("{0} == {0}", size)), "|="),
        )

    def _heed_doubt(self, node: NodeContext) -> None:
        doubt = node.element(self.bounds.doubt, 0)
        node.require(0, doubt if node.has_checks else c("{} & {}", doubt, self._is_open))

    def _close(self, node: NodeContext) -> None:
        dtype = self.fold.dtype
        default = self.code.literal(1 / ALLOWED_ERROR[dtype], DType.FLOAT32)
        inverse = c("({0})(strictness < {1} ? strictness : {1})", dtype.c_name(), default)
        share = c("({} * {})", self._ratio, self.code.splat(inverse, dtype))
        own = self.code.fresh("cost", True)
        node.emit(
            0,
            constants(self.code.type(DType.FLOAT32, True), (own, self.code.convert(share, dtype, DType.FLOAT32, True))),
            assign(node.cost, c("{0} > {1} ? {0} : {1}", own, node.cost)),
        )


class _Exponentials(_Sum):
    """The test for `logsumexp` and `sumsoftmaxweight`.

    Sizes are in units of `exp(shift)`, as the sums are. `size_shift` is the shift as of the last leaf.
    """

    def _fields(self) -> list[str]:
        return [field.name for field in self.fold.state[1:]]

    def identity(self) -> Code:
        return super().identity(), self.context.declare("size_shift", self.fold.dtype, self.fold.channels, -math.inf)

    def close_leaf(self) -> Code:
        code, context = self.code, self.context

        def of_channel(channel: Operand) -> Code:
            old, new = context.at("size_shift", channel), context.at("shift", channel)
            scale = c("{} == {} ? {} : {}", old, new, context.literal(1), exp(context, c("{} - {}", old, new)))

            def grow(name: str, slots: int) -> Code:
                return code.repeat(slots, lambda slot: self._grow(name, context.index(slot, channel), "scale"))

            sums = [grow(field.name, field.slots) for field in self.fold.state[1:]]
            return block(constants(context.type, scale=scale), sums, assign(old, new))

        return code.repeat(self.fold.channels, of_channel)

    def _compare_first(self, node: NodeContext) -> None:
        self._compare_total(node, 0)

    def emit(self, node: NodeContext) -> None:
        context, weight = self.context, self.bounds.values[-1]
        self._open(node)
        for channel in node.over(self.fold.channels):
            term = self._compare_total(node, channel)
            # A row with no column yet differs from one whose columns are all -inf.
            is_empty = c("{} == {}", context.at("shift", channel), context.literal(-math.inf))
            node.require(channel, context.condition(is_empty))
            if "average" in context.state:
                for entry in node.over(self.fold.values[1].width) if self.fold.channels == 1 else [channel]:
                    self._compare(node, "average", entry, c("{} * {}", term, node.element(weight, entry)))
        self._close(node)
        self._heed_doubt(node)

    def _compare_total(self, node: NodeContext, channel: Index) -> str:
        """Compare a channel's terms with its total, and return the name of the bound on `exp(value - shift)`."""
        context, monoid, (exponent, *weights) = self.context, self.fold.monoid, self.bounds.values
        exp2 = "scaled_exp2" if isinstance(monoid, ScaledSoftmaxAverage) else "exp2"
        term, gap = (
            self.code.fresh("term", True),
            c("{} - {}", node.element(exponent, channel), context.at("shift", channel)),
        )
        node.emit(channel, constants(context.type, (term, exp(context, gap, exp2))))
        is_weighted = isinstance(monoid, LogSumExp) and weights
        self._compare(
            node, "total", channel, c("{} * {}", term, node.element(weights[0], channel)) if is_weighted else term
        )
        return term


# By `SinkBounds.rule`. A sink that only skips zeros has no state to consult, and needs no test but its `doubt`.
TESTS: Mapping[str, type[SkipTest]] = {"selection": _Selection, "sum": _Sum, "exponentials": _Exponentials}
