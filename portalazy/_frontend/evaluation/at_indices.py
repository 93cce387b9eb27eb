"""Evaluates a formula at a list of pairs, as `K[rows, cols]` does.

The list becomes the rows of a sum over one column, and every input of a point becomes a table that those rows look up.
So the values have derivatives of every order, and no copy of an input is made for each pair.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from portalazy._compiler.functions.complex_dispatch import is_complex
from portalazy._compiler.functions.gather import checked
from portalazy._compiler.functions.pair_values import ALWAYS
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, NUMBER, ROW, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.ops import le
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._frontend.evaluation import at_pairs, hoisted
from portalazy._frontend.inputs import complex_arrays
from portalazy._frontend.inputs.formula import Formula
from portalazy._frontend.inputs.library import Library
from portalazy._runtime.call import Call, Number


def values_at(library: Library, formula: Formula, indices: Sequence[Any]) -> Any:
    """The values (..., P, D) at P pairs, with 0 where the mask drops one. Negative indices count from the end.

    `indices` has an int64 vector for the rows and one for the columns. If one for each batch axis comes before those,
    the result has no batch axes.
    """
    if is_complex(formula.node):
        return complex_arrays.from_planar(library, values_at(library, complex_arrays.planar(formula), indices))
    call, values = at_pairs.as_sum(library, formula)
    half_type = call.program.half_type
    if 0 in (*call.batch, call.rows, call.columns)[-len(indices) :] and len(indices[0]):
        raise IndexError(f"Every index is out of range for a lazy matrix of shape {formula.shape[:-1]}.")
    # The list is a mask too. A point outside it must not raise for a bad index, nor send its NaN to a layer's weights.
    call = call._replace(program=program(*call.program.sinks, conditions=(ALWAYS, *call.program.conditions)))
    count_reads = partial(_count_reads, indices=indices)
    call, values = hoisted.compute_differentiably(library, call, values, count_reads=count_reads)
    result = _evaluate(library, call, values, indices)
    if half_type:
        return library.converted(result, half_type)
    return result > 0 if formula.node.dtype == DType.BOOL else result


def _count_reads(library: Library, call: Call, values: Sequence[Any], by_column: bool, indices: Sequence[Any]) -> Any:
    """For `hoisted`: the sums of a counting Program over the listed pairs, for each row or for each column."""
    reads = _evaluate(library, call._replace(checks_input=False), values, indices)
    *entries, row, column = indices
    sizes = (*call.batch[: len(entries)], call.columns if by_column else call.rows)
    places = 0
    for index, size in zip((*entries, column if by_column else row), sizes, strict=True):
        places = places * size + index % size
    totals = reads.new_zeros((*reads.shape[:-2], math.prod(sizes), 1)).index_add(-2, places, reads.detach())
    return totals.reshape((*call.batch, sizes[-1], 1))


def _evaluate(library: Library, call: Call, values: Sequence[Any], indices: Sequence[Any]) -> Any:
    """Evaluate the one sum of a call without a domain at the listed pairs alone."""
    rank, batched = len(indices) - 2, []
    for slot in call.program.array_slots if rank else ():
        axes = tuple(
            axis for axis, size in enumerate(values[slot].shape[:-2], rank + 2 - values[slot].ndim) if size != 1
        )
        batched.append((slot, axes))
    built, sources = _listed_program(call.program, rank, tuple(batched))
    sizes = (*call.batch[:rank], call.rows, call.columns)
    given = [*(index[:, None] for index in indices), *map(Number, sizes)]
    for slot, width, is_length in sources:
        value = values[slot]
        if is_length:
            value = Number(value.shape[-2])
        elif rank and width:
            value = value.reshape((math.prod(value.shape) // width, width))
        given.append(value)
    listed = call._replace(program=built, batch=call.batch[rank:], rows=indices[0].shape[0], columns=1)
    return library.fold(listed, given)[0]


class _Source(NamedTuple):
    """What a slot of a `_listed_program` holds, in terms of a slot of the original."""

    slot: int
    width: int  # Of the array's entries, or 0 for a number.
    is_length: bool = False  # Whether it is the number of those entries.


@cache
def _listed_program(
    whole: Program, rank: int, batched: tuple[tuple[int, tuple[int, ...]], ...]
) -> tuple[Program, list[_Source]]:
    """The Program over a list of pairs. Its slots hold `rank + 2` indices, the sizes of their axes, and the sources.

    `batched` has, for the slot of each array, those of the `rank` indexed batch axes that the array has.
    """
    count, own_axes, slots = rank + 2, dict(batched), dict[_Source, int]()
    sizes = [graph.number_input(count + axis, DType.INT64) for axis in range(count)]
    indices = [checked(graph.array_input(axis, "int64", 1, ROW), sizes[axis]) for axis in range(count)]

    def slot_of(*source: Any) -> int:
        return slots.setdefault(_Source(*source), 2 * count + len(slots))

    def read(leaf: Node, width: int, places: Sequence[Node], lengths: Sequence[Node]) -> Node:
        axes = own_axes.get(leaf.attr.slot, ())
        table = graph.table_input(slot_of(leaf.attr.slot, width), leaf.attr.storage, width)
        operands = *(indices[axis] for axis in axes), *places, *(sizes[axis] for axis in axes), *lengths
        return graph.make("gather", (table, *operands), leaf.dtype, width)

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "gather":
            table, places, lengths = node.args[0], args[1 : 1 + len(args) // 2], args[1 + len(args) // 2 :]
            if lengths[0].op == "constant":  # A table can be cut into chunks only if its length is known.
                lengths = (graph.number_input(slot_of(table.attr.slot, node.width, True), DType.INT64),)
            if own_axes.get(table.attr.slot):
                return read(table, node.width, places, lengths)
            # Without the promise that no two pairs read one entry, since a pair may be listed twice.
            return graph.make("gather", (args[0], *places, *lengths), node.dtype, node.width)
        if node.op != "input":
            return graph.with_args(node, args)
        if node.axes in (ROW, COLUMN):
            axis = rank + (node.axes == COLUMN)
            return read(node, node.width, [indices[axis]], [sizes[axis]])
        if own_axes.get(node.attr.slot) and not node.attr.is_table:
            return read(node, node.width, (), ())
        width = 0 if node.attr.storage == NUMBER else node.width
        return graph.moved_input(node, slot_of(node.attr.slot, width), node.axes)

    *conditions, value = graph.rewrite(whole.roots, rule)
    # These always hold. They make the kernel check every index, even one that the formula does not read.
    conditions = [*(le(0, index) for index in indices), *(each for each in conditions if each is not ALWAYS)]
    return program(Fold(Sum(one_term=True), (value,)), conditions=tuple(conditions)), list(slots)
