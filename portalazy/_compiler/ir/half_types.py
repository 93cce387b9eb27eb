"""float16 and bfloat16, which are storage types: a graph computes them in float32, and remembers where they came from.

A value's type, as users see it, follows from its leaves by torch's promotion. A cast that names a type overrides them.
"""

from collections.abc import Iterable

from portalazy._compiler.ir.dtypes import HALVES, DType
from portalazy._compiler.ir.graph import ARRAY_RANK, SCALAR_RANK, Node, make, walk
from portalazy._compiler.ir.promotion import cast

EPSILONS: dict[str | None, float] = {"float16": 2.0**-10, "bfloat16": 2.0**-7, None: 0}  # By `half_type`.

_FOUND: dict[Node, str | None] = {}


def half_type(nodes: Iterable[Node]) -> str | None:
    """ "float16" or "bfloat16" if these values combine in that type, or else None."""
    nodes = tuple(nodes)
    for node in walk(nodes, lambda node: node not in _FOUND):
        if node.dtype != DType.FLOAT32:
            name = None
        elif node.op == "input":
            name = node.attr.storage
        else:
            name = node.attr if node.op == "cast" and node.attr else _combined(node.args)
        _FOUND[node] = name if name in HALVES else None
    return _combined(nodes)


def _combined(nodes: tuple[Node, ...]) -> str | None:
    """Only the floats of the highest promotion rank count, and two different half types combine in float32."""
    highest = max((node.promotion_rank for node in nodes), default=SCALAR_RANK)
    names = {_FOUND[node] for node in nodes if node.promotion_rank == highest}
    return names.pop() if len(names) == 1 else None


def with_float_type(node: Node, name: str, promotion_rank: int = ARRAY_RANK) -> Node:
    """The same float32 values, marked as having the type `name`: a half type or "float32". Nothing is rounded."""
    node = cast(node, DType.FLOAT32, promotion_rank)
    return node if (half_type([node]) or "float32") == name else make("cast", (node,), node.dtype, node.width, name)


def cast_like(node: Node, dtype: DType, model: Node) -> Node:
    """`node` cast to `dtype`, with the promotion rank and the half type of `model`."""
    name = half_type([model]) if dtype == DType.FLOAT32 and node.promotion_rank < model.promotion_rank else None
    return with_float_type(node, name, model.promotion_rank) if name else cast(node, dtype, model.promotion_rank)
