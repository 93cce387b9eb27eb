"""Makes a call of its own from a box of another call's pairs, out of host arrays, and says how much memory it takes."""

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
from portalazy._compiler.transforms.chunking import Need, cutting, indices_of, search_of
from portalazy._runtime.call import Call, Memory, Number
from portalazy._runtime.devices import discovery
from portalazy._runtime.host import HOST_MEMORY, HostMemory
from portalazy._runtime.launch import runner
from portalazy._runtime.launch.specialise import prepare
from portalazy._runtime.partition import subdomains
from portalazy._runtime.partition.region import Region
from portalazy._sparsity.csr import LONGEST_SEGMENT, Edges
from portalazy._sparsity.ragged import Integers, distinct
from portalazy.backends.interface import Backend

# What a walk's own tables take, roughly. An estimate that proves too low costs a second attempt.
_BYTES_PER_EDGE, _BYTES_PER_INTERVAL, _BYTES_PER_LIST = 8, 64, 16

Lines = slice | Integers  # Along one axis of a table.


class Place(NamedTuple):
    """Where a piece's part lies in a table."""

    sizes: tuple[int, ...]  # The table's entries, as axes.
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
    places: list[Place]  # Of its scatters.


class _OnBehalf(HostMemory):
    """Host arrays that stand for those of another memory."""

    def __init__(self, original: Memory) -> None:
        self._original = original

    def allows_tf32(self) -> bool:
        return self._original.allows_tf32()

    def needs_fixed_order(self, backend: Backend) -> bool:
        return self._original.needs_fixed_order(backend)


_on_behalf_of = cache(_OnBehalf)


