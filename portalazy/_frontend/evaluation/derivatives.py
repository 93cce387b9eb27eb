"""Reverse mode, forward mode and vmap of a `Call`, for any array library.

Each of the three is one more Call, so they compose to any order. A derived Call is a copy of the original with another
Program, and so keeps its sizes, domain, device and policy. An array library supplies a function that evaluates a Call
under its own autodiff, and the few operations in `ArrayOps`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from portalazy._compiler.autodiff import forward, reverse
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._runtime.call import Call, Number

# Computes a Call's results from the values in its slots.
Evaluate = Callable[[Call, Sequence[Any]], Sequence[Any]]


class ArrayOps(NamedTuple):
    """The operations that array libraries spell differently. Each must be differentiable by its library."""

    zeros_like: Callable[[Any], Any]
    cast: Callable[[Any, Any], Any]  # Takes (array, dtype).
    move_axis: Callable[[Any, int, int], Any]  # Takes (array, source, destination).
    broadcast_to: Callable[[Any, tuple[int, ...]], Any]
    sum_to_shape: Callable[[Any, tuple[int, ...]], Any]  # The adjoint of `broadcast_to`.


def vjp(
    ops: ArrayOps, evaluate: Evaluate, call: Call, saved: Sequence[Any], needs: Sequence[bool], adjoints: Sequence[Any]
) -> list[Any]:
    """Return the gradient for each slot that `needs` one, and None for the other slots.

    `saved` has the call's values and then its results, of which those not `needed_for_gradient` may be None.
    `adjoints` has one entry for each result, where None stands for zeros.
    """
    if call.batch:
        wanted = tuple([_wanted(slot, saved[slot], call.batch) for slot, needed in enumerate(needs) if needed])
    else:
        wanted = _wanted_without_batch(tuple(needs))
    seeded = tuple([adjoint is not None for adjoint in adjoints])
    derivative, slots = reverse.backward(call.program, len(needs), wanted, seeded)

    gradients: list[Any] = [None] * len(needs)
    for slot, term in zip(slots, _evaluate_derivative(evaluate, call, derivative, [*saved, *adjoints]), strict=True):
        shape = saved[slot].shape
        term = term if not call.batch and term.shape == shape else ops.sum_to_shape(term, shape)
        gradients[slot] = term if gradients[slot] is None else gradients[slot] + term
    for slot, _, _ in wanted:
        if gradients[slot] is None:  # The formula is constant in this input.
            gradients[slot] = ops.zeros_like(saved[slot])
    return gradients


def _wanted(slot: int, array: Any, batch: tuple[int, ...]) -> reverse.Wanted:
    """Describe an input to reverse mode: whether it has batch axes, and which of the call's it is broadcast along."""
    own = [axis for axis, size in enumerate(array.shape[:-2], 2 - array.ndim) if size != 1]
    shared = [axis for axis, size in enumerate(batch, -len(batch)) if size != 1 and axis not in own]
    return reverse.Wanted(slot, bool(own), tuple(shared))


@cache
def _wanted_without_batch(needs: tuple[bool, ...]) -> tuple[reverse.Wanted, ...]:
    return tuple([reverse.Wanted(slot, False, ()) for slot, needed in enumerate(needs) if needed])


def jvp(ops: ArrayOps, evaluate: Evaluate, call: Call, saved: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    """Return the tangent of each result, given that of each slot. In both, None stands for zeros.

    `saved` is as for `vjp`.
    """
    seeded = frozenset(slot for slot, tangent in enumerate(tangents) if tangent is not None)
    derivative, positions = forward.forward(call.program, len(tangents), seeded)
    seeds = [None if tangent is None else ops.cast(tangent, saved[slot].dtype) for slot, tangent in enumerate(tangents)]

    found: list[Any] = [None] * len(call.program.results)
    terms = _evaluate_derivative(evaluate, call, derivative, [*saved, *seeds])
    for position, term in zip(positions, terms, strict=True):
        found[position] = term if found[position] is None else found[position] + term
    return found


def _evaluate_derivative(evaluate: Evaluate, call: Call, derivative: Program, values: Sequence[Any]) -> Sequence[Any]:
    if not derivative.sinks:
        return ()
    # Arrays that the derivative does not read are dropped, so that its results do not keep their history alive.
    read = set(derivative.array_slots)
    passed = [value if slot in read or isinstance(value, Number) else None for slot, value in enumerate(values)]
    return evaluate(call._replace(program=derivative, checks_input=False), passed)


def vmap(
    ops: ArrayOps, evaluate: Evaluate, call: Call, values: Sequence[Any], axes: Sequence[int | None], size: int
) -> list[Any]:
    """Return the call's results for each of `size` entries along the values' `axes`, stacked on a new first axis.

    A value whose axis is None is shared by all entries. The mapped axis becomes one more batch axis, so there is one
    call and no loop.
    """
    rank = len(call.batch) + 2
    scattered = [scatter.table.attr.slot for scatter in call.program.scatters]
    stacks, aligned = list(values), list(values)
    for slot, (value, axis) in enumerate(zip(values, axes, strict=True)):
        if axis is not None:
            stacks[slot] = ops.move_axis(value, axis, 0)
        elif slot in scattered:  # A table's gradient has the table's shape, and each entry needs its own.
            stacks[slot] = ops.broadcast_to(value, (size, *value.shape))
        else:
            continue
        aligned[slot] = stacks[slot][(slice(None), *[None] * (rank + 1 - stacks[slot].ndim))]
    found = iter(evaluate(call._replace(program=_keeping_batch(call.program), batch=(size, *call.batch)), aligned))

    results = []
    for fold in call.program.folds:
        for _ in fold.results:
            result = next(found)
            if not fold.keeps_batch:
                result = ops.sum_to_shape(result, (size, *[1] * (rank - 1), result.shape[-1]))
            results.append(result)
    return results + [table.reshape(stacks[slot].shape) for slot, table in zip(scattered, found, strict=True)]


@cache
def _keeping_batch(original: Program) -> Program:
    """Return the Program with no fold that sums over all batch axes, as that would sum over the mapped axis too."""
    sinks = (replace(sink, keeps_batch=True) if isinstance(sink, Fold) else sink for sink in original.sinks)
    return program(*sinks, conditions=original.conditions)
