"""Sums over all pairs of an outer product, such as the gradient of a matrix of weights.

As an ordinary sum, one would keep a matrix for each row. But over the rows of a tile it is a matrix product, with the
rows as the inner axis, and that needs one matrix for the tile.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from portalazy._compiler.codegen import shuffles
from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.compensation import carry
from portalazy._compiler.codegen.matmul.microkernel import TiledProduct
from portalazy._compiler.codegen.tree.arrays import LocalArray, Reader
from portalazy._compiler.codegen.tree.expr import Operand, added, as_expr, c, in_copy, scaled
from portalazy._compiler.codegen.tree.statements import Barrier, Code, assign, constants, for_, if_, variables
from portalazy._compiler.codegen.values import Values, run
from portalazy._compiler.ir.graph import COLUMN, Node


class OuterSum(ABC):
    """Writes the sum of an outer product over all pairs. `Matmul.outer_sum` makes one.

    Each work-item keeps `length` entries of the matrix, as compensated sums.
    """

    def __init__(self, code: KernelBuilder, values: Values, product: Node, length: int, in_vectors: bool) -> None:
        self._code, self._values, self._dtype = code, values, product.dtype
        self._left, self._right = product.args
        self._zero = code.literal(0, product.dtype, in_vectors)
        self._sum, self._pending = (
            code.array(stem, product.dtype, length, in_vectors, copied=False) for stem in ("outer", "outer_tile")
        )

    def identity(self) -> Code:
        """The code that sets the sum to 0."""
        return self._for_each(lambda k: assign(self._sum(k), c("{} = {}", self._pending(k), self._zero)))

    @abstractmethod
    def add_column(self) -> None:
        """Emit the code that adds the products of all the rows with the current column."""

    def close_tile(self) -> Code:
        return self._for_each(lambda k: carry(self._code, self._dtype, self._sum(k), self._pending(k)))

    @abstractmethod
    def each_entry(self, statement: Callable[[Operand, Operand], Code]) -> Code:
        """`statement(channel, value)` for each entry of the matrix that this work-item keeps."""

    def _for_each(self, body: Callable[[Operand], Code]) -> Code:
        return self._code.repeat(self._sum.length, body, unroll=False)

    def _or_zero(self, value: Operand) -> Operand:
        """A factor, or 0 for an absent pair. Both factors need this, since either may be NaN there."""
        return self._code.if_kept(value, self._code.literal(0, self._dtype, True), self._dtype)

    def _factor(self, node: Node) -> Reader:
        whole = run(self._values.array(node, varying=True))
        return lambda index: self._or_zero(whole(index))


class InOneItem(OuterSum):
    """For CPUs. One factor is transposed, so that its entries lie in the lanes, and the other's are broadcast."""

    def __init__(self, code: KernelBuilder, values: Values, product: Node) -> None:
        def vectors(factor: Node) -> int:
            return -(-factor.width // code.plan.lanes)

        left, right = product.args
        self._is_flipped = (left.width + 8) * vectors(right) > (right.width + 8) * vectors(left)
        self._broadcast, self._transposed = (right, left) if self._is_flipped else (left, right)
        self._blocks = vectors(self._transposed)
        super().__init__(code, values, product, self._broadcast.width * self._blocks, in_vectors=True)

    def add_column(self) -> None:
        code, dtype, blocks, scope = self._code, self._dtype, self._blocks, self._code.scopes[COLUMN]
        lanes, unroll = code.plan.lanes, code.plan.unroll
        rows = lanes * unroll
        scalars = code.array("factor", dtype, self._broadcast.width * unroll, True, copied=False)
        for k in code.over(self._broadcast.width, COLUMN):
            factor = self._or_zero(run(self._values.operand(self._broadcast, k, varying=True)))
            code.emit(code.scope(k, COLUMN), assign(scalars(added(scaled(k, unroll), "@")), factor))
        source = self._factor(self._transposed)
        transposed = code.array("transposed", dtype, rows * blocks, True, copied=False)

        def transpose(block: Operand) -> Code:
            # Lanes past the factor's end repeat its last entry, and their sums are never stored.
            last, entries = self._transposed.width - 1, [added(scaled(block, lanes), lane) for lane in range(lanes)]
            if self._transposed.width % lanes:
                entries = [c("({0} < {1} ? {0} : {1})", entry, last) for entry in entries]
            targets = [transposed(c("(@ * {} + {}) * {} + {}", lanes, lane, blocks, block)) for lane in range(lanes)]
            return code.unrolled(shuffles.transpose(transposed.type, list(map(source, entries)), targets))

        code.emit(scope, code.repeat(blocks, transpose, False))
        product = TiledProduct(
            code,
            dtype,
            varying=True,
            copied=False,
            inner=f"(rows - row_0 < {rows} ? (int)(rows - row_0) : {rows})",
            left=lambda entry, row: code.splat(scalars.scalar(added(scaled(entry, rows), row)), dtype),
            right=lambda row, block: transposed(added(scaled(row, blocks), block)),
            store=lambda entry, block, total: assign(self._pending(added(scaled(entry, blocks), block)), total, "+="),
        )
        width = min(blocks, 4 if code.plan.accumulators >= 16 else 2)
        code.emit(scope, product.loops(self._broadcast.width, blocks, min(8, code.plan.accumulators // width), width))

    def each_entry(self, statement: Callable[[Operand, Operand], Code]) -> Code:
        code, columns = self._code, self._right.width

        def entry(p: Operand, q: Operand) -> Code:
            channel = added(scaled(q, columns), p) if self._is_flipped else added(scaled(p, columns), q)
            return statement(channel, self._sum.scalar(added(scaled(p, self._blocks * code.plan.lanes), q)))

        return code.repeat(
            self._broadcast.width, lambda p: code.repeat(self._transposed.width, lambda q: entry(p, q), False), False
        )


class AcrossGroup(OuterSum):
    """For GPUs. The matrix is cut into square blocks, and a work-item owns every `group_size`-th entry of each.

    The group puts both factors of a block in local memory. The sums are indexed only by the counters of
    `KernelBuilder.loop`, so that they can live in registers.
    """

    def __init__(self, code: KernelBuilder, values: Values, product: Node) -> None:
        (left, right), self._side, self._items = product.args, code.plan.outer_tile, code.plan.group_size
        self._owned = -(-(self._side**2) // self._items)  # Of each block.
        self._across = -(-right.width // self._side)
        length = -(-left.width // self._side) * self._across * self._owned
        super().__init__(code, values, product, length, in_vectors=False)
        self._type = code.type(product.dtype, True)
        self._staged = [f"{factor}_{product.dtype.label}" for factor in ("left", "right")]
        # A row's entries are one word further apart than they need be, which spreads the stores over the banks.
        self._pitch = self._side + 1
        factor = LocalArray(product.dtype, self._items * self._pitch, code.plan.lanes)
        code.local_arrays |= dict.fromkeys(self._staged, factor)
        code.shared_arrays.update(self._staged)

    def _corner(self, block: str) -> tuple[str, str]:
        """The first row and the first column of a block of the matrix."""
        return f"{block} / {self._across} * {self._side}", f"{block} % {self._across} * {self._side}"

    def each_entry(self, statement: Callable[[Operand, Operand], Code]) -> Code:
        k, side, rows, columns = self._code.counter(), self._side, self._left.width, self._right.width
        p, q = self._corner(f"{k} / {self._owned}")
        return self._code.loop(
            k,
            self._sum.length,
            constants("int", entry=f"{k} % {self._owned} * {self._items} + ITEM_ID"),
            constants("int", p=f"{p} + entry / {side}", q=f"{q} + entry % {side}"),
            if_(
                f"entry < {side * side} && p < {rows} && q < {columns}",
                constants("int", channel=f"p * {columns} + q"),
                statement("channel", self._sum(k)),
            ),
        )

    def add_column(self) -> None:
        code, left, right = self._code, self._factor(self._left), self._factor(self._right)
        step, entry, own = code.counter(), code.counter(), code.counter()
        unroll = code.plan.unroll
        block, copy = (f"{step} / {unroll}", f"{step} % {unroll}") if unroll > 1 else (step, "0")
        body = (
            Barrier(),
            code.loop(entry, self._side, self._stage(left, right, block, copy, entry)),
            Barrier(),
            code.loop(own, self._owned, self._multiply(block, copy, own)),
        )
        code.emit(code.scopes[COLUMN], code.loop(step, self._sum.length // self._owned * unroll, body))

    def _stage(self, left: Reader, right: Reader, block: str, copy: str, k: str) -> Code:
        """Put entry `k` of a block's two factors in local memory, for the work-item's row in one copy."""
        p, q = (f"{start} + {k}" for start in self._corner(block))
        loads = [
            if_(
                f"{copy} == {each}",
                if_(f"{p} < {self._left.width}", assign("a", as_expr(left(p)).substituted(in_copy(each)))),
                if_(f"{q} < {self._right.width}", assign("b", as_expr(right(q)).substituted(in_copy(each)))),
            )
            for each in range(self._code.plan.unroll)
        ]
        places = [f"{name}[ITEM_ID * {self._pitch} + {k}]" for name in self._staged]
        return variables(self._type, a=0, b=0), loads, assign(places[0], "a"), assign(places[1], "b")

    def _multiply(self, block: str, copy: str, k: str) -> Code:
        """Add up the work-item's `k`-th entry of a block over the staged rows, leaving out those past the end."""
        side, items, (left, right) = self._side, self._items, self._staged
        factors = f"{left}[item * {self._pitch} + entry / {side}]", f"{right}[item * {self._pitch} + entry % {side}]"
        fma = self._code.function("fma", self._dtype, True)
        return (
            constants("int", entry=f"({k} * {items} + ITEM_ID) % {side * side}"),
            constants("i64", rest=f"rows - (row_0 - ITEM_ID) - {copy} * {items}"),
            constants("int", items=f"rest < 0 ? 0 : rest < {items} ? (int)rest : {items}"),
            variables(self._type, sum=0),
            for_("item", 0, "items", assign("sum", fma(*factors, "sum")), unroll=8),
            assign(self._pending(f"{block} * {self._owned} + {k}"), "sum", "+="),
        )
