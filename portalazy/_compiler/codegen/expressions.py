"""Graph nodes as C statements, computed on demand and at the outermost loop level that they allow.

A short vector is a variable for each entry. A long one is computed inside its consumer's loop, or kept in an array
when that would repeat work.
"""

import copy
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache

from portalazy._compiler.codegen import retries, row_squares, soft_dtw
from portalazy._compiler.codegen.builder import Index, KernelBuilder, LoopIndex, Scope, level_of
from portalazy._compiler.codegen.column_loop import each_column
from portalazy._compiler.codegen.gather import Tables
from portalazy._compiler.codegen.inputs import Inputs
from portalazy._compiler.codegen.matmul.choice import matmul_for
from portalazy._compiler.codegen.matmul.layers import compute_layer, multiply
from portalazy._compiler.codegen.tree.arrays import Reader
from portalazy._compiler.codegen.tree.expr import Callee, Expr, Operand, added, c, is_variable, joined
from portalazy._compiler.codegen.tree.statements import Unroll, assign, formula_value, if_
from portalazy._compiler.codegen.values import Step, run, varies
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, Node, constant
from portalazy._compiler.ir.op_facts import Kind
from portalazy._compiler.ir.ops import ELEMENTWISE_OPS
from portalazy._compiler.ir.program import Program
from portalazy._compiler.signature import input_name

_VIEWS = ("extract", "expand", "iota")
_LIBRARY_CALL = re.compile(r"(\w+)_\{T\}")


@cache
def _pattern(code: str) -> tuple[str, tuple[str, ...], tuple[tuple[str, int], ...]]:
    """An operation's `code` from the table, as a pattern for `c`; then the math functions and literals in its holes."""
    literals = tuple((name, value) for value, name in enumerate(("zero", "one")) if f"{{{name}}}" in code)
    return _LIBRARY_CALL.sub(r"{\1}", code), tuple(_LIBRARY_CALL.findall(code)), literals


def _uses(program: Program) -> Counter[Node]:
    """How many times each node's value is needed."""
    uses = Counter(arg for node in program.nodes for arg in set(node.args))
    uses.update(program.roots)
    # `plus` multiplies again, so the factors of a product that is also used elsewhere are needed twice.
    for node in (*program.values, *(node.args[0] for node in program.nodes if node.op == "reduce")):
        if node.op in ("mul", "square") and uses[node] > 1:
            uses.update(set(node.args))
    return uses


