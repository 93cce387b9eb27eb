"""Decides whether a call should walk a tree. The answer depends on the call's inputs and its device, and nothing else.

The questions come in order of their cost: whether the formula has bounds, whether the call is large enough to repay a
sort, whether few of a sample's pairs matter, and last how many columns some rows visit when they do walk a tree.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from portalazy._compiler.analysis import bounds, skipping
from portalazy._compiler.ir.program import Program, program
from portalazy._compiler.planning.tree_walk import leaf_size
from portalazy._compiler.transforms.sorted_inputs import with_own_slots
from portalazy._runtime.call import Call
from portalazy._runtime.launch.runner import traverse
from portalazy._runtime.launch.specialise import Prepared, prepare
from portalazy._runtime.skipping import costs, domains, samples, screen, trees
from portalazy._runtime.skipping.trees import SortedCall
from portalazy._runtime.sorting.kd_order import MOST_POINTS
from portalazy._sparsity.block_ranges import BlockRanges

TOO_SMALL = "the call is too small to repay sorting its points"

_MOST_SCREENING = 0.05  # These are shares of the plain way's time,
_MOST_PROBING = 0.015  # for the sort and for the walk each.
_FEWEST_VISITED_LEAVES = 4
_FEWEST_PROBED_LEAVES = 12  # Few walks visit fewer, so a call that needs them to is not worth a probe.
_FEWEST_COLUMNS_IN_A_DOMAIN = 512  # For each row. No walk visits so much fewer that it would repay the sort.
_FEWEST_SAMPLED_POINTS, _MOST_SAMPLED_POINTS, _MOST_SAMPLED_ENTRIES = 1024, 4096, 4
_RUN, _FEWEST_RUNS, _MOST_RUNS = 64, 4, 64  # The probe walks runs of rows that are neighbours, as a tile's are.
_LONG_SECONDS = 10  # Beside a call this long, compiling a probe costs little.
_LEAST_SECONDS_WORTH_A_WAIT = 0.01
_PROMISED_VISITS = 1024  # For a row of a call that is said to be sparse.
_LEAST_FILL = 0.25  # A tree's boxes tell a domain's diagonal blocks apart, but not the gaps within them.
_COUNTED_ROWS = 256
_MOST_COPIES, _FREE_BYTES = 4, 2**26  # An array that a batch shares is copied for each entry, if their orders differ.


class Refusal(NamedTuple):
    reason: str  # In the user's words.


class Walk(NamedTuple):
    """The decision to walk a tree, which is built later if the probe has not built it."""

    call: Call
    values: Sequence[Any]
    leaf: int
    is_scaled: bool
    share: float | None  # Roughly, the share of the pairs that it will compute. None if nothing has told.
    built: SortedCall | None = None
    time_share: float = 1  # Its time, with that of building the tree, over the plain way's. 1 if `share` is None.

    def sorted_call(self) -> SortedCall:
        call = self.call
        visits = min(call.columns, _PROMISED_VISITS) if self.share is None else self.share * call.columns
        built = self.built or trees.sorted_call(call, self.values, self.leaf, self.is_scaled)
        is_exact = call.policy is not None and call.policy.tolerance == 0
        return built.with_tree(
            visits=visits, only_conditions=is_exact or (call.is_sparse and _is_truncated(call.program))
        )


@cache
def _is_truncated(whole: Program) -> bool:
    """Whether it is a sum within a radius. Its user has chosen that, so few of the terms inside are negligible."""
    return any(map(bounds.is_cut_off, whole.conditions)) and not screen.selects(whole)


def decide(call: Call, values: Sequence[Any], prepared: Prepared, plain_work: float, may_probe: bool) -> Walk | Refusal:
    """Decide whether a call with no sums for each column walks a tree, in place of `plain_work` operations.

    `prepared` is that of the whole call, of which this may be one traversal. Without `may_probe`, the last question is
    left open, and so is that of room: the call may yet be cut into chunks.
    """
    backend, conditions = prepared.backend, len(call.program.conditions)
    summary = domains.summary_of(call.domain) if isinstance(call.domain, BlockRanges) else None
    if summary:
        if reason := skipping.analyse(call.program).reason:
            return Refusal(reason)
        if summary.share * summary.fill * call.columns < _FEWEST_COLUMNS_IN_A_DOMAIN and not backend.overrides.tree:
            return Refusal(TOO_SMALL)
        call, values = domains.as_conditions(call, values)
    own, leaves = with_own_slots(call.program, len(values))
    call, values = call._replace(program=own), [*values, *(values[leaf.attr.slot] for leaf in leaves)]
    if reason := skipping.analyse(own).reason:
        return Refusal(reason)
    if max(call.rows, call.columns) > MOST_POINTS:
        return Refusal(f"a tree holds at most {MOST_POINTS:,} points")
    leaf = backend.overrides.leaf or leaf_size(own, backend.limits)
    walk = Walk(call, values, leaf, prepared.known.scaled is not None, None)
    if backend.overrides.tree:
        return walk
    batches = tuple([values[slot].shape[:-2] for slot in own.array_slots]) if call.batch else ()
    is_on_device = call.is_asynchronous_on(backend)
    sizes = costs.Sizes(
        call.batch, call.rows, call.columns, batches, plain_work, prepared.copied, is_on_device, not call.is_sparse
    )
    estimate = costs.of(own, sizes, backend.limits, walk.leaf)
    if summary:
        estimate = _under_a_domain(estimate, summary, backend.limits.is_gpu)
    if (
        estimate.most_share * call.columns
        < (_FEWEST_VISITED_LEAVES if call.is_sparse else _FEWEST_PROBED_LEAVES) * leaf
    ):
        return Refusal(TOO_SMALL)
    if estimate.copied_bytes > _MOST_COPIES * prepared.copied + _FREE_BYTES:
        return Refusal("each batch entry would need its own sorted copy of a large array that they share")
    if not may_probe and estimate.plain < costs.LEAST_LOOSENED_SECONDS:
        return Refusal(TOO_SMALL)
    if may_probe and not estimate.fits:
        return Refusal(f"{backend.name} has no room for a tree")
    has_gaps = summary is not None and summary.fill < _LEAST_FILL
    if call.is_sparse and not has_gaps:
        return walk
    # Where the domain has gaps, only a selection's own tree can tell how far it searches, and may be built in vain.
    is_unsure = has_gaps and screen.selects(own)
    if estimate.screening + is_unsure * estimate.building / 2 > _MOST_SCREENING * estimate.plain:
        return Refusal(TOO_SMALL)
    if call.memory.is_capturing():
        return Refusal("a probe would wait for the GPU, which a CUDA graph forbids")
    if is_on_device and estimate.plain < _LEAST_SECONDS_WORTH_A_WAIT:
        return Refusal("the call is too short to wait for a probe")
    if summary:
        found = _in_a_block(walk, estimate, summary, conditions, may_probe)
    else:
        found = _measured(walk, call, estimate, may_probe)
    if isinstance(found, Refusal) or found.share is None:
        return found
    return found._replace(time_share=min(1, (estimate.building + found.share * estimate.walking) / estimate.plain))


def _under_a_domain(estimate: costs.Costs, summary: domains.Summary, is_gpu: bool) -> costs.Costs:
    most_share = estimate.most_share / domains.SLOWDOWN[summary.test]
    most_of_the_domain = costs.MOST_SHARE_ON_A_GPU if is_gpu else 1
    return estimate._replace(most_share=min(most_share, most_of_the_domain * summary.share * summary.fill), leeway=0)


def _in_a_block(
    walk: Walk, estimate: costs.Costs, summary: domains.Summary, conditions: int, may_probe: bool
) -> Walk | Refusal:
    """Decide for a call that had a domain, by one of its diagonal blocks. A sample of all points would miss those.

    The Program's last `conditions` are the call's own. The first look asks those alone: the domain's cannot be a gain.
    """
    whole = walk.call
    block, values = domains.in_typical_block(whole, walk.values, summary)
    estimate = estimate._replace(
        building=estimate.building * (block.rows + block.columns) / (whole.rows + whole.columns),
        walking=estimate.walking * (block.rows * block.columns) / (whole.rows * whole.columns),
        most_share=estimate.most_share / summary.share,
    )
    own = block.program.conditions[len(block.program.conditions) - conditions :]
    screened = block._replace(program=program(*block.program.sinks, conditions=own))
    found = _measured(walk._replace(call=block, values=values), screened, estimate, may_probe)
    if isinstance(found, Refusal):
        return found
    is_whole = (block.rows, block.columns) == (whole.rows, whole.columns)
    share = None if found.share is None else found.share * summary.share
    return walk._replace(share=share, built=found.built if is_whole else None)


def _measured(walk: Walk, call: Call, estimate: costs.Costs, may_probe: bool) -> Walk | Refusal:
    """Decide by the inputs' values. `call` is the one to take a first look at."""
    values, leaf, analysis = walk.values, walk.leaf, skipping.analyse(call.program)
    may_compute_terms = estimate.sampling_terms <= _MOST_SCREENING * estimate.plain
    seen = screen.share_that_matters(call, values, estimate.most_share / 4, may_compute_terms)
    needed, dimensions = seen or 0, _dimensions(call.program)
    # A row visits the ball of the pairs that matter, and the leaves that reach into it.
    visited = (needed ** (1 / dimensions) + (leaf / call.columns) ** (1 / dimensions)) ** dimensions
    if visited > estimate.most_share:
        if not may_compute_terms:
            return Refusal(TOO_SMALL)
        return Refusal(f"about {needed:.0%} of the pairs matter, which leaves too little to gain")
    # This test can be wrong about a narrow kernel, so a long call leaves it to the probe.
    if estimate.plain < _LONG_SECONDS and 2 * screen.share_in_reach(call, values, leaf) > estimate.most_share:
        return Refusal(f"the points fill too many dimensions for a tree of {call.columns:,} to tell them apart")
    if not may_probe:
        return walk._replace(share=None if seen is None else visited)
    walk = _probed(walk, estimate, needed)
    if walk.share is None or walk.share > estimate.most_share + (estimate.leeway if walk.built else 0):
        loose = f"; there is no bound for {' or '.join(analysis.unbounded)}" if analysis.unbounded else ""
        return Refusal(f"the bounds leave about {walk.share:.0%} of the pairs, which is too little to gain{loose}")
    return walk


