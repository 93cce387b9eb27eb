"""Looks at a call's values to choose its device, and to find the Specialisation that its kernel is compiled for.

A call that has been seen before takes one lookup. What `prepare` finds has three kinds of cause:

- The Call, the shapes of its arrays and the classes of its parameters. They are the key.
- Whatever else can change between two calls, such as torch's flags. `_settings` reads it all, for every call.
- The fixed properties of the Program, the domain and the device.

So nothing but `_settings` may read a global setting, and nothing may read more of a value than the key has.
"""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from portalazy import _memo
from portalazy._compiler.analysis import node_bounds, ranges
from portalazy._compiler.analysis.node_bounds import TreeKey
from portalazy._compiler.ir.graph import NUMBER
from portalazy._compiler.pipeline import Specialisation
from portalazy._compiler.planning.target import MATMUL_MODES, Policy
from portalazy._compiler.transforms import scaling
from portalazy._runtime import tolerance
from portalazy._runtime.call import Call, Memory
from portalazy._runtime.devices import automatic
from portalazy._runtime.devices.device_set import Device, DeviceSet, members_of
from portalazy._runtime.devices.location import HOST
from portalazy._runtime.launch import domain_tables
from portalazy.backends.device_copies import SNAPSHOTS, is_resident
from portalazy.backends.interface import Backend

# With fewer operations than these, scaling the results back would cost more than subnormal numbers usually do.
_LEAST_SCALED_WORK, _LEAST_SCALED_WORK_PER_BYTE = 1e6, 64
# With fewer pairs in a batch entry, neither a call nor its derivatives skip any, so it need not look up the tolerance.
FEWEST_PAIRS_FOR_A_TREE = 2**18

_DOMAIN = Call._fields.index("domain")
_shape_of = attrgetter("shape")
_new_tuple = tuple.__new__  # A named tuple's own constructor is a Python function, which shows in a small call.

# The `_Seen` of recent calls. Those with a domain are kept apart, so that they and their tables are freed with it.
_SEEN = _memo.bounded(512)
_SEEN_BY_DOMAIN = _memo.by_owner()


class Prepared(NamedTuple):
    """What is worked out about a call before it runs."""

    backend: Backend
    known: Specialisation
    batch_sizes: tuple[int, ...]  # The batch axes that the kernel sees, after `_collapse_batch`.
    work: float  # An estimate of the call's operations.
    copied: int  # The bytes of its inputs, and of its results for rows and columns.
    policy: Policy
    may_skip: bool  # False if the call is surely too small for a tree.
    last_launch: list[Any]  # One item, in which runner.py leaves the kernel and the launch plan for equal calls.
    arrays: dict[int, Any]  # The arrays that the kernel reads, by slot. Equal calls share all the other fields.


class _Seen(NamedTuple):
    """What is remembered of a call. It holds none of its arrays, and not its domain."""

    sizes: tuple[float, int, bool]  # The last arguments of `_settings`,
    settings: tuple[Any, ...]  # and what that returned.
    shared: tuple[Any, ...]  # The fields of its Prepared, but for the arrays.


def prepare(call: Call, values: Sequence[Any]) -> Prepared:
    """Choose the call's device and Specialisation, or reuse those of an equal call under the same settings."""
    program, arrays = call.program, {}
    slots = program.array_slots
    if call.tree:
        slots += tuple(node_bounds.box_slots(program, call.tree.first_slot))
    for slot in slots:
        arrays[slot] = _without_repeats(values[slot], call.memory) if call.batch else values[slot]
    for scatter in program.scatters:  # A table's gradient has every batch entry that the table has.
        arrays[scatter.table.attr.slot] = values[scatter.table.attr.slot]
    classes = size_classes(call, values)
    fields: tuple[Any, ...]
    if call.domain is None:
        recent, fields = _SEEN, call
    else:
        recent = _SEEN_BY_DOMAIN.get(call.domain) or _SEEN_BY_DOMAIN.setdefault(call.domain, _memo.Bounded())
        fields = call[:_DOMAIN] + call[_DOMAIN + 1 :]
    key = fields, call.memory.location, classes, *map(_shape_of, arrays.values())
    seen = recent.get(key)
    if seen is None or seen.settings != _settings(call, arrays, seen.sizes):
        seen = recent.store(key, _work_out(call, arrays, classes))
    return _new_tuple(Prepared, (*seen.shared, arrays))


def _work_out(call: Call, arrays: dict[int, Any], classes: tuple[int, ...]) -> _Seen:
    program, entries = call.program, math.prod(call.batch)
    shapes = [array.shape[:-2] for array in arrays.values()]
    batch_sizes, batch_axes = _collapse_batch(call.batch, [*shapes, call.domain.batch if call.domain else ()])
    work = float(entries * (domain_tables.pair_work(call) + call.rows * program.row_cost))
    result_bytes = entries * (call.rows * program.row_bytes + call.columns * program.column_bytes)
    copied = sum(array.nbytes for array in arrays.values()) + result_bytes
    shares_entries = not all(
        scatter.is_exclusive(batch_axes[program.array_slots.index(scatter.table.attr.slot)])
        for scatter in program.scatters
    )
    sizes = work, copied, shares_entries
    backend, policy, may_skip, fixed_order = settings = _settings(call, arrays, sizes)
    is_worth_scaling = work >= max(_LEAST_SCALED_WORK, _LEAST_SCALED_WORK_PER_BYTE * result_bytes)
    may_scale = is_worth_scaling and not backend.limits.is_gpu and call.memory.location == HOST
    known = Specialisation(
        batch_axes,
        classes,
        *domain_tables.choose_walk(call, entries, backend.limits),
        tuple([_rounded_up(arrays[slot].nbytes) for slot in program.constant_slots]),
        fixed_order,
        scaling.scaled(program) if may_scale else None,
        policy if policy.tolerance is None else policy._replace(tolerance=None),
        call.tree and TreeKey(call.tree.first_slot, call.tree.leaf, call.tree.only_conditions),
    )
    prepared = Prepared(backend, known, batch_sizes, work, copied, policy, may_skip, [None], arrays)
    return _Seen(sizes, settings, prepared[:-1])


