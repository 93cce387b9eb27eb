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
from portalazy._frontend.inputs.foreign import Foreign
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
def _keeping_variable(formula: Node, variable: Node) -> Node:
    """A node with the values of `formula`, whose graph also contains `variable`."""
    never, entry = graph.constant(False, DType.BOOL), composites.section(variable, 0, 1)
    if complex_dispatch.is_complex(formula):
        return complex_dispatch.complex_node(complex_math.choose(never, entry, complex_dispatch.parts(formula)))
    return ops.where(never, entry, formula)


def _holds(formula: Formula, variable: Formula) -> bool:
    """Whether the formula has this variable.

    One that an earlier derivative has removed from the graph still counts. One that is read along the other axis does
    not.
    """
    slots = {slot for slot, value in enumerate(formula.values) if any(value is own for own in variable.values)}
    axes = {leaf.axes for leaf in graph.inputs([formula.node]) if leaf.attr.slot in slots}
    return bool(slots) and (not axes or variable.node.axes in axes)


def _placeholders_read(formula: Formula) -> dict[tuple[Placeholder, int], Node]:
    """The input node of each placeholder for rows or columns, keyed by the placeholder and the node's axes."""
    leaves = [leaf for leaf in graph.inputs([formula.node]) if leaf.axes != UNIFORM]
    held = [(formula.values[leaf.attr.slot], leaf) for leaf in leaves]
    return {(value, leaf.axes): leaf for value, leaf in held if type(value) is Placeholder}


class Calculus(Elementwise):
    """Symbolic derivatives. A variable is a lazy tensor of floats, as `LazyTensor`, `Vi`, `Vj` or `Pm` made it.

    All other variables are held fixed.
    """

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
        """The trace of a formula that is linear in the variable.

        It does not depend on the variable's values, so a placeholder there needs no argument.
        """
        traced = self._derivative(operators.trace, var)._formula
        read = {leaf.attr.slot for leaf in graph.inputs([traced.node])}
        unread = [value for value in var._formula.values if type(value) is Placeholder]
        # A placeholder that has dropped out takes no argument.
        values = [
            Number(0) if slot not in read and any(value is other for other in unread) else value
            for slot, value in enumerate(traced.values)
        ]
        return self._with(traced._replace(values=tuple(values)))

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
        variable = self._matching_variable(variable)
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
                result = self._combine(_keeping_variable, result, dropped)
        return result

    def _matching_variable(self, variable: Symbolic) -> Symbolic:
        """The formula's own variable over the same array as `variable`, or `variable` itself if there is none.

        `Vi(x)` makes a new variable each time, and a derivative in one that the formula lacks would be 0.
        """
        given, held = self._operand(variable), self._formula
        key = None if variable.axis is None else _view_key(self._library, given.values[0])
        if key is None:
            return variable
        matches = []
        for leaf in graph.inputs([held.node]):
            other = _view_key(self._library, held.values[leaf.attr.slot])
            if leaf.attr.is_table and other and other[0] == key[0]:
                raise ValueError("A symbolic derivative cannot reach a variable that is indexed lazily. Use autograd.")
            if other == key and graph.moved_input(leaf, 0, leaf.axes) is given.node:
                matches.append(leaf)
        if len(matches) > 1:
            raise ValueError(
                f"The formula holds {len(matches)} variables made from this one array, so the derivative is ambiguous. "
                "To move them together, make the variable once and reuse it; to hold one fixed, make it from a copy."
            )
        return variable._of(given._replace(values=(held.values[matches[0].attr.slot],))) if matches else variable


def _view_key(library: Library, value: Any) -> tuple[Any, ...] | None:
    """A key that is equal for two slots that view the same values, with their address first. None for a number."""
    if isinstance(value, SparseMatrix):
        return value.identity
    source, steps = _source_and_steps(value)
    choices = [[each.tolist() if hasattr(each, "tolist") else each for each in arguments] for _, arguments in steps]
    if type(source) is Foreign:
        return id(source.data), choices[1:]  # The first step makes the variable of the converted array.
    if not isinstance(source, library.array_type):
        return None
    array: Any = reading.current_value(source) if is_tensor(source) else source
    strides = library.admit(array)[2].strides(array)
    used = [stride for stride, size in zip(strides, array.shape, strict=True) if size > 1]
    return library.address(array), used, tuple(array.shape), array.dtype, choices


def _source_and_steps(value: Any) -> tuple[Any, tuple[reading.Step, ...]]:
    array = value.array if isinstance(value, PairArray) else value
    return array if isinstance(array, reading.Deferred) else (array, ())


def _holds_rearranged(library: Library, formula: Formula, variable: Formula) -> bool:
    """Whether the formula has the variable's array only transposed, or with other points chosen."""
    own = variable.values[0]
    if any(value is own for value in formula.values):
        return True
    key, is_picked = _view_key(library, own), bool(_source_and_steps(own)[1])
    others = [_view_key(library, value) for value in formula.values if is_picked or _source_and_steps(value)[1]]
    return key is not None and any(other and other[0] == key[0] for other in others)