def _probed(walk: Walk, estimate: costs.Costs, needed: float) -> Walk:
    """The walk with its `share`. `needed` is the share that an infinitely fine tree would compute.

    If the call's own tree costs too much to build in vain, a tree of a sample comes first. Its leaves are wider, so it
    computes a larger share. If that is too large, but a finer tree might do well enough, the call's own tree decides.
    """
    call, values = walk.call, walk.values
    # A view of several entries of a table would be copied whole.
    few, given = samples.of_entries(call, values, 1 if call.program.tables else _MOST_SAMPLED_ENTRIES)
    entries = math.prod(few.batch) / math.prod(call.batch)
    thinning = _MOST_PROBING * estimate.plain / (entries * estimate.building)
    if thinning < 1 / 2:
        thinning = min(thinning, _MOST_SAMPLED_POINTS / math.sqrt(call.rows * call.columns))
    rows, columns = (min(n, max(_FEWEST_SAMPLED_POINTS, int(thinning * n))) for n in (call.rows, call.columns))
    coarseness = math.sqrt(call.rows / rows * call.columns / columns)
    budget = _MOST_PROBING * estimate.plain / estimate.walking * call.rows * call.columns / entries
    if coarseness > 2:
        sampled = trees.sorted_call(*samples.of_points(few, given, rows, columns), walk.leaf, walk.is_scaled)
        coarse = share_visited(sampled, budget)
        share = _refined(coarse, needed, coarseness, call)
        if coarse <= estimate.most_share or share > estimate.most_share:
            return walk._replace(share=share)
    built = trees.sorted_call(few, given, walk.leaf, walk.is_scaled)
    return walk._replace(share=share_visited(built, budget), built=built if few is call else None)


