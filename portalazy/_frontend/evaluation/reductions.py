"""The table of reductions, and the one driver that runs them.

`request` builds a Call, `run` runs it, and `reduce` does both and shapes the result for users.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from portalazy import _memo
from portalazy._compiler.functions.complex_dispatch import is_complex
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, NODES, ROW, Node
from portalazy._compiler.ir.monoids import LogSumExp, Product, SoftmaxAverage, Sum, TopK
from portalazy._compiler.ir.ops import apply, common_width
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.ir.promotion import common_dtype, promote
from portalazy._compiler.ir.vector_ops import expand
from portalazy._frontend.evaluation import at_pairs, hoisted, mask_planning
from portalazy._frontend.evaluation.mask_planning import MaskReading
from portalazy._frontend.evaluation.recent_masks import MaskedCall
from portalazy._frontend.inputs import complex_arrays, reading
from portalazy._frontend.inputs.formula import Formula, Layout, new_tuple, nodes_of, of_number, share_slots
from portalazy._frontend.inputs.library import Library
from portalazy._runtime.call import Call, Memory
from portalazy._runtime.devices import explicit
from portalazy._runtime.devices.device_set import Device
from portalazy._runtime.strategies import dispatch
from portalazy._runtime.strategies.explain import Explanation, explain
from portalazy._runtime.strategies.skipping import may_skip_pairs
from portalazy._sparsity.submatrices import Shuffled


def _sum(count: int, value: Node) -> Fold:
    return Fold(Sum(), (value,))


def _product(count: int, value: Node) -> Fold:
    # The gradient must find the zeros that the product counted.
    return Fold(Product(), (apply("rounded", value),))


def _log_sum_exp(count: int, value: Node, *weights: Node) -> Fold:
    return Fold(LogSumExp(), (apply("rounded", expand(value, common_width(value, *weights))), *weights))


def _softmax_average(count: int, value: Node, weight: Node) -> Fold:
    return Fold(SoftmaxAverage(), (apply("rounded", value), expand(weight, common_width(value, weight))))


def _selection(largest: bool = False, nan_wins: bool = True) -> Callable[[int, Node], Fold]:
    # Exact, so that a tie in the user's formula is a tie here.
    return lambda count, value: Fold(TopK(count, largest, nan_wins), (apply("exact", value),))


class Reduction(NamedTuple):
    """A row of `REDUCTIONS`: how to build a reduction's Fold, and what it takes and returns."""

    fold: Callable[..., Fold]  # Takes K, the formula, and its weight if it has one.
    returns: tuple[int, ...] = (0,)  # Which of the fold's results users get.
    least_dtype: DType = DType.INT64
    weights: tuple[int, ...] = (0,)  # The numbers of weights that it accepts.
    takes_count: bool = False
    factors: tuple[int, ...] = ()  # The operands whose zeros add nothing, so that a sparse one spares those pairs.


_MIN, _MAX, _KMIN = _selection(), _selection(largest=True), _selection(nan_wins=False)
REDUCTIONS = {
    "sum": Reduction(_sum, factors=(0,)),
    "mean": Reduction(_sum, least_dtype=DType.FLOAT32, factors=(0,)),
    "prod": Reduction(_product),
    "logsumexp": Reduction(_log_sum_exp, least_dtype=DType.FLOAT32, weights=(0, 1), factors=(1,)),
    "sumsoftmaxweight": Reduction(_softmax_average, least_dtype=DType.FLOAT32, weights=(1,)),
    "min": Reduction(_MIN),
    "argmin": Reduction(_MIN, (1,)),
    "min_argmin": Reduction(_MIN, (0, 1)),
    "max": Reduction(_MAX),
    "argmax": Reduction(_MAX, (1,)),
    "max_argmax": Reduction(_MAX, (0, 1)),
    "Kmax": Reduction(_MAX, takes_count=True),
    "argKmax": Reduction(_MAX, (1,), takes_count=True),
    "Kmax_argKmax": Reduction(_MAX, (0, 1), takes_count=True),
    "Kmin": Reduction(_KMIN, takes_count=True),
    "argKmin": Reduction(_KMIN, (1,), takes_count=True),
    "Kmin_argKmin": Reduction(_KMIN, (0, 1), takes_count=True),
}


class Request(NamedTuple):
    """A checked reduction that is ready to run: its Call, and the values of that call's slots."""

    call: Call
    values: tuple[Any, ...]
    transposed: bool  # Whether the user reduces over i, so that the call's rows are the user's columns.


_RECENT = _memo.bounded(512)  # The Call of each recent reduction without a mask, and whether it is transposed.


