"""What results over both i and j have in common: their axes, their calls, and the gradient of a tied value.

Between steps, such a result has the shape (*batch, D), in which each axis that is reduced has size 1.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler.functions import whole_matrix
from portalazy._compiler.functions.complex_dispatch import is_complex
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import ARRAY_RANK, Node
from portalazy._compiler.ir.ops import common_width
from portalazy._compiler.ir.program import Program, program
from portalazy._compiler.ir.promotion import cast, common_dtype, promote
from portalazy._frontend.evaluation import hoisted, mask_planning, reductions
from portalazy._frontend.inputs import formula, reading
from portalazy._frontend.inputs.arrays import of_array
from portalazy._frontend.inputs.formula import Formula, Frame, Layout
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.patterns import all_values
from portalazy._frontend.inputs.placeholders import placeholders_in
from portalazy._frontend.inputs.scalars import whole_number
from portalazy._runtime.call import Call
from portalazy._runtime.devices import automatic, explicit
from portalazy._runtime.devices.device_set import DeviceSet, device_set_of
from portalazy._runtime.devices.location import HOST

Dims = int | Sequence[int] | None
_ROWS = -2  # As `DeviceSet.axis` counts.


class Axes(NamedTuple):
    """The axes that a result runs over: i, j, and any of the batch axes and the vector axis."""

    frame: Frame
    width: int
    reduced: tuple[int, ...]  # The batch and vector axes that are reduced, as positions in (*batch, D).
    shape: tuple[int, ...]  # That of the result, as the user gets it.

    @property
    def kept_shape(self) -> tuple[int, ...]:
        """The shape of the result between steps."""
        return tuple(1 if axis in self.reduced else size for axis, size in enumerate((*self.frame.batch, self.width)))

    @property
    def entries(self) -> int:
        """The number of matrices of scalars that go into one entry of the result."""
        return math.prod((*self.frame.batch, self.width)[axis] for axis in self.reduced)

    @property
    def keeps_batch(self) -> bool:
        """Whether the result has more than one entry. If not, a kernel may sum over its whole batch."""
        return len(self.reduced) < len(self.frame.batch) + (self.width > 1)

    def over_rows(self, function: Callable[..., Any], rows: Any) -> Any:
        """Reduce an array (*batch, M, D) with a function that NumPy and torch spell alike, such as `sum`."""
        rank = len(self.frame.batch)
        axes = (rank, *(axis + (axis == rank) for axis in self.reduced))
        return function(rows, axis=axes, keepdims=True)[..., 0, :]

    def final(self, result: Any) -> Any:
        """The result in the user's shape. If that has no axes, NumPy's is a scalar, as its own reductions give."""
        result = result.reshape(self.shape)
        return result[()] if isinstance(result, np.ndarray) else result


def axes_of(name: str, operands: Sequence[Formula], dim: Dims, keepdim: bool = False) -> Axes:
    """Check the `dim` of the reduction `name`. It counts in the shape that `dense()` gives, and None is every axis."""
    if placeholders_in(*operands):
        raise TypeError(f"{name} over both i and j needs arrays, and not placeholders.")
    frame, width = formula.share_slots(operands)[2], common_width(*(operand.node for operand in operands))
    rank = len(frame.batch)
    shape = (*frame.batch, *frame.sizes, width)[: rank + 2 + (width > 1)]
    given = range(len(shape)) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    named = [whole_number(axis, "dim") for axis in given]
    axes = {axis + len(shape) * (axis < 0) for axis in named}
    if len(axes) < len(named) or not {rank, rank + 1} <= axes <= set(range(rank + 3)):
        raise ValueError(
            f"{name} of a lazy tensor of shape {shape} cannot take dim={dim!r}. It needs both i and j, "
            f"dim={(rank, rank + 1)}, and may also have any other axis of that shape, once."
        )
    reduced = tuple(min(axis, rank) for axis in sorted(axes) if axis < rank or (axis == rank + 2 and width > 1))
    kept = [1 if axis in axes else size for axis, size in enumerate(shape) if keepdim or axis not in axes]
    return Axes(frame, width, reduced, tuple(kept))


def ordered(library: Library, name: str, operand: Formula, default_float: DType | None = None) -> Formula:
    """The formula in the type that the reduction `name` compares or adds it in. Complex numbers are refused.

    Floats that come from Python numbers alone get `default_float`, or else the library's.
    """
    if is_complex(operand.node):
        raise TypeError(f"{name} takes no complex values. Use .real, .imag or .abs() first.")
    return formula.apply_to_one(_promoted, operand, (default_float or library.default_float(),))


def _promoted(node: Node, default_float: DType) -> Node:
    dtype = common_dtype([node], default_float if node.dtype.is_float else DType.INT64)
    return cast(promote(node, dtype), dtype, ARRAY_RANK)


def parameter(library: Library, array: Any) -> Formula:
    """An array (*batch, D) as a formula that is the same at every pair."""
    return of_array(library, array[..., None, :], 2)


def _integers(library: Library, frame: Frame, count: int) -> Any:
    """The integers below `count`, on the formula's device."""
    memory = frame.memory or library.default_memory()
    return library.arange(count, memory) if library.is_tracing() else mask_planning.index_column(memory, count)[:, 0]


