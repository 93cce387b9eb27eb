"""A Program is what one kernel computes: formulas over all pairs, and the sinks that reduce or scatter their values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from portalazy._compiler.ir import graph, half_types, size_limits
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, NUMBER, PAIR, ROW, UNIFORM, Node
from portalazy._compiler.ir.monoids import Field, Monoid, PairList
from portalazy._compiler.ir.op_table import op_of


@dataclass(frozen=True)
class Fold:
    """A sink that reduces its values with a monoid. Each entry of the first value is a channel, reduced by itself."""

    monoid: Monoid
    values: tuple[Node, ...]
    # The axis that the result keeps. Only a sum can keep COLUMN, or neither (UNIFORM), as a parameter's gradient does.
    # A "sum" that keeps both (PAIR) stores each pair's value. Only transforms/batch_to_rows.py makes one.
    keeps: int = ROW
    keeps_batch: bool = True  # A UNIFORM sum may run over the batch too; its result's batch axes then have size 1.
    finishes: bool = True  # If not, its results are its state, to be merged with that of other pairs.
    # Batch axes, counted from the last, that a gradient's sum also runs over. No kernel does that: see
    # torch/_autograd/launching.py.
    summed_axes: tuple[int, ...] = ()
    # Axes of the result (*batch, points, channels), counted from the last, that the caller goes on to add up. A
    # tolerance must hold for that sum, which may cancel. Nothing else reads this.
    added_axes: tuple[int, ...] = ()

    @property
    def is_total(self) -> bool:
        """Whether the user gets only its sum over all pairs, be it the kernel or the caller that adds up the rows."""
        return self.keeps == UNIFORM or -2 in self.added_axes

    @property
    def channels(self) -> int:
        return self.monoid.channels(self.values)

    @property
    def dtype(self) -> DType:
        return self.values[0].dtype

    @property
    def counts_columns(self) -> bool:
        """Whether the results hold column indices that come from the loop counter, and not from a second value."""
        return self.monoid.names_columns and len(self.values) == 1

    @cached_property
    def state(self) -> tuple[Field, ...]:
        return self.monoid.state(self.values)

    @cached_property
    def results(self) -> tuple[Field, ...]:
        return self.monoid.results(self.values) if self.finishes else self.state

    def leading_shape(self, batch: Sequence[int], rows: int, columns: int) -> tuple[int, ...]:
        """The (*batch, points) of its results in a call of this size. An axis that is summed over has size 1."""
        axes = enumerate(batch, -len(batch))
        kept = [size if self.keeps_batch and axis not in self.summed_axes else 1 for axis, size in axes]
        return *kept, {ROW: rows, COLUMN: columns, PAIR: rows * columns}.get(self.keeps, 1)

    def result_shapes(self, batch: Sequence[int], rows: int, columns: int) -> list[tuple[int, ...]]:
        """The shape of each result in a call of this size."""
        leading = self.leading_shape(batch, rows, columns)
        return [field.buffer(leading, self.channels)[0] for field in self.results]


@dataclass(frozen=True)
class Scatter:
    """A sink that adds each pair's values to the table entries that some gathers read: the gradient of those gathers.

    The result has the table's shape.
    """

    values: tuple[Node, ...]  # A gather, which is not evaluated, and its value; then the next gather, and so on.

    @property
    def additions(self) -> list[tuple[Node, Node]]:
        """Each gather, with the value to add at its entry."""
        return list(zip(self.values[::2], self.values[1::2], strict=True))

    @property
    def table(self) -> Node:
        return self.values[0].args[0]

    def is_exclusive(self, batch_axes: tuple[bool, ...]) -> bool:
        """Whether no two pairs add to one entry. `batch_axes` says which of the call's batch axes the table has."""
        return len(self.values) == 2 and bool(self.values[0].attr) and all(batch_axes)


Sink = Fold | Scatter


