"""Runs a call that fits one device."""

from collections.abc import Sequence
from typing import Any

from portalazy._compiler.planning import planner
from portalazy._compiler.transforms.traversals import passes
from portalazy._runtime.call import Call
from portalazy._runtime.launch.runner import traverse
from portalazy._runtime.launch.specialise import Prepared, prepare
from portalazy._runtime.strategies import shortcuts


def run(call: Call, values: Sequence[Any], prepared: Prepared | None = None) -> list[Any]:
    """The Program's results: a fold's are (*batch, points, width), and a scatter's has the shape of its table."""
    prepared = prepared or prepare(call, values)
    backend = prepared.backend
    # A strip of rows keeps a sum for every column, which does not pay where it meets few of them.
    split = call.program.column_bytes and passes(
        call.program, call.domain is None and planner.can_keep_columns(backend.limits, backend.overrides)
    )
    if not split:
        return _one_pass(call, values, prepared)
    results: dict[int, Any] = {}
    for program, transposed, sinks in split:
        rows, columns = (call.columns, call.rows) if transposed else (call.rows, call.columns)
        domain = call.domain.transposed if call.domain and transposed else call.domain
        each = call._replace(program=program, rows=rows, columns=columns, device=backend, domain=domain)
        results.update(zip(sinks, _one_pass(each, values, prepare(each, values)), strict=True))
    return [results[sink] for sink in range(len(results))]


def _one_pass(call: Call, values: Sequence[Any], prepared: Prepared) -> list[Any]:
    if prepared.work < shortcuts.LEAST_WORK and not prepared.backend.overrides.shortcuts:
        return traverse(call, values, prepared)
    return shortcuts.attempt(call, values, prepared, _plainly) or traverse(call, values, prepared)


def _plainly(call: Call, values: Sequence[Any]) -> list[Any]:
    return traverse(call, values, prepare(call, values))
