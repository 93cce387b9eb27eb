"""Formulas in pickles. A handle would name another node in another process, so the graph is stored as a flat list.

Pickles outlive releases. They depend on the names in this file, on those of the operations, and on the paths and
fields of the classes in a formula: a change to any needs a new `VERSION`, and code here that reads the old one.
"""

import copyreg
import importlib
import pickle
import sys
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

from portalazy._compiler.functions import divisions
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node
from portalazy._frontend.inputs import reading
from portalazy._frontend.inputs.formula import Formula, Frame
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
        (
            node.op,
            [places[arg] for arg in node.args],
            node.dtype.label,
            node.width,
            node.attr,
            node.axes,
            node.promotion_rank,
        )
        for node in places
    ]
    return restored, (_Header(), rows, tuple(map(reading.current_value, formula.values)), formula.frame)


def restored(version: int, rows: Sequence[tuple[Any, ...]], values: tuple[Any, ...], frame: Frame) -> Formula:
    nodes: list[Node] = []
    for op, places, label, width, attr, axes, promotion_rank in rows:
        args = tuple(nodes[place] for place in places)
        if version == 1 and op in ("remainder", "fmod") and not _is_nonzero_number(args[1], values):
            args = args[0], divisions.checked_divisor(args[1])
        nodes.append(graph.make(op, args, DType[label.upper()], width, attr, axes=axes, promotion_rank=promotion_rank))
    return Formula(nodes[-1].handle, values, frame)


def _is_nonzero_number(node: Node, values: Sequence[Any]) -> bool:
    leaf = node.args[0] if node.op == "abs" else node  # `fmod` divides by the absolute value.
    return leaf.op == "input" and isinstance(value := values[leaf.attr.slot], Number) and value.value != 0


def lazy_tensor(kind: Any, formula: Formula) -> Any:
    return kind._of(formula)


# By type, so that a formula is portable wherever it is held, as in a mask.
copyreg.pickle(Formula, _stored)
copyreg.pickle(Number, lambda number: (Number, (number.value,)))

# The modules and classes that stored pickles name, and where they are now.
_MOVED = {
    "portalazy._compiler.graph": "portalazy._compiler.ir.graph",
    "portalazy._compiler.recurrences": "portalazy._compiler.functions.soft_dtw",
    "portalazy._compiler.vectors": "portalazy._compiler.ir.vector_ops",
    "portalazy._frontend.formula": "portalazy._frontend.inputs.formula",
    "portalazy._frontend.masking": "portalazy._frontend.tensor.masking",
    "portalazy._frontend.patterns": "portalazy._frontend.inputs.patterns",
    "portalazy._frontend.pickling": "portalazy._serialization",
    "portalazy._frontend.placeholders": "portalazy._frontend.inputs.placeholders",
    "portalazy._frontend.products": "portalazy._frontend.linalg.products",
    "portalazy._frontend.ready_patterns": "portalazy._frontend.inputs.builtin_patterns",
    "portalazy._frontend.slicing": "portalazy._frontend.tensor.slicing",
    "portalazy._frontend.sparse": "portalazy._frontend.inputs.sparse_matrix",
    "portalazy._frontend.stored": "portalazy._frontend.inputs.pair_arrays",
    "portalazy._frontend.tables": "portalazy._frontend.tensor.lookup",
    "portalazy._patterns.edges": "portalazy._sparsity.csr",
    "portalazy._patterns.intervals": "portalazy._sparsity.block_ranges",
    "portalazy._patterns.nearness": "portalazy._sparsity.radius",
}
_RENAMED = {"Product": "MatmulShape", "Warp": "DtwShape", "Intervals": "BlockRanges"}


def _moved(module: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module(module), _RENAMED.get(name, name))


for _old, _new in _MOVED.items():
    sys.modules[_old] = ModuleType(_old)
    vars(sys.modules[_old])["__getattr__"] = partial(_moved, _new)
