"""Rewrites a Program for one chunk of a call, so that it reads only that chunk's part of each input.

Rows and columns need no rewrite, since a chunk takes a slice of them. A table that is cut becomes a smaller table for
each read, and the read's indices change to match:

- An index that depends on one point is worked out beforehand. The chunk gets the lines of the table that its points
  use, and each point's position among those.
- An index that depends on the pair may use any line. The chunk gets a window of lines, and leaves out the pairs that
  fall outside it. Those belong to other chunks, just as other columns do.
- A sparse matrix's values go with the edges, or with the searched lists, of the chunk's own rows.
"""

from dataclasses import replace
from functools import cache
from typing import Literal, NamedTuple

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.domains import EDGE
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, NUMBER, PAIR, ROW, Node
from portalazy._compiler.ir.ops import both, le, lt, sub, where
from portalazy._compiler.ir.program import Program, Scatter, Sink, program
from portalazy._compiler.ir.vector_ops import extract

_Kind = Literal[
    "slice",  # The chunk's slice of an input.
    "part",  # The part of the table that a gather or a search reads.
    "position",  # For an index, each point's position in that part.
    "count",  # For an index, the number of lines in that part.
    "first",  # For an index, the first line of its window.
    "span",  # For a search, the start and the end of each point's list.
]


class Need(NamedTuple):
    """What a chunk must put in one slot: a kind of data, about one node of the whole Program."""

    kind: _Kind
    node: Node


class ChunkProgram(NamedTuple):
    """The Program that every chunk of a call runs, and what a chunk must supply to it."""

    program: Program
    needs: dict[int, Need]  # For each slot but those of the call's own numbers.
    windows: tuple[Node, ...]  # The indices that are limited to a window.
    scatters: tuple[tuple[int, Need], ...]  # For each scatter, its position in the whole Program, and its table.


def indices_of(gather: Node) -> list[tuple[Node, Node]]:
    """A gather's indices, each with the size of its axis."""
    count = len(gather.args) // 2
    return list(zip(gather.args[1 : 1 + count], gather.args[1 + count :], strict=True))


def search_of(read: Node) -> Node | None:
    """The binary search behind a read: the read itself, or the search that finds its value in a sparse matrix."""
    if read.op == "rank":
        return read
    is_sparse = read.attr and len(read.args) == 3
    return next((node for node in graph.walk(read.args[1:2]) if node.op == "rank"), None) if is_sparse else None


def table_reads(whole: Program) -> list[Node]:
    """The gathers and binary searches that read a table."""
    return [node for node in whole.nodes if node.op in ("gather", "rank") and node.args[0].attr.is_table]


@cache
def pair_values_axis(whole: Program) -> int | None:
    """The leading axis, ROW or COLUMN, of any dense pair values. Chunks along it are contiguous in memory."""
    leading = (read.args[1].axes for read in table_reads(whole) if read.attr)
    return next((axes for axes in leading if axes in (ROW, COLUMN)), None)


@cache
def chunk_program(whole: Program, slot_count: int, large: frozenset[Node] | None, has_windows: bool) -> ChunkProgram:
    """The Program for a chunk. Pair values and the `large` tables are cut; if `large` is None, no table is.

    `has_windows` allows a table to be cut along an axis whose index depends on the pair.
    """
    if large is None:
        return _Rewrite(whole, slot_count, set(), False).result()
    searches = {search_of(read) for read in table_reads(whole) if read.args[0] in large}
    cut = {
        read
        for read in table_reads(whole)
        if (search in searches if (search := search_of(read)) else read.attr or read.args[0] in large)
    }
    return _Rewrite(whole, slot_count, cut, has_windows).result()


