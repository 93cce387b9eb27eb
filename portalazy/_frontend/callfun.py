"""Matches the arguments of a routine's `callfun` with the arrays and floats that its formula was built from.

PyKeOps takes them in the order of its Python calls, which a graph does not remember: `s * K` and `K * s` both put `s`
last. So arguments are told apart by their shapes too, and where that leaves a doubt there is an error.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from portalazy._compiler import graph
from portalazy._compiler.graph import PAIR, UNIFORM, Node
from portalazy._frontend.formula import Formula
from portalazy._runtime.call import Number

_ADVICE = "Write the formula with placeholders, such as Vi(0, 3), or pass routine.variables with some entries replaced."


class Variable(NamedTuple):
    value: Any  # What its slot holds.
    leaf: Node


def variables_of(formulas: Sequence[Formula]) -> list[Variable]:
    """From left to right. A Python int is a constant, as in PyKeOps."""
    found: dict[int, Variable] = {}
    for formula in formulas:
        leaves = graph.inputs([formula.node])
        has_conditions = any(hasattr(term, "holds") for term in formula.frame.mask)
        if has_conditions or any(leaf.axes == PAIR or leaf.attr.is_table for leaf in leaves):
            raise TypeError("callfun takes no formula with a table, Vij or a lazy mask. Call the routine itself.")
        for leaf in leaves:
            value = formula.values[leaf.attr.slot]
            if not isinstance(value, Number) or isinstance(value.value, float):
                found.setdefault(id(value), Variable(value, leaf))
    return list(found.values())


def in_order(
    formulas: Sequence[Formula], variables: Sequence[Variable], own: Sequence[Any], arguments: Sequence[Any]
) -> list[Any]:
    """An argument for each variable. One that is the variable's `own` array, in its own place, stays there."""
    places = [place for place, argument in enumerate(arguments) if argument is not own[place]]
    widths = {place: variables[place].leaf.width for place in places}
    parameters = [place for place in places if variables[place].leaf.axes == UNIFORM]
    rank = max((argument.ndim for argument in arguments), default=0)
    given_points, ordered = [], list(arguments)
    for argument in (arguments[place] for place in places):
        length = argument.shape[-1] if argument.ndim else 1
        takers = [place for place in parameters if widths[place] == length and argument.ndim < max(rank, 2)]
        if len(takers) > 1:
            raise TypeError(f"callfun cannot tell apart the {len(takers)} parameters of length {length}. {_ADVICE}")
        if takers:
            ordered[takers[0]] = argument
            parameters.remove(takers[0])
        else:
            given_points.append(argument)

    # The graph has the order of the text unless an operation rearranged it, and the slots unless one operand is deeper.
    by_graph = tuple(place for place in places if variables[place].leaf.axes != UNIFORM)
    slots = [id(value) for formula in formulas for value in formula.values]
    by_slot = tuple(sorted(by_graph, key=lambda place: slots.index(id(variables[place].value))))
    orders = [
        order
        for order in {by_graph, by_slot}
        if [widths[place] for place in order] == [each.shape[-1] if each.ndim > 1 else 1 for each in given_points]
    ]
    if len(orders) != 1:
        shapes = ", ".join(str(tuple(argument.shape)) for argument in arguments)
        raise TypeError(f"callfun cannot tell which variables the arrays of shapes {shapes} stand for. {_ADVICE}")
    for place, argument in zip(orders[0], given_points, strict=True):
        ordered[place] = argument
    return ordered
