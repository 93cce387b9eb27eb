"""Lists the pairs at which a formula is not zero, or those that its mask keeps, in row-major order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from portalazy._compiler.analysis.skipping import pair_counter
from portalazy._compiler.functions import complex_dispatch, composites, elementary
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.half_types import half_type
from portalazy._compiler.ir.monoids import PairList
from portalazy._compiler.ir.ops import apply, either
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._frontend.evaluation import all_pairs, at_indices, hoisted, reductions
from portalazy._frontend.inputs import formula as formulas
from portalazy._frontend.inputs import reading
from portalazy._frontend.inputs.formula import Formula
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.patterns import Condition
from portalazy._runtime.call import Call
from portalazy._runtime.devices.location import HOST
from portalazy._runtime.launch.out_of_memory import host_can_hold, readable
from portalazy._runtime.launch.pair_lists import TooManyPairs, bytes_for
from portalazy._runtime.sorting.pair_order import row_major
from portalazy._runtime.strategies.dispatch import launch
from portalazy._runtime.strategies.explain import Explanation
from portalazy._sparsity.ragged import MOST_POINTS


def nonzero(library: Library, formula: Formula) -> Any:
    """The indices of the entries of `dense` that are not zero, with one row for each of its axes."""
    (formula,) = reading.current([formula])
    width = formula.node.width
    pairs = _listed(library, *_request(library, formula, only_nonzeros=True), value_bytes=9 * width * (width > 1))
    if width == 1:
        return pairs
    is_nonzero = formulas.apply(_is_nonzero, [_unmasked(formula)])
    owners, places = library.xp.where(at_indices.values_at(library, is_nonzero, list(pairs)))
    return library.xp.concatenate([pairs[:, owners], places[None]])


def entries(library: Library, formula: Formula) -> tuple[Any, Any]:
    """The indices and the values (P, D) of the pairs that the mask keeps, or without a mask of the nonzeros."""
    (formula,) = reading.current([formula])
    node, frame = formula.node, formula.frame
    value_bytes = node.width * node.dtype.size * (1 + complex_dispatch.is_complex(node))
    pairs = _listed(library, *_request(library, formula, only_nonzeros=not frame.mask), value_bytes)
    return pairs, at_indices.values_at(library, _unmasked(formula), list(pairs))


def explanation(library: Library, formula: Formula, name: str) -> Explanation:
    """What `explain` returns for "nonzero" or "to_sparse"."""
    (formula,) = reading.current([formula])
    call, values = _request(library, formula, only_nonzeros=name == "nonzero" or not formula.frame.mask)
    return reductions.explanation_of(
        library, reductions.Request(call, values, False), f"{name}, counted and then listed"
    )


def _unmasked(formula: Formula) -> Formula:
    return formula._replace(frame=formula.frame._replace(mask=()))


@complex_dispatch.takes_complex
def _is_nonzero(node: Node) -> Node:
    """Whether each entry is not zero, in the dtype in which users get it. NaN is not zero."""
    if complex_dispatch.is_complex(node):
        return either(*map(elementary.truth, complex_dispatch.parts(node)))
    half = half_type([node])
    return elementary.truth(apply(f"to_{half}", node) if half else node)


@complex_dispatch.takes_complex
def _has_nonzero(node: Node) -> Node:
    by_entry = _is_nonzero(node)
    return by_entry if node.width == 1 else composites.extreme(by_entry, "maximum")


def _request(library: Library, formula: Formula, only_nonzeros: bool) -> tuple[Call, tuple[Any, ...]]:
    """The Call that lists the pairs of an up-to-date formula's mask, and the values of its slots."""
    if library.is_tracing():
        raise NotImplementedError(
            "The number of pairs that nonzero and to_sparse give depends on the data, so they cannot be traced. "
            "Call them outside the graph."
        )
    frame = formula.frame
    columns = frame.sizes[1]
    if columns > MOST_POINTS:
        raise ValueError(f"Pairs can be listed among {MOST_POINTS:,} columns, not {columns:,}. Take slices of them.")
    if only_nonzeros:  # This test comes last, since the mask may guard the formula's indices.
        frame = frame._replace(mask=(*frame.mask, Condition(formulas.apply(_has_nonzero, [_unmasked(formula)]))))
    call, values, _ = all_pairs.request(library, _program, [formulas.of_number(1)._replace(frame=frame)])
    return call, values


def _program(_: Node) -> Program:
    return program(Fold(PairList(), (graph.constant(1, DType.INT64),)))


def _results_of(call: Call, values: Sequence[Any]) -> list[Any]:
    return launch(call, values)[0]


def _listed(library: Library, call: Call, values: Sequence[Any], value_bytes: int) -> Any:
    """Run a `_request`, and return the int64 indices (batch axes + 2, pairs).

    `value_bytes` is the memory that the caller will then need for each pair. It counts when a large result is refused.
    """
    memory = call.memory
    if memory.is_capturing():
        raise RuntimeError("nonzero and to_sparse wait for the number of pairs, which a CUDA graph forbids.")
    with library.as_constants(values, "nonzero and to_sparse") as constants:
        if 0 in (*call.batch, call.rows, call.columns):
            return memory.adopt(np.empty((len(call.batch) + 2, 0), np.int64))
        call, values = hoisted.compute_parts(call, tuple(constants), _results_of)
        call, values = hoisted.compute_by_cost(library, call, values, _results_of)
        try:
            counts, starts, listed = _results_of(call, values)
        except TooManyPairs as refusal:
            pairs = refusal.pairs
            if refusal.memory is not memory:
                pairs = int(_results_of(call._replace(program=pair_counter(call.program)), values)[0].sum())
            raise _too_large(call, pairs, value_bytes) from None
        if memory.location != HOST:
            return _row_major_on_device(library.xp, call, counts, starts, listed)
        if not host_can_hold(bytes_for(len(listed), len(call.batch)) + len(listed) * value_bytes):
            raise _too_large(call, len(listed), value_bytes)
        counts, starts, listed = map(memory.inspect, (counts, starts, listed))
        return memory.adopt(row_major(counts, starts, listed, call.columns))


def _row_major_on_device(xp: Any, call: Call, counts: Any, starts: Any, listed: Any) -> Any:
    """`row_major` for tensors on a GPU, by torch's sort of each pair's position in the dense matrix."""
    order = starts.reshape(-1).argsort()
    positions = (order * call.columns).repeat_interleave(counts.reshape(-1)[order], output_size=len(listed))
    positions = positions.add_(listed).sort().values
    indices = positions.new_empty((len(call.batch) + 2, len(listed)))
    for axis, size in reversed(list(enumerate((*call.batch, call.rows, call.columns)))):
        xp.remainder(positions, size, out=indices[axis])
        positions.floor_divide_(size)
    return indices


def _too_large(call: Call, pairs: int, value_bytes: int) -> MemoryError:
    size = readable(bytes_for(pairs, len(call.batch)) + pairs * value_bytes)
    return MemoryError(
        f"The result has {pairs:,} pairs and needs {size}, which is more than the memory of its arrays holds. "
        "Keep fewer pairs, take a few rows at a time, as in K[a:b, :], or reduce K.masked(condition) with no list."
    )