def is_over_j(name: str, operands: Sequence[Formula], axis: int | None) -> bool:
    """Whether `axis` means j and not i. It raises if it means neither.

    As in PyKeOps, it counts in the shape of the first operand. Beyond that shape, it counts the weight's batch axes
    too.
    """
    first = len(operands[0].frame.batch)
    for start in (first, len(operands[-1].frame.batch)):
        if start >= first and axis in (start, start + 1):
            return axis != start
    raise ValueError(
        f"{name} of a lazy tensor of shape {operands[0].shape} needs "
        f"dim={first} (over i) or dim={first + 1} (over j), not {axis!r}."
    )


def request(
    library: Library, name: str, operands: Sequence[Formula], axis: int | None, count: int | None, all_columns: int = 0
) -> Request:
    """Check a reduction of `operands[0]`, weighted by the others, plan its mask, and return the Call to run.

    If the operands are one shard of the points that are reduced over, `all_columns` is the number in all shards.

    The Call is remembered, but the values are brought up to date, and the mask is checked for edits, every time.
    """
    operands = reading.current(operands)
    layouts, values, frame = share_slots(operands)
    batch, rows, columns, memory, mask = frame
    given = name, axis, count, all_columns, memory or library.default_memory(), library.default_float()
    device, ranks = explicit.selected(), (len(operands[0].frame.batch), len(operands[-1].frame.batch))
    key = given, device, layouts, batch, rows, columns, ranks
    try:
        found = None if mask else _RECENT.get(key)
    except TypeError:  # While a graph is traced, sizes may be symbols, which have no hash.
        return _new_request(library, operands, None, device, *given)
    if found:
        return new_tuple(Request, (found[0], values, found[1]))
    if not mask and mask_planning.is_plain(operands, frame):
        made = _new_request(library, operands, None, device, *given)
        _RECENT.store(key, (made.call, made.transposed))
        return made
    if library.is_tracing():
        return _new_request(library, operands, None, device, *given)

    read = mask_planning.read_mask(library, operands, frame)
    masked = MaskedCall(key, operands, mask, read)
    if recalled := masked.recall():
        return new_tuple(Request, (*recalled, not is_over_j(name, operands, axis)))
    made = _new_request(library, operands, read, device, *given)
    masked.remember(made.call, made.values)
    return made


def _new_request(
    library: Library,
    operands: Sequence[Formula],
    read: MaskReading | None,
    device: Device | None,
    name: str,
    axis: int | None,
    count: int | None,
    all_columns: int,
    memory: Memory,
    default_float: DType,
) -> Request:
    """`request` for a reduction that is not remembered. It reads no setting: those are arguments, and in the key."""
    reduction = REDUCTIONS.get(name)
    if reduction is None:
        raise ValueError(f"Unknown reduction {name!r}. The reductions are: {', '.join(REDUCTIONS)}.")
    if len(operands) - 1 not in reduction.weights:
        raise TypeError(f"{name} {'takes no' if len(operands) > 1 else 'needs a'} weight.")
    if (count is not None) != reduction.takes_count:
        raise TypeError(f"{name} {'needs' if count is None else 'takes no'} K.")
    layouts, values, frame = share_slots(operands)
    transposed = not is_over_j(name, operands, axis)
    rows, columns = reversed(frame.sizes) if transposed else frame.sizes
    points = all_columns or columns
    if count is not None and not 1 <= count <= points:
        raise ValueError(f"K must be between 1 and the {points} points that are reduced over, not {count}.")
    settings = name, len(operands), transposed, count or 1, default_float
    if mask_planning.is_plain(operands, frame):
        call = Call(_program(layouts, *settings), frame.batch, rows, columns, memory, device)
        return Request(call, values, transposed)

    factors = [operand for number, operand in enumerate(operands) if number in reduction.factors]
    planned = mask_planning.plan_mask(library, operands, frame, factors, read, COLUMN if transposed else ROW)
    domain = planned.domain.transposed if planned.domain and transposed else planned.domain
    layouts, values = mask_planning.share_planned_slots([*planned.operands, *planned.conditions])
    call = Call(_program(layouts, *settings), frame.batch, rows, columns, memory, device)
    return Request(call._replace(domain=domain, is_sparse=planned.is_sparse), values, transposed)


@cache
def _is_complex(handle: int) -> bool:
    return is_complex(NODES[handle])


@cache
def _program(
    layouts: tuple[Layout, ...], name: str, operands: int, transposed: bool, count: int, default_float: DType
) -> Program:
    """The Program of a reduction. `layouts` has the operands and then the conditions."""
    reduction, nodes = REDUCTIONS[name], nodes_of(layouts)
    nodes = list(graph.transposed(nodes)) if transposed else nodes
    dtype = common_dtype(nodes[:operands], reduction.least_dtype)
    if dtype.is_float:
        dtype = common_dtype(nodes[:operands], default_float)
    fold = reduction.fold(count, *(promote(node, dtype) for node in nodes[:operands]))
    return program(fold, conditions=tuple(nodes[operands:]))


