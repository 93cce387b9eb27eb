"""torch's rules for mixing types."""

from collections.abc import Iterable

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import ARRAY_RANK, SCALAR_RANK, Node, constant, make, rewrite, with_args

Operand = Node | float


def common_dtype(operands: Iterable[Operand], at_least: DType = DType.BOOL) -> DType:
    """The type that the operands combine in. Among floats, only those of the highest promotion rank count."""
    promotion_rank, dtype = SCALAR_RANK, at_least
    for operand in operands:
        if isinstance(operand, Node):
            promotion_rank, dtype = max((promotion_rank, dtype), (operand.promotion_rank, operand.dtype))
        else:
            literal = DType.FLOAT32 if isinstance(operand, float) else DType.INT64
            promotion_rank, dtype = max((promotion_rank, dtype), (SCALAR_RANK, literal))
    return dtype


def promote(operand: Operand, dtype: DType) -> Node:
    """The operand as a node of `dtype`. A float made of Python numbers is recomputed in that type, and not cast."""
    if not isinstance(operand, Node):
        return constant(operand, dtype)
    if operand.dtype != dtype and _is_weak_float(operand) and dtype.is_float:
        return _recomputed(operand, dtype)
    return cast(operand, dtype)


def cast(node: Node, dtype: DType, promotion_rank: int = SCALAR_RANK) -> Node:
    """The node converted to `dtype`, with at least this promotion rank."""
    if node.dtype == dtype and (node.promotion_rank >= promotion_rank or not dtype.is_float):
        return node
    return make("cast", (node,), dtype, node.width, promotion_rank=promotion_rank)


def defaulting_to_float64(root: Node, operands: Iterable[Node]) -> Node:
    """`root`, an operation on `operands`, as it is when torch's default dtype is float64.

    Floats that come from integers and Python numbers alone are then float64.
    """
    given = set(operands)

    def widened(node: Node, args: tuple[Node, ...]) -> Node:
        floats = [arg for arg in args if arg.dtype.is_float]
        if not node.dtype.is_float and all(map(_is_weak_float, floats)):
            args = tuple(promote(arg, DType.FLOAT64) if arg in floats else arg for arg in args)
        return with_args(node, args)

    (root,) = rewrite([root], widened, lambda node: node not in given)
    return cast(promote(root, DType.FLOAT64), DType.FLOAT64, ARRAY_RANK) if _is_weak_float(root) else root


def _is_weak_float(node: Node) -> bool:
    """Whether the node is a float made of Python numbers and integers alone, so that it has no precision of its own."""
    return node.dtype.is_float and node.promotion_rank == SCALAR_RANK


def _recomputed(root: Node, dtype: DType) -> Node:
    """Redo the arithmetic in `dtype`, so that `0.1 * condition` beside float64 is not a rounded float32."""

    def retyped(node: Node, args: tuple[Node, ...]) -> Node:
        return make(node.op, args, dtype, node.width, node.attr, axes=node.axes)

    return rewrite([root], retyped, _is_weak_float)[0]
