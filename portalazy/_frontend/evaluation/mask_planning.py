"""From a formula's mask and pair values to what a Program has: a domain to walk, conditions, and tables.

The kernel walks whichever structure promises the least work. Every other one becomes a condition.
"""

import functools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler.analysis.zero_support import sign_of, support
from portalazy._compiler.functions import composites, pair_values
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM, Node
from portalazy._compiler.ir.ops import apply, lt
from portalazy._frontend.inputs import formula
from portalazy._frontend.inputs.arrays import admitted
from portalazy._frontend.inputs.formula import NO_FRAME, Formula, Frame, Layout
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.pair_arrays import PairArray
from portalazy._frontend.inputs.patterns import Condition, Structure, intersected
from portalazy._frontend.inputs.sparse_matrix import SparseMatrix
from portalazy._memo import of_both
from portalazy._runtime.call import Memory, Number
from portalazy._runtime.launch.domain_tables import adopted
from portalazy._sparsity.block_ranges import BlockRanges
from portalazy._sparsity.csr import Edges
from portalazy._sparsity.kd_tree import Reordered
from portalazy._sparsity.radius import Near
from portalazy._sparsity.set_operations import Combination, graph_union, leaves_of

Lead = BlockRanges | Edges | Reordered

_EDGE_PRICE = 8  # Against a pair in a tile, whose column is read once for all its rows.
_LOGIC = {name: functools.partial(apply, name) for name in ("and", "or", "not")}
_ALWAYS = Formula(pair_values.ALWAYS.handle, (), NO_FRAME)


class Bound(NamedTuple):
    operands: Sequence[Formula]
    conditions: Sequence[Formula] = ()
    lead: Lead | None = None


def is_plain(operands: Sequence[Formula], frame: Frame) -> bool:
    return not (frame.mask or any(pair_values.pair_leaves(operand.node) for operand in operands))


def bind(library: Library, operands: Sequence[Formula], frame: Frame, factors: Sequence[Formula] | None) -> Bound:
    """A pair adds nothing where one of the `factors` is zero. None asks for conditions alone, and no domain."""
    binder = _Binder(library, frame, operands)
    lazy = [term.holds for term in frame.mask if isinstance(term, Condition)]
    patterns = [term for term in frame.mask if not isinstance(term, Condition)]
    if patterns and library.is_tracing():
        library.leave_out("A sparsity pattern")
        patterns = []
    structures = list(dict.fromkeys(each for pattern in patterns for each in pattern._structures(*frame.sizes)))
    for each in structures:
        for leaf in leaves_of(each):
            _check_size(leaf, frame)
    structures = intersected([each for each in structures if not (isinstance(each, BlockRanges) and each.is_full)])

    lead = None
    if factors is not None and 0 not in (*frame.batch, *frame.sizes):
        structures = list(dict.fromkeys(structures + [each for factor in factors for each in binder.supports(factor)]))
        candidates = [_as_lead(each, structures[0]) for each in structures if not isinstance(each, Combination)]
        candidates += [each for condition in lazy for each in binder.supports(condition)]
        lead = min(candidates, key=_price, default=None)
    conditions = [binder.condition(each) for each in structures if each is not lead]
    conditions += [binder.with_reads(each, lead) for each in lazy]
    return Bound([binder.with_reads(operand, lead) for operand in operands], conditions, lead)


def _check_size(structure: Structure, frame: Frame) -> None:
    """A pattern's arrays may have been resized since it was made."""
    if isinstance(structure, BlockRanges | Near):
        shape = (*structure.batch, structure.rows, structure.columns)
        if shape[-2:] != frame.sizes or formula.broadcast(structure.batch, frame.batch) != frame.batch:
            raise ValueError(f"A mask now has the shape {shape}, and its formula {(*frame.batch, *frame.sizes)}.")


def _price(lead: Lead) -> float:
    return lead.pairs * (_EDGE_PRICE if isinstance(lead, Edges) else 1)


