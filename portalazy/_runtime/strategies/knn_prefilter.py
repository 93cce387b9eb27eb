"""Finds nearest neighbours in two steps: a dot product picks candidates, and the user's formula ranks them.

An error bound proves for each row that no neighbour was missed. Rows without that proof get the plain search.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.ir.graph import ROW
from portalazy._compiler.ir.program import Program
from portalazy._compiler.transforms.hoisting import Part
from portalazy._compiler.transforms.knn_prefilter import FIRST_OTHER_SLOT, Filter
from portalazy._runtime.call import Call

Run = Callable[[Call, Sequence[Any]], list[Any]]
_SAMPLE = 64
_MOST_GROWTH = 4


def search(call: Call, values: Sequence[Any], plan: Filter, run: Run) -> list[Any] | None:
    """Compute the results of `call` through the filter. `run` runs one plain traversal.

    Returns None if the formula turns out not to favour near columns, or if its operands would take too much memory.
    """
    memory, others = call.memory, [values[leaf.attr.slot] for leaf in plan.others]

    def over(program: Program, rows: int, columns: int, *arrays: Any, others: Sequence[Any] = others) -> list[Any]:
        batch = tuple(arrays[0].shape[:-2]) if program in plan.norms else call.batch
        given = (*arrays, *[None] * (FIRST_OTHER_SLOT - len(arrays)), *others)
        return run(call._replace(program=program, batch=batch, rows=rows, columns=columns), given)

    def best_beyond(x: Any, least: NDArray[Any]) -> NDArray[Any]:
        """For each row, the formula's best value at the squared distance `least` or more."""
        if plan.bound is None:
            return least
        with np.errstate(all="ignore"):
            rounded = np.broadcast_to(least, (*call.batch, call.rows)).astype(plan.x.dtype.label)
        rounded_down = memory.adopt(np.nextafter(rounded, 0)[..., None])
        return memory.inspect(over(plan.bound, call.rows, 1, x, None, rounded_down)[0])[..., 0]

    if any(part and _is_oversized(part, call, values) for part in (*plan.parts, *plan.weighted)):
        return None
    x, y = (
        _computed(part, call, values, run) if part else values[node.attr.slot]
        for node, part in zip((plan.x, plan.y), plan.parts, strict=True)
    )
    near_x, near_y = _centred(call, plan, *([_computed(part, call, values, run) for part in plan.weighted] or (x, y)))
    (x_norms,), (y_norms,) = over(plan.norms[0], call.rows, 1, near_x), over(plan.norms[1], call.columns, 1, near_y)
    is_better = np.greater if plan.largest else np.less
    if not plan.is_monotone:
        # Only its values can tell whether the formula is worse at a typical distance than at 0.
        typical = np.sort(memory.inspect(y_norms), axis=-2)[..., call.columns // 2, :] + memory.inspect(x_norms)[..., 0]
        if is_better(best_beyond(x, np.zeros_like(typical)), best_beyond(x, typical)).mean() < 0.5:
            return None
    scores, candidates = over(plan.scores, call.rows, call.columns, near_x, near_y, y_norms)
    del near_x, near_y
    starts, numbers = np.arange(call.rows) * plan.candidates, np.arange(plan.candidates)
    listed = candidates.reshape((*candidates.shape[:-2], -1, 1)), *(memory.adopt(a[:, None]) for a in (starts, numbers))
    results = over(plan.ranking, call.rows, plan.candidates, x, y, *listed)

    row_norms, last_scores, worst = (memory.inspect(array[..., -1]) for array in (x_norms, scores, results[0]))
    least = _least_distance(plan, row_norms, last_scores)
    proved = ~np.isnan(least) & is_better(worst, best_beyond(x, least))
    doubtful = np.flatnonzero(~proved.reshape(-1, call.rows).all(0))
    if len(doubtful):
        rows = memory.adopt(doubtful)
        theirs = [
            each[..., rows, :] if leaf.axes == ROW else each for leaf, each in zip(plan.others, others, strict=True)
        ]
        again = over(plan.plain, len(doubtful), call.columns, x[..., rows, :], y, others=theirs)
        for result, part in zip(results, again, strict=True):
            result[..., rows, :] = part
    return results


def _batch_of(part: Part, values: Sequence[Any]) -> tuple[int, ...]:
    return np.broadcast_shapes(*(tuple(values[part.slots[slot]].shape[:-2]) for slot in part.program.array_slots))


def _points_of(part: Part, call: Call) -> int:
    return call.rows if part.axes == ROW else call.columns


def _is_oversized(part: Part, call: Call, values: Sequence[Any]) -> bool:
    """Whether the part's result would be far larger than the arrays that it is computed from."""
    size = math.prod(_batch_of(part, values)) * _points_of(part, call) * part.program.folds[0].channels
    return size > _MOST_GROWTH * sum(math.prod(values[part.slots[slot]].shape) for slot in part.program.array_slots)


def _computed(part: Part, call: Call, values: Sequence[Any], run: Run) -> Any:
    call = call._replace(program=part.program, batch=_batch_of(part, values), rows=_points_of(part, call), columns=1)
    return run(call, [values[slot] for slot in part.slots])[0]


def _centred(call: Call, plan: Filter, x: Any, y: Any) -> tuple[Any, Any]:
    """Shift both clouds towards the origin, which keeps the distances and makes the dot products more accurate.

    That takes two copies, so it is done only for clouds that lie far from the origin.
    """
    if any(leaf.attr.storage != leaf.dtype.label for leaf in plan.scores.inputs):
        return x, y
    sample = call.memory.inspect(call.memory.join([y[..., :: max(1, call.columns // _SAMPLE), :]]))
    with np.errstate(all="ignore"):
        centre = sample.mean(-2, keepdims=True)
        if not (np.square(centre).sum(-1) > np.square(sample - centre).sum(-1).mean(-1, keepdims=True)).any():
            return x, y
        shift = call.memory.adopt(centre)
        return x - shift, y - shift


def _least_distance(plan: Filter, x_norms: NDArray[Any], scores: NDArray[Any]) -> NDArray[np.float64]:
    """For each row, a lower bound on the squared distance of any column that is not a candidate, or else NaN.

    Such a column scored no better than the last candidate, whose score is in `scores`.
    """
    limits, norms = np.finfo(scores.dtype), x_norms.astype(np.float64)
    with np.errstate(all="ignore"):
        squared = norms + 2 * scores.astype(np.float64)
        # Only a column that is no farther than that matters, and it has |y| <= |x| + distance.
        reach = (2 * np.sqrt(norms) + np.sqrt(squared)) ** 2
        least = squared - plan.error * reach - 8 * plan.x.width * float(limits.tiny)
        return np.where((reach < limits.max / 4) & (least > 0), least, np.nan)