class Expressions:
    """Writes the statements that compute nodes, each only once, and gives the expressions for their values."""

    def __init__(self, program: Program, code: KernelBuilder, inputs: Inputs) -> None:
        self._code = code
        self._inputs = inputs
        self._arrays: dict[Node, Reader] = {}
        self._uses = _uses(program)
        self._in_column_loop = True
        self.retried = retries.retried(program, code.plan)
        self.tables = Tables(code, self)
        self.matmul = matmul_for(code, inputs, self)
        if code.plan.fissioned:
            run(self._compute_fissioned())

    def for_bounds(self, bounds: Program) -> "Expressions":
        """One for the bounds on a node of a tree, which stands in the column's place. It shares what rows have."""
        other = copy.copy(self)
        other._arrays = {node: array for node, array in self._arrays.items() if not node.axes & COLUMN}
        other._uses, other._in_column_loop, other.retried = _uses(bounds), False, frozenset()
        return other

    def _compute_fissioned(self) -> Step[None]:
        """Compute the Plan's `fissioned` nodes in a loop of their own. The column loop then finds them as known."""
        entries = [(node, index) for node in self._code.plan.fissioned for index in range(node.width)]
        for entry, array in zip(entries, (yield self.computed_ahead(entries)), strict=True):
            self._code.scopes[COLUMN].known[entry] = array("t")

    def computed_ahead(self, entries: Sequence[tuple[Node, int]]) -> Step[list[Reader]]:
        """For each entry of a node, an array of its values at the tile's columns, filled before the column loop."""
        code, later, arrays = self._code, self._code.scopes[COLUMN], []
        earlier = code.scopes[COLUMN] = Scope(COLUMN)
        for node, index in entries:
            arrays.append(code.array("fissioned", node.dtype, code.plan.tile, True))
            code.emit(earlier, assign(arrays[-1]("t"), (yield self.operand(node, index, True))))
        code.scopes[COLUMN] = later
        code.before_columns.append(each_column(earlier.statements, unroll=Unroll.AUTO))
        return list(arrays)

    def operand(self, node: Node, index: Index, varying: bool) -> Step[Operand]:
        """An entry of `node`, as a vector of rows if `varying`."""
        value: Operand = yield self._element(node, index)
        return self._code.splat(value, node.dtype) if varying and not varies(node) else value

    def plus(self, total: Operand, node: Node, index: Index, varying: bool) -> Step[Operand]:
        """`total + node[index]`."""
        sign, parts = self.summands(node, varying)
        factors = []
        for part in parts:
            factors.append((yield self.operand(part, index, varying)))
        return self.add_to(total, sign, factors, node.dtype, varying)

    def summands(self, node: Node, varying: bool) -> tuple[str, tuple[Node, ...]]:
        """The node's sign in a sum, and its two factors if it is a product, which one instruction then adds.

        That must not depend on the product's other uses: see `rounded` in transforms/simplify.py.
        """
        sign = "+"
        if node.op == "mul" and node.args[1] is constant(-1, node.dtype):
            node, sign = node.args[0], "-"
        is_product = node.op in ("mul", "square") and varies(node) == varying
        return sign, (node.args[0], node.args[-1]) if is_product else (node,)

    def add_to(self, total: Operand, sign: str, factors: Sequence[Operand], dtype: DType, varying: bool) -> Operand:
        """`total` plus or minus the product of one or two `factors`."""
        if len(factors) == 1:
            return c("{} {} {}", total, sign, factors[0])
        return self.apply("fma", dtype, varying, factors[0] if sign == "+" else c("-{}", factors[0]), factors[1], total)

    def _element(self, node: Node, index: Index) -> Step[Operand]:
        code = self._code
        if node.width == 1:
            index = 0
        if node.op == "constant":
            return code.literal(float(node.attr) if node.dtype.is_float else int(node.attr), node.dtype)
        if node.op == "iota":
            return c("(i64)({})", index)
        if node.op == "step":
            return "j"
        if node.op in ("extract", "expand"):
            return (yield self._element(node.args[0], index + (node.attr or 0)))  # type: ignore[no-any-return]
        if node.op == "concat" and isinstance(index, int):
            for part in node.args:
                if index < part.width:
                    return (yield self.operand(part, index, varies(node)))  # type: ignore[no-any-return]
                index -= part.width

        scope = code.scope(index, level_of(node.axes))
        key = (node, index if isinstance(index, int) else index.offset)
        if key not in scope.known:
            if node in self._arrays or self._needs_array(node, index):
                value = (yield self.array(node))(index)
            else:
                value = yield self._compute(node, index)
            if not is_variable(value):
                name = code.fresh("v", varies(node))
                code.emit(scope, formula_value(code.type(node.dtype, varies(node)), name, value))
                value = name
            scope.known[key] = value
        return scope.known[key]

    def _needs_array(self, node: Node, index: Index) -> bool:
        """Whether to read this entry from an array of the whole vector."""
        longest = self._code.plan.unroll_width
        if node in self._code.plan.layers:
            return True
        if node.op == "contract":
            return isinstance(index, LoopIndex) or max(node.width, node.attr.inner) > longest
        if node.op == "recurrence" or (node.op == "gather" and self.tables.loads_whole_entries(node)):
            return True
        if isinstance(index, int):
            return False
        if node.op == "input":
            return self._inputs.is_copied(node)
        hoisted = level_of(node.axes) < index.scope.level
        # Computing again is as quick as loading when it takes one instruction on values that are at hand.
        is_cheap = node.op in ELEMENTWISE_OPS and ELEMENTWISE_OPS[node.op].cost <= 1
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
            if node.op == "gather" and self.tables.loads_whole_entries(node):
                yield self.tables.load_whole_entries(node, array)
            elif node.op == "input" and self._inputs.loads_in_squares(node):
                loads = row_squares.load(self._code, node.dtype, input_name(node), node.width, array)
                self._code.emit(self._code.scopes[ROW], loads)
            elif layer := self._code.plan.layers.get(node):
                yield compute_layer(self._code, self, layer, array)
            elif node.op == "contract":
                yield multiply(self._code, self, node, array)
            else:
                yield (self._recur if node.op == "recurrence" else self._fill)(node, array)
            self._arrays[node] = array
        return self._arrays[node]

    def _fill(self, node: Node, array: Reader) -> Step[None]:
        code, level, start = self._code, level_of(node.axes), 0
        for part in node.args if node.op == "concat" else (node,):
            for index in code.over(part.width, level):
                if part is node and node.op not in (*_VIEWS, "constant"):
                    value = yield self._compute(node, index)
                else:
                    value = yield self.operand(part, index, varies(node))
                code.emit(code.scope(index, level), assign(array(added(index, start)), value))
            start += part.width

    def _recur(self, node: Node, result: Reader) -> Step[None]:
        operands = []
        for arg in node.args:
            operands.append((yield self.array(arg, varies(node))))
        loops = soft_dtw.loops(self._code, node, varies(node), result, operands)
        self._code.emit(self._code.scopes[level_of(node.axes)], loops)

    def _compute(self, node: Node, index: Index) -> Step[Operand]:
        if node.op == "input":
            return self._inputs.reader(node)(index)
        if node.op in ("check", "gather"):
            step = self.tables.check(node) if node.op == "check" else self.tables.gather(node, index)
            return (yield step)  # type: ignore[no-any-return]
        if node.op == "permute":
            if isinstance(index, int):
                return (yield self._element(node.args[0], node.attr.source(index)))  # type: ignore[no-any-return]
            source = joined(" + ", (c("({}) / {} % {} * {}", index, *digit) for digit in node.attr.digits))
            return (yield self.array(node.args[0]))(source)  # type: ignore[no-any-return]
        if node.op == "listed":
            return c("({})({})", self._code.type(node.dtype, True), joined(", ", self.tables.listed(node)))
        if node.op == "rank":
            return (yield self.tables.rank(node))  # type: ignore[no-any-return]
        if node.op == "reduce":
            is_tiled = self._in_column_loop and self.matmul.takes_contraction(node)
            step = self.matmul.contraction(node) if is_tiled else self._reduce(node)
            return (yield step)  # type: ignore[no-any-return]
        if node.op == "contract":
            assert isinstance(index, int)
            return (yield self._short_product(node, index))  # type: ignore[no-any-return]
        operands = []
        for arg in node.args:
            operands.append((yield self.operand(arg, index, varies(node))))
        if node.op == "cast":
            return self._code.convert(operands[0], node.args[0].dtype, node.dtype, varies(node))
        value = self.apply(node.op, node.args[-1].dtype, varies(node), *operands)
        if node in self.retried and (unguarded := retries.fast_code(node, self._code.plan)):
            return c("is_guarded ? {} : ({})", value, self._filled(unguarded, node.dtype, True, operands))
        return value

    def apply(self, name: str, dtype: DType, varying: bool, *operands: Operand) -> Operand:
        """An elementwise operation on operands of type `dtype`."""
        code, op = self._code, ELEMENTWISE_OPS[name]
        template = op.code if dtype.is_float else op.integer_code or op.code
        assert isinstance(template, str), "simplification expands the operations that have no C"
        if op.kind is Kind.CHOICE:
            operands = (code.mask(operands[0], dtype, varying), *operands[1:])
        value = self._filled(template, dtype, varying, operands)
        return code.condition(value, dtype, varying) if op.kind is Kind.COMPARISON else value

    def _filled(self, template: str, dtype: DType, varying: bool, operands: Sequence[Operand]) -> Expr:
        pattern, functions, literals = _pattern(template)
        named: dict[str, Operand | Callee] = {name: self._code.function(name, dtype, varying) for name in functions}
        named |= {name: self._code.literal(value, dtype, varying) for name, value in literals}
        return c(pattern, *operands, **named)

    def _reduce(self, node: Node) -> Step[Operand]:
        code, (vector,), level, varying = self._code, node.args, level_of(node.axes), varies(node)
        result = total = code.fresh("v", varying)
        kind = code.type(node.dtype, varying)
        if vector.width > code.plan.unroll_width and node.attr == "add":
            start = code.literal(0, node.dtype, varying)
        else:
            start = yield self._element(vector, 0)
        code.emit(code.scopes[level], formula_value(kind, total, start, is_const=False))
        for index in code.over(vector.width, level):
            if index == 0:
                continue
            if node.attr == "add":
                step = yield self.plus(total, vector, index, varying)
            else:
                step = self.apply(node.attr, node.dtype, varying, total, (yield self._element(vector, index)))
            code.emit(code.scope(index, level), assign(total, step))
            if node.attr == "add" and (ends_block := code.ends_block(index, vector.width, node.dtype)):
                blocks = code.fresh("v", varying)
                code.emit(code.scopes[level], formula_value(kind, blocks, start, is_const=False))
                move = code.unrolled(assign(blocks, total, "+="), assign(total, start))
                code.emit(code.scope(index, level), if_(ends_block, move))
                result = f"{blocks} + {total}"
        return result

    def _short_product(self, node: Node, index: int) -> Step[Operand]:
        row, column = divmod(index, node.attr.columns)
        (row_stride, left_step), (column_stride, right_step) = node.attr.left_strides, node.attr.right_strides
        total: Operand = 0
        for k in range(node.attr.inner):
            left = yield self.operand(node.args[0], row * row_stride + k * left_step, varies(node))
            right = yield self.operand(node.args[1], column * column_stride + k * right_step, varies(node))
            total = self.apply("fma", node.dtype, varies(node), left, right, total) if k else c("{} * {}", left, right)
        return total