def _as_lead(structure: Lead | Near, first: Structure) -> Lead:
    if not isinstance(structure, Near):
        return structure
    return of_both(structure, first, Near.candidates_within) if isinstance(first, BlockRanges) else structure.candidates


def shared(bound: Sequence[Formula]) -> tuple[tuple[Layout, ...], tuple[Any, ...]]:
    """`share_slots` for formulas that `bind` gave, without the sources that they no longer read."""
    layouts, values, _ = formula.share_slots(bound)
    return layouts, tuple([None if isinstance(value, PairArray | SparseMatrix) else value for value in values])


def counting(memory: Memory, count: int) -> Any:
    """The numbers from 0 to `count - 1`, as a column."""
    numbers = _counting(memory, count)
    memory.keep([numbers])
    return numbers


@lru_cache(maxsize=4)
def _counting(memory: Memory, count: int) -> Any:
    return memory.adopt(np.arange(count)[:, None])


def _leaf(array: Any, storage: str, axes: int | None) -> Formula:
    """`axes` is None for a table."""
    width = array.shape[-1]
    node = graph.table_input(0, storage, width) if axes is None else graph.array_input(0, storage, width, axes)
    return Formula(node.handle, (array,), NO_FRAME)


def _closer(x: Node, y: Node, limit: Node) -> Node:
    return lt(composites.sqdist(x, y), limit)


