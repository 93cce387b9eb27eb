"""Bounds on a Program's conditions and values, for one row and all of the columns under a node of a tree.

This is interval arithmetic, by the rules in the table of operations. Rows and parameters are points. The columns enter
through *features*: parts of the formula that depend on the column alone, whose least and greatest values under each
node are stored in its *box*. A table that pairs look up is a feature too, with one box for all of its entries. The
bounds are ordinary graphs, which a kernel evaluates as it does any formula.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from portalazy._compiler.analysis.ranges import Ranges
from portalazy._compiler.ir import graph, interval, interval_rules
from portalazy._compiler.ir.domains import unchecked_gather
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, PAIR, Node
from portalazy._compiler.ir.interval import FALSE, TRUE, Interval, all_of, any_entry, any_of, negation
from portalazy._compiler.ir.monoids import Sum, TopK
from portalazy._compiler.ir.op_table import op_of
from portalazy._compiler.ir.program import Fold, Program, Sink, cost
from portalazy._compiler.ir.promotion import cast
from portalazy._compiler.ir.vector_ops import extract

TREE_NODE = graph.make("step", (), DType.INT64, 1, axes=COLUMN)  # The number of the node, which a kernel calls `j`.
_ROOT = graph.constant(1, DType.INT64)

_LOSSLESS = (interval_rules.unchanged, interval_rules.expand, interval_rules.concat, interval_rules.neg)
_WIDEST_SLICED_FEATURE = 16
# Costlier bounds on the values are left out, so that the conditions alone decide. A cut-off rules out most nodes by
# itself. Another condition, such as `i != j`, may rule out none.
_MOST_COST_BESIDE_CUT_OFF, _MOST_COST_BESIDE_CONDITIONS = 400, 4000
_FADING = frozenset(
    {"exp", "scaled_exp", "expm1", "pow", "sigmoid", "tanh", "erf", "relu", "minimum", "maximum", "clamp", "lt", "le"}
    | {"erfc", "ndtr", "log_ndtr", "bessel_k0", "bessel_k1"}
)


class ValueBounds(NamedTuple):
    """What is known about one of a sink's values. The first three have its width, or width 1; the rest are scalars."""

    low: Node
    high: Node
    magnitude: Node  # The greatest absolute value.
    peak: Node  # No less than the magnitude of any channel.
    unknown: Node  # It may be NaN, or an index may be bad. The fields above then mean nothing.
    nonfinite: Node  # It is unknown, or may be infinite.
    zero: Node  # It is surely 0 in every channel.


class Bounds(NamedTuple):
    excluded: Node  # Whether some condition is false for every column.
    # For each value of each sink. None for those that only say where a result goes or came from.
    sinks: tuple[tuple[ValueBounds | None, ...], ...]
    unbounded: tuple[Node, ...]  # The nodes that have no rule, or whose rule can say nothing.

    @property
    def values(self) -> list[ValueBounds]:
        return [value for sink in self.sinks for value in sink if value]

    @property
    def roots(self) -> list[Node]:
        """Every graph that says something."""
        return [self.excluded, *(field for value in self.values if not is_true(value.unknown) for field in value)]


def is_true(condition: Node) -> bool:
    """Whether a condition of the bounds holds whatever the inputs are."""
    return condition is TRUE


def is_false(condition: Node) -> bool:
    return condition is FALSE


def node_cost(program: Program, bounds: Bounds) -> int:
    """Roughly, the instructions for one row at one node of the tree, counting only what the sinks' tests read."""
    roots = [bounds.excluded]
    for sink, values in zip(program.sinks, bounds.sinks, strict=True):
        monoid = sink.monoid if isinstance(sink, Fold) else Sum()
        for position, value in enumerate(values):
            if value and (position or isinstance(monoid, Sum)):
                roots += value.magnitude, value.nonfinite
            elif value:
                roots += value.low if isinstance(monoid, TopK) and not monoid.largest else value.high, value.unknown
    return _cost(roots)


def _cost(roots: Iterable[Node]) -> int:
    nodes = graph.walk(roots, lambda node: bool(node.axes & COLUMN))
    return sum(node.width if node.op == "gather" else cost(node) for node in nodes)


def bounded_values(sink: Sink) -> list[Node | None]:
    """The sink's values, with None for a scatter's gathers, a selection's column numbers and a histogram's bins."""
    if isinstance(sink, Fold):
        count = 1 if sink.monoid.names_columns else sink.monoid.bounded_values or len(sink.values)
        return [value if k < count else None for k, value in enumerate(sink.values)]
    return [value if k % 2 else None for k, value in enumerate(sink.values)]


