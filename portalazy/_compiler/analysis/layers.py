"""Finds the layers of a network, so that a GPU can finish each entry of one while it is still in a register.

A layer is a long product of a matrix and a pair's vector, with the elementwise operations that follow it, such as a
bias and an activation. The product alone then needs no array. A last hidden layer needs none at all, since each of its
entries can be added to the network's few outputs at once. Neither changes the order of any sum. Starting
the sums from the bias does, so that is left out where the last bits matter.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from portalazy._compiler.analysis.bilinear import error_sensitive
from portalazy._compiler.ir.graph import PAIR, ROW, UNIFORM, Node
from portalazy._compiler.ir.ops import ELEMENTWISE_OPS
from portalazy._compiler.ir.program import Program
from portalazy._compiler.ir.vector_ops import sum_block

_MOST_COST = 8  # Of the operations on one entry. Their code is repeated for each entry of a register tile.
_MOST_OUTPUTS = 4

_Users = Mapping[Node, list[Node | None]]  # None stands for a sink or a condition.


class Layer(NamedTuple):
    product: Node
    steps: tuple[Node, ...]  # The elementwise operations, arguments first. Only the last one is used elsewhere.
    output: Node | None  # The product with few entries that alone reads the layer, if there is one.
    bias: Node | None  # What the first step adds, if the product's sums may start from it.

    @property
    def value(self) -> Node:
        return self.steps[-1]


class LinearMap(NamedTuple):
    """A product of a pair's `vector` with a `matrix` that all rows share, on whichever side."""

    matrix: Node
    vector: Node
    outputs: int
    is_transposed: bool  # Whether the matrix is stored with a line for each input, and not for each output.


def linear_map(node: Node) -> LinearMap | None:
    if node.op != "contract" or node.axes != PAIR:
        return None
    (left, right), shape = node.args, node.attr
    if shape.columns == 1 and _is_in_memory(left) and right.axes & ROW:
        return LinearMap(left, right, shape.rows, shape.left_flipped)
    if shape.rows == 1 and _is_in_memory(right) and left.axes & ROW:
        return LinearMap(right, left, shape.columns, not shape.right_flipped)
    return None


def needing_plain_bits(program: Program) -> set[Node]:
    """The nodes that must be rounded as a plain loop rounds them, in every kernel that computes them.

    Those are the ones that a selection, a mask, an index or a comparison depends on, and the argument of a sum of
    exponentials, which its gradient computes again. An activation's own test for its two sides is no such comparison.
    """
    if any(fold.monoid.names_columns for fold in program.folds):
        return set(program.nodes)
    recomputed = [node for node in program.nodes if node.op == "rounded"]
    others = [node for node in program.nodes if not _is_test_of_activation(node)]
    return error_sensitive((*program.conditions, *recomputed), others)


def _is_test_of_activation(node: Node) -> bool:
    is_against_a_number = any(arg.axes == UNIFORM for arg in node.args)
    return node.width > 1 and (node.op == "sign" or (node.op in ("lt", "le", "eq") and is_against_a_number))


def layers(program: Program, unroll_width: int, from_biases: bool = False) -> dict[Node, Layer]:
    """The Program's layers, each under the node that computing it gives: its `output`, or else its `value`."""
    products = [node for node in program.nodes if _is_long_product(node, unroll_width)]
    users: dict[Node, list[Node | None]] = defaultdict(list)
    for node in program.nodes if products else ():
        for arg in set(node.args):
            users[arg].append(node)
    for root in program.roots:
        users[root].append(None)
    found: dict[Node, Layer] = {}
    in_order = needing_plain_bits(program) if products and from_biases else set(products)
    for product in products:
        if product not in found and (steps := _steps(product, users)):
            output = _output(steps[-1], users, unroll_width)
            bias = None if product in in_order or users[product] != [steps[0]] else _added(product, steps[0])
            found[output or steps[-1]] = Layer(product, steps, output, bias)
    return found


def _added(product: Node, step: Node) -> Node | None:
    return next((arg for arg in step.args if arg is not product), None) if step.op == "add" else None


def _is_long_product(node: Node, unroll_width: int) -> bool:
    if node.op != "contract" or node.axes != PAIR or not node.dtype.is_float:
        return False
    return 1 in (node.attr.rows, node.attr.columns) and node.width > unroll_width


def _is_in_memory(node: Node) -> bool:
    """Whether a loop's counter can index the node without moving an array out of registers."""
    whole = node.args[0] if node.op == "extract" else node
    return whole.op == "input" and not whole.axes & ROW


def _steps(product: Node, users: _Users) -> tuple[Node, ...]:
    """The longest run of cheap operations on the product of which only the last is used elsewhere."""
    members, steps = [product], list[Node]()

    def can_follow(node: Node) -> bool:
        if node in members or node.op not in ELEMENTWISE_OPS or node.width != product.width:
            return False
        return all(arg in members or _is_in_memory(arg) or (arg.width == 1 and arg.axes != PAIR) for arg in node.args)

    while step := next((user for member in members for user in users[member] if user and can_follow(user)), None):
        members.append(step)
        if sum(ELEMENTWISE_OPS[node.op].cost for node in members[1:]) > _MOST_COST:
            break
        # A sum takes a product's two factors apart, to multiply and add them in one instruction.
        is_whole = step.op not in ("mul", "square") or all(user and user.op == "contract" for user in users[step])
        if is_whole and all(user in members for member in members[:-1] for user in users[member]):
            steps = members[1:]
    return tuple(steps)


def _output(value: Node, users: _Users, unroll_width: int) -> Node | None:
    user, *others = users[value]
    if others or user is None or user.op != "contract" or user.attr.inner != value.width or sum_block(value.width):
        return None
    has_weights = any(map(_is_in_memory, user.args))
    return user if has_weights and user.width <= min(_MOST_OUTPUTS, unroll_width) else None