class _Binder:
    def __init__(self, library: Library, frame: Frame, operands: Sequence[Formula]) -> None:
        self._library, self._sizes, self._operands = library, frame.sizes, operands
        self._memory = frame.memory or library.default_memory()
        self._entries: dict[tuple[int, ...], tuple[Edges, Any]] = {}
        self._tables: dict[int, Any] = {}

    def _sparse(self, source: SparseMatrix) -> tuple[Edges, Any]:
        if self._library.is_tracing():
            raise NotImplementedError("A sparse matrix cannot be traced. Reduce it outside the traced function.")
        if source.identity not in self._entries:
            structure, values = source.entries(self._memory)
            # Autograd would not see an edit of the array that such a matrix was made from, so a gradient needs a copy.
            if type(source) is SparseMatrix and self._is_tracked():
                values = values.clone()
            self._entries[source.identity] = structure, values
        return self._entries[source.identity]

    def _is_tracked(self) -> bool:
        values = (value for operand in self._operands for value in operand.values)
        return self._library.is_tracked(
            [each.array if isinstance(each, PairArray | SparseMatrix) else each for each in values]
        )

    def _edges(self, operand: Formula, leaf: Node) -> Edges:
        structure = self._sparse(operand.values[leaf.attr.slot])[0]
        return structure.transposed if leaf.attr.is_flipped else structure

    def supports(self, operand: Formula) -> list[Edges]:
        """Structures outside each of which the operand is zero."""
        if not any(leaf.attr.is_sparse for leaf in pair_values.pair_leaves(operand.node)):
            return []
        signs = tuple([sign_of(value.value) if isinstance(value, Number) else None for value in operand.values])
        found = []
        for leaves in support(operand.node, signs):
            parts = dict.fromkeys(self._edges(operand, leaf) for leaf in sorted(leaves, key=lambda leaf: leaf.handle))
            found.append(functools.reduce(lambda left, right: of_both(left, right, graph_union), parts))
        return found

    def _numbers(self, axes: int) -> Formula:
        count = self._sizes[axes == COLUMN]
        if self._library.is_tracing():
            return _leaf(self._library.arange(count, self._memory)[:, None], "int64", axes)
        return _leaf(counting(self._memory, count), "int64", axes)

    def _adopted(self, structure: Structure, arrays: Sequence[Any]) -> list[Any]:
        return adopted(structure, "condition", self._memory, lambda: arrays)

    def _listing(self, structure: BlockRanges | Edges, by: int) -> list[Formula]:
        """The operands of `is_listed`, where the structure's rows are the axis `by`."""
        spans, *bounds = self._adopted(structure, [array for array in structure.listing if array is not None])
        across = self._numbers(ROW + COLUMN - by)
        return [_leaf(spans, "int64", by), across, *(_leaf(array, "int32", None) for array in bounds)]

    def condition(self, structure: Structure) -> Formula:
        if isinstance(structure, Combination):
            build, parts = _LOGIC[structure.operation], list(map(self.condition, structure.parts))
            if structure.operation == "not":
                return formula.apply(build, parts)
            return functools.reduce(lambda left, right: formula.apply(build, [left, right]), parts)
        if isinstance(structure, Reordered):
            spans, bounds = structure.pattern.listing
            listed = spans.take(structure.row_places, -2), structure.transposed.row_places[:, None]
            own, across, *table = self._adopted(structure, [*listed, *([] if bounds is None else [bounds])])
            operands = [
                _leaf(own, "int64", ROW),
                _leaf(across, "int64", COLUMN),
                *(_leaf(each, "int32", None) for each in table),
            ]
            return formula.apply(pair_values.is_listed, operands)
        if not isinstance(structure, Near):
            return formula.apply(pair_values.is_listed, self._listing(structure, ROW))
        arrays = zip(
            self._adopted(structure, (structure.x, structure.y, structure.limit)), (ROW, COLUMN, UNIFORM), strict=True
        )
        return formula.apply(_closer, [_leaf(array, structure.x.dtype.name, axes) for array, axes in arrays])

    def with_reads(self, operand: Formula, lead: Lead | None) -> Formula:
        parts: list[Formula] = []
        for leaf in pair_values.pair_leaves(operand.node):
            source, by = operand.values[leaf.attr.slot], COLUMN if leaf.attr.is_flipped else ROW
            if not leaf.attr.is_sparse:
                parts += [self._dense(source.array, leaf.attr.storage, by), _ALWAYS]
                continue
            structure, values = self._sparse(source)
            values, storage, _ = admitted(self._library, values)
            if storage != leaf.attr.storage:
                raise TypeError(f"A sparse matrix of {leaf.attr.storage} now holds {storage}. Wrap it in Vij again.")
            table = _leaf(values, storage, None)
            if isinstance(lead, Edges) and self._edges(operand, leaf) is lead:
                parts += [formula.apply(pair_values.at_edge, [table]), _ALWAYS]
            else:
                listing = self._listing(structure, by)
                value = formula.apply(pair_values.searched_value, [table, *listing])
                parts += [value, formula.apply(pair_values.is_listed, listing)]
        return formula.apply(pair_values.substituted, [operand, *parts]) if parts else operand

    def _dense(self, array: Any, storage: str, by: int) -> Formula:
        """`by` is the axis that the array's M stands for."""
        key, strides = id(array), self._memory.strides(array)
        if 0 in strides[:-1] and 0 not in array.shape and not self._library.is_tracked([array]):
            # An expanded axis is read once. Its gradient, though, would differ along it.
            array = array[tuple(slice(None if stride else 1) for stride in strides[:-1])]
        *batch, rows, columns, width = array.shape
        across = ROW + COLUMN - by
        if 1 in (rows, columns):
            axes = by if rows != 1 else across if columns != 1 else UNIFORM
            return _leaf(array.squeeze(-3 if rows == 1 else -2), storage, axes)
        if abs(strides[-3]) < abs(strides[-2]):
            array, rows, columns, by, across = array.swapaxes(-3, -2), columns, rows, across, by
        if key not in self._tables:
            self._tables[key] = array.reshape((*batch, rows * columns, width))
        indices = self._numbers(by), self._numbers(across), formula.of_number(rows), formula.of_number(columns)
        return formula.apply(pair_values.at_pair, [_leaf(self._tables[key], storage, None), *indices])
