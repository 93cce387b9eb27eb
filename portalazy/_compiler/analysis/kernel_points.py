"""Tells the points of a sum's formula from its weights.

The formula is a polynomial in its *weights*, which belong to one row or to one column. Whatever else it reads of a row
or a column is that point's *coordinates*. In `exp(-|x_i - y_j|²) * b_j`, those are `x_i` and `y_j`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, UNIFORM, Node
from portalazy._compiler.ir.ops import add, div, exp, mul, neg

MOST_DIMENSIONS = 3

MARKERS = frozenset({"exact", "rounded", "estimate", "frozen"})
_POLYNOMIAL = MARKERS | {"add", "sub", "mul", "neg", "square", "contract", "extract", "concat", "expand", "permute"}


class Points(NamedTuple):
    """Nodes that depend on the row alone, or on the column alone."""

    rows: tuple[Node, ...]  # The coordinates. Those that the formula subtracts from the columns' come first.
    columns: tuple[Node, ...]
    in_kernel: frozenset[Node]  # The coordinates, and the functions of them that are not to be taken for weights.

    @property
    def dimensions(self) -> int:
        return max(_width(self.rows), _width(self.columns))


def find(values: Sequence[Node], conditions: Sequence[Node]) -> Points:
    """The fewest coordinates that were found for these formulas. They may be none, or over `MOST_DIMENSIONS`."""
    nodes = _pair_nodes([*conditions, *values])
    inside = [*(each for each in conditions if each.axes == PAIR), *(arg for node in nodes for arg in _opaque(node))]
    needed = _per_point(inside)
    subtracted = _per_point(node for node in nodes if node.op == "sub" and {a.axes for a in node.args} == {ROW, COLUMN})
    rows, columns = (
        _coordinates([n for n in needed if n.axes == axes], [n for n in subtracted if n.axes == axes])
        for axes in (ROW, COLUMN)
    )
    return Points(rows[0], columns[0], frozenset((*rows[0], *rows[1], *columns[0], *columns[1])))


def _coordinates(needed: list[Node], subtracted: list[Node]) -> tuple[tuple[Node, ...], list[Node]]:
    """One side's coordinates, and the functions of them that belong to the kernel.

    A difference of points stays in the kernel if it can. As weights, `x_i` and `y_j` would cancel far from the origin.
    """
    sources = set(_arrays(needed))
    related = [node for node in subtracted if not needed or sources.issuperset(_arrays([node]))]
    wanted = list(dict.fromkeys((*related, *needed)))
    for coordinates in (wanted, _arrays(wanted)):
        if _width(coordinates) <= MOST_DIMENSIONS and all(node.dtype.is_float for node in coordinates):
            return tuple(coordinates), wanted
    return tuple(min(needed, _arrays(needed), key=_width) or wanted), needed


def _opaque(node: Node) -> Sequence[Node]:
    """The operands in which a pair's operation is not a polynomial. One point's divisor or condition is a weight."""
    if node.op in _POLYNOMIAL or (node.op, node.attr) == ("reduce", "add"):
        return ()
    if node.op == "cast" and node.dtype.is_float and node.args[0].dtype.is_float:
        return ()
    if node.op in ("div", "where", "gate"):
        operand = node.args[1 if node.op == "div" else 0]
        return (operand,) if operand.axes == PAIR and node.op != "gate" else ()
    return node.args


def _pair_nodes(roots: Iterable[Node]) -> list[Node]:
    return graph.walk(roots, lambda node: node.axes == PAIR)


def _per_point(roots: Iterable[Node]) -> list[Node]:
    """The largest parts of these formulas that depend on one point."""
    roots = list(roots)
    reached = (*roots, *(arg for node in _pair_nodes(roots) for arg in node.args))
    found = (node.args[0] if node.op == "expand" else node for node in reached if node.axes in (ROW, COLUMN))
    return list(dict.fromkeys(found))


def _arrays(nodes: Iterable[Node]) -> list[Node]:
    return [leaf for leaf in graph.inputs(nodes) if leaf.axes]


def _width(nodes: Iterable[Node]) -> int:
    return sum(node.width for node in nodes)


def with_weights_outside(roots: Iterable[Node]) -> tuple[Node, ...]:
    """The formulas with `exp(a_j + s)` as `exp(a_j) * exp(s)`, and `n / (a_j * s)` as `n / a_j / s`.

    That makes a weight of `a_j`. It may overflow where the original does not, so its results need checking.
    """

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "exp" and node.axes == PAIR:
            parts = _by_axes(args[0])
            result = exp(parts.pop(PAIR)) if PAIR in parts else None
            for part in parts.values():
                result = exp(part) if result is None else mul(result, exp(part))
            if result is not None and result.width == node.width:
                return result
        if node.op == "div" and args[1].op == "mul" and args[1].axes == PAIR:
            numerator, divisors = args[0], [args[1]]
            while divisors:
                if (divisor := divisors.pop()).op == "mul" and divisor.axes == PAIR:
                    divisors += divisor.args
                else:
                    numerator = div(numerator, divisor)
            return numerator
        return graph.with_args(node, args)

    return graph.rewrite(roots, rule)


def _by_axes(total: Node) -> dict[int, Node]:
    """The terms of a sum, added up by the axes that they vary over."""

    def is_linear(node: Node) -> bool:
        scaled = (node.op == "div" and not node.args[1].axes) or (
            node.op == "mul" and not all(arg.axes for arg in node.args)
        )
        return node.axes == PAIR and (scaled or node.op in ("add", "sub", "neg"))

    found: dict[Node, dict[int, Node]] = {}

    def terms(node: Node) -> dict[int, Node]:
        return found.get(node) or {node.axes if node.axes != UNIFORM else PAIR: node}

    for node in graph.walk([total], is_linear):
        if node.op in ("add", "sub"):
            found[node] = dict(terms(node.args[0]))
            for axes, term in terms(node.args[1]).items():
                signed = neg(term) if node.op == "sub" else term
                found[node][axes] = add(found[node][axes], signed) if axes in found[node] else signed
        else:
            varying = next(arg for arg in node.args if arg.axes)
            found[node] = {
                axes: graph.with_args(node, tuple(term if arg is varying else arg for arg in node.args))
                for axes, term in terms(varying).items()
                if term.width == varying.width
            }
            if len(found[node]) < len(terms(varying)):
                del found[node]
    return dict(terms(total))
