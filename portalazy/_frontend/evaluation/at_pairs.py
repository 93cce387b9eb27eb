"""Evaluates a formula at chosen pairs: at all of them for `dense`, and at a selection's winners for its gradient.

The pairs are laid out as the rows and batch entries of a sum over one column. They thereby need no kernel of their own,
and have derivatives of every order.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from portalazy._compiler.functions.complex_dispatch import is_complex
from portalazy._compiler.functions.composites import tensorprod
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.domains import EDGE, unchecked_gather
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, NUMBER, ROW, UNIFORM, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.ops import apply, eq, le, where
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.ir.promotion import common_dtype, promote
from portalazy._compiler.ir.vector_ops import expand, iota, reduce
from portalazy._frontend.evaluation import hoisted, mask_planning
from portalazy._frontend.inputs import complex_arrays, reading
from portalazy._frontend.inputs.formula import Formula, nodes_of
from portalazy._frontend.inputs.library import Library
from portalazy._runtime.call import Call
from portalazy._runtime.devices import explicit

# Each channel has winners of its own, and the whole formula is evaluated at each: beyond a few channels, that takes
# more time than another pass over the pairs is worth.
_MOST_GATHERED_CHANNELS = 4


def dense(library: Library, formula: Formula) -> Any:
    """The value at every pair, as (..., M, N, D), with 0 where the mask drops it.

    In the sum that computes it, i becomes a batch axis and j becomes the rows.
    """
    if is_complex(formula.node):
        return complex_arrays.from_planar(library, dense(library, complex_arrays.planar(formula)))
    call, values = as_sum(library, formula)
    half_type, rows, columns = call.program.half_type, call.rows, call.columns
    call, values = hoisted.compute_differentiably(library, call, values)
    built, leaves = _per_pair_program(call.program, UNIFORM, False)
    laid_out = _slot_values(
        leaves, values, lambda array, axes: array[..., None, :] if axes == ROW else array[..., None, :, :]
    )
    by_row = call._replace(program=built, batch=(*call.batch, rows), rows=columns, columns=1)
    result = library.fold(by_row, laid_out)[0]
    if half_type:
        return library.converted(result, half_type)
    return result > 0 if formula.node.dtype == DType.BOOL else result


def as_sum(library: Library, formula: Formula) -> tuple[Call, tuple[Any, ...]]:
    """A Call that sums a real formula's exact values, with all of its mask as conditions, and the call's values."""
    (formula,) = reading.current([formula])
    node, frame = formula.node, formula.frame
    dtype = common_dtype([node], library.default_float() if node.dtype.is_float else DType.INT64)
    operands, conditions, *_ = mask_planning.plan_mask(library, [formula], frame, None)
    layouts, values = mask_planning.share_planned_slots([*operands, *conditions])
    value, *holding = nodes_of(layouts)
    whole = program(Fold(Sum(), (apply("exact", promote(value, dtype)),)), conditions=tuple(holding))
    memory = frame.memory or library.default_memory()
    return Call(whole, frame.batch, *frame.sizes, memory, explicit.selected()), values


def at_winners(library: Library, call: Call, values: Sequence[Any], best: Any, columns: Any) -> Any:
    """Compute the `best` values of a min, max or top-k again from their `columns`, so that they have derivatives."""
    (fold,) = call.program.folds
    if call.columns == 0:
        nothing = call._replace(program=program(Fold(Sum(), fold.values[:1])))
        return best + library.fold(nothing, values)[0]

    # An edge's number is known only to a walk along the edges.
    if fold.channels > _MOST_GATHERED_CHANNELS or EDGE in call.program.nodes:
        winners_only = _only_at_winners(call.program, len(values))
        numbered = (*values, columns, library.arange(call.columns, columns)[:, None])
        found = library.fold(call._replace(program=winners_only, checks_input=False), numbered)[0]
    else:
        found = _gathered(library, call, values, columns)
    return found.where(columns >= 0, best) if call.is_masked else found


def _gathered(library: Library, call: Call, values: Sequence[Any], columns: Any) -> Any:
    """Evaluate the formula at the winning columns of each row. The K ranks and the channels become batch axes."""
    (fold,) = call.program.folds
    batch = (*call.batch, fold.state[0].slots, fold.channels)
    winners = columns.swapaxes(-1, -2).contiguous().reshape((*batch, call.rows))
    built, leaves = _per_pair_program(program(Fold(Sum(), fold.values[:1])), ROW, fold.channels > 1)
    laid_out = _slot_values(leaves, values, lambda array, axes: array[..., None, None, :, :])
    if fold.channels > 1:
        laid_out.append(library.arange(fold.channels, columns)[:, None, None])
    built = _with_chosen_columns(built, tuple([leaf.axes == COLUMN for leaf in leaves]), len(laid_out))
    laid_out.append((winners.clamp(min=0) if call.is_masked else winners)[..., None])
    if call.is_masked:
        built = program(*built.sinks, conditions=(le(0, graph.array_input(len(laid_out), "int64", 1, ROW)),))
        laid_out.append(winners[..., None])
    found = library.fold(
        call._replace(program=built, batch=batch, columns=1, checks_input=False, domain=None), laid_out
    )[0]
    return found.reshape((*call.batch, columns.shape[-1], call.rows)).swapaxes(-1, -2).contiguous()


@cache
def _with_chosen_columns(whole: Program, are_columns: tuple[bool, ...], slot: int) -> Program:
    """Turn the inputs that were columns into tables, which each row reads at the index that it has in `slot`."""
    index = graph.array_input(slot, "int64", 1, ROW)
    leaves = [leaf for leaf in whole.inputs if leaf.axes == ROW and are_columns[leaf.attr.slot]]
    tables = {leaf: graph.table_input(leaf.attr.slot, leaf.attr.storage, leaf.width) for leaf in leaves}
    return whole.with_replaced({leaf: unchecked_gather(table, index, leaf.width) for leaf, table in tables.items()})


@cache
def _only_at_winners(selection: Program, slot: int) -> Program:
    """A sum over all columns in which only the winner of each rank and channel adds anything.

    The winners' indices are in `slot`, and each column's own index is in the slot after it.
    """
    value, count = selection.values[0], selection.folds[0].state[0].slots
    winners, j = (
        graph.array_input(slot, "int64", count * value.width, ROW),
        graph.array_input(slot + 1, "int64", 1, COLUMN),
    )
    repeated = tensorprod(expand(graph.constant(1, value.dtype), count), value) if count > 1 else value
    return program(Fold(Sum(), (where(eq(j, winners), repeated, 0),)), conditions=selection.conditions)


@cache
def _per_pair_program(whole: Program, rows_become: int, one_channel: bool) -> tuple[Program, list[Node]]:
    """A Program that evaluates the formula of `whole` with its columns as rows, and the old input of each slot.

    The old rows become the axes `rows_become`. With `one_channel`, a further slot says which entry of the vector to
    return.
    """
    leaves = whole.inputs
    slots = {leaf: slot for slot, leaf in enumerate(leaves)}
    roles = {UNIFORM: UNIFORM, ROW: rows_become, COLUMN: ROW}
    *conditions, value = graph.replace_inputs(
        whole.roots, lambda leaf: graph.moved_input(leaf, slots[leaf], roles[leaf.axes])
    )
    if one_channel:
        value = reduce(where(eq(iota(value.width), graph.array_input(len(leaves), "int64", 1, UNIFORM)), value, 0))
    return program(Fold(Sum(one_term=True), (apply("exact", value),)), conditions=tuple(conditions)), leaves


def _slot_values(leaves: list[Node], values: Sequence[Any], lay_out: Callable[[Any, int], Any]) -> list[Any]:
    """The value of each leaf, with `lay_out(array, axes)` applied to the arrays."""
    return [
        values[leaf.attr.slot] if leaf.attr.storage == NUMBER else lay_out(values[leaf.attr.slot], leaf.axes)
        for leaf in leaves
    ]
