"""The operators that hold a formula: a matrix of scalars, or any formula that is linear in one of its arrays."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from typing import Any, NamedTuple

from portalazy._compiler.autodiff import reverse
from portalazy._compiler.functions import complex_dispatch
from portalazy._compiler.functions.complex_dispatch import is_complex
from portalazy._compiler.ir import graph, ops
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import ARRAY_RANK, COLUMN, NODES, NUMBER, ROW, Node
from portalazy._compiler.ir.promotion import cast
from portalazy._frontend.evaluation import reductions
from portalazy._frontend.inputs import complex_arrays
from portalazy._frontend.inputs.arrays import dtype_of_formula
from portalazy._frontend.inputs.formula import Formula, apply, broadcast, transposed
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.options import widened
from portalazy._frontend.inputs.pair_arrays import PairArray
from portalazy._frontend.inputs.patterns import Condition
from portalazy._frontend.inputs.variables import variable
from portalazy._frontend.linalg.operators import ChangeCoefficient, ChangeFormula, LinearOperator, Matvec, unchanged
from portalazy._runtime import tolerance
from portalazy._runtime.devices import explicit
from portalazy._runtime.devices.device_set import Device
from portalazy._sparsity.csr import Edges

TIMES = partial(ops.apply, "mul")
# Beside the elementwise ones. Any other operation, such as a lookup, keeps its type, and its result is converted.
_OF_ANY_FLOAT = ("constant", "cast", "complex", "reduce", "expand", "extract", "concat", "permute", "contract")
_WIDEST_CAST = 256  # A longer input is a matrix of weights, which is not worth a copy in each work-item.
_ARGUMENT = object()  # It marks the slot of a product's argument, which planning a mask may move.
_WORK_OF_AN_INSTRUCTION = 1 / 3  # Of one that `pair_cost` counts. It counts them before any rewrite.
_WORK_OF_AN_EDGE = 8  # Relative to a pair in a dense block.


class Execution(NamedTuple):
    """How a solve runs its reductions, as the user had set it at the call. Its derivatives keep that."""

    library: Library
    device: Device | None = None
    tolerance: float | None = None
    sums_in_float64: bool = False

    @contextmanager
    def restored(self) -> Iterator[None]:
        """A block in which new reductions have this device and this tolerance."""
        device = nullcontext() if explicit.selected() is self.device else explicit.use(self.device)
        with device, tolerance.restored(self.tolerance):
            yield

    def bound_sum(self, formula: Formula, kept: int) -> Matvec:
        """The sum of a real formula that keeps the axis `kept`, as a function of the array marked by `_ARGUMENT`."""
        library = self.library
        dtype = dtype_of_formula(library, formula) if self.sums_in_float64 else None
        summed = apply(widened, [formula]) if dtype else formula
        with self.restored():
            request = reductions.request(library, "sum", [summed], len(formula.frame.batch) + (kept == ROW), None)

        def times(vector: Any) -> Any:
            values = tuple([vector if value is _ARGUMENT else value for value in request.values])
            with tolerance.restored(self.tolerance):
                (total, *_), _, half_type, _ = reductions.run(library, "sum", request._replace(values=values))
            return library.converted(total, wanted) if (wanted := dtype or half_type) else total

        return times


def work_of(request: reductions.Request, more_per_pair: float = 0) -> float:
    """The work of a reduction for one batch entry, in the unit of `LinearOperator.work`."""
    call = request.call
    pairs = call.rows * call.columns if call.domain is None else min(call.domain.pairs, call.rows * call.columns)
    weight = _WORK_OF_AN_EDGE if isinstance(call.domain, Edges) else 1
    return float(pairs * weight * (call.program.pair_cost * _WORK_OF_AN_INSTRUCTION + more_per_pair))


def _work_of_sum(library: Library, formula: Formula, columns: int) -> float:
    real = complex_arrays.planar(formula) if is_complex(formula.node) else formula
    return work_of(reductions.request(library, "sum", [real], len(real.frame.batch) + 1, None), columns)


@dataclass(frozen=True, eq=False)
class MatrixOperator(LinearOperator):
    """A scalar formula, real or complex, as a matrix."""

    execution: Execution
    formula: Formula

    def bind(self) -> Matvec:
        bound: list[tuple[Any, Matvec]] = []  # Not a dict, since the sizes of a traced array have no hash.

        def times(vector: Any) -> Any:
            kind = vector.shape, vector.dtype
            for known, product in bound:
                if known == kind:
                    return product(vector)
            bound.append((kind, self._bound_to(vector)))
            return bound[-1][1](vector)

        return times

    def _bound_to(self, example: Any) -> Matvec:
        """The product with arrays of the shape and the dtype of `example`."""
        library = self.execution.library
        has_two_parts = library.admit(example)[1] in complex_arrays.STORAGE

        def as_real(vector: Any) -> Any:
            if not has_two_parts:
                return vector
            pairs = library.xp.stack([vector.real, vector.imag], -1)
            return pairs.reshape((*vector.shape[:-1], 2 * vector.shape[-1]))

        columns = variable(library, as_real(example), 1)._replace(values=(_ARGUMENT,))
        columns = apply(complex_dispatch.view_as_complex, [columns]) if has_two_parts else columns
        product = apply(TIMES, [self.formula, columns])
        if not is_complex(product.node):
            return self.execution.bound_sum(product, ROW)
        planar_sum = self.execution.bound_sum(complex_arrays.planar(product), ROW)
        return lambda vector: complex_arrays.from_planar(library, planar_sum(as_real(vector)))

    def adjoint(self) -> LinearOperator:
        flipped = transposed(self.formula)
        return replace(self, formula=apply(complex_dispatch.conj, [flipped]) if is_complex(flipped.node) else flipped)

    def stacked(self, size: int) -> LinearOperator:
        return self

    def rebuilt(self, formula: ChangeFormula, coefficient: ChangeCoefficient = unchanged) -> LinearOperator:
        return replace(self, formula=formula(self.formula))

    @property
    def batch(self) -> tuple[int, ...]:
        return self.formula.frame.batch

    def work(self, columns: int) -> float:
        return _work_of_sum(self.execution.library, self.formula, columns)


@dataclass(frozen=True, eq=False)
class FormulaOperator(LinearOperator):
    """The map from the array in one slot of a real formula to the formula's sum. It is linear in that array."""

    execution: Execution
    formula: Formula  # It has None in `slot`.
    slot: int
    kept: int  # The axis of the result: ROW for a sum over j, and COLUMN for one over i.

    takes_any_width = False

    def bind(self) -> Matvec:
        return self.execution.bound_sum(with_value(self.formula, self.slot, _ARGUMENT), self.kept)

    def adjoint(self) -> LinearOperator:
        handle, kept = _adjoint(self.formula.handle, self.slot, self.kept)
        return replace(self, formula=self.formula._replace(handle=handle), kept=kept)

    def stacked(self, size: int) -> LinearOperator:
        return self.rebuilt(lambda old: old._replace(frame=old.frame._replace(batch=(size, *old.frame.batch))))

    def rebuilt(self, formula: ChangeFormula, coefficient: ChangeCoefficient = unchanged) -> LinearOperator:
        return replace(self, formula=formula(self.formula))

    @property
    def couples_columns(self) -> bool:  # type: ignore[override]
        return _mixes_columns(self.formula.handle, self.slot)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.formula.frame.batch

    def work(self, columns: int) -> float:
        return columns * _work_of_sum(self.execution.library, self.formula, 0)