class Chunker:
    """For `large` and `has_windows`, see `cutting`. `values` has NumPy arrays, or any kind if nothing is cut."""

    def __init__(
        self, call: Call, values: Sequence[Any], large: frozenset[Node] | None = frozenset(), has_windows: bool = False
    ) -> None:
        self.call, self.values = call, values
        self.cutting = cutting(call.program, len(values), large, has_windows)
        # A window's index is a check, whose last argument is the size of its axis.
        windows = (self._number(index.args[-1]) for index in self.cutting.windows)
        self.whole = Region(tuple(map(range, (*call.batch, call.rows, call.columns, *windows))), len(call.batch))
        self._by_point: dict[Node, NDArray[Any]] = {}

    def piece(self, box: Region) -> Chunk:
        part = subdomains.within(self.call.domain, box) if self.call.domain else None
        maker, needs = _Maker(self, box, part and part.numbers), self.cutting.needs
        values = [value if isinstance(value, Number) else None for value in self.values]
        values += [None] * (1 + max(needs, default=0) - len(values))
        for slot, need in needs.items():
            values[slot] = maker.value(need)
        call = self.call._replace(
            program=self.cutting.program,
            batch=tuple(map(len, box.batch)),
            rows=len(box.rows),
            columns=len(box.columns),
            memory=_on_behalf_of(self.call.memory),
            domain=part and part.pattern,
        )
        return Chunk(call, values, [maker.place(need) for _, need in self.cutting.scatters])

    def footprint(self, box: Region, links: int) -> list[int]:
        """The bytes of each buffer, with `links` edges or intervals in the box, apart from the planner's scratch."""
        inputs = {need: self._entries(need, box, links) for need in self.cutting.needs.values()}
        sizes = [entries * self._entry_bytes(need) for need, entries in inputs.items()]
        for (_, need), scatter in zip(self.cutting.scatters, self.cutting.program.scatters, strict=True):
            sizes += [inputs[need] * scatter.table.width * scatter.table.dtype.size] * 2  # With its carry.
        entries, is_graph = math.prod(map(len, box.batch)), isinstance(self.call.domain, Edges)
        for fold, _, _, channels in output_groups(self.cutting.program):
            points = box.points(fold.keeps) + (links // LONGEST_SEGMENT if is_graph else 0)
            count = (entries if fold.keeps_batch else 1) * points * channels
            sizes += [count * field.slots * field.dtype.size for field in fold.results]
            if is_graph or fold.keeps != ROW or fold.state != fold.results:
                parts = 2 if fold.keeps == COLUMN else 1
                sizes += [parts * count * field.slots * field.dtype.size for field in fold.state]
        if is_graph:
            lists = (max(len(box.rows), len(box.columns) * bool(self.call.program.column_bytes))) * _BYTES_PER_LIST
            return [*sizes, lists, lists, links * _BYTES_PER_EDGE, links * _BYTES_PER_EDGE]
        return [*sizes, links * _BYTES_PER_INTERVAL, links * _BYTES_PER_INTERVAL // 2]

    def array(self, need: Need) -> NDArray[Any]:
        """The whole call's array that a slice or a part comes from."""
        leaf = need.node if need.kind == "slice" else need.node.args[0]
        return self.values[leaf.attr.slot]  # type: ignore[no-any-return]

    def sizes(self, gather: Node) -> tuple[int, ...]:
        return tuple(self._number(size) for _, size in indices_of(gather))

    def window(self, index: Node, box: Region) -> range | None:
        return box.windows[self.cutting.windows.index(index)] if index in self.cutting.windows else None

    def at_points(self, node: Node, box: Region) -> NDArray[Any]:
        """A formula of one point, for those of the box."""
        if node not in self._by_point:
            self._by_point[node] = self.values[node.attr.slot] if node.op == "input" else self._computed(node)
        return box.of(self._by_point[node], node.axes)

    def spans(self, search: Node, box: Region) -> NDArray[Any]:
        return self.at_points(concat(*search.args[1:3]), box)

    def _computed(self, node: Node) -> NDArray[Any]:
        """On the host, which holds any table. A bad index gives 0 here, and the pieces report it."""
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

    def _entries(self, need: Need, box: Region, links: int) -> int:
        """A bound, over all batch entries."""
        kind, node = need
        if kind == "slice":
            return box.entry_count(self.array(need).shape[:-2]) * (
                box.points(node.axes) if node.axes else self.array(need).shape[-2]
            )
        if kind == "position":
            return self.at_points(node, box).size
        if kind == "span":
            return self.spans(node, box).size // 2
        if kind != "part":
            return 0
        entries = box.entry_count(self.array(need).shape[:-2])
        if search := search_of(node):
            spans = self.spans(search, box)
            return entries * max(2, int(spans.max() - spans.min())) // (1 if node is search else 2)
        if node.args[1] is EDGE:
            return entries * links
        for (index, _), size in zip(indices_of(node), self.sizes(node), strict=True):
            if index.axes == PAIR:
                entries *= len(self.window(index, box) or range(size))
            else:
                entries *= min(size, self.at_points(index, box).size)
        return entries


class _Maker:
    """The values of one piece."""

    def __init__(self, cutter: Chunker, box: Region, edges: Lines | None) -> None:
        self._cutter, self._box, self._edges = cutter, box, edges
        self._named: dict[Node, Lines] = {}

    def value(self, need: Need) -> Any:
        cutter, box, (kind, node) = self._cutter, self._box, need
        if kind == "slice":
            return box.of(cutter.array(need), node.axes)
        if kind == "part":
            view, index = self.place(need).within(cutter.array(need))
            return view[index].reshape((*view.shape[: cutter.array(need).ndim - 2], -1, view.shape[-1]))
        if kind == "span":
            spans = cutter.spans(node, box)
            return spans - spans.min()
        lines = self._lines(node)
        if isinstance(lines, slice):
            if kind == "position":
                return cutter.at_points(node, box) - lines.start
            return Number(lines.start if kind == "first" else lines.stop - lines.start)
        return np.searchsorted(lines, cutter.at_points(node, box)) if kind == "position" else Number(len(lines))

    def place(self, need: Need) -> Place:
        node, (*batch, entries, _) = need.node, self._cutter.array(need).shape
        chosen = self._box.entries_of(batch)
        if need.kind == "slice":
            return Place((entries,), chosen, (slice(0, entries),))
        if search := search_of(node):
            # A list has two bounds for each value. A search that finds nothing reads a value all the same.
            spans, step = self._cutter.spans(search, self._box), 1 if node is search else 2
            first, end = int(spans.min()) // step, int(spans.max()) // step
            return Place((entries,), chosen, (slice(first, end) if end > first else slice(0, 1),))
        if node.args[1] is EDGE:
            assert self._edges is not None
            return Place((entries,), chosen, (self._edges,))
        sizes = self._cutter.sizes(node)
        axes = zip(indices_of(node), sizes, strict=True)
        return Place(sizes, chosen, tuple(self._lines(index, size) for (index, _), size in axes))

    def _lines(self, index: Node, size: int = 0) -> Lines:
        if index.axes == PAIR:
            window = self._cutter.window(index, self._box) or range(size)
            return slice(window.start, window.stop)
        if index not in self._named:
            named = self._cutter.at_points(index, self._box).ravel()
            first, end = int(named.min()), int(named.max()) + 1
            self._named[index] = slice(first, end) if end - first <= len(named) else distinct(named)
        return self._named[index]