def without_checks(roots: Iterable[Node]) -> tuple[Node, ...]:
    """The same formulas, reporting no bad index. Entry 0 stands in for one, as it does until a kernel has reported."""
    return graph.rewrite(roots, lambda node, args: args[0] if node.op == "check" else graph.with_args(node, args))


def _validities(roots: Iterable[Node]) -> tuple[Node, ...]:
    """The conditions that the formulas' checks require."""
    return without_checks(node.args[1] for node in graph.walk(roots) if node.op == "check")


def _evaluated(program: Program) -> list[Node]:
    return [*program.conditions, *(value for sink in program.sinks for value in bounded_values(sink) if value)]


def candidate_features(program: Program) -> tuple[Node, ...]:
    """The largest parts of the Program that depend on the column alone, and then the tables that pairs look up.

    A box of `y ** 2 - y` is tighter than any bound from a box of `y`. Under `exact`, an operation gives the same bits
    in every kernel of a device, so another Program can compute the features. Where an operation loses nothing by its
    rule, its operand is taken instead: that is often an input, which needs no computing.
    """

    def is_opened(node: Node) -> bool:
        if node.axes != COLUMN:
            return bool(node.axes & COLUMN)
        is_short_slice = node.op == "extract" and node.args[0].width <= _WIDEST_SLICED_FEATURE
        return is_short_slice or op_of(node).interval in _LOSSLESS

    roots = [*without_checks(_evaluated(program)), *_validities(_evaluated(program))]
    reached = [*roots, *(arg for node in graph.walk(roots, is_opened) for arg in node.args)]
    by_column = (_as_number(node) for node in reached if node.axes == COLUMN and not is_opened(node))
    tables = (node.args[0] for node in reached if is_lookup(node) and node.axes == PAIR and node.dtype != DType.BOOL)
    return tuple(dict.fromkeys((*by_column, *tables)))


def is_lookup(node: Node) -> bool:
    """Whether the node reads a table. One of pair values is left out: to bound it would mean reading every pair."""
    return node.op == "gather" and not node.attr and node.args[0].attr.is_table and node.width == node.args[0].width


def _as_number(node: Node) -> Node:
    return cast(node, DType.FLOAT32) if node.dtype == DType.BOOL else node


def box_tables(features: Sequence[Node], first_slot: int, tree_node: Node = TREE_NODE) -> tuple[Node, ...]:
    """Each feature's box at `tree_node`, read from tables in consecutive slots. A table's box is that of its root."""

    def box(slot: int, feature: Node) -> Node:
        storage, node = (feature.dtype.label, tree_node) if feature.axes else (feature.attr.storage, _ROOT)
        return unchecked_gather(graph.table_input(slot, storage, 2 * feature.width), node, 2 * feature.width)

    return tuple(box(*each) for each in enumerate(features, first_slot))


def of(program: Program, features: Sequence[Node], boxes: Sequence[Node], ranges: Ranges | None = None) -> Bounds:
    """The Program's bounds. A feature's box holds its least values, and then its greatest.

    `ranges` may know the signs of numbers, which spares computing both ends of what they multiply.
    """
    intervals = Intervals(features, boxes, ranges or Ranges({}))

    def may_fail(roots: Iterable[Node]) -> Node:
        """Whether some pair may fail a check of these formulas. It must then be visited, for the call to raise."""
        return any_of(*(any_entry(negation(intervals.of(valid).low)) for valid in _validities(roots)))

    def of_value(value: Node) -> ValueBounds:
        return _value_bounds(intervals.of(*without_checks([value])), may_fail([value]))

    kept = all_of(*(any_entry(intervals.of(condition).high) for condition in without_checks(program.conditions)))
    excluded = _exact(negation(any_of(kept, may_fail(program.conditions))))
    sinks = tuple(tuple(of_value(value) if value else None for value in bounded_values(sink)) for sink in program.sinks)
    bounds = Bounds(excluded, sinks, tuple(intervals.unbounded))
    most = _MOST_COST_BESIDE_CONDITIONS
    if any(map(is_cut_off, program.conditions)):
        most = _MOST_COST_BESIDE_CUT_OFF if _may_fade(program) else 0
    if excluded.axes & COLUMN and node_cost(program, bounds) > _cost([excluded]) + most:
        nothing = {value: _value_bounds(interval.unbounded(value.low.dtype), TRUE) for value in bounds.values}
        sinks = tuple(tuple(nothing[value] if value else None for value in sink) for sink in sinks)
        return bounds._replace(sinks=sinks)
    return bounds


