"""Sums whose error does not grow with the number of terms: each tile's sum is added to the total with compensation."""

from portalazy._compiler.codegen.compensation import carry
from portalazy._compiler.codegen.sinks.context import FoldContext, MergeContext
from portalazy._compiler.codegen.sinks.emitter import MonoidEmitter
from portalazy._compiler.codegen.tree.expr import Operand
from portalazy._compiler.codegen.tree.statements import Code, assign, block, variables
from portalazy._compiler.codegen.values import run
from portalazy._compiler.ir.monoids import Sum


class SumEmitter(MonoidEmitter[Sum]):
    def identity(self, context: FoldContext) -> Code:
        zero = -0.0 if self.monoid.one_term and context.fold.dtype.is_float else 0
        return start_sum(context, "sum", context.fold.channels, zero)

    def lift(self, context: FoldContext) -> None:
        (value,) = context.fold.values
        if context.matmul.takes_wide_sum(value):
            run(context.matmul.add_wide_sum(context.state["sum_tile"], value, {}))
            return
        for channel in context.over(value.width):
            total = context.at("sum_tile", channel)
            context.emit(channel, assign(total, context.if_kept(context.plus(total, value, channel), total)))

    def close_tile(self, context: FoldContext) -> Code:
        return close_sum(context, "sum")

    def combine(self, context: MergeContext) -> Code:
        return sum_over_parts(context, context.result("sum"), context.part("sum"))


def start_sum(context: FoldContext, name: str, length: int, zero: float = 0) -> Code:
    """Declare `name`, the sum of the finished tiles, and `name_tile`, which takes the current tile's terms."""
    return [context.declare(part, context.fold.dtype, length, zero) for part in (name, f"{name}_tile")]


def close_sum(context: FoldContext, name: str) -> Code:
    code, total, in_tile = context.code, context.state[name], context.state[f"{name}_tile"]
    closing = code.repeat(total.length, lambda k: carry(code, total.dtype, total(k), in_tile(k)))
    return context.matmul.close_tile(in_tile, closing)


def sum_over_parts(context: MergeContext, target: Operand, term: Operand) -> Code:
    compensate = carry(context.code, context.fold.dtype, "running", "pending", varying=False)
    return block(
        variables(context.type, running=0, pending=0),
        context.over_parts(assign("pending", term, "+="), compensate),
        assign(target, "running"),
    )
