"""Turns a formula's mask and its `Vij` values into what a Program has: a domain, conditions and tables.

The kernel iterates over the structure that promises the least work, its domain. Each other structure becomes a
condition that is tested at every pair of the domain. A radius is always a condition: the runtime skips by its bounds.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler.analysis.zero_support import sign_of, support
from portalazy._compiler.functions import composites, pair_values
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM, Node
from portalazy._compiler.ir.ops import apply, eq, lt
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
from portalazy._runtime.launch.specialise import FEWEST_PAIRS_FOR_A_TREE
from portalazy._sparsity.block_ranges import BlockRanges
from portalazy._sparsity.csr import Edges
from portalazy._sparsity.radius import Near
from portalazy._sparsity.set_operations import Combination, graph_union, leaves_of
from portalazy._sparsity.submatrices import Shuffled

# A structure whose pairs a kernel can iterate over.
Domain = BlockRanges | Edges | Shuffled

_EDGE_COST = 8  # Relative to a pair in a block, whose column is read once for all the block's rows.
_MOST_SPARSE_SHARE = 0.5  # If conditions keep more, only a probe can tell whether a tree pays.
_LOGIC = {name: functools.partial(apply, name) for name in ("and", "or", "not")}
_ALWAYS = Formula(pair_values.ALWAYS.handle, (), NO_FRAME)


class MaskPlan(NamedTuple):
    """The operands with their `Vij` values as table reads, the conditions, and the domain (None for all pairs)."""

    operands: Sequence[Formula]
    conditions: Sequence[Formula] = ()
    domain: Domain | None = None
    is_sparse: bool = False  # See `Call.is_sparse`.


class MaskReading(NamedTuple):
    """What a reduction's patterns and sparse matrices hold at the moment."""

    structures: list[Structure]  # Those of the mask's patterns.
    matrices: dict[Hashable, tuple[Edges, Any]]  # The edges and the values of each sparse `Vij`, by its `identity`.


def is_plain(operands: Sequence[Formula], frame: Frame) -> bool:
    """Whether there is no mask and no `Vij` value, so that `plan_mask` has nothing to do."""
    return not (frame.mask or any(pair_values.pair_leaves(operand.node) for operand in operands))


def read_mask(library: Library, operands: Sequence[Formula], frame: Frame) -> MaskReading:
    """Read the patterns and the sparse matrices of a reduction, each once. This is where their edits are noticed."""
    structures: list[Structure] = []
    formulas, is_tracing = list(operands), library.is_tracing()
    for term in frame.mask:
        if type(term) is Condition:
            formulas.append(term.holds)
        elif is_tracing:
            library.leave_out("A sparsity pattern")
        else:
            structures += term._structures(*frame.sizes)
    matrices = {}
    for handle, values, _ in formulas:
        for leaf in pair_values.pair_leaves(graph.NODES[handle]):
            if leaf.attr.is_sparse and (source := values[leaf.attr.slot]).identity not in matrices:
                if is_tracing:
                    raise NotImplementedError(
                        "A sparse matrix cannot be traced. Reduce it outside the traced function."
                    )
                edges, entries = source.entries(frame.memory or library.default_memory())
                # Autograd would not see an edit of the array behind such a matrix, so a gradient needs a copy.
                is_saved = type(source) is SparseMatrix and _is_tracked(library, operands)
                matrices[source.identity] = edges, entries.clone() if is_saved else entries
    return formula.new_tuple(MaskReading, (structures, matrices))


def _is_tracked(library: Library, operands: Sequence[Formula]) -> bool:
    values = [value for operand in operands for value in operand.values]
    return library.is_tracked([each.array if hasattr(each, "with_array") else each for each in values])


