"""Decides from a Program alone whether its bounds could let a kernel skip pairs, and what a tree must then hold."""

from functools import cache
from typing import NamedTuple

from portalazy._compiler.analysis import bounds, coordinates
from portalazy._compiler.analysis.coordinates import Coordinates
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.domains import free_slot
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.ir.size_limits import MOST_COUNTED_ENTRIES

# Compiling longer bounds would take longer than skipping saves. They have several times the formula's nodes.
_MOST_NODES, _MOST_BOUND_OPERATIONS = 1500, 20_000
_TOO_LONG = "the formula is too long to bound"
_MOST_DIMENSIONS = 32  # A tree of a billion points has fewer levels, so it leaves further axes uncut.
_MOST_BOXED_VALUES = 1024
# A leaf holds a few dozen columns. Bounds that cost more than those pairs must rule out nearly all to gain anything.
_MOST_COST_IN_PAIRS = 32

_PARTS = {
    "gather": "a table with a value for each pair, or one with a placement",
    "recurrence": "soft-DTW",
    "contract": "a matrix product of integers",
}


class Skipping(NamedTuple):
    reason: str | None  # Why no pair can be skipped, in the user's words. None if some may be.
    features: tuple[Node, ...] = ()  # Of float32, float64 or int64. Those that do not vary with the column are tables.
    coordinates: Coordinates = Coordinates()
    unbounded: tuple[str, ...] = ()  # The parts of the formula that have no bound, in the user's words.
    cost: int = 0  # Roughly, the instructions for one row at one node of the tree.
    only_conditions: bool = False  # Whether all this describes the conditions alone, as the values have no bounds.


@cache
def analyse(whole: Program) -> Skipping:
    found = _analysed(whole, whole.pair_cost)
    if found.reason and coordinates.are_selective(whole.conditions):
        by_conditions = _analysed(pair_counter(whole), whole.pair_cost)
        return found if by_conditions.reason else by_conditions._replace(only_conditions=True)
    return found


def pair_counter(whole: Program) -> Program:
    """The Program that counts the pairs which the conditions of `whole` keep."""
    return program(Fold(Sum(), (graph.constant(1, DType.INT64),)), conditions=whole.conditions)


def _analysed(program: Program, pair_cost: int) -> Skipping:
    if sum(bool(node.axes & COLUMN) for node in program.nodes) > _MOST_NODES:
        return Skipping(_TOO_LONG)
    candidates = bounds.candidate_features(program)
    boxes = bounds.box_tables(candidates, free_slot(program))
    found = bounds.of(program, candidates, boxes)
    read = set(graph.walk(found.roots))
    features = tuple(feature for feature, box in zip(candidates, boxes, strict=True) if box in read)
    parts = tuple(dict.fromkeys(_PARTS.get(node.op, f"`{node.op}`") for node in found.unbounded))
    skipping = Skipping(
        None,
        features,
        coordinates.of(program, [each for each in features if each.axes]),
        parts,
        bounds.node_cost(program, found),
    )
    return skipping._replace(reason=_obstacle(found, skipping, pair_cost))


def _obstacle(found: bounds.Bounds, skipping: Skipping, pair_cost: int) -> str | None:
    if not found.excluded.axes & COLUMN and any(bounds.is_true(value.unknown) for value in found.values):
        return f"there is no bound for {' or '.join(skipping.unbounded) or 'NaN'}"
    ends = (end for value in found.values for end in (value.low, value.high))
    if any(not each.axes for each in skipping.features) and not any(
        end.axes & COLUMN for end in (found.excluded, *ends)
    ):
        return "a lookup is bounded by its whole table, which rules out no pair"
    if not skipping.features:
        return "the formula does not depend on the column"
    if (dimensions := sum(node.width for node in skipping.coordinates.columns)) > _MOST_DIMENSIONS:
        return f"the points have {dimensions} dimensions, and a tree helps with at most {_MOST_DIMENSIONS}"
    if (values := sum(feature.width for feature in skipping.features)) > _MOST_BOXED_VALUES:
        return f"each column has {values} values, and a tree bounds at most {_MOST_BOXED_VALUES}"
    if sum(min(node.width, MOST_COUNTED_ENTRIES) for node in graph.walk(found.roots)) > _MOST_BOUND_OPERATIONS:
        return _TOO_LONG
    if skipping.cost > _MOST_COST_IN_PAIRS * pair_cost:
        return f"a bound on the formula costs as much as {skipping.cost // pair_cost} pairs"
    return None
