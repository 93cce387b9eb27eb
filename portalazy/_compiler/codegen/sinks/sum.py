"""Sums whose error does not grow with the number of terms."""

from __future__ import annotations

from typing import TYPE_CHECKING

from portalazy._compiler.codegen.sinks.emitter import MonoidEmitter
from portalazy._compiler.ir.monoids import Sum

if TYPE_CHECKING:
    from portalazy._compiler.codegen.sinks.context import FoldContext, MergeContext


class SumEmitter(MonoidEmitter[Sum]):
    def identity(self, context: FoldContext) -> str:
        return start_sum(
            context, "sum", context.fold.channels, -0.0 if self.monoid.one_term and context.fold.dtype.is_float else 0
        )

    def lift(self, context: FoldContext) -> None:
        (value,) = context.fold.values
        if context.is_deferred(value):
            context.add_later("sum_tile", value, {})
            return
        for channel in context.over(value.width):
            total = context.at("sum_tile", channel)
            context.emit(f"{total} = {context.if_kept(context.plus(total, value, channel), total)};", channel)

    def close_tile(self, context: FoldContext) -> str:
        return close_sum(context, "sum")

    def combine(self, context: MergeContext) -> str:
        return sum_over_parts(context, context.result("sum"), context.part("sum"))


def start_sum(context: FoldContext, name: str, length: int, zero: float = 0) -> str:
    """Declare `name`, the sum of the finished tiles, and `name_tile`, which takes the current tile's terms."""
    return "\n".join(context.declare(part, context.fold.dtype, length, zero) for part in (name, f"{name}_tile"))


def close_sum(context: FoldContext, name: str) -> str:
    text = context.code.repeat(
        context.length(name), lambda k: carry(context, context.at(name, k), context.at(f"{name}_tile", k))
    )
    return context.closing(f"{name}_tile", text)


def sum_over_parts(context: MergeContext, target: str, term: str) -> str:
    kind = context.type
    step = f"pending += {term};\n{carry(context, 'running', 'pending')}"
    return context.code.block("", f"{kind} running = 0, pending = 0;\n{context.over_parts(step)}\n{target} = running;")


def carry(context: FoldContext | MergeContext, total: str, pending: str) -> str:
    """Move `pending` into `total`, and leave in it what rounding lost. An infinite total has nothing to lose."""
    kind, zero = context.type, context.literal(0)
    if not context.fold.dtype.is_float:
        return f"{total} += {pending};\n{pending} = {zero};"
    return context.code.block(
        "",
        f"const {kind} next = {total} + {pending};\n"
        f"const {kind} lost = {pending} - (next - {total});\n"
        f"{pending} = lost - lost == {zero} ? lost : {zero};\n"
        f"{total} = next;",
    )
