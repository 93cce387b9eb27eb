"""What a reduction must say. Two kernels use it: `fold` walks the columns, and `merge` joins their splits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node

if TYPE_CHECKING:
    from portalazy._compiler.codegen.column_blocks import ColumnBlock
    from portalazy._compiler.codegen.sinks.context import FoldContext, MergeContext
    from portalazy._compiler.ir.program import Fold


class Field(NamedTuple):
    """An array with `slots` values for each row and channel."""

    name: str
    dtype: DType
    slots: int = 1
    differentiable: bool = True
    needed_for_gradient: bool = False


class Monoid(ABC):
    """Subclasses are frozen dataclasses, since they are part of a kernel's key."""

    cost = 1  # Roughly, instructions per pair and channel.
    # Whether its results name columns. A second value then gives their names, where they are not met in order.
    names_columns = False
    exponentiates = False  # Whether it takes the exponential of its first value.

    @property
    def shortest_split(self) -> int:
        """The fewest columns that are worth a state of their own."""
        return 128

    def warm_up(self, columns: float) -> float:
        """Roughly, a GPU's extra instructions for each row and channel, in a split of so many columns."""
        return 0

    @abstractmethod
    def state(self, fold: Fold) -> tuple[Field, ...]:
        """What one split of the columns leaves in memory."""

    def results(self, fold: Fold) -> tuple[Field, ...]:
        """What `merge` leaves. Where this equals the state, a single split needs no merge."""
        return self.state(fold)

    def terms(self, fold: Fold) -> tuple[Node, ...]:
        """The vectors that it sums over the columns, if a wide one may go to a panel."""
        return ()

    @abstractmethod
    def identity(self, context: FoldContext) -> str:
        """C that declares a work-item's state for no columns."""

    @abstractmethod
    def lift(self, context: FoldContext) -> None:
        """Emit the code that takes in column `j`, for the rows that keep it: see `context.if_kept`."""

    def takes_blocks(self, fold: Fold) -> bool:
        """Whether a GPU gains by `lift_block`."""
        return False

    def lift_block(self, context: FoldContext, block: ColumnBlock) -> tuple[str, str]:
        """C to run before a tile's blocks of columns, and C that takes in one block. Rows are not in vectors here."""
        raise NotImplementedError

    def close_tile(self, context: FoldContext) -> str:
        """C to run after each tile of columns."""
        return ""

    def close_rows(self, context: FoldContext) -> str:
        """C to run after the last column."""
        return ""

    def stored(self, context: FoldContext, field: Field, index: str) -> str:
        """The C value that goes to memory for one entry of the state."""
        return context.at(field.name, index)

    @abstractmethod
    def combine(self, context: MergeContext) -> str:
        """C that joins the splits' states, in column order, for one row and channel."""

    def finish(self, context: MergeContext) -> str:
        """C that turns the combined state into the results."""
        return ""

    def adjoints(self, fold: Fold, results: Mapping[str, Node], given: Mapping[str, Node]) -> list[tuple[Node, Node]]:
        """Each value's adjoint at a pair, from the row's results and the adjoints `given` for some of them."""
        raise TypeError(f"{self} is not differentiated pair by pair.")
