"""Lists the arrays and floats that a formula was built from, in the order in which a routine's `callfun` takes them.

That is PyKeOps's order: a method's own tensor comes ahead of its arguments, so `s * K` and `K * s` both put an array
`s` last. The graph does not record that order, so each lazy tensor does, in `_sources`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import PAIR, Node
from portalazy._frontend.inputs.patterns import conditions_of
from portalazy._runtime.call import Number

_ADVICE = "Write the formula with placeholders, such as Vi(0, 3)."


class Variable(NamedTuple):
    value: Any  # What its slot holds.
    leaf: Node
    rank: int  # Variables of equal rank are in no known order.


def variables_of(lazies: Sequence[Any]) -> list[Variable]:
    """The variables of these lazy tensors, in PyKeOps's order. As there, a Python int is a constant and no variable."""
    found: dict[int, tuple[Any, Node]] = {}
    for formula in (lazy._formula for lazy in lazies):
        leaves = graph.inputs([formula.node])
        if conditions_of([formula]) or any(leaf.axes == PAIR or leaf.attr.is_table for leaf in leaves):
            raise TypeError("callfun takes no formula with a table, Vij or a lazy mask. Call the routine itself.")
        read = {leaf.attr.slot for leaf in leaves}
        unread = (value for slot, value in enumerate(formula.values) if slot not in read)
        if any(isinstance(value, lazies[0]._library.array_type) for value in unread):
            raise TypeError(f"callfun cannot replace an array that has dropped out, as from a derivative. {_ADVICE}")
        for leaf in leaves:
            value = formula.values[leaf.attr.slot]
            if not isinstance(value, Number) or isinstance(value.value, float):
                found.setdefault(id(value), (value, leaf))
    ranks: dict[int, int] = {}
    for rank, values in enumerate(_flattened([getattr(lazy, "_sources", ()) for lazy in lazies])):
        for value in values:
            ranks.setdefault(id(value), rank)
    if not ranks.keys() >= found.keys():
        ranks = dict.fromkeys(found, 0)
    return sorted((Variable(*found[key], ranks[key]) for key in found), key=lambda variable: variable.rank)


def _flattened(sources: list[Any]) -> Iterator[tuple[Any, ...]]:
    """The tuples in nested lists, from left to right. A list that is shared is entered once."""
    waiting, seen = [sources], set()
    while waiting:
        part = waiting.pop()
        if isinstance(part, tuple):
            yield part
        elif id(part) not in seen:
            seen.add(id(part))
            waiting += reversed(part)


def check_order(replaced: Sequence[Variable]) -> None:
    """Raise if the order of the variables that `callfun` is to replace is not known."""
    if max(Counter(variable.rank for variable in replaced).values(), default=0) > 1:
        raise TypeError(
            "callfun cannot tell which arrays stand for which variables, since the formula has been pickled, sliced or "
            f"built by a function that PyKeOps lacks. {_ADVICE}"
        )
