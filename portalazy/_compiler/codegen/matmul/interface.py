"""The interface through which a kernel computes its matrix-shaped sums.

| Sum | Over | Example | Where it runs |
|---|---|---|---|
| contraction | the vector axis, for each pair | `x_i . y_j` | before a tile's column loop |
| wide sum | the columns, for each row | `K @ B` | after that loop |
| outer sum | all pairs | the gradient of a matrix of weights | inside that loop |

analysis/matmul.py finds them. An implementation adds its code to the builder's lists, such as `before_columns`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from portalazy._compiler.analysis.matmul import is_outer_sum
from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.inputs import Inputs
from portalazy._compiler.codegen.matmul.outer_sums import AcrossGroup, InOneItem, OuterSum
from portalazy._compiler.codegen.tree.arrays import Array, Reader
from portalazy._compiler.codegen.tree.expr import Operand, added, c
from portalazy._compiler.codegen.tree.statements import Code
from portalazy._compiler.codegen.values import Step, Values
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.program import Fold

Leaf = Callable[[Node], Step[Reader]]
Adder = Callable[[Operand, Operand], Operand]  # From a running total and an index, the total with one more term.


class Matmul(ABC):
    """Computes the matrix-shaped sums of one kernel. Whatever it does not take is left to plain loops."""

    def __init__(self, code: KernelBuilder, inputs: Inputs, values: Values) -> None:
        self.code, self.inputs, self.values = code, inputs, values

    def definitions(self) -> str:
        """The helper functions and macros that its code needs."""
        return ""

    @abstractmethod
    def takes_contraction(self, node: Node) -> bool:
        """Whether `contraction` computes this "reduce" node."""

    @abstractmethod
    def contraction(self, node: Node) -> Step[Operand]:
        """Compute the node for a whole tile of columns, and give its value at column `t`."""

    @abstractmethod
    def takes_wide_sum(self, term: Node) -> bool:
        """Whether `add_wide_sum` adds up this vector over the columns."""

    @abstractmethod
    def add_wide_sum(self, totals: Array, term: Node, given: Mapping[Node, Reader]) -> Step[None]:
        """Add the term of every kept column of a tile to `totals`, at the latest in the code of `close_tile`.

        `given` has the scalars of the term that the sink leaves in a `per_column_array` itself.
        """

    @abstractmethod
    def per_column_array(self, dtype: DType) -> Reader:
        """A place for one value of each row at each column of a tile."""

    @abstractmethod
    def rescaled(self, pending: Reader, rescale_totals: Code) -> Code:
        """Multiply a wide sum by the variable `scale`: its totals, and the weights of earlier columns in `pending`."""

    def close_tile(self, totals: Array, closing: Code) -> Code:
        """Return a sink's `closing` code for the end of a tile, after any code that brings `totals` up to date."""
        return closing

    def outer_sum(self, fold: Fold) -> OuterSum | None:
        """The matrix product that computes this fold, if it is an outer sum and the Plan has one for it."""
        plan = self.code.plan
        if plan.group_size == 1:
            return InOneItem(self.code, self.values, fold.values[0]) if is_outer_sum(fold) else None
        is_staged = plan.outer_tile and fold in plan.staged_sums
        return AcrossGroup(self.code, self.values, fold.values[0]) if is_staged else None

    def inlined(self, node: Node, is_leaf: Callable[[Node], bool], leaf: Leaf) -> Step[Reader]:
        """The node's entries as one expression each, with no statements. `leaf` reads the nodes where that stops."""
        if is_leaf(node):
            read: Reader = yield leaf(node)
            return read if node.width > 1 else lambda k: read(0)
        args: list[Reader] = []
        for arg in node.args:
            args.append((yield self.inlined(arg, is_leaf, leaf)))
        if node.op in ("expand", "extract"):
            return lambda k: args[0](added(k if node.width > 1 else 0, node.attr or 0))
        if node.op == "cast":
            return lambda k: self.code.convert(args[0](k), node.args[0].dtype, node.dtype, True)
        return lambda k: c("({})", self.values.apply(node.op, node.args[-1].dtype, True, *(arg(k) for arg in args)))

    def adder(self, term: Node, is_leaf: Callable[[Node], bool], leaf: Leaf) -> Step[Adder]:
        """The addition of an entry of `term`, with the same roundings as in a plain loop."""
        sign, parts = self.values.summands(term, True)
        factors: list[Reader] = []
        for part in parts:
            factors.append((yield self.inlined(part, is_leaf, leaf)))
        return lambda total, k: self.values.add_to(total, sign, [read(k) for read in factors], term.dtype, True)
