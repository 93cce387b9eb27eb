"""Checks the arguments of a call, and puts them in the places of a formula's placeholders."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import Any

from portalazy._compiler.ir import graph, ops
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import ARRAY_RANK, NODES, NUMBER, Node
from portalazy._compiler.ir.promotion import cast
from portalazy._frontend.inputs import variables
from portalazy._frontend.inputs.foreign import accepted
from portalazy._frontend.inputs.formula import Formula, Frame, share_slots
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.patterns import Condition, conditions_of
from portalazy._frontend.inputs.placeholders import AXES, Placeholder

Arguments = Sequence[Any] | Mapping[int, Any]
_EXACT_ON_INTEGERS = ("sub", "eq", "ne", "lt", "le")
_SHAPES = ("rows, (..., M, {})", "columns, (..., N, {})", "a parameter, (..., {})")
_MOST_REMEMBERED = 256
_SUBSTITUTED: dict[Hashable, list[tuple[int, Any]]] = {}  # Each formula's handle, and its frame but for the mask.


def lay_out_arguments(library: Library, wanted: Sequence[Placeholder], arguments: Arguments) -> list[Any]:
    """Check each placeholder's argument, and return it as (..., points, width). A parameter is one point."""
    arrays = [_as_reals(library, variable, arguments[variable.position]) for variable in wanted]
    of_points = [(variable, array) for variable, array in zip(wanted, arrays, strict=True) if variable.category != 2]
    batch_axes = max((array.ndim - 2 for variable, array in of_points if _fits(variable, array)), default=0)
    sizes = [(variable.category, array.shape[-2]) for variable, array in of_points if _fits(variable, array)]
    return [
        _parameter(variable, array, batch_axes)
        if variable.category == 2
        else _points(variable, array, batch_axes, sizes)
        for variable, array in zip(wanted, arrays, strict=True)
    ]


def _as_reals(library: Library, variable: Placeholder, array: Any) -> Any:
    """View a complex argument as (real, imaginary) pairs of reals, which is how PyKeOps reads its memory."""
    array = accepted(library, array, f"Argument {variable.position} must be a {{}} array")
    if not library.admit(array)[1].startswith("complex"):
        return array
    if variable.width % 2:
        raise TypeError(
            f"Argument {variable.position} is complex, but its length is declared as {variable.width}. "
            "Each complex entry counts as two reals."
        )
    pairs = library.xp.stack((array.real, array.imag), -1)
    is_flat = not array.ndim or (variable.width == 2 and (array.ndim == 1 or array.shape[-1] != 1))
    return pairs if is_flat else pairs.reshape((*array.shape[:-1], 2 * array.shape[-1]))


def _fits(variable: Placeholder, array: Any) -> bool:
    return bool(array.ndim >= 2 and array.shape[-1] == variable.width)


def _points(variable: Placeholder, array: Any, batch_axes: int, sizes: Sequence[tuple[int, int]]) -> Any:
    """Lay out the argument of a Vi or a Vj.

    Points of width 1 may lack their last axis, and then need as many batch axes as the other arguments. The shape (1,
    N) could also be one point of the wrong width, so it needs another argument with N points in `sizes`.
    """
    if _fits(variable, array):
        return array
    if variable.width == 1 and array.ndim == 2 and len(array) == 1 and (variable.category, array.shape[1]) in sizes:
        return array.swapaxes(0, 1)
    if variable.width != 1 or array.ndim not in (1, batch_axes + 1):
        raise _shape_error(variable, array)
    return array[..., None]


def _parameter(variable: Placeholder, array: Any, batch_axes: int) -> Any:
    """Lay out the argument of a Pm.

    PyKeOps reads its memory whatever its shape, so programs pass (1, D) and matrices.
    """
    shape = tuple(array.shape)
    if shape == (variable.width,):
        return array
    if math.prod(shape) == variable.width:
        return array.reshape(-1)
    if not shape or shape[-1] != variable.width:
        raise _shape_error(variable, array)
    return array if len(shape) == batch_axes + 2 and shape[-2] == 1 else array[..., None, :]


