"""Turns a region of a call into a chunk, which is a call of its own on host arrays, and estimates its memory."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.codegen.sinks.writer import output_groups
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.domains import EDGE
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, Node
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.program import Fold, program
from portalazy._compiler.ir.vector_ops import concat
from portalazy._compiler.transforms.chunking import Need, chunk_program, indices_of, search_of
from portalazy._runtime.call import Call, Memory, Number
from portalazy._runtime.devices import discovery
from portalazy._runtime.host import HOST_MEMORY, HostMemory
from portalazy._runtime.launch import runner
from portalazy._runtime.launch.specialise import prepare
from portalazy._runtime.partition import subdomains
from portalazy._runtime.partition.region import Region
from portalazy._runtime.skipping import costs
from portalazy._sparsity.csr import LONGEST_SEGMENT, Edges
from portalazy._sparsity.ragged import Integers, distinct
from portalazy.backends.interface import Backend

# Roughly, the size of the tables by which a kernel walks a pattern. Too low an estimate costs a second attempt.
_BYTES_PER_EDGE, _BYTES_PER_INTERVAL, _BYTES_PER_LIST = 8, 64, 16

Lines = slice | Integers  # Indices along one axis of a table.


class TablePart(NamedTuple):
    """The part of a lookup table that one chunk reads, or adds to."""

    sizes: tuple[int, ...]  # The shape that the formula's indices give to the table's entries.
    batch: tuple[slice, ...]
    lines: tuple[Lines, ...]

    def within(self, table: NDArray[Any]) -> tuple[NDArray[Any], tuple[Any, ...]]:
        """A view of the table, and the index that takes the part from it."""
        view = table.reshape((*table.shape[:-2], *self.sizes, table.shape[-1]))[self.batch]
        if all(isinstance(lines, slice) for lines in self.lines):
            return view, (..., *self.lines, slice(None))
        listed = (np.arange(lines.start, lines.stop) if isinstance(lines, slice) else lines for lines in self.lines)
        return view, (..., *np.ix_(*listed), slice(None))


class Chunk(NamedTuple):
    call: Call
    values: list[Any]
    table_parts: list[TablePart]  # For each of its scatters, where the result belongs in the whole table.


class _StagingMemory(HostMemory):
    """Host memory for a chunk's arrays, which keeps the settings of the memory that the whole call uses."""

    def __init__(self, original: Memory) -> None:
        self._original = original

    def needs_fixed_order(self, backend: Backend) -> bool:
        return self._original.needs_fixed_order(backend)


_staging_memory = cache(_StagingMemory)