def plan_mask(
    library: Library,
    operands: Sequence[Formula],
    frame: Frame,
    factors: Sequence[Formula] | None,
    read: MaskReading | None = None,
    by: int = ROW,
) -> MaskPlan:
    """Choose the domain of a reduction, and express the rest of its mask as conditions.

    A pair adds nothing where one of the `factors` is zero, so a sparse factor may be the domain too. If `factors` is
    None, no domain is chosen. A caller that already has the result of `read_mask` passes it. `by` is the axis that
    the results keep.
    """
    read = read or read_mask(library, operands, frame)
    compiler = _MaskCompiler(library, frame, read)
    lazy_conditions = [term.holds for term in frame.mask if isinstance(term, Condition)]
    structures = list(dict.fromkeys(read.structures))
    for each in structures:
        for leaf in leaves_of(each):
            _check_size(leaf, frame)
    structures = intersected([each for each in structures if not (isinstance(each, BlockRanges) and each.is_full)])

    domain = None
    if factors is not None and 0 not in (*frame.batch, *frame.sizes):
        structures = list(
            dict.fromkeys(structures + [each for factor in factors for each in compiler.supports(factor)])
        )
        candidates = [found for each in structures if (found := _as_domain(each))]
        candidates += [each for condition in lazy_conditions for each in compiler.supports(condition)]
        domain = min(candidates, key=_cost, default=None)
    if domain is not None:
        structures = [each for each in structures if _as_domain(each) is not domain]
    conditions = [compiler.condition(each, by) for each in structures]
    conditions += [compiler.with_pair_reads(each, domain) for each in lazy_conditions]
    is_large = bool(structures) and factors is not None and math.prod(frame.sizes) >= FEWEST_PAIRS_FOR_A_TREE
    is_sparse = is_large and math.prod(_share(each, domain) for each in structures) <= _MOST_SPARSE_SHARE
    return MaskPlan([compiler.with_pair_reads(operand, domain) for operand in operands], conditions, domain, is_sparse)


def _check_size(structure: Structure, frame: Frame) -> None:
    """Raise if a structure no longer fits the formula: a pattern's arrays may have been resized since it was made."""
    if isinstance(structure, BlockRanges | Near):
        shape = (*structure.batch, structure.rows, structure.columns)
        if shape[-2:] != frame.sizes or formula.broadcast(structure.batch, frame.batch) != frame.batch:
            raise ValueError(f"A mask now has the shape {shape}, and its formula {(*frame.batch, *frame.sizes)}.")


def _as_domain(structure: Structure) -> Domain | None:
    """The structure as pairs that a kernel can iterate over, or None if it can only be tested."""
    if isinstance(structure, Near):
        return structure.shuffled
    return None if isinstance(structure, Combination) else structure


def _cost(domain: Domain) -> float:
    return domain.pairs * (_EDGE_COST if isinstance(domain, Edges) else 1)


def _share(structure: Structure, domain: Domain | None) -> float:
    """Roughly, the share of the domain's pairs that the bounds on a structure's condition leave."""
    if isinstance(structure, Near) and isinstance(domain, BlockRanges | Shuffled):
        return of_both(structure, domain, Near.share_within)  # type: ignore[no-any-return]
    return structure.share if isinstance(structure, Near) else 1


def share_planned_slots(planned: Sequence[Formula]) -> tuple[tuple[Layout, ...], tuple[Any, ...]]:
    """`share_slots` for the formulas of a MaskPlan. The `Vij` sources, which they no longer read, become None."""
    layouts, values, _ = formula.share_slots(planned)
    return layouts, tuple([None if isinstance(value, PairArray | SparseMatrix) else value for value in values])


def index_column(memory: Memory, count: int) -> Any:
    """The integers from 0 to `count - 1`, as a cached array (count, 1) in `memory`."""
    numbers = _cached_index_column(memory, count)
    memory.keep([numbers])
    return numbers


@lru_cache(maxsize=4)
def _cached_index_column(memory: Memory, count: int) -> Any:
    return memory.adopt(np.arange(count)[:, None])


def _leaf(array: Any, storage: str, axes: int | None) -> Formula:
    """The formula that reads one array along `axes`, or as a table if that is None."""
    width = array.shape[-1]
    node = graph.table_input(0, storage, width) if axes is None else graph.array_input(0, storage, width, axes)
    return Formula(node.handle, (array,), NO_FRAME)


def _closer(x: Node, y: Node, limit: Node) -> Node:
    return lt(composites.sqdist(x, y), limit)