def _shape_error(variable: Placeholder, array: Any) -> ValueError:
    expected = _SHAPES[variable.category].format(variable.width)
    return ValueError(f"Argument {variable.position} is declared as {expected}, but has shape {tuple(array.shape)}.")


def substitute(library: Library, formulas: Sequence[Formula], arguments: Arguments) -> list[Formula]:
    """The formulas with the arguments in place of their placeholders, in their masks too. Slots keep their order."""
    conditions = conditions_of(formulas)
    if not conditions:
        return _substitute_cached(library, formulas, arguments)
    results = _substitute_all(library, [*formulas, *(term.holds for term in conditions)], arguments)
    new = {id(term): Condition(holds) for term, holds in zip(conditions, results[len(formulas) :], strict=True)}
    return [
        result._replace(frame=result.frame._replace(mask=tuple(new.get(id(term), term) for term in result.frame.mask)))
        for result in results[: len(formulas)]
    ]


def _substitute_cached(library: Library, formulas: Sequence[Formula], arguments: Arguments) -> list[Formula]:
    """Like `_substitute_all`. Arguments with the shapes and types of an earlier call's skip its checks and graphs."""
    filled: list[list[Any]] = []
    key: list[Hashable] = [library.default_float()]
    for handle, values, frame in formulas:
        key += handle, frame[:4]
        filled.append(list(values))
        for slot, value in enumerate(values):
            if type(value) is Placeholder:
                array = arguments[value.position]
                is_array = isinstance(array, library.array_type)
                if not is_array or (array.ndim == 1) != (value.category == 2):
                    return _substitute_all(library, formulas, arguments)
                array, storage, memory = library.admit(array)
                if array.shape[-1:] != (value.width,) or storage.startswith("complex"):
                    return _substitute_all(library, formulas, arguments)
                key += slot, id(value), array.shape, storage, memory
                filled[-1][slot] = array[None] if value.category == 2 else array[...]
    if library.is_tracing():  # Sizes may be symbols.
        return _substitute_all(library, formulas, arguments)
    known = _SUBSTITUTED.get(signature := tuple(key))
    if known is None:
        results = _substitute_all(library, formulas, arguments)
        if len(_SUBSTITUTED) >= _MOST_REMEMBERED:
            _SUBSTITUTED.clear()
        _SUBSTITUTED[signature] = [(result.handle, result.frame[:4]) for result in results]
        return results
    return [
        Formula(handle, tuple(values), Frame._make((*sizes, formula.frame.mask)))
        for (handle, sizes), values, formula in zip(known, filled, formulas, strict=True)
    ]


def _substitute_all(library: Library, formulas: Sequence[Formula], arguments: Arguments) -> list[Formula]:
    for formula in formulas:
        _check_sizes_are_known(formula)
    # The graph says how a placeholder is read: a transpose has changed it since it was declared.
    readings = [
        [(slot, category) for slot, value in enumerate(formula.values) if type(value) is Placeholder
         for category in _categories(formula.handle, slot) or (value.category,)]
        for formula in formulas
    ]  # fmt: skip
    wanted = [
        Placeholder(formula.values[slot].position, formula.values[slot].width, category)
        for formula, pairs in zip(formulas, readings, strict=True)
        for slot, category in pairs
    ]
    given = [
        variables.variable(library, array, variable.category)
        for variable, array in zip(wanted, lay_out_arguments(library, wanted, arguments), strict=True)
    ]
    remaining, is_wide = iter(given), _float_type(library, formulas, given) == DType.FLOAT64
    return [
        _substitute_one(formula, [(slot, next(remaining)) for slot, _ in pairs], given, is_wide)
        for formula, pairs in zip(formulas, readings, strict=True)
    ]