def is_cut_off(condition: Node) -> bool:
    """Whether the condition requires some float of the pair to be small."""
    tests = graph.walk([condition], lambda node: node.op in ("and", "lt", "le"))
    return any(test.op != "and" and test.args[0].axes == PAIR and test.args[0].dtype.is_float for test in tests)


def _may_fade(program: Program) -> bool:
    """Whether a pair may cease to matter well inside a cut-off. A power of the distance falls too slowly for that."""
    if not all(isinstance(fold.monoid, Sum) for fold in program.folds):
        return True
    in_conditions = set(graph.walk(program.conditions))
    nodes = graph.walk(program.values, lambda node: node.axes == PAIR and node not in in_conditions)
    return any(node.op in _FADING for node in nodes)


def _value_bounds(x: Interval, may_fail: Node) -> ValueBounds:
    if x.dtype == DType.BOOL:
        magnitude, peak, unknown = x.high, any_entry(x.high), may_fail
        is_zero = negation(peak)
    else:
        magnitude, unknown = x.magnitude, any_of(x.unknown, may_fail, interval_rules.may_wrap(x))
        peak = interval.over_entries(magnitude, "maximum")
        is_zero = interval.equal(peak, 0)
    nonfinite, zero = any_of(unknown, x.may_be_infinite), all_of(is_zero, negation(unknown))
    return ValueBounds(*map(_exact, (x.low, x.high, magnitude, peak, unknown, nonfinite, zero)))


def _exact(node: Node) -> Node:
    """The bound, marked so that no rewrite changes it. The rules count on each operation's own rounding."""
    return node if node.op == "constant" else interval.operation("exact", node)


class Intervals:
    """The interval of any node, given the features' boxes."""

    def __init__(self, features: Sequence[Node], boxes: Sequence[Node], ranges: Ranges) -> None:
        self._ranges = ranges
        self._known: dict[Node, Interval] = {}
        self.unbounded: list[Node] = []
        for feature, box in zip(features, boxes, strict=True):
            low, high = extract(box, 0, feature.width), extract(box, feature.width, feature.width)
            self._known[feature] = self._boxed(feature, low, high)
            if feature.op == "cast" and feature.args[0].dtype == DType.BOOL:
                self._known[feature.args[0]] = Interval(interval.differs(low, 0), interval.differs(high, 0))

    def assume(self, node: Node, bounds: Interval) -> None:
        """Take this interval for a node that varies with the column, in place of working it out."""
        self._known[node] = bounds

    def of(self, root: Node) -> Interval:
        for node in graph.walk([root], lambda node: bool(node.axes & COLUMN) and node not in self._known):
            rule, operands = op_of(node).interval, [self._operand(arg) for arg in node.args]
            found = self._known[node] = rule(node, *operands) if rule else interval.unbounded(node.dtype)
            if (not rule or found.unknown is TRUE) and not any(x.unknown is TRUE for x in operands):
                self.unbounded.append(node)
        return self._operand(root)

    def _operand(self, node: Node) -> Interval:
        if node not in self._known:
            self._known[node] = self._point(node)
        return self._known[node]

    def _boxed(self, feature: Node, low: Node, high: Node) -> Interval:
        """The interval of a feature. Its ends may be infinite, as for a log-weight of -inf or for padding."""
        if not feature.dtype.is_float:
            return Interval(low, high)
        total = interval.reduced(low, "add")  # A NaN under the node makes both ends NaN.
        return Interval(low, high, interval.differs(total, total), self._ranges.sign(feature))

    def _point(self, node: Node) -> Interval:
        if not node.dtype.is_float:
            return Interval(node, node)
        if node.op == "expand":
            return self._point(node.args[0])
        if node.op == "constant":
            value = float(node.attr)
            is_moderate = 2.0**-100 < abs(value) < 2.0**100  # The text may be out of its type's range.
            unknown, sign = TRUE if math.isnan(value) else FALSE, -1 if value < 0 else 1
            return Interval(node, node, unknown, sign, is_moderate or value == 0, is_moderate)
        is_moderate = self._ranges.exponent(node) < math.inf
        unknown = any_entry(interval.differs(node, node))
        return Interval(node, node, unknown, self._ranges.sign(node), is_moderate, is_moderate)
