"""Decides how a call runs. The front ends hand every call to `launch`.

A call goes down a ladder of questions, and the first rung that applies gives a `Strategy`. That makes smaller or
simpler calls, each of which goes down the rungs below. A call to which no rung applies is one traversal of its pairs.

To add a way of running a call, write a `Strategy` and give it a rung in `decide`. `explain` then reports it too.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from portalazy._compiler.planning.target import Policy
from portalazy._runtime.call import Call
from portalazy._runtime.devices.device_set import Device, DeviceSet
from portalazy._runtime.launch.runner import traverse
from portalazy._runtime.launch.specialise import Prepared, prepare
from portalazy._runtime.partition import multi_device, out_of_core
from portalazy._runtime.partition.strategy import Launched, Strategy
from portalazy._runtime.skipping import costs
from portalazy._runtime.strategies import (
    approximation,
    batch_to_rows,
    lookups,
    reordering,
    shortcuts,
    skipping,
    traversals,
)
from portalazy._sparsity.csr import Edges
from portalazy._sparsity.submatrices import Shuffled

# A call's results, and the device and the policy that the calls of its derivatives must have.
Outcome = tuple[list[Any], tuple[Device, Policy]]

# The rungs, from the top. They are plain integers because every call compares them.
APPROXIMATION, DEVICES, CHUNKS, TRAVERSALS, SHORTCUTS, SKIPPING, LOOKUPS = range(7)


def decide(call: Call, values: Sequence[Any], prepared: Prepared, top: int) -> tuple[Strategy, int] | None:
    """The first strategy that applies at the rung `top` or below, and its rung. None means one plain traversal.

    Each rung begins with a test that calls no function, so that a small call passes it at almost no cost.
    """
    backend, work = prepared.backend, prepared.work
    strategy: Strategy | None
    # The error is that of the whole result. Parts that each met the tolerance could cancel, and miss it together.
    may_approximate = prepared.policy.tolerance and top <= APPROXIMATION
    if may_approximate and (work >= costs.LEAST_LOOSENED_WORK or backend.overrides.far_field or backend.overrides.tree):
        return approximation.choose(call, values, prepared), APPROXIMATION
    if top <= DEVICES and isinstance(call.device, DeviceSet):
        return multi_device.choose(call, values, prepared, call.device), DEVICES
    may_not_fit = top <= CHUNKS and prepared.copied + work >= backend.limits.surely_fitting
    if may_not_fit and (strategy := out_of_core.choose(call, values, prepared)):
        return strategy, CHUNKS
    has_column_sums = top <= TRAVERSALS and call.program.column_bytes
    if has_column_sums and (strategy := traversals.choose(call, values, prepared)):
        return strategy, TRAVERSALS
    may_take_shortcut = top <= SHORTCUTS and (work >= shortcuts.LEAST_WORK or backend.overrides.shortcuts)
    if may_take_shortcut and call.columns == 1 and (strategy := batch_to_rows.choose(call, values, prepared)):
        return strategy, LOOKUPS  # Its part stores every pair, so no other rung applies to that.
    if may_take_shortcut and (strategy := shortcuts.choose(call, values, prepared)):
        return strategy, SHORTCUTS
    may_skip = prepared.may_skip and top <= SKIPPING and type(call.domain) is not Edges
    if may_skip and (work >= costs.LEAST_WORK or backend.overrides.tree):
        return skipping.choose(call, values, prepared), SKIPPING
    has_lookups = top <= LOOKUPS and (work >= lookups.LEAST_WORK or backend.overrides.shortcuts) and call.program.tables
    if has_lookups and type(call.domain) is not Edges and (strategy := lookups.choose(call, values, prepared)):
        return strategy, LOOKUPS
    return None


def launch(call: Call, values: Sequence[Any]) -> Outcome:
    """Run a call. Returns the results that `traverse` describes, and the device and policy for its derivatives."""
    if type(call.domain) is Shuffled:
        return reordering.launch_in_order(launch, call, values)
    prepared = prepare(call, values)
    policy = prepared.policy
    if policy is not prepared.backend.policy or isinstance(call.device, DeviceSet):
        call = call._replace(policy=policy)  # Its parts, in any thread, must not work out policies of their own.
    decision = decide(call, values, prepared, APPROXIMATION)
    if decision is None:
        return traverse(call, values, prepared), (prepared.backend, policy)
    results, device = _follow(*decision)
    if call.has_exact_gradient and policy.tolerance:
        policy = policy._replace(tolerance=None)
    return results, (device, policy)


def _follow(strategy: Strategy, rung: int) -> Launched:
    return strategy.run(partial(_run_part, top=rung + 1))


def _run_part(call: Call, values: Sequence[Any], prepared: Prepared | None = None, *, top: int) -> Launched:
    prepared = prepared or prepare(call, values)
    decision = decide(call, values, prepared, top)
    return _follow(*decision) if decision else (traverse(call, values, prepared), prepared.backend)
