"""Linear maps on arrays (..., N, E) whose matrices are formulas. Solvers and their derivatives see only these.

A new kind of operator, such as a sum of two, implements the four abstract members of `LinearOperator`. Solving it, and
differentiating that to any order, then need nothing more.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any, NamedTuple

from portalazy._compiler.autodiff import reverse
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, NODES, ROW, Node
from portalazy._compiler.ir.ops import ELEMENTWISE_OPS
from portalazy._compiler.ir.promotion import cast
from portalazy._frontend.evaluation import reductions
from portalazy._frontend.inputs import snapshots
from portalazy._frontend.inputs.arrays import dtype_of_formula
from portalazy._frontend.inputs.formula import Formula, apply
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.options import widened
from portalazy._frontend.inputs.patterns import all_values, with_values
from portalazy._runtime import tolerance
from portalazy._runtime.devices import explicit
from portalazy._runtime.devices.device_set import Device

Matvec = Callable[[Any], Any]
ChangeFormula = Callable[[Formula], Formula]
ChangeCoefficient = Callable[[Any], Any]


class Input(NamedTuple):
    """A value that an operator holds: the content of a slot, or a coefficient."""

    value: Any
    is_differentiable: bool  # False for one that a condition of a mask reads.


def _unchanged(value: Any) -> Any:
    return value


class LinearOperator(ABC):
    """An immutable linear map from arrays (..., N, E) to arrays (..., M, E)."""

    @abstractmethod
    def bind(self) -> Matvec:
        """The map as a function. All that does not depend on its argument, such as planning masks, is done once, here.

        Call the function in the autograd mode in which it was bound.
        """

    @abstractmethod
    def transposed(self) -> "LinearOperator": ...

    @property
    @abstractmethod
    def couples_columns(self) -> bool:
        """Whether one of the E columns of the result may depend on another column, as with a matrix-valued kernel."""

    @abstractmethod
    def rebuilt(self, formula: ChangeFormula, coefficient: ChangeCoefficient = _unchanged) -> "LinearOperator":
        """The operator with these functions applied to each of its formulas and coefficients, always in one order."""

    def times(self, vector: Any) -> Any:
        """One product. For several, use `bind`."""
        return self.bind()(vector)

    def inputs(self) -> list[Input]:
        """Every value that the operator holds, so that autograd can see them."""
        found: list[Input] = []

        def note(formula: Formula) -> Formula:
            found.extend(Input(value, k < len(formula.values)) for k, value in enumerate(all_values(formula)))
            return formula

        self.rebuilt(note, lambda value: found.append(Input(value, True)))
        return found

    def with_inputs(self, values: Iterable[Any]) -> "LinearOperator":
        """The operator with other values, given in the order of `inputs`."""
        remaining = iter(values)
        return self.rebuilt(lambda formula: with_values(formula, remaining), lambda _: next(remaining))

    def snapshot(self) -> "LinearOperator":
        """The operator with its patterns and sparse matrices as they are now, so that later edits do not reach it."""
        return self.rebuilt(snapshots.of_formula)

    def stacked(self, size: int) -> "LinearOperator":
        """The same map, for arguments with one more leading batch axis of this size."""
        return self.rebuilt(lambda old: old._replace(frame=old.frame._replace(batch=(size, *old.frame.batch))))


# From an operator and b, the `a` with `operator.times(a) == b`. It need not be differentiable: see `Library.solve`.
Solver = Callable[[LinearOperator, Any], Any]


@dataclass(frozen=True, eq=False)
class FormulaOperator(LinearOperator):
    """The map from the array in one slot of a formula to the formula's sum. The formula is linear in that array."""

    library: Library
    formula: Formula  # It has None in `slot`.
    slot: int
    kept: int  # The axis of the result: ROW for a sum over j, and COLUMN for one over i.
    device: Device | None = None  # The device that the user has chosen, which derivatives keep.
    sums_in_float64: bool = False
    tolerance: float | None = None  # Derivatives keep this too.

    def bind(self) -> Matvec:
        library, argument = self.library, object()  # It marks the slot, which planning a mask may move.
        formula = with_value(self.formula, self.slot, argument)
        dtype = dtype_of_formula(library, formula) if self.sums_in_float64 else None
        summed = apply(widened, [formula]) if dtype else formula
        with nullcontext() if explicit.selected() is self.device else explicit.use(self.device):
            request = reductions.request(library, "sum", [summed], len(formula.frame.batch) + (self.kept == ROW), None)

        def times(vector: Any) -> Any:
            values = tuple([vector if value is argument else value for value in request.values])
            with tolerance.restored(self.tolerance):
                (total, *_), _, half_type, _ = reductions.run(library, "sum", request._replace(values=values))
            return library.converted(total, wanted) if (wanted := dtype or half_type) else total

        return times

    def transposed(self) -> LinearOperator:
        handle, kept = _transposed(self.formula.handle, self.slot, self.kept)
        return replace(self, formula=self.formula._replace(handle=handle), kept=kept)

    @property
    def couples_columns(self) -> bool:
        return _mixes_columns(self.formula.handle, self.slot)

    def rebuilt(self, formula: ChangeFormula, coefficient: ChangeCoefficient = _unchanged) -> LinearOperator:
        return replace(self, formula=formula(self.formula))