def operator_of(execution: Execution, formula: Formula, slot: int, kept: int) -> LinearOperator:
    """The map from the array in `slot` to the formula's sum: a MatrixOperator, if the formula is scalars times it."""
    emptied, coefficient = with_value(formula, slot, None), _coefficient(formula.handle, slot, kept)
    if coefficient is None:
        return FormulaOperator(execution, emptied, slot, kept)
    frame = emptied.frame._replace(batch=_batch_of_inputs(emptied))
    matrix = Formula(coefficient.handle, emptied.values, frame)
    return MatrixOperator(execution, matrix if kept == ROW else transposed(matrix))


def _batch_of_inputs(formula: Formula) -> tuple[int, ...]:
    """The batch shape that a formula's arrays and its mask have, without what an emptied slot had added."""
    shapes = [(term.holds.frame if isinstance(term, Condition) else term._frame).batch for term in formula.frame.mask]
    for value in formula.values:
        shape = value.array.shape[:-3] if isinstance(value, PairArray) else getattr(value, "shape", ())[:-2]
        shapes.append(tuple(shape))
    return reduce(broadcast, shapes, ())


@cache
def _coefficient(handle: int, slot: int, kept: int) -> Node | None:
    """The scalar formula K for which a formula is K times the array in `slot`, or None if its form shows none."""
    root = NODES[handle]
    (leaf,) = _readers(root, slot)
    if leaf.axes == kept:
        return None
    one = graph.constant(1, leaf.dtype)
    coefficients = {leaf: one}
    for node in graph.walk([root]):
        linear = tuple(arg in coefficients for arg in node.args)
        if not any(linear):
            continue
        args = [coefficients.get(arg, arg) for arg in node.args]
        if linear not in _LINEAR_IN.get(node.op, ()):
            return None
        if node.op == "cast":
            coefficients[node] = cast(args[0], node.dtype)
        elif node.op == "mul" and one in args:  # Without the factor 1, the kernel is that of `K @ b`.
            coefficients[node] = args[1 - args.index(one)]
        else:
            coefficients[node] = ops.apply(node.op, *args)
    return coefficients[root] if coefficients[root].width == 1 else None


