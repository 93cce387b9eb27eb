"""Sums over all pairs of an outer product, such as the gradient of a matrix of weights.

As an ordinary sum, one would keep a matrix for each row. But over the rows of a tile it is a matrix product, with the
rows as the inner axis, and that needs one matrix for the tile.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from portalazy._compiler.analysis.matmul import is_outer_product
from portalazy._compiler.codegen import shuffles
from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.compensation import carry
from portalazy._compiler.codegen.matmul.microkernel import TiledProduct
from portalazy._compiler.codegen.tree.arrays import LocalArray, Reader
from portalazy._compiler.codegen.tree.expr import Operand, added, c, scaled
from portalazy._compiler.codegen.tree.statements import (
    Barrier,
    Code,
    Unroll,
    assign,
    block,
    constants,
    for_,
    if_,
    variables,
)
from portalazy._compiler.codegen.values import Values, run
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, Node
from portalazy._compiler.planning.plan import PANEL, Plan

_ROWS_AT_ONCE = 8  # How far the loop over staged rows is unrolled.


class OuterSum(ABC):
    """Writes the sum of an outer product over all pairs. `Matmul.outer_sum` makes one.

    Each work-item keeps `length` entries of the matrix, as compensated sums.
    """

    def __init__(self, code: KernelBuilder, values: Values, dtype: DType, length: int, in_vectors: bool) -> None:
        self._code, self._values, self._dtype = code, values, dtype
        self._zero = code.literal(0, dtype, in_vectors)
        self._sum, self._pending = (
            code.array(stem, dtype, length, in_vectors, copied=False) for stem in ("outer", "outer_tile")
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
    def clear(self, total: Reader) -> Code:
        """The code that sets `total(channel)` to 0 for each entry, in the work-item that `add_to` uses for it."""

    @abstractmethod
    def add_to(self, total: Reader) -> Code:
        """The code that adds each entry of the matrix to `total(channel)`."""

    def _for_each(self, body: Callable[[Operand], Code]) -> Code:
        return self._code.repeat(self._sum.length, body, unroll=False)


class InOneItem(OuterSum):
    """For CPUs. One factor is transposed, so that its entries lie in the lanes, and the other's are broadcast."""

    def __init__(self, code: KernelBuilder, values: Values, product: Node) -> None:
        def vectors(factor: Node) -> int:
            return -(-factor.width // code.plan.lanes)

        self._left, self._right = left, right = product.args
        self._is_flipped = (left.width + 8) * vectors(right) > (right.width + 8) * vectors(left)
        self._broadcast, self._transposed = (right, left) if self._is_flipped else (left, right)
        self._blocks = vectors(self._transposed)
        super().__init__(code, values, product.dtype, self._broadcast.width * self._blocks, in_vectors=True)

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
            return code.unrolled(shuffles.transpose(code, transposed.dtype, list(map(source, entries)), targets))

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

    def clear(self, total: Reader) -> Code:
        entries = self._left.width * self._right.width
        return self._code.repeat(entries, lambda k: assign(total(k), 0), unroll=False)

    def add_to(self, total: Reader) -> Code:
        code, columns = self._code, self._right.width

        def entry(p: Operand, q: Operand) -> Code:
            channel = added(scaled(q, columns), p) if self._is_flipped else added(scaled(p, columns), q)
            return assign(total(channel), self._sum.scalar(added(scaled(p, self._blocks * code.plan.lanes), q)), "+=")

        return code.repeat(
            self._broadcast.width, lambda p: code.repeat(self._transposed.width, lambda q: entry(p, q), False), False
        )

    def _or_zero(self, value: Operand) -> Operand:
        """A factor, or 0 for an absent pair. Both factors need this, since either may be NaN there."""
        return self._code.if_kept(value, self._code.literal(0, self._dtype, True), self._dtype)

    def _factor(self, node: Node) -> Reader:
        whole = run(self._values.array(node, varying=True))
        return lambda index: self._or_zero(whole(index))


class Side(NamedTuple):
    """How one factor is cut: into panels, which are staged one at a time, and those into a work-item's blocks."""

    width: int
    panels: int
    blocks: int  # In a panel.
    block: int  # The entries in a block.

    @classmethod
    def of(cls, width: int, longest_block: int) -> "Side":
        panels = -(-width // PANEL)
        block = min(width, longest_block if width > 2 * longest_block else 4)
        return cls(width, panels, -(-width // (panels * block)), block)

    @property
    def panel(self) -> int:
        return self.blocks * self.block

    @property
    def pitch(self) -> int:
        """The words from one staged row to the next. An odd number of vectors of four spreads stores over all banks."""
        return (-(-self.panel // 4) | 1) * 4


class Layout(NamedTuple):
    """How the product of two panels is shared among work-items."""

    sides: tuple[Side, Side]
    blocks: int  # Each work-item takes whole ones.
    block_size: int  # The sums in a block.


class AcrossGroup(OuterSum):
    """For GPUs. The group stages a panel of both factors in local memory, for `Plan.outer_tile` rows at a time.

    A work-item keeps a block of the panel's product in registers, so that a load of four entries serves up to 32
    multiply-adds. Where several work-items have the same block, each takes a share of the rows.

    A vector that is no outer product is summed in the same way, as a matrix with one column. That takes each work-item
    a few registers in place of one for each entry.

    The sums are indexed only by the counters of `KernelBuilder.loop`, so that they can live in registers.
    """

    def __init__(self, code: KernelBuilder, values: Values, term: Node) -> None:
        self._factors = term.args if is_outer_product(term) else (term,)
        left_width, right_width = self._factors[0].width, term.width // self._factors[0].width
        self._sides, self._blocks, self._block_size = self._layout(code.plan, left_width, right_width, term.dtype)
        left, right = self._sides
        self._shares = max(1, min(code.plan.group_size // self._blocks, code.plan.outer_tile))
        self._owned = -(-self._blocks // code.plan.group_size)  # A work-item's blocks in each panel.
        length = left.panels * right.panels * self._owned * self._block_size
        super().__init__(code, values, term.dtype, length, in_vectors=False)
        self._type = code.type(term.dtype, True)
        self._staged = [f"{factor}_{term.dtype.label}" for factor in ("left", "right")][: len(self._factors)]
        for name, side in zip(self._staged, self._sides, strict=False):
            needed = LocalArray(term.dtype, code.plan.outer_tile * side.pitch)
            code.local_arrays[name] = max(needed, code.local_arrays.get(name, needed))
        code.shared_arrays.update(self._staged)

    @staticmethod
    def _layout(plan: Plan, left_width: int, right_width: int, dtype: DType) -> Layout:
        left, right = Side.of(left_width, 4), Side.of(right_width, max(4, plan.accumulators // dtype.size))
        return Layout((left, right), left.blocks * right.blocks, left.block * right.block)

    def _in_block(self, k: Operand) -> tuple[Operand, Operand]:
        """The row and the column of sum `k` in its block."""
        width = self._sides[1].block
        return c("{} % {} / {}", k, self._block_size, width), c("{} % {}", k, width)

    def _corner(self, panel: Operand) -> tuple[Operand, Operand]:
        """The first row and the first column of a panel of the matrix."""
        left, right = self._sides
        return c("{} / {} * {}", panel, right.panels, left.panel), c("{} % {} * {}", panel, right.panels, right.panel)

    def _find_block(self, own: Operand) -> Code:
        """Declare `p` and `q`, where the work-item's block starts in a panel, and `share`, its share of the rows."""
        left, right = self._sides
        return (
            constants("uint", place=added(scaled(own, self._code.plan.group_size), "ITEM_ID")),
            constants("int", share=f"place / {self._blocks}"),
            constants("int", p=f"place / {right.blocks} % {left.blocks} * {left.block}"),
            constants("int", q=f"place % {right.blocks} * {right.block}"),
        )

    def _each_channel(self, before: Callable[[Operand], Code], statement: Callable[[Operand], Code]) -> Code:
        """For each sum `k`: `before(k)`, and then `statement(k)` with its `channel` in the work-items of share 0."""
        (left, right), size = self._sides, self._block_size

        def each(k: Operand) -> Code:
            first_row, first_column = self._corner(c("{} / {}", k, size * self._owned))
            row, column = self._in_block(k)
            return (
                before(k),
                self._find_block(c("{} / {} % {}", k, size, self._owned)),
                constants("int", line=c("{} + p + {}", first_row, row)),
                constants("int", entry=c("{} + q + {}", first_column, column)),
                if_(
                    f"share == 0 && line < {left.width} && entry < {right.width}",
                    constants("int", channel=f"line * {right.width} + entry"),
                    statement(k),
                ),
            )

        counter = self._code.counter()
        return self._code.loop(counter, self._sum.length, each(counter))

    def clear(self, total: Reader) -> Code:
        return self._each_channel(lambda k: None, lambda k: assign(total("channel"), 0))

    def add_to(self, total: Reader) -> Code:
        """The shares are added up in order. A resumable kernel says that there are no rows if it has not finished."""
        shared = f"shared_{self._dtype.label}"

        def publish(k: Operand) -> Code:
            return Barrier(), assign(f"{shared}[ITEM_ID]", c("rows ? {} : 0", self._sum(k))), Barrier()

        add_up = (
            variables(self._type, sum=0),
            for_("other", 0, self._shares, assign("sum", f"{shared}[other * {self._blocks} + ITEM_ID]", "+=")),
            assign(total("channel"), "sum", "+="),
        )
        return self._each_channel(publish, lambda k: add_up), Barrier()

    def add_column(self) -> None:
        code, (left, right) = self._code, self._sides
        factors = [run(self._values.array(factor, varying=True)) for factor in self._factors]
        items, height = code.plan.group_size, code.plan.outer_tile

        def add_panel(panel: Operand) -> Code:
            stage = self._stage(factors, panel)
            multiply = code.repeat(self._owned, lambda own: self._multiply(panel, own), unroll=False)
            if height == items:
                return code.unrolled(Barrier(), stage, Barrier(), multiply)
            turn = Barrier(), if_(f"ITEM_ID / {height} == turn", stage), Barrier(), multiply
            return code.unrolled(for_("turn", 0, items // height, turn, unroll=1))

        code.emit(code.scopes[COLUMN], code.repeat(left.panels * right.panels, add_panel, unroll=False))

    def _stage(self, factors: Sequence[Reader], panel: Operand) -> Code:
        """Put a panel of the row's factors in local memory. An absent pair has zeros, since its own may be NaN."""
        code, copies, zeros = self._code, [], []
        for name, side, first, read in zip(self._staged, self._sides, self._corner(panel), factors, strict=False):
            line, k = f"(uint)ITEM_ID % {code.plan.outer_tile} * {side.pitch}", code.counter()
            entry = added(first, k) if side.panels > 1 else k
            is_ragged = side.panels * side.panel > side.width
            value = c("{} < {} ? {} : 0", entry, side.width, read(entry)) if is_ragged else read(entry)
            copies.append(code.loop(k, side.panel, assign(f"{name}[{line} + {k}]", value)))
            zeros.append(for_("k", 0, side.panel, assign(f"{name}[{line} + k]", 0), unroll=Unroll.FULL))
        return if_(f"row_@ < rows && {code.kept}" if code.kept else "row_@ < rows", copies, otherwise=zeros)

    def _multiply(self, panel: Operand, own: Operand) -> Code:
        """Add up one of the work-item's blocks over its share of the staged rows."""
        code, (left, right), height, shares = self._code, self._sides, self._code.plan.outer_tile, self._shares
        entries = list(itertools.product(range(left.block), range(right.block)))
        loads = [
            constants(self._type, (f"{stem}{n}", f"{name}[line * {side.pitch} + {start} + {n}]"))
            for name, side, stem, start in zip(self._staged, self._sides, ("left", "right"), "pq", strict=False)
            for n in range(side.block)
        ]
        fma, is_product = code.function("fma", self._dtype, True), len(self._factors) == 2
        steps = [
            assign(
                f"sum{m}_{n}", fma(f"left{m}", f"right{n}", f"sum{m}_{n}") if is_product else f"sum{m}_{n} + left{m}"
            )
            for m, n in entries
        ]
        is_even = height % shares == 0 and (shares * self._blocks) % code.plan.group_size == 0
        add_row = (loads, steps) if is_even else if_(f"share < {shares} && line < {height}", loads, steps)
        at_once = math.gcd(-(-height // shares), _ROWS_AT_ONCE)
        line = constants("int", line=f"first + step * {shares} + share")
        add_rows = for_("step", 0, at_once, line, add_row, unroll=Unroll.FULL)
        first = scaled(added(scaled(panel, self._owned), own), self._block_size)
        return block(
            self._find_block(own),
            [variables(self._type, *((f"sum{m}_{n}", 0) for n in range(right.block))) for m in range(left.block)],
            for_("first", 0, height, add_rows, step=shares * at_once, unroll=1),
            [assign(self._pending(added(first, k)), f"sum{m}_{n}", "+=") for k, (m, n) in enumerate(entries)],
        )
