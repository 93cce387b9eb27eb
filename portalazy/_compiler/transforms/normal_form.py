"""Gives formulas that mean the same thing the same graph, so that later passes need to recognise only one spelling.

This runs before differentiation, so gradients gain too. Rules that keep every bit apply everywhere. Rules that change
rounding apply only where no selection, comparison or other jump could show it (see `Care`).
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from portalazy._compiler.analysis.ranges import Ranges
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, NUMBER, PAIR, ROW, Node
from portalazy._compiler.ir.op_facts import Care
from portalazy._compiler.ir.program import Program
from portalazy._compiler.ir.vector_ops import reduce
from portalazy._compiler.transforms.simplify import needed_care


class Scaling(NamedTuple):
    """One step that changes every entry of a vector alike: "neg", or "mul" or "div" by a scalar."""

    op: str
    scalar: Node | None = None

    def applied_to(self, x: Node) -> Node:
        return _operation(self.op, x, self.scalar) if self.scalar else _operation(self.op, x)


def normal_form(original: Program) -> Program:
    """The Program with each subformula in its usual spelling."""
    same_bits = original.rewritten(_with_same_bits)
    users = Counter(arg for node in graph.walk(same_bits.roots) for arg in set(node.args)) + Counter(same_bits.roots)
    rules = {node: rule for node in users if (rule := _rounding_rule(node, users))}
    if not rules:
        return same_bits
    care = needed_care(same_bits.roots)

    def rewritten(node: Node, args: tuple[Node, ...]) -> Node:
        may_change = node in rules and care[node.args[0]] < Care.EXACT
        return rules[node](*args) if may_change else graph.with_args(node, args)

    return same_bits.rewritten(rewritten)


def unscaled(node: Node, may_take: Callable[[Node], bool] = lambda scalar: True) -> tuple[Node, list[Scaling]]:
    """Strip a vector's outer negations and scalar factors. Returns the rest, and the steps, innermost first.

    `-v / s` gives `v`, and the steps "neg" and "div". It stops at a scalar that `may_take` refuses.
    """
    steps: list[Scaling] = []
    while True:
        if node.op == "neg":
            node, step = node.args[0], Scaling("neg")
        elif node.op in ("mul", "div") and node.args[1].width == 1 and may_take(node.args[1]):
            node, step = node.args[0], Scaling(node.op, node.args[1])
        elif node.op == "mul" and node.args[0].width == 1 and may_take(node.args[0]):
            node, step = node.args[1], Scaling("mul", node.args[0])
        else:
            return node, steps[::-1]
        steps.append(step)


def _operation(op: str, *args: Node) -> Node:
    """An elementwise operation on operands that already have one type."""
    return graph.make(op, args, args[0].dtype, max(arg.width for arg in args))


def _scaled(x: Node, steps: Iterable[Scaling]) -> Node:
    for step in steps:
        x = step.applied_to(x)
    return x


def _with_same_bits(node: Node, args: tuple[Node, ...]) -> Node:
    """The rules that change no value: a dot product becomes a sum, `a * a` a square, and `a + -b` a difference."""
    if node.op == "contract" and node.width == 1 and {arg.axes for arg in args} in ({ROW, COLUMN}, {PAIR}):
        return reduce(_product(*args))
    if node.op in ("mul", "square"):
        return _product(args[0], args[-1])
    if node.op == "neg" and args[0].op == "neg":
        return args[0].args[0]
    if node.op == "add" and "neg" in (args[0].op, args[1].op):
        first, negated = args if args[1].op == "neg" else args[::-1]
        return _operation("sub", first, negated.args[0])
    return graph.with_args(node, args)


def _product(a: Node, b: Node) -> Node:
    """`a * b`. A square is known to be positive, needs no sign of its operand, and has a shorter derivative."""
    if a is not b:
        return _operation("mul", a, b)
    while a.op in ("neg", "abs"):
        a = a.args[0]
    return _operation("square", a)


def _rounding_rule(node: Node, users: Counter[Node]) -> Callable[..., Node] | None:
    """The function that builds the node's normal form from its operand, if that form may round differently."""
    if node.axes != PAIR or not node.dtype.is_float:
        return None
    if (node.op, node.attr) == ("reduce", "add"):
        return _sum_then_negate if any(not step.scalar for step in unscaled(node.args[0])[1]) else None
    if node.op == "square" and node.width == 1:
        root, steps = unscaled(node.args[0], _is_of_one_point)
        is_spared = root.op == "sqrt" and users[root] == users[node.args[0]] == 1 and len(steps) <= 1
        if is_spared and Ranges({}).sign(root.args[0]) > 0:
            return _square_without_root
    return None


def _is_of_one_point(node: Node) -> bool:
    return node.axes != PAIR


def _sum_then_negate(term: Node) -> Node:
    """`(-v / s).sum()` as `-(v / s).sum()`. The scalar stays inside, since the sum without it could overflow."""
    core, steps = unscaled(term)
    signs = [step for step in steps if not step.scalar]
    return _scaled(reduce(_scaled(core, (step for step in steps if step.scalar))), signs)


def _square_without_root(x: Node) -> Node:
    """`(sqrt(D) / s) ** 2` as `D / s / s`, whose middle value lies between the other two, and so is in range."""
    root, steps = unscaled(x, _is_of_one_point)
    return _scaled(root.args[0], 2 * [_unsigned(step.op, step.scalar) for step in steps if step.scalar])


def _unsigned(op: str, scalar: Node) -> Scaling:
    """The step by `abs(scalar)`, so that the result's sign stays known.

    A factor that may have a gradient keeps its sign: `abs(s) * abs(s)` would have no second derivative at 0.
    """
    may_be_learned = any(leaf.attr.storage != NUMBER for leaf in graph.inputs([scalar]))
    return Scaling(op, scalar if op == "mul" and may_be_learned else _operation("abs", scalar))
