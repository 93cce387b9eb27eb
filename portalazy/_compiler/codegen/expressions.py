"""Graph nodes as C statements, computed on demand and at the outermost stage that they allow.

A short vector is a variable for each entry. A long one is computed inside its consumer's loop, or kept in an array
when that would repeat work.
"""

import re
from collections import Counter
from collections.abc import Generator, Sequence
from typing import Any, TypeVar

from portalazy._compiler.codegen import retries, soft_dtw
from portalazy._compiler.codegen.builder import Index, KernelBuilder, LoopIndex, Reader, Scope, added, scaled, stage_of
from portalazy._compiler.codegen.gather import Tables
from portalazy._compiler.codegen.inputs import Inputs
from portalazy._compiler.codegen.matmul import interface
from portalazy._compiler.codegen.matmul.microkernel import TiledProduct
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, Node, constant
from portalazy._compiler.ir.op_facts import Kind
from portalazy._compiler.ir.ops import OPS
from portalazy._compiler.ir.program import Program

_T = TypeVar("_T")
# A step yields the steps whose results it needs, and `run` keeps the stack: formulas can be deeper than Python's.
Step = Generator[Any, Any, _T]

_CALL = re.compile(r"(\w+)_\{T\}")
_VIEWS = ("extract", "expand", "iota")


def run(step: Step[_T]) -> _T:
    stack: list[Step[Any]] = [step]
    answer: Any = None
    while True:
        try:
            stack.append(stack[-1].send(answer))
            answer = None
        except StopIteration as finished:
            stack.pop()
            answer = finished.value
            if not stack:
                return answer  # type: ignore[no-any-return]


def varies(node: Node) -> bool:
    return bool(node.axes & ROW)


