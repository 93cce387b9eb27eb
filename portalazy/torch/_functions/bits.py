"""Implements torch's bitwise functions and operators on lazy tensors."""

from collections.abc import Callable
from typing import Any

from portalazy._compiler.functions import bitwise
from portalazy._compiler.ir.graph import Node
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy
from portalazy.torch._functions.registry import Handler, first_lazy, implements


def _binary(build: Callable[..., Node]) -> Handler:
    return lambda input, other: first_lazy(input, other)._bitwise(build, input, other)


implements("bitwise_and", "__and__")(_binary(bitwise.bitwise_and))
implements("bitwise_or")(_binary(bitwise.bitwise_or))
implements("bitwise_xor", "__xor__")(_binary(bitwise.bitwise_xor))
implements("bitwise_left_shift", "__lshift__")(_binary(bitwise.shift_left))
implements("bitwise_right_shift", "__rshift__")(_binary(bitwise.shift_right))
implements("bitwise_not")(lambda input: input._bitwise(bitwise.bitwise_not, input))


@implements("__or__")
def bar(input: Any, other: Any) -> Lazy:
    return input._bar(other, False) if isinstance(input, Lazy) else first_lazy(other)._bar(input, True)
