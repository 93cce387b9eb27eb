"""A lazy tensor's symbolic derivatives. Their results are lazy too, and autograd goes through them."""

from collections.abc import Callable
from typing import Any, Self

from portalazy._compiler.autodiff import operators
from portalazy._compiler.functions import complex_dispatch, complex_math, composites
from portalazy._compiler.ir import graph, ops
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import UNIFORM, Node
from portalazy._frontend.inputs import reading
from portalazy._frontend.inputs.array_types import is_tensor
from portalazy._frontend.inputs.formula import NO_FRAME, Formula
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.pair_arrays import PairArray
from portalazy._frontend.inputs.placeholders import Placeholder
from portalazy._frontend.inputs.sparse_matrix import SparseMatrix
from portalazy._frontend.inputs.warning import warn
from portalazy._frontend.symbolic import Symbolic
from portalazy._frontend.tensor.elementwise import Elementwise
from portalazy._runtime.call import Number


@complex_dispatch.takes_complex
def first(formula: Node, *others: Node) -> Node:
    return formula


@complex_dispatch.takes_complex
def _beside(formula: Node, variable: Node) -> Node:
    """The same values, from a graph that has the variable in it."""
    never, entry = graph.constant(False, DType.BOOL), composites.section(variable, 0, 1)
    if complex_dispatch.is_complex(formula):
        return complex_dispatch.complex_node(complex_math.choose(never, entry, complex_dispatch.parts(formula)))
    return ops.where(never, entry, formula)


def _holds(formula: Formula, variable: Formula) -> bool:
    """One that an earlier derivative has removed still counts, and one that is read along the other axis does not."""
    slots = {slot for slot, value in enumerate(formula.values) if any(value is own for own in variable.values)}
    axes = {leaf.axes for leaf in graph.inputs([formula.node]) if leaf.attr.slot in slots}
    return bool(slots) and (not axes or variable.node.axes in axes)


def _placeholders_read(formula: Formula) -> dict[tuple[Placeholder, int], Node]:
    """The leaves of those that stand for points, by the axis that they are read along."""
    leaves = [leaf for leaf in graph.inputs([formula.node]) if leaf.axes != UNIFORM]
    held = [(formula.values[leaf.attr.slot], leaf) for leaf in leaves]
    return {(value, leaf.axes): leaf for value, leaf in held if type(value) is Placeholder}