class Expressions:
    def __init__(self, program: Program, code: KernelBuilder, inputs: Inputs) -> None:
        self._code = code
        self._inputs = inputs
        self._arrays: dict[Node, Reader] = {}
        self._uses = Counter(arg for node in program.nodes for arg in set(node.args))
        self._uses.update(program.roots)
        # `plus` multiplies again, so the factors of a product that is also used elsewhere are needed twice.
        for node in (*program.values, *(node.args[0] for node in program.nodes if node.op == "reduce")):
            if node.op in ("mul", "square") and self._uses[node] > 1:
                self._uses.update(set(node.args))
        self.retried = retries.retried(program, code.plan)
        self.tables = Tables(code, self)
        self.panels = interface.for_long_sums(code, inputs, self)
        run(self._compute_ahead())

    def _compute_ahead(self) -> Step[None]:
        """Write the loop for the Plan's `ahead`. The column loop then finds those values as if it had computed them."""
        code, later = self._code, self._code.scopes[COLUMN]
        earlier = code.scopes[COLUMN] = Scope(COLUMN, ["const i64 j = tile_start + t;"])
        for node in code.plan.fissioned:
            for index in range(node.width):
                held = later.known[node, index] = code.array("early", node.dtype, code.plan.tile, True)("t")
                code.emit(f"{held} = {(yield self._element(node, index))};", earlier)
        code.scopes[COLUMN] = later
        self.panels.before += [code.loop("t", "tile_length", "\n".join(earlier.lines))] if code.plan.fissioned else []

    def operand(self, node: Node, index: Index, varying: bool) -> Step[str]:
        """An entry of `node`, as a vector of rows if `varying`."""
        text: str = yield self._element(node, index)
        return self._code.splat(text, node.dtype) if varying and not varies(node) else text

    def plus(self, total: str, node: Node, index: Index, varying: bool) -> Step[str]:
        """`total + node[index]`."""
        sign, parts = self.summands(node, varying)
        texts = []
        for part in parts:
            texts.append((yield self.operand(part, index, varying)))
        return self.add_to(total, sign, texts, node.dtype, varying)

    def summands(self, node: Node, varying: bool) -> tuple[str, tuple[Node, ...]]:
        """The node's sign in a sum, and its two factors if it is a product, which one instruction then adds.

        That must not depend on the product's other uses: see `rounded` in the rewrites.
        """
        sign = "+"
        if node.op == "mul" and node.args[1] is constant(-1, node.dtype):
            node, sign = node.args[0], "-"
        is_product = node.op in ("mul", "square") and varies(node) == varying
        return sign, (node.args[0], node.args[-1]) if is_product else (node,)

    def add_to(self, total: str, sign: str, factors: list[str], dtype: DType, varying: bool) -> str:
        if len(factors) == 1:
            return f"{total} {sign} {factors[0]}"
        return self.spell("fma", dtype, varying, factors[0] if sign == "+" else f"-{factors[0]}", factors[1], total)

    def _element(self, node: Node, index: Index) -> Step[str]:
        code = self._code
        if node.width == 1:
            index = 0
        if node.op == "constant":
            return code.literal(float(node.attr) if node.dtype.is_float else int(node.attr), node.dtype)
        if node.op == "iota":
            return f"(i64)({index})"
        if node.op == "step":
            return "j"
        if node.op in ("extract", "expand"):
            return (yield self._element(node.args[0], _shifted(index, node.attr or 0)))  # type: ignore[no-any-return]
        if node.op == "concat" and isinstance(index, int):
            for part in node.args:
                if index < part.width:
                    return (yield self.operand(part, index, varies(node)))  # type: ignore[no-any-return]
                index -= part.width

        scope = code.scope(index, stage_of(node.axes))
        key = (node, index if isinstance(index, int) else index.offset)
        if key not in scope.known:
            if node in self._arrays or self._is_kept(node, index):
                text = (yield self.array(node))(str(index))
            else:
                text = yield self._compute(node, index)
            if not text.replace("@", "").isidentifier():
                name = code.fresh("v", varies(node))
                code.emit(f"const {code.type(node.dtype, varies(node))} {name} = {text};", scope)
                text = name
            scope.known[key] = text
        return scope.known[key]

    def _is_kept(self, node: Node, index: Index) -> bool:
        """Whether to read this entry from an array of the whole vector."""
        longest = self._code.plan.unroll_width
        if node.op == "contract":
            return isinstance(index, LoopIndex) or max(node.width, node.attr.inner) > longest
        if node.op == "recurrence" or (node.op == "gather" and self.tables.comes_in_fours(node)):
            return True
        if isinstance(index, int):
            return False
        if node.op == "input":
            return self._inputs.is_copied(node)
        hoisted = stage_of(node.axes) < index.scope.stage
        # Computing again is as quick as loading when it takes one instruction on values that are at hand.
        is_cheap = node.op in OPS and OPS[node.op].cost <= 1
        is_cheap = is_cheap and all(arg.op == "input" or arg.width == 1 or arg in self._arrays for arg in node.args)
        return hoisted or node.op == "concat" or (self._uses[node] > 1 and not is_cheap)

    def array(self, node: Node, varying: bool = False) -> Step[Reader]:
        """The whole of `node`, as vectors of rows if `varying`."""
        if varying and not varies(node):
            scalars = yield self.array(node)
            return lambda index: self._code.splat(scalars(index), node.dtype)
        if node.op == "input" and not self._inputs.is_copied(node):
            return self._inputs.reader(node)
        if node.op == "extract":
            whole = yield self.array(node.args[0])
            return lambda index: whole(added(index, node.attr))
        if node not in self._arrays:
            is_local = node.op == "input" and self._inputs.memory(node) == "local"
            array = self._code.array("a", node.dtype, node.width, varies(node), local=is_local)
            if node.op == "gather" and self.tables.comes_in_fours(node):
                yield self.tables.fill_in_fours(node, array)
            else:
                yield {"contract": self._multiply, "recurrence": self._recur}.get(node.op, self._fill)(node, array)
            self._arrays[node] = array
        return self._arrays[node]

    def _fill(self, node: Node, array: Reader) -> Step[None]:
        code, stage, start = self._code, stage_of(node.axes), 0
        for part in node.args if node.op == "concat" else (node,):
            for index in code.over(part.width, stage):
                if part is node and node.op not in (*_VIEWS, "constant"):
                    text = yield self._compute(node, index)
                else:
                    text = yield self.operand(part, index, varies(node))
                code.emit(f"{array(added(index, start))} = {text};", code.scope(index, stage))
            start += part.width

    def _multiply(self, node: Node, result: Reader) -> Step[None]:
        code, shape, varying = self._code, node.attr, varies(node)
        left, right = (yield self.array(node.args[0], varying)), (yield self.array(node.args[1], varying))
        (row_stride, left_step), (column_stride, right_step) = shape.left_strides, shape.right_strides
        product = TiledProduct(
            code,
            node.dtype,
            varying,
            copied=varying,
            inner=shape.inner,
            left=lambda row, k: left(added(scaled(row, row_stride), scaled(k, left_step))),
            right=lambda k, column: right(added(scaled(column, column_stride), scaled(k, right_step))),
            store=lambda row, column, total: f"{result(added(scaled(row, shape.columns), column))} = {total};",
        )
        size = max(1, min(8, code.plan.accumulators // (code.plan.unroll if varying else 1)))
        tiles = (size, 1) if shape.rows > shape.columns else (1, size)
        code.emit(product.loops(shape.rows, shape.columns, *tiles), code.scopes[stage_of(node.axes)])

    def _recur(self, node: Node, result: Reader) -> Step[None]:
        operands = []
        for arg in node.args:
            operands.append((yield self.array(arg, varies(node))))
        text = soft_dtw.loops(self._code, node, varies(node), result, operands)
        self._code.emit(text, self._code.scopes[stage_of(node.axes)])

    def _compute(self, node: Node, index: Index) -> Step[str]:
        if node.op == "input":
            return self._inputs.reader(node)(str(index))
        if node.op in ("check", "gather"):
            step = self.tables.check(node) if node.op == "check" else self.tables.gather(node, index)
            return (yield step)  # type: ignore[no-any-return]
        if node.op == "permute":
            if isinstance(index, int):
                return (yield self._element(node.args[0], node.attr.source(index)))  # type: ignore[no-any-return]
            return (yield self.array(node.args[0]))(node.attr.source_text(str(index)))  # type: ignore[no-any-return]
        if node.op == "listed":
            return f"({self._code.type(node.dtype, True)})({', '.join(self.tables.listed(node))})"
        if node.op == "rank":
            return (yield self.tables.rank(node))  # type: ignore[no-any-return]
        if node.op == "reduce":
            is_panel = self.panels.takes(node)
            return (yield self.panels.contraction(node) if is_panel else self._reduce(node))  # type: ignore[no-any-return]
        if node.op == "contract":
            assert isinstance(index, int)
            return (yield self._short_product(node, index))  # type: ignore[no-any-return]
        operands = []
        for arg in node.args:
            operands.append((yield self.operand(arg, index, varies(node))))
        if node.op == "cast":
            return self._code.convert(operands[0], node.args[0].dtype, node.dtype, varies(node))
        text = self.spell(node.op, node.args[-1].dtype, varies(node), *operands)
        if node in self.retried and (unguarded := OPS[node.op].unguarded_code):
            return f"is_guarded ? {text} : ({self._filled(unguarded, node.dtype, True, operands)})"
        return text

    def spell(self, name: str, dtype: DType, varying: bool, *operands: str) -> str:
        """An elementwise operation's C, for operands of type `dtype`."""
        code, op = self._code, OPS[name]
        template = op.code if dtype.is_float else op.integer_code or op.code
        assert isinstance(template, str), "rewriting spells out the operations that have no C"
        if op.kind is Kind.CHOICE:
            operands = (code.mask(operands[0], dtype, varying), *operands[1:])
        text = self._filled(template, dtype, varying, operands)
        return code.condition(text, dtype, varying) if op.kind is Kind.COMPARISON else text

    def _filled(self, template: str, dtype: DType, varying: bool, operands: Sequence[str]) -> str:
        for function in _CALL.findall(template):
            self._code.function(function, dtype, varying)
        zero, one = (self._code.literal(value, dtype, varying) for value in (0, 1))
        return template.format(*operands, T=self._code.type(dtype, varying), zero=zero, one=one)

    def _reduce(self, node: Node) -> Step[str]:
        code, (vector,), stage, varying = self._code, node.args, stage_of(node.axes), varies(node)
        total, kind = code.fresh("v", varying), code.type(node.dtype, varying)
        result = total
        is_loop = vector.width > code.plan.unroll_width
        if is_loop and node.attr == "add":
            start = code.literal(0, node.dtype, varying)
        else:
            start = yield self._element(vector, 0)
        code.emit(f"{kind} {total} = {start};", code.scopes[stage])
        for index in code.over(vector.width, stage):
            if index == 0:
                continue
            if node.attr == "add":
                step = yield self.plus(total, vector, index, varying)
            else:
                step = self.spell(node.attr, node.dtype, varying, total, (yield self._element(vector, index)))
            code.emit(f"{total} = {step};", code.scope(index, stage))
            if node.attr == "add" and (ends_block := code.in_blocks(index, vector.width, node.dtype)):
                blocks = code.fresh("v", varying)
                code.emit(f"{kind} {blocks} = {start};", code.scopes[stage])
                move = code.unrolled(f"{blocks} += {total};\n{total} = {start};")
                code.emit(code.block(f"if ({ends_block})", move), code.scope(index, stage))
                result = f"{blocks} + {total}"
        return result

    def _short_product(self, node: Node, index: int) -> Step[str]:
        row, column = divmod(index, node.attr.columns)
        (row_stride, left_step), (column_stride, right_step) = node.attr.left_strides, node.attr.right_strides
        total = ""
        for k in range(node.attr.inner):
            left = yield self.operand(node.args[0], row * row_stride + k * left_step, varies(node))
            right = yield self.operand(node.args[1], column * column_stride + k * right_step, varies(node))
            total = self.spell("fma", node.dtype, varies(node), left, right, total) if k else f"{left} * {right}"
        return total


def _shifted(index: Index, offset: int) -> Index:
    return index + offset if isinstance(index, int) else index._replace(offset=index.offset + offset)