def _settings(call: Call, arrays: dict[int, Any], sizes: tuple[float, int, bool]) -> tuple[Backend, Policy, bool, bool]:
    """Returns the call's device, its policy, `may_skip` and `fixed_order`, as the process's state now has them.

    `sizes` has its work, its copied bytes, and whether several pairs may add to one entry of a table.
    """
    work, copied, shares_entries = sizes
    moved = copied - _resident_bytes(call, arrays) if SNAPSHOTS and work > automatic.SMALL_WORK else copied
    backend = automatic.choose(call.device, call.memory.location, work, moved, call.program.uses_float64)
    policy = call.policy or backend.policy
    may_skip = bool(call.rows * call.columns >= FEWEST_PAIRS_FOR_A_TREE or call.is_sparse or backend.overrides.tree)
    if call.policy is None:
        is_shared = isinstance(call.device, DeviceSet)
        if policy.matmul_mode == "tensor" or is_shared:
            policy = policy_for(call.device or backend, call.memory)
        if (may_skip or is_shared or backend.overrides.far_field) and (asked := tolerance.current()) is not None:
            policy = policy._replace(tolerance=asked)
    return backend, policy, may_skip, shares_entries and call.memory.needs_fixed_order(backend)


def policy_for(device: Device, memory: Memory) -> Policy:
    """The policy of a new call: its device's default, and what its arrays and the user let tensor cores do."""
    members = members_of(device)
    policy = max((member.policy for member in members), key=lambda each: MATMUL_MODES.index(each.matmul_mode))
    if policy.matmul_mode != "tensor" or not any(member.limits.tensor_cores for member in members):
        return policy
    # The name of a set of devices is never that of a location, so its calls may always be cut.
    is_never_cut = policy.is_never_cut or memory.location.name == device.name
    return policy._replace(tf32=policy.tf32 or memory.allows_tf32(), is_never_cut=is_never_cut)


def ready_for_cutting(call: Call, classes: Sequence[int]) -> Call:
    """The call, marked so that its chunks' kernels assume no more about a parameter's size than the whole call's would.

    `classes` are the whole call's `size_classes`. A chunk may hold only the moderate entries of a batch, or a copy on
    the host. Its kernel would then round differently, but the gradient of `logsumexp`, which may be cut elsewhere,
    needs the same bits.
    """
    leaves = zip(ranges.classed_inputs(call.program), classes, strict=True)
    return call._replace(unclassed=frozenset(leaf.attr.slot for leaf, size in leaves if not size))


def size_classes(call: Call, values: Sequence[Any]) -> tuple[int, ...]:
    """What the call's kernel may assume about the magnitude of each of the Program's `classed_inputs`."""
    classes = []
    for leaf in ranges.classed_inputs(call.program):
        slot = leaf.attr.slot
        if leaf.attr.storage == NUMBER:
            classes.append(ranges.size_class(values[slot].value))
        elif call.memory.location != HOST or slot in call.unclassed:  # Reading an array on a GPU means waiting for it.
            classes.append(ranges.UNKNOWN)
        else:
            classes.append(ranges.array_class(call.memory.on_host(values[slot])))
    return tuple(classes)


def _resident_bytes(call: Call, arrays: dict[int, Any]) -> int:
    if call.device is not None or call.memory.location != HOST:
        return 0
    return sum(array.nbytes for array in arrays.values() if is_resident(call.memory.on_host(array)))


def _rounded_up(size: int) -> int:
    """Round up to three significant bits, so that a growing input needs a new kernel only now and then."""
    unit = 1 << max(0, size.bit_length() - 3)
    return max(1, -(-size // unit) * unit)


def _without_repeats(array: Any, memory: Memory) -> Any:
    """Shrink each expanded batch axis to size 1, so that the kernel broadcasts it and nothing copies it."""
    strides = memory.strides(array)[:-2]
    if 0 not in strides or 0 in array.shape:  # NumPy gives an empty array any strides.
        return array
    return array[tuple(slice(None if stride else 1) for stride in strides)]


def _collapse_batch(
    batch: tuple[int, ...], shapes: list[tuple[int, ...]]
) -> tuple[tuple[int, ...], tuple[tuple[bool, ...], ...]]:
    """Drop batch axes of size 1, and join adjacent axes that the same arrays have, so that more calls share a kernel.

    Returns the sizes of the new axes, and for each shape which of them it has.
    """
    sizes: list[int] = []
    holders: list[tuple[bool, ...]] = []
    for axis, size in enumerate(batch, -len(batch)):
        if size == 1:
            continue
        held = tuple(len(shape) >= -axis and shape[axis] != 1 for shape in shapes)
        if holders and holders[-1] == held:
            sizes[-1] *= size
        else:
            sizes.append(size)
            holders.append(held)
    return tuple(sizes), tuple(tuple(held[number] for held in holders) for number in range(len(shapes)))
