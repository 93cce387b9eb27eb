"""Finds nearest neighbours in two steps: a dot product picks candidates, and the user's formula ranks them.

An error bound proves for each row that no neighbour was missed. Rows without that proof get the plain search.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.ir.program import Program
from portalazy._compiler.transforms.knn_prefilter import Filter
from portalazy._runtime.call import Call

Run = Callable[[Call, Sequence[Any]], list[Any]]
_SAMPLE = 64


def search(call: Call, values: Sequence[Any], plan: Filter, run: Run) -> list[Any]:
    """Compute the results of `call` through the filter. `run` runs one plain traversal."""
    memory, x, y = call.memory, values[plan.x.attr.slot], values[plan.y.attr.slot]

    def over(program: Program, rows: int, columns: int, *arrays: Any) -> list[Any]:
        batch = tuple(arrays[0].shape[:-2]) if len(arrays) == 1 else call.batch
        return run(call._replace(program=program, batch=batch, rows=rows, columns=columns), arrays)

    near_x, near_y = _centred(call, plan, x, y)
    (x_norms,), (y_norms,) = over(plan.norms[0], call.rows, 1, near_x), over(plan.norms[1], call.columns, 1, near_y)
    scores, candidates = over(plan.scores, call.rows, call.columns, near_x, near_y, y_norms)
    del near_x, near_y
    starts, numbers = np.arange(call.rows) * plan.candidates, np.arange(plan.candidates)
    listed = candidates.reshape((*candidates.shape[:-2], -1, 1)), *(memory.adopt(a[:, None]) for a in (starts, numbers))
    results = over(plan.ranking, call.rows, plan.candidates, x, y, *listed)

    proved = _is_proved(plan, *(memory.inspect(array[..., -1]) for array in (x_norms, scores, results[0])))
    doubtful = np.flatnonzero(~proved.reshape(-1, call.rows).all(0))
    if len(doubtful):
        rows = memory.adopt(doubtful)
        again = over(plan.plain, len(doubtful), call.columns, x[..., rows, :], y)
        for result, part in zip(results, again, strict=True):
            result[..., rows, :] = part
    return results


def _centred(call: Call, plan: Filter, x: Any, y: Any) -> tuple[Any, Any]:
    """Shift both clouds towards the origin, which keeps the distances and makes the dot products more accurate.

    That takes two copies, so it is done only for clouds that lie far from the origin.
    """
    if any(leaf.attr.storage != leaf.dtype.label for leaf in (plan.x, plan.y)):
        return x, y
    sample = call.memory.inspect(call.memory.join([y[..., :: max(1, call.columns // _SAMPLE), :]]))
    with np.errstate(all="ignore"):
        centre = sample.mean(-2, keepdims=True)
        if not (np.square(centre).sum(-1) > np.square(sample - centre).sum(-1).mean(-1, keepdims=True)).any():
            return x, y
        shift = call.memory.adopt(centre)
        return x - shift, y - shift


def _is_proved(plan: Filter, x_norms: NDArray[Any], scores: NDArray[Any], worst: NDArray[Any]) -> NDArray[np.bool_]:
    """For each row, whether every column that is not a candidate is farther than the `worst` neighbour found.

    Such a column scored no better than the last candidate, whose score is in `scores`.
    """
    limits = np.finfo(worst.dtype)
    with np.errstate(all="ignore"):
        squared = worst.astype(np.float64) ** (2 if plan.is_root else 1)
        # A column that is no farther than that has |y| <= |x| + distance.
        reach = (2 * np.sqrt(x_norms.astype(np.float64)) + np.sqrt(squared)) ** 2
        doubt = plan.error * reach + 8 * plan.x.width * float(limits.tiny)
        return (x_norms + 2 * scores.astype(np.float64) - doubt > squared) & (reach < limits.max / 4)  # type: ignore[no-any-return]
