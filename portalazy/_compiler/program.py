"""A Program is what one kernel computes: folds of formulas over the columns of each row."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING

from portalazy._compiler import graph
from portalazy._compiler.dtypes import DType
from portalazy._compiler.graph import COLUMN, NUMBER, Node
from portalazy._compiler.ops import OPS

if TYPE_CHECKING:
    from portalazy._compiler.monoids.base import Field, Monoid


@dataclass(frozen=True)
class Fold:
    """A monoid over the columns. Each entry of the first value is a channel, reduced apart from the others."""

    monoid: Monoid
    values: tuple[Node, ...]
    keeps_rows: bool = True  # Only a sum can also run over the rows, as a parameter's gradient does.

    @property
    def channels(self) -> int:
        return self.values[0].width

    @property
    def dtype(self) -> DType:
        return self.values[0].dtype

    @cached_property
    def state(self) -> tuple[Field, ...]:
        return self.monoid.state(self)

    @cached_property
    def results(self) -> tuple[Field, ...]:
        return self.monoid.results(self)


@dataclass(frozen=True, eq=False)
class Program:
    """Make one with `program`, so that equal Programs are one object and quick to look up.

    Its inputs are slots. An array in a slot has the shape (..., points, width), with one point if it is uniform;
    a result has the shape (..., rows, slots * channels).
    """

    folds: tuple[Fold, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        return graph.walk(value for fold in self.folds for value in fold.values)

    @cached_property
    def inputs(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "input"]

    @cached_property
    def array_slots(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(leaf.attr.slot for leaf in self.inputs if leaf.attr.storage != NUMBER))

    @cached_property
    def uses_float64(self) -> bool:
        return any(node.dtype == DType.FLOAT64 for node in self.nodes)

    @cached_property
    def has_totals(self) -> bool:
        return not all(fold.keeps_rows for fold in self.folds)

    @cached_property
    def row_bytes(self) -> int:
        """The size of one row's results."""
        return sum(field.slots * fold.channels * field.dtype.size for fold in self.folds for field in fold.results)

    @cached_property
    def pair_cost(self) -> int:
        """Roughly, the instructions spent on each pair."""
        formula = sum(cost(node) for node in self.nodes if node.axes & COLUMN)
        return formula + sum(fold.monoid.cost * max(value.width for value in fold.values) for fold in self.folds)


@cache
def program(*folds: Fold) -> Program:
    return Program(folds)


def cost(node: Node) -> int:
    if node.op == "contract":
        return int(node.width * node.attr.inner)
    if node.op == "reduce":
        return node.args[0].width
    return OPS[node.op].cost * node.width if node.op in OPS else 0
