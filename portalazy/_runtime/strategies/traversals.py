"""Runs a Program that has sums for each column as one or two traversals, of which one has the pairs transposed."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from portalazy._compiler.planning import planner, wide_grids
from portalazy._compiler.transforms.traversals import traversals_of
from portalazy._runtime.call import Call
from portalazy._runtime.launch.specialise import Prepared
from portalazy._runtime.partition.strategy import Description, Launched, RunPart
from portalazy.backends.interface import Backend


class Traversals(NamedTuple):
    parts: list[tuple[Call, tuple[int, ...]]]  # Each traversal's call, and the positions of its sinks in the whole.
    values: Sequence[Any]
    backend: Backend

    def run(self, run_part: RunPart) -> Launched:
        results: dict[int, Any] = {}
        for call, sinks in self.parts:
            results.update(zip(sinks, run_part(call, self.values)[0], strict=True))
        return [results[sink] for sink in range(len(results))], self.backend

    def describe(self) -> Description:
        text = f"a transposed traversal makes the sums for each column ({len(self.parts)} in all)"
        return Description("order", f"{text}; the rest describes the first", self.parts[0][0], self.values)


def choose(call: Call, values: Sequence[Any], prepared: Prepared) -> Traversals | None:
    """None if one kernel can compute the sums for rows and for columns together."""
    backend = prepared.backend
    # Such a kernel keeps a sum for every column, which does not pay under a pattern: a row then meets few columns.
    may_fuse = call.domain is None and planner.can_keep_columns(backend.limits, backend.overrides)
    may_fuse_wide = backend.overrides.shortcuts
    if may_fuse and may_fuse_wide is None:
        sizes = math.prod(call.batch), call.rows, call.columns
        may_fuse_wide = wide_grids.strips_and_splits(call.program, backend.limits, *sizes) is not None
    parts = []
    for program, transposed, sinks in traversals_of(call.program, may_fuse, bool(may_fuse_wide)):
        rows, columns = (call.columns, call.rows) if transposed else (call.rows, call.columns)
        domain = call.domain.transposed if call.domain and transposed else call.domain
        parts.append((call._replace(program=program, rows=rows, columns=columns, device=backend, domain=domain), sinks))
    return Traversals(parts, values, backend) if parts else None
