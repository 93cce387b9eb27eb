"""A lazy tensor's bitwise operations. On conditions they are the logical ones."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from portalazy._compiler.functions import bitwise, composites
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node
from portalazy._frontend.inputs import formula
from portalazy._frontend.inputs.array_types import is_tensor
from portalazy._frontend.inputs.foreign import Foreign
from portalazy._frontend.inputs.formula import Formula
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.reading import Deferred
from portalazy._frontend.symbolic import Symbolic, sources_of


def _array_in(value: Any) -> Any:
    """The array that a slot's value is read from, if it has one."""
    return value.source if type(value) is Deferred else getattr(value, "array", value)


def uint64_slots(operand: Formula) -> frozenset[int]:
    dtypes = (getattr(_array_in(value), "dtype", None) for value in operand.values)
    names = (getattr(dtype, "name", None) or str(dtype) for dtype in dtypes)
    return frozenset(slot for slot, name in enumerate(names) if name.endswith("uint64"))


def _signed(library: Library, value: Any) -> Any:
    """A slot's uint64 value viewed as int64, which reductions read without a check of its size."""
    if type(value) is Deferred:
        return value._replace(source=_signed(library, value.source))
    if hasattr(value, "with_array"):
        return value.with_array(_signed(library, value.array))
    if isinstance(value, np.ndarray | Foreign):
        return value.view(np.dtype(np.int64).newbyteorder(value.dtype.byteorder))
    return library.anchored(value.view(library.xp.int64), value)


class Bitwise(Symbolic):
    def _bits_of(self, operand: Any) -> Formula:
        """The formula of an operand of a bitwise operation, marked with its integer type."""
        name = bitwise.WEAK if is_tensor(operand) and operand.ndim == 0 else None
        if isinstance(operand, np.integer):
            name, operand = operand.dtype.name if self._library.name == "numpy" else None, int(operand)
        if type(operand) is int and 2**63 <= operand < 2**64:
            name, operand = "uint64", operand - 2**64
        built = self._operand(operand)
        unsigned = frozenset[int]() if built.node.dtype.is_float else uint64_slots(built)
        if unsigned and (free := unsigned & bitwise.slots_of_bits(built.node)):
            values = (_signed(self._library, each) if k in free else each for k, each in enumerate(built.values))
            built = built._replace(values=tuple(values))
        return formula.apply_to_one(bitwise.operand, built, (unsigned, name))

    def _bitwise(self, build: Callable[..., Node], *operands: Any) -> Self:
        """As `_combine`, for a function of functions/bitwise.py."""
        parts = [*map(self._bits_of, operands)]
        lazy = self._of(formula.apply(build, parts))
        lazy._sources = [getattr(self, "_sources", ()), *map(sources_of, operands, parts)]
        return lazy

    def _bar(self, other: Any, reflected: bool) -> Self:
        """The operator `|`, which is the dot product in PyKeOps and OR in NumPy. It raises if either could be meant."""
        own, is_number = self._formula.node, isinstance(other, int | np.integer)
        node = own if own.dtype.is_float else self._operand(0 if is_number and type(other) is not bool else other).node
        if node.dtype.is_float:
            return self._combine_with(composites.dot, other, reflected)
        are_scalars = own.width == node.width == 1
        if bitwise.is_result(own) or bitwise.is_result(node) or (are_scalars and own.dtype == node.dtype == DType.BOOL):
            return self._bitwise(bitwise.bitwise_or, *((other, self) if reflected else (self, other)))
        if are_scalars or is_number:
            raise TypeError(
                "`a | b` with a scalar integer could mean OR, or the dot product that it means for vectors. "
                "Write a.bitwise_or(b) for OR, or a * b for the product."
            )
        return self._combine_with(bitwise.integer_dot, other, reflected)

    def __or__(self, other: Any) -> Self:
        """The dot product. It is OR between two scalar conditions, and beside a bitwise result: `(a << 8) | b`."""
        return self._bar(other, False)

    def __ror__(self, other: Any) -> Self:
        return self._bar(other, True)

    def bitwise_or(self, other: Any) -> Self:
        """OR, entry by entry, also where `|` would be the dot product."""
        return self._bitwise(bitwise.bitwise_or, self, other)

    def bitwise_count(self) -> Self:
        """The number of 1 bits in each integer's absolute value. `(a ^ b).bitwise_count()` compares unsigned codes."""
        return self._bitwise(bitwise.bitwise_count, self)

    def __invert__(self) -> Self:
        """The opposite of a condition, or an integer with every bit of its type flipped."""
        return self._bitwise(bitwise.bitwise_not, self)

    def __and__(self, other: Any) -> Self:
        return self._bitwise(bitwise.bitwise_and, self, other)

    def __rand__(self, other: Any) -> Self:
        return self._bitwise(bitwise.bitwise_and, other, self)

    def __xor__(self, other: Any) -> Self:
        return self._bitwise(bitwise.bitwise_xor, self, other)

    def __rxor__(self, other: Any) -> Self:
        return self._bitwise(bitwise.bitwise_xor, other, self)

    def __lshift__(self, other: Any) -> Self:
        return self._bitwise(bitwise.shift_left, self, other)

    def __rlshift__(self, other: Any) -> Self:
        return self._bitwise(bitwise.shift_left, other, self)

    def __rshift__(self, other: Any) -> Self:
        return self._bitwise(bitwise.shift_right, self, other)

    def __rrshift__(self, other: Any) -> Self:
        return self._bitwise(bitwise.shift_right, other, self)