class _MaskCompiler:
    """Builds the formulas that test structures and read `Vij` values, for one reduction."""

    def __init__(self, library: Library, frame: Frame, read: MaskReading) -> None:
        self._library, self._sizes, self._matrices = library, frame.sizes, read.matrices
        self._memory = frame.memory or library.default_memory()
        self._tables: dict[int, Any] = {}

    def _edges(self, operand: Formula, leaf: Node) -> Edges:
        structure = self._matrices[operand.values[leaf.attr.slot].identity][0]
        return structure.transposed if leaf.attr.is_flipped else structure

    def supports(self, operand: Formula) -> list[Edges]:
        """Sets of edges such that the operand is zero outside each one."""
        if not any(leaf.attr.is_sparse for leaf in pair_values.pair_leaves(operand.node)):
            return []
        signs = tuple([sign_of(value.value) if isinstance(value, Number) else None for value in operand.values])
        found = []
        for leaves in support(operand.node, signs):
            parts = dict.fromkeys(self._edges(operand, leaf) for leaf in sorted(leaves, key=lambda leaf: leaf.handle))
            found.append(functools.reduce(lambda left, right: of_both(left, right, graph_union), parts))
        return found

    def _indices(self, axes: int) -> Formula:
        """The formula whose value is i, for ROW, or j, for COLUMN."""
        count = self._sizes[axes == COLUMN]
        if self._library.is_tracing():
            return _leaf(self._library.arange(count, self._memory)[:, None], "int64", axes)
        return _leaf(index_column(self._memory, count), "int64", axes)

    def _on_device(self, structure: Structure, arrays: Sequence[Any]) -> list[Any]:
        return adopted(structure, "condition", self._memory, lambda: arrays)

    def _listing_operands(self, structure: BlockRanges | Edges, by: int) -> list[Formula]:
        """The operands of `is_listed` for a structure whose rows run along the axis `by`."""
        spans, *bounds = self._on_device(structure, [array for array in structure.listing if array is not None])
        across = self._indices(ROW + COLUMN - by)
        return [_leaf(spans, "int64", by), across, *(_leaf(array, "int32", None) for array in bounds)]

    def condition(self, structure: Structure, by: int = ROW) -> Formula:
        """The boolean formula that is true at the pairs of a structure. The kernel's rows run along the axis `by`."""
        if isinstance(structure, Combination):
            build, parts = _LOGIC[structure.operation], [self.condition(part, by) for part in structure.parts]
            if structure.operation == "not":
                return formula.apply(build, parts)
            return functools.reduce(lambda left, right: formula.apply(build, [left, right]), parts)
        if isinstance(structure, Shuffled):
            return self._shuffled_condition(structure if by == ROW else structure.transposed, by)
        if not isinstance(structure, Near):
            return formula.apply(pair_values.is_listed, self._listing_operands(structure, ROW))
        arrays = zip(
            self._on_device(structure, (structure.x, structure.y, structure.limit)), (ROW, COLUMN, UNIFORM), strict=True
        )
        leaves = [_leaf(array, structure.x.dtype.name, axes) for array, axes in arrays]
        return formula.apply(eq, leaves[:2]) if structure.are_labels else formula.apply(_closer, leaves)

    def _shuffled_condition(self, structure: Shuffled, by: int) -> Formula:
        """For a structure whose rows run along the axis `by`. A search is quickest in the kernel's rows' lists."""

        def arrays() -> list[Any]:
            spans, bounds = structure.pattern.listing
            row_places, column_places = np.argsort(structure.row_order), np.argsort(structure.column_order)
            return [spans.take(row_places, -2), column_places[:, None], *([] if bounds is None else [bounds])]

        spans, places, *bounds = adopted(structure, "condition", self._memory, arrays)
        operands = [_leaf(spans, "int64", by), _leaf(places, "int64", ROW + COLUMN - by)]
        return formula.apply(pair_values.is_listed, [*operands, *(_leaf(array, "int32", None) for array in bounds)])

    def with_pair_reads(self, operand: Formula, domain: Domain | None) -> Formula:
        """The operand with each `Vij` input replaced by a read of a table."""
        parts: list[Formula] = []
        for leaf in pair_values.pair_leaves(operand.node):
            source, by = operand.values[leaf.attr.slot], COLUMN if leaf.attr.is_flipped else ROW
            if not leaf.attr.is_sparse:
                parts += [self._dense_read(source.array, leaf.attr.storage, by), _ALWAYS]
                continue
            structure, values = self._matrices[source.identity]
            values, storage, _ = admitted(self._library, values)
            if storage != leaf.attr.storage:
                raise TypeError(f"A sparse matrix of {leaf.attr.storage} now holds {storage}. Wrap it in Vij again.")
            table = _leaf(values, storage, None)
            if isinstance(domain, Edges) and self._edges(operand, leaf) is domain:
                parts += [formula.apply(pair_values.at_edge, [table]), _ALWAYS]
            else:
                listing = self._listing_operands(structure, by)
                value = formula.apply(pair_values.searched_value, [table, *listing])
                parts += [value, formula.apply(pair_values.is_listed, listing)]
        return formula.apply(pair_values.substituted, [operand, *parts]) if parts else operand

    def _dense_read(self, array: Any, storage: str, by: int) -> Formula:
        """The formula that reads a dense (..., M, N, D) array at each pair. Its M runs along the axis `by`."""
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
        indices = self._indices(by), self._indices(across), formula.of_number(rows), formula.of_number(columns)
        return formula.apply(pair_values.at_pair, [_leaf(self._tables[key], storage, None), *indices])
