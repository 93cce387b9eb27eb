"""Runs one traversal of a call's pairs on one device."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import chain, starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.analysis import nan_rows, node_bounds
from portalazy._compiler.codegen.gather import REPORT_WORDS
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import NUMBER, PAIR, ROW, Node
from portalazy._compiler.ir.ops import SCALE
from portalazy._compiler.pipeline import Specialisation
from portalazy._compiler.signature import Role, Values
from portalazy._compiler.transforms.scaling import Scaled
from portalazy._runtime.call import Call
from portalazy._runtime.launch import index_errors, out_of_memory, pair_lists, time_slicing
from portalazy._runtime.launch.kernel_cache import Executable, executable
from portalazy._runtime.launch.launch_plan import LaunchPlan, Merge, launch_plan_for
from portalazy._runtime.launch.specialise import Prepared
from portalazy._runtime.sorting.boxes import boxes
from portalazy.backends.interface import Backend, Buffer, Queue

_ROUNDS_TO_FLOAT32_INFINITY = 2.0**128 - 2.0**103


class _Ready(NamedTuple):
    """A call's kernel and launch plan, and what they were made for. It is kept in `Prepared.last_launch`."""

    backend: Backend
    known: Specialisation
    compiled: Executable
    launch_plan: LaunchPlan
    kept: list[Any]  # All of the domain's tables.
    # What each call gives `fold`: these tables of the domain, the arrays in these slots, these numbers, and the state.
    tables: tuple[Any, ...]
    slots: tuple[int, ...]
    numbers: tuple[Node, ...]
    order: list[tuple[Role, Any]]  # The role and the key of each of those, and last those of the range of groups.
    arrange: Callable[[Sequence[Any]], tuple[Any, ...]]  # The `Signature.arranger` for that order.
    has_extras: bool  # Whether the kernel also takes any of `_extras`.
    stores_pairs: bool


def traverse(call: Call, values: Sequence[Any], prepared: Prepared) -> list[Any]:
    """Returns the results. A fold's have the shape (*batch, points, width), and a scatter's that of its table."""
    results, scaled = _traverse(call, values, prepared), prepared.known.scaled
    if not scaled or _scale_back(call, prepared.arrays, list(map(call.memory.inspect, results)), scaled):
        return results
    del results  # A scaled sum has overflowed, so the Program runs again as it was written.
    return _traverse(call, values, prepared._replace(known=prepared.known._replace(scaled=None)))


def _scale_back(call: Call, arrays: dict[int, Any], results: list[NDArray[Any]], scaled: Scaled) -> bool:
    """Undo `transforms/scaling.py` in place. Returns False if a scaled sum may have overflowed."""
    with np.errstate(under="ignore"):
        for number in scaled.results:
            results[number] *= 1 / SCALE
    for number in (*scaled.results, *scaled.averages):
        is_right = np.isfinite(results[number])
        if not is_right.all() and not (is_right | _has_nan_terms(call, arrays, number)).all():
            return False
    return True


def _has_nan_terms(call: Call, arrays: dict[int, Any], number: int) -> Any:
    """Marks the rows of a result all of whose terms are NaN, because of an input of the row. No scale changes those."""
    fold = [fold for fold in call.program.folds for _ in fold.results][number]
    leaves = nan_rows.inputs_that_spread_nan(fold.values[0]) if fold.keeps == ROW else []
    marks = (np.isnan(call.memory.on_host(arrays[leaf.attr.slot])).any(-1, keepdims=True) for leaf in leaves)
    return functools.reduce(np.logical_or, marks, False)


def _traverse(call: Call, values: Sequence[Any], prepared: Prepared) -> list[Any]:
    backend, arrays = prepared.backend, prepared.arrays
    if backend.before_launch:
        backend.before_launch(call, values, prepared)
    (ready,) = prepared.last_launch
    # Tuning runs one Prepared on several devices, and an overflow runs it with another Specialisation.
    if ready is None or ready.backend is not backend or ready.known is not prepared.known:
        ready = _make_ready(call, values, prepared)
    compiled, launch_plan = ready.compiled, ready.launch_plan
    if call.tree:
        for slot, leaf in node_bounds.column_numbers(call.program, call.tree.first_slot).items():
            arrays[slot] = boxes(call.memory, backend, arrays[leaf.attr.slot], call.tree.leaf)
    if compiled.generated.packs:
        for slot, leaves in compiled.generated.packs.items():
            arrays[slot] = _packed(call, leaves, arrays, values)
    if ready.kept:
        call.memory.keep(ready.kept)
        arrays[compiled.generated.segments_slot] = launch_plan.domain.segments
    try:
        if call.program.lists_pairs:
            return pair_lists.count_then_fill(functools.partial(_launch, ready, call, values, prepared), call, backend)
        return _launch(ready, call, values, prepared)
    except MemoryError as error:
        raise MemoryError(f"{out_of_memory.report(call, prepared, compiled, launch_plan)} {error}".strip()) from None
    except RuntimeError as error:
        if type(error).__name__ == "OutOfMemoryError":  # torch's error keeps its type, since programs catch it.
            error.add_note(out_of_memory.report(call, prepared, compiled, launch_plan))
        raise


