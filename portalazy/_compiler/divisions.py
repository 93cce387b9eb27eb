"""Whole quotients and remainders as users get them: an integer divisor of 0 makes the call raise."""

from portalazy._compiler import composites, elementary
from portalazy._compiler.dtypes import DType
from portalazy._compiler.graph import Node, constant, make
from portalazy._compiler.ops import add, apply, ne
from portalazy._compiler.promotion import common_dtype

DIVISOR = -1  # In a check's report, it stands where a bad index has the size of its axis.


def _checked(divisor: Node, *others: Node) -> Node:
    """The divisor, in a form that reports a 0 as a bad index is reported: only for the pairs that the masks keep."""
    if common_dtype([divisor, *others]).is_float:
        return divisor
    zero, valid = constant(0, DType.INT64), ne(divisor, 0)
    valid = valid if valid.width == 1 else composites.extreme(valid, "minimum")
    return add(divisor, make("check", (zero, valid, zero, constant(DIVISOR, DType.INT64)), DType.INT64, 1))


def remainder(a: Node, b: Node) -> Node:
    return apply("remainder", a, _checked(b, a))


def mod(a: Node, b: Node, offset: Node) -> Node:
    return composites.mod(a, _checked(b, a, offset), offset)


def fmod(a: Node, b: Node) -> Node:
    return elementary.fmod(a, _checked(b, a))


def floor_divide(a: Node, b: Node) -> Node:
    return elementary.floor_divide(a, _checked(b, a))


def trunc_divide(a: Node, b: Node) -> Node:
    return elementary.trunc_divide(a, _checked(b, a))
