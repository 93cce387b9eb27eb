"""Products that overflow only if their result does: the running product is kept near 1, beside a count of its scalings.

Scaling by a power of two rounds nothing, so the error is that of a plain product.
"""

from portalazy._compiler.codegen.sinks.context import Context, FoldContext, MergeContext
from portalazy._compiler.codegen.sinks.emitter import MonoidEmitter
from portalazy._compiler.codegen.tree.expr import Operand, c
from portalazy._compiler.codegen.tree.statements import Code, assign, block, constants, variables
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.monoids import Product

# The binary exponent S of one scaling. A significand stays within 2^±S/2, and one scaling brings any factor within
# 2^±S. Their product is then a normal number, which one more scaling brings back.
_STEP = {DType.FLOAT32: 80, DType.FLOAT64: 640}
_SCALINGS_TO_LEAVE_THE_RANGE = 3


def _rescale(context: Context, value: Operand, scalings: Operand, share_of_step: float) -> Code:
    """Scale `value` by one step towards 1 if it is further away than that share of a step, and count this."""
    step, literal = _STEP[context.fold.dtype], context.literal
    limit = 2.0 ** (step * share_of_step)

    def by_size(large: float, small: float, otherwise: float) -> Operand:
        choice = "size > {} ? {} : size < {} ? {} : {}"
        return c(choice, *map(literal, (limit, large, 1 / limit, small, otherwise)))

    return block(
        constants(context.type, size=c("{0} < {1} ? -{0} : {0}", value, literal(0))),
        assign(value, by_size(2.0**-step, 2.0**step, 1), "*="),
        assign(scalings, by_size(1, -1, 0), "+="),
    )


class ProductEmitter(MonoidEmitter[Product]):
    def identity(self, context: FoldContext) -> Code:
        dtype, channels = context.fold.dtype, context.fold.channels
        if not dtype.is_float:
            return context.declare("prod", dtype, channels, 1)
        # Within a tile the counts are floats, which share their lanes' width with the factors.
        starts = {"significand": 1, "zero_sign": 1, "scalings_tile": 0, "zeros_tile": 0}
        return (
            [context.declare(name, dtype, channels, start) for name, start in starts.items()],
            [context.declare(name, DType.INT64, channels, 0) for name in ("scalings", "zeros")],
        )

    def lift(self, context: FoldContext) -> None:
        (value,), one, zero = context.fold.values, context.literal(1), context.literal(0)
        for channel in context.over(value.width):
            factor = context.if_kept(context.element(value, channel), one)
            if not value.dtype.is_float:
                context.emit(channel, assign(context.at("prod", channel), factor, "*="))
                continue
            significand, sign, scalings, zeros = (
                context.at(name, channel) for name in ("significand", "zero_sign", "scalings_tile", "zeros_tile")
            )
            steps = block(
                variables(context.type, factor=factor),
                assign(zeros, c("factor == {} ? {} : {}", zero, one, zero), "+="),
                assign(sign, c("factor == {} ? factor : {}", zero, one), "*="),
                assign("factor", c("factor == {} ? {} : factor", zero, one)),
                _rescale(context, "factor", scalings, 1),
                assign(significand, "factor", "*="),
                _rescale(context, significand, scalings, 1 / 2),
            )
            context.emit(channel, steps)

    def close_tile(self, context: FoldContext) -> Code:
        code, dtype = context.code, context.fold.dtype

        def move(name: str, channel: Operand) -> Code:
            in_tile = context.at(f"{name}_tile", channel)
            whole = code.convert(in_tile, dtype, DType.INT64, True)
            return assign(context.at(name, channel), whole, "+="), assign(in_tile, context.literal(0))

        if not dtype.is_float:
            return None
        return code.repeat(context.fold.channels, lambda channel: (move("scalings", channel), move("zeros", channel)))

    def combine(self, context: MergeContext) -> Code:
        if not context.fold.dtype.is_float:
            multiply = context.over_parts(assign("product", context.part("prod"), "*="))
            return variables("i64", product=1), multiply, assign(context.result("prod"), "product")
        return (
            variables(context.type, significand=1, zero_sign=1),
            variables("i64", scalings=0, zeros=0),
            context.over_parts(
                [assign(name, context.part(name), "*=") for name in ("significand", "zero_sign")],
                [assign(name, context.part(name), "+=") for name in ("scalings", "zeros")],
                variables(context.type, more=0),
                _rescale(context, "significand", "more", 1 / 2),
                assign("scalings", "(i64)more", "+="),
            ),
            [assign(context.result(field.name), field.name) for field in context.fold.state],
        )

    def finish(self, context: MergeContext) -> Code:
        if not context.fold.dtype.is_float:
            return None
        step = _STEP[context.fold.dtype]
        factors = [context.literal(each) for each in (2.0**step, 2.0**-step, 1)]
        return (
            variables(context.type, nonzero="significand"),
            [
                assign("nonzero", c("scalings > {0} ? {1} : scalings < -{0} ? {2} : {3}", done, *factors), "*=")
                for done in range(_SCALINGS_TO_LEAVE_THE_RANGE)
            ],
            assign(context.result("nonzero"), "nonzero"),
            # The significand is infinite only if a factor is, and 0 times that is NaN.
            assign(context.result("prod"), "zeros ? significand * zero_sign : nonzero"),
            [assign(context.result(name), 0) for name in ("zero_sum", "zero_squares")],
        )