@dataclass(frozen=True, eq=False)
class Composition(LinearOperator):
    """A product of operators. As in `A @ B @ v`, the last is applied first."""

    factors: tuple[LinearOperator, ...]

    def bind(self) -> Matvec:
        steps = [factor.bind() for factor in reversed(self.factors)]
        return lambda vector: reduce(lambda image, step: step(image), steps, vector)

    def transposed(self) -> LinearOperator:
        return Composition(tuple(factor.transposed() for factor in reversed(self.factors)))

    @property
    def couples_columns(self) -> bool:
        return any(factor.couples_columns for factor in self.factors)

    def rebuilt(self, formula: ChangeFormula, coefficient: ChangeCoefficient = _unchanged) -> LinearOperator:
        return Composition(tuple(factor.rebuilt(formula, coefficient) for factor in self.factors))


@dataclass(frozen=True, eq=False)
class Shifted(LinearOperator):
    """A square operator plus a diagonal: the map from v to `operator(v) + alpha * v`."""

    operator: LinearOperator
    alpha: Any  # A number, or an array that broadcasts to v.

    def bind(self) -> Matvec:
        times = self.operator.bind()
        return lambda vector: times(vector) + self.alpha * vector

    def transposed(self) -> LinearOperator:
        return Shifted(self.operator.transposed(), self.alpha)

    @property
    def couples_columns(self) -> bool:
        return self.operator.couples_columns

    def rebuilt(self, formula: ChangeFormula, coefficient: ChangeCoefficient = _unchanged) -> LinearOperator:
        return Shifted(self.operator.rebuilt(formula, coefficient), coefficient(self.alpha))


def with_value(formula: Formula, slot: int, value: Any) -> Formula:
    return formula._replace(values=(*formula.values[:slot], value, *formula.values[slot + 1 :]))


def reads_as_points(formula: Formula, slot: int) -> bool:
    """Whether the formula reads the slot in exactly one way, as rows or as columns. A FormulaOperator needs that."""
    return [leaf.axes in (ROW, COLUMN) for leaf in _readers(formula.node, slot)] == [True]


@cache
def _transposed(handle: int, slot: int, kept: int) -> tuple[int, int]:
    """The handle of the formula whose sum is the transposed map, and the axis that that sum keeps.

    The transpose of a linear map is its vector-Jacobian product, with the adjoint read from the same slot.
    """
    node = NODES[handle]
    (leaf,) = _readers(node, slot)
    seed = cast(graph.moved_input(leaf, slot, kept), node.dtype)
    return reverse.adjoints([(node, seed)], frozenset([slot]))[leaf].handle, leaf.axes


def _readers(node: Node, slot: int) -> list[Node]:
    return [leaf for leaf in graph.inputs([node]) if leaf.attr.slot == slot]


@cache
def _mixes_columns(handle: int, slot: int) -> bool:
    """Whether an entry of the result may depend on other entries of the unknown, as with a matrix-valued kernel."""
    reached = set(_readers(NODES[handle], slot))
    for node in graph.walk([NODES[handle]]):
        if not reached.isdisjoint(node.args):
            if node.op not in ELEMENTWISE_OPS and node.op != "cast":
                return True
            reached.add(node)
    return False