@dataclass(frozen=True, eq=False)
class Program:
    """Sinks, and the conditions under which a pair reaches them.

    Make one with `program`, so that equal Programs are one object and quick to look up.

    Its inputs are slots. An array in a slot has the shape (..., points, width), with one point if it is uniform; a
    result has the shape (..., rows, slots * channels). The folds' results come first, and then the scatters'.
    """

    sinks: tuple[Sink, ...]
    conditions: tuple[Node, ...]  # A pair reaches the sinks only if all of these hold.

    @cached_property
    def folds(self) -> list[Fold]:
        return [sink for sink in self.sinks if isinstance(sink, Fold)]

    @cached_property
    def scatters(self) -> list[Scatter]:
        return [sink for sink in self.sinks if isinstance(sink, Scatter)]

    @property
    def values(self) -> list[Node]:
        return [value for sink in self.sinks for value in sink.values]

    def with_values(self, values: Iterable[Node]) -> Program:
        """The same sinks over other formulas, one for each of `self.values`."""
        rest = iter(values)
        sinks = (replace(sink, values=tuple(next(rest) for _ in sink.values)) for sink in self.sinks)
        return program(*sinks, conditions=self.conditions)

    @property
    def roots(self) -> list[Node]:
        return [*self.conditions, *self.values]

    def with_roots(self, roots: Iterable[Node]) -> Program:
        """The same sinks over other conditions and values, one for each of `self.roots`."""
        roots, count = tuple(roots), len(self.conditions)
        return program(*self.sinks, conditions=roots[:count]).with_values(roots[count:])

    def with_replaced(self, replacements: Mapping[Node, Node]) -> Program:
        """The same sinks and conditions, with some nodes replaced by others."""
        return self.with_roots(graph.substitute(self.roots, replacements)) if replacements else self

    def rewritten(self, rule: graph.Rule) -> Program:
        """The same sinks and conditions, with `rule` applied to every node: see `graph.rewrite`."""
        return self.with_roots(graph.rewrite(self.roots, rule))

    def result_shapes(self, batch: Sequence[int], rows: int, columns: int) -> list[tuple[int, ...]]:
        """The shapes of the folds' results in a call of this size. A scatter's result has its table's shape."""
        return [shape for fold in self.folds for shape in fold.result_shapes(batch, rows, columns)]

    @cached_property
    def results(self) -> list[Field]:
        tables = [Field("table", scatter.table.dtype) for scatter in self.scatters]
        listed = [Field("listed", DType.INT32, differentiable=False)] * self.lists_pairs
        return [field for fold in self.folds for field in fold.results] + tables + listed

    @cached_property
    def lists_pairs(self) -> bool:
        """Whether its sink is a `PairList`, so that the length of its last result depends on the data."""
        return any(isinstance(fold.monoid, PairList) for fold in self.folds)

    @cached_property
    def tables(self) -> set[Node]:
        """The inputs that gathers read."""
        return {node.args[0] for node in self.nodes if node.op == "gather"}

    @cached_property
    def constant_slots(self) -> tuple[int, ...]:
        """The slots that the user wants in constant memory."""
        return tuple(leaf.attr.slot for leaf in self.inputs if leaf.attr.placement == "constant")

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, arguments first. This raises if the Program is too large to compile."""
        nodes = graph.walk(self.roots)
        size_limits.check_width(max((root.width for root in self.roots), default=1))
        size_limits.check_operations(sum(min(node.width, size_limits.MOST_COUNTED_ENTRIES) for node in nodes))
        return nodes

    @cached_property
    def inputs(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "input"]

    @cached_property
    def array_slots(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(leaf.attr.slot for leaf in self.inputs if leaf.attr.storage != NUMBER))

    @cached_property
    def half_type(self) -> str | None:
        """ "float16" or "bfloat16" if users get the results in that type, although the kernel computes in float32."""
        return half_types.half_type(self.values)

    @cached_property
    def uses_float64(self) -> bool:
        return any(node.dtype == DType.FLOAT64 for node in self.nodes)

    @cached_property
    def has_totals(self) -> bool:
        """Whether a fold sums over all pairs."""
        return any(fold.keeps == UNIFORM for fold in self.folds)

    @cached_property
    def column_bytes(self) -> int:
        """The size of one column's results."""
        return sum(fold.channels * fold.dtype.size for fold in self.folds if fold.keeps == COLUMN)

    @cached_property
    def row_bytes(self) -> int:
        """The size of one row's results."""
        folds = [fold for fold in self.folds if fold.keeps == ROW]
        return sum(field.slots * fold.channels * field.dtype.size for fold in folds for field in fold.results)

    @cached_property
    def total_bytes(self) -> int:
        """The size of the sums over all pairs."""
        return sum(fold.channels * fold.dtype.size for fold in self.folds if fold.keeps == UNIFORM)

    @cached_property
    def row_cost(self) -> int:
        """Roughly, the instructions spent on each row. Moving one value in or out costs a few dozen."""
        formula = sum(32 * node.width if node.op == "input" else cost(node) for node in self.nodes if node.axes == ROW)
        return formula + 8 * self.row_bytes

    @cached_property
    def pair_cost(self) -> int:
        """Roughly, the instructions spent on each pair."""
        formula = sum(cost(node) for node in self.nodes if node.axes & COLUMN) + sum(
            20 * len(scatter.values) for scatter in self.scatters
        )
        return formula + sum(fold.monoid.cost * max(value.width for value in fold.values) for fold in self.folds)


def program(*sinks: Sink, conditions: tuple[Node, ...] = ()) -> Program:
    """The unique Program with these sinks and conditions."""
    key = sinks, conditions
    return _INTERNED.get(key) or _INTERNED.setdefault(key, Program(*key))  # A `cache` would give racing threads two.


_INTERNED: dict[tuple[tuple[Sink, ...], tuple[Node, ...]], Program] = {}


def cost(node: Node) -> int:
    """Roughly, the instructions that compute a node from its operands."""
    op = op_of(node)
    return op.node_cost(node) if op.node_cost else op.cost * node.width