def request(
    library: Library,
    build: Callable[..., Program],
    operands: Sequence[Formula],
    *settings: Hashable,
    factors: Sequence[int] = (),
) -> reductions.Request:
    """The call of `build(*nodes, *settings)` over the pairs that the operands' masks keep.

    A pair adds nothing where an operand at one of the positions `factors` is zero.
    """
    operands = reading.current(operands)
    frame = formula.share_slots(operands)[2]
    planned = mask_planning.plan_mask(library, operands, frame, [operands[position] for position in factors])
    layouts, values = mask_planning.share_planned_slots([*planned.operands, *planned.conditions])
    built, memory = _masked(build, layouts, len(operands), settings), frame.memory or library.default_memory()
    call = Call(built, frame.batch, *frame.sizes, memory, explicit.selected())
    return reductions.Request(call._replace(domain=planned.domain, is_sparse=planned.is_sparse), values, False)


@cache
def _masked(
    build: Callable[..., Program], layouts: tuple[Layout, ...], operands: int, settings: tuple[Hashable, ...]
) -> Program:
    """The Program that `build` makes, under the mask. `layouts` has the operands and then the mask's conditions."""
    nodes = formula.nodes_of(layouts)
    built = build(*nodes[:operands], *settings)
    # The mask comes first, since it may be what keeps the lookups of the other conditions in range.
    return program(*built.sinks, conditions=(*nodes[operands:], *built.conditions))


def run(library: Library, requested: reductions.Request) -> Sequence[Any]:
    """The results of what `request` returned."""
    call, values, _ = requested
    if call.program.results[0].differentiable:
        return library.fold(*hoisted.compute_differentiably(library, call, values))
    call, values = hoisted.compute_parts(call, values, library.fold)
    return library.fold(*hoisted.compute_by_cost(library, call, values, library.fold))


def rounding_alike(library: Library, operand: Formula) -> AbstractContextManager[None]:
    """A context in which every call computes a given pair of the formula on the same kind of device.

    Devices round differently. A pass that looks for a value which an earlier pass found would miss it on another one.
    """
    named = explicit.selected()
    if isinstance(named, DeviceSet):
        if named.shares:
            return explicit.using(replace(named, axis=_ROWS))
        # Measured shares change from call to call, so only members of one model take part: GPUs, if there are any.
        model = max(named.members, key=lambda member: member.limits.is_gpu)
        alike = [each for each in named.members if (type(each), each.description) == (type(model), model.description)]
        return explicit.using(device_set_of(alike))
    if named is not None or (operand.frame.memory or library.default_memory()).location != HOST:
        return nullcontext()
    # For arrays on the host, the automatic choice follows the work, which differs between the passes.
    call, values, _ = request(library, whole_matrix.extremes, [operand], False)
    pairs = math.prod(call.batch, start=1 if call.domain else call.rows * call.columns)
    work = library.example_size(pairs) * (call.domain.pairs if call.domain else 1) * call.program.pair_cost
    arrays = [values[slot] for slot in call.program.array_slots]
    copied = sum(library.example_size(math.prod(array.shape)) * array.itemsize for array in arrays)
    return explicit.using(automatic.choose(None, HOST, work, copied, call.program.uses_float64))


def on_host(array: Any, advice: str) -> Any:
    """An array's values as Python numbers. Under vmap they cannot be read, and the error then ends with `advice`."""
    try:
        return array.tolist()
    except RuntimeError as error:
        error.add_note(f"Under vmap, {advice}.")
        raise


def channels(library: Library, axes: Axes) -> Formula:
    """The numbers 0 to D - 1, along a new first batch axis. A histogram takes scalars, so it bins one entry in each."""
    if axes.width == 1:
        return formula.of_number(0)
    numbers = _integers(library, axes.frame, axes.width)
    return parameter(library, numbers.reshape((axes.width, *[1] * (len(axes.frame.batch) + 1))))


def bin_totals(library: Library, axes: Axes, requested: reductions.Request) -> Any:
    """Run a histogram that was built with `channels`. Its result has the shape (*batch, D, bins)."""
    (found,) = run(library, requested)
    found = library.xp.moveaxis(found[..., 0, :], 0, -2) if axes.width > 1 else found
    return found.sum(axis=axes.reduced, keepdims=True) if axes.reduced and axes.keeps_batch else found


def pair_counts(library: Library, axes: Axes) -> Any:
    """The number of values that go into each entry of the result, as int64."""
    frame = axes.frame
    if not frame.mask:
        count = _integers(library, frame, 1) + axes.entries * math.prod(frame.sizes)
    else:
        rows = reductions.reduce(library, "sum", [formula.of_number(1)._replace(frame=frame)], len(frame.batch) + 1)
        count = axes.over_rows(library.xp.sum, rows) * (axes.width if len(frame.batch) in axes.reduced else 1)
    return library.xp.broadcast_to(count, axes.kept_shape)


def with_gradient(library: Library, axes: Axes, operand: Formula, chosen: Any, key: Any = None) -> Any:
    """Give derivatives to `chosen`, one of the formula's values. The pairs that have that value share them evenly.

    If its `key` is given, the pairs are found by that: see functions/whole_matrix.py.
    """
    (operand,), xp = reading.current([operand]), library.xp
    arrays = [value.array if hasattr(value, "with_array") else value for value in all_values(operand)]
    if not (operand.node.dtype.is_float and library.is_tracked(arrays)):
        return chosen
    is_finite = xp.isfinite(chosen)
    given = [parameter(library, each) for each in (chosen if key is None else key, xp.where(is_finite, chosen, 0))]
    found = run(library, request(library, whole_matrix.ties, [operand, *given], key is not None))
    total, count = (axes.over_rows(xp.sum, rows) for rows in found)
    excess = total / count.detach().clip(1)
    return xp.where(is_finite | (count == 0), chosen + (excess - excess.detach()), excess)
