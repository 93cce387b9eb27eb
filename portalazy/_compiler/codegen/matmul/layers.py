"""Products of a matrix and a vector for each pair, such as a network's layers, as loops over register tiles."""

from collections.abc import Callable

from portalazy._compiler.analysis.layers import Layer, linear_map
from portalazy._compiler.codegen.builder import KernelBuilder, level_of
from portalazy._compiler.codegen.matmul import tensor_layers
from portalazy._compiler.codegen.matmul.microkernel import TiledProduct
from portalazy._compiler.codegen.tree.arrays import Reader
from portalazy._compiler.codegen.tree.expr import Operand, added, c, is_variable, scaled
from portalazy._compiler.codegen.tree.statements import Code, assign, formula_value
from portalazy._compiler.codegen.values import Step, Values, varies
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, Node
from portalazy._compiler.planning.tensor_layers import TensorLayersPlan

_MOST_TILE_TERMS = 512  # Of a tile of over 8 entries. A GPU's kernel has them written out, and compiles in proportion.

_Store = Callable[[Operand, Operand], Code]  # From an entry's index and its value, the code that takes it.


def multiply(code: KernelBuilder, values: Values, node: Node, result: Reader) -> Step[None]:
    """Emit the code that fills `result` with a "contract" node."""
    yield _product(code, values, node, _stored_in(result))


def compute_layer(code: KernelBuilder, values: Values, layer: Layer, result: Reader) -> Step[None]:
    """Emit the code that fills `result` with a layer's `output` if it has one, and else with its `value`."""
    inside, leaves = {layer.product, *layer.steps}, dict[Node, Reader]()
    for leaf in (arg for step in layer.steps for arg in step.args if arg not in inside):
        leaves[leaf] = yield _entries(values, leaf)
    take = (yield _added_to_output(code, values, layer, result)) if layer.output else _stored_in(result)

    bias = None if _is_on_cores(code, layer.product) else layer.bias
    first, *steps = layer.steps if bias else (layer.product, *layer.steps)

    def finish(index: Operand, total: Operand) -> Code:
        known: dict[Node, Operand] = {first: total if is_variable(total) else c("({})", total)}
        statements = []
        for step in steps:
            operands = [known[arg] if arg in inside else leaves[arg](index) for arg in step.args]
            if step.op == "relu" and step.dtype == DType.FLOAT32:
                value: Operand = code.function("relu", step.dtype, True)(*operands)
            else:
                value = values.apply(step.op, step.args[-1].dtype, True, *operands)
            known[step] = name = code.fresh("v", True)
            statements.append(formula_value(code.type(step.dtype, True), name, value))
        return statements, take(index, known[layer.value])

    yield _product(code, values, layer.product, finish, leaves[bias] if bias else None)


def _entries(values: Values, node: Node) -> Step[Reader]:
    if node.width > 1:
        return (yield values.array(node, True))  # type: ignore[no-any-return]
    value = yield values.operand(node, 0, True)
    return lambda index: value


def _stored_in(result: Reader) -> _Store:
    return lambda index, value: assign(result(index), value, is_result=is_variable(value))


def _added_to_output(code: KernelBuilder, values: Values, layer: Layer, result: Reader) -> Step[_Store]:
    """Clear `result`, and return the store that adds an entry of the layer to each of its sums."""
    output = layer.output
    assert output
    is_left = output.args[0] is layer.value
    weights = yield values.array(output.args[is_left], True)
    stride, step = output.attr.right_strides if is_left else output.attr.left_strides
    fma, entries = code.function("fma", output.dtype, True), range(output.width)
    code.emit(code.scopes[COLUMN], [assign(result(entry), code.literal(0, output.dtype, True)) for entry in entries])
    return lambda index, value: [
        assign(result(entry), fma(weights(added(scaled(index, step), entry * stride)), value, result(entry)))
        for entry in entries
    ]


def _is_on_cores(code: KernelBuilder, product: Node) -> bool:
    return isinstance(code.plan, TensorLayersPlan) and product in code.plan.products


def _product(code: KernelBuilder, values: Values, node: Node, store: _Store, start: Reader | None = None) -> Step[None]:
    if _is_on_cores(code, node) and (layer := linear_map(node)):
        return (yield tensor_layers.multiply(code, values, layer, store))  # type: ignore[no-any-return]
    shape, varying = node.attr, varies(node)
    left, right = (yield values.array(node.args[0], varying)), (yield values.array(node.args[1], varying))
    (row_stride, left_step), (column_stride, right_step) = shape.left_strides, shape.right_strides
    product = TiledProduct(
        code,
        node.dtype,
        varying,
        copied=varying,
        inner=shape.inner,
        left=lambda row, k: left(added(scaled(row, row_stride), scaled(k, left_step))),
        right=lambda k, column: right(added(scaled(column, column_stride), scaled(k, right_step))),
        store=lambda row, column, total: store(added(scaled(row, shape.columns), column), total),
        start=(lambda row, column: start(added(scaled(row, shape.columns), column))) if start else None,
    )
    sums = code.plan.accumulators
    longest = max(8, min(sums // 2, _MOST_TILE_TERMS // shape.inner))
    size = max(1, min(longest, sums // (code.plan.unroll if varying else 1)))
    tiles = (size, 1) if shape.rows > shape.columns else (1, size)
    code.emit(code.scopes[level_of(node.axes)], product.loops(shape.rows, shape.columns, *tiles))
