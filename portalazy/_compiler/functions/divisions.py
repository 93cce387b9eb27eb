"""The check that makes a call raise for an integer divisor of 0."""

from collections.abc import Callable
from functools import cache

from portalazy._compiler.functions import composites
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node, constant, make
from portalazy._compiler.ir.ops import add, ne
from portalazy._compiler.ir.promotion import common_dtype

# A failed check reports a bad index and the size of its axis. This value, in place of the size, means a divisor of 0.
DIVISOR = -1


def checked_divisor(divisor: Node, *others: Node) -> Node:
    """An integer divisor with a check that reports a 0, for the pairs that the masks keep. Floats need none.

    `others` are the division's other operands, which decide its type.
    """
    if common_dtype([divisor, *others]).is_float:
        return divisor
    zero, valid = constant(0, DType.INT64), ne(divisor, 0)
    valid = valid if valid.width == 1 else composites.extreme(valid, "minimum")
    return add(divisor, make("check", (zero, valid, zero, constant(DIVISOR, DType.INT64)), DType.INT64, 1))


def is_checked_divisor(node: Node) -> bool:
    return node.op == "add" and node.args[1].op == "check" and node.args[1].args[3] is constant(DIVISOR, DType.INT64)


@cache
def checked(divide: Callable[..., Node]) -> Callable[..., Node]:
    """`divide`, with a check of its second operand."""

    def division(dividend: Node, divisor: Node, *others: Node) -> Node:
        return divide(dividend, checked_divisor(divisor, dividend, *others), *others)

    return division
