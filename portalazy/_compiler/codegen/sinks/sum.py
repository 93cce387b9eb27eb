"""Sums whose error does not grow with the number of terms: each tile's sum is added to the total with compensation."""

from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.compensation import carry, every_few_tiles
from portalazy._compiler.codegen.sinks.context import FoldContext, MergeContext
from portalazy._compiler.codegen.sinks.emitter import MonoidEmitter
from portalazy._compiler.codegen.tree.expr import Operand
from portalazy._compiler.codegen.tree.statements import Code, assign, block, evaluate, for_, if_, variables
from portalazy._compiler.codegen.values import run
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.program import Fold
from portalazy._compiler.planning.plan import Plan

_LEAST_VECTOR_MERGE = 16  # In channels.


class SumEmitter(MonoidEmitter[Sum]):
    def identity(self, context: FoldContext) -> Code:
        if not has_signed_zero(context.fold):
            return start_sum(context, "sum", context.fold.channels)
        # One term needs no compensation, so it goes straight to the total. A row whose pair is masked out keeps 0.0.
        start = context.declare("sum", context.fold.dtype, context.fold.channels, 0 if context.code.kept else -0.0)
        context.state["sum_tile"] = context.state["sum"]
        return start

    def lift(self, context: FoldContext) -> None:
        (value,) = context.fold.values
        if context.matmul.takes_wide_sum(value):
            run(context.matmul.add_wide_sum(context.state["sum_tile"], value, {}))
            return
        for channel in context.over(value.width):
            total = context.at("sum_tile", channel)
            before = context.literal(-0.0) if has_signed_zero(context.fold) and context.code.kept else total
            context.emit(channel, assign(total, context.if_kept(context.plus(before, value, channel), total)))

    def close_tile(self, context: FoldContext) -> Code:
        if has_signed_zero(context.fold):
            return context.matmul.close_tile(context.state["sum"], None)
        return close_sum(context, "sum")

    def combine(self, context: MergeContext) -> Code:
        return sum_over_parts(context, context.result("sum"), context.part("sum"))


def has_signed_zero(fold: Fold) -> bool:
    """Whether the fold adds its one term to -0.0, the only number that changes no term, not even a zero's sign."""
    return fold.monoid == Sum(one_term=True) and fold.dtype.is_float


def merges_in_vectors(fold: Fold, plan: Plan) -> bool:
    """Whether a merge adds up whole vectors of this fold's entries. That pays where they are many, on a CPU."""
    is_wide = isinstance(fold.monoid, Sum) and fold.dtype.is_float and fold.channels >= _LEAST_VECTOR_MERGE
    return is_wide and plan.lanes > 1 and plan.walk != "edges"


def combine_vectors(code: KernelBuilder, dtype: DType) -> Code:
    """As `SumEmitter.combine`, with the same bits, for the vector of items from `item` on: see kernels/merge.mako."""
    zero, lanes = code.literal(0, dtype, True), code.plan.lanes
    add_part = assign("pending", f"vload{lanes}(0, sum_parts + at + part * stride)", "+=")
    return (
        variables(code.type(dtype, True), running=zero, pending=zero),
        for_("part", 0, "parts", add_part, carry(code, dtype, "running", "pending"), type="i64"),
        evaluate(f"vstore{lanes}(running, 0, sum_result + item)"),
    )


def start_sum(context: FoldContext, name: str, length: int) -> Code:
    """Declare `name`, the sum of the finished tiles, and `name_tile`, which takes the current tile's terms."""
    return [context.declare(part, context.fold.dtype, length, 0) for part in (name, f"{name}_tile")]


def close_sum(context: FoldContext, name: str) -> Code:
    code, total, in_tile = context.code, context.state[name], context.state[f"{name}_tile"]
    closing = code.repeat(total.length, lambda k: carry(code, total.dtype, total(k), in_tile(k)))
    if code.plan.tiles_per_carry > 1 and total.length > code.plan.unroll_width:
        code.before_stores.append(code.unrolled(closing))
        return if_(every_few_tiles(code, code.plan.tiles_per_carry), closing)
    return context.matmul.close_tile(in_tile, closing)


def sum_over_parts(context: MergeContext, target: Operand, term: Operand, in_vector: bool = False) -> Code:
    compensate = carry(context.code, context.fold.dtype, "running", "pending", in_vector)
    return block(
        variables(context.code.type(context.fold.dtype, in_vector), running=0, pending=0),
        context.over_parts(assign("pending", term, "+="), compensate),
        context.store(target, "running", in_vector),
    )
