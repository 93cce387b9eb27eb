"""Turns a call's domain into the tables that its kernel reads. They are made once, and kept as long as the pattern."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.ir.domains import STEPS_AHEAD, Walk
from portalazy._compiler.ir.graph import COLUMN
from portalazy._compiler.planning import planner
from portalazy._compiler.planning.grids import Extent
from portalazy._compiler.planning.plan import Plan
from portalazy._compiler.planning.target import Limits
from portalazy._memo import remembered
from portalazy._runtime.call import Call, Memory
from portalazy._sparsity import csr, tile_lists
from portalazy._sparsity.block_ranges import BlockRanges
from portalazy._sparsity.csr import Edges

_EDGE_COST, _GATHER_COST = 100, 20  # In operations: for each edge, and for each value that it reads.


class DomainTables(NamedTuple):
    extent: Extent
    tables: Mapping[str, Any] = {}  # By their names in `signature.DOMAIN_TABLES`.
    # Along edges, the kernel's rows are segments of the graph's rows; see `RowSegments`.
    segments: Any = None  # Each segment's row and length.
    by_row: Any = None  # Each row's segments, for the merge.
    keeps_rows: bool = True  # Whether the segments are the rows themselves, in order.

    @property
    def arrays(self) -> list[Any]:
        """All of the tables. Each call that reads them must declare that with `Memory.keep`."""
        return [table for table in (*self.tables.values(), self.segments, self.by_row) if table is not None]


def adopted(pattern: object, name: str, memory: Memory, make: Callable[[], Iterable[NDArray[Any]]]) -> list[Any]:
    """The arrays that `make` returns, copied to `memory` once for the pattern, and kept alive for the next launches."""
    arrays = remembered(pattern, (name, memory), lambda: list(map(memory.adopt, make())))
    memory.keep(arrays)
    return arrays


def pair_work(call: Call) -> float:
    """Roughly, the operations spent on the pairs of one batch entry."""
    if call.tree:
        return call.rows * call.tree.visits * call.program.pair_cost
    if call.domain is None:
        return call.rows * call.columns * call.program.pair_cost
    if isinstance(call.domain, BlockRanges):
        return 2 * call.domain.pairs * call.program.pair_cost
    gathered = sum([leaf.width for leaf in call.program.inputs if leaf.axes == COLUMN])
    return call.domain.pairs * (call.program.pair_cost + _EDGE_COST + _GATHER_COST * gathered)


def choose_walk(call: Call, entries: int, limits: Limits) -> tuple[Walk, int]:
    """Returns the walk, and the most rows that a group should take or 0. `entries` is the size of the batch."""
    domain = call.ordered_domain
    if call.tree:
        return "tree", 0
    if domain is None:
        return "dense", planner.dense_height(limits, entries, call.rows, call.columns)
    if isinstance(domain, Edges):
        return "edges", 0
    height = remembered(domain, limits, lambda: planner.cheapest_height(limits, lambda h: tile_lists.visits(domain, h)))
    return "block_sparse", height


def tables_for(call: Call, plan: Plan) -> DomainTables:
    """The domain's tables for groups of the plan's shape, in the call's memory."""
    entries, domain, memory = math.prod(call.batch), call.ordered_domain, call.memory
    if domain is None:
        mean = min(call.tree.visits, call.columns) if call.tree else call.columns
        return DomainTables(Extent(entries, call.rows, call.columns, mean, call.columns))
    key = (memory, plan.lanes, plan.unroll, plan.group_size)
    if isinstance(domain, Edges):
        found = remembered(domain, key, lambda: _along_edges(domain, plan, memory))
    else:
        found = remembered(domain, key, lambda: _block_sparse(domain, plan, memory))
    return found._replace(extent=found.extent._replace(batch=entries))


def _block_sparse(domain: BlockRanges, plan: Plan, memory: Memory) -> DomainTables:
    lists, ranges, words, mean, longest = tile_lists.for_pattern(domain, np.array(plan.row_bits))
    tables = _adopt_all(memory, lists=lists, ranges=ranges, all_words=words)
    return DomainTables(Extent(1, domain.rows, domain.columns, mean, longest), tables)


def _along_edges(domain: Edges, plan: Plan, memory: Memory) -> DomainTables:
    table, by_row, are_rows = domain.segments
    starts, targets, numbers = csr.by_step(domain, plan.rows_per_group, STEPS_AHEAD)
    steps = np.diff(starts)
    extent = Extent(1, len(table), csr.LONGEST_SEGMENT, steps.sum() / max(1, len(steps)), steps.max(initial=0))
    segments = memory.adopt(np.ascontiguousarray(table[:, ::2], np.int32))
    tables = _adopt_all(memory, first_steps=starts, all_targets=targets, all_numbers=numbers)
    return DomainTables(extent, tables, segments, memory.adopt(by_row), are_rows)


def _adopt_all(memory: Memory, **tables: NDArray[Any]) -> dict[str, Any]:
    return {name: memory.adopt(table) for name, table in tables.items()}
