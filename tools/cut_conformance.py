"""Runs the conformance suite with every call split into chunks, shared among three devices, or both. It takes minutes.

python tools/cut_conformance.py chunked|shared|both [--seed N] [--family NAME]
"""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from portalazy._runtime.call import Call
from portalazy._runtime.devices import discovery
from portalazy._runtime.devices.device_set import Device, device_set_of
from portalazy._runtime.launch.specialise import Prepared
from portalazy._runtime.partition import memory_fit, out_of_core
from portalazy._runtime.partition.chunks import Chunker
from portalazy._runtime.partition.memory_fit import Fit, Room
from portalazy.conformance import cases, checks, report

_MOST_CHUNKS = 300
COUNTS: Counter[str] = Counter()


def _too_small(call: Call, values: Sequence[Any], prepared: Prepared) -> tuple[Fit | None, Room]:
    """Replaces `out_of_core.plan_chunks`, and gives each call half of the memory that it needs."""
    arrays = out_of_core.on_host(call, values, prepared)
    whole = Chunker(call, arrays, large=None)
    sizes = memory_fit.footprint(whole, whole.whole)
    room = Room(max(sizes) // 3 + 8, sum(sizes) // 2 + 8)
    try:
        fit = memory_fit.cut_to_fit(call, arrays, room, prepared.backend)
    except MemoryError:
        fit = None
    fit = fit if fit and len(fit.partition.chunks) <= _MOST_CHUNKS else None
    COUNTS["left whole" if fit is None else "in windows" if fit.repeats > 1 else "in chunks"] += 1
    return fit, room


def _device(mode: str) -> Device:
    device = discovery.backend("cpu")
    if mode != "shared":
        device = device.variant(replace(device.limits, max_allocation=2**60))
        vars(device.limits)["surely_fitting"] = 0
        vars(out_of_core)["plan_chunks"] = _too_small
    return device if mode == "chunked" else device_set_of([device.variant() for _ in range(3)], {0: 1, 1: 3, 2: 2})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["chunked", "shared", "both"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--family", action="append", help="default: all but the elementwise operations")
    options = parser.parse_args()
    device = _device(options.mode)
    for case in cases.pairwise(True, options.seed):
        family = case.subject.family
        if case.subject not in cases.LONG and (family in options.family if options.family else family != "operations"):
            outcome = checks.check(replace(case, plan="planned"), device)
            COUNTS["cases failed" if outcome.failures else "cases passed"] += 1
            print(*report.failure_lines(outcome), sep="\n", end="\n" * bool(outcome.failures), flush=True)
    print(dict(COUNTS))
    return int("cases failed" in COUNTS)


if __name__ == "__main__":
    sys.exit(main())
