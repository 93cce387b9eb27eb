"""An interval whose ends are graph nodes, and the constructors that build those ends.

The constructors take operands of one type, promote nothing, and fold what is known when the graph is built.
"""

import functools
import math
from dataclasses import dataclass, replace

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node, constant, make

FALSE, TRUE = constant(0, DType.BOOL), constant(1, DType.BOOL)

Ends = tuple[Node, Node]


@dataclass(frozen=True)
class Interval:
    """Bounds on each entry of a node, over a set of columns. An end of width 1 stands for every entry.

    A condition is an interval too: `low` says that it is surely true, and `high` that it may be true.
    """

    low: Node
    high: Node
    # A scalar condition: some entry may be NaN, or an integer may have wrapped round. No other field then means
    # anything. It is always FALSE for a condition.
    unknown: Node = FALSE
    # Facts that hold for every input, about the ends as well as the values.
    sign: int = 0  # 1 if nothing is negative, -1 if nothing is positive, and else 0.
    is_finite: bool = False
    is_nonzero: bool = False
    # Narrower intervals, one of which holds each value. They keep the gap that a jump, such as a periodic wrap, leaves.
    pieces: tuple[Ends, ...] = ()
    known_magnitude: Node | None = None  # A form of `magnitude` that is cheaper than the ends.

    @property
    def dtype(self) -> DType:
        return self.low.dtype

    @property
    def ends(self) -> Ends:
        return self.low, self.high

    @property
    def is_point(self) -> bool:
        return self.low is self.high

    @property
    def parts(self) -> list["Interval"]:
        """Each piece as an interval, or else the whole."""
        pieces = self.pieces or (self.ends,)
        return [replace(self, low=low, high=high, pieces=(), known_magnitude=None) for low, high in pieces]

    @property
    def magnitude(self) -> Node:
        """The greatest absolute value."""
        if self.sign:
            return self.high if self.sign > 0 else negated(self.low)
        if self.known_magnitude:
            return self.known_magnitude
        return operation("abs", self.low) if self.is_point else larger(negated(self.low), self.high)

    @property
    def least_magnitude(self) -> Node:
        """The least absolute value."""
        if self.sign:
            return self.low if self.sign > 0 else negated(self.high)
        distances = (larger(part.low, negated(part.high)) for part in self.parts)
        return larger(functools.reduce(smaller, distances), 0)

    @property
    def may_be_infinite(self) -> Node:
        """Whether any entry may be infinite, as a scalar condition."""
        if self.is_finite or not self.dtype.is_float:
            return FALSE
        return negation(less(over_entries(self.magnitude, "add"), math.inf))


def unbounded(dtype: DType) -> Interval:
    """The interval of a value about which nothing is known."""
    if dtype == DType.BOOL:
        return Interval(FALSE, TRUE)
    limit = math.inf if dtype.is_float else 2 ** (8 * dtype.size - 1) - 1
    return Interval(constant(-limit, dtype), constant(limit, dtype), TRUE)


def operation(name: str, first: Node, *others: Node | float, dtype: DType | None = None) -> Node:
    """An elementwise operation. Numbers take the type of `first`, as the result does unless `dtype` is given."""
    args = (first, *(_typed(other, first) for other in others))
    return make(name, args, first.dtype if dtype is None else dtype, max(arg.width for arg in args))


def _typed(operand: Node | float, model: Node) -> Node:
    return operand if isinstance(operand, Node) else constant(operand, model.dtype)


plus, minus, times = (functools.partial(operation, name) for name in ("add", "sub", "mul"))
less, at_most, equal, differs = (
    functools.partial(operation, name, dtype=DType.BOOL) for name in ("lt", "le", "eq", "ne")
)


def negated(x: Node) -> Node:
    if x.op == "neg":
        return x.args[0]
    if x.op == "sub":
        return minus(x.args[1], x.args[0])
    if x.op == "constant" and x.dtype.is_float:
        return constant(-float(x.attr), x.dtype)
    return operation("neg", x)


def select(condition: Node, a: Node, b: Node) -> Node:
    if condition is TRUE or a is b:
        return a
    return b if condition is FALSE else operation("where", condition, a, b, dtype=a.dtype)


def smaller(a: Node, b: Node | float) -> Node:
    """The lesser of two ends. Unlike `minimum` it need not pass NaN on, so it takes one instruction."""
    b = _typed(b, a)
    return all_of(a, b) if a.dtype == DType.BOOL else select(less(a, b), a, b)


def larger(a: Node, b: Node | float) -> Node:
    b = _typed(b, a)
    return any_of(a, b) if a.dtype == DType.BOOL else select(less(b, a), a, b)


def negation(condition: Node) -> Node:
    if condition.op == "constant":
        return TRUE if condition is FALSE else FALSE
    return condition.args[0] if condition.op == "not" else operation("not", condition)


def any_of(*conditions: Node) -> Node:
    return _joined("or", FALSE, conditions)


def all_of(*conditions: Node) -> Node:
    return _joined("and", TRUE, conditions)


def _joined(name: str, neutral: Node, conditions: tuple[Node, ...]) -> Node:
    if negation(neutral) in conditions:
        return negation(neutral)
    # Those that vary least come first, so that a kernel joins them outside its inner loop.
    terms = sorted(dict.fromkeys(each for each in conditions if each is not neutral), key=lambda each: each.axes)
    return functools.reduce(functools.partial(operation, name), terms) if terms else neutral


def any_entry(condition: Node) -> Node:
    """Whether the condition holds in some entry of its vector."""
    if condition.width == 1:
        return condition
    ones = select(condition, constant(1, DType.FLOAT32), constant(0, DType.FLOAT32))
    return differs(reduced(ones, "add"), 0)


def reduced(x: Node, combine: str) -> Node:
    return x if x.width == 1 else make("reduce", (x,), x.dtype, 1, combine)


def repeated(x: Node, width: int) -> Node:
    return x if x.width == width else make("expand", (x,), x.dtype, width)


def over_entries(magnitudes: Node, combine: str) -> Node:
    """A scalar that is no less than any entry, by `add` or by `maximum`.

    The factors of a product are reduced apart, so that `K * b_j` takes one multiplication for each row.
    """
    scalars: dict[Node, Node] = {}
    for node in graph.walk([magnitudes], lambda node: node.op == "mul" and node.width > 1):
        scalars[node] = times(*(scalars.get(arg) or reduced(arg, combine) for arg in node.args))
    return scalars.get(magnitudes) or reduced(magnitudes, combine)
