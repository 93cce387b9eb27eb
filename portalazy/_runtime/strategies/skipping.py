"""Runs a large call on a k-d tree of its points, whose bounds let the kernel skip the pairs that cannot matter."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from portalazy._compiler import pipeline
from portalazy._compiler.analysis import skipping
from portalazy._compiler.transforms.traversals import unfused
from portalazy._runtime.call import Call
from portalazy._runtime.launch.specialise import Prepared, prepare
from portalazy._runtime.partition.strategy import Description, Launched, RunPart
from portalazy._runtime.skipping import costs, domains, equal_inputs, probe
from portalazy._runtime.skipping.probe import Refusal, Walk
from portalazy._sparsity.csr import Edges

LABEL = "skipping"


class Skipping(NamedTuple):
    """The strategy that walks a tree. Sums for each column take a walk of their own, with the pairs transposed."""

    walks: list[tuple[Walk, tuple[int, ...]]]  # Each with the positions of its results in the whole.
    prepared: Prepared

    def run(self, run_part: RunPart) -> Launched:
        results: dict[int, Any] = {}
        while self.walks:  # Each tree is freed before the next walk.
            walk, positions = self.walks.pop(0)
            if walk.call.allowance:
                walk.call.allowance.was_used = True
            results.update(zip(positions, walk.sorted_call().results(), strict=True))
        return [results[position] for position in range(len(results))], self.prepared.backend

    def describe(self) -> Description:
        walk = self.walks[0][0]
        call, built = walk.call, walk.sorted_call()
        share = probe.share_visited(built)
        pairs = math.prod(call.batch) * call.rows * call.columns
        text = f"a walk of a tree computes {_rounded(share * pairs)} pairs or so, which is {share:.2%}"
        if call.program.conditions:
            text += f"; the mask keeps about {_rounded(probe.share_kept(call, walk.values) * pairs)}"
        text += f"; a leaf has {walk.leaf} columns"
        return Description(LABEL, text, built.call, built.values)


def _rounded(count: float) -> int:
    """The count, rounded to two significant digits."""
    return int(float(f"{count:.2g}"))


class EveryPair(NamedTuple):
    """The decision not to skip, with its reason."""

    call: Call
    values: Sequence[Any]
    prepared: Prepared
    reason: str

    def run(self, run_part: RunPart) -> Launched:
        return run_part(self.call, self.values, self.prepared)

    def describe(self) -> Description:
        return Description(LABEL, f"none, since {self.reason}", self.call, self.values)


def choose(call: Call, values: Sequence[Any], prepared: Prepared, may_probe: bool = True) -> Skipping | EveryPair:
    """Decide whether a call without edge lists walks trees or computes every pair.

    Sums for each row and sums for each column take a walk each, and both must be worth it. Without
    `may_probe` this launches nothing, and a `Skipping` only says that a tree might pay.
    """
    if reason := _forbidden(call, prepared):
        return EveryPair(call, values, prepared, reason)
    if call.is_sparse:
        call = equal_inputs.merged(call, values)
        prepared = prepare(call, values)
    named = call._replace(device=prepared.backend, policy=prepared.policy)
    given = [prepared.arrays.get(slot, value) for slot, value in enumerate(values)]
    parts = unfused(call.program)
    work = prepared.work / (domains.OVERESTIMATE if call.domain else 1)
    work_per_cost = work / sum(part.program.pair_cost for part in parts)
    walks = []
    for program, is_transposed, positions in parts:
        rows, columns = (call.columns, call.rows) if is_transposed else (call.rows, call.columns)
        domain = call.domain.transposed if call.domain and is_transposed else call.domain
        part = named._replace(program=program, rows=rows, columns=columns, domain=domain)
        decision = probe.decide(part, given, prepared, work_per_cost * program.pair_cost, may_probe)
        if isinstance(decision, Refusal):
            return EveryPair(call, values, prepared, decision.reason)
        walks.append((decision, positions))
    return Skipping(walks, prepared)


def time_share(call: Call, values: Sequence[Any], prepared: Prepared) -> float:
    """A guess at the time that skipping leaves of the plain way's, from a look at a few pairs. It launches nothing."""
    if not prepared.may_skip or type(call.domain) is Edges:
        return 1
    found = choose(call, values, prepared, may_probe=False)
    return max(walk.time_share for walk, _ in found.walks) if isinstance(found, Skipping) else 1


def may_skip_pairs(call: Call, values: Sequence[Any]) -> bool:
    """Whether `choose` may look at the call's values, and not just at its sizes."""
    prepared = prepare(call, values)
    is_large = prepared.may_skip and (prepared.work >= costs.LEAST_WORK or bool(prepared.backend.overrides.tree))
    return is_large and type(call.domain) is not Edges and not _forbidden(call, prepared)


def why_not_considered(call: Call, prepared: Prepared) -> str:
    """For `explain`: what to say of a call without a domain that is too small for `choose` to be asked."""
    reasons = (skipping.analyse(part.program).reason for part in unfused(call.program))
    return f"none, since {_forbidden(call, prepared) or next(filter(None, reasons), probe.TOO_SMALL)}"


def _forbidden(call: Call, prepared: Prepared) -> str | None:
    if prepared.backend.overrides.tree is False:
        return "the plan's overrides forbid a tree"
    if prepared.policy.tolerance == 0 and not call.is_sparse:
        return "the tolerance is 0"
    if pipeline.pinned_forms(call.program, prepared.known, prepared.backend.limits):
        return "tensor cores compute a value whose bits a gradient needs, and a walk would give others"
    pairs = call.domain.pairs if call.domain else call.rows * call.columns
    return None if pairs * math.prod(call.batch) else "there is no pair"
