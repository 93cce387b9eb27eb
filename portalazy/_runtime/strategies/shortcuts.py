"""Cheaper ways to compute a large call, each by running other Programs. The results differ only in rounding."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from portalazy._compiler.transforms import batch_fusion
from portalazy._compiler.transforms.factoring import Factored, factored
from portalazy._compiler.transforms.knn_prefilter import filter_for
from portalazy._runtime.call import Call
from portalazy._runtime.launch.specialise import Prepared, ready_for_cutting
from portalazy._runtime.partition.strategy import Description, Launched, RunPart
from portalazy._runtime.strategies import knn_prefilter
from portalazy._runtime.strategies.knn_prefilter import Run

# In operations, on a CPU and on a GPU. A smaller call would not repay the extra launches.
LEAST_WORK, _LEAST_GPU_WORK = 3e7, 3e9
# This is some milliseconds on a fast GPU. A GPU idles after the host has waited for it, and saving a fifth of this
# much work repays that.
_LEAST_WORK_WORTH_A_WAIT = 1e11
_LEAST_COLUMNS = 32
_LEAST_FILTERED_ROWS, _LEAST_COLUMNS_PER_CANDIDATE = 512, 256


class Shortcut(NamedTuple):
    """The strategy that tries `take`, and runs the call plainly if that returns None."""

    call: Call
    values: Sequence[Any]
    prepared: Prepared
    summary: str
    take: Callable[[Run], list[Any] | None]

    def run(self, run_part: RunPart) -> Launched:
        results = self.take(lambda call, values: run_part(call, values)[0])
        return (results, self.prepared.backend) if results else run_part(self.call, self.values, self.prepared)

    def describe(self) -> Description:
        return Description("shortcut", f"{self.summary}; the rest describes the plain way", self.call, self.values)


def choose(call: Call, values: Sequence[Any], prepared: Prepared) -> Shortcut | None:
    """The first shortcut that applies to the call and is likely to save time, if there is one."""
    program, backend, slot = call.program, prepared.backend, len(values)
    overrides, limits = backend.overrides.shortcuts, backend.limits
    is_large = prepared.work >= (_LEAST_GPU_WORK if limits.is_gpu else LEAST_WORK) and call.columns >= _LEAST_COLUMNS
    if not (is_large if overrides is None else overrides) or not call.rows * call.columns * math.prod(call.batch):
        return None
    call = call._replace(device=backend)
    shortcut = partial(Shortcut, call, values, prepared)

    batched = tuple(number for number, array in prepared.arrays.items() if math.prod(array.shape[:-2]) > 1)
    # If the batch collapses to one axis, each array has either the whole batch or none of it.
    if batched and len(prepared.batch_sizes) == 1 and not any(prepared.known.batch_axes[-1]):
        count = min(batch_fusion.entries_to_fuse(program, batched, slot), *prepared.batch_sizes)
        if count > 1:
            take = partial(_with_fused_entries, call, values, prepared, batched, count)
            return shortcut(f"up to {count} batch entries share what does not depend on the batch", take)
    # The remaining shortcuts must wait for their results, to check them.
    if call.memory.is_capturing():
        return None
    if call.is_asynchronous_on(backend) and prepared.work < _LEAST_WORK_WORTH_A_WAIT and not overrides:
        return None
    if parts := factored(program, slot):
        return shortcut("linear maps are applied after the sum", partial(_with_factors_outside, call, values, parts))
    plan = filter_for(program, limits.tensor_cores, prepared.known.classes) if call.domain is None else None
    if plan and plan.candidates < call.columns < 2**31:
        is_long = call.rows >= _LEAST_FILTERED_ROWS and call.columns >= _LEAST_COLUMNS_PER_CANDIDATE * plan.candidates
        # Without tiles, a GPU's dot product waits for local memory, and saves only a small part of the time.
        pays_on_a_gpu = prepared.known.policy.matmul_mode != "off" or prepared.work >= _LEAST_WORK_WORTH_A_WAIT
        if overrides or (is_long and (pays_on_a_gpu if limits.is_gpu else not limits.free_additions)):
            search = partial(knn_prefilter.search, call, values, plan)
            return shortcut(f"a dot product finds {plan.candidates} candidates, which the formula ranks", search)
    return None


def _with_factors_outside(call: Call, values: Sequence[Any], parts: Factored, run: Run) -> list[Any] | None:
    """Sum first, and then apply the factors and linear maps once for each row.

    Returns None if the second Program reports that this order may have lost a result to overflow or underflow.
    """
    others = len(call.program.sinks) - len(parts.changed)
    inner = run(call._replace(program=parts.inner), values)
    sums, kept = inner[: len(inner) - others], iter(inner[len(inner) - others :])
    *outer, trouble = run(call._replace(program=parts.outer, columns=1, domain=None), (*values, *sums))
    if not (call.memory.inspect(trouble) <= 0).all():
        return None
    finished = dict(zip(parts.changed, outer, strict=True))
    return [finished[number] if number in finished else next(kept) for number in range(len(call.program.sinks))]


def _with_fused_entries(
    call: Call, values: Sequence[Any], prepared: Prepared, batched: tuple[int, ...], most: int, run: Run
) -> list[Any]:
    """Compute up to `most` batch entries in one traversal, so that they share what does not depend on the batch.

    The fused Program has a copy of the folds for each. Each copy takes consecutive entries, so that its arrays are
    views. A second call takes the entries that are left over.
    """
    (size,), program, shared = prepared.batch_sizes, call.program, list(values)
    for slot, array in prepared.arrays.items():
        shared[slot] = array.reshape((size,) * (slot in batched) + tuple(array.shape[-2:]))
    call = ready_for_cutting(call, prepared.known.classes)
    count = next((count for count in range(most, most // 2, -1) if size % count == 0), most)
    gathered: list[list[Any]] = [[] for _ in program.results]
    for start, copies, length in ((0, count, size // count), (size - size % count, size % count, 1)):
        if not copies:
            continue
        firsts = range(start, start + copies * length, length)
        views = [shared[slot][first : first + length] for first in firsts for slot in batched]
        together = batch_fusion.with_fused_entries(program, batched, len(values), copies)
        unclassed = {slot for slot, source in enumerate(batched * copies, len(values)) if source in call.unclassed}
        part = call._replace(program=together, batch=(length,), unclassed=call.unclassed | unclassed)
        results = iter(run(part, (*shared, *views)))
        number = 0
        for fold in program.folds:
            for _ in range(copies):
                for field in range(number, number + len(fold.results)):
                    gathered[field].append(next(results))
            number += len(fold.results)
    joined = (call.memory.join([each.reshape(-1) for each in parts]) for parts in gathered)
    return [array.reshape((*call.batch, call.rows, -1)) for array in joined]
