"""Formulas in pickles. A handle would name another node in another process, so the graph is stored as a flat list.

Pickles outlive releases. They depend on the names in this file, on those of the operations, and on the paths and
fields of the classes in a formula: a change to any needs a new `VERSION`, and code here that reads the old one.
"""

import copyreg
import pickle
from collections.abc import Sequence
from typing import Any

from portalazy._compiler import divisions, graph
from portalazy._compiler.dtypes import DType
from portalazy._compiler.graph import Node
from portalazy._frontend import reading
from portalazy._frontend.formula import Formula, Frame
from portalazy._runtime.call import Number

VERSION = 2  # In format 1, integer divisors have no check for 0.


class _Header:
    """Comes first in the stream, so that a newer format is refused before any of it is read."""

    def __reduce__(self) -> tuple[Any, ...]:
        return readable, (VERSION,)


def readable(version: int) -> int:
    if version > VERSION:
        raise pickle.UnpicklingError(
            f"This lazy tensor was pickled in format {version}, and this portalazy reads up to {VERSION}. Upgrade it."
        )
    return version


def _stored(formula: Formula) -> tuple[Any, ...]:
    places = {node: place for place, node in enumerate(graph.walk([formula.node]))}
    rows = [
        (node.op, [places[arg] for arg in node.args], node.dtype.label, node.width, node.attr, node.axes, node.firmness)
        for node in places
    ]
    return restored, (_Header(), rows, tuple(map(reading.current_value, formula.values)), formula.frame)


def restored(version: int, rows: Sequence[tuple[Any, ...]], values: tuple[Any, ...], frame: Frame) -> Formula:
    nodes: list[Node] = []
    for op, places, label, width, attr, axes, firmness in rows:
        args = tuple(nodes[place] for place in places)
        if version == 1 and op in ("remainder", "fmod") and not _is_nonzero_number(args[1], values):
            args = args[0], divisions.checked_divisor(args[1])
        nodes.append(graph.make(op, args, DType[label.upper()], width, attr, axes=axes, firmness=firmness))
    return Formula(nodes[-1].handle, values, frame)


def _is_nonzero_number(node: Node, values: Sequence[Any]) -> bool:
    leaf = node.args[0] if node.op == "abs" else node  # `fmod` divides by the absolute value.
    return leaf.op == "input" and isinstance(value := values[leaf.attr.slot], Number) and value.value != 0


def lazy_tensor(kind: Any, formula: Formula) -> Any:
    return kind._of(formula)


# By type, so that a formula is portable wherever it is held, as in a mask.
copyreg.pickle(Formula, _stored)
copyreg.pickle(Number, lambda number: (Number, (number.value,)))
