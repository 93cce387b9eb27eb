"""What the example in docs/architecture.md does not print: conditions, tables and scatters."""

import numpy as np

import portalazy
from portalazy._compiler.autodiff.reverse import Wanted, backward
from portalazy._compiler.ir.printer import program_text
from portalazy._frontend.evaluation import reductions
from portalazy.numpy import Vi, Vj


def test_a_listing_shows_conditions_tables_and_scatters():
    labels = np.zeros((3, 1), "int64")
    K = portalazy.lookup(np.ones((2, 2)), Vi(labels), Vj(labels)).masked(Vi(labels) == Vj(labels))
    call, values, *_ = reductions.request(K._library, "sum", [K._formula], 1, None)
    (table,) = call.program.tables
    gradient, _ = backward(call.program, len(values), (Wanted(table.attr.slot, False, ()),), (True,))

    *nodes, condition, sink = program_text(gradient).splitlines()
    operations = {line.split()[0]: line.partition("= ")[2] for line in nodes}
    assert any(text.startswith(f"table in slot {table.attr.slot}") for text in operations.values())
    assert operations[condition.removeprefix("only where ")].startswith("eq(")
    value, target = sink.removeprefix("scatter ").split(" into ")
    assert operations[value].startswith(f"array in slot {len(values) + 1}")
    assert operations[target].startswith("gather(")
