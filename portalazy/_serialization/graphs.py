"""An expression graph as a flat list of dicts, with each node after its arguments.

A node's handle would name another node in another process, and nested data would exceed pickle's recursion limit.
"""

from collections.abc import Sequence
from typing import Any

from portalazy._compiler.functions.soft_dtw import DtwShape, Sweep
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Leaf, Node
from portalazy._compiler.ir.vector_ops import MatmulShape, Permutation
from portalazy._serialization.stream import Data

_AXES = {"": graph.UNIFORM, "i": graph.ROW, "j": graph.COLUMN, "ij": graph.PAIR}
_PROMOTION_RANKS = {"number": graph.SCALAR_RANK, "0-d array": graph.ZERO_DIM_RANK, "array": graph.ARRAY_RANK}
_AXES_NAMES, _RANK_NAMES = ({value: name for name, value in table.items()} for table in (_AXES, _PROMOTION_RANKS))

# The settings of an operation that are records: each tag's class, and the stored names of its fields, in their order.
_RECORDS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "input": (Leaf, ("slot", "storage", "placement", "is_table", "is_sparse", "is_transposed")),
    "matmul": (MatmulShape, ("rows", "inner", "columns", "left_transposed", "right_transposed")),
    "permutation": (Permutation, ("shape", "order")),
    "soft_dtw": (DtwShape, ("rows", "columns", "keeps_table")),
    "linear_recurrence": (Sweep, ("length", "offsets", "is_backward")),
}
_TAGS = {cls: tag for tag, (cls, _) in _RECORDS.items()}


def flatten(root: Node) -> list[Data]:
    """The nodes under `root`, which comes last. Arguments are positions in the list."""
    positions = {node: position for position, node in enumerate(graph.walk([root]))}
    return [
        {
            "op": node.op,
            "args": [positions[arg] for arg in node.args],
            "dtype": node.dtype.label,
            "width": node.width,
            "setting": _stored_setting(node.attr),
            "axes": _AXES_NAMES[node.axes],
            "promotes_as": _RANK_NAMES[node.promotion_rank],
        }
        for node in positions
    ]


def unflatten(rows: Sequence[Data]) -> Node:
    nodes: list[Node] = []
    for row in rows:
        args = tuple(nodes[position] for position in row["args"])
        dtype, attr = DType[row["dtype"].upper()], _loaded_setting(row["setting"])
        axes, rank = _AXES[row["axes"]], _PROMOTION_RANKS[row["promotes_as"]]
        nodes.append(graph.make(row["op"], args, dtype, row["width"], attr, axes=axes, promotion_rank=rank))
    return nodes[-1]


def _stored_setting(attr: Any) -> Any:
    if not isinstance(attr, tuple):
        return attr
    tag = _TAGS[type(attr)]
    return {"kind": tag, **dict(zip(_RECORDS[tag][1], attr, strict=True))}


def _loaded_setting(setting: Any) -> Any:
    if not isinstance(setting, dict):
        return setting
    cls, names = _RECORDS[setting["kind"]]
    return cls(*(setting[name] for name in names))
