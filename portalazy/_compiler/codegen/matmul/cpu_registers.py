"""Register tiles of rows by columns, ahead of the column loop, and of rows by entries, after it.

Each sum takes its terms in the order that a plain loop would, so a value has the same bits with or without them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from portalazy._compiler.analysis import matmul
from portalazy._compiler.codegen.builder import KernelBuilder, Reader, added, scaled
from portalazy._compiler.codegen.inputs import Inputs
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, Node
from portalazy._compiler.ir.vector_ops import sum_block
from portalazy._compiler.signature import input_name

if TYPE_CHECKING:
    from portalazy._compiler.codegen.expressions import Expressions, Step

_LEAST_REQUESTED = 32
_LONGEST_PART = 512
_COLUMN = "const int t = {};\nconst i64 j = tile_start + t;\n"


class RegisterTiles:
    def __init__(self, code: KernelBuilder, inputs: Inputs, expressions: Expressions) -> None:
        self._code, self._inputs, self._expressions = code, inputs, expressions
        self._rules = matmul.cpu_rules(code.plan.unroll_width)
        self._kept: Reader | None = None
        self.before: list[str] = []  # For each tile of columns.
        self.after: list[str] = []
        self.identities: list[str] = []  # For each tile of rows.
        self.ending: list[str] = []
        self.definitions = ""

    def takes(self, contraction: Node) -> bool:
        return bool(self._code.plan.register_tile) and matmul.is_contraction(contraction, self._rules)

    def defers(self, term: Node) -> bool:
        return bool(self._code.plan.register_tile) and matmul.is_wide_sum(term, self._rules)

    def for_each_column(self, dtype: DType) -> Reader:
        return self._code.array("held", dtype, self._code.plan.tile, True)

    def rescaled(self, pending: Reader, text: str) -> str:
        return "\n".join((text, self._code.loop("earlier", "t", f"{pending('earlier')} *= scale;")))

    def closing(self, totals: Reader, text: str) -> str:
        return text

    def _reader(self, node: Node, given: Mapping[Node, Reader]) -> Step[Reader]:
        """The node's entries for column `t`, as one expression each."""
        code, expressions = self._code, self._expressions
        if node in given:
            return lambda k: given[node]("t")
        if node.op == "input" and node.axes == COLUMN:
            return lambda k: code.splat(self._inputs.reader(node)(k), node.dtype)
        if node.width == 1:
            text = yield expressions.operand(node, 0, True)
            return lambda k: text
        if self._rules.is_leaf(node):
            return (yield expressions.array(node, True))  # type: ignore[no-any-return]
        args: list[Reader] = []
        for arg in node.args:
            args.append((yield self._reader(arg, given)))
        if node.op in ("expand", "extract"):
            return lambda k: args[0](added(k, node.attr or 0))
        if node.op == "cast":
            return lambda k: code.convert(args[0](k), node.args[0].dtype, node.dtype, True)
        return lambda k: f"({expressions.spell(node.op, node.args[-1].dtype, True, *(arg(k) for arg in args))})"

    def _adder(self, term: Node, given: Mapping[Node, Reader]) -> Step[Callable[[str, str], str]]:
        """From a running total and an index, the total with that entry of the term."""
        sign, parts = self._expressions.summands(term, True)
        readers: list[Reader] = []
        for part in parts:
            readers.append((yield self._reader(part, given)))
        return lambda total, k: self._expressions.add_to(total, sign, [read(k) for read in readers], term.dtype, True)

    def contraction(self, node: Node) -> Step[str]:
        code, (term,), size = self._code, node.args, self._code.plan.register_tile
        # Each of the rows' vectors takes a register for every copy, and the sums must leave room for them.
        size = size if len(matmul.row_vectors(term, self._rules)) < 2 else max(1, size * 3 // 4)
        add = yield self._adder(term, {})
        kind, zero = code.type(node.dtype, True), code.literal(0, node.dtype, True)
        sums = code.array("panel", node.dtype, code.plan.tile, True)
        length = sum_block(term.width) if node.dtype.is_float else 0

        def block(count: int) -> str:
            k, totals = code.fresh("k"), [code.fresh("s", True) for _ in range(count)]
            entry = added("start", k) if length else k
            starts = [f"{kind} {total} = {zero};" for total in totals]
            steps = [
                code.block(
                    "", _COLUMN.format(added("first", column)) + code.unrolled(f"{total} = {add(total, entry)};")
                )
                for column, total in enumerate(totals)
            ]
            if count > 1 and length:
                steps += self._requests(term, f"first + {size} + {k} % {size}", entry)
            elif count > 1:
                steps += self._requests(term, added("first", size), scaled(k, size))
            stores = [
                f"{sums(added('first', column))} {'+' * bool(length)}= {total};" for column, total in enumerate(totals)
            ]
            lines = (*starts, code.loop(k, "length" if length else term.width, "\n".join(steps)), *stores)
            body = "\n".join(map(code.unrolled, lines))
            if length:
                rest = f"const int length = end - start < {length} ? end - start : {length};"
                body = code.block(f"for (int start = part; start < end; start += {length})", f"{rest}\n{body}")
            return code.block(f"for (; first + {count} <= tile_length; first += {count})", body)

        columns = "\n".join(("int first = 0;", *map(block, dict.fromkeys((size, 1)))))
        if not length:
            self.before.append(code.block("", columns))
            return sums("t")
        # Each part of a very long sum serves the whole tile, while the rows' share of it is in cache.
        step = max(length, _LONGEST_PART)
        end = f"const int end = part + {step} < {term.width} ? part + {step} : {term.width};"
        self.before.append(code.loop("t", "tile_length", code.unrolled(f"{sums('t')} = {zero};")))
        self.before.append(code.block(f"for (int part = 0; part < {term.width}; part += {step})", f"{end}\n{columns}"))
        return sums("t")

    def _requests(self, term: Node, column: str, offset: str) -> list[str]:
        """Later columns lie end to end, but are read side by side, which a processor does not foresee."""
        leaves = matmul.column_inputs(term, self._rules) if self._code.plan.lanes > 1 else []
        return [
            f"PREFETCH({input_name(leaf)} + (tile_start + {column}) * {leaf.width} + {offset});"
            for leaf in leaves
            if self._inputs.memory(leaf) == "global" and leaf.width >= _LEAST_REQUESTED
        ]

    def _hold(self, text: str, dtype: DType) -> Reader:
        """A value of the current pair, for use after the column loop."""
        array = self.for_each_column(dtype)
        self._code.emit(f"{array('t')} = {text};", self._code.scopes[COLUMN])
        return array

    def accumulate(self, totals: Reader, term: Node, given: Mapping[Node, Reader]) -> Step[None]:
        """Add the term of every kept column of the tile to `totals`. `given` has what is held already."""
        code, size, held = self._code, self._code.plan.register_tile, dict(given)
        size = max(
            1, size // (1 + len(matmul.row_vectors(term, self._rules)))
        )  # A row's entry stays in a register beside its sum.
        for scalar in matmul.column_scalars(term, self._rules):
            if scalar not in held:
                held[scalar] = self._hold((yield self._expressions.operand(scalar, 0, True)), scalar.dtype)
        if code.kept and not self._kept:
            self._kept = self._hold(code.kept, DType.BOOL)
        add = yield self._adder(term, held)
        kind, kept = code.type(term.dtype, True), self._kept and code.mask(self._kept("t"), term.dtype, True)

        def block(first: str, count: int) -> str:
            entries = {code.fresh("s", True): added(first, offset) for offset in range(count)}
            starts = [f"{kind} {total} = {totals(k)};" for total, k in entries.items()]
            steps = [
                code.unrolled(f"{total} = {f'{kept} ? {add(total, k)} : {total}' if kept else add(total, k)};")
                for total, k in entries.items()
            ]
            steps += self._requests(term, str(code.plan.tile), added(scaled(first, code.plan.tile), scaled("t", size)))
            loop = code.loop("t", "tile_length", "\n".join(("const i64 j = tile_start + t;", *steps)))
            stores = [f"{totals(k)} = {total};" for total, k in entries.items()]
            return "\n".join(map(code.unrolled, (*starts, loop, *stores)))

        whole, rest = divmod(term.width, size)
        self.after += [code.repeat(whole, lambda number: block(scaled(number, size), size), False)] if whole else []
        self.after += [block(str(whole * size), rest)] if rest else []