class Chunker:
    """Makes the chunks of one call.

    `large` and `has_windows` say which tables are cut: see `transforms/chunking.py`. `values` must hold NumPy arrays,
    unless `large` is None and only footprints are asked for.
    """

    def __init__(
        self, call: Call, values: Sequence[Any], large: frozenset[Node] | None = frozenset(), has_windows: bool = False
    ) -> None:
        self.call, self.values = call, values
        self.cutting = chunk_program(call.program, len(values), large, has_windows)
        # The index of a window is a "check" node, whose last argument is the size of its axis.
        windows = (self._number(index.args[-1]) for index in self.cutting.windows)
        self.whole = Region(tuple(map(range, (*call.batch, call.rows, call.columns, *windows))), len(call.batch))
        self._by_point: dict[Node, NDArray[Any]] = {}

    def chunk(self, region: Region) -> Chunk:
        part = subdomains.within(domain, region) if (domain := self.call.ordered_domain) else None
        inputs, needs = _ChunkInputs(self, region, part and part.numbers), self.cutting.needs
        values = [value if isinstance(value, Number) else None for value in self.values]
        values += [None] * (1 + max(needs, default=0) - len(values))
        for slot, need in needs.items():
            values[slot] = inputs.value(need)
        call = self.call._replace(
            program=self.cutting.program,
            batch=tuple(map(len, region.batch)),
            rows=len(region.rows),
            columns=len(region.columns),
            memory=_staging_memory(self.call.memory),
            domain=part and part.pattern,
        )
        return Chunk(call, values, [inputs.table_part(need) for _, need in self.cutting.scatters])

    def footprint(self, region: Region, pattern_size: int) -> list[int]:
        """The size in bytes of each buffer that the region's chunk needs, apart from the planner's scratch space.

        `pattern_size` is the number of edges or intervals that the call's domain has in the region.
        """
        inputs = {need: self._entries(need, region, pattern_size) for need in self.cutting.needs.values()}
        sizes = [entries * self._entry_bytes(need) for need, entries in inputs.items()]
        for (_, need), scatter in zip(self.cutting.scatters, self.cutting.program.scatters, strict=True):
            sizes += [inputs[need] * scatter.table.width * scatter.table.dtype.size] * 2  # With its carry.
        entries, is_graph = math.prod(map(len, region.batch)), isinstance(self.call.domain, Edges)
        for fold, _, _, channels in output_groups(self.cutting.program):
            points = region.points(fold.keeps) + (pattern_size // LONGEST_SEGMENT if is_graph else 0)
            count = (entries if fold.keeps_batch else 1) * points * channels
            sizes += [count * field.slots * field.dtype.size for field in fold.results]
            if is_graph or fold.keeps != ROW or fold.state != fold.results:
                parts = 2 if fold.keeps == COLUMN else 1
                sizes += [parts * count * field.slots * field.dtype.size for field in fold.state]
        sizes += costs.buffers_of_a_chunk(self.call, entries, len(region.rows), len(region.columns))
        if is_graph:
            lists = (
                max(len(region.rows), len(region.columns) * bool(self.call.program.column_bytes))
            ) * _BYTES_PER_LIST
            return [*sizes, lists, lists, pattern_size * _BYTES_PER_EDGE, pattern_size * _BYTES_PER_EDGE]
        return [*sizes, pattern_size * _BYTES_PER_INTERVAL, pattern_size * _BYTES_PER_INTERVAL // 2]

    def array(self, need: Need) -> NDArray[Any]:
        """The whole call's array that a slice or a part comes from."""
        leaf = need.node if need.kind == "slice" else need.node.args[0]
        return self.values[leaf.attr.slot]  # type: ignore[no-any-return]

    def sizes(self, gather: Node) -> tuple[int, ...]:
        """The length of each axis that a gather indexes."""
        return tuple(self._number(size) for _, size in indices_of(gather))

    def window(self, index: Node, region: Region) -> range | None:
        """The region's window for this index, if the index has windows."""
        return region.windows[self.cutting.windows.index(index)] if index in self.cutting.windows else None

    def at_points(self, node: Node, region: Region) -> NDArray[Any]:
        """The values at the region's points of a formula that depends on the row alone, or on the column alone."""
        if node not in self._by_point:
            self._by_point[node] = self.values[node.attr.slot] if node.op == "input" else self._computed(node)
        return region.of(self._by_point[node], node.axes)

    def spans(self, search: Node, region: Region) -> NDArray[Any]:
        """For each of the region's points, the start and the end of the list that `search` looks through."""
        return self.at_points(concat(*search.args[1:3]), region)

    def _computed(self, node: Node) -> NDArray[Any]:
        """Evaluate a formula at every point, on cpu, where a table of any size fits.

        An index that is out of range gives 0 here. The chunks report it later.
        """
        built = program(Fold(Sum(), graph.transposed([node]) if node.axes == COLUMN else (node,)))
        batch = np.broadcast_shapes(*(self.values[slot].shape[:-2] for slot in built.array_slots))
        call = Call(
            built, batch, self.whole.points(node.axes), 1, HOST_MEMORY, discovery.backend("cpu"), checks_input=False
        )
        return runner.traverse(call, self.values, prepare(call, self.values))[0]  # type: ignore[no-any-return]

    def _number(self, leaf: Node) -> int:
        return int(self.values[leaf.attr.slot].value)

    def _entry_bytes(self, need: Need) -> int:
        if need.kind in ("slice", "part"):
            return int(self.array(need).shape[-1] * self.array(need).itemsize)
        return 16 if need.kind == "span" else 8

    def _entries(self, need: Need, region: Region, pattern_size: int) -> int:
        """An upper bound on the entries of one of the chunk's inputs, over all batch entries."""
        kind, node = need
        if kind == "slice":
            return region.entry_count(self.array(need).shape[:-2]) * (
                region.points(node.axes) if node.axes else self.array(need).shape[-2]
            )
        if kind == "position":
            return self.at_points(node, region).size
        if kind == "span":
            return self.spans(node, region).size // 2
        if kind != "part":
            return 0
        entries = region.entry_count(self.array(need).shape[:-2])
        if search := search_of(node):
            spans = self.spans(search, region)
            return entries * max(2, int(spans.max() - spans.min())) // (1 if node is search else 2)
        if node.args[1] is EDGE:
            return entries * pattern_size
        for (index, _), size in zip(indices_of(node), self.sizes(node), strict=True):
            if index.axes == PAIR:
                entries *= len(self.window(index, region) or range(size))
            else:
                entries *= min(size, self.at_points(index, region).size)
        return entries


class _ChunkInputs:
    """Builds the values of one chunk."""

    def __init__(self, chunker: Chunker, region: Region, edges: Lines | None) -> None:
        self._chunker, self._region, self._edges = chunker, region, edges
        self._named: dict[Node, Lines] = {}

    def value(self, need: Need) -> Any:
        chunker, region, (kind, node) = self._chunker, self._region, need
        if kind == "slice":
            return region.of(chunker.array(need), node.axes)
        if kind == "part":
            view, index = self.table_part(need).within(chunker.array(need))
            return view[index].reshape((*view.shape[: chunker.array(need).ndim - 2], -1, view.shape[-1]))
        if kind == "span":
            spans = chunker.spans(node, region)
            return spans - spans.min()
        lines = self._lines(node)
        if isinstance(lines, slice):
            if kind == "position":
                return chunker.at_points(node, region) - lines.start
            return Number(lines.start if kind == "first" else lines.stop - lines.start)
        return np.searchsorted(lines, chunker.at_points(node, region)) if kind == "position" else Number(len(lines))

    def table_part(self, need: Need) -> TablePart:
        node, (*batch, entries, _) = need.node, self._chunker.array(need).shape
        chosen = self._region.entries_of(batch)
        if need.kind == "slice":
            return TablePart((entries,), chosen, (slice(0, entries),))
        if search := search_of(node):
            # A list has two bounds for each value. A search that finds nothing reads a value all the same.
            spans, step = self._chunker.spans(search, self._region), 1 if node is search else 2
            first, end = int(spans.min()) // step, int(spans.max()) // step
            return TablePart((entries,), chosen, (slice(first, end) if end > first else slice(0, 1),))
        if node.args[1] is EDGE:
            assert self._edges is not None
            return TablePart((entries,), chosen, (self._edges,))
        sizes = self._chunker.sizes(node)
        axes = zip(indices_of(node), sizes, strict=True)
        return TablePart(sizes, chosen, tuple(self._lines(index, size) for (index, _), size in axes))

    def _lines(self, index: Node, size: int = 0) -> Lines:
        """The lines of a table that `index` names in this chunk: as a slice if that is no longer, else as a list."""
        if index.axes == PAIR:
            window = self._chunker.window(index, self._region) or range(size)
            return slice(window.start, window.stop)
        if index not in self._named:
            named = self._chunker.at_points(index, self._region).ravel()
            first, end = int(named.min()), int(named.max()) + 1
            self._named[index] = slice(first, end) if end - first <= len(named) else distinct(named)
        return self._named[index]
