"""What is known at compile time about the sign and the size of a node's values.

A kernel is compiled for the `size_class` of each number and parameter that matters, and serves all values of that
class. Sizes are binary exponents.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import SIGNIFICANT_BITS, DType
from portalazy._compiler.ir.graph import NUMBER, UNIFORM, Node
from portalazy._compiler.ir.op_facts import Trait
from portalazy._compiler.ir.op_table import has_trait, op_of
from portalazy._compiler.ir.program import Program

# The size classes. All but UNKNOWN promise a moderate size, from 2^-30 to 2^30. An array's class leaves out the sign,
# so that a learned parameter can cross zero without a new kernel.
UNKNOWN, POSITIVE, NEGATIVE, MODERATE = 0, 1, -1, 2
_MODERATE_EXPONENT = 30
_SMALLEST, _LARGEST = 2.0**-_MODERATE_EXPONENT, 2.0**_MODERATE_EXPONENT


class Format(NamedTuple):
    """The precision and the range of a float type."""

    digits: int
    largest: int  # Numbers from 2^-largest to 2^largest are normal, and so are their reciprocals.


FORMATS = {
    DType.FLOAT32: Format(SIGNIFICANT_BITS["float32"], 126),
    DType.FLOAT64: Format(SIGNIFICANT_BITS["float64"], 1022),
}


def size_class(number: float) -> int:
    """POSITIVE or NEGATIVE for a number of moderate size, and UNKNOWN for any other."""
    return POSITIVE if _SMALLEST <= number <= _LARGEST else NEGATIVE if _SMALLEST <= -number <= _LARGEST else UNKNOWN


def array_class(array: NDArray[Any]) -> int:
    """MODERATE if every entry has a moderate size, or else UNKNOWN."""
    if array.size == 1:
        return MODERATE if size_class(array.item()) else UNKNOWN
    sizes = np.abs(array)
    return MODERATE if array.size and sizes.min() >= _SMALLEST and sizes.max() <= _LARGEST else UNKNOWN


@cache
def classed_inputs(original: Program) -> tuple[Node, ...]:
    """The inputs whose class can change the kernel."""
    return _classed_among(original.nodes)


def _classed_among(nodes: list[Node]) -> tuple[Node, ...]:
    products = [node for node in nodes if node.op in ("mul", "div") and node.axes != UNIFORM]
    factors = [arg for node in products for arg in node.args if arg.axes == UNIFORM]
    operands = [node.args[-1] for node in nodes if has_trait(node, Trait.NEEDS_RANGE)]
    if any(node.op == "sqrt" for node in nodes):  # A number that is added to a root can hide its underflow.
        terms = (arg for node in nodes if node.op in ("add", "sub") for arg in node.args)
        operands += [term for term in terms if term.axes == UNIFORM]
    numbers = [leaf for leaf in graph.inputs(factors + operands) if leaf.attr.storage == NUMBER]
    bounded = graph.walk(factors, lambda node: node.op == "input" or op_of(node).exponent is not None)
    arrays = [node for node in bounded if node.op == "input" and node.attr.storage in ("float32", "float64")]
    return tuple({leaf.attr.slot: leaf for leaf in numbers + arrays}.values())


class Ranges:
    """Bounds on the sign and the size of nodes, from each slot's class and the rules in the table of operations."""

    def __init__(self, classes: Mapping[int, int]) -> None:
        self._classes = classes
        self._signs: dict[Node, int] = {}
        self._exponents: dict[Node, float] = {}
        self._least: dict[Node, float] = {}

    def of_part(self, root: Node) -> "Ranges":
        """The Ranges that know only the classes which this formula itself needs.

        A gradient has more factors, and so more classes. Without them, a formula is rewritten alike in every Program.
        """
        slots = {leaf.attr.slot for leaf in _classed_among(graph.walk([root]))}
        return Ranges({slot: size for slot, size in self._classes.items() if slot in slots})

    def exponent(self, root: Node) -> float:
        """An upper bound on |log2 |value||, or infinity. Only values that are the same for all pairs have one."""
        if root.axes != UNIFORM:
            return math.inf
        for node in graph.walk([root], lambda node: node not in self._exponents):
            if node.op == "constant":
                bound = abs(math.log2(abs(float(node.attr)))) if 0 < abs(float(node.attr)) < math.inf else math.inf
            elif node.op == "input":
                bound = _MODERATE_EXPONENT if self._classes.get(node.attr.slot) else math.inf
            elif (rule := op_of(node).exponent) and (node.dtype.is_float or node.op == "neg"):
                bound = rule([self._exponents[arg] for arg in node.args])
            else:
                bound = math.inf
            self._exponents[node] = math.inf if node.dtype.is_float and bound > FORMATS[node.dtype].largest else bound
        return self._exponents[root]

    def promise(self, factor: Node, exponent: float) -> None:
        """Record the `exponent` of a factor that was built to have it, unless it is 0, infinite or NaN."""
        self._exponents[factor] = exponent

    def least(self, root: Node) -> float:
        """A lower bound on log2 |value|, for all values but NaN."""
        for node in graph.walk([root], lambda node: node not in self._least):
            self._least[node] = self._least_from(node, [self._least[arg] for arg in node.args])
        return self._least[root]

    def _least_from(self, node: Node, least: list[float]) -> float:
        if node.op == "constant":
            return math.log2(abs(float(node.attr))) if 0 < abs(float(node.attr)) < math.inf else -math.inf
        if node.op == "input":
            is_classed = node.axes == UNIFORM and self._classes.get(node.attr.slot)
            return -math.inf if not is_classed else -_MODERATE_EXPONENT if node.dtype.is_float else 0
        rule = op_of(node).least
        if rule is None or not node.dtype.is_float:
            return -math.inf
        bound = rule(least, self.sign(node))
        # Beyond the type's range a product may have been rounded to zero, or is no larger than infinity.
        largest = FORMATS[node.dtype].largest
        return min(bound, largest) if bound >= -largest else -math.inf

    def sign(self, root: Node) -> int:
        """1 if the sign bit is clear in every value but NaN, -1 if it is set, and 0 if unknown."""
        for node in graph.walk([root], lambda node: node not in self._signs):
            self._signs[node] = self._sign_from(node, [self._signs[arg] for arg in node.args])
        return self._signs[root]

    def _sign_from(self, node: Node, signs: list[int]) -> int:
        if node.op == "input":
            return self._classes.get(node.attr.slot, 0) if node.attr.storage == NUMBER else 0
        if node.op == "constant":
            return (float(node.attr) > 0) - (float(node.attr) < 0)
        if not node.dtype.is_float:
            return 0  # Integers wrap round, and their zero has no sign to flip.
        rule = op_of(node).sign
        return rule(signs) if rule else 0