# For each operation, the sets of its operands in which it is linear.
_LINEAR_IN: dict[str, Sequence[tuple[bool, ...]]] = {
    "cast": [(True,)],
    "neg": [(True,)],
    "add": [(True, True)],
    "sub": [(True, True)],
    "mul": [(True, False), (False, True)],
    "div": [(True, False)],
}


def in_float64(formula: Formula) -> Formula:
    """The formula with its arithmetic in float64, on the same arrays. Its conditions stay as they are."""
    return apply(_retyped, [formula])


@complex_dispatch.takes_complex
def _retyped(root: Node) -> Node:
    def is_retyped(node: Node) -> bool:
        if any(arg.op == "input" and arg.width > _WIDEST_CAST for arg in node.args):
            return False
        is_number = node.op == "input" and node.attr.storage == NUMBER
        return node.dtype == DType.FLOAT32 and (is_number or node.op in ops.ELEMENTWISE_OPS or node.op in _OF_ANY_FLOAT)

    def wide(node: Node) -> Node:
        return cast(node, DType.FLOAT64, node.promotion_rank) if node.dtype == DType.FLOAT32 else node

    def retyped(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "cast":
            return cast(args[0], DType.FLOAT64, node.promotion_rank)
        return graph.make(node.op, tuple(map(wide, args)), DType.FLOAT64, node.width, node.attr, axes=node.axes)

    return cast(graph.rewrite([root], retyped, is_retyped)[0], DType.FLOAT64, ARRAY_RANK)


def with_value(formula: Formula, slot: int, value: Any) -> Formula:
    return formula._replace(values=(*formula.values[:slot], value, *formula.values[slot + 1 :]))


def reads_as_points(formula: Formula, slot: int) -> bool:
    """Whether the formula reads the slot in exactly one way, as rows or as columns. A FormulaOperator needs that."""
    return [leaf.axes in (ROW, COLUMN) for leaf in _readers(formula.node, slot)] == [True]


@cache
def _adjoint(handle: int, slot: int, kept: int) -> tuple[int, int]:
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
            if node.op not in ops.ELEMENTWISE_OPS and node.op != "cast":
                return True
            reached.add(node)
    return False