def _make_ready(call: Call, values: Sequence[Any], prepared: Prepared) -> _Ready:
    backend = prepared.backend
    compiled = executable(call.program, prepared.known, backend)
    if call.checks_input and (refusal := compiled.generated.plan.refusal):
        raise ValueError(f"An input cannot have its placement on {backend.name}: {refusal}. Leave placement out.")
    launch_plan = launch_plan_for(call, values, prepared, compiled)
    signature, domain = compiled.generated.lowered.signatures["fold"], launch_plan.domain
    slots, numbers = signature.keys.get("array", ()), signature.keys.get("number", ())
    fields = range(sum(len(shapes) for shapes, _ in launch_plan.output_groups))
    keys: Values = {"domain_table": domain.tables, "array": slots, "number": numbers, "state": fields}
    keys["group_range"] = 0, 1
    order = [(role, key) for role in keys for key in keys[role]]
    has_extras = bool(signature.keys.keys() - keys.keys() - launch_plan.sizes.keys())
    given = tuple(domain.tables.values()), slots, numbers, order, signature.arranger(order), has_extras
    stores_pairs = any(fold.keeps == PAIR for fold in call.program.folds)
    ready = _Ready(backend, prepared.known, compiled, launch_plan, domain.arrays, *given, stores_pairs)
    if not compiled.generated.lowered.table_caches:  # Their lengths come from the values of numbers.
        prepared.last_launch[0] = ready
    return ready


def _launch(
    ready: _Ready, call: Call, values: Sequence[Any], prepared: Prepared, window: pair_lists.Window | None = None
) -> list[Any]:
    """Allocate the buffers, launch `fold` and the merges, and fetch the results. A `window` is for listing pairs."""
    backend, _, compiled, launch_plan, _, tables, slots, numbers, order, arrange, has_extras, stores_pairs = ready
    with call.memory.queue(backend) as queue:
        if stores_pairs:  # Those are reshaped into a view anyway. Any other NumPy result must own its memory.
            queue.may_return_views = True
        given = queue.read_all((*tables, *map(prepared.arrays.__getitem__, slots)))
        for leaf in numbers:
            number = values[leaf.attr.slot].value
            given.append(number if abs(number) < _ROUNDS_TO_FLOAT32_INFINITY else _number(leaf, number))
        results = []
        for shapes, _ in launch_plan.output_groups:
            state = []
            for shape, dtype in shapes:
                state.append(queue.allocate(shape, dtype))
            results.append(state)
            given += state
        arguments, extras = launch_plan.arguments, {}
        if has_extras:
            extras = _extras(queue, ready, call, prepared.arrays)
            if window:
                listed = queue.allocate((window.room,), "int32")
                extras["pair_list"] = *queue.read_all(window[:2]), *window[2:], listed
            arguments = compiled.generated.lowered.signatures["fold"].bind(extras, arguments)
        if launch_plan.may_be_long:
            out_of_memory.check_container(call, prepared, compiled, launch_plan)
            by_role = launch_plan.sizes | extras
            for (role, key), value in zip(order[:-2], given, strict=True):
                by_role.setdefault(role, {})[key] = value
            if call.tree and backend.assumed_speed:
                by_role["unfinished"] = [_zeros(queue, compiled, ((1,), DType.INT32), fetched=True)]
            time_slicing.launch(call, backend, compiled, launch_plan, queue, by_role)
        else:
            for first, end, groups, work in launch_plan.launches:
                queue.launch(compiled.kernels["fold"], groups, arrange((*arguments, *given, first, end)), work)

        for position, (_, merge) in enumerate(launch_plan.output_groups):
            if merge:
                results[position] = _merged(queue, compiled, merge, results[position])
        if "reports" in extras and call.checks_input:
            index_errors.check(call.memory, queue.fetch(extras["reports"][0]), compiled.generated.lowered.checks)
        fetched = []
        for buffer in chain(*results, extras.get("scatter_sum", ())):
            fetched.append(queue.fetch(buffer))
        if window:
            fetched.append(queue.fetch(listed))
        if call.tree and call.tree.counts_visits:
            fetched.append(queue.fetch(extras["visits"][0])[..., : call.rows])
        if len(results) == len(call.program.folds):
            return fetched
        return _by_fold(call, compiled, fetched[: len(results)]) + fetched[len(results) :]


