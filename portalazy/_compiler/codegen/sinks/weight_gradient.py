"""The gradient of a matrix of weights: the sum over all pairs of an outer product.

As an ordinary sum, it would keep a matrix for each row. But over the rows of a tile it is a matrix product, with the
rows as the inner axis, and that needs one matrix for the tile.
"""

from collections.abc import Callable

from portalazy._compiler.analysis.matmul import is_outer_sum
from portalazy._compiler.codegen.builder import Array, Reader, added, scaled
from portalazy._compiler.codegen.matmul.microkernel import TiledProduct
from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.codegen.sinks.sum import carry
from portalazy._compiler.codegen.sinks.writer import FoldWriter, Output
from portalazy._compiler.ir.graph import Node
from portalazy.templates import render


def writer_for(context: FoldContext, output: Output) -> FoldWriter:
    plan = context.code.plan
    if is_outer_sum(context.fold) and (plan.group_size == 1 or plan.outer_tile):
        return (_InOneItem if plan.group_size == 1 else _AcrossGroup)(context, output)
    return FoldWriter(context, output)


class _OuterSum(FoldWriter):
    """`_sum` and `_pending` hold `_length` entries, as in any compensated sum."""

    _sum: Array
    _pending: Array
    _length: int
    _in_vectors: bool

    def _declare(self, length: int, in_vectors: bool) -> None:
        self._length, self._in_vectors = length, in_vectors
        self._sum, self._pending = (
            self.code.array(stem, self.fold.dtype, length, in_vectors, copied=False) for stem in ("outer", "outer_tile")
        )

    def _factor(self, node: Node) -> Reader:
        """Both factors of an absent pair are made 0, since either may be NaN."""
        whole = self.context.array(node)
        return lambda index: self.context.if_kept(whole(index), self.context.literal(0))

    def identity(self) -> str:
        zero = self.code.literal(0, self.fold.dtype, self._in_vectors)
        return self.code.repeat(self._length, lambda k: f"{self._sum(k)} = {self._pending(k)} = {zero};", False)

    def close_tile(self) -> str:
        return self.code.repeat(self._length, lambda k: carry(self.context, self._sum(k), self._pending(k)), False)


