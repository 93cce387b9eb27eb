"""The interface through which kernels get the code of a monoid. Its meaning is in ir/monoids.py."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from portalazy._compiler.codegen.column_blocks import ColumnBlock
from portalazy._compiler.codegen.sinks.context import FoldContext, MergeContext
from portalazy._compiler.codegen.tree.expr import Operand
from portalazy._compiler.codegen.tree.statements import Code
from portalazy._compiler.ir.monoids import Field, Monoid

M = TypeVar("M", bound=Monoid)


class MonoidEmitter(ABC, Generic[M]):
    """Writes one monoid's part of two kernels: `fold` loops over the columns, and `merge` joins their splits."""

    def __init__(self, monoid: M) -> None:
        self.monoid = monoid

    @abstractmethod
    def identity(self, context: FoldContext) -> Code:
        """Declare a work-item's state, and give the code that sets it to that of no columns."""

    @abstractmethod
    def lift(self, context: FoldContext) -> None:
        """Emit the code that takes in column `j`, for the rows that keep it: see `context.if_kept`."""

    def lift_block(self, context: FoldContext, block: ColumnBlock) -> tuple[Code, Code]:
        """The code to run before a tile's blocks of columns, and the code that takes in one. Vectors have one lane."""
        raise NotImplementedError

    def close_tile(self, context: FoldContext) -> Code:
        """The code to run after each tile of columns."""
        return None

    def close_rows(self, context: FoldContext) -> Code:
        """The code to run after the last column."""
        return None

    def stored(self, context: FoldContext, field: Field, index: Operand) -> Operand:
        """The value that goes to memory for one entry of the state."""
        return context.at(field.name, index)

    @abstractmethod
    def combine(self, context: MergeContext) -> Code:
        """The code that joins the splits' states, in column order, for one row and channel."""

    def finish(self, context: MergeContext) -> Code:
        """The code that turns the combined state into the results."""
        return None