# What a reduction's fold gave: its results, the fold, the half type that users get them in (or None), and the number of
# points that it ran over. It is a plain tuple, since a named tuple's constructor would show in a small call.
Folded = tuple[Sequence[Any], Fold, str | None, int]
# Takes the arguments of `reduce`, with real operands. A process group has one that sends the columns round its ranks.
Evaluator = Callable[[Library, str, Sequence[Formula], int | None, int | None], Folded]


def reduce(
    library: Library,
    name: str,
    operands: Sequence[Formula],
    axis: int | None,
    count: int | None = None,
    evaluator: Evaluator | None = None,
) -> Any:
    """Reduce `operands[0]`, weighted by the others, and return the result as users get it. `count` is a top-k's K.

    Without an `evaluator`, the fold runs in this process.
    """
    if _is_complex(operands[0].handle) or _is_complex(operands[-1].handle):
        parts = reduce(library, name, complex_arrays.real_operands(name, operands), axis, count, evaluator)
        return complex_arrays.from_planar(library, parts)
    if evaluator is None:
        results, fold, half_type, points = run(library, name, request(library, name, operands, axis, count))
    else:
        results, fold, half_type, points = evaluator(library, name, operands, axis, count)

    result = results[0]
    if name == "mean" and operands[0].frame.mask:
        kept = reduce(library, "sum", [of_number(1)._replace(frame=operands[0].frame)], axis, None, evaluator)
        result = result / library.converted(kept.clip(1), fold.dtype.label)
    elif name == "mean":
        result = result / points
    if half_type:
        result = library.converted(result, half_type)
    if type(fold.monoid) is not TopK:  # `isinstance` would make a Python call, as for any abstract class.
        return result

    best = result > 0 if operands[0].node.dtype == DType.BOOL else result
    chosen = [(best, results[1])[number] for number in REDUCTIONS[name].returns]
    if count is not None and fold.channels > 1:
        chosen = [each.reshape((*each.shape[:-1], count, fold.channels)) for each in chosen]
    return chosen[0] if len(chosen) == 1 else tuple(chosen)


def run(library: Library, name: str, requested: Request) -> Folded:
    """Run what `request` returned for the reduction of that name. Its per-point parts are computed first."""
    call, values, _ = requested
    half_type, returns_values = call.program.half_type, 0 in REDUCTIONS[name].returns
    if returns_values:
        call, values = hoisted.compute_differentiably(library, call, values)
    else:
        call, values = hoisted.compute_parts(call, values, library.fold)
    (fold,) = call.program.folds
    if type(fold.monoid) is not TopK:
        return library.fold(call, values), fold, half_type, call.columns
    results = library.fold(*hoisted.compute_by_cost(library, call, values, library.fold))
    if returns_values and fold.dtype.is_float and library.is_tracked(values):
        best, columns = results
        results = at_pairs.at_winners(library, call, values, best, columns), columns
    return results, fold, half_type, call.columns


def explanation(library: Library, name: str, operands: Sequence[Formula], axis: int, count: int | None) -> Explanation:
    """What `explain` returns for a reduction. It launches only to reorder points, or to try skipping pairs."""
    if is_complex(operands[0].node) or is_complex(operands[-1].node):
        operands = complex_arrays.real_operands(name, operands)
    requested = request(library, name, operands, axis, count)
    return explanation_of(library, requested, f"{name} over {'i' if requested.transposed else 'j'}")


def explanation_of(library: Library, requested: Request, title: str) -> Explanation:
    call, values, transposed = requested
    in_blocks = call._replace(domain=call.domain.pattern) if isinstance(call.domain, Shuffled) else call
    with library.examples_of(values) as examples:
        parts, needs_values = [], may_skip_pairs(in_blocks, examples)

    def results_of(part: Call, given: Sequence[Any]) -> Any:
        parts.append(part)
        if needs_values:
            with library.examples_of(given) as examples:
                return dispatch.launch(part, examples)[0]
        shapes = zip(part.program.result_shapes(part.batch, part.rows, 1), part.program.results, strict=True)
        return [part.memory.adopt(np.empty(shape, field.dtype.label)) for shape, field in shapes]

    call, values = hoisted.compute_parts(call, values, results_of)
    call, values = hoisted.compute_by_cost(library, call, values, results_of)
    with library.examples_of(values) as examples:
        return explain(call, examples, title, transposed, parts)
