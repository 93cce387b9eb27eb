"""The bounds that a kernel evaluates at each node of a tree: those that its conditions and each of its sinks need."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from portalazy._compiler.analysis import bounds, matmul, nan_rows, skipping
from portalazy._compiler.analysis.bounds import TREE_NODE, ValueBounds
from portalazy._compiler.analysis.ranges import Ranges
from portalazy._compiler.ir import graph, interval
from portalazy._compiler.ir.domains import unchecked_gather
from portalazy._compiler.ir.graph import COLUMN, Node
from portalazy._compiler.ir.interval import TRUE
from portalazy._compiler.ir.monoids import Product, ShiftedSum, Sum, TopK
from portalazy._compiler.ir.program import Fold, Program, Sink, program
from portalazy._compiler.ir.vector_ops import extract

# A longer sum of outer products is a matrix product over a tile's rows, which keeps no sum for each row to judge by.
_MOST_OUTER_SUMS_BY_ROW = 256


class TreeKey(NamedTuple):
    """What a kernel is told about the tree that it walks."""

    first_slot: int  # Where its boxes start: see `box_slots`.
    leaf: int  # The columns in a leaf.
    only_conditions: bool  # Whether every pair that the conditions keep must be computed.


class SinkBounds(NamedTuple):
    """What one sink needs to know about a node. The rule says what the `values` are.

    | Rule | Values |
    |---|---|
    | zeros | none: the sink only does without terms that are surely 0 |
    | sum | the greatest magnitude of a term |
    | exponentials | the greatest exponent, and the greatest magnitude of the weight if there is one |
    | selection | the best value, the least column number, and whether the row is NaN at every column |
    """

    rule: Literal["zeros", "sum", "exponentials", "selection"]
    doubt: Node  # A condition. Where it holds the values mean nothing, and the node may matter.
    values: tuple[Node, ...] = ()


@dataclass(frozen=True)
class NodeBounds:
    boxes: tuple[Node, ...]  # The tables that the rest reads, at the node `TREE_NODE`.
    excluded: Node  # Whether some condition is false for every column.
    sinks: tuple[SinkBounds, ...]  # For each sink of the Program; or none, if only the conditions can skip a node.
    promise: Node | None  # A scalar. Of two nodes, that with the greater promise is visited first.

    @property
    def roots(self) -> list[Node]:
        by_sink = (node for sink in self.sinks for node in (sink.doubt, *sink.values))
        return [*self.boxes, self.excluded, *by_sink, *filter(None, [self.promise])]

    def with_roots(self, roots: Sequence[Node]) -> "NodeBounds":
        """The same bounds as other graphs, one for each of `self.roots`."""
        rest = iter(roots)

        def taken(old: Sequence[Node]) -> tuple[Node, ...]:
            return tuple(next(rest) for _ in old)

        boxes, excluded = taken(self.boxes), next(rest)
        sinks = tuple(SinkBounds(sink.rule, next(rest), taken(sink.values)) for sink in self.sinks)
        return NodeBounds(boxes, excluded, sinks, next(rest, None))

    @property
    def as_program(self) -> Program:
        """A Program with the same `roots`, for the passes that take one. No kernel computes its sink."""
        return program(Fold(Sum(), tuple(self.roots)))

    def beside(self, formulas: Program) -> Program:
        """The Program with `as_program`'s sink after its own, for the passes that must see every input of a kernel."""
        return program(*formulas.sinks, *self.as_program.sinks, conditions=formulas.conditions)

    def apart_from(self, both: Program) -> tuple[Program, "NodeBounds"]:
        """The formulas and the bounds again, from what a pass has made of `beside`."""
        return program(*both.sinks[:-1], conditions=both.conditions), self.with_roots(both.sinks[-1].values)


def box_slots(original: Program, first_slot: int) -> range:
    """The slots of the features' boxes. The boxes of the `column_numbers` follow them."""
    return range(first_slot, first_slot + len(skipping.analyse(original).features))


