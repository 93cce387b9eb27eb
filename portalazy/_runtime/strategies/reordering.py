"""Runs a call whose domain is `Shuffled` on copies of its points, in the order in which that domain is block ranges.

This comes before everything else that is decided about a call, so no other part of the runtime meets such a domain.
It is below autograd, so each derivative is a call with the same domain, and is reordered in the same way.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._compiler.transforms.sorted_inputs import with_column_numbers, with_own_slots
from portalazy._runtime.call import Call
from portalazy._runtime.devices import discovery
from portalazy._runtime.launch.domain_tables import adopted
from portalazy._runtime.launch.specialise import prepare
from portalazy._runtime.sorting.permuting import permute, unpermute_results
from portalazy._sparsity.submatrices import Shuffled
from portalazy.backends.interface import Backend

_RanWith = TypeVar("_RanWith")


class InOrder(NamedTuple):
    """A call with block ranges as its domain. Its selections still name, and break ties by, the user's columns."""

    call: Call
    values: list[Any]
    orders: dict[int, Any]  # For ROW and COLUMN.
    backend: Backend  # The one that makes the copies.


def in_order(call: Call, values: Sequence[Any]) -> InOrder:
    domain, memory = call.domain, call.memory
    assert isinstance(domain, Shuffled)
    call = call._replace(domain=domain.pattern)
    prepared = prepare(call, values)
    # The copies are made where the arrays live. The call's own device may be too small for them, or may be several.
    backend = prepared.backend if call.is_asynchronous_on(prepared.backend) else discovery.backend("cpu")
    rows, columns = adopted(
        domain, "orders", memory, lambda: (each.astype(np.int32) for each in (domain.row_order, domain.column_order))
    )
    orders = {ROW: rows, COLUMN: columns}
    program, leaves = with_own_slots(call.program, len(values))
    copies = [permute(memory, backend, prepared.arrays[leaf.attr.slot], orders[leaf.axes]) for leaf in leaves]
    program = with_column_numbers(program, len(values) + len(copies))
    return InOrder(call._replace(program=program), [*values, *copies, columns[:, None]], orders, backend)


def launch_in_order(
    launch: Callable[[Call, Sequence[Any]], tuple[list[Any], _RanWith]], call: Call, values: Sequence[Any]
) -> tuple[list[Any], _RanWith]:
    """`launch` the call on the copies, and return what that does, with the results back in the user's order."""
    call, copies, orders, backend = in_order(call, values)
    results, ran_with = launch(call, copies)
    del copies
    unpermute_results(call, backend, results, orders)
    return results, ran_with
