"""The sink for the gradient of a matrix of weights, which is a sum over all pairs of an outer product."""

from portalazy._compiler.analysis.node_bounds import keeps_sums_by_row
from portalazy._compiler.codegen.matmul.outer_sums import OuterSum
from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.codegen.sinks.writer import FoldWriter, Output
from portalazy._compiler.codegen.tree.statements import Code, if_


def writer_for(context: FoldContext, output: Output) -> FoldWriter:
    """Choose a fold's writer: a matrix product for the gradient of a matrix of weights, and else the usual one."""
    is_by_row = context.code.plan.walk == "tree" and keeps_sums_by_row(context.fold)
    outer_sum = None if is_by_row else context.matmul.outer_sum(context.fold)
    return _WeightGradientWriter(context, output, outer_sum) if outer_sum else FoldWriter(context, output)


class _WeightGradientWriter(FoldWriter):
    def __init__(self, context: FoldContext, output: Output, outer_sum: OuterSum) -> None:
        super().__init__(context, output)
        self._outer_sum = outer_sum

    def opening(self) -> Code:
        is_alone = self.code.plan.group_size == 1
        test = f"ITEM_ID == 0 && {self.output.is_first}" if is_alone else self.output.is_first
        return if_(test, self._outer_sum.clear(self.output.total))

    def identity(self) -> Code:
        return self._outer_sum.identity()

    def lift(self) -> None:
        self._outer_sum.add_column()

    def close_tile(self) -> Code:
        return self._outer_sum.close_tile()

    def store(self) -> Code:
        return self._outer_sum.add_to(self.output.total)
