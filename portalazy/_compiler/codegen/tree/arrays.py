"""A kernel's arrays: those that a work-item has to itself, and those that its group shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from portalazy._compiler.codegen.tree.expr import Element, Expr, LaneCast, Name, Operand, added, as_expr, c, scaled
from portalazy._compiler.ir.dtypes import DType

# Any vector, as a function from an index to the expression for that entry.
Reader = Callable[[Operand], Operand]


class LocalArray(NamedTuple):
    """An array in a group's local memory. The kernel's skeleton declares it."""

    dtype: DType
    length: int
    lanes: int = 1


@dataclass(frozen=True)
class Array:
    """A work-item's own array. Call it with an index for that element.

    "registers" is private memory that must only ever be indexed by constants. The "workspace" is in global memory.
    There and in local memory, the work-items of a group interleave their elements, so that a GPU reads them together.
    """

    name: Name
    dtype: DType
    lanes: int
    length: int
    copies: int = 0  # One for each vector of rows, or 0 if they all share the array.
    memory: Literal["private", "registers", "local", "workspace"] = "private"
    stride: int = 0  # The number of work-items that are interleaved; 0 in private memory.
    offset: int = 0  # In bytes, from the start of the group's workspace.

    @property
    def type(self) -> str:
        return self.dtype.c_name(self.lanes)

    @property
    def size(self) -> int:
        """In bytes, for one work-item."""
        return self.length * (self.copies or 1) * self.lanes * self.dtype.size

    @property
    def is_private(self) -> bool:
        return not self.stride

    @property
    def declarator(self) -> str:
        """Its type and name, as they stand in a declaration or a list of parameters."""
        if self.is_private:
            return f"{self.type} {self.name}[{self.length}]{f'[{self.copies}]' if self.copies else ''}"
        return f"{self._address_space} {self.type}* {self.name}"

    @property
    def _address_space(self) -> str:
        return "IN_LOCAL" if self.memory == "local" else "GLOBAL"

    def __call__(self, index: Operand, copy: Operand = "@") -> Expr:
        if self.is_private:
            return Expr((Element(self.name, as_expr(index), as_expr(copy) if self.copies else None),))
        start = scaled(index, (self.copies or 1) * self.stride)
        return c("{}[{}]", self.name, added(start, scaled(copy, self.stride)) if self.copies else start)

    def lane_cast(self) -> Expr:
        if self.is_private:
            return Expr((LaneCast(self.name, self.dtype.c_name()),))
        return as_expr(f"({self._address_space} {self.dtype.c_name()}*)")

    def lane(self, index: Operand, lane: Operand) -> Expr:
        """One lane of an element."""
        return c("({}&{})[{}]", self.lane_cast(), self(index), lane)

    def scalar(self, index: Operand) -> Expr:
        """One lane, counting through the whole array. This needs a group of one work-item."""
        return c("({}{})[{}]", self.lane_cast(), self.name, index)
