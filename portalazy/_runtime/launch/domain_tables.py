"""A call's domain as its kernel needs it. Everything here is worked out once for a pattern, and lives as long."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.ir.domains import STEPS_AHEAD, Walk
from portalazy._compiler.ir.graph import COLUMN
from portalazy._compiler.planning import planner
from portalazy._compiler.planning.grids import Extent
from portalazy._compiler.planning.planner import Plan
from portalazy._compiler.planning.target import Limits
from portalazy._runtime.call import Call, Memory
from portalazy._sparsity import csr, tile_lists
from portalazy._sparsity.block_ranges import BlockRanges
from portalazy._sparsity.csr import Edges

_T = TypeVar("_T")
_EDGE_COST, _GATHER_COST = 100, 20  # In the units of `Program.pair_cost`: for each edge, and for each value it reads.
_KNOWN: WeakKeyDictionary[Any, dict[Hashable, Any]] = WeakKeyDictionary()


class DomainTables(NamedTuple):
    extent: Extent
    tables: Mapping[str, Any] = {}  # By their names in `signature.DOMAIN_TABLES`.
    # Along edges; see `RowSegments`.
    pieces: Any = None
    by_row: Any = None
    keeps_rows: bool = True


def remembered(pattern: object, key: Hashable, make: Callable[[], _T]) -> _T:
    """What `make` returns must not refer to the pattern, or neither would ever be freed."""
    known = _KNOWN.get(pattern) or _KNOWN.setdefault(pattern, {})
    if key not in known:
        known[key] = make()
    return known[key]  # type: ignore[no-any-return]


def adopted(pattern: object, name: str, memory: Memory, make: Callable[[], Iterable[NDArray[Any]]]) -> list[Any]:
    """The arrays that `make` gives, in `memory`. They are sent once, and kept for the work that follows."""
    arrays = remembered(pattern, (name, memory), lambda: list(map(memory.adopt, make())))
    memory.keep(arrays)
    return arrays


def of_both(left: Any, right: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """`combine(left, right)`, kept while both live."""
    known: WeakKeyDictionary[Any, Any] = remembered(left, combine, WeakKeyDictionary)
    if right not in known:
        known[right] = combine(left, right)
    return known[right]


def pair_work(call: Call) -> float:
    """Roughly, the operations spent on the pairs of one batch entry."""
    if call.domain is None:
        return call.rows * call.columns * call.program.pair_cost
    if isinstance(call.domain, BlockRanges):
        return 2 * call.domain.pairs * call.program.pair_cost
    gathered = sum([leaf.width for leaf in call.program.inputs if leaf.axes == COLUMN])
    return call.domain.pairs * (call.program.pair_cost + _EDGE_COST + _GATHER_COST * gathered)


def choose_walk(call: Call, entries: int, limits: Limits) -> tuple[Walk, int]:
    """The walk, and the most rows that a group should take."""
    domain = call.domain
    if domain is None:
        return "dense", planner.dense_height(limits, entries, call.rows, call.columns)
    if isinstance(domain, Edges):
        return "edges", 0
    height = remembered(domain, limits, lambda: planner.tiled_height(limits, lambda h: tile_lists.visits(domain, h)))
    return "block_sparse", height


def route(call: Call, plan: Plan) -> DomainTables:
    entries, domain, memory = math.prod(call.batch), call.domain, call.memory
    if domain is None:
        return DomainTables(Extent(entries, call.rows, call.columns, call.columns, call.columns))
    key = (memory, plan.lanes, plan.unroll, plan.group_size)
    if isinstance(domain, Edges):
        found = remembered(domain, key, lambda: _along_edges(domain, plan, memory))
    else:
        found = remembered(domain, key, lambda: _by_tiles(domain, plan, memory))
    memory.keep([table for table in (*found.tables.values(), found.pieces, found.by_row) if table is not None])
    return found._replace(extent=found.extent._replace(batch=entries))


def _by_tiles(domain: BlockRanges, plan: Plan, memory: Memory) -> DomainTables:
    lists, ranges, words, mean, longest = tile_lists.stretches(domain, np.array(plan.row_bits))
    tables = _adopted(memory, lists=lists, stretches=ranges, all_words=words)
    return DomainTables(Extent(1, domain.rows, domain.columns, mean, longest), tables)


def _along_edges(domain: Edges, plan: Plan, memory: Memory) -> DomainTables:
    table, by_row, are_rows = domain.pieces
    starts, targets, numbers = csr.by_step(domain, plan.rows_per_group, STEPS_AHEAD)
    steps = np.diff(starts)
    extent = Extent(1, len(table), csr.LONGEST_SEGMENT, steps.sum() / max(1, len(steps)), steps.max(initial=0))
    pieces = memory.adopt(np.ascontiguousarray(table[:, ::2], np.int32))
    tables = _adopted(memory, first_steps=starts, all_targets=targets, all_numbers=numbers)
    return DomainTables(extent, tables, pieces, memory.adopt(by_row), are_rows)


def _adopted(memory: Memory, **tables: NDArray[Any]) -> dict[str, Any]:
    return {name: memory.adopt(table) for name, table in tables.items()}