def column_numbers(original: Program, first_slot: int) -> dict[int, Node]:
    """The inputs that give the selections their column numbers, each by the slot of its boxes."""
    selections = [fold for fold in original.folds if isinstance(fold.monoid, TopK)]
    if any(fold.counts_columns or fold.values[1].op != "input" for fold in selections):
        raise ValueError("A selection that walks a tree needs its column numbers as an input.")
    return dict(enumerate(dict.fromkeys(fold.values[1] for fold in selections), box_slots(original, first_slot).stop))


def of(original: Program, computed: Program, key: TreeKey, ranges: Ranges) -> NodeBounds:
    """The bounds of `computed`, which is the original or its scaled form, before any rewrite."""
    analysis = skipping.analyse(original)
    boxes = bounds.box_tables(analysis.features, key.first_slot)
    found = bounds.of(
        skipping.pair_counter(computed) if analysis.only_conditions else computed, analysis.features, boxes, ranges
    )
    number_boxes = {
        leaf: unchecked_gather(graph.table_input(slot, leaf.attr.storage, 2), TREE_NODE, 2)
        for slot, leaf in column_numbers(original, key.first_slot).items()
    }
    tables = tuple(box.args[0] for box in (*boxes, *number_boxes.values()))
    excluded = found.excluded
    if not has_checks(original):
        excluded = interval.any_of(excluded, nan_rows.fails_for_nan(computed.conditions))
    if key.only_conditions or analysis.only_conditions or any(bounds.is_true(value.unknown) for value in found.values):
        return NodeBounds(tables, excluded, (), None)

    by_sink = [(sink, list(filter(None, values))) for sink, values in zip(computed.sinks, found.sinks, strict=True)]
    sinks = tuple(_sink_bounds(sink, values, number_boxes) for sink, values in by_sink)
    if any(sink.doubt is TRUE for sink in sinks):
        return NodeBounds(tables, excluded, (), None)
    promises = (each for sink, (_, values) in zip(sinks, by_sink, strict=True) for each in _promise(sink, values))
    return NodeBounds(tables, excluded, sinks, next((each for each in promises if each.axes & COLUMN), None))


def _sink_bounds(sink: Sink, values: list[ValueBounds], number_boxes: dict[Node, Node]) -> SinkBounds:
    first, *weights = values
    if isinstance(sink, Fold) and isinstance(sink.monoid, TopK):
        best = first.high if sink.monoid.largest else first.low
        is_nan = nan_rows.is_always_nan(sink.values[0]) if sink.channels == 1 else interval.FALSE
        return SinkBounds("selection", first.unknown, (best, extract(number_boxes[sink.values[1]], 0, 1), is_nan))
    if isinstance(sink, Fold) and isinstance(sink.monoid, ShiftedSum):
        may_be_infinite = interval.any_entry(interval.equal(first.high, math.inf))
        doubt = interval.any_of(first.unknown, may_be_infinite, *(weight.nonfinite for weight in weights))
        return SinkBounds("exponentials", doubt, (first.high, *(weight.magnitude for weight in weights)))
    if isinstance(sink, Fold) and isinstance(sink.monoid, Product):
        return SinkBounds("zeros", TRUE)  # Every factor matters.
    if isinstance(sink, Fold) and isinstance(sink.monoid, Sum) and sink.dtype.is_float and keeps_sums_by_row(sink):
        return SinkBounds("sum", first.nonfinite, (first.magnitude,))
    return SinkBounds("zeros", interval.negation(interval.all_of(*(value.zero for value in values))))


def has_checks(formulas: Program) -> bool:
    """Whether a pair may have a bad index to report. Even a row whose result is settled must then visit it."""
    return any(node.op == "check" for node in formulas.nodes)


def keeps_sums_by_row(fold: Fold) -> bool:
    """Whether a kernel that walks a tree has this fold's state for each row, even if it then sums over the rows."""
    return not matmul.is_outer_sum(fold) or fold.channels <= _MOST_OUTER_SUMS_BY_ROW


def _promise(sink: SinkBounds, values: list[ValueBounds]) -> Iterator[Node]:
    """How much the sink may gain from a node. One that skips only zeros does as well in any order."""
    if sink.rule == "sum":
        yield values[0].peak
    elif sink.rule != "zeros":
        total = interval.reduced(sink.values[0], "add")
        yield total if sink.values[0] is values[0].high else interval.operation("exact", interval.negated(total))