def _extras(queue: Queue, ready: _Ready, call: Call, arrays: dict[int, Any]) -> Values:
    """The values of the roles that only some kernels have: those for tables, checks, trees and a workspace."""
    compiled, workspace = ready.compiled, ready.launch_plan.workspace
    plan, lowered, *_ = compiled.generated
    keys = lowered.signatures["fold"].keys
    given: Values = {}
    if "table_size" in keys:
        given["table_size"] = {slot: math.prod(arrays[slot].shape[-2:]) for slot in keys["table_size"]}
    if "scatter_sum" in keys:
        layouts = [(tuple(arrays[each.table.attr.slot].shape), each.table.dtype) for each in call.program.scatters]
        given["scatter_sum"] = [_zeros(queue, compiled, layout, fetched=True) for layout in layouts]
        carried = keys.get("scatter_carry", ())
        given["scatter_carry"] = {k: _zeros(queue, compiled, layouts[k], fetched=False) for k in carried}
    if lowered.checks:
        given["reports"] = [_zeros(queue, compiled, ((len(lowered.checks), REPORT_WORDS), DType.INT64), fetched=True)]
    if call.tree:
        items = -(-call.rows // plan.rows_per_group) * plan.group_size
        given["visits"] = [queue.allocate((*call.batch, items), "int32")]
        given["strictness"] = [1 / call.allowance.share if call.allowance else math.inf]
    if workspace:
        given["workspace"] = queue.scratch(workspace[0]), workspace[1]
    return given


def launch_by_item(queue: Queue, compiled: Executable, name: str, given: Values, cost: int) -> None:
    """Launch a merge or `clear`, whose work is a number of independent items of `cost` operations each."""
    if items := given["size"]["items"]:
        lowered = compiled.generated.lowered
        groups = -(-items // lowered.items_per_group)
        queue.launch(compiled.kernels[name], groups, lowered.signatures[name].bind(given), items * cost)


def _zeros(queue: Queue, compiled: Executable, layout: tuple[tuple[int, ...], DType], fetched: bool) -> Buffer:
    """A buffer of zeros with this shape and dtype. One that will not be `fetched` is scratch."""
    shape, dtype = layout
    size = math.prod(shape) * dtype.size
    buffer = queue.allocate(shape, dtype.label) if fetched else queue.scratch(size)
    launch_by_item(queue, compiled, "clear", {"size": {"items": size // 4}, "result": [buffer]}, 30)
    return buffer


def _merged(queue: Queue, compiled: Executable, merge: Merge, state: list[Buffer]) -> list[Buffer]:
    if merge.earlier:
        runs = _merged(queue, compiled, merge.earlier, state)
        state = [runs[position] for position in merge.state]
    results = list(starmap(queue.allocate, merge.results))
    given: Values = {"size": merge.sizes, "state": state, "result": results}
    if merge.by_row is not None:
        given["domain_table"] = {"by_row": queue.read(merge.by_row)}
    launch_by_item(queue, compiled, merge.name, given, merge.cost)
    return results


def _by_fold(call: Call, compiled: Executable, results: list[Any]) -> list[Any]:
    """Split each output group's one result among its folds, and return them in the order of the folds."""
    found = {}
    for (group, _), whole in zip(compiled.generated.lowered.output_groups, results, strict=True):
        start = 0
        for member, width in zip(group.members, group.widths, strict=True):
            found[member] = call.memory.join([whole[..., start : start + width]])
            start += width
    return [found[member] for member in range(len(found))]


def _number(leaf: Node, value: float) -> float:
    """A number too large for its float32 parameter becomes infinite, since packing it would raise an error."""
    if abs(value) >= _ROUNDS_TO_FLOAT32_INFINITY and leaf.dtype == DType.FLOAT32:
        return math.copysign(math.inf, value)
    return value


def _packed(call: Call, leaves: Sequence[Node], arrays: dict[int, Any], values: Sequence[Any]) -> Any:
    """One array with these inputs side by side; see `transforms/argument_packing.py`."""
    if leaves[0].attr.storage == NUMBER:
        numbers = [_number(leaf, values[leaf.attr.slot].value) for leaf in leaves]
        return call.memory.adopt(np.array([numbers], leaves[0].dtype.label))
    members = [arrays[leaf.attr.slot] for leaf in leaves]
    return call.memory.join([array.reshape((math.prod(array.shape[:-1]), array.shape[-1])) for array in members])
