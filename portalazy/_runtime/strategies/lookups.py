"""Speeds up a large call that reads a table for each pair, by working on its indices once for each point.

The indices are computed and checked ahead of the loop over pairs. If the table is large, the rows and the columns are
also sorted by them, so that neighbouring pairs read neighbouring entries.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler import pipeline
from portalazy._compiler.analysis import lookups
from portalazy._compiler.analysis.lookups import Lookups
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, Node
from portalazy._compiler.ir.program import Program
from portalazy._compiler.transforms.hoisting import part_of
from portalazy._compiler.transforms.sorted_inputs import with_column_numbers, with_own_slots
from portalazy._compiler.transforms.stored_indices import with_stored_indices
from portalazy._runtime.call import Call, Number
from portalazy._runtime.launch.runner import traverse
from portalazy._runtime.launch.specialise import Prepared, prepare
from portalazy._runtime.partition.strategy import Description, Launched, RunPart
from portalazy._runtime.sorting.kd_order import MOST_POINTS
from portalazy._runtime.sorting.permuting import permute, unpermute_results
from portalazy.backends.interface import Backend

LEAST_WORK = 3e7  # In operations. A smaller call would not repay the extra launches on any device.
_FEWEST_POINTS = 64  # On each side. Preparing a point costs as much as some dozens of its pairs.
_MOST_COPIED_BYTES = 2**30
_LARGEST_PART = 2**53  # Of an index that is a sum. Every whole float below it converts exactly.


class _Thresholds(NamedTuple):
    pairs: float  # A call with fewer would not repay the extra launches.
    sorted_points: int  # The fewest on each side that repay sorting the other.
    table_bytes: int  # A smaller table is about as quick to read in any order.


# A GPU's load takes a turn for each cache line that its warp touches, even if all of them are in the cache.
_CPU, _GPU = _Thresholds(1e6, 2048, 2**25), _Thresholds(2e8, 256, 2**13)


class _Rewritten(NamedTuple):
    call: Call
    values: list[Any]
    orders: dict[int, Any]  # For ROW and COLUMN, if those are sorted.
    is_checked: bool  # Whether the kernel is rid of the checks on those indices.


class IndicesFirst(NamedTuple):
    """The strategy that computes a call's indices for each point, and may sort the points by them."""

    call: Call
    values: Sequence[Any]
    backend: Backend
    found: Lookups
    keys: dict[int, Node]  # For ROW and COLUMN, if those are to be sorted.

    def run(self, run_part: RunPart) -> Launched:
        call, values, orders, _ = self._rewritten()
        results = run_part(call, values)[0]
        del values
        unpermute_results(call, self.backend, results, orders)
        return results, self.backend

    def describe(self) -> Description:
        call, values, orders, is_checked = self._replace(call=self.call._replace(checks_input=False))._rewritten()
        text = f"indices are checked for each {'point' if is_checked else 'pair'}"
        if orders:
            text += f"; {' and '.join('rows' if axes == ROW else 'columns' for axes in orders)} are sorted by them"
        return Description("lookups", text, call, values)

    def _rewritten(self) -> _Rewritten:
        call, values, found = self.call, list(self.values), self.found
        program = call.program
        at_points, are_valid = self._indices()
        lines = {}
        if are_valid and not call.memory.is_capturing():
            for index, (row, column, size) in found.sums.items():
                if line := self._line(at_points[row], at_points[column], values[size.attr.slot].value):
                    lines[index] = line
        if are_valid:
            program = with_stored_indices(program, len(values), tuple(lines))
            values += [at_points[index] for index in found.of_one_point]
            values += [value for line in lines.values() for value in line]
        orders = {axes: call.memory.argsort(at_points[key][..., 0]) for axes, key in self.keys.items()}
        if orders:
            program, leaves = with_own_slots(program, len(values))
            for leaf in leaves:
                array = values[leaf.attr.slot]
                if leaf.axes in orders:
                    array = permute(call.memory, self.backend, array, orders[leaf.axes])
                values.append(array)
        if COLUMN in orders:
            program = with_column_numbers(program, len(values))
            values.append(orders[COLUMN][..., None])
        return _Rewritten(call._replace(program=program), values, orders, are_valid and len(lines) == len(found.sums))

    def _indices(self) -> tuple[dict[Node, Any], bool]:
        """The value of each index, part and key at every point, and whether they may stand in for the kernel's own.

        Under a mask, a bad index is an error only if some pair uses it. Only the kernel can tell that.
        """
        call = self.call
        if not (call.is_masked and call.checks_input):
            return self._at_points(call.checks_input), True
        if not call.memory.is_capturing():
            try:
                return self._at_points(checks_input=True), True
            except (IndexError, ZeroDivisionError):
                pass
        return self._at_points(checks_input=False), False

    def _at_points(self, checks_input: bool) -> dict[Node, Any]:
        call, found = self.call._replace(columns=1, domain=None, checks_input=checks_input), self.found
        parts = (part for row, column, _ in found.sums.values() for part in (row, column))
        nodes = dict.fromkeys((*found.of_one_point, *parts, *self.keys.values()))
        at_points: dict[Node, Any] = {}
        for axes, points in ((ROW, self.call.rows), (COLUMN, self.call.columns)):
            if own := tuple(node for node in nodes if node.axes == axes):
                program, _, slots = _part_of(own)
                values = [self.values[slot] for slot in slots]
                batch = np.broadcast_shapes(*(values[slot].shape[:-2] for slot in program.array_slots))
                part = call._replace(program=program, batch=batch, rows=points, unclassed=frozenset())
                at_points.update(zip(own, traverse(part, values, prepare(part, values)), strict=True))
        return at_points

    def _line(self, row_parts: Any, column_parts: Any, size: int) -> tuple[Any, ...] | None:
        """The four values that `with_stored_indices` reads for a sum. None unless every sum lies in [0, size)."""
        memory = self.call.memory
        rows, columns = _whole(memory.inspect(row_parts)), _whole(memory.inspect(column_parts))
        if rows is None or columns is None:
            return None
        least, greatest = int(columns.min()), int(columns.max())
        if int(rows.min()) + least < 0 or int(rows.max()) + greatest >= size:
            return None
        places = columns - least
        # The step shortens the lines that a table cache copies, and a GPU has no such cache.
        step = 1 if self.backend.limits.is_gpu else max(1, int(np.gcd.reduce(places, axis=None)))
        arrays = map(memory.adopt, (rows + least, places // step if step > 1 else places))
        return *arrays, Number((greatest - least) // step + 1), Number(step)


def choose(call: Call, values: Sequence[Any], prepared: Prepared) -> IndicesFirst | None:
    """For a call that has tables, and does not walk edges. None if it is too small to gain, or has nothing to gain."""
    backend, found = prepared.backend, lookups.analyse(call.program)
    is_forced, least = backend.overrides.shortcuts, _GPU if backend.limits.is_gpu else _CPU
    pairs = math.prod(call.batch) * (call.domain.pairs if call.domain else call.rows * call.columns)
    points = min(call.rows, call.columns)
    is_large = pairs >= least.pairs and points >= _FEWEST_POINTS
    if not (found and pairs and (is_large if is_forced is None else is_forced)):
        return None

    def table_bytes(gather: Node) -> int:
        table = prepared.arrays[gather.args[0].attr.slot]
        return math.prod(table.shape[-2:]) * gather.dtype.size

    largest = max(found.gathers, key=table_bytes)
    pays = table_bytes(largest) >= least.table_bytes and points >= least.sorted_points
    # On a CPU, additions to one entry that follow each other must wait in turn.
    pays = pays and (backend.limits.is_gpu or not call.program.scatters)
    may_sort = call.domain is None and _may_be_sorted(call.program) and max(call.rows, call.columns) <= MOST_POINTS
    sorts = (is_forced or pays) and may_sort and _has_room(call, backend, found, sorts=True)
    sorts = sorts and not _has_pinned_centre(call, prepared)
    if not (sorts or (found.sums and _has_room(call, backend, found, sorts=False))):
        return None
    keys = {axes: key for axes in (ROW, COLUMN) if sorts and (key := _key(call.program, largest, axes))}
    given = [prepared.arrays.get(slot, value) for slot, value in enumerate(values)]
    return IndicesFirst(call._replace(device=backend, policy=prepared.policy), given, backend, found, keys)


_part_of = cache(part_of)


@cache
def _key(program: Program, gather: Node, axes: int) -> Node | None:
    found = lookups.analyse(program)
    return found and found.key(gather, axes)


@cache
def _may_be_sorted(program: Program) -> bool:
    """False if the Program reads or writes an array of pairs, or searches a pattern. Those rely on the given order."""
    reads_pairs = any(node.op == "rank" or (node.op == "gather" and node.attr) for node in program.nodes)
    return not reads_pairs and all(fold.keeps != PAIR for fold in program.folds)


def _has_pinned_centre(call: Call, prepared: Prepared) -> bool:
    """Whether bits that a gradient needs depend on which row and column come first. A gradient may sort otherwise."""
    forms = pipeline.pinned_forms(call.program, prepared.known, prepared.backend.limits)
    return any(form.kind == "distance" and form.is_centred for form in forms)


def _has_room(call: Call, backend: Backend, found: Lookups, sorts: bool) -> bool:
    """Whether the indices, and any sorted inputs and results, are small even if each batch entry has its own."""
    program = call.program
    size = 8 * (call.rows + call.columns) * (len(found.of_one_point) + 2 * len(found.sums))
    if sorts:
        row, column = (sum(8 * leaf.width for leaf in program.inputs if leaf.axes == axes) for axes in (ROW, COLUMN))
        size += call.rows * (row + program.row_bytes) + call.columns * (column + program.column_bytes)
    return math.prod(call.batch) * size <= min(_MOST_COPIED_BYTES, backend.limits.largest_scratch)


def _whole(parts: NDArray[Any]) -> NDArray[np.int64] | None:
    """The array as int64, or None if some entry is huge or is not a whole number."""
    if not -_LARGEST_PART < parts.min() <= parts.max() < _LARGEST_PART:
        return None
    whole = parts.astype(np.int64, copy=False)
    return whole if whole is parts or (whole == parts).all() else None
