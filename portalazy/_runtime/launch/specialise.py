"""Looks at a call's values to choose its device, and to find the Specialisation that its kernel is compiled for."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from portalazy._compiler.analysis import ranges
from portalazy._compiler.ir.graph import NUMBER, Node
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


class Prepared(NamedTuple):
    """What is worked out about a call before it runs."""

    backend: Backend
    known: Specialisation
    batch_sizes: tuple[int, ...]  # The batch axes that the kernel sees, after `_collapse_batch`.
    arrays: dict[int, Any]  # The arrays that the kernel reads, by slot.
    work: float  # An estimate of the call's operations.
    copied: int  # The bytes of its inputs, and of its results for rows and columns.
    policy: Policy
    may_skip: bool  # False if the call is surely too small for a tree.


def prepare(call: Call, values: Sequence[Any]) -> Prepared:
    program, entries = call.program, math.prod(call.batch)
    arrays = {slot: values[slot] for slot in program.array_slots}
    if call.batch:
        arrays = {slot: _without_repeats(array, call.memory) for slot, array in arrays.items()}
        # A table's gradient has every batch entry that the table has.
        arrays |= {scatter.table.attr.slot: values[scatter.table.attr.slot] for scatter in program.scatters}
        shapes = [array.shape[:-2] for array in arrays.values()]
        batch_sizes, batch_axes = _collapse_batch(call.batch, [*shapes, call.domain.batch if call.domain else ()])
    else:
        batch_sizes, batch_axes = (), ((),) * (len(arrays) + 1)
    work = float(entries * (domain_tables.pair_work(call) + call.rows * program.row_cost))
    result_bytes = entries * (call.rows * program.row_bytes + call.columns * program.column_bytes)
    copied = sum([array.nbytes for array in arrays.values()]) + result_bytes
    moved = copied - _resident_bytes(call, arrays) if SNAPSHOTS and work > automatic.SMALL_WORK else copied
    backend = automatic.choose(call.device, call.memory.location, work, moved, program.uses_float64)
    policy = call.policy or backend.policy
    may_skip = bool(call.rows * call.columns >= FEWEST_PAIRS_FOR_A_TREE or call.is_sparse or backend.overrides.tree)
    if call.policy is None:
        is_shared = isinstance(call.device, DeviceSet)
        if policy.matmul_mode == "tensor" or is_shared:
            policy = policy_for(call.device or backend, call.memory)
        if (may_skip or is_shared) and (asked := tolerance.current()) is not None:
            policy = policy._replace(tolerance=asked)
    shares_entries = bool(program.scatters) and not all(
        scatter.is_exclusive(batch_axes[program.array_slots.index(scatter.table.attr.slot)])
        for scatter in program.scatters
    )
    is_worth_scaling = work >= max(_LEAST_SCALED_WORK, _LEAST_SCALED_WORK_PER_BYTE * result_bytes)
    may_scale = is_worth_scaling and not backend.limits.is_gpu and call.memory.location == HOST
    known = Specialisation(
        batch_axes,
        tuple([_class_of(leaf, call, values) for leaf in ranges.classed_inputs(program)]),
        *domain_tables.choose_walk(call, entries, backend.limits),
        tuple([_rounded_up(arrays[slot].nbytes) for slot in program.constant_slots]),
        shares_entries and call.memory.needs_fixed_order(backend),
        scaling.scaled(program) if may_scale else None,
        policy if policy.tolerance is None else policy._replace(tolerance=None),
    )
    return Prepared(backend, known, batch_sizes, arrays, work, copied, policy, may_skip)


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
    return tuple([_class_of(leaf, call, values) for leaf in ranges.classed_inputs(call.program)])


def _class_of(leaf: Node, call: Call, values: Sequence[Any]) -> int:
    value, memory = values[leaf.attr.slot], call.memory
    if leaf.attr.storage == NUMBER:
        return ranges.size_class(value.value)
    # Reading an array on a GPU would mean waiting for the GPU.
    if memory.location != HOST or leaf.attr.slot in call.unclassed:
        return ranges.UNKNOWN
    return ranges.array_class(memory.on_host(value))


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
