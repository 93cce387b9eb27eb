"""Cheaper ways to a large call's results, each made of other Programs. They change nothing beyond rounding."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from portalazy._compiler.transforms import batch_fusion
from portalazy._compiler.transforms.factoring import Factored, factored
from portalazy._compiler.transforms.knn_prefilter import filter_for
from portalazy._runtime.call import Call
from portalazy._runtime.launch.specialise import Prepared, ready_for_cutting
from portalazy._runtime.strategies import knn_prefilter
from portalazy._runtime.strategies.knn_prefilter import Run

# In operations. A smaller call would not repay the further launches, on a CPU and on a GPU.
LEAST_WORK, _LEAST_GPU_WORK = 3e7, 3e9
# Some milliseconds of a fast GPU. Saving a fifth of that repays the time that it idles after the host has waited.
_LEAST_WORK_WORTH_A_WAIT = 1e11
_LEAST_COLUMNS = 32
_LEAST_FILTERED_ROWS, _LEAST_COLUMNS_PER_CANDIDATE = 512, 256


class Shortcut(NamedTuple):
    description: str
    take: Callable[[Run], list[Any] | None]  # None if the plain way is needed after all.


def choose(call: Call, values: Sequence[Any], prepared: Prepared) -> Shortcut | None:
    program, backend, slot = call.program, prepared.backend, len(values)
    overrides, limits = backend.overrides.shortcuts, backend.limits
    is_large = prepared.work >= (_LEAST_GPU_WORK if limits.is_gpu else LEAST_WORK) and call.columns >= _LEAST_COLUMNS
    if not (is_large if overrides is None else overrides) or not call.rows * call.columns * math.prod(call.batch):
        return None
    call = call._replace(device=backend)

    batched = tuple(number for number, array in prepared.arrays.items() if math.prod(array.shape[:-2]) > 1)
    # With one axis left, an array has all of the batch or none of it.
    if batched and len(prepared.batch_sizes) == 1 and not any(prepared.known.batch_axes[-1]):
        count = min(batch_fusion.most_together(program, batched, slot), *prepared.batch_sizes)
        if count > 1:
            take = partial(_share_entries, call, values, prepared, batched, count)
            return Shortcut(f"up to {count} batch entries share what does not depend on the batch", take)
    # The others wait for their results, to check them.
    if call.memory.is_capturing():
        return None
    if call.is_asynchronous_on(backend) and prepared.work < _LEAST_WORK_WORTH_A_WAIT and not overrides:
        return None
    if parts := factored(program, slot):
        return Shortcut("linear maps are applied after the sum", partial(_finish_later, call, values, parts))
    plan = filter_for(program, limits.tensor_cores) if call.domain is None else None
    if plan and plan.candidates < call.columns < 2**31:
        is_long = call.rows >= _LEAST_FILTERED_ROWS and call.columns >= _LEAST_COLUMNS_PER_CANDIDATE * plan.candidates
        # No GPU has run the filter, so it comes with the tiles.
        if overrides or (is_long and (limits.tiles != "off" if limits.is_gpu else not limits.free_additions)):
            take = partial(knn_prefilter.search, call, values, plan)
            return Shortcut(f"a dot product finds {plan.candidates} candidates, which the formula ranks", take)
    return None


def attempt(call: Call, values: Sequence[Any], prepared: Prepared, run: Run) -> list[Any] | None:
    """`run` traverses a call's pairs once, with no shortcut."""
    shortcut = choose(call, values, prepared)
    return shortcut.take(run) if shortcut else None


def _finish_later(call: Call, values: Sequence[Any], parts: Factored, run: Run) -> list[Any] | None:
    others = len(call.program.sinks) - len(parts.changed)
    inner = run(call._replace(program=parts.inner), values)
    sums, kept = inner[: len(inner) - others], iter(inner[len(inner) - others :])
    *outer, trouble = run(call._replace(program=parts.outer, columns=1, domain=None), (*values, *sums))
    if not (call.memory.inspect(trouble) <= 0).all():
        return None
    finished = dict(zip(parts.changed, outer, strict=True))
    return [finished[number] if number in finished else next(kept) for number in range(len(call.program.sinks))]


def _share_entries(
    call: Call, values: Sequence[Any], prepared: Prepared, batched: tuple[int, ...], most: int, run: Run
) -> list[Any]:
    """Each copy of the folds takes a run of entries, so that its arrays are views. A second call takes the rest."""
    (size,), program, shared = prepared.batch_sizes, call.program, list(values)
    for slot, array in prepared.arrays.items():
        shared[slot] = array.reshape((size,) * (slot in batched) + tuple(array.shape[-2:]))
    call = ready_for_cutting(call, values)
    count = next((count for count in range(most, most // 2, -1) if size % count == 0), most)
    pieces: list[list[Any]] = [[] for _ in program.results]
    for start, copies, length in ((0, count, size // count), (size - size % count, size % count, 1)):
        if not copies:
            continue
        firsts = range(start, start + copies * length, length)
        views = [shared[slot][first : first + length] for first in firsts for slot in batched]
        together = batch_fusion.side_by_side(program, batched, len(values), copies)
        unclassed = {slot for slot, source in enumerate(batched * copies, len(values)) if source in call.unclassed}
        part = call._replace(program=together, batch=(length,), unclassed=call.unclassed | unclassed)
        results = iter(run(part, (*shared, *views)))
        number = 0
        for fold in program.folds:
            for _ in range(copies):
                for field in range(number, number + len(fold.results)):
                    pieces[field].append(next(results))
            number += len(fold.results)
    joined = (call.memory.join([each.reshape(-1) for each in parts]) for parts in pieces)
    return [array.reshape((*call.batch, call.rows, -1)) for array in joined]