class _InOneItem(_OuterSum):
    """For CPUs. One factor is transposed, so that its entries lie in the lanes; the other's rows are broadcast."""

    def __init__(self, context: FoldContext, output: Output) -> None:
        super().__init__(context, output)
        left, right = self.fold.values[0].args
        self._flipped = self._cost(left, right) > self._cost(right, left)
        self._broadcast, self._turned = (right, left) if self._flipped else (left, right)
        self._blocks = self._vectors(self._turned)
        self._declare(self._broadcast.width * self._blocks, in_vectors=True)

    def _vectors(self, factor: Node) -> int:
        return -(-factor.width // self.code.plan.lanes)

    def _cost(self, broadcast: Node, turned: Node) -> int:
        return (broadcast.width + 8) * self._vectors(turned)

    def lift(self) -> None:
        code, context, dtype, blocks = self.code, self.context, self.fold.dtype, self._blocks
        lanes, unroll = code.plan.lanes, code.plan.unroll
        rows = lanes * unroll
        scalars = code.array("factor", dtype, self._broadcast.width * unroll, True, copied=False)
        for k in context.over(self._broadcast.width):
            factor = context.if_kept(context.element(self._broadcast, k), context.literal(0))
            context.emit(f"{scalars(added(scaled(k, unroll), '@'))} = {factor};", k)
        source, turned = self._factor(self._turned), code.array("turned", dtype, rows * blocks, True, copied=False)

        def turn(block: str) -> str:
            # Lanes past the factor's end repeat its last entry, and their sums are never stored.
            last, entries = self._turned.width - 1, [added(scaled(block, lanes), lane) for lane in range(lanes)]
            if self._turned.width % lanes:
                entries = [f"({entry} < {last} ? {entry} : {last})" for entry in entries]
            targets = [turned(f"(@ * {lanes} + {lane}) * {blocks} + {block}") for lane in range(lanes)]
            text = render(
                "sinks/weight_gradient",
                "transpose",
                kind=context.type,
                sources=list(map(source, entries)),
                targets=targets,
            )
            return code.unrolled(text.strip())

        context.emit(code.repeat(blocks, turn, False), 0)
        product = TiledProduct(
            code,
            dtype,
            varying=True,
            copied=False,
            inner=f"(rows - row_0 < {rows} ? (int)(rows - row_0) : {rows})",
            left=lambda entry, row: code.splat(scalars.scalar(added(scaled(entry, rows), row)), dtype),
            right=lambda row, block: turned(added(scaled(row, blocks), block)),
            store=lambda entry, block, total: f"{self._pending(added(scaled(entry, blocks), block))} += {total};",
        )
        width = min(blocks, 4 if code.plan.accumulators >= 16 else 2)
        context.emit(product.loops(self._broadcast.width, blocks, min(8, code.plan.accumulators // width), width), 0)

    def store(self) -> str:
        code, columns = self.code, self.fold.values[0].args[1].width

        def entry(p: str, q: str) -> str:
            channel = added(scaled(q, columns), p) if self._flipped else added(scaled(p, columns), q)
            kept = self._sum.scalar(added(scaled(p, self._blocks * code.plan.lanes), q))
            return f"{self.output.total(channel)} += {kept};"

        return code.repeat(
            self._broadcast.width, lambda p: code.repeat(self._turned.width, lambda q: entry(p, q), False), False
        )


class _AcrossGroup(_OuterSum):
    """For GPUs. The group puts blocks of both factors in local memory, and each work-item owns a few entries."""

    def __init__(self, context: FoldContext, output: Output) -> None:
        super().__init__(context, output)
        plan, (left, right) = self.code.plan, self.fold.values[0].args
        side = plan.outer_tile
        self._shape, self._owned = (left.width, right.width), -(-(side**2) // plan.group_size)
        self._across = -(-right.width // side)
        self._declare(-(-left.width // side) * self._across * self._owned, in_vectors=False)
        for factor in ("left", "right"):
            self.code.local_arrays[f"{factor}_{self.fold.dtype.label}"] = (
                self.context.type,
                plan.group_size * (side + 1),
            )

    def _piece(self, name: str, block: str, **names: object) -> str:
        """Indices use the counters of `KernelBuilder.loop` alone, so that the arrays can live in registers."""
        side = self.code.plan.outer_tile
        names |= {"p": f"{block} / {self._across} * {side}", "q": f"{block} % {self._across} * {side}"}
        return render("sinks/weight_gradient", name, ctx=self.context, shape=self._shape, **names).strip()

    def _each_owned(self, statement: Callable[[str], str]) -> str:
        kept = self.code.fresh("k")
        body = self._piece(
            "if_owned", f"{kept} / {self._owned}", k=f"{kept} % {self._owned}", statement=statement(kept)
        )
        return self.code.loop(kept, self._length, body)

    def opening(self) -> str:
        clear = self._each_owned(lambda kept: f"{self.output.total('channel')} = 0;")
        return self.code.block(f"if ({self.output.is_first})", clear)

    def lift(self) -> None:
        code, (left, right) = self.code, map(self._factor, self.fold.values[0].args)
        step, entry, own = (code.fresh("k") for _ in range(3))
        unroll = code.plan.unroll
        block, copy = (f"{step} / {unroll}", f"{step} % {unroll}") if unroll > 1 else (step, "0")
        lay_out = self._piece("lay_out", block, copy=copy, k=entry, left=left, right=right)
        pending = self._pending(f"{block} * {self._owned} + {own}")
        multiply = self._piece("multiply", block, copy=copy, k=own, pending=pending)
        loops = code.loop(entry, code.plan.outer_tile, lay_out), code.loop(own, self._owned, multiply)
        body = "\n".join(f"BARRIER();\n{loop}" for loop in loops)
        self.context.emit(code.loop(step, self._length // self._owned * unroll, body), 0)

    def store(self) -> str:
        return self._each_owned(lambda kept: f"{self.output.total('channel')} += {self._sum(kept)};")
