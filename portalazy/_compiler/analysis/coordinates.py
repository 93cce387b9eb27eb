"""Finds the coordinates by which to sort rows and columns, so that a formula's bounds are tight on runs of them.

Any order gives the right result, so these are heuristics. They look for the places where a row's value meets a
column's, and prefer those that decide whether a pair matters.
"""

import itertools
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from portalazy._compiler.analysis.bounds import bounded_values, without_checks
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, UNIFORM, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.op_facts import Kind, Trait, Zero
from portalazy._compiler.ir.op_table import has_trait, op_of
from portalazy._compiler.ir.program import Program

# The operations in which a row meets a column, best first. A sum comes last, since it mostly joins two potentials.
_MEETINGS = (("sub", "lt", "le"), ("mul", "div", "contract"), ("add",))


class Coordinates(NamedTuple):
    """Nodes that depend on the row alone, or on the column alone."""

    rows: tuple[Node, ...] = ()
    columns: tuple[Node, ...] = ()
    # Labels that must be equal for a pair to matter. Points are sorted by these first.
    row_keys: tuple[Node, ...] = ()
    column_keys: tuple[Node, ...] = ()


def of(program: Program, features: Sequence[Node]) -> Coordinates:
    """The operands of the Program's differences, or else of its products, or else the features themselves."""
    conditions = without_checks(program.conditions)
    values = without_checks(value for sink in program.sinks for value in bounded_values(sink) if value)
    ranked = without_checks(sink.values[0] for sink in program.folds if not isinstance(sink.monoid, Sum))
    nodes = _pair_nodes([*conditions, *values])
    boxed = set(features)
    meetings = [node for node in nodes if _meets(node) and not boxed.isdisjoint(graph.walk([_operand(node, COLUMN)]))]
    keys = [node for node in meetings if node.op in ("eq", "ne") and _is_key(node, conditions + values, nodes)]

    nonlinear = (arg for node in nodes if _can_switch_off(node) for arg in node.args)
    deciding = _pair_nodes([*conditions, *ranked, *nonlinear, *(node for node in nodes if _is_comparison(node))])
    lengths = graph.walk(filter(_is_even, deciding), lambda node: node.axes == PAIR and node.op != "contract")
    masking = set(_pair_nodes(conditions))
    places = masking.intersection(lengths), masking, set(lengths), set(deciding)
    for names, place in itertools.product(_MEETINGS, places):
        if found := [node for node in meetings if node.op in names and node in place]:
            return Coordinates(*_sides(found), *_sides(keys))
    row_keys, column_keys = _sides(keys)
    return Coordinates((), () if keys else tuple(features), row_keys, column_keys)


def are_selective(conditions: Sequence[Node]) -> bool:
    """Whether the conditions test a distance or equal labels, and so are likely to keep few pairs."""
    nodes = _pair_nodes(conditions)
    return any(
        _is_even(node) or (node.op == "eq" and _meets(node) and _is_key(node, conditions, nodes)) for node in nodes
    )


def _pair_nodes(roots: Iterable[Node]) -> list[Node]:
    return graph.walk(roots, lambda node: node.axes == PAIR)


def _meets(node: Node) -> bool:
    return sorted(arg.axes for arg in node.args) == [ROW, COLUMN]


def _operand(meeting: Node, axes: int) -> Node:
    operand = next(arg for arg in meeting.args if arg.axes == axes)
    while operand.op in ("expand", "exact"):
        operand = operand.args[0]
    return operand


def _sides(meetings: list[Node]) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    rows, columns = (tuple(dict.fromkeys(_operand(node, axes) for node in meetings)) for axes in (ROW, COLUMN))
    return rows, columns


def _is_comparison(node: Node) -> bool:
    return op_of(node).kind is Kind.COMPARISON


def _can_switch_off(node: Node) -> bool:
    """Whether the operation can make a large operand's pair negligible, as no polynomial does."""
    return op_of(node).kind is Kind.REAL or node.op in ("relu", "minimum", "maximum", "clamp")


def _is_even(node: Node) -> bool:
    return node.op in ("square", "abs", "hypot") or (node.op == "mul" and node.args[0] is node.args[1])


class _Unequal(Enum):
    """What a node is for a pair whose labels differ."""

    OFF = auto()  # False, zero, or a fixed value in place of the formula.
    ON = auto()  # True, or a multiple of it.


def _is_key(test: Node, roots: Sequence[Node], nodes: list[Node]) -> bool:
    """Whether unequal labels switch a pair off. In `i != j` they do not, and sorting by those scatters points."""
    states = {test: _Unequal.OFF if test.op == "eq" else _Unequal.ON}
    for node in nodes:
        if node is not test and (state := _state(node, [states.get(arg) for arg in node.args])):
            states[node] = state
    return any(states.get(root) is _Unequal.OFF for root in roots)


def _state(node: Node, operands: list[_Unequal | None]) -> _Unequal | None:
    off, on = _Unequal.OFF, _Unequal.ON
    if not any(operands):
        return None
    if node.op == "not":
        return on if operands[0] is off else off
    if node.op == "where":
        branches = {on: (1,), off: (2,), None: (1, 2)}[operands[0]]
        return off if all(operands[k] is off or node.args[k].axes == UNIFORM for k in branches) else None
    if node.op == "or":
        return on if on in operands else off if None not in operands else None
    if op_of(node).zero is Zero.ANY and off in operands:
        return off
    varying = {state for state, arg in zip(operands, node.args, strict=True) if arg.axes != UNIFORM}
    if has_trait(node, Trait.LINEAR) and on in operands and None in varying:
        return off  # A penalty, as in `D + 1e9 * (a != b)`.
    if node.op == "sub" and node.args[0].axes == UNIFORM and node.args[1].op == "cast":
        return on if operands[1] is off else off  # `1 - (a == b)`.
    if _is_comparison(node) or (node.dtype == DType.BOOL and None in operands):
        return None
    return operands[0] if node.op == "div" else varying.pop() if len(varying) == 1 else None