def share_visited(built: SortedCall, most_pairs: float = 2.0**62) -> float:
    """The share of the columns that some of the rows visit. Those have about `most_pairs` pairs in a batch entry."""
    call, values = built.call, list(built.values)
    runs = min(max(int(most_pairs / (_RUN * call.columns)), _FEWEST_RUNS), _MOST_RUNS)
    if runs * _RUN < call.rows:
        rows = (_RUN * samples.spread(call.rows // _RUN, runs)[:, None] + np.arange(_RUN)).ravel()
        call, values = samples.of_rows(call, values, rows)
    # The call itself reports a bad index.
    probe = built._replace(call=call._replace(checks_input=False), values=values).with_tree(counts_visits=True)
    return min(1.0, float(call.memory.inspect(probe.sorted_results()[-1]).mean()) / call.columns)


def share_kept(call: Call, values: Sequence[Any]) -> float:
    """Roughly, the share of the pairs that the conditions keep, for `explain`. It counts them in some rows."""
    counter = skipping.pair_counter(call.program)
    call, given = samples.of_entries(call._replace(program=counter, checks_input=False), values, _MOST_SAMPLED_ENTRIES)
    call, given = samples.of_rows(call, given, samples.spread(call.rows, _COUNTED_ROWS))
    return float(call.memory.inspect(traverse(call, given, prepare(call, given))[0]).mean()) / call.columns


@cache
def _dimensions(whole: Program) -> int:
    """Those to assume for the cloud. One that fills more than three seldom gets as far as a probe."""
    return min(3, max(1, sum(node.width for node in skipping.analyse(whole).coordinates.columns)))


def _refined(coarse: float, needed: float, coarseness: float, call: Call) -> float:
    """The share that a tree computes, if one with leaves of `coarseness` times the volume computes `coarse`.

    A row visits the ball of the pairs that matter, widened by a margin that shrinks with the side of a leaf. Near a
    share of 1 the margin reaches past the cloud, and tells nothing.
    """
    if coarse > 0.9:
        return coarse
    dimensions = _dimensions(call.program)
    radius, outer = min(needed, coarse) ** (1 / dimensions), coarse ** (1 / dimensions)
    return float((radius + (outer - radius) / coarseness ** (1 / dimensions)) ** dimensions)