class Calculus(Elementwise):
    """A variable is a lazy tensor of floats as `LazyTensor`, `Vi`, `Vj` or `Pm` made it. The others are held fixed."""

    def grad(self, other: Any, gradin: Any) -> Self:
        """The gradient of `self | gradin` in the variable `other`, with `gradin` held fixed."""
        return self._derivative(operators.grad, other, gradin)

    def diff(self, other: Any, diffin: Any) -> Self:
        """The derivative as the variable `other` moves in the direction `diffin`."""
        return self._derivative(operators.diff, other, diffin)

    def grad_matrix(self, other: Any) -> Self:
        """The Jacobian in the variable `other`, flat and row-major: each entry's gradient in turn."""
        return self._derivative(operators.jacobian, other)

    def divergence(self, var: Any) -> Self:
        """The trace of the Jacobian in a variable that is as long as the formula."""
        return self._derivative(operators.divergence, var)

    def laplacian(self, var: Any) -> Self:
        """The trace of each entry's Hessian in the variable."""
        return self._derivative(operators.laplacian, var)

    def trace_operator(self, var: Any) -> Self:
        """The trace of a formula that is linear in the variable. It does not depend on the variable's values."""
        traced = self._derivative(operators.trace, var)._formula
        read = {leaf.attr.slot for leaf in graph.inputs([traced.node])}
        unread = [value for value in var._formula.values if type(value) is Placeholder]
        # A placeholder that has dropped out takes no argument.
        values = [
            Number(0) if slot not in read and any(value is other for other in unread) else value
            for slot, value in enumerate(traced.values)
        ]
        return self._of(traced._replace(values=tuple(values)))

    def factorize(self, other: Any) -> Self:
        """The same formula: a part that is used twice, such as `other`, is always computed once."""
        return self._combine(first, self, other)

    def auto_factorize(self) -> Self:
        """The same formula: a part that is used twice is always computed once."""
        return self._map(first)

    def _derivative(self, build: Callable[..., Node], variable: Any, *others: Any) -> Self:
        if not isinstance(variable, Symbolic):
            raise TypeError(
                f"A symbolic derivative is taken with respect to a lazy variable, not a {type(variable).__name__}. "
                "Pass the x_i that the formula was built from, or use autograd."
            )
        variable = self._as_it_reads(variable)
        result = self._combine(build, self, variable, *others)
        own = variable._formula.values
        if not _holds(self._formula, variable._formula):
            if _holds_rearranged(self._library, self._formula, variable._formula):
                raise ValueError(
                    "The formula holds this variable only transposed, or with other points chosen. Take the derivative "
                    "ahead of K.t() and K[indices, :], or do the same to the variable, as in K.t().grad(x_i.t(), e)."
                )
            warn("The formula does not hold this variable, so its derivative is 0. Was it built from a copy?")
        # Only the graph says whether a placeholder counts rows or columns, so one that drops out is put back.
        kept = _placeholders_read(result._formula)
        for (value, axes), leaf in _placeholders_read(self._formula).items():
            if (value, axes) not in kept and not (build is operators.trace and value is own[0]):
                dropped = self._of(Formula(graph.moved_input(leaf, 0, axes).handle, (value,), NO_FRAME))
                result = self._combine(_beside, result, dropped)
        return result

    def _as_it_reads(self, variable: Symbolic) -> Symbolic:
        """`Vi(x)` makes a new variable each time, and a derivative in one that the formula lacks would be 0."""
        given, held = self._operand(variable), self._formula
        place = None if variable.axis is None else _place(self._library, given.values[0])
        if place is None:
            return variable
        twins = []
        for leaf in graph.inputs([held.node]):
            other = _place(self._library, held.values[leaf.attr.slot])
            if leaf.attr.is_table and other and other[0] == place[0]:
                raise ValueError("A symbolic derivative cannot reach a variable that is indexed lazily. Use autograd.")
            if other == place and graph.moved_input(leaf, 0, leaf.axes) is given.node:
                twins.append(leaf)
        if len(twins) > 1:
            raise ValueError(
                f"The formula holds {len(twins)} variables made from this one array, so the derivative is ambiguous. "
                "To move them together, make the variable once and reuse it; to hold one fixed, make it from a copy."
            )
        return variable._of(given._replace(values=(held.values[twins[0].attr.slot],))) if twins else variable


def _place(library: Library, value: Any) -> tuple[Any, ...] | None:
    """Where a slot's values start, and all else that two views of the same values share."""
    if isinstance(value, SparseMatrix):
        return value.identity
    source, steps = _source_and_steps(value)
    if not isinstance(source, library.array_type):
        return None
    array: Any = reading.current_value(source) if is_tensor(source) else source
    strides = library.admit(array)[2].strides(array)
    used = [stride for stride, size in zip(strides, array.shape, strict=True) if size > 1]
    choices = [[each.tolist() if hasattr(each, "tolist") else each for each in arguments] for _, arguments in steps]
    return library.address(array), used, tuple(array.shape), array.dtype, choices


def _source_and_steps(value: Any) -> tuple[Any, tuple[reading.Step, ...]]:
    array = value.array if isinstance(value, PairArray) else value
    return array if isinstance(array, reading.Deferred) else (array, ())


def _holds_rearranged(library: Library, formula: Formula, variable: Formula) -> bool:
    """For a variable that the formula does not hold as it is: whether it has the same points in other places."""
    own = variable.values[0]
    if any(value is own for value in formula.values):
        return True
    place, is_picked = _place(library, own), bool(_source_and_steps(own)[1])
    others = [_place(library, value) for value in formula.values if is_picked or _source_and_steps(value)[1]]
    return place is not None and any(other and other[0] == place[0] for other in others)