def _check_sizes_are_known(formula: Formula) -> None:
    """Raise if a transposed formula has a placeholder that it no longer reads, whose axis is then unknown."""
    held = [(slot, value) for slot, value in enumerate(formula.values) if type(value) is Placeholder]
    read = [(value, _categories(formula.handle, slot)) for slot, value in held if value.category != 2]
    if any(1 - value.category in categories for value, categories in read):
        for value, categories in read:
            if not categories:
                raise ValueError(
                    f"Argument {value.position} has dropped out of a transposed formula, so it could count rows or "
                    "columns. Reduce over the other axis in place of transposing."
                )


def _float_type(library: Library, formulas: Sequence[Formula], given: Sequence[Formula]) -> DType:
    """The float type to compute in: the widest among the arguments.

    If those are all integers, it is the widest among the formulas' own arrays, or else the library's default.
    """
    if floats := [variable.node.dtype for variable in given if variable.node.dtype.is_float]:
        return max(floats)
    own = [
        leaf.dtype
        for formula in formulas
        for leaf in graph.inputs([formula.node])
        if leaf.promotion_rank == ARRAY_RANK and type(formula.values[leaf.attr.slot]) is not Placeholder
    ]
    return max(own, default=library.default_float())


def _substitute_one(
    formula: Formula, own: Sequence[tuple[int, Formula]], given: Sequence[Formula], is_wide: bool
) -> Formula:
    values = list(formula.values)
    for slot, variable in own:
        values[slot] = variable.values[0]
    handle = _retyped(formula.handle, tuple((slot, variable.handle) for slot, variable in own), is_wide)
    frame = formula.frame
    if frame.memory is None and set(frame.batch) == {1}:  # These axes were only declared, through `batchdims`.
        frame = frame._replace(batch=())
    return Formula(handle, tuple(values), share_slots([formula._replace(frame=frame), *given])[2])


@cache
def _categories(handle: int, slot: int) -> tuple[int, ...]:
    """The ways in which a graph reads a slot: 0 as rows, 1 as columns, 2 as a parameter."""
    return tuple(AXES.index(leaf.axes) for leaf in graph.inputs([NODES[handle]]) if leaf.attr.slot == slot)


@cache
def _retyped(handle: int, leaves: tuple[tuple[int, int], ...], is_wide: bool) -> int:
    """The handle of the graph rebuilt for the arguments' dtypes. `leaves` pairs each slot with its new input's handle.

    A formula is first built on float32 placeholders. Its constants keep all their digits, so it can be widened.
    """
    given = {slot: NODES[leaf] for slot, leaf in leaves}

    def retyped(node: Node, args: tuple[Node, ...]) -> Node:
        dtype = DType.FLOAT64 if is_wide and node.dtype.is_float else node.dtype
        if node.op == "input" and node.attr.slot in given:
            return cast(graph.moved_input(given[node.attr.slot], node.attr.slot, node.axes), dtype, ARRAY_RANK)
        if node.op == "input" and node.attr.storage != NUMBER:
            return node if node.attr.is_table else cast(node, dtype)
        if node.op == "cast" and args[0].op == "cast" and node.args[0].op == "input" and dtype.is_float:
            return cast(args[0].args[0], dtype, node.promotion_rank)  # An integer does not go by way of float32.
        if node.op == "gather":
            return cast(graph.with_args(node, args), dtype)
        return graph.make(
            node.op, args, dtype, node.width, node.attr, axes=node.axes, promotion_rank=node.promotion_rank
        )

    return exact_on_integers(*graph.rewrite([NODES[handle]], retyped)).handle


def exact_on_integers(root: Node) -> Node:
    """Subtract and compare integer inputs before they become floats, which would merge labels and times above 2^24."""

    def compared_as_integers(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op in _EXACT_ON_INTEGERS and all(arg.op == "cast" and _is_integer_input(arg.args[0]) for arg in args):
            return cast(ops.apply(node.op, *(arg.args[0] for arg in args)), node.dtype, node.promotion_rank)
        return graph.with_args(node, args)

    return graph.rewrite([root], compared_as_integers)[0]


def _is_integer_input(node: Node) -> bool:
    return node.op == "input" and node.dtype == DType.INT64