class _Rewrite:
    def __init__(self, whole: Program, slot_count: int, cut: set[Node], has_windows: bool) -> None:
        self._whole, self._slot_count, self._cut, self._has_windows = whole, slot_count, cut, has_windows
        self._slots: dict[Need, int] = {}
        self._in_window: dict[Node, Node] = {}
        self._new: dict[Node, Node] = {}

    def _slot(self, kind: _Kind, node: Node) -> int:
        return self._slots.setdefault(Need(kind, node), self._slot_count + len(self._slots))

    def result(self) -> ChunkProgram:
        whole, new = self._whole, self._new
        # An array that serves as both rows and columns needs a second slot. Other inputs keep theirs, so that the
        # Program may stay the same and need no new kernel.
        shared = {leaf.attr.slot for leaf in whole.inputs if leaf.axes == ROW}

        def rule(node: Node, args: tuple[Node, ...]) -> Node:
            if node.op == "input" and node.axes == COLUMN and node.attr.slot in shared:
                return graph.moved_input(node, self._slot("slice", node), COLUMN)
            return graph.with_args(node, self._operands(node) if node in self._cut else args)

        graph.rewrite(whole.roots, rule, done=new)

        sinks: list[Sink] = [replace(fold, values=tuple(new[value] for value in fold.values)) for fold in whole.folds]
        scatters = []
        for number, scatter in enumerate(whole.scatters):
            for target, value in scatter.additions:
                if target in self._cut:
                    sinks.append(Scatter((new[target], new[value])))
                    scatters.append((number, Need("part", target)))
            if rest := [new[node] for pair in scatter.additions if pair[0] not in self._cut for node in pair]:
                sinks.append(Scatter(tuple(rest)))
                scatters.append((number, Need("slice", scatter.table)))

        built = program(*sinks, conditions=self._conditions())
        added = {slot: need for need, slot in self._slots.items()}
        needs = {
            leaf.attr.slot: added.get(leaf.attr.slot) or Need("slice", leaf)
            for leaf in built.inputs
            if leaf.attr.slot in added or leaf.attr.storage != NUMBER
        }
        return ChunkProgram(built, needs, tuple(self._in_window), tuple(scatters))

    def _conditions(self) -> tuple[Node, ...]:
        """The conditions, with each window's test after those that guard its index and before any read through it."""

        def tests(*roots: Node) -> list[Node]:
            return [self._in_window[node] for node in graph.walk(roots) if node in self._in_window]

        found = [each for old in self._whole.conditions for each in (*tests(old), self._new[old])]
        return tuple(dict.fromkeys(found + tests(*self._whole.values)))

    def _operands(self, read: Node) -> tuple[Node, ...]:
        """The operands with which a read finds its entry in the chunk's part of the table."""
        table = read.args[0]
        part = graph.moved_input(table, self._slot("part", read), table.axes)
        if read.op == "rank":
            span = graph.array_input(self._slot("span", read), "int64", 2, read.args[1].axes)
            return part, extract(span, 0, 1), extract(span, 1, 1), self._new[read.args[3]]
        if read.args[1] is EDGE or search_of(read):
            return part, *(self._new[arg] for arg in read.args[1:])
        indices, sizes = zip(*(self._axis(*axis) for axis in indices_of(read)), strict=True)
        return part, *indices, *sizes

    def _axis(self, index: Node, size: Node) -> tuple[Node, Node]:
        """The index and the size that replace these, for one axis of a table that is cut."""
        computed = self._new[index]
        if index.axes == PAIR and not self._has_windows:
            return computed, size
        count = graph.number_input(self._slot("count", index), DType.INT64)
        if index.axes == PAIR:
            position = sub(computed, graph.number_input(self._slot("first", index), DType.INT64))
            self._in_window[index] = both(le(0, position), lt(position, count))
            return where(self._in_window[index], position, 0), count
        position = graph.array_input(self._slot("position", index), "int64", 1, index.axes)
        # The test always holds. It keeps the check in the kernel, which alone knows the pairs that a mask leaves.
        return where(le(0, computed), position, 0) if index.op == "check" else position, count
